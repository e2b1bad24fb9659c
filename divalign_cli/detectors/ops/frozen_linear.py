"""Cache a frozen weight's autocast copy: casting it on every pass is slow at batch size 1."""

import torch
from torch import Tensor, nn
from torch.nn.functional import linear


class FrozenLinear(nn.Linear):
    """A frozen linear layer that casts its weight to the autocast dtype only once."""

    def __init__(self, layer: nn.Linear) -> None:
        super().__init__(layer.in_features, layer.out_features, device="meta")
        self.weight, self.bias = layer.weight, layer.bias
        self._cached_weight: Tensor | None = None
        self.register_load_state_dict_post_hook(_clear_cached_weight)

    def forward(self, input: Tensor) -> Tensor:
        weight: Tensor = self.weight
        if not input.is_meta and torch.is_autocast_enabled(input.device.type):
            device, dtype = input.device, torch.get_autocast_dtype(input.device.type)
            cached = self._cached_weight
            if cached is None or (cached.device, cached.dtype) != (device, dtype):
                cached = self._cached_weight = weight.to(device, dtype)
            weight = cached
        return linear(input, weight, self.bias)


def _clear_cached_weight(layer: FrozenLinear, _keys: object) -> None:
    layer._cached_weight = None
