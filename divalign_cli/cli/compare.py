from pathlib import Path
from typing import TYPE_CHECKING, Annotated

from typer import Argument, Option

from divalign_cli.cli import options
from divalign_cli.cli.console import print_json, print_text, stdout_console
from divalign_cli.errors import InputError, format_suggestion

if TYPE_CHECKING:
    from divalign_cli.reports.comparison import Comparison

_OUTPUT_FORMATS = ("markdown", "csv", "json")


def compare(
    runs: Annotated[
        list[Path] | None,
        Argument(
            metavar="[RUN]...",
            help="Run directories, or their parent directories. Default: ./runs.",
        ),
    ] = None,
    test: options.TestDataOption = None,
    metrics: options.MetricsOption = None,
    per_class: options.PerClassOption = False,
    raw: options.RawScoresOption = False,
    output_format: Annotated[
        str | None,
        Option("--format", help="markdown, csv or json. Default: Markdown that fits the terminal."),
    ] = None,
    json: options.JsonOption = False,
    device: options.DeviceOption = "auto",
    iou: options.IouOption = None,
    threshold: options.CalibrationThresholdOption = None,
    bootstrap: Annotated[
        int | None,
        Option(
            metavar="N",
            help="Bootstrap resamples for the differences' 95% intervals; 0 disables them. "
            "Default: 1000.",
            rich_help_panel="Scoring",
        ),
    ] = None,
    skip_bad: options.SkipBadOption = False,
    rename: options.RenameClassesOption = None,
    drop: options.DropClassesOption = None,
) -> None:
    """Compare runs by domain: the mean over seeds, and the difference from the first row."""
    from divalign_cli.api import compare as compare_api

    if output_format is not None and output_format not in _OUTPUT_FORMATS:
        suggestion = format_suggestion(output_format, _OUTPUT_FORMATS)
        raise InputError(f'--format: there is no "{output_format}". {suggestion}')
    comparison = compare_api.compare(
        runs or (),
        test=options.parse_test_domains(test),
        metrics=metrics,
        iou=iou,
        threshold=threshold,
        bootstrap=bootstrap,
        raw=raw,
        reading=options.build_read_options(skip_bad=skip_bad, rename=rename, drop=drop),
        device=device,
    )
    print_comparison(comparison, "json" if json else output_format, per_class)


def print_comparison(comparison: Comparison, output_format: str | None, per_class: bool) -> None:
    if output_format == "json":
        print_json(comparison.to_json())
    elif output_format == "csv":
        print_text(comparison.to_csv(per_class))
    else:
        max_width = None if output_format else stdout_console.width
        print_text(comparison.to_markdown(per_class, max_width))
