"""Find the overlapping pairs of detections and ground-truth boxes, and compute their IoU."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Protocol

import numpy as np

from divalign_cli.datasets.dataset import Dataset, compute_box_sizes_wh
from divalign_cli.metrics.arrays import (
    BoolArray,
    FloatArray,
    IndexArray,
    argsort_stable,
    compute_dense_ranks,
    compute_run_lengths,
    concatenate_ranges,
)
from divalign_cli.metrics.ranking import RankedDetections, compute_group_keys
from divalign_cli.structures import DetectionTable

PAIR_CHUNK_SIZE = 1 << 15  # bounds the working memory, and keeps it in the CPU's cache
MAX_BRUTE_FORCE_GROUP_SIZE = 24  # with more ground-truth boxes, a binary search is faster


class OverlapCalculator(Protocol):
    """Computes the overlaps of boxes, or of shapes that the boxes enclose, such as masks."""

    def compute_overlaps(
        self, detection_rows: IndexArray, ground_truth_rows: IndexArray, is_crowd: BoolArray
    ) -> FloatArray:
        """Return each pair's IoU, or the intersection over the detection's area if `is_crowd`."""

    @property
    def detection_areas(self) -> FloatArray:
        """The area of each detection in square pixels, by table row."""


class BoxOverlapCalculator:
    """The `OverlapCalculator` for boxes."""

    def __init__(self, ground_truth: Dataset, detections: DetectionTable) -> None:
        self._detection_boxes = detections.boxes_xyxy.astype(np.float64, copy=False)
        self._ground_truth_boxes = ground_truth.boxes_xyxy
        self._ground_truth_areas = _compute_box_areas(self._ground_truth_boxes)
        self.detection_areas = _compute_box_areas(self._detection_boxes)

    def compute_overlaps(
        self, detection_rows: IndexArray, ground_truth_rows: IndexArray, is_crowd: BoolArray
    ) -> FloatArray:
        detected = self._detection_boxes.take(detection_rows, axis=0).T  # (4, P)
        annotated = self._ground_truth_boxes.take(ground_truth_rows, axis=0).T
        widths = np.minimum(detected[2], annotated[2]) - np.maximum(detected[0], annotated[0])
        heights = np.minimum(detected[3], annotated[3]) - np.maximum(detected[1], annotated[1])
        intersections = np.maximum(widths, 0) * np.maximum(heights, 0)
        detection_areas = self.detection_areas[detection_rows]
        unions = np.where(
            is_crowd,
            detection_areas,
            detection_areas + self._ground_truth_areas[ground_truth_rows] - intersections,
        )
        return intersections / np.maximum(unions, np.finfo(np.float64).tiny)


def _compute_box_areas(boxes_xyxy: FloatArray) -> FloatArray:
    widths, heights = compute_box_sizes_wh(boxes_xyxy).T
    return widths * heights


@dataclass(frozen=True, eq=False)
class OverlapPairs:
    """P pairs of a detection and a ground-truth box of its group, contiguous per detection."""

    detection_ranks: IndexArray  # (P,)
    ground_truth_rows: IndexArray  # (P,)
    overlaps: FloatArray  # (P,)

    def __getitem__(self, indices: IndexArray) -> OverlapPairs:
        return OverlapPairs(
            self.detection_ranks[indices], self.ground_truth_rows[indices], self.overlaps[indices]
        )

    @classmethod
    def concatenate(cls, chunks: Sequence[OverlapPairs]) -> OverlapPairs:
        return cls(
            np.concatenate([chunk.detection_ranks for chunk in chunks]),
            np.concatenate([chunk.ground_truth_rows for chunk in chunks]),
            np.concatenate([chunk.overlaps for chunk in chunks]),
        )


def find_overlap_pairs(
    ground_truth: Dataset,
    detections: DetectionTable,
    ranking: RankedDetections,
    overlap_calculator: OverlapCalculator,
    is_crowd: BoolArray,
    min_overlap: float,
) -> OverlapPairs:
    """Return the pairs with an overlap of at least `min_overlap`, which must be above 0."""
    ground_truth_keys = compute_group_keys(
        ground_truth, ground_truth.image_indices, ground_truth.labels
    )
    ground_truth_order = argsort_stable(
        ground_truth_keys * len(is_crowd) + compute_dense_ranks(ground_truth.boxes_xyxy[:, 0])
    )
    ranks = ranking.ranks_sorted_by_group
    detection_rows = ranking.rows[ranks]
    span_starts, span_ends = _find_candidate_spans(
        ground_truth_keys[ground_truth_order],
        ground_truth.boxes_xyxy[ground_truth_order],
        ranking.group_keys[ranks],
        detections.boxes_xyxy,
        detection_rows,
    )
    indices_with_candidates = np.flatnonzero(span_ends > span_starts)
    candidate_counts = span_ends - span_starts
    chunk_numbers = np.cumsum(candidate_counts[indices_with_candidates]) // PAIR_CHUNK_SIZE
    pair_chunks = []
    for chunk in np.split(indices_with_candidates, np.flatnonzero(np.diff(chunk_numbers)) + 1):
        detection_indices = np.repeat(chunk, candidate_counts[chunk])
        ground_truth_rows = ground_truth_order[
            concatenate_ranges(span_starts[chunk], candidate_counts[chunk])
        ]
        overlaps = overlap_calculator.compute_overlaps(
            detection_rows[detection_indices], ground_truth_rows, is_crowd[ground_truth_rows]
        )
        keep_indices = np.flatnonzero(overlaps >= min_overlap)
        pair_chunks.append(
            OverlapPairs(
                ranks[detection_indices[keep_indices]],
                ground_truth_rows[keep_indices],
                overlaps[keep_indices],
            )
        )
    return OverlapPairs.concatenate(pair_chunks)


def _find_candidate_spans(
    ground_truth_keys: IndexArray,
    ground_truth_xyxy: FloatArray,
    detection_keys: IndexArray,
    detection_xyxy: np.ndarray,
    detection_rows: IndexArray,
) -> tuple[IndexArray, IndexArray]:
    """Return the start and end of the ground-truth boxes that each detection may intersect.

    The ground-truth arrays must be sorted by group key and then by left edge.
    """
    run_lengths = compute_run_lengths(detection_keys)
    unique_keys = detection_keys[np.cumsum(run_lengths) - 1]
    span_starts = np.repeat(np.searchsorted(ground_truth_keys, unique_keys, "left"), run_lengths)
    span_ends = np.repeat(np.searchsorted(ground_truth_keys, unique_keys, "right"), run_lengths)
    dense_indices = np.flatnonzero(span_ends - span_starts > MAX_BRUTE_FORCE_GROUP_SIZE)
    # Complex numbers sort by their real part first, so one search covers every group.
    left_edges = ground_truth_keys + 1j * ground_truth_xyxy[:, 0]
    max_right_edges = np.maximum.accumulate(ground_truth_keys + 1j * ground_truth_xyxy[:, 2])
    dense_xyxy = detection_xyxy[detection_rows[dense_indices]].astype(np.float64, copy=False)
    span_starts[dense_indices] = np.searchsorted(
        max_right_edges, detection_keys[dense_indices] + 1j * dense_xyxy[:, 0], "right"
    )
    span_ends[dense_indices] = np.searchsorted(
        left_edges, detection_keys[dense_indices] + 1j * dense_xyxy[:, 2], "left"
    )
    return span_starts, span_ends
