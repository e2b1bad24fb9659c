"""Compute metrics from ground truth and detections.

Ranking and matching use raw scores, so a calibrator never changes AP. The score threshold and the
calibration errors use calibrated scores.
"""

from typing import Protocol

import numpy as np

from divalign_cli.datasets.dataset import Dataset
from divalign_cli.errors import InputError
from divalign_cli.metrics import calibration_errors, lrp, precision
from divalign_cli.metrics.arrays import FloatArray, replace_nan_with_none
from divalign_cli.metrics.bootstrap import bootstrap_metrics
from divalign_cli.metrics.calibration_errors import ReliabilityBins
from divalign_cli.metrics.domain_scores import ConfusionCounts, DomainScores
from divalign_cli.metrics.matching import Matcher
from divalign_cli.metrics.operating_point import OperatingPointMetrics, match_all_detections
from divalign_cli.metrics.options import CALIBRATION_METRICS, MASK_METRICS, ScoreOptions
from divalign_cli.metrics.weighted_metrics import (
    WeightedMetric,
    evaluate_unweighted,
    prepend_class_mean,
)
from divalign_cli.structures import DetectionTable


class CalibratorProtocol(Protocol):
    """The calibrator interface that `score` and `reliability` require."""

    @property
    def method(self) -> str: ...

    @property
    def cross_validated(self) -> bool: ...

    def calibrate_ranked_scores(self, matcher: Matcher) -> FloatArray:
        """Return the calibrated score of each detection in `matcher.ranking`."""


def score(
    ground_truth: Dataset,
    detections: DetectionTable,
    options: ScoreOptions,
    calibrator: CalibratorProtocol | None = None,
    resample_count: int = 0,
    deployed_detections: DetectionTable | None = None,
) -> DomainScores:
    """Compute `options.metrics`, over all classes and per class.

    A nonzero `resample_count` adds bootstrap samples for confidence intervals.
    `deployed_detections` are the thresholded detections for `DomainScores.deployed`.
    """
    if calibrator or set(options.metrics) & set(CALIBRATION_METRICS):
        require_probabilities(detections)
    mask_matcher = box_matcher = Matcher(ground_truth, detections, options.max_detections)
    matches = box_matcher.match_detections(options.iou)
    scores = (
        calibrator.calibrate_ranked_scores(box_matcher)
        if calibrator
        else box_matcher.ranking.scores
    )
    keep_mask = matches.compute_keep_mask(scores, options.threshold)
    if options.needs_masks:
        from divalign_cli.metrics.mask_overlaps import build_mask_matcher

        mask_matcher = build_mask_matcher(ground_truth, detections, options.max_detections)

    weighted_metrics = {
        metric: _build_metric(
            metric, mask_matcher if metric in MASK_METRICS else box_matcher, scores, options
        )
        for metric in options.metrics
        if not metric.endswith("coco")
    }
    values = {
        metric: replace_nan_with_none(evaluate_unweighted(weighted_metric))
        for metric, weighted_metric in weighted_metrics.items()
    }
    detection_counts = [
        evaluate_unweighted(matches.build_class_sums(selection_mask))
        for selection_mask in (keep_mask, keep_mask & matches.is_true_positive)
    ]
    object_counts = evaluate_unweighted(matches.count_objects)
    counts = np.stack([*detection_counts, object_counts], axis=1).astype(int)  # (K, 3)
    deployed = None
    if deployed_detections is not None:
        is_untruncated = len(matches.is_evaluated) == len(detections.scores)
        can_reuse_matches = deployed_detections is detections and is_untruncated
        deployed = OperatingPointMetrics.from_matches(
            ground_truth,
            matches
            if can_reuse_matches
            else match_all_detections(ground_truth, deployed_detections, options.iou),
        )
    return DomainScores(
        {metric: column[0] for metric, column in values.items()},
        {
            name: {metric: column[row] for metric, column in values.items()}
            for row, name in enumerate(ground_truth.classes, 1)
        },
        ConfusionCounts(*counts.sum(axis=0).tolist()),
        {
            name: ConfusionCounts(*row)
            for name, row in zip(ground_truth.classes, counts.tolist(), strict=True)
        },
        options,
        calibrator=calibrator.method if calibrator else None,
        cross_validated=bool(calibrator and calibrator.cross_validated),
        coco=precision.compute_coco_summary(box_matcher) if "coco" in options.metrics else None,
        mask_coco=precision.compute_coco_summary(mask_matcher)
        if "mask-coco" in options.metrics
        else None,
        lrp_parts=lrp.compute_lrp_components(matches, keep_mask)
        if "lrp" in options.metrics
        else None,
        bootstrap_samples=bootstrap_metrics(
            weighted_metrics, ground_truth, int(keep_mask.sum()), resample_count
        ),
        deployed=deployed,
    )


def reliability(
    ground_truth: Dataset,
    detections: DetectionTable,
    options: ScoreOptions,
    calibrator: CalibratorProtocol | None = None,
) -> ReliabilityBins:
    """Compute the score bins of D-ECE, for a reliability diagram."""
    require_probabilities(detections)
    matcher = Matcher(ground_truth, detections, options.max_detections)
    scores = calibrator.calibrate_ranked_scores(matcher) if calibrator else matcher.ranking.scores
    return calibration_errors.compute_reliability_bins(matcher, scores, options)


def require_probabilities(detections: DetectionTable) -> None:
    """Raise `InputError` if a score is outside [0, 1]."""
    scores = detections.scores
    if (invalid_rows := np.flatnonzero((scores < 0) | (scores > 1))).size:
        raise InputError(
            f"Calibration needs scores from 0 to 1, but detection {invalid_rows[0] + 1} has "
            f"{scores[invalid_rows[0]]:g} (the range is {scores.min():g} to {scores.max():g}). "
            "Divide percentages by 100, pass logits through a sigmoid, or compute only AP with "
            "--metric map50."
        )


def _build_metric(
    metric: str, matcher: Matcher, scores: FloatArray, options: ScoreOptions
) -> WeightedMetric:
    """Build the metric named `metric`: row 0 covers all classes, then one row per class."""
    match metric.removeprefix("mask-"):
        case "d-ece":
            return calibration_errors.build_d_ece_metric(matcher, scores, options)
        case "map":
            per_class_metric = precision.build_coco_ap_metric(matcher)
        case "map50":
            matches = matcher.match_detections(options.iou)
            per_class_metric = precision.build_ap_metric(matches, precision.COCO_RECALL_THRESHOLDS)
        case "voc07" | "voc12":
            recall_thresholds = precision.VOC07_RECALL_THRESHOLDS if metric == "voc07" else None
            per_class_metric = precision.build_ap_metric(
                matcher.match_detections(options.iou, "voc"), recall_thresholds
            )
        case _:
            matches = matcher.match_detections(options.iou if metric == "lrp" else 0.0)
            keep_mask = matches.compute_keep_mask(scores, options.threshold)
            if metric == "lrp":
                per_class_metric = lrp.build_lrp_metric(matches, keep_mask)
            elif metric == "laece0":
                per_class_metric = calibration_errors.build_laece_metric(
                    matches, scores, keep_mask, options.laece_bin_count
                )
            else:
                per_class_metric = calibration_errors.build_laace_metric(matches, scores, keep_mask)
    return prepend_class_mean(per_class_metric)
