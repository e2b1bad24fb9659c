"""Infer the schema of a CSV file of boxes: its delimiter, header row and column roles."""

import csv
import re
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import islice
from typing import Any, Literal

from divalign_cli.datasets.file_tree import get_suffix
from divalign_cli.datasets.names import normalize_name
from divalign_cli.datasets.parsing import iter_lines, parse_number
from divalign_cli.media.images import IMAGE_SUFFIXES

BoxLayout = Literal["polygon", "corners", "centre", "sizes", "bbox"]

_DELIMITERS = ",;\t|"
_TOTAL_ROW_LABELS = ("total", "totals", "sum", "grand total")
_MAX_HEADER_SEARCH_ROWS = 50

# Accepted headings for each role, in lower case without punctuation, in priority order.
_HEADINGS_BY_ROLE = {
    "image": "filename imagepath filepath imgpath imagefile imagename imgname image img path file "
    "imageid imgid frame imageurl url photo picture fname",
    "class": "classname labelname categoryname class label category labels classes species object "
    "type name classid labelid categoryid",
    "x1": "xmin x1 left minx xtl bboxxmin bboxx1 bboxleft bboxx x0 x",
    "y1": "ymin y1 top miny ytl bboxymin bboxy1 bboxtop bboxy y0 y",
    "x2": "xmax x2 right maxx xbr bboxxmax bboxx2",
    "y2": "ymax y2 bottom maxy ybr bboxymax bboxy2",
    **{role: role for role in ("x3", "y3", "x4", "y4")},
    "cx": "xcenter xcentre centerx centrex cx xc",
    "cy": "ycenter ycentre centery centrey cy yc",
    "image_width": "imagewidth imgwidth imgw",
    "image_height": "imageheight imgheight imgh",
    "w": "bboxwidth boxwidth bboxw w width",
    "h": "bboxheight boxheight bboxh h height",
    "bbox": "bbox",
    "crowd": "iscrowd crowd isgroupof",
    "difficult": "difficult",
    "angle": "rotation angle theta",
    "split": "split subset set",
    "video": "videoid videoname video clipid clipname clip sequenceid sequence group",
}
_ROLES_BY_LAYOUT: dict[BoxLayout, tuple[str, ...]] = {
    "polygon": ("x1", "y1", "x2", "y2", "x3", "y3", "x4", "y4"),
    "corners": ("x1", "y1", "x2", "y2"),
    "centre": ("cx", "cy", "w", "h"),
    "sizes": ("x1", "y1", "w", "h"),
    "bbox": ("bbox",),
}
# (cell type pattern, column roles, box layout) of files without a header. Cell types: i = image
# name, n = number, t = text, e = empty.
_HEADERLESS_LAYOUTS: tuple[tuple[str, str, BoxLayout], ...] = (
    ("innnnt", "image x1 y1 x2 y2 class", "corners"),  # keras-retinanet
    ("[tn]nnnninn", "class x1 y1 w h image image_width image_height", "sizes"),  # makesense.ai
    ("inntnnnn", "image image_width image_height class x1 y1 x2 y2", "corners"),  # TensorFlow
    ("[te]itnneennee", "split image class x1 y1 a b x2 y2 c d", "corners"),  # Google's AutoML
    ("[te]itn{8}", "split image class x1 y1 x2 y2 x3 y3 x4 y4", "polygon"),
)
_NUMBER_PATTERN = re.compile(r"-?[\d.,]+(e[-+]?\d+)?", re.IGNORECASE)
_THOUSANDS_PATTERN = re.compile(r"(-?[1-9]\d{0,2}([\s'.,])\d{3})(?!\2)([.,]\d+)?")
_AMBIGUOUS_NUMBER_PATTERN = re.compile(r"-?[1-9]\d{0,2}[.,]\d{3}")


@dataclass(frozen=True)
class CsvSchema:
    """The layout of a CSV file of boxes: its delimiter, header and the role of each column."""

    delimiter: str
    header: Sequence[str]  # empty if the file has no header
    skipped_row_count: int
    column_indices: dict[str, int]
    box_layout: BoxLayout
    thousands_separator: str = ""

    @property
    def box_column_indices(self) -> list[int]:
        return [self.column_indices[role] for role in _ROLES_BY_LAYOUT[self.box_layout]]

    @cached_property
    def coordinate_scale(self) -> float:
        """The factor applied to coordinates: 0.01 if all box headings contain "%", otherwise 1."""
        names = [self.header[column] for column in self.box_column_indices] if self.header else [""]
        return 0.01 if all("%" in name for name in names) else 1

    def iter_rows(self, text: str) -> Iterator[tuple[int, list[str]]]:
        """Yield the line number and stripped cells of each data row in `text`."""
        reader = _make_csv_reader(text, self.delimiter, strict=True)
        for row in islice(reader, self.skipped_row_count, None):
            cells = [cell.strip() for cell in row]
            if any(cells) and not self._is_non_data_row(cells):
                yield reader.line_num, cells

    def _is_non_data_row(self, cells: Sequence[str]) -> bool:
        """Return whether the row is a comment, a repeated header, or a row of units or totals."""
        image_cell = "".join(cells[self.column_indices["image"] :][:1])
        if cells[0].startswith("# ") or cells == self.header:
            return True
        if image_cell:
            return image_cell.lower().rstrip(":") in _TOTAL_ROW_LABELS
        return cells[0].lower().rstrip(":") in _TOTAL_ROW_LABELS or not re.search(
            r"\d", "".join(cells)
        )


def infer_csv_schema(text: str) -> CsvSchema | None:
    """Return the schema of a box table that starts in the first rows of `text`, or None."""
    for delimiter in _DELIMITERS:
        try:
            rows = list(
                islice(_make_csv_reader(text, delimiter, strict=False), _MAX_HEADER_SEARCH_ROWS)
            )
        except csv.Error:
            continue
        for row_index, row in enumerate(rows):
            cells = [cell.strip() for cell in row]
            if headerless_match := _match_headerless_layout(cells):
                image_column = headerless_match[0]["image"]
                data_row_indices = (
                    index
                    for index, candidate_row in enumerate(rows)
                    if _is_image_name("".join(candidate_row[image_column:][:1]))
                )
                return CsvSchema(delimiter, [], next(data_row_indices), *headerless_match)
            if header_match := _match_header(cells):
                return CsvSchema(delimiter, cells, row_index + 1, *header_match)
    return None


def _make_csv_reader(text: str, delimiter: str, *, strict: bool) -> Any:
    return csv.reader(iter_lines(text), delimiter=delimiter, skipinitialspace=True, strict=strict)


def _is_image_name(cell: str) -> bool:
    return get_suffix(cell.strip()) in IMAGE_SUFFIXES


def _match_headerless_layout(cells: Sequence[str]) -> tuple[dict[str, int], BoxLayout] | None:
    """Return the column indices and box layout if `cells` match a known headerless layout."""
    cell_types = "".join(
        "i"
        if _is_image_name(cell)
        else "n"
        if _NUMBER_PATTERN.fullmatch(cell)
        else "t"
        if cell
        else "e"
        for cell in cells
    )
    for pattern, roles, layout in _HEADERLESS_LAYOUTS:
        if re.fullmatch(pattern + "e*", cell_types):
            return {role: column for column, role in enumerate(roles.split())}, layout
    return None


def _match_header(header: Sequence[str]) -> tuple[dict[str, int], BoxLayout] | None:
    """Return the column indices and box layout if `header` has image and box columns."""
    unassigned: dict[str, int] = {}
    for index, cell in enumerate(header):
        unassigned.setdefault(_normalize_heading(cell), index)
    if {"x0", "y0", "x1", "y1"} <= unassigned.keys() and "x2" not in unassigned:
        unassigned["x2"], unassigned["y2"] = unassigned.pop("x1"), unassigned.pop("y1")
    columns = {}
    for role, names in _HEADINGS_BY_ROLE.items():
        if name := next((name for name in names.split() if name in unassigned), None):
            columns[role] = unassigned.pop(name)
    if "image" not in columns and "name" in unassigned:  # another column is the class column
        columns["image"] = unassigned["name"]
    layout = next(
        (key for key, roles in _ROLES_BY_LAYOUT.items() if columns.keys() >= set(roles)), None
    )
    if layout is None or "image" not in columns:
        return None
    # If the box layout does not use "width" and "height", they are the image size.
    for side, role in (("width", "w"), ("height", "h")):
        is_unused = role in columns and role not in _ROLES_BY_LAYOUT[layout]
        if side in unassigned or (is_unused and normalize_name(header[columns[role]]) == side):
            columns.setdefault(f"image_{side}", unassigned.get(side, columns[role]))
    return columns, layout


def find_class_name_column(schema: CsvSchema, rows: Iterable[Sequence[str]]) -> int | None:
    """Return the index of a column of names that map one-to-one to a numeric class column.

    Returns None if the class column is not numeric or no such column exists.
    """
    class_headings = _HEADINGS_BY_ROLE["class"].split()
    candidate_columns = [
        column
        for column, heading in enumerate(schema.header)
        if column not in schema.column_indices.values()
        and _normalize_heading(heading) in class_headings
    ]
    pairs: dict[int, set[tuple[str, str]]] = {column: set() for column in candidate_columns}
    for cells in rows if candidate_columns else ():
        if class_id := cells[schema.column_indices["class"]]:
            if not _NUMBER_PATTERN.fullmatch(class_id):
                return None
            for column in candidate_columns:
                pairs[column].add((class_id, cells[column]))
    for column in sorted(
        candidate_columns,
        key=lambda column: _normalize_heading(schema.header[column]) in ("type", "object"),
    ):
        class_ids, names = (
            {value for value, _ in pairs[column]},
            {value for _, value in pairs[column]},
        )
        are_names = all(
            value and not _NUMBER_PATTERN.fullmatch(value) and not _is_image_name(value)
            for value in names
        )
        if names and are_names and len(class_ids) == len(names) == len(pairs[column]):
            return column
    return None


def _normalize_heading(heading: str) -> str:
    return re.sub(r"[\W_]|\(.*\)|\[.*\]", "", normalize_name(heading))


def parse_cell_number(text: str, field_name: str, thousands_separator: str = "") -> float:
    """Like `parse_number`, but allow spaces, apostrophes or `thousands_separator` in thousands."""
    match = _THOUSANDS_PATTERN.fullmatch(text)
    if match and (match[2] == thousands_separator or match[2] not in ".," or match[3]):
        text = match[1].replace(match[2], "") + (match[3] or "")
    return parse_number(text, field_name)


class AmbiguousNumberError(Exception):
    """Raised for a value such as "1,234" if no other cell distinguishes 1.234 from 1234."""


def infer_thousands_separator(cells: Iterable[str], delimiter: str) -> str:
    """Return "," or "." if `cells` show that it is the thousands separator, otherwise ""."""
    ambiguous_cell_by_mark: dict[str, str] = {}
    decimal_marks = set()
    has_integers = False
    for text in cells:
        if _AMBIGUOUS_NUMBER_PATTERN.fullmatch(text):
            ambiguous_cell_by_mark.setdefault(text[-4], text)
        elif match := re.search(r"[.,](?=\d*$)", text):
            decimal_marks.add(match[0])
        elif text.isdecimal():
            if len(text) > 3:
                return ""
            has_integers = True
    for candidate_mark, value in ambiguous_cell_by_mark.items():
        if candidate_mark in decimal_marks:
            continue
        if decimal_marks:
            return candidate_mark
        if has_integers and (candidate_mark == "," or delimiter == ";"):
            raise AmbiguousNumberError(value)
    return ""
