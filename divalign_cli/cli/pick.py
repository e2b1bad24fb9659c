from pathlib import Path
from typing import Annotated

from typer import Argument, Option

from divalign_cli.cli import options
from divalign_cli.cli.console import print_json, print_status, print_text


def pick(
    data: Annotated[str, Argument(metavar="DATA", help="Images or videos of the new domain.")],
    out: Annotated[Path, Option(metavar="DIR", help="New or empty directory for the dataset.")],
    count: Annotated[int, Option(metavar="N", help="Number of images to select.")] = 20,
    run: Annotated[
        Path | None, Option(help="Run directory. Default: the newest finished run.")
    ] = None,
    labels: Annotated[
        str, Option(metavar="FORMAT", help="yolo, coco, cvat or label-studio.")
    ] = "coco",
    scale: options.ScaleOption = None,
    device: options.DeviceOption = "auto",
    json: options.JsonOption = False,
) -> None:
    """Select the most informative images to label, and pre-label them with the run's detections."""
    from divalign_cli.api import pick as pick_api

    result = pick_api.pick(
        data, run, count=count, out=out, labels=labels, scale=scale, device=device
    )
    if json:
        print_json(result.to_json())
    else:
        print_text("".join(f"{name}\n" for name in result.picked))
    print_status(
        f"Wrote {len(result.picked):,} of {result.candidates:,} images to {result.folder}, "
        "model-labelled. Correct the labels, then fine-tune on them:\n"
        f"  {result.next_command}"
    )
