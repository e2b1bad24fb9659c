"""Detector families with a common interface."""

from collections.abc import Callable

from divalign_cli.detectors.backbones import Backbone, get_backbone_class
from divalign_cli.detectors.base import Detector
from divalign_cli.detectors.heads.faster_rcnn import FasterRcnn
from divalign_cli.detectors.heads.fcos import Fcos
from divalign_cli.detectors.heads.mask_rcnn import MaskRcnn
from divalign_cli.detectors.heads.retinanet import RetinaNet
from divalign_cli.detectors.heads.task_aligned import TaskAlignedDetector
from divalign_cli.detectors.necks import Neck, build_neck
from divalign_cli.settings import ModelSettings

__all__ = ["Detector", "build_detector"]

_DETECTOR_CLASSES: dict[str, Callable[[Backbone, Neck, ModelSettings, int], Detector]] = {
    "fcos": Fcos,
    "retinanet": RetinaNet,
    "task-aligned": TaskAlignedDetector,
    "faster-rcnn": FasterRcnn,
    "mask-rcnn": MaskRcnn,
}


def build_detector(settings: ModelSettings, class_count: int, *, load_pretrained: bool) -> Detector:
    """Build a detector. Pass `load_pretrained=False` if a run's weights will be loaded into it."""
    backbone = get_backbone_class(settings)(settings, load_pretrained=load_pretrained)
    neck = build_neck(backbone.channels, settings)
    return _DETECTOR_CLASSES[settings.detector](backbone, neck, settings, class_count)
