"""Write a dataset as a COCO annotation file."""

import os
import re
from functools import cache
from pathlib import Path

import msgspec
import numpy as np

from divalign_cli.datasets.dataset import Dataset, filter_dataset_boxes
from divalign_cli.datasets.ignore_regions import get_classless_region_mask
from divalign_cli.datasets.image_info import get_image_paths
from divalign_cli.runtime.files import write_atomically


class _Annotation(msgspec.Struct, omit_defaults=True, gc=False):
    id: int
    image_id: int | str
    category_id: int
    bbox: list[float]
    area: float
    iscrowd: int
    difficult: int = 0
    segmentation: msgspec.Raw | None = None
    score: float | None = None


def write_coco(
    dataset: Dataset,
    path: str | Path,
    *,
    image_root: Path | None = None,
    scores: np.ndarray | None = None,
    description: str = "Written by divalign",
) -> None:
    """Write `dataset` with file names relative to `image_root`, by default `path.parent`.

    A difficult box gets `"iscrowd": 1, "difficult": 1`, so that pycocotools ignores it and the COCO
    reader distinguishes it from a crowd. COCO has no class-agnostic ignore regions, so those are
    written under the separate key "ignored_regions". `scores` holds an optional (N,) score per box.
    """
    path = Path(path)
    image_ids = dataset.get_json_image_ids()
    is_classless_region = get_classless_region_mask(dataset)
    regions = [
        {"image_id": image_ids[image], "bbox": [x1, y1, round(x2 - x1, 8), round(y2 - y1, 8)]}
        for image, (x1, y1, x2, y2) in zip(
            dataset.image_indices[is_classless_region].tolist(),
            dataset.boxes_xyxy[is_classless_region].tolist(),
            strict=True,
        )
    ]
    dataset = filter_dataset_boxes(dataset, ~is_classless_region)
    category_ids = list(dataset.category_ids)
    if len(set(category_ids)) < len(category_ids) or min(category_ids, default=0) < 0:
        category_ids = list(range(1, len(category_ids) + 1))
    boxes_xywh = dataset.boxes_xyxy.copy()
    boxes_xywh[:, 2:] -= boxes_xywh[:, :2]
    columns = zip(
        [image_ids[image] for image in dataset.image_indices.tolist()],
        [category_ids[label] for label in dataset.labels.tolist()],
        boxes_xywh.round(8).tolist(),
        dataset.areas.round(8).tolist(),
        dataset.ignored.astype(int).tolist(),
        (dataset.difficult & ~dataset.crowd).astype(int).tolist(),
        strict=True,
    )
    # Ids start at 1, because pycocotools treats a match with annotation id 0 as no match.
    annotations = [_Annotation(row, *values) for row, values in enumerate(columns, 1)]
    if dataset.masks is not None:
        for row in np.flatnonzero(dataset.masks.has_mask).tolist():
            annotations[row].segmentation = msgspec.Raw(dataset.masks[row])
    for row, score in enumerate([] if scores is None else scores[~is_classless_region].tolist()):
        annotations[row].score = score
    names = _get_relative_file_names(image_root or path.parent, dataset)
    images = [
        {"id": image_id, "file_name": name, "width": width, "height": height}
        for image_id, name, (height, width) in zip(
            image_ids, names, dataset.sizes_hw.tolist(), strict=True
        )
    ]
    if dataset.videos is not None:
        for image, video in zip(images, dataset.videos.tolist(), strict=True):
            image["video_id"] = video
    document = {
        "info": {"description": description},
        "categories": [
            {"id": category_id, "name": name}
            for category_id, name in zip(category_ids, dataset.classes, strict=True)
        ],
        "images": images,
        "annotations": annotations,
        **({"ignored_regions": regions} if regions else {}),
    }
    text = msgspec.json.encode(document)
    if not text.isascii():  # pycocotools opens files in the locale's encoding
        text = re.sub(
            r"[^\x00-\x7f]", _escape_json_character, text.decode(errors="replace")
        ).encode()
    with write_atomically(path) as temporary_path:
        temporary_path.write_bytes(text)


def _escape_json_character(character: re.Match[str]) -> str:
    return "\\u" + character[0].encode("utf-16-be").hex(" ", 2).replace(" ", "\\u")


def _get_relative_file_names(root_directory: Path, dataset: Dataset) -> list[str]:
    resolved_root = root_directory.resolve()  # the OS resolves ".." after following symlinks

    @cache
    def get_relative_prefix(image_directory: str) -> str:
        if os.path.splitdrive(image_directory)[0] == resolved_root.drive:
            image_directory = os.path.relpath(image_directory, resolved_root)
        return "" if image_directory == "." else image_directory.replace(os.sep, "/") + "/"

    return [
        get_relative_prefix(parent) + name
        for parent, name in map(os.path.split, get_image_paths(dataset))
    ]
