"""Mask R-CNN: Faster R-CNN with torchvision's mask head."""

from collections.abc import Sequence
from dataclasses import replace

from torch import Tensor, nn
from torchvision.models.detection.mask_rcnn import MaskRCNNHeads, MaskRCNNPredictor
from torchvision.models.detection.roi_heads import maskrcnn_inference, maskrcnn_loss

from divalign_cli.detectors.backbones import Backbone
from divalign_cli.detectors.base import ClassLayer, SupervisedOutput, check_finite
from divalign_cli.detectors.heads.faster_rcnn import FasterRcnn, SampledRegions
from divalign_cli.detectors.necks import Neck
from divalign_cli.detectors.ops.roi_align import RoiPooler
from divalign_cli.detectors.outputs import Features, Instances
from divalign_cli.settings import ModelSettings
from divalign_cli.structures.ground_truth import GroundTruth


class MaskRcnn(FasterRcnn):
    """Mask R-CNN (He et al. 2017): Faster R-CNN that also predicts a mask in each box."""

    def __init__(
        self, backbone: Backbone, neck: Neck, settings: ModelSettings, class_count: int
    ) -> None:
        super().__init__(backbone, neck, settings, class_count)
        rcnn, width = settings.rcnn, settings.channels
        self.mask_pool = RoiPooler(settings.strides, rcnn.mask_pool_size)
        self.mask_head = nn.Sequential(
            MaskRCNNHeads(neck.channels, [width] * rcnn.mask_convs, 1),
            MaskRCNNPredictor(width, width, class_count + 1),
        )

    def supervise(
        self, features: Features, ground_truth: Sequence[GroundTruth]
    ) -> SupervisedOutput[SampledRegions]:
        supervised = super().supervise(features, ground_truth)
        regions = supervised.locations
        repeated_ground_truth = [*ground_truth] * (len(features.sizes_hw) // len(ground_truth))
        positive_indices = [(labels >= 0).nonzero().squeeze(1) for labels in regions.labels]
        boxes, matched_indices = (
            [row[indices] for row, indices in zip(tensor, positive_indices, strict=True)]
            for tensor in (regions.boxes_xyxy, regions.matched_indices)
        )
        masks = [annotations.masks for annotations in repeated_ground_truth]
        labels = [annotations.labels + 1 for annotations in repeated_ground_truth]
        loss = maskrcnn_loss(
            self._compute_mask_logits(features, boxes), boxes, masks, labels, matched_indices
        )
        return replace(supervised, losses=supervised.losses | {"mask": loss})

    def detect(self, features: Features) -> list[Instances]:
        detections = super().detect(features)
        logits = self._compute_mask_logits(
            features, [instances.boxes_xyxy for instances in detections]
        )
        check_finite(logits)
        masks = maskrcnn_inference(logits, [instances.labels + 1 for instances in detections])
        return [
            replace(instances, masks=mask[:, 0])
            for instances, mask in zip(detections, masks, strict=True)
        ]

    def class_layers(self) -> list[ClassLayer]:
        logits_layer = self.mask_head.get_submodule("1.mask_fcn_logits")
        return [*super().class_layers(), ClassLayer(logits_layer, class_offset=1)]

    def _compute_mask_logits(self, features: Features, boxes_xyxy: list[Tensor]) -> Tensor:
        roi_features = self.mask_pool(features, boxes_xyxy)
        with self._autocast():
            return self.mask_head(roi_features).float()
