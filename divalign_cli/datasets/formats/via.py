"""VGG Image Annotator (VIA) versions 1 and 2: JSON export, project file and CSV export."""

import csv
import logging
import math
import re
from collections import Counter
from functools import partial
from typing import Any

import msgspec

from divalign_cli.datasets.file_tree import get_suffix
from divalign_cli.datasets.formats import shapes
from divalign_cli.datasets.formats.per_split_files import (
    add_image_records,
    find_annotation_files,
    make_split_readers,
)
from divalign_cli.datasets.names import normalize_name
from divalign_cli.datasets.parsing import (
    MAX_DOM_FILE_BYTES,
    decode_json,
    iter_lines,
    read_file_head,
    read_json,
    read_text,
    validate_numbers,
)
from divalign_cli.datasets.unvalidated import (
    DatasetBuilder,
    ReadContext,
    SplitReader,
    UnvalidatedDataset,
    compute_enclosing_box,
)
from divalign_cli.errors import InputError

_log = logging.getLogger(__name__)

_PROJECT_PATTERN = re.compile(rb'"_via_(settings|img_metadata)"')
_EXPORT_PATTERN = re.compile(
    rb'(?=.*"filename"\s*:).*"regions"\s*:|.{0,200}region_shape_attr', re.DOTALL
)
_CLASS_KEYS = ("class", "label", "category", "species", "type", "kind", "object", "name")


class _Geometry(msgspec.Struct, gc=False):
    name: str
    x: float = math.nan
    y: float = math.nan
    width: float = math.nan
    height: float = math.nan
    cx: float = math.nan
    cy: float = math.nan
    r: float = math.nan
    rx: float = math.nan
    ry: float = math.nan
    theta: float = 0  # radians
    all_points_x: list[float] = []
    all_points_y: list[float] = []


class _Region(msgspec.Struct, gc=False):
    shape_attributes: _Geometry
    region_attributes: dict[str, Any] = {}


class _Image(msgspec.Struct, gc=False):
    filename: str
    regions: list[_Region] | dict[str, _Region]  # a dict with numeric keys in version 1


class _Project(msgspec.Struct):
    images: dict[str, _Image] = msgspec.field(name="_via_img_metadata")


def find_splits(context: ReadContext) -> list[SplitReader]:
    paths = find_annotation_files(
        context,
        "via",
        [".json"],
        lambda head: _PROJECT_PATTERN.search(head) or _EXPORT_PATTERN.match(head),
    )
    return make_split_readers(
        context,
        paths or find_annotation_files(context, "via", [".csv"], _EXPORT_PATTERN.match),
        _read_split,
    )


def _read_split(context: ReadContext, path: str) -> UnvalidatedDataset:
    images = _read_csv_regions(path) if get_suffix(path) == ".csv" else _read_json_regions(path)
    class_key = _infer_class_key(path, [region for _, regions in images for region in regions])
    builder, skipped_counts = DatasetBuilder(context.tree), Counter[str]()
    add_image_records(
        context, builder, path, images, partial(_add_boxes, class_key, skipped_counts)
    )
    shapes.warn_skipped_shapes(path, skipped_counts)
    return builder.build(box_format="sizes")


def _read_json_regions(path: str) -> list[tuple[str, list[_Region]]]:
    schema: Any = (
        _Project
        if _PROJECT_PATTERN.search(read_file_head(path))
        else dict[str, _Image] | list[_Image]
    )
    document = read_json(path, schema, MAX_DOM_FILE_BYTES)
    images = _to_list(document.images if isinstance(document, _Project) else document)
    return [(image.filename, _to_list(image.regions)) for image in images]


def _to_list(items: list[Any] | dict[str, Any]) -> list[Any]:
    return items if isinstance(items, list) else [*items.values()]


def _read_csv_regions(path: str) -> list[tuple[str, list[_Region]]]:
    images: dict[str, list[_Region]] = {}
    rows = csv.DictReader(iter_lines(read_text(path, MAX_DOM_FILE_BYTES).lstrip("#")), restval="")
    try:
        for row in rows:
            regions = images.setdefault(row["filename"], [])
            if (shape_json := row["region_shape_attributes"].strip()) not in ("", "{}"):
                attributes_json = row["region_attributes"] or "{}"
                text = (
                    f'{{"shape_attributes": {shape_json}, "region_attributes": {attributes_json}}}'
                )
                regions.append(decode_json(text.encode(), _Region, path, rows.line_num))
    except (csv.Error, KeyError) as error:
        raise InputError(
            f"{path}, line {rows.line_num}: not a valid VIA CSV ({error}). Export it as JSON."
        ) from None
    return [*images.items()]


def _infer_class_key(path: str, regions: list[_Region]) -> str | None:
    """Return the name of the attribute that stores the class, or None if there are no attributes.

    VIA has no class field, only user-defined region attributes.
    """
    keys = {
        key: None
        for region in regions
        for key, value in region.region_attributes.items()
        if value not in ("", {}, None)
    }
    if len(keys) < 2:
        if regions and not keys:
            _log.info('%s: the regions have no attributes, so each is an "object".', path)
        return next(iter(keys), None)
    for candidate in _CLASS_KEYS:
        if matching_keys := [key for key in keys if normalize_name(key) == candidate] or [
            key for key in keys if candidate in normalize_name(key) and candidate != "name"
        ]:
            _log.warning(
                '%s: of the attributes %s, using "%s" as the class. '
                'To use another, rename it to "class".',
                path,
                ", ".join(keys),
                matching_keys[0],
            )
            return matching_keys[0]
    raise InputError(
        f"{path}: the regions have the attributes {', '.join(keys)}. "
        'Rename the attribute that stores the class to "class".'
    )


def _add_boxes(
    class_key: str | None,
    skipped_counts: Counter[str],
    builder: DatasetBuilder,
    regions: list[_Region],
) -> None:
    for region in regions:
        shape, shape_type = region.shape_attributes, normalize_name(region.shape_attributes.name)
        if shape_type in ("point", "polyline"):
            skipped_counts[shape_type] += 1
            continue
        name = (
            "object"
            if class_key is None
            else _parse_class_name(region.region_attributes.get(class_key), class_key)
        )
        if shape_type == "rect":
            x, y, width, height = validate_numbers(
                (shape.x, shape.y, shape.width, shape.height), name
            )
            builder.add_box(name, (x, y, x + width, y + height))
            continue
        if shape_type == "polygon" and len(shape.all_points_x) == len(shape.all_points_y):
            points = zip(shape.all_points_x, shape.all_points_y, strict=True)
            polygon = [value for point in points for value in validate_numbers(point, name)]
        elif shape_type in ("circle", "ellipse"):
            radii = (shape.r, shape.r) if shape_type == "circle" else (shape.rx, shape.ry)
            *centre_and_radii, theta = validate_numbers(
                (shape.cx, shape.cy, *radii, shape.theta), name
            )
            polygon = shapes.rotate_polygon(
                shapes.make_ellipse_polygon(*centre_and_radii), math.degrees(theta)
            )
        else:
            raise ValueError(
                f'a "{shape_type}" of "{name}" is incomplete or of an unknown shape type'
            )
        builder.add_box(
            name, compute_enclosing_box(polygon), mask=[polygon] if len(polygon) >= 6 else None
        )


def _parse_class_name(value: Any, key: str) -> str:
    """Return the class name in `value`: text, an integer, or a single checked checkbox."""
    names = (
        [option for option, is_checked in value.items() if is_checked]
        if isinstance(value, dict)
        else [value]
    )
    if len(names) != 1 or not isinstance(names[0], str | int) or names[0] == "":
        raise ValueError(f'a region does not have exactly one value for "{key}"')
    return str(names[0])
