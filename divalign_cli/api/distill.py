"""`distill`: train a small, fast student detector from a finished teacher run."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from divalign_cli.api.train import DatasetPath, train_from_settings
from divalign_cli.engine.evaluation.distillation import DistillationResult
from divalign_cli.engine.training.resume import get_student_overrides
from divalign_cli.runs import find_run, load_settings
from divalign_cli.settings import merge_option_overrides


def distill(
    run: str | Path | None = None,
    *,
    unlabelled: Sequence[DatasetPath] = (),
    test: Mapping[str, DatasetPath] | None = None,
    preset: str | Path = "fast",
    effort: str | None = None,
    seed: int | None = None,
    overrides: Mapping[str, Any] | None = None,
    out: str | Path | None = None,
    device: str = "auto",
) -> DistillationResult:
    """Train a student on the labelled data of the teacher `run`, and on its pseudo-labels.

    The teacher labels `unlabelled`, or else its own unlabelled images, or else its training images.
    The student is an ordinary run, whose directory is the result's `.student.evaluation.run`.
    """
    teacher = find_run(run)
    option_overrides = merge_option_overrides(
        overrides, None, None, test, unlabelled, effort=effort, seed=seed
    )
    settings = load_settings(preset, get_student_overrides(teacher) | option_overrides)
    run_directory = Path(out).expanduser() if out else None
    student_evaluation = train_from_settings(
        settings, run_directory, "student", resume=False, device=device
    )

    from divalign_cli.engine.evaluation.teacher_comparison import compare_with_teacher

    return compare_with_teacher(teacher, student_evaluation, device)
