from pathlib import Path
from typing import Annotated

from typer import Option

from divalign_cli.cli import options
from divalign_cli.cli.console import print_json, print_status, stdout_console


def train(
    preset: options.PresetOption = None,
    train: options.TrainDataOption = None,
    val: options.ValDataOption = None,
    test: options.TestDataOption = None,
    unlabelled: options.UnlabelledDataOption = None,
    method: options.MethodOption = None,
    effort: options.EffortOption = None,
    seed: options.SeedOption = None,
    set_: options.OverridesOption = None,
    start_from: options.StartFromOption = None,
    out: Annotated[
        Path | None,
        Option(metavar="RUN", help="Run directory. Default: a new directory in ./runs."),
    ] = None,
    resume: Annotated[
        bool, Option("--resume", help="Resume the run in --out, or the newest unfinished run.")
    ] = False,
    device: options.DeviceOption = "auto",
    json: options.JsonOption = False,
    format: options.AnnotationFormatOption = None,
    skip_bad: options.SkipBadOption = False,
    rename: options.RenameClassesOption = None,
    drop: options.DropClassesOption = None,
) -> None:
    """Train a detector, then evaluate it on the validation set and each test domain."""
    from divalign_cli.api import train as train_api
    from divalign_cli.reports.operating_point import build_evaluation_tables

    read_options = options.build_read_options(format, skip_bad, rename, drop)
    evaluation = train_api.train(
        preset,
        train=train,
        val=val,
        test=options.parse_test_domains(test),
        unlabelled=unlabelled or (),
        method=method,
        effort=effort,
        seed=seed,
        overrides=options.build_training_overrides(set_, read_options),
        start_from=start_from,
        out=out,
        resume=resume,
        device=device,
    )
    if json:
        print_json(evaluation.to_json())
    elif evaluation.domains:
        stdout_console.print(build_evaluation_tables(evaluation))
    print_status(f"The detector, its metrics and plots are in {evaluation.run}")
