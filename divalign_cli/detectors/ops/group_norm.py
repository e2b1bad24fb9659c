"""torch's channels-last CPU group norm is ten times slower on groups too small to vectorize."""

import torch
from torch import Tensor, nn

_VECTOR_WIDTH = 8


class GroupNorm(nn.GroupNorm):
    """An `nn.GroupNorm` that uses the channels-first kernel for small groups on a CPU."""

    def forward(self, input: Tensor) -> Tensor:
        has_small_groups = self.num_channels < _VECTOR_WIDTH * self.num_groups
        if (
            has_small_groups
            and input.is_cpu
            and not torch.compiler.is_exporting()
            and input.stride(1) == 1
        ):
            return super().forward(input.contiguous()).contiguous(memory_format=torch.channels_last)
        return super().forward(input)
