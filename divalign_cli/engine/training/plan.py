"""Resolve the automatic settings from the data, the device and the effort budget."""

from collections.abc import Iterable, Mapping
from typing import Any

import numpy as np
import torch

from divalign_cli.datasets import Dataset, select_subset
from divalign_cli.detectors.backbones import Backbone, get_backbone_class
from divalign_cli.engine.training.augmentation.selection import (
    AUGMENTATION_KEYS,
    select_augmentations,
)
from divalign_cli.engine.training.data import TrainingData
from divalign_cli.engine.training.resume import find_parent_run
from divalign_cli.loading.geometry import compute_effective_short_sides, compute_input_sizes
from divalign_cli.metrics import compute_max_detections
from divalign_cli.objectives import get_objective_class
from divalign_cli.runtime import distributed
from divalign_cli.runtime.devices import (
    get_micro_batch_memory_budget,
    select_precision,
    select_worker_count,
)
from divalign_cli.settings import (
    EffortBudget,
    ModelSettings,
    ResolvedInputSettings,
    ResolvedSettings,
    Settings,
    get_unresolved_keys,
)
from divalign_cli.structures.image_batch import TOKEN_STRIDE, ceil_divide

_SIDE_MULTIPLE = 32
_MIN_CROP_SIDE, _MAX_CROP_SIDE = 192, 512
# Decoding this many pixels takes about as long as training on one crop. It limits throughput when
# the images do not fit in the image cache.
_DECODED_PIXELS_PER_CROP = 1_000_000

_FINE_TUNING_STEP_FRACTION = 0.25  # of `budget.least_steps`
_STEPS_PER_NEW_IMAGE = 5
_REPLAY_LR_FACTOR = 0.25  # at the full learning rate, a few new images cause forgetting


class _SettingsResolver:
    """A mutable copy of the settings, whose automatic values are resolved one at a time."""

    def __init__(self, settings: Settings, inherited_settings: Mapping[str, Any]) -> None:
        self.values = settings.model_dump()
        self._unresolved_keys = get_unresolved_keys(settings)
        self._inherited_settings = inherited_settings

    def resolve[Value](self, key: str, value: Value) -> Value:
        """Set and return `key`: the user's value, else the inherited value, else `value`."""
        section, _, name = key.rpartition(".")
        table = self.values[section] if section else self.values
        if key in self._unresolved_keys:
            table[name] = self._inherited_settings.get(key, value)
        return table[name]

    def get_known_values(self, keys: Iterable[str]) -> dict[str, Any]:
        """Return the user's or the inherited value of each of `keys` that has one."""
        values = {key: self.resolve(key, None) for key in keys}
        return {key: value for key, value in values.items() if value is not None}


def resolve_settings(
    settings: Settings,
    data: TrainingData,
    device: torch.device,
    inherited_settings: Mapping[str, Any] | None = None,
) -> ResolvedSettings:
    """Resolve every automatic value in `settings`.

    `inherited_settings` holds values of a resumed or parent run, by dotted key. They take
    precedence over the computed ones.
    """
    resolver = _SettingsResolver(settings, inherited_settings or {})
    train, is_cuda = data.train, device.type == "cuda"
    resolver.values["data"] = data.data_settings.model_dump()
    objective_class = get_objective_class(resolver.resolve("method", settings.resolved_method))
    budget = settings.budget.get_effort_budget(
        resolver.resolve("effort", "max" if is_cuda else "normal")
    )
    resolver.resolve("model.backbone", budget.backbone)
    resolver.resolve("adapt.sca_classifier", "solved")
    resolver.resolve("model.frozen_stride", objective_class.frozen_stride)
    resolver.resolve(
        "model.max_detections", compute_max_detections(train, min_detections_per_object=2)
    )
    value_range = resolver.resolve("input.value_range", data.compute_value_range())
    _resolve_augmentations(resolver, settings, train, value_range)
    model = ModelSettings(**resolver.values["model"])
    backbone_class = get_backbone_class(model)
    input_settings = _resolve_input_settings(
        resolver, train, settings, budget, backbone_class, model
    )
    pixel_counts = compute_input_sizes(train.sizes_hw, input_settings).prod(axis=1)
    context_stride = max(round(np.sqrt(np.median(pixel_counts) / budget.tokens)), TOKEN_STRIDE)
    context_stride = resolver.resolve(
        "model.context_stride",
        context_stride if backbone_class.requires_context_images(model) else 0,
    )

    def compute_cached_view_count(datasets: list[Dataset], token_budget: float) -> int:
        if is_cuda or not datasets or not backbone_class.has_cacheable_features(model):
            return 0
        total_pixels = sum(
            compute_input_sizes(dataset.sizes_hw, input_settings).prod(axis=1).sum()
            for dataset in datasets
        )
        tokens_per_view = total_pixels / (context_stride or TOKEN_STRIDE) ** 2
        return int(np.clip(round(token_budget / tokens_per_view), 1, settings.budget.most_versions))

    new_images = _select_new_images(settings, data)
    cached_view_count = resolver.resolve(
        "views.bank", compute_cached_view_count([new_images or train], budget.bank_tokens)
    )
    resolver.resolve(
        "views.target_bank", compute_cached_view_count(data.unlabelled, budget.bank_tokens / 5)
    )
    view_pixels = input_settings.crop**2 or pixel_counts.max()
    world_size = distributed.get_world_size()
    batch_size = max(round(budget.step_pixels / view_pixels / world_size), 1) * world_size
    batch_size = resolver.resolve("train.batch_size", max(batch_size, 2 // world_size))
    steps = round(budget.epochs * len(train) / batch_size, -2)
    steps = np.clip(steps, budget.least_steps, budget.most_steps)
    uses_replay_lr = False
    if new_images and not objective_class.adapts:
        fine_tuning_steps = (
            _FINE_TUNING_STEP_FRACTION * budget.least_steps + _STEPS_PER_NEW_IMAGE * len(new_images)
        )
        uses_replay_lr = fine_tuning_steps < steps and len(new_images) < len(train)
        steps = min(steps, fine_tuning_steps)
    resolver.resolve("train.lr_factor", _REPLAY_LR_FACTOR if uses_replay_lr else 1.0)
    step_multiplier = (
        settings.budget.self_train_factor if objective_class.requires_validation else 1
    )
    resolver.resolve("train.steps", round(steps * step_multiplier))

    # Hardware may differ between ranks, but all need the same precision and micro-batch size.
    precisions = set(
        distributed.all_gather_values(select_precision(device, settings.train.precision))
    )
    precision = resolver.resolve(
        "train.precision", precisions.pop() if len(precisions) == 1 else "fp32"
    )
    bytes_per_pixel = backbone_class.estimate_training_bytes_per_pixel(model) / (
        1 + (precision != "fp32")
    )
    bytes_per_image = (
        (objective_class.views + objective_class.adapts) * view_pixels * bytes_per_pixel
    )
    max_micro_batch = int(
        min(distributed.all_gather_values(get_micro_batch_memory_budget(device))) / bytes_per_image
    )
    resolver.resolve("train.micro_batch", min(max(max_micro_batch, 1), batch_size))
    # Cached views are built once per process, so each worker would repeat that work.
    resolver.resolve(
        "train.workers",
        0 if cached_view_count and device.type == "cpu" else select_worker_count(device),
    )
    return ResolvedSettings.model_validate(resolver.values)


def _resolve_augmentations(
    resolver: _SettingsResolver, settings: Settings, train: Dataset, value_range: list[float]
) -> None:
    """Resolve the automatic augmentation settings. Images are read only if there are any."""
    fixed_values = resolver.get_known_values(AUGMENTATION_KEYS)
    if len(fixed_values) < len(AUGMENTATION_KEYS):
        selected_values = distributed.run_on_rank_zero(
            lambda: select_augmentations(
                train, value_range, fixed_values, find_parent_run(settings, None)
            )
        )
        for key, value in selected_values.items():
            resolver.resolve(key, value)


def _select_new_images(settings: Settings, data: TrainingData) -> Dataset | None:
    """Return the fine-tuning images that are new to the parent run.

    Returns None if this is not fine-tuning, or if old and new images are mixed without replay.
    """
    if not settings.model.start_from:
        return None
    if data.mixture and data.mixture.has_replay:
        return select_subset(data.train, np.flatnonzero(~data.mixture.replay_mask))
    return None if data.get_parent_trained_mask().any() else data.train


def _resolve_input_settings(
    resolver: _SettingsResolver,
    train: Dataset,
    settings: Settings,
    budget: EffortBudget,
    backbone_class: type[Backbone],
    model: ModelSettings,
) -> ResolvedInputSettings:
    """Resolve the input resolution and the crop size from the sizes of the training objects."""
    short_sides, long_sides = np.sort(train.sizes_hw, axis=1).T
    # Below most images' aspect ratio, so that a narrower crop of an image keeps its scale.
    max_aspect = resolver.resolve(
        "input.max_aspect", round(float(np.percentile(long_sides / short_sides, 10)), 2)
    )
    effective_sides = compute_effective_short_sides(train.sizes_hw, max_aspect)
    resolver.resolve("input.source_side", round(np.percentile(effective_sides, 90)))
    box_sizes_wh = train.boxes_xyxy[:, 2:] - train.boxes_xyxy[:, :2]
    object_sizes = box_sizes_wh / effective_sides[train.image_indices, None]
    object_sizes = object_sizes[~train.ignored]  # (N, 2), relative to the short side
    small_size, large_size = np.percentile(np.sqrt(object_sizes.prod(axis=1)), [20, 80])
    target_side = budget.object_side / small_size
    supports_crops = backbone_class.supports_crop_training(model)
    if settings.input.crop != 0 and supports_crops:
        # If sizes vary widely, take the geometric mean with the side at which the large objects
        # fit in a small crop.
        target_side = min(target_side, np.sqrt(target_side * budget.object_side * 4.5 / large_size))
        max_pixels = settings.budget.most_megapixels * 1e6
    else:
        max_pixels = budget.tokens * TOKEN_STRIDE**2
    area_ratio = np.median(short_sides * long_sides / effective_sides**2)
    # Upscaling by more than 2 adds no information.
    max_side = min(np.sqrt(max_pixels / area_ratio), 2 * np.median(effective_sides))
    short_side = (
        int(min(round(target_side / _SIDE_MULTIPLE), max_side // _SIDE_MULTIPLE)) * _SIDE_MULTIPLE
    )
    short_side = resolver.resolve(
        "input.short_side", max(short_side, settings.budget.least_short_side)
    )

    crop = np.clip(
        1.1 * short_side * np.percentile(object_sizes.max(axis=1), 90),
        _MIN_CROP_SIDE,
        _MAX_CROP_SIDE,
    )
    crop = (
        ceil_divide(int(min(crop - _SIDE_MULTIPLE / 2, short_side)), _SIDE_MULTIPLE)
        * _SIDE_MULTIPLE
    )
    crop = resolver.resolve("input.crop", crop if supports_crops else 0)
    cached_pixels = np.minimum(
        short_sides * long_sides,
        area_ratio * (short_side * (settings.views.max_scale or np.inf)) ** 2,
    )
    fits_in_cache = 3 * cached_pixels.sum() < settings.train.image_cache_gb * 1e9
    crops_per_image = (
        1
        if fits_in_cache or not crop
        else round(np.median(short_sides * long_sides) / _DECODED_PIXELS_PER_CROP)
    )
    resolver.resolve("input.crops_per_image", max(crops_per_image, 1))
    return ResolvedInputSettings(**resolver.values["input"])
