"""Precision, memory layouts, host synchronisation and CUDA."""

import re
import subprocess
import sys
from copy import deepcopy
from pathlib import Path

import pytest
import torch
from tiny import (
    FAMILIES,
    METHODS,
    TINY_OVERRIDES,
    build_tiny_detector,
    detect_objects,
    make_batch,
    make_noise_images,
    make_tiny_robust_overrides,
    make_tiny_settings,
    resolve_preset_for_dataset,
    write_squares_dataset,
)

from divalign_cli import load, train
from divalign_cli.datasets import load_dataset
from divalign_cli.engine.training.builders import build_objective
from divalign_cli.engine.training.optimizer import compute_lr_factor
from divalign_cli.engine.training.train_step import TrainStep
from divalign_cli.engine.training.trainer import build_training_batches
from divalign_cli.errors import InputError, RunError
from divalign_cli.objectives import get_objective_class
from divalign_cli.runtime.devices import select_device

DENSE_FAMILIES = ["fcos", "retinanet", "task-aligned"]
needs_cuda = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a CUDA device")


def build_objective_and_batch(family, method, device="cpu", **overrides):
    settings = make_tiny_settings(family, method=method, model__standardise=True, **overrides)
    objective = (
        get_objective_class(method)(build_tiny_detector(settings), settings).to(device).train()
    )
    boxes, ignored = [[[10, 12, 50, 60]], []], [[], [[0, 0, 20, 20]]]
    images = make_noise_images(2 * objective.views, 64, 64)
    return objective, make_batch(images, boxes, [[1], []], ignored, make_noise_images(2, 64, 64))


@pytest.mark.parametrize("name", ["gpu", "cuda:99", "cuda:-1", "cpu:x"])
def test_rejects_invalid_device(name):
    with pytest.raises(InputError, match="auto"):
        select_device(name)


@pytest.mark.parametrize("method", ["divalign", "channel-align"])
@pytest.mark.parametrize("family", DENSE_FAMILIES)
def test_dense_step_has_no_host_sync(family, method):
    """Meta tensors have no data, so any operation that would synchronise with the host fails."""
    objective, batch = build_objective_and_batch(family, method, "meta")
    terms = objective(batch.to(torch.device("meta")), 0.5).terms
    sum(terms.values()).backward()
    assert all(weight.grad.is_meta for weight in objective.parameters() if weight.requires_grad)


@pytest.mark.parametrize("optimizer", ["sgd", "muon"])
def test_fp16_skips_overflowing_step_then_matches_fp32(optimizer):
    (fp16_objective, batch), (fp32_objective, _) = (
        build_objective_and_batch("fcos", "source-only", train__optimizer=optimizer)
        for _ in range(2)
    )
    fp16_objective.detector.precision = torch.float16
    train_step, initial_weights = (
        TrainStep(fp16_objective),
        [weight.clone() for weight in fp16_objective.parameters()],
    )
    train_step.grad_scaler = torch.amp.GradScaler(
        "cpu", init_scale=2.0**40, backoff_factor=2.0**-32
    )
    assert train_step.run([batch]).isfinite().all()
    assert all(map(torch.equal, initial_weights, fp16_objective.parameters(), strict=True))
    torch.testing.assert_close(
        train_step.run([batch]), TrainStep(fp32_objective).run([batch]), atol=0, rtol=0.05
    )
    updates = [
        torch.cat(
            [
                (new - old).flatten()
                for new, old in zip(objective.parameters(), initial_weights, strict=True)
            ]
        )
        for objective in (fp16_objective, fp32_objective)
    ]
    lr_factors = [compute_lr_factor(step, train_step.settings) for step in (1, 0)]
    assert (updates[0].norm() / updates[1].norm()).item() == pytest.approx(
        lr_factors[0] / lr_factors[1], rel=0.2
    )


def test_fp16_overflow_in_one_optimizer_skips_both():
    objective, batch = build_objective_and_batch("fcos", "source-only")
    train_step, initial_weights = (
        TrainStep(objective),
        [weight.clone() for weight in objective.parameters()],
    )
    train_step.grad_scaler = torch.amp.GradScaler("cpu")
    bias = objective.detector.head.classification_head.cls_logits.bias
    bias.register_hook(lambda gradient: gradient * torch.nan)
    train_step.run([batch])
    assert all(map(torch.equal, initial_weights, objective.parameters(), strict=True))
    assert train_step.grad_scaler.get_scale() == 2**15


def test_large_cpu_inputs_use_nchw_layout_with_equal_losses():
    losses_by_layout = {}
    for short_side in (160, 800):
        objective, batch = build_objective_and_batch("fcos", "divalign")
        objective.detector.configure_device(torch.device("cpu"), "fp32", short_side)
        is_nchw = objective.detector.features(batch.pixels).levels[0].is_contiguous()
        losses_by_layout[is_nchw] = objective(batch, 1.0).terms
    torch.testing.assert_close(
        losses_by_layout[True], losses_by_layout[False], atol=1e-4, rtol=1e-3
    )


@pytest.mark.parametrize("optimizer", ["sgd", "adamw", "muon"])
def test_checkpoint_resumes_in_another_memory_layout(optimizer):
    train_steps = []
    for short_side in (160, 800):
        objective, batch = build_objective_and_batch(
            "fcos", "source-only", train__optimizer=optimizer
        )
        objective.detector.configure_device(torch.device("cpu"), "fp32", short_side)
        train_steps.append(TrainStep(objective))
    first, resumed = train_steps
    assert [weight.stride() for weight in first.trainable_parameters] != [
        weight.stride() for weight in resumed.trainable_parameters
    ]
    first.run([batch])
    resumed.load_state_dict(deepcopy(first.state_dict()))
    updates = []
    for train_step in train_steps:
        initial_weights = torch.cat(
            [weight.detach().flatten() for weight in train_step.trainable_parameters]
        )
        train_step.run([batch])
        updates.append(
            torch.cat([weight.detach().flatten() for weight in train_step.trainable_parameters])
            - initial_weights
        )
    assert (updates[0] - updates[1]).norm() < 0.02 * updates[0].norm()


@pytest.mark.parametrize("family", FAMILIES)
def test_fp16_inference_overflow_falls_back_to_fp32(family):
    settings = make_tiny_settings(family, model__score_floor=0)
    detector, images = build_tiny_detector(settings), make_noise_images(1, 64, 64)
    (expected,) = detect_objects(detector, settings, images)
    detector.precision = torch.float16
    detector.backbone.stages["2"].register_forward_hook(lambda _, __, out: out * 2**20 / 2**20)
    (actual,) = detect_objects(detector, settings, images)
    assert actual.scores.tolist() == expected.scores.tolist() != []
    assert detector.precision == torch.float16


@pytest.mark.parametrize("family", FAMILIES)
def test_nan_in_any_neck_or_head_layer_raises(family):
    settings = make_tiny_settings(family, model__score_floor=0, model__refine_boxes=True)
    detector, images = build_tiny_detector(settings), make_noise_images(1, 64, 64)
    biases = [
        weight.data
        for name, weight in detector.named_parameters()
        if re.match(r"(?!backbone).*bias", name)
    ]
    assert len(biases) > 4
    for bias in biases:
        original_bias = bias.clone()
        bias.fill_(torch.nan)
        with pytest.raises(RunError, match="not finite"):
            detect_objects(detector, settings, images)
        bias.copy_(original_bias)


@pytest.mark.parametrize("non_finite_value", ["loss", "gradient"])
def test_fp16_divergence_error_suggests_fp32(tmp_path, monkeypatch, non_finite_value):
    """A gradient that is never finite would skip every step, and leave the run untrained."""
    accumulate_gradients = TrainStep.accumulate_gradients

    def accumulate_non_finite_gradients(train_step, micro_batches):
        if not train_step.completed_steps:
            train_step.grad_scaler = torch.amp.GradScaler("cpu", init_scale=2**-9)
        values = accumulate_gradients(train_step, micro_batches)
        train_step.trainable_parameters[0].grad.fill_(torch.nan)
        return values * (torch.nan if non_finite_value == "loss" else 1)

    monkeypatch.setattr(TrainStep, "accumulate_gradients", accumulate_non_finite_gradients)
    overrides = TINY_OVERRIDES | {
        "train.precision": "fp16",
        "train.steps": 2,
        "train.batch_size": 1,
    }
    with pytest.raises(RunError, match=r"diverged.*train\.precision=fp32"):
        train(
            "small-fcos",
            train=write_squares_dataset(tmp_path, 4),
            overrides=overrides,
            out=tmp_path / "o",
        )


def test_library_does_not_call_mallopt():
    run = Path(__file__).parents[1] / "stored/format-1"
    program = f"""
import sys
sys.addaudithook(lambda event, args: event == "ctypes.dlsym" and print(args[1]))
from divalign_cli import load
load({str(run)!r}, "cpu").predict([{str(run / "image.png")!r}])
print("loaded")
from divalign_cli.runtime.allocator import configure_malloc_thresholds
configure_malloc_thresholds()
"""
    library_output, opt_in_output = subprocess.check_output([sys.executable, "-c", program]).split(
        b"loaded"
    )
    assert b"mallopt" not in library_output
    assert b"mallopt" in opt_in_output or sys.platform != "linux"


@needs_cuda
@pytest.mark.parametrize("precision", ["auto", "fp16"])
@pytest.mark.parametrize("family", FAMILIES)
def test_cuda_trained_run_predicts_on_cpu(family, precision, tmp_path):
    overrides = TINY_OVERRIDES | {
        "model.detector": family,
        "train.precision": precision,
        "train.workers": 2,
    }
    data = write_squares_dataset(tmp_path / "data", 12)
    overrides |= {"model.score_floor": 0}
    train("small-fcos", train=data, overrides=overrides, out=tmp_path / "run", device="cuda")
    on_gpu, on_cpu = (
        load(tmp_path / "run", device).predict(make_noise_images(1), threshold=0)[0]
        for device in ("cuda", "cpu")
    )
    assert on_gpu.scores[0] == pytest.approx(on_cpu.scores[0], abs=0.05)


@needs_cuda
@pytest.mark.parametrize("method", METHODS[:4])
@pytest.mark.parametrize("family", DENSE_FAMILIES)
def test_dense_step_has_no_cuda_sync(family, method):
    objective, batch = build_objective_and_batch(family, method, "cuda")
    assert_no_host_sync(TrainStep(objective), batch.pin_memory())


@needs_cuda
@pytest.mark.parametrize("precision", ["auto", "fp16"])
def test_default_preset_adapts_on_cuda_and_predicts_on_cpu(precision, tmp_path):
    data, target = (
        write_squares_dataset(tmp_path / name, 12, seed) for seed, name in enumerate("ab")
    )
    overrides = make_tiny_robust_overrides(tmp_path) | {
        "train.precision": precision,
        "train.workers": 2,
    }
    overrides |= {"train.steps": 120, "model.score_floor": 0}
    train(train=data, unlabelled=[target], overrides=overrides, out=tmp_path / "run", device="cuda")
    on_gpu, on_cpu = (
        load(tmp_path / "run", device).predict([target.with_name("0.png")], threshold=0)[0]
        for device in ("cuda", "cpu")
    )
    assert on_gpu.scores[0] == pytest.approx(on_cpu.scores[0], abs=0.1)


@needs_cuda
def test_default_preset_step_has_no_cuda_sync(tmp_path):
    data = load_dataset(write_squares_dataset(tmp_path / "data", 4), "train")
    settings = resolve_preset_for_dataset(
        "robust", data, make_tiny_robust_overrides(tmp_path), "cuda"
    )
    objective = build_objective(settings, data, torch.device("cuda")).train()
    batches = build_training_batches(objective, data, [])
    assert_no_host_sync(TrainStep(objective), batches[0][0].pin_memory())


def assert_no_host_sync(train_step, batch):
    train_step.run([batch])
    torch.cuda.set_sync_debug_mode("error")
    try:
        values = train_step.run([batch])
    finally:
        torch.cuda.set_sync_debug_mode("default")
    assert values.isfinite().all()
