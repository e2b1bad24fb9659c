"""Find, read and write run directories. docs/runs.md describes their format."""

from divalign_cli.runs.discovery import (
    DEFAULT_RUNS_DIRECTORY,
    check_run_directory_available,
    create_run_directory,
    find_run,
    find_runs,
    find_unfinished_run,
    format_resume_hint,
    lock_run_directory,
)
from divalign_cli.runs.record import RunRecord
from divalign_cli.runs.run import Run, load_settings

__all__ = [
    "DEFAULT_RUNS_DIRECTORY",
    "Run",
    "RunRecord",
    "check_run_directory_available",
    "create_run_directory",
    "find_run",
    "find_runs",
    "find_unfinished_run",
    "format_resume_hint",
    "load_settings",
    "lock_run_directory",
]
