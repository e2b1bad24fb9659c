import logging
from dataclasses import replace

import augmentation_data
import cv2
import numpy as np
import pytest
import torch
from augmentation_data import write_drawn_dataset, write_relabelled_dataset
from tiny import FIXED_AUGMENTATIONS, make_tiny_robust_overrides

from divalign_cli import train
from divalign_cli.corruptions import TRAINING_CORRUPTIONS, corrupt
from divalign_cli.datasets import load_dataset, select_subset
from divalign_cli.engine.training.augmentation import features
from divalign_cli.engine.training.augmentation.conflicts import HALF_TURN, MIRROR, QUARTER_TURN
from divalign_cli.engine.training.augmentation.probe import ClassProbe
from divalign_cli.engine.training.augmentation.sampling import Crops, sample_crops
from divalign_cli.engine.training.data import TrainingData
from divalign_cli.engine.training.plan import resolve_settings
from divalign_cli.loading.views import make_augmented_views
from divalign_cli.runs import Run
from divalign_cli.settings import flatten_settings, load_settings, preset_names

ROTATIONS = {"input.vertical_flip": True, "input.quarter_turns": True}


def omit_corruptions(*names):
    return {"views.corruptions": [name for name in TRAINING_CORRUPTIONS if name not in names]}


NO_MIRRORING = {"input.flip": False}
NO_INVERSION = {"views.invert": 0} | omit_corruptions("high_pass_filter")
NO_HUE_CHANGES = {"views.keep_hue": True, "views.invert": 0, "views.target_colours": 0}
NO_HUE_CHANGES |= omit_corruptions("saturate", "high_pass_filter")


def load_drawn_dataset(directory, draw_object, class_count=2, image_count=40):
    classes = [f"class-{label}" for label in range(class_count)]
    path = write_drawn_dataset(directory / "drawn", draw_object, classes, image_count)
    return load_dataset(path, "train")


def resolve_for_dataset(dataset, overrides=None, preset="robust"):
    settings = load_settings(preset, overrides)
    data = TrainingData(dataset, {}, [], settings.data, ())
    return resolve_settings(settings, data, torch.device("cpu"))


def get_changed_augmentations(settings):
    values = flatten_settings(settings)
    return {key: values[key] for key, value in FIXED_AUGMENTATIONS.items() if values[key] != value}


@pytest.mark.parametrize(
    ("draw_object", "class_count", "expected"),
    [
        (augmentation_data.draw_coloured_disc, 3, NO_HUE_CHANGES | ROTATIONS),
        (augmentation_data.draw_traffic_light, 3, NO_HUE_CHANGES),
        (augmentation_data.draw_arrow, 2, NO_MIRRORING),
        (augmentation_data.draw_arrow, 4, NO_MIRRORING),
        (augmentation_data.draw_chiral_shape, 2, NO_MIRRORING | {"input.quarter_turns": True}),
        (augmentation_data.draw_dark_or_bright_disc, 2, NO_INVERSION | ROTATIONS),
        (augmentation_data.draw_board_defect, 6, NO_INVERSION | ROTATIONS),
        (augmentation_data.draw_polygon, 4, ROTATIONS),
    ],
)
def test_selects_augmentations_that_keep_classes(draw_object, class_count, expected, tmp_path):
    dataset = load_drawn_dataset(tmp_path, draw_object, class_count)
    assert get_changed_augmentations(resolve_for_dataset(dataset)) == expected


def test_finds_one_mirror_pair_among_34_classes_of_ten_objects(tmp_path, caplog):
    caplog.set_level(logging.INFO, "divalign_cli")
    dataset = load_drawn_dataset(tmp_path, augmentation_data.draw_character, 34, image_count=85)
    assert get_changed_augmentations(resolve_for_dataset(dataset)) == NO_MIRRORING
    assert 'mirroring ("class-32" and "class-33" are each other\'s mirror image)' in caplog.text
    without_pair = replace(dataset, crowd=dataset.labels == 33)
    assert get_changed_augmentations(resolve_for_dataset(without_pair)) == {}


def test_finds_classes_that_differ_by_side_of_image(tmp_path):
    dataset = load_drawn_dataset(tmp_path, augmentation_data.draw_polygon, 1, image_count=100)
    is_right = dataset.boxes_xyxy[:, 0] >= dataset.sizes_hw[0, 1] / 2
    dataset = replace(dataset, classes=("left", "right"), labels=is_right.astype(np.int64))
    assert get_changed_augmentations(resolve_for_dataset(dataset)) == NO_MIRRORING


def test_disables_colour_jitter_for_classes_that_differ_by_brightness(tmp_path):
    dataset = load_drawn_dataset(tmp_path, augmentation_data.draw_polygon, class_count=1)
    path = write_relabelled_dataset(tmp_path / "relabelled", dataset, "brightness")
    views = resolve_for_dataset(load_dataset(path, "train")).views
    assert (views.colour_jitter, views.invert, views.target_colours) == (0, 0, 0)
    assert not {"brightness", "contrast"} & set(views.corruptions)


@pytest.mark.parametrize(
    ("source", "transform_name", "expected"),
    [
        ("aerial/night-low", None, {}),
        ("diagrams/source", None, {}),
        ("microscopes/pbc", None, ROTATIONS),
        ("roads/sunny", None, {}),
        ("roads/sunny", "hue", NO_HUE_CHANGES),
        ("diagrams/source", "mirror", NO_MIRRORING),
        ("aerial/night-low", "polarity", NO_INVERSION),
    ],
)
def test_selection_on_real_data(source, transform_name, expected, shared_data, tmp_path):
    dataset = load_dataset(shared_data / source / "train.json", "train")
    dataset = select_subset(dataset, range(0, len(dataset), len(dataset) // 90))
    if transform_name:
        path = write_relabelled_dataset(tmp_path / "relabelled", dataset, transform_name)
        dataset = load_dataset(path, "train")
    assert get_changed_augmentations(resolve_for_dataset(dataset)) == expected


@pytest.mark.parametrize(
    ("overrides", "expected"),
    [
        ({"views.invert": 0.2}, ROTATIONS | NO_HUE_CHANGES | {"views.invert": 0.2}),
        ({"views.colour_jitter": 0.5}, ROTATIONS | NO_HUE_CHANGES | {"views.keep_hue": False}),
        (
            {"views.corruptions": "pool"},
            ROTATIONS | NO_HUE_CHANGES | {"views.corruptions": ["pool"]},
        ),
        # Mirroring and quarter turns would compose to the flip that the user has ruled out.
        ({"input.flip": False}, NO_HUE_CHANGES | NO_MIRRORING),
        ({"input.vertical_flip": False}, NO_HUE_CHANGES),
    ],
)
def test_explicit_settings_take_precedence(overrides, expected, tmp_path):
    dataset = load_drawn_dataset(tmp_path, augmentation_data.draw_coloured_disc)
    values = flatten_settings(resolve_for_dataset(dataset, overrides))
    assert {key: values[key] for key in FIXED_AUGMENTATIONS} == FIXED_AUGMENTATIONS | expected


def test_only_default_presets_select_augmentations():
    automatic_presets = [
        name
        for name in preset_names()
        if any(flatten_settings(load_settings(name))[key] is None for key in FIXED_AUGMENTATIONS)
    ]
    assert automatic_presets == ["fast", "robust"]


def test_resumed_and_fine_tuned_runs_keep_the_selection(tmp_path):
    dataset = load_drawn_dataset(tmp_path, augmentation_data.draw_arrow, image_count=10)
    overrides = make_tiny_robust_overrides(tmp_path) | {"train.steps": 1, "data.val_fraction": 0}
    arguments = {"train": dataset.source, "overrides": overrides, "out": tmp_path / "parent"}
    parent = Run(train("robust", **arguments).run)
    assert get_changed_augmentations(parent.settings) == NO_MIRRORING
    assert train("robust", resume=True, **arguments).run == parent.directory

    # Two images are too few to find the conflict again.
    few_images = select_subset(dataset, [0, 1])
    assert resolve_for_dataset(few_images).input.flip
    assert not resolve_for_dataset(few_images, {"model.start_from": parent.directory}).input.flip


def test_hue_survives_every_selected_augmentation(tmp_path):
    dataset = load_drawn_dataset(tmp_path, augmentation_data.draw_coloured_disc, image_count=10)
    image = np.full((48, 48, 3), 120, np.uint8)
    image[12:36, 12:36] = (200, 40, 40)

    def compute_red_fraction(settings):
        rng = np.random.default_rng(0)
        views = [make_augmented_views(image, None, settings.views, rng) for _ in range(200)]
        colours = np.array([cv2.mean(view.images[0][18:30, 18:30])[:3] for view in views])
        return np.mean(colours[:, 0] > colours[:, 1:].max(axis=1) + 3)

    assert compute_red_fraction(resolve_for_dataset(dataset)) > 0.98
    assert compute_red_fraction(resolve_for_dataset(dataset, FIXED_AUGMENTATIONS)) < 0.7


def test_only_high_pass_filter_loses_polarity():
    image = np.full((128, 128, 3), 128, np.uint8)
    image[58:70, 58:70] = 230
    names = []
    for name in TRAINING_CORRUPTIONS:
        bright, dark = (
            corrupt(pixels, name, 3, np.random.default_rng(0))[60:68, 60:68].mean()
            for pixels in (image, np.invert(image))
        )
        names += [name] * bool(bright - dark < 10)
    assert names == ["high_pass_filter"]


def test_probe_matches_direct_computation_of_mmd():
    rng = np.random.default_rng(0)
    labels = np.arange(20) % 2
    offsets = rng.normal(0, 0.1, (20, 2)) + np.outer(labels - 0.5, [0.6, 0.2])
    crops = Crops(np.zeros((20, 2, 2, 3), np.uint8), offsets, offsets, labels, np.arange(20))
    first, second = offsets[::2], offsets[1::2]
    bandwidth = 2 * (first.var(axis=0).sum() + second.var(axis=0).sum()) + 0.2

    def compute_mmd(x, y):
        xx, yy, xy = (
            np.exp(-np.square(a[:, None] - b).sum(axis=2) / bandwidth)
            for a, b in ((x, x), (y, y), (x, y))
        )
        return (xx.sum() + yy.sum() - 20) / 90 - 2 * xy.mean()

    probe = ClassProbe(crops, [features.get_position_features])
    result = probe.measure_transform(crops.reorient(MIRROR))
    assert result.distances[0, 1] == pytest.approx(compute_mmd(first, second), abs=1e-5)
    assert result.distances[0, 1] - result.reductions[0, 1] == pytest.approx(
        compute_mmd(first * [-1, 1], second), abs=1e-5
    )


@pytest.mark.parametrize("orientation", [MIRROR, QUARTER_TURN, HALF_TURN])
def test_reoriented_crops_match_crops_of_reoriented_images(orientation, tmp_path):
    pixels = cv2.resize(np.random.default_rng(0).integers(0, 256, (4, 6, 3), np.uint8), (96, 64))
    corners = np.array([[[2.5, 10], [41, 30.25]]])
    samples = []
    for name, image, box in (
        ("original", pixels, corners[0]),
        (
            "reoriented",
            orientation.transform_image(pixels),
            orientation.transform_boxes(corners, (64, 96))[0],
        ),
    ):
        labelled_image = (image, [[*box[0], *(box[1] - box[0])]], [0])
        path = augmentation_data.write_coco_dataset(tmp_path / name, ["object"], [labelled_image])
        samples.append(sample_crops(load_dataset(path, "train"), ())[0])
    actual, expected = samples[0].reorient(orientation), samples[1]
    assert np.abs(actual.pixels.astype(int) - expected.pixels).mean() < 1.5  # JPEG noise
    assert actual.sizes_wh == pytest.approx(expected.sizes_wh)
    assert actual.offsets_xy == pytest.approx(expected.offsets_xy)


def test_sample_of_large_dataset_is_bounded_and_includes_rare_class(tmp_path):
    dataset = load_drawn_dataset(tmp_path, augmentation_data.draw_polygon, image_count=1)
    dataset = select_subset(dataset, np.zeros(50_000, int))
    labels = np.zeros_like(dataset.labels)
    labels[::20_000] = 1
    objects, thumbnails = sample_crops(replace(dataset, labels=labels), ())
    assert np.bincount(objects.labels).tolist() == [450, 10]
    assert len(thumbnails) < 150
