"""Resize, zoom, flip and rotate: sampled once per image, applied to every view and to the boxes."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import cv2
import numpy as np

from divalign_cli.settings import ResolvedInputSettings
from divalign_cli.structures import Image


def compute_input_hw(height: int, width: int, settings: ResolvedInputSettings) -> tuple[int, int]:
    """Return the network input size for an image of `height` x `width` pixels."""
    short_side = float(
        compute_effective_short_sides(np.array([height, width]), settings.max_aspect)
    )
    return compute_scaled_hw(height, width, settings.short_side / short_side)


def compute_scaled_hw(height: int, width: int, factor: float) -> tuple[int, int]:
    return max(round(height * factor), 1), max(round(width * factor), 1)


def compute_effective_short_sides(sizes_hw: np.ndarray, max_aspect: float) -> np.ndarray:
    """Return, for (..., 2) `sizes_hw`, the side length that is resized to `input.short_side`.

    This is the short side, or the long side divided by `max_aspect` if that is larger.
    """
    return np.maximum(sizes_hw.min(-1), sizes_hw.max(-1) / max_aspect)


def compute_median_aspect_ratio(sizes_hw: np.ndarray) -> float:
    """Return width / height of the median image of the (I, 2) `sizes_hw`."""
    return float(np.quantile(sizes_hw[:, 1] / sizes_hw[:, 0], 0.5, method="higher"))


def compute_input_sizes(sizes_hw: np.ndarray, settings: ResolvedInputSettings) -> np.ndarray:
    """Apply `compute_input_hw` to each row of the (I, 2) `sizes_hw`."""
    unique_sizes, inverse_indices = np.unique(sizes_hw, axis=0, return_inverse=True)
    return np.array(
        [compute_input_hw(height, width, settings) for height, width in unique_sizes.tolist()]
    )[inverse_indices]


def resize_image(image: Image, size_hw: tuple[int, int]) -> Image:
    """Resize to `size_hw` by integer-factor area averaging, then bilinear interpolation.

    The result is antialiased, and faster to compute than a single area filter.
    """
    height, width = size_hw
    pixels: np.ndarray = image
    if (block_size := min(image.shape[0] // height, image.shape[1] // width)) > 1:
        pixels = cv2.resize(
            pixels, None, fx=1 / block_size, fy=1 / block_size, interpolation=cv2.INTER_AREA
        )
    if pixels.shape[:2] != size_hw:
        pixels = cv2.resize(pixels, (width, height))
    return pixels


@dataclass(frozen=True)
class Orientation:
    """One of the eight flips and 90-degree rotations of an image: flips first, then a transpose."""

    horizontal_flip: bool = False
    vertical_flip: bool = False
    transposed: bool = False

    @classmethod
    def sample_random(
        cls,
        settings: ResolvedInputSettings,
        rng: np.random.Generator,
        horizontal_flip: bool | None = None,
    ) -> Orientation:
        """Sample an orientation. A given `horizontal_flip` is used if `settings.flip` allows it."""
        random_flip = settings.flip and rng.random() < 0.5
        horizontal_flip = (
            random_flip if horizontal_flip is None else horizontal_flip and settings.flip
        )
        vertical_flip = settings.vertical_flip and rng.random() < 0.5
        quarter_turns = int(rng.integers(4)) if settings.quarter_turns else 0
        return cls(
            horizontal_flip ^ (quarter_turns in (1, 2)),
            vertical_flip ^ (quarter_turns > 1),
            quarter_turns % 2 == 1,
        )

    def transform_image(self, image: Image) -> Image:
        pixels: np.ndarray = cv2.flip(image, 1) if self.horizontal_flip else image
        pixels = cv2.flip(pixels, 0) if self.vertical_flip else pixels
        return np.asarray(cv2.transpose(pixels) if self.transposed else pixels, np.uint8)

    def transform_boxes(self, corners: np.ndarray, size_hw: Sequence[float]) -> np.ndarray:
        """Transform (N, 2, 2) `corners`: the top-left and bottom-right (x, y) of each box."""
        flipped = np.array(size_hw[::-1]) - corners[:, ::-1]
        corners = np.where([self.horizontal_flip, self.vertical_flip], flipped, corners)
        return corners[..., ::-1] if self.transposed else corners


@dataclass(frozen=True)
class GeometricTransform:
    """Resize to `resized_hw`, crop `window_hw` at `window_offset_yx`, then apply `orientation`."""

    original_hw: tuple[int, int]
    resized_hw: tuple[Any, ...]
    window_offset_yx: tuple[Any, ...]
    window_hw: tuple[Any, ...]
    orientation: Orientation

    @staticmethod
    def sample_random(
        size_hw: Sequence[int],
        settings: ResolvedInputSettings,
        rng: np.random.Generator,
        horizontal_flip: bool | None = None,
    ) -> GeometricTransform:
        """Sample a zoom, an orientation and a window no larger than the inference input size."""
        height, width = size_hw
        input_hw = np.array(compute_input_hw(height, width, settings))
        exponent = rng.uniform(-1, 1)
        zoom = settings.zoom**exponent * settings.zoom_out ** ((exponent - 1) / 2)
        resized_size = np.maximum(np.rint(input_hw * zoom), 1).astype(int)
        window_size = np.minimum(input_hw, resized_size)
        offset = rng.integers(resized_size - window_size + 1)
        resized_hw, offset_yx, window_hw = (
            tuple(pair.tolist()) for pair in (resized_size, offset, window_size)
        )
        orientation = Orientation.sample_random(settings, rng, horizontal_flip)
        return GeometricTransform((height, width), resized_hw, offset_yx, window_hw, orientation)

    @property
    def output_hw(self) -> tuple[int, ...]:
        return self.window_hw[::-1] if self.orientation.transposed else self.window_hw

    def extract_window(self, image: Image) -> Image:
        (top, left), (height, width) = self.window_offset_yx, self.window_hw
        return resize_image(image, self.resized_hw)[top : top + height, left : left + width]

    def transform_image(self, image: Image) -> Image:
        return self.orientation.transform_image(self.extract_window(image))

    def transform_boxes(self, boxes_xyxy: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Return the (N, 4) boxes clipped to the window, and the (N,) visible fraction of each."""
        scale_xy = np.divide(self.resized_hw, self.original_hw)[::-1]
        corners = boxes_xyxy.reshape(-1, 2, 2)  # (N, corner, xy)
        unclipped = corners * scale_xy - self.window_offset_yx[::-1]
        clipped = self.orientation.transform_boxes(
            unclipped.clip(0, self.window_hw[::-1]), self.window_hw
        )
        clipped = clipped.astype(np.float32)
        visible_areas, full_areas = (
            np.diff(boxes, axis=1)[:, 0].prod(axis=1) for boxes in (clipped, unclipped)
        )
        return clipped.reshape(-1, 4), visible_areas / np.maximum(full_areas, 1e-12)
