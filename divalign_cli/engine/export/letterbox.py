"""The geometry of a static graph: images keep their aspect ratio, and are padded to its size."""

from dataclasses import dataclass
from typing import Self

import numpy as np

from divalign_cli.datasets import Dataset
from divalign_cli.errors import InputError
from divalign_cli.loading.geometry import (
    compute_effective_short_sides,
    compute_median_aspect_ratio,
    compute_scaled_hw,
    resize_image,
)
from divalign_cli.runs import Run
from divalign_cli.structures import Image

PAD_VALUE = 114  # as in YOLO; close to ImageNet's mean, with which the network itself pads
_MIN_CONTENT_FRACTION = 1 / 8


@dataclass(frozen=True)
class StaticGeometry:
    """The size of a static graph's input, and the size to which it resizes that for the network."""

    size_hw: tuple[int, int]
    network_hw: tuple[int, int]

    @classmethod
    def from_run(cls, run: Run, size_hw: tuple[int, int], val: Dataset | None) -> Self:
        """Select `network_hw` so that a letterboxed training image gets its training size."""
        height, width = size_hw
        aspect_ratio = _get_training_aspect_ratio(run, val) or width / height
        content_hw = np.array(
            [min(height, width / aspect_ratio), min(width, height * aspect_ratio)]
        )
        if content_hw.prod() < _MIN_CONTENT_FRACTION * height * width:
            raise InputError(
                f"With --size {width}x{height}, the run's images would be nearly all padding. "
                f"Pass a size whose width is about {aspect_ratio:.2g} times its height."
            )
        settings = run.settings.input
        content_side = float(compute_effective_short_sides(content_hw, settings.max_aspect))
        return cls(size_hw, compute_scaled_hw(height, width, settings.short_side / content_side))


def compute_content_hw(image_hw: tuple[int, int], size_hw: tuple[int, int]) -> tuple[int, int]:
    """Return the largest size within `size_hw` that has the aspect ratio of `image_hw`."""
    return compute_scaled_hw(*image_hw, min(size_hw[0] / image_hw[0], size_hw[1] / image_hw[1]))


def letterbox_image(image: Image, size_hw: tuple[int, int]) -> Image:
    """Resize `image` into the top left of `size_hw`, and fill the rest with `PAD_VALUE`."""
    height, width = compute_content_hw((image.shape[0], image.shape[1]), size_hw)
    padded = np.full((*size_hw, 3), PAD_VALUE, np.uint8)
    padded[:height, :width] = resize_image(image, (height, width))
    return padded


def _get_training_aspect_ratio(run: Run, val: Dataset | None) -> float | None:
    """Return width / height of a typical training image, from the best available source."""
    if run.record.aspect_ratio:
        return run.record.aspect_ratio
    if val:
        return compute_median_aspect_ratio(val.sizes_hw)
    # Training derives this setting from its images, most of which are landscape.
    return run.settings.input.max_aspect if "input.max_aspect" in run.record.automatic else None
