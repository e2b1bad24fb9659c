"""The interface through which inference uses a detector, whatever framework runs it."""

from collections.abc import Sequence
from typing import Protocol

from divalign_cli.structures import Detections, Image


class ImageDetector(Protocol):
    """Maps images to detections. Scale search, tiling, audit and teachers need nothing else."""

    @property
    def classes(self) -> tuple[str, ...]:
        """The class names, in label order."""

    def detect(self, images: Sequence[Image], resize_factors: Sequence[float]) -> list[Detections]:
        """Detect in each image after resizing it by its factor.

        Boxes are in pixels of the original image. Scores are raw, and no class threshold applies.
        An image's detections must not depend on the other images, up to rounding.
        """
