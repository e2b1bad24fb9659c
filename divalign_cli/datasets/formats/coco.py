"""COCO JSON: boxes, polygons, RLE and crowds."""

import logging
import os
import re
from array import array
from collections import Counter
from collections.abc import Sequence
from itertools import chain
from operator import attrgetter
from pathlib import Path
from typing import Any

import msgspec
import numpy as np

from divalign_cli.datasets.dataset import Dataset, to_string_array
from divalign_cli.datasets.formats import coco_dialects
from divalign_cli.datasets.formats.per_split_files import (
    find_annotation_files,
    locate_images,
    make_split_readers,
)
from divalign_cli.datasets.generated import drop_redundant_coco_copies
from divalign_cli.datasets.masks import pack_masks, to_rle
from divalign_cli.datasets.names import (
    BACKGROUND_CLASS_NAMES,
    format_count,
    normalize_name,
    sanitize_class_name,
)
from divalign_cli.datasets.parsing import HEAD_BYTES, MAX_NUMBER_MAGNITUDE, read_json
from divalign_cli.datasets.unvalidated import (
    ReadContext,
    SplitReader,
    UnvalidatedDataset,
    ValidationProblem,
    group_boxes_by_image,
    to_size_array,
)
from divalign_cli.errors import InputError

_log = logging.getLogger(__name__)

_OTHER_TASK_PREFIXES = ("captions_", "person_keypoints_", "stuff_", "panoptic_")
_EMPTY_RAW = msgspec.Raw(b"")

_Id = int | str


class _Image(msgspec.Struct, gc=False):
    id: _Id
    file_name: str | None = None
    filename: str | None = None
    coco_url: str | None = None  # LVIS has no file name, only this
    width: float | None = None
    height: float | None = None
    video_id: Any = None  # these three keys are non-standard, so any type is accepted
    video: Any = None
    group: Any = None


class _Annotation(msgspec.Struct, gc=False):
    image_id: _Id
    category_id: _Id
    bbox: tuple[float, ...] | None = None
    area: float | None = None
    iscrowd: bool | float | None = False
    difficult: bool | float | None = False
    segmentation: msgspec.Raw = _EMPTY_RAW  # left unparsed, which saves most of the load time
    attributes: msgspec.Raw = _EMPTY_RAW
    score: msgspec.Raw = _EMPTY_RAW


class _Region(msgspec.Struct):
    image_id: _Id
    bbox: tuple[float, float, float, float]


class _Category(msgspec.Struct):
    id: _Id
    name: _Id


class _File(msgspec.Struct):
    images: list[_Image]
    annotations: list[_Annotation] | None = None
    annotation: list[_Annotation] | None = None
    categories: list[_Category] | None = None
    ignored_regions: list[_Region] | None = None  # an extension written by `write_coco`


def find_splits(context: ReadContext) -> list[SplitReader]:
    paths = find_annotation_files(context, "coco", [".json"], _matches_format)
    detection_paths = [
        path for path in paths if not os.path.basename(path).startswith(_OTHER_TASK_PREFIXES)
    ]
    return make_split_readers(
        context, drop_redundant_coco_copies(detection_paths or paths), read_coco_file
    )


def _matches_format(head: bytes) -> bool:
    # A long "categories" list can fill the head, but a short one without the other keys is Label
    # Studio's notes.json.
    keys = rb"images|annotations?" + (rb"|categories" if len(head) > HEAD_BYTES / 2 else b"")
    match = re.search(rb'"(%b)"\s*:\s*\[\s*[{\]]' % keys, head)
    return bool(match) and not head.lstrip().startswith(b"[")


def read_coco_file(context: ReadContext, path: str) -> UnvalidatedDataset:
    document = read_json(path, _File)
    annotations = document.annotations or document.annotation or []
    categories = sorted(
        document.categories or [], key=lambda category: _parse_integer_id(category.id) or 0
    )
    annotations, categories = _drop_background_markers(annotations, categories)
    first_region_index = len(annotations)
    for category in categories[:1]:
        annotations += [
            _Annotation(region.image_id, category.id, region.bbox)
            for region in document.ignored_regions or ()
        ]
    image_indices = _resolve_id_indices(
        path, "image", [image.id for image in document.images], annotations
    )
    labels = _resolve_id_indices(
        path, "category", [category.id for category in categories], annotations
    )
    sizes_hw = to_size_array([(image.height or 0, image.width or 0) for image in document.images])
    names = [image.file_name or image.filename or image.coco_url or "" for image in document.images]
    if context.check_images:
        if not all(names):
            raise InputError(
                f'{path}: image {document.images[names.index("")].id} has no "file_name".'
            )
        paths = locate_images(context, path, names)
    else:
        directory = os.path.dirname(path)
        paths = (
            names if directory == context.tree.root else [f"{directory}/{name}" for name in names]
        )
    boxes, problems = _parse_boxes_xywh(path, annotations, image_indices, sizes_hw)
    # A missing area (None) becomes NaN.
    areas = np.array([annotation.area for annotation in annotations], np.float64)
    areas = np.where(np.isfinite(areas), areas, boxes[:, 2] * boxes[:, 3])
    boxes[:, 2:] += boxes[:, :2]
    iscrowd, difficult = (
        np.fromiter(map(attrgetter(key), annotations), np.bool_, len(annotations))
        for key in ("iscrowd", "difficult")
    )
    if (evaluated_count := int((difficult & ~iscrowd).sum())) and context.check_images:
        _log.info(
            '%s: %s marked "difficult" without "iscrowd" will be evaluated, as in pycocotools.',
            path,
            format_count(evaluated_count, "box"),
        )
    videos = list(map(_get_video_name, document.images))
    is_ignore_region = np.arange(len(annotations)) >= first_region_index
    dataset = Dataset(
        source=path,
        classes=tuple(
            sanitize_class_name(str(category.name)) or str(category.id) for category in categories
        ),
        category_ids=_get_category_ids(categories),
        root=Path(context.tree.root),
        file_names=to_string_array(
            paths if paths is names else [*map(context.tree.get_relative_path, paths)]
        ),
        image_ids=to_string_array([str(image.id) for image in document.images]),
        sizes_hw=sizes_hw,
        box_starts=np.zeros(0, np.int64),
        boxes_xyxy=boxes,
        labels=labels,
        areas=areas,
        crowd=iscrowd & ~difficult | is_ignore_region,
        difficult=iscrowd & difficult | is_ignore_region,
        masks=pack_masks([annotation.segmentation for annotation in annotations]),
        videos=to_string_array(videos) if any(videos) else None,
    )
    dataset = coco_dialects.apply_cvat_attributes(
        dataset, [annotation.attributes for annotation in annotations]
    )
    dataset = coco_dialects.apply_ignored_classes(dataset)
    if context.read_labels:
        coco_dialects.warn_if_excessive_crowds(dataset)
    has_scores = all(annotation.score for annotation in annotations) and any(
        re.match(rb"0\.", annotation.score) for annotation in annotations
    )
    del document, annotations  # sorting the columns can then reuse their memory
    dataset = group_boxes_by_image(dataset, image_indices)
    return UnvalidatedDataset(
        dataset,
        [path] * len(names),
        problems,
        preserve_annotations=True,
        box_format="sizes",
        is_marked_as_predicted=context.read_labels and has_scores,
    )


def _drop_background_markers(
    annotations: list[_Annotation], categories: list[_Category]
) -> tuple[list[_Annotation], list[_Category]]:
    """Drop the boxless "empty" annotations with which COCO Camera Traps marks background images.

    Categories used only by those annotations are dropped too.
    """
    background_ids = {
        str(category.id)
        for category in categories
        if normalize_name(str(category.name)) in BACKGROUND_CLASS_NAMES
    }
    if not background_ids:
        return annotations, categories

    def is_background_marker(annotation: _Annotation) -> bool:
        has_geometry = any(annotation.bbox or ()) or re.search(rb"\d", annotation.segmentation)
        return str(annotation.category_id) in background_ids and not has_geometry

    remaining = [annotation for annotation in annotations if not is_background_marker(annotation)]
    marker_only_ids = {str(annotation.category_id) for annotation in annotations}.difference(
        str(annotation.category_id) for annotation in remaining
    )
    return remaining, [
        category for category in categories if str(category.id) not in marker_only_ids
    ]


def _get_video_name(image: _Image) -> str:
    names = (image.video_id, image.video, image.group)
    return next((str(name) for name in names if isinstance(name, int | str) and name != ""), "")


def _parse_integer_id(value: _Id) -> int | None:
    return int(value) if re.fullmatch(r"-?[0-9]{1,18}", str(value)) else None


def _get_category_ids(categories: Sequence[_Category]) -> tuple[int, ...]:
    """Return the file's category ids if they are distinct integers, otherwise 1..K."""
    ids = [
        category_id
        for category in categories
        if (category_id := _parse_integer_id(category.id)) is not None
    ]
    return tuple(ids if len(set(ids)) == len(categories) else range(1, len(categories) + 1))


def _resolve_id_indices(
    path: str, entity: str, ids: Sequence[_Id], annotations: Sequence[_Annotation]
) -> np.ndarray:
    """Return the (N,) index in `ids` of each annotation's `<entity>_id`; 7 and "7" are equal."""
    index_by_id = {str(value): id_index for id_index, value in enumerate(ids)}
    if len(index_by_id) < len(ids):
        duplicate_id, _ = Counter(map(str, ids)).most_common(1)[0]
        raise InputError(
            f"{path}: the {entity} id {duplicate_id} is used twice. Make the ids unique."
        )
    referenced_ids: list[Any] = list(map(attrgetter(f"{entity}_id"), annotations))
    try:  # looking up each id as text would make loading a large file about 15% slower
        unique_ids, inverse = np.unique(np.asarray(array("q", referenced_ids)), return_inverse=True)
    except TypeError, OverflowError:
        unique_ids, inverse = np.unique(
            to_string_array([*map(str, referenced_ids)]), return_inverse=True
        )
    id_strings = [str(value) for value in unique_ids.tolist()]
    indices = np.array([index_by_id.get(id_string, -1) for id_string in id_strings], np.int64)
    if unknown_ids := [id_strings[index] for index in np.flatnonzero(indices < 0)]:
        summary = ", ".join(unknown_ids[:10]) + (" and more" if len(unknown_ids) > 10 else "")
        raise InputError(
            f"{path}: annotations reference the {entity} id {summary}, which the file does not "
            f"list. Add the {entity}, or correct the ids."
        )
    return indices[inverse]


def _parse_boxes_xywh(
    path: str, annotations: Sequence[_Annotation], image_indices: np.ndarray, sizes_hw: np.ndarray
) -> tuple[np.ndarray, list[ValidationProblem]]:
    """Return the (N, 4) boxes and a problem for each invalid one; a mask can replace a bbox."""
    boxes: list[Any] = [annotation.bbox or () for annotation in annotations]
    lengths = np.fromiter(map(len, boxes), np.int64, len(boxes))
    for index in np.flatnonzero(lengths != 4).tolist():
        mask_box = (
            None
            if boxes[index]
            else _compute_mask_box(annotations[index], *sizes_hw[image_indices[index]].tolist())
        )
        boxes[index] = mask_box or (np.nan,) * 4
    boxes_xywh = np.fromiter(chain.from_iterable(boxes), np.float64, 4 * len(boxes)).reshape(-1, 4)
    invalid_indices = np.flatnonzero(~(np.abs(boxes_xywh) < MAX_NUMBER_MAGNITUDE).all(axis=1))
    boxes_xywh[invalid_indices] = 0
    return boxes_xywh, [
        ValidationProblem(
            f"{path}: annotations[{index}], on image {annotations[index].image_id}, has no "
            '"bbox" of four numbers: x, y, width and height.',
            int(image_indices[index]),
        )
        for index in invalid_indices.tolist()
    ]


def _compute_mask_box(annotation: _Annotation, height: int, width: int) -> list[float] | None:
    """Return the xywh box of the annotation's mask, or None if the mask is absent or invalid."""
    from pycocotools import mask as coco_mask

    try:
        rle = to_rle(bytes(annotation.segmentation), height, width)
    except ValueError:
        return None
    return None if rle is None else coco_mask.toBbox(rle).tolist()
