from pathlib import Path
from typing import Annotated

from typer import Argument, Option

from divalign_cli.cli import options
from divalign_cli.cli.console import print_json, print_status, stdout_console


def audit(
    data: Annotated[str, Argument(metavar="DATA", help="Images or video. Labels are ignored.")],
    run: Annotated[
        Path | None, Option(help="Run directory. Default: the newest finished run.")
    ] = None,
    out: Annotated[
        Path | None, Option(metavar="DIR", help="Default: a new directory under ./runs.")
    ] = None,
    sample: Annotated[int, Option(metavar="N", help="Maximum number of images to sample.")] = 300,
    scale: options.ScaleOption = None,
    device: options.DeviceOption = "auto",
    format: options.AnnotationFormatOption = None,
    json: options.JsonOption = False,
) -> None:
    """Measure the domain shift of unlabelled images, and estimate a run's accuracy on them."""
    from divalign_cli.api.audit import audit
    from divalign_cli.reports.audit import format_audit_summary

    result = audit(
        data,
        run=run,
        out=out,
        sample=sample,
        scale=scale,
        reading=options.build_read_options(format),
        device=device,
    )
    if json:
        print_json(result.to_json())
    else:
        stdout_console.print(format_audit_summary(result), soft_wrap=True)
    print_status(f"Wrote {result.page}")
