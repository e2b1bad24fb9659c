"""Fast bulk sampling: 16 random bits per sample, which index a table of quantiles."""

from functools import cache
from statistics import NormalDist

import numpy as np
from numpy.random import Generator
from numpy.typing import NDArray

from divalign_cli.corruptions.chunking import split_into_chunks

SAMPLE_CHUNK_SIZE = 1 << 17  # amortises the fixed cost of a call to the generator
QUANTILE_BITS = 12
QUANTILE_LEVELS = (np.arange(1 << QUANTILE_BITS) + 0.5) / (1 << QUANTILE_BITS)
"""Equally spaced probabilities. A normal distribution sampled at these is cut at 3.7 sigma."""


def sample_quantile_indices(rng: Generator, count: int) -> NDArray[np.uint16]:
    """Sample `count` uniform indices into `QUANTILE_LEVELS`, four per 64-bit random integer."""
    bits = rng.integers(1 << 64, size=(count + 3) // 4, dtype=np.uint64).view(np.uint16)[:count]
    bits >>= 16 - QUANTILE_BITS
    return bits


@cache
def compute_normal_quantiles() -> NDArray[np.float64]:
    return np.array([NormalDist().inv_cdf(probability) for probability in QUANTILE_LEVELS])


def sample_from_quantile_table(
    quantile_table: np.ndarray, rng: Generator, shape: tuple[int, ...]
) -> np.ndarray:
    """Sample independently from `quantile_table`, which has one value per quantile level."""
    samples = np.empty(shape, quantile_table.dtype)
    flat_samples = samples.reshape(-1)
    for chunk in split_into_chunks(flat_samples.size, SAMPLE_CHUNK_SIZE):
        indices = sample_quantile_indices(rng, chunk.stop - chunk.start)
        # The default mode would buffer `out` in a copy.
        quantile_table.take(indices, out=flat_samples[chunk], mode="wrap")
    return samples


def sample_normal(rng: Generator, mean: float, std: float, shape: tuple[int, ...]) -> np.ndarray:
    """Sample a float32 array of `shape` from a normal distribution."""
    return sample_from_quantile_table(
        (mean + std * compute_normal_quantiles()).astype(np.float32), rng, shape
    )
