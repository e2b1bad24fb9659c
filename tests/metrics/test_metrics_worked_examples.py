"""Small cases with worked expected values, and the validation of options and scores."""

import json
import subprocess
import sys
import tracemalloc

import numpy as np
import pytest
from metric_cases import build_case, build_case_from_scores, make_box

from divalign_cli.calibration import PlattCalibrator, fit_thresholds
from divalign_cli.calibration.thresholds import ClassThreshold
from divalign_cli.errors import InputError
from divalign_cli.metrics import METRICS, ScoreOptions, compute_max_detections, reliability, score
from divalign_cli.metrics.matching import Matcher

BOX_METRICS = tuple(name for name in METRICS if not name.startswith("mask-"))


def compute_values(case, *metrics, **options):
    return score(*case, ScoreOptions(metrics, **options)).values


def test_all_point_11_point_and_101_point_ap():
    # TP, FP, TP on three objects: precision 1 up to recall 1/3, then 2/3 up to 2/3.
    case = build_case_from_scores([0.9, 0.8, 0.7], [True, False, True])
    assert compute_values(case, "voc12", "voc07", "map50") == pytest.approx(
        {"voc12": 5 / 9, "voc07": (4 + 3 * 2 / 3) / 11, "map50": (34 + 33 * 2 / 3) / 101}
    )


def test_only_coco_falls_back_to_second_best_box():
    case = build_case([make_box(0), make_box(2)], [make_box(0, score=0.9), make_box(0, score=0.8)])
    assert compute_values(case, "voc12", "map50") == {"voc12": 0.5, "map50": 1}


def test_all_detections_on_difficult_box_are_ignored():
    records = [make_box(50, score=0.9), make_box(50, score=0.8), make_box(0, score=0.7)]
    scores = score(
        *build_case([make_box(0), make_box(50, difficult=1)], records),
        ScoreOptions(("voc12", "map50")),
    )
    assert scores.values == {"voc12": 1, "map50": 1}
    assert (scores.tally.detections, scores.tally.object_count) == (1, 1)


@pytest.mark.parametrize(("flag", "expected_map50"), [("iscrowd", 1), ("difficult", 0.5)])
def test_small_enclosed_detection_is_ignored_only_in_coco_crowd(flag, expected_map50):
    boxes = [make_box(0), make_box(40, w=50, h=50, **{flag: 1})]
    case = build_case(boxes, [make_box(50, score=0.9), make_box(0, score=0.7)])
    assert compute_values(case, "voc12", "map50") == {"voc12": 0.5, "map50": expected_map50}


def test_iou_option_affects_map50_and_voc_but_not_map():
    case = build_case([make_box(0)], [make_box(0, h=6.2, score=0.9)])
    names = ("map50", "voc12", "map")
    assert compute_values(case, *names, iou=0.62) == pytest.approx(
        {"map50": 1, "voc12": 1, "map": 0.3}
    )
    assert compute_values(case, *names, iou=0.7) == pytest.approx(
        {"map50": 0, "voc12": 0, "map": 0.3}
    )


def test_class_without_objects_counts_only_in_pooled_d_ece():
    records = [make_box(0, score=0.85), make_box(50, category_id=2, score=0.45)]
    scores = score(
        *build_case([make_box(0)], records, classes=("car", "bus")), ScoreOptions(BOX_METRICS)
    )
    assert [name for name, value in scores.per_class["bus"].items() if value is not None] == [
        "d-ece"
    ]
    assert scores.values["map50"] == 1
    assert scores.values["d-ece"] == pytest.approx((0.15 + 0.45) / 2)


def test_d_ece_with_detection_count_and_recall():
    case = build_case_from_scores([1.0, 0.9, 0.55, 0.5, 0.2], [True, False, True, True, True])
    scores = score(*case, ScoreOptions())
    assert scores.values["d-ece"] == pytest.approx((2 * 0.45 + 2 * 0.475) / 4)
    assert (scores.tally.detections, scores.tally.found) == (4, 3 / 5)
    assert reliability(*case, ScoreOptions()).counts.tolist() == [0, 0, 0, 0, 0, 2, 0, 0, 0, 2]


def test_bin_below_min_count_adds_no_error_but_counts_in_denominator():
    case = build_case_from_scores([0.95, 0.95, 0.55], [True, False, True])
    assert compute_values(case, "d-ece", min_bin_count=2)["d-ece"] == pytest.approx(2 * 0.45 / 3)


@pytest.mark.parametrize(
    ("feature", "expected_d_ece"), [("cx", 0.5), ("cy", 0), ("w", 0), ("h", 0.5)]
)
def test_box_feature_separates_errors_that_cancel(feature, expected_d_ece):
    case = build_case([make_box(0)], [make_box(0, score=0.5), make_box(80, y=-30, h=70, score=0.5)])
    assert compute_values(case, "d-ece", box_features=(feature,))["d-ece"] == expected_d_ece


def test_box_features_need_image_sizes():
    ground_truth, detections = build_case_from_scores([0.9], [True])
    ground_truth.sizes_hw[:] = 0
    with pytest.raises(InputError, match=r"need image sizes, and 1\.jpg has none"):
        score(ground_truth, detections, ScoreOptions(box_features=("cx",)))


def test_localisation_aware_errors():
    records = [make_box(0, h=8, score=0.7), make_box(50, h=4, score=0.7), make_box(80, score=0.5)]
    assert compute_values(
        build_case([make_box(0), make_box(50)], records), "laece0", "laace0", "lrp"
    ) == pytest.approx(
        {"laece0": (2 * 0.1 + 0.5) / 3, "laace0": (0.1 + 0.3 + 0.5) / 3, "lrp": (0.4 + 2 + 1) / 4}
    )


def test_lrp_threshold_never_splits_tied_scores():
    case = build_case_from_scores([0.9] + [0.6] * 8, [True, True] + [False] * 7)
    assert fit_thresholds(*case, ScoreOptions())["car"].raw == 0.6
    boxes, records = (
        [make_box(0), make_box(20)],
        [make_box(0, score=0.9), *(make_box(20, score=0.6) for _ in range(5))],
    )
    assert fit_thresholds(*build_case(boxes, records), ScoreOptions())["car"].raw == 0.9


def test_class_with_under_ten_true_positives_uses_pooled_threshold():
    cars = [make_box(0, image_id=i + 1) for i in range(10)]
    buses = [annotation | {"category_id": 2} for annotation in cars[:9]]
    records = [car | {"score": 0.75} for car in cars] + [bus | {"score": 0.5} for bus in buses]
    case = build_case(cars + buses, records, ("car", "bus"), image_count=10)
    assert fit_thresholds(*case, ScoreOptions(), PlattCalibrator(2, 0)) == {
        "car": ClassThreshold(0.75, pytest.approx(0.9), pooled=False, fitted=0.75),
        "bus": ClassThreshold(0.5, pytest.approx(0.5), pooled=True, fitted=0.5),
    }


def test_no_detections_give_zero_ap_and_undefined_calibration_errors():
    document = score(*build_case([make_box(0)], []), ScoreOptions(BOX_METRICS)).to_json()
    document = json.loads(json.dumps(document, allow_nan=False))
    assert [document[name] for name in BOX_METRICS if name != "coco"] == [0] * 4 + [None] * 3 + [1]
    assert (document["detections"], document["found"], document["coco"]["APl"]) == (0, 0, None)


def test_no_objects_leave_only_d_ece_defined():
    scores = score(*build_case([], [make_box(0, score=0.6)]), ScoreOptions(BOX_METRICS))
    assert {name: value for name, value in scores.values.items() if value is not None} == {
        "d-ece": 0.6
    }
    assert scores.tally.found is None


def build_dense_case(count):
    boxes = [make_box(20 * (i % 50), 20 * (i // 50)) for i in range(count)]
    return build_case(boxes, [annotation | {"score": 0.9} for annotation in boxes])


def test_default_detection_limit_increases_with_warning_for_dense_images(caplog):
    assert compute_values(build_dense_case(200), "voc12", max_detections=100) == {"voc12": 0.5}
    assert not caplog.text
    assert compute_values(build_dense_case(200), "voc12") == {"voc12": 1}
    assert "up to 200 objects" in caplog.text


@pytest.mark.parametrize(
    ("arguments", "expected_limit"),
    [
        ({}, 100),
        ({"default_limit": 60}, 60),
        ({"default_limit": 59}, 120),
        ({"min_detections_per_object": 2}, 120),
        ({"default_limit": 39, "per_class": True}, 39),
        ({"default_limit": 38, "per_class": True}, 78),
    ],
)
def test_detection_limit_for_40_cars_and_20_buses_with_one_car_ignored(arguments, expected_limit):
    boxes = [
        make_box(0, iscrowd=1),
        *[make_box(0)] * 39,
        *[make_box(0, category_id=2)] * 20,
        make_box(0, image_id=2),
    ]
    assert (
        compute_max_detections(build_case(boxes, [], ("car", "bus"), image_count=2)[0], **arguments)
        == expected_limit
    )


def test_matcher_recomputes_cached_pairs_for_lower_iou_threshold():
    matcher = Matcher(*build_case([make_box(0)], [make_box(0, h=3, score=0.9)]))
    assert [matcher.match_detections(iou).is_true_positive.tolist() for iou in (0.5, 0.2)] == [
        [False],
        [True],
    ]


def test_memory_is_subquadratic_on_dense_image():
    case = build_dense_case(3000)
    tracemalloc.start()
    try:
        result = compute_values(case, "map", "laace0")
        peak_bytes = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert result == pytest.approx({"map": 1, "laace0": 0.1})
    assert peak_bytes < 3000 * 3000


def test_matcher_accepts_custom_overlap_calculator():
    class StubOverlapCalculator:
        detection_areas = np.ones(2)

        def compute_overlaps(self, detection_rows, ground_truth_rows, is_crowd):
            return np.array([0.2, 0.7])[detection_rows]

    case = build_case([make_box(0)], [make_box(0, score=0.9), make_box(0, score=0.8)])
    assert Matcher(*case, overlap_calculator=StubOverlapCalculator()).match_detections(
        0.5
    ).ious.tolist() == [
        0,
        0.7,
    ]


def test_scores_outside_unit_interval_are_valid_only_for_ap():
    case = build_case_from_scores([90, -3], [True, False])
    assert compute_values(case, "voc12") == {"voc12": 0.5}
    with pytest.raises(InputError, match="detection 1 has 90"):
        compute_values(case, "d-ece")


def test_rejects_nan_score():
    with pytest.raises(InputError, match="NaN"):
        compute_values(build_case_from_scores([np.nan], [True]), "map50")


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"metrics": ("dece",)}, 'Did you mean "d-ece"'),
        ({"metrics": ()}, "at least one metric"),
        ({"iou": 50}, "not 50"),
        ({"iou": 0, "metrics": ("voc07",)}, "above 0"),
        ({"threshold": float("nan")}, "not nan"),
        ({"bins": 0}, "bins must be from 1"),
        ({"max_detections": 0}, "at least 1"),
        ({"box_features": ("area",)}, "cx, cy, w, h"),
        ({"min_bin_count": 0}, "at least 1"),
    ],
)
def test_rejects_invalid_options(options, message):
    with pytest.raises(InputError, match=message):
        ScoreOptions(**options)


def test_torch_scipy_and_matplotlib_are_imported_lazily():
    code = (
        "import sys, divalign_cli.metrics, divalign_cli.reports.reliability\n"
        "print(sorted({'torch', 'scipy', 'matplotlib'} & set(sys.modules)))"
    )
    assert subprocess.check_output([sys.executable, "-c", code], text=True).strip() == "[]"
