from pathlib import Path
from typing import Annotated

from typer import Argument, Option

from divalign_cli.cli import options
from divalign_cli.cli.console import print_status, print_text, stdout_console


def predict(
    images: Annotated[
        list[str],
        Argument(
            metavar="IMAGES...", help="Images, videos and directories, or one annotation file."
        ),
    ],
    run: Annotated[
        Path | None, Option(help="Run directory. Default: the newest finished run.")
    ] = None,
    out: Annotated[
        Path | None, Option(metavar="DIR", help="Default: a new directory under ./runs.")
    ] = None,
    threshold: options.MinScoreOption = None,
    raw: options.RawScoresOption = False,
    agnostic_nms: options.AgnosticNmsOption = None,
    scale: options.ScaleOption = None,
    every: Annotated[int, Option(metavar="N", help="Take every Nth frame of a video.")] = 1,
    draw: Annotated[bool, Option(help="Write each image or video with its boxes drawn.")] = True,
    labels: Annotated[
        str | None,
        Option(
            metavar="FORMAT",
            help="Also write a pre-labelled dataset: yolo, coco, cvat or label-studio.",
        ),
    ] = None,
    device: options.DeviceOption = "auto",
    json: Annotated[bool, Option("--json", help="Print the detections as one JSON list.")] = False,
) -> None:
    """Detect objects in images and videos, and write a COCO results file and visualizations."""
    from divalign_cli.api import predict as predict_api
    from divalign_cli.datasets.names import format_count

    result = predict_api.predict(
        images,
        run,
        out=out,
        threshold=options.parse_min_scores(threshold),
        raw=raw,
        agnostic_nms=agnostic_nms,
        scale=scale,
        every=every,
        draw=draw,
        labels=labels,
        device=device,
    )
    if json:
        with result.results.open(encoding="utf-8") as results_file:
            for line in results_file:
                print_text(line)
    else:
        input_counts = {"image": result.images, "frame": result.frames}
        input_summary = " and ".join(
            format_count(count, noun) for noun, count in input_counts.items() if count
        )
        stdout_console.print(f"{format_count(result.detections, 'detection')} in {input_summary}")
    print_status(f"Wrote {result.results}" + (f" and {result.drawn}" if result.drawn else ""))
    if result.labels:
        print_status(f"The model-labelled data set to correct is in {result.labels}")
    if result.skipped:
        skipped_list_path = result.results.with_name(predict_api.SKIPPED_FILE_NAME)
        skipped_files = format_count(len(result.skipped), "file")
        print_status(
            f"Could not read all of {skipped_files}; see {skipped_list_path}.",
            "yellow",
        )
