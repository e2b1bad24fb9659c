import json
import tomllib
from dataclasses import replace

import numpy as np
import pytest
import torch
from tiny import (
    CLASSES,
    TINY_OVERRIDES,
    build_tiny_detector,
    format_set_options,
    has_same_weights,
    make_batch,
    make_noise_images,
    make_tiny_robust_overrides,
    make_tiny_settings,
    write_squares_dataset,
)

from divalign_cli import InputError, train
from divalign_cli.datasets import load_dataset
from divalign_cli.engine.inference.predictor import Predictor
from divalign_cli.engine.training.pseudo_labels import (
    build_pseudo_labelled_dataset,
    predict_pseudo_labels,
)
from divalign_cli.loading.training import TrainingBatches
from divalign_cli.objectives import get_objective_class
from divalign_cli.structures import Detections


def build_test_objective(family="fcos", method="self-train", **changes):
    settings = make_tiny_settings(family, method=method, train__steps=100, **changes)
    return get_objective_class(method)(build_tiny_detector(settings), settings).train()


def test_ema_matches_formula_and_shares_frozen_parameters():
    objective = build_test_objective(method="source-only", train__average=0.1)
    student, average = (
        detector.head.classification_head.cls_logits.bias
        for detector in (objective.detector, objective.result)
    )
    initial_average = average.clone()
    student.data += 1
    for step in (50, 51):
        objective.after_step(step, None)
    torch.testing.assert_close(average, initial_average + 1 - 0.9**2)
    assert not objective.result.training
    assert next(objective.result.parameters()) is next(objective.detector.parameters())


class FixedTeacher:
    """Detects each colored box with score 0.8, and a shifted false positive with 0.2."""

    classes = CLASSES

    def detect(self, images, resize_factors):
        return list(map(self._detect_boxes, images))

    def _detect_boxes(self, image):
        pixels_yx = [np.argwhere(image[..., channel] == 220) for channel in (0, 2)]
        boxes_xyxy = np.float32([[*yx.min(0)[::-1], *yx.max(0)[::-1] + 1] for yx in pixels_yx])
        return Detections(
            np.concatenate([boxes_xyxy, boxes_xyxy + 40]),
            np.repeat([0.8, 0.2], 2),
            np.tile([0, 1], 2),
        )


def test_pseudo_labels_use_calibrated_thresholds_and_appear_in_batches(tmp_path):
    val, target = (
        load_dataset(write_squares_dataset(tmp_path / name, 20), "train") for name in "ab"
    )
    settings = make_tiny_settings(
        self_train__label_from=0.9, self_train__ignore_from=0.001, input__zoom=1
    )
    teacher = Predictor(FixedTeacher(), settings.input)
    (pseudo_labels,) = predict_pseudo_labels(teacher, val, [target], settings.self_train)
    assert set(pseudo_labels.scores.round(1)) == {0, 1}  # the raw 0.8 is always a true positive
    labelled = build_pseudo_labelled_dataset(
        target, pseudo_labels, val.classes, settings.self_train
    )
    np.testing.assert_array_equal(labelled.boxes_xyxy[~labelled.ignored], target.boxes_xyxy)

    batches = TrainingBatches(val, settings, 1, [target])
    batches.target_builders[0].set_annotations(labelled, pseudo_labels.scores)
    batch = batches[0][0].unlabelled
    for image, ground_truth in zip(batch.pixels.images, batch.truth, strict=True):
        assert ground_truth.confidences.tolist() == pytest.approx([pseudo_labels.scores.max()] * 2)
        for (x1, y1, x2, y2), label in zip(
            ground_truth.boxes_xyxy.int(), ground_truth.labels, strict=True
        ):
            assert image[2 * label, y1:y2, x1:x2].min() == 220


@pytest.mark.parametrize("family", ["fcos", "retinanet", "task-aligned", "faster-rcnn"])
def test_pseudo_label_loss_has_gradients_only_for_student(family):
    objective = build_test_objective(family)
    batch = make_batch(make_noise_images(1), [[[10, 12, 50, 60]]], [[0]])
    assert objective(batch, 0.9).terms["target"] == 0
    target = make_batch(
        make_noise_images(1, seed=1), [[[10, 12, 50, 60], [60, 60, 100, 120]]], [[0, 1]]
    )
    losses = objective(replace(batch, unlabelled=target), 0.9)
    assert losses.measures["labels_per_image"] == 2
    losses.terms["target"].backward()
    assert all(
        weight.grad.any() for weight in objective.detector.neck.fpn.layer_blocks[0].parameters()
    )
    assert all(weight.grad is None for weight in objective.result.parameters())


def test_default_preset_self_trains_without_reading_target_labels(cli, tmp_path):
    source, target = (
        write_squares_dataset(tmp_path / "a", 48),
        write_squares_dataset(tmp_path / "b", 8, 1),
    )
    options = [
        "--train",
        source,
        *format_set_options(make_tiny_robust_overrides(tmp_path) | {"train.steps": 100}),
        *format_set_options({"data.val_fraction": 0.3}),  # enough objects to calibrate the teacher
    ]
    assert cli("train", *options, "--unlabelled", target, "--out", "listed").exit_code == 0
    target.write_text(json.dumps(json.loads(target.read_text()) | {"annotations": []}))
    assert cli("train", *options, "--unlabelled", target, "--out", "bare").exit_code == 0
    assert has_same_weights("listed", "bare")
    assert tomllib.loads((tmp_path / "bare/settings.toml").read_text())["method"] == "self-train"
    lines = list(map(json.loads, (tmp_path / "bare/log.jsonl").read_text().splitlines()))
    labels = {line["step"]: line["measures"]["labels_per_image"] for line in lines}
    assert labels[50] == 0
    assert 0.5 < labels[100] < 6  # each image has two squares


@pytest.mark.parametrize(
    ("changes", "hint"),
    [({"data.val_fraction": 0}, "--val DATA"), ({"model.detector": "mask-rcnn"}, "channel-align")],
)
def test_rejects_unsupported_settings(tmp_path, changes, hint):
    data, out = write_squares_dataset(tmp_path / "a", 8), tmp_path / "run"
    with pytest.raises(InputError, match=hint):
        train(
            "small-fcos",
            train=data,
            unlabelled=[data],
            method="self-train",
            overrides=TINY_OVERRIDES | changes,
            out=out,
        )
    assert not out.exists()
