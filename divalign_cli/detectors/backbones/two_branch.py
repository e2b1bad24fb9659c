"""A two-branch backbone: a transformer for context and a small convolutional network for detail.

Frozen self-supervised tokens are robust to appearance shifts, but too expensive at the resolution
that small objects and accurate boxes need. So the transformer processes a downscaled copy of the
full image once (the context image), and its tokens are resampled to the detail branch's crop.
"""

import torch
from timm.layers import LayerNorm2d
from torch import Tensor, nn
from torch.nn.functional import avg_pool2d, interpolate

from divalign_cli.detectors.backbones.base import StageHook
from divalign_cli.detectors.backbones.convolutional import ConvolutionalBackbone
from divalign_cli.detectors.backbones.transformer import TransformerBackbone
from divalign_cli.errors import InputError
from divalign_cli.settings import ModelSettings
from divalign_cli.structures.image_batch import (
    TOKEN_STRIDE,
    ContextImages,
    ImageBatch,
    compute_context_hw,
    copy_to_device,
)

_DETAIL_FROZEN_STRIDE = 4
_FINE_NORM_INITIAL_WEIGHT = 0.5


class TwoBranchBackbone(TransformerBackbone):
    """Fuses a transformer's tokens with a convolutional network's feature map at stride 16.

    Feature maps at smaller strides come only from the convolutional network.
    """

    def __init__(self, settings: ModelSettings, *, load_pretrained: bool) -> None:
        super().__init__(settings, load_pretrained=load_pretrained)
        self.context_stride = settings.context_stride or TOKEN_STRIDE
        detail_overrides = {
            "backbone": settings.detail_backbone,
            "backbone_weights": settings.detail_weights,
            "pretrained": settings.has_pretrained_detail,
            "frozen_stride": _DETAIL_FROZEN_STRIDE,
            "strides": [4, 8, TOKEN_STRIDE],
            "standardise": False,  # a crop's statistics differ from its full image's
        }
        try:
            self.detail = ConvolutionalBackbone(
                settings.model_copy(update=detail_overrides), load_pretrained=load_pretrained
            )
        except InputError as error:
            message = str(error).replace("model.backbone_weights", "model.detail_weights")
            raise InputError(message.replace("model.backbone", "model.detail_backbone")) from error
        width, detail_channels = settings.channels, self.detail.channels
        self.from_context = nn.Sequential(
            nn.Linear(self.channels[TOKEN_STRIDE], width), nn.LayerNorm(width)
        )
        self.from_detail = nn.Sequential(
            nn.Conv2d(detail_channels[TOKEN_STRIDE], width, 1), LayerNorm2d(width)
        )
        fine_strides = [stride for stride in settings.strides if stride < TOKEN_STRIDE]
        self.fine = nn.ModuleDict(
            {
                str(stride): _FineFeatureFusion(
                    detail_channels[stride], detail_channels[stride // 2], width // 2
                )
                for stride in fine_strides
            }
        )
        self.channels = dict.fromkeys(fine_strides, width // 2) | {TOKEN_STRIDE: width}

    @classmethod
    def supports_crop_training(cls, settings: ModelSettings) -> bool:
        return True

    @classmethod
    def requires_context_images(cls, settings: ModelSettings) -> bool:
        return True

    @classmethod
    def estimate_training_bytes_per_pixel(cls, settings: ModelSettings) -> int:
        return super().estimate_training_bytes_per_pixel(settings) + 300

    def get_trainable_channels(self) -> dict[int, int]:
        return self.detail.get_trainable_channels()

    def get_lr_multipliers(
        self, backbone_multiplier: float, detail_multiplier: float
    ) -> dict[Tensor, float]:
        return super().get_lr_multipliers(
            backbone_multiplier, detail_multiplier
        ) | self.detail.get_lr_multipliers(detail_multiplier, detail_multiplier)

    def forward(
        self, image_batch: ImageBatch, stage_hook: StageHook | None = None
    ) -> dict[int, Tensor]:
        context_images = image_batch.context_images or self._make_context_images(image_batch)
        return self._fuse_branches(
            self._compute_tokens(context_images.image_batch),
            context_images,
            image_batch,
            self.detail(image_batch, stage_hook),
        )

    def forward_for_export(
        self, image_batch: ImageBatch, padded_hw: tuple[int, int]
    ) -> dict[int, Tensor]:
        context_image = self._resize_to_context(image_batch.images)
        context_images = ContextImages(
            ImageBatch(context_image, [(context_image.shape[2], context_image.shape[3])]),
            [(0, 0, 1, 1)],
        )
        tokens = self._compute_tokens_for_export(context_images.image_batch)[0].permute(1, 2, 0)
        return self._fuse_branches(
            [tokens],
            context_images,
            image_batch,
            self.detail.forward_for_export(image_batch, padded_hw),
        )

    def _make_context_images(self, image_batch: ImageBatch) -> ContextImages:
        """Create the context images of an uncropped batch by downscaling each image."""
        images_with_sizes = zip(image_batch.images, image_batch.sizes_hw, strict=True)
        resized_images = [
            self._resize_to_context(image[None, :, :height, :width])
            for image, (height, width) in images_with_sizes
        ]
        sizes_hw = [(resized.shape[2], resized.shape[3]) for resized in resized_images]
        padded_images = image_batch.images.new_zeros(
            (len(resized_images), *map(max, zip(*sizes_hw, strict=True)), 3)
        )
        for padded_image, resized in zip(padded_images, resized_images, strict=True):
            padded_image[: resized.shape[2], : resized.shape[3]] = resized[0].permute(1, 2, 0)
        return ContextImages(
            ImageBatch(padded_images.permute(0, 3, 1, 2), sizes_hw),
            [(0, 0, 1, 1)] * len(resized_images),
        )

    def _resize_to_context(self, image: Tensor) -> Tensor:
        """Resize a (1, 3, H, W) image to its context size: average pooling, then bilinear."""
        size_hw = compute_context_hw(image.shape[2], image.shape[3], self.context_stride)
        values = image.float()
        if (block_size := self.context_stride // TOKEN_STRIDE) > 1:
            values = avg_pool2d(values, block_size, ceil_mode=True, count_include_pad=False)
        return (interpolate(values, size_hw, mode="bilinear") + 0.5).floor().to(image.dtype)

    def _fuse_branches(
        self,
        tokens: list[Tensor],
        context_images: ContextImages,
        image_batch: ImageBatch,
        detail_maps: dict[int, Tensor],
    ) -> dict[int, Tensor]:
        grid_hw = detail_maps[TOKEN_STRIDE].shape[2:]
        resample_inputs = zip(
            tokens, context_images.windows_xyxy, image_batch.sizes_hw, strict=True
        )
        # (B, H, W, C)
        context = torch.stack([_resample_tokens(*inputs, grid_hw) for inputs in resample_inputs])
        context = self.from_context(context).permute(0, 3, 1, 2)
        feature_maps = {
            int(stride): fusion(detail_maps[int(stride)], detail_maps[int(stride) // 2])
            for stride, fusion in self.fine.items()
        }
        feature_maps[TOKEN_STRIDE] = self.from_detail(detail_maps[TOKEN_STRIDE])
        if self.training:  # branch dropout, so that each branch also works on its own
            random_values = torch.rand(len(context), 1, 1, 1, device=context.device)
            feature_maps = {
                stride: feature_map * (random_values >= self.settings.detail_dropout)
                for stride, feature_map in feature_maps.items()
            }
            context = context * (random_values < 1 - self.settings.context_dropout)
        return feature_maps | {TOKEN_STRIDE: feature_maps[TOKEN_STRIDE] + context}


class _FineFeatureFusion(nn.Module):
    """Fuses a feature map of the detail branch with the map at half its stride."""

    def __init__(self, in_channels: int, finer_in_channels: int, channels: int) -> None:
        super().__init__()
        # The name `own` is part of the state dict keys of saved runs.
        self.own = nn.Conv2d(in_channels, channels, 1)
        self.finer = nn.Conv2d(finer_in_channels, channels, 2, 2)
        self.norm = LayerNorm2d(channels)
        nn.init.constant_(self.norm.weight, _FINE_NORM_INITIAL_WEIGHT)

    def forward(self, feature_map: Tensor, finer_map: Tensor) -> Tensor:
        return self.norm(self.own(feature_map) + self.finer(finer_map))


def _resample_tokens(
    tokens: Tensor,
    window_xyxy: tuple[float, float, float, float],
    size_hw: tuple[int, int],
    grid_hw: torch.Size,
) -> Tensor:
    """Resample a context image's (rows, columns, C) `tokens` to the `grid_hw` cells of a crop.

    `window_xyxy` is the crop in normalized coordinates, and `size_hw` its unpadded size in pixels.
    Interpolation is bilinear, as two matrix products: `grid_sample` is many times slower with this
    many channels.
    """
    left, top, right, bottom = window_xyxy
    rows, columns, channels = tokens.shape
    row_weights = copy_to_device(
        _compute_interpolation_matrix(top, bottom, size_hw[0], grid_hw[0], rows), tokens.device
    )
    column_weights = copy_to_device(
        _compute_interpolation_matrix(left, right, size_hw[1], grid_hw[1], columns), tokens.device
    )
    if not torch.is_autocast_enabled("cpu" if tokens.is_meta else tokens.device.type):
        tokens = tokens.float()
    elif tokens.is_cpu:  # CPU autocast does not convert fp16 inputs
        tokens = tokens.to(torch.get_autocast_dtype("cpu"))
    return column_weights @ (row_weights @ tokens.flatten(1)).unflatten(1, (columns, channels))


def _compute_interpolation_matrix(
    start: float, end: float, pixel_count: int, cell_count: int, token_count: int
) -> Tensor:
    """Return (cell_count, token_count) bilinear weights on the CPU; 0 for cells in the padding."""
    centers = (torch.arange(cell_count) + 0.5) * TOKEN_STRIDE
    positions = (start + centers / pixel_count * (end - start)) * token_count - 0.5
    positions = positions.clamp(min=0).clamp(max=token_count - 1)
    distances = positions[:, None] - torch.arange(token_count)
    return (1 - distances.abs()).clamp(min=0) * (centers - TOKEN_STRIDE / 2 < pixel_count)[:, None]
