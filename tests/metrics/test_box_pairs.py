"""The sparse IoU join, against torchvision's dense `box_iou`."""

import numpy as np
import pytest
import torch
from hypothesis import example, given
from hypothesis import strategies as st
from torchvision.ops import box_iou

from divalign_cli.metrics.box_pairs import find_overlapping_pairs


def sample_boxes(rng, count, extent_xy):
    """Integer coordinates make ties, duplicates and zero-area boxes frequent."""
    corners = rng.integers(0, extent_xy, (count, 2))
    return np.hstack([corners, corners + rng.integers(0, 12, (count, 2))]).astype(np.float32)


@given(
    seed=st.integers(0, 10**6),
    first_count=st.integers(0, 150),
    second_count=st.integers(0, 150),
    extent_xy=st.sampled_from([(1, 1), (8, 8), (60, 3), (3, 60)]),
    min_iou=st.sampled_from([0.5, 0.75, 0.9]),
)
@example(seed=0, first_count=0, second_count=5, extent_xy=(8, 8), min_iou=0.5)
@example(seed=0, first_count=5, second_count=0, extent_xy=(8, 8), min_iou=0.5)
def test_pairs_match_torchvision(seed, first_count, second_count, extent_xy, min_iou):
    rng = np.random.default_rng(seed)
    first, second = (sample_boxes(rng, count, extent_xy) for count in (first_count, second_count))
    expected_ious = box_iou(torch.tensor(first).double(), torch.tensor(second).double()).numpy()
    first_rows, second_rows, ious = find_overlapping_pairs(first, second, min_iou)
    pairs = np.column_stack([first_rows, second_rows]).tolist()
    assert sorted(pairs) == np.argwhere(expected_ious > min_iou).tolist()
    assert ious == pytest.approx(expected_ious[first_rows, second_rows])
