"""Match anchors or proposals to ground-truth boxes, and sample positives and negatives.

These are batched versions of torchvision's `Matcher` and `BalancedPositiveNegativeSampler`. Those
process one image at a time and use boolean indexing, which causes many host-device
synchronizations per image. These functions cause none.
"""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor
from torchvision.models.detection._utils import encode_boxes
from torchvision.ops import box_area

from divalign_cli.detectors.heads.padded_ground_truth import (
    BACKGROUND_LABEL,
    PaddedGroundTruth,
    gather_boxes,
)
from divalign_cli.structures.ground_truth import GroundTruth


class BoxMatches(NamedTuple):
    """The training targets of P boxes in each of B images."""

    labels: Tensor  # (B, P); a class, BACKGROUND_LABEL or IGNORE_LABEL
    matched_indices: Tensor  # (B, P); the ground-truth index, where the label is a class
    boxes_xyxy: Tensor  # (B, P, 4); the matched ground-truth box

    def gather_locations(self, indices: Tensor) -> BoxMatches:
        labels = self.labels.gather(1, indices)
        matched_indices = self.matched_indices.gather(1, indices)
        return BoxMatches(labels, matched_indices, gather_boxes(self.boxes_xyxy, indices))

    def encode_deltas(self, boxes_xyxy: Tensor) -> Tensor:
        """Return (B, P, 4) offsets and log scales from `boxes_xyxy` to their matches, else 0."""
        boxes_xyxy = boxes_xyxy.expand_as(self.boxes_xyxy).flatten(0, 1)
        deltas = encode_boxes(self.boxes_xyxy.flatten(0, 1), boxes_xyxy, boxes_xyxy.new_ones(4))
        return torch.where(self.labels[..., None] >= 0, deltas.view_as(self.boxes_xyxy), 0)


def match_boxes(
    boxes_xyxy: Tensor,
    ground_truth: Sequence[GroundTruth],
    iou_thresholds: tuple[float, float],
    *,
    allow_low_quality_matches: bool,
) -> BoxMatches:
    """Match `boxes_xyxy`, (B, P, 4) or (P, 4) shared by all images, to `ground_truth`.

    A box whose best IoU is at least `iou_thresholds[1]` is positive. Below `iou_thresholds[0]` it
    is background, unless more than half of it lies in an ignored region. With
    `allow_low_quality_matches`, the highest-IoU box of each object is also positive.
    """
    boxes_xyxy, chunk_matches = boxes_xyxy.expand(len(ground_truth), -1, -1), []
    for chunk in PaddedGroundTruth.iter_chunks(ground_truth, boxes_xyxy.shape[1]):
        boxes = boxes_xyxy[chunk.batch_slice]
        areas, intersection = box_area(boxes), _compute_intersection_areas(chunk.boxes_xyxy, boxes)
        union = box_area(chunk.boxes_xyxy)[..., None] + areas[:, None] - intersection
        ious = intersection / union.clamp(min=1e-9)  # (B, N, P)
        best_ious, matched_indices = ious.max(1)
        positive_mask = best_ious >= iou_thresholds[1]
        if allow_low_quality_matches:
            positive_mask |= (ious >= ious.amax(2, keepdim=True).clamp(min=1e-9)).any(1)
        ignore_mask = (best_ious >= iou_thresholds[0]) | (
            _compute_intersection_areas(chunk.ignored_xyxy, boxes).amax(1) > areas / 2
        )
        labels, target_boxes = chunk.gather_targets(matched_indices, positive_mask, ignore_mask)
        chunk_matches.append((labels, matched_indices, target_boxes))
    return BoxMatches(*map(torch.cat, zip(*chunk_matches, strict=True)))


def subsample_labels(
    labels: Tensor, sample_count: int, positive_fraction: float
) -> tuple[Tensor, Tensor]:
    """Sample up to `sample_count` of each image's P `labels`.

    At most `positive_fraction` of `sample_count` are positive, and the others are background.
    Return (B, R) indices, and a mask that is false for padding in images with too few candidates.
    """
    priorities, max_positives = _sample_priorities(labels), int(sample_count * positive_fraction)
    positive_priorities, indices = (priorities * (labels >= 0)).topk(
        min(max_positives, labels.shape[1])
    )
    sort_keys = (priorities * (labels == BACKGROUND_LABEL)).scatter_add_(
        1, indices, 2 * positive_priorities.sign()
    )
    sort_keys, indices = sort_keys.topk(min(sample_count, labels.shape[1]))
    return indices, sort_keys > 0


def _sample_priorities(labels: Tensor) -> Tensor:
    """Return uniform random priorities in (0, 1]. The highest ones are sampled."""
    return 1 - torch.rand(labels.shape, device=labels.device)


def _compute_intersection_areas(ground_truth_xyxy: Tensor, candidates_xyxy: Tensor) -> Tensor:
    """Return the (B, N, P) intersection areas of (B, N, 4) and (B, P, 4) boxes.

    Each coordinate is processed as a contiguous array, which vectorizes on a CPU.
    """
    targets = ground_truth_xyxy[..., None].unbind(2)
    candidates = candidates_xyxy.mT.contiguous()[:, None].unbind(2)
    width, height = (
        (
            targets[axis + 2].minimum(candidates[axis + 2])
            - targets[axis].maximum(candidates[axis])
        ).clamp_(min=0)
        for axis in range(2)
    )
    return width.mul_(height)
