"""Records and helper functions that describe the directory layout of a benchmark."""

import logging
import os
import re
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace

import numpy as np

from divalign_cli.datasets.classes import remap_classes
from divalign_cli.datasets.dataset import filter_dataset_boxes
from divalign_cli.datasets.file_tree import (
    FileTree,
    filter_by_suffix,
    get_stem,
    iter_listing_paths,
    resolve_path_case,
)
from divalign_cli.datasets.formats import voc
from divalign_cli.datasets.formats.per_image_files import LabelFileParser, read_image_ids
from divalign_cli.datasets.names import format_count, normalize_name
from divalign_cli.datasets.unvalidated import (
    DatasetBuilder,
    ReadContext,
    SplitReader,
    UnvalidatedDataset,
)
from divalign_cli.errors import InputError

_log = logging.getLogger(__name__)


@dataclass(frozen=True)
class BenchmarkVariant:
    """Options that select a variant of a benchmark, where the papers do not specify one."""

    magnification: str | None = None  # M5
    fog: str | None = None  # Foggy Cityscapes


@dataclass(frozen=True)
class ExpectedSplit:
    """The published counts and classes of a benchmark split, used to verify a download."""

    expected_paths: str  # the split's source paths, as shown in messages
    image_count: int | None = None
    # per class, excluding difficult boxes
    box_counts: Mapping[str, int] = field(default_factory=dict)
    classes: Sequence[str] = ()  # the labelled classes, if a subset of the benchmark's


@dataclass(frozen=True)
class Benchmark:
    """A published benchmark: its classes, its splits, and a function that finds them on disk."""

    classes: Sequence[str]
    splits: Mapping[str, ExpectedSplit]
    find_splits: Callable[[ReadContext, BenchmarkVariant], list[SplitReader]]
    variant_fields: Sequence[str] = ()  # the fields of `BenchmarkVariant` that apply
    has_extra_classes: bool = False  # the download is known to contain other classes too
    split_aliases: Mapping[str, str] = field(default_factory=dict)  # alias -> split name


def apply_benchmark_classes(
    unvalidated: UnvalidatedDataset, benchmark: Benchmark, split: str
) -> UnvalidatedDataset:
    """Restrict `unvalidated` to the benchmark's classes, in the benchmark's order and spelling."""
    dataset, classes = unvalidated.dataset, benchmark.splits[split].classes or benchmark.classes
    box_counts = np.bincount(dataset.labels, minlength=len(dataset.classes)).tolist()
    dropped_classes = [
        f'{format_count(count, "box")} of "{name}"'
        for name, count in zip(dataset.classes, box_counts, strict=True)
        if count and normalize_name(name) not in classes
    ]
    if dropped_classes:
        level = logging.INFO if benchmark.has_extra_classes else logging.WARNING
        _log.log(
            level,
            "Dropped classes that the benchmark does not use: %s.",
            ", ".join(dropped_classes),
        )
    # The papers evaluate without KITTI's DontCare regions.
    dataset = remap_classes(
        filter_dataset_boxes(dataset, ~dataset.is_ignore_region), dataset.classes, classes
    )
    dataset = replace(
        dataset, category_ids=tuple(benchmark.classes.index(name) + 1 for name in classes)
    )
    return replace(unvalidated, dataset=dataset, lenient=True)


def resolve_subpath(directory: str, *components: str) -> str:
    """Join `components` onto `directory`, matching existing paths case-insensitively."""
    return resolve_path_case(os.path.join(directory, *components))


@dataclass(frozen=True)
class LabelDirectoryPair:
    """A directory of label files and the directory of the corresponding images."""

    label_directory: str
    image_directory: str
    image_ids: Sequence[str] | None = None  # None selects every label file


def read_label_directories(
    context: ReadContext,
    pairs: Sequence[LabelDirectoryPair],
    parse_file: LabelFileParser = voc.parse_voc_file,
    extension: str = ".xml",
) -> UnvalidatedDataset:
    """Parse the label files with suffix `extension` in each of `pairs` using `parse_file`.

    Labels are matched to images only within a pair, because other domains may reuse file names.
    """
    tree = context.tree
    builder = DatasetBuilder(tree)
    for pair in pairs:
        label_files = filter_by_suffix(
            {pair.label_directory: tree.listing.get(pair.label_directory, [])}, [extension]
        )
        image_files = {pair.image_directory: tree.image_listing.get(pair.image_directory, [])}
        label_paths, image_paths = (
            {normalize_name(get_stem(path)): path for path in iter_listing_paths(listing)}
            for listing in (label_files, image_files)
        )
        default_suffix = os.path.splitext(next(iter(image_paths.values()), "a.jpg"))[1]
        for image_id in (
            map(get_stem, label_paths.values()) if pair.image_ids is None else pair.image_ids
        ):
            label_path = label_paths.get(normalize_name(image_id)) or os.path.join(
                pair.label_directory, image_id + extension
            )
            image_path = image_paths.get(normalize_name(image_id)) or os.path.join(
                pair.image_directory, image_id + default_suffix
            )
            builder.add_image(image_path, label_path)
            with builder.collect_parse_errors(label_path):
                parse_file(builder, label_path)
    return builder.build()


def find_voc_roots(tree: FileTree, patterns: Mapping[str, str]) -> dict[str, str]:
    """Map each key of `patterns` to the VOC root directory whose path matches its regex.

    Path components are compared in lower case without punctuation; the innermost match wins.
    """
    roots: dict[str, str] = {}
    for directory in tree.listing:
        root, name = os.path.split(directory)
        if name.lower() != "annotations":
            continue
        components = [
            re.sub(r"[\W_]", "", component.lower()) for component in reversed(root.split(os.sep))
        ]
        matching_keys = (
            key
            for component in components
            for key, pattern in patterns.items()
            if re.search(pattern, component)
        )
        if (key := next(matching_keys, None)) and roots.setdefault(key, root) != root:
            raise InputError(f"Both {roots[key]} and {root} match {key}. Move one elsewhere.")
    return roots


def make_voc_directory_pair(root: str, *image_sets: str) -> LabelDirectoryPair:
    """Select the images listed in `ImageSets/Main/<image_set>.txt`; all if no set is passed."""
    image_set_directory = resolve_subpath(root, "ImageSets", "Main")
    image_ids = [
        image_id
        for image_set in image_sets
        for image_id in read_image_ids(resolve_subpath(image_set_directory, f"{image_set}.txt"))
    ]
    return LabelDirectoryPair(
        resolve_subpath(root, "Annotations"),
        resolve_subpath(root, "JPEGImages"),
        list(dict.fromkeys(image_ids)) if image_sets else None,
    )


def has_image_set(root: str, name: str) -> bool:
    return os.path.isfile(resolve_subpath(root, "ImageSets", "Main", f"{name}.txt"))


def make_voc_split(
    context: ReadContext, split_name: str, root: str, *image_sets: str
) -> SplitReader:
    return SplitReader(
        split_name,
        root,
        lambda: read_label_directories(context, [make_voc_directory_pair(root, *image_sets)]),
    )
