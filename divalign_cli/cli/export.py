from pathlib import Path
from typing import Annotated

from typer import Option

from divalign_cli.cli import options
from divalign_cli.cli.console import print_status, print_text, stdout_console


def export(
    out: Annotated[Path, Option(metavar="FILE.onnx", help="Output path of the model.")],
    run: options.RunDirectoryArgument = None,
    threshold: options.MinScoreOption = None,
    raw: options.RawScoresOption = False,
    agnostic_nms: options.AgnosticNmsOption = None,
    size: Annotated[
        str | None,
        Option(
            metavar="WxH", help="Write a static graph for one image size, for OpenCV or TensorRT."
        ),
    ] = None,
    int8: Annotated[
        bool,
        Option("--int8", help="Quantize to int8, and compare with fp32 on the validation set."),
    ] = False,
    val: Annotated[
        str | None,
        Option(
            metavar="DATA",
            help="Data to validate the export on. Default: the run's validation set.",
        ),
    ] = None,
    force: options.ForceOption = False,
) -> None:
    """Export a run as one ONNX file that includes resizing, calibration and thresholds."""
    from divalign_cli.api import export as export_api
    from divalign_cli.reports.int8_comparison import build_int8_comparison_table

    min_scores = options.parse_min_scores(threshold)
    result = export_api.export(
        run,
        out=out,
        threshold=min_scores,
        raw=raw,
        agnostic_nms=agnostic_nms,
        size=size,
        int8=int8,
        val=val,
        force=force,
    )
    for key, text in result.metadata.items():
        print_text(f"{key:<14} {text}\n")
    if result.int8:
        stdout_console.print("", build_int8_comparison_table(result.int8))
    print_status(
        f"onnxruntime agrees with PyTorch on {result.verified_detection_count} sample "
        f"detections{' in fp32' * int8}."
    )
    if accuracy := result.accuracy:
        print_status(
            f"mAP50 on {accuracy.image_count} images of val: {100 * accuracy.onnx_map50:.1f}"
            f"{' in fp32' * int8}, against {100 * accuracy.torch_map50:.1f} in PyTorch."
        )
    print_status(f"Wrote {result.path}")
