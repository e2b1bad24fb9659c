"""Unlabelled sources: a directory of images and videos, or a single image or video file."""

import os
import re
from collections import defaultdict
from collections.abc import Sequence
from functools import partial

from divalign_cli.datasets.file_tree import (
    ARCHIVE_SUFFIXES,
    FileTree,
    get_stem,
    get_suffix,
    iter_listing_paths,
)
from divalign_cli.datasets.frame_sampling import sample_frames
from divalign_cli.datasets.names import infer_split_type
from divalign_cli.datasets.parsing import (
    MAX_FILE_BYTES,
    MAX_LABEL_FILE_BYTES,
    check_file_size,
    parse_numeric_rows,
    read_file_head,
)
from divalign_cli.datasets.unvalidated import (
    DatasetBuilder,
    ReadContext,
    SplitReader,
    UnvalidatedDataset,
)
from divalign_cli.errors import InputError
from divalign_cli.media.frame_readers import has_multiple_frames
from divalign_cli.media.images import IMAGE_SUFFIXES
from divalign_cli.media.video import VIDEO_SUFFIXES
from divalign_cli.runtime.generated_images import drop_generated_images

_IMAGE_AND_BOX_PATTERN = re.compile(rb"\.(jpe?g|png|bmp|ppm|tiff?|webp)([ \t,;]+[\d.]+){4}")


def find_splits(context: ReadContext) -> list[SplitReader]:
    tree = context.tree
    splits: dict[str, list[str]] = defaultdict(list)
    suffixes = IMAGE_SUFFIXES if context.read_labels else IMAGE_SUFFIXES | VIDEO_SUFFIXES
    for directory, names in tree.list_source_files(*suffixes).items():
        paths = list(iter_listing_paths({directory: names}))
        if paths := paths if tree.source_file else drop_generated_images(tree.root, paths):
            splits[infer_split_type(tree.get_relative_path(directory)) or "all"] += paths
    if not splits and (
        video := next(iter_listing_paths(tree.list_source_files(*VIDEO_SUFFIXES)), None)
    ):
        raise InputError(
            f"{video} is a video, which has no labels. Pass it to predict, or as --unlabelled."
        )
    skip_bad = context.options.skip_bad
    return [
        make_unlabelled_split(tree, name, paths, skip_bad, sample_videos=not context.read_labels)
        for name, paths in splits.items()
    ]


def make_unlabelled_split(
    tree: FileTree,
    split_name: str,
    paths: Sequence[str],
    skip_bad: bool = False,
    *,
    sample_videos: bool = False,
) -> SplitReader:
    """Return a reader for the images in `paths`.

    With `sample_videos`, sampled frames replace each video, animation and TIFF stack.
    """
    source_path = os.path.commonpath([os.path.dirname(path) for path in paths])
    return SplitReader(
        split_name,
        source_path,
        partial(_read_split, tree, paths, skip_bad, sample_videos),
        is_labelled=False,
    )


def reject_unrecognized_label_files(tree: FileTree, format_names: Sequence[str]) -> None:
    """Raise `InputError` if `tree` has possible label files that match none of `format_names`."""
    if tree.source_file:
        unrecognized_paths = (
            []
            if get_suffix(tree.source_file) in IMAGE_SUFFIXES | VIDEO_SUFFIXES
            else [tree.source_file]
        )
    else:
        image_stems = set(map(get_stem, iter_listing_paths(tree.image_listing)))
        unrecognized_paths = [
            *iter_listing_paths(
                tree.list_source_files(".json", ".jsonl", ".xml", ".csv", ".tsv", ".xlsx", ".xls")
            ),
            *iter_listing_paths(tree.list_source_files(*ARCHIVE_SUFFIXES)),
            *(
                path
                for path in iter_listing_paths(tree.list_source_files(".txt"))
                if _is_possible_label_file(path, image_stems)
            ),
        ]
    if not unrecognized_paths:
        return
    path, head = unrecognized_paths[0], read_file_head(unrecognized_paths[0])
    hint = "" if tree.source_file else " To read the images without labels, pass --format images."
    reject_archive(path, hint)
    if os.path.isfile(path):
        check_file_size(path, MAX_FILE_BYTES if head.strip() else MAX_LABEL_FILE_BYTES)
    if not head.strip():
        raise InputError(f"{path} is empty or cannot be opened. Export the labels again.")
    if get_suffix(path) == ".txt" and parse_numeric_rows(head):
        layout = (
            "MOTChallenge's layout, which" if get_stem(path) in ("gt", "det") else "a layout that"
        )
        raise InputError(
            f"{path} has numeric rows in {layout} is not "
            "supported. Convert them to a CSV with the columns filename, class, xmin, ymin, xmax, "
            f"ymax.{hint}"
        )
    others_note = (
        f" (nor are {len(unrecognized_paths) - 1:,} more files)"
        if len(unrecognized_paths) > 1
        else ""
    )
    raise InputError(
        f"{path} is not in a known annotation format{others_note}: {', '.join(format_names)}. "
        f"If it should be, pass --format to see the parse error.{hint}"
    )


def reject_archive(path: str, hint: str = "") -> None:
    if get_suffix(path) in ARCHIVE_SUFFIXES:
        raise InputError(f"{path} is an archive. Unpack it, and pass the directory.{hint}")


def _is_possible_label_file(path: str, image_stems: set[str]) -> bool:
    """Return whether a text file has the stem of an image or contains rows of numbers."""
    head = read_file_head(path)
    return get_stem(path) in image_stems or bool(
        _IMAGE_AND_BOX_PATTERN.search(head) or parse_numeric_rows(head)
    )


def _read_split(
    tree: FileTree, paths: Sequence[str], skip_bad: bool, sample_videos: bool
) -> UnvalidatedDataset:
    video_paths = list(filter(has_multiple_frames, paths)) if sample_videos else []
    video_path_set = set(video_paths)
    image_paths = [path for path in paths if path not in video_path_set]
    sample = sample_frames(tree, video_paths, skip_bad=skip_bad) if video_paths else None
    # If there are only frames, use their cache directory as the root to keep names short.
    builder = DatasetBuilder(FileTree(sample.directory) if sample and not image_paths else tree)
    for path in image_paths:
        builder.add_image(path, path)
    for video, path in sample.frames if sample else ():
        builder.add_image(path, path, video)
    return builder.build()
