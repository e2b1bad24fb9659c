"""The interface of all detector families, used by objectives and by inference."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass

import torch
from torch import Tensor, nn
from torchvision.models.detection.anchor_utils import AnchorGenerator

from divalign_cli.detectors.backbones import Backbone, StageHook
from divalign_cli.detectors.necks import Neck
from divalign_cli.detectors.outputs import Features, HeadOutputs, Instances
from divalign_cli.errors import NonFiniteOutputError
from divalign_cli.metrics.ranking import DEFAULT_MAX_DETECTIONS
from divalign_cli.runtime.devices import PRECISION_DTYPES, prepare_device, select_precision
from divalign_cli.settings import AlignSettings, ModelSettings
from divalign_cli.structures.ground_truth import GroundTruth
from divalign_cli.structures.image_batch import ImageBatch

_CHANNELS_FIRST_MIN_SIDE = 512  # pixels


@dataclass(frozen=True)
class SupervisedOutput[Locations]:
    """A detector's losses on a batch, and the values that a method needs for additional terms."""

    losses: dict[str, Tensor]  # each averaged over the views
    locations: Locations  # the locations of the losses; opaque outside the detector
    outputs: HeadOutputs  # the head's outputs at `locations`


@dataclass(frozen=True)
class ClassLayer:
    """A layer with per-class outputs.

    Its outputs form `group_count` groups. Each has `class_offset` leading entries, such as the
    background, followed by one entry per class.
    """

    module: nn.Module
    group_count: int = 1
    class_offset: int = 0


class Detector[Locations](nn.Module, ABC):
    """An object detector: a backbone, a neck and the heads of one family.

    Only network layers run in reduced precision. Box arithmetic stays in fp32, because bf16 cannot
    represent every integer pixel coordinate above 256.
    """

    anchor_generator: AnchorGenerator

    def __init__(self, backbone: Backbone, neck: Neck, settings: ModelSettings) -> None:
        super().__init__()
        self.backbone = backbone
        self.neck = neck
        self.settings = settings
        # Per image. Inference raises it on a shallow copy, so read it in each call of `detect`.
        self.max_detections = settings.max_detections or DEFAULT_MAX_DETECTIONS
        self.precision = torch.float32  # the autocast dtype of the network layers

    @property
    def device(self) -> torch.device:
        return self.backbone.mean.device

    def configure_device(
        self, device: torch.device, precision: str, train_short_side: int = 0
    ) -> None:
        """Move to `device`, and select the precision and memory format.

        `train_short_side` is the input's short side in pixels for training, and 0 for inference.
        """
        self.precision = PRECISION_DTYPES[select_precision(device, precision)]
        # In fp32 on a CPU, a 3x3 filter's gradient on a large map is much slower channels-last.
        is_large_fp32_input = (
            train_short_side >= _CHANNELS_FIRST_MIN_SIDE and self.precision == torch.float32
        )
        self.backbone.is_channels_first = is_large_fp32_input and device.type == "cpu"
        memory_format = (
            torch.contiguous_format if self.backbone.is_channels_first else torch.channels_last
        )
        self.to(device, memory_format=memory_format)  # type: ignore[call-overload]
        prepare_device(device)

    def features(self, image_batch: ImageBatch, stage_hook: StageHook | None = None) -> Features:
        return self.run_neck(self.run_backbone(image_batch, stage_hook), image_batch.sizes_hw)

    def run_backbone(
        self, image_batch: ImageBatch, stage_hook: StageHook | None = None
    ) -> dict[int, Tensor]:
        with self._autocast():
            return self.backbone(image_batch, stage_hook)

    def run_neck(self, stages: dict[int, Tensor], sizes_hw: list[tuple[int, int]]) -> Features:
        with self._autocast():
            return Features(stages, self.neck(stages), sizes_hw)

    def set_class_weights(self, class_counts: Tensor) -> None:
        """Set class weights from the (K,) training object counts. The default does nothing."""

    @abstractmethod
    def supervise(
        self, features: Features, ground_truth: Sequence[GroundTruth]
    ) -> SupervisedOutput[Locations]:
        """Compute the detection losses on every view of the images in `ground_truth`."""

    @abstractmethod
    def divergence(
        self, features: Features, supervised: SupervisedOutput[Locations], align: AlignSettings
    ) -> tuple[Tensor, Tensor]:
        """Compute the class and box divergence of two views, at the first view's locations."""

    @abstractmethod
    def detect(self, features: Features) -> list[Instances]:
        """Return each image's detections after NMS. Implementations must call `check_finite`."""

    @abstractmethod
    def class_layers(self) -> list[ClassLayer]:
        """Return the layers that have per-class outputs."""

    def _autocast(self) -> AbstractContextManager[object]:
        if self.precision == torch.float32:
            return nullcontext()
        return torch.autocast(self.device.type, self.precision)

    def generate_anchors(self, features: Features) -> list[Tensor]:
        """Return the (H*W*A, 4) anchors of each level.

        `AnchorGenerator.forward` infers strides from the padded size, which is wrong on coarse
        levels, and uses the dtype of the features.
        """
        self.anchor_generator.set_cell_anchors(torch.float32, self.device)
        grid_sizes = [level.shape[-2:] for level in features.levels]
        return self.anchor_generator.grid_anchors(
            grid_sizes, [(stride, stride) for stride in self.neck.strides]
        )


def check_finite(*outputs: Tensor) -> None:
    if not torch.stack([output.isfinite().all() for output in outputs]).all():
        raise NonFiniteOutputError(
            "The detector's outputs are not finite, even in fp32. Its weights are corrupt, or its "
            "training diverged. Copy the run again, or train with a lower train.lr."
        )
