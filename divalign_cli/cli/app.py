"""The `divalign` entry point: command registration, and the mapping of errors to exit codes."""

import io
import logging
import sys
from typing import Annotated

import typer

from divalign_cli.cli import (
    audit,
    augment_preview,
    calibrate,
    compare,
    distill,
    evaluate,
    export,
    pick,
    predict,
    prepare_data,
    presets,
    reliability_plot,
    report,
    show_channels,
    show_detections,
    sweep,
    train,
)
from divalign_cli.cli.console import StderrLogHandler, print_status, print_text
from divalign_cli.errors import InputError, RunError
from divalign_cli.runtime import distributed
from divalign_cli.runtime.allocator import configure_malloc_thresholds
from divalign_cli.runtime.consoles import stderr_console, stdout_console

_INVALID_PATH_ERRORS = (
    FileNotFoundError | FileExistsError | IsADirectoryError | NotADirectoryError | PermissionError
)
_DISTRIBUTED_COMMANDS = ("train", "sweep", "eval")

app = typer.Typer(no_args_is_help=True, add_completion=False, pretty_exceptions_enable=False)


def print_version_and_exit(is_requested: bool) -> None:
    if is_requested:
        from importlib.metadata import version

        print_text(f"divalign {version('divalign')}\n")
        raise typer.Exit


@app.callback()
def validate_subcommand(
    context: typer.Context,
    version: Annotated[
        bool,
        typer.Option(
            "--version",
            callback=print_version_and_exit,
            is_eager=True,
            help="Print the version and exit.",
        ),
    ] = False,
) -> None:
    """Train detectors that stay accurate and calibrated in domains without labels."""
    if distributed.get_world_size() > 1 and context.invoked_subcommand not in _DISTRIBUTED_COMMANDS:
        raise InputError(
            "Only train, sweep and eval support torchrun. Run "
            f"{context.invoked_subcommand} without it."
        )


app.command("prepare-data")(prepare_data.prepare_data)
app.command("augment-preview")(augment_preview.preview_augmentations)
app.command("train")(train.train)
app.command("eval")(evaluate.evaluate)
app.command("calibrate")(calibrate.calibrate)
app.command("reliability-plot")(reliability_plot.plot_reliability)
app.command("predict")(predict.predict)
app.command("audit")(audit.audit)
app.command("pick")(pick.pick)
app.command("report")(report.write_report)
app.command("distill")(distill.distill)
app.command("export")(export.export)
app.command("sweep")(sweep.sweep)
app.command("compare")(compare.compare)
app.command("show-detections")(show_detections.show_detections)
app.command("show-channels")(show_channels.show_channels)
app.command("presets")(presets.show_presets)


def main() -> None:
    """Run the CLI. Exit with 2 for invalid input or paths, and 1 for a `RunError` or I/O error."""
    if isinstance(sys.stdout, io.TextIOWrapper):  # TOML and CSV are UTF-8 whatever the locale
        sys.stdout.reconfigure(encoding="utf-8")
    logger = logging.getLogger("divalign_cli")
    logger.setLevel(logging.INFO if distributed.is_rank_zero() else logging.ERROR)
    stdout_console.quiet = stderr_console.quiet = not distributed.is_rank_zero()
    logger.handlers = [StderrLogHandler()]
    logger.propagate = False
    configure_malloc_thresholds()
    try:
        app()
    except (InputError, RunError, OSError) as error:
        distributed.skip_process_group_cleanup()
        stderr_console.quiet = False  # the error, such as out of memory, may be on a non-zero rank
        print_status(f"Error: {error}", "red")
        sys.exit(2 if isinstance(error, InputError | _INVALID_PATH_ERRORS) else 1)
