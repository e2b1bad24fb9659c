"""The Muon optimiser (Jordan et al. 2024): momentum with orthogonalised updates.

`torch.optim.Muon` does not accept convolution weights, and always iterates in bf16, which many CPUs
only emulate.
"""

from collections import defaultdict
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

_MOMENTUM = 0.9
_ADAMW_UPDATE_RMS = 0.2  # matched, so that both use one learning rate (Liu et al. 2025)
_NEWTON_SCHULZ_COEFFICIENTS = (3.4445, -4.7750, 2.0315)
_NEWTON_SCHULZ_STEPS = 5


class Muon(torch.optim.Optimizer):
    """Muon. Each parameter group needs `lr` and `weight_decay`; `scale` multiplies its update."""

    def __init__(
        self, param_groups: list[dict[str, Any]], dtype: torch.dtype = torch.float32
    ) -> None:
        super().__init__(param_groups, {"scale": 1.0})
        self.dtype = dtype  # compute dtype of the Newton-Schulz iteration

    @torch.no_grad()
    def step(self) -> None:  # type: ignore[override]
        groups = {
            weight: group
            for group in self.param_groups
            for weight in group["params"]
            if weight.grad is not None
        }
        if not groups:
            return
        by_shape = defaultdict(list)
        for weight, direction in zip(
            groups, self._compute_nesterov_directions(list(groups)), strict=True
        ):
            by_shape[weight.shape].append((weight, direction.flatten(1)))
        torch._foreach_mul_(
            list(groups), [1 - group["lr"] * group["weight_decay"] for group in groups.values()]
        )
        for shape, members in by_shape.items():
            directions = torch.stack([direction for _, direction in members])
            rms = _ADAMW_UPDATE_RMS * max(directions.shape[1:]) ** 0.5
            updates = orthogonalise_matrices(directions.to(self.dtype))
            for (weight, _), update in zip(members, updates, strict=True):
                group = groups[weight]
                weight.sub_(update.reshape(shape), alpha=group["lr"] * group["scale"] * rms)

    def _compute_nesterov_directions(self, weights: list[Any]) -> Sequence[Tensor]:
        """Update the momentum buffers and return the Nesterov directions, in two foreach calls."""
        for weight in weights:
            if not self.state[weight]:
                self.state[weight]["momentum"] = torch.zeros_like(weight)
        gradients, momenta = (
            [weight.grad for weight in weights],
            [self.state[weight]["momentum"] for weight in weights],
        )
        torch._foreach_lerp_(momenta, gradients, 1 - _MOMENTUM)
        return torch._foreach_lerp(gradients, momenta, _MOMENTUM)


def orthogonalise_matrices(matrices: Tensor) -> Tensor:
    """Orthogonalise (N, R, C) `matrices` by Newton-Schulz iteration.

    The result has the same singular vectors, and singular values near 1.
    """
    if matrices.shape[1] > matrices.shape[2]:
        return orthogonalise_matrices(matrices.mT).mT
    linear, cubic, quintic = _NEWTON_SCHULZ_COEFFICIENTS
    result = matrices / (matrices.norm(dim=(1, 2), keepdim=True) + 1e-7)
    for _ in range(_NEWTON_SCHULZ_STEPS):
        gram = result @ result.mT  # (N, R, R)
        factor = torch.baddbmm(gram, gram, gram, beta=cubic, alpha=quintic)
        result = torch.baddbmm(result, factor, result, beta=linear)
    return result
