"""Memory estimates, and recovery from out-of-memory errors."""

import pytest
import timm
import torch
from tiny import (
    TINY_OVERRIDES,
    build_tiny_detector,
    detect_objects,
    has_same_weights,
    make_noise_images,
    make_tiny_settings,
    write_squares_dataset,
)

from divalign_cli import load_settings, train
from divalign_cli.detectors.backbones import get_backbone_class
from divalign_cli.engine.training.train_step import TrainStep
from divalign_cli.errors import RunError

OOM_ERRORS = {
    "cuda": torch.OutOfMemoryError("CUDA out of memory."),
    "mps": RuntimeError("MPS backend out of memory (MPS allocated: 5.56 GB)."),
    "mps-buffer": RuntimeError("Invalid buffer size: 19.45 GB"),
}


def raise_out_of_memory(device):
    if device == "cpu":
        torch.empty(2**60, dtype=torch.uint8)
    raise OOM_ERRORS[device]


@pytest.mark.parametrize("device", [*OOM_ERRORS, "cpu"])
def test_inference_halves_batch_after_out_of_memory(device):
    settings = make_tiny_settings()
    detector, images, max_batch_size = (
        build_tiny_detector(settings),
        make_noise_images(5, 64, 64),
        2,
    )
    expected_detections = detect_objects(detector, settings, images)

    def simulate_memory_limit(_module, inputs):
        if len(inputs[0]) > max_batch_size:
            raise_out_of_memory(device)

    detector.backbone.stages["2"].register_forward_pre_hook(simulate_memory_limit)
    for actual, expected in zip(
        detect_objects(detector, settings, images), expected_detections, strict=True
    ):
        assert actual.scores == pytest.approx(expected.scores, abs=1e-5)
    max_batch_size = 0
    with pytest.raises(RunError, match="--device cpu"):
        detect_objects(detector, settings, images)


@pytest.fixture
def train_run(tmp_path):
    data = write_squares_dataset(tmp_path / "data", 4)

    def run_training(name, micro_batch=4):
        overrides = TINY_OVERRIDES | {"train.batch_size": 4, "train.micro_batch": micro_batch}
        overrides |= {"data.val_fraction": 0, "train.steps": 2}
        return train("small-fcos", train=data, overrides=overrides, out=tmp_path / name).run

    return run_training


def test_reduced_micro_batch_matches_configured_micro_batch(train_run, monkeypatch):
    accumulate_gradients, max_batch_size = TrainStep.accumulate_gradients, 1

    def simulate_memory_limit(train_step, micro_batches):
        if micro_batches[0].image_count > max_batch_size:
            weight = train_step.trainable_parameters[0]
            weight.grad = torch.ones_like(weight)  # left by an interrupted backward pass
            raise_out_of_memory("mps")
        return accumulate_gradients(train_step, micro_batches)

    monkeypatch.setattr(TrainStep, "accumulate_gradients", simulate_memory_limit)
    assert has_same_weights(train_run("recovered"), train_run("configured", micro_batch=1))
    max_batch_size = 0
    with pytest.raises(RunError, match="memory with 1 image per micro-batch"):
        train_run("failed")


def test_partially_applied_step_is_not_retried(train_run, monkeypatch):
    monkeypatch.setattr(torch.optim.AdamW, "step", lambda *_: raise_out_of_memory("cuda"))
    with pytest.raises(RunError, match=r"train\.micro_batch=2"):
        train_run("run")


def test_transformer_memory_estimate_covers_saved_activations():
    name, tokens = "vit_large_patch14_dinov2", 64
    model = timm.create_model(name, depth=1, img_size=14)
    saved_bytes = {}

    def record_saved_tensor(tensor):
        saved_bytes[tensor.untyped_storage().data_ptr()] = tensor.untyped_storage().nbytes()
        return tensor

    with torch.autograd.graph.saved_tensors_hooks(record_saved_tensor, lambda tensor: tensor):
        model.blocks[0](torch.zeros(1, tokens, 1024, requires_grad=True))
    for weight in model.parameters():
        saved_bytes.pop(weight.untyped_storage().data_ptr(), None)
    measured = 24 * sum(saved_bytes.values()) / (tokens * 16**2)
    overrides = {"model.backbone": name, "model.frozen_stride": 0, "model.detail_backbone": ""}
    settings = load_settings("robust", overrides).model
    assert (
        measured
        < get_backbone_class(settings).estimate_training_bytes_per_pixel(settings)
        < 1.3 * measured
    )
