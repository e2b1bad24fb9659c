"""Atomic file writes, JSON serialization and the cache directory."""

import json
import os
import secrets
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

import msgspec

from divalign_cli.errors import InputError


@contextmanager
def write_atomically(path: Path) -> Iterator[Path]:
    """Yield a temporary path with `path`'s suffix, and rename it to `path` on success."""
    path.parent.mkdir(parents=True, exist_ok=True)
    temporary_path = path.with_name(f".{secrets.token_hex(4)}.partial{path.suffix}")
    try:
        with remap_os_error_path(path, temporary_path):
            yield temporary_path
            with temporary_path.open("rb+") as temporary_file:
                os.fsync(temporary_file.fileno())
            temporary_path.replace(path)
    finally:
        temporary_path.unlink(missing_ok=True)


@contextmanager
def remap_os_error_path(path: Path, temporary_path: Path) -> Iterator[None]:
    """Reraise an `OSError` about `temporary_path`, or about no file, with `path` as its file."""
    try:
        yield
    except OSError as error:
        if error.errno and Path(str(error.filename or temporary_path)).is_relative_to(
            temporary_path
        ):
            raise OSError(error.errno, error.strerror, str(path)) from error
        raise


def remove_partial_files(directory: Path) -> None:
    """Delete the temporary files that a killed `write_atomically` left in `directory`.

    No other process may be writing to `directory`.
    """
    for temporary_path in directory.glob(f".{'[0-9a-f]' * 8}.partial*"):
        temporary_path.unlink(missing_ok=True)


def write_text(path: Path, text: str) -> None:
    """Atomically replace `path` with UTF-8 `text`."""
    with write_atomically(path) as temporary_path:
        temporary_path.write_text(text, encoding="utf-8")


def write_json(path: Path, document: Any) -> None:
    write_text(path, json.dumps(document, indent=2, ensure_ascii=False, allow_nan=False) + "\n")


def read_json[Record](path: Path, record_type: type[Record]) -> Record:
    """Decode the JSON file at `path` as `record_type`, or raise `InputError` if it is invalid."""
    try:
        return msgspec.json.decode(path.read_text(encoding="utf-8-sig"), type=record_type)
    except (msgspec.DecodeError, UnicodeDecodeError) as error:
        raise InputError(f"{path} is damaged, or was not written by divalign: {error}") from error


def create_private_directory(directory: Path) -> None:
    """Create `directory` with mode 0o700, or set that mode if it exists."""
    directory.mkdir(0o700, parents=True, exist_ok=True)
    with suppress(PermissionError):  # some file systems have no permission bits
        directory.chmod(0o700)


def get_cache_directory() -> Path:
    """Return `$DIVALIGN_CACHE`, else `divalign` in `$XDG_CACHE_HOME` or `~/.cache`."""
    if configured_directory := os.environ.get("DIVALIGN_CACHE"):
        return Path(configured_directory)
    return Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "divalign"
