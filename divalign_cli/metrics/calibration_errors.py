"""Calibration errors: D-ECE, LaECE, LaACE and the bins of a reliability diagram.

`scores` and `keep_mask` have one element per ranked detection. A metric is NaN for a class for
which it is undefined.
"""

from dataclasses import dataclass
from functools import partial
from typing import Literal

import numpy as np

from divalign_cli.datasets.dataset import compute_box_sizes_wh
from divalign_cli.errors import InputError
from divalign_cli.metrics.arrays import (
    BoolArray,
    FloatArray,
    IndexArray,
    divide_or_nan,
    replace_nan_with_none,
)
from divalign_cli.metrics.matching import Matcher, Matches
from divalign_cli.metrics.options import ScoreOptions
from divalign_cli.metrics.weighted_metrics import (
    ImageWeights,
    WeightedMetric,
    build_group_sums,
    evaluate_unweighted,
)


@dataclass(frozen=True, eq=False)
class ReliabilityBins:
    """The B score bins of D-ECE, as plotted in a reliability diagram."""

    bin_edges: FloatArray  # (B + 1,)
    counts: IndexArray  # (B,)
    mean_scores: FloatArray  # (B,), NaN in an empty bin
    precisions: FloatArray  # (B,), NaN in an empty bin
    d_ece: float | None
    threshold: float

    @property
    def detection_count(self) -> int:
        return int(self.counts.sum())


def build_d_ece_metric(
    matcher: Matcher, scores: FloatArray, options: ScoreOptions
) -> WeightedMetric:
    """Build D-ECE (Küppers et al. 2020): row 0 pools all classes, then one row per class."""
    matches, bin_count = matcher.match_detections(options.iou), options.d_ece_bin_count
    ranks = np.flatnonzero(matches.compute_keep_mask(scores, options.threshold))
    bin_indices = _compute_bin_indices(scores[ranks], bin_count, "right")
    for feature in _compute_box_features(matcher, ranks, options.box_features):
        # Renumbering the occupied bins keeps the indices below the detection count.
        joint_indices = bin_indices * bin_count + _compute_bin_indices(feature, bin_count, "right")
        bin_indices = np.unique(joint_indices, return_inverse=True)[1]
    residuals = matches.is_true_positive[ranks] - scores[ranks]
    image_indices = matches.ranking.image_indices[ranks]
    build_error_metric = partial(
        _build_binned_error_metric,
        residuals,
        image_indices,
        bin_indices,
        min_count=options.min_bin_count,
    )
    pooled_metric = build_error_metric(np.zeros_like(bin_indices), 1)
    per_class_metric = build_error_metric(
        matches.ranking.labels[ranks], len(matcher.ground_truth.classes)
    )
    return lambda weights: np.vstack([pooled_metric(weights), per_class_metric(weights)])


def build_laece_metric(
    matches: Matches, scores: FloatArray, keep_mask: BoolArray, bin_count: int
) -> WeightedMetric:
    """Build the per-class LaECE: the binned difference of score and IoU (Oksuz et al. 2023)."""
    ranking = matches.ranking
    bin_indices = _compute_bin_indices(scores[keep_mask], bin_count, "left")
    residuals = matches.ious[keep_mask] - scores[keep_mask]
    class_count = len(ranking.class_offsets) - 1
    per_class_metric = _build_binned_error_metric(
        residuals,
        ranking.image_indices[keep_mask],
        bin_indices,
        ranking.labels[keep_mask],
        class_count,
    )
    return matches.exclude_absent_classes(per_class_metric)


def build_laace_metric(
    matches: Matches, scores: FloatArray, keep_mask: BoolArray
) -> WeightedMetric:
    """Build the per-class LaACE: the mean of |score - IoU| (Kuzucu et al. 2024)."""
    sum_errors = matches.build_class_sums(keep_mask, np.abs(matches.ious - scores))
    count_detections = matches.build_class_sums(keep_mask)
    return matches.exclude_absent_classes(
        lambda weights: divide_or_nan(sum_errors(weights), count_detections(weights))
    )


def compute_reliability_bins(
    matcher: Matcher, scores: FloatArray, options: ScoreOptions
) -> ReliabilityBins:
    """Compute the detection count, mean score and precision of each of D-ECE's score bins."""
    matches, bin_count = matcher.match_detections(options.iou), options.d_ece_bin_count
    keep_mask = matches.compute_keep_mask(scores, options.threshold)
    bin_indices = _compute_bin_indices(scores[keep_mask], bin_count, "right")
    counts = np.bincount(bin_indices, minlength=bin_count)
    return ReliabilityBins(
        bin_edges=np.linspace(0, 1, bin_count + 1),
        counts=counts,
        mean_scores=divide_or_nan(np.bincount(bin_indices, scores[keep_mask], bin_count), counts),
        precisions=divide_or_nan(
            np.bincount(bin_indices, matches.is_true_positive[keep_mask], bin_count), counts
        ),
        d_ece=replace_nan_with_none(
            evaluate_unweighted(build_d_ece_metric(matcher, scores, options))
        )[0],
        threshold=options.threshold,
    )


def _compute_bin_indices(
    values: FloatArray, bin_count: int, edge_side: Literal["left", "right"]
) -> IndexArray:
    """Return each value's bin among `bin_count` equal-width bins over [0, 1].

    A value on an edge goes to the bin on the `edge_side` of that edge.
    """
    return np.searchsorted(np.linspace(0, 1, bin_count + 1)[1:-1], values, edge_side)


def _build_binned_error_metric(
    residuals: FloatArray,
    image_indices: IndexArray,
    bin_indices: IndexArray,
    group_indices: IndexArray,
    group_count: int,
    min_count: int = 1,
) -> WeightedMetric:
    """Build each group's sum over bins of |sum of `residuals`|, divided by its detection count.

    A bin with fewer than `min_count` detections adds no error, but counts in the denominator.
    """
    stride = bin_indices.max(initial=0) + 1
    occupied_bins, occupied_bin_indices = np.unique(
        group_indices * stride + bin_indices, return_inverse=True
    )
    sum_residuals = build_group_sums(
        occupied_bin_indices, len(occupied_bins), image_indices, residuals
    )
    count_detections = build_group_sums(occupied_bin_indices, len(occupied_bins), image_indices)
    present_groups, group_starts = np.unique(occupied_bins // stride, return_index=True)

    def compute_errors(weights: ImageWeights) -> FloatArray:
        counts = count_detections(weights)
        bin_errors = np.abs(sum_residuals(weights)) * (counts >= min_count)
        group_errors = np.full((group_count, counts.shape[1]), np.nan)
        group_errors[present_groups] = divide_or_nan(
            np.add.reduceat(bin_errors, group_starts), np.add.reduceat(counts, group_starts)
        )
        return group_errors

    return compute_errors


def _compute_box_features(
    matcher: Matcher, ranks: IndexArray, feature_names: tuple[str, ...]
) -> list[FloatArray]:
    """Return the named box features of the detections at `ranks`, relative to the image size."""
    if not feature_names:
        return []
    ground_truth, rows = matcher.ground_truth, matcher.ranking.rows[ranks]
    image_indices = matcher.ranking.image_indices[ranks]
    image_wh = ground_truth.sizes_hw[image_indices, ::-1]
    if (unsized_indices := image_indices[(image_wh <= 0).any(axis=1)]).size:
        raise InputError(
            f"{ground_truth.source}: box features need image sizes, and "
            f"{ground_truth.file_names[unsized_indices[0]]} has none. "
            'Give each image a "width" and a "height", as `divalign prepare-data` does.'
        )
    boxes_xyxy = matcher.detections.boxes_xyxy[rows]
    box_wh = compute_box_sizes_wh(boxes_xyxy)
    cx, cy = ((boxes_xyxy[:, :2] + box_wh / 2) / image_wh).T
    w, h = (box_wh / image_wh).T
    return [{"cx": cx, "cy": cy, "w": w, "h": h}[name] for name in feature_names]
