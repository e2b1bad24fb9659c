"""Necks: the layers between a backbone and the heads."""

from collections.abc import Mapping

from divalign_cli.detectors.necks.base import Neck
from divalign_cli.detectors.necks.feature_pyramid import FeaturePyramidNeck
from divalign_cli.detectors.necks.mixer import MixerNeck
from divalign_cli.settings import ModelSettings

__all__ = ["Neck", "build_neck"]

_NECK_CLASSES = {"fpn": FeaturePyramidNeck, "mixer": MixerNeck, "none": Neck}


def build_neck(stage_channels: Mapping[int, int], settings: ModelSettings) -> Neck:
    return _NECK_CLASSES[settings.neck](stage_channels, settings)
