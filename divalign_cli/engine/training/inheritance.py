"""The data options, classes and thresholds that a fine-tuned run inherits from its parent."""

import logging
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

import msgspec

from divalign_cli.calibration.thresholds import ClassThresholds
from divalign_cli.datasets import ReadOptions
from divalign_cli.datasets.classes import rename_and_drop_names
from divalign_cli.datasets.load import parse_source
from divalign_cli.datasets.names import normalize_name
from divalign_cli.runs import Run
from divalign_cli.settings import DataSettings

_INHERITED_OPTIONS = ("skip_bad", "labelled_only", "val_fraction", "group_by", "rename", "drop")
_log = logging.getLogger(__name__)


def has_parent(run: Run) -> bool:
    """Return whether `run` was fine-tuned or distilled from another run."""
    return bool(run.settings.model.start_from or run.settings.self_train.teacher)


def inherit_data_overrides(parent_run: Run, overrides: Mapping[str, Any]) -> dict[str, Any]:
    """Add the parent's read options and test domains to `overrides`, which set `data.train`.

    `--rename`, `--drop` and `--test` extend the parent's values, and `--set` replaces them.
    `data.format` describes particular files, so it is inherited only with the same sources.
    """
    parent_data, defaults = parent_run.settings.data, DataSettings()
    parent_paths = {
        parse_source(source)[0].resolve()
        for source in (parent_data.train or "", *parent_data.more_train)
    }
    more_train = overrides.get("data.more_train", ())
    has_same_sources = not isinstance(more_train, str) and all(
        parse_source(str(source))[0].resolve() in parent_paths
        for source in (overrides["data.train"], *more_train)
    )
    inherited = {
        f"data.{name}": value
        for name in (*_INHERITED_OPTIONS, *(["format"] if has_same_sources else []))
        if (value := getattr(parent_data, name)) and value != getattr(defaults, name)
    }
    if "data.test" not in overrides:
        for name, source in parent_data.test.items():
            if parse_source(source)[0].exists():
                inherited[f"data.test.{name}"] = source
            elif f"data.test.{name}" not in overrides:
                _log.warning(
                    f'The test domain "{name}" of {parent_run.directory} is omitted, because '
                    f"{source} does not exist. If it has moved, pass --test {name}=DATA."
                )
    if inherited_keys := [key for key in inherited if key not in overrides]:
        _log.info("Inherited from %s: %s.", parent_run.directory, ", ".join(inherited_keys))
    return inherited | extend_class_options(parent_data, overrides)


def extend_class_options(parent_data: DataSettings, overrides: Mapping[str, Any]) -> dict[str, Any]:
    """Return `overrides` with `--rename` and `--drop` applied after those in `parent_data`."""
    merged = dict(overrides)
    if (drop := overrides.get("data.drop")) and not isinstance(drop, str):
        merged["data.drop"] = list(dict.fromkeys([*parent_data.drop, *drop]))
    if (rename := overrides.get("data.rename")) and isinstance(rename, Mapping):
        new_names = rename_and_drop_names(
            [*parent_data.rename.values()], ReadOptions(rename=rename)
        )
        merged["data.rename"] = dict(zip(parent_data.rename, new_names, strict=True)) | dict(rename)
    return merged


def get_new_class_options(data_settings: DataSettings, previous_run: Run | None) -> ReadOptions:
    """Return the read options without the renames and drops that `previous_run` already had."""
    options = data_settings.to_read_options()
    if previous_run is None:
        return options
    previous_data = previous_run.settings.data
    return replace(
        options,
        rename={old: new for old, new in options.rename.items() if old not in previous_data.rename},
        drop=[name for name in options.drop if name not in previous_data.drop],
    )


def get_parent_class_names(parent_run: Run, data_settings: DataSettings) -> list[str]:
    """Return the name of each of the parent's classes under `data_settings`; "" if dropped."""
    options = get_new_class_options(data_settings, parent_run)
    return rename_and_drop_names(parent_run.record.classes, options)


def match_parent_classes(
    parent_run: Run, data_settings: DataSettings, classes: Sequence[str]
) -> dict[int, int]:
    """Map the label of each of `classes` that the parent has to the parent's label."""
    parent_names = list(map(normalize_name, get_parent_class_names(parent_run, data_settings)))
    return {
        label: parent_names.index(name)
        for label, name in enumerate(map(normalize_name, classes))
        if name in parent_names
    }


def read_parent_thresholds(parent_run: Run, run: Run) -> ClassThresholds:
    """Return the parent's thresholds by the class names of `run`, none marked as edited."""
    thresholds, classes = parent_run.read_partial_thresholds(), run.record.classes
    labels = match_parent_classes(parent_run, run.settings.data, classes)
    return {
        classes[label]: msgspec.structs.replace(threshold, fitted=threshold.raw)
        for label, parent_label in labels.items()
        if (threshold := thresholds.get(parent_run.record.classes[parent_label]))
    }
