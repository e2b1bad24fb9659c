"""Find existing run directories, and create and lock new ones."""

import logging
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from itertools import count
from pathlib import Path

from divalign_cli.errors import InputError
from divalign_cli.runs.run import Run
from divalign_cli.runtime.output_paths import check_output_directory
from divalign_cli.runtime.shell import quote_shell_argument

DEFAULT_RUNS_DIRECTORY = Path("runs")
_log = logging.getLogger(__name__)


def find_run(directory: str | Path | None) -> Run:
    """Return the finished run in `directory`, or the newest one under `./runs` if it is None."""
    if directory is None:
        finished_runs = [run for run in _list_runs() if run.is_finished]
        if not finished_runs:
            raise InputError(
                f"There is no finished run under {DEFAULT_RUNS_DIRECTORY.absolute()}. Pass a run "
                "directory, or train a run first: `divalign train --preset demo` needs no data."
            )
        run = max(finished_runs, key=_get_finish_time)
        _log.info("Using %s, the newest finished run.", run.directory)
        return run
    run = Run(Path(directory).expanduser())
    if not run.exists:
        raise InputError(
            f"{directory} is not a run directory: it has no {run.record_path.name}. "
            "Pass a directory that `divalign train` wrote, or omit it to use the newest run "
            "under ./runs."
        )
    if not run.is_finished:
        raise InputError(f"{directory} has not finished training. {format_resume_hint(run)}")
    return run


def find_runs(directories: Sequence[str | Path]) -> list[Run]:
    """Return the finished runs in `directories` (default: `./runs`), without duplicates.

    Each directory is either a run, or a parent of runs, which are listed oldest first.
    """
    runs: list[Run] = []
    for directory in [
        Path(directory).expanduser() for directory in directories or [DEFAULT_RUNS_DIRECTORY]
    ]:
        child_runs = [] if Run(directory).exists else _list_runs(directory)
        for unfinished_run in (run for run in child_runs if not run.is_finished):
            _log.warning("%s has not finished, and is skipped.", unfinished_run.directory)
        runs += sorted((run for run in child_runs if run.is_finished), key=_get_finish_time) or [
            find_run(directory if directories else None)
        ]
    return list({run.directory.resolve(): run for run in runs}.values())


def find_unfinished_run() -> Run:
    """Return the most recently started unfinished run under `./runs`."""
    if unfinished_runs := [run for run in _list_runs() if not run.is_finished]:
        return max(unfinished_runs, key=lambda run: run.record_path.stat().st_mtime)
    raise InputError(
        f"There is no unfinished run under {DEFAULT_RUNS_DIRECTORY.absolute()}. "
        "Pass the run directory with --out."
    )


def check_run_directory_available(directory: Path) -> None:
    """Raise `InputError` if a new run in `directory` would overwrite a file."""
    run = Run(directory)
    if run.exists:
        hint = "" if run.is_finished else f" {format_resume_hint(run)}"
        raise InputError(f"{directory} already holds a run. Choose another --out.{hint}")
    check_output_directory(directory, run.list_artifact_paths(), "train")


@contextmanager
def lock_run_directory(directory: Path | None, run_name: str) -> Iterator[Run]:
    """Lock `directory` against concurrent training; if None, create one such as `runs/NAME-2`."""
    from filelock import FileLock, Timeout

    directory = directory or create_run_directory(run_name)
    directory.mkdir(parents=True, exist_ok=True)
    try:
        lock = FileLock(directory / ".lock").acquire(blocking=False)
    except Timeout:
        raise InputError(f"Another training is using {directory}. Choose another --out.") from None
    with lock:
        yield Run(directory)


def create_run_directory(run_name: str) -> Path:
    DEFAULT_RUNS_DIRECTORY.mkdir(exist_ok=True)
    numbers = count(1)
    while True:
        number = next(numbers)
        directory = DEFAULT_RUNS_DIRECTORY / (run_name if number == 1 else f"{run_name}-{number}")
        with suppress(FileExistsError):
            directory.mkdir()
            return directory


def _list_runs(directory: Path = DEFAULT_RUNS_DIRECTORY) -> list[Run]:
    """List the runs in `directory` and its sweep subdirectories. Log and skip damaged ones."""
    runs = []
    for run in map(Run, sorted([*directory.glob("*"), *directory.glob("*/*")])):
        try:
            if run.exists and run.record:
                runs.append(run)
        except InputError as error:
            _log.warning("%s", error)
    return runs


def _get_finish_time(run: Run) -> float:
    return run.record.finished_at or 0


def format_resume_hint(run: Run) -> str:
    return f"To continue it: divalign train --resume --out {quote_shell_argument(run.directory)}"
