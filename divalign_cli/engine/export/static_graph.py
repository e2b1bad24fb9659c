"""A dense detector for a fixed image size, using only operators that most runtimes support.

No shape depends on tensor values, and pixels are floats throughout. NMS therefore works on a fixed
number of rows, and marks the suppressed ones with a score of 0.
"""

import torch
from torch import Tensor, nn
from torch.nn.functional import avg_pool2d, interpolate

from divalign_cli.detectors import Detector
from divalign_cli.detectors.heads.dense import Dense
from divalign_cli.engine.export.dynamic_graph import extract_traceable_features
from divalign_cli.engine.export.nms import clip_boxes_to_extent, compute_min_box_sides
from divalign_cli.engine.inference.agnostic_nms import get_agnostic_nms_iou
from divalign_cli.errors import InputError

_CANDIDATES_PER_DETECTION = 5
_MAX_CANDIDATES = 3839  # TensorRT's limit for TopK
_NMS_ITERATIONS = 16  # exact for any chain of up to this many overlapping boxes


class StaticShapeNetwork(nn.Module):
    """Maps a float (1, 3, H, W) image to a fixed number of detections with raw scores."""

    def __init__(self, detector: Detector, network_hw: tuple[int, int]) -> None:
        super().__init__()
        if not isinstance(detector, Dense):
            raise InputError(
                f"--size needs a one-stage detector. In {detector.settings.detector}, shapes "
                "depend on the proposals, so export it without --size."
            )
        self.detector, self.network_hw = detector, network_hw

    def forward(
        self, image: Tensor, thresholds: Tensor, is_class_aware: Tensor
    ) -> tuple[Tensor, Tensor, Tensor]:
        """Return boxes, scores and labels. The parameters are those of `DynamicShapeNetwork`."""
        detector, resized_image = self.detector, resize_to_input_size(image, self.network_hw)
        features = extract_traceable_features(detector, resized_image)
        extent = torch.tensor([resized_image.shape[3], resized_image.shape[2]] * 2)
        original_extent = torch.tensor([image.shape[3], image.shape[2]] * 2)
        extent, original_extent = extent.float(), original_extent.float()

        scores, boxes_xyxy = detector.scored_boxes(
            features, torch.cat(detector.generate_anchors(features))
        )
        candidate_count = min(_CANDIDATES_PER_DETECTION * detector.max_detections, _MAX_CANDIDATES)
        class_count = scores.shape[2]
        scores, top_indices = scores.flatten().topk(min(candidate_count, scores.numel()))
        locations = top_indices // class_count
        boxes_xyxy, labels = (
            boxes_xyxy[0].index_select(0, locations),
            top_indices - locations * class_count,
        )
        boxes_xyxy, scores, labels = self._apply_nms(boxes_xyxy, scores, labels, extent)
        if detector.refiner:
            boxes_xyxy, scores = detector.refine_boxes(features, boxes_xyxy[None], scores[None])
            refined = _select_top_k(boxes_xyxy[0], scores[0], labels, len(labels))
            boxes_xyxy, scores, labels = self._apply_nms(*refined, extent)
        scores = scores * compute_cluster_nms_mask(
            boxes_xyxy / extent,
            labels.float() * is_class_aware,
            get_agnostic_nms_iou(detector.settings.nms_iou),
        )
        scores = scores * (scores >= thresholds.index_select(0, labels))
        return _select_top_k(boxes_xyxy * (original_extent / extent), scores, labels, len(labels))

    def _apply_nms(
        self, boxes_xyxy: Tensor, scores: Tensor, labels: Tensor, extent: Tensor
    ) -> tuple[Tensor, Tensor, Tensor]:
        boxes_xyxy = clip_boxes_to_extent(boxes_xyxy, extent)
        # Normalise the coordinates, because areas in pixels overflow in a runtime that uses fp16.
        keep_mask = compute_cluster_nms_mask(
            boxes_xyxy / extent, labels, self.detector.settings.nms_iou
        )
        output_count = min(self.detector.max_detections, len(labels))
        return _select_top_k(boxes_xyxy, scores * keep_mask, labels, output_count)


def resize_to_input_size(image: Tensor, input_hw: tuple[int, int]) -> Tensor:
    """Resize a (1, 3, H, W) `image` to `input_hw`.

    The result equals that of `resize_image` in `loading/geometry.py`, up to rounding.
    """
    original_hw = image.shape[2], image.shape[3]
    if input_hw == original_hw:
        return image
    block_size = min(original_hw[0] // input_hw[0], original_hw[1] // input_hw[1])
    if block_size > 1:
        height, width = (round(side * (1 / block_size)) * block_size for side in original_hw)
        image = avg_pool2d(
            image[:, :, :height, :width], block_size, ceil_mode=True, count_include_pad=False
        )
    if image.shape[2:] != input_hw:
        image = interpolate(image, input_hw, mode="bilinear")
    return (image + 0.5).floor()


def compute_cluster_nms_mask(boxes_xyxy: Tensor, labels: Tensor, iou_threshold: float) -> Tensor:
    """Return an (N,) float mask, 1 where greedy NMS keeps a box, for boxes sorted by score.

    This is Cluster-NMS (Zheng et al. 2021): in each iteration, only the boxes that survived the
    previous iteration may suppress others. The highest-scoring box must come first.
    """
    valid_mask = compute_min_box_sides(boxes_xyxy) > 0
    left, top, right, bottom = boxes_xyxy.unbind(1)
    widths = right[:, None].minimum(right) - left[:, None].maximum(left)  # (N, N)
    heights = bottom[:, None].minimum(bottom) - top[:, None].maximum(top)
    # IoU > t is equivalent to intersection > (area_a + area_b) * t / (1 + t).
    scaled_areas = (right - left) * (bottom - top) * (iou_threshold / (1 + iou_threshold))
    overlaps = widths.relu() * heights > scaled_areas[:, None] + scaled_areas
    ranks = torch.arange(len(labels)).float() * valid_mask
    suppresses = (overlaps & (labels[:, None] == labels) & (ranks[:, None] < ranks)).float()
    keep_mask = initial_mask = valid_mask[None].float()
    for _ in range(_NMS_ITERATIONS):
        keep_mask = (initial_mask - keep_mask @ suppresses).relu()
    return keep_mask[0]


def _select_top_k(
    boxes_xyxy: Tensor, scores: Tensor, labels: Tensor, count: int
) -> tuple[Tensor, Tensor, Tensor]:
    scores, top_indices = scores.topk(count)
    return boxes_xyxy.index_select(0, top_indices), scores, labels.index_select(0, top_indices)
