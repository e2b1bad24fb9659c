from pathlib import Path
from typing import Annotated

from typer import Option

from divalign_cli.cli import options
from divalign_cli.cli.console import print_status


def write_report(
    run: options.RunDirectoryArgument = None,
    out: Annotated[
        Path | None,
        Option(
            metavar="HTML",
            help="Default: report.html in the run directory, else in the working directory.",
        ),
    ] = None,
    test: options.TestDataOption = None,
    bootstrap: Annotated[
        int | None,
        Option(
            metavar="N",
            help="Bootstrap resamples for 95% intervals; 0 disables them. Default: 1000.",
        ),
    ] = None,
    device: options.DeviceOption = "auto",
    ground_truth: options.GroundTruthOption = None,
    detections: options.DetectionsFileOption = None,
    calibrator: options.CalibratorFileOption = None,
    format: options.AnnotationFormatOption = None,
    skip_bad: options.SkipBadOption = False,
    rename: options.RenameClassesOption = None,
    drop: options.DropClassesOption = None,
    force: options.ForceOption = False,
) -> None:
    """Write a self-contained HTML report for a run, or for any detector's results file."""
    from divalign_cli.api.report import report

    read_options = options.build_read_options(format, skip_bad, rename, drop)
    report_path = report(
        run,
        out=out,
        test=options.parse_test_domains(test),
        truth=ground_truth,
        detections=detections,
        calibrator=calibrator,
        bootstrap=bootstrap,
        reading=read_options,
        device=device,
        force=force,
    )
    print_status(f"Wrote {report_path}")
