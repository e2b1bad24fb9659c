"""Equivalent rewrites of torch operators whose default ONNX form fails in some runtime."""

import math
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import gelu, interpolate
from torch.overrides import TorchFunctionMode


class OperatorRewriteMode(TorchFunctionMode):
    """A context that rewrites GELU and antialiased bicubic resizing into widely supported ops."""

    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: Sequence[Any] = (), kwargs: Any = None
    ) -> Any:
        kwargs = kwargs or {}
        if func is interpolate and kwargs["antialias"] and kwargs["mode"] == "bicubic":
            return _resize_bicubic_antialiased(args[0], kwargs["size"])
        if func is gelu and kwargs.get("approximate", "none") == "none":
            return _compute_gelu(args[0])
        return func(*args, **kwargs)


def _compute_gelu(values: Tensor) -> Tensor:
    """Compute GELU in the operator order that runtimes fuse; the default crashes OpenCV 5.1."""
    return values * ((values / math.sqrt(2)).erf() + 1) * 0.5


def _resize_bicubic_antialiased(feature_maps: Tensor, size_hw: Sequence[int]) -> Tensor:
    """Resize (B, C, H, W) position embeddings to `size_hw` as timm does, by two matrix products.

    OpenVINO ignores the `antialias` of ONNX's Resize without an error, and TensorRT lacks it.
    """
    channels_last = feature_maps.permute(0, 2, 3, 1)  # (B, H, W, C), which is how timm stores them
    row_weights, column_weights = map(
        _compute_bicubic_weights, channels_last.shape[1:3], size_hw, strict=True
    )
    resized_rows = (row_weights @ channels_last.flatten(2)).unflatten(2, channels_last.shape[2:])
    return (column_weights @ resized_rows).permute(0, 3, 1, 2)


def _compute_bicubic_weights(input_size: int, output_size: int) -> Tensor:
    """Return the (output_size, input_size) interpolation matrix for one axis.

    The kernel is Keys' cubic with a = -0.5, widened by the downsampling factor.
    """
    centers = torch.arange(output_size) + 0.5
    # Computed from a tensor, because `output_size` is symbolic during tracing.
    scale = input_size / (centers.amax(0) + 0.5)
    distances = (torch.arange(input_size) + 0.5 - (centers * scale)[:, None]).abs() / scale.clamp(
        min=1
    )
    # Each polynomial piece is 0 at the bounds it is clamped to, so the two can be summed.
    near, far = distances.clamp(max=1), distances.clamp(1, 2)
    weights = (1.5 * near - 2.5) * near * near + 1 - 0.5 * (far - 1) * (far - 2) * (far - 2)
    return weights / weights.sum(1, keepdim=True)
