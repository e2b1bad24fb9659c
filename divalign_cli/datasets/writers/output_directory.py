"""The output directory of `prepare-data`, which overwrites only unmodified files that it wrote."""

import logging
from collections.abc import Callable, Collection, Mapping
from itertools import count
from pathlib import Path

import msgspec

from divalign_cli.datasets.generated import compute_file_digest
from divalign_cli.datasets.load import get_data_root
from divalign_cli.errors import InputError
from divalign_cli.runtime.files import write_atomically
from divalign_cli.runtime.output_paths import check_output_directory

_log = logging.getLogger(__name__)

_MANIFEST_NAME = ".prepared"


class _ManifestEntry(msgspec.Struct):
    source: str
    digest: str


class PreparedDataDirectory:
    """A directory of prepared data, with a hidden manifest of each file's source and digest."""

    def __init__(self, path: Path, source: Path, split: str | None = None) -> None:
        self.path = path
        self._source = source.resolve()
        self._source_id = ascii(f"{self._source}#{split or ''}")
        if self._source.is_dir() and path.resolve().is_relative_to(self._source):
            raise InputError(
                f"{path} lies inside {source}, which is never changed. "
                "Write elsewhere with --out, or set DIVALIGN_DATA."
            )
        check_output_directory(path)
        try:
            self._manifest = msgspec.json.decode(
                (path / _MANIFEST_NAME).read_bytes(), type=dict[str, _ManifestEntry]
            )
        except OSError, ValueError, msgspec.MsgspecError:
            self._manifest = {}

    @classmethod
    def from_source(
        cls, source: Path, split: str | None, reserved_names: Collection[str]
    ) -> PreparedDataDirectory:
        """Return a directory in `get_data_root()`, named after `source` and used only by it.

        A numeric suffix is appended while the name is in `reserved_names` or is already in use.
        """
        name = source.resolve().name if source.is_dir() else source.stem
        for number in count(1):
            path = get_data_root() / (name if number == 1 else f"{name}-{number}")
            if path.name in reserved_names or path.is_file() or path.resolve() == source.resolve():
                continue
            directory = cls(path, source, split)
            source_ids = {entry.source for entry in directory._manifest.values()}
            if source_ids == {directory._source_id} or not (path.exists() and any(path.iterdir())):
                return directory
        raise AssertionError

    def write_files(self, writers: Mapping[str, Callable[[Path], None]]) -> None:
        """Call the writer of each file name, and remove stale outputs of the same source."""
        for name in writers:
            path = self.path / name
            if path.resolve() == self._source:
                raise InputError(
                    f"{path} is the source, which is never changed. Choose another --out."
                )
            if (path.exists() or path.is_symlink()) and not self._is_unmodified_output(name):
                raise InputError(
                    f"{path} exists, and prepare-data did not write it or it was edited since. "
                    "Move it away, or choose another --out."
                )
        for name, entry in list(self._manifest.items()):
            if not self._is_unmodified_output(name):
                del self._manifest[name]
            elif name in writers and entry.source != self._source_id and name.endswith(".json"):
                _log.warning(
                    "Replacing %s, which was prepared from another source.", self.path / name
                )
            elif name not in writers and entry.source == self._source_id:
                _log.info("Removed %s, a stale output for this source.", self.path / name)
                (self.path / name).unlink()
                del self._manifest[name]
        for name, writer in writers.items():
            # In this order, the manifest lists every existing output after an interruption.
            with write_atomically(self.path / name) as temporary_path:
                writer(temporary_path)
                digest = compute_file_digest(temporary_path)
                (self.path / name).unlink(missing_ok=True)
                self._manifest[name] = _ManifestEntry(self._source_id, digest)
                with write_atomically(self.path / _MANIFEST_NAME) as manifest_path:
                    manifest_path.write_bytes(msgspec.json.encode(self._manifest))

    def _is_unmodified_output(self, name: str) -> bool:
        """Return whether the manifest lists the file `name` with its current digest."""
        path = self.path / name
        if Path(name).name != name or name not in self._manifest or not path.is_file():
            return False
        return self._manifest[name].digest == compute_file_digest(path)
