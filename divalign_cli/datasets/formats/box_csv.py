"""CSV with one row per box: spreadsheets, and TensorFlow, RetinaNet and Open Images layouts."""

import csv
import logging
import os
import re
from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import partial

import numpy as np

from divalign_cli.datasets.file_tree import filter_by_suffix, iter_listing_paths
from divalign_cli.datasets.formats.csv_schema import (
    AmbiguousNumberError,
    CsvSchema,
    find_class_name_column,
    infer_csv_schema,
    infer_thousands_separator,
    parse_cell_number,
)
from divalign_cli.datasets.formats.per_split_files import (
    find_annotation_files,
    infer_split_from_path,
    locate_images,
)
from divalign_cli.datasets.names import BACKGROUND_CLASS_NAMES, infer_split_type
from divalign_cli.datasets.parsing import (
    MAX_FILE_BYTES,
    parse_boolean,
    read_file_head,
    read_lines,
    read_text,
)
from divalign_cli.datasets.unvalidated import (
    BoxFormat,
    DatasetBuilder,
    ReadContext,
    SplitReader,
    UnvalidatedDataset,
    ValidationProblem,
    compute_enclosing_box,
)
from divalign_cli.errors import InputError

_log = logging.getLogger(__name__)

_MISSING_VALUES = ("", "nan", "na", "n/a", "null", "none")
_MAX_TEXT_FILES = 10
_BOX_FORMAT_BY_LAYOUT: dict[str, BoxFormat] = {
    "sizes": "sizes",
    "bbox": "sizes",
    "centre": "centre",
}
_LAYOUT_DESCRIPTIONS = {
    "sizes": "the top left corner, the width and the height",
    "bbox": "[x, y, width, height], as in COCO",
}


def find_splits(context: ReadContext) -> list[SplitReader]:
    readers = []
    # Spreadsheets export TSV as .txt, but a source with many .txt files has one per image.
    has_few_text_files = (
        sum(map(len, context.tree.list_source_files(".txt").values())) <= _MAX_TEXT_FILES
    )
    paths = find_annotation_files(context, "csv", [".csv", ".tsv"], _infer_schema_from_head)
    for path in paths or find_annotation_files(
        context, "csv", [".txt"] if has_few_text_files else [], _infer_schema_from_head
    ):
        default_split = infer_split_from_path(context, path) or "all"
        split_names = [""]
        if (
            schema := _infer_schema_from_head(read_file_head(path))
        ) and "split" in schema.column_indices:
            schema, text = _load_schema_and_text(path)
            split_names = list(
                {
                    _get_split_name(schema, cells): None
                    for _, cells in _iter_padded_rows(path, schema, text)
                }
            )
        readers += [
            SplitReader(
                split_name or default_split, path, partial(_read_split, context, path, split_name)
            )
            for split_name in split_names
        ]
    return readers


def _infer_schema_from_head(head: bytes) -> CsvSchema | None:
    return infer_csv_schema(head.decode(errors="replace"))


def _load_schema_and_text(path: str) -> tuple[CsvSchema, str]:
    text = read_text(path, MAX_FILE_BYTES)
    if (schema := infer_csv_schema(text[: 1 << 20])) is None:
        raise InputError(
            f"{path}: found no header with image and box columns. Name the columns as in: "
            "filename, class, xmin, ymin, xmax, ymax."
        )
    return schema, text


def _iter_padded_rows(path: str, schema: CsvSchema, text: str) -> Iterator[tuple[int, list[str]]]:
    """Yield the line number and cells of each data row, padded to the number of columns."""
    line_number = schema.skipped_row_count
    column_count = len(schema.header) or len(schema.column_indices)
    try:
        for line_number, cells in schema.iter_rows(text):
            yield line_number, cells + [""] * (column_count - len(cells))
    except csv.Error as error:
        raise InputError(
            f"{path}, after line {line_number}: a quote is misplaced ({error})."
        ) from None


def _get_split_name(schema: CsvSchema, cells: Sequence[str]) -> str:
    """Return the split name in a row's split column, or "" if it has none."""
    text = cells[schema.column_indices["split"]] if "split" in schema.column_indices else ""
    if text.lower() == "unassigned":  # AutoML's value for a row without a split
        return ""
    return infer_split_type(text) or re.sub(r"\W+", "-", text).strip("-")


def _read_split(context: ReadContext, path: str, split_name: str) -> UnvalidatedDataset:
    schema, text = _load_schema_and_text(path)
    _check_columns(path, schema)
    schema = replace(schema, thousands_separator=_resolve_thousands_separator(path, schema, text))
    all_rows = (row for _, row in _iter_padded_rows(path, schema, text))
    if (
        "class" in schema.column_indices
        and (name_column := find_class_name_column(schema, all_rows)) is not None
    ):
        _log.info(
            '%s: read the class names from the column "%s".', path, schema.header[name_column]
        )
        schema = replace(schema, column_indices=schema.column_indices | {"class": name_column})
    columns = schema.column_indices
    column_count = len(schema.header) or len(columns)
    class_names = _read_class_descriptions(context) if "/m/" in text[: 1 << 16] else {}
    builder = DatasetBuilder(context.tree)

    def iter_split_rows() -> Iterator[tuple[int, list[str]]]:
        return (
            row
            for row in _iter_padded_rows(path, schema, text)
            if _get_split_name(schema, row[1]) == split_name
        )

    names = list(
        {name: None for _, cells in iter_split_rows() if (name := cells[columns["image"]])}
    )
    path_by_name = dict(zip(names, locate_images(context, path, names, split_name), strict=True))
    # Keyed by resolved path, because rows may spell the same image name differently.
    index_by_path: dict[str, int] = {}
    for line_number, cells in iter_split_rows():
        if (image_path := path_by_name.get(cells[columns["image"]])) is None:
            builder.problems.append(
                ValidationProblem(f"{path}, line {line_number}: the image name is missing.")
            )
            continue
        if image_path not in index_by_path:
            index_by_path[image_path] = len(index_by_path)
            builder.add_image(
                image_path, path, cells[columns["video"]] if "video" in columns else ""
            )
        builder.current_image_index = index_by_path[image_path]
        try:
            if any(cells[column_count:]):
                raise ValueError(
                    f"{len(cells)} values for {column_count} columns. "
                    f'Quote any value that contains "{schema.delimiter}"'
                )
            _add_row(builder, schema, cells, class_names)
        except ValueError as error:
            builder.add_problem(f"{path}, line {line_number}: {error}.")
    unvalidated = builder.build(box_format=_BOX_FORMAT_BY_LAYOUT.get(schema.box_layout, "corners"))
    boxes = unvalidated.dataset.boxes_xyxy
    # Normalized boxes may extend past the image, but never to twice its size.
    if len(boxes) and np.median(boxes) <= 1 and np.abs(boxes[:, 2:] - boxes[:, :2]).max() <= 2:
        _log.info(
            "%s: read the boxes as normalized coordinates (fractions of the image size).", path
        )
        return replace(unvalidated, has_normalized_coordinates=True)
    return unvalidated


def _check_columns(path: str, schema: CsvSchema) -> None:
    if "class" not in schema.column_indices:
        used_indices = set(schema.column_indices.values())
        if unused_headings := [
            name for index, name in enumerate(schema.header) if name and index not in used_indices
        ]:
            raise InputError(
                f'{path}: no column is called "class" or "label". Rename the class column '
                f"(one of: {', '.join(unused_headings)}), or add one."
            )
        _log.info('%s has no class column, so every box is an "object".', path)
    if "angle" in schema.column_indices and schema.box_layout != "polygon":
        _log.warning(
            '%s: the column "%s" is ignored. For rotated boxes, provide the four corners '
            "instead, in columns x1, y1 to x4, y4.",
            path,
            schema.header[schema.column_indices["angle"]],
        )
    if schema.header and schema.box_layout in _LAYOUT_DESCRIPTIONS:
        names = ", ".join(schema.header[column] for column in schema.box_column_indices)
        _log.info("%s: read %s as %s.", path, names, _LAYOUT_DESCRIPTIONS[schema.box_layout])


def _resolve_thousands_separator(path: str, schema: CsvSchema, text: str) -> str:
    columns = schema.box_column_indices
    values = (
        cells[column] for _, cells in _iter_padded_rows(path, schema, text) for column in columns
    )
    try:
        return infer_thousands_separator(values, schema.delimiter)
    except AmbiguousNumberError as error:
        value = str(error)
        line_number = next(
            line_number
            for line_number, cells in _iter_padded_rows(path, schema, text)
            if value in cells
        )
        raise InputError(
            f'{path}, line {line_number}: "{value}" could be {value[:-4]}{value[-3:]} or about '
            f"{value[:-4]}. Save the table without thousands separators, or with two decimals."
        ) from None


def _add_row(
    builder: DatasetBuilder, schema: CsvSchema, cells: Sequence[str], class_names: dict[str, str]
) -> None:
    row = {role: cells[column] for role, column in schema.column_indices.items()}
    box_cells = [cells[column] for column in schema.box_column_indices]
    if all(text.lower() in _MISSING_VALUES for text in box_cells):
        if row.get("class", "").lower() not in (*_MISSING_VALUES, *BACKGROUND_CLASS_NAMES):
            raise ValueError(f'"{row["class"]}" has no box')
        return  # an image without objects
    if schema.box_layout == "bbox":
        box_cells = re.split(r"[\s,;]+", box_cells[0].strip("[]() "))
        if len(box_cells) != 4:
            raise ValueError("bbox does not contain four numbers")
    values = [
        parse_cell_number(text, "a coordinate", schema.thousands_separator)
        * schema.coordinate_scale
        for text in box_cells
    ]
    x, y, right, bottom = (
        compute_enclosing_box(values) if schema.box_layout == "polygon" else values
    )
    if schema.box_layout == "centre":
        x, y = x - right / 2, y - bottom / 2
    if schema.box_layout in _BOX_FORMAT_BY_LAYOUT:
        right, bottom = x + right, y + bottom
    if row.get("image_height") and row.get("image_width"):
        height, width = (
            parse_cell_number(row[f"image_{side}"], side, schema.thousands_separator)
            for side in ("height", "width")
        )
        # In some tables, width and height are the size of the box, not of the image.
        if max(abs(bottom - y - height), abs(right - x - width)) > 1:
            builder.set_image_size(height, width)
    name = row.get("class", "object")
    builder.add_box(
        class_names.get(name, name),
        (x, y, right, bottom),
        crowd=parse_boolean(row.get("crowd"), "the crowd flag"),
        difficult=parse_boolean(row.get("difficult"), "difficult"),
    )


def _read_class_descriptions(context: ReadContext) -> dict[str, str]:
    """Map Open Images label codes such as /m/0k4j to their display names."""
    for path in iter_listing_paths(filter_by_suffix(context.tree.listing, [".csv"])):
        if re.search(r"class-descriptions|^classes\.", os.path.basename(path)):
            pairs = (line.partition(",") for _, line in read_lines(path))
            return {code: name.strip('"') for code, _, name in pairs}
    _log.warning("Found no class-descriptions CSV, so the classes keep Open Images' codes.")
    return {}
