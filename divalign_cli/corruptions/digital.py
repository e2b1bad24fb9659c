"""Colour changes, JPEG compression, pixelation and elastic deformation."""

from collections.abc import Callable, Sequence

import cv2
import numpy as np
import PIL.Image
from numpy.random import Generator

from divalign_cli.corruptions.chunking import split_into_row_chunks
from divalign_cli.corruptions.sampling import sample_normal
from divalign_cli.structures import Image

_GREY_LEVELS = np.arange(256)
_MAX_SIDE_LENGTH = 32_000  # within the limits of JPEG and cv2.remap; a multiple of 16 px blocks
_ELASTIC_GRID_SIZE = 200  # two cells per sigma of the smoothing, which avoids aliasing


def brightness(image: Image, severity: int, rng: Generator) -> np.ndarray:
    """Add a constant to the HSV value channel."""
    value_table = np.minimum(_GREY_LEVELS + 255 * (0.1, 0.2, 0.3, 0.4, 0.5)[severity - 1], 255)
    scale_table = (value_table / np.maximum(_GREY_LEVELS, 1)).astype(np.float32)
    corrupted = np.empty_like(image)
    for rows in split_into_row_chunks(image.shape):
        value, differences = _split_value_and_differences(image[rows])
        scales = cv2.LUT(value, scale_table)
        corrupted[rows] = _merge_value_and_differences(
            cv2.LUT(value, value_table.astype(np.uint8)), differences, scales
        )
    return corrupted


def saturate(image: Image, severity: int, rng: Generator) -> np.ndarray:
    """Scale and offset the HSV saturation: the largest channel difference divided by the value."""
    gain, offset = ((0.3, 0), (0.1, 0), (2, 0), (5, 0.1), (20, 0.2))[severity - 1]
    corrupted = np.empty_like(image)
    for rows in split_into_row_chunks(image.shape):
        value, (red, green, blue) = _split_value_and_differences(image[rows])
        chroma = np.maximum(np.maximum(red, green), blue)
        target_chroma = np.minimum(chroma * np.float32(gain) + value * np.float32(offset), value)
        is_grey = (chroma == 0).view(np.uint8)  # in HSV, grey has the hue of red
        differences = (red, green | is_grey, blue | is_grey)
        corrupted[rows] = _merge_value_and_differences(
            value, differences, target_chroma / (chroma | is_grey)
        )
    return corrupted


def contrast(image: Image, severity: int, rng: Generator) -> np.ndarray:
    gain = (0.4, 0.3, 0.2, 0.1, 0.05)[severity - 1]
    means = np.array(cv2.mean(image)[:3])
    lookup_table = (_GREY_LEVELS[:, None, None] - means) * gain + means  # (256, 1, 3)
    return cv2.LUT(image, lookup_table.astype(np.uint8))


def jpeg_compression(image: Image, severity: int, rng: Generator) -> np.ndarray:
    if max(image.shape) > _MAX_SIDE_LENGTH:
        return _corrupt_in_halves(jpeg_compression, image, severity, rng)
    options = [cv2.IMWRITE_JPEG_QUALITY, (25, 18, 15, 10, 7)[severity - 1]]
    _, encoded = cv2.imencode(".jpg", cv2.cvtColor(image, cv2.COLOR_RGB2BGR), options)
    decoded = cv2.imdecode(encoded, cv2.IMREAD_COLOR)
    assert decoded is not None
    return cv2.cvtColor(decoded, cv2.COLOR_BGR2RGB, dst=decoded)


def pixelate(image: Image, severity: int, rng: Generator) -> np.ndarray:
    scale = (0.6, 0.5, 0.4, 0.3, 0.25)[severity - 1]
    height, width = image.shape[:2]
    small_size = max(1, int(width * scale)), max(1, int(height * scale))
    # Resize with Pillow, because OpenCV's area and nearest filters sample different pixels.
    downscaled = PIL.Image.fromarray(image).resize(small_size, PIL.Image.Resampling.BOX)
    full_width = downscaled.resize((width, downscaled.height), PIL.Image.Resampling.NEAREST)
    index_image = PIL.Image.fromarray(np.arange(downscaled.height, dtype=np.int32)[:, None])
    row_indices = np.asarray(index_image.resize((1, height), PIL.Image.Resampling.NEAREST))[:, 0]
    return np.asarray(full_width)[row_indices]


def elastic_transform(image: Image, severity: int, rng: Generator) -> np.ndarray:
    """Displace pixels by smoothed noise, which is sampled on a coarse grid and upscaled."""
    if max(image.shape) > _MAX_SIDE_LENGTH:
        return _corrupt_in_halves(elastic_transform, image, severity, rng)
    height, width = image.shape[:2]
    grid_height, grid_width = min(height, _ELASTIC_GRID_SIZE), min(width, _ELASTIC_GRID_SIZE)
    # ImageNet-C's noise is uniform within 0.5% of the height. A cell is the mean of its pixels.
    std = (12.5, 16.25, 21.25, 25, 30)[severity - 1] * 0.005 * height / 3**0.5
    std *= (grid_height * grid_width / (height * width)) ** 0.5
    kernel_x, kernel_y = (
        cv2.getGaussianKernel(2 * int(0.03 * cell_count + 0.5) + 1, 0.01 * cell_count)
        for cell_count in (grid_width, grid_height)
    )
    noise = sample_normal(rng, 0, std, (grid_height, grid_width, 2))
    coarse_displacements = cv2.sepFilter2D(
        noise, -1, kernel_x, kernel_y, borderType=cv2.BORDER_REFLECT
    )
    map_x, map_y = (
        cv2.resize(displacements, (width, height), interpolation=cv2.INTER_CUBIC)
        for displacements in cv2.split(coarse_displacements)
    )
    np.add(map_x, np.arange(width, dtype=np.float32), out=map_x)
    np.add(map_y, np.arange(height, dtype=np.float32)[:, None], out=map_y)
    return cv2.remap(image, map_x, map_y, cv2.INTER_LINEAR, borderMode=cv2.BORDER_REFLECT)


def _split_value_and_differences(image: Image) -> tuple[np.ndarray, list[np.ndarray]]:
    """Return the HSV value (the channel maximum) and its difference from each channel.

    The ratios of the differences determine the hue.
    """
    red, green, blue = cv2.split(image)
    value = np.maximum(np.maximum(red, green), blue)
    return value, [value - red, value - green, value - blue]


def _merge_value_and_differences(
    value: np.ndarray, differences: Sequence[np.ndarray], scales: np.ndarray
) -> np.ndarray:
    return cv2.merge(
        [
            cv2.subtract(value, cv2.convertScaleAbs(difference * scales))
            for difference in differences
        ]
    )


def _corrupt_in_halves(
    corruption: Callable[[Image, int, Generator], Image],
    image: Image,
    severity: int,
    rng: Generator,
) -> Image:
    """Split `image` across its longer side, and apply `corruption` to each half."""
    axis = int(image.shape[1] > image.shape[0])
    halves = np.split(image, [image.shape[axis] // 32 * 16], axis)
    return np.concatenate([corruption(half.copy(), severity, rng) for half in halves], axis)
