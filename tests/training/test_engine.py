import json

import numpy as np
import pytest
import torch
from pycocotools.mask import decode
from safetensors.torch import load_file
from tiny import (
    FAMILIES,
    TINY_OVERRIDES,
    build_tiny_detector,
    detect_objects,
    make_noise_images,
    make_tiny_settings,
    resolve_preset,
    write_backbone_weights,
    write_squares_dataset,
)

from divalign_cli import train
from divalign_cli.engine.inference.masks import paste_masks
from divalign_cli.engine.training.muon import Muon
from divalign_cli.engine.training.optimizer import build_optimizers, compute_lr_factor
from divalign_cli.objectives import get_objective_class


def test_lr_schedule_matches_paper_and_scales_with_steps():
    paper_settings = resolve_preset("urban-fcos").train
    factors = [
        compute_lr_factor(step, paper_settings)
        for step in (0, 249, 499, 11999, 12000, 15999, 16000)
    ]
    assert factors == pytest.approx([1 / 3, 2 / 3, 1, 1, 0.1, 0.1, 0.01], rel=5e-3)
    short_settings = resolve_preset("urban-fcos", {"train.steps": 180}).train
    assert [
        compute_lr_factor(step, short_settings) for step in (4, 119, 120, 160)
    ] == pytest.approx([1, 1, 0.1, 0.01])


def test_lr_and_weight_decay_per_parameter_group():
    settings = make_tiny_settings(
        train__optimizer="sgd", train__lr=1, train__backbone_lr_factor=0.1, train__bias_lr_factor=2
    )
    detector = build_tiny_detector(settings)
    (optimizer,) = build_optimizers(
        get_objective_class("divalign")(detector, settings), settings.train
    )
    lr_and_decay = {
        weight: (group["lr"], group["weight_decay"])
        for group in optimizer.param_groups
        for weight in group["params"]
    }
    decay, head = settings.train.weight_decay, detector.head.classification_head.cls_logits
    assert lr_and_decay[detector.backbone.stages["8"][0][0].conv1.weight] == (0.1, decay)
    assert (lr_and_decay[head.weight], lr_and_decay[head.bias]) == ((1, decay), (2, 0))


@pytest.mark.parametrize("shape", [(32, 8, 3, 3), (96, 32, 1, 1)])
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_muon_on_convolution_matches_torch_on_flattened_matrix(shape, dtype):
    torch.manual_seed(0)
    initial_weight = torch.randn(shape) / 100
    kernel = initial_weight.clone(memory_format=torch.channels_last).requires_grad_()
    matrix = initial_weight.flatten(1).clone().requires_grad_()
    hyperparameters = {"lr": 0.01, "weight_decay": 0.5}
    optimizer = Muon([{"params": [kernel], **hyperparameters}], dtype)
    reference_optimizer = torch.optim.Muon(
        [matrix], momentum=0.9, adjust_lr_fn="match_rms_adamw", **hyperparameters
    )
    for _ in range(3):
        kernel.grad = torch.randn_like(kernel)
        matrix.grad = kernel.grad.flatten(1).clone()
        optimizer.step(), reference_optimizer.step()
    update_norm = (matrix - initial_weight.flatten(1)).norm()
    assert (kernel.flatten(1) - matrix).norm() < 0.04 * update_norm  # torch's Muon iterates in bf16


@pytest.mark.parametrize("family", FAMILIES)
def test_detections_are_in_original_pixels_and_independent_of_batch(family):
    settings = make_tiny_settings(family, model__score_floor=0.005)
    detector = build_tiny_detector(settings)
    (small,), (tall,) = make_noise_images(1, 64, 80), make_noise_images(1, 120, 64)
    large = small.repeat(4, 0).repeat(4, 1)
    (unbatched,) = detect_objects(detector, settings, [small])
    _, batched, enlarged = detect_objects(detector, settings, [tall, small, large])
    assert len(unbatched.scores)
    np.testing.assert_allclose(batched.scores, unbatched.scores, atol=1e-5)
    np.testing.assert_allclose(enlarged.boxes_xyxy, 4 * batched.boxes_xyxy, atol=1e-2)


def test_mask_is_pasted_into_its_box():
    grid = np.zeros((2, 8, 8), np.float32)
    grid[0, :4, 2:], grid[1] = 1, 1
    boxes_xyxy = np.array([[10, 4, 26, 36], [0.4, 0.6, 7.6, 8.4]])
    first, second = (decode(json.loads(rle)) for rle in paste_masks(grid, boxes_xyxy, (40, 30)))
    expected = np.zeros((2, 40, 30), np.uint8)
    expected[0, 4:20, 14:26], expected[1, 1:8, 0:8] = 1, 1
    assert (first != expected[0]).sum() <= 4  # the corners are rounded
    assert (second != expected[1]).sum() <= 4


def test_gradient_accumulation_matches_single_batch(tmp_path):
    """RetinaNet's loss is a mean over images, so here the two agree exactly."""
    overrides = TINY_OVERRIDES | {"model.detector": "retinanet", "data.val_fraction": 0}
    overrides |= write_backbone_weights(tmp_path)
    overrides |= {"train.optimizer": "sgd", "train.lr": 0.1, "train.batch_size": 5}
    data = write_squares_dataset(tmp_path / "data", 5)
    single_batch_run, accumulated_run = (
        train(
            "small-fcos",
            train=data,
            method="diversify",
            overrides=overrides | extra_overrides,
            out=tmp_path / name,
        ).run
        for name, extra_overrides in (("single", {}), ("accumulated", {"train.micro_batch": 2}))
    )
    torch.testing.assert_close(
        *(load_file(run / "model.safetensors") for run in (single_batch_run, accumulated_run))
    )
