"""Training crops, their context images, and the two-branch backbone that fuses them."""

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from tiny import (
    make_noise_images,
    make_tiny_robust_overrides,
    resolve_preset_for_dataset,
    write_squares_dataset,
)
from torch.nn.functional import interpolate

from divalign_cli import load, train
from divalign_cli.datasets import load_dataset
from divalign_cli.detectors.backbones import get_backbone_class
from divalign_cli.detectors.backbones.two_branch import _resample_tokens
from divalign_cli.loading import sample_builder
from divalign_cli.loading.geometry import Orientation, resize_image
from divalign_cli.loading.training import TrainingBatches
from divalign_cli.settings import ResolvedInputSettings
from divalign_cli.structures.image_batch import ImageBatch

NO_AUGMENTATION = {f"views.{key}": 0 for key in ("mix", "colour_jitter", "invert", "soften")}
CROP_OVERRIDES = {"input.short_side": 256, "input.crop": 96, "model.context_stride": 24}


@pytest.fixture(scope="module")
def data_directory(tmp_path_factory):
    return tmp_path_factory.mktemp("crops")


@pytest.fixture(scope="module")
def squares(data_directory):
    return load_dataset(write_squares_dataset(data_directory, 4, size_hw=(400, 600)), "train")


@pytest.fixture(scope="module")
def overrides(data_directory):
    return make_tiny_robust_overrides(data_directory) | CROP_OVERRIDES


@pytest.mark.parametrize("rotate", [False, True])
def test_crop_matches_its_boxes_and_context_window(squares, overrides, rotate):
    rotation_overrides = {"input.vertical_flip": rotate, "input.quarter_turns": rotate}
    rotation_overrides |= {"input.mosaic": 0.0, "input.rotation": 0.0}  # see test_layouts.py
    batches = TrainingBatches(
        squares,
        resolve_preset_for_dataset(
            "robust", squares, overrides | NO_AUGMENTATION | rotation_overrides
        ),
        1,
    )
    object_count = 0
    for sample in (sample for step in range(20) for sample in batches.build_samples(step)):
        (crop,), (context_image,) = sample.views, sample.context_images
        for box, label in zip(sample.boxes_xyxy, sample.labels, strict=True):
            rows, columns = np.nonzero(crop[..., 2 * label] > 172)
            pixel_bounds = [columns.min(), rows.min(), columns.max() + 1, rows.max() + 1]
            np.testing.assert_allclose(box, pixel_bounds, atol=1)
            object_count += 1
        left, top, right, bottom = np.rint(
            np.tile(context_image.shape[1::-1], 2) * sample.window_xyxy
        ).astype(int)
        window = resize_image(context_image[top:bottom, left:right], crop.shape[:2])
        assert np.abs(window.astype(int) - crop).mean() < 10
    assert object_count >= 20


def test_context_images_repeat_and_crops_do_not(squares, overrides):
    def collect_distinct_images(**changes):
        settings = resolve_preset_for_dataset(
            "robust", squares, overrides | {"views.bank": 3} | changes
        )
        samples = [
            sample
            for step in range(40)
            for sample in TrainingBatches(squares, settings, 1).build_samples(step)
        ]
        return {sample.context_images[0].tobytes() for sample in samples}, {
            sample.views[0].tobytes() for sample in samples
        }

    context_images, crops = collect_distinct_images()
    assert len(context_images) == 12
    assert len(crops) > 70  # of 80; crops without objects may be identical
    assert context_images == collect_distinct_images(seed=1, **{"train.image_cache_gb": 0})[0]


@pytest.mark.parametrize(
    ("flip", "vertical_flip", "quarter_turns", "count"),
    [
        (True, False, False, 2),
        (False, True, False, 2),
        (False, False, True, 4),
        (True, False, True, 8),
    ],
)
def test_orientations_match_numpy_flips_and_rotations(flip, vertical_flip, quarter_turns, count):
    settings = ResolvedInputSettings(
        short_side=64, flip=flip, vertical_flip=vertical_flip, quarter_turns=quarter_turns
    )
    (image,), rng = make_noise_images(1, 4, 6), np.random.default_rng(0)
    flipped = [image, *[image[:, ::-1]] * flip, *[image[::-1]] * vertical_flip]
    expected = {
        np.rot90(variant, k).tobytes() for variant in flipped for k in range(1 + 3 * quarter_turns)
    }
    actual = {
        Orientation.sample_random(settings, rng).transform_image(image).tobytes()
        for _ in range(200)
    }
    assert actual == expected
    assert len(actual) == count


@given(st.integers(2, 9), st.integers(2, 9), st.integers(1, 3))
def test_token_resampling_matches_bilinear_interpolation_for_image_and_crop(rows, columns, scale):
    tokens = torch.randn(rows, columns, 5, generator=torch.Generator().manual_seed(rows))
    height, width = 2 * scale * rows, 2 * scale * columns
    expected = interpolate(tokens.permute(2, 0, 1)[None], (height, width), mode="bilinear")[0]
    full_tokens = _resample_tokens(
        tokens, (0, 0, 1, 1), (16 * height, 16 * width), (height + 1, width)
    )
    torch.testing.assert_close(full_tokens[:-1].permute(2, 0, 1), expected, atol=1e-4, rtol=0)
    assert not full_tokens[-1].any()  # the padding
    crop_tokens = _resample_tokens(
        tokens, (0.5, 0, 1, 0.5), (8 * height, 8 * width), (height // 2, width // 2)
    )
    torch.testing.assert_close(
        crop_tokens, full_tokens[: height // 2, width // 2 :], atol=1e-4, rtol=0
    )


def test_branch_dropout_is_training_only_and_features_are_independent_of_batch(squares, overrides):
    changes = {"model.detail_dropout": 0.5, "model.context_dropout": 0}
    model = resolve_preset_for_dataset("robust", squares, overrides | changes).model
    backbone = get_backbone_class(model)(model, load_pretrained=True)
    torch.manual_seed(0)
    dropped = ~backbone.train()(ImageBatch.from_images(make_noise_images(40, 64, 64)))[8].flatten(
        1
    ).any(1)
    assert 10 < dropped.sum() < 30
    images = [*make_noise_images(1, 96, 128), *make_noise_images(1, 90, 100, seed=1)]
    batched, single = (
        backbone.eval()(ImageBatch.from_images(batch_images))[16][-1]
        for batch_images in (images, images[1:])
    )
    torch.testing.assert_close(batched, single, atol=1e-3, rtol=1e-3)


def test_local_backbone_weights_need_no_download(tmp_path, squares):
    local_overrides = make_tiny_robust_overrides(tmp_path) | {"data.val_fraction": 0}
    del local_overrides["model.detail_backbone"], local_overrides["model.detail_weights"]
    run = train(
        train=squares.source, overrides=local_overrides, out=tmp_path / "run"
    ).run  # hub offline
    assert not load(run).settings.model.has_pretrained_detail


def test_crops_that_share_an_image_read_it_once(squares, overrides, monkeypatch):
    changes = {"input.crops_per_image": 4, "train.batch_size": 8, "train.image_cache_gb": 0}
    batches = TrainingBatches(
        squares, resolve_preset_for_dataset("robust", squares, overrides | changes), 1
    )
    read_image, calls = sample_builder.read_image, []
    monkeypatch.setattr(
        sample_builder,
        "read_image",
        lambda *arguments: calls.append(arguments) or read_image(*arguments),
    )
    assert batches[0][0].image_count == 8
    assert len(calls) == 2
