"""Every box metric on one seeded dataset, against pycocotools, netcal and `reference_metrics`."""

import json
from statistics import fmean

import numpy as np
import pytest
import reference_metrics as reference
from metric_cases import generate_reference_coco_case

from divalign_cli.calibration import fit_thresholds
from divalign_cli.datasets import load_dataset
from divalign_cli.datasets.results import read_results
from divalign_cli.metrics import ScoreOptions, reliability, score

DOCUMENT, RECORDS = generate_reference_coco_case()
OBJECT_COUNTS = reference.count_objects(DOCUMENT)
# In the order of `COCOeval.stats`.
COCO_STATISTIC_NAMES = (
    *("AP", "AP50", "AP75", "APs", "APm", "APl"),
    *("AR1", "AR10", "AR100", "ARs", "ARm", "ARl"),
)


@pytest.fixture(scope="module")
def case(tmp_path_factory):
    """The dataset and its detections, loaded from JSON files by the package's readers."""
    directory = tmp_path_factory.mktemp("reference")
    (directory / "annotations.json").write_text(json.dumps(DOCUMENT))
    (directory / "detections.json").write_text(json.dumps(RECORDS))
    ground_truth = load_dataset(directory / "annotations.json", "test", check_images=False)
    return ground_truth, read_results(directory / "detections.json", ground_truth)


@pytest.fixture(scope="module")
def matches_by_iou():
    return {iou: reference.match_with_pycocotools(DOCUMENT, RECORDS, iou) for iou in (0, 0.1, 0.5)}


def assert_metric_matches(scores, metric, expected_by_class):
    """Check each class's value of `metric`, and that the overall value is their mean."""
    actual_by_class = {name: values[metric] for name, values in scores.per_class.items()}
    assert actual_by_class == pytest.approx(expected_by_class, abs=1e-9)
    assert scores.values[metric] == pytest.approx(fmean(expected_by_class.values()), abs=1e-9)


def compute_coco_statistics(document=DOCUMENT, **parameters):
    evaluator = reference.run_cocoeval(document, RECORDS, **parameters)
    statistics = reference.summarize_cocoeval(evaluator)
    # `COCOeval.summarize` computes its first statistic only at a limit of 100 detections.
    statistics[0] = evaluator.eval["precision"][:, :, :, 0, -1].mean()
    return dict(zip(COCO_STATISTIC_NAMES, statistics, strict=True))


def test_dataset_is_sensitive_to_crowds_area_ranges_and_detection_limits():
    statistics = compute_coco_statistics()
    assert all(0.05 < value < 0.95 for value in statistics.values())
    assert len({round(value, 4) for value in statistics.values()}) == 12

    annotations = DOCUMENT["annotations"]
    without_crowds = [box for box in annotations if not box["iscrowd"]]
    with_box_areas = [box | {"area": box["bbox"][2] * box["bbox"][3]} for box in annotations]
    for name, changed_statistics in [
        ("AP", compute_coco_statistics(DOCUMENT | {"annotations": without_crowds})),
        ("APm", compute_coco_statistics(DOCUMENT | {"annotations": with_box_areas})),
        ("AR100", compute_coco_statistics(maxDets=[1, 10, 1000])),
    ]:
        assert abs(changed_statistics[name] - statistics[name]) > 1e-3, name


@pytest.mark.parametrize("max_detections", [None, 20, 1000])
def test_twelve_coco_statistics_match_pycocotools(case, max_detections):
    expected = compute_coco_statistics(maxDets=[1, 10, max_detections or 100])
    scores = score(*case, ScoreOptions(("coco",), max_detections=max_detections))
    assert scores.to_json()["coco"] == pytest.approx(expected, abs=1e-9)


def test_per_class_coco_ap_matches_pycocotools(case):
    # (IoU threshold, recall threshold, class), for all areas and 100 detections
    precisions = reference.run_cocoeval(DOCUMENT, RECORDS).eval["precision"][:, :, :, 0, -1]
    scores = score(*case, ScoreOptions(("map", "map50")))
    for metric, values in [("map", precisions.mean((0, 1))), ("map50", precisions[0].mean(0))]:
        assert_metric_matches(scores, metric, dict(zip(OBJECT_COUNTS, values, strict=True)))


@pytest.mark.parametrize("metric", ["voc07", "voc12"])
def test_voc_ap_matches_reference(case, metric):
    expected = {
        category["name"]: reference.compute_voc_ap(DOCUMENT, RECORDS, category)[metric]
        for category in DOCUMENT["categories"]
    }
    options = ScoreOptions((metric,), max_detections=len(RECORDS))  # VOC has no limit
    assert_metric_matches(score(*case, options), metric, expected)


# `netcal_d_ece` is netcal 1.4.0's `ECE(bins, detection=True, sample_threshold=min_bin_count)`, on
# pycocotools' matches at IoU 0.5. Never regenerate these values with divalign.
@pytest.mark.parametrize(
    ("threshold", "bin_count", "min_bin_count", "box_features", "netcal_d_ece"),
    [
        (0.3, 10, 1, (), 0.1963060620),
        (0, 10, 1, (), 0.1850087829),
        (0.5, 15, 1, (), 0.2369679411),
        (0.3, 30, 12, (), 0.1798597837),
        (0.3, 5, 1, ("cx", "cy"), 0.2759636594),
        (0.3, 4, 5, ("w", "h"), 0.1942052936),
        (0.2, 3, 2, ("cx", "cy", "w", "h"), 0.2238525747),
    ],
)
def test_d_ece_matches_netcal(
    case, matches_by_iou, threshold, bin_count, min_bin_count, box_features, netcal_d_ece
):
    options = ScoreOptions(
        threshold=threshold, bins=bin_count, min_bin_count=min_bin_count, box_features=box_features
    )
    scores = score(*case, options)
    assert scores.values["d-ece"] == pytest.approx(netcal_d_ece, abs=1e-8)

    matches = reference.select_matches(matches_by_iou[0.5], threshold)
    assert scores.tally.detections == len(matches)
    assert scores.tally.true_positive_count == sum(match.is_true_positive for match in matches)
    for name, values in scores.per_class.items():
        class_matches = reference.select_matches(matches, threshold, name)
        expected = reference.compute_d_ece(class_matches, bin_count, box_features, min_bin_count)
        assert values["d-ece"] == pytest.approx(expected, abs=1e-9)


def test_reliability_bins_match_reference(case, matches_by_iou):
    matches = reference.select_matches(matches_by_iou[0.5], 0.3)
    matches_by_bin = reference.group_into_bins(matches, 10)
    bins = reliability(*case, ScoreOptions())
    assert bins.d_ece == pytest.approx(reference.compute_d_ece(matches, 10), abs=1e-9)
    assert bins.counts.tolist() == [len(matches_by_bin[index,]) for index in range(10)]
    assert np.isnan([bins.mean_scores[:3], bins.precisions[:3]]).all()
    for index in range(3, 10):
        mean_score = fmean(match.score for match in matches_by_bin[index,])
        precision = fmean(match.is_true_positive for match in matches_by_bin[index,])
        assert (bins.mean_scores[index], bins.precisions[index]) == pytest.approx(
            (mean_score, precision), abs=1e-9
        )


@pytest.mark.parametrize("threshold", [0, 0.3])
@pytest.mark.parametrize(
    ("metric", "compute_expected"),
    [("laece0", reference.compute_laece), ("laace0", reference.compute_laace)],
)
def test_laece0_and_laace0_match_reference_and_ignore_iou_option(
    case, matches_by_iou, metric, compute_expected, threshold
):
    expected = {
        name: compute_expected(reference.select_matches(matches_by_iou[0], threshold, name))
        for name in OBJECT_COUNTS
    }
    for iou in (0.1, 0.5):
        options = ScoreOptions((metric,), iou=iou, threshold=threshold)
        assert_metric_matches(score(*case, options), metric, expected)


@pytest.mark.parametrize("threshold", [0, 0.3])
@pytest.mark.parametrize("iou", [0, 0.1, 0.5])
def test_lrp_and_its_components_match_reference(case, matches_by_iou, iou, threshold):
    expected_lrp, expected_components = {}, []
    for name, object_count in OBJECT_COUNTS.items():
        class_matches = reference.select_matches(matches_by_iou[iou], threshold, name)
        expected_lrp[name] = reference.compute_lrp(class_matches, object_count, iou)
        expected_components.append(reference.compute_lrp_components(class_matches, object_count))
    scores = score(*case, ScoreOptions(("lrp",), iou=iou, threshold=threshold))
    assert_metric_matches(scores, "lrp", expected_lrp)
    names = ("localisation", "false_positives", "false_negatives")
    assert scores.to_json()["lrp_parts"] == pytest.approx(
        dict(zip(names, np.mean(expected_components, axis=0), strict=True)), abs=1e-9
    )


@pytest.mark.parametrize("iou", [0, 0.5])
def test_lrp_optimal_thresholds_match_exhaustive_search(case, matches_by_iou, iou):
    thresholds = fit_thresholds(*case, ScoreOptions(iou=iou))
    for name, object_count in OBJECT_COUNTS.items():
        class_matches = reference.select_matches(matches_by_iou[iou], 0, name)
        expected = reference.find_lrp_optimal_threshold(class_matches, object_count, iou)
        assert thresholds[name].raw == expected
