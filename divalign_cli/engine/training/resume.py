"""Settings that a resumed, fine-tuned or distilled run inherits from an existing run."""

from pathlib import Path
from typing import Any

from divalign_cli.engine.training.inheritance import extend_class_options, inherit_data_overrides
from divalign_cli.errors import InputError
from divalign_cli.runs import Run, RunRecord, find_run, format_resume_hint
from divalign_cli.settings import RUNTIME_KEYS, Settings, flatten_settings

_MUTABLE_ON_RESUME_KEYS = (*RUNTIME_KEYS, "train.precision")
_DATA_DEPENDENT_KEYS = (
    "input.flip",
    "input.vertical_flip",
    "input.quarter_turns",
    "input.value_range",
    "eval.iou",
)
_DISABLED_PHOTOMETRIC_VALUES = {
    "views.colour_jitter": 0.0,
    "views.keep_hue": True,
    "views.invert": 0.0,
}
_INPUT_GEOMETRY_KEYS = (
    *(
        f"input.{name}"
        for name in ("short_side", "max_aspect", "source_side", "crop", "value_range")
    ),
    "model.context_stride",
)


def get_fine_tuning_config(
    parent_run_directory: str | Path | None,
    preset: str | Path | None,
    requested_overrides: dict[str, Any],
) -> tuple[str | Path | None, dict[str, Any]]:
    """Return the preset and all overrides for fine-tuning the run in `parent_run_directory`.

    Without a `preset`, the parent's settings are used and its automatic values are resolved again.
    Without a parent, `preset` and `requested_overrides` are returned unchanged.
    """
    if not parent_run_directory:
        return preset, requested_overrides
    parent_run = find_run(parent_run_directory)
    overrides: dict[str, Any] = dict.fromkeys(() if preset else parent_run.record.automatic, "auto")
    overrides["model.backbone"] = parent_run.settings.model.backbone  # to match its weights
    overrides["self_train.teacher"] = ""  # fine-tune a student on the labelled data only
    overrides["model.start_from"] = parent_run.directory
    if "data.train" in requested_overrides:  # which discards the `data` settings of the preset
        requested_overrides = inherit_data_overrides(parent_run, requested_overrides)
    elif not preset:
        requested_overrides = extend_class_options(parent_run.settings.data, requested_overrides)
    return preset or parent_run.settings_path, overrides | requested_overrides


def get_student_overrides(teacher_run: Run) -> dict[str, Any]:
    """Return overrides that copy the teacher's `data` and data-dependent settings to a student."""
    teacher_values = flatten_settings(teacher_run.settings)
    data_values = {
        key: teacher_values[key]
        for key in teacher_values
        if key.startswith("data.") or key in _DATA_DEPENDENT_KEYS
    }
    overrides = {key: value for key, value in data_values.items() if value is not None}
    # The crop-training presets enable these, so such a teacher has disabled them for its data.
    if teacher_run.settings.input.crop:
        overrides |= {
            key: value
            for key, value in _DISABLED_PHOTOMETRIC_VALUES.items()
            if teacher_values[key] == value and key not in teacher_run.record.automatic
        }
    return overrides | {"self_train.teacher": teacher_run.directory}


def find_parent_run(settings: Settings, resumed_run: Run | None) -> Run | None:
    """Return the run in `model.start_from` or `self_train.teacher`, or None if neither is set.

    The parent run may be missing once `resumed_run` has finished.
    """
    source = settings.model.start_from or settings.self_train.teacher
    if not source or (resumed_run and resumed_run.is_finished and not Run(Path(source)).exists):
        return None
    return find_run(source)


def get_hardware_auto_overrides(resumed_run: Run) -> dict[str, Any]:
    """Reset the automatic hardware settings to "auto", since the machine may have changed."""
    return {key: "auto" for key in resumed_run.record.automatic if key in _MUTABLE_ON_RESUME_KEYS}


def get_resumed_settings(resumed_run: Run | None) -> dict[str, Any]:
    """Return the values that `resumed_run` must keep, because they affect what it learns."""
    values = flatten_settings(resumed_run.settings) if resumed_run else {}
    return {
        key: value
        for key, value in values.items()
        if key not in (*_MUTABLE_ON_RESUME_KEYS, "method")
    }


def get_inherited_input_settings(parent_run: Run | None) -> dict[str, Any]:
    """Return the input geometry of `parent_run`, which is kept when its images are replayed."""
    values = flatten_settings(parent_run.settings) if parent_run else {}
    return {key: values[key] for key in _INPUT_GEOMETRY_KEYS if values.get(key)}


def check_resume_compatibility(resumed_run: Run, settings: Settings, record: RunRecord) -> None:
    """Raise `InputError` if the settings, data or classes differ from those of `resumed_run`."""
    stored_values = flatten_settings(resumed_run.settings)
    changes = [
        f"{key} was {stored_values[key]!r} and is now {new_value!r}"
        for key, new_value in flatten_settings(settings).items()
        if new_value != stored_values[key] and key not in _MUTABLE_ON_RESUME_KEYS
    ]
    advice = "Revert these changes, or train a new run with another --out."
    if changes:  # a newer preset or default may be the cause, which the user cannot revert
        advice = (
            "To use these settings, train a new run with another --out. Without other options, the "
            f"run keeps its stored settings. {format_resume_hint(resumed_run)}"
        )
    if record.train_fingerprint != resumed_run.record.train_fingerprint:
        changes.append("the training images or their labels have changed")
    if record.classes != resumed_run.record.classes:
        changes.append("the classes have changed")
    if changes:
        raise InputError(
            "\n  ".join([f"{resumed_run.directory} cannot be resumed, because", *changes])
            + f"\n{advice}"
        )
