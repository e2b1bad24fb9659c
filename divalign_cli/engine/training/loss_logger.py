"""Aggregate per-step losses and write them to `log.jsonl` and TensorBoard."""

import time
from collections.abc import Iterator
from importlib.util import find_spec
from typing import Any

import torch
from torch import Tensor

from divalign_cli.engine.training.optimizer import compute_lr_factor
from divalign_cli.engine.training.train_step import TrainStep
from divalign_cli.errors import TrainingDivergedError
from divalign_cli.runs import Run
from divalign_cli.runtime import distributed

LogRecordDict = dict[str, Any]
_MIN_LOSS_SCALE = 2**-10  # the fp16 loss scale starts at 2**16 and halves on each overflow


class LossLogger:
    """Averages and logs the losses, which stay on the device until a log record is due."""

    def __init__(self, run: Run, train_step: TrainStep) -> None:
        self.run, self.train_step = run, train_step
        self._pending_values: list[Tensor] = []
        self._tensorboard_writer: Any = None
        distributed.run_on_rank_zero(lambda: run.truncate_log(train_step.completed_steps))
        if distributed.is_rank_zero() and find_spec("tensorboard"):
            from torch.utils.tensorboard import SummaryWriter

            self._tensorboard_writer = SummaryWriter(
                run.tensorboard_directory, purge_step=train_step.completed_steps + 1
            )
        self._interval_start = time.perf_counter()

    def record_step(self, step_values: Tensor) -> None:
        self._pending_values.append(step_values)

    def check_finite(self) -> Tensor:
        """Return a row of values for each step since the last record, averaged over the ranks.

        Raises `TrainingDivergedError` if a value is not finite or the loss scale has collapsed.
        """
        local_values = (
            torch.stack(self._pending_values).cpu() if self._pending_values else torch.zeros(0, 1)
        )
        rows = torch.stack(distributed.all_gather_values(local_values)).mean(0)
        is_finite = rows.isfinite().all(1).tolist()
        if not all(is_finite):
            step = self.train_step.completed_steps - len(is_finite) + is_finite.index(False) + 1
            raise self._build_divergence_error(
                f"the loss or its gradient is not finite at step {step}"
            )
        # Without this check, the scaler would silently skip every remaining step.
        if self.train_step.grad_scaler.get_scale() < _MIN_LOSS_SCALE:
            raise self._build_divergence_error(
                f"gradients overflow at any scale by step {self.train_step.completed_steps}"
            )
        return rows

    def _build_divergence_error(self, cause: str) -> TrainingDivergedError:
        train_settings = self.train_step.settings
        advice = f"a lower train.lr than {train_settings.lr:g}, or set train.clip_norm"
        if train_settings.precision == "fp16":
            advice = f"--resume --set train.precision=fp32, since fp16 overflows; else {advice}"
        return TrainingDivergedError(f"Training diverged: {cause}. Try {advice}.")

    def aggregate_steps(self) -> LogRecordDict:
        """Return a log record of the means over the steps since the last record."""
        rows, train_settings = self.check_finite(), self.train_step.settings
        self._pending_values.clear()
        *means, gradient_norm = rows.mean(0).tolist()
        loss_names, measure_names = self.train_step.logged_names
        return {
            "step": self.train_step.completed_steps,
            "loss": sum(means[: len(loss_names)]),
            "losses": dict(zip(loss_names, means, strict=False)),
            "measures": dict(zip(measure_names, means[len(loss_names) :], strict=True)),
            "gradient_norm": gradient_norm,
            "lr": train_settings.lr
            * compute_lr_factor(self.train_step.completed_steps - 1, train_settings),
            "images_per_second": len(rows)
            * train_settings.batch_size
            / (time.perf_counter() - self._interval_start),
        }

    def write_record(self, log_record: LogRecordDict) -> None:
        distributed.run_on_rank_zero(lambda: self.run.append_log_record(log_record))
        if self._tensorboard_writer:
            for tag, value in _iter_scalars(
                {key: log_record[key] for key in log_record if key != "step"}
            ):
                self._tensorboard_writer.add_scalar(tag, value, log_record["step"])
        self._interval_start = time.perf_counter()

    def close(self) -> None:
        if self._tensorboard_writer:
            self._tensorboard_writer.close()


def format_log_record(log_record: LogRecordDict) -> str:
    values_by_name = log_record["losses"] | log_record["measures"]
    parts = ", ".join(f"{name} {value:.2f}" for name, value in values_by_name.items())
    return (
        f"{log_record['images_per_second']:.1f} images/s  loss {log_record['loss']:.3f} ({parts})"
    )


def _iter_scalars(values: LogRecordDict, prefix: str = "") -> Iterator[tuple[str, float]]:
    for name, value in values.items():
        if isinstance(value, dict):
            yield from _iter_scalars(value, f"{prefix}{name}/")
        elif value is not None:
            yield prefix + name, value
