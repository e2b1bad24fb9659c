"""Gaussian, defocus, glass, motion and zoom blur."""

import cv2
import numpy as np
from numpy.random import Generator

from divalign_cli.corruptions import filters
from divalign_cli.corruptions.chunking import split_into_row_chunks
from divalign_cli.corruptions.sampling import QUANTILE_LEVELS, sample_from_quantile_table
from divalign_cli.structures import Image


def gaussian_blur(image: Image, severity: int, rng: Generator) -> np.ndarray:
    return filters.apply_gaussian_filter(image, (1, 2, 3, 4, 6)[severity - 1])


def defocus_blur(image: Image, severity: int, rng: Generator) -> np.ndarray:
    radius = (3, 4, 6, 8, 10)[severity - 1]
    if severity == 1:
        # ImageNet-C's antialiasing has sigma 0.1 at this severity, which has no effect.
        return filters.apply_disk_filter(image, radius, 0)
    antialias_kernel = cv2.getGaussianKernel(3, 0.5)
    # From radius 8, ImageNet-C's disk reaches the border of its kernel, where the antialiasing
    # reflects it. That adds weight to the boundary and brightens the image by about 1%.
    boundary_weight = float(antialias_kernel[0, 0]) if radius >= 8 else 0
    return cv2.GaussianBlur(filters.apply_disk_filter(image, radius, boundary_weight), (3, 3), 0.5)


def glass_blur(image: Image, severity: int, rng: Generator) -> np.ndarray:
    sigma, max_offset, iteration_count = (
        (0.7, 1, 2),
        (0.9, 2, 1),
        (1, 2, 3),
        (1.1, 3, 2),
        (1.5, 4, 2),
    )[severity - 1]
    blurred = filters.apply_gaussian_filter(image, sigma)
    if min(image.shape[:2]) > 2 * max_offset:
        # With a fourth channel, each pixel can be copied as a single uint32.
        padded = cv2.cvtColor(blurred, cv2.COLOR_RGB2RGBA)
        for _ in range(iteration_count):
            _copy_from_neighbours(padded.view(np.uint32)[..., 0], max_offset, rng)
        cv2.cvtColor(padded, cv2.COLOR_RGBA2RGB, dst=blurred)
    # ImageNet-C truncates after each blur, which loses one grey level in total; OpenCV rounds.
    return filters.apply_gaussian_filter(blurred, sigma, offset=-1)


def motion_blur(image: Image, severity: int, rng: Generator) -> np.ndarray:
    radius, sigma = ((10, 3), (15, 5), (15, 8), (15, 12), (20, 15))[severity - 1]
    return filters.apply_motion_filter(image, radius, sigma, rng.uniform(-45, 45))


def zoom_blur(image: Image, severity: int, rng: Generator) -> np.ndarray:
    layer_count, zoom_step = ((12, 0.01), (16, 0.01), (11, 0.02), (13, 0.02), (11, 0.03))[
        severity - 1
    ]
    height, width = image.shape[:2]
    layer_sum = image * np.uint16(2)  # the image, and its layer at zoom factor 1
    # The rounding errors of `arange` determine some of ImageNet-C's crop sizes.
    for zoom_factor in np.arange(1, 2, zoom_step)[1:layer_count].tolist():
        crop_height, crop_width = (
            filters.compute_zoom_crop_size(side, zoom_factor) for side in (height, width)
        )
        crop = image[(height - crop_height) // 2 :, (width - crop_width) // 2 :][
            :crop_height, :crop_width
        ]
        layer_sum += filters.zoom_crop(crop, zoom_factor, (height, width))
    layer_sum //= layer_count + 1
    return layer_sum.astype(np.uint8)


def _copy_from_neighbours(pixels: np.ndarray, max_offset: int, rng: Generator) -> None:
    """Overwrite each pixel with a random neighbour's current value, from the last to the first.

    ImageNet-C's code looks like a swap, but copies, so a source pixel may itself be a copy.
    Processing rows bottom-up reproduces that between rows; `_resolve_copy_chains` does within one.
    """
    height, width = pixels.shape
    dy, dx = np.divmod((QUANTILE_LEVELS * (2 * max_offset) ** 2).astype(np.intp), 2 * max_offset)
    offset_table = (dy - max_offset) * width + dx - max_offset  # in the flattened image
    columns = np.arange(
        max_offset * width, (max_offset + 1) * width
    )  # from `max_offset` rows above
    flat_pixels = pixels.reshape(-1)
    interior_rows = range(height - max_offset, max_offset, -1)
    for rows in (
        interior_rows[chunk] for chunk in split_into_row_chunks((len(interior_rows), width))
    ):
        offsets = sample_from_quantile_table(offset_table, rng, (len(rows), width))
        offsets[:, : max_offset + 1] = 0
        offsets[:, width - max_offset + 1 :] = 0
        _resolve_copy_chains(offsets.reshape(-1), max_offset)
        offsets += columns
        for row, source_indices in zip(rows, offsets, strict=True):
            pixels[row] = flat_pixels[(row - max_offset) * width :].take(source_indices)


def _resolve_copy_chains(offsets: np.ndarray, max_offset: int) -> None:
    """Replace each rightward offset within a row by the offset of the original source pixel."""
    is_rightward = (offsets > 0) & (offsets < max_offset)
    chain_starts = np.flatnonzero(is_rightward)
    targets = chain_starts + offsets[chain_starts]
    while (unresolved := np.flatnonzero(is_rightward[targets])).size:
        targets[unresolved] += offsets[targets[unresolved]]
    offsets[chain_starts] = targets - chain_starts + offsets[targets]
