"""A class that a source does not list has no negatives on that source's images."""

import json
import math
from dataclasses import replace

import numpy as np
import pytest
import torch
from tiny import (
    FAMILIES,
    build_tiny_detector,
    make_batch,
    make_noise_images,
    make_tiny_settings,
    write_squares_dataset,
)

from divalign_cli.engine.training.data import load_training_data
from divalign_cli.loading.training import TrainingBatches
from divalign_cli.settings import DataSettings

BOXES, LABELS = [[[8, 8, 40, 40]], [[20, 16, 60, 50]]], [[0], [0]]


def compute_losses(detector, class_masks, view_count=1):
    batch = make_batch(make_noise_images(2, 64, 64) * view_count, BOXES, LABELS)
    batch = replace(batch, labelled_class_masks=class_masks and torch.tensor(class_masks))
    torch.manual_seed(0)
    return detector.supervise(detector.features(batch.pixels), batch.truth).losses


def set_class_logits(detector, logits):
    layer = detector.class_layers()[0]
    layer.module.weight.data.zero_()
    layer.module.bias.data.copy_(torch.tensor(logits).repeat(layer.group_count))


@pytest.mark.parametrize("view_count", [1, 2])
@pytest.mark.parametrize("family", FAMILIES)
def test_unlabelled_class_gets_no_negative_gradient_from_background(family, view_count):
    detector = build_tiny_detector(make_tiny_settings(family))
    layer = detector.class_layers()[0]
    set_class_logits(detector, [0.0] * layer.class_offset + [0.0, 0.0])
    gradients = []
    for class_masks in (None, [[True, False], [True, True]], [[True, False]] * 2):
        class_loss = compute_losses(detector, class_masks, view_count)["class"]
        (gradient,) = torch.autograd.grad(class_loss, layer.module.bias)
        gradients.append(gradient.view(layer.group_count, -1)[:, -1].sum().item())
    assert gradients[0] > gradients[1] > gradients[2]
    # A softmax moves the probability of a background region to both classes that may explain it.
    assert gradients[2] < 0 if layer.class_offset else gradients[2] == 0


def test_softmax_loss_of_background_is_marginal_likelihood():
    detector = build_tiny_detector(make_tiny_settings("faster-rcnn"))
    set_class_logits(detector, np.log([0.2, 0.5, 0.3]).tolist())
    # The objects' class has probability 0.5, and so has "background or the unlabelled class".
    class_loss = compute_losses(detector, [[True, False]] * 2)["class"]
    assert class_loss.item() == pytest.approx(-math.log(0.5), abs=1e-5)


def test_rpn_ignores_regions_predicted_as_unlabelled_class():
    detector = build_tiny_detector(make_tiny_settings("faster-rcnn"))
    objectness_losses = []
    for probabilities in ([0.8, 0.1, 0.1], [0.5, 0.1, 0.4], [0.1, 0.1, 0.8]):
        set_class_logits(detector, np.log(probabilities).tolist())
        objectness_losses.append(compute_losses(detector, [[True, False]] * 2)["objectness"].item())
    assert objectness_losses[0] == objectness_losses[1] != objectness_losses[2]


def test_batches_mask_the_classes_of_each_source(tmp_path):
    first = write_squares_dataset(tmp_path / "a", 4)
    second = write_squares_dataset(tmp_path / "b", 4, 1, ("RED", "green"))
    document = json.loads(second.read_text())
    data_settings = DataSettings(train=str(first), more_train=[str(second)], val_fraction=0)
    data = load_training_data(data_settings, with_unlabelled=False)
    batches = TrainingBatches(data.train, make_tiny_settings(), 1, mixture=data.mixture)
    assert {
        (tuple(annotations.labels.tolist()), tuple(annotations.labelled_class_mask.tolist()))
        for step in range(4)
        for annotations in batches[step][0].to(torch.device("cpu")).truth
    } == {((0, 1), (True, True, False)), ((0, 2), (True, False, True))}

    document["categories"][1]["name"] = "blue"
    second.write_text(json.dumps(document))
    data = load_training_data(data_settings, with_unlabelled=False)
    assert data.train.labelled_class_masks is None
