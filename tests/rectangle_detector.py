"""Images of painted rectangles, and an `ImageDetector` that locates them exactly."""

from dataclasses import dataclass, field

import cv2
import numpy as np

from divalign_cli.structures import Detections

_MAX_OCTAVES = 1.25  # maximum log2 size ratio to `trained_side` for a detection
_SCORE_SIGMA_OCTAVES = 0.6


@dataclass
class RectangleDetector:
    """Detects each connected non-zero region. Its pixel value sets the label and the base score.

    With `trained_side`, the score falls as the resized longer side departs from it.
    """

    trained_side: float | None = None
    classes: tuple[str, ...] = ("even", "odd")
    input_sizes_hw: list[np.ndarray] = field(default_factory=list)  # one per resized input

    @property
    def pixel_count(self):
        """The total area of the network inputs so far."""
        return sum(size_hw.prod() for size_hw in self.input_sizes_hw)

    def detect(self, images, resize_factors):
        return list(map(self._detect_rectangles, images, resize_factors, strict=True))

    def _detect_rectangles(self, image, resize_factor):
        self.input_sizes_hw.append(np.multiply(image.shape[:2], resize_factor))
        boxes_xywh = cv2.connectedComponentsWithStats(image[..., 0].copy())[2][1:, :4]
        values = image[boxes_xywh[:, 1], boxes_xywh[:, 0], 0].astype(int)
        boxes_xyxy = np.hstack([boxes_xywh[:, :2], boxes_xywh[:, :2] + boxes_xywh[:, 2:]])
        octaves = np.zeros(len(values))
        if self.trained_side:
            octaves = np.log2(boxes_xywh[:, 2:].max(axis=1) * resize_factor / self.trained_side)
        scores = (0.85 + values / 2000) * np.exp(-((octaves / _SCORE_SIGMA_OCTAVES) ** 2) / 2)
        detections = Detections(boxes_xyxy.astype(np.float32), scores, values % 2)
        detections = detections[np.abs(octaves) <= _MAX_OCTAVES]
        return detections[np.argsort(-detections.scores, kind="stable")]


def paint_rectangles(size_hw, max_count, side_range, seed=0):
    """Return an image of up to 255 separated rectangles, and their boxes by descending value."""
    rng = np.random.default_rng(seed)
    image, boxes_xyxy = np.zeros((*size_hw, 3), np.uint8), []
    for value in range(max_count, 0, -1):
        width, height = rng.integers(*side_range, 2)
        x, y = rng.integers(size_hw[1] - width + 1), rng.integers(size_hw[0] - height + 1)
        if not image[max(y - 1, 0) : y + height + 1, max(x - 1, 0) : x + width + 1].any():
            image[y : y + height, x : x + width] = value
            boxes_xyxy.append([x, y, x + width, y + height])
    return image, np.array(boxes_xyxy).reshape(-1, 4)


def paint_images(image_count, size_hw, object_side, max_objects=6):
    """Return distinct images whose rectangles have sides within 10% of `object_side`."""
    side_range = round(0.9 * object_side), round(1.1 * object_side) + 1
    return [
        paint_rectangles(size_hw, max_objects, side_range, seed)[0] for seed in range(image_count)
    ]
