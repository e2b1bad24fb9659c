"""Faster R-CNN from torchvision's modules, with regions shared by views and few GPU syncs."""

from collections.abc import Sequence
from copy import copy
from dataclasses import dataclass, replace
from functools import partial

import torch
from torch import Tensor, nn
from torch.nn.functional import binary_cross_entropy_with_logits, cross_entropy, pad, smooth_l1_loss
from torchvision.models.detection.anchor_utils import AnchorGenerator
from torchvision.models.detection.faster_rcnn import FastRCNNPredictor, TwoMLPHead
from torchvision.models.detection.roi_heads import RoIHeads
from torchvision.models.detection.rpn import (
    RegionProposalNetwork,
    RPNHead,
    concat_box_prediction_layers,
)
from torchvision.ops import batched_nms

from divalign_cli.detectors.backbones import Backbone
from divalign_cli.detectors.base import ClassLayer, Detector, SupervisedOutput, check_finite
from divalign_cli.detectors.heads.divergence import compute_box_alignment_loss, compute_softmax_kl
from divalign_cli.detectors.heads.matching import BoxMatches, match_boxes, subsample_labels
from divalign_cli.detectors.heads.padded_ground_truth import (
    BACKGROUND_LABEL,
    IGNORE_LABEL,
    gather_boxes,
    stack_labelled_class_masks,
    stack_padded,
)
from divalign_cli.detectors.necks import Neck
from divalign_cli.detectors.ops.roi_align import RoiPooler
from divalign_cli.detectors.outputs import Features, HeadOutputs, Instances
from divalign_cli.settings import AlignSettings, ModelSettings, RcnnSettings
from divalign_cli.structures.ground_truth import GroundTruth
from divalign_cli.structures.image_batch import ceil_divide, copy_to_device

# A box is negative below the first IoU threshold, and positive from the second.
_ANCHOR_IOU_THRESHOLDS, _REGION_IOU_THRESHOLDS = (0.3, 0.7), (0.5, 0.5)
_ANCHORS_PER_IMAGE = 256
_ANCHOR_POSITIVE_FRACTION, _REGION_POSITIVE_FRACTION = 0.5, 0.25
_SMOOTH_L1_BETA = 1 / 9
# Regions per image that the RPN ignores as objects of an unlabelled class, and their probability.
_MAX_UNLABELLED_REGIONS, _MIN_UNLABELLED_PROBABILITY = 32, 0.5


@dataclass(frozen=True)
class SampledRegions:
    """The R regions sampled from each of the B images of a batch."""

    boxes_xyxy: Tensor  # (B, R, 4)
    labels: Tensor  # (B, R); a class, BACKGROUND_LABEL, or IGNORE_LABEL for padding
    matched_indices: Tensor  # (B, R); the ground-truth index, where the label is a class


class FasterRcnn(Detector[SampledRegions]):
    """Faster R-CNN (Ren et al. 2015): region proposals, then a box head on each region."""

    def __init__(
        self, backbone: Backbone, neck: Neck, settings: ModelSettings, class_count: int
    ) -> None:
        super().__init__(backbone, neck, settings)
        rcnn = settings.rcnn
        self.anchor_generator = AnchorGenerator(
            tuple(tuple(scale * stride for scale in rcnn.anchor_scales) for stride in neck.strides),
            ((0.5, 1.0, 2.0),) * len(neck.strides),
        )
        proposal_multiplier = self._initial_proposal_multiplier = self._get_proposal_multiplier()
        self.rpn = RegionProposalNetwork(
            self.anchor_generator,
            RPNHead(neck.channels, self.anchor_generator.num_anchors_per_location()[0]),
            fg_iou_thresh=_ANCHOR_IOU_THRESHOLDS[1],
            bg_iou_thresh=_ANCHOR_IOU_THRESHOLDS[0],
            batch_size_per_image=_ANCHORS_PER_IMAGE,
            positive_fraction=_ANCHOR_POSITIVE_FRACTION,
            pre_nms_top_n={
                "training": rcnn.train_candidates,
                "testing": rcnn.test_candidates * proposal_multiplier,
            },
            post_nms_top_n={
                "training": rcnn.train_proposals,
                "testing": rcnn.test_proposals * proposal_multiplier,
            },
            nms_thresh=0.7,
        )
        box_head, width = _build_box_head(backbone, neck, rcnn)
        self.roi_heads = RoIHeads(
            RoiPooler(settings.strides, rcnn.pool_size),
            box_head,
            FastRCNNPredictor(width, class_count + 1),
            fg_iou_thresh=_REGION_IOU_THRESHOLDS[1],
            bg_iou_thresh=_REGION_IOU_THRESHOLDS[0],
            batch_size_per_image=rcnn.regions,
            positive_fraction=_REGION_POSITIVE_FRACTION,
            bbox_reg_weights=None,
            score_thresh=settings.score_floor,
            nms_thresh=settings.nms_iou,
            detections_per_img=self.max_detections,
        )

    def supervise(
        self, features: Features, ground_truth: Sequence[GroundTruth]
    ) -> SupervisedOutput[SampledRegions]:
        view_count = len(features.sizes_hw) // len(ground_truth)
        boxes, anchors_per_level, objectness, deltas = self.run_rpn_head(features)
        compute_rpn_losses = partial(
            _compute_rpn_losses, torch.cat(anchors_per_level), objectness, deltas, view_count
        )
        class_masks = stack_labelled_class_masks(ground_truth)
        # With unlabelled classes, the RPN's negatives depend on the box head's outputs.
        losses = compute_rpn_losses(ground_truth) if class_masks is None else {}
        proposals, valid_mask = self._select_proposals(
            features, boxes, anchors_per_level, objectness
        )
        regions, target_deltas = self._sample_regions(
            proposals, valid_mask, [*ground_truth] * view_count
        )

        outputs = self._predict_regions(features, list(regions.boxes_xyxy))
        labels = regions.labels.flatten()
        sample_count = (labels != IGNORE_LABEL).sum().clamp(min=1)
        class_loss = cross_entropy(
            outputs.logits,
            labels - BACKGROUND_LABEL,
            ignore_index=IGNORE_LABEL - BACKGROUND_LABEL,
            label_smoothing=self.settings.label_smoothing,
            reduction="sum",
        )
        if class_masks is not None:
            log_probabilities = outputs.logits.log_softmax(-1).unflatten(0, regions.labels.shape)
            unlabelled_mask = ~class_masks.repeat(view_count, 1)[:, None]  # (V*B, 1, K)
            class_loss = (
                class_loss
                - (1 - self.settings.label_smoothing)
                * (
                    _compute_background_log_ratios(log_probabilities, unlabelled_mask)
                    * (regions.labels == BACKGROUND_LABEL)
                ).sum()
            )
            probabilities = (log_probabilities.detach()[..., 1:].exp() * unlabelled_mask).sum(-1)
            losses = compute_rpn_losses(
                _ignore_unlabelled_objects(ground_truth, regions, probabilities)
            )
        box_loss = _compute_box_loss(
            _gather_class_deltas(outputs.boxes, labels), target_deltas.flatten(0, 1), labels >= 0
        )
        losses |= {"class": class_loss / sample_count, "box": box_loss / sample_count}
        return SupervisedOutput(losses, regions, outputs)

    def divergence(
        self, features: Features, supervised: SupervisedOutput[SampledRegions], align: AlignSettings
    ) -> tuple[Tensor, Tensor]:
        """Run the box head on the corrupted view at the clean view's regions, and compare them."""
        image_count, regions = len(features.sizes_hw) // 2, supervised.locations
        labels = regions.labels[:image_count].flatten()
        clean = HeadOutputs(
            supervised.outputs.logits[: len(labels)], supervised.outputs.boxes[: len(labels)]
        )
        corrupted = self._predict_regions(
            features.slice_batch(slice(image_count, None)), list(regions.boxes_xyxy[:image_count])
        )
        valid_mask, positive_mask = labels != IGNORE_LABEL, labels >= 0
        kl = (compute_softmax_kl(clean.logits, corrupted.logits, align) * valid_mask).sum()
        box_losses = compute_box_alignment_loss(
            _gather_class_deltas(clean.boxes, labels),
            _gather_class_deltas(corrupted.boxes, labels),
            align,
        )
        # The paper sums over an image's regions; the authors' code averages over them.
        kl = kl / (image_count if align.form == "text" else valid_mask.sum().clamp(min=1))
        return kl, (box_losses * positive_mask).sum() / positive_mask.sum().clamp(min=1)

    def detect(self, features: Features) -> list[Instances]:
        boxes, anchors_per_level, objectness, deltas = self.run_rpn_head(features)
        boxes, valid_mask = self._select_proposals(features, boxes, anchors_per_level, objectness)
        proposals = list(boxes[valid_mask].split(valid_mask.sum(1).tolist()))
        outputs = self._predict_regions(features, proposals)
        check_finite(objectness, deltas, outputs.logits, outputs.boxes)
        roi_heads = copy(self.roi_heads)  # shallow copies of this detector share the module
        roi_heads.detections_per_img = self.max_detections
        detections = roi_heads.postprocess_detections(
            outputs.logits, outputs.boxes, proposals, features.sizes_hw
        )
        return [
            Instances(boxes, scores, labels - 1)
            for boxes, scores, labels in zip(*detections, strict=True)
        ]

    def class_layers(self) -> list[ClassLayer]:
        predictor = self.roi_heads.box_predictor
        return [
            ClassLayer(layer, class_offset=1)
            for layer in (predictor.cls_score, predictor.bbox_pred)
        ]

    def run_rpn_head(self, features: Features) -> tuple[Tensor, list[Tensor], Tensor, Tensor]:
        """Return boxes (B, A, 4), per-level anchors, objectness (B*A, 1) and deltas (B*A, 4)."""
        with self._autocast():
            outputs = self.rpn.head(features.levels)
        objectness, deltas = (output.float() for output in concat_box_prediction_layers(*outputs))
        anchors_per_level, batch_size = self.generate_anchors(features), len(features.sizes_hw)
        boxes = self.rpn.box_coder.decode(
            deltas.detach(), [torch.cat(anchors_per_level)] * batch_size
        )
        return boxes.view(batch_size, -1, 4), anchors_per_level, objectness, deltas

    def _get_proposal_multiplier(self) -> int:
        """Return `max_detections` in hundreds, since more detections need more proposals."""
        return ceil_divide(self.max_detections, 100)

    @torch.no_grad()
    def _select_proposals(
        self, features: Features, boxes: Tensor, anchors_per_level: list[Tensor], objectness: Tensor
    ) -> tuple[Tensor, Tensor]:
        """Return (B, R, 4) proposals by descending score, and a (B, R) mask, false for padding.

        This is torchvision's `filter_proposals`, batched over images.
        """
        rpn = self.rpn
        batch_size = len(boxes)
        max_candidates, max_proposals = (
            count * self._get_proposal_multiplier() // self._initial_proposal_multiplier
            for count in (rpn.pre_nms_top_n(), rpn.post_nms_top_n())
        )
        level_sizes = [len(anchors) for anchors in anchors_per_level]
        levels = zip(
            objectness.view(batch_size, -1).split(level_sizes, 1),
            boxes.split(level_sizes, 1),
            strict=True,
        )
        level_candidates = []
        for level, (scores, boxes) in enumerate(levels):
            scores, indices = scores.topk(min(max_candidates, scores.shape[1]))
            nms_groups = torch.arange(
                level * batch_size, (level + 1) * batch_size, device=self.device
            )
            level_candidates.append(
                (scores, gather_boxes(boxes, indices), nms_groups[:, None].expand_as(indices))
            )
        scores, boxes, nms_groups = (
            torch.cat(tensors, 1) for tensors in zip(*level_candidates, strict=True)
        )
        max_coordinates = torch.tensor(
            [[[width, height, width, height]] for height, width in features.sizes_hw],
            dtype=boxes.dtype,
        )
        boxes = boxes.clamp(min=0).minimum(copy_to_device(max_coordinates, self.device))
        keep_indices = batched_nms(
            boxes.flatten(0, 1), scores.flatten(), nms_groups.flatten(), rpn.nms_thresh
        )
        keep_mask = (boxes[..., 2:] - boxes[..., :2]).amin(-1) >= rpn.min_size
        keep_mask &= (
            torch.zeros_like(keep_mask)
            .view(-1)
            .index_fill_(0, keep_indices, True)
            .view_as(keep_mask)
        )
        max_proposals = min(max_proposals, scores.shape[1])
        indices = scores.masked_fill(~keep_mask, -torch.inf).topk(max_proposals).indices
        valid_mask = keep_mask.gather(1, indices)
        return torch.where(valid_mask[..., None], gather_boxes(boxes, indices), 0), valid_mask

    def _sample_regions(
        self, proposals: Tensor, valid_mask: Tensor, ground_truth: Sequence[GroundTruth]
    ) -> tuple[SampledRegions, Tensor]:
        """Sample regions from proposals and ground-truth boxes, with (B, R, 4) target deltas."""
        ground_truth_xyxy = stack_padded([annotations.boxes_xyxy for annotations in ground_truth])
        boxes = torch.cat([proposals, ground_truth_xyxy], 1)
        valid_mask = torch.cat(
            [valid_mask, ground_truth_xyxy[..., 2] > ground_truth_xyxy[..., 0]], 1
        )
        matches = match_boxes(
            boxes, ground_truth, _REGION_IOU_THRESHOLDS, allow_low_quality_matches=False
        )
        labels = matches.labels.masked_fill(~valid_mask, IGNORE_LABEL)
        indices, valid_mask = subsample_labels(
            labels, self.settings.rcnn.regions, _REGION_POSITIVE_FRACTION
        )
        boxes, matches = gather_boxes(boxes, indices), matches.gather_locations(indices)
        delta_weights = copy_to_device(torch.tensor(self.roi_heads.box_coder.weights), self.device)
        regions = SampledRegions(
            boxes, matches.labels.masked_fill(~valid_mask, IGNORE_LABEL), matches.matched_indices
        )
        return regions, matches.encode_deltas(boxes) * delta_weights

    def _predict_regions(self, features: Features, boxes_xyxy: list[Tensor]) -> HeadOutputs:
        return self.run_box_head(self.roi_heads.box_roi_pool(features, boxes_xyxy))

    def run_box_head(self, roi_features: Tensor) -> HeadOutputs:
        """Return the box head's outputs for (R, C, size, size) `roi_features`."""
        heads = self.roi_heads
        with self._autocast():
            if self.backbone.rest:
                roi_features = self.backbone.rest(
                    roi_features.contiguous(memory_format=torch.channels_last)
                )
            logits, deltas = heads.box_predictor(heads.box_head(roi_features))
        return HeadOutputs(logits.float(), deltas.float())


def _build_box_head(backbone: Backbone, neck: Neck, rcnn: RcnnSettings) -> tuple[nn.Module, int]:
    """Return the layers before the predictor, excluding `backbone.rest`, and their width."""
    if backbone.rest:
        return nn.Sequential(nn.AdaptiveAvgPool2d(1), nn.Flatten()), backbone.box_head_channels
    return TwoMLPHead(neck.channels * rcnn.pool_size**2, rcnn.head_width), rcnn.head_width


def _compute_background_log_ratios(log_probabilities: Tensor, unlabelled_mask: Tensor) -> Tensor:
    """Return the (B, R) values of log P(background or unlabelled class) - log P(background).

    Subtracting this from a background region's cross-entropy gives the marginal likelihood of what
    its annotations state. Masking the logits instead would still raise the background's logit on
    unlabelled objects. `log_probabilities` is (B, R, K + 1), and `unlabelled_mask` (B, 1, K).
    """
    background_mask = pad(unlabelled_mask, (1, 0), value=True)
    merged = log_probabilities.masked_fill(~background_mask, -torch.inf).logsumexp(-1)
    return merged - log_probabilities[..., 0]


def _ignore_unlabelled_objects(
    ground_truth: Sequence[GroundTruth], regions: SampledRegions, probabilities: Tensor
) -> list[GroundTruth]:
    """Add the first view's regions that probably hold an unlabelled class to `ignored_xyxy`.

    Objectness has no class to mask. `probabilities` is (V*B, R), of any unlabelled class.
    """
    probabilities, indices = (probabilities * (regions.labels == BACKGROUND_LABEL)).topk(
        min(_MAX_UNLABELLED_REGIONS, probabilities.shape[1])
    )
    is_object = probabilities > _MIN_UNLABELLED_PROBABILITY
    boxes_xyxy = gather_boxes(regions.boxes_xyxy, indices) * is_object[..., None]
    return [
        replace(annotations, ignored_xyxy=torch.cat([annotations.ignored_xyxy, image_boxes]))
        for annotations, image_boxes in zip(ground_truth, boxes_xyxy, strict=False)
    ]


def _compute_rpn_losses(
    anchors: Tensor,
    objectness: Tensor,
    deltas: Tensor,
    view_count: int,
    ground_truth: Sequence[GroundTruth],
) -> dict[str, Tensor]:
    """Compute the RPN losses: match the (A, 4) anchors once, then sample them for each view."""
    matches = match_boxes(
        anchors, ground_truth, _ANCHOR_IOU_THRESHOLDS, allow_low_quality_matches=True
    )
    matches = BoxMatches(*(torch.cat([tensor] * view_count) for tensor in matches))
    indices, valid_mask = subsample_labels(
        matches.labels, _ANCHORS_PER_IMAGE, _ANCHOR_POSITIVE_FRACTION
    )
    matches, sample_count = matches.gather_locations(indices), valid_mask.sum().clamp(min=1)
    positive_mask = (matches.labels >= 0) & valid_mask
    logits = objectness.view(len(indices), -1).gather(1, indices)
    deltas = gather_boxes(deltas.view(len(indices), -1, 4), indices)
    objectness_loss = binary_cross_entropy_with_logits(
        logits, positive_mask.float(), valid_mask.float(), reduction="sum"
    )
    proposal_loss = _compute_box_loss(
        deltas, matches.encode_deltas(anchors[indices]), positive_mask
    )
    return {"objectness": objectness_loss / sample_count, "proposal": proposal_loss / sample_count}


def _compute_box_loss(deltas: Tensor, target_deltas: Tensor, positive_mask: Tensor) -> Tensor:
    errors = smooth_l1_loss(deltas, target_deltas, beta=_SMOOTH_L1_BETA, reduction="none")
    return (errors.sum(-1) * positive_mask).sum()


def _gather_class_deltas(deltas: Tensor, labels: Tensor) -> Tensor:
    """Select the 4 deltas of each region's label from its (K + 1) * 4, background first."""
    class_indices = (labels - BACKGROUND_LABEL).clamp(min=0)[:, None]
    return gather_boxes(deltas.unflatten(1, (-1, 4)), class_indices)[:, 0]
