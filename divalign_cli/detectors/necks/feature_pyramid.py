"""torchvision's feature pyramid (Lin et al. 2017)."""

from collections.abc import Mapping

from torch import Tensor
from torchvision.ops.feature_pyramid_network import (
    FeaturePyramidNetwork,
    LastLevelMaxPool,
    LastLevelP6P7,
)

from divalign_cli.detectors.necks.base import Neck
from divalign_cli.settings import ModelSettings


class FeaturePyramidNeck(Neck):
    """A feature pyramid network, with additional coarser levels if `extra_levels` is set."""

    def __init__(self, stage_channels: Mapping[int, int], settings: ModelSettings) -> None:
        super().__init__(stage_channels, settings)
        max_stride, extra_blocks = self.strides[-1], None
        if settings.extra_levels and settings.is_two_stage:
            extra_blocks = LastLevelMaxPool()
            self.strides += [2 * max_stride]
        elif settings.extra_levels:
            extra_blocks = LastLevelP6P7(settings.channels, settings.channels)
            self.strides += [2 * max_stride, 4 * max_stride]
        self.channels = settings.channels
        in_channels = [
            stage_channels[source_stride] for source_stride in self.source_strides.values()
        ]
        self.fpn = FeaturePyramidNetwork(in_channels, settings.channels, extra_blocks)

    def forward(self, stages: Mapping[int, Tensor]) -> list[Tensor]:
        feature_maps = dict(
            zip(map(str, self.source_strides), super().forward(stages), strict=True)
        )
        return list(self.fpn(feature_maps).values())
