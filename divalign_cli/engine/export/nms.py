"""Traceable non-maximum suppression. torchvision's `batched_nms` branches on the box count."""

from typing import Any

import torch
from torch import Tensor
from torchvision.ops import nms

from divalign_cli.engine.export import resize_graph

op: Any = resize_graph.op  # its type annotations omit the Python scalars and lists it accepts
_INVALID_SCORE = -1.0


def clip_boxes_to_extent(boxes_xyxy: Tensor, image_extent: Tensor) -> Tensor:
    """Clip (N, 4) boxes to an image whose `image_extent` is (W, H, W, H)."""
    return boxes_xyxy.clamp(min=0).minimum(image_extent)


def compute_min_box_sides(boxes_xyxy: Tensor) -> Tensor:
    return (boxes_xyxy[:, 2:] - boxes_xyxy[:, :2]).amin(1)


def apply_batched_nms(
    boxes_xyxy: Tensor,
    scores: Tensor,
    group_ids: Tensor,
    valid_mask: Tensor,
    iou_threshold: float,
    max_output_boxes: int,
) -> Tensor:
    """Return the indices that NMS keeps within each of `group_ids`, by descending score.

    Only boxes in `valid_mask` take part, and at most `max_output_boxes` indices are returned.
    """
    offset_boxes = boxes_xyxy + group_ids[:, None] * (boxes_xyxy.amax((0, 1)) + 1)
    return _run_nms(
        offset_boxes,
        torch.where(valid_mask, scores, _INVALID_SCORE),
        iou_threshold,
        max_output_boxes,
    )


@torch.library.custom_op("divalign::nms", mutates_args=())
def _run_nms(
    boxes_xyxy: Tensor, scores: Tensor, iou_threshold: float, max_output_boxes: int
) -> Tensor:
    keep_indices = nms(boxes_xyxy, scores, iou_threshold)
    return keep_indices[scores[keep_indices] > _INVALID_SCORE][:max_output_boxes]


@_run_nms.register_fake
def _infer_nms_shape(
    boxes_xyxy: Tensor, scores: Tensor, iou_threshold: float, max_output_boxes: int
) -> Tensor:
    return scores.new_empty(torch.library.get_ctx().new_dynamic_size(), dtype=torch.int64)


def _translate_nms(
    boxes_xyxy: Any, scores: Any, iou_threshold: float, max_output_boxes: int
) -> Any:
    """Emit ONNX NMS that stops at `max_output_boxes` and skips invalid rows.

    The default translation of torchvision's `nms` does neither.
    """
    batched = op.Unsqueeze(boxes_xyxy, [0]), op.Unsqueeze(scores, [0, 1])
    return op.Gather(
        op.NonMaxSuppression(*batched, max_output_boxes, iou_threshold, _INVALID_SCORE), 2, axis=1
    )


def _translate_floor_divide(dividend: Any, divisor: Any) -> Any:
    """Emit floor division without the default's boolean comparison, which OpenCV cannot run."""
    if dividend.dtype.is_floating_point():
        return op.Floor(op.Div(dividend, divisor))
    return op.Div(op.Sub(dividend, op.Mod(dividend, divisor)), divisor)


ONNX_TRANSLATION_TABLE: dict[Any, Any] = {
    torch.ops.divalign.nms.default: _translate_nms,
    torch.ops.aten.floor_divide.default: _translate_floor_divide,
}
