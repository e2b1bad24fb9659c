from pathlib import Path
from typing import Annotated

from typer import Argument

from divalign_cli.cli import options
from divalign_cli.cli.console import print_status


def plot_reliability(
    out: Annotated[Path, Argument(metavar="OUT", help="The .png, .svg or .pdf file to write.")],
    runs: options.RunsOption = None,
    test: options.TestDataOption = None,
    raw: options.RawScoresOption = False,
    device: options.DeviceOption = "auto",
    ground_truth: options.GroundTruthOption = None,
    detections: options.DetectionsFileOption = None,
    calibrator: options.CalibratorFileOption = None,
    iou: options.IouOption = None,
    threshold: options.CalibrationThresholdOption = None,
    bins: options.BinCountOption = None,
    format: options.AnnotationFormatOption = None,
    skip_bad: options.SkipBadOption = False,
    rename: options.RenameClassesOption = None,
    drop: options.DropClassesOption = None,
    force: options.ForceOption = False,
) -> None:
    """Plot reliability diagrams (precision against score), with one panel per domain."""
    from divalign_cli.api.reliability_plot import reliability_plot

    read_options = options.build_read_options(format, skip_bad, rename, drop)
    reliability_plot(
        out,
        runs=runs or (),
        test=options.parse_test_domains(test),
        truth=ground_truth,
        detections=detections,
        iou=iou,
        threshold=threshold,
        bins=bins,
        raw=raw,
        calibrator=calibrator,
        reading=read_options,
        device=device,
        force=force,
    )
    print_status(f"Wrote {out}")
