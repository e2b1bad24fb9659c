"""Track the files of a command's output directory, so that an interrupted output can be replaced.

Each file is written in a hidden state directory, recorded in a journal, and only then renamed into
place. The journal is deleted when the command completes. While it exists, it identifies the files
that a later run may delete: those whose size and modification time are unchanged.
"""

import json
import os
import secrets
import shutil
import threading
from collections.abc import Collection, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from divalign_cli.errors import InputError
from divalign_cli.runtime.files import remap_os_error_path
from divalign_cli.runtime.output_paths import GENERATED_DIRECTORY_MARKER, check_output_directory

_Signature = tuple[int, int]  # size in bytes, and modification time in nanoseconds


class OutputJournal:
    """The output of `command` in `directory`. It never replaces a file that it did not record.

    `names` are the entries of `directory` that `command` creates. With None, it uses the whole
    directory, which must be empty.
    """

    def __init__(self, directory: Path, command: str, names: Collection[str] | None = None) -> None:
        self.directory, self._command, self._names = directory, command, names
        self._state_directory = directory / f".divalign-{command}"
        self._journal_path = self._state_directory / "journal.jsonl"
        self._staging_directory = self._state_directory / "staging"
        self._append_lock = threading.Lock()

    def check_available(self) -> None:
        """Raise `InputError` if the output would replace anything but an interrupted output."""
        self._find_interrupted_output()

    @contextmanager
    def start_writing(self) -> Iterator[None]:
        """Lock the output and delete an interrupted one. It is complete if the block succeeds."""
        from filelock import FileLock, Timeout

        is_new_directory = not self.directory.exists()
        self._state_directory.mkdir(parents=True, exist_ok=True)
        try:
            lock = FileLock(self._state_directory / "lock").acquire(blocking=False)
        except Timeout:
            raise InputError(
                f"Another {self._command} is writing to {self.directory}. Choose another --out."
            ) from None
        try:
            with lock:
                self._delete_interrupted_output()
                try:
                    self._staging_directory.mkdir(exist_ok=True)
                    yield
                    self._journal_path.unlink(missing_ok=True)
                finally:
                    shutil.rmtree(self._staging_directory, ignore_errors=True)
        finally:
            if not self._journal_path.exists():
                shutil.rmtree(self._state_directory, ignore_errors=True)
            if is_new_directory:
                with suppress(OSError):  # it is not empty
                    self.directory.rmdir()

    @contextmanager
    def write_file(self, path: Path) -> Iterator[Path]:
        """Yield a temporary path with `path`'s suffix, and rename it to `path`. Thread-safe."""
        temporary_path = self._staging_directory / f"{secrets.token_hex(8)}{path.suffix}"
        try:
            with remap_os_error_path(path, temporary_path):
                yield temporary_path
                self._commit_file(temporary_path, path)
        finally:
            temporary_path.unlink(missing_ok=True)

    @contextmanager
    def write_tree(self, directory: Path) -> Iterator[Path]:
        """Yield a temporary directory, and move its files into `directory`, hidden ones last."""
        (temporary_directory := self._staging_directory / secrets.token_hex(8)).mkdir()
        with remap_os_error_path(directory, temporary_directory):
            yield temporary_directory
            paths = filter(Path.is_file, temporary_directory.rglob("*"))
            for path in sorted(paths, key=lambda path: path.name.startswith(".")):
                self._commit_file(path, directory / path.relative_to(temporary_directory))

    def mark_generated_directory(self, directory: Path) -> None:
        """Create `directory` with a `GENERATED_DIRECTORY_MARKER` file."""
        with self.write_file(directory / GENERATED_DIRECTORY_MARKER) as temporary_path:
            temporary_path.touch()

    def _commit_file(self, temporary_path: Path, path: Path) -> None:
        if os.path.lexists(path):
            raise InputError(f"Another program has just written {path}. Choose another --out.")
        record = [path.relative_to(self.directory).as_posix(), *_get_signature(temporary_path)]
        with self._append_lock, self._journal_path.open("a") as journal:
            journal.write(f"\n{json.dumps(record)}")  # the previous line may be truncated
        path.parent.mkdir(parents=True, exist_ok=True)
        temporary_path.replace(path)

    def _read_signatures(self) -> dict[Path, _Signature]:
        signatures = {}
        with suppress(FileNotFoundError, NotADirectoryError):
            for line in self._journal_path.read_bytes().splitlines():
                with suppress(ValueError):
                    name, size, modification_time = json.loads(line)
                    signatures[self.directory / name] = (size, modification_time)
        return signatures

    def _find_interrupted_output(self) -> list[Path]:
        """Return the existing output paths, parents first, or raise `InputError` for a foreign one.

        Paths come from the directory listing, so a journal cannot name a file outside the output.
        """
        signatures = self._read_signatures()
        recorded_directories = {parent for path in signatures for parent in path.parents}
        paths = [
            path
            for path in sorted(self.directory.glob("*"))
            if path != self._state_directory
            and (self._names is None or path.name in self._names or path in recorded_directories)
        ]
        check_output_directory(self.directory, () if signatures else paths, self._command)
        for path in paths:  # grows during the iteration
            if path in recorded_directories and path.is_dir(follow_symlinks=False):
                paths += sorted(path.iterdir())
            elif signatures.get(path) != _get_signature(path):
                raise InputError(
                    f"{path} was added or edited after an interrupted {self._command}, which "
                    "overwrites nothing. Move it, or choose another --out."
                )
        return paths

    def _delete_interrupted_output(self) -> None:
        for path in reversed(self._find_interrupted_output()):
            if path.is_dir():
                path.rmdir()
            else:
                path.unlink()
        shutil.rmtree(self._staging_directory, ignore_errors=True)
        self._journal_path.unlink(missing_ok=True)


def _get_signature(path: Path) -> _Signature:
    status = path.lstat()
    return status.st_size, status.st_mtime_ns
