"""Replace a network's submodules with faster equivalents."""

from collections.abc import Mapping

from torch import nn


def replace_layers(network: nn.Module, replacements: Mapping[nn.Module, nn.Module]) -> None:
    """Replace each key of `replacements` by its value, keeping the state dict's keys."""
    for name, layer in list(network.named_modules(remove_duplicate=False)):
        if layer in replacements:
            network.set_submodule(name, replacements[layer].train(layer.training))
