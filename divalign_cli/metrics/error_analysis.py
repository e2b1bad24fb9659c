"""Error analysis: precision-recall curves, and the most confident false positives."""

from dataclasses import dataclass
from typing import Literal

import numpy as np

from divalign_cli.datasets.dataset import Dataset
from divalign_cli.metrics.arrays import FloatArray
from divalign_cli.metrics.matching import Matcher
from divalign_cli.metrics.options import ScoreOptions
from divalign_cli.metrics.overlaps import BoxOverlapCalculator
from divalign_cli.metrics.precision import compute_precision_curves
from divalign_cli.structures import DetectionTable

BACKGROUND_IOU_THRESHOLD = 0.1  # a detection with no IoU this high is a background error
FalsePositiveType = Literal[
    "duplicate", "wrong class", "loose box", "wrong class, loose box", "background"
]


@dataclass(frozen=True, eq=False)
class FalsePositive:
    """A false positive, with its error type and the ground-truth box that determines that type."""

    image_index: int
    box_xyxy: FloatArray  # (4,)
    label: int
    score: float  # uncalibrated
    error_type: FalsePositiveType
    ground_truth_row: int | None = None  # None for a background error
    iou: float = 0.0


@dataclass(frozen=True, eq=False)
class ErrorAnalysis:
    """A detector's precision-recall curves and highest-scoring false positives on one dataset."""

    precision_curves: dict[str, FloatArray]  # per class with objects, at COCO's recall thresholds
    false_positives: list[FalsePositive]  # by descending score, at most one per image


def analyze_errors(
    ground_truth: Dataset,
    detections: DetectionTable,
    options: ScoreOptions,
    max_false_positives: int,
) -> ErrorAnalysis:
    matcher = Matcher(ground_truth, detections, options.max_detections)
    matches = matcher.match_detections(options.iou)
    rows = matcher.ranking.rows[matches.is_evaluated & ~matches.is_true_positive]
    rows = rows[np.argsort(-detections.scores[rows], kind="stable")]
    top_index_per_image = np.sort(np.unique(detections.image_indices[rows], return_index=True)[1])
    return ErrorAnalysis(
        {
            ground_truth.classes[label]: curve
            for label, curve in compute_precision_curves(matches).items()
        },
        [
            _classify_false_positive(
                ground_truth, detections.select_rows(rows[[index]]), options.iou
            )
            for index in top_index_per_image[:max_false_positives]
        ],
    )


def _classify_false_positive(
    ground_truth: Dataset, detection: DetectionTable, iou_threshold: float
) -> FalsePositive:
    """Determine the error type of the false positive in the one-row table `detection`."""
    image_index, label = int(detection.image_indices[0]), int(detection.labels[0])
    detection_fields = (
        image_index,
        detection.boxes_xyxy[0].astype(float),
        label,
        float(detection.scores[0]),
    )
    rows = np.arange(ground_truth.box_starts[image_index], ground_truth.box_starts[image_index + 1])
    rows = rows[~ground_truth.is_ignore_region[rows]]
    overlaps = BoxOverlapCalculator(ground_truth, detection).compute_overlaps(
        np.zeros_like(rows), rows, ground_truth.crowd[rows]
    )
    is_same_class = ground_truth.labels[rows] == label
    reaches_threshold = overlaps >= max(iou_threshold, BACKGROUND_IOU_THRESHOLD)
    masks_by_type: dict[FalsePositiveType, np.ndarray] = {
        "duplicate": is_same_class & reaches_threshold,
        "wrong class": reaches_threshold,
        "loose box": is_same_class & (overlaps >= BACKGROUND_IOU_THRESHOLD),
        "wrong class, loose box": overlaps >= BACKGROUND_IOU_THRESHOLD,
    }
    for error_type, box_mask in masks_by_type.items():
        if box_mask.any():
            best_index = (overlaps * box_mask).argmax()
            return FalsePositive(
                *detection_fields, error_type, int(rows[best_index]), float(overlaps[best_index])
            )
    return FalsePositive(*detection_fields, "background")
