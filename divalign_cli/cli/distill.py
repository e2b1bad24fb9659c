from pathlib import Path
from typing import Annotated

from typer import Option

from divalign_cli.cli import options
from divalign_cli.cli.console import print_json, print_status, stdout_console


def distill(
    run: options.RunDirectoryArgument = None,
    unlabelled: Annotated[
        list[str] | None,
        Option(
            metavar="DATA",
            help="Images or video for the teacher RUN to pseudo-label. Default: RUN's data.",
        ),
    ] = None,
    test: options.TestDataOption = None,
    effort: options.EffortOption = None,
    seed: options.SeedOption = None,
    preset: Annotated[str, Option(metavar="NAME_OR_FILE", help="The student's preset.")] = "fast",
    set_: options.OverridesOption = None,
    out: Annotated[
        Path | None,
        Option(
            metavar="RUN", help="The student's run directory. Default: a new directory in ./runs."
        ),
    ] = None,
    device: options.DeviceOption = "auto",
    json: options.JsonOption = False,
) -> None:
    """Distil a run into a smaller, faster detector, and compare their accuracy and latency."""
    from divalign_cli.api import distill as distill_api
    from divalign_cli.reports.distillation import build_distillation_table

    result = distill_api.distill(
        run,
        unlabelled=unlabelled or (),
        test=options.parse_test_domains(test),
        preset=preset,
        effort=effort,
        seed=seed,
        overrides=options.parse_overrides(set_),
        out=out,
        device=device,
    )
    if json:
        print_json(result.to_json())
    else:
        stdout_console.print(build_distillation_table(result))
    print_status(f"The student, its metrics and plots are in {result.student.evaluation.run}")
