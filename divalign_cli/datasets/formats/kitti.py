"""KITTI object labels: one text file per image, one line per object."""

import re

from divalign_cli.datasets.formats.per_image_files import (
    PerImageLabelReader,
    find_label_directories,
)
from divalign_cli.datasets.ignore_regions import DONT_CARE_CLASS
from divalign_cli.datasets.parsing import parse_number, read_records
from divalign_cli.datasets.unvalidated import DatasetBuilder, ReadContext, SplitReader

# A class name, then at least 14 numbers. Excludes calibration files, which have a colon after the
# name.
_SIGNATURE_PATTERN = re.compile(
    rb'(^|[\r\n])[ \t"]*[^\s\d#:"][^\s:;,]*([ \t;,"]+-?\d[-+\d.e]*){14}'
)
_COORDINATE_NAMES = ("left", "top", "right", "bottom")


def find_splits(context: ReadContext) -> list[SplitReader]:
    listing = find_label_directories(context, "kitti", ".txt", _SIGNATURE_PATTERN.search)
    return PerImageLabelReader(context, listing, parse_kitti_file).find_splits()


def parse_kitti_file(builder: DatasetBuilder, path: str) -> None:
    for line_number, fields in read_records(path):
        with builder.collect_parse_errors(f"{path}, line {line_number}"):
            if len(fields) not in (15, 16):  # the 16th is a score
                raise ValueError(f"{len(fields)} values, but KITTI requires 15")
            # Reject a two-word class name, which would shift the box columns.
            parse_number(fields[1], "the truncation")
            corners = [
                parse_number(*pair) for pair in zip(fields[4:8], _COORDINATE_NAMES, strict=True)
            ]
            if fields[0].casefold() == DONT_CARE_CLASS:
                builder.add_ignore_region(corners, fields[0])
            else:
                builder.add_box(fields[0], corners)
