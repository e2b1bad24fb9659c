"""The training loop, shared by all methods and detectors."""

import logging
from collections.abc import Sequence
from contextlib import closing
from dataclasses import replace
from threading import Event
from typing import Any

import torch

from divalign_cli.datasets import Dataset, select_subset
from divalign_cli.datasets.dataset import get_evenly_spaced_indices
from divalign_cli.datasets.names import format_count
from divalign_cli.detectors import Detector
from divalign_cli.engine.inference.predictor import Predictor
from divalign_cli.engine.inference.source_prediction import predict_dataset
from divalign_cli.engine.inference.torch_detector import TorchDetector
from divalign_cli.engine.training.data import TrainingData
from divalign_cli.engine.training.loss_logger import LossLogger, format_log_record
from divalign_cli.engine.training.pseudo_labels import (
    build_pseudo_labelled_dataset,
    predict_pseudo_labels,
)
from divalign_cli.engine.training.train_step import TrainStep
from divalign_cli.engine.training.warning_log import TRANSIENT_WARNING_EXTRA
from divalign_cli.engine.weights import load_checkpoint, save_checkpoint, save_weights
from divalign_cli.errors import RunError
from divalign_cli.loading.batch import Batch
from divalign_cli.loading.batch_sampler import SourceMixture
from divalign_cli.loading.prefetch import prefetch_items
from divalign_cli.loading.sample_builder import RandomStream
from divalign_cli.loading.training import TrainingBatches
from divalign_cli.metrics import score
from divalign_cli.objectives import Objective, ValidationContext
from divalign_cli.runs import Run, format_resume_hint
from divalign_cli.runtime import distributed
from divalign_cli.runtime.devices import is_out_of_memory
from divalign_cli.runtime.progress import ProgressTracker, track_progress
from divalign_cli.runtime.signals import capture_stop_signals
from divalign_cli.structures import VAL_DOMAIN, DetectionTable

_LOG_INTERVAL_STEPS = 10
_log = logging.getLogger(__name__)


def build_training_batches(
    objective: Objective,
    train_dataset: Dataset,
    unlabelled: Sequence[Dataset],
    mixture: SourceMixture | None = None,
) -> TrainingBatches:
    """Build this rank's batches, with the views that `objective` needs."""
    has_cacheable_features = objective.detector.backbone.has_cacheable_features(
        objective.detector.settings
    )
    return TrainingBatches(
        train_dataset,
        objective.settings,
        objective.views,
        unlabelled,
        objective.corrupts_target_images
        and not has_cacheable_features
        and not objective.settings.input.crop,
        objective.first_target_step,
        distributed.get_rank_shard(),
        mixture,
    )


class Trainer:
    """Trains an objective, and writes the run's log, checkpoints and final weights."""

    def __init__(
        self, objective: Objective, data: TrainingData, run: Run, teacher: Predictor | None = None
    ) -> None:
        """`teacher` predicts the pseudo-labels, if any; it defaults to `objective.result`."""
        self.objective, self.run, self.teacher = objective, run, teacher
        self.classes, self.unlabelled = data.train.classes, data.unlabelled
        if objective.pseudo_label_steps:
            max_images = objective.settings.self_train.most_images
            source_datasets = data.unlabelled or [data.train]
            self.unlabelled = [
                select_subset(dataset, get_evenly_spaced_indices(len(dataset), max_images))
                for dataset in source_datasets
            ]
        self.batches = build_training_batches(objective, data.train, self.unlabelled, data.mixture)
        self.validation = (
            ValidationContext(data.domains[VAL_DOMAIN], self._predict_dataset)
            if VAL_DOMAIN in data.domains
            else None
        )
        self.settings, self.device = objective.settings.train, objective.detector.device
        self.train_step = TrainStep(objective)
        self.pseudo_labels: list[DetectionTable] | None = None

    def fit(self) -> None:
        """Train from the run's checkpoint, if any, to the last step, then save the weights."""
        train, run, train_step = self.settings, self.run, self.train_step
        if run.checkpoint_path.exists():
            self._restore_checkpoint(load_checkpoint(run.checkpoint_path))
            _log.info("Continuing after step %d.", train_step.completed_steps)
        elif run.log_path.exists():
            _log.info("The run has no checkpoint, so training restarts from step 0.")
        self.objective.train()
        labelling_steps = self.objective.pseudo_label_steps
        with (
            capture_stop_signals() as stop_event,
            closing(LossLogger(run, train_step)) as loss_logger,
            track_progress("Training", train.steps, train_step.completed_steps) as progress,
        ):
            # Restart the loader after each pseudo-labelling, since its workers copy the boxes.
            for end_step in sorted(
                step
                for step in {*labelling_steps, train.steps}
                if step > train_step.completed_steps
            ):
                needs_pseudo_labels = self.pseudo_labels is None and any(
                    step < train_step.completed_steps for step in labelling_steps
                )
                if train_step.completed_steps in labelling_steps or needs_pseudo_labels:
                    self._update_pseudo_labels()
                    progress.reset_rate_estimate()
                while train_step.completed_steps < end_step:
                    self._train_until(end_step, loss_logger, progress, stop_event)
            train_step.broadcast_buffers()
            distributed.run_on_rank_zero(
                lambda: save_weights(self.objective.result, run.weights_path)
            )
            distributed.run_on_rank_zero(run.mark_finished)

    def _train_until(
        self, end_step: int, loss_logger: LossLogger, progress: ProgressTracker, stop_event: Event
    ) -> None:
        """Train up to `end_step`. Returns early if the micro-batch size had to be reduced."""
        train, run, train_step = self.settings, self.run, self.train_step
        steps, pin_memory = range(train_step.completed_steps, end_step), self.device.type == "cuda"
        with prefetch_items(self.batches, steps, train.workers, pin_memory) as batches:
            for micro_batches in batches:
                if (values := self._run_step(micro_batches)) is None:
                    return
                loss_logger.record_step(values)
                step, is_val_step = train_step.completed_steps, self._is_due(train.val_every)
                if step in (1, train.steps) or step % _LOG_INTERVAL_STEPS == 0 or is_val_step:
                    log_record = loss_logger.aggregate_steps()
                    progress.detail = format_log_record(log_record)
                    loss_logger.write_record(
                        log_record
                        | ({"val": self._validate()} if is_val_step and self.validation else {})
                    )
                should_stop = distributed.all_reduce_any(stop_event.is_set())
                if should_stop or self._is_due(train.checkpoint_every):
                    loss_logger.check_finite()
                    distributed.run_on_rank_zero(
                        lambda: save_checkpoint(self._build_checkpoint(), run.checkpoint_path)
                    )
                if should_stop:
                    _log.warning(
                        "Stopped and saved after step %d. %s",
                        step,
                        format_resume_hint(run),
                        extra=TRANSIENT_WARNING_EXTRA,
                    )
                    raise KeyboardInterrupt
                progress.advance()

    def _update_pseudo_labels(self) -> None:
        assert self.validation
        self.train_step.broadcast_buffers()
        teacher = self.teacher or self.build_predictor(self.objective.result)
        settings = self.objective.settings.self_train
        self._set_pseudo_labels(
            predict_pseudo_labels(teacher, self.validation.dataset, self.unlabelled, settings)
        )

    def _set_pseudo_labels(self, pseudo_labels: list[DetectionTable]) -> None:
        self.pseudo_labels, settings = pseudo_labels, self.objective.settings.self_train
        self.batches.first_target_step = 0 if pseudo_labels else self.settings.steps
        for sample_builder, detections in zip(
            self.batches.target_builders, pseudo_labels, strict=False
        ):
            sample_builder.set_annotations(
                build_pseudo_labelled_dataset(
                    sample_builder.dataset, detections, self.classes, settings
                ),
                detections.scores,
            )

    def _build_checkpoint(self) -> dict[str, Any]:
        state = self.train_step.state_dict()
        if self.pseudo_labels is not None:
            state["pseudo_labels"] = [
                {
                    name: torch.from_numpy(column)
                    for name, column in vars(table).items()
                    if column is not None
                }
                for table in self.pseudo_labels
            ]
        return state

    def _restore_checkpoint(self, state: dict[str, Any]) -> None:
        self.train_step.load_state_dict(state)
        if "pseudo_labels" in state:
            tables = [
                {name: column.numpy() for name, column in table.items()}
                for table in state["pseudo_labels"]
            ]
            self._set_pseudo_labels([DetectionTable(**columns) for columns in tables])

    def _run_step(self, micro_batches: list[Batch]) -> torch.Tensor | None:
        """Run one step and return its logged values.

        Returns None after an out-of-memory error; the caller then reloads smaller micro-batches.
        """
        self._seed_step()
        values, batch_size = None, micro_batches[0].image_count
        try:
            values = self.train_step.accumulate_gradients(micro_batches)
            values = self.train_step.apply_gradients(values)
        except RuntimeError as error:
            if not is_out_of_memory(error):
                raise
            images = format_count(batch_size, "image")
            message = f"{self.device} ran out of memory with {images} per micro-batch."
            if batch_size == 1:
                raise RunError(
                    f"{message} Free some memory and add --resume, or start a new run with a "
                    "smaller model.backbone, input.short_side or input.crop."
                ) from error
            # No retry: some weights may be updated already, or other ranks await these gradients.
            if values is not None or distributed.get_world_size() > 1:
                raise RunError(
                    f"{message} Add --resume --set train.micro_batch={batch_size // 2}."
                ) from error
            self.objective.zero_grad()
            self.batches.micro_batch_size = (batch_size + 1) // 2
            _log.warning(f"{message} Continuing with {self.batches.micro_batch_size}.")
            return None
        self.objective.after_step(self.train_step.completed_steps, self.validation)
        return values

    def build_predictor(self, detector: Detector) -> Predictor:
        return Predictor(TorchDetector(detector, self.classes), self.objective.settings.input)

    def _predict_dataset(self, detector: Detector, dataset: Dataset) -> DetectionTable:
        self.train_step.broadcast_buffers()
        return predict_dataset(self.build_predictor(detector), dataset).to_table()

    def _validate(self) -> dict[str, float | None]:
        """Compute AP on `val` for the log. It is never used to select a checkpoint."""
        assert self.validation
        options = self.objective.settings.eval.to_score_options()
        options = replace(options, metrics=options.ap_metrics)
        detections = self._predict_dataset(self.objective.result, self.validation.dataset)
        values = score(self.validation.dataset, detections, options).values
        formatted_metrics = [
            f"{name} {100 * value:.1f}" for name, value in values.items() if value is not None
        ]
        _log.info("Step %d, val: %s", self.train_step.completed_steps, ", ".join(formatted_metrics))
        return values

    def _seed_step(self) -> None:
        """Seed torch's generator for this step, so that region sampling resumes exactly."""
        rng = self.batches.create_rng(
            RandomStream.MODEL, self.train_step.completed_steps, distributed.get_rank()
        )
        seed = int(rng.integers(2**32))
        if self.device.type == "cpu":  # `torch.manual_seed` would queue a call for CUDA each time
            torch.default_generator.manual_seed(seed)
        else:
            torch.manual_seed(seed)

    def _is_due(self, interval: int) -> bool:
        step = self.train_step.completed_steps
        return interval > 0 and step % interval == 0 and step < self.settings.steps
