"""Sort detections into the order in which they are matched, and apply the detection limit."""

import logging
from dataclasses import dataclass

import numpy as np

from divalign_cli.datasets.dataset import Dataset
from divalign_cli.errors import InputError
from divalign_cli.metrics.arrays import (
    FloatArray,
    IndexArray,
    argsort_stable,
    compute_dense_ranks,
    compute_run_lengths,
    concatenate_ranges,
)
from divalign_cli.structures import DetectionTable

_log = logging.getLogger(__name__)

DEFAULT_MAX_DETECTIONS = 100


@dataclass(frozen=True, eq=False)
class RankedDetections:
    """N detections sorted by class, then by descending raw score. A *rank* indexes this order.

    A *group* is one class in one image. A detection can match only a box of its own group.
    """

    rows: IndexArray  # (N,), each detection's row in the `DetectionTable`
    scores: FloatArray  # (N,), uncalibrated
    labels: IndexArray  # (N,)
    image_indices: IndexArray  # (N,), indices into the dataset
    group_keys: IndexArray  # (N,)
    ranks_within_group: IndexArray  # (N,), 0 for the highest score of each group
    ranks_sorted_by_group: IndexArray  # (N,), the ranks, sorted by group
    class_offsets: IndexArray  # (K + 1,); class k has ranks class_offsets[k]:class_offsets[k + 1]


def compute_group_keys(
    ground_truth: Dataset, image_indices: np.ndarray, labels: np.ndarray
) -> IndexArray:
    return image_indices.astype(np.int64, copy=False) * len(ground_truth.classes) + labels


def rank_detections(
    ground_truth: Dataset, detections: DetectionTable, max_detections: int | None
) -> RankedDetections:
    """Sort the detections and keep the top `max_detections` of each group.

    Tied scores are ordered by image id and then by row, as in pycocotools.
    """
    if not (np.isfinite(detections.scores).all() and np.isfinite(detections.boxes_xyxy).all()):
        raise InputError(
            f"Some detections for {ground_truth.source} contain NaN or infinity, so they cannot "
            "be scored. Training has probably diverged: train again with a lower learning rate."
        )
    scores = detections.scores.astype(np.float64, copy=False)
    labels = detections.labels.astype(np.int64, copy=False)
    rows = argsort_stable(_rank_image_ids(ground_truth)[detections.image_indices])
    rows = rows[argsort_stable((labels * len(scores) + compute_dense_ranks(-scores))[rows])]
    group_keys = compute_group_keys(ground_truth, detections.image_indices, labels)[rows]

    group_order = argsort_stable(group_keys)
    ranks_within_group = np.empty_like(group_order)
    ranks_within_group[group_order] = concatenate_ranges(
        0, compute_run_lengths(group_keys[group_order])
    )
    limit = max_detections or compute_max_detections(ground_truth, per_class=True)
    if not max_detections and limit > DEFAULT_MAX_DETECTIONS:
        _log.warning(
            f"{ground_truth.source} has up to {limit // 2} objects of one class in an image, "
            f"so {limit} detections per image and class are scored. For COCO's limit, pass "
            f"--max-detections {DEFAULT_MAX_DETECTIONS}."
        )
    keep_mask = ranks_within_group < limit
    if not keep_mask.all():
        rows, group_keys, ranks_within_group = (
            rows[keep_mask],
            group_keys[keep_mask],
            ranks_within_group[keep_mask],
        )
        group_order = argsort_stable(group_keys)
    labels = labels[rows]
    image_indices = detections.image_indices[rows].astype(np.int64, copy=False)
    class_offsets = np.searchsorted(labels, np.arange(len(ground_truth.classes) + 1))
    return RankedDetections(
        rows,
        scores[rows],
        labels,
        image_indices,
        group_keys,
        ranks_within_group,
        group_order,
        class_offsets,
    )


def _rank_image_ids(ground_truth: Dataset) -> IndexArray:
    """Return each image's rank by id. Decimal ids are zero-padded so that they sort numerically."""
    image_ids = ground_truth.image_ids
    if len(image_ids) and np.strings.isdecimal(image_ids).all():
        image_ids = np.strings.zfill(image_ids, np.strings.str_len(image_ids).max())
    return np.argsort(np.argsort(image_ids, kind="stable"))


def compute_max_detections(
    dataset: Dataset,
    default_limit: int = DEFAULT_MAX_DETECTIONS,
    *,
    min_detections_per_object: int = 1,
    per_class: bool = False,
) -> int:
    """Return the per-image detection limit: `default_limit`, unless `dataset` is too dense for it.

    It is too dense if `default_limit` is below `min_detections_per_object` times the maximum object
    count of an image. The limit is then twice that count, which allows for false positives that
    outrank true positives. With `per_class`, objects are counted per class, without ignored boxes.
    """
    group_keys = dataset.image_indices
    if per_class:
        group_keys = compute_group_keys(dataset, group_keys, dataset.labels)[~dataset.ignored]
    max_object_count = int(compute_run_lengths(np.sort(group_keys)).max(initial=0))
    return (
        default_limit
        if min_detections_per_object * max_object_count <= default_limit
        else 2 * max_object_count
    )
