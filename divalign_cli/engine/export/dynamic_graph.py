"""The network after the resize, for one image of any size, in a form that `torch.export` traces."""

import torch
from torch import Tensor, nn
from torch.nn.functional import pad

from divalign_cli.detectors import Detector
from divalign_cli.detectors.heads.dense import Dense
from divalign_cli.detectors.heads.faster_rcnn import FasterRcnn
from divalign_cli.detectors.heads.mask_rcnn import MaskRcnn
from divalign_cli.detectors.outputs import Features, Instances
from divalign_cli.engine.export.nms import (
    apply_batched_nms,
    clip_boxes_to_extent,
    compute_min_box_sides,
)
from divalign_cli.engine.export.roi_heads import predict_roi_candidates, predict_roi_masks
from divalign_cli.engine.inference.agnostic_nms import get_agnostic_nms_iou
from divalign_cli.errors import InputError
from divalign_cli.structures.image_batch import ImageBatch, compute_padded_hw

_MAX_NMS_OUTPUT = 2**20  # ONNX's NMS has no value for "unlimited"


class DynamicShapeNetwork(nn.Module):
    """A detector with NMS and score thresholds, as one traceable module that returns raw scores."""

    def __init__(self, detector: Detector) -> None:
        super().__init__()
        if not isinstance(detector, Dense | FasterRcnn):
            raise InputError(
                f"Only dense and R-CNN detectors can be exported, not {type(detector).__name__}."
            )
        self.detector = detector

    def forward(
        self,
        resized_image: Tensor,
        image_extent: Tensor,
        scale_factors: Tensor,
        thresholds: Tensor,
        is_class_aware: Tensor,
        uncapped_score: Tensor,
    ) -> tuple[Tensor, ...]:
        """Return boxes (N, 4), scores (N,), labels (N,) and, for Mask R-CNN, masks (N, M, M).

        The first three arguments are the outputs of `build_resize_graph`: the uint8 (H, W, 3)
        image, its (W, H, W, H), and the (4,) factors that scale boxes back to the original image.
        `thresholds` (K,) holds each class's minimum raw score. `is_class_aware` (1,) is 0 for
        class-agnostic NMS, and otherwise 1, with which the last NMS step removes nothing.
        Raw scores from `uncapped_score` (1,) up are exempt from `max_detections`.
        """
        detector = self.detector
        features = extract_traceable_features(detector, resized_image.permute(2, 0, 1)[None])
        if isinstance(detector, FasterRcnn):
            instances, valid_mask = predict_roi_candidates(detector, features, image_extent)
        else:
            instances, valid_mask = _select_dense_candidates(
                detector, features, image_extent, uncapped_score
            )
        # A box cannot suppress a higher-scoring one, so those below every threshold can skip NMS.
        valid_mask = valid_mask & (instances.scores >= thresholds.amin(0))
        nms_iou, max_detections = detector.settings.nms_iou, detector.max_detections
        keep_indices = apply_batched_nms(
            instances.boxes_xyxy,
            instances.scores,
            instances.labels,
            valid_mask,
            nms_iou,
            _MAX_NMS_OUTPUT,
        )
        is_within_limit = torch.arange(keep_indices.shape[0]) < max_detections
        is_uncapped = instances.scores[keep_indices] >= uncapped_score
        keep_indices = keep_indices[(is_within_limit | is_uncapped).nonzero()[:, 0]]
        if isinstance(detector, Dense) and detector.refiner:
            # Append a padding row, because runtimes handle zero-length layer inputs inconsistently.
            refiner_inputs = (
                pad(instances.boxes_xyxy[keep_indices], (0, 0, 0, 1)),
                pad(instances.scores[keep_indices], (0, 1)),
            )
            boxes_xyxy, scores = detector.refine_boxes(
                features, refiner_inputs[0][None], refiner_inputs[1][None]
            )
            boxes_xyxy = clip_boxes_to_extent(boxes_xyxy[0], image_extent)
            instances = Instances(
                boxes_xyxy, scores[0], pad(instances.labels[keep_indices], (0, 1))
            )
            # Refinement lowers scores, so a box beyond the limit may no longer be exempt from it.
            is_within_limit = torch.arange(boxes_xyxy.shape[0]) < max_detections
            is_uncapped = instances.scores >= uncapped_score
            valid_mask = (compute_min_box_sides(boxes_xyxy) > 0) & (is_within_limit | is_uncapped)
            keep_indices = apply_batched_nms(
                boxes_xyxy, instances.scores, instances.labels, valid_mask, nms_iou, _MAX_NMS_OUTPUT
            )
        is_candidate = pad(torch.ones_like(instances.scores[keep_indices]), (0, 1)) > 0
        keep_indices = pad(keep_indices, (0, 1))  # NMS needs at least one row
        keep_indices = keep_indices[
            apply_batched_nms(
                instances.boxes_xyxy[keep_indices],
                instances.scores[keep_indices],
                instances.labels[keep_indices] * is_class_aware,
                is_candidate,
                get_agnostic_nms_iou(nms_iou),
                _MAX_NMS_OUTPUT,
            )
        ]
        keep_indices = keep_indices[
            (
                instances.scores[keep_indices] >= thresholds[instances.labels[keep_indices]]
            ).nonzero()[:, 0]
        ]

        boxes_xyxy, labels = instances.boxes_xyxy[keep_indices], instances.labels[keep_indices]
        outputs = boxes_xyxy * scale_factors, instances.scores[keep_indices], labels
        if isinstance(detector, MaskRcnn):
            return *outputs, predict_roi_masks(detector, features, boxes_xyxy, labels)
        return outputs


def _select_dense_candidates(
    detector: Dense, features: Features, image_extent: Tensor, uncapped_score: Tensor
) -> tuple[Instances, Tensor]:
    """Return each level's top-k and all candidates from `uncapped_score` up, and a valid mask."""
    anchors_per_level = detector.generate_anchors(features)
    all_scores, all_boxes = detector.scored_boxes(features, torch.cat(anchors_per_level))
    top_boxes, top_scores, top_labels = (
        tensor[0]
        for tensor in detector.select_level_top_k(all_scores, all_boxes, anchors_per_level)
    )
    class_count, flat_scores = all_scores.shape[2], all_scores.flatten()
    indices = (flat_scores >= uncapped_score).nonzero()[:, 0]
    instances = Instances(
        clip_boxes_to_extent(
            torch.cat([all_boxes[0][indices // class_count], top_boxes]), image_extent
        ),
        torch.cat([flat_scores[indices], top_scores]),
        torch.cat([indices % class_count, top_labels]),
    )
    is_unique = torch.cat([indices >= 0, top_scores < uncapped_score])
    return instances, is_unique & (compute_min_box_sides(instances.boxes_xyxy) > 0)


def extract_traceable_features(detector: Detector, image: Tensor) -> Features:
    """Compute `detector.features` for one unpadded (1, 3, H, W) `image`, using traceable ops."""
    size_hw = image.shape[2], image.shape[3]
    stages = detector.backbone.forward_for_export(
        ImageBatch(image, [size_hw]), compute_padded_hw(*size_hw)
    )
    return Features(stages, detector.neck(stages), [size_hw])
