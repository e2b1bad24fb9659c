"""RetinaNet: torchvision's head, with one target assignment for all views of an image."""

from collections.abc import Sequence

import torch
from torch import Tensor
from torchvision.models.detection._utils import BoxCoder
from torchvision.models.detection.anchor_utils import AnchorGenerator
from torchvision.models.detection.retinanet import RetinaNetHead

from divalign_cli.detectors.backbones import Backbone
from divalign_cli.detectors.base import ClassLayer, SupervisedOutput
from divalign_cli.detectors.heads.dense import Dense, GridLocations, compute_loss_normalizer
from divalign_cli.detectors.heads.matching import match_boxes
from divalign_cli.detectors.necks import Neck
from divalign_cli.detectors.outputs import Features, HeadOutputs
from divalign_cli.settings import ModelSettings
from divalign_cli.structures.ground_truth import GroundTruth

_ANCHOR_SCALES = (4, 4 * 2 ** (1 / 3), 4 * 2 ** (2 / 3))  # in strides
_IOU_THRESHOLDS = 0.4, 0.5  # an anchor is negative below the first, positive from the second


class RetinaNet(Dense):
    """RetinaNet (Lin et al. 2017): a dense detector with anchor boxes and the focal loss."""

    def __init__(
        self, backbone: Backbone, neck: Neck, settings: ModelSettings, class_count: int
    ) -> None:
        super().__init__(backbone, neck, settings)
        self.anchor_generator = AnchorGenerator(
            tuple(
                tuple(int(scale * stride) for scale in _ANCHOR_SCALES) for stride in neck.strides
            ),
            ((0.5, 1.0, 2.0),) * len(neck.strides),
        )
        self.head = RetinaNetHead(neck.channels, 3 * len(_ANCHOR_SCALES), class_count)
        self.box_coder = BoxCoder((1.0, 1.0, 1.0, 1.0))

    def supervise(
        self, features: Features, ground_truth: Sequence[GroundTruth]
    ) -> SupervisedOutput[GridLocations]:
        anchors = torch.cat(self.generate_anchors(features))  # (P, 4)
        matches = match_boxes(
            anchors, ground_truth, _IOU_THRESHOLDS, allow_low_quality_matches=True
        )
        labels, target_deltas = matches.labels, matches.encode_deltas(anchors)
        positive_mask = labels >= 0  # (B, P)

        logits, deltas = (
            output.unflatten(0, (-1, len(ground_truth))) for output in self._run_head(features)
        )
        # Unlike FCOS, RetinaNet normalizes each image's loss by that image's positive count.
        image_weights = 1 / (positive_mask.sum(1).clamp(min=1) * len(features.sizes_hw))  # (B,)
        losses = {
            "class": (self._compute_focal_loss(logits, labels, ground_truth) * image_weights).sum(),
            "box": (
                (deltas - target_deltas).abs().sum((0, 3)) * positive_mask * image_weights[:, None]
            ).sum(),
        }
        locations = GridLocations(
            positive_mask, compute_loss_normalizer(positive_mask.sum()), 1.0, ground_truth
        )
        return SupervisedOutput(losses, locations, HeadOutputs(logits, deltas))

    def scored_boxes(self, features: Features, anchors: Tensor) -> tuple[Tensor, Tensor]:
        logits, deltas = self._run_head(features)
        boxes = self.box_coder.decode_single(deltas.flatten(0, 1), anchors.repeat(len(deltas), 1))
        return logits.sigmoid(), boxes.view_as(deltas)

    def class_layers(self) -> list[ClassLayer]:
        head = self.head.classification_head
        return [ClassLayer(head.cls_logits, group_count=head.num_anchors)]

    def _run_head(self, features: Features) -> list[Tensor]:
        with self._autocast():
            outputs = self.head(features.levels)
        return [outputs[key].float() for key in ("cls_logits", "bbox_regression")]
