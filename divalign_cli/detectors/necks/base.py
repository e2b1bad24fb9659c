"""The neck interface."""

from collections.abc import Mapping

from torch import Tensor, nn
from torch.nn.functional import interpolate

from divalign_cli.settings import ModelSettings


class Neck(nn.Module):
    """Converts the backbone's feature maps to the heads' inputs. The base class has no layers."""

    def __init__(self, stage_channels: Mapping[int, int], settings: ModelSettings) -> None:
        super().__init__()
        self.strides: list[int] = list(settings.strides)  # output strides
        # If the backbone has no feature map at a stride, its coarsest map is resized.
        self.source_strides = {
            stride: stride if stride in stage_channels else max(stage_channels)
            for stride in self.strides
        }
        self.channels = stage_channels[self.source_strides[self.strides[0]]]  # output channels

    def forward(self, stages: Mapping[int, Tensor]) -> list[Tensor]:
        """Return a feature map for each of `strides`, finest first."""
        return [
            stages[source_stride]
            if source_stride == stride
            else interpolate(
                stages[source_stride], scale_factor=source_stride / stride, mode="bilinear"
            )
            for stride, source_stride in self.source_strides.items()
        ]
