"""The backbone interface, with shared input normalization and freezing."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping
from typing import Any, Self

import torch
from torch import Tensor, nn
from torch.nn.functional import pad

from divalign_cli.detectors.ops.batch_norm_fusion import collect_autograd_nodes
from divalign_cli.errors import InputError
from divalign_cli.settings import ModelSettings
from divalign_cli.structures.image_batch import ImageBatch

StageHook = Callable[[int, Tensor], Tensor]
"""Maps a stage's stride and output to the tensor that replaces that output."""
_MIN_CONTRAST = 0.1  # limits the amplification of noise in a near-constant image


class Backbone(nn.Module, ABC):
    """A network that takes uint8 images and returns feature maps keyed by stride.

    `stages` holds its layers, grouped by output stride.
    """

    mean: Tensor
    std: Tensor
    stages: nn.ModuleDict
    rest: nn.Sequential | None  # the layers after the last stage, if they serve as the box head
    channels: dict[int, int]  # feature map channel count by stride
    box_head_channels: int  # output channel count of `rest`

    def __init__(self, settings: ModelSettings, *, load_pretrained: bool) -> None:
        """Pass `load_pretrained=False` if a run's weights will be loaded afterwards."""
        super().__init__()
        self.settings = settings
        self.rest = None
        self.is_channels_first = False  # the memory format of feature maps: NCHW if true, else NHWC

    @abstractmethod
    def forward(
        self, image_batch: ImageBatch, stage_hook: StageHook | None = None
    ) -> dict[int, Tensor]:
        """Return a (B, C, H/stride, W/stride) feature map for each stride."""

    @abstractmethod
    def forward_for_export(
        self, image_batch: ImageBatch, padded_hw: tuple[int, int]
    ) -> dict[int, Tensor]:
        """Run `forward` on one unpadded image, traceable by `torch.export` with dynamic sizes."""

    @classmethod
    def has_cacheable_features(cls, settings: ModelSettings) -> bool:
        """Return whether an image's features stay constant during training, so can be cached."""
        return False

    @classmethod
    def supports_crop_training(cls, settings: ModelSettings) -> bool:
        """Return whether training on crops transfers to full images of any size."""
        return True

    @classmethod
    def requires_context_images(cls, settings: ModelSettings) -> bool:
        """Return whether each crop needs its full image too, in `ImageBatch.context_images`."""
        return False

    @classmethod
    def estimate_training_bytes_per_pixel(cls, settings: ModelSettings) -> int:
        """Estimate fp32 activation memory in training. ResNet-50 with FCOS uses about half this."""
        return 2500

    def enable_feature_cache(self, budget_bytes: float, precision: torch.dtype) -> None:
        """Start caching features on disk, if they are cacheable."""

    def get_lr_multipliers(
        self, backbone_multiplier: float, detail_multiplier: float
    ) -> dict[Tensor, float]:
        """Return the learning rate multiplier of each pretrained parameter.

        `detail_multiplier` applies to a detail branch, `backbone_multiplier` to all others.
        """
        return {
            parameter: backbone_multiplier
            for module in self._get_pretrained_modules()
            for parameter in module.parameters()
        }

    def get_trainable_channels(self) -> dict[int, int]:
        """Return the channel count of each trainable stage, keyed by stride."""
        return {
            int(name): self.channels[int(name)]
            for name, stage in self.stages.items()
            if any(weight.requires_grad for weight in stage.parameters())
        }

    def train(self, mode: bool = True) -> Self:
        """Set the mode, but keep pretrained layers in eval mode.

        With batch statistics, the views in a batch would affect each other's features.
        """
        super().train(mode)
        for module in self._get_pretrained_modules():
            module.eval()
        return self

    def _get_pretrained_modules(self) -> list[nn.Module]:
        return [self.stages, *filter(None, [self.rest])] if self.settings.pretrained else []

    def _set_input_statistics(self, timm_config: Mapping[str, Any]) -> None:
        for name in ("mean", "std"):
            self.register_buffer(name, torch.tensor(timm_config[name]).view(3, 1, 1) * 255)

    def _compute_input_statistics(self, image_batch: ImageBatch) -> tuple[Tensor, Tensor]:
        """Return the normalization mean and standard deviation, each (1 or B, 3, 1, 1)."""
        mean, std = self.mean[None], self.std[None]
        if self.settings.standardise:
            images_with_sizes = zip(image_batch.images, image_batch.sizes_hw, strict=True)
            samples = [
                image[:, :height:4, :width:4].float()
                for image, (height, width) in images_with_sizes
            ]
            mean = torch.stack([sample.mean((1, 2), keepdim=True) for sample in samples])
            # One scale factor for all three channels preserves hue.
            variances = [
                ((sample - sample_mean) / self.std).square().mean()
                for sample, sample_mean in zip(samples, mean, strict=True)
            ]
            std = std * (torch.stack(variances).sqrt() + _MIN_CONTRAST).view(-1, 1, 1, 1)
        return mean, std

    def _normalize_for_export(self, image_batch: ImageBatch, padded_hw: tuple[int, int]) -> Tensor:
        """Normalize and pad one image, in the channels-first layout of an ONNX graph."""
        mean, std = self._compute_input_statistics(image_batch)
        return pad_to_size((image_batch.images.float() - mean) / std, *padded_hw)

    def _normalize_images(self, image_batch: ImageBatch) -> Tensor:
        """Return normalized (B, 3, H, W) float images, with zeros in the padding."""
        images, sizes_hw = image_batch.images, image_batch.sizes_hw
        mean, std = self._compute_input_statistics(image_batch)
        # Process whole rows: broadcasting over three interleaved channels is many times slower.
        rows = images.permute(0, 2, 3, 1).flatten(2).float()  # (B, H, W*3)
        mean, std = (
            statistic.view(-1, 1, 3).repeat(1, 1, images.shape[3]) for statistic in (mean, std)
        )
        normalized = rows.sub(mean).div_(std).unflatten(2, (-1, 3))
        for image, (height, width) in zip(normalized, sizes_hw, strict=True):
            if height < image.shape[0]:
                image[height:] = 0
            if width < image.shape[1]:
                image[:, width:] = 0
        return normalized.permute(0, 3, 1, 2)

    def _probe_and_freeze(self, run_stages: Callable[[Tensor], dict[int, Tensor]]) -> list[Tensor]:
        """Measure the channel counts with one small forward pass, and set `requires_grad`.

        Parameters are frozen if the pass does not use them, or if they are pretrained and belong
        to a batch norm or to a stage up to `frozen_stride`. Return the pass's outputs, with their
        autograd graph.
        """
        self.eval()
        try:
            with torch.enable_grad():
                feature_maps = run_stages(torch.zeros(1, 3, 64, 96))
                outputs = list(feature_maps.values())
                outputs += [self.rest(outputs[-1])] if self.rest else []
        except (AssertionError, RuntimeError) as error:
            raise make_unsupported_backbone_error(
                self.settings.backbone, "requires a fixed input size"
            ) from error
        self.channels = {stride: features.shape[1] for stride, features in feature_maps.items()}
        self.box_head_channels = outputs[-1].shape[1]

        trainable_parameters = {
            node.variable for node in collect_autograd_nodes(outputs) if hasattr(node, "variable")
        }
        if self.settings.pretrained:
            frozen_stride = self.settings.frozen_stride or 0
            frozen_modules = [
                self.stages[str(stride)] for stride in feature_maps if stride <= frozen_stride
            ]
            frozen_modules += [
                module for module in self.modules() if isinstance(module, nn.BatchNorm2d)
            ]
            trainable_parameters -= {
                weight for module in frozen_modules for weight in module.parameters()
            }
        for weight in self.parameters():
            weight.requires_grad_(weight in trainable_parameters)
        self.train()
        return outputs


def make_unsupported_backbone_error(backbone_name: str, reason: str) -> InputError:
    """Create the error for a timm model that cannot be used as a backbone."""
    return InputError(
        f"model.backbone: {backbone_name} {reason}. Choose a ResNet, ConvNeXt, MobileNet, "
        "EfficientNet, VGG or Swin, or a ViT, DeiT or EVA with absolute or rotary positions, "
        "such as DINOv2."
    )


def pad_to_size(feature_maps: Tensor, height: int, width: int) -> Tensor:
    """Zero-pad `feature_maps` at the right and bottom to (B, C, height, width)."""
    return pad(feature_maps, (0, width - feature_maps.shape[3], 0, height - feature_maps.shape[2]))
