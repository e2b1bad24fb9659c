"""Convert the decoded samples of an image or a video frame to upright 8-bit RGB."""

import logging
from functools import cache
from pathlib import Path
from typing import NamedTuple

import numpy as np

from divalign_cli.media.bit_depth import ValueRange, to_uint8
from divalign_cli.structures import Image

MAX_PIXELS = 200_000_000
_CLIPPED_FRACTION_THRESHOLD = 0.999  # of the pixels
_LIGHT_CONTENT_LEVEL = 192  # visible content with a higher mean is composited on black
_log = logging.getLogger(__name__)


class RawImage(NamedTuple):
    """Decoded samples at their stored bit depth and orientation."""

    values: np.ndarray  # (H, W) or (H, W, 3); NaN marks a pixel without data
    alpha: np.ndarray | None = None  # (H, W) uint8, not premultiplied
    orientation: int = 1  # EXIF
    default_range: ValueRange = ()  # full range of the file's declared bit depth, if any

    @property
    def is_high_bit_depth(self) -> bool:
        return self.values.dtype != np.uint8

    def to_rgb(self, value_range: ValueRange = (), source: Path | str = "") -> Image:
        """Return the (H, W, 3) uint8 image. If `value_range` saturates it, warn about `source`."""
        pixels = self.values
        if self.is_high_bit_depth:
            pixels = to_uint8(pixels, value_range or self.default_range)
            if source and value_range and _is_saturated(pixels):
                _warn_clipped_range(source, *value_range)
        if pixels.ndim == 2:
            pixels = np.repeat(pixels[..., None], 3, axis=2)
        if self.alpha is not None and _is_transparency(self.alpha, pixels):
            pixels = _composite_on_background(pixels, self.alpha)
        return np.ascontiguousarray(apply_exif_orientation(pixels, self.orientation))


def apply_exif_orientation(pixels: np.ndarray, orientation: int) -> np.ndarray:
    """Return a view of `pixels`, rotated and mirrored according to the EXIF `orientation` (1-8)."""
    if orientation >= 5:
        pixels = pixels.swapaxes(0, 1)
    if orientation in (2, 3, 6, 7):
        pixels = pixels[:, ::-1]
    if orientation in (3, 4, 7, 8):
        pixels = pixels[::-1]
    return pixels


def _is_transparency(alpha: np.ndarray, pixels: Image) -> bool:
    """Return whether compositing with `alpha` reveals the image's content.

    Cameras also store a fourth band, such as near-infrared, as alpha. Such a band has mostly
    intermediate values, whereas transparency is mostly 0 or 255.
    """
    if alpha.min() == alpha.max():
        return False
    return bool(np.mean((alpha == 0) | (alpha == 255)) >= 0.5 or (pixels == pixels[0, 0]).all())


def _composite_on_background(pixels: Image, alpha: np.ndarray) -> Image:
    """Composite on white, or on black if the visible content is itself nearly white."""
    weights = alpha[..., None].astype(np.uint16)
    premultiplied = pixels * weights
    is_light = premultiplied.mean() > _LIGHT_CONTENT_LEVEL * weights.mean()
    background = 0 if is_light else 255
    return ((premultiplied + background * (255 - weights) + 127) // 255).astype(np.uint8)


def _is_saturated(pixels: np.ndarray) -> bool:
    return bool(np.mean((pixels == 0) | (pixels == 255)) > _CLIPPED_FRACTION_THRESHOLD)


@cache
def _warn_clipped_range(source: Path | str, black: float, white: float) -> None:
    _log.warning(
        f"{source} has images whose values lie almost wholly outside the run's range, {black:g} to "
        f"{white:g}, so they are saturated. Train with an input.value_range that covers them."
    )
