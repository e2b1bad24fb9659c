"""Evaluation of an int8 model on a run's validation set, and refitting of its post-processing."""

import logging
import time
from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path
from statistics import median
from typing import TYPE_CHECKING, Self

import numpy as np

from divalign_cli.calibration import fit_calibrator, fit_thresholds
from divalign_cli.calibration.thresholds import get_threshold_constraint
from divalign_cli.datasets import Dataset, read_image
from divalign_cli.datasets.dataset import get_evenly_spaced_indices
from divalign_cli.engine.evaluation.domains import get_labelled_class_mask
from divalign_cli.engine.export.accuracy_check import load_validation_set
from divalign_cli.engine.inference.postprocessing import PostProcessor
from divalign_cli.engine.training.run_split import find_run_data_overlaps
from divalign_cli.errors import InputError
from divalign_cli.metrics import DomainScores, score
from divalign_cli.runs import Run
from divalign_cli.runtime.progress import track_progress
from divalign_cli.structures import VAL_DOMAIN, Detections, DetectionTable, Image

if TYPE_CHECKING:
    from divalign_cli.engine.export.session import OnnxSession

_METRICS = ("map50", "map", "d-ece")
# A larger change from fp32 to int8 triggers a refit of the calibrator or the thresholds.
_MAX_D_ECE_INCREASE = 0.01
_MAX_PRECISION_RECALL_CHANGE = 0.02
_log = logging.getLogger(__name__)


@dataclass(frozen=True)
class TimedDetections:
    """One model's raw detections on the validation set, and its median latency per image."""

    detections: DetectionTable
    latency_ms: float


@dataclass(frozen=True)
class Int8Validator:
    """A run's validation set, on which exported models are compared."""

    run: Run
    ground_truth: Dataset
    overlaps_training_set: bool  # whether the run was trained on some of these images

    @classmethod
    def from_run(cls, run: Run, source: str | Path | None) -> Self:
        """Load the dataset at `source`, or the run's own validation set if `source` is None."""
        hint = (
            "--int8 is validated on labelled images that the run did not train on. Pass --val DATA."
        )
        try:
            ground_truth = load_validation_set(run, source)
        except InputError as error:
            raise InputError(str(error) if source else f"{error}\n{hint}") from error
        overlap = find_run_data_overlaps(run, {VAL_DOMAIN: ground_truth})[VAL_DOMAIN]
        return cls(run, ground_truth, bool(overlap.trained_image_count))

    def iter_images(self, max_images: int | None = None) -> Iterator[Image]:
        """Yield all validation images, or at most `max_images` at evenly spaced indices."""
        image_count = len(self.ground_truth)
        for index in get_evenly_spaced_indices(image_count, max_images or image_count):
            yield read_image(
                self.ground_truth.get_image_path(index), self.run.settings.input.value_range
            )

    def benchmark_sessions(self, *sessions: OnnxSession) -> list[TimedDetections]:
        """Run and time each session on every image, interleaved so the latencies are comparable."""
        detections_by_session: list[list[Detections]] = [[] for _ in sessions]
        durations_by_session: list[list[float]] = [[] for _ in sessions]
        with track_progress(f"Detecting in {VAL_DOMAIN}", len(self.ground_truth)) as progress:
            for image in self.iter_images():
                for session, detections, durations in zip(
                    sessions, detections_by_session, durations_by_session, strict=True
                ):
                    start_time = time.perf_counter()
                    detections.append(session(image))
                    durations.append(time.perf_counter() - start_time)
                progress.advance()
        tables = map(DetectionTable.from_detections, detections_by_session)
        return [
            TimedDetections(table, 1000 * median(durations))
            for table, durations in zip(tables, durations_by_session, strict=True)
        ]

    def compute_scores(
        self, timed_detections: TimedDetections, postprocessing: PostProcessor
    ) -> DomainScores:
        table = timed_detections.detections
        return score(
            self.ground_truth,
            self._select_labelled(table),
            replace(self.run.settings.eval.to_score_options(), metrics=_METRICS),
            postprocessing.calibrator,
            deployed_detections=self._select_deployed(table, postprocessing),
        )

    def _select_deployed(
        self, table: DetectionTable, postprocessing: PostProcessor
    ) -> DetectionTable:
        return self._select_labelled(table.select_rows(postprocessing.compute_keep_mask(table)))

    def _select_labelled(self, table: DetectionTable) -> DetectionTable:
        return table.select_rows(self._labelled_class_mask[table.labels])

    @cached_property
    def _labelled_class_mask(self) -> np.ndarray:
        return get_labelled_class_mask(self.ground_truth)

    def refit_postprocessing(
        self, postprocessing: PostProcessor, fp32: TimedDetections, int8: TimedDetections
    ) -> tuple[PostProcessor, tuple[str, ...]]:
        """Refit the run's `postprocessing` on the `int8` detections where they differ from `fp32`.

        Returns the post-processing for the int8 model and the names of the refitted components
        ("calibrator", "thresholds"). Thresholds that the user edited are preserved.
        """
        refitted_components = []
        if self.overlaps_training_set:  # a fit on training images would be overconfident
            return postprocessing, ()
        fp32_scores = self.compute_scores(fp32, postprocessing)
        int8_scores = self.compute_scores(int8, postprocessing)
        stored = self.run.read_calibrator()
        run_thresholds = self.run.read_thresholds() or {}
        if stored and _has_calibration_degraded(fp32_scores, int8_scores):
            options = replace(int8_scores.options, iou=stored.iou, threshold=stored.threshold)
            try:
                calibrator = fit_calibrator(
                    stored.calibrator.method,
                    self.ground_truth,
                    self._select_labelled(int8.detections),
                    options,
                )
            except InputError as error:
                _log.warning(
                    "Quantisation degraded the calibration, and the refit failed. %s", error
                )
            else:
                postprocessing = replace(postprocessing, calibrator=calibrator)
                if not run_thresholds:
                    min_score = self.run.settings.eval.threshold
                    postprocessing = postprocessing.override_thresholds(min_score)
                refitted_components.append("calibrator")

        constraint = get_threshold_constraint(run_thresholds)
        unedited_classes = [
            name for name, threshold in run_thresholds.items() if not threshold.is_edited
        ]
        # A precision or recall constraint has no tolerance, so it always triggers a refit.
        if unedited_classes and (
            constraint or _has_operating_point_shifted(fp32_scores, int8_scores)
        ):
            candidates = self._select_deployed(
                int8.detections, postprocessing.override_thresholds(0)
            )
            fitted_thresholds = fit_thresholds(
                self.ground_truth, candidates, int8_scores.options, None, constraint
            )
            merged_thresholds = run_thresholds | {
                name: fitted_thresholds[name]
                for name in unedited_classes
                if name in fitted_thresholds
            }
            postprocessing = postprocessing.replace_thresholds(
                np.array([merged_thresholds[name].raw for name in postprocessing.classes])
            )
            refitted_components += ["thresholds"] * bool(fitted_thresholds)
        return postprocessing, tuple(refitted_components)


def _has_calibration_degraded(fp32_scores: DomainScores, int8_scores: DomainScores) -> bool:
    """Return whether D-ECE rose too much, or no int8 score reaches its threshold at all."""
    int8_has_no_detections = bool(fp32_scores.tally.detections) and not int8_scores.tally.detections
    return (
        int8_has_no_detections
        or _compute_increase(fp32_scores.get_value("d-ece"), int8_scores.get_value("d-ece"))
        > _MAX_D_ECE_INCREASE
    )


def _has_operating_point_shifted(fp32_scores: DomainScores, int8_scores: DomainScores) -> bool:
    assert fp32_scores.deployed
    assert int8_scores.deployed
    fp32, int8 = fp32_scores.deployed.overall, int8_scores.deployed.overall
    changes = (
        _compute_increase(fp32.precision, int8.precision),
        _compute_increase(fp32.recall, int8.recall),
    )
    return max(map(abs, changes)) > _MAX_PRECISION_RECALL_CHANGE


def _compute_increase(fp32_value: float | None, int8_value: float | None) -> float:
    """Return `int8_value - fp32_value`, treating an undefined metric as 0."""
    return (int8_value or 0) - (fp32_value or 0)
