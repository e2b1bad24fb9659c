"""`sweep`: a resumable grid search over settings and seeds."""

import hashlib
import logging
import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import replace
from functools import partial
from itertools import product
from pathlib import Path
from typing import Any

from divalign_cli.api.compare import compare
from divalign_cli.api.train import train_from_settings
from divalign_cli.engine.training.data import resolve_data_paths
from divalign_cli.engine.training.resume import get_fine_tuning_config
from divalign_cli.errors import InputError, RunError, TrainingDivergedError
from divalign_cli.reports.comparison import Comparison
from divalign_cli.runs import DEFAULT_RUNS_DIRECTORY, Run, load_settings
from divalign_cli.runs.grouping import is_grouping_key
from divalign_cli.runtime import distributed
from divalign_cli.runtime.process_pool import run_in_process_pool
from divalign_cli.settings import DEFAULT_PRESET, Settings, merge_option_overrides

_MAX_RUN_COUNT = 10_000
_MAX_JOB_COUNT = 60  # Windows does not allow a larger process pool
_MAX_RUN_NAME_LENGTH = 100
_TrainingTasks = Mapping[Path, Callable[[], str | None]]
_log = logging.getLogger(__name__)


def sweep(
    preset: str | Path | None = None,
    vary: Mapping[str, Sequence[Any]] | None = None,
    *,
    seeds: int = 1,
    jobs: int = 1,
    train: Sequence[str | Path] | str | Path | None = None,
    val: str | Path | None = None,
    test: Mapping[str, str | Path] | None = None,
    unlabelled: Sequence[str | Path] = (),
    method: str | None = None,
    effort: str | None = None,
    seed: int | None = None,
    overrides: Mapping[str, Any] | None = None,
    start_from: str | Path | None = None,
    out: str | Path | None = None,
    device: str = "auto",
) -> Comparison:
    """Train each combination of `vary` with `seeds` seeds, and compare the runs.

    `vary` maps a dotted key to its values. Keys joined by `:` change together, as in
    `{"align.kl_weight:align.box_weight": ["1:0", "0:1"]}`. A repeated call with the same arguments,
    or with more values or seeds, skips the finished runs and resumes the unfinished ones.
    `jobs` is the number of runs that train concurrently, each in its own process.
    """
    if not 1 <= jobs <= _MAX_JOB_COUNT:
        raise InputError(f"--jobs takes 1 to {_MAX_JOB_COUNT}, not {jobs}.")
    if jobs > 1 and distributed.get_world_size() > 1:
        raise InputError("Under torchrun all processes train one run together. Omit --jobs.")
    requested_overrides = merge_option_overrides(
        overrides, train, val, test, unlabelled, method=method, effort=effort, seed=seed
    )
    preset, fixed_overrides = get_fine_tuning_config(start_from, preset, requested_overrides)
    base_settings = load_settings(preset, fixed_overrides)
    axes = [_parse_axis(keys, values) for keys, values in (vary or {}).items()]
    run_count = seeds
    for axis in axes:
        run_count *= len(axis)
    if not 1 <= run_count <= _MAX_RUN_COUNT:
        raise InputError(f"A sweep takes 1 to {_MAX_RUN_COUNT:,} runs, and this has {run_count:,}.")

    settings_by_directory: dict[Path, Settings] = {}
    sweep_directory = (
        Path(out).expanduser() if out else _get_default_directory(preset, base_settings)
    )
    # The seed is the outermost loop, so that an interrupted sweep still covers every combination.
    for run_seed, *axis_points in product(
        range(base_settings.seed, base_settings.seed + seeds), *axes
    ):
        varied_overrides = {key: value for point in axis_points for key, value in point.items()}
        settings = load_settings(preset, fixed_overrides | {"seed": run_seed} | varied_overrides)
        distributed.run_on_rank_zero(partial(resolve_data_paths, settings.data))
        settings_by_directory[
            sweep_directory / _format_run_name(varied_overrides, settings.seed)
        ] = settings

    from divalign_cli.engine.training.checks import check_training_setup, check_unlabelled_is_used

    for settings in settings_by_directory.values():
        check_training_setup(settings, device)
    if unlabelled:
        check_unlabelled_is_used(
            [settings.resolved_method for settings in settings_by_directory.values()]
        )
    tasks = {
        run_directory: partial(_try_training, settings, run_directory, device)
        for run_directory, settings in settings_by_directory.items()
    }
    failures = {}
    results = _run_in_parallel(tasks, jobs) if jobs > 1 else _run_sequentially(tasks)
    for run_directory, error_message in results:
        if error_message:
            _log.warning("%s", error_message)
            failures[run_directory] = error_message
    finished_runs = [directory for directory in settings_by_directory if directory not in failures]
    if not finished_runs:
        raise RunError("All runs of the sweep failed. See the warnings above.")
    failed_runs = [directory for directory in settings_by_directory if directory in failures]
    return replace(compare(finished_runs, device=device), failed_runs=failed_runs)


def _try_training(settings: Settings, run_directory: Path, device: str) -> str | None:
    """Train one run, and return its error message or None, so a failure does not stop the sweep."""
    try:
        train_from_settings(settings, run_directory, resume=True, device=device)
    except RunError as error:
        if distributed.get_world_size() > 1 and not isinstance(error, TrainingDivergedError):
            raise
        return str(error)
    return None


def _run_sequentially(tasks: _TrainingTasks) -> Iterator[tuple[Path, str | None]]:
    for run_number, (run_directory, task) in enumerate(tasks.items(), 1):
        _log.info("Run %d of %d: %s", run_number, len(tasks), run_directory)
        yield run_directory, task()


def _run_in_parallel(tasks: _TrainingTasks, jobs: int) -> Iterator[tuple[Path, str | None]]:
    _log.info("Training %d runs, %d at a time.", len(tasks), min(jobs, len(tasks)))
    results = run_in_process_pool(tasks, min(jobs, len(tasks)))
    for run_number, (run_directory, error_message) in enumerate(results, 1):
        _log.info("Run %d of %d has ended: %s", run_number, len(tasks), run_directory)
        for warning in Run(run_directory).read_warnings():
            _log.warning("%s", warning)
        yield run_directory, error_message


def _parse_axis(keys: str, values: Sequence[Any]) -> list[dict[str, Any]]:
    """Return one dict of overrides per value, splitting `keys` and `values` at their colons."""
    key_names = [key.strip() for key in keys.split(":")]
    if "seed" in key_names:
        raise InputError("Seeds are varied with --seeds N, starting from --seed.")
    if not any(map(is_grouping_key, key_names)):
        raise InputError(f"--vary {keys} would train the same detector each time. Use --set.")
    rows = [str(value).split(":") if len(key_names) > 1 else [value] for value in values]
    if any(len(row) != len(key_names) for row in rows):
        raise InputError(
            f"--vary {keys}: each value needs {len(key_names)} parts joined by colons."
        )
    return [dict(zip(key_names, row, strict=True)) for row in rows]


def _get_default_directory(preset: str | Path | None, base_settings: Settings) -> Path:
    preset_name = Path(preset or DEFAULT_PRESET).stem
    settings_hash = _compute_short_hash(base_settings.model_dump_json())
    return DEFAULT_RUNS_DIRECTORY / f"sweep-{preset_name}-{settings_hash}"


def _format_run_name(varied_overrides: Mapping[str, Any], seed: int) -> str:
    """Return a directory name for the run, with a hash if it had to be sanitised or truncated."""
    full_name = ",".join(f"{key}={varied_overrides[key]}" for key in sorted(varied_overrides))
    name = re.sub(r"[^\w.,=-]", "_", full_name, flags=re.ASCII)[:_MAX_RUN_NAME_LENGTH]
    return ",".join(
        filter(
            None,
            [name, _compute_short_hash(full_name) if name != full_name else "", f"seed={seed}"],
        )
    )


def _compute_short_hash(text: str) -> str:
    return hashlib.sha256(text.encode()).hexdigest()[:6]
