"""Render synthetic fog onto street scenes, as a small stand-in for Foggy Cityscapes.

    python -m benchmarks.fog --test cloudy/test.json --unlabelled sunny/train.json --out fog

Both are COCO files. `fog/test.json` keeps its boxes, and `fog/unlabelled.json` has none. A pixel
is blended with the airlight, with transmittance exp(-density * distance) (Koschmieder's law). No
depth is known, so the distance is that of a flat ground plane at the pixel's row.
"""

import argparse
import json
from pathlib import Path

import cv2
import numpy as np

HORIZON_HEIGHT_FRACTION = 0.3  # from the top of the image
MAX_DISTANCE = 2.5  # relative to the distance of the bottom row
AIRLIGHT_RANGE = 205, 235  # the range of the fog's grey level


def apply_fog(image: np.ndarray, density: float, rng: np.random.Generator) -> np.ndarray:
    below_horizon = (np.linspace(0, 1, len(image)) - HORIZON_HEIGHT_FRACTION) / (
        1 - HORIZON_HEIGHT_FRACTION
    )
    distance = 1 / np.maximum(below_horizon, 1 / MAX_DISTANCE)
    transmittance = np.exp(-density * distance)[:, None, None]
    return (
        (image * transmittance + rng.uniform(*AIRLIGHT_RANGE) * (1 - transmittance))
        .round()
        .astype(np.uint8)
    )


def write_foggy_dataset(source: Path, path: Path, density: float, *, labelled: bool) -> None:
    document, rng = json.loads(source.read_text()), np.random.default_rng(0)
    (path.parent / path.stem).mkdir(parents=True)
    for index, record in enumerate(document["images"]):
        image = cv2.imread(str(source.parent / record["file_name"]))
        record["file_name"] = f"{path.stem}/{index}.jpg"
        cv2.imwrite(str(path.parent / record["file_name"]), apply_fog(image, density, rng))
    path.write_text(json.dumps(document if labelled else document | {"annotations": []}))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--test", type=Path, required=True)
    parser.add_argument("--unlabelled", type=Path, required=True)
    parser.add_argument("--out", type=Path, required=True)
    parser.add_argument("--density", type=float, default=0.4)
    options = parser.parse_args()
    for name in ("test", "unlabelled"):
        source, path = getattr(options, name), options.out / f"{name}.json"
        write_foggy_dataset(source, path, options.density, labelled=name == "test")


if __name__ == "__main__":
    main()
