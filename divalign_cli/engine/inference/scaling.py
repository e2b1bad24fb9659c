"""The meaning of `--scale`: from a scale and an image size to a resize factor and a tile size."""

import math
from typing import Literal

import numpy as np

from divalign_cli.errors import InputError
from divalign_cli.loading.geometry import compute_effective_short_sides
from divalign_cli.settings import ResolvedInputSettings

FixedScale = float | Literal["fit"]
"""The size of objects in pixels, relative to their size in the training images; or `fit`, which
resizes each image to the size of a training image."""

Scale = FixedScale | Literal["auto"]
"""`auto` selects a fixed scale from the detections on a sample."""

MIN_SCALE, MAX_SCALE = 1 / 16, 1000
# Tiles truncate objects and lose context, but attention is quadratic in the number of tokens.
# At this ratio to the training size, both cost about the same per pixel.
_MAX_TILE_RATIO = 2.1
_MIN_TILE_RATIO = 1.25
_MAX_TILE_PIXELS = 8e6  # lowers the ratio where the training images are already large


def compute_resize_factor(
    size_hw: tuple[int, int], input_settings: ResolvedInputSettings, scale: FixedScale
) -> float:
    """Return the factor from the pixels of an image of `size_hw` to those of the network input."""
    if scale == "fit":
        side = float(compute_effective_short_sides(np.array(size_hw), input_settings.max_aspect))
        return input_settings.short_side / side
    return input_settings.short_side / input_settings.source_side / scale


def compute_max_tile_hw(
    size_hw: tuple[int, int], input_settings: ResolvedInputSettings
) -> tuple[float, float]:
    """Return the largest network input that is not tiled, in the orientation of `size_hw`."""
    short, long = input_settings.short_side, input_settings.short_side * input_settings.max_aspect
    ratio = np.clip(math.sqrt(_MAX_TILE_PIXELS / (short * long)), _MIN_TILE_RATIO, _MAX_TILE_RATIO)
    landscape_hw = float(ratio * short), float(ratio * long)
    return landscape_hw[::-1] if size_hw[0] > size_hw[1] else landscape_hw


def parse_scale(
    requested_scale: str | float | None, input_settings: ResolvedInputSettings
) -> Scale:
    """Validate the value of `--scale`. None selects the run's `input.scale`."""
    if requested_scale is None:
        return input_settings.scale
    if requested_scale == "fit":
        return "fit"
    if not input_settings.source_side:
        raise InputError(
            "--scale is relative to the training images, and this run does not record their "
            "size. Add it to [input] in its settings.toml, as in source_side = 720."
        )
    if requested_scale == "auto":
        return "auto"
    try:
        scale = float(requested_scale)
    except ValueError:
        scale = math.nan
    if not MIN_SCALE <= scale <= MAX_SCALE:
        raise InputError(
            f'--scale is "auto", "fit" or a number from {MIN_SCALE} to {MAX_SCALE}, not '
            f'"{requested_scale}". 1 means that objects have as many pixels as in the training '
            "images."
        )
    return scale


def format_scale(scale: FixedScale) -> str:
    """Return `scale` as it is typed after `--scale`."""
    return scale if scale == "fit" else f"{scale:g}"
