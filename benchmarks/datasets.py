"""Measure annotation loading speed, and how time and memory scale with the annotation count.

Run `python -m benchmarks datasets`; it prints a Markdown table. Each measurement runs in a new
process, so that its peak memory is isolated. `--scale 0.1` gives a quick run.
"""

import argparse
import contextlib
import io
import json
import os
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

import msgspec
import numpy as np
from PIL import Image
from pycocotools.coco import COCO

from divalign_cli.datasets import load_dataset, write_coco
from divalign_cli.datasets.image_info import inspect_images

COCO_IMAGE_COUNT, COCO_BOX_COUNT, VOC_FILE_COUNT, PHOTO_COUNT = 120_000, 860_000, 20_000, 1_000
VOC_OBJECT_TEMPLATE = (
    "<object><name>class {}</name><pose>Unspecified</pose><truncated>0</truncated>"
    "<difficult>0</difficult><bndbox><xmin>{}</xmin><ymin>{}</ymin><xmax>{}</xmax><ymax>{}</ymax>"
    "</bndbox></object>\n"
)


class ResourceUsage(NamedTuple):
    seconds: float
    cpu_seconds: float
    megabytes: float  # peak memory above that of the idle process


def write_coco_fixture(path: Path, image_count: int, box_count: int) -> Path:
    """Write a synthetic COCO file in which each box has a polygon of 8 points."""
    rng = np.random.default_rng(0)
    polygons = [
        msgspec.Raw(json.dumps(polygon))
        for polygon in rng.uniform(0, 480, (99, 1, 16)).round(2).tolist()
    ]
    columns = zip(
        rng.integers(1, image_count + 1, box_count).tolist(),
        rng.integers(1, 81, box_count).tolist(),
        rng.uniform(1, 240, (box_count, 4)).round(2).tolist(),
        strict=True,
    )
    document = {
        "images": [
            {"id": id, "file_name": f"{id:012d}.jpg", "width": 640, "height": 480}
            for id in range(1, image_count + 1)
        ],
        "annotations": [
            {"id": id, "image_id": image, "category_id": category, "bbox": box}
            | {"area": round(box[2] * box[3], 4), "iscrowd": 0, "segmentation": polygons[id % 99]}
            for id, (image, category, box) in enumerate(columns, 1)
        ],
        "categories": [{"id": id, "name": f"class {id}"} for id in range(1, 81)],
    }
    path.write_bytes(msgspec.json.encode(document))
    return path


def write_voc_fixture(directory: Path, file_count: int) -> Path:
    """Write a VOC dataset with 10 boxes per file, and decode its hard-linked images in advance."""
    rng = np.random.default_rng(0)
    for name in ("Annotations", "JPEGImages"):
        (directory / name).mkdir(parents=True)
    Image.new("RGB", (64, 64)).save(original := directory.with_suffix(".jpg"))
    for index in range(file_count):
        rows = rng.integers([0, 1, 1, 33, 33], [20, 32, 32, 64, 64], (10, 5)).tolist()
        (directory / "Annotations" / f"{index:06d}.xml").write_text(
            f"<annotation><filename>{index:06d}.jpg</filename>"
            "<size><width>64</width><height>64</height><depth>3</depth></size>\n"
            f"{''.join(VOC_OBJECT_TEMPLATE.format(*row) for row in rows)}</annotation>"
        )
        os.link(original, directory / "JPEGImages" / f"{index:06d}.jpg")
    decode_images(directory / "JPEGImages")
    return directory


def write_photos(directory: Path, count: int) -> Path:
    directory.mkdir()
    noise = np.random.default_rng(0).integers(0, 256, (180, 320, 3), np.uint8)
    Image.fromarray(noise).resize((1280, 720)).save(directory / "0.jpg", quality=90)
    for index in range(1, count):
        os.link(directory / "0.jpg", directory / f"{index}.jpg")
    return directory


def decode_images(directory: Path) -> None:
    inspect_images([str(path) for path in directory.resolve().iterdir()])


TASKS: dict[str, Callable[[Path], object]] = {
    "pycocotools": COCO,
    "coco": lambda path: load_dataset(path, "test", check_images=False),
    "voc": lambda path: write_coco(load_dataset(path, "train"), path.with_suffix(".json")),
    "decode": decode_images,
}


def read_private_memory_mb() -> float:
    """Return the dirty memory that this process does not share with its parent."""
    return (
        int(Path("/proc/self/smaps_rollup").read_text().split("Private_Dirty:")[1].split()[0])
        / 1024
    )


def print_worker_memory(path: Path) -> None:
    """Fork like a data loader, and print the child's private memory after each of three epochs."""
    dataset = load_dataset(path, "train", check_images=False)
    sys.stdout.flush()
    if child_pid := os.fork():
        os.waitpid(child_pid, 0)
        return
    memory_by_epoch = []
    for _ in range(3):
        for index in range(len(dataset)):
            dataset.get_image_path(index)
            dataset.boxes_xyxy[dataset.get_box_slice(index)].copy()
        memory_by_epoch.append(f"{read_private_memory_mb():.1f}")
    print(
        f"Private memory of a forked worker after each epoch: {', '.join(memory_by_epoch)} MB.",
        flush=True,
    )
    os._exit(0)


def read_peak_memory_mb() -> float:
    """Return the peak RSS on Linux, or NaN. `getrusage` would include the parent's peak."""
    status = Path("/proc/self/status")
    return (
        int(status.read_text().split("VmHWM:")[1].split()[0]) / 1024 if status.exists() else np.nan
    )


def run_task(task: str, path: Path) -> None:
    before = (time.perf_counter(), time.process_time(), read_peak_memory_mb())
    with contextlib.redirect_stdout(io.StringIO()):
        result = TASKS[task](path)  # keep a reference, so that deallocation is not timed
    after = (time.perf_counter(), time.process_time(), read_peak_memory_mb())
    print(json.dumps(np.subtract(after, before).tolist()))
    del result


def measure_task(label: str, task: str, path: Path) -> ResourceUsage:
    command = [sys.executable, "-m", __spec__.name, "--task", task, str(path)]
    usage = ResourceUsage(
        *json.loads(subprocess.run(command, check=True, stdout=subprocess.PIPE).stdout)
    )
    print(f"| {label} | {usage.seconds:.2f} | {usage.cpu_seconds:.2f} | {usage.megabytes:,.0f} |")
    return usage


def format_scaling(small: ResourceUsage, large: ResourceUsage) -> str:
    time_ratio, cpu_ratio, memory_ratio = np.divide(large, small)
    return f"{time_ratio:.1f}x the time ({cpu_ratio:.1f}x CPU) and {memory_ratio:.1f}x the memory"


def run_benchmarks(directory: Path, scale: float) -> None:
    print("| Task | Seconds | CPU seconds | Peak MB |\n|---|--:|--:|--:|")
    coco_usages, voc_usages = [], []
    for fraction in (scale / 10, scale):
        image_count, box_count = (
            round(COCO_IMAGE_COUNT * fraction),
            round(COCO_BOX_COUNT * fraction),
        )
        path = write_coco_fixture(directory / "coco.json", image_count, box_count)
        coco_usages.append(
            measure_task(f"Load COCO, {image_count:,} images and {box_count:,} boxes", "coco", path)
        )
    baseline = measure_task("The same in pycocotools", "pycocotools", path)
    for fraction in (scale / 10, scale):
        file_count = round(VOC_FILE_COUNT * fraction)
        path = write_voc_fixture(directory / f"voc-{file_count}", file_count)
        voc_usages.append(
            measure_task(f"Convert {file_count:,} VOC files, images already decoded", "voc", path)
        )
    path = write_photos(directory / "photos", count := round(PHOTO_COUNT * scale))
    measure_task(f"Check {count:,} JPEGs of 1280x720 on {os.cpu_count()} cores", "decode", path)
    measure_task("The same again, from the cache", "decode", path)
    print(
        f"\nCOCO loads {baseline.seconds / coco_usages[1].seconds:.1f}x as fast as in pycocotools."
    )
    print(f"Ten times the COCO data costs {format_scaling(*coco_usages)}.")
    if Path("/proc/self/smaps_rollup").exists():
        print_worker_memory(directory / "coco.json")
    print(f"Ten times the VOC data costs {format_scaling(*voc_usages)}.")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--scale", type=float, default=1.0)
    parser.add_argument("--task", nargs=2, help=argparse.SUPPRESS)
    arguments = parser.parse_args()
    if arguments.task:
        run_task(arguments.task[0], Path(arguments.task[1]))
        return
    with tempfile.TemporaryDirectory() as directory:
        os.environ["DIVALIGN_CACHE"] = str(Path(directory, "cache"))
        run_benchmarks(Path(directory), arguments.scale)


if __name__ == "__main__":
    main()
