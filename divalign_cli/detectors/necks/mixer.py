"""A lightweight neck: ConvNeXt blocks on the coarsest feature map, then a pixel shuffle."""

from collections.abc import Mapping

from timm.layers import LayerNorm2d
from torch import Tensor, nn

from divalign_cli.detectors.necks.base import Neck
from divalign_cli.detectors.ops.depthwise import FastDepthwiseConv2d
from divalign_cli.errors import InputError
from divalign_cli.settings import ModelSettings


class MixerNeck(Neck):
    """Residual blocks on the backbone's coarsest feature map, followed by upsampling.

    If the backbone also has a feature map at the output stride, the two are merged.
    """

    def __init__(self, stage_channels: Mapping[int, int], settings: ModelSettings) -> None:
        super().__init__(stage_channels, settings)
        self.stride, self.source_stride = self.strides[0], max(stage_channels)
        self.strides = [self.stride]
        if self.source_stride < self.stride:
            raise InputError(
                f"model.strides: the first stride, {self.stride}, must not exceed the backbone's "
                f"largest stride, {self.source_stride}."
            )
        source_channels = stage_channels[self.source_stride]
        upscale_factor = self.source_stride // self.stride
        self.mixer = _Mixer(
            source_channels, settings.channels, settings.mixer_depth, upscale_factor
        )
        self.channels = channels = self.mixer.channels
        self.merge = None
        if upscale_factor > 1 and self.stride in stage_channels:
            lateral_channels = stage_channels[self.stride]
            self.lateral = (
                nn.Identity()
                if lateral_channels == channels
                else nn.Conv2d(lateral_channels, channels, 1)
            )
            self.merge = nn.Sequential(
                nn.Conv2d(channels, channels, 3, padding=1),
                nn.GELU(),
                nn.Conv2d(channels, channels, 1),
            )

    def forward(self, stages: Mapping[int, Tensor]) -> list[Tensor]:
        mixed = self.mixer(stages[self.source_stride])
        if self.merge is None:
            return [mixed]
        # The operand order matters: the sum takes the memory format of the backbone's stage.
        mixed = self.lateral(stages[self.stride]) + mixed
        return [mixed + self.merge(mixed)]


class _Mixer(nn.Module):
    """Runs all blocks at the input stride; only the last layer upsamples, by `upscale_factor`."""

    def __init__(self, in_channels: int, channels: int, depth: int, upscale_factor: int) -> None:
        super().__init__()
        self.project = nn.Sequential(nn.Conv2d(in_channels, channels, 1), LayerNorm2d(channels))
        self.blocks = nn.ModuleList(  # as in ConvNeXt
            nn.Sequential(
                FastDepthwiseConv2d(channels, channels, 5, padding=2, groups=channels),
                LayerNorm2d(channels),
                nn.Conv2d(channels, 2 * channels, 1),
                nn.GELU(),
                nn.Conv2d(2 * channels, channels, 1),
            )
            for _ in range(depth)
        )
        self.channels = channels // min(upscale_factor, 2)
        self.split = nn.Sequential(
            LayerNorm2d(channels),
            nn.Conv2d(channels, self.channels * upscale_factor**2, 1),
            nn.GELU(),
            nn.PixelShuffle(upscale_factor),
        )

    def forward(self, tokens: Tensor) -> Tensor:
        features = self.project(tokens)
        for block in self.blocks:
            features = features + block(features)
        return self.split(features)
