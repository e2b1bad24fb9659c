"""Class-agnostic NMS of deployed detections, and the test of whether a dataset permits it."""

from collections import Counter
from collections.abc import Iterator

import numpy as np

from divalign_cli.datasets import Dataset
from divalign_cli.metrics.arrays import BoolArray
from divalign_cli.metrics.box_pairs import find_overlapping_pairs
from divalign_cli.structures import Detections, DetectionTable

_MIN_IOU = 0.7
# Fewer coinciding labels than this, for a pair of classes, count as annotation errors.
_MIN_PAIR_COUNT = 2
_MIN_PAIR_FRACTION = 0.01  # of the objects of the rarer class


def get_agnostic_nms_iou(per_class_nms_iou: float) -> float:
    """Return the IoU threshold, which never removes a box that per-class NMS kept on purpose."""
    return max(_MIN_IOU, per_class_nms_iou)


def compute_agnostic_nms_mask(
    detections: Detections | DetectionTable, iou_threshold: float
) -> BoolArray:
    """Return the (N,) mask of the rows that greedy NMS keeps in each image, ignoring labels."""
    keep_mask = np.ones(len(detections.scores), np.bool_)
    for rows in _iter_ranked_image_rows(detections):
        boxes_xyxy = detections.boxes_xyxy[rows]
        ranks, other_ranks, _ = find_overlapping_pairs(boxes_xyxy, boxes_xyxy, iou_threshold)
        is_ordered = ranks < other_ranks
        # `ranks` ascends, so each row's own outcome is final before it suppresses another.
        for row, lower_row in zip(
            rows[ranks[is_ordered]].tolist(), rows[other_ranks[is_ordered]].tolist(), strict=True
        ):
            if keep_mask[row]:
                keep_mask[lower_row] = False
    return keep_mask


def find_coinciding_classes(dataset: Dataset, iou_threshold: float) -> list[tuple[str, str]]:
    """Return the class pairs whose labels regularly overlap by more than `iou_threshold`.

    Class-agnostic NMS would remove correct detections of such a pair.
    """
    is_object = ~dataset.ignored
    pair_counts = Counter[tuple[int, int]]()
    for image_index in range(len(dataset)):
        box_slice = dataset.get_box_slice(image_index)
        labels = dataset.labels[box_slice][is_object[box_slice]]
        if len(set(labels.tolist())) > 1:
            boxes_xyxy = dataset.boxes_xyxy[box_slice][is_object[box_slice]]
            rows, other_rows, _ = find_overlapping_pairs(boxes_xyxy, boxes_xyxy, iou_threshold)
            pair_counts.update(zip(labels[rows].tolist(), labels[other_rows].tolist(), strict=True))
    object_counts = np.bincount(dataset.labels[is_object])
    return [
        (dataset.classes[first], dataset.classes[second])
        for (first, second), count in pair_counts.most_common()
        if first < second
        and count >= max(_MIN_PAIR_COUNT, _MIN_PAIR_FRACTION * object_counts[[first, second]].min())
    ]


def _iter_ranked_image_rows(detections: Detections | DetectionTable) -> Iterator[np.ndarray]:
    """Yield the rows of each image, by descending score."""
    if isinstance(detections, Detections):
        yield np.argsort(-detections.scores, kind="stable")
        return
    order = np.lexsort([-detections.scores, detections.image_indices])
    yield from np.split(order, np.flatnonzero(np.diff(detections.image_indices[order])) + 1)
