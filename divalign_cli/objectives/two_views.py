"""Compute the features of both views of a batch in one forward pass."""

import torch
from torch import Tensor

from divalign_cli.detectors import Detector
from divalign_cli.detectors.outputs import Features
from divalign_cli.errors import InputError
from divalign_cli.loading.batch import Batch
from divalign_cli.settings import ViewSettings

_PERTURBED_STRIDES = (4, 8)  # ResNet's stages 1 and 2
_PERTURBATION_PROBABILITY, _NOISE_STD = 0.5, 0.75


def extract_two_view_features(
    detector: Detector, batch: Batch, view_settings: ViewSettings
) -> Features:
    if view_settings.kind != "np":
        return detector.features(batch.pixels)
    return detector.features(batch.pixels, perturb_second_view)


def validate_view_settings(detector: Detector, view_settings: ViewSettings) -> None:
    if view_settings.kind == "np" and not set(_PERTURBED_STRIDES) & set(detector.backbone.channels):
        raise InputError('views.kind = "np" needs a backbone with a stage at stride 4 or 8.')


def perturb_second_view(stride: int, features: Tensor) -> Tensor:
    """Apply Normalization Perturbation (Fan et al., ICLR 2023) to the batch's second half."""
    if stride not in _PERTURBED_STRIDES:
        return features
    clean, second_view = features.chunk(2)
    noise = torch.randn((2, *second_view.shape[:2], 1, 1), device=features.device) * _NOISE_STD
    noise *= (
        torch.rand((len(second_view), 1, 1, 1), device=features.device) < _PERTURBATION_PROBABILITY
    )
    alpha, beta = (1 + noise).to(features.dtype)  # the paper's symbols
    return torch.cat([clean, alpha * second_view + (beta - alpha) * second_view.mean((2, 3), True)])
