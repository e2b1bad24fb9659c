"""Noise that is independent for every pixel and channel.

Each noise type is a lookup table indexed by input grey level and random quantile.
"""

from collections.abc import Callable
from functools import cache

import numpy as np
from numpy.random import Generator

from divalign_cli.corruptions.chunking import split_into_chunks
from divalign_cli.corruptions.sampling import (
    QUANTILE_BITS,
    QUANTILE_LEVELS,
    SAMPLE_CHUNK_SIZE,
    compute_normal_quantiles,
    sample_quantile_indices,
)
from divalign_cli.structures import Image

NoiseTableBuilder = Callable[[float], np.ndarray]
"""Maps a noise strength to the (256, quantile count) noisy intensities, where white is 1."""

_INTENSITIES = np.arange(256)[:, None] / 255


def gaussian_noise(image: Image, severity: int, rng: Generator) -> np.ndarray:
    return _apply_noise(
        image, _build_gaussian_table, (0.08, 0.12, 0.18, 0.26, 0.38)[severity - 1], rng
    )


def shot_noise(image: Image, severity: int, rng: Generator) -> np.ndarray:
    return _apply_noise(image, _build_poisson_table, (60, 25, 12, 5, 3)[severity - 1], rng)


def impulse_noise(image: Image, severity: int, rng: Generator) -> np.ndarray:
    return _apply_noise(
        image, _build_impulse_table, (0.03, 0.06, 0.09, 0.17, 0.27)[severity - 1], rng
    )


def speckle_noise(image: Image, severity: int, rng: Generator) -> np.ndarray:
    return _apply_noise(
        image, _build_speckle_table, (0.15, 0.2, 0.35, 0.45, 0.6)[severity - 1], rng
    )


def _build_gaussian_table(std: float) -> np.ndarray:
    return _INTENSITIES + std * compute_normal_quantiles()


def _build_speckle_table(std: float) -> np.ndarray:
    return _INTENSITIES * (1 + std * compute_normal_quantiles())


def _build_impulse_table(probability: float) -> np.ndarray:
    return np.select(
        [probability / 2 > QUANTILE_LEVELS, 1 - probability / 2 < QUANTILE_LEVELS],
        [0.0, 1.0],
        _INTENSITIES,
    )


def _build_poisson_table(photons_at_white: float) -> np.ndarray:
    """Build Poisson quantiles, up to `photons_at_white` because higher counts are clipped."""
    means = _INTENSITIES * photons_at_white
    ratios = np.hstack([np.exp(-means), means / np.arange(1, photons_at_white)])  # p(k) / p(k - 1)
    cdf = ratios.cumprod(axis=1).cumsum(axis=1)
    return np.stack([row.searchsorted(QUANTILE_LEVELS) for row in cdf]) / photons_at_white


@cache
def _get_lookup_table(build_table: NoiseTableBuilder, strength: float) -> np.ndarray:
    # Truncated to uint8, as in ImageNet-C. Each table takes 1 MB.
    return (build_table(strength).clip(0, 1) * 255).astype(np.uint8).reshape(-1)


def _apply_noise(
    image: Image, build_table: NoiseTableBuilder, strength: float, rng: Generator
) -> Image:
    table, grey_levels = _get_lookup_table(build_table, strength), image.reshape(-1)
    noisy = np.empty_like(grey_levels)
    for chunk in split_into_chunks(grey_levels.size, SAMPLE_CHUNK_SIZE):
        table_indices = grey_levels[chunk].astype(np.uint32)
        table_indices <<= QUANTILE_BITS
        table_indices |= sample_quantile_indices(rng, table_indices.size)
        table.take(table_indices, out=noisy[chunk], mode="wrap")
    return noisy.reshape(image.shape)
