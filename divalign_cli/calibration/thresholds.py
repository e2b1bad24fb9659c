"""Per-class score thresholds: LRP-optimal, or chosen under a recall or precision constraint."""

from itertools import pairwise

import msgspec
import numpy as np

from divalign_cli.calibration.calibrators import Calibrator
from divalign_cli.calibration.threshold_constraints import (
    ThresholdConstraint,
    find_constrained_thresholds,
)
from divalign_cli.datasets.dataset import Dataset
from divalign_cli.metrics import ScoreOptions
from divalign_cli.metrics.arrays import BoolArray, FloatArray
from divalign_cli.metrics.lrp import find_lrp_optimal_threshold
from divalign_cli.metrics.matching import Matcher, Matches
from divalign_cli.metrics.operating_point import match_all_detections
from divalign_cli.metrics.weighted_metrics import evaluate_unweighted
from divalign_cli.structures import DetectionTable

MIN_TRUE_POSITIVES_PER_CLASS = 10


class ClassThreshold(msgspec.Struct, frozen=True, omit_defaults=True):
    """The minimum score at which the detections of one class are kept."""

    raw: float  # the value applied, so that the calibrator never changes which boxes are kept
    delivered: float  # the same threshold as a calibrated score
    pooled: bool  # fitted on all classes, since this one is below `MIN_TRUE_POSITIVES_PER_CLASS`
    fitted: float | None = None  # the value of `raw` at fitting time
    min_recall: float | None = None
    min_precision: float | None = None

    @property
    def is_edited(self) -> bool:
        """Whether `raw` was edited after fitting."""
        return self.raw != self.fitted

    def replace_raw_score(self, raw_score: float, calibrator: Calibrator | None) -> ClassThreshold:
        calibrated_score = float(calibrator(raw_score)) if calibrator else raw_score
        return msgspec.structs.replace(self, raw=raw_score, delivered=calibrated_score)


ClassThresholds = dict[str, ClassThreshold]


def get_threshold_constraint(thresholds: ClassThresholds) -> ThresholdConstraint:
    """Return the constraint that `thresholds` were fitted under, or an empty one."""
    constraints = (
        ThresholdConstraint(threshold.min_recall, threshold.min_precision)
        for threshold in thresholds.values()
    )
    return next(filter(None, constraints), ThresholdConstraint())


def fit_thresholds(
    ground_truth: Dataset,
    detections: DetectionTable,
    options: ScoreOptions,
    calibrator: Calibrator | None = None,
    constraint: ThresholdConstraint | None = None,
) -> ClassThresholds:
    """Fit each class's threshold under `constraint`, or for the lowest LRP without one.

    Returns an empty dict if there are no true positives.
    """
    if constraint:
        matches = match_all_detections(ground_truth, detections, options.iou)
    else:
        matches = Matcher(ground_truth, detections, options.max_detections).match_detections(
            options.iou
        )
    if not len(matches.true_positive_ranks):
        return {}
    has_few_true_positives = (
        evaluate_unweighted(matches.build_class_sums(matches.is_true_positive))
        < MIN_TRUE_POSITIVES_PER_CLASS
    )
    raw_scores, pooled_mask = (
        find_constrained_thresholds(constraint, ground_truth, matches, has_few_true_positives)
        if constraint
        else (_find_lrp_optimal_thresholds(matches, has_few_true_positives), has_few_true_positives)
    )
    return {
        name: ClassThreshold(
            raw_score, raw_score, is_pooled, raw_score, **vars(constraint or ThresholdConstraint())
        ).replace_raw_score(raw_score, calibrator)
        for name, raw_score, is_pooled in zip(
            ground_truth.classes, raw_scores.tolist(), pooled_mask.tolist(), strict=True
        )
    }


def _find_lrp_optimal_thresholds(matches: Matches, pooled_mask: BoolArray) -> FloatArray:
    ranking, object_counts = matches.ranking, evaluate_unweighted(matches.count_objects)
    ranks_by_score = np.argsort(-ranking.scores, kind="stable")
    thresholds = np.full(
        len(pooled_mask), find_lrp_optimal_threshold(matches, ranks_by_score, object_counts.sum())
    )
    for label, span in enumerate(pairwise(ranking.class_offsets)):
        if not pooled_mask[label]:
            thresholds[label] = find_lrp_optimal_threshold(
                matches, np.arange(*span), object_counts[label]
            )
    return thresholds
