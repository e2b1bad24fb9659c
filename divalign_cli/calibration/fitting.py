"""Fitting and cross-validating calibrators on matched detections."""

from dataclasses import dataclass
from typing import ClassVar

import numpy as np

from divalign_cli.calibration.calibrators import (
    CALIBRATION_METHODS,
    Calibrator,
    IsotonicCalibrator,
    PlattCalibrator,
    TemperatureCalibrator,
    logit,
    sigmoid,
)
from divalign_cli.datasets.dataset import Dataset
from divalign_cli.errors import InputError, validate_names
from divalign_cli.metrics.arrays import BoolArray, FloatArray
from divalign_cli.metrics.matching import Matcher, Matches
from divalign_cli.metrics.options import ScoreOptions
from divalign_cli.metrics.scoring import require_probabilities
from divalign_cli.structures import DetectionTable

MIN_CALIBRATION_DETECTIONS = 20
CROSS_VALIDATION_FOLD_COUNT = 5
SLOPE_BOUNDS = (0.02, 50.0)
MIN_FIT_SUBSET_SIZE = 100  # a smaller subset adds more variance than it removes bias
MAX_REFIT_ITERATIONS = 10


def fit_calibrator(
    method: str, ground_truth: Dataset, detections: DetectionTable, options: ScoreOptions
) -> Calibrator:
    """Fit one calibrator for all classes, for use at `options.threshold` and `options.iou`."""
    matcher = Matcher(ground_truth, detections, options.max_detections)
    matches = _match_for_fitting(method, matcher, options.iou)
    return _fit_on_selection(method, matches, matches.is_evaluated, options.threshold)


@dataclass(frozen=True)
class CrossValidated:
    """A cross-validated replacement for a calibrator, for evaluating on its own fitting data.

    Each image is calibrated by a fit on the other folds, with `method`, `iou` and `threshold`.
    """

    cross_validated: ClassVar[bool] = True
    method: str
    iou: float
    threshold: float

    def calibrate_ranked_scores(self, matcher: Matcher) -> FloatArray:
        """Return the out-of-fold calibrated score of each detection in `matcher.ranking`."""
        matches = _match_for_fitting(self.method, matcher, self.iou)
        image_indices = matcher.ranking.image_indices
        folds = (
            np.searchsorted(np.unique(image_indices[matches.is_evaluated]), image_indices)
            % CROSS_VALIDATION_FOLD_COUNT
        )
        scores = np.empty(len(image_indices))
        for fold in np.unique(folds):
            is_held_out = folds == fold
            calibrator = _fit_on_selection(
                self.method, matches, matches.is_evaluated & ~is_held_out, self.threshold
            )
            scores[is_held_out] = calibrator(matcher.ranking.scores[is_held_out])
        return scores


def _match_for_fitting(method: str, matcher: Matcher, iou_threshold: float) -> Matches:
    """Match the detections, and raise `InputError` if `method` cannot be fitted on the result."""
    validate_names("calibrator", [method], CALIBRATION_METHODS)
    require_probabilities(matcher.detections)
    matches = matcher.match_detections(iou_threshold)
    detection_count = int(matches.is_evaluated.sum())
    true_positive_count = len(matches.true_positive_ranks)
    if detection_count < MIN_CALIBRATION_DETECTIONS or not true_positive_count:
        raise InputError(
            f"{matcher.ground_truth.source}: too little data to fit a calibrator. It needs "
            f"{MIN_CALIBRATION_DETECTIONS} detections, including a true positive, and there are "
            f"{detection_count} with {true_positive_count} true positives. "
            "Use more labelled images, or a detector that has trained for longer."
        )
    image_indices = matcher.ranking.image_indices[matches.is_evaluated]
    if image_indices.min() == image_indices.max():  # cross-validation needs two folds
        raise InputError(
            f"{matcher.ground_truth.source}: a calibrator and its cross-validation need "
            "detections in at least 2 images. Use more labelled images."
        )
    return matches


def _fit_on_selection(
    method: str, matches: Matches, selection_mask: BoolArray, threshold: float
) -> Calibrator:
    """Fit a calibrator on the detections in `selection_mask`, for use at `threshold`.

    Most detections are low-scoring false positives, which would dominate a fit with one or two
    parameters. A sigmoid is therefore fitted on the scores where precision is at least half of
    `threshold`, and refitted with any other detections that it maps to `threshold` or more.
    Selecting by score alone leaves the precision at each score unbiased. Isotonic regression is
    local, so it uses all detections.
    """
    scores = matches.ranking.scores[selection_mask]
    is_true_positive = matches.is_true_positive[selection_mask]
    isotonic = _fit_isotonic(scores, is_true_positive)
    if method == IsotonicCalibrator.method:
        return isotonic
    fit_mask = isotonic(scores) >= threshold / 2
    fit_mask |= scores >= np.sort(scores)[-MIN_FIT_SUBSET_SIZE:][0]
    for _ in range(MAX_REFIT_ITERATIONS):
        calibrator = _fit_sigmoid(
            scores[fit_mask], is_true_positive[fit_mask], with_bias=method == PlattCalibrator.method
        )
        newly_included = (calibrator(scores) >= threshold) & ~fit_mask
        if not newly_included.any():
            break
        fit_mask |= newly_included
    return calibrator


def _fit_isotonic(scores: FloatArray, is_true_positive: BoolArray) -> IsotonicCalibrator:
    from scipy.optimize import isotonic_regression

    unique_scores, inverse, counts = np.unique(scores, return_inverse=True, return_counts=True)
    regression = isotonic_regression(
        np.bincount(inverse, is_true_positive) / counts, weights=counts
    )
    knots = np.union1d(regression.blocks[:-1], regression.blocks[1:] - 1)  # ends of each block
    return IsotonicCalibrator(
        tuple(unique_scores[knots].tolist()), tuple(regression.x[knots].clip(0, 1).tolist())
    )


def _fit_sigmoid(scores: FloatArray, is_true_positive: BoolArray, with_bias: bool) -> Calibrator:
    """Minimise cross-entropy, with Platt's (1999) smoothed targets in case of separable data."""
    from scipy.optimize import minimize

    true_positive_count = int(is_true_positive.sum())
    targets = np.where(
        is_true_positive,
        (true_positive_count + 1) / (true_positive_count + 2),
        1 / (len(is_true_positive) - true_positive_count + 2),
    )
    raw_logits = logit(scores)

    def compute_loss_and_gradient(parameters: FloatArray) -> tuple[float, list[float]]:
        logits = parameters[0] * raw_logits + parameters[1]
        residuals = sigmoid(logits) - targets
        loss = np.mean(np.logaddexp(0, logits) - targets * logits)
        return float(loss), [float(np.mean(residuals * raw_logits)), float(residuals.mean())]

    slope, bias = minimize(
        compute_loss_and_gradient,
        [1.0, 0.0],
        jac=True,
        method="L-BFGS-B",
        bounds=[SLOPE_BOUNDS, (None, None) if with_bias else (0, 0)],
        options={"ftol": 1e-13, "gtol": 1e-9},
    ).x.tolist()
    return PlattCalibrator(slope, bias) if with_bias else TemperatureCalibrator(1 / slope)
