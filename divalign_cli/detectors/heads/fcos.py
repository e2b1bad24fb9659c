"""FCOS: torchvision's head, with one target assignment for all views of an image."""

import math
from collections.abc import Sequence

import torch
from torch import Tensor, nn
from torch.nn.functional import binary_cross_entropy_with_logits
from torchvision.models.detection.fcos import FCOSHead

from divalign_cli.detectors.backbones import Backbone
from divalign_cli.detectors.base import ClassLayer, SupervisedOutput
from divalign_cli.detectors.heads.anchor_points import (
    AnchorPoints,
    build_point_anchor_generator,
    compute_giou_loss,
)
from divalign_cli.detectors.heads.dense import Dense, GridLocations, compute_loss_normalizer
from divalign_cli.detectors.heads.padded_ground_truth import PaddedGroundTruth
from divalign_cli.detectors.necks import Neck
from divalign_cli.detectors.ops.group_norm import GroupNorm
from divalign_cli.detectors.ops.layer_replacement import replace_layers
from divalign_cli.detectors.outputs import Features, HeadOutputs
from divalign_cli.settings import ModelSettings
from divalign_cli.structures.ground_truth import GroundTruth


class Fcos(Dense):
    """FCOS (Tian et al. 2019): an anchor-free dense detector with a centerness branch."""

    def __init__(
        self, backbone: Backbone, neck: Neck, settings: ModelSettings, class_count: int
    ) -> None:
        super().__init__(backbone, neck, settings)
        self.anchor_generator = build_point_anchor_generator(neck.strides)
        self.head = FCOSHead(neck.channels, 1, class_count, settings.fcos.tower_convs)
        # At least two channels per group: one channel on a 1x1 level has zero variance.
        group_count = math.gcd(32, neck.channels // 2)
        norms = [layer for layer in self.head.modules() if isinstance(layer, nn.GroupNorm)]
        replace_layers(self.head, {norm: GroupNorm(group_count, neck.channels) for norm in norms})
        # Distances pass through a ReLU. With the stock bias of 0, half start with zero gradient.
        nn.init.constant_(self.head.regression_head.bbox_reg.bias, settings.fcos.level_reach / 3)

    def supervise(
        self, features: Features, ground_truth: Sequence[GroundTruth]
    ) -> SupervisedOutput[GridLocations]:
        points = AnchorPoints.from_anchors(torch.cat(self.generate_anchors(features)))
        chunks = PaddedGroundTruth.iter_chunks(ground_truth, len(points.strides))
        assignments = [self._assign_targets(points, chunk) for chunk in chunks]
        labels, boxes_xyxy = map(torch.cat, zip(*assignments, strict=True))
        positive_mask = labels >= 0  # (B, P)
        target_distances = torch.where(
            positive_mask[..., None], points.encode_distances(boxes_xyxy), 1
        )
        min_distances = target_distances[..., :2].minimum(target_distances[..., 2:])
        max_distances = target_distances[..., :2].maximum(target_distances[..., 2:])

        logits, distances, centerness = (
            output.unflatten(0, (-1, len(ground_truth))) for output in self._run_head(features)
        )  # (V, B, P, ...)
        view_count, positive_count = len(logits), compute_loss_normalizer(positive_mask.sum())
        target_centerness = (
            (min_distances / max_distances).prod(-1).sqrt().expand(view_count, -1, -1)
        )
        losses = {
            "class": self._compute_focal_loss(logits, labels, ground_truth).sum()
            * self.settings.fcos.class_weight,
            "box": (compute_giou_loss(distances, target_distances) * positive_mask).sum(),
            "centerness": binary_cross_entropy_with_logits(
                centerness[..., 0], target_centerness, positive_mask.float(), reduction="sum"
            ),
        }
        return SupervisedOutput(
            {name: total / (view_count * positive_count) for name, total in losses.items()},
            GridLocations(
                positive_mask,
                positive_count,
                (min_distances + max_distances).repeat(1, 1, 2),
                ground_truth,
            ),
            HeadOutputs(logits, distances),
        )

    def scored_boxes(self, features: Features, anchors: Tensor) -> tuple[Tensor, Tensor]:
        logits, distances, centerness = self._run_head(features)
        scores = (logits.sigmoid() * centerness.sigmoid()).sqrt()
        return scores, AnchorPoints.from_anchors(anchors).decode_boxes(distances)

    def class_layers(self) -> list[ClassLayer]:
        return [ClassLayer(self.head.classification_head.cls_logits)]

    def _run_head(self, features: Features) -> list[Tensor]:
        """Return class logits (B, P, K), distances (B, P, 4) and centerness logits (B, P, 1)."""
        with self._autocast():
            outputs = self.head(features.levels)
        return [outputs[key].float() for key in ("cls_logits", "bbox_regression", "bbox_ctrness")]

    def _assign_targets(
        self, points: AnchorPoints, ground_truth: PaddedGroundTruth
    ) -> tuple[Tensor, Tensor]:
        """Return labels (B, P) and boxes (B, P, 4) of each point's smallest candidate object."""
        fcos, strides = self.settings.fcos, points.strides
        upper_bounds = strides * fcos.level_reach
        lower_bounds = torch.where(strides == self.neck.strides[0], 0, upper_bounds / 2)
        upper_bounds = torch.where(strides == self.neck.strides[-1], torch.inf, upper_bounds)
        # Each offset is (B, N, P).
        left, top, right, bottom = points.compute_side_offsets(ground_truth.boxes_xyxy)
        max_offsets = left.maximum(right).maximum(top.maximum(bottom))
        center_distances = (left - right).abs().maximum((top - bottom).abs()) / 2
        candidate_mask = (points.compute_min_side_offset(ground_truth.boxes_xyxy) > 0) & (
            center_distances < fcos.center_radius * strides
        )
        candidate_mask &= (max_offsets > lower_bounds) & (max_offsets < upper_bounds)
        areas = (ground_truth.boxes_xyxy[..., 2:] - ground_truth.boxes_xyxy[..., :2]).prod(
            -1, keepdim=True
        )
        min_areas, matched_indices = torch.where(candidate_mask, areas, torch.inf).min(1)
        return ground_truth.gather_targets(
            matched_indices,
            min_areas.isfinite(),
            points.is_inside_any_box(ground_truth.ignored_xyxy),
        )
