"""Validate the settings, the installation and the data before training starts."""

from collections.abc import Iterable, Sequence

import torch

from divalign_cli.corruptions import check_corruption_available, resolve_names
from divalign_cli.datasets import Dataset
from divalign_cli.detectors.backbones import get_backbone_class, validate_backbone_name
from divalign_cli.errors import InputError
from divalign_cli.objectives import get_objective_class
from divalign_cli.runtime import distributed
from divalign_cli.runtime.devices import select_device
from divalign_cli.settings import Settings


def check_training_setup(settings: Settings, device: str) -> torch.device:
    """Return the training device, or raise `InputError` if `settings` cannot run here.

    This reads no data.
    """
    for name in filter(None, [*_get_candidate_backbones(settings), settings.model.detail_backbone]):
        validate_backbone_name(name)
    has_target_images = settings.data.unlabelled or settings.self_train.teacher
    if get_objective_class(settings.resolved_method).adapts and not has_target_images:
        raise InputError(f"{settings.method} needs target images. Pass --unlabelled DATA.")
    world_size = distributed.get_world_size()
    if (settings.train.batch_size or 0) % world_size:
        raise InputError(
            f"train.batch_size={settings.train.batch_size} is not divisible by the {world_size} "
            f"processes. Set it to a multiple of {world_size}."
        )
    for name in get_training_corruptions(settings):
        check_corruption_available(name)
    return select_device(device)


def _get_candidate_backbones(settings: Settings) -> list[str]:
    """Return `model.backbone`, or the backbones of all effort levels if it is "auto"."""
    backbone = settings.model.backbone
    return settings.budget.backbone if backbone == "auto" else [backbone]


def get_training_corruptions(settings: Settings) -> tuple[str, ...]:
    """Return the names of the corruptions that training with `settings` applies."""
    objective_class = get_objective_class(settings.resolved_method)
    applies_corruptions = (
        settings.views.kind == "corruption" if objective_class.views == 2 else settings.views.mix
    )
    model_settings = settings.model.model_copy(
        update={"backbone": _get_candidate_backbones(settings)[0]}
    )
    has_cacheable_features = get_backbone_class(model_settings).has_cacheable_features(
        model_settings
    )
    applies_corruptions = applies_corruptions or (
        objective_class.corrupts_target_images and not has_cacheable_features
    )
    # "auto" selects from the pool.
    return resolve_names(settings.views.corruptions or ["pool"]) if applies_corruptions else ()


def check_training_data(
    settings: Settings, train: Dataset, val: Dataset | None, evaluation_datasets: Iterable[Dataset]
) -> None:
    if settings.model.has_masks:
        train.require_masks("training Mask R-CNN")
    for domain in evaluation_datasets if settings.eval.to_score_options().needs_masks else ():
        domain.require_masks("mask metrics")
    if get_objective_class(settings.resolved_method).requires_validation and not val:
        raise InputError(
            f"{settings.resolved_method} needs validation images. Pass --val DATA, or hold "
            "some out with --set data.val_fraction=0.15."
        )


def check_unlabelled_is_used(methods: Sequence[str]) -> None:
    if not any(get_objective_class(method).adapts for method in methods):
        raise InputError(
            f"{methods[0]} would ignore the --unlabelled images. "
            "Omit --unlabelled, or use --method self-train."
        )
