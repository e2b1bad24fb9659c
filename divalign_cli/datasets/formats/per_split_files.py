"""Shared code for formats with one annotation file per split."""

import logging
import os
from collections.abc import Callable, Sequence
from functools import partial

from divalign_cli.datasets.file_tree import get_stem, iter_listing_paths
from divalign_cli.datasets.names import infer_split_type, mask_split_names
from divalign_cli.datasets.parsing import read_file_head
from divalign_cli.datasets.unvalidated import (
    DatasetBuilder,
    ReadContext,
    SplitReader,
    UnvalidatedDataset,
)
from divalign_cli.errors import InputError

_log = logging.getLogger(__name__)


_MAX_FILES_PER_DIRECTORY = (
    500  # A larger directory has one file per image, so its files are not probed.
)


def find_annotation_files(
    context: ReadContext,
    format_name: str,
    suffixes: Sequence[str],
    matches_format: Callable[[bytes], object],
) -> list[str]:
    """Return the files with one of `suffixes` whose head satisfies `matches_format`.

    If none match and `format_name` is forced, return all files with those suffixes.
    """
    tree = context.tree
    is_forced = context.is_format_forced(format_name)
    if is_forced and tree.source_file:
        return [tree.source_file]
    listing = tree.list_source_files(*suffixes)
    paths = list(
        iter_listing_paths(
            {
                directory: names
                for directory, names in listing.items()
                if len(names) <= _MAX_FILES_PER_DIRECTORY
            }
        )
    )
    matched_paths = {path for path in paths if matches_format(read_file_head(path))}
    if not matched_paths:
        return paths if is_forced else []
    # Include an empty `val.json` next to a valid `train.json`, so that it gets reported.
    matched_paths |= {
        path for path in paths if infer_split_type(get_stem(path)) and not read_file_head(path)
    }
    patterns = {mask_split_names(tree.get_relative_path(path)) for path in matched_paths}
    for path in paths:
        if path not in matched_paths and mask_split_names(tree.get_relative_path(path)) in patterns:
            _log.warning(
                "Skipped %s: it is named like a split, but is not in %s format.", path, format_name
            )
    return [path for path in paths if path in matched_paths]


def make_split_readers(
    context: ReadContext,
    paths: Sequence[str],
    read_file: Callable[[ReadContext, str], UnvalidatedDataset],
) -> list[SplitReader]:
    return [
        SplitReader(
            infer_split_from_path(context, path) or "all", path, partial(read_file, context, path)
        )
        for path in paths
    ]


def infer_split_from_path(context: ReadContext, path: str) -> str | None:
    return infer_split_type(context.tree.get_relative_path(path))


def add_image_records[T](
    context: ReadContext,
    builder: DatasetBuilder,
    path: str,
    image_records: Sequence[tuple[str, T]],
    add_annotations: Callable[[DatasetBuilder, T], None],
) -> None:
    """Add each (image name, record) from the file at `path`, calling `add_annotations` on it."""
    names = [name for name, _ in image_records]
    if not all(map(str.strip, names)):
        raise InputError(f"{path}: an entry has no image name. Export the file again.")
    for (name, record), image_path in zip(
        image_records, locate_images(context, path, names), strict=True
    ):
        builder.add_image(image_path, path)
        with builder.collect_parse_errors(f"{path}, image {name}"):
            add_annotations(builder, record)


def locate_images(
    context: ReadContext, annotation_path: str, image_names: Sequence[str], split: str = ""
) -> list[str]:
    """Resolve `image_names`, as written in the file at `annotation_path`, to image paths."""
    split_type = infer_split_type(split) or infer_split_from_path(context, annotation_path)
    return context.locator.resolve_image_paths(
        image_names, os.path.dirname(annotation_path), split_type
    )
