"""Fast CPU gradients of depthwise convolutions, reduced to the cases that oneDNN optimizes.

On a Zen 5, the weight gradient of a kernel wider than 3, and the input gradient of a strided
convolution in bf16, each take 10 to 100 times as long as the forward convolution.
"""

from typing import Any, Self

import torch
from torch import Tensor, nn
from torch.nn.functional import conv2d, pad

_MAX_FAST_KERNEL_WIDTH = 3
_INPUT_GRADIENT, _WEIGHT_GRADIENT = 0, 1  # indices into the outputs of `convolution_backward`
_Pair = tuple[int, ...]


class FastDepthwiseConv2d(nn.Conv2d):
    """A drop-in `nn.Conv2d` with a faster CPU backward pass in the depthwise case."""

    @classmethod
    def from_conv(cls, conv: Any) -> Self:
        """Create a layer that shares the parameters and geometry of `conv`."""
        geometry = conv.kernel_size, conv.stride, conv.padding, conv.dilation, conv.groups
        layer = cls(
            conv.in_channels, conv.out_channels, *geometry, False, conv.padding_mode, "meta"
        )
        layer.weight, layer.bias = conv.weight, conv.bias
        return layer

    def forward(self, input: Tensor) -> Tensor:
        if self.padding_mode != "zeros":
            return super().forward(input)
        return self.apply_convolution(input, self.weight, self.bias)

    def apply_convolution(self, input: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        """Convolve with `weight` and `bias`, using this layer's geometry and zero padding."""
        is_depthwise = self.groups == self.in_channels == self.out_channels
        is_supported = self.dilation == (1, 1) and not isinstance(self.padding, str)
        has_slow_backward = self.kernel_size[1] > _MAX_FAST_KERNEL_WIDTH or self.stride != (1, 1)
        needs_cpu_gradient = input.is_cpu and torch.is_grad_enabled() and weight.requires_grad
        if is_depthwise and is_supported and has_slow_backward and needs_cpu_gradient:
            return _DepthwiseConvolution.apply(input, weight, bias, self.stride, self.padding)
        return conv2d(input, weight, bias, self.stride, self.padding, self.dilation, self.groups)


class _DepthwiseConvolution(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, input: Tensor, weight: Tensor, bias: Tensor | None, *geometry: _Pair
    ) -> Tensor:
        ctx.stride, ctx.padding = geometry
        output = conv2d(input, weight, bias, ctx.stride, ctx.padding, groups=len(weight))
        ctx.save_for_backward(input.to(output.dtype), weight.to(output.dtype))  # as autocast did
        return output

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor) -> tuple[Tensor | None, ...]:
        (input, weight), stride, padding = ctx.saved_tensors, ctx.stride, ctx.padding
        output_gradient = gradients[0].contiguous(memory_format=torch.channels_last)
        input_gradient = bias_gradient = None
        if ctx.needs_input_grad[0]:
            dtype = output_gradient.dtype if stride == (1, 1) else torch.float32
            input_placeholder = torch.empty_like(input, dtype=dtype)
            input_gradient = _compute_aten_gradient(
                _INPUT_GRADIENT,
                output_gradient.to(dtype),
                input_placeholder,
                weight.to(dtype),
                stride,
                padding,
            )
        if ctx.needs_input_grad[2]:
            bias_gradient = output_gradient.sum((0, 2, 3))
        return (
            input_gradient,
            _compute_weight_gradient(output_gradient, input, weight, stride, padding),
            bias_gradient,
            None,
            None,
        )


def _compute_weight_gradient(
    output_gradient: Tensor, input: Tensor, weight: Tensor, stride: _Pair, padding: _Pair
) -> Tensor:
    """Compute the weight gradient in strips of at most `_MAX_FAST_KERNEL_WIDTH` columns."""
    if weight.shape[3] <= _MAX_FAST_KERNEL_WIDTH:
        return _compute_aten_gradient(
            _WEIGHT_GRADIENT, output_gradient, input, weight, stride, padding
        )
    padded = pad(input, (padding[1], padding[1], padding[0], padding[0]))
    # The distance from the kernel's first position to its last, along each axis.
    row_span, column_span = (
        step * (length - 1) for step, length in zip(stride, output_gradient.shape[2:], strict=True)
    )
    strip_gradients = []
    for index, weight_strip in enumerate(weight.split(_MAX_FAST_KERNEL_WIDTH, 3)):
        input_window = padded[
            :, :, : row_span + weight_strip.shape[2], index * _MAX_FAST_KERNEL_WIDTH :
        ]
        input_window = input_window[..., : column_span + weight_strip.shape[3]].contiguous(
            memory_format=torch.channels_last
        )
        strip_gradients.append(
            _compute_aten_gradient(
                _WEIGHT_GRADIENT, output_gradient, input_window, weight_strip, stride, (0, 0)
            )
        )
    return torch.cat(strip_gradients, 3)


def _compute_aten_gradient(
    gradient_index: int,
    output_gradient: Tensor,
    input: Tensor,
    weight: Tensor,
    stride: _Pair,
    padding: _Pair,
) -> Tensor:
    """Call ATen directly, because the `torch.nn.grad` wrappers lose the channels-last layout."""
    output_mask = [index == gradient_index for index in range(3)]
    return torch.ops.aten.convolution_backward(
        output_gradient,
        input,
        weight,
        None,
        stride,
        padding,
        (1, 1),
        False,
        (0, 0),
        len(weight),
        output_mask,
    )[gradient_index]
