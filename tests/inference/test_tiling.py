"""Resize factors and sliced inference, tested with an exact detector of painted rectangles."""

import tracemalloc

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from rectangle_detector import RectangleDetector, paint_rectangles

from divalign_cli import InputError
from divalign_cli.engine.inference.predictor import Predictor
from divalign_cli.engine.inference.scaling import compute_resize_factor, parse_scale
from divalign_cli.engine.inference.tiling import detect_in_tiles
from divalign_cli.settings import ResolvedInputSettings

INPUT_SETTINGS = ResolvedInputSettings(short_side=100, max_aspect=1.5, source_side=200)


@given(
    seed=st.integers(0, 10**6),
    height=st.integers(200, 420),
    width=st.integers(200, 420),
    max_side=st.sampled_from([12, 40, 190]),
)
def test_detects_each_object_once_even_if_larger_than_a_tile(seed, height, width, max_side):
    image, expected_boxes = paint_rectangles((height, width), 25, (5, max_side), seed)
    detections = detect_in_tiles(RectangleDetector(), image, (100, 125), 1.0)
    np.testing.assert_allclose(detections.boxes_xyxy, expected_boxes, atol=2)


def test_tiles_respect_maximum_size_with_little_overlap():
    detector = RectangleDetector()
    detect_in_tiles(detector, np.zeros((1700, 2300, 3), np.uint8), (125, 187), 0.5)
    assert (np.array(detector.input_sizes_hw) <= [126, 188]).all()
    assert 850 * 1150 <= detector.pixel_count < 1.5 * 850 * 1150


@pytest.mark.parametrize("is_vertical", [False, True])
def test_merging_a_long_strip_takes_linear_memory(is_vertical):
    cell = np.zeros((24, 24, 1), np.uint8)
    cell[4:20, 4:20] = 1
    strip = np.broadcast_to(np.tile(cell, (8, 8000, 1)), (192, 192_000, 3))
    object_count = 8 * 8000
    tracemalloc.start()
    try:
        detections = detect_in_tiles(
            RectangleDetector(), strip.swapaxes(0, 1) if is_vertical else strip, (400, 400), 1.0
        )
        peak_bytes = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert len(detections) == len(np.unique(detections.boxes_xyxy, axis=0)) == object_count
    assert (detections.boxes_xyxy[:, 2:] - detections.boxes_xyxy[:, :2] == 16).all()
    assert peak_bytes < 400 * object_count


@pytest.mark.parametrize(
    ("size_hw", "scale", "expected_factor", "is_tiled"),
    [
        ((100, 150), "fit", 1, False),
        ((280, 420), "fit", 100 / 280, False),
        ((800, 1200), "fit", 1 / 8, False),
        ((200, 1200), "fit", 1 / 8, False),
        ((800, 1200), 1.0, 1 / 2, True),
        ((200, 1200), 1.0, 1 / 2, True),
        ((800, 1200), 4.0, 1 / 8, False),
        ((50, 50), 1.0, 1 / 2, False),
    ],
)
def test_resize_factor_and_tiling_match_worked_examples(size_hw, scale, expected_factor, is_tiled):
    assert compute_resize_factor(size_hw, INPUT_SETTINGS, scale) == pytest.approx(expected_factor)
    detector = RectangleDetector()
    Predictor(detector, INPUT_SETTINGS).predict_images([np.zeros((*size_hw, 3), np.uint8)], scale)
    assert (len(detector.input_sizes_hw) > 1) == is_tiled


def test_tiled_and_untiled_images_keep_their_order():
    images, expected_boxes = zip(
        *(paint_rectangles((side, side), 5, (10, 30), side) for side in (100, 900, 120)),
        strict=True,
    )
    per_image = Predictor(RectangleDetector(), INPUT_SETTINGS).predict_images(images, 1.0)
    for detections, boxes_xyxy in zip(per_image, expected_boxes, strict=True):
        np.testing.assert_allclose(detections.boxes_xyxy, boxes_xyxy, atol=2)


@pytest.mark.parametrize("value", ["0", "-1", "nan", "inf", "big", "1,5", 1e-3])
def test_rejects_invalid_scale(value):
    with pytest.raises(InputError, match='"fit" or a number'):
        parse_scale(value, INPUT_SETTINGS)
