"""Precision, recall and the confusion matrix at a detector's operating point (its thresholds)."""

import sys
from collections import Counter
from dataclasses import dataclass, replace
from typing import Any, Self

import numpy as np

from divalign_cli.datasets.dataset import Dataset, filter_dataset_boxes
from divalign_cli.metrics.matching import Matcher, Matches
from divalign_cli.metrics.weighted_metrics import evaluate_unweighted
from divalign_cli.structures import DetectionTable

ConfusionMatrixCounts = Counter[tuple[str | None, str | None]]
"""Counts by (ground-truth class, predicted class). None means no object, or no detection."""


@dataclass(frozen=True)
class OperatingPointCounts:
    """Counts of the thresholded detections of one class, or of all classes."""

    image_count: int
    detections: int  # includes ignored detections, which are neither true nor false positives
    true_positive_count: int
    false_alarms: int  # the false positive count
    object_count: int

    @property
    def precision(self) -> float | None:
        evaluated_count = self.true_positive_count + self.false_alarms
        return self.true_positive_count / evaluated_count if evaluated_count else None

    @property
    def recall(self) -> float | None:
        return self.true_positive_count / self.object_count if self.object_count else None

    @property
    def false_alarms_per_image(self) -> float:
        return self.false_alarms / self.image_count

    def to_json(self) -> dict[str, Any]:
        keys = ("detections", "precision", "recall", "false_alarms", "false_alarms_per_image")
        return {key: getattr(self, key) for key in keys}


@dataclass(frozen=True)
class OperatingPointMetrics:
    """The operating-point counts on one dataset, over all classes and per class."""

    overall: OperatingPointCounts
    per_class: dict[str, OperatingPointCounts]

    @classmethod
    def from_matches(cls, ground_truth: Dataset, matches: Matches) -> Self:
        """Count `matches`, which must cover every detection, as `match_all_detections` does."""
        selection_masks = (
            np.ones_like(matches.is_evaluated),
            matches.is_true_positive,
            matches.is_evaluated & ~matches.is_true_positive,
        )
        counters = (*map(matches.build_class_sums, selection_masks), matches.count_objects)
        counts = np.stack(list(map(evaluate_unweighted, counters)), axis=1).astype(int)  # (K, 4)
        rows = np.vstack([counts.sum(axis=0), counts]).tolist()
        overall, *per_class = (OperatingPointCounts(len(ground_truth), *row) for row in rows)
        return cls(overall, dict(zip(ground_truth.classes, per_class, strict=True)))


def match_all_detections(
    ground_truth: Dataset, detections: DetectionTable, iou_threshold: float
) -> Matches:
    """Match without AP's per-image detection limit, which would hide false positives."""
    return Matcher(ground_truth, detections, sys.maxsize).match_detections(iou_threshold)


def compute_confusion_matrix(
    ground_truth: Dataset, detections: DetectionTable, iou_threshold: float
) -> ConfusionMatrixCounts:
    """Compute the confusion matrix, with `OperatingPointMetrics`' true positives on its diagonal.

    The other cells come from a class-agnostic matching of false positives to false negatives.
    """
    matches = match_all_detections(ground_truth, detections, iou_threshold)
    is_missed = ~ground_truth.ignored
    is_missed[matches.matched_ground_truth_rows] = False
    false_negatives = filter_dataset_boxes(ground_truth, is_missed)
    false_positives = detections.select_rows(
        matches.ranking.rows[matches.is_evaluated & ~matches.is_true_positive]
    )
    cross_class_matches = match_all_detections(
        replace(false_negatives, labels=np.zeros_like(false_negatives.labels)),
        replace(false_positives, labels=np.zeros_like(false_positives.labels)),
        iou_threshold,
    )
    confused_labels = np.full(len(false_negatives.labels), -1)
    confused_labels[cross_class_matches.matched_ground_truth_rows] = false_positives.labels[
        cross_class_matches.ranking.rows[cross_class_matches.true_positive_ranks]
    ]
    background_labels = false_positives.labels[
        cross_class_matches.ranking.rows[~cross_class_matches.is_true_positive]
    ]
    true_positive_labels = ground_truth.labels[matches.matched_ground_truth_rows]
    ground_truth_labels = np.concatenate(
        [true_positive_labels, false_negatives.labels, np.full(len(background_labels), -1)]
    )
    predicted_labels = np.concatenate([true_positive_labels, confused_labels, background_labels])
    class_names = np.array([*ground_truth.classes, None], object)  # label -1 indexes None
    return Counter(
        zip(class_names[ground_truth_labels], class_names[predicted_labels], strict=True)
    )
