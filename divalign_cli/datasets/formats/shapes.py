"""Convert the shapes of annotation tools (boxes, polygons, ellipses, masks) to objects."""

import logging
import math
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from divalign_cli.datasets.masks import Rle, encode_mask
from divalign_cli.datasets.unvalidated import DatasetBuilder, compute_enclosing_box
from divalign_cli.media.raw_image import MAX_PIXELS

_log = logging.getLogger(__name__)

_ELLIPSE_VERTEX_COUNT = 64


@dataclass(frozen=True)
class AnnotationShape:
    """One box, polygon or mask, as drawn in a labelling tool."""

    class_name: str
    box_xyxy: Sequence[float]
    polygon: Sequence[float] | None = None
    rle: Rle | None = None
    group_id: str = ""  # polygons with the same class and group id form one object
    crowd: bool = False
    difficult: bool = False


def add_shapes(builder: DatasetBuilder, shapes: Sequence[AnnotationShape]) -> None:
    """Add `shapes` to the current image, merging each group of polygons into one object."""
    shapes_by_object: dict[object, list[AnnotationShape]] = {}
    polygon_groups = {
        (shape.class_name, shape.group_id) for shape in shapes if shape.polygon and shape.group_id
    }
    for index, shape in enumerate(shapes):
        key = (shape.class_name, shape.group_id)
        shapes_by_object.setdefault(
            key if key in polygon_groups and not shape.rle else index, []
        ).append(shape)
    for first_shape, *other_shapes in shapes_by_object.values():
        corners = [value for shape in (first_shape, *other_shapes) for value in shape.box_xyxy]
        builder.add_box(
            first_shape.class_name,
            compute_enclosing_box(corners) if other_shapes else corners,
            crowd=first_shape.crowd,
            difficult=first_shape.difficult,
            mask=first_shape.rle
            or [shape.polygon for shape in (first_shape, *other_shapes) if shape.polygon],
        )


def make_ellipse_polygon(x: float, y: float, radius_x: float, radius_y: float) -> list[float]:
    angles = np.linspace(0, 2 * np.pi, _ELLIPSE_VERTEX_COUNT, endpoint=False)
    points = np.stack([x + radius_x * np.cos(angles), y + radius_y * np.sin(angles)], axis=1)
    return points.round(3).ravel().tolist()


def make_rectangle_polygon(x1: float, y1: float, x2: float, y2: float) -> list[float]:
    return [x1, y1, x2, y1, x2, y2, x1, y2]


def rotate_polygon(
    polygon: Sequence[float], degrees: float, pivot_xy: Sequence[float] = ()
) -> list[float]:
    """Rotate a flat [x, y, ...] polygon clockwise about `pivot_xy` (default: its box centre)."""
    pivot = (
        np.array(pivot_xy)
        if pivot_xy
        else np.reshape(compute_enclosing_box(polygon), (2, 2)).mean(axis=0)
    )
    cos, sin = math.cos(math.radians(degrees)), math.sin(math.radians(degrees))
    points = (np.reshape(polygon, (-1, 2)) - pivot) @ [[cos, sin], [-sin, cos]] + pivot
    return points.round(3).ravel().tolist()


def encode_mask_patch(
    patch: NDArray[np.bool_], left: int, top: int, size_hw: Sequence[float]
) -> Rle:
    """Paste `patch` at (`left`, `top`) into an empty mask of `size_hw` and return its RLE."""
    height, width = map(int, size_hw)
    if not (0 <= left < width and 0 <= top < height and height * width <= MAX_PIXELS):
        raise ValueError(f"a mask at ({left}, {top}) lies outside the {width}x{height} image")
    mask = np.zeros((height, width), np.bool_)
    window = mask[top : top + patch.shape[0], left : left + patch.shape[1]]
    window[:] = patch[: window.shape[0], : window.shape[1]]
    return encode_mask(mask)


def warn_skipped_shapes(source_path: str, counts_by_type: Counter[str]) -> None:
    if counts_by_type:
        summary = ", ".join(
            f"{count:,} {shape_type}" for shape_type, count in counts_by_type.most_common()
        )
        _log.warning("%s: skipped shapes that enclose no area: %s.", source_path, summary)
