"""Matching by mask IoU instead of box IoU."""

from dataclasses import replace

import numpy as np
from pycocotools import mask as coco_mask

from divalign_cli.datasets.dataset import Dataset
from divalign_cli.datasets.masks import Rle, to_rle
from divalign_cli.errors import InputError
from divalign_cli.metrics.arrays import BoolArray, FloatArray, IndexArray
from divalign_cli.metrics.matching import Matcher
from divalign_cli.structures import DetectionTable


class MaskOverlapCalculator:
    """The `OverlapCalculator` for instance masks."""

    def __init__(self, ground_truth_masks: list[Rle], detection_masks: list[Rle]) -> None:
        self._ground_truth_masks = ground_truth_masks
        self._detection_masks = detection_masks
        self.detection_areas = np.array(
            [coco_mask.area(mask) for mask in detection_masks], np.float64
        )

    def compute_overlaps(
        self, detection_rows: IndexArray, ground_truth_rows: IndexArray, is_crowd: BoolArray
    ) -> FloatArray:
        overlaps = np.empty(len(ground_truth_rows))
        order = np.argsort(ground_truth_rows, kind="stable")
        for pair_indices in np.split(order, np.flatnonzero(np.diff(ground_truth_rows[order])) + 1):
            if len(pair_indices):
                detection_masks = [
                    self._detection_masks[row] for row in detection_rows[pair_indices]
                ]
                ground_truth_masks = [self._ground_truth_masks[ground_truth_rows[pair_indices[0]]]]
                overlaps[pair_indices] = coco_mask.iou(
                    detection_masks, ground_truth_masks, [int(is_crowd[pair_indices[0]])]
                )[:, 0]
        return overlaps


def build_mask_matcher(
    ground_truth: Dataset, detections: DetectionTable, max_detections: int | None
) -> Matcher:
    ground_truth.require_masks("mask metrics")
    ground_truth_masks = [
        ground_truth.get_mask_rle(row)
        or _convert_box_to_mask(ground_truth.boxes_xyxy[row], ground_truth.sizes_hw[image_index])
        for row, image_index in enumerate(ground_truth.image_indices)
    ]
    detection_masks = [
        _decode_detection_mask(ground_truth, detections, row)
        for row in range(len(detections.scores))
    ]
    # The matcher searches for pairs among intersecting boxes, so the boxes must enclose the masks.
    ground_truth = replace(ground_truth, boxes_xyxy=_compute_mask_boxes(ground_truth_masks))
    detections = replace(detections, boxes_xyxy=_compute_mask_boxes(detection_masks))
    return Matcher(
        ground_truth,
        detections,
        max_detections,
        MaskOverlapCalculator(ground_truth_masks, detection_masks),
    )


def _decode_detection_mask(ground_truth: Dataset, detections: DetectionTable, row: int) -> Rle:
    segmentation = "" if detections.segmentations is None else detections.segmentations[row]
    try:
        mask = to_rle(
            segmentation.encode(), *ground_truth.sizes_hw[detections.image_indices[row]].tolist()
        )
    except ValueError as error:
        raise InputError(f"The mask of detection {row + 1} is invalid: {error}.") from error
    if mask is None:
        raise InputError(
            f"Detection {row + 1} has no mask. Mask metrics need a run with model.detector = "
            '"mask-rcnn", or results with a "segmentation"; for boxes, use map50 or map.'
        )
    return mask


def _convert_box_to_mask(box_xyxy: FloatArray, size_hw: np.ndarray) -> Rle:
    """Return a mask that fills `box_xyxy`, for an ignored region that has no mask."""
    box_xywh = np.r_[box_xyxy[:2], box_xyxy[2:] - box_xyxy[:2]]
    return coco_mask.frPyObjects(box_xywh[None], *size_hw.tolist())[0]


def _compute_mask_boxes(masks: list[Rle]) -> FloatArray:
    """Return the (N, 4) xyxy bounding boxes of `masks`."""
    boxes = np.array([coco_mask.toBbox(mask) for mask in masks]).reshape(-1, 4)
    boxes[:, 2:] += boxes[:, :2]
    return boxes
