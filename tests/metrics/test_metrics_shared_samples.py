"""Metrics on the samples in ../shared/data, against the stored values of the original tools.

These tests skip where that directory is absent. `test_metrics_reference_values.py` covers the same
metrics in every clone.
"""

import json
from statistics import fmean

import numpy as np
import pytest
import reference_metrics as reference
from metric_cases import convert_coco_case

from divalign_cli import evaluate
from divalign_cli.calibration import fit_thresholds
from divalign_cli.datasets import load_dataset
from divalign_cli.datasets.results import read_results
from divalign_cli.metrics import ScoreOptions, score
from divalign_cli.metrics.calibration_errors import build_laace_metric, build_laece_metric
from divalign_cli.metrics.lrp import build_lrp_metric, compute_lrp_components
from divalign_cli.metrics.matching import Matcher
from divalign_cli.metrics.weighted_metrics import evaluate_unweighted


def make_approx(expected):
    return pytest.approx(expected, abs=1e-6)


def read_json(path):
    return json.loads(path.read_text())


def get_defined_class_values(scores, metric):
    return {name: row[metric] for name, row in scores.per_class.items() if row[metric] is not None}


@pytest.fixture(scope="module")
def coco_case(shared_data):
    directory = shared_data / "calibration"
    return read_json(directory / "ground-truth.json"), read_json(directory / "detections.json")


@pytest.fixture(scope="module")
def expected_values(shared_data):
    return read_json(shared_data / "calibration" / "expected.json")


@pytest.mark.parametrize(
    ("metric", "key"), [("voc07", "AP_11_point_per_class"), ("voc12", "AP_all_point_per_class")]
)
def test_voc_ap_and_its_reference_match_voc_eval(coco_case, expected_values, metric, key):
    expected = make_approx(expected_values["voc"][key])
    scores = score(*convert_coco_case(*coco_case), ScoreOptions((metric,)))
    assert get_defined_class_values(scores, metric) == expected
    assert {
        category["name"]: reference.compute_voc_ap(*coco_case, category)[metric]
        for category in coco_case[0]["categories"]
    } == expected


@pytest.mark.parametrize("index", range(6))
def test_d_ece_and_its_reference_match_netcal(coco_case, expected_values, index):
    expected = expected_values["d_ece"]["cases"][index]
    options = ScoreOptions(
        threshold=expected["score_threshold"],
        bins=expected["bins"],
        min_bin_count=expected["sample_threshold"],
        box_features=expected["features"][1:],
    )
    scores = score(*convert_coco_case(*coco_case), options)
    assert scores.values["d-ece"] == make_approx(expected["d_ece"])

    matches = reference.match_with_pycocotools(*coco_case, options.iou)
    assert reference.compute_d_ece(
        reference.select_matches(matches, options.threshold),
        options.bins,
        options.box_features,
        options.min_bin_count,
    ) == make_approx(expected["d_ece"])


@pytest.mark.parametrize("index", range(6))
def test_laece_laace_and_lrp_match_detection_calibration(coco_case, expected_values, index):
    expected = expected_values["localisation_aware"]["cases"][index]
    case = convert_coco_case(*coco_case)
    matches = Matcher(*case).match_detections(expected["tau"])
    scores, threshold = matches.ranking.scores, expected["score_threshold"]
    if threshold == "lrp-optimal":
        thresholds = fit_thresholds(*case, ScoreOptions(iou=expected["tau"]))
        raw_thresholds = {name: threshold.raw for name, threshold in thresholds.items()}
        assert raw_thresholds == make_approx(expected["class_thresholds"])
        threshold = np.array(list(raw_thresholds.values()))[matches.ranking.labels]
    keep_mask = matches.compute_keep_mask(scores, threshold)

    assert keep_mask.sum() == expected["detections"]
    for name, metric in [
        ("laece", build_laece_metric(matches, scores, keep_mask, 25)),
        ("laace", build_laace_metric(matches, scores, keep_mask)),
        ("lrp", build_lrp_metric(matches, keep_mask)),
    ]:
        assert evaluate_unweighted(metric).mean() == make_approx(expected[name]), name
    assert list(compute_lrp_components(matches, keep_mask).values()) == make_approx(
        [expected[name] for name in ("lrp_loc", "lrp_fp", "lrp_fn")]
    )


@pytest.mark.parametrize("index", range(6))
def test_reference_laece_laace_and_lrp_match_detection_calibration(
    coco_case, expected_values, index
):
    expected = expected_values["localisation_aware"]["cases"][index]
    iou = expected["tau"]
    matches = reference.match_with_pycocotools(*coco_case, iou)
    class_rows = []
    for name, object_count in reference.count_objects(coco_case[0]).items():
        class_matches = reference.select_matches(matches, 0, name)
        threshold = expected["score_threshold"]
        if threshold == "lrp-optimal":
            threshold = reference.find_lrp_optimal_threshold(class_matches, object_count, iou)
            assert threshold == make_approx(expected["class_thresholds"][name])
        class_matches = reference.select_matches(class_matches, threshold)
        class_rows.append(
            [
                reference.compute_laece(class_matches),
                reference.compute_laace(class_matches),
                reference.compute_lrp(class_matches, object_count, iou),
                *reference.compute_lrp_components(class_matches, object_count),
            ]
        )
    assert list(map(fmean, zip(*class_rows, strict=True))) == make_approx(
        [expected[name] for name in ("laece", "laace", "lrp", "lrp_loc", "lrp_fp", "lrp_fn")]
    )


@pytest.mark.parametrize("name", ["bbox", "bbox_without_crowds"])
def test_box_statistics_on_coco_val2014(shared_data, name):
    directory = shared_data / "formats/coco-val2014"
    expected = read_json(directory / "expected.json")["metrics"][name]
    ground_truth = load_dataset(
        directory / expected["ground_truth_file"], "test", check_images=False
    )
    detections = read_results(directory / expected["results_file"], ground_truth)
    scores = score(ground_truth, detections, ScoreOptions(("coco",)))
    assert scores.to_json()["coco"] == make_approx(expected["stats"])


def test_mask_statistics_on_coco_val2014(shared_data):
    directory = shared_data / "formats/coco-val2014"
    expected = read_json(directory / "expected.json")["metrics"]["segm"]
    scores = evaluate(
        truth=directory / expected["ground_truth_file"],
        detections=directory / expected["results_file"],
        metrics=["mask-coco", "mask-map", "mask-map50"],
    ).domains["all"]
    assert scores.mask_coco == make_approx(expected["stats"])
    assert list(scores.values.values()) == make_approx([0.319545276, 0.562288397])


@pytest.mark.parametrize(("convention", "pixel_offset"), [("plus_one", 1), ("no_plus_one", 0)])
@pytest.mark.parametrize(
    ("sample", "subdirectories"),
    [
        ("padilla", ("groundtruths", "detections")),
        ("cartucho", ("ground-truth", "detection-results")),
    ],
)
def test_voc_ap_on_published_examples(
    shared_data, sample, subdirectories, convention, pixel_offset
):
    directory = shared_data / f"formats/voc-metric-{sample}"

    def read_records(subdirectory):
        for path in sorted((directory / subdirectory).glob("*.txt")):
            for name, *numbers in map(str.split, path.read_text().strip().splitlines()):
                *scores, x, y, w, h = map(float, numbers)
                w, h = (w - x, h - y) if sample == "cartucho" else (w, h)
                bbox = [x - pixel_offset, y - pixel_offset, w + pixel_offset, h + pixel_offset]
                yield {
                    "image_id": path.stem,
                    "category_id": name,
                    "score": sum(scores),
                    "bbox": bbox,
                }

    annotations, records = (list(read_records(subdirectory)) for subdirectory in subdirectories)
    image_ids = sorted({box["image_id"] for box in annotations + records})
    class_names = {box["category_id"] for box in annotations + records}
    document = {
        "images": [{"id": image_id} for image_id in image_ids],
        "categories": [{"id": name, "name": name} for name in class_names],
        "annotations": annotations,
    }
    metadata = read_json(directory / "expected.json")
    expected = metadata["metrics"][convention]
    options = ScoreOptions(("voc07", "voc12"), iou=metadata["iou_threshold"])
    scores = score(*convert_coco_case(document, records), options)
    assert scores.values == make_approx(
        {"voc07": expected["mAP_11_point"], "voc12": expected["mAP_all_point"]}
    )
    assert get_defined_class_values(scores, "voc12") == make_approx(
        expected["AP_all_point_per_class"]
    )
