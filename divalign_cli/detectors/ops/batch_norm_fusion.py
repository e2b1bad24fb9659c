"""Fuse frozen batch normalization into the weights of the preceding convolution.

The outputs, the gradients and the state dict are unchanged. Fusion saves one pass over each
feature map in both the forward and the backward pass.
"""

from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from timm.layers import BatchNormAct2d
from torch import Tensor, nn
from torch.nn.functional import linear

from divalign_cli.detectors.ops.depthwise import FastDepthwiseConv2d
from divalign_cli.detectors.ops.layer_replacement import replace_layers


class FusedConv2d(FastDepthwiseConv2d):
    """A convolution that also applies the frozen batch norm after it."""

    norm: tuple[Any]  # in a tuple, so that it is not registered under a second name
    cached_parameters: tuple[Tensor, Tensor] | None = None  # set by `cache_fused_parameters`

    def forward(self, input: Tensor) -> Tensor:
        if not self.cached_parameters:
            return self.apply_convolution(input, *self.compute_fused_parameters())
        weight, bias = self.cached_parameters
        if (*self.kernel_size, *self.stride, self.groups, *self.padding) == (1, 1, 1, 1, 1, 0, 0):
            # On one thread, torch's 1x1 convolution runs a separate matrix product per image.
            return linear(input.permute(0, 2, 3, 1), weight.flatten(1), bias).permute(0, 3, 1, 2)
        return self.apply_convolution(input, weight, bias)

    def compute_fused_parameters(self) -> tuple[Tensor, Tensor]:
        (norm,) = self.norm
        scale = norm.weight * (norm.running_var + norm.eps).rsqrt()
        offset = norm.running_mean if self.bias is None else norm.running_mean - self.bias
        return self.weight * scale.view(-1, 1, 1, 1), norm.bias - offset * scale


class FusedBatchNorm2d(nn.BatchNorm2d):
    """Holds a batch norm's tensors for a `FusedConv2d`, and applies only its activation."""

    def __init__(self, norm: nn.BatchNorm2d) -> None:
        super().__init__(norm.num_features, norm.eps, device="meta")
        self.weight, self.bias = norm.weight, norm.bias
        for name, statistic in norm.named_buffers():
            self.register_buffer(name, statistic)
        self.act = getattr(norm, "act", nn.Identity())

    def forward(self, input: Tensor) -> Tensor:
        return self.act(input)


@torch.no_grad()
def cache_fused_parameters(network: nn.Module) -> list[FusedConv2d]:
    """Precompute the fused parameters, for CPU inference with weights that no longer change.

    Return the layers whose parameters were not already cached.
    """
    layers = [
        module
        for module in network.modules()
        if isinstance(module, FusedConv2d) and not module.cached_parameters
    ]
    for layer in layers:
        layer.cached_parameters = layer.compute_fused_parameters()
    return layers


@contextmanager
def use_cached_fusion(network: nn.Module) -> Iterator[None]:
    """Cache the fused parameters only within the `with` block, so that training can continue."""
    layers = cache_fused_parameters(network)
    try:
        yield
    finally:
        for layer in layers:
            layer.cached_parameters = None


def fuse_batch_norm(network: nn.Module, outputs: list[Tensor]) -> None:
    """Fuse each batch norm that is an `nn.Conv2d`'s only consumer in the graph of `outputs`."""
    nodes = collect_autograd_nodes(outputs)
    consumer_counts = Counter(input_node for node in nodes for input_node, _ in node.next_functions)
    consumer_counts.update(output.grad_fn for output in outputs)
    modules_by_weight: dict[Any, nn.Module] = {
        module.weight: module
        for module in network.modules()
        if type(module) in (nn.Conv2d, nn.BatchNorm2d, BatchNormAct2d)
    }

    def find_module(node: Any) -> Any:
        """Return the module whose weight is the second input of `node` and of no other node."""
        if node is None or len(node.next_functions) < 2:
            return None
        weight_node = node.next_functions[1][0]
        return (
            modules_by_weight.get(getattr(weight_node, "variable", None))
            if consumer_counts[weight_node] == 1
            else None
        )

    replacements: dict[nn.Module, nn.Module] = {}
    for node in nodes:
        if isinstance(norm := find_module(node), nn.BatchNorm2d):
            conv_node = node.next_functions[0][0]
            conv = find_module(conv_node)
            if (
                isinstance(conv, nn.Conv2d)
                and conv.padding_mode == "zeros"
                and consumer_counts[conv_node] == 1
            ):
                replacements[conv] = fused_conv = FusedConv2d.from_conv(conv)
                replacements[norm] = FusedBatchNorm2d(norm)
                fused_conv.norm = (replacements[norm],)
    replace_layers(network, replacements)


def collect_autograd_nodes(outputs: list[Tensor]) -> set[Any]:
    """Return all operation and weight nodes in the autograd graph of `outputs`."""
    visited: set[Any] = set()
    stack: list[Any] = [output.grad_fn for output in outputs]
    while stack:
        node = stack.pop()
        if node is not None and node not in visited:
            visited.add(node)
            stack += [input_node for input_node, _ in node.next_functions]
    return visited
