"""The accuracy estimator of `audit`, on simulated detectors whose true mAP50 is known."""

from dataclasses import replace
from itertools import product

import numpy as np
import pytest
from metric_cases import build_case, make_box

from divalign_cli.calibration.calibrators import sigmoid
from divalign_cli.engine.analysis.accuracy_estimation import AccuracyEstimator, compute_expected_ap
from divalign_cli.engine.analysis.logistic_regression import LogisticRegression
from divalign_cli.engine.evaluation.domains import Domain
from divalign_cli.metrics import ScoreOptions, score
from divalign_cli.structures import DetectionTable

IMAGE_COUNT = 1500
THRESHOLDS = np.full(2, 0.5)


def simulate_domain(seed, side_range=(6, 60), mean_logit=1.5, class_count=2):
    """Simulate one object and one false positive per image. Small objects are often undetected.

    `side_range` bounds the object size in pixels. `mean_logit` is that of the true positives.
    """
    rng = np.random.default_rng(seed)
    sides, labels = (
        np.exp(rng.uniform(*np.log(side_range), IMAGE_COUNT)),
        rng.integers(class_count, size=IMAGE_COUNT),
    )
    boxes = np.c_[np.zeros((IMAGE_COUNT, 2)), sides, sides]
    pairs = enumerate(zip(sides, labels, strict=True), 1)
    objects = [
        make_box(0, w=side, h=side, image_id=image_id, category_id=label + 1)
        for image_id, (side, label) in pairs
    ]
    ground_truth, _ = build_case(objects, [], ("car", "bus"), IMAGE_COUNT)
    scores = sigmoid(
        np.r_[rng.normal(mean_logit, 1.7, IMAGE_COUNT), rng.normal(-1.5, 1.7, IMAGE_COUNT)]
    )
    if class_count == 1:
        scores[IMAGE_COUNT:] = scores[IMAGE_COUNT:].clip(max=0.3)
    detections = DetectionTable(
        np.tile(np.arange(IMAGE_COUNT), 2),
        np.r_[boxes, boxes + 100],
        scores,
        np.r_[labels, rng.integers(2, size=IMAGE_COUNT)],
    )
    is_detected = rng.random(IMAGE_COUNT) < sigmoid(2 * np.log(sides / 9))
    return Domain(
        ground_truth, detections.select_rows(np.r_[is_detected, np.ones(IMAGE_COUNT, bool)]), str
    )


@pytest.fixture(scope="module")
def estimator():
    return AccuracyEstimator.fit(simulate_domain(0))


def estimate_accuracy(estimator, domain, distance=0.5):
    distances = np.full(IMAGE_COUNT, distance)
    return estimator(domain.detections, domain.ground_truth.sizes_hw, distances, THRESHOLDS)


def compute_true_map50(domain):
    return score(domain.ground_truth, domain.detections, ScoreOptions()).get_value("map50")


def test_expected_ap_equals_mean_over_all_outcomes():
    probabilities, expected_ap = np.array([0.9, 0.4, 0.7, 0.2]), 0
    for is_true_positive in map(np.array, product([0, 1], repeat=4)):
        ap = (is_true_positive * is_true_positive.cumsum() / np.arange(1, 5)).sum() / 3
        expected_ap += ap * np.where(is_true_positive, probabilities, 1 - probabilities).prod()
    assert compute_expected_ap(probabilities, 3) == pytest.approx(expected_ap)


def test_logistic_regression_recovers_true_probabilities():
    rng = np.random.default_rng(0)
    values, labels = rng.normal(3, 1, 20_000), rng.integers(2, size=20_000)
    probabilities = sigmoid(1.5 * values - 4 + labels)
    regression = LogisticRegression.fit(values, rng.random(20_000) < probabilities, labels, 2)
    assert regression(values, labels) == pytest.approx(probabilities, abs=0.02)


@pytest.mark.parametrize("side_range", [(6, 60), (6, 14), (30, 60)])
def test_estimates_undetected_objects_from_box_size(estimator, side_range):
    target_domain = simulate_domain(1, side_range)
    assert estimate_accuracy(estimator, target_domain).map50.estimate == pytest.approx(
        compute_true_map50(target_domain), abs=0.05
    )


def test_absent_class_does_not_lower_estimate(estimator):
    target_domain = simulate_domain(1, class_count=1)
    assert estimate_accuracy(estimator, target_domain).map50.estimate > estimator.val_map50


def test_domain_shift_amplifies_score_drop_and_widens_interval(estimator):
    in_distribution, shifted = (
        estimate_accuracy(estimator, simulate_domain(1, mean_logit=0.3), distance).map50
        for distance in (0.5, 2)
    )
    assert shifted.estimate < in_distribution.estimate < estimator.val_map50
    assert shifted.high - shifted.low > 2 * (in_distribution.high - in_distribution.low)


def test_declines_when_scores_are_uninformative(estimator):
    domain = simulate_domain(1)
    sparse_domain = replace(
        domain, detections=domain.detections.select_rows(domain.detections.image_indices < 100)
    )
    empty_domain = replace(
        domain, detections=domain.detections.select_rows(domain.detections.scores < 0)
    )
    assert "outside the training distribution" in estimate_accuracy(estimator, domain, 9).declined
    assert "far fewer detected objects" in estimate_accuracy(estimator, sparse_domain, 2).declined
    assert (
        estimate_accuracy(estimator, sparse_domain).map50.estimate > 0.4
    )  # in-distribution images may be empty
    assert "no confident detections" in estimate_accuracy(estimator, empty_domain).declined
    assert AccuracyEstimator.fit(empty_domain) is None
