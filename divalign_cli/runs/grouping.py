"""Group runs that differ only in their seed."""

from collections.abc import Iterable
from typing import Any

from divalign_cli.errors import InputError
from divalign_cli.runs.run import Run
from divalign_cli.settings import RUNTIME_KEYS, flatten_settings

_METHOD_DEPENDENT_KEY = "data.unlabelled"


def group_runs(runs: Iterable[Run], raw: bool) -> list[tuple[dict[str, Any], list[Run]]]:
    """Return, for each group, the settings that distinguish it from other groups, and its runs.

    Unless `raw` is set, a run's calibration method counts as a setting with the key "scores".
    """
    groups: dict[str, dict[int, Run]] = {}
    configurations: dict[str, dict[str, Any]] = {}
    for run in runs:
        configuration = _get_grouping_values(run, raw)
        configurations[repr(configuration)] = configuration
        existing_run = groups.setdefault(repr(configuration), {}).setdefault(run.settings.seed, run)
        if existing_run is not run:
            raise InputError(
                f"{existing_run.directory} and {run.directory} have the same settings and seed, "
                "and would count as two seeds. Omit one of them."
            )
    grouped_runs = [list(runs_by_seed.values()) for runs_by_seed in groups.values()]
    return list(
        zip(_select_distinguishing_values(list(configurations.values())), grouped_runs, strict=True)
    )


def is_grouping_key(key: str) -> bool:
    """Return whether setting `key` affects the trained detector, not only runtime or evaluation."""
    return key not in (*RUNTIME_KEYS, "seed") and not key.startswith(("eval.", "data.test"))


def _get_grouping_values(run: Run, raw: bool) -> dict[str, Any]:
    configuration = {
        key: value for key, value in flatten_settings(run.settings).items() if is_grouping_key(key)
    }
    stored_calibrator = None if raw else run.read_calibrator()
    return configuration | {
        "scores": stored_calibrator.calibrator.method if stored_calibrator else "raw"
    }


def _select_distinguishing_values(configurations: list[dict[str, Any]]) -> list[dict[str, Any]]:
    """Reduce `configurations` to the keys that vary; omit `data.unlabelled` if it is redundant."""
    keys = [
        key
        for key in configurations[0]
        if any(other[key] != configurations[0][key] for other in configurations)
    ]
    independent_keys = [key for key in keys if key != _METHOD_DEPENDENT_KEY]
    if len(
        {repr([configuration[key] for key in independent_keys]) for configuration in configurations}
    ) == len(configurations):
        keys = independent_keys
    return [
        {key: configuration[key] for key in keys or ["method"]} for configuration in configurations
    ]
