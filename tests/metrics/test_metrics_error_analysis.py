"""Precision-recall curves and false positive types."""

import numpy as np
import pytest
from metric_cases import build_case, convert_coco_case, generate_tied_coco_case, make_box
from reference_metrics import run_cocoeval

from divalign_cli.metrics import ScoreOptions
from divalign_cli.metrics.error_analysis import analyze_errors


def test_precision_curves_match_pycocotools():
    case = generate_tied_coco_case(0)
    evaluator = run_cocoeval(*case)
    curves = analyze_errors(*convert_coco_case(*case), ScoreOptions(iou=0.75), 0).precision_curves
    assert set(curves) == {"class 3", "class 7"}  # class 5 has no objects
    for index, name in [(0, "class 3"), (2, "class 7")]:
        np.testing.assert_allclose(curves[name], evaluator.eval["precision"][5, :, index, 0, -1])


def test_classifies_top_false_positive_per_image_by_descending_score():
    boxes = [make_box(0, image_id=i) for i in range(1, 6)] + [make_box(0, image_id=6, iscrowd=1)]
    records = [
        make_box(0, score=0.99),
        make_box(0, score=0.5),
        make_box(0, image_id=2, category_id=2, score=0.6),
        make_box(5, image_id=3, score=0.7),
        make_box(5, image_id=4, category_id=2, score=0.8),
        make_box(50, image_id=5, score=0.85),
        make_box(70, image_id=5, score=0.9),
        make_box(0, image_id=6, score=0.95),
    ]
    case = build_case(boxes, records, ("car", "bus"), 6)
    false_positives = analyze_errors(*case, ScoreOptions(), 9).false_positives
    assert [
        (
            false_positive.score,
            false_positive.error_type,
            false_positive.ground_truth_row,
            false_positive.iou,
        )
        for false_positive in false_positives
    ] == [
        (0.9, "background", None, 0),
        (0.8, "wrong class, loose box", 3, pytest.approx(1 / 3)),
        (0.7, "loose box", 2, pytest.approx(1 / 3)),
        (0.6, "wrong class", 1, 1),
        (0.5, "duplicate", 0, 1),
    ]
    assert [
        false_positive.image_index
        for false_positive in analyze_errors(*case, ScoreOptions(), 2).false_positives
    ] == [
        4,
        3,
    ]
