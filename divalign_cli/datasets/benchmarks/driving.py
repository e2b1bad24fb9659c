"""Foggy Cityscapes, SIM10k and KITTI, following the protocol of Chen et al. (CVPR 2018)."""

import logging
import os
from collections.abc import Sequence
from dataclasses import replace
from functools import partial

import numpy as np

from divalign_cli.datasets.benchmarks.base import (
    Benchmark,
    BenchmarkVariant,
    ExpectedSplit,
    LabelDirectoryPair,
    has_image_set,
    make_voc_split,
    read_label_directories,
    resolve_subpath,
)
from divalign_cli.datasets.file_tree import FileTree
from divalign_cli.datasets.formats import cityscapes, kitti
from divalign_cli.datasets.formats.unlabelled import make_unlabelled_split
from divalign_cli.datasets.unvalidated import ReadContext, SplitReader, UnvalidatedDataset
from divalign_cli.errors import InputError

_log = logging.getLogger(__name__)

_FOG_LEVELS = ("0.005", "0.01", "0.02")
_CITYSCAPES_TRAIN = ExpectedSplit("Cityscapes' gtFine/train and leftImg8bit/train", 2_975)
_CITYSCAPES_VAL = ExpectedSplit("Cityscapes' gtFine/val and leftImg8bit/val", 500)
_KITTI_TRAIN = ExpectedSplit("KITTI's training/label_2 and training/image_2", 7_481)


def _find_cityscapes_split(
    context: ReadContext,
    split_name: str,
    cityscapes_split: str,
    image_suffixes: Sequence[str] = ("",),
) -> list[SplitReader]:
    """Return a reader named `split_name` for `cityscapes_split`, or [] if that split is absent."""
    if not (paths := cityscapes.find_instance_maps(context.tree).get(cityscapes_split)):
        return []
    if split_name != "unlabelled":
        return [
            SplitReader(
                split_name, paths[0], partial(_read_cityscapes, context, paths, image_suffixes)
            )
        ]
    image_paths = [
        image_path
        for image_suffix in image_suffixes
        for image_path in cityscapes.find_images(context, paths, image_suffix)
    ]
    return [make_unlabelled_split(context.tree, split_name, image_paths)]


def _read_cityscapes(
    context: ReadContext, paths: Sequence[str], image_suffixes: Sequence[str]
) -> UnvalidatedDataset:
    """Read a split with `crowd` cleared, as the papers' converter (yuhuayc/da-faster-rcnn) does."""
    unvalidated = cityscapes.read_cityscapes_split(context, paths, image_suffixes)
    return replace(
        unvalidated,
        dataset=replace(unvalidated.dataset, crowd=np.zeros_like(unvalidated.dataset.crowd)),
    )


def _find_foggy_splits(context: ReadContext, variant: BenchmarkVariant) -> list[SplitReader]:
    fog = variant.fog or _FOG_LEVELS[-1]
    if fog not in (*_FOG_LEVELS, "all"):
        raise InputError(f'There is no fog level "{fog}". Choose {", ".join(_FOG_LEVELS)} or all.')
    levels = _FOG_LEVELS if fog == "all" else [fog]
    readers = _find_cityscapes_split(context, "train", "train") + _find_cityscapes_split(
        context, "val", "val"
    )
    if any(
        "_foggy_beta_" in name for names in context.tree.image_listing.values() for name in names
    ):
        _log.info("Using fog level beta %s; pass --fog to select another.", ", ".join(levels))
        image_suffixes = [f"_foggy_beta_{level}" for level in levels]
        readers += _find_cityscapes_split(context, "unlabelled", "train", image_suffixes)
        readers += _find_cityscapes_split(context, "foggy", "val", image_suffixes)
    return readers


def _find_sim10k_splits(context: ReadContext, _: BenchmarkVariant) -> list[SplitReader]:
    readers = _find_cityscapes_split(context, "unlabelled", "train") + _find_cityscapes_split(
        context, "cityscapes", "val"
    )
    if root := _find_sim10k_root(context.tree):
        # The image set lists every image, and ships in a separate archive that is often omitted.
        image_sets = ["trainval10k"] if has_image_set(root, "trainval10k") else []
        readers.append(make_voc_split(context, "train", root, *image_sets))
    return readers


def _find_sim10k_root(tree: FileTree) -> str | None:
    roots = [
        os.path.dirname(directory)
        for directory in tree.list_source_files(".xml")
        if os.path.basename(directory).lower() == "annotations"
    ]
    if len(roots) > 1:  # SIM10k unpacks as "VOC2012", so the directory name does not identify it.
        named_roots = [root for root in roots if "sim10k" in tree.get_relative_path(root).lower()]
        if len(named_roots) != 1:
            raise InputError(f"Both {roots[0]} and {roots[1]} match SIM10k. Move one elsewhere.")
        roots = named_roots
    return next(iter(roots), None)


def _find_kitti_splits(context: ReadContext, _: BenchmarkVariant) -> list[SplitReader]:
    tree = context.tree
    readers = _find_cityscapes_split(context, "cityscapes-train", "train")
    readers += _find_cityscapes_split(context, "cityscapes", "val")
    label_directories, image_directories = (
        [directory for directory in tree.listing if os.path.basename(directory).lower() == name]
        for name in ("label_2", "image_2")
    )
    if len(label_directories) > 1:
        raise InputError(
            f"Both {label_directories[0]} and {label_directories[1]} match KITTI. "
            "Move one elsewhere."
        )
    if label_directories:
        # The label and image archives are often unpacked into separate directories.
        sibling_directory = resolve_subpath(os.path.dirname(label_directories[0]), "image_2")
        training_directories = [
            path for path in image_directories if os.path.dirname(path).lower().endswith("training")
        ]
        pair = LabelDirectoryPair(
            label_directories[0],
            sibling_directory
            if sibling_directory in image_directories or not training_directories
            else training_directories[0],
        )
        read_split = partial(
            read_label_directories, context, [pair], kitti.parse_kitti_file, ".txt"
        )
        readers.append(SplitReader("train", label_directories[0], read_split))
    return readers


FOGGY_CITYSCAPES = Benchmark(
    tuple(cityscapes.CLASS_NAMES_BY_LABEL_ID.values()),
    {
        "train": _CITYSCAPES_TRAIN,
        "val": _CITYSCAPES_VAL,
        "unlabelled": replace(_CITYSCAPES_TRAIN, expected_paths="leftImg8bit_foggy/train"),
        "foggy": replace(_CITYSCAPES_VAL, expected_paths="leftImg8bit_foggy/val"),
    },
    _find_foggy_splits,
    variant_fields=["fog"],
)
SIM10K = Benchmark(
    ("car",),
    {
        "train": ExpectedSplit("SIM10k's VOC2012", 10_000),
        "unlabelled": _CITYSCAPES_TRAIN,
        "cityscapes": _CITYSCAPES_VAL,
    },
    _find_sim10k_splits,
    has_extra_classes=True,
)
KITTI = Benchmark(
    ("car",),
    {"train": _KITTI_TRAIN, "cityscapes-train": _CITYSCAPES_TRAIN, "cityscapes": _CITYSCAPES_VAL},
    _find_kitti_splits,
    has_extra_classes=True,
    split_aliases={"kitti": "train"},  # KITTI has no public test labels, so it is also the test set
)
