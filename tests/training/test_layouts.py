"""Mosaics and rotations: the boxes must follow the pixels, in crops and in context images."""

import cv2
import numpy as np
import pytest
from tiny import make_tiny_robust_overrides, resolve_preset_for_dataset, write_squares_dataset

from divalign_cli import read_image
from divalign_cli.datasets import load_dataset
from divalign_cli.loading.layouts import Layout
from divalign_cli.loading.memory_cache import MemoryCache
from divalign_cli.loading.sample_builder import SampleBuilder

NO_PHOTOMETRIC = {f"views.{name}": 0.0 for name in ("mix", "colour_jitter", "invert", "soften")}


@pytest.fixture(scope="module")
def dataset(tmp_path_factory):
    path = write_squares_dataset(tmp_path_factory.mktemp("data"), 8, size_hw=(256, 384))
    return load_dataset(path, "train")


def make_builder(dataset, directory, overrides, **options):
    overrides = make_tiny_robust_overrides(directory) | NO_PHOTOMETRIC | overrides
    settings = resolve_preset_for_dataset("robust", dataset, overrides)
    return SampleBuilder(dataset, settings, MemoryCache(1e8), None, **options)


def compute_class_masks(image):
    red, _, blue = np.moveaxis(image.astype(int), -1, 0)
    return red - blue > 95, blue - red > 95


def fill_boxes(shape, boxes_xyxy, margin):
    mask = np.zeros(shape, bool)
    for box in boxes_xyxy:
        left, top, right, bottom = np.rint(box + np.array([-1, -1, 1, 1]) * margin).clip(0)
        mask[int(top) : int(bottom), int(left) : int(right)] = True
    return mask


@pytest.mark.parametrize("short_side", [96, 320])
@pytest.mark.parametrize("bank", [0, 2])
def test_mosaic_boxes_cover_exactly_the_objects(dataset, tmp_path, bank, short_side):
    overrides = {"input.mosaic": 1.0, "input.quarter_turns": True, "views.bank": bank}
    builder = make_builder(dataset, tmp_path, overrides | {"input.short_side": short_side})
    box_count = 0
    for seed in range(24):
        sample = builder.build_sample(builder.create_spec(seed % 8, np.random.default_rng(seed)))
        box_count += len(sample.labels)
        for label, mask in enumerate(compute_class_masks(sample.views[0])):
            boxes_xyxy = sample.boxes_xyxy[sample.labels == label]
            assert mask[fill_boxes(mask.shape, boxes_xyxy, -2)].all()
            assert not mask[~fill_boxes(mask.shape, [*boxes_xyxy, *sample.ignored_xyxy], 2)].any()
    assert box_count >= 24


@pytest.mark.parametrize("key", ["input.mosaic", "input.rotation"])
def test_context_window_shows_the_crop(dataset, tmp_path, key):
    overrides = {"input.mosaic": 0.0, "input.rotation": 0.0, "input.short_side": 256, key: 1.0}
    builder = make_builder(dataset, tmp_path, overrides | {"input.crop": 128})
    for seed in range(12):
        sample = builder.build_sample(builder.create_spec(seed % 8, np.random.default_rng(seed)))
        (crop,), (context,) = sample.views, sample.context_images
        window = np.multiply(sample.window_xyxy, context.shape[1::-1] * 2)
        left, top, right, bottom = np.rint(window).astype(int)
        expected = cv2.resize(context[top:bottom, left:right], crop.shape[1::-1])
        assert np.abs(crop.astype(int) - expected).mean() < 10


def test_rotated_box_is_between_the_ellipse_and_the_rectangle(dataset):
    layout = Layout.sample_rotation(dataset, 0, np.random.default_rng(4))
    cosine, sine = np.abs(layout.placements[0].matrix[0, :2])
    assert sine > 0.1
    width, height = np.diff(dataset.boxes_xyxy[0].reshape(2, 2), axis=0)[0]
    unclipped_area = np.diff(layout.boxes_xyxy[0].reshape(2, 2), axis=0).prod()
    unclipped_area /= layout.visible_fractions[0]
    ellipse = np.hypot(width * cosine, height * sine) * np.hypot(width * sine, height * cosine)
    rectangle = (width * cosine + height * sine) * (width * sine + height * cosine)
    assert ellipse < unclipped_area < rectangle


def test_rotation_matches_opencv_on_the_whole_image(dataset):
    layout = Layout.sample_rotation(dataset, 0, np.random.default_rng(4))
    image, matrix = read_image(dataset.get_image_path(0)), layout.placements[0].matrix.copy()
    matrix[:, 2] += matrix[:, :2] @ (0.5, 0.5) - 0.5
    expected = cv2.warpAffine(image, matrix, (384, 256), borderMode=cv2.BORDER_REPLICATE)
    window = layout.render_window(
        np.array([40, 30, 200, 130]), (100, 160), dataset, lambda _: image
    )
    assert np.abs(window.astype(int) - expected[30:130, 40:200]).mean() < 0.5


def test_mosaic_stays_within_one_source(dataset, tmp_path):
    source_indices = np.arange(8) % 2
    builder = make_builder(dataset, tmp_path, {"input.mosaic": 1.0}, source_indices=source_indices)
    for index in range(8):
        placements = builder.create_spec(index, np.random.default_rng(index)).layout.placements
        assert [placement.image_index % 2 for placement in placements] == [index % 2] * 4
