"""Square training crops at the network's input resolution, mostly centered near an object."""

from dataclasses import dataclass

import numpy as np

from divalign_cli.loading.geometry import (
    GeometricTransform,
    Orientation,
    compute_input_hw,
    resize_image,
)
from divalign_cli.loading.layouts import Layout
from divalign_cli.settings import ResolvedInputSettings
from divalign_cli.structures import Image

_OBJECT_CROP_PROBABILITY = 0.7  # other crops are placed uniformly, to cover the background
_MIN_JITTER_FRACTION = 0.2  # of the crop size; applies even to an object that fills the crop


@dataclass(frozen=True)
class CropTransform(GeometricTransform):
    """A transform that crops before resizing, so its cost is independent of the image size.

    `crop_xyxy` is in integer pixels of the in-memory image, whose size is `stored_hw`.
    """

    stored_hw: tuple[int, int]
    crop_xyxy: tuple[int, int, int, int]

    @classmethod
    def sample_around_object(
        cls,
        layout: Layout,
        box_weights: np.ndarray,
        stored_hw: tuple[int, int],
        settings: ResolvedInputSettings,
        orientation: Orientation,
        rng: np.random.Generator,
    ) -> CropTransform:
        """Sample a crop, centered near a box chosen in proportion to the (N,) `box_weights`."""
        height, width = layout.size_hw
        stored_wh = np.array(stored_hw[::-1])
        zoom = np.exp(
            rng.uniform(-np.log(settings.zoom * settings.zoom_out), np.log(settings.zoom))
        )
        zoom /= np.sqrt(layout.object_scale)  # the context branch gets all of a mosaic's reduction
        scale = zoom * max(compute_input_hw(height, width, settings)) / stored_wh.max()
        crop_wh = np.clip(round(settings.crop / scale), 1, stored_wh)
        center_xy = rng.random(2) * stored_wh
        if box_weights.any() and rng.random() < _OBJECT_CROP_PROBABILITY:
            box_index = rng.choice(len(box_weights), p=box_weights / box_weights.sum())
            top_left, bottom_right = (
                layout.boxes_xyxy[box_index].reshape(2, 2) * stored_wh / (width, height)
            )
            jitter_range = np.maximum(
                crop_wh - (bottom_right - top_left), _MIN_JITTER_FRACTION * crop_wh
            )
            center_xy = (top_left + bottom_right) / 2 + rng.uniform(-0.5, 0.5, 2) * jitter_range
        offset_xy = np.clip(np.rint(center_xy - crop_wh / 2), 0, stored_wh - crop_wh).astype(int)
        window_wh = np.clip(np.rint(crop_wh * scale), 1, settings.crop).astype(int)
        (left, top), (right, bottom) = offset_xy.tolist(), (offset_xy + crop_wh).tolist()
        return cls(
            (height, width),
            tuple((stored_wh * window_wh / crop_wh)[::-1].tolist()),
            tuple((offset_xy * window_wh / crop_wh)[::-1].tolist()),
            tuple(window_wh[::-1].tolist()),
            orientation,
            stored_hw,
            (left, top, right, bottom),
        )

    def extract_window(self, image: Image) -> Image:
        left, top, right, bottom = self.crop_xyxy
        return resize_image(
            resize_image(image, self.stored_hw)[top:bottom, left:right], self.window_hw
        )

    def compute_original_window(self) -> np.ndarray:
        """Return the crop as xyxy coordinates in the original pixels, before `orientation`."""
        return np.array(self.crop_xyxy) * np.tile(
            np.divide(self.original_hw, self.stored_hw)[::-1], 2
        )

    def compute_context_window(self) -> tuple[float, float, float, float]:
        """Return the crop as normalized xyxy coordinates in the full image, after `orientation`."""
        corners = np.reshape(self.crop_xyxy, (1, 2, 2)) / self.stored_hw[::-1]
        left, top, right, bottom = (
            self.orientation.transform_boxes(corners, (1, 1)).ravel().tolist()
        )
        return left, top, right, bottom
