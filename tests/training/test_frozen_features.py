"""A frozen transformer's tokens, the feature cache, and the cached views that produce its hits."""

import os
from concurrent.futures import ThreadPoolExecutor
from contextlib import nullcontext

import numpy as np
import pytest
import timm
import torch
from safetensors.torch import load_file, save_file
from tiny import (
    has_same_weights,
    make_noise_images,
    make_tiny_robust_overrides,
    resolve_preset,
    write_squares_dataset,
)

from divalign_cli import InputError, load, train
from divalign_cli.datasets import load_dataset
from divalign_cli.detectors.backbones import get_backbone_class
from divalign_cli.detectors.backbones.feature_cache import FeatureCache
from divalign_cli.engine.training.builders import build_objective
from divalign_cli.engine.training.train_step import TrainStep
from divalign_cli.loading.memory_cache import MemoryCache
from divalign_cli.loading.training import TrainingBatches
from divalign_cli.settings import load_settings
from divalign_cli.structures.image_batch import ImageBatch


@pytest.fixture
def overrides(tmp_path, monkeypatch):
    monkeypatch.setenv("DIVALIGN_CACHE", str(tmp_path / "cache"))
    return make_tiny_robust_overrides(tmp_path)


@pytest.fixture
def backbone(overrides):
    model = load_settings(
        "robust", overrides | {"model.taps": [0.5, 1.0], "model.detail_backbone": ""}
    ).model
    return get_backbone_class(model)(model, load_pretrained=True)


def record_processed_images(backbone):
    processed_images = []
    backbone.stages["16"].register_forward_hook(
        lambda _, inputs, __: processed_images.extend(inputs[0])
    )
    return processed_images


def test_tokens_match_timm_regardless_of_batch_composition(backbone, overrides):
    reference = timm.create_model("test_vit", dynamic_img_size=True).eval()
    reference.load_state_dict(load_file(overrides["model.backbone_weights"]))
    (image,) = make_noise_images(1, 48, 80)
    normalised = (torch.from_numpy(image).permute(2, 0, 1) - backbone.mean) / backbone.std
    expected = torch.cat(reference.forward_intermediates(normalised[None], [2, 5], norm=True)[1], 1)
    tokens = backbone(ImageBatch.from_images([*make_noise_images(1, 128, 128), image]))[16][1:]
    torch.testing.assert_close(tokens[..., :3, :5], expected, atol=3e-3, rtol=1e-3)
    assert not tokens[..., 3:, :].any()


def test_cached_16_bit_weights_match_autocast_and_are_invalidated_on_load(backbone):
    layer = next(layer for layer in backbone.modules() if isinstance(layer, torch.nn.Linear))
    tokens = torch.randn(5, layer.in_features)
    for _ in range(2):
        for dtype in (torch.float16, torch.bfloat16, torch.bfloat16):
            with torch.autocast("cpu", dtype):
                assert torch.equal(layer(tokens), torch.nn.Linear.forward(layer, tokens))
        assert torch.equal(layer(tokens), torch.nn.Linear.forward(layer, tokens))
        with torch.autocast("cpu", torch.bfloat16):
            layer.load_state_dict({name: tensor + 1 for name, tensor in layer.state_dict().items()})
            assert torch.equal(layer(tokens), torch.nn.Linear.forward(layer, tokens))


def test_a_run_predicts_the_same_under_inference_mode(overrides, tmp_path):
    data_path, images = write_squares_dataset(tmp_path / "a", 4), make_noise_images(1, 64, 96)
    changes = overrides | {"train.steps": 1, "data.val_fraction": 0, "model.score_floor": 0}
    run = train(train=data_path, overrides=changes, out=tmp_path / "run").run

    def predict_scores():
        model = load(run, "cpu")
        model.predictor.detector.network.precision = torch.bfloat16
        return model.predict(images, threshold=0)[0].scores.tolist()

    with torch.inference_mode():
        inference_mode_scores = predict_scores()
    assert inference_mode_scores == predict_scores() != []


def test_cache_is_bit_exact_and_keyed_on_every_pixel(backbone, tmp_path):
    images = [*make_noise_images(1, 48, 80), *make_noise_images(1, 64, 40)]
    expected = backbone(ImageBatch.from_images(images))[16]
    backbone.feature_cache, processed_images = (
        FeatureCache(tmp_path / "f", "weights", 1e9),
        record_processed_images(backbone),
    )
    for _ in range(2):
        assert torch.equal(backbone(ImageBatch.from_images(images))[16], expected)
    assert len(processed_images) == 2
    images[0][-1, -1, 2] ^= 1
    backbone(ImageBatch.from_images(images))
    assert len(processed_images) == 3


@pytest.mark.parametrize("truncated_size", [0, 50, 500])
def test_truncated_entry_is_recomputed(backbone, tmp_path, truncated_size):
    backbone.feature_cache, image_batch = (
        FeatureCache(tmp_path / "f", "", 1e9),
        ImageBatch.from_images(make_noise_images(1)),
    )
    expected = backbone(image_batch)[16]
    (entry,) = (tmp_path / "f").iterdir()
    entry.write_bytes(entry.read_bytes()[:truncated_size])
    assert torch.equal(backbone(image_batch)[16], expected)


def test_checksum_rejects_any_modified_byte_or_renamed_entry(tmp_path):
    cache, path = FeatureCache(tmp_path / "f", "", 1e9), tmp_path / "f" / f"{0:032x}.npy"
    cache.write_entry(path, features := torch.arange(1, 25).half().view(2, 3, 4))
    assert torch.equal(cache.read_entry(path), features)
    content = path.read_bytes()
    for offset, byte in enumerate(content):
        path.write_bytes(content[:offset] + bytes([0 if byte else 1]) + content[offset + 1 :])
        assert cache.read_entry(path) is None
    (renamed_path := path.with_stem(f"{1:032x}")).write_bytes(content)
    assert cache.read_entry(renamed_path) is None


def test_non_finite_features_are_not_cached(tmp_path):
    cache, path = FeatureCache(tmp_path / "f", "", 1e9), tmp_path / "f" / f"{0:032x}.npy"
    cache.write_entry(path, torch.tensor([1, torch.nan]))
    assert cache.read_entry(path) is None


@pytest.mark.skipif(os.name != "posix", reason="Windows has no file modes")
def test_other_users_cannot_read_the_features(tmp_path):
    (tmp_path / "existing").mkdir(0o755)
    for directory in (tmp_path / "new", tmp_path / "existing"):
        FeatureCache(directory, "", 1e9).write_entry(
            path := directory / f"{0:032x}.npy", torch.ones(4)
        )
        assert (directory.stat().st_mode & 0o777, path.stat().st_mode & 0o777) == (0o700, 0o600)


def test_concurrent_caches_share_one_budget(tmp_path):
    directory = tmp_path / "f"
    caches = [FeatureCache(directory, "", 42_000) for _ in range(3)]

    def write_entry(write_index):  # each entry twice, like runs on the same images
        caches[write_index % 3].write_entry(
            directory / f"{write_index // 2:032x}.npy", torch.zeros(1000)
        )

    with ThreadPoolExecutor(3) as threads:
        list(threads.map(write_entry, range(60)))
    assert [path.stat().st_size // 1000 for path in directory.iterdir()] == [4] * 10


def test_budget_is_enforced_by_evicting_only_entries_of_previous_runs(tmp_path):
    features, paths = torch.zeros(1000), [tmp_path / f"{index:032x}.npy" for index in range(6)]
    (unrelated_file := tmp_path / "notes.txt").write_text("not a cache entry")
    first_cache = FeatureCache(tmp_path, "", 13_000)
    for path in paths[:4]:
        first_cache.write_entry(path, features)
    assert [path.exists() for path in paths[:4]] == [True, True, True, False]
    for timestamp, path in enumerate([unrelated_file, *paths[:3]]):
        os.utime(path, (timestamp, timestamp))
    second_cache = FeatureCache(tmp_path, "", 13_000)
    assert second_cache.read_entry(paths[0]) is not None
    for path in paths[3:]:
        second_cache.write_entry(path, features)
    assert [path.exists() for path in paths] == [True, False, False, True, True, False]
    assert unrelated_file.exists()


def test_runs_share_features_only_with_the_same_weights(overrides, tmp_path):
    data_path = write_squares_dataset(tmp_path / "data", 6)
    overrides |= {"views.bank": 1, "data.val_fraction": 0}

    def train_and_count_entries(name, **options):
        train(train=data_path, overrides=overrides, out=tmp_path / name, **options)
        return len(list((tmp_path / "cache/features").iterdir()))

    # Each image has one entry for training, and one for the domain profile that `audit` reads.
    assert [
        train_and_count_entries("cold"),
        train_and_count_entries("warm"),
        train_and_count_entries("b", seed=1),
    ] == [12] * 3
    assert has_same_weights(tmp_path / "cold", tmp_path / "warm")
    weights = load_file(overrides["model.backbone_weights"])
    weights["norm.bias"] = weights["norm.bias"] + 1
    save_file(weights, tmp_path / "other.safetensors")
    overrides["model.backbone_weights"] = tmp_path / "other.safetensors"
    assert train_and_count_entries("other") == 24


def test_views_bank_limits_distinct_views_per_image(overrides, tmp_path):
    dataset = load_dataset(write_squares_dataset(tmp_path / "data", 2), "train")

    def collect_distinct_views(**changes):
        batches = TrainingBatches(dataset, resolve_preset("robust", overrides | changes), 1)
        return {
            sample.views[0].tobytes()
            for step in range(30)
            for sample in batches.build_samples(step)
        }

    cached_views = collect_distinct_views(**{"views.bank": 3})
    assert len(cached_views) == 6
    assert cached_views == collect_distinct_views(
        **{"views.bank": 3, "train.image_cache_gb": 0, "seed": 1}
    )
    assert len(collect_distinct_views(**{"views.bank": 0})) > 50


def test_memory_cache_stays_within_its_budget():
    memory_cache, computed_keys = MemoryCache(250), []
    for key in [0, 1, 2] * 2:
        memory_cache.get_or_compute(
            key, lambda key=key: computed_keys.append(key) or np.zeros(100, np.uint8)
        )
    assert computed_keys == [0, 1, 2, 2]


@pytest.mark.parametrize(("factor", "accepted"), [(1 + 1e-6, True), (1.01, False)])
def test_checkpoint_requires_frozen_weights_to_match_within_tolerance(
    overrides, tmp_path, factor, accepted
):
    dataset = load_dataset(write_squares_dataset(tmp_path / "data", 2), "train")
    train_step = TrainStep(
        build_objective(resolve_preset("robust", overrides), dataset, torch.device("cpu"))
    )
    state = train_step.state_dict()
    assert not any("blocks.0.attn" in name for name in state["objective"])
    train_step.frozen_parameters[2].data *= factor
    with nullcontext() if accepted else pytest.raises(InputError, match="pretrained weights"):
        train_step.load_state_dict(state)
