"""Write the demo dataset: seeded synthetic streets by day, at night and in fog, as COCO files."""

import json
from pathlib import Path
from random import Random
from typing import Any

import cv2
import numpy as np

from divalign_cli.demo.canvas import SCENE_HEIGHT, SCENE_WIDTH, SceneCondition
from divalign_cli.demo.street import DEMO_CLASSES, StreetScene, render_street_scene
from divalign_cli.errors import InputError
from divalign_cli.runtime.files import write_text
from divalign_cli.structures import Image

DEMO_SPLITS: dict[str, tuple[SceneCondition, int]] = {
    "train": ("day", 600),
    "val": ("day", 150),
    "night": ("night", 150),
    "fog": ("fog", 150),
}

_COCO_INFO = {"description": "These street scenes are synthetic, drawn by divalign for its demo."}
_JPEG_OPTIONS = (
    *(cv2.IMWRITE_JPEG_QUALITY, 95),
    *(cv2.IMWRITE_JPEG_SAMPLING_FACTOR, cv2.IMWRITE_JPEG_SAMPLING_FACTOR_444),
)
_JPEG_END_MARKER = b"\xff\xd9"


def write_demo_dataset(output_directory: Path) -> dict[str, Path]:
    """Write the incomplete `DEMO_SPLITS` to `output_directory`; return each split's COCO file.

    Raises `InputError`, without overwriting it, if an output path holds an unrelated file.
    """
    paths = {split: output_directory / f"{split}.json" for split in DEMO_SPLITS}
    for path in paths.values():
        if path.exists() and not _is_demo_annotation_file(path):
            raise _build_conflict_error(path)
    for split, (condition, image_count) in DEMO_SPLITS.items():
        file_names = [f"{split}/{index:04}.jpg" for index in range(image_count)]
        if paths[split].exists() and all(
            _is_complete_jpeg(output_directory / name) for name in file_names
        ):
            continue
        (output_directory / split).mkdir(parents=True, exist_ok=True)
        scenes = [render_street_scene(condition, Random(name)) for name in file_names]
        for name, scene in zip(file_names, scenes, strict=True):
            _write_image(scene, output_directory / name)
        if not paths[split].exists():
            _write_annotations(scenes, file_names, paths[split])
    return paths


def render_sample_image(seed: int) -> Image:
    """Render a 2x2 mosaic of daytime scenes, which is large enough to preview corruptions."""
    rng = Random(seed)
    images = [render_street_scene("day", rng).image for _ in range(4)]
    return np.vstack([np.hstack(images[:2]), np.hstack(images[2:])])


def _is_demo_annotation_file(path: Path) -> bool:
    try:
        return json.loads(path.read_bytes())["info"] == _COCO_INFO
    except IsADirectoryError, ValueError, KeyError, TypeError:
        return False


def _is_complete_jpeg(path: Path) -> bool:
    return path.is_file() and path.read_bytes().endswith(_JPEG_END_MARKER)


def _build_conflict_error(path: Path) -> InputError:
    return InputError(
        f"{path} already exists and is not part of the demo dataset. "
        "Move or delete it, and try again."
    )


def _write_image(scene: StreetScene, path: Path) -> None:
    """Write `scene` as a JPEG file, unless `path` already holds it.

    Encoding is deterministic, so a file that is not a prefix of these bytes is an unrelated one.
    """
    bgr = cv2.cvtColor(scene.image, cv2.COLOR_RGB2BGR)
    jpeg_bytes = cv2.imencode(".jpg", bgr, _JPEG_OPTIONS)[1].tobytes()
    existing_bytes = path.read_bytes() if path.exists() else b""
    if not jpeg_bytes.startswith(existing_bytes):
        raise _build_conflict_error(path)
    if existing_bytes != jpeg_bytes:
        # Not an atomic write: a thousand fsync calls take seconds on many disks.
        path.write_bytes(jpeg_bytes)


def _write_annotations(scenes: list[StreetScene], file_names: list[str], path: Path) -> None:
    images: list[dict[str, Any]] = []
    annotations: list[dict[str, Any]] = []
    for image_id, (name, scene) in enumerate(zip(file_names, scenes, strict=True), 1):
        images.append(
            {"id": image_id, "file_name": name, "width": SCENE_WIDTH, "height": SCENE_HEIGHT}
        )
        for (x1, y1, x2, y2), label in zip(scene.boxes_xyxy, scene.labels, strict=True):
            ids = {"id": len(annotations) + 1, "image_id": image_id, "category_id": label + 1}
            box = [float(value) for value in (x1, y1, x2 - x1, y2 - y1)]
            annotations.append(ids | {"bbox": box, "area": box[2] * box[3], "iscrowd": 0})
    categories = [
        {"id": category_id, "name": name} for category_id, name in enumerate(DEMO_CLASSES, 1)
    ]
    sections = {"categories": categories, "images": images, "annotations": annotations}
    write_text(path, json.dumps({"info": _COCO_INFO} | sections))
