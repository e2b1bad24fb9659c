"""Operating-point metrics, the confusion matrix, and thresholds under a constraint."""

import numpy as np
import pytest
from metric_cases import (
    build_case,
    build_case_from_scores,
    convert_coco_case,
    generate_tied_coco_case,
    make_box,
)
from reference_metrics import run_cocoeval

from divalign_cli.calibration import ThresholdConstraint, fit_thresholds
from divalign_cli.errors import InputError
from divalign_cli.metrics import ScoreOptions, score
from divalign_cli.metrics.operating_point import compute_confusion_matrix

OPTIONS = ScoreOptions(("map50",))


def compute_operating_point(ground_truth, detections, thresholds=None):
    thresholded_detections = detections
    if thresholds:
        min_scores = np.array([thresholds[name].raw for name in ground_truth.classes])
        thresholded_detections = detections.select_rows(
            detections.scores >= min_scores[detections.labels]
        )
    return score(
        ground_truth, detections, OPTIONS, deployed_detections=thresholded_detections
    ).deployed


@pytest.mark.parametrize("seed", range(5))
def test_counts_match_pycocotools_and_confusion_matrix(seed):
    coco_case = generate_tied_coco_case(seed)
    groups = [
        group for group in run_cocoeval(*coco_case).evalImgs if group and group["aRng"] == [0, 1e10]
    ]
    is_matched, is_ignored = (
        np.hstack([group[key][0] for group in groups]) > 0 for key in ("dtMatches", "dtIgnore")
    )
    ground_truth, detections = convert_coco_case(*coco_case)
    metrics, matrix = (
        compute_operating_point(ground_truth, detections),
        compute_confusion_matrix(ground_truth, detections, 0.5),
    )
    assert metrics.overall.detections == len(coco_case[1])
    assert metrics.overall.true_positive_count == (is_matched & ~is_ignored).sum()
    assert metrics.overall.false_alarms == (~is_matched & ~is_ignored).sum()
    for name, counts in metrics.per_class.items():
        assert matrix[name, name] == counts.true_positive_count
        assert (
            sum(
                count
                for (ground_truth_class, _), count in matrix.items()
                if ground_truth_class == name
            )
            == counts.object_count
        )
        assert (
            sum(count for (_, predicted_class), count in matrix.items() if predicted_class == name)
            == counts.true_positive_count + counts.false_alarms
        )


def test_confusion_matrix_worked_example():
    boxes = [make_box(0), make_box(20), make_box(40, category_id=2), make_box(60, iscrowd=1)]
    records = [
        make_box(0, category_id=2, score=0.9),  # on a car that also has a true positive
        make_box(0, score=0.8),
        make_box(20, category_id=2, score=0.7),
        make_box(60, score=0.6),
    ]
    case = build_case(boxes, records, ("car", "bus"))
    assert compute_confusion_matrix(*case, 0.5) == {
        ("car", "car"): 1,
        ("car", "bus"): 1,
        ("bus", None): 1,
        (None, "bus"): 1,
    }
    assert compute_operating_point(*case).overall.to_json() == {
        "detections": 4,
        "precision": 1 / 3,
        "recall": 1 / 3,
        "false_alarms": 2,
        "false_alarms_per_image": 2,
    }


def test_counts_false_positives_beyond_ap_detection_limit():
    case = build_case([make_box(0)], [make_box(0, score=0.9)] * 150, image_count=2)
    assert compute_operating_point(*case).overall.false_alarms_per_image == 149 / 2


@pytest.mark.parametrize(
    ("constraint", "threshold"),
    [
        (ThresholdConstraint(min_recall=0.125), 0.8),  # precision is still 1 at 0.8
        (ThresholdConstraint(min_recall=0.375), 0.5),  # precision 4/5, against 3/4 at 0.6
        (ThresholdConstraint(min_recall=0.625), 0.2),
        (ThresholdConstraint(min_precision=1), 0.8),
        (ThresholdConstraint(min_precision=0.65), 0.5),  # 0.4 only adds a false positive
        (ThresholdConstraint(0.5, 0.8), 0.5),
    ],
    ids=str,
)
def test_constrained_threshold_worked_examples(constraint, threshold):
    case = build_case_from_scores(
        [0.9, 0.8, 0.7, 0.6, 0.5, 0.4, 0.3, 0.2], [1, 1, 0, 1, 1, 0, 0, 1]
    )
    assert fit_thresholds(*case, OPTIONS, constraint=constraint)["car"].raw == threshold


def test_infeasible_constraint_reports_closest_operating_point():
    with pytest.raises(InputError, match=r"recall 50\.0%, precision 100\.0%"):
        fit_thresholds(
            *build_case_from_scores([0.9, 0.8], [1, 0]),
            OPTIONS,
            constraint=ThresholdConstraint(min_recall=0.6),
        )


def test_other_classes_compensate_for_low_recall_class_with_warning(caplog):
    cars = [make_box(0, image_id=i + 1, score=1 - i / 20) for i in range(18)]
    false_positives = [make_box(50, image_id=i + 1, score=0.99 - i / 20) for i in range(18)]
    case = build_case(
        [*cars, make_box(20, category_id=2), make_box(70, category_id=2)],
        cars + false_positives,
        ("car", "bus"),
        18,
    )
    fitted_thresholds = fit_thresholds(
        *case, OPTIONS, constraint=ThresholdConstraint(min_recall=0.8)
    )
    assert (
        compute_operating_point(*case, fitted_thresholds).overall.true_positive_count == 16
    )  # the cars alone would need 15
    assert "but not bus (no detections)" in caplog.text
    assert fitted_thresholds["bus"].raw == fitted_thresholds["car"].raw


@pytest.mark.parametrize("seed", range(25))
def test_constraint_is_met_whenever_a_pooled_threshold_meets_it(seed):
    ground_truth, detections = convert_coco_case(
        *generate_tied_coco_case(seed, max_boxes=20, max_detections=40)
    )
    pooled_counts = [
        compute_operating_point(
            ground_truth, detections.select_rows(detections.scores >= threshold)
        ).overall
        for threshold in np.unique(detections.scores)
    ]
    for constraint in (
        ThresholdConstraint(0.1),
        ThresholdConstraint(0.3),
        ThresholdConstraint(None, 0.2),
        ThresholdConstraint(None, 0.5),
        ThresholdConstraint(0.15, 0.15),
    ):

        def meets_constraint(counts, constraint=constraint):
            recall, precision = constraint.min_recall or 0, constraint.min_precision or 0
            return (
                counts.true_positive_count
                and counts.recall >= recall
                and counts.precision >= precision
            )

        try:
            fitted_thresholds = fit_thresholds(
                ground_truth, detections, OPTIONS, constraint=constraint
            )
        except InputError:
            assert not any(map(meets_constraint, pooled_counts))
        else:
            assert meets_constraint(
                compute_operating_point(ground_truth, detections, fitted_thresholds).overall
            )
