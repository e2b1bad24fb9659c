from pathlib import Path
from typing import Annotated

from typer import Argument, Option

from divalign_cli.cli import options
from divalign_cli.cli.console import print_status


def show_detections(
    out: Annotated[
        Path, Argument(metavar="OUT", help="The contact sheet to write, such as sheet.png.")
    ],
    runs: options.RunsOption = None,
    test: options.TestDataOption = None,
    images: Annotated[int, Option(help="Number of images per domain.")] = 3,
    seed: Annotated[int, Option(help="Seed for sampling the images.")] = 0,
    threshold: options.MinScoreOption = None,
    raw: options.RawScoresOption = False,
    device: options.DeviceOption = "auto",
    format: options.AnnotationFormatOption = None,
    skip_bad: options.SkipBadOption = False,
    rename: options.RenameClassesOption = None,
    drop: options.DropClassesOption = None,
    force: options.ForceOption = False,
) -> None:
    """Draw several runs' detections on the same images, beside the ground truth."""
    from divalign_cli.api.show_detections import show_detections

    read_options = options.build_read_options(format, skip_bad, rename, drop)
    show_detections(
        out,
        runs=runs or (),
        test=options.parse_test_domains(test),
        images=images,
        seed=seed,
        threshold=options.parse_min_scores(threshold),
        raw=raw,
        reading=read_options,
        device=device,
        force=force,
    )
    print_status(f"Wrote {out}")
