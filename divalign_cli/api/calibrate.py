"""`calibrate`: fit a score calibrator and per-class thresholds on validation detections."""

from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path
from typing import TYPE_CHECKING, Any

import msgspec

from divalign_cli.calibration import (
    CALIBRATION_METHODS,
    Calibrator,
    StoredCalibrator,
    ThresholdConstraint,
)
from divalign_cli.calibration.thresholds import ClassThresholds
from divalign_cli.datasets import ReadOptions
from divalign_cli.engine.evaluation import Evaluation
from divalign_cli.engine.evaluation.domains import EvaluationInput, load_evaluation_input
from divalign_cli.engine.evaluation.run_calibration import (
    fit_calibrator_on_domains,
    fit_thresholds_on_domains,
    get_validation_domains,
    read_existing_thresholds,
    write_run_thresholds,
)
from divalign_cli.errors import InputError, validate_names
from divalign_cli.runtime.output_paths import check_output_file
from divalign_cli.structures import VAL_DOMAIN

if TYPE_CHECKING:
    from divalign_cli.runs import Run


@dataclass(frozen=True)
class CalibrationResult:
    """A fitted calibrator and thresholds, and the metrics without and with them."""

    calibrator: Calibrator
    stored_at: Path | None
    before: Evaluation
    after: Evaluation  # cross-validated on the domain that fitted the calibrator
    thresholds: ClassThresholds

    def to_json(self) -> dict[str, Any]:
        return {
            "calibrator": self.calibrator.to_json(),
            "thresholds": msgspec.to_builtins(self.thresholds),
            "stored_at": self.stored_at and str(self.stored_at),
            "before": self.before.to_json()["domains"],
            "after": self.after.to_json()["domains"],
        }


def calibrate(
    run: str | Path | None = None,
    *,
    method: str = "auto",
    min_recall: float | None = None,
    min_precision: float | None = None,
    reset_thresholds: bool = False,
    val: str | Path | None = None,
    truth: str | Path | None = None,
    detections: str | Path | None = None,
    out: str | Path | None = None,
    iou: float | None = None,
    threshold: float | None = None,
    reading: ReadOptions | None = None,
    device: str = "auto",
    force: bool = False,
) -> CalibrationResult:
    """Fit a calibrator and thresholds on a run's validation set, or `val`, and store them.

    Each class's threshold satisfies `min_recall` and `min_precision` on that set, or else minimises
    LRP. A previous constraint and manually edited thresholds are preserved, unless
    `reset_thresholds`.

    With `truth` and `detections`, fit on that results file instead. With `out`, write the
    calibrator and the thresholds to that file and leave the run unchanged. `force` replaces an
    `out` that is not a calibrator.
    """
    constraint = ThresholdConstraint(min_recall, min_precision)
    validate_names("calibrator", [method], (*CALIBRATION_METHODS, "auto"))
    if out is not None:
        check_output_file(
            Path(out),
            is_replaceable=StoredCalibrator.is_valid_file,
            file_description="a calibrator",
            force=force,
        )
    raw_input = load_evaluation_input(
        run,
        val=val,
        ground_truth=truth,
        detections=detections,
        raw=True,
        read_options=reading,
        device=device,
        metrics=("map50", "d-ece"),
        iou=iou,
        threshold=threshold,
    )
    if raw_input.run and VAL_DOMAIN not in raw_input.domains:
        raise InputError(
            f"{raw_input.run.directory} has no validation set, and a calibrator is never "
            "fitted on test labels. Pass --val DATA: labelled images that the run did not train on."
        )
    primary_domain = raw_input.domains[VAL_DOMAIN if raw_input.run else "all"]
    run_to_update = None if out else raw_input.run
    if primary_domain.training_overlap_count:
        raise InputError(
            f"{primary_domain.ground_truth.source}: the run was trained on "
            f"{primary_domain.training_overlap_count:,} of these "
            f"{len(primary_domain.ground_truth):,} images, "
            "which would make the calibrator overconfident. "
            "Pass --val DATA: labelled images that the run did not train on."
        )
    existing_thresholds = (
        {} if reset_thresholds else _read_destination_thresholds(run_to_update, out)
    )
    val_domains = (
        get_validation_domains(raw_input.run, raw_input.domains)
        if raw_input.run and not val
        else [primary_domain]
    )
    val_domains = [domain for domain in val_domains if not domain.training_overlap_count]
    stored = fit_calibrator_on_domains(method, val_domains, raw_input.options)
    thresholds = fit_thresholds_on_domains(
        val_domains, raw_input.options, stored.calibrator, constraint, existing_thresholds
    )
    calibrated_input = replace(raw_input, stored_calibrator=stored, thresholds=thresholds)
    output_path = Path(out) if out else run_to_update.calibrator_path if run_to_update else None
    evaluations = (
        _evaluate_uncalibrated(raw_input, thresholds),
        Evaluation.from_input(calibrated_input),
    )
    if out:
        replace(stored, thresholds=thresholds).write_file(Path(out))
    elif run_to_update:
        from divalign_cli.reports.run_results import evaluate_and_write_results

        run_domains = raw_input.domains
        # The run's summary must describe its configured data, not the data passed here.
        if val or reading not in (None, ReadOptions()):
            run_domains = load_evaluation_input(
                run_to_update.directory, raw=True, read_options=None, device=device
            ).domains
        stored.write_file(run_to_update.calibrator_path)
        write_run_thresholds(run_to_update, thresholds)
        evaluate_and_write_results(run_to_update, run_domains, overwrite=True)
    return CalibrationResult(stored.calibrator, output_path, *evaluations, thresholds)


def _read_destination_thresholds(run: Run | None, out: str | Path | None) -> ClassThresholds:
    """Read the thresholds that will be overwritten: those in `out` if it exists, or the run's."""
    if out and Path(out).exists() and StoredCalibrator.is_valid_file(Path(out)):
        return StoredCalibrator.from_file(Path(out)).thresholds or {}
    return read_existing_thresholds(run) if run else {}


def _evaluate_uncalibrated(raw_input: EvaluationInput, thresholds: ClassThresholds) -> Evaluation:
    """Evaluate `raw_input` at the run's thresholds, or at `thresholds` if its files are corrupt."""
    with suppress(InputError):
        return Evaluation.from_input(raw_input)
    return Evaluation.from_input(replace(raw_input, thresholds=thresholds))
