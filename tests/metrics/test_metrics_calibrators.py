"""Calibrators, on detections whose probability of being a true positive is known."""

import json

import numpy as np
import pytest
from metric_cases import build_case, build_case_from_scores, make_box
from scipy.special import expit, logit

from divalign_cli.calibration import (
    CALIBRATION_METHODS,
    CrossValidated,
    PlattCalibrator,
    TemperatureCalibrator,
    deserialize_calibrator,
    fit_calibrator,
)
from divalign_cli.errors import InputError
from divalign_cli.metrics import ScoreOptions, reliability, score

OPTIONS = ScoreOptions(("map50", "map", "voc07", "d-ece"))


def score_cross_validated(method, ground_truth, detections, options):
    return score(
        ground_truth, detections, options, CrossValidated(method, options.iou, options.threshold)
    )


def sample_case(true_probability, scores, seed=0):
    return build_case_from_scores(
        scores, np.random.default_rng(seed).random(len(scores)) < true_probability(scores)
    )


@pytest.fixture(scope="module")
def overconfident_case():
    return sample_case(
        lambda raw_scores: expit(0.5 * logit(raw_scores) - 0.7), np.linspace(0.02, 0.99, 8000)
    )


def test_fit_recovers_temperature():
    case = sample_case(
        lambda raw_scores: expit(logit(raw_scores) / 2), np.linspace(0.02, 0.99, 8000)
    )
    assert fit_calibrator("temperature", *case, OPTIONS).temperature == pytest.approx(2, rel=0.1)


def test_fit_recovers_platt_parameters(overconfident_case):
    fitted = fit_calibrator("platt", *overconfident_case, OPTIONS)
    assert (fitted.slope, fitted.bias) == pytest.approx((0.5, -0.7), abs=0.06)


@pytest.mark.parametrize(
    ("calibrator", "slope", "bias"),
    [(PlattCalibrator(0.5, -0.7), 0.5, -0.7), (TemperatureCalibrator(4), 0.25, 0)],
)
def test_platt_scaling_matches_formula(calibrator, slope, bias):
    scores = np.linspace(0, 1, 11)
    expected = expit(slope * logit(scores.clip(1e-7, 1 - 1e-7)) + bias)
    assert calibrator(scores) == pytest.approx(expected)


def test_isotonic_pools_violators_and_interpolates():
    scores, is_true_positive = (
        [0.2] * 10 + [0.4] * 10 + [0.8] * 10,
        [1] * 4 + [0] * 14 + [1] * 11 + [0],
    )
    fitted = fit_calibrator("isotonic", *build_case_from_scores(scores, is_true_positive), OPTIONS)
    assert fitted([0, 0.2, 0.4, 0.6, 0.8, 1]) == pytest.approx([0.3, 0.3, 0.3, 0.6, 0.9, 0.9])


@pytest.mark.parametrize("method", ["temperature", "platt"])
def test_many_low_score_false_positives_do_not_bias_high_scores(method):
    scores = np.concatenate([np.linspace(0.05, 0.12, 12000), np.linspace(0.2, 0.99, 3000)])
    case = sample_case(lambda raw_scores: np.where(raw_scores < 0.15, 0.001, raw_scores), scores)
    probe_scores = np.linspace(0.3, 0.95, 10)
    assert fit_calibrator(method, *case, OPTIONS)(probe_scores) == pytest.approx(
        probe_scores, abs=0.03
    )


def test_refit_includes_false_positives_mapped_above_threshold():
    scores = np.concatenate([np.linspace(0.05, 0.2, 2000), np.linspace(0.6, 0.99, 500)])
    case = sample_case(lambda raw_scores: np.where(raw_scores < 0.5, 0, 0.7), scores)
    assert fit_calibrator("platt", *case, OPTIONS)([0.2])[0] < OPTIONS.threshold


@pytest.mark.parametrize("method", CALIBRATION_METHODS)
def test_calibration_lowers_d_ece_and_keeps_ap(overconfident_case, method):
    calibrator = fit_calibrator(method, *overconfident_case, OPTIONS)
    raw_values = score(*overconfident_case, OPTIONS).values
    calibrated = score(*overconfident_case, OPTIONS, calibrator)
    assert calibrated.values["d-ece"] < raw_values["d-ece"] - 0.05
    assert calibrated.values | {"d-ece": 0} == raw_values | {"d-ece": 0}
    assert calibrated.tally.detections == (calibrator(overconfident_case[1].scores) >= 0.3).sum()
    assert reliability(*overconfident_case, OPTIONS, calibrator).d_ece == calibrated.values["d-ece"]


@pytest.mark.parametrize("method", CALIBRATION_METHODS)
@pytest.mark.parametrize(
    ("scores", "is_true_positive"),
    [
        pytest.param(np.linspace(0, 1, 30), np.arange(30) >= 15, id="separable"),
        pytest.param(np.linspace(0, 1, 30), np.arange(30) < 15, id="reversed"),
        pytest.param(np.linspace(0, 1, 30), np.ones(30), id="all-true-positives"),
        pytest.param(np.ones(30), np.arange(30) < 15, id="constant-score"),
    ],
)
def test_degenerate_data_gives_monotonic_map_that_round_trips_json(
    method, scores, is_true_positive
):
    fitted = fit_calibrator(method, *build_case_from_scores(scores, is_true_positive), OPTIONS)
    assert (
        deserialize_calibrator(json.loads(json.dumps(fitted.to_json(), allow_nan=False))) == fitted
    )
    assert fitted.format_description().lower().startswith(method)
    assert (np.diff([0, *fitted(np.linspace(0, 1, 50)), 1]) >= 0).all()


def test_platt_does_not_saturate_on_separable_data():
    scores = np.linspace(0.2, 0.8, 30)
    fitted = fit_calibrator("platt", *build_case_from_scores(scores, scores > 0.5), OPTIONS)
    assert 0.5 < fitted([0.55])[0] < 0.9


def test_cross_validation_exposes_overfitted_calibrator():
    case = sample_case(lambda raw_scores: raw_scores, np.linspace(0.3, 0.99, 60))
    fitted = fit_calibrator("isotonic", *case, OPTIONS)
    in_sample, out_of_fold = (
        score(*case, OPTIONS, fitted),
        score_cross_validated("isotonic", *case, OPTIONS),
    )
    assert in_sample.values["d-ece"] == pytest.approx(0, abs=1e-9)
    assert out_of_fold.values["d-ece"] > 0.05
    assert out_of_fold.values["map"] == in_sample.values["map"]


def test_cross_validation_uses_its_own_iou_in_scores_and_reliability_bins():
    # Every detection is a true positive at the fit's IoU (0.2), and a false positive at 0.5.
    boxes = [make_box(0, image_id=i + 1) for i in range(20)]
    records = [make_box(0, h=3, image_id=i + 1, score=0.5) for i in range(20)]
    case, cross_validated = (
        build_case(boxes, records, image_count=20),
        CrossValidated("isotonic", 0.2, 0.3),
    )
    document = score(*case, OPTIONS, cross_validated).to_json()
    assert (document["d-ece"], document["cross_validated"]) == (1, True)
    assert reliability(*case, OPTIONS, cross_validated).counts[-1] == 20


def test_cross_validation_assigns_folds_by_image():
    # Image 1 has only true positives and image 2 none, so each fold's fit is wrong for the other.
    boxes = [make_box(20 * i) for i in range(10)]
    records = [annotation | {"image_id": i, "score": 0.5} for annotation in boxes for i in (1, 2)]
    scores = score_cross_validated("isotonic", *build_case(boxes, records, image_count=2), OPTIONS)
    assert (scores.values["d-ece"], scores.tally.detections) == (1, 10)
    with pytest.raises(InputError, match="at least 2 images"):
        score_cross_validated("platt", *build_case(boxes, records[::2] * 2), OPTIONS)


@pytest.mark.parametrize(
    ("method", "case", "message"),
    [
        (
            "platt",
            build_case_from_scores([0.5] * 5, [True] * 5),
            "there are 5 with 5 true positives",
        ),
        (
            "platt",
            build_case_from_scores([0.5] * 30, [False] * 30),
            "there are 30 with 0 true positives",
        ),
        ("platt", build_case_from_scores([50] * 30, [True] * 30), "scores from 0 to 1"),
        ("plat", build_case_from_scores([0.5] * 30, [True] * 30), 'Did you mean "platt"'),
    ],
)
def test_fit_rejects_invalid_input(method, case, message):
    with pytest.raises(InputError, match=message):
        fit_calibrator(method, *case, OPTIONS)


@pytest.mark.parametrize(
    "document",
    [
        [],
        {"method": "spline"},
        {"method": "temperature", "temperature": 0},
        {"method": "platt", "slope": 1},
        {"method": "platt", "slope": 1, "bias": float("nan")},
        {"method": "isotonic", "raw": [], "calibrated": []},
        {"method": "isotonic", "raw": [0.5, 0.1], "calibrated": [0.1, 0.2]},
        {"method": "isotonic", "raw": [0.1, 0.5], "calibrated": [0.2, 0.1]},
    ],
)
def test_rejects_invalid_calibrator_json(document):
    with pytest.raises(InputError, match="calibrator"):
        deserialize_calibrator(document)
