"""Synthetic datasets and table formatting shared by the benchmarks."""

import json
import os
import platform
import tempfile
from collections.abc import Iterator, Sequence
from contextlib import chdir, contextmanager
from pathlib import Path
from random import Random
from statistics import median

import cv2
import numpy as np

from divalign_cli.demo.street import DEMO_CLASSES, render_street_scene

_MAX_DISTINCT_SCENES = 64


@contextmanager
def use_temporary_directory() -> Iterator[Path]:
    """Use a temporary working directory and divalign cache, so that every cache starts cold."""
    with tempfile.TemporaryDirectory() as directory, chdir(directory):
        os.environ["DIVALIGN_CACHE"] = str(Path(directory, "cache"))
        yield Path(directory)


def write_street_dataset(
    directory: Path, image_count: int, size_wh: tuple[int, int], seed: int = 0
) -> Path:
    """Write a COCO dataset of demo scenes, with noise so the JPEGs are as large as photographs."""
    directory.mkdir()
    rng, scene_rng = np.random.default_rng(seed), Random(seed)
    scenes = [
        render_street_scene("day", scene_rng) for _ in range(min(image_count, _MAX_DISTINCT_SCENES))
    ]
    images, annotations = [], []
    for index in range(image_count):
        scene = scenes[index % len(scenes)]
        pixels = cv2.resize(scene.image[..., ::-1], size_wh)
        noise = rng.integers(0, 12, pixels.shape, np.uint8)
        cv2.imwrite(str(directory / f"{index}.jpg"), cv2.add(pixels, noise))
        width, height = size_wh
        images.append({"id": index, "file_name": f"{index}.jpg", "width": width, "height": height})
        scale = np.tile(np.divide(size_wh, scene.image.shape[1::-1]), 2)
        for box, label in zip(scene.boxes_xyxy, scene.labels, strict=True):
            x1, y1, x2, y2 = (scale * box).tolist()
            annotation = {"id": len(annotations) + 1, "image_id": index, "category_id": int(label)}
            annotations.append(annotation | {"bbox": [x1, y1, x2 - x1, y2 - y1]})
    categories = [{"id": label, "name": name} for label, name in enumerate(DEMO_CLASSES)]
    document = {"images": images, "annotations": annotations, "categories": categories}
    (path := directory / "labels.json").write_text(json.dumps(document))
    return path


def format_median_range(values: Sequence[float], unit: str = "") -> str:
    """Format the median of `values`, and their range if there is more than one."""
    value_range = f" ({min(values):.3g} to {max(values):.3g})" if len(values) > 1 else ""
    return f"{median(values):.3g}{unit}{value_range}"


def format_ratios(numerators: Sequence[float], denominators: Sequence[float]) -> str:
    """Format the median and range of the ratios between measurements of the same rounds."""
    return format_median_range(
        [
            numerator / denominator
            for numerator, denominator in zip(numerators, denominators, strict=True)
        ],
        "x",
    )


def print_row(*cells: object, heading: bool = False) -> None:
    print(f"| {' | '.join(map(str, cells))} |", flush=True)
    if heading:
        print("|:--" + "|--:" * (len(cells) - 1) + "|")


def describe_machine(device_name: str) -> str:
    import torch

    from divalign_cli.runtime.devices import select_device, select_precision

    device = select_device(device_name)
    name = torch.cuda.get_device_name(device) if device.type == "cuda" else platform.machine()
    return (
        f"{device} ({name}), {torch.get_num_threads()} threads, torch {torch.__version__}; "
        f"the fastest precision here is {select_precision(device, 'auto')}.\n"
    )
