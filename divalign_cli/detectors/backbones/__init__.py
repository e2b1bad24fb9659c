"""Backbones: pretrained networks that turn images into feature maps at known strides."""

from divalign_cli.detectors.backbones.base import Backbone, StageHook
from divalign_cli.detectors.backbones.convolutional import ConvolutionalBackbone
from divalign_cli.detectors.backbones.timm_models import (
    is_plain_transformer,
    validate_backbone_name,
)
from divalign_cli.detectors.backbones.transformer import TransformerBackbone
from divalign_cli.detectors.backbones.two_branch import TwoBranchBackbone
from divalign_cli.settings import ModelSettings

__all__ = ["Backbone", "StageHook", "get_backbone_class", "validate_backbone_name"]


def get_backbone_class(settings: ModelSettings) -> type[Backbone]:
    """Return the backbone class for `settings`, without loading weights."""
    validate_backbone_name(settings.backbone)
    if not is_plain_transformer(settings.backbone):
        return ConvolutionalBackbone
    return TwoBranchBackbone if settings.detail_backbone else TransformerBackbone
