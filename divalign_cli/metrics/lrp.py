"""The localisation-recall-precision error (Oksuz et al. 2018) and LRP-optimal score thresholds."""

import numpy as np

from divalign_cli.metrics.arrays import (
    BoolArray,
    FloatArray,
    IndexArray,
    compute_nanmean,
    divide_or_nan,
    mark_run_starts,
)
from divalign_cli.metrics.matching import Matches
from divalign_cli.metrics.weighted_metrics import WeightedMetric, evaluate_unweighted


def build_lrp_metric(matches: Matches, keep_mask: BoolArray) -> WeightedMetric:
    """Build the per-class LRP of the detections in `keep_mask`."""
    count_detections, count_true_positives, sum_ious, count_objects = _build_lrp_sums(
        matches, keep_mask
    )
    return matches.exclude_absent_classes(
        lambda weights: _compute_lrp(
            count_detections(weights),
            count_true_positives(weights),
            sum_ious(weights),
            count_objects(weights),
            matches.iou_threshold,
        )
    )


def compute_lrp_components(matches: Matches, keep_mask: BoolArray) -> dict[str, float | None]:
    """Compute the three components of LRP, each as a mean over the classes."""
    detection_counts, true_positive_counts, iou_sums, object_counts = map(
        evaluate_unweighted, _build_lrp_sums(matches, keep_mask)
    )
    return {
        "localisation": compute_nanmean(
            divide_or_nan(true_positive_counts - iou_sums, true_positive_counts)
        ),
        "false_positives": compute_nanmean(
            divide_or_nan(
                detection_counts - true_positive_counts,
                detection_counts * (true_positive_counts > 0),
            )
        ),
        "false_negatives": compute_nanmean(
            divide_or_nan(object_counts - true_positive_counts, object_counts)
        ),
    }


def find_lrp_optimal_threshold(matches: Matches, ranks: IndexArray, object_count: float) -> float:
    """Return the score threshold that minimises LRP. `ranks` must be in descending score order."""
    ranks = ranks[matches.is_evaluated[ranks]]
    scores = matches.ranking.scores[ranks]
    true_positive_counts = np.cumsum(matches.is_true_positive[ranks])
    iou_sums = np.cumsum(matches.ious[ranks])
    errors = _compute_lrp(
        np.arange(1, len(ranks) + 1),
        true_positive_counts,
        iou_sums,
        object_count,
        matches.iou_threshold,
    )
    # A threshold cannot separate tied scores, so only the last detection of a tie is a candidate.
    errors[~np.roll(mark_run_starts(scores), -1)] = np.inf
    return float(scores[errors.argmin()])


def _build_lrp_sums(matches: Matches, keep_mask: BoolArray) -> list[WeightedMetric]:
    """Build the per-class detection count, true positive count, IoU sum and object count."""
    summands = (None, matches.is_true_positive, matches.ious)
    return [
        *(matches.build_class_sums(keep_mask, values) for values in summands),
        matches.count_objects,
    ]


def _compute_lrp(
    detection_counts: np.ndarray,
    true_positive_counts: np.ndarray,
    iou_sums: np.ndarray,
    object_counts: np.ndarray | float,
    iou_threshold: float,
) -> FloatArray:
    """Compute LRP elementwise from counts and `iou_sums`, the summed IoU of the true positives."""
    error_counts = (detection_counts - true_positive_counts) + (
        object_counts - true_positive_counts
    )
    localisation_errors = (true_positive_counts - iou_sums) / (1 - iou_threshold)
    return divide_or_nan(localisation_errors + error_counts, true_positive_counts + error_counts)
