from dataclasses import replace
from pathlib import Path
from typing import Annotated

from typer import Argument, Option

from divalign_cli.cli import options
from divalign_cli.cli.console import print_json, stdout_console

_SPLIT_PANEL = "Validation split"
_FILTER_PANEL = "Image filters"


def prepare_data(
    source: Annotated[
        str, Argument(help="Dataset directory or annotation file; SOURCE#val for one split.")
    ],
    out: Annotated[
        Path | None,
        Option(metavar="DIR", help="Default: a directory in $DIVALIGN_DATA, else ./data."),
    ] = None,
    benchmark: Annotated[
        str | None,
        Option(
            metavar="NAME",
            help="Apply a benchmark's published splits and classes: diverse-weather, voc-art, "
            "m5, foggy-cityscapes, sim10k or kitti.",
        ),
    ] = None,
    json: options.JsonOption = False,
    format: options.AnnotationFormatOption = None,
    skip_bad: options.SkipBadOption = False,
    rename: options.RenameClassesOption = None,
    drop: options.DropClassesOption = None,
    val_fraction: Annotated[
        float | None,
        Option(
            help="Fraction of the images to hold out, such as 0.2.", rich_help_panel=_SPLIT_PANEL
        ),
    ] = None,
    seed: Annotated[int, Option(help="Seed for the split.", rich_help_panel=_SPLIT_PANEL)] = 0,
    group_by: Annotated[
        str | None,
        Option(
            help="Keep each group in one split: `video`, `folder`, or a regular expression "
            "matched in file names.",
            rich_help_panel=_SPLIT_PANEL,
        ),
    ] = None,
    labelled_only: Annotated[
        bool,
        Option(
            "--labelled-only",
            help="Exclude images without a label file, which otherwise count as background.",
            rich_help_panel=_FILTER_PANEL,
        ),
    ] = False,
    weather: Annotated[
        list[str] | None,
        Option(help="BDD100K: clear, rainy, snowy... Repeatable.", rich_help_panel=_FILTER_PANEL),
    ] = None,
    time_of_day: Annotated[
        list[str] | None,
        Option(
            help="BDD100K: daytime, night or dawn/dusk. Repeatable.", rich_help_panel=_FILTER_PANEL
        ),
    ] = None,
    magnification: Annotated[
        str | None,
        Option(
            help="m5: 100x, 400x or 1000x. Default: the highest.", rich_help_panel=_FILTER_PANEL
        ),
    ] = None,
    fog: Annotated[
        str | None,
        Option(
            help="foggy-cityscapes: 0.005, 0.01, 0.02 (the default) or all.",
            rich_help_panel=_FILTER_PANEL,
        ),
    ] = None,
) -> None:
    """Validate a dataset and write it as COCO files, with a summary and contact sheets.

    Reads COCO, Pascal VOC, YOLO, KITTI, Cityscapes, BDD100K, CVAT, LabelMe, CSV, Label Studio,
    VIA, Create ML, Hugging Face's imagefolder, VisDrone, DOTA and image directories.
    """
    from divalign_cli.api import prepare_data as prepare_data_api
    from divalign_cli.reports.dataset_summary import build_split_summary_tables

    read_options = replace(
        options.build_read_options(format, skip_bad, rename, drop),
        labelled_only=labelled_only,
        weather=weather or (),
        time_of_day=time_of_day or (),
    )
    prepared = prepare_data_api.prepare_data(
        source,
        out=out,
        options=read_options,
        benchmark=benchmark,
        val_fraction=val_fraction,
        seed=seed,
        group_by=group_by,
        magnification=magnification,
        fog=fog,
    )
    if json:
        print_json(prepared.to_json())
        return
    stdout_console.print(f"Read {source} as {prepared.format}.\n", soft_wrap=True)
    stdout_console.print(build_split_summary_tables(prepared.splits, stdout_console.width))
    for split in prepared.splits:
        stdout_console.print(
            f"Wrote {prepared.file(split)} and {prepared.get_contact_sheet_path(split)}",
            soft_wrap=True,
        )
