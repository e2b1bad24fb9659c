"""Padded batches of images, and the size calculations for them."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from divalign_cli.structures.image import Image

TOKEN_STRIDE = 16  # the patch size of transformer backbones, in pixels
_PAD_MULTIPLE = 32  # the coarsest backbone stride


@dataclass(frozen=True)
class ImageBatch:
    """Images of different sizes, zero-padded into one tensor."""

    images: Tensor  # (B, 3, H, W) uint8, channels-last, padded at the right and bottom
    sizes_hw: list[tuple[int, int]]  # without the padding
    context_images: ContextImages | None = None  # for crops, if the backbone requires context

    @classmethod
    def from_images(
        cls, images: Sequence[Image], min_size_hw: Sequence[int] = (1, 1)
    ) -> ImageBatch:
        sizes_hw = [(image.shape[0], image.shape[1]) for image in images]
        height, width = compute_padded_hw(*np.max([*sizes_hw, min_size_hw], axis=0).tolist())
        padded_images = np.zeros((len(images), height, width, 3), np.uint8)
        for padded_image, image in zip(padded_images, images, strict=True):
            padded_image[: image.shape[0], : image.shape[1]] = image
        return cls(torch.from_numpy(padded_images).permute(0, 3, 1, 2), sizes_hw)

    def split_in_half(self) -> tuple[ImageBatch, ImageBatch]:
        middle = len(self.sizes_hw) // 2
        first_half = ImageBatch(self.images[:middle], self.sizes_hw[:middle])
        return first_half, ImageBatch(self.images[middle:], self.sizes_hw[middle:])

    def to(self, device: torch.device) -> ImageBatch:
        return self.map_tensors(lambda tensor: copy_to_device(tensor, device))

    def pin_memory(self) -> ImageBatch:
        return self.map_tensors(Tensor.pin_memory)

    def map_tensors(self, transform: Callable[[Tensor], Tensor]) -> ImageBatch:
        context_images = self.context_images and ContextImages(
            self.context_images.image_batch.map_tensors(transform), self.context_images.windows_xyxy
        )
        return ImageBatch(transform(self.images), self.sizes_hw, context_images)


@dataclass(frozen=True)
class ContextImages:
    """For each crop of a batch, a downscaled copy of the full image that it was cropped from."""

    image_batch: ImageBatch
    # Each crop, in normalized coordinates of its context image.
    windows_xyxy: list[tuple[float, float, float, float]]


def compute_padded_hw(height: int, width: int) -> tuple[int, int]:
    """Round each side up to a multiple of the coarsest stride.

    The minimum is two cells per side, because normalization layers need more than one value.
    """
    rows, columns = (torch.sym_max(ceil_divide(side, _PAD_MULTIPLE), 2) for side in (height, width))
    return rows * _PAD_MULTIPLE, columns * _PAD_MULTIPLE  # type: ignore[return-value]


def compute_context_hw(height: int, width: int, context_stride: int) -> tuple[int, int]:
    """Return the context image size that gives one token per `context_stride` input pixels."""
    rows, columns = (
        torch.sym_max((side + context_stride // 2) // context_stride, 2) for side in (height, width)
    )
    return rows * TOKEN_STRIDE, columns * TOKEN_STRIDE  # type: ignore[return-value]


def ceil_divide(dividend: int, divisor: int) -> int:
    """Divide and round up, without negation: ONNX integer division truncates towards zero."""
    return (dividend + divisor - 1) // divisor


def copy_to_device(tensor: Tensor, device: torch.device) -> Tensor:
    return tensor.to(device, non_blocking=device.type == "cuda")
