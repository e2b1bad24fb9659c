"""The training job: validate, load the data, resolve the settings, train and calibrate."""

import logging
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path

from divalign_cli.datasets import Dataset
from divalign_cli.engine.analysis.source_summary import SourceSummary
from divalign_cli.engine.evaluation import calibrate_trained_run
from divalign_cli.engine.evaluation.domains import Domain, predict_domains
from divalign_cli.engine.inference.agnostic_nms import find_coinciding_classes, get_agnostic_nms_iou
from divalign_cli.engine.inference.cached_predictor import CachedPredictor
from divalign_cli.engine.training import checks
from divalign_cli.engine.training.builders import build_objective, load_teacher
from divalign_cli.engine.training.data import TrainingData, load_training_data
from divalign_cli.engine.training.inheritance import read_parent_thresholds
from divalign_cli.engine.training.plan import resolve_settings
from divalign_cli.engine.training.resume import (
    check_resume_compatibility,
    find_parent_run,
    get_inherited_input_settings,
    get_resumed_settings,
)
from divalign_cli.engine.training.trainer import Trainer
from divalign_cli.loading.geometry import compute_input_sizes, compute_median_aspect_ratio
from divalign_cli.objectives import get_objective_class
from divalign_cli.runs import Run, RunRecord, check_run_directory_available, lock_run_directory
from divalign_cli.runtime.distributed import run_on_rank_zero
from divalign_cli.runtime.files import remove_partial_files
from divalign_cli.settings import DataSettings, ResolvedSettings, Settings, get_unresolved_keys
from divalign_cli.structures import VAL_DOMAIN

_log = logging.getLogger(__name__)


@contextmanager
def run_training_job(
    requested_settings: Settings,
    data_settings: DataSettings,
    run_directory: Path | None,
    run_name: str,
    resumed_run: Run | None,
    device: str,
    on_start: Callable[[Run], None],
) -> Iterator[tuple[Run, dict[str, Domain]]]:
    """Train into `run_directory`, or a new one named after `run_name`, continuing `resumed_run`.

    Yields the finished run and its detections on each domain while the directory is still locked.
    Rank 0 calls `on_start` once the directory is ready for writing.
    """
    torch_device = checks.check_training_setup(requested_settings, device)
    adapts = get_objective_class(requested_settings.resolved_method).adapts
    parent_run = find_parent_run(requested_settings, resumed_run)
    data = run_on_rank_zero(
        lambda: load_training_data(
            data_settings,
            with_unlabelled=adapts,
            parent_run=parent_run,
            resumed_run=resumed_run,
            fine_tuning=bool(requested_settings.model.start_from),
        )
    )
    checks.check_training_data(
        requested_settings, data.train, data.domains.get(VAL_DOMAIN), data.domains.values()
    )
    input_overrides = (
        get_inherited_input_settings(parent_run) if data.mixture and data.mixture.has_replay else {}
    )
    settings = resolve_settings(
        requested_settings, data, torch_device, input_overrides | get_resumed_settings(resumed_run)
    )
    coinciding_classes = find_coinciding_classes(
        data.train, get_agnostic_nms_iou(settings.model.nms_iou)
    )
    record = RunRecord(
        classes=data.train.classes,
        train_fingerprint=run_on_rank_zero(data.compute_digest),
        held_out=data.held_out_names,
        corruptions=checks.get_training_corruptions(settings),
        automatic=get_unresolved_keys(requested_settings),
        agnostic_nms=not coinciding_classes,
        aspect_ratio=compute_median_aspect_ratio(data.train.sizes_hw),
    )
    if resumed_run:
        check_resume_compatibility(resumed_run, settings, record)
    if resumed_run and resumed_run.is_finished and resumed_run.scores_path.exists():
        _log.info("%s has already finished.", resumed_run.directory)
        yield resumed_run, predict_domains(CachedPredictor(resumed_run, device), data.domains)
        return
    teacher = load_teacher(settings, data.train, device)
    objective = build_objective(settings, data.train, torch_device)

    with ExitStack() as exit_stack:

        def initialize_run() -> Run:
            run = exit_stack.enter_context(lock_run_directory(run_directory, run_name))
            if not resumed_run:
                check_run_directory_available(run.directory)
                run.write_initial_files(settings, record, data.build_split_manifest())
            remove_partial_files(run.directory)
            on_start(run)
            return run.preload_metadata()  # another machine may not see the new files yet

        run, trained_predictor = run_on_rank_zero(initialize_run), None
        if not run.is_finished:
            _log_training_plan(run, settings, data, str(torch_device))
            _log_agnostic_nms(run.record, coinciding_classes)
            trainer = Trainer(objective, data, run, teacher)
            trainer.fit()
            trained_predictor = trainer.build_predictor(objective.result.eval())
        predictor = CachedPredictor(run, device, trained_predictor=trained_predictor)
        domains = predict_domains(predictor, data.domains)
        parent_thresholds = run_on_rank_zero(
            lambda: read_parent_thresholds(parent_run, run) if parent_run else {}
        )
        calibrate_trained_run(run, domains, parent_thresholds)
        source_indices = data.mixture.source_indices if data.mixture else None
        summary = SourceSummary.from_datasets(
            predictor, data.train, domains.get(VAL_DOMAIN), source_indices
        )
        run_on_rank_zero(lambda: summary.write_to_run(run))
        yield run, domains


def _log_training_plan(
    run: Run, settings: ResolvedSettings, data: TrainingData, device: str
) -> None:
    train, model = settings.train, settings.model
    _warn_about_small_boxes(settings, data.train)
    if data.held_out_names:
        _log.info("No validation set was given: holding out %d images.", len(data.held_out_names))
    input_settings = settings.input
    unit = f"crops of {input_settings.crop} px" if input_settings.crop else "images"
    _log.info(
        f"Training {settings.model.detector} with {settings.method} on {len(data.train):,} images "
        f"of {len(data.train.classes)} classes at {input_settings.short_side} px: "
        f"{train.steps:,} steps of {train.batch_size} {unit}, on {device} in {train.precision}, "
        f"into {run.directory}"
    )
    if model.context_stride:
        _log.info(
            f"At {settings.effort} effort, {model.backbone} computes one context token per "
            f"{model.context_stride} px, and {model.detail_backbone} is the detail backbone."
        )
    if model.context_stride and model.pretrained and not model.has_pretrained_detail:
        _log.warning(
            f"{model.detail_backbone} starts from random weights, which is less accurate. To load "
            "its pretrained weights from a file, pass --set model.detail_weights=FILE."
        )


def _log_agnostic_nms(record: RunRecord, coinciding_classes: list[tuple[str, str]]) -> None:
    if coinciding_classes:
        _log.info(
            'Class-agnostic NMS is off: labels of "%s" and "%s" coincide.', *coinciding_classes[0]
        )
    elif record.agnostic_nms and len(record.classes) > 1:
        _log.info("Class-agnostic NMS is on: labels of different classes rarely or never coincide.")


def _warn_about_small_boxes(settings: ResolvedSettings, train: Dataset) -> None:
    """Log the boxes narrower than the finest stride, which may match no grid point or anchor."""
    scales = compute_input_sizes(train.sizes_hw, settings.input)[:, 0] / train.sizes_hw[:, 0]
    min_sides = (train.boxes_xyxy[:, 2:] - train.boxes_xyxy[:, :2]).min(axis=1)
    stride = settings.model.strides[0]
    is_too_small = (min_sides * scales[train.image_indices] < stride)[~train.ignored]
    if is_too_small.any():
        _log.log(
            logging.WARNING if is_too_small.mean() > 0.05 else logging.INFO,
            f"{is_too_small.sum():,} of {len(is_too_small):,} boxes are under {stride} px on a "
            "side after resizing, and may not be learnt. To enlarge them, raise input.short_side.",
        )
