"""Label Studio JSON and JSON-MIN exports: a list of tasks, with coordinates in percent."""

import logging
import re
from collections import Counter
from dataclasses import replace
from functools import partial
from typing import Any

import msgspec
import numpy as np

from divalign_cli.datasets.formats import shapes
from divalign_cli.datasets.formats.per_split_files import (
    add_image_records,
    find_annotation_files,
    make_split_readers,
)
from divalign_cli.datasets.names import format_count
from divalign_cli.datasets.parsing import (
    MAX_DOM_FILE_BYTES,
    read_file_head,
    read_json,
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
from divalign_cli.media.images import IMAGE_SUFFIXES

_log = logging.getLogger(__name__)

_FULL_EXPORT_PATTERN = re.compile(rb'"(annotations|completions|predictions)"\s*:\s*\[')
_SIGNATURE_PATTERN = re.compile(
    rb'"(result|drafts|original_width|(rectangle|polygon|ellipse)labels)"\s*:'
)
_IMAGE_NAME_PATTERN = re.compile(
    rf"({'|'.join(map(re.escape, IMAGE_SUFFIXES))})(\?|$)", re.IGNORECASE
)


class _Value(msgspec.Struct, gc=False):
    x: float | None = None
    y: float | None = None
    width: float | None = None
    height: float | None = None
    radius_x: float | None = msgspec.field(default=None, name="radiusX")
    radius_y: float | None = msgspec.field(default=None, name="radiusY")
    rotation: float | None = None
    points: list[tuple[float, float]] | None = None
    rectanglelabels: list[str] | None = None
    polygonlabels: list[str] | None = None
    ellipselabels: list[str] | None = None
    labels: list[str] | None = None
    format: str | None = None  # "rle" for a brush mask
    sequence: msgspec.Raw = msgspec.Raw()  # a video track
    original_width: float | None = None  # JSON-MIN stores the image size here
    original_height: float | None = None

    @property
    def class_names(self) -> list[str]:
        return self.rectanglelabels or self.polygonlabels or self.ellipselabels or self.labels or []


class _Result(msgspec.Struct, gc=False):
    id: str | int | None = None
    value: _Value | None = None  # None for a relation
    original_width: float | None = None
    original_height: float | None = None


class _Annotation(msgspec.Struct, gc=False):
    result: list[_Result] | None = None
    was_cancelled: bool | None = False
    ground_truth: bool | None = False
    updated_at: str | None = None


class _Task(msgspec.Struct, gc=False):
    data: dict[str, Any]
    annotations: list[_Annotation] | None = None
    completions: list[_Annotation] | None = None  # the key for annotations before version 1.0
    predictions: list[_Annotation | int] | None = None


def find_splits(context: ReadContext) -> list[SplitReader]:
    return make_split_readers(
        context,
        find_annotation_files(context, "label-studio", [".json"], _matches_format),
        _read_split,
    )


def _matches_format(head: bytes) -> bool:
    return head.lstrip().startswith(b"[") and bool(_SIGNATURE_PATTERN.search(head))


def _read_split(context: ReadContext, path: str) -> UnvalidatedDataset:
    if _FULL_EXPORT_PATTERN.search(read_file_head(path)):
        tasks = read_json(path, list[_Task], MAX_DOM_FILE_BYTES)
    else:
        tasks = [
            _convert_json_min_row(path, row)
            for row in read_json(path, list[dict[str, Any]], MAX_DOM_FILE_BYTES)
        ]
    annotations_by_image: dict[str, list[_Annotation]] = {}
    for task in tasks:
        completed = [
            annotation
            for annotation in task.annotations or task.completions or ()
            if not annotation.was_cancelled
        ]
        annotations_by_image.setdefault(_find_image_name(task.data), []).extend(completed)
    has_only_predictions = not any(annotations_by_image.values()) and any(
        task.predictions for task in tasks
    )
    if has_only_predictions:
        for task in tasks:
            predictions = [
                entry for entry in task.predictions or () if isinstance(entry, _Annotation)
            ]
            annotations_by_image[_find_image_name(task.data)] += predictions
    for message, image_names in (
        (
            "skipped %s without annotations",
            [name for name, annotations in annotations_by_image.items() if not annotations],
        ),
        (
            "used the ground truth annotation, else the latest, on %s with several annotations",
            [name for name, annotations in annotations_by_image.items() if len(annotations) > 1],
        ),
    ):
        if image_names and context.read_labels:
            _log.warning(
                "%s: %s (first: %s).",
                path,
                message % format_count(len(image_names), "image"),
                image_names[0],
            )
    image_records = [
        (name, max(reversed(annotations), key=_get_priority, default=_Annotation()))
        for name, annotations in annotations_by_image.items()
        if annotations or not context.read_labels
    ]
    builder, skipped_counts = DatasetBuilder(context.tree), Counter[str]()
    add_image_records(context, builder, path, image_records, partial(_add_boxes, skipped_counts))
    shapes.warn_skipped_shapes(path, skipped_counts)
    return replace(
        builder.build(has_normalized_coordinates=True, box_format="sizes"),
        is_marked_as_predicted=context.read_labels and has_only_predictions,
    )


def _get_priority(annotation: _Annotation) -> tuple[bool, str]:
    return bool(annotation.ground_truth), annotation.updated_at or ""


def _find_image_name(data: dict[str, Any]) -> str:
    """Return the first image file name among a task's `data` values; the key varies by project."""
    texts = [value for value in (data.get("image"), *data.values()) if isinstance(value, str)]
    return next(filter(_IMAGE_NAME_PATTERN.search, texts), str(data.get("image") or ""))


def _convert_json_min_row(path: str, row: dict[str, Any]) -> _Task:
    """Convert a JSON-MIN row (one annotation, with shapes keyed by tool name) to a task."""
    entries = [entry for cell in row.values() if isinstance(cell, list) for entry in cell]
    try:
        values = [
            msgspec.convert(entry, _Value, strict=False)
            for entry in entries
            if isinstance(entry, dict)
            and not entry.keys().isdisjoint(("x", "points", "rle", "sequence"))
        ]
    except (msgspec.ValidationError, TypeError) as error:
        raise InputError(f"{path}, task {row.get('id')}: {error}. Export it as JSON.") from None
    results = [
        _Result(None, value, value.original_width, value.original_height) for value in values
    ]
    annotation = _Annotation(results, updated_at=str(row.get("updated_at", "")))
    return _Task(row, [annotation] if results or row.get("annotation_id") else [])


def _add_boxes(
    skipped_counts: Counter[str], builder: DatasetBuilder, annotation: _Annotation
) -> None:
    # A shape's class, text and choices may be separate results that repeat its id and geometry.
    regions: dict[object, list[tuple[_Result, _Value]]] = {}
    for index, result in enumerate(annotation.result or ()):
        if result.value:
            regions.setdefault(result.id or (index,), []).append((result, result.value))
    for members in regions.values():
        labelled_members = [member for member in members if member[1].class_names]
        for result, value in labelled_members or members[:1]:
            size_wh = validate_numbers(
                (result.original_width or 0, result.original_height or 0), "the size"
            )
            if all(size_wh):
                builder.set_image_size(*size_wh[::-1])
            if coordinates := _parse_coordinates(value, size_wh):
                if not value.class_names:
                    raise ValueError("a shape has no label")
                for name in value.class_names:
                    mask = [coordinates] if len(coordinates) > 4 else None
                    builder.add_box(
                        name,
                        coordinates if not mask else compute_enclosing_box(coordinates),
                        mask=mask,
                    )
            elif value.x is not None:
                skipped_counts["point"] += 1


def _parse_coordinates(value: _Value, size_wh: tuple[float, ...]) -> list[float] | None:
    """Return normalized xyxy for an axis-aligned box, else a flat polygon; None if no area."""
    if value.format or value.sequence:
        raise ValueError("brush masks and video tracks are unsupported. Export the project as COCO")
    if value.points:
        return [
            number / 100
            for point in value.points
            for number in validate_numbers(point, "a polygon")
        ]
    is_box = value.radius_x is None and value.radius_y is None
    if is_box and value.height is None and not (value.rectanglelabels or value.ellipselabels):
        return None  # a keypoint has only a width, and a choice has no geometry
    extents = (value.width, value.height) if is_box else (value.radius_x, value.radius_y)
    numbers = [np.nan if number is None else number for number in (value.x, value.y, *extents)]
    x, y, extent_x, extent_y, degrees = validate_numbers(
        (*numbers, value.rotation or 0), "".join(value.class_names) or "a box"
    )
    if is_box and not degrees:
        return [x / 100, y / 100, (x + extent_x) / 100, (y + extent_y) / 100]
    if degrees and not all(size_wh):
        raise ValueError('a rotated shape has no "original_width" and "original_height"')
    # Rotation is in pixel space: about a rectangle's first corner, or an ellipse's centre.
    scale = np.array(size_wh if all(size_wh) else (1000, 1000))
    x, y, extent_x, extent_y = (
        np.array([x, y, extent_x, extent_y]) * np.tile(scale, 2) / 100
    ).tolist()
    polygon = (
        shapes.make_rectangle_polygon(x, y, x + extent_x, y + extent_y)
        if is_box
        else shapes.make_ellipse_polygon(x, y, extent_x, extent_y)
    )
    vertices = np.reshape(shapes.rotate_polygon(polygon, degrees, (x, y)), (-1, 2))
    return (vertices / scale).ravel().tolist()
