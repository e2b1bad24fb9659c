from pathlib import Path
from typing import Annotated

from typer import Argument, Option

from divalign_cli.cli import options
from divalign_cli.cli.console import print_status


def show_channels(
    images: Annotated[
        list[Path],
        Argument(metavar="IMAGE...", help="Input images, such as a source and a target image."),
    ],
    out: Annotated[Path, Option(metavar="PNG", help="Output image path.")] = Path("channels.png"),
    run: Annotated[
        Path | None, Option(help="Run directory. Default: the newest finished run.")
    ] = None,
    stride: Annotated[int | None, Option(help="Stride of the backbone stage. Default: 16.")] = None,
    channels: Annotated[int, Option(help="Number of channels to draw.")] = 5,
    device: options.DeviceOption = "auto",
    force: options.ForceOption = False,
) -> None:
    """Draw the backbone's most active channels as activation maps."""
    from divalign_cli.api.show_channels import show_channels

    show_channels(out, images, run, stride=stride, channels=channels, device=device, force=force)
    print_status(f"Wrote {out}")
