"""Hugging Face imagefolder: `metadata.jsonl`, with one line of boxes and classes per image."""

import logging
import os
import re
from contextlib import suppress
from functools import partial
from typing import Any

import msgspec

from divalign_cli.datasets.formats.per_split_files import (
    add_image_records,
    find_annotation_files,
    make_split_readers,
)
from divalign_cli.datasets.formats.yolo_config import (
    MAX_YAML_BYTES,
    find_nearest_yolo_config,
    parse_yaml,
)
from divalign_cli.datasets.parsing import (
    MAX_DOM_FILE_BYTES,
    decode_json,
    read_file_head,
    read_lines,
    read_text,
    validate_numbers,
)
from divalign_cli.datasets.unvalidated import (
    DatasetBuilder,
    ReadContext,
    SplitReader,
    UnvalidatedDataset,
)

_log = logging.getLogger(__name__)

_MAX_CARD_SEARCH_DEPTH = 3  # enough to reach the root from `data/train/metadata.jsonl`
_FRONT_MATTER_PATTERN = re.compile(r"\s*---\s(.*?)^---", re.DOTALL | re.MULTILINE)


def read_dataset_card_class_names(directory: str) -> dict[int, str]:
    """Return class names by id from the nearest README.md card at or above `directory`, or {}."""
    for _ in range(_MAX_CARD_SEARCH_DEPTH):
        path = os.path.join(directory, "README.md")
        if b"class_label" in read_file_head(path) and (
            front_matter := _FRONT_MATTER_PATTERN.match(read_text(path, MAX_YAML_BYTES))
        ):
            with suppress(msgspec.ValidationError):
                raw_names = _find_class_label_names(
                    parse_yaml(front_matter[1], path).get("dataset_info")
                )
                names = msgspec.convert(raw_names, list[str] | dict[int, str], strict=False)
                return dict(sorted(names.items()) if isinstance(names, dict) else enumerate(names))
        directory = os.path.dirname(directory)
    return {}


def _find_class_label_names(dataset_info: Any) -> Any:
    """Return the names of the first `class_label` within the "objects" feature, or None."""
    stack, visited_ids = [(dataset_info, False)], set()
    while stack:
        node, in_objects = stack.pop()
        if id(node) in visited_ids:  # YAML aliases can repeat a node or form a cycle
            continue
        visited_ids.add(id(node))
        if isinstance(node, dict):
            if in_objects and "names" in node:
                return node["names"]
            in_objects = in_objects or node.get("name") == "objects"
        if isinstance(node, dict | list):
            children = node.values() if isinstance(node, dict) else node
            stack += [(child, in_objects) for child in reversed(children)]
    return None


_SIGNATURE_PATTERN = re.compile(
    rb'(?=.*"file_?name"\s*:).*"(bbox|bboxes|boxes|objects)"\s*:', re.DOTALL
)

_ClassValue = str | int
_ClassValues = list[_ClassValue] | _ClassValue | None


class _Objects(msgspec.Struct, gc=False, kw_only=True):
    """Per-key lists for all objects, or the values of one object. Key names vary by dataset."""

    bbox: list[list[float] | float] | None = None
    bboxes: list[list[float] | float] | None = None
    boxes: list[list[float] | float] | None = None
    category_name: _ClassValues = None
    category: _ClassValues = None
    categories: _ClassValues = None
    label: _ClassValues = None
    labels: _ClassValues = None
    category_id: _ClassValues = None
    iscrowd: list[bool | int] | bool | int | None = None


class _Row(_Objects, gc=False, kw_only=True):
    file_name: str
    objects: list[_Objects] | _Objects | None = None
    width: float | None = None
    height: float | None = None


def find_splits(context: ReadContext) -> list[SplitReader]:
    paths = find_annotation_files(context, "imagefolder", [".jsonl"], _SIGNATURE_PATTERN.match)
    return make_split_readers(context, paths, _read_split)


def _read_split(context: ReadContext, path: str) -> UnvalidatedDataset:
    rows = [
        decode_json(text.encode(), _Row, path, line)
        for line, text in read_lines(path, MAX_DOM_FILE_BYTES)
    ]
    directory = os.path.dirname(path)
    class_names = (
        read_dataset_card_class_names(directory)
        or find_nearest_yolo_config(directory, context.tree).class_names
    )
    builder = DatasetBuilder(context.tree, [*class_names.values()])
    add_image_records(
        context,
        builder,
        path,
        [(row.file_name, row) for row in rows],
        partial(_add_boxes, class_names),
    )
    unvalidated = builder.build(box_format="sizes")
    _log.info("%s: read each bbox as [x, y, width, height] in pixels, as in COCO.", path)
    if unvalidated.dataset.classes and all(map(str.isdecimal, unvalidated.dataset.classes)):
        _log.warning(
            "%s: found no class names, so the class ids are used as names. "
            "Add classes.txt with one name per line.",
            path,
        )
    return unvalidated


def _add_boxes(class_names: dict[int, str], builder: DatasetBuilder, row: _Row) -> None:
    builder.set_image_size(*validate_numbers((row.height or 0, row.width or 0), "the image's size"))
    for group in row.objects if isinstance(row.objects, list) else [row.objects or row]:
        raw_boxes = group.bbox or group.bboxes or group.boxes or []
        flat_box = [value for value in raw_boxes if not isinstance(value, list)]
        boxes = [value for value in raw_boxes if isinstance(value, list)] + [flat_box] * bool(
            flat_box
        )
        class_keys = ("category_name", "category", "categories", "label", "labels", "category_id")
        raw_classes: _ClassValue | list[_ClassValue] = next(
            (field_value for key in class_keys if (field_value := getattr(group, key)) is not None),
            [],
        )
        classes = raw_classes if isinstance(raw_classes, list) else [raw_classes]
        crowd_flags = (
            group.iscrowd if isinstance(group.iscrowd, list) else [group.iscrowd] * len(boxes)
        )
        if not boxes and group is row:
            return  # a label without a box is an image-level label
        if not len(boxes) == len(classes) == len(crowd_flags):
            raise ValueError(f'"bbox" has {len(boxes)} entries but "category" has {len(classes)}')
        for box, name, crowd in zip(boxes, classes, crowd_flags, strict=True):
            if len(box) != 4:
                raise ValueError("a bbox does not contain four numbers")
            if class_names and isinstance(name, int) and name not in class_names:
                raise ValueError(
                    f"class {name} has no name: there are {len(class_names)} names, indexed from 0"
                )
            x, y, width, height = validate_numbers(box, str(name))
            name = class_names.get(name, name) if isinstance(name, int) else name
            builder.add_box(str(name), (x, y, x + width, y + height), crowd=bool(crowd))
