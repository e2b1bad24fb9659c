"""`--scale auto`, tested with a detector that only detects a range of object sizes."""

import logging
import re

import numpy as np
import pytest
from rectangle_detector import RectangleDetector, paint_images

from divalign_cli.engine.inference.predictor import Predictor
from divalign_cli.engine.inference.scale_search import select_scale
from divalign_cli.engine.inference.scaling import parse_scale
from divalign_cli.engine.inference.source_prediction import iter_predictions
from divalign_cli.media.frame_sources import ArraySource
from divalign_cli.settings import ResolvedInputSettings
from divalign_cli.structures import Detections

INPUT_SETTINGS = ResolvedInputSettings(short_side=100, max_aspect=1.5, source_side=100)
TRAINING_HW, LARGE_HW = (100, 150), (400, 600)
OBJECT_SIDE = 20  # in the training images


@pytest.fixture
def predictor():
    return Predictor(RectangleDetector(OBJECT_SIDE), INPUT_SETTINGS)


def select_main_scale(predictor, images):
    return select_scale(predictor, ArraySource(images), "auto").main_scale


def predict_images(predictor, images, scale):
    return [result.detections for result in iter_predictions(predictor, ArraySource(images), scale)]


@pytest.mark.parametrize(
    ("image_count", "size_hw", "expected_scale"),
    [
        pytest.param(12, LARGE_HW, 1, id="wider-scene"),
        pytest.param(1, LARGE_HW, 1, id="single-wider-scene"),
        pytest.param(12, TRAINING_HW, 0.5, id="half-size-objects"),
        pytest.param(12, TRAINING_HW, 2, id="double-size-objects"),
        pytest.param(12, LARGE_HW, 2, id="wider-and-sharper"),
    ],
)
def test_selects_scale_of_objects(predictor, image_count, size_hw, expected_scale):
    images = paint_images(image_count, size_hw, expected_scale * OBJECT_SIDE)
    assert select_main_scale(predictor, images) == pytest.approx(expected_scale, rel=0.2)


@pytest.mark.parametrize("image_count", [1, 12])
@pytest.mark.parametrize(
    ("size_hw", "object_side", "max_objects"),
    [
        pytest.param(TRAINING_HW, OBJECT_SIDE, 6, id="source-domain"),
        pytest.param(LARGE_HW, 4 * OBJECT_SIDE, 6, id="sharper-image"),
        pytest.param(TRAINING_HW, OBJECT_SIDE, 0, id="empty"),
        pytest.param(LARGE_HW, OBJECT_SIDE, 0, id="large-and-empty"),
    ],
)
def test_keeps_fit_without_a_better_scale(
    predictor, image_count, size_hw, object_side, max_objects
):
    images = paint_images(image_count, size_hw, object_side, max_objects)
    assert select_main_scale(predictor, images) == "fit"


def test_single_image_of_training_size_is_not_searched(predictor):
    assert select_main_scale(predictor, paint_images(1, TRAINING_HW, OBJECT_SIDE / 2)) == "fit"
    assert predictor.detector.input_sizes_hw == []


def test_fixed_scale_is_not_searched(predictor):
    source = ArraySource(paint_images(12, LARGE_HW, OBJECT_SIDE))
    assert select_scale(predictor, source, 3.0).main_scale == 3.0
    assert predictor.detector.input_sizes_hw == []


def test_upsampling_is_bounded_even_if_scores_keep_rising(predictor):
    resize_factors, detect = [], predictor.detector.detect

    def detect_with_rising_scores(images, factors):
        resize_factors.extend(factors)
        return detect(images, [factor**0.25 for factor in factors])  # peaks at a factor of 16

    predictor.detector.detect = detect_with_rising_scores
    assert select_main_scale(predictor, paint_images(12, TRAINING_HW, OBJECT_SIDE / 2)) < 1
    assert max(resize_factors) <= 4.1


def test_images_of_very_different_sizes_get_separate_scales(predictor):
    small_images = paint_images(12, TRAINING_HW, 2 * OBJECT_SIDE)
    large_images = paint_images(3, LARGE_HW, OBJECT_SIDE)
    images = [*small_images[:6], *large_images, *small_images[6:]]
    scales = select_scale(predictor, ArraySource(images), "auto").get_scales(images)
    assert scales == pytest.approx([2] * 6 + [1] * 3 + [2] * 6, rel=0.2)


@pytest.mark.parametrize("size_hw", [TRAINING_HW, (371, 533)])
def test_logged_scale_reproduces_detections(predictor, caplog, size_hw):
    images = paint_images(12, size_hw, 0.7 * OBJECT_SIDE)
    with caplog.at_level(logging.INFO, "divalign_cli"):
        auto_detections = predict_images(predictor, images, "auto")
    (logged_scale,) = re.findall(r"chose --scale ([\d.]+)", caplog.text)
    fixed_detections = predict_images(predictor, images, parse_scale(logged_scale, INPUT_SETTINGS))
    assert auto_detections == fixed_detections != predict_images(predictor, images, "fit")


def test_search_cost_does_not_grow_with_dataset_size(predictor):
    images, pixel_counts = paint_images(1, TRAINING_HW, OBJECT_SIDE), []
    for image_count in (200, 2000):
        predictor.detector.input_sizes_hw.clear()
        select_main_scale(predictor, images * image_count)
        pixel_counts.append(predictor.detector.pixel_count)
    assert pixel_counts[0] == pixel_counts[1] < 200 * np.prod(TRAINING_HW)


class WeakObjectDetector:
    """Each enlargement step adds `count_per_step` detections of score 0.4 to two of score 0.8."""

    classes = ("object",)

    def __init__(self, count_per_step):
        self.count_per_step = count_per_step

    def detect(self, images, resize_factors):
        weak_count = self.count_per_step * max(
            round(2 * np.log2(max(resize_factors, default=1))), 0
        )
        scores = np.array([0.8] * 2 + [0.4] * weak_count)
        boxes_xyxy = np.tile(np.float32([0, 0, 9, 9]), (len(scores), 1))
        return [Detections(boxes_xyxy, scores, np.zeros(len(scores), int))] * len(images)


@pytest.mark.parametrize(("count_per_step", "expected_scale"), [(1, "fit"), (3, 0.707)])
def test_many_new_weak_detections_justify_only_the_first_step(count_per_step, expected_scale):
    # sum(s^2) rises from 1.28 by 12.5% or 37.5%, and sum(s^4) / sum(s^2)^0.75 falls.
    predictor = Predictor(WeakObjectDetector(count_per_step), INPUT_SETTINGS)
    assert select_main_scale(predictor, paint_images(24, TRAINING_HW, 20)) == expected_scale
