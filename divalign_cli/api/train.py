"""The `train` API: validate the settings, train, calibrate and evaluate a run."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from divalign_cli.engine.evaluation import Evaluation
from divalign_cli.engine.training.data import resolve_data_paths
from divalign_cli.engine.training.resume import (
    get_fine_tuning_config,
    get_hardware_auto_overrides,
)
from divalign_cli.engine.training.warning_log import capture_run_warnings
from divalign_cli.reports.run_results import evaluate_and_write_results
from divalign_cli.runs import Run, check_run_directory_available, find_unfinished_run, load_settings
from divalign_cli.runtime.distributed import run_on_rank_zero
from divalign_cli.settings import DEFAULT_PRESET, Settings, merge_option_overrides

DatasetPath = str | Path


def train(
    preset: str | Path | None = None,
    *,
    train: Sequence[DatasetPath] | DatasetPath | None = None,
    val: DatasetPath | None = None,
    test: Mapping[str, DatasetPath] | None = None,
    unlabelled: Sequence[DatasetPath] = (),
    method: str | None = None,
    effort: str | None = None,
    seed: int | None = None,
    overrides: Mapping[str, Any] | None = None,
    start_from: str | Path | None = None,
    out: str | Path | None = None,
    resume: bool = False,
    device: str = "auto",
) -> Evaluation:
    """Train a detector, then evaluate it on `val` and on each `test` domain.

    `train` is one labelled dataset or several. `overrides` are settings by dotted key, as in
    `{"train.steps": 500}`. `start_from` is a run to fine-tune; its settings are the default
    `preset`. The result's `.run` is the run directory.
    """
    requested_overrides = merge_option_overrides(
        overrides, train, val, test, unlabelled, method=method, effort=effort, seed=seed
    )
    run_directory = (
        Path(out).expanduser() if out else find_unfinished_run().directory if resume else None
    )
    run_name = "fine-tuned" if start_from else Path(preset or DEFAULT_PRESET).stem
    preset, all_overrides = get_fine_tuning_config(start_from, preset, requested_overrides)
    if not preset and run_directory and resume and Run(run_directory).exists:
        preset = Run(run_directory).settings_path
        all_overrides = get_hardware_auto_overrides(Run(run_directory)) | all_overrides
    settings = load_settings(preset, all_overrides)
    if requested_overrides.get("data.unlabelled"):
        from divalign_cli.engine.training.checks import check_unlabelled_is_used

        check_unlabelled_is_used([settings.resolved_method])
    return train_from_settings(settings, run_directory, run_name, resume=resume, device=device)


def train_from_settings(
    settings: Settings, run_directory: Path | None, name: str = "run", *, resume: bool, device: str
) -> Evaluation:
    """Train and evaluate a run from loaded `settings`.

    If `run_directory` is None, create a new directory whose name is based on `name`.
    """
    resumed_run = (
        Run(run_directory) if run_directory and resume and Run(run_directory).exists else None
    )
    if run_directory and not resumed_run:
        check_run_directory_available(run_directory)
    data_settings = run_on_rank_zero(lambda: resolve_data_paths(settings.data))

    # Imported late, so that the input errors above are reported before the slow torch import.
    from divalign_cli.engine.training.job import run_training_job

    with (
        capture_run_warnings() as warning_log,
        run_training_job(
            settings,
            data_settings,
            run_directory,
            name,
            resumed_run,
            device,
            warning_log.attach_run,
        ) as job_result,
    ):
        run, domains = job_result
        return run_on_rank_zero(lambda: evaluate_and_write_results(run, domains, overwrite=False))
