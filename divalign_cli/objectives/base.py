"""The interface between the training loop and a method."""

from abc import ABC, abstractmethod
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import ClassVar

from torch import Tensor, nn

from divalign_cli.datasets import Dataset
from divalign_cli.detectors import Detector
from divalign_cli.loading.batch import Batch
from divalign_cli.objectives.ema import ModelEma
from divalign_cli.settings import ResolvedSettings
from divalign_cli.structures import DetectionTable


@dataclass(frozen=True)
class Losses:
    """Named scalar tensors. The names must be the same at every step."""

    terms: dict[str, Tensor]  # already weighted; their sum is minimised
    measures: dict[str, Tensor] = field(default_factory=dict)  # only logged


@dataclass(frozen=True)
class ValidationContext:
    """Held-out labelled source images, and a function that runs a detector on a dataset."""

    dataset: Dataset
    predict_dataset: Callable[[Detector, Dataset], DetectionTable]


class Objective(nn.Module, ABC):
    """Computes named losses from a batch.

    Modules that it creates are trained and checkpointed, but excluded from the saved model.
    """

    views: ClassVar[int] = 1
    """The number of views per image: 1, or 2 for a clean view and a corrupted view."""
    adapts: ClassVar[bool] = False
    """Whether each batch needs unlabelled target images."""
    corrupts_target_images: ClassVar[bool] = False
    """Whether the target images are corrupted. Ignored if backbone features are cached."""
    requires_validation: ClassVar[bool] = False
    """Whether the method needs validation images, for example to calibrate a teacher."""
    frozen_stride: ClassVar[int] = 4
    """The value of `model.frozen_stride = "auto"`. Trainable early layers overfit the source."""
    min_ema_fraction: ClassVar[float] = 0.0
    """The EMA window as a fraction of the steps if `train.average` is 0; 0 means no EMA."""

    def __init__(self, detector: Detector, settings: ResolvedSettings) -> None:
        super().__init__()
        self.detector = detector
        self.settings = settings
        self.ema_window_steps = (
            settings.train.average or self.min_ema_fraction
        ) * settings.train.steps
        self.average = ModelEma(detector) if self.ema_window_steps else None
        self.first_target_step = 0  # earlier batches have no target images
        self.pseudo_label_steps: set[int] = set()  # steps after which a teacher relabels them

    @property
    def result(self) -> Detector:
        """The detector to evaluate and save: the EMA if there is one."""
        return self.average.detector if self.average else self.detector

    def after_step(self, step: int, validation: ValidationContext | None) -> None:
        """Update state after `step` completed steps. Keep it in buffers, so that it is resumed."""
        if self.average:  # the window is shorter at first, to discard the random initial weights
            self.average.update_weights(
                self.detector, 1 / max(min(self.ema_window_steps, step / 4), 1)
            )

    @abstractmethod
    def forward(self, batch: Batch, progress: float) -> Losses:
        """Compute the losses of `batch`. `progress` rises from 0 to 1 during training."""


def compute_ramp_weight(progress: float, ramp_fraction: float) -> float:
    """Return a weight that rises from 0 to 1 over the first `ramp_fraction` of training."""
    return min(progress / ramp_fraction, 1.0) if ramp_fraction else 1.0
