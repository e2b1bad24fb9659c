"""Small real models and synthetic data for the training tests."""

import json
from pathlib import Path

import numpy as np
import PIL.Image
import timm
import torch
from safetensors.torch import load_file, save_file

from divalign_cli.detectors import build_detector
from divalign_cli.engine.inference.predictor import Predictor
from divalign_cli.engine.inference.torch_detector import TorchDetector
from divalign_cli.engine.training.data import TrainingData
from divalign_cli.engine.training.plan import resolve_settings
from divalign_cli.loading.batch import Batch
from divalign_cli.settings import ResolvedSettings, get_unresolved_keys, load_settings
from divalign_cli.structures.image_batch import ImageBatch

CLASSES = ("red", "blue")
STOCK_FAMILIES = ["fcos", "retinanet", "faster-rcnn", "mask-rcnn"]  # also in torchvision
FAMILIES = [*STOCK_FAMILIES, "task-aligned"]
METHODS = ["source-only", "diversify", "divalign", "channel-align", "self-train"]
TINY_OVERRIDES = {
    "model.backbone": "test_resnet",
    "model.pretrained": False,
    "model.channels": 32,
    "model.fcos.tower_convs": 1,
    "model.rcnn.head_width": 32,
    "model.rcnn.regions": 16,
    "model.rcnn.train_candidates": 30,
    "model.rcnn.test_candidates": 20,
    "model.rcnn.mask_pool_size": 4,
    "model.rcnn.mask_convs": 1,
    "model.standardise": False,
    "model.rcnn.train_proposals": 30,
    "model.rcnn.test_proposals": 20,
    "input.short_side": 64,
    "adapt.cca_weight": 1.0,
    "adapt.rdc_weight": 1.0,
    "train.steps": 3,
    "train.batch_size": 2,
    "train.workers": 0,
    "train.precision": "fp32",
    "eval.calibrator": "none",
}
# What the automatic settings resolve to for upright images without class conflicts.
FIXED_AUGMENTATIONS = {
    "input.flip": True,
    "input.vertical_flip": False,
    "input.quarter_turns": False,
    "views.corruptions": ["pool"],
    "views.colour_jitter": 0.5,
    "views.keep_hue": False,
    "views.invert": 0.2,
    "views.target_colours": 0.4,
}


def make_tiny_settings(family="fcos", **changes):
    """Resolve `TINY_OVERRIDES` with `changes`. In its keys, `__` encodes a dot."""
    changes = {key.replace("__", "."): value for key, value in changes.items()}
    return resolve_preset("small-fcos", TINY_OVERRIDES | {"model.detector": family} | changes)


def resolve_preset(preset, changes=None):
    """Resolve `preset` with fixed values for the settings that training derives from the data."""
    changes, requested_settings = changes or {}, load_settings(preset, changes)
    fixed_values = {
        "method": requested_settings.resolved_method,
        "model.max_detections": 100,
        "train.precision": "fp32",
    }
    fixed_values |= {
        "train.micro_batch": requested_settings.train.batch_size,
        "effort": "normal",
        "model.frozen_stride": 4,
        "adapt.sca_classifier": "solved",
        "train.lr_factor": 1.0,
    }
    fixed_values |= {"input.max_aspect": 2.0, "input.crops_per_image": 1, "input.value_range": []}
    fixed_values |= FIXED_AUGMENTATIONS
    resolved_values = {
        key: fixed_values.get(key, 0) for key in get_unresolved_keys(requested_settings)
    }
    return ResolvedSettings.model_validate(
        load_settings(preset, changes | resolved_values).model_dump()
    )


def resolve_preset_for_dataset(preset, dataset, changes=None, device="cpu", unlabelled=()):
    """Resolve `preset` for `dataset` as training does, but with `FIXED_AUGMENTATIONS`."""
    requested_settings = load_settings(preset, changes)
    data = TrainingData(dataset, {}, list(unlabelled), requested_settings.data, ())
    return resolve_settings(requested_settings, data, torch.device(device), FIXED_AUGMENTATIONS)


def make_predictor(network, input_settings):
    return Predictor(TorchDetector(network, CLASSES), input_settings)


def detect_objects(detector, settings, images):
    return make_predictor(detector, settings.input).predict_images(images)


def build_tiny_detector(settings):
    """Build a detector with frozen batch norms, as if pretrained, and randomized statistics."""
    torch.manual_seed(0)
    model_settings = settings.model.model_copy(update={"pretrained": True})
    detector = build_detector(model_settings, len(CLASSES), load_pretrained=False)
    randomize_batch_norms(detector)
    if model_settings.detector == "retinanet":  # its small initial head weights give tied scores
        for weight in detector.head.parameters():
            weight.data *= 5 if weight.ndim > 1 else 1
    return detector


def randomize_batch_norms(model):
    for module in model.modules():
        if isinstance(module, torch.nn.BatchNorm2d):
            for values in (module.weight, module.running_var):
                values.data.uniform_(0.7, 1.3)
            for values in (module.bias, module.running_mean):
                values.data.normal_(0, 0.1)


def make_tiny_cli_options(**changes):
    """Return `TINY_OVERRIDES`, updated with `changes`, as command-line arguments."""
    overrides = TINY_OVERRIDES | {key.replace("__", "."): value for key, value in changes.items()}
    return ["--preset", "small-fcos", *format_set_options(overrides)]


def format_set_options(overrides):
    return [
        argument for key, value in overrides.items() for argument in ("--set", f"{key}={value}")
    ]


def write_backbone_weights(directory, name="test_resnet"):
    """Save random weights for the timm model `name`, and return overrides that load them."""
    torch.manual_seed(0)
    path = directory / f"{name}.safetensors"
    randomize_batch_norms(network := timm.create_model(name))
    save_file(network.state_dict(), path)
    return {"model.backbone": name, "model.pretrained": True, "model.backbone_weights": path}


def make_tiny_robust_overrides(directory):
    """Return overrides that shrink the default preset and keep both backbone branches."""
    detail_overrides = write_backbone_weights(directory, "test_efficientnet")
    backbone_overrides = write_backbone_weights(directory, "test_vit") | {
        "model.detail_backbone": detail_overrides["model.backbone"],
        "model.detail_weights": detail_overrides["model.backbone_weights"],
    }
    size_overrides = {"model.channels": 32, "input.short_side": 64, "train.batch_size": 2}
    return backbone_overrides | size_overrides | {"train.steps": 3, "train.precision": "fp32"}


def has_same_weights(first_run, second_run):
    first, second = (load_file(Path(run, "model.safetensors")) for run in (first_run, second_run))
    return first.keys() == second.keys() and all(
        torch.equal(first[key], second[key]) for key in first
    )


def make_batch(images, boxes, labels, ignored=None, target=None):
    """Build a batch from per-image lists. Each object's mask is the upper half of its box."""
    ignored = ignored or [[] for _ in boxes]
    box_groups = [group for pair in zip(boxes, ignored, strict=True) for group in pair]
    all_labels = [
        label
        for image_labels, image_ignored in zip(labels, ignored, strict=True)
        for label in image_labels + [-1] * len(image_ignored)
    ]
    image_batch = ImageBatch.from_images(images)
    masks = torch.zeros((sum(map(len, boxes)), *image_batch.images.shape[2:]), dtype=torch.uint8)
    for mask, (x1, y1, x2, y2) in zip(
        masks, [box for image_boxes in boxes for box in image_boxes], strict=True
    ):
        mask[int(y1) : int(y1 + y2) // 2, int(x1) : int(x2)] = 1
    return Batch(
        image_batch,
        torch.tensor([box for group in box_groups for box in group], dtype=torch.float32).reshape(
            -1, 4
        ),
        torch.tensor(all_labels, dtype=torch.int64),
        [len(group) for group in box_groups],
        masks,
        unlabelled=target and make_batch(target, [[]] * len(target), [[]] * len(target)),
    )


def make_noise_images(count, height=128, width=128, seed=0):
    return list(np.random.default_rng(seed).integers(0, 256, (count, height, width, 3), np.uint8))


def write_squares_dataset(
    directory, count, seed=0, classes=CLASSES, brightness=1.0, size_hw=(64, 96)
):
    """Write `count` gray images, each with a red and a blue box; return the COCO file's path."""
    rng = np.random.default_rng(seed)
    directory.mkdir(parents=True, exist_ok=True)
    height, width = size_hw
    images, annotations = [], []
    for index in range(count):
        pixels = rng.integers(110, 140, (height, width, 3)).astype(np.uint8)
        for half_index, color in zip(
            rng.permutation(2), [(220, 30, 30), (30, 30, 220)], strict=True
        ):
            box_width, box_height = (
                int(length) for length in rng.integers(height // 4, height // 2, 2)
            )
            x = int(half_index * width // 2 + rng.integers(width // 2 - box_width))
            y = int(rng.integers(height - box_height))
            pixels[y : y + box_height, x : x + box_width] = color
            annotations.append(
                {
                    "id": len(annotations) + 1,
                    "image_id": index,
                    "category_id": len(annotations) % 2 + 1,
                    "bbox": [x, y, box_width, box_height],
                    "segmentation": [
                        [x, y, x + box_width, y, x + box_width, y + box_height, x, y + box_height]
                    ],
                    "area": box_width * box_height,
                    "iscrowd": 0,
                }
            )
        PIL.Image.fromarray((pixels * brightness).astype(np.uint8)).save(directory / f"{index}.png")
        images.append({"id": index, "file_name": f"{index}.png", "width": width, "height": height})
    categories = [{"id": class_index + 1, "name": name} for class_index, name in enumerate(classes)]
    path = directory / "labels.json"
    path.write_text(
        json.dumps({"images": images, "annotations": annotations, "categories": categories})
    )
    return path
