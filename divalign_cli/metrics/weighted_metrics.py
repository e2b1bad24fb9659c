"""Metrics as functions of per-image weights, for both point estimates and the bootstrap.

Matching is per image, so a duplicated image has the same matches. Everything else is a sum over
detections and objects, which one sparse matrix product computes for R resamples at once.
"""

from collections.abc import Callable
from functools import cache
from typing import Any

import numpy as np

from divalign_cli.metrics.arrays import (
    BoolArray,
    FloatArray,
    IndexArray,
    concatenate_ranges,
    divide_or_nan,
)

ImageWeights = FloatArray | None
"""(I, R): the weight of each of I images in each of R resamples. None means all 1, with R = 1."""

WeightedMetric = Callable[[ImageWeights], FloatArray]
"""Maps image weights to (rows, R) values, usually one row per class, with NaN where undefined."""


def evaluate_unweighted(weighted_metric: WeightedMetric) -> FloatArray:
    """Return the (rows,) values of `weighted_metric` with a weight of 1 for every image."""
    return weighted_metric(None)[:, 0]


def build_group_sums(
    group_indices: np.ndarray,
    group_count: int,
    image_indices: np.ndarray,
    values: np.ndarray | None = None,
) -> WeightedMetric:
    """Build the per-group weighted sum of `values`, or the weighted count if `values` is None."""

    @cache
    def build_matrix(image_count: int) -> Any:
        from scipy.sparse import csr_array  # slow to import, and only the bootstrap needs it

        entries = np.ones(len(group_indices)) if values is None else values
        return csr_array(
            (entries, (group_indices, image_indices)), (group_count, image_count), float
        )

    def compute_sums(weights: ImageWeights) -> FloatArray:
        if weights is None:
            return np.bincount(group_indices, values, group_count)[:, None].astype(float)
        return build_matrix(len(weights)) @ weights

    return compute_sums


def build_span_counts(
    mask: BoolArray, starts: IndexArray, ends: IndexArray, image_indices: IndexArray
) -> WeightedMetric:
    """Build the weighted count of true elements in each `mask[start:end]`.

    Without weights, this uses a prefix sum, which is faster than `build_group_sums`.
    """

    @cache
    def build_weighted_counts() -> WeightedMetric:
        indices = concatenate_ranges(starts, ends - starts)
        span_indices, is_selected = np.repeat(np.arange(len(starts)), ends - starts), mask[indices]
        return build_group_sums(
            span_indices[is_selected], len(starts), image_indices[indices[is_selected]]
        )

    def compute_counts(weights: ImageWeights) -> FloatArray:
        if weights is not None:
            return build_weighted_counts()(weights)
        prefix_sums = np.zeros(len(mask) + 1, np.int32)
        np.cumsum(mask, dtype=np.int32, out=prefix_sums[1:])
        return (prefix_sums[ends] - prefix_sums[starts])[:, None].astype(float)

    return compute_counts


def prepend_class_mean(per_class_metric: WeightedMetric) -> WeightedMetric:
    """Prepend a row to `per_class_metric` with the mean over the classes where it is defined."""

    def compute_values(weights: ImageWeights) -> FloatArray:
        values = per_class_metric(weights)
        mean = divide_or_nan(np.nansum(values, axis=0), (~np.isnan(values)).sum(axis=0))
        return np.vstack([mean, values])

    return compute_values
