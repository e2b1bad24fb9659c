"""The `Detections` record as a container."""

from dataclasses import replace

import numpy as np
import pytest

import divalign_cli
from divalign_cli.api.load import Model
from divalign_cli.structures import Detections

DETECTIONS = Detections(
    np.arange(16, dtype=np.float32).reshape(4, 4),
    np.array([0.9, 0.7, 0.5, 0.3]),
    np.array([1, 0, 1, 2]),
    np.array(list("abcd"), np.dtypes.StringDType()),
    embedding=np.array([0.6, 0.8]),
)


def test_package_exports_detections_and_model():
    assert (divalign_cli.Detections, divalign_cli.Model) == (Detections, Model)


def test_length_is_row_count():
    assert (len(DETECTIONS), len(DETECTIONS[:0])) == (4, 0)
    assert (bool(DETECTIONS), bool(DETECTIONS[:0])) == (True, False)


@pytest.mark.parametrize(
    ("index", "expected_rows"),
    [
        pytest.param(DETECTIONS.labels == 1, [0, 2], id="mask"),
        pytest.param(np.array([3, 0]), [3, 0], id="array"),
        pytest.param([1, 1], [1, 1], id="list"),
        pytest.param([], [], id="empty-list"),
        pytest.param(slice(1, 3), [1, 2], id="slice"),
        pytest.param(2, [2], id="int"),
        pytest.param(np.int64(-1), [3], id="negative-numpy-int"),
    ],
)
def test_indexing_selects_rows_of_every_column(index, expected_rows):
    selected = DETECTIONS[index]
    assert selected.boxes_xyxy.shape == (len(expected_rows), 4)
    for name in ("boxes_xyxy", "scores", "labels", "segmentations"):
        expected_values = [getattr(DETECTIONS, name).tolist()[row] for row in expected_rows]
        assert getattr(selected, name).tolist() == expected_values
    assert selected.embedding is DETECTIONS.embedding


def test_iteration_yields_single_rows():
    rows = list(DETECTIONS)
    assert list(map(len, rows)) == [1] * 4
    assert Detections.concatenate(rows) == DETECTIONS
    assert list(DETECTIONS[:0]) == []
    with pytest.raises(IndexError):
        DETECTIONS[4]


def test_equality_compares_rows_and_ignores_embedding():
    assert replace(DETECTIONS[np.arange(4)], embedding=None) == DETECTIONS
    for name in ("boxes_xyxy", "scores", "labels", "segmentations"):
        assert replace(DETECTIONS, **{name: getattr(DETECTIONS, name)[::-1]}) != DETECTIONS
    for other in (DETECTIONS[:3], replace(DETECTIONS, segmentations=None), None):
        assert other != DETECTIONS


def test_repr_summarizes_first_rows():
    without_masks = replace(DETECTIONS, segmentations=None)
    assert repr(without_masks[:0]) == "Detections(0)"
    assert repr(without_masks[0]) == "Detections(1: label 1 score 0.90 box [0, 1, 2, 3])"
    assert repr(DETECTIONS).startswith("Detections(4 with masks: label 1")
    assert repr(DETECTIONS).endswith("score 0.50 box [8, 9, 10, 11]; ...)")
