"""Class-agnostic NMS, thresholding and calibration of raw detections. Does not import torch."""

import logging
from bisect import bisect_left
from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Self

import numpy as np
from numpy.typing import ArrayLike

from divalign_cli.calibration import Calibrator, IsotonicCalibrator
from divalign_cli.calibration.thresholds import ClassThresholds
from divalign_cli.datasets.names import normalize_name
from divalign_cli.engine.inference.agnostic_nms import (
    compute_agnostic_nms_mask,
    get_agnostic_nms_iou,
)
from divalign_cli.engine.inference.detection_limit import get_uncapped_score
from divalign_cli.errors import InputError, format_suggestion
from divalign_cli.metrics.arrays import BoolArray, FloatArray
from divalign_cli.runs import Run
from divalign_cli.structures import Detections, DetectionTable

_TIE_BREAK_WEIGHT = 1e-6  # weight of the raw score, which orders equal calibrated scores
WILDCARD_CLASS = "*"

MinScores = float | Mapping[str, float] | None
"""A score threshold for all classes, or thresholds by class name. None keeps the run's."""

_log = logging.getLogger(__name__)


@dataclass(frozen=True)
class PostProcessor:
    """Applies class-agnostic NMS and per-class thresholds to raw scores, then calibrates them.

    NMS comes first, so that its result does not depend on the thresholds that are fitted on it.
    """

    calibrator: Calibrator | None
    thresholds: FloatArray  # (K,), the minimum raw score of each class
    classes: tuple[str, ...] = ()
    agnostic_nms: bool = False
    per_class_nms_iou: float = 0.0  # the detector's `model.nms_iou`
    # The raw score from which the detector must return all detections, whatever its limit.
    uncapped_score: float = np.inf

    @classmethod
    def from_run(cls, run: Run) -> Self:
        """Use the per-class thresholds of `run`, or else `eval.threshold` as a calibrated score."""
        stored_calibrator = run.read_calibrator()
        classes = run.record.classes
        calibrator = stored_calibrator.calibrator if stored_calibrator else None
        processor = cls(
            calibrator,
            np.zeros(len(classes)),
            classes,
            run.record.agnostic_nms,
            run.settings.model.nms_iou,
        )
        if thresholds := run.read_thresholds():
            _warn_on_ignored_edits(run, thresholds, calibrator)
            return processor.replace_thresholds(
                np.array([thresholds[name].raw for name in classes])
            )
        return processor.override_thresholds(run.settings.eval.threshold)

    @property
    def agnostic_nms_iou(self) -> float:
        return get_agnostic_nms_iou(self.per_class_nms_iou)

    def apply_options(self, threshold: MinScores, raw: bool, agnostic_nms: bool | None) -> Self:
        """Return a copy with the options of `predict` and `export`.

        If `agnostic_nms` is None it is unchanged, except that a `threshold` of 0 for every class
        disables it, because AP needs all candidates.
        """
        processor = self.override_thresholds(threshold, raw)
        if agnostic_nms is None:
            scores = threshold.values() if isinstance(threshold, Mapping) else [threshold]
            keeps_all = set(scores) == {0} and not processor.thresholds.any()
            agnostic_nms = self.agnostic_nms and not keeps_all
        return replace(processor, agnostic_nms=agnostic_nms)

    def replace_thresholds(self, thresholds: FloatArray) -> Self:
        """Return a copy with the (K,) raw `thresholds`, lowering `uncapped_score` to match."""
        uncapped_score = min(self.uncapped_score, get_uncapped_score(thresholds))
        return replace(self, thresholds=thresholds, uncapped_score=uncapped_score)

    def override_thresholds(self, threshold: MinScores, raw: bool = False) -> Self:
        """Return a copy that filters at `threshold`. With `raw`, scores are not calibrated."""
        processor = replace(self, calibrator=None) if raw else self
        if threshold is None:
            return processor
        overrides = (
            dict(threshold) if isinstance(threshold, Mapping) else {WILDCARD_CLASS: threshold}
        )
        thresholds = self.thresholds.copy()
        normalized_classes = list(map(normalize_name, self.classes))
        if WILDCARD_CLASS in overrides:
            thresholds[:] = processor._get_raw_threshold(overrides.pop(WILDCARD_CLASS))
        for name, score in overrides.items():
            if normalize_name(str(name)) not in normalized_classes:
                hint = format_suggestion(str(name), self.classes)
                raise InputError(f'--threshold: the run has no class "{name}". {hint}')
            thresholds[normalized_classes.index(normalize_name(str(name)))] = (
                processor._get_raw_threshold(score)
            )
        return processor.replace_thresholds(thresholds)

    def __call__(self, detections: Detections) -> Detections:
        filtered = self.filter_detections(detections)
        return replace(filtered, scores=self.calibrate_scores(filtered.scores))

    def filter_detections(self, detections: Detections) -> Detections:
        """Return the rows that are deployed, with their raw scores."""
        # A box below every threshold cannot suppress one that reaches its own.
        candidates = detections[detections.scores >= self.thresholds.min()]
        return candidates[self.compute_keep_mask(candidates)]

    def compute_keep_mask(self, detections: Detections | DetectionTable) -> BoolArray:
        """Return the (N,) mask of the raw `detections` that pass NMS and the thresholds."""
        keep_mask = detections.scores >= self.thresholds[detections.labels]
        if self.agnostic_nms:
            keep_mask &= compute_agnostic_nms_mask(detections, self.agnostic_nms_iou)
        return keep_mask

    def calibrate_scores(self, raw_scores: ArrayLike) -> np.ndarray:
        if self.calibrator is None:
            return np.asarray(raw_scores)
        if isinstance(self.calibrator, IsotonicCalibrator):
            # Isotonic calibration produces ties, which would change the AP of a results file.
            return (
                self.calibrator(raw_scores).clip(max=1 - _TIE_BREAK_WEIGHT)
                + np.asarray(raw_scores, float) * _TIE_BREAK_WEIGHT
            )
        return self.calibrator(raw_scores)

    def _get_raw_threshold(self, threshold: float) -> float:
        """Return the smallest fp32 raw score whose calibrated score is at least `threshold`.

        Bisects over bit patterns: calibrators are non-decreasing, and positive fp32 values sort
        in the order of their bits.
        """
        if not 0 <= threshold <= 1:
            raise InputError(f"--threshold is a score from 0 to 1, such as 0.5, not {threshold}.")

        def decode_float32(bits: int) -> float:
            return float(np.uint32(bits).view(np.float32))

        def meets_threshold(bits: int) -> bool:
            raw_score = decode_float32(bits)
            return bool((self.calibrator(raw_score) if self.calibrator else raw_score) >= threshold)

        unit_interval_bits = range(int(np.float32(1).view(np.uint32)) + 1)
        return decode_float32(bisect_left(unit_interval_bits, True, key=meets_threshold))


def _warn_on_ignored_edits(
    run: Run, thresholds: ClassThresholds, calibrator: Calibrator | None
) -> None:
    """Warn about each class whose "delivered" score was edited without its "raw" score."""
    for name, threshold in thresholds.items():
        effective_score = threshold.replace_raw_score(threshold.raw, calibrator).delivered
        if (
            not threshold.is_edited
            and abs(effective_score - threshold.delivered) > _TIE_BREAK_WEIGHT
        ):
            _log.warning(
                f'{run.thresholds_path}: "delivered" of {name} is {threshold.delivered:g}, which '
                f'has no effect: only "raw" is applied, and it equals {effective_score:g} after '
                'calibration. Edit "raw", or pass --threshold CLASS=SCORE.'
            )
