"""The base of dense heads: a grid of locations, with an independent sigmoid per class."""

from abc import abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor, distributed, nn
from torch.nn.utils.rnn import pad_sequence
from torchvision.ops import batched_nms, box_area, clip_boxes_to_image, sigmoid_focal_loss

from divalign_cli.detectors.backbones import Backbone
from divalign_cli.detectors.base import Detector, SupervisedOutput, check_finite
from divalign_cli.detectors.heads.divergence import compute_bernoulli_kl, compute_box_alignment_loss
from divalign_cli.detectors.heads.padded_ground_truth import (
    IGNORE_LABEL,
    gather_boxes,
    stack_labelled_class_masks,
)
from divalign_cli.detectors.necks import Neck
from divalign_cli.detectors.outputs import Features, Instances
from divalign_cli.settings import AlignSettings, ModelSettings
from divalign_cli.structures.ground_truth import GroundTruth

_CANDIDATES_PER_LEVEL = 1000


@dataclass(frozen=True)
class GridLocations:
    """The positive locations of a dense head's training targets, and their normalizers."""

    positive_mask: Tensor  # (B, P) bool
    positive_count: Tensor  # normalized by `compute_loss_normalizer`
    # (B, P, 4). Box outputs divided by this are approximately in units of the object's size.
    box_normalizer: Tensor | float
    ground_truth: Sequence[GroundTruth]


def compute_loss_normalizer(local_count: Tensor) -> Tensor:
    """Return `local_count` summed over ranks, clamped to at least 1, divided by the world size.

    DDP averages gradients, so a summed loss divided by this has the gradient of a single process
    with the global batch.
    """
    total, world_size = local_count.float(), 1
    if distributed.is_available() and distributed.is_initialized():
        distributed.all_reduce(total := total.clone())
        world_size = distributed.get_world_size()
    return total.clamp(min=1) / world_size


def mask_unlabelled_classes(values: Tensor, ground_truth: Sequence[GroundTruth]) -> Tensor:
    """Zero the (..., B, P, K) `values` of the classes that are not annotated in each image."""
    class_masks = stack_labelled_class_masks(ground_truth)
    return values if class_masks is None else values * class_masks[:, None]


class Dense(Detector[GridLocations]):
    """A one-stage detector, which predicts class scores and a box at each location of a grid."""

    refiner: nn.Module | None

    def __init__(self, backbone: Backbone, neck: Neck, settings: ModelSettings) -> None:
        super().__init__(backbone, neck, settings)
        self.refiner = None

    def divergence(
        self, features: Features, supervised: SupervisedOutput[GridLocations], align: AlignSettings
    ) -> tuple[Tensor, Tensor]:
        """Compute DivAlign's class and box terms, adapted to dense heads (not from the paper).

        The class KL at each location and class is weighted by the larger of the two views'
        probabilities, so that background and padding cannot dominate the focal loss. The box term
        covers positive locations, relative to the object's size. Both are divided by the number of
        positive locations.
        """
        locations = supervised.locations
        clean, corrupted = supervised.outputs.logits
        max_probabilities = torch.maximum(clean, corrupted).detach().sigmoid()
        kl_weights = mask_unlabelled_classes(max_probabilities, locations.ground_truth)
        kl = (compute_bernoulli_kl(clean, corrupted, align) * kl_weights).sum()
        clean, corrupted = supervised.outputs.boxes / locations.box_normalizer
        box_loss = (
            compute_box_alignment_loss(clean, corrupted, align) * locations.positive_mask
        ).sum()
        return kl / locations.positive_count, box_loss / locations.positive_count

    def detect(self, features: Features) -> list[Instances]:
        candidates = self.select_top_candidates(features)
        check_finite(*candidates[:2])  # `topk` ranks NaN highest, so any NaN is selected
        detections = [
            self._apply_nms(*inputs) for inputs in zip(*candidates, features.sizes_hw, strict=True)
        ]
        if not self.refiner:
            return detections
        boxes = pad_sequence([instances.boxes_xyxy for instances in detections], batch_first=True)
        scores = pad_sequence([instances.scores for instances in detections], batch_first=True)
        boxes, scores = self.refine_boxes(features, boxes, scores)
        check_finite(boxes, scores)
        for index, size_hw in enumerate(features.sizes_hw):
            # Repeat NMS, since refinement often makes two boxes of one object overlap.
            order = scores[index, : len(detections[index].scores)].argsort(descending=True)
            labels = detections[index].labels[order]
            detections[index] = self._apply_nms(
                boxes[index, order], scores[index, order], labels, size_hw
            )
        return detections

    def refine_boxes(
        self, features: Features, boxes: Tensor, scores: Tensor
    ) -> tuple[Tensor, Tensor]:
        """Return the refined (B, N, 4) boxes, and the (B, N) `scores` times their predicted IoU."""
        assert self.refiner
        with self._autocast():
            boxes, logits = self.refiner(features.levels[0], boxes)[-1]
        return boxes, scores * logits.sigmoid()

    def select_top_candidates(self, features: Features) -> tuple[Tensor, Tensor, Tensor]:
        """Return boxes (B, N, 4), scores (B, N) and labels (B, N): each level's top-k, sorted."""
        anchors_per_level = self.generate_anchors(features)
        all_scores, all_boxes = self.scored_boxes(features, torch.cat(anchors_per_level))
        return self.select_level_top_k(all_scores, all_boxes, anchors_per_level)

    def select_level_top_k(
        self, all_scores: Tensor, all_boxes: Tensor, anchors_per_level: list[Tensor]
    ) -> tuple[Tensor, Tensor, Tensor]:
        """Compute `select_top_candidates` from the outputs of `scored_boxes`."""
        class_count = all_scores.shape[-1]
        all_scores = all_scores.flatten(1)  # (B, P*K)
        top_indices, start = [], 0
        max_candidates = max(_CANDIDATES_PER_LEVEL, 10 * self.max_detections)
        for anchors in anchors_per_level:
            size = anchors.shape[0] * class_count
            level_scores = all_scores.narrow(1, start, size)
            top_indices.append(
                level_scores.topk(torch.sym_min(max_candidates, size), sorted=False).indices + start
            )
            start += size
        indices = torch.cat(top_indices, dim=1)
        scores, order = all_scores.gather(1, indices).sort(descending=True)
        indices = indices.gather(1, order)
        return gather_boxes(all_boxes, indices // class_count), scores, indices % class_count

    def _apply_nms(
        self, boxes: Tensor, scores: Tensor, labels: Tensor, size_hw: tuple[int, int]
    ) -> Instances:
        """Apply per-class NMS to candidates that are sorted by descending score.

        A box is never suppressed by a lower-scoring one, so NMS runs on a prefix of the candidates,
        whose length doubles until `max_detections` boxes remain or all candidates are included.
        """
        boxes = clip_boxes_to_image(boxes, size_hw)
        # Locations in the padding give boxes that clipping leaves empty.
        valid_indices = ((scores > self.settings.score_floor) & (box_area(boxes) > 0)).nonzero()[
            :, 0
        ]
        prefix_length = 4 * self.max_detections
        while True:
            indices = valid_indices[:prefix_length]
            keep_indices = batched_nms(
                boxes[indices], scores[indices], labels[indices], self.settings.nms_iou
            )
            if len(keep_indices) >= self.max_detections or prefix_length >= len(valid_indices):
                indices = indices[keep_indices[: self.max_detections]]
                return Instances(boxes[indices], scores[indices], labels[indices])
            prefix_length *= 2

    @abstractmethod
    def scored_boxes(self, features: Features, anchors: Tensor) -> tuple[Tensor, Tensor]:
        """Predict scores (B, P, K) and boxes (B, P, 4) at the (P, 4) `anchors`."""

    def _compute_focal_loss(
        self, logits: Tensor, labels: Tensor, ground_truth: Sequence[GroundTruth]
    ) -> Tensor:
        """Return the (B,) summed focal losses of `logits` (V, B, P, K) against `labels` (B, P)."""
        targets = self._build_class_targets(labels, logits.shape[-1])
        losses = sigmoid_focal_loss(logits, targets.expand_as(logits))
        losses = mask_unlabelled_classes(losses, ground_truth)
        return (losses.sum((0, 3)) * (labels != IGNORE_LABEL)).sum(1)

    def _build_class_targets(self, labels: Tensor, class_count: int) -> Tensor:
        """Return (B, P, K) one-hot targets for `labels` (B, P), with label smoothing."""
        targets = (labels[..., None] == torch.arange(class_count, device=self.device)).float()
        if smoothing := self.settings.label_smoothing:
            # Smooth only positives: nonzero targets on all background locations would dominate.
            targets = targets.lerp((labels[..., None] >= 0) / max(class_count, 2), smoothing)
        return targets
