"""Time `divalign eval` (mAP and D-ECE) against pycocotools and hotcoco (AP only).

    python -m benchmarks scoring --images 5000 --detections 50000 500000

Each measurement times a complete process.
The data is synthetic and seeded, with COCO's proportions unless the options say otherwise.
"""

import argparse
import json
import os
import statistics
import subprocess
import sys
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor
from dataclasses import dataclass
from importlib.util import find_spec
from pathlib import Path

import msgspec
import numpy as np

from benchmarks.common import format_median_range

IMAGE_WH = np.array([640, 480])
PYCOCOTOOLS_SCRIPT = """
import sys
from pycocotools.coco import COCO
from pycocotools.cocoeval import COCOeval
ground_truth = COCO(sys.argv[1])
evaluator = COCOeval(ground_truth, ground_truth.loadRes(sys.argv[2]), "bbox")
evaluator.evaluate()
evaluator.accumulate()
evaluator.summarize()
print(evaluator.stats[0])
"""
HOTCOCO_SCRIPT = PYCOCOTOOLS_SCRIPT.replace("pycocotools.cocoeval", "hotcoco").replace(
    "pycocotools.coco", "hotcoco"
)


@dataclass(frozen=True)
class Timing:
    seconds: float
    cpu_seconds: float
    peak_megabytes: float
    output: str


def sample_boxes_xywh(rng: np.random.Generator, count: int) -> np.ndarray:
    wh = np.minimum(rng.lognormal(4, 0.8, (count, 1)) * rng.uniform(0.6, 1.4, (count, 2)), IMAGE_WH)
    return np.hstack([rng.random((count, 2)) * (IMAGE_WH - wh), wh])


def build_coco_records(
    image_indices: np.ndarray, labels: np.ndarray, boxes: np.ndarray
) -> list[dict]:
    columns = ((image_indices + 1).tolist(), (labels + 1).tolist(), boxes.round(2).tolist())
    return [
        {"image_id": image_id, "category_id": category_id, "bbox": box}
        for image_id, category_id, box in zip(*columns, strict=True)
    ]


def write_benchmark_data(
    directory: Path,
    image_count: int,
    objects_per_image: int,
    class_count: int,
    detection_count: int,
) -> None:
    """Write synthetic ground truth and detections.

    A third of the detections are jittered objects, whose scores fall as the jitter grows.
    """
    rng = np.random.default_rng(0)
    frequencies = 1 / np.arange(1, class_count + 1)
    frequencies /= frequencies.sum()
    object_image_indices = np.sort(rng.integers(image_count, size=image_count * objects_per_image))
    object_labels = rng.choice(class_count, len(object_image_indices), p=frequencies)
    object_boxes = sample_boxes_xywh(rng, len(object_image_indices))
    annotations = build_coco_records(object_image_indices, object_labels, object_boxes)
    for annotation_id, annotation in enumerate(annotations, 1):
        area = annotation["bbox"][2] * annotation["bbox"][3]
        annotation.update(id=annotation_id, area=area, iscrowd=int(annotation_id % 100 == 0))
    ground_truth = {
        "info": {},
        "images": [
            {"id": image_id, "file_name": f"{image_id}.jpg", "width": 640, "height": 480}
            for image_id in range(1, image_count + 1)
        ],
        "categories": [
            {"id": category_id, "name": f"class {category_id}"}
            for category_id in range(1, class_count + 1)
        ],
        "annotations": annotations,
    }
    (directory / "truth.json").write_bytes(msgspec.json.encode(ground_truth))

    object_indices = rng.integers(len(object_image_indices), size=detection_count)
    is_jittered, jitter_scale = (
        rng.random(detection_count) < 1 / 3,
        rng.uniform(0.02, 0.4, detection_count),
    )
    jitter = rng.normal(size=(detection_count, 4)) * jitter_scale[:, None]
    jittered_boxes = np.abs(
        object_boxes[object_indices] + jitter * np.tile(object_boxes[object_indices, 2:], 2)
    )
    image_indices = np.where(
        is_jittered,
        object_image_indices[object_indices],
        rng.integers(image_count, size=detection_count),
    )
    labels = np.where(
        is_jittered,
        object_labels[object_indices],
        rng.choice(class_count, detection_count, p=frequencies),
    )
    boxes = np.where(is_jittered[:, None], jittered_boxes, sample_boxes_xywh(rng, detection_count))
    scores = 0.05 + 0.95 * np.where(
        is_jittered, np.exp(-8 * jitter_scale), rng.beta(1, 12, detection_count)
    )
    order = np.lexsort((-scores, image_indices))
    detection_records = build_coco_records(image_indices[order], labels[order], boxes[order])
    for record, score in zip(detection_records, scores[order].round(5).tolist(), strict=True):
        record["score"] = score
    (directory / "detections.json").write_bytes(msgspec.json.encode(detection_records))


def time_python_process(*arguments: str | Path) -> Timing:
    start_time = time.perf_counter()
    with subprocess.Popen([sys.executable, *arguments], stdout=subprocess.PIPE, text=True) as child:
        output = child.stdout.read()
        _, status, usage = os.wait4(child.pid, 0)
    if status:
        raise SystemExit(f"A timed process failed:\n{output}")
    kilobytes = usage.ru_maxrss / (1024 if sys.platform == "darwin" else 1)
    seconds = time.perf_counter() - start_time
    return Timing(seconds, usage.ru_utime + usage.ru_stime, kilobytes / 1024, output)


def print_timings(label: str, timings: list[Timing], mean_ap: float, speedup: str) -> None:
    seconds = [timing.seconds for timing in timings]
    cpu_seconds = statistics.median(timing.cpu_seconds for timing in timings)
    print(
        f"| {label} | {format_median_range(seconds)} | {cpu_seconds:.2f} "
        f"| {max(timing.peak_megabytes for timing in timings):,.0f} | {mean_ap:.6f} | {speedup} |",
        flush=True,
    )


def compare_evaluators(
    directory: Path, detection_count: int, repeats: int, with_pycocotools: bool
) -> None:
    ground_truth_path, detections_path = directory / "truth.json", directory / "detections.json"
    command = [
        "-m",
        "divalign_cli",
        "eval",
        "--truth",
        ground_truth_path,
        "--detections",
        detections_path,
    ]
    divalign_timings = [
        time_python_process(*command, "--metric", "map", "--metric", "d-ece", "--json")
        for _ in range(repeats)
    ]
    speedup = "-"
    if with_pycocotools:
        pycocotools_timing = time_python_process(
            "-c", PYCOCOTOOLS_SCRIPT, ground_truth_path, detections_path
        )
        print_timings(
            f"{detection_count:,} | pycocotools",
            [pycocotools_timing],
            float(pycocotools_timing.output.split()[-1]),
            "1x",
        )
        speedup = format_median_range(
            [pycocotools_timing.seconds / timing.seconds for timing in divalign_timings], "x"
        )
    if find_spec("hotcoco"):
        hotcoco_timings = [
            time_python_process("-c", HOTCOCO_SCRIPT, ground_truth_path, detections_path)
            for _ in range(repeats)
        ]
        hotcoco_speedup = (
            format_median_range(
                [pycocotools_timing.seconds / timing.seconds for timing in hotcoco_timings], "x"
            )
            if with_pycocotools
            else "-"
        )
        print_timings(
            f"{detection_count:,} | hotcoco",
            hotcoco_timings,
            float(hotcoco_timings[0].output.split()[-1]),
            hotcoco_speedup,
        )
    mean_ap = json.loads(divalign_timings[0].output)["domains"]["all"]["map"]
    print_timings(f"{detection_count:,} | divalign", divalign_timings, mean_ap, speedup)


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("--images", type=int, default=5000)
    parser.add_argument(
        "--detections",
        type=int,
        nargs="+",
        default=[50_000, 500_000],
        help="total detection counts",
    )
    parser.add_argument("--objects", type=int, default=7, help="mean object count per image")
    parser.add_argument("--classes", type=int, default=80)
    parser.add_argument(
        "--repeats", type=int, default=5, help="timing repeats; pycocotools runs once"
    )
    parser.add_argument("--no-peer", action="store_true", help="skip pycocotools")
    options = parser.parse_args()

    print(f"{options.images:,} images, {options.objects} objects each, {options.classes} classes\n")
    print("| Detections | Scorer | Seconds | CPU seconds | Peak MB | mAP | Speed |")
    print("|--:|:--|--:|--:|--:|--:|--:|", flush=True)
    for detection_count in options.detections:
        with tempfile.TemporaryDirectory() as directory:
            sizes = (options.images, options.objects, options.classes, detection_count)
            # Children inherit their parent's peak memory, so a separate process writes the data.
            with ProcessPoolExecutor(1) as writer:
                writer.submit(write_benchmark_data, Path(directory), *sizes).result()
            compare_evaluators(
                Path(directory), detection_count, options.repeats, not options.no_peer
            )


if __name__ == "__main__":
    main()
