"""A dense head with IoU-aware class scores.

Locations are assigned by the quality of their current predictions (Feng et al. 2021, TOOD). A
location's class target is its alignment metric, scaled to peak at its object's best IoU.
"""

import math
from collections.abc import Sequence

import torch
from torch import Tensor, nn
from torch.nn.functional import binary_cross_entropy_with_logits

from divalign_cli.detectors.backbones import Backbone
from divalign_cli.detectors.base import ClassLayer, SupervisedOutput
from divalign_cli.detectors.heads.anchor_points import (
    AnchorPoints,
    build_point_anchor_generator,
    compute_giou_loss,
    compute_intersection_and_union,
)
from divalign_cli.detectors.heads.box_refiner import BoxRefiner
from divalign_cli.detectors.heads.dense import (
    Dense,
    GridLocations,
    compute_loss_normalizer,
    mask_unlabelled_classes,
)
from divalign_cli.detectors.heads.padded_ground_truth import (
    BACKGROUND_LABEL,
    IGNORE_LABEL,
    PaddedGroundTruth,
)
from divalign_cli.detectors.necks import Neck
from divalign_cli.detectors.outputs import Features, HeadOutputs
from divalign_cli.settings import ModelSettings
from divalign_cli.structures.ground_truth import GroundTruth

_LOCATIONS_PER_OBJECT = 10
_SCORE_POWER = 0.5
_REFINER_BOXES_PER_IMAGE, _REFINER_WEIGHT = 16, 2.0
_REFINER_JITTER = 0.06  # standard deviation of the noise on training boxes, relative to their size
_REFINER_MIN_IOU = 0.3  # the refiner is not trained on boxes with a lower IoU
_MAX_CLASS_COUNT_RATIO = 25  # caps the count ratio of the most frequent class to any other
_INITIAL_SCORE, _INITIAL_DISTANCE = 0.01, 3.0  # the distance is in strides
_MAX_LOG_DISTANCE = 8.0


class TaskAlignedDetector(Dense):
    """An anchor-free dense detector with task-aligned assignment and IoU-aware scores."""

    class_weights: Tensor

    def __init__(
        self, backbone: Backbone, neck: Neck, settings: ModelSettings, class_count: int
    ) -> None:
        super().__init__(backbone, neck, settings)
        self.anchor_generator = build_point_anchor_generator(neck.strides)
        self.classify = nn.Linear(neck.channels, class_count)
        self.locate = nn.Linear(neck.channels, 4)
        nn.init.constant_(self.classify.bias, math.log(_INITIAL_SCORE))
        nn.init.constant_(self.locate.bias, math.log(_INITIAL_DISTANCE))
        self.refiner = BoxRefiner(neck.channels, neck.strides[0]) if settings.refine_boxes else None
        self.register_buffer("class_weights", torch.ones(class_count), persistent=False)

    def set_class_weights(self, class_counts: Tensor) -> None:
        """Upweight rare classes, as mAP weights classes equally. The mean per object stays 1."""
        weights = (class_counts.max() / class_counts).clamp(
            max=_MAX_CLASS_COUNT_RATIO
        ) ** self.settings.class_weighting
        self.class_weights.copy_(weights * class_counts.sum() / (weights * class_counts).sum())

    def supervise(
        self, features: Features, ground_truth: Sequence[GroundTruth]
    ) -> SupervisedOutput[GridLocations]:
        points = _compute_cell_centers(torch.cat(self.generate_anchors(features)))
        logits, distances = (
            output.unflatten(0, (-1, len(ground_truth))) for output in self._run_head(features)
        )
        iou_power = self.settings.iou_power
        with torch.no_grad():  # the first view's assignment is used for all views
            assignments = [
                _assign_targets(
                    points,
                    chunk,
                    logits[0, chunk.batch_slice],
                    distances[0, chunk.batch_slice],
                    iou_power,
                )
                for chunk in PaddedGroundTruth.iter_chunks(ground_truth, len(points.strides))
            ]
        labels, boxes_xyxy, quality = map(torch.cat, zip(*assignments, strict=True))
        positive_mask = labels >= 0  # (B, P)
        target_distances = torch.where(
            positive_mask[..., None], points.encode_distances(boxes_xyxy), 1
        )
        class_targets = self._build_class_targets(labels, logits.shape[-1]) * quality[..., None]
        class_loss_weights = mask_unlabelled_classes(
            (labels != IGNORE_LABEL)[..., None] * self.class_weights, ground_truth
        )
        box_weights = self.settings.box_weight * quality * self.class_weights[labels.clamp(min=0)]
        losses = {
            "class": binary_cross_entropy_with_logits(
                logits, class_targets.expand_as(logits), class_loss_weights, reduction="sum"
            ),
            "box": (compute_giou_loss(distances, target_distances) * box_weights).sum(),
        }
        normalizer = len(logits) * compute_loss_normalizer(quality.sum())
        target_sizes = (target_distances[..., :2] + target_distances[..., 2:]).repeat(1, 1, 2)
        losses = {name: loss / normalizer for name, loss in losses.items()}
        if self.refiner:
            predicted_boxes = points.decode_boxes(distances.detach())
            losses["refine"] = self._compute_refiner_loss(
                features, predicted_boxes, boxes_xyxy, positive_mask
            )
        return SupervisedOutput(
            losses,
            GridLocations(
                positive_mask,
                compute_loss_normalizer(positive_mask.sum()),
                target_sizes,
                ground_truth,
            ),
            HeadOutputs(logits, distances),
        )

    def scored_boxes(self, features: Features, anchors: Tensor) -> tuple[Tensor, Tensor]:
        logits, distances = self._run_head(features)
        return logits.sigmoid(), _compute_cell_centers(anchors).decode_boxes(distances)

    def _compute_refiner_loss(
        self,
        features: Features,
        predicted_boxes: Tensor,
        target_boxes: Tensor,
        positive_mask: Tensor,
    ) -> Tensor:
        """Compute the refiner's GIoU and IoU-prediction losses on a jittered sample of positives.

        `predicted_boxes` is (V, B, P, 4), `target_boxes` (B, P, 4) and `positive_mask` (B, P).
        """
        view_count = len(predicted_boxes)
        sample_count = min(_REFINER_BOXES_PER_IMAGE, positive_mask.shape[1])
        priorities, indices = (
            torch.rand(positive_mask.shape, device=self.device) * positive_mask
        ).topk(sample_count)
        indices = indices[..., None].expand(-1, -1, 4)
        input_boxes = predicted_boxes.gather(2, indices.expand(view_count, -1, -1, -1))
        target_boxes = target_boxes.gather(1, indices)
        # (-1, -1, 1, 1): converts xyxy boxes to side distances from the origin.
        signs = torch.arange(4, device=self.device) // 2 * 2 - 1
        intersection, union = compute_intersection_and_union(
            (input_boxes * signs).unbind(-1), (target_boxes * signs).unbind(-1)
        )
        valid_mask = (priorities > 0) & (intersection > _REFINER_MIN_IOU * union)
        box_sizes = (input_boxes[..., 2:] - input_boxes[..., :2]).repeat(1, 1, 1, 2)
        input_boxes = (
            input_boxes + torch.randn_like(input_boxes).clamp(-2, 2) * _REFINER_JITTER * box_sizes
        )
        assert self.refiner
        with self._autocast():
            iterations = self.refiner(features.levels[0], input_boxes.flatten(0, 1))
        total_loss = torch.zeros((), device=self.device)
        for refined_boxes, logits in iterations:
            giou_loss = compute_giou_loss(
                refined_boxes.view_as(input_boxes) * signs, target_boxes * signs
            )
            target_ious = (1 - giou_loss.detach()).clamp(0, 1)
            iou_loss = binary_cross_entropy_with_logits(
                logits.view_as(target_ious), target_ious, reduction="none"
            )
            total_loss = total_loss + ((_REFINER_WEIGHT * giou_loss + iou_loss) * valid_mask).sum()
        return total_loss / compute_loss_normalizer(valid_mask.sum())

    def class_layers(self) -> list[ClassLayer]:
        return [ClassLayer(self.classify)]

    def _run_head(self, features: Features) -> tuple[Tensor, Tensor]:
        """Return class logits (B, P, K) and distances (B, P, 4)."""
        locations = torch.cat([level.flatten(2).mT for level in features.levels], 1)  # (B, P, C)
        with self._autocast():
            logits, log_distances = self.classify(locations), self.locate(locations)
        return logits.float(), log_distances.float().clamp(max=_MAX_LOG_DISTANCE).exp()


def _compute_cell_centers(anchors: Tensor) -> AnchorPoints:
    """Return the cell centers; torchvision centers its `anchors` on the cell corners."""
    corners = AnchorPoints.from_anchors(anchors)
    return AnchorPoints(corners.centers_xy + corners.strides[:, None] / 2, corners.strides)


def _assign_targets(
    points: AnchorPoints,
    ground_truth: PaddedGroundTruth,
    logits: Tensor,
    distances: Tensor,
    iou_power: float,
) -> tuple[Tensor, Tensor, Tensor]:
    """Return each location's label (B, P), box (B, P, 4) and class target (B, P)."""
    boxes_xyxy = ground_truth.boxes_xyxy
    valid_mask = ground_truth.labels[..., None] != BACKGROUND_LABEL
    predicted_offsets = (distances * points.strides[:, None])[:, None].unbind(-1)
    ious = torch.div(
        *compute_intersection_and_union(points.compute_side_offsets(boxes_xyxy), predicted_offsets)
    )  # (B, N, P)
    class_indices = ground_truth.labels.clamp(min=0)[..., None].expand_as(ious)
    scores = logits.sigmoid().mT.gather(1, class_indices)

    # Enlarge objects thinner than a cell, so that each contains at least one location.
    centers = (boxes_xyxy[..., :2] + boxes_xyxy[..., 2:]) / 2
    min_half_size = 0.51 * points.strides[0]
    top_left = boxes_xyxy[..., :2].minimum(centers - min_half_size)
    bottom_right = boxes_xyxy[..., 2:].maximum(centers + min_half_size)
    candidate_mask = (
        points.compute_min_side_offset(torch.cat([top_left, bottom_right], -1)) > 0
    ) & valid_mask
    alignment = (scores**_SCORE_POWER * ious**iou_power + 1e-20) * candidate_mask
    alignment = alignment * (
        alignment
        >= alignment.topk(min(_LOCATIONS_PER_OBJECT, alignment.shape[-1])).values[..., -1:]
    )

    ious = torch.where(alignment > 0, ious, -1)
    # A location that several objects select is assigned to the one with the highest IoU.
    best_ious, matched_indices = ious.max(1)
    quality = (
        alignment
        / (alignment.amax(2, keepdim=True) + 1e-30)
        * ious.amax(2, keepdim=True).clamp(min=0)
    )
    quality = quality if ground_truth.confidences is None else quality * ground_truth.confidences
    ignore_mask = points.is_inside_any_box(ground_truth.ignored_xyxy)
    labels, target_boxes = ground_truth.gather_targets(matched_indices, best_ious >= 0, ignore_mask)
    return labels, target_boxes, quality.gather(1, matched_indices[:, None])[:, 0]
