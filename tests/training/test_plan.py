"""Automatic settings, resolved from the data and the device."""

from dataclasses import replace
from itertools import pairwise

import numpy as np
import pytest
import torch
from tiny import resolve_preset_for_dataset, write_squares_dataset

from divalign_cli.datasets import load_dataset
from divalign_cli.engine.training import plan
from divalign_cli.settings import flatten_settings


@pytest.fixture
def squares(tmp_path):
    return load_dataset(write_squares_dataset(tmp_path, 4), "train")


def build_synthetic_dataset(template, image_count, size_hw, object_sides, class_count=1):
    """Return a dataset in which each image has one square box per entry of `object_sides`."""
    sides = np.tile(np.array(object_sides, float), image_count)
    return replace(
        template,
        classes=tuple(map(str, range(class_count))),
        file_names=np.resize(template.file_names, image_count),
        sizes_hw=np.tile(size_hw, (image_count, 1)),
        box_starts=np.arange(image_count + 1) * len(object_sides),
        boxes_xyxy=sides[:, None] * [0, 0, 1, 1],
        labels=np.random.default_rng(0).zipf(1.3, len(sides)) % class_count,
        crowd=np.zeros(len(sides), bool),
        difficult=np.zeros(len(sides), bool),
    )


@pytest.mark.parametrize("size_hw", [(512, 640), (1080, 1920), (3000, 4000)])
@pytest.mark.parametrize("side", [20, 50])
def test_object_size_and_step_cost_are_independent_of_image_size(squares, size_hw, side):
    settings = resolve_preset_for_dataset(
        "robust", build_synthetic_dataset(squares, 400, size_hw, [side])
    )
    input_settings, scale = settings.input, settings.input.short_side / size_hw[0]
    assert side * scale == pytest.approx(28, rel=0.2)
    assert settings.train.batch_size * input_settings.crop**2 == pytest.approx(300_000, rel=0.05)
    tokens = np.prod(size_hw) * (scale / settings.model.context_stride) ** 2
    assert tokens == pytest.approx(300, rel=0.1)
    assert settings.train.steps == settings.budget.get_effort_budget("normal").least_steps
    assert (input_settings.crops_per_image > 1) == (
        (size_hw[0] > 1000 and side == 20) or size_hw[0] > 2000
    )


def test_crop_fits_large_objects(squares):
    input_settings = resolve_preset_for_dataset(
        "robust", build_synthetic_dataset(squares, 40, (1080, 1920), [30, 30, 500])
    ).input
    assert input_settings.crop >= 500 * input_settings.short_side / 1080


def test_steps_depend_on_image_count_and_not_class_count(squares):
    def get_planned_steps(image_count, class_count):
        return resolve_preset_for_dataset(
            "robust", build_synthetic_dataset(squares, image_count, (480, 640), [40], class_count)
        ).train.steps

    assert (
        get_planned_steps(40, 1)
        < get_planned_steps(10_000, 1)
        == get_planned_steps(10_000, 300)
        <= get_planned_steps(50_000, 300)
        == 10_000
    )


def test_effort_increases_steps_and_max_selects_larger_backbone(squares, monkeypatch):
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda device: (8, 0))
    monkeypatch.setattr(plan, "get_micro_batch_memory_budget", lambda device: 1e10)
    data = build_synthetic_dataset(squares, 400, (512, 640), [30])
    levels = [
        resolve_preset_for_dataset("robust", data, {"effort": effort})
        for effort in ("quick", "normal", "high", "max")
    ]
    pixels = [level.train.steps * level.train.batch_size * level.input.crop**2 for level in levels]
    assert all(larger > 2 * smaller for smaller, larger in pairwise(pixels))
    assert ["base" in level.model.backbone for level in levels] == [False, False, False, True]
    on_gpu = resolve_preset_for_dataset("robust", data, device="cuda")
    assert (on_gpu.effort, on_gpu.model, on_gpu.views.bank) == ("max", levels[3].model, 0)
    assert resolve_preset_for_dataset("robust", data) == levels[1]


def test_whole_images_fit_token_budget_without_detail_backbone(squares):
    data = build_synthetic_dataset(squares, 4, (1000, 1000), [10])
    settings = resolve_preset_for_dataset("robust", data, {"model.detail_backbone": ""})
    assert (settings.input.short_side, settings.input.crop) == (256, 0)


def test_explicit_values_are_preserved(squares):
    overrides = {"input.short_side": 100, "input.crop": 64, "train.steps": 7, "views.bank": 0}
    resolved_values = flatten_settings(resolve_preset_for_dataset("robust", squares, overrides))
    assert {key: resolved_values[key] for key in overrides} == overrides


def test_micro_batch_fits_memory_budget(tmp_path):
    images = load_dataset(write_squares_dataset(tmp_path, 1, size_hw=(72, 128)), "train")
    all_settings = [
        resolve_preset_for_dataset(preset, images, {"train.precision": "fp32"})
        for preset in ("small-fcos", "urban-fcos")
    ]
    assert [settings.train.micro_batch for settings in all_settings] == [8, 1]


@pytest.mark.parametrize(
    ("preset", "changes", "expected_stride"),
    [
        ("small-rcnn", {}, 4),
        ("small-rcnn", {"method": "channel-align"}, 0),
        ("small-rcnn", {"method": "channel-align", "model.frozen_stride": 2}, 2),
        ("robust", {"method": "channel-align"}, 16),
    ],
)
def test_auto_frozen_stride_is_zero_only_for_channel_align(
    squares, preset, changes, expected_stride
):
    assert (
        resolve_preset_for_dataset(
            preset, squares, changes, unlabelled=[squares]
        ).model.frozen_stride
        == expected_stride
    )
