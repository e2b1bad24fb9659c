"""Photometric augmentation: color jitter, resolution reduction and histogram matching."""

import cv2
import numpy as np

from divalign_cli.loading.geometry import compute_scaled_hw, resize_image
from divalign_cli.structures import Image


def compute_histograms(image: Image) -> np.ndarray:
    """Return the (3, 256) per-channel histograms of `image`."""
    return np.stack([np.bincount(image[..., c].ravel(), minlength=256) for c in range(3)])


def apply_color_jitter(image: Image, rng: np.random.Generator, *, keep_hue: bool = False) -> Image:
    """Randomize hue, saturation, brightness, gamma and contrast with one matrix and one LUT.

    With `keep_hue`, channels are not permuted and saturation changes by at most 30%.
    """
    permutes_channels = not keep_hue and rng.random() < 0.5
    color_matrix = np.eye(3)[rng.permutation(3) if permutes_channels else np.arange(3)]
    # Desaturate. Without `keep_hue`, about a quarter of the images become fully grayscale.
    color_matrix += (1 / 3 - color_matrix) * min(rng.uniform(-0.3, 0.3 if keep_hue else 1.4), 1)
    mixed: np.ndarray = cv2.transform(image, color_matrix * rng.uniform(0.6, 1.3))
    lookup_table = np.linspace(0, 1, 256) ** 2 ** rng.uniform(-0.8, 0.8) * 255
    if rng.random() < 0.5:
        sampled_pixels = lookup_table[mixed[::4, ::4]]
        # Low-contrast images get the highest gain, as with a camera's automatic gain control.
        gain = 2 ** rng.uniform(-1, 2) * np.clip(
            25 / (sampled_pixels.std((0, 1)).mean() + 1), 0.35, 1
        )
        lookup_table = (lookup_table - sampled_pixels.mean()) * gain + rng.uniform(40, 180)
    return np.asarray(cv2.LUT(mixed, lookup_table.clip(0, 255).astype(np.uint8)))


def reduce_resolution(image: Image, rng: np.random.Generator) -> Image:
    """Downscale by a random factor and upscale again, to simulate a lower-resolution sensor."""
    height, width = image.shape[:2]
    return resize_image(
        resize_image(image, compute_scaled_hw(height, width, rng.uniform(0.3, 0.7))),
        (height, width),
    )


def match_histograms(
    image: Image, source_histograms: np.ndarray, target_histograms: np.ndarray
) -> Image:
    """Map each value's quantile in `source_histograms` to that quantile of `target_histograms`."""
    # Use each value's mid-rank; otherwise a uniform background maps to the target's maximum.
    ranks = (
        (source_histograms.cumsum(1) - source_histograms / 2)
        / source_histograms[0].sum()
        * target_histograms[0].sum()
    )
    lookup_table = np.stack(
        list(map(np.searchsorted, target_histograms.cumsum(1), ranks, strict=True)), axis=1
    )
    return np.asarray(cv2.LUT(image, lookup_table.astype(np.uint8)[None]))
