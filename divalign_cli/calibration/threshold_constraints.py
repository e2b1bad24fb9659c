"""Choose score thresholds that meet a minimum recall or precision."""

import logging
from dataclasses import dataclass
from itertools import pairwise
from typing import Self

import numpy as np

from divalign_cli.datasets.dataset import Dataset
from divalign_cli.errors import InputError
from divalign_cli.metrics.arrays import BoolArray, FloatArray, IndexArray, mark_run_starts
from divalign_cli.metrics.matching import Matches
from divalign_cli.metrics.weighted_metrics import evaluate_unweighted

_log = logging.getLogger(__name__)


@dataclass(frozen=True)
class ThresholdConstraint:
    """The minimum recall and precision that thresholds must reach. Falsy if neither is set."""

    min_recall: float | None = None
    min_precision: float | None = None

    def __post_init__(self) -> None:
        for name, value in vars(self).items():
            if value is not None and not 0 < value <= 1:
                raise InputError(
                    f"--{name.replace('_', '-')} is a fraction above 0 and up to 1, such as 0.9, "
                    f"not {value:g}."
                )

    def __bool__(self) -> bool:
        return any(vars(self).values())

    def __str__(self) -> str:
        requirements = [
            f"a {name.removeprefix('min_')} of {100 * value:g}%"
            for name, value in vars(self).items()
            if value
        ]
        return " and ".join(requirements) or "the lowest LRP"


@dataclass(frozen=True)
class _PrecisionRecallCurve:
    """Precision and recall by descending threshold. The first threshold is above all scores."""

    thresholds: FloatArray
    precisions: FloatArray  # 1 without detections, since there is no false positive
    recalls: FloatArray  # 1 without objects, since there is no false negative

    @classmethod
    def from_matches(cls, matches: Matches, ranks: IndexArray, object_count: float) -> Self:
        """Build the curve of the detections at `ranks`, which must be in descending score order."""
        ranks = ranks[matches.is_evaluated[ranks]]
        scores = matches.ranking.scores[ranks]
        # A threshold cannot separate tied scores.
        tie_ends = np.flatnonzero(np.roll(mark_run_starts(scores), -1))
        true_positive_counts = np.cumsum(matches.is_true_positive[ranks])[tie_ends]
        max_threshold = np.nextafter(np.float32(scores.max(initial=0)), np.float32(np.inf))
        recalls = (
            np.append(0, true_positive_counts / object_count)
            if object_count
            else np.ones(len(tie_ends) + 1)
        )
        return cls(
            np.append(max_threshold, scores[tie_ends]),
            np.append(1, true_positive_counts / (tie_ends + 1)),
            recalls,
        )

    def find_index(self, threshold: float) -> int:
        """Return the index of the curve's point that a score threshold of `threshold` gives."""
        return int((self.thresholds[1:] >= threshold).sum())

    def is_feasible(self, constraint: ThresholdConstraint) -> BoolArray:
        meets_precision = self.precisions >= (constraint.min_precision or 0)
        return meets_precision & (self.recalls >= (constraint.min_recall or 0))

    def find_best_threshold(self, constraint: ThresholdConstraint) -> float:
        """Maximise recall at `min_precision`; without one, maximise precision at `min_recall`."""
        if not constraint.min_precision and (feasible_mask := self.is_feasible(constraint)).any():
            best_index = np.lexsort([self.recalls, self.precisions, feasible_mask])[-1]
        else:
            best_index = (
                self.recalls * (self.precisions >= (constraint.min_precision or 0))
            ).argmax()
        return float(self.thresholds[best_index])

    def format_point(self, threshold: float) -> str:
        if not (index := self.find_index(threshold)):
            return "no detections"
        return f"recall {self.recalls[index]:.1%}, precision {self.precisions[index]:.1%}"


def find_constrained_thresholds(
    constraint: ThresholdConstraint,
    ground_truth: Dataset,
    matches: Matches,
    has_few_true_positives: BoolArray,
) -> tuple[FloatArray, BoolArray]:
    """Find raw thresholds that meet `constraint` overall, and per class where possible.

    A class in `has_few_true_positives` uses the pooled threshold of all classes, unless its own is
    closer to meeting `constraint`. Returns the (K,) thresholds and the mask of pooled classes.
    """
    ranking, object_counts = matches.ranking, evaluate_unweighted(matches.count_objects)
    pooled_curve = _PrecisionRecallCurve.from_matches(
        matches, np.argsort(-ranking.scores, kind="stable"), object_counts.sum()
    )
    curves = [
        _PrecisionRecallCurve.from_matches(matches, np.arange(*span), object_count)
        for span, object_count in zip(pairwise(ranking.class_offsets), object_counts, strict=True)
    ]
    pooled_threshold = pooled_curve.find_best_threshold(constraint)
    thresholds = np.full(len(curves), pooled_threshold)
    for label, curve in enumerate(curves):
        index = curve.find_index(pooled_threshold)
        class_threshold = curve.find_best_threshold(constraint)
        misses_precision = curve.precisions[index] < (constraint.min_precision or 0)
        misses_recall = curve.recalls[index] < min(
            constraint.min_recall or 0, curve.recalls[curve.find_index(class_threshold)]
        )
        if not has_few_true_positives[label] or misses_precision or misses_recall:
            thresholds[label] = class_threshold

    # If the overall recall is too low, include the next highest-scoring true positives.
    keep_mask = ranking.scores >= thresholds[ranking.labels]
    excluded_scores = np.sort(ranking.scores[matches.is_true_positive & ~keep_mask])[::-1]
    recalls = (
        (matches.is_true_positive & keep_mask).sum() + np.arange(len(excluded_scores))
    ) / object_counts.sum()
    if missing_count := int((recalls < (constraint.min_recall or 0)).sum()):
        thresholds = np.minimum(thresholds, excluded_scores[missing_count - 1])

    if not _is_constraint_met(constraint, matches, thresholds):
        thresholds[:] = pooled_threshold
    if not _is_constraint_met(constraint, matches, thresholds):
        raise InputError(
            f"No thresholds were found that give {constraint} on {ground_truth.source}, so "
            "nothing was changed. The closest pooled threshold gives "
            f"{pooled_curve.format_point(pooled_threshold)}. Lower --min-recall or --min-precision."
        )
    if failing_classes := [
        f"{name} ({curve.format_point(threshold)})"
        for name, curve, threshold, object_count in zip(
            ground_truth.classes, curves, thresholds, object_counts, strict=True
        )
        if object_count
        and not ((index := curve.find_index(threshold)) and curve.is_feasible(constraint)[index])
    ]:
        _log.warning(
            "All classes together reach %s, but not %s.", constraint, "; ".join(failing_classes)
        )
    return thresholds, has_few_true_positives & (thresholds == pooled_threshold)


def _is_constraint_met(
    constraint: ThresholdConstraint, matches: Matches, thresholds: FloatArray
) -> bool:
    keep_mask = matches.is_evaluated & (
        matches.ranking.scores >= thresholds[matches.ranking.labels]
    )
    true_positive_count = (matches.is_true_positive & keep_mask).sum()
    object_count = evaluate_unweighted(matches.count_objects).sum()
    return bool(
        true_positive_count
        and true_positive_count / object_count >= (constraint.min_recall or 0)
        and true_positive_count / keep_mask.sum() >= (constraint.min_precision or 0)
    )
