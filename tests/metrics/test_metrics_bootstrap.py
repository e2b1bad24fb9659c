"""Bootstrap intervals, against explicitly duplicated images and against sampling theory."""

from dataclasses import replace

import numpy as np
import pytest
from metric_cases import (
    build_case,
    build_case_from_scores,
    convert_coco_case,
    generate_tied_coco_case,
    make_box,
)
from reference_metrics import run_cocoeval, summarize_cocoeval

from divalign_cli.datasets.dataset import to_string_array
from divalign_cli.datasets.masks import pack_masks
from divalign_cli.metrics import ScoreOptions, bootstrap, score
from divalign_cli.metrics.bootstrap import (
    choose_resample_count,
    compute_metric_difference,
    generate_bootstrap_weights,
)

BOX_METRICS = ("map50", "map", "voc07", "voc12", "d-ece", "laece0", "laace0", "lrp")


def duplicate_images(document, records, counts):
    images, boxes, duplicated_records = [], [], []
    for image, count in zip(document["images"], counts, strict=True):
        for copy_index in range(int(count)):
            id_override = {"image_id": 10 * image["id"] + copy_index}
            images.append(image | {"id": id_override["image_id"]})
            boxes += [
                box | id_override
                for box in document["annotations"]
                if box["image_id"] == image["id"]
            ]
            duplicated_records += [
                record | id_override for record in records if record["image_id"] == image["id"]
            ]
    boxes = [box | {"id": index + 1} for index, box in enumerate(boxes)]
    return document | {"images": images, "annotations": boxes}, duplicated_records


@pytest.mark.parametrize(
    ("seed", "protocol"),
    [(0, {}), (1, {"iou": 0.3}), (2, {"box_features": ("w",), "bins": 3, "min_bin_count": 3})],
)
def test_resample_equals_explicitly_duplicated_images(seed, protocol, monkeypatch):
    monkeypatch.setattr(bootstrap, "MAX_CHUNK_ELEMENTS", 200)
    document, records = generate_tied_coco_case(seed)
    distinct_scores = np.random.default_rng(seed).random(len(records)).tolist()
    records = [
        record | {"score": new_score}
        for record, new_score in zip(records, distinct_scores, strict=True)
    ]
    options = ScoreOptions(BOX_METRICS, **protocol)
    bootstrap_samples = score(
        *convert_coco_case(document, records), options, None, 20
    ).bootstrap_samples
    assert len(bootstrap_samples) == len(BOX_METRICS) * 4

    for index, counts in enumerate(next(generate_bootstrap_weights(5, 20, 20)).T):
        coco_case = duplicate_images(document, records, counts)
        expected = score(*convert_coco_case(*coco_case), options)
        for key, values in bootstrap_samples.items():
            value = expected.get_value(*key)
            value = np.nan if value is None else value
            assert values[index] == pytest.approx(value, nan_ok=True), key
        if index < 3:
            evaluator = run_cocoeval(*coco_case)
            assert bootstrap_samples["map", None][index] == pytest.approx(
                summarize_cocoeval(evaluator)[0]
            )


def test_mask_metric_resamples_use_mask_matches():
    """Every box matches its object, but only the masks of the first four images do."""
    ground_truth, detections = build_case_from_scores([0.9] * 4 + [0.5] * 4, [True] * 8)

    def format_square_polygons(left_edges):
        return [f"[[{x}, 0, {x + 9}, 0, {x + 9}, 9, {x}, 9]]" for x in left_edges]

    ground_truth = replace(
        ground_truth, masks=pack_masks([text.encode() for text in format_square_polygons([0] * 8)])
    )
    detections = replace(
        detections, segmentations=to_string_array(format_square_polygons([0] * 4 + [50] * 4))
    )
    bootstrap_samples = score(
        ground_truth, detections, ScoreOptions(("map", "mask-map")), None, 20
    ).bootstrap_samples
    expected_recalls = next(generate_bootstrap_weights(8, 20, 20))[:4].sum(axis=0) / 8
    assert bootstrap_samples["mask-map", None] == pytest.approx(expected_recalls, abs=0.01)
    assert bootstrap_samples["map", None] == pytest.approx(1)


def test_interval_matches_binomial_proportion():
    """With true positives ranked first, AP equals recall: 0.7 ± 1.96 sqrt(0.7 * 0.3 / 400)."""
    is_true_positive = np.arange(400) < 280
    scores = score(
        *build_case_from_scores(np.where(is_true_positive, 0.9, 0.4), is_true_positive),
        ScoreOptions(("voc12",)),
        None,
        4000,
    )
    assert scores.compute_interval("voc12") == pytest.approx((0.655, 0.745), abs=0.004)


def test_d_ece_interval_covers_expected_value_at_same_sample_size():
    """Perfect calibration is the worst case: all of the measured error is sampling noise."""
    rng, options = np.random.default_rng(0), ScoreOptions(("d-ece",), bins=40)
    cases = [
        build_case_from_scores(probabilities, rng.random(300) < probabilities)
        for probabilities in rng.uniform(0.3, 1, (60, 300))
    ]
    scores_per_case = [score(*case, options, None, 200) for case in cases]
    expected = np.mean([scores.values["d-ece"] for scores in scores_per_case])

    def compute_coverage(intervals):
        return np.mean([low <= expected <= high for low, high in intervals])

    assert compute_coverage(scores.compute_interval("d-ece") for scores in scores_per_case) >= 0.9
    assert (
        compute_coverage(
            np.quantile(scores.bootstrap_samples["d-ece", None], [0.025, 0.975])
            for scores in scores_per_case
        )
        < 0.6
    )


def test_no_interval_for_single_image_class_or_dataset():
    boxes = [make_box(0, image_id=i + 1) for i in range(20)] + [make_box(30, category_id=2)]
    records = [annotation | {"score": 0.9} for annotation in boxes[10:]]
    scores = score(*build_case(boxes, records, ("car", "bus"), 20), ScoreOptions(), None, 200)
    assert (scores.get_value("map50", "bus"), scores.compute_interval("map50", "bus")) == (1, None)
    low, high = scores.compute_interval("map50", "car")
    assert low < 0.4 < 0.6 < high
    assert (
        score(*build_case_from_scores([0.9], [True]), ScoreOptions(), None, 200).compute_interval(
            "map50"
        )
        is None
    )


def test_no_calibration_interval_without_detections():
    scores = score(
        *build_case([make_box(0), make_box(0, image_id=2)], [], image_count=2),
        ScoreOptions(BOX_METRICS),
        None,
        20,
    )
    intervals = [scores.compute_interval(metric) for metric in ("map", "lrp", "d-ece")]
    assert intervals == [(0, 0), (1, 1), None]


def test_paired_interval_detects_gain_despite_overlapping_intervals():
    def score_detector(true_positive_count):
        is_true_positive = np.arange(400) < true_positive_count
        return score(
            *build_case_from_scores(np.where(is_true_positive, 0.9, 0.4), is_true_positive),
            ScoreOptions(("voc12",)),
            None,
            2000,
        )

    baseline, candidate = score_detector(200), score_detector(216)
    assert candidate.compute_interval("voc12")[0] < baseline.compute_interval("voc12")[1]
    gain = compute_metric_difference([candidate], [baseline], "voc12")
    assert gain.value == pytest.approx(0.04)
    assert gain.interval == pytest.approx((0.0225, 0.06), abs=0.003)  # Binomial(400, 0.04)
    mean_gain = compute_metric_difference([candidate, baseline], [baseline], "voc12")
    assert mean_gain.interval == pytest.approx(np.divide(gain.interval, 2))
    assert compute_metric_difference([score_detector(200)], [baseline], "voc12").interval == (0, 0)


def test_default_resample_count_decreases_with_workload():
    cases = [build_case_from_scores([0.5] * 1000, [True] * 1000)]
    assert [choose_resample_count(cases * count, ScoreOptions()) for count in (1, 50, 500)] == [
        1000,
        200,
        0,
    ]
    assert choose_resample_count(cases * 50, ScoreOptions(("map",))) == 0
