"""Build the training objective and load the teacher from resolved settings."""

import torch

from divalign_cli.datasets import Dataset
from divalign_cli.detectors import build_detector
from divalign_cli.engine.inference.predictor import Predictor
from divalign_cli.engine.training.fine_tuning import load_parent_weights
from divalign_cli.errors import InputError
from divalign_cli.objectives import Objective, get_objective_class
from divalign_cli.objectives.two_views import validate_view_settings
from divalign_cli.runs import find_run
from divalign_cli.settings import ResolvedSettings


def build_objective(
    settings: ResolvedSettings, train_dataset: Dataset, device: torch.device
) -> Objective:
    """Build the seeded detector and its method's objective on `device`."""
    torch.manual_seed(settings.seed)
    parent_directory = settings.model.start_from
    detector = build_detector(
        settings.model, len(train_dataset.classes), load_pretrained=not parent_directory
    )
    if parent_directory:
        load_parent_weights(
            find_run(parent_directory), detector, train_dataset.classes, settings.data
        )
    detector.set_class_weights(torch.from_numpy(train_dataset.count_objects_by_class()))
    validate_view_settings(detector, settings.views)
    detector.configure_device(
        device, settings.train.precision, settings.input.crop or settings.input.short_side
    )
    has_cached_views = settings.views.bank or settings.views.target_bank
    if has_cached_views and settings.train.feature_cache_gb:  # other views never repeat
        detector.backbone.enable_feature_cache(
            settings.train.feature_cache_gb * 1e9, detector.precision
        )
    return get_objective_class(settings.method)(detector, settings).to(device)


def load_teacher(
    settings: ResolvedSettings, train_dataset: Dataset, device: str
) -> Predictor | None:
    """Load the run in `self_train.teacher`, which predicts the pseudo-labels; None if unset."""
    if not settings.self_train.teacher:
        return None
    run = find_run(settings.self_train.teacher)
    if run.record.classes != train_dataset.classes:
        raise InputError(
            f"{run.directory} has the classes {', '.join(run.record.classes)}, but "
            f"{train_dataset.source} has {', '.join(train_dataset.classes)}. A teacher and its "
            "student must have the same classes."
        )
    return Predictor.from_run(run, device)
