from pathlib import Path
from typing import Annotated

from typer import Option

from divalign_cli.cli import options
from divalign_cli.cli.console import print_json, print_status, stdout_console


def calibrate(
    run: options.RunDirectoryArgument = None,
    method: Annotated[
        str,
        Option(help="temperature, platt, isotonic, or auto to select by validation set size."),
    ] = "auto",
    min_recall: Annotated[
        float | None,
        Option(metavar="R", help="Choose thresholds that reach this recall, such as 0.9."),
    ] = None,
    min_precision: Annotated[
        float | None,
        Option(metavar="P", help="Choose thresholds that reach this precision."),
    ] = None,
    reset_thresholds: Annotated[
        bool,
        Option(
            "--reset-thresholds",
            help="Replace edited thresholds, and clear a stored recall or precision target.",
        ),
    ] = False,
    val: Annotated[
        str | None,
        Option(metavar="DATA", help="Data to fit on. Default: the run's validation set."),
    ] = None,
    out: Annotated[
        Path | None,
        Option(metavar="JSON", help="Output file. Default: store the result in the run."),
    ] = None,
    device: options.DeviceOption = "auto",
    json: options.JsonOption = False,
    ground_truth: options.GroundTruthOption = None,
    detections: options.DetectionsFileOption = None,
    iou: options.IouOption = None,
    threshold: options.CalibrationThresholdOption = None,
    format: options.AnnotationFormatOption = None,
    skip_bad: options.SkipBadOption = False,
    rename: options.RenameClassesOption = None,
    drop: options.DropClassesOption = None,
    force: options.ForceOption = False,
) -> None:
    """Fit and store a calibrator and thresholds, and show raw and calibrated metrics."""
    from divalign_cli.api import calibrate as calibrate_api
    from divalign_cli.reports.metric_tables import build_calibration_table
    from divalign_cli.reports.operating_point import (
        build_operating_point_table,
        build_thresholds_table,
    )

    read_options = options.build_read_options(format, skip_bad, rename, drop)
    result = calibrate_api.calibrate(
        run,
        method=method,
        min_recall=min_recall,
        min_precision=min_precision,
        reset_thresholds=reset_thresholds,
        val=val,
        truth=ground_truth,
        detections=detections,
        out=out,
        iou=iou,
        threshold=threshold,
        reading=read_options,
        device=device,
        force=force,
    )
    if json:
        print_json(result.to_json())
    else:
        stdout_console.print(build_calibration_table(result.before.domains, result.after.domains))
        stdout_console.print(
            "",
            build_thresholds_table(result.thresholds),
            "",
            build_operating_point_table(result.after),
        )
    storage_message = (
        f"The calibrator is stored in {result.stored_at}"
        if result.stored_at
        else "Pass --out to save it."
    )
    print_status(f"Fitted {result.calibrator.format_description()}. {storage_message}")
