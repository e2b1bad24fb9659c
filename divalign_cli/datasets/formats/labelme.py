"""LabelMe JSON: one file per image."""

import base64
import hashlib
import io
import logging
import math
import os
import re
from collections import Counter
from dataclasses import replace
from functools import partial

import msgspec
import numpy as np

from divalign_cli.datasets.dataset import to_string_array
from divalign_cli.datasets.file_tree import get_stem, iter_listing_paths
from divalign_cli.datasets.formats import shapes
from divalign_cli.datasets.formats.per_image_files import (
    PerImageLabelReader,
    find_label_directories,
)
from divalign_cli.datasets.formats.shapes import AnnotationShape
from divalign_cli.datasets.image_info import get_image_paths
from divalign_cli.datasets.names import format_count, normalize_name
from divalign_cli.datasets.parsing import (
    MAX_SMALL_FILE_BYTES,
    is_valid_number,
    read_file_head,
    read_json,
)
from divalign_cli.datasets.unvalidated import (
    DatasetBuilder,
    ReadContext,
    SplitReader,
    UnvalidatedDataset,
    compute_enclosing_box,
)
from divalign_cli.errors import InputError
from divalign_cli.media.images import open_image
from divalign_cli.runtime.files import (
    create_private_directory,
    get_cache_directory,
    write_atomically,
)

_log = logging.getLogger(__name__)

_SIGNATURE_PATTERN = re.compile(rb'"shapes"\s*:\s*\[|"image_?data"\s*:')
_ZERO_AREA_SHAPE_TYPES = ("point", "points", "line", "linestrip")
_IGNORE_LABEL, _BACKGROUND_LABEL = "__ignore__", "_background_"  # LabelMe reserves these labels
_POLYGON_SHAPE_TYPES = ("polygon", "rotation", "oriented_rectangle")


class _Shape(msgspec.Struct):
    label: str | int
    points: list[tuple[float, float]]
    shape_type: str | None = None  # absent in old files, which contain only polygons
    group_id: int | str | None = None
    difficult: bool | None = False
    mask: str | None = None


class _File(msgspec.Struct, rename="camel"):
    shapes: list[_Shape]
    image_path: str | None = None
    image_data: str | None = None
    image_height: float | None = None
    image_width: float | None = None


def find_splits(context: ReadContext) -> list[SplitReader]:
    listing = find_label_directories(context, "labelme", ".json", _SIGNATURE_PATTERN.search)
    if listing and not context.tree.source_file:  # label directories may contain other JSON files
        image_stems = set(map(get_stem, iter_listing_paths(context.tree.image_listing)))
        for directory, names in listing.items():
            names[:] = [
                name
                for name in names
                if get_stem(name) in image_stems
                or not _is_unrelated_json(os.path.join(directory, name))
            ]
    skipped_counts: Counter[str] = Counter()
    readers = PerImageLabelReader(
        context, listing, partial(_parse_file, skipped_counts=skipped_counts)
    ).find_splits()
    return [
        replace(reader, read=partial(_read_split, context, reader, skipped_counts))
        for reader in readers
    ]


def _is_unrelated_json(path: str) -> bool:
    head = read_file_head(path)
    return head.lstrip().startswith((b"{", b"[")) and not _SIGNATURE_PATTERN.search(head)


def _read_split(
    context: ReadContext, reader: SplitReader, skipped_counts: Counter[str]
) -> UnvalidatedDataset:
    """Read a split, replacing each missing image with the copy embedded in its label file."""
    unvalidated = reader.read()
    shapes.warn_skipped_shapes(reader.source_path, skipped_counts)
    skipped_counts.clear()
    if not context.check_images:
        return unvalidated
    file_names, extracted_count = unvalidated.dataset.file_names.tolist(), 0
    for index, path in enumerate(get_image_paths(unvalidated.dataset)):
        if not os.path.isfile(path) and (
            extracted_path := _extract_embedded_image(unvalidated.annotation_paths[index], path)
        ):
            file_names[index] = context.tree.get_relative_path(extracted_path)
            extracted_count += 1
    if extracted_count:
        _log.info(
            "Extracted %s from the label files into %s.",
            format_count(extracted_count, "missing image"),
            get_cache_directory() / "labelme",
        )
    return replace(
        unvalidated, dataset=replace(unvalidated.dataset, file_names=to_string_array(file_names))
    )


def _extract_embedded_image(label_path: str, image_path: str) -> str | None:
    """Write the base64 image in `label_path` to the cache; return its path, or None if absent."""
    try:
        data = base64.b64decode(read_json(label_path, _File, MAX_SMALL_FILE_BYTES).image_data or "")
    except InputError, ValueError:
        return None
    if not data:
        return None
    directory = get_cache_directory().absolute() / "labelme" / hashlib.sha256(data).hexdigest()[:16]
    if not (path := directory / os.path.basename(image_path)).is_file():
        create_private_directory(directory.parent)
        with write_atomically(path) as temporary_path:
            temporary_path.write_bytes(data)
    return str(path)


def _parse_file(builder: DatasetBuilder, path: str, skipped_counts: Counter[str]) -> str | None:
    document = read_json(path, _File, MAX_SMALL_FILE_BYTES)
    size_hw = (document.image_height or 0, document.image_width or 0)
    if not all(map(is_valid_number, size_hw)):
        raise ValueError("its image size is not a number")
    builder.set_image_size(*size_hw)
    parsed_shapes = []
    for shape in document.shapes:
        shape_type = normalize_name(shape.shape_type or "polygon")
        points = [value for point in shape.points for value in point]
        if not all(map(is_valid_number, points)):
            raise ValueError(f'a point of "{shape.label}" is not a number')
        if shape_type == "circle" and len(shape.points) == 2:
            radius = math.dist(*shape.points)
            shape_type, points = (
                "polygon",
                shapes.make_ellipse_polygon(*shape.points[0], radius, radius),
            )
        if shape_type in _ZERO_AREA_SHAPE_TYPES:
            skipped_counts[shape_type] += 1
            continue
        if shape_type not in (*_POLYGON_SHAPE_TYPES, "rectangle", "mask"):
            raise ValueError(f'a "{shape_type}" of {len(shape.points)} points is not a known shape')
        box = compute_enclosing_box(points)  # a rectangle may have been dragged from any corner
        if (name := normalize_name(str(shape.label))) in (_IGNORE_LABEL, _BACKGROUND_LABEL):
            if name == _IGNORE_LABEL:
                builder.add_ignore_region(box)
            continue
        rle = None
        if shape_type == "mask":
            box = (box[0], box[1], box[2] + 1, box[3] + 1)  # the end coordinates are inclusive
            rle = shapes.encode_mask_patch(
                _decode_mask_patch(shape.mask), int(box[0]), int(box[1]), size_hw
            )
        polygon = points if shape_type in _POLYGON_SHAPE_TYPES and len(points) >= 6 else None
        group_id = "" if shape.group_id is None else str(shape.group_id)
        parsed_shapes.append(
            AnnotationShape(
                str(shape.label), box, polygon, rle, group_id, False, bool(shape.difficult)
            )
        )
    shapes.add_shapes(builder, parsed_shapes)
    return document.image_path


def _decode_mask_patch(png_base64: str | None) -> np.ndarray:
    try:
        with open_image(io.BytesIO(base64.b64decode(png_base64 or ""))) as pil_image:
            return np.asarray(pil_image.convert("L")) > 0
    except InputError:
        raise ValueError("the PNG data of a mask cannot be decoded") from None
