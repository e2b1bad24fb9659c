"""Resolve the automatic augmentation settings from the conflicts found in the training data."""

import logging
from collections.abc import Mapping
from typing import Any, NamedTuple

from divalign_cli.corruptions import TRAINING_CORRUPTIONS
from divalign_cli.datasets import Dataset
from divalign_cli.engine.training.augmentation.conflicts import (
    HALF_TURN,
    MIRROR,
    QUARTER_TURN,
    ConflictFinder,
    LabelPair,
)
from divalign_cli.engine.training.augmentation.sampling import sample_crops
from divalign_cli.media.bit_depth import ValueRange
from divalign_cli.runs import Run
from divalign_cli.settings import flatten_settings


class _Augmentation(NamedTuple):
    description: str
    enabled_value: bool | float
    disabled_value: bool | float


_AUGMENTATIONS = {
    "input.flip": _Augmentation("mirroring", True, False),
    "input.vertical_flip": _Augmentation("vertical flips", True, False),
    "input.quarter_turns": _Augmentation("quarter turns", True, False),
    "views.colour_jitter": _Augmentation("brightness changes", 0.5, 0.0),
    "views.keep_hue": _Augmentation("hue changes", False, True),
    "views.invert": _Augmentation("inversion", 0.2, 0.0),
    "views.target_colours": _Augmentation("", 0.4, 0.0),  # not logged: most runs do not adapt
}
AUGMENTATION_KEYS = (*_AUGMENTATIONS, "views.corruptions")

# The corruptions that are omitted together with an augmentation. `high_pass_filter` takes absolute
# values, so it gives an image and its negative the same output.
_RELATED_CORRUPTIONS = {
    "views.colour_jitter": ("brightness", "contrast"),
    "views.keep_hue": ("saturate",),
    "views.invert": ("high_pass_filter",),
}
_MIN_IMAGES_FOR_ROTATION = 30
_log = logging.getLogger(__name__)


def select_augmentations(
    train: Dataset,
    value_range: ValueRange,
    fixed_values: Mapping[str, Any],
    parent_run: Run | None = None,
) -> dict[str, Any]:
    """Return a value for each of `AUGMENTATION_KEYS` that is not in `fixed_values`, and log why.

    What `parent_run` disabled automatically stays disabled, since the few images of a fine-tuning
    run may not show the conflict again.
    """
    objects, thumbnails = sample_crops(train, value_range)
    finder = ConflictFinder(objects, thumbnails)
    inherited_reasons = _get_inherited_reasons(parent_run)
    reasons = _find_colour_reasons(finder, train.classes, fixed_values, inherited_reasons)
    reasons |= _find_orientation_reasons(
        finder, train.classes, fixed_values, inherited_reasons, len(thumbnails)
    )
    omitted_corruptions = {
        name for key, names in _RELATED_CORRUPTIONS.items() if reasons[key] for name in names
    }
    corruptions = [name for name in TRAINING_CORRUPTIONS if name not in omitted_corruptions]
    values: dict[str, Any] = {"views.corruptions": corruptions if omitted_corruptions else ["pool"]}
    if "views.colour_jitter" in fixed_values:  # an explicit value asks for all of its changes
        values["views.keep_hue"] = False
        del reasons["views.keep_hue"]
    reasons = {key: reason for key, reason in reasons.items() if key not in fixed_values}
    for key, reason in reasons.items():
        augmentation = _AUGMENTATIONS[key]
        values[key] = augmentation.disabled_value if reason else augmentation.enabled_value
    _log_selection(reasons, len(objects))
    return {key: value for key, value in values.items() if key not in fixed_values}


def _get_inherited_reasons(parent_run: Run | None) -> dict[str, str]:
    if parent_run is None:
        return {}
    parent_values = flatten_settings(parent_run.settings)
    return {
        key: f"as in {parent_run.directory}"
        for key, augmentation in _AUGMENTATIONS.items()
        if key in parent_run.record.automatic and parent_values[key] == augmentation.disabled_value
    }


def _find_colour_reasons(
    finder: ConflictFinder,
    classes: tuple[str, ...],
    fixed_values: Mapping[str, Any],
    inherited_reasons: Mapping[str, str],
) -> dict[str, str]:
    """Return the reason to disable each photometric augmentation, by key; "" to enable it."""
    if "views.keep_hue" in fixed_values:
        hue = "views.keep_hue is true" if fixed_values["views.keep_hue"] else ""
    else:
        hue = _describe_pair(finder.find_hue_conflict(), classes, "differ mainly by hue")
        hue = hue or inherited_reasons.get("views.keep_hue", "")
    polarity = _describe_pair(
        finder.find_inversion_conflict(), classes, "are each other's negative"
    )
    # A class and its negative also differ in brightness, but jitter keeps their polarity.
    brightness_pair = None if polarity else finder.find_brightness_conflict()
    brightness = _describe_pair(brightness_pair, classes, "differ mainly by brightness")
    brightness = brightness or inherited_reasons.get("views.colour_jitter", "")
    return {
        "views.colour_jitter": brightness,
        "views.keep_hue": hue or brightness,
        "views.invert": hue or brightness or polarity or inherited_reasons.get("views.invert", ""),
        "views.target_colours": hue or brightness,
    }


def _find_orientation_reasons(
    finder: ConflictFinder,
    classes: tuple[str, ...],
    fixed_values: Mapping[str, Any],
    inherited_reasons: Mapping[str, str],
    image_count: int,
) -> dict[str, str]:
    """Return the reason to disable each flip and rotation, by key; "" to enable it.

    Any two of them compose to the third or to a half turn, so they are not selected independently.
    """
    mirror_pair = finder.find_orientation_conflict(MIRROR)
    mirror = _describe_pair(mirror_pair, classes, "are each other's mirror image")
    mirror = mirror or inherited_reasons.get("input.flip", "")
    mirrors = fixed_values.get("input.flip", not mirror)
    if fixed_values.get("input.flip") is False:
        rotation = "input.flip is false"
    elif image_count < _MIN_IMAGES_FOR_ROTATION:
        rotation = f"testing them takes {_MIN_IMAGES_FOR_ROTATION} images with objects"
    elif finder.is_distinguishable_after(QUARTER_TURN) or finder.is_distinguishable_after(
        HALF_TURN
    ):
        rotation = "the images or their objects have an upright direction"
    else:
        pair = finder.find_orientation_conflict(QUARTER_TURN)
        pair = pair or finder.find_orientation_conflict(HALF_TURN)
        rotation = _describe_pair(pair, classes, "differ mainly by rotation")
    vertical_flip = rotation or mirror or inherited_reasons.get("input.vertical_flip", "")
    if not rotation and mirrors and fixed_values.get("input.vertical_flip") is False:
        rotation = "input.vertical_flip is false"
    return {
        "input.flip": mirror,
        "input.vertical_flip": vertical_flip,
        "input.quarter_turns": rotation or inherited_reasons.get("input.quarter_turns", ""),
    }


def _describe_pair(pair: LabelPair | None, classes: tuple[str, ...], predicate: str) -> str:
    return f'"{classes[pair[0]]}" and "{classes[pair[1]]}" {predicate}' if pair else ""


def _log_selection(reasons: Mapping[str, str], object_count: int) -> None:
    descriptions_by_reason: dict[str, list[str]] = {}
    for key, reason in reasons.items():
        if description := _AUGMENTATIONS[key].description:
            descriptions_by_reason.setdefault(reason, []).append(description)
    if enabled := descriptions_by_reason.pop("", None):
        _log.info(
            f"Augmenting with {', '.join(enabled)}: "
            f"they keep the classes of {object_count:,} sampled objects."
        )
    if descriptions_by_reason:
        clauses = [
            f"{', '.join(descriptions)} ({reason})"
            for reason, descriptions in descriptions_by_reason.items()
        ]
        _log.info(f"Not augmenting with {'; '.join(clauses)}.")
