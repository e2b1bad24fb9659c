"""Measure the CPU time of holding out a validation set, and how it scales with the image count.

Run `python -m benchmarks splits`; it prints a Markdown table. The images are small and synthetic,
in clips of five frames, and are validated before timing, as in `train`. `--data` adds your own
dataset.
"""

import argparse
import json
import time
from pathlib import Path

import cv2
import numpy as np

from benchmarks.common import print_row, use_temporary_directory
from divalign_cli.datasets import load_dataset, split_dataset
from divalign_cli.datasets.splits.manifest import SplitManifest

FRAMES_PER_CLIP = 5


def write_clips(directory: Path, image_count: int) -> Path:
    """Write a COCO dataset of clips that each pan over a random texture, with shuffled names."""
    directory.mkdir()
    rng = np.random.default_rng(0)
    for index, name in enumerate(rng.permutation(image_count)):
        if not (frame_index := index % FRAMES_PER_CLIP):
            noise = rng.integers(0, 256, (10, 11), np.uint8)
            texture = cv2.resize(noise, (64 + FRAMES_PER_CLIP, 64), interpolation=cv2.INTER_CUBIC)
        cv2.imwrite(str(directory / f"{name}.jpg"), texture[:, frame_index : frame_index + 64])
    document = {
        "images": [
            {"id": image_id, "file_name": f"{image_id}.jpg"} for image_id in range(image_count)
        ],
        "annotations": [
            {"image_id": image_id, "category_id": 0, "bbox": [8, 8, 20, 20]}
            for image_id in range(image_count)
        ],
        "categories": [{"id": 0, "name": "car"}],
    }
    (path := directory / "labels.json").write_text(json.dumps(document))
    return path


def time_split(name: str, source: Path) -> None:
    dataset = load_dataset(source, "train")
    start_time = time.process_time()
    train, val = split_dataset(dataset, 0.15, 0)
    split_end_time = time.process_time()
    SplitManifest.from_datasets(train, val)
    manifest_end_time = time.process_time()
    seconds = (
        f"{duration:.1f}"
        for duration in (split_end_time - start_time, manifest_end_time - split_end_time)
    )
    print_row(name, f"{len(dataset):,}", f"{len(val):,}", *seconds)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--data", type=Path, action="append", default=[])
    parser.add_argument("--images", type=int, nargs="*", default=[10_000, 100_000])
    arguments = parser.parse_args()
    sources = [path.absolute() for path in arguments.data]
    print_row("Data", "Images", "Held out", "CPU s to split", "CPU s to record", heading=True)
    with use_temporary_directory() as directory:
        for source in sources:
            time_split(source.parent.name, source)
        for image_count in arguments.images:
            time_split("Clips", write_clips(directory / str(image_count), image_count))


if __name__ == "__main__":
    main()
