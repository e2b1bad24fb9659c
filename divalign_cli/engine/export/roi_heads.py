"""Traceable single-image versions of the R-CNN steps for which torchvision loops over sizes."""

import torch
from torch import Tensor
from torch.nn.functional import pad
from torchvision.ops import MultiScaleRoIAlign

from divalign_cli.detectors.heads.faster_rcnn import FasterRcnn
from divalign_cli.detectors.heads.mask_rcnn import MaskRcnn
from divalign_cli.detectors.outputs import Features, Instances
from divalign_cli.engine.export.nms import (
    apply_batched_nms,
    clip_boxes_to_extent,
    compute_min_box_sides,
)

_MIN_BOX_SIDE = 1e-2  # as in `RoIHeads.postprocess_detections`


def predict_roi_candidates(
    detector: FasterRcnn, features: Features, image_extent: Tensor
) -> tuple[Instances, Tensor]:
    """Return one candidate per proposal and class (R * K), and the mask of the valid ones."""
    proposals, is_real_proposal = _generate_proposals(detector, features, image_extent)
    heads = detector.roi_heads
    head_outputs = detector.run_box_head(
        _pool_regions(heads.box_roi_pool.align, features, proposals)
    )
    boxes_xyxy = clip_boxes_to_extent(
        heads.box_coder.decode(head_outputs.boxes, [proposals])[:, 1:].flatten(0, 1), image_extent
    )
    scores = head_outputs.logits.softmax(-1)[:, 1:]  # (R, K)
    labels = torch.arange(scores.shape[1]).expand_as(scores).flatten()
    valid_mask = is_real_proposal[:, None].expand_as(scores).flatten()
    valid_mask = valid_mask & (compute_min_box_sides(boxes_xyxy) >= _MIN_BOX_SIDE)
    return Instances(boxes_xyxy, scores.flatten(), labels), valid_mask


def predict_roi_masks(
    detector: MaskRcnn, features: Features, boxes_xyxy: Tensor, labels: Tensor
) -> Tensor:
    """Return the (N, M, M) mask probabilities of N detections."""
    # Append a padding row, because runtimes handle zero-length layer inputs inconsistently.
    pooled = _pool_regions(detector.mask_pool.align, features, pad(boxes_xyxy, (0, 0, 0, 1)))
    rows = torch.arange(labels.shape[0])
    return detector.mask_head(pooled)[rows, labels + 1].sigmoid()


def _generate_proposals(
    detector: FasterRcnn, features: Features, image_extent: Tensor
) -> tuple[Tensor, Tensor]:
    """Compute torchvision's `filter_proposals`, padded to a fixed count R.

    Returns the (R, 4) boxes and an (R,) mask that is False for padding.
    """
    rpn = detector.rpn
    boxes_xyxy, anchors_by_level, objectness, _ = detector.run_rpn_head(features)
    top_indices_by_level, start = [], 0
    for anchors in anchors_by_level:
        anchor_count = anchors.shape[0]
        level_objectness = objectness[:, 0].narrow(0, start, anchor_count)
        top_indices_by_level.append(
            level_objectness.topk(torch.sym_min(rpn.pre_nms_top_n(), anchor_count)).indices + start
        )
        start += anchor_count
    level_indices = torch.cat(
        [
            torch.full_like(indices, level_index)
            for level_index, indices in enumerate(top_indices_by_level)
        ]
    )
    top_indices, max_proposals = torch.cat(top_indices_by_level), rpn.post_nms_top_n()
    boxes_xyxy = clip_boxes_to_extent(boxes_xyxy[0][top_indices], image_extent)
    scores = objectness[:, 0][top_indices].sigmoid()
    valid_mask = compute_min_box_sides(boxes_xyxy) >= rpn.min_size
    keep_indices = apply_batched_nms(
        boxes_xyxy, scores, level_indices, valid_mask, rpn.nms_thresh, max_proposals
    )
    keep_indices = pad(keep_indices, (0, max_proposals), value=-1)[torch.arange(max_proposals)]
    return boxes_xyxy[keep_indices.clamp(min=0)], keep_indices >= 0


def _pool_regions(align: MultiScaleRoIAlign, features: Features, boxes_xyxy: Tensor) -> Tensor:
    """Return (R, C, H, W) RoIAlign features, each from the pyramid level for its box's size."""
    level_indices, rois = align.map_levels([boxes_xyxy]), pad(boxes_xyxy, (1, 0))
    roi_indices_by_level = [
        (level_indices == level).nonzero()[:, 0] for level in range(len(align.scales))
    ]
    pooled = [
        torch.ops.torchvision.roi_align(
            level, rois[roi_indices], scale, *align.output_size, align.sampling_ratio, False
        )
        for level, roi_indices, scale in zip(
            features.levels, roi_indices_by_level, align.scales, strict=False
        )
    ]
    level_order = torch.cat(roi_indices_by_level)
    inverse_order = torch.zeros_like(level_indices).scatter(
        0, level_order, torch.arange(level_order.shape[0])
    )
    return torch.cat(pooled)[inverse_order]
