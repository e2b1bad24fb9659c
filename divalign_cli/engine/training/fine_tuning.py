"""Initialise a detector from the weights of a parent run, whose classes may differ."""

import logging
from collections.abc import Sequence

from divalign_cli.detectors import Detector
from divalign_cli.engine.training.inheritance import match_parent_classes
from divalign_cli.engine.weights import read_weights
from divalign_cli.errors import InputError
from divalign_cli.runs import Run
from divalign_cli.settings import DataSettings

_log = logging.getLogger(__name__)


def load_parent_weights(
    parent_run: Run,
    detector: Detector,
    classes: Sequence[str],
    data_settings: DataSettings | None = None,
) -> None:
    """Copy the weights of `parent_run` into `detector`, whose class names are `classes`.

    Class-specific outputs are matched by normalized class name, after `data_settings.rename`. New
    classes keep their initial values.
    """
    state_dict, initial_state_dict = read_weights(parent_run), detector.state_dict()
    parent_classes = parent_run.record.classes
    parent_labels = match_parent_classes(
        parent_run, data_settings or parent_run.settings.data, classes
    )
    module_names = {module: name for name, module in detector.named_modules()}
    for layer in detector.class_layers():
        parent_indices, target_indices = (
            [*range(layer.class_offset), *(layer.class_offset + label for label in labels)]
            for labels in (parent_labels.values(), parent_labels.keys())
        )
        for key in (
            f"{module_names[layer.module]}.{parameter_name}"
            for parameter_name in ("weight", "bias")
        ):
            class_weights = (
                initial_state_dict[key]
                .clone()
                .unflatten(0, (layer.group_count, layer.class_offset + len(classes), -1))
            )
            parent_shape = (
                layer.group_count,
                layer.class_offset + len(parent_classes),
                *class_weights.shape[2:],
            )
            if key in state_dict and state_dict[key].shape[1:] == initial_state_dict[key].shape[1:]:
                parent_weights = state_dict[key].reshape(parent_shape)
                class_weights[:, target_indices] = parent_weights[:, parent_indices]
                state_dict[key] = class_weights.flatten(0, 2)
    mismatched_keys = [
        key
        for key in initial_state_dict | state_dict
        if key not in state_dict or key not in initial_state_dict
    ]
    mismatched_keys = mismatched_keys or [
        key for key in initial_state_dict if state_dict[key].shape != initial_state_dict[key].shape
    ]
    if mismatched_keys:
        raise InputError(
            f"The detector of {parent_run.directory} has a different architecture (first mismatch: "
            f"{mismatched_keys[0]}). Omit --preset and any --set model.* to use the run's settings."
        )
    detector.load_state_dict(state_dict)
    _log.info(
        f"Starting from {parent_run.directory}, which has {len(parent_labels)} of the "
        f"{len(classes)} classes."
    )
