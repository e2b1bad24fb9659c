"""Fitting a run's calibrator and thresholds on its validation domains."""

import logging
from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import partial
from itertools import compress
from typing import TYPE_CHECKING

import msgspec
import numpy as np

from divalign_cli.calibration import (
    Calibrator,
    StoredCalibrator,
    ThresholdConstraint,
    fit_calibrator,
    fit_thresholds,
)
from divalign_cli.calibration.thresholds import (
    ClassThreshold,
    ClassThresholds,
    get_threshold_constraint,
)
from divalign_cli.datasets.concatenation import concatenate_datasets
from divalign_cli.datasets.dataset import Dataset, compute_offsets
from divalign_cli.engine.evaluation.domains import Domain
from divalign_cli.errors import InputError
from divalign_cli.metrics import ScoreOptions
from divalign_cli.runtime.distributed import run_on_rank_zero
from divalign_cli.runtime.files import write_json
from divalign_cli.structures import VAL_DOMAIN, DetectionTable

if TYPE_CHECKING:
    from divalign_cli.runs import Run

_MIN_OBJECTS_FOR_ISOTONIC = 200  # isotonic regression overfits on fewer
_log = logging.getLogger(__name__)


def get_validation_domains(run: Run, domains: Mapping[str, Domain]) -> list[Domain]:
    """Return `val`, then the validation domains of the additional sources; [] without `val`."""
    names = (
        [VAL_DOMAIN, *run.settings.data.get_additional_val_sources()]
        if VAL_DOMAIN in domains
        else []
    )
    return [domains[name] for name in names if name in domains]


def fit_calibrator_on_domains(
    method: str, val_domains: Sequence[Domain], options: ScoreOptions
) -> StoredCalibrator:
    """Fit a calibrator on the pooled `val_domains`, and record their fingerprints with it.

    The `method` "auto" selects isotonic or Platt by the object count of the first domain.
    """
    primary_domain, *additional_domains = val_domains
    if method == "auto":
        has_enough_objects = (
            ~primary_domain.ground_truth.ignored
        ).sum() >= _MIN_OBJECTS_FOR_ISOTONIC
        method = "isotonic" if has_enough_objects else "platt"
    primary_calibrator = fit_calibrator(
        method, primary_domain.ground_truth, primary_domain.detections, options
    )
    fingerprint = primary_domain.original_val_fingerprint or primary_domain.get_fingerprint()
    stored = StoredCalibrator(primary_calibrator, fingerprint, options.iou, options.threshold)
    if not additional_domains:
        return stored
    pooled_calibrator = fit_calibrator(
        method, *_pool_domains(val_domains, [domain.detections for domain in val_domains]), options
    )
    additional_fingerprints = tuple(
        domain.original_val_fingerprint or domain.get_fingerprint() for domain in additional_domains
    )
    return replace(
        stored,
        calibrator=pooled_calibrator,
        also_fitted_on=additional_fingerprints,
        primary_set_calibrator=primary_calibrator,
    )


def calibrate_trained_run(
    run: Run, domains: Mapping[str, Domain], parent_thresholds: ClassThresholds
) -> None:
    """Fit and store a newly trained run's calibrator (per `eval.calibrator`) and thresholds.

    The constraint of `parent_thresholds` applies. In a fine-tuned run, so do their values for the
    classes that have no validation objects.
    """
    method, options = run.settings.eval.calibrator, run.settings.eval.to_score_options()
    val_domains = get_validation_domains(run, domains)
    if method != "none" and run_on_rank_zero(run.read_calibrator) is None:
        try:
            if not val_domains:
                raise InputError("there is no validation set.")
            fitted_calibrator = fit_calibrator_on_domains(method, val_domains, options)
            run_on_rank_zero(partial(fitted_calibrator.write_file, run.calibrator_path))
        except InputError as error:
            _log.warning("Scores are not calibrated: %s", error)

    run_on_rank_zero(lambda: _fit_and_write_thresholds(run, val_domains, parent_thresholds))


def _fit_and_write_thresholds(
    run: Run, val_domains: Sequence[Domain], parent_thresholds: ClassThresholds
) -> None:
    options, stored = run.settings.eval.to_score_options(), run.read_calibrator()
    calibrator = stored.calibrator if stored else None
    # A student's raw scores are unrelated to its teacher's.
    existing_thresholds = read_existing_thresholds(run) or (
        parent_thresholds if run.settings.model.start_from else {}
    )
    constraint = get_threshold_constraint(existing_thresholds or parent_thresholds)
    thresholds: ClassThresholds = {}
    if val_domains:
        fit = partial(fit_thresholds_on_domains, val_domains, options, calibrator)
        try:
            thresholds = fit(constraint, existing_thresholds)
        except InputError:
            _log.warning(
                f"No thresholds give {constraint}, the parent run's constraint, so they minimise "
                "LRP instead. To set another constraint, run `divalign calibrate`."
            )
            existing_thresholds = {
                name: msgspec.structs.replace(threshold, min_recall=None, min_precision=None)
                for name, threshold in existing_thresholds.items()
            }
            thresholds = fit(ThresholdConstraint(), existing_thresholds)
        else:
            if constraint and thresholds:
                _log.info("The thresholds are fitted for %s, as in the parent run.", constraint)
    if not thresholds and existing_thresholds:  # there is no true positive to fit on
        default = ClassThreshold(options.threshold, options.threshold, True, options.threshold)
        for name in run.record.classes:
            threshold = existing_thresholds.get(name, default)
            thresholds[name] = threshold.replace_raw_score(threshold.raw, calibrator)
    write_run_thresholds(run, thresholds)


def read_existing_thresholds(run: Run) -> ClassThresholds:
    """Read the run's thresholds, even if they omit a class. Return {} if there is no file."""
    try:
        return run.read_partial_thresholds()
    except InputError as error:  # may be a typo in a manual edit, so do not discard the file
        raise InputError(
            f"{error}. Fix the file, or replace it with --reset-thresholds."
        ) from error


def fit_thresholds_on_domains(
    val_domains: Sequence[Domain],
    options: ScoreOptions,
    calibrator: Calibrator | None,
    constraint: ThresholdConstraint,
    existing_thresholds: ClassThresholds,
) -> ClassThresholds:
    """Fit per-class thresholds on the pooled `val_domains`.

    Thresholds that the user edited in `existing_thresholds` are preserved. If `constraint` is
    empty, the one recorded in `existing_thresholds` is reused. Under an unchanged constraint, a
    class without validation objects also keeps its threshold.
    """
    if not constraint and (constraint := get_threshold_constraint(existing_thresholds)):
        _log.info(
            "Reusing the threshold constraint: %s. To remove it, pass --reset-thresholds.",
            constraint,
        )
    ground_truth, detections = _pool_domains(
        val_domains, [domain.get_thresholded_detections() for domain in val_domains]
    )
    fitted_thresholds = fit_thresholds(ground_truth, detections, options, calibrator, constraint)
    if fitted_thresholds and constraint == get_threshold_constraint(existing_thresholds):
        has_evidence = ground_truth.count_objects_by_class() > 0
        if constraint.min_precision:  # which a class's false positives alone can violate
            has_evidence[detections.labels] = True
        fitted_thresholds |= {
            name: threshold.replace_raw_score(threshold.raw, calibrator)
            for name in compress(ground_truth.classes, ~has_evidence)
            if (threshold := existing_thresholds.get(name))
        }
    if edited_thresholds := {
        name: threshold.raw
        for name, threshold in existing_thresholds.items()
        if threshold.is_edited and name in fitted_thresholds
    }:
        _log.warning(
            "Kept the edited thresholds of %s, which were not fitted for %s. To replace them, "
            "pass --reset-thresholds.",
            ", ".join(edited_thresholds),
            constraint,
        )
    return fitted_thresholds | {
        name: fitted_thresholds[name].replace_raw_score(raw_score, calibrator)
        for name, raw_score in edited_thresholds.items()
    }


def write_run_thresholds(run: Run, thresholds: ClassThresholds) -> None:
    if thresholds:
        write_json(run.thresholds_path, msgspec.to_builtins(thresholds))


def _pool_domains(
    val_domains: Sequence[Domain], tables: Sequence[DetectionTable]
) -> tuple[Dataset, DetectionTable]:
    """Concatenate `val_domains` and their detection `tables`.

    Smaller domains are repeated, so that each one's weight is about the square root of its size.
    """
    if len(val_domains) == 1:
        return val_domains[0].ground_truth, tables[0]
    image_counts = np.array([len(domain.ground_truth) for domain in val_domains])
    repeat_counts = np.sqrt(image_counts.max() / image_counts).round().astype(int)
    domain_indices = np.repeat(np.arange(len(val_domains)), repeat_counts).tolist()
    repeated_tables = [tables[index] for index in domain_indices]
    image_offsets = compute_offsets(image_counts[domain_indices])
    ground_truth = concatenate_datasets(
        [val_domains[index].ground_truth for index in domain_indices]
    )
    return ground_truth, DetectionTable(
        np.concatenate(
            [
                table.image_indices + offset
                for table, offset in zip(repeated_tables, image_offsets, strict=False)
            ]
        ),
        np.concatenate([table.boxes_xyxy for table in repeated_tables]),
        np.concatenate([table.scores for table in repeated_tables]),
        np.concatenate([table.labels for table in repeated_tables]),
    )
