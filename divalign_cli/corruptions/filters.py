"""Linear filters and resampling, each implemented in the fastest form for its kernel.

OpenCV applies large kernels through a Fourier transform. A disk or line kernel is several times
faster as a uint16 sum of shifted copies, and in a padded, flattened image a shift is a slice.
"""

import math
from collections import defaultdict
from collections.abc import Callable

import cv2
import numpy as np

from divalign_cli.corruptions.chunking import split_into_chunks


def apply_gaussian_filter(array: np.ndarray, sigma: float, offset: float = 0) -> np.ndarray:
    """Apply scikit-image's Gaussian filter: truncated at 4 sigma, with replicated borders."""
    # cv2.GaussianBlur is no faster, and its 8-bit weights add one grey level of error at edges.
    kernel = cv2.getGaussianKernel(2 * int(4 * sigma + 0.5) + 1, sigma, cv2.CV_32F)
    return cv2.sepFilter2D(array, -1, kernel, kernel, delta=offset, borderType=cv2.BORDER_REPLICATE)


def apply_motion_filter(
    array: np.ndarray, radius: int, sigma: float, angle_degrees: float
) -> np.ndarray:
    """Average uint8 pixels along a line of 2 * radius + 1 steps, with half-Gaussian weights."""
    steps = np.arange(2 * radius + 1)
    cumulative_weights = np.exp(-0.5 * (steps / sigma) ** 2).cumsum()
    # Fixed point, in units of 1/256. Rounding the cumulative weights keeps their sum exact and the
    # error at an edge within half a grey level.
    weights = (
        np.diff(np.rint(256 * cumulative_weights / cumulative_weights[-1]), prepend=0)
        .astype(int)
        .tolist()
    )
    sine, cosine = math.sin(math.radians(angle_degrees)), math.cos(math.radians(angle_degrees))
    taps = [(w, round(i * sine), round(i * cosine)) for i, w in enumerate(weights) if w]

    def filter_chunk(
        pixels: np.ndarray, start: int, size: int, row_stride: int, column_stride: int
    ) -> np.ndarray:
        starts_by_weight = defaultdict(list)
        for weight, dy, dx in taps:
            starts_by_weight[weight].append(start + dy * row_stride + dx * column_stride)
        weighted_sum = np.zeros(size, np.uint16)
        for weight, starts in starts_by_weight.items():
            weighted_sum += _sum_slices(pixels, starts, size) * weight
        return weighted_sum >> 8

    _, last_dy, last_dx = taps[-1]
    return _filter_in_chunks(array, abs(last_dy), abs(last_dx), cv2.BORDER_REPLICATE, filter_chunk)


def apply_disk_filter(array: np.ndarray, radius: int, boundary_weight: float) -> np.ndarray:
    """Average uint8 pixels over a disk of `radius` pixels, with reflected borders.

    `boundary_weight` is added to the kernel along the four sides of the disk's bounding square,
    over the width of the disk's second row, except for the centre pixel of each side.
    """
    half_widths = {dy: math.isqrt(radius**2 - dy**2) for dy in range(-radius, radius + 1)}
    area = sum(2 * half_width + 1 for half_width in half_widths.values())
    boundary_steps = [
        step for step in range(-half_widths[radius - 1], half_widths[radius - 1] + 1) if step
    ]

    def filter_chunk(
        pixels: np.ndarray, start: int, size: int, row_stride: int, column_stride: int
    ) -> np.ndarray:
        top, span = start - radius * row_stride, size + 2 * radius * row_stride
        row_sums = pixels[top : top + span].copy()
        half_sums = np.zeros((2, size), np.uint16)  # one sum over a large disk would overflow
        summed_half_width = 0
        for dy in sorted(half_widths, key=abs, reverse=True):
            while summed_half_width < half_widths[dy]:
                summed_half_width += 1
                row_sums += pixels[top - summed_half_width * column_stride :][:span]
                row_sums += pixels[top + summed_half_width * column_stride :][:span]
            half_sums[int(dy > 0)] += row_sums[(radius + dy) * row_stride :][:size]
        weighted_sum = np.add(half_sums[0], half_sums[1], dtype=np.float32)
        if boundary_weight:
            boundary_starts = [
                start + side * normal_stride + step * tangent_stride
                for normal_stride, tangent_stride in (
                    (row_stride, column_stride),
                    (column_stride, row_stride),
                )
                for side in (-radius, radius)
                for step in boundary_steps
            ]
            weighted_sum += _sum_slices(pixels, boundary_starts, size) * np.float32(boundary_weight)
        weighted_sum *= 1 / area
        return cv2.convertScaleAbs(weighted_sum[None])[0]

    return _filter_in_chunks(array, radius, radius, cv2.BORDER_REFLECT_101, filter_chunk)


def compute_zoom_crop_size(side_length: int, zoom_factor: float) -> int:
    """Return the crop length that covers `side_length` after scaling by `zoom_factor`."""
    return math.ceil(side_length / zoom_factor)


def zoom_crop(crop: np.ndarray, zoom_factor: float, size_hw: tuple[int, ...]) -> np.ndarray:
    """Upscale `crop` with aligned corners, like scipy.ndimage.zoom; keep the top left `size_hw`."""
    step_y, step_x = ((side - 1) / max(1, round(side * zoom_factor) - 1) for side in crop.shape[:2])
    return resample_bilinear(crop, (step_y, step_x), size_hw)


def resample_bilinear(
    array: np.ndarray, steps_yx: tuple[float, float], size_hw: tuple[int, ...]
) -> np.ndarray:
    """Sample `array` bilinearly on a `size_hw` grid with spacing `steps_yx`, from pixel (0, 0)."""
    return cv2.warpAffine(
        array,
        np.array([[steps_yx[1], 0, 0], [0, steps_yx[0], 0]]),
        (size_hw[1], size_hw[0]),
        flags=cv2.INTER_LINEAR | cv2.WARP_INVERSE_MAP,
        borderMode=cv2.BORDER_REPLICATE,
    )


def _sum_slices(pixels: np.ndarray, starts: list[int], size: int) -> np.ndarray:
    total = pixels[starts[0] :][:size]
    if len(starts) > 1:
        total = total + pixels[starts[1] :][:size]
    for start in starts[2:]:
        total += pixels[start : start + size]
    return total


def _filter_in_chunks(
    array: np.ndarray,
    pad_y: int,
    pad_x: int,
    border_type: int,
    filter_chunk: Callable[[np.ndarray, int, int, int, int], np.ndarray],
) -> np.ndarray:
    """Pad and flatten `array`, and apply `filter_chunk` to each chunk of it.

    `filter_chunk(pixels, start, size, row_stride, column_stride)` returns the outputs for
    `pixels[start : start + size]`. The strides are in elements of `pixels`.
    """
    padded = cv2.copyMakeBorder(array, pad_y, pad_y, pad_x, pad_x, border_type)
    row_stride, column_stride = padded.strides[:2]
    margin = pad_y * row_stride + pad_x * column_stride
    flattened = padded.reshape(-1)
    filtered = np.empty((array.shape[0], *padded.shape[1:]), np.uint8)
    for chunk in split_into_chunks(flattened.size - 2 * margin, max(1 << 16, 2 * margin)):
        pixels = flattened[chunk.start : chunk.stop + 2 * margin].astype(np.uint16)
        filtered.reshape(-1)[chunk] = filter_chunk(
            pixels, margin, chunk.stop - chunk.start, row_stride, column_stride
        )
    return np.ascontiguousarray(filtered[:, : array.shape[1]])
