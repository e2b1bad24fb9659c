"""Find images whose detections `model.max_detections` may truncate. Does not import torch.

The limit bounds the cost of low-score candidates. High-score detections, whose raw score reaches
`uncapped_score`, are exempt: an image that may have lost some is rerun with a higher limit.
"""

from typing import Protocol, Self, runtime_checkable

import numpy as np

from divalign_cli.structures import DetectionTable


@runtime_checkable
class LimitedDetector(Protocol):
    """An `ImageDetector` with a per-image detection limit that can exempt high scores."""

    def lift_detection_limit(self, uncapped_score: float) -> Self:
        """Return a detector that also returns every detection of at least `uncapped_score`."""


def is_saturated(
    high_score_counts: np.ndarray | int, total_counts: np.ndarray | int, max_detections: int
) -> np.ndarray:
    """Return whether the limit may have dropped high-score detections from each image.

    That can happen below `max_detections`, because a detector also applies the limit before its
    last NMS and rescoring. It is more likely if `high_score_counts` equals `total_counts`.
    """
    min_fractions = np.where(high_score_counts == total_counts, 1 / 4, 1 / 2)
    return high_score_counts >= min_fractions * max_detections


def find_saturated_images(
    table: DetectionTable, max_detections: int, uncapped_score: float
) -> np.ndarray:
    """Return the indices of the images that may lack detections of at least `uncapped_score`."""
    total_counts = np.bincount(table.image_indices)
    high_score_counts = np.bincount(table.image_indices, table.scores >= uncapped_score)
    return np.flatnonzero(is_saturated(high_score_counts, total_counts, max_detections))


def get_uncapped_score(thresholds: np.ndarray) -> float:
    """Return the lowest positive raw threshold, or inf. A threshold of 0 stays under the limit."""
    return float(thresholds[thresholds > 0].min(initial=np.inf))
