import re
from pathlib import Path
from typing import Annotated

from typer import Option

from divalign_cli.cli import options
from divalign_cli.cli.compare import print_comparison
from divalign_cli.errors import RunError

_COMMA_OUTSIDE_BRACKETS = re.compile(r",(?![^\[]*\])")


def sweep(
    preset: options.PresetOption = None,
    vary: Annotated[
        list[str] | None,
        Option(
            metavar="KEY=A,B,C",
            help="A setting and its values. Repeatable. Keys that change together are joined by "
            "colons, as in align.kl_weight:align.box_weight=1:0,0:1.",
        ),
    ] = None,
    seeds: Annotated[int, Option(help="Number of consecutive seeds, starting at --seed.")] = 1,
    jobs: Annotated[
        int, Option(help="Number of parallel runs. Use when one run underuses the GPU or CPU.")
    ] = 1,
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
        Option(metavar="DIR", help="Parent directory of the runs. Default: a directory in ./runs."),
    ] = None,
    resume: Annotated[bool, Option("--resume", hidden=True)] = False,  # a sweep always resumes
    device: options.DeviceOption = "auto",
    json: options.JsonOption = False,
    format: options.AnnotationFormatOption = None,
    skip_bad: options.SkipBadOption = False,
    rename: options.RenameClassesOption = None,
    drop: options.DropClassesOption = None,
) -> None:
    """Train each combination of settings and compare them. Rerun the command to resume."""
    from divalign_cli.api import sweep as sweep_api

    vary_options = options.parse_key_value_pairs(
        "--vary", "KEY=A,B,C, such as method=source-only,divalign", vary
    )
    values_by_key = {
        key: [value.strip() for value in _COMMA_OUTSIDE_BRACKETS.split(values) if value.strip()]
        for key, values in vary_options.items()
    }
    read_options = options.build_read_options(format, skip_bad, rename, drop)
    comparison = sweep_api.sweep(
        preset,
        vary=values_by_key,
        seeds=seeds,
        jobs=jobs,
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
        device=device,
    )
    print_comparison(comparison, "json" if json else None, per_class=False)
    if comparison.failed_runs:
        raise RunError(
            "\n  ".join(["These runs failed and are left out:", *map(str, comparison.failed_runs)])
        )
