"""Detect results with a wrong box format or class ids, from their overlap with the ground truth."""

import logging
from dataclasses import replace
from pathlib import Path

import numpy as np

from divalign_cli.datasets.dataset import (
    Dataset,
    compute_box_areas,
    compute_offsets,
    find_duplicate_rows,
)
from divalign_cli.datasets.names import format_count
from divalign_cli.errors import InputError
from divalign_cli.structures import DetectionTable

_log = logging.getLogger(__name__)

MIN_OVERLAP_SCORE_RATIO = 2  # the factor by which an alternative convention must score higher
_MAX_SAMPLE_SIZE = 1000
_MAX_PAIRS_PER_BLOCK = 50_000
_MIN_SAMPLE_SIZE = 20  # detections needed to warn about low overlap


def select_top_score_rows(scores: np.ndarray, ground_truth: Dataset) -> np.ndarray:
    """Return the rows of the highest `scores`, at most one per ground-truth box, best first."""
    count = min(len(scores), len(ground_truth.labels), _MAX_SAMPLE_SIZE)
    rows = np.argpartition(-scores, count - 1)[:count] if count else np.arange(0)
    return rows[np.argsort(-scores[rows], kind="stable")]


def compute_overlap_score(
    detections: DetectionTable, ground_truth: Dataset, *, by_class: bool = False
) -> float:
    """Return the mean squared IoU of `detections` with their best-overlapping ground-truth boxes.

    It is 1 for perfect boxes and near 0 for random ones. With `by_class`, a detection whose class
    differs from that of its box contributes 0.
    """
    ious, labels = _find_best_overlaps(detections, ground_truth)
    return float(
        (ious**2 * ((labels == detections.labels) | (not by_class))).sum() / max(len(ious), 1)
    )


def validate_results(
    path: Path, table: DetectionTable, ground_truth: Dataset, *, classes_matched_by_name: bool
) -> None:
    """Raise `InputError` for boxes in another format, and warn about other likely errors.

    If `classes_matched_by_name`, the class ids cannot be wrong and are not checked.
    """
    if duplicate_count := len(
        find_duplicate_rows(table.image_indices, table.boxes_xyxy, table.labels, table.scores)
    ):
        _log.warning(
            "%s repeats %s exactly, and each duplicate counts as a false positive. "
            "If the detector wrote to it twice, remove it and run the detector once.",
            path,
            format_count(duplicate_count, "detection"),
        )
    sample = table.select_rows(select_top_score_rows(table.scores, ground_truth))
    if not len(sample.scores):
        return
    _check_box_format(path, sample, ground_truth)
    ious, labels = _find_best_overlaps(sample, ground_truth)
    if len(ious) >= _MIN_SAMPLE_SIZE and np.mean(ious >= 0.5) < 0.02:
        _log.warning(
            "%s: hardly any of the top-scoring detections overlaps an object. Check that they were "
            "made on the images of %s, and scaled back to their original size.",
            path,
            ground_truth.source,
        )
    if not classes_matched_by_name:
        is_matched = ious >= 0.5
        _check_class_ids(path, table, ground_truth, sample.labels[is_matched], labels[is_matched])


def _find_best_overlaps(
    sample: DetectionTable, ground_truth: Dataset
) -> tuple[np.ndarray, np.ndarray]:
    """Return each detection's maximum IoU with a box of any class, and that box's label or -1."""
    box_counts = np.diff(ground_truth.box_starts)[sample.image_indices]
    ious, labels = np.zeros(len(box_counts)), np.full(len(box_counts), -1)
    block_starts = np.flatnonzero(np.diff(np.cumsum(box_counts) // _MAX_PAIRS_PER_BLOCK)) + 1
    for block in np.split(np.arange(len(box_counts)), block_starts):
        offsets, detection_indices = (
            compute_offsets(box_counts[block]),
            np.repeat(block, box_counts[block]),
        )
        rows = ground_truth.box_starts[sample.image_indices[detection_indices]] + np.arange(
            offsets[-1]
        )
        rows -= np.repeat(offsets[:-1], box_counts[block])
        detected_boxes, ground_truth_boxes = (
            sample.boxes_xyxy[detection_indices].astype(np.float64),
            ground_truth.boxes_xyxy[rows],
        )
        intersection_wh = np.minimum(detected_boxes[:, 2:], ground_truth_boxes[:, 2:]) - np.maximum(
            detected_boxes[:, :2], ground_truth_boxes[:, :2]
        )
        intersections = intersection_wh.clip(0).prod(axis=1)
        pair_ious = intersections / np.maximum(
            compute_box_areas(detected_boxes)
            + compute_box_areas(ground_truth_boxes)
            - intersections,
            1e-12,
        )
        np.maximum.at(ious, detection_indices, pair_ious)
        is_best = (pair_ious == ious[detection_indices]) & (pair_ious > 0)
        labels[detection_indices[is_best]] = ground_truth.labels[rows[is_best]]
    return ious, labels


def _check_box_format(path: Path, sample: DetectionTable, ground_truth: Dataset) -> None:
    boxes = sample.boxes_xyxy.astype(np.float64)
    # The first two and the last two values of each bbox, as written in the file.
    first_pair, second_pair = boxes[:, :2], boxes[:, 2:] - boxes[:, :2]
    advice = "Write each bbox as [x, y, width, height] in pixels, from the top left corner."
    if (
        second_pair.any()
        and np.abs([first_pair, second_pair]).max() <= 1.5 < ground_truth.boxes_xyxy.max() / 2
    ):
        raise InputError(f"{path}: the boxes are fractions of the image. {advice}")
    boxes_by_format = {
        "two corners": np.hstack([first_pair, second_pair]),
        "the centre and the size": np.hstack(
            [first_pair - second_pair / 2, first_pair + second_pair / 2]
        ),
        "two corners with y before x": np.hstack([first_pair[:, ::-1], second_pair[:, ::-1]]),
        "y, x, height and width": boxes[:, [1, 0, 3, 2]],
    }
    score_by_format = {
        box_format: compute_overlap_score(replace(sample, boxes_xyxy=converted_boxes), ground_truth)
        for box_format, converted_boxes in boxes_by_format.items()
    }
    box_format = max(score_by_format, key=score_by_format.__getitem__)
    if score_by_format[box_format] > max(
        MIN_OVERLAP_SCORE_RATIO * compute_overlap_score(sample, ground_truth), 0.1
    ):
        message = (
            f"{path}: the boxes fit the objects far better when read as {box_format}. {advice}"
        )
        # With less total overlap, the higher score may be a coincidence.
        if score_by_format[box_format] * len(boxes) >= 3 and not path.is_dir():
            raise InputError(message)
        _log.warning("%s", message)


def _check_class_ids(
    path: Path,
    table: DetectionTable,
    ground_truth: Dataset,
    predicted_labels: np.ndarray,
    matched_labels: np.ndarray,
) -> None:
    """Warn if the class ids appear to be shifted or permuted relative to `ground_truth`.

    `predicted_labels` and `matched_labels` are the classes of the matched detections and of their
    ground-truth boxes.
    """
    confused_labels: dict[int, int] = {}
    for label in np.unique(predicted_labels).tolist():
        counts = np.bincount(matched_labels[predicted_labels == label])
        if counts.argmax() != label and counts.max() >= 0.8 * counts.sum():
            confused_labels[label] = int(counts.argmax())
    # A weak detector confuses a class or two, but not in a chain (a as b, and b as c).
    is_chained = not confused_labels.keys().isdisjoint(confused_labels.values())
    last_label = len(ground_truth.classes) - 1
    if (
        is_chained
        or np.isin(predicted_labels, [*confused_labels]).sum() > len(predicted_labels) / 2
    ):
        pairs = [
            f'"{ground_truth.classes[predicted]}" on "{ground_truth.classes[actual]}"'
            for predicted, actual in confused_labels.items()
        ]
        evidence = f"they put {', '.join(pairs[:4])}"
    elif (
        0 in table.labels,
        last_label in table.labels,
        0 in ground_truth.labels,
        last_label in ground_truth.labels,
    ) == (
        (True, False, False, True)  # zero-based ids against Roboflow's leading supercategory
    ):
        evidence = (
            f'they have "{ground_truth.classes[0]}", which has no objects, '
            f'and no "{ground_truth.classes[-1]}"'
        )
    else:
        return
    _log.warning(
        "%s: the detections' class numbers seem not to be those of %s: %s. If so, the metrics are "
        'wrong. Name the classes, as "category" in each record or in classes.txt in the results '
        "directory.",
        path,
        ground_truth.source,
        evidence,
    )
