"""DOTA: one text file per image; each line has four corners, a class name and a difficult flag."""

import re

from divalign_cli.datasets.formats.per_image_files import (
    PerImageLabelReader,
    find_label_directories,
)
from divalign_cli.datasets.parsing import (
    parse_boolean,
    parse_head_records,
    parse_number,
    read_records,
)
from divalign_cli.datasets.unvalidated import (
    DatasetBuilder,
    ReadContext,
    SplitReader,
    compute_enclosing_box,
)

_HEADER_PATTERN = re.compile(r"(imagesource|gsd|acquisition dates?)\s*:", re.IGNORECASE)
_OBJECT_PATTERN = re.compile(r"(-?[\d.,]+ ){8}[^-\d.\s]\S*( [^\d\s]\S*)*( \d)?")


def find_splits(context: ReadContext) -> list[SplitReader]:
    return PerImageLabelReader(
        context, find_label_directories(context, "dota", ".txt", _matches_format), _parse_file
    ).find_splits()


def _matches_format(head: bytes) -> bool:
    lines = map(" ".join, parse_head_records(head))
    return any(_HEADER_PATTERN.match(line) or _OBJECT_PATTERN.fullmatch(line) for line in lines)


def _parse_file(builder: DatasetBuilder, path: str) -> None:
    for line_number, fields in read_records(path):
        if _HEADER_PATTERN.match(" ".join(fields)):
            continue
        with builder.collect_parse_errors(f"{path}, line {line_number}"):
            name_words = fields[8:]
            difficult_flag = (
                name_words.pop() if len(name_words) > 1 and name_words[-1].isdecimal() else "0"
            )
            if not name_words or re.fullmatch(r"[-\d.,]+", name_words[0]):
                raise ValueError("a DOTA line requires eight numbers, a class name, then 0 or 1")
            corners = [parse_number(text, "a corner") for text in fields[:8]]
            # DOTA's tiling tool writes 2 for an object that is truncated by the tile border.
            difficult = difficult_flag == "2" or parse_boolean(difficult_flag, "the difficult flag")
            builder.add_box(
                " ".join(name_words),
                compute_enclosing_box(corners),
                difficult=difficult,
                mask=[corners],
            )
