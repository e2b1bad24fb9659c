"""A cached recursive listing of a source's files.

Paths are plain strings here and in the readers, because `pathlib` is slower than the parsing.
"""

import logging
import os
from collections.abc import Collection, Iterator
from functools import cache, cached_property
from pathlib import Path
from typing import Literal

from divalign_cli.datasets.generated import LABEL_MANIFEST_NAME, has_corrected_labels
from divalign_cli.media.images import IMAGE_SUFFIXES
from divalign_cli.runtime.output_paths import GENERATED_DIRECTORY_MARKER

_log = logging.getLogger(__name__)

DirectoryListing = dict[str, list[str]]
"""Maps the absolute path of each directory to the sorted names of its files."""

PrelabelledFilter = Literal["all", "corrected", "none"]
"""Which subdirectories to list among the datasets that `pick` and `predict --labels` wrote."""

ARCHIVE_SUFFIXES = frozenset({".zip", ".tar", ".gz", ".tgz", ".bz2", ".xz", ".7z", ".rar", ".zst"})
_EXCLUDED_NAMES = ("__MACOSX", "__pycache__", "$RECYCLE.BIN", "@eaDir", "node_modules")


def get_suffix(name: str) -> str:
    return os.path.splitext(name)[1].lower()


def get_stem(path: str) -> str:
    return os.path.splitext(os.path.basename(path))[0]


def walk_directory(
    root_directory: str, *, prelabelled: PrelabelledFilter = "corrected"
) -> DirectoryListing:
    """List all non-hidden files below `root_directory`, following symlinks except in cycles.

    Subdirectories that divalign generated are skipped, except the datasets that `prelabelled`
    selects.
    """
    listing: DirectoryListing = {}
    pending: list[tuple[str, tuple[str, ...]]] = [(root_directory, ())]
    while pending:
        directory, ancestors = pending.pop()
        if (real_path := os.path.realpath(directory)) in ancestors or not os.path.isdir(directory):
            continue
        names = listing[directory] = []
        with os.scandir(directory) as entries:
            for entry in entries:
                if entry.name.startswith(".") or entry.name in _EXCLUDED_NAMES:
                    continue
                if not entry.is_dir():
                    if entry.is_file() or entry.is_symlink():
                        names.append(entry.name)
                elif os.access(entry.path, os.R_OK | os.X_OK) and not _is_skipped_output(
                    entry.path, prelabelled
                ):
                    pending.append((entry.path, (*ancestors, real_path)))
        names.sort()
    return dict(sorted(listing.items()))


def _is_skipped_output(directory: str, prelabelled: PrelabelledFilter) -> bool:
    if not os.path.exists(os.path.join(directory, GENERATED_DIRECTORY_MARKER)):
        return False
    if prelabelled == "none" or not os.path.exists(os.path.join(directory, LABEL_MANIFEST_NAME)):
        is_skipped = True
    else:
        is_skipped = prelabelled == "corrected" and not has_corrected_labels(Path(directory))
    if is_skipped and prelabelled != "all":
        _log_skipped_output(directory)
    return is_skipped


@cache
def _log_skipped_output(directory: str) -> None:
    _log.info("Skipped %s, which divalign generated. To read it, pass its path.", directory)


def resolve_path_case(path: str) -> str:
    """Resolve the absolute `path` case-insensitively, as Windows does, to its spelling on disk."""
    directory, name = os.path.split(path)
    if not name or os.path.exists(path):
        return path
    directory = resolve_path_case(directory)
    spellings = (
        entry_name for entry_name in list_directory(directory) if entry_name.lower() == name.lower()
    )
    return os.path.join(directory, next(spellings, name))


def list_directory(directory: str) -> list[str]:
    """Return the sorted non-hidden entries of `directory`, or [] if it cannot be listed."""
    try:
        return sorted(name for name in os.listdir(directory) if not name.startswith("."))
    except OSError, ValueError:
        return []


def list_files_by_suffix(directory: str, suffixes: Collection[str]) -> DirectoryListing:
    return filter_by_suffix({directory: list_directory(directory)}, suffixes)


def filter_by_suffix(listing: DirectoryListing, suffixes: Collection[str]) -> DirectoryListing:
    """Keep the files whose names end in one of `suffixes`, and drop directories without any."""
    suffix_tuple = tuple(suffixes)
    filtered = {
        directory: [name for name in names if name.lower().endswith(suffix_tuple)]
        for directory, names in listing.items()
    }
    return {directory: names for directory, names in filtered.items() if names}


def iter_listing_paths(listing: DirectoryListing) -> Iterator[str]:
    return (os.path.join(directory, name) for directory, names in listing.items() for name in names)


class FileTree:
    """The files below a source directory, or below the parent directory of a source file."""

    def __init__(self, source: Path, prelabelled: PrelabelledFilter = "corrected") -> None:
        self.source, self._prelabelled = source, prelabelled
        directory = source if source.is_dir() else source.parent
        self.root = str(directory.resolve())
        self.source_file = None if source.is_dir() else os.path.join(self.root, source.name)

    def exclude_prelabelled(self) -> FileTree:
        """Return the tree without pre-labelled datasets, whose images are copies of other files."""
        return FileTree(self.source, "none")

    @cached_property
    def listing(self) -> DirectoryListing:
        # An annotation file may refer to the images of a pre-labelled dataset beside it.
        return walk_directory(
            self.root, prelabelled="all" if self.source_file else self._prelabelled
        )

    @cached_property
    def image_listing(self) -> DirectoryListing:
        return filter_by_suffix(self.listing, IMAGE_SUFFIXES)

    def list_source_files(self, *suffixes: str) -> DirectoryListing:
        """List the files with `suffixes`: only the source file if there is one, else all."""
        source_listing = (
            {self.root: [os.path.basename(self.source_file)]} if self.source_file else self.listing
        )
        return filter_by_suffix(source_listing, suffixes)

    def get_relative_path(self, path: str) -> str:
        """Return `path` relative to `root`, with forward slashes."""
        if path.startswith(self.root + os.sep):
            path = path[len(self.root) + 1 :]
        elif (
            os.path.isabs(path) and os.path.splitdrive(path)[0] == os.path.splitdrive(self.root)[0]
        ):
            path = os.path.relpath(path, self.root)
        return path.replace(os.sep, "/")
