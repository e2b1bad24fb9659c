"""Vectorised NumPy helpers for sorting, runs of equal values and undefined (NaN) results."""

from collections.abc import Iterable

import numpy as np
from numpy.typing import NDArray

FloatArray = NDArray[np.float64]
IndexArray = NDArray[np.int64]
BoolArray = NDArray[np.bool_]


def argsort_stable(keys: IndexArray) -> IndexArray:
    """Return the stable argsort of the non-negative integer `keys`.

    Packing each index into the low bits of its key allows NumPy's SIMD sort, which is several
    times as fast as its stable sort.
    """
    index_bits = len(keys).bit_length()
    packed_keys = (keys << index_bits) | np.arange(len(keys))
    packed_keys.sort()
    packed_keys &= (1 << index_bits) - 1
    return packed_keys


def compute_dense_ranks(values: FloatArray) -> IndexArray:
    """Return the 0-based dense rank of each value: equal values have equal ranks."""
    order = np.argsort(values)
    ranks = np.empty(len(values), np.int64)
    ranks[order] = np.cumsum(mark_run_starts(values[order])) - 1
    return ranks


def mark_run_starts(values: np.ndarray) -> BoolArray:
    """Return a mask that is true at the first element of each run of equal values."""
    is_run_start = np.ones(len(values), bool)
    is_run_start[1:] = values[1:] != values[:-1]
    return is_run_start


def compute_run_lengths(values: np.ndarray) -> IndexArray:
    """Return the length of each run of equal values."""
    return np.diff(np.flatnonzero(mark_run_starts(values)), append=len(values))


def concatenate_ranges(starts: IndexArray | int, lengths: IndexArray) -> IndexArray:
    """Concatenate `range(start, start + length)` for each pair of `starts` and `lengths`."""
    return np.repeat(starts - (np.cumsum(lengths) - lengths), lengths) + np.arange(lengths.sum())


def divide_or_nan(numerators: np.ndarray, denominators: np.ndarray) -> FloatArray:
    """Divide elementwise, with NaN where the denominator is 0."""
    quotients = np.full(np.broadcast(numerators, denominators).shape, np.nan)
    return np.divide(numerators, denominators, out=quotients, where=denominators != 0)


def compute_nanmean(values: FloatArray) -> float | None:
    """Return the mean of the non-NaN values, or None if there are none."""
    defined_values = values[~np.isnan(values)]
    return float(defined_values.mean()) if defined_values.size else None


def replace_nan_with_none(values: Iterable[float]) -> list[float | None]:
    """Convert `values` to a list of Python floats, with None for NaN."""
    return [None if np.isnan(value) else float(value) for value in values]
