"""Resolve the image paths in annotation files, which may refer to another machine."""

import logging
import os
import posixpath
from collections import Counter, defaultdict
from collections.abc import Collection, Sequence
from functools import cached_property
from itertools import takewhile
from operator import eq
from urllib.parse import unquote

from divalign_cli.datasets.file_tree import (
    DirectoryListing,
    FileTree,
    filter_by_suffix,
    get_stem,
    get_suffix,
    list_directory,
    list_files_by_suffix,
    walk_directory,
)
from divalign_cli.datasets.names import (
    infer_split_type,
    normalize_name,
    strip_upload_prefix,
    to_upload_name,
)
from divalign_cli.errors import InputError
from divalign_cli.media.images import IMAGE_SUFFIXES

_log = logging.getLogger(__name__)

IMAGE_DIRECTORY_NAMES = (
    "images",
    "image",
    "imgs",
    "img",
    "jpegimages",
    "image_2",
    "photos",
    "frames",
)
_LABEL_DIRECTORY_NAMES = ("labels", "annotations")
_DISJOINT_SPLIT_TYPES = {"train", "val", "test", "unlabelled"}  # splits that never share images
_MAX_PARENT_LEVELS = 3

_FilesByDirectory = dict[str, list[str]]
"""The files that match one image name, grouped by directory."""


class _ImageIndex:
    """An index of image files by normalized name, with and without the file extension."""

    def __init__(self, listing: DirectoryListing) -> None:
        self.listing = listing
        self.matches_by_name: dict[str, _FilesByDirectory] = defaultdict(dict)
        self._directories_by_suffix: dict[tuple[str, ...], list[str]] = defaultdict(list)
        self._stems_by_directory: dict[str, frozenset[str]] = {}
        for directory, names in listing.items():
            for path_suffix in _list_path_suffixes(directory):
                self._directories_by_suffix[path_suffix].append(directory)
            for name in names:
                for key in (normalize_name(name), normalize_name(get_stem(name))):
                    self.matches_by_name[key].setdefault(directory, []).append(name)

    def find_files(self, name: str) -> _FilesByDirectory:
        if matches := self.matches_by_name.get(normalize_name(name)) or self.matches_by_name.get(
            normalize_name(unquote(name))
        ):
            return matches
        if (original_name := strip_upload_prefix(unquote(name))) == unquote(name):
            return {}
        return self.matches_by_name.get(
            normalize_name(original_name)
        ) or self._matches_by_upload_name.get(normalize_name(original_name), {})

    @cached_property
    def _matches_by_upload_name(self) -> dict[str, _FilesByDirectory]:
        return {to_upload_name(key): matches for key, matches in self.matches_by_name.items()}

    def get_stems(self, directory: str) -> frozenset[str]:
        if directory not in self._stems_by_directory:
            self._stems_by_directory[directory] = frozenset(map(get_stem, self.listing[directory]))
        return self._stems_by_directory[directory]

    def find_files_near(self, names: Sequence[str], path: str) -> list[_FilesByDirectory]:
        """Look up `names` in the directories that share the longest path suffix with `path`.

        Falls back to all directories unless those hold most of the names. Every video directory
        has a `0001.jpg`, so ranking all directories for each group would take quadratic time.
        """
        matches_per_name = [self.find_files(name) for name in names]
        similar_directories = next(
            filter(None, map(self._directories_by_suffix.get, _list_path_suffixes(path))), []
        )
        nearby_matches = [
            {
                directory: matches[directory]
                for directory in similar_directories
                if directory in matches
            }
            for matches in matches_per_name
        ]
        return (
            nearby_matches
            if 2 * sum(map(bool, nearby_matches)) > sum(map(bool, matches_per_name))
            else matches_per_name
        )


class ImageLocator:
    """Finds the image files that annotations refer to.

    One directory is selected for a whole group of names, so a missing `train/1.jpg` is reported
    instead of being replaced by `val/1.jpg`.
    """

    def __init__(self, tree: FileTree) -> None:
        self.tree = tree

    def find_images(
        self, names: Sequence[str], annotation_directory: str, split: str | None = None
    ) -> list[str | None]:
        """Return the file for each of `names` (a path or a bare stem), or None if it is missing.

        `annotation_directory` holds the annotation file in which the names occur.
        """
        names_by_directory: dict[str, dict[int, str]] = defaultdict(dict)
        for index, name in enumerate(names):
            directory, basename = posixpath.split(_normalize_annotated_path(name))
            names_by_directory[directory][index] = basename
        image_paths: list[str | None] = [None] * len(names)
        for directory, basenames in names_by_directory.items():
            group_paths = self._find_group(
                list(basenames.values()), directory, annotation_directory, split
            )
            for index, path in zip(basenames, group_paths, strict=True):
                image_paths[index] = path
        return (
            image_paths
            if len(names_by_directory) == 1
            else _resolve_conflicting_matches(names_by_directory, image_paths)
        )

    def resolve_image_paths(
        self, names: Sequence[str], annotation_directory: str, split: str | None = None
    ) -> list[str]:
        """Call `find_images`, and give each missing image its expected path for error messages."""
        image_paths = self.find_images(names, annotation_directory, split)
        resolved_directories = {
            posixpath.dirname(_normalize_annotated_path(name)): os.path.dirname(path)
            for name, path in zip(names, image_paths, strict=True)
            if path
        }

        def infer_expected_path(name: str) -> str:
            directory, basename = posixpath.split(_normalize_annotated_path(name))
            return os.path.normpath(
                os.path.join(
                    annotation_directory, resolved_directories.get(directory, directory), basename
                )
            )

        return [
            path or infer_expected_path(name) for name, path in zip(names, image_paths, strict=True)
        ]

    @cached_property
    def _internal_index(self) -> _ImageIndex:
        return _ImageIndex(self.tree.image_listing)

    @cached_property
    def _external_index(self) -> _ImageIndex:
        """The images outside the source root, from directories with image or split names only."""
        listing: DirectoryListing = {}
        directory = self.tree.root
        for level in range(_MAX_PARENT_LEVELS):
            directory = os.path.dirname(directory)
            for name in list_directory(directory):
                split_type = name.lower().rstrip("0123456789").replace("valid", "val")
                if name.lower() in IMAGE_DIRECTORY_NAMES or (
                    not level and infer_split_type(split_type) == split_type
                ):
                    listing |= filter_by_suffix(
                        walk_directory(os.path.join(directory, name)), IMAGE_SUFFIXES
                    )
            if listing:
                break
        # The label directory may also be a subdirectory of the image directory.
        listing |= list_files_by_suffix(os.path.dirname(self.tree.root), IMAGE_SUFFIXES)
        return _ImageIndex(listing)

    def _find_group(
        self, names: list[str], path_prefix: str, annotation_directory: str, split: str | None
    ) -> list[str | None]:
        """Resolve the base `names` that the annotations list under the directory `path_prefix`."""
        literal_directory = os.path.normpath(os.path.join(annotation_directory, path_prefix))
        existing_paths = _find_existing_files(literal_directory, names)
        if all(existing_paths):
            return existing_paths
        if any(existing_paths):
            # The directory is correct; the other files are misspelt, in subdirectories or missing.
            expected_directory = literal_directory
            index = (
                self._internal_index
                if literal_directory in self.tree.image_listing
                else _ImageIndex(list_files_by_suffix(literal_directory, IMAGE_SUFFIXES))
            )
        else:
            expected_directory, index = (
                replace_path_component(literal_directory, _LABEL_DIRECTORY_NAMES, "images"),
                self._internal_index,
            )
        matches_per_name = index.find_files_near(names, expected_directory)
        if all(expected_directory in matches for matches in matches_per_name):
            directories = [expected_directory]
        else:
            split_type = infer_split_type(path_prefix) or split
            directories = self._rank_directories(
                index,
                matches_per_name,
                literal_directory,
                path_prefix,
                annotation_directory,
                split_type,
            )
            if not directories and not any(existing_paths):
                # Paths are often relative to the dataset root, some levels above the annotations.
                for level in range(1, _MAX_PARENT_LEVELS + 1 if path_prefix else 0):
                    ancestor = os.path.normpath(
                        os.path.join(annotation_directory, *[os.pardir] * level)
                    )
                    if any(
                        _find_existing_files(
                            os.path.normpath(os.path.join(ancestor, path_prefix)), names
                        )
                    ):
                        return self._find_group(names, path_prefix, ancestor, split)
                split_type = split_type or infer_split_type(os.path.basename(self.tree.root))
                matches_per_name = self._external_index.find_files_near(names, expected_directory)
                if directories := self._rank_directories(
                    self._external_index,
                    matches_per_name,
                    literal_directory,
                    path_prefix,
                    annotation_directory,
                    split_type,
                ):
                    _log.info(
                        "Using the images for %s from %s.", annotation_directory, directories[0]
                    )
        rank_by_directory = {directory: rank for rank, directory in enumerate(directories)}
        return [
            path or _select_file(name, matches, rank_by_directory)
            for name, matches, path in zip(names, matches_per_name, existing_paths, strict=True)
        ]

    def _rank_directories(
        self,
        index: _ImageIndex,
        matches_per_name: Sequence[_FilesByDirectory],
        literal_directory: str,
        path_prefix: str,
        annotation_directory: str,
        split_type: str | None,
    ) -> list[str]:
        """Return the most likely image directory, then those that add only new file stems."""
        match_counts = Counter(directory for matches in matches_per_name for directory in matches)
        annotation_components = set(_split_path(annotation_directory))

        def compare_split_type(directory: str) -> int:
            """Return 1 if `directory` is of `split_type`, -1 if of a disjoint split, else 0."""
            directory_split_type = infer_split_type(self.tree.get_relative_path(directory))
            return (
                1
                if split_type and directory_split_type == split_type
                else -1
                if {split_type, directory_split_type} <= _DISJOINT_SPLIT_TYPES
                else 0
            )

        def compute_rank_key(directory: str) -> tuple[int, ...]:
            return (
                directory == literal_directory,
                _count_common_suffix_components(directory, path_prefix),
                compare_split_type(directory),
                len(annotation_components.intersection(_split_path(directory))),
                any(
                    component in IMAGE_DIRECTORY_NAMES
                    for component in _split_path(self.tree.get_relative_path(directory))
                ),
                match_counts[directory],
            )

        if not match_counts:
            return []
        best_directory, *other_directories = sorted(
            match_counts, key=compute_rank_key, reverse=True
        )
        if best_directory != literal_directory and compare_split_type(best_directory) < 0:
            # Only a file such as `annotations/val.json` may refer to a subset of `train/`.
            annotation_split_type = infer_split_type(
                os.path.join(
                    os.path.basename(self.tree.root),
                    self.tree.get_relative_path(annotation_directory),
                )
            )
            if annotation_split_type == split_type or any(
                compare_split_type(directory) > 0 for directory in index.listing
            ):
                return []
            _log.warning("Using the images of the %s split from %s.", split_type, best_directory)
        directories, covered_stems = (
            [best_directory],
            set(index.get_stems(best_directory) if other_directories else ()),
        )
        for directory in other_directories:
            if covered_stems.isdisjoint(index.get_stems(directory)):
                if compare_split_type(directory) >= min(compare_split_type(best_directory), 0):
                    directories.append(directory)
                    covered_stems |= index.get_stems(directory)
            elif compute_rank_key(directory) == compute_rank_key(best_directory):
                raise InputError(
                    f"{annotation_directory}: the images named here could be those in "
                    f"{best_directory} or in {directory}. Move one directory away, or include the "
                    "directory in the annotated file names."
                )
        return directories


def replace_path_component(path: str, old_names: Collection[str], new_name: str) -> str:
    """Replace the last component of `path` that is in `old_names` (lowercase) by `new_name`."""
    components = path.split(os.sep)
    for index in reversed(range(len(components))):
        if components[index].lower() in old_names:
            return os.sep.join([*components[:index], new_name, *components[index + 1 :]])
    return path


def _normalize_annotated_path(name: str) -> str:
    name = name.strip().replace("\\", "/")
    if "/local-files/?d=" in name:  # Label Studio's URL for local file storage
        return unquote(name.partition("?d=")[2]).replace("\\", "/")
    return name.partition("?")[0] if "://" in name else name


def _split_path(path: str) -> list[str]:
    """Return the normalized components of `path`, accepting both kinds of separator."""
    return [
        component
        for component in normalize_name(path).replace("\\", "/").split("/")
        if component not in ("", ".")
    ]


def _list_path_suffixes(path: str) -> list[tuple[str, ...]]:
    """Return every suffix of the components of `path`, longest first."""
    components = _split_path(path)
    return [tuple(components[start:]) for start in range(len(components))]


def _count_common_suffix_components(first_path: str, second_path: str) -> int:
    """Return the number of trailing components that two paths have in common."""
    return sum(
        takewhile(
            bool,
            map(eq, _split_path(first_path)[::-1], _split_path(second_path)[::-1], strict=False),
        )
    )


def _find_existing_files(directory: str, names: Sequence[str]) -> list[str | None]:
    paths = (os.path.join(directory, name) for name in names)
    return [path if get_suffix(path) and os.path.isfile(path) else None for path in paths]


def _resolve_conflicting_matches(
    names_by_directory: dict[str, dict[int, str]], image_paths: Sequence[str | None]
) -> list[str | None]:
    """Unset matches to a file that another annotated path matches better.

    For example, a missing `left/1.jpg` must not resolve to the file of `right/1.jpg`.
    """
    prefixes_by_file: dict[str, dict[int, str]] = defaultdict(dict)
    for path_prefix, basenames in names_by_directory.items():
        for index in basenames:
            if path := image_paths[index]:
                prefixes_by_file[path][index] = path_prefix
    resolved_paths = list(image_paths)
    for path, prefix_by_index in prefixes_by_file.items():
        if len(prefix_by_index) > 1:
            suffix_lengths = {
                index: _count_common_suffix_components(os.path.dirname(path), path_prefix)
                for index, path_prefix in prefix_by_index.items()
            }
            # If two directories are annotated and the file is in neither, the match is ambiguous.
            required_length = max(
                *suffix_lengths.values(),
                len(
                    {
                        normalize_name(prefix)
                        for prefix in prefix_by_index.values()
                        if _split_path(prefix)
                    }
                )
                > 1,
            )
            for index, path_prefix in prefix_by_index.items():
                if suffix_lengths[index] < min(required_length, len(_split_path(path_prefix))):
                    resolved_paths[index] = None
    return resolved_paths


def _select_file(
    name: str, matches: _FilesByDirectory, rank_by_directory: dict[str, int]
) -> str | None:
    directory = min(
        (directory for directory in matches if directory in rank_by_directory),
        key=rank_by_directory.__getitem__,
        default="",
    )
    if not directory:
        return None
    files = matches[directory]
    files = [file for file in files if name in (file, get_stem(file))] or files
    # Of `a.jpg` and `a.png`, the second is usually a mask. Validation checks the size anyway.
    return os.path.join(directory, files[0])
