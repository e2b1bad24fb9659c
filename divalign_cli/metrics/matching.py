"""Classify detections as true positives, false positives or ignored, for all metrics.

COCO and VOC both match detections in descending score order. The protocols differ only in each
detection's candidate boxes, which are listed here; `assignment` resolves the conflicts.
An ignored region acts like a COCO crowd, but for every class and under both protocols.
"""

from dataclasses import dataclass, replace
from functools import cached_property
from typing import Literal

import numpy as np

from divalign_cli.datasets.dataset import Dataset, filter_dataset_boxes
from divalign_cli.metrics.arrays import (
    BoolArray,
    FloatArray,
    IndexArray,
    argsort_stable,
    mark_run_starts,
)
from divalign_cli.metrics.assignment import assign_at_zero_iou, assign_candidate_pairs
from divalign_cli.metrics.overlaps import (
    BoxOverlapCalculator,
    OverlapCalculator,
    OverlapPairs,
    find_overlap_pairs,
)
from divalign_cli.metrics.ranking import RankedDetections, rank_detections
from divalign_cli.metrics.weighted_metrics import WeightedMetric, build_group_sums
from divalign_cli.structures import DetectionTable

MatchingProtocol = Literal["coco", "voc"]
AreaRange = tuple[float, float]

# At an IoU threshold of 0, the fraction of a detection that an ignored region must cover.
_ZERO_IOU_REGION_COVERAGE = 0.5


@dataclass(frozen=True, eq=False)
class Matches:
    """The result of matching N ranked detections at one IoU threshold. T are true positives."""

    ranking: RankedDetections
    iou_threshold: float
    true_positive_ranks: IndexArray  # (T,), ascending
    matched_ground_truth_rows: IndexArray  # (T,)
    true_positive_ious: FloatArray  # (T,)
    is_evaluated: BoolArray  # (N,), false if neither a true nor a false positive
    count_objects: WeightedMetric  # the number of non-ignored objects per class

    @cached_property
    def is_true_positive(self) -> BoolArray:
        """The (N,) mask of the true positives."""
        mask = np.zeros(len(self.is_evaluated), bool)
        mask[self.true_positive_ranks] = True
        return mask

    @cached_property
    def ious(self) -> FloatArray:
        """The (N,) IoU of each true positive with its object, and 0 for other detections."""
        overlaps = np.zeros(len(self.is_evaluated))
        overlaps[self.true_positive_ranks] = self.true_positive_ious
        return overlaps

    def compute_keep_mask(self, scores: FloatArray, threshold: float) -> BoolArray:
        """Return the (N,) mask of the evaluated detections with `scores` >= `threshold`."""
        return self.is_evaluated & (scores >= threshold)

    def build_class_sums(
        self, selection_mask: BoolArray, values: np.ndarray | None = None
    ) -> WeightedMetric:
        """Build the per-class sum of `values` over `selection_mask`, or the count for None."""
        labels = self.ranking.labels[selection_mask]
        image_indices = self.ranking.image_indices[selection_mask]
        class_count = len(self.ranking.class_offsets) - 1
        return build_group_sums(
            labels, class_count, image_indices, None if values is None else values[selection_mask]
        )

    def exclude_absent_classes(self, per_class_metric: WeightedMetric) -> WeightedMetric:
        """Wrap `per_class_metric` so that it is NaN for a class without objects."""
        return lambda weights: np.where(
            self.count_objects(weights) > 0, per_class_metric(weights), np.nan
        )


class Matcher:
    """Matches one dataset's detections at any IoU, and caches the overlaps and matches."""

    def __init__(
        self,
        ground_truth: Dataset,
        detections: DetectionTable,
        max_detections: int | None = None,
        overlap_calculator: OverlapCalculator | None = None,
    ) -> None:
        self.ground_truth = ground_truth
        self.detections = detections
        self.ranking = rank_detections(ground_truth, detections, max_detections)
        self._min_cached_iou = 0.5  # pairs below this are not computed until they are needed
        self._overlap_calculator = overlap_calculator or BoxOverlapCalculator(
            ground_truth, detections
        )
        self._is_ignored = ground_truth.ignored
        self._sorted_pairs_cache: dict[MatchingProtocol, OverlapPairs] = {}
        self._candidate_pairs_cache: dict[
            tuple[MatchingProtocol, AreaRange | None], OverlapPairs
        ] = {}
        self._object_counter_cache: dict[AreaRange | None, WeightedMetric] = {}
        self._matches_cache: dict[tuple[float, MatchingProtocol, AreaRange | None], Matches] = {}

    def match_detections(
        self,
        iou_threshold: float,
        protocol: MatchingProtocol = "coco",
        area_range: AreaRange | None = None,
    ) -> Matches:
        """Match at an IoU of `iou_threshold` or more.

        With the COCO protocol, `area_range` restricts the objects to an area in square pixels.
        """
        if 0 < iou_threshold < self._min_cached_iou:
            self._min_cached_iou = iou_threshold
            self._sorted_pairs_cache, self._candidate_pairs_cache = {}, {}
        key = (iou_threshold, protocol, area_range)
        if key not in self._matches_cache:
            self._matches_cache[key] = self._compute_matches(*key)
        return self._matches_cache[key]

    def _compute_matches(
        self, iou_threshold: float, protocol: MatchingProtocol, area_range: AreaRange | None
    ) -> Matches:
        is_target_box = ~self._is_ignored
        is_evaluated = np.ones(len(self.ranking.rows), bool)
        if area_range is not None:
            is_target_box &= _is_in_area_range(self.ground_truth.areas, area_range)
            detection_areas = self._overlap_calculator.detection_areas
            is_evaluated = _is_in_area_range(detection_areas, area_range)[self.ranking.rows]
        if iou_threshold > 0:
            candidate_pairs = self._get_candidate_pairs(protocol, area_range, is_target_box)
            assigned_pairs = assign_candidate_pairs(
                candidate_pairs[np.flatnonzero(candidate_pairs.overlaps >= iou_threshold)],
                self._is_ignored,
            )
        elif protocol == "coco" and area_range is None:
            assigned_pairs = assign_at_zero_iou(
                self.ground_truth, self.ranking, self._overlap_calculator
            )
        else:
            raise ValueError(
                'iou_threshold=0 requires protocol="coco" and area_range=None, '
                f"not {protocol!r} and {area_range}."
            )

        if self.ground_truth.is_ignore_region.any():
            coverage_threshold = iou_threshold or _ZERO_IOU_REGION_COVERAGE
            is_evaluated &= self._ignore_region_coverage < coverage_threshold
        is_true_positive = is_target_box[assigned_pairs.ground_truth_rows]
        is_evaluated[assigned_pairs.detection_ranks] = is_true_positive
        rank_order = argsort_stable(assigned_pairs.detection_ranks[is_true_positive])
        true_positives = assigned_pairs[np.flatnonzero(is_true_positive)[rank_order]]
        if area_range not in self._object_counter_cache:
            labels = self.ground_truth.labels[is_target_box]
            image_indices = self.ground_truth.image_indices[is_target_box]
            self._object_counter_cache[area_range] = build_group_sums(
                labels, len(self.ground_truth.classes), image_indices
            )
        return Matches(
            self.ranking,
            iou_threshold,
            true_positives.detection_ranks,
            true_positives.ground_truth_rows,
            true_positives.overlaps,
            is_evaluated,
            self._object_counter_cache[area_range],
        )

    @cached_property
    def _ignore_region_coverage(self) -> FloatArray:
        """The (N,) largest fraction of each detection's box that one ignored region covers."""
        ranking = self.ranking
        regions = filter_dataset_boxes(self.ground_truth, self.ground_truth.is_ignore_region)
        regions = replace(regions, classes=("any",), labels=np.zeros_like(regions.labels))
        ranking_by_image = replace(
            ranking,
            group_keys=ranking.image_indices,
            ranks_sorted_by_group=argsort_stable(ranking.image_indices),
        )
        overlap_calculator = BoxOverlapCalculator(regions, self.detections)
        pairs = find_overlap_pairs(
            regions, self.detections, ranking_by_image, overlap_calculator, regions.crowd, 1e-9
        )
        coverage = np.zeros(len(ranking.rows))
        np.maximum.at(coverage, pairs.detection_ranks, pairs.overlaps)
        return coverage

    def _get_candidate_pairs(
        self, protocol: MatchingProtocol, area_range: AreaRange | None, is_target_box: BoolArray
    ) -> OverlapPairs:
        """Return each detection's candidate pairs in order of preference.

        VOC has one candidate per detection. COCO lists the boxes outside `is_target_box` last.
        """
        if (protocol, area_range) not in self._candidate_pairs_cache:
            pairs = self._get_sorted_pairs(protocol)
            self._candidate_pairs_cache[protocol, area_range] = (
                pairs[np.flatnonzero(mark_run_starts(pairs.detection_ranks))]
                if protocol == "voc"
                else _sort_within_detections(pairs, ~is_target_box[pairs.ground_truth_rows])
            )
        return self._candidate_pairs_cache[protocol, area_range]

    def _get_sorted_pairs(self, protocol: MatchingProtocol) -> OverlapPairs:
        """Return each detection's pairs by descending overlap.

        In a tie, COCO prefers the last box and VOC the first.
        """
        if protocol not in self._sorted_pairs_cache:
            is_crowd = self.ground_truth.crowd & (protocol == "coco")
            pairs = find_overlap_pairs(
                self.ground_truth,
                self.detections,
                self.ranking,
                self._overlap_calculator,
                is_crowd,
                self._min_cached_iou,
            )
            if self.ground_truth.is_ignore_region.any():
                pairs = pairs[
                    np.flatnonzero(~self.ground_truth.is_ignore_region[pairs.ground_truth_rows])
                ]
            tie_breakers = (
                -pairs.ground_truth_rows if protocol == "coco" else pairs.ground_truth_rows
            )
            self._sorted_pairs_cache[protocol] = _sort_within_detections(
                pairs, tie_breakers, -pairs.overlaps
            )
        return self._sorted_pairs_cache[protocol]


def _is_in_area_range(areas: FloatArray, area_range: AreaRange) -> BoolArray:
    return (areas >= area_range[0]) & (areas <= area_range[1])


def _sort_within_detections(pairs: OverlapPairs, *keys: np.ndarray) -> OverlapPairs:
    """Stably sort each detection's pairs by `keys`, with the last key as the primary one.

    Most detections have a single pair, and are skipped.
    """
    is_first_pair = mark_run_starts(pairs.detection_ranks)
    indices_to_sort = np.flatnonzero(~(is_first_pair & np.roll(is_first_pair, -1)))
    order = np.arange(len(is_first_pair))
    order[indices_to_sort] = indices_to_sort[
        np.lexsort([key[indices_to_sort] for key in (*keys, np.cumsum(is_first_pair))])
    ]
    return pairs[order]
