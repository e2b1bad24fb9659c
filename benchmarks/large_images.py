"""Measure a run's accuracy on wider scenes and on higher-resolution images, with default options.

    python -m benchmarks.large_images RUN

The wider scenes are 4x4 mosaics of its `val` images, which must all have the same size. The
higher-resolution images are the same images upscaled 4 times. Prints a Markdown table.
"""

import argparse
import json
import resource
import subprocess
import sys
import time
from pathlib import Path

import cv2
import numpy as np

from benchmarks.common import print_row, use_temporary_directory
from divalign_cli import evaluate
from divalign_cli.datasets import Dataset
from divalign_cli.engine.evaluation.domains import load_evaluation_input

SCALE_FACTOR, HUGE_IMAGE_PIXELS = 4, 100e6


def build_mosaic(val_dataset: Dataset, grid: np.ndarray) -> np.ndarray:
    return np.vstack(
        [
            np.hstack([cv2.imread(val_dataset.get_image_path(index)) for index in row])
            for row in grid
        ]
    )


def write_mosaic_dataset(name: str, val_dataset: Dataset, grids: np.ndarray, zoom: int) -> Path:
    """Write a COCO dataset with one mosaic per grid of image indices, upscaled by `zoom`."""
    images, annotations = [], []
    for image_id, grid in enumerate(grids):
        image = cv2.resize(build_mosaic(val_dataset, grid), None, fx=zoom, fy=zoom)
        cv2.imwrite(file_name := f"{name}{image_id}.jpg", image)
        images.append({"id": image_id, "file_name": file_name})
        for grid_position, index in np.ndenumerate(grid):
            offset_xy, box_slice = (
                np.multiply(grid_position, val_dataset.sizes_hw[index])[::-1],
                val_dataset.get_box_slice(index),
            )
            for box, label in zip(
                val_dataset.boxes_xyxy[box_slice],
                val_dataset.labels[box_slice].tolist(),
                strict=True,
            ):
                bbox = (zoom * np.r_[box[:2] + offset_xy, box[2:] - box[:2]]).tolist()
                ids = {"id": len(annotations) + 1, "image_id": image_id, "category_id": label}
                annotations.append(ids | {"bbox": bbox})
    categories = [{"id": label, "name": title} for label, title in enumerate(val_dataset.classes)]
    document = {"images": images, "annotations": annotations, "categories": categories}
    (path := Path(f"{name}.json")).write_text(json.dumps(document))
    return path


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("run", type=lambda text: Path(text).resolve())
    parser.add_argument("--no-huge", action="store_true", help="skip the 100-megapixel image")
    options = parser.parse_args()
    val_dataset = (
        load_evaluation_input(options.run, raw=True, read_options=None, device="auto")
        .domains["val"]
        .ground_truth
    )
    image_indices = np.arange(len(val_dataset))
    # Use every image equally often, so that the three datasets contain the same objects.
    repeated_indices = np.resize(
        np.random.default_rng(0).permutation(image_indices),
        np.lcm(len(val_dataset), SCALE_FACTOR**2),
    )
    with use_temporary_directory():
        dataset_paths = {
            "Original size": write_mosaic_dataset(
                "original", val_dataset, image_indices.reshape(-1, 1, 1), 1
            ),
            "Mosaics": write_mosaic_dataset(
                "mosaic", val_dataset, repeated_indices.reshape(-1, SCALE_FACTOR, SCALE_FACTOR), 1
            ),
            "Enlarged": write_mosaic_dataset(
                "large", val_dataset, image_indices.reshape(-1, 1, 1), SCALE_FACTOR
            ),
        }
        print_row("Images", "mAP50", "Relative mAP50", heading=True)
        scores = {}
        for title, path in dataset_paths.items():
            result = evaluate(options.run, test={"new": path}, metrics=["map50"], bootstrap=0)
            scores[title] = result.domains["new"].get_value("map50")
            retained_fraction = scores[title] / scores["Original size"]
            print_row(title, f"{100 * scores[title]:.1f}", f"{retained_fraction:.0%}")
        if options.no_huge:
            return
        grid_size = int(np.ceil(np.sqrt(HUGE_IMAGE_PIXELS / val_dataset.sizes_hw[0].prod())))
        cv2.imwrite(
            "huge.jpg",
            image := build_mosaic(val_dataset, np.resize(image_indices, (grid_size, grid_size))),
        )
        command = ["predict", "huge.jpg", "--run", str(options.run), "--out", "predictions"]
        start_time = time.perf_counter()
        subprocess.run([sys.executable, "-m", "divalign_cli", *command], check=True)
        seconds, usage = (
            time.perf_counter() - start_time,
            resource.getrusage(resource.RUSAGE_CHILDREN),
        )
        print(
            f"\n{image.size / 3e6:.0f} megapixels, including drawing: {seconds:.0f} s, "
            f"{usage.ru_utime + usage.ru_stime:.0f} s of CPU, {usage.ru_maxrss / 2**20:.1f} GiB"
        )


if __name__ == "__main__":
    main()
