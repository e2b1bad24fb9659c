"""VisDrone detection labels: one text file per image, with eight numbers per object."""

from divalign_cli.datasets.formats.per_image_files import (
    PerImageLabelReader,
    find_label_directories,
)
from divalign_cli.datasets.parsing import (
    parse_boolean,
    parse_number,
    parse_numeric_rows,
    read_records,
)
from divalign_cli.datasets.unvalidated import DatasetBuilder, ReadContext, SplitReader

VISDRONE_CLASSES = (
    *("pedestrian", "people", "bicycle", "car", "van"),
    *("truck", "tricycle", "awning-tricycle", "bus", "motor"),
)
_IGNORED_REGION_ID, _OTHERS_ID = 0, 11  # the benchmark ignores detections on both
_COLUMN_NAMES = (
    "left",
    "top",
    "width",
    "height",
    "the flag",
    "the class",
    "truncation",
    "occlusion",
)


def find_splits(context: ReadContext) -> list[SplitReader]:
    listing = find_label_directories(context, "visdrone", ".txt", _matches_format)
    return PerImageLabelReader(
        context, listing, _parse_file, VISDRONE_CLASSES, box_format="sizes"
    ).find_splits()


def _matches_format(head: bytes) -> bool:
    rows = [row for row in parse_numeric_rows(head) if len(row) == len(_COLUMN_NAMES)]
    return any(row[4] in (0, 1) and row[5] in range(12) and {*row[6:]} <= {0, 1, 2} for row in rows)


def _parse_file(builder: DatasetBuilder, path: str) -> None:
    for line_number, fields in read_records(path):
        with builder.collect_parse_errors(f"{path}, line {line_number}"):
            if len(fields) != len(_COLUMN_NAMES):
                raise ValueError(
                    f"{len(fields)} values, but VisDrone requires {len(_COLUMN_NAMES)}"
                )
            x, y, width, height, _, class_id, *_ = map(
                parse_number, fields, _COLUMN_NAMES, strict=False
            )
            box = (x, y, x + width, y + height)
            if class_id in (_IGNORED_REGION_ID, _OTHERS_ID):
                builder.add_ignore_region(box)
            elif class_id in range(_OTHERS_ID):
                is_evaluated = parse_boolean(fields[4], "the flag")
                builder.add_box(
                    VISDRONE_CLASSES[int(class_id) - 1], box, difficult=not is_evaluated
                )
            else:
                raise ValueError(
                    f"the class is {class_id:g}, but VisDrone requires 0 to {_OTHERS_ID}"
                )
