"""Vectorised greedy assignment of detections to ground-truth boxes, by descending score."""

import numpy as np

from divalign_cli.datasets.dataset import Dataset
from divalign_cli.metrics.arrays import (
    BoolArray,
    argsort_stable,
    concatenate_ranges,
    mark_run_starts,
)
from divalign_cli.metrics.overlaps import OverlapCalculator, OverlapPairs
from divalign_cli.metrics.ranking import RankedDetections, compute_group_keys

_NO_PAIR = -1


def assign_candidate_pairs(candidate_pairs: OverlapPairs, is_reusable: BoolArray) -> OverlapPairs:
    """Assign each detection its first candidate box that is not taken by a higher-ranked one.

    This is Gale and Shapley's deferred acceptance, with all boxes preferring higher-ranked
    detections. In each round, every unassigned detection proposes its next candidate pair and each
    box accepts its best proposal so far. A whole dataset converges in a few rounds.

    `candidate_pairs` lists each detection's pairs in order of preference. `is_reusable` marks the
    ground-truth boxes that accept any number of detections.
    """
    is_first_candidate = mark_run_starts(candidate_pairs.detection_ranks)
    # The appended element is the one that `_NO_PAIR` indexes.
    has_next = np.append(~np.roll(is_first_candidate, -1), False)
    best_ranks = np.full(len(is_reusable), np.iinfo(np.int64).max)
    accepted_pairs = np.full(len(is_reusable), _NO_PAIR)  # per box, an index into the pairs
    reusable_box_pairs = []
    proposals = np.flatnonzero(is_first_candidate)
    while proposals.size:
        targets_reusable_box = is_reusable[candidate_pairs.ground_truth_rows[proposals]]
        reusable_box_pairs.append(proposals[targets_reusable_box])
        proposals = proposals[~targets_reusable_box]
        box_rows = candidate_pairs.ground_truth_rows[proposals]
        ranks = candidate_pairs.detection_ranks[proposals]
        np.minimum.at(best_ranks, box_rows, ranks)
        accepted_indices = np.flatnonzero(best_ranks[box_rows] == ranks)
        # Swap each winner with the pair that its box had accepted, which is now rejected.
        displaced_pairs = accepted_pairs[box_rows[accepted_indices]]
        accepted_pairs[box_rows[accepted_indices]] = proposals[accepted_indices]
        proposals[accepted_indices] = displaced_pairs
        proposals = proposals[has_next[proposals]] + 1
    return candidate_pairs[
        np.concatenate([accepted_pairs[accepted_pairs != _NO_PAIR], *reusable_box_pairs])
    ]


def assign_at_zero_iou(
    ground_truth: Dataset, ranking: RankedDetections, overlap_calculator: OverlapCalculator
) -> OverlapPairs:
    """Apply COCO's matching at an IoU threshold of 0, where a match needs no overlap.

    Listing every candidate pair would take quadratic memory. Instead, iteration n assigns the n-th
    ranked detection of every group that still has an unmatched object.
    """
    sort_keys = (
        2 * compute_group_keys(ground_truth, ground_truth.image_indices, ground_truth.labels)
        + ground_truth.ignored
    )
    sort_keys = np.where(ground_truth.is_ignore_region, 0, sort_keys + 1)  # key 0 is no group
    sorted_rows = argsort_stable(sort_keys)  # each group's objects, then its ignored boxes
    group_starts, ignored_starts, group_ends = (
        np.searchsorted(sort_keys[sorted_rows], 2 * ranking.group_keys + offset)
        for offset in (1, 2, 3)
    )
    object_counts = ignored_starts - group_starts

    # Once all objects of a group are matched, further detections match its first ignored box.
    surplus_ranks = np.flatnonzero(
        (ranking.ranks_within_group >= object_counts) & (group_ends > ignored_starts)
    )
    assigned_pairs = [
        OverlapPairs(
            surplus_ranks, sorted_rows[ignored_starts[surplus_ranks]], np.zeros(len(surplus_ranks))
        )
    ]
    matchable_ranks = np.flatnonzero(ranking.ranks_within_group < object_counts)
    matchable_ranks = matchable_ranks[argsort_stable(ranking.ranks_within_group[matchable_ranks])]
    is_matched = np.zeros(len(sorted_rows), bool)
    iteration_starts = np.flatnonzero(mark_run_starts(ranking.ranks_within_group[matchable_ranks]))
    for ranks in np.split(matchable_ranks, iteration_starts)[1:]:
        box_rows = sorted_rows[concatenate_ranges(group_starts[ranks], object_counts[ranks])]
        box_rows = box_rows[~is_matched[box_rows]]
        unmatched_counts = object_counts[ranks] - ranking.ranks_within_group[ranks]
        overlaps = overlap_calculator.compute_overlaps(
            np.repeat(ranking.rows[ranks], unmatched_counts), box_rows, ground_truth.crowd[box_rows]
        )
        starts = np.cumsum(unmatched_counts) - unmatched_counts
        max_overlaps = np.maximum.reduceat(overlaps, starts)
        is_max_overlap = overlaps == np.repeat(max_overlaps, unmatched_counts)
        best_box_rows = np.maximum.reduceat(box_rows * is_max_overlap, starts)  # last box in a tie
        is_matched[best_box_rows] = True
        assigned_pairs.append(OverlapPairs(ranks, best_box_rows, max_overlaps))
    return OverlapPairs.concatenate(assigned_pairs)
