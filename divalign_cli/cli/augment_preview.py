from pathlib import Path
from typing import Annotated

from typer import Argument, Option

from divalign_cli.cli import options
from divalign_cli.cli.console import print_status


def preview_augmentations(
    image: Annotated[
        Path | None, Argument(metavar="[IMAGE]", help="Input image. Default: a synthetic street.")
    ] = None,
    out: Annotated[Path, Option(metavar="PNG", help="Output image path.")] = Path(
        "augment-preview.png"
    ),
    corruption: Annotated[
        list[str] | None, Option(metavar="NAME", help="A corruption or a group. Default: all.")
    ] = None,
    severity: Annotated[
        list[int] | None, Option(metavar="N", help="1 to 5. Default: 3, or all with --corruption.")
    ] = None,
    preset: options.PresetOption = None,
    train: options.TrainDataOption = None,
    set_: options.OverridesOption = None,
    seed: Annotated[int, Option(help="Seed for the noise and for sampling the images.")] = 0,
    force: options.ForceOption = False,
) -> None:
    """Draw the corruptions on an image, or the view pairs that a preset trains on."""
    from divalign_cli.api import augment_preview as augment_preview_api

    output_path = augment_preview_api.augment_preview(
        image,
        out,
        corruptions=corruption or (),
        severities=severity or (),
        preset=preset,
        train=train,
        overrides=options.parse_overrides(set_),
        seed=seed,
        force=force,
    )
    print_status(f"Wrote {output_path}")
