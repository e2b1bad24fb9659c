"""An exponential moving average (EMA) of a detector's weights."""

from copy import deepcopy
from typing import Self

import torch
from torch import Tensor, nn

from divalign_cli.detectors import Detector


class ModelEma(nn.Module):
    """An EMA copy of a detector. It stays in eval mode and shares the frozen parameters."""

    def __init__(self, source_detector: Detector) -> None:
        super().__init__()
        frozen_parameters = [
            weight for weight in source_detector.parameters() if not weight.requires_grad
        ]
        deepcopy_memo = {id(weight): weight for weight in frozen_parameters}
        self.detector: Detector = (
            deepcopy(source_detector, deepcopy_memo).requires_grad_(False).eval()
        )

    def train(self, mode: bool = True) -> Self:
        return self

    @torch.no_grad()
    def update_weights(self, source_detector: Detector, update_rate: float) -> None:
        """Interpolate the weights towards those of `source_detector` by `update_rate`."""
        pairs = [
            (averaged, current)
            for averaged, current in zip(
                _list_tensors(self.detector), _list_tensors(source_detector), strict=True
            )
            if averaged is not current and averaged.is_floating_point()
        ]
        torch._foreach_lerp_(
            [averaged for averaged, _ in pairs], [current for _, current in pairs], update_rate
        )


def _list_tensors(detector: Detector) -> list[Tensor]:
    return [*detector.parameters(), *detector.buffers()]
