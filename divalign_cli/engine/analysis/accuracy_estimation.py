"""Label-free accuracy estimation from detection scores and box sizes. See docs/audit.md."""

from dataclasses import dataclass
from typing import NamedTuple, Self

import msgspec
import numpy as np

from divalign_cli.calibration.calibrators import logit
from divalign_cli.calibration.fitting import MIN_CALIBRATION_DETECTIONS
from divalign_cli.engine.analysis.logistic_regression import LogisticRegression
from divalign_cli.engine.analysis.ood_scoring import (
    DOMAIN_SHIFT_FRACTION,
    IN_DISTRIBUTION_THRESHOLD,
    OOD_THRESHOLD,
)
from divalign_cli.engine.evaluation.domains import Domain
from divalign_cli.metrics.arrays import BoolArray, FloatArray
from divalign_cli.metrics.operating_point import match_all_detections
from divalign_cli.metrics.precision import COCO_RECALL_THRESHOLDS, build_ap_metric
from divalign_cli.metrics.weighted_metrics import evaluate_unweighted
from divalign_cli.structures import DetectionTable

_IOU_THRESHOLD = 0.5
# Under domain shift, the true mAP ratio is about the score-implied ratio to this power.
_DOMAIN_SHIFT_EXPONENT = 3.0
_BASE_MARGINS = 0.03, 0.12  # interval half-widths with 0% and 100% out-of-distribution images
_MIN_SIZE_RECALL = 0.2  # bounds the inverse-recall weights, which are noisy at low recall
_FIT_DETECTIONS_PER_OBJECT = 2  # the many lower scores would bias the fit at high scores
_CONFIDENT_PROBABILITY = 0.5
_MAX_OBJECT_COUNT_RATIO = 3  # ratio of objects per image to val, or its inverse
_MIN_MAP50_RATIO = 0.25  # estimates below this fraction of val's mAP50 are declined


@dataclass(frozen=True)
class MetricEstimate:
    """A point estimate of a metric and its interval bounds. All are None without an estimate."""

    estimate: float | None = None
    low: float | None = None
    high: float | None = None

    @classmethod
    def from_margin(cls, value: float, margin: float) -> Self:
        return cls(*np.clip([value, value - margin, value + margin], 0, 1).tolist())


@dataclass(frozen=True)
class AccuracyEstimates:
    """Estimated metrics on unlabelled images. `declined` is the reason if there are none."""

    map50: MetricEstimate = MetricEstimate()
    precision: MetricEstimate = MetricEstimate()
    recall: MetricEstimate = MetricEstimate()
    declined: str = ""


class _Expectations(NamedTuple):
    """Expected values for N detections of K classes, assuming the calibration of val."""

    probabilities: FloatArray  # (N,), that each detection is a true positive
    object_counts: FloatArray  # (K,)
    ap: FloatArray  # (K,)
    has_confident_detection: BoolArray  # (K,)


class _ReliabilityModel(msgspec.Struct, frozen=True):
    """Regressions of precision on detection score, and of recall on object size."""

    precision_by_score: LogisticRegression = msgspec.field(name="right")
    recall_by_size: LogisticRegression = msgspec.field(name="found")
    # Makes the expected object count on val equal the true count.
    object_count_factor: float = msgspec.field(name="objects_factor")

    def compute_expectations(
        self, detections: DetectionTable, sizes_hw: np.ndarray
    ) -> _Expectations:
        labels, class_count = detections.labels, len(self.precision_by_score.offsets)
        probabilities = self.precision_by_score(logit(detections.scores), labels)
        log_sizes = _compute_log_sizes(detections.boxes_xyxy, sizes_hw[detections.image_indices])
        # Weighting by inverse recall also counts the missed objects of each size.
        weights = probabilities / self.recall_by_size(log_sizes).clip(_MIN_SIZE_RECALL)
        object_counts = np.maximum(
            self.object_count_factor * np.bincount(labels, weights, class_count),
            np.bincount(labels, probabilities, class_count),
        )
        order = np.lexsort([-detections.scores, labels])
        class_boundaries = np.bincount(labels, minlength=class_count).cumsum()[:-1]
        class_probabilities = np.split(probabilities[order], class_boundaries)
        ap = list(map(compute_expected_ap, class_probabilities, object_counts, strict=True))
        confident_counts = np.bincount(labels, probabilities >= _CONFIDENT_PROBABILITY, class_count)
        return _Expectations(probabilities, object_counts, np.array(ap), confident_counts > 0)


class AccuracyEstimator(msgspec.Struct, frozen=True):
    """Estimates accuracy on unlabelled images. The lists hold per-class statistics of val."""

    reliability: _ReliabilityModel
    image_count: int = msgspec.field(name="images")
    object_counts: list[int] = msgspec.field(name="objects")
    ap: list[float]
    expected_ap: list[float]
    has_confident_detection: list[bool] = msgspec.field(name="seen")

    @classmethod
    def fit(cls, val_domain: Domain) -> Self | None:
        """Fit on `val_domain`, or return None if it has too few true positives."""
        ground_truth, detections = val_domain.ground_truth, val_domain.detections
        matches = match_all_detections(ground_truth, detections, _IOU_THRESHOLD)
        if len(matches.true_positive_ranks) < MIN_CALIBRATION_DETECTIONS:
            return None
        object_rows = np.flatnonzero(~ground_truth.ignored)
        ranking, evaluated_ranks = matches.ranking, np.flatnonzero(matches.is_evaluated)
        fit_count = _FIT_DETECTIONS_PER_OBJECT * len(object_rows)
        fit_ranks = evaluated_ranks[np.argsort(-ranking.scores[evaluated_ranks])[:fit_count]]
        precision_by_score = LogisticRegression.fit(
            logit(ranking.scores[fit_ranks]),
            matches.is_true_positive[fit_ranks],
            ranking.labels[fit_ranks],
            len(ground_truth.classes),
        )
        sizes_hw = ground_truth.sizes_hw
        log_sizes = _compute_log_sizes(
            ground_truth.boxes_xyxy, sizes_hw[ground_truth.image_indices]
        )[object_rows]
        is_matched = np.isin(object_rows, matches.matched_ground_truth_rows)
        recall_by_size = LogisticRegression.fit(
            log_sizes, is_matched, np.zeros(len(object_rows), np.int64), 1
        )
        unscaled_model = _ReliabilityModel(precision_by_score, recall_by_size, 1.0)
        unscaled_counts = unscaled_model.compute_expectations(detections, sizes_hw).object_counts
        reliability = _ReliabilityModel(
            precision_by_score, recall_by_size, float(len(object_rows) / unscaled_counts.sum())
        )
        expectations = reliability.compute_expectations(detections, sizes_hw)
        return cls(
            reliability,
            len(ground_truth),
            evaluate_unweighted(matches.count_objects).astype(int).tolist(),
            np.nan_to_num(
                evaluate_unweighted(build_ap_metric(matches, COCO_RECALL_THRESHOLDS))
            ).tolist(),
            expectations.ap.tolist(),
            expectations.has_confident_detection.tolist(),
        )

    @property
    def val_map50(self) -> float:
        return float(np.array(self.ap)[np.array(self.object_counts) > 0].mean())

    def __call__(
        self,
        detections: DetectionTable,
        sizes_hw: np.ndarray,
        distances: FloatArray,
        thresholds: FloatArray,
        nms_keep_mask: BoolArray | bool = True,
    ) -> AccuracyEstimates:
        """Estimate mAP50, precision and recall from the raw `detections` of I images.

        `sizes_hw` is (I, 2), `distances` holds the (I,) out-of-distribution distances, and
        `thresholds` the (K,) raw score thresholds at which precision and recall are estimated.
        Those two count only the detections in the (N,) `nms_keep_mask`.
        """
        expectations = self.reliability.compute_expectations(detections, sizes_hw)
        if reason := self._get_decline_reason(expectations, distances):
            return AccuracyEstimates(declined=reason)
        ood_fraction = (distances > IN_DISTRIBUTION_THRESHOLD).mean()
        # A class with confident detections only on val is assumed absent, so it has no AP.
        class_mask = (np.array(self.object_counts) > 0) & (
            expectations.has_confident_detection | ~np.array(self.has_confident_detection)
        )
        val_ap, expected_ap = np.array(self.ap)[class_mask], expectations.ap[class_mask]
        ap_ratio = expected_ap.mean() / max(np.array(self.expected_ap)[class_mask].mean(), 1e-9)
        exponent = np.interp(ood_fraction, [0, DOMAIN_SHIFT_FRACTION], [1, _DOMAIN_SHIFT_EXPONENT])
        map50 = min(val_ap.mean() * ap_ratio**exponent, 1)
        if map50 < _MIN_MAP50_RATIO * val_ap.mean():
            return AccuracyEstimates(declined="the detection scores are far lower than on val.")

        base_margin = np.interp(ood_fraction, [0, 1], _BASE_MARGINS)
        map50_variance = _compute_variance(val_ap, np.array(self.object_counts)[class_mask])
        map50_variance += _compute_variance(expected_ap, expectations.object_counts[class_mask])

        def build_estimate(value: float, variance: float) -> MetricEstimate:
            margin = np.hypot(base_margin, 1.96 * np.sqrt(variance))
            return MetricEstimate.from_margin(value, margin)

        def build_proportion_estimate(value: float, trial_count: float) -> MetricEstimate:
            counts = trial_count, sum(self.object_counts)
            variance = sum(_compute_variance(min(value, 1), count) for count in counts)
            return build_estimate(value, variance)

        # The change that scores do not reflect is attributed to false positives and negatives.
        correction = ap_ratio ** (exponent - 1)
        keep_mask = (detections.scores >= thresholds[detections.labels]) & nms_keep_mask
        probabilities = expectations.probabilities[keep_mask]
        precision = MetricEstimate()
        if len(probabilities):
            precision = build_proportion_estimate(
                probabilities.mean() * min(correction, 1) ** 0.5, len(probabilities)
            )
        object_count = expectations.object_counts.sum()
        recall = build_proportion_estimate(
            probabilities.sum() / object_count * correction, object_count
        )
        return AccuracyEstimates(build_estimate(map50, map50_variance), precision, recall)

    def _get_decline_reason(self, expectations: _Expectations, distances: FloatArray) -> str:
        """Return why the scores do not predict accuracy on these images, or an empty string."""
        median_distance = np.median(distances)
        objects_per_image = expectations.object_counts.sum() / len(distances)
        count_ratio = objects_per_image / (sum(self.object_counts) / self.image_count)
        if median_distance > OOD_THRESHOLD:
            return "these images are far outside the training distribution."
        if not (expectations.has_confident_detection & (np.array(self.object_counts) > 0)).any():
            return "there are no confident detections in these images."
        if median_distance > IN_DISTRIBUTION_THRESHOLD and not (
            1 / _MAX_OBJECT_COUNT_RATIO < count_ratio < _MAX_OBJECT_COUNT_RATIO
        ):
            direction = "more" if count_ratio > 1 else "fewer"
            return f"most images are unfamiliar, with far {direction} detected objects than on val."
        return ""


def compute_expected_ap(probabilities: FloatArray, object_count: float) -> float:
    """Return the expected AP of ranked detections with independent true-positive probabilities."""
    precisions = (probabilities.cumsum() - probabilities + 1) / np.arange(1, len(probabilities) + 1)
    return float(probabilities @ precisions / max(object_count, 1e-9))


def _compute_variance(proportions: FloatArray | float, trial_counts: np.ndarray | float) -> float:
    """Return the variance of the mean of binomial `proportions`, Laplace-smoothed to exceed 0."""
    smoothed = (proportions * trial_counts + 1) / (trial_counts + 2)
    return float(np.mean(smoothed * (1 - smoothed) / (trial_counts + 2)) / np.size(smoothed))


def _compute_log_sizes(boxes_xyxy: np.ndarray, sizes_hw: np.ndarray) -> FloatArray:
    """Return (N,) values of `log(sqrt(box area / image area))`."""
    areas = (boxes_xyxy[:, 2:] - boxes_xyxy[:, :2]).clip(1).prod(axis=1, dtype=float)
    return np.log(areas / sizes_hw.prod(axis=1, dtype=float)) / 2
