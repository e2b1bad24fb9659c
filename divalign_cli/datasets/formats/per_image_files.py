"""Shared code for formats with one label file per image."""

import logging
import os
import re
from collections import Counter, defaultdict
from collections.abc import Callable, Collection, Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property, partial
from itertools import islice

from divalign_cli.datasets.file_tree import (
    DirectoryListing,
    get_stem,
    get_suffix,
    iter_listing_paths,
)
from divalign_cli.datasets.names import format_count, infer_split_type, normalize_name
from divalign_cli.datasets.parsing import read_file_head, read_lines
from divalign_cli.datasets.unvalidated import (
    BoxFormat,
    DatasetBuilder,
    ReadContext,
    SplitReader,
    UnvalidatedDataset,
)
from divalign_cli.media.images import IMAGE_SUFFIXES

_log = logging.getLogger(__name__)

LabelFileParser = Callable[[DatasetBuilder, str], str | None]
"""Adds a file's boxes to the builder's current image; returns the image name it stores, if any."""

_MAX_PROBED_FILES = 30  # per directory


def find_label_directories(
    context: ReadContext,
    format_name: str,
    extension: str,
    matches_format: Callable[[bytes], object],
) -> DirectoryListing:
    """Return the directories whose `extension` files match the format.

    If none match and `format_name` is forced, return every directory with such files.
    """
    listing = find_matching_directories(context, extension, matches_format)
    return listing or (
        context.tree.list_source_files(extension) if context.is_format_forced(format_name) else {}
    )


def find_matching_directories(
    context: ReadContext, extension: str, matches_format: Callable[[bytes], object]
) -> DirectoryListing:
    """List all `extension` files of each directory where a file head satisfies `matches_format`.

    A corrupt file is therefore listed with the valid files in its directory, and gets reported.
    """
    listing = context.tree.list_source_files(extension)

    def iter_file_heads(directory: str) -> Iterator[bytes]:
        paths = iter_listing_paths({directory: listing[directory]})
        return islice(filter(bytes.strip, map(read_file_head, paths)), _MAX_PROBED_FILES)

    matched_directories = {
        directory for directory in listing if any(map(matches_format, iter_file_heads(directory)))
    }
    if not matched_directories:
        return {}
    # A split with only empty files cannot match, so identify it by its directory name.
    matched_names = {os.path.basename(directory) for directory in matched_directories}
    for directory in listing.keys() - matched_directories:
        directory_name = os.path.basename(directory)
        if (directory_name in matched_names or infer_split_type(directory_name)) and not any(
            iter_file_heads(directory)
        ):
            matched_directories.add(directory)
    return {
        directory: names for directory, names in listing.items() if directory in matched_directories
    }


@dataclass(frozen=True)
class PerImageLabelReader:
    """Reads a source with one label file per image, calling `parse_file` on each file."""

    context: ReadContext
    label_directories: DirectoryListing
    parse_file: LabelFileParser
    classes: Sequence[str] = ()
    is_normalized: bool = False
    box_format: BoxFormat = "corners"

    def find_splits(self) -> list[SplitReader]:
        """Derive the splits from `ImageSets` lists if present, otherwise from directory names."""
        tree = self.context.tree
        paths_by_image_set_directory: dict[str, list[str]] = defaultdict(list)
        paths_by_split: dict[str, list[str]] = defaultdict(list)
        for directory, names in self.label_directories.items():
            if image_set_directory := self._find_image_set_directory(directory):
                paths_by_image_set_directory[image_set_directory] += iter_listing_paths(
                    {directory: names}
                )
            else:
                paths_by_split[infer_split_type(tree.get_relative_path(directory)) or "all"] += (
                    iter_listing_paths({directory: names})
                )
        readers = []
        for image_set_directory, paths in paths_by_image_set_directory.items():
            image_set_readers = self._make_image_set_readers(image_set_directory, paths)
            readers += image_set_readers
            if not image_set_readers:
                paths_by_split["all"] += paths
        for split_name, paths in paths_by_split.items():
            source_path = os.path.commonpath(list({os.path.dirname(path) for path in paths}))
            readers.append(
                SplitReader(
                    split_name,
                    source_path,
                    partial(self.read_split, paths, include_backgrounds=True),
                )
            )
        return readers

    def read_split(
        self, label_paths: Sequence[str], *, include_backgrounds: bool = False
    ) -> UnvalidatedDataset:
        """Parse `label_paths` and locate their images.

        With `include_backgrounds`, also add the images in the same directories that have no
        label file.
        """
        builder = DatasetBuilder(self.context.tree, self.classes)
        image_paths = self.find_image_paths(label_paths)
        top_suffix_counts = Counter(
            get_suffix(image_path) for image_path in image_paths if image_path
        ).most_common(1)
        stored_names: dict[int, str] = {}
        for label_path, image_path in zip(label_paths, image_paths, strict=True):
            builder.add_image(image_path or "", label_path)
            stored_name = None
            with builder.collect_parse_errors(label_path):
                stored_name = self.parse_file(builder, label_path)
            if image_path is None:
                stored_names[builder.current_image_index] = stored_name or get_stem(label_path) + (
                    top_suffix_counts[0][0] if top_suffix_counts else ".jpg"
                )
            elif (
                stored_name
                and get_suffix(stored_name) in IMAGE_SUFFIXES
                and get_suffix(stored_name) != get_suffix(image_path)
            ):
                stored_suffix_path = (
                    os.path.splitext(image_path)[0] + os.path.splitext(stored_name)[1]
                )
                builder.image_paths[-1] = (
                    stored_suffix_path if os.path.isfile(stored_suffix_path) else image_path
                )
        self._locate_by_stored_name(builder, label_paths, stored_names, image_paths)
        if include_backgrounds and not self.context.tree.source_file:
            add_background_images(
                self.context, builder, self._find_background_images(builder.image_paths)
            )
        return builder.build(
            has_normalized_coordinates=self.is_normalized, box_format=self.box_format
        )

    def find_image_paths(self, label_paths: Sequence[str]) -> list[str | None]:
        """Return the image with the same stem as each label file, or None.

        The stem has priority over the image name stored in the file, which is stale after a rename.
        """
        image_by_label: dict[str, str | None] = {}
        for directory, directory_labels in _group_by_directory(label_paths).items():
            image_paths = self.context.locator.find_images(
                [*map(get_stem, directory_labels)], directory, self._infer_split_type(directory)
            )
            image_by_label |= zip(directory_labels, image_paths, strict=True)
        return [image_by_label[path] for path in label_paths]

    def _infer_split_type(self, directory: str) -> str | None:
        return infer_split_type(self.context.tree.get_relative_path(directory))

    def _locate_by_stored_name(
        self,
        builder: DatasetBuilder,
        label_paths: Sequence[str],
        stored_names: dict[int, str],
        image_paths: Sequence[str | None],
    ) -> None:
        """Set the paths of images not found by stem; `stored_names` is keyed by image index."""
        image_directories = {
            os.path.dirname(label_path): os.path.dirname(image_path)
            for label_path, image_path in zip(label_paths, image_paths, strict=True)
            if image_path
        }
        indices_by_directory: dict[str, list[int]] = defaultdict(list)
        for index in stored_names:
            indices_by_directory[os.path.dirname(label_paths[index])].append(index)
        for directory, image_indices in indices_by_directory.items():
            names = [stored_names[index] for index in image_indices]
            resolved_paths = self.context.locator.resolve_image_paths(
                names,
                image_directories.get(directory, directory),
                self._infer_split_type(directory),
            )
            for index, path in zip(image_indices, resolved_paths, strict=True):
                # The stored name is stale if that image has its own label file.
                if path in self.label_path_by_image:
                    path = os.path.join(
                        os.path.dirname(path), get_stem(label_paths[index]) + get_suffix(path)
                    )
                builder.image_paths[index] = path

    def _find_background_images(self, labelled_paths: Sequence[str]) -> list[str]:
        """Return the images without a label file in the directories of `labelled_paths`."""
        image_listing = self.context.tree.image_listing
        labelled_stems = {os.path.splitext(path)[0] for path in labelled_paths}
        listing = {
            directory: image_listing[directory]
            for directory in _group_by_directory(labelled_paths)
            if directory in image_listing
        }
        candidates = [
            path
            for path in iter_listing_paths(listing)
            if os.path.splitext(path)[0] not in labelled_stems
        ]
        # Splits may share an image directory, and another split's images are not background.
        return (
            [path for path in candidates if path not in self.label_path_by_image]
            if candidates
            else []
        )

    @cached_property
    def label_path_by_image(self) -> dict[str, str]:
        """The label path of each image path, across all splits."""
        paths = list(iter_listing_paths(self.label_directories))
        pairs = zip(self.find_image_paths(paths), paths, strict=True)
        return {image: path for image, path in pairs if image}

    @cached_property
    def _image_set_directories(self) -> dict[str, str]:
        """The `ImageSets/Main` or `ImageSets` directory of each dataset root that has one."""
        pattern = re.compile(r"(.*)[/\\]imagesets([/\\]main)?", re.IGNORECASE)
        matches = map(pattern.fullmatch, self.context.tree.list_source_files(".txt"))
        return {match[1]: match[0] for match in matches if match}

    def _find_image_set_directory(self, directory: str) -> str | None:
        roots = [
            root for root in self._image_set_directories if directory.startswith(root + os.sep)
        ]
        return self._image_set_directories[max(roots, key=len)] if roots else None

    def _make_image_set_readers(
        self, image_set_directory: str, label_paths: Sequence[str]
    ) -> list[SplitReader]:
        ids_by_list_path = {
            list_path: image_ids
            for list_path in iter_listing_paths(
                {image_set_directory: self.context.tree.listing[image_set_directory]}
            )
            if get_suffix(list_path) == ".txt" and (image_ids := read_image_ids(list_path))
        }
        readers, unlisted_paths = [], set(label_paths)
        for list_path, image_ids in ids_by_list_path.items():
            split_type = infer_split_type(get_stem(list_path))
            # KITTI's unlabelled test ids restart at 0, so they collide with the training ids.
            candidate_paths = [
                label_path
                for label_path in label_paths
                if split_type != "test"
                or self._infer_split_type(os.path.dirname(label_path)) != "train"
            ]
            selected_paths = resolve_label_paths(image_ids, candidate_paths)
            if set(label_paths).isdisjoint(selected_paths):
                _log.info("Skipped %s: none of its images has a label file.", list_path)
                continue
            unlisted_paths.difference_update(selected_paths)
            name = split_type or (get_stem(list_path) if len(ids_by_list_path) > 1 else "all")
            readers.append(SplitReader(name, list_path, partial(self.read_split, selected_paths)))
        if readers and unlisted_paths:
            _log.info(
                "Skipped %s not listed in any image set in %s (first: %s).",
                format_count(len(unlisted_paths), "label file"),
                image_set_directory,
                os.path.basename(min(unlisted_paths)),
            )
        return readers


def read_image_ids(path: str) -> list[str]:
    """Return the unique image ids in a list file, without suffixes; [] for a VOC per-class list."""
    if "_" in get_stem(path) and re.match(
        rb"\s*\S+[ \t]+(-1|0|1)\s*([\r\n]|$)", read_file_head(path)
    ):
        return []
    lines = [line.replace("\\", "/") for _, line in read_lines(path)]
    image_ids = [
        os.path.splitext(line)[0] if get_suffix(line) in IMAGE_SUFFIXES else line for line in lines
    ]
    return list(dict.fromkeys(image_ids))


def resolve_label_paths(image_ids: Sequence[str], label_paths: Sequence[str]) -> list[str]:
    """Return the label path of each image id, or the expected path if the file does not exist."""
    if not label_paths:
        return []
    common_directory = os.path.commonpath(list(_group_by_directory(label_paths)))
    path_by_id = {normalize_name(get_stem(path)): path for path in label_paths}
    path_by_id |= {
        normalize_name(
            os.path.splitext(path)[0][len(common_directory) + 1 :].replace(os.sep, "/")
        ): path
        for path in label_paths
    }
    return [
        path_by_id.get(normalize_name(name))
        or path_by_id.get(normalize_name(name.rpartition("/")[2]))
        or os.path.join(common_directory, name + get_suffix(label_paths[0]))
        for name in image_ids
    ]


def add_background_images(
    context: ReadContext, builder: DatasetBuilder, image_paths: Collection[str]
) -> None:
    """Add `image_paths` as images without objects, or skip them if `labelled_only` is set."""
    if not image_paths:
        return
    count_text, first_path = (
        format_count(len(image_paths), "image"),
        context.tree.get_relative_path(min(image_paths)),
    )
    if context.read_labels and context.options.labelled_only:
        _log.info("Skipped %s without a label file (first: %s).", count_text, first_path)
        return
    if context.read_labels:
        _log.warning(
            "Treating %s without a label file as background, with no objects (first: %s). "
            "If they are not labelled yet, pass --labelled-only to prepare-data, "
            "or train with --set data.labelled_only=true.",
            count_text,
            first_path,
        )
    for image_path in image_paths:
        builder.add_image(image_path, image_path)


def _group_by_directory(paths: Sequence[str]) -> dict[str, list[str]]:
    groups: dict[str, list[str]] = defaultdict(list)
    for path in paths:
        groups[os.path.dirname(path)].append(path)
    return groups
