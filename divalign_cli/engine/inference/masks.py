"""Pasting of per-box mask probabilities into image-sized, run-length encoded masks."""

import json

import cv2
import numpy as np

from divalign_cli.datasets.masks import encode_mask


def paste_masks(
    mask_probabilities: np.ndarray, boxes_xyxy: np.ndarray, size_hw: tuple[int, int]
) -> np.ndarray:
    """Return N COCO RLE strings (JSON) for (N, M, M) `mask_probabilities` that span their boxes."""
    image_mask = np.zeros(size_hw, np.bool_, order="F")
    segmentations = []
    for box_mask, (x1, y1, x2, y2) in zip(mask_probabilities, boxes_xyxy.tolist(), strict=True):
        left, top = int(x1), int(y1)
        window = image_mask[top : int(np.ceil(y2)), left : int(np.ceil(x2))]
        if window.size:
            # Maps pixel centres to cell centres, which preserves sub-pixel box coordinates.
            step_x, step_y = len(box_mask) / (x2 - x1), len(box_mask) / (y2 - y1)
            image_to_box_mask = np.array(
                [
                    [step_x, 0, (left + 0.5 - x1) * step_x - 0.5],
                    [0, step_y, (top + 0.5 - y1) * step_y - 0.5],
                ]
            )
            flags = cv2.INTER_LINEAR | cv2.WARP_INVERSE_MAP
            window[:] = (
                cv2.warpAffine(box_mask, image_to_box_mask, window.shape[::-1], flags=flags) >= 0.5
            )
        segmentations.append(json.dumps(encode_mask(image_mask)))
        window[:] = False
    return np.array(segmentations, np.dtypes.StringDType())
