"""Pascal VOC to Clipart1k, Watercolor2k and Comic2k (Inoue et al., CVPR 2018)."""

import logging
from collections.abc import Sequence
from dataclasses import replace
from functools import partial

from divalign_cli.datasets.benchmarks.base import (
    Benchmark,
    BenchmarkVariant,
    ExpectedSplit,
    find_voc_roots,
    make_voc_directory_pair,
    make_voc_split,
    read_label_directories,
)
from divalign_cli.datasets.dataset import filter_dataset_boxes
from divalign_cli.datasets.unvalidated import ReadContext, SplitReader, UnvalidatedDataset

_log = logging.getLogger(__name__)

_CLASSES = (
    *("aeroplane", "bicycle", "bird", "boat", "bottle", "bus", "car", "cat", "chair", "cow"),
    *("diningtable", "dog", "horse", "motorbike", "person", "pottedplant", "sheep", "sofa"),
    *("train", "tvmonitor"),
)
_WATERCOLOR_COMIC_CLASSES = ("bicycle", "bird", "car", "cat", "dog", "person")
_DIRECTORY_PATTERNS = {
    "VOC2007": "voc2007",
    "VOC2012": "voc2012",
    "clipart": "clipart",
    "watercolor": "watercolou?r",
    "comic": "comic",
}
# Split name -> (root name, *image sets). Clipart is evaluated on all of its images. The `extra`
# image sets of Watercolor and Comic contain only dummy boxes.
_TEST_SPLITS = {
    "voc": ("VOC2007", "test"),
    "clipart": ("clipart", "train", "test"),
    "watercolor": ("watercolor", "test"),
    "comic": ("comic", "test"),
}


def _find_splits(context: ReadContext, _: BenchmarkVariant) -> list[SplitReader]:
    roots = find_voc_roots(context.tree, _DIRECTORY_PATTERNS)
    readers = [
        make_voc_split(context, name, roots[root_name], *image_sets)
        for name, (root_name, *image_sets) in _TEST_SPLITS.items()
        if root_name in roots
    ]
    voc_roots = [roots[year] for year in ("VOC2007", "VOC2012") if year in roots]
    if len(voc_roots) == 1:
        _log.warning(
            "The papers train on both VOC2007 and VOC2012, but only %s was found.", voc_roots[0]
        )
    if voc_roots:
        readers.append(
            SplitReader("train", voc_roots[0], partial(_read_train_split, context, voc_roots))
        )
    return readers


def _read_train_split(context: ReadContext, roots: Sequence[str]) -> UnvalidatedDataset:
    unvalidated = read_label_directories(
        context, [make_voc_directory_pair(root, "trainval") for root in roots]
    )
    return replace(
        unvalidated,
        dataset=filter_dataset_boxes(unvalidated.dataset, ~unvalidated.dataset.difficult),
    )


VOC_ART = Benchmark(
    _CLASSES,
    {
        "train": ExpectedSplit("VOCdevkit/VOC2007 and VOCdevkit/VOC2012", 16_551),
        "voc": ExpectedSplit("VOCdevkit/VOC2007", 4_952),
        "clipart": ExpectedSplit("clipart", 1_000),
        "watercolor": ExpectedSplit("watercolor", 1_000, classes=_WATERCOLOR_COMIC_CLASSES),
        "comic": ExpectedSplit("comic", 1_000, classes=_WATERCOLOR_COMIC_CLASSES),
    },
    _find_splits,
)
