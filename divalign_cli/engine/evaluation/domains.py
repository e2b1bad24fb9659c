"""Loading of the ground truth and detections, per domain, that the evaluation commands work on."""

import hashlib
import logging
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cache, cached_property, partial
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np

from divalign_cli.calibration import Calibrator, CrossValidated, StoredCalibrator
from divalign_cli.calibration.thresholds import ClassThresholds
from divalign_cli.datasets import Dataset, ReadOptions, compute_dataset_fingerprint, load_dataset
from divalign_cli.datasets.classes import MISSING_CATEGORY_ID
from divalign_cli.datasets.names import normalize_name
from divalign_cli.datasets.results import read_results
from divalign_cli.engine.inference.agnostic_nms import (
    compute_agnostic_nms_mask,
    get_agnostic_nms_iou,
)
from divalign_cli.engine.inference.detection_limit import get_uncapped_score
from divalign_cli.errors import InputError
from divalign_cli.metrics import DomainScores, ReliabilityBins, ScoreOptions, reliability, score
from divalign_cli.structures import DetectionTable

if TYPE_CHECKING:  # a results file is scored without loading settings or torch
    from divalign_cli.engine.inference.cached_predictor import CachedPredictor
    from divalign_cli.runs import Run

_log = logging.getLogger(__name__)


@dataclass(frozen=True)
class DeployedCandidates:
    """A run's raw detections on one dataset as `predict` has them before its thresholds."""

    # Maps an uncapped score to the detections of all classes. It may run the detector.
    predict_table: Callable[[float], DetectionTable]
    labelled_class_mask: np.ndarray  # (K,)
    agnostic_nms_iou: float | None  # None if the run has no class-agnostic NMS

    def get_table(self, uncapped_score: float, agnostic_nms: bool = True) -> DetectionTable:
        """Return those of the labelled classes; with `agnostic_nms`, after the run's NMS."""
        table = self.predict_table(uncapped_score)
        keep_mask = self.labelled_class_mask[table.labels]
        if agnostic_nms and self.agnostic_nms_iou:
            keep_mask &= compute_agnostic_nms_mask(table, self.agnostic_nms_iou)
        return table.select_rows(keep_mask)


@dataclass(frozen=True)
class Domain:
    """One labelled set of images, with a detector's raw detections on it."""

    ground_truth: Dataset
    detections: DetectionTable
    # Identifies the images, to detect whether a calibrator was fitted on them.
    get_fingerprint: Callable[[], str]
    # None for a results file, whose `detections` are deployed as they are.
    candidates: DeployedCandidates | None = None
    # The number of these images that the run was trained on, or None if unknown.
    training_overlap_count: int | None = None
    # The fingerprint of the run's `val` at training time, if these are mostly the same images.
    original_val_fingerprint: str = ""
    # The `--scale` that a run's detections were made at; None for a results file.
    scale: float | str | None = None

    def get_thresholded_detections(
        self, thresholds: Mapping[str, float] | None = None
    ) -> DetectionTable:
        """Return the deployed detections at the raw `thresholds[normalized class name]`.

        Without `thresholds`, return the candidates on which thresholds are fitted.
        """
        min_scores = np.array(
            [
                (thresholds or {}).get(normalize_name(name), -np.inf)
                for name in self.ground_truth.classes
            ]
        )
        table = self.detections
        if self.candidates:
            table = self.candidates.get_table(get_uncapped_score(min_scores))
        if not thresholds:
            return table
        return table.select_rows(table.scores >= min_scores[table.labels])

    def compute_scores(
        self,
        options: ScoreOptions,
        stored_calibrator: StoredCalibrator | None,
        resamples: int,
        thresholds: Mapping[str, float],
    ) -> DomainScores:
        calibrator = self._select_calibrator(stored_calibrator)
        thresholded = self.get_thresholded_detections(thresholds)
        return score(
            self.ground_truth, self.detections, options, calibrator, resamples, thresholded
        )

    def compute_reliability(
        self, options: ScoreOptions, stored_calibrator: StoredCalibrator | None
    ) -> ReliabilityBins:
        return reliability(
            self.ground_truth, self.detections, options, self._select_calibrator(stored_calibrator)
        )

    def _select_calibrator(
        self, stored: StoredCalibrator | None
    ) -> Calibrator | CrossValidated | None:
        """Return a calibrator that was not fitted on the detections it will be evaluated on.

        In-sample calibration error is biased low. The primary set that fitted `stored` is therefore
        cross-validated, and an additional fitting set gets the calibrator of the primary set alone.
        """
        if stored is None:
            return None
        fingerprints = {self.original_val_fingerprint, self.get_fingerprint()}
        if stored.fitted_on not in fingerprints:
            is_held_out = fingerprints.isdisjoint(stored.also_fitted_on)
            return stored.calibrator if is_held_out else stored.primary_set_calibrator
        return CrossValidated(stored.calibrator.method, stored.iou, stored.threshold)


@dataclass(frozen=True)
class EvaluationInput:
    """A run or a results file, with the scoring options and calibrator that come with it."""

    run: Run | None
    domains: dict[str, Domain]
    options: ScoreOptions
    stored_calibrator: StoredCalibrator | None
    thresholds: ClassThresholds | None = None  # overrides the run's thresholds

    @cached_property
    def raw_thresholds(self) -> dict[str, float]:
        """The deployed raw-score threshold by normalised class name.

        Empty for a results file without `thresholds`.
        """
        if self.thresholds or not self.run:
            return {
                normalize_name(name): threshold.raw
                for name, threshold in (self.thresholds or {}).items()
            }
        from divalign_cli.engine.inference.postprocessing import PostProcessor

        postprocessor = PostProcessor.from_run(self.run)
        return dict(
            zip(
                map(normalize_name, postprocessor.classes),
                postprocessor.thresholds.tolist(),
                strict=True,
            )
        )

    @property
    def operating_point_description(self) -> str:
        """A sentence that states which detections the `deployed` metrics are computed on."""
        if self.thresholds:
            return "The detections from each class's threshold up."
        if self.run:
            return "What `divalign predict` returns, at the run's threshold for each class."
        return "Every detection in the results, however low its score."

    def compute_scores(self, resamples: int = 0) -> dict[str, DomainScores]:
        return {
            name: domain.compute_scores(
                self.options, self.stored_calibrator, resamples, self.raw_thresholds
            )
            for name, domain in self.domains.items()
        }

    def compute_reliabilities(self) -> dict[str, ReliabilityBins]:
        return {
            name: domain.compute_reliability(self.options, self.stored_calibrator)
            for name, domain in self.domains.items()
        }


def load_evaluation_input(
    run: str | Path | None,
    *,
    test: Mapping[str, str | Path] | None = None,
    val: str | Path | None = None,
    ground_truth: str | Path | None = None,
    detections: str | Path | None = None,
    calibrator: str | Path | None = None,
    scale: str | float | None = None,
    raw: bool,
    read_options: ReadOptions | None,
    device: str,
    **score_options: object,
) -> EvaluationInput:
    """Load the domains of `run`, or one domain "all" from `ground_truth` and `detections`.

    `score_options` holds fields of `ScoreOptions`. Those that are None or empty keep the run's
    value, or the default for a results file.
    """
    option_overrides = {
        key: value for key, value in score_options.items() if value not in (None, (), [])
    }
    options = ScoreOptions(**option_overrides)  # type: ignore[arg-type]
    if raw and calibrator:
        raise InputError("--raw disables calibration, so it cannot be used with --calibrator.")
    stored = StoredCalibrator.from_file(Path(calibrator)) if calibrator else None
    if ground_truth is not None or detections is not None:
        if ground_truth is None or detections is None or run is not None or test or val or scale:
            raise InputError(
                "To score a detector's results, give both --truth DATA and --detections RESULTS, "
                "and no run or other data."
            )
        domains = {"all": _load_results_domain(ground_truth, detections, read_options)}
        return EvaluationInput(
            None, domains, options, stored, stored.thresholds if stored else None
        )

    from divalign_cli.engine.inference.cached_predictor import CachedPredictor
    from divalign_cli.engine.training.data import load_evaluation_datasets
    from divalign_cli.runs import find_run

    resolved_run = find_run(run)
    options = replace(resolved_run.settings.eval.to_score_options(), **option_overrides)  # type: ignore[arg-type]
    stored = None if raw else stored or resolved_run.read_calibrator()
    datasets = load_evaluation_datasets(resolved_run, test, read_options, val)
    domains = predict_domains(
        CachedPredictor(resolved_run, device, options.max_detections, scale=scale), datasets
    )
    return EvaluationInput(resolved_run, domains, options, stored)


def load_evaluation_inputs(
    runs: Sequence[str | Path], **options: Any
) -> dict[str, EvaluationInput]:
    """Call `load_evaluation_input` for each of `runs`, or once with no run if `runs` is empty.

    The keys are the directory or file names, or the full paths if the names are not unique.
    """
    evaluation_inputs = [load_evaluation_input(run, **options) for run in runs] or [
        load_evaluation_input(None, **options)
    ]
    check_domains_comparable(evaluation_inputs)
    paths = [
        evaluation_input.run.directory if evaluation_input.run else Path(options["detections"])
        for evaluation_input in evaluation_inputs
    ]
    names = [path.absolute().name for path in paths]
    if len(set(names)) < len(names):
        names = [str(path) for path in paths]
    return dict(zip(names, evaluation_inputs, strict=True))


def check_domains_comparable(evaluation_inputs: Iterable[EvaluationInput]) -> None:
    """Raise `InputError` if a domain name refers to different images in two inputs."""
    reference_domains: dict[str, Domain] = {}
    for evaluation_input in evaluation_inputs:
        for name, domain in evaluation_input.domains.items():
            reference = reference_domains.setdefault(name, domain)
            if reference.get_fingerprint() != domain.get_fingerprint():
                raise InputError(
                    f'Domain "{name}" has different images in two runs: '
                    f"{reference.ground_truth.source} and {domain.ground_truth.source}. "
                    "Pass --test NAME=DATA to compare the runs on the same images."
                )


def predict_domains(
    predictor: CachedPredictor, datasets: Mapping[str, Dataset]
) -> dict[str, Domain]:
    """Run `predictor` on each of `datasets`, dropping detections of classes it does not label."""
    from divalign_cli.engine.training.run_split import find_run_data_overlaps
    from divalign_cli.runtime.distributed import run_on_rank_zero
    from divalign_cli.runtime.progress import track_progress

    domains, run = {}, predictor.run
    nms_iou = get_agnostic_nms_iou(run.settings.model.nms_iou) if run.record.agnostic_nms else None
    overlaps = run_on_rank_zero(partial(find_run_data_overlaps, predictor.run, datasets))
    for name, dataset in datasets.items():
        with track_progress(f"Detecting in {name}", len(dataset)) as progress:
            table = predictor.predict_dataset(dataset, progress.advance)
        is_labelled = get_labelled_class_mask(dataset)
        domains[name] = Domain(
            dataset,
            table.select_rows(is_labelled[table.labels]),
            cache(partial(compute_dataset_fingerprint, dataset)),
            DeployedCandidates(
                cache(partial(predictor.add_detections_beyond_limit, dataset, table)),
                is_labelled,
                nms_iou,
            ),
            *overlaps[name],
            scale=predictor.get_scale_selection(dataset).main_scale,
        )
    return domains


def get_labelled_class_mask(ground_truth: Dataset) -> np.ndarray:
    """Return the (K,) mask of the classes that `ground_truth` labels, which are the ones scored.

    Detections of an unlabelled class are neither true nor false positives. A dataset that lists
    none of the classes consists of background images, so every detection is a false positive.
    """
    is_labelled = np.array(ground_truth.category_ids) != MISSING_CATEGORY_ID
    if is_labelled.all() or not is_labelled.any():
        return np.ones_like(is_labelled)
    unlabelled_classes = ", ".join(np.array(ground_truth.classes)[~is_labelled])
    _log.info(
        "%s does not label %s, so those detections are not scored.",
        ground_truth.source,
        unlabelled_classes,
    )
    return is_labelled


def _load_results_domain(
    ground_truth: str | Path, detections: str | Path, read_options: ReadOptions | None
) -> Domain:
    dataset = load_dataset(
        ground_truth,
        "test",
        read_options or ReadOptions(),
        check_images=False,
        reject_model_labels=True,
    )
    if not dataset.classes:
        raise InputError(
            f"{ground_truth} has no boxes and names no classes. Pass the annotations as --truth; "
            "for images without objects, pass a COCO file or a YOLO YAML that lists the classes."
        )
    table = read_results(Path(detections), dataset)
    return Domain(dataset, table, lambda: hashlib.sha256(np.sort(table.scores).data).hexdigest())
