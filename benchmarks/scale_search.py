"""Compare `--scale auto` with every fixed scale, on geometric shifts and on a run's test domains.

    python -m benchmarks.scale_search RUN...

The shifts are made from the run's `val` set: 2x2 and 3x3 mosaics reduced to the size of one image,
and center crops enlarged twice. Prints a Markdown table of mAP50, by enlargement over `fit`.
"""

import argparse
import json
from pathlib import Path

import cv2
import numpy as np

from benchmarks.common import print_row, use_temporary_directory
from divalign_cli.datasets import Dataset, load_dataset, read_image, select_subset
from divalign_cli.datasets.dataset import get_evenly_spaced_indices
from divalign_cli.datasets.image_info import get_image_paths
from divalign_cli.engine.evaluation.domains import get_labelled_class_mask
from divalign_cli.engine.inference.predictor import Predictor
from divalign_cli.engine.inference.scale_search import ScaleSearch, select_scale
from divalign_cli.engine.inference.source_prediction import predict_dataset
from divalign_cli.engine.training.data import load_evaluation_datasets
from divalign_cli.media.frame_sources import ImageFileSource
from divalign_cli.metrics import ScoreOptions, compute_max_detections, score
from divalign_cli.runs import Run, find_run
from divalign_cli.structures import VAL_DOMAIN

ALL_STEPS = range(-3, 4)  # powers of the square root of 2
STEPS_BY_SHIFT = {"2x2": range(4), "3x3": range(4), "crop": range(-3, 2)}
TEST_DOMAIN_STEPS = range(-1, 3)
MIN_VISIBLE_FRACTION = 0.3  # a more truncated object is an ignored region


def write_shifted_dataset(shift: str, val: Dataset, max_images: int) -> Dataset:
    """Write one geometric shift of `val` into the working directory, and load it."""
    grid_size = 1 if shift == "crop" else int(shift[0])
    # The search needs 8 images, so a small `val` is used several times.
    image_count = max(min(len(val), max_images) // grid_size**2, 8)
    permutation = np.random.default_rng(0).permutation(len(val))
    images, annotations = [], []
    for image_id, indices in enumerate(np.resize(permutation, (image_count, grid_size**2))):
        cell_wh = val.sizes_hw[indices[0], ::-1] // grid_size
        cells = []
        for position, index in enumerate(indices):
            image, image_wh = read_image(val.get_image_path(index)), val.sizes_hw[index, ::-1]
            start_xy = image_wh // 4 if shift == "crop" else np.zeros(2, int)
            end_xy = image_wh - start_xy
            window = image[start_xy[1] : end_xy[1], start_xy[0] : end_xy[0]]
            interpolation = cv2.INTER_LINEAR if shift == "crop" else cv2.INTER_AREA
            cells.append(cv2.resize(window, cell_wh.tolist(), interpolation=interpolation))
            offset_xy = cell_wh * (position % grid_size, position // grid_size)
            box_slice = val.get_box_slice(index)
            for row in range(box_slice.start, box_slice.stop):
                corners = (val.boxes_xyxy[row].reshape(2, 2) - start_xy) / (end_xy - start_xy)
                clipped = corners.clip(0, 1)
                visible = np.diff(clipped, axis=0).prod() / np.diff(corners, axis=0).prod()
                if visible > 0:
                    top_left, bottom_right = clipped * cell_wh + offset_xy
                    annotations.append(
                        {
                            "id": len(annotations) + 1,
                            "image_id": image_id,
                            "category_id": int(val.labels[row]),
                            "bbox": [*top_left, *bottom_right - top_left],
                            "iscrowd": int(val.ignored[row] or visible < MIN_VISIBLE_FRACTION),
                        }
                    )
        rows = [np.hstack(cells[at : at + grid_size]) for at in range(0, len(cells), grid_size)]
        cv2.imwrite(file_name := f"{shift}-{image_id}.png", np.vstack(rows)[..., ::-1])
        images.append({"id": image_id, "file_name": file_name})
    categories = [{"id": label, "name": name} for label, name in enumerate(val.classes)]
    document = {"images": images, "annotations": annotations, "categories": categories}
    (path := Path(f"{shift}.json")).write_text(json.dumps(document))
    return load_dataset(path, "test")


def compare_scales(
    run: Run, name: str, dataset: Dataset, steps: range, max_images: int
) -> tuple[float, float]:
    """Print one row. Return the mAP50 of `auto` minus that of the best scale, and of `fit`."""
    max_detections = compute_max_detections(dataset, run.settings.model.max_detections)
    predictor = Predictor.from_run(run, "auto", max_detections)
    source = ImageFileSource(get_image_paths(dataset), run.settings.input.value_range, name)
    auto_scale = select_scale(predictor, source, "auto").main_scale
    search = ScaleSearch(predictor, source.sample_images(np.arange(len(dataset)), 24))
    scale_by_step = {step: search.get_scale(step) for step in steps}
    subset = select_subset(dataset, get_evenly_spaced_indices(len(dataset), max_images))
    map50_by_scale = {}
    for scale in {auto_scale, *scale_by_step.values()}:
        table = predict_dataset(predictor, subset, scale).to_table()
        table = table.select_rows(get_labelled_class_mask(subset)[table.labels])
        scores = score(subset, table, ScoreOptions(metrics=("map50",)))
        map50_by_scale[scale] = 100 * scores.get_value("map50")
    auto_map50 = map50_by_scale[auto_scale]
    cells = [
        f"{map50_by_scale[scale_by_step[step]]:.1f}" + "*" * (scale_by_step[step] == auto_scale)
        if step in steps
        else ""
        for step in ALL_STEPS
    ]
    print_row(run.directory.name, name, len(subset), *cells, f"{auto_map50:.1f}")
    return auto_map50 - max(map50_by_scale.values()), auto_map50 - map50_by_scale["fit"]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("runs", nargs="+", type=lambda text: find_run(Path(text).resolve()))
    parser.add_argument("--images", type=int, default=100, help="maximum per val or test set")
    options = parser.parse_args()
    enlargements = [f"{2 ** (step / 2):.2g}" for step in ALL_STEPS]
    print_row("Run", "Data", "Images", *enlargements, "auto", heading=True)
    differences = []
    for run in options.runs:
        domains = load_evaluation_datasets(run, None, None)
        val = domains.pop(VAL_DOMAIN)
        with use_temporary_directory():
            for shift, steps in STEPS_BY_SHIFT.items():
                dataset = write_shifted_dataset(shift, val, options.images)
                differences.append(compare_scales(run, shift, dataset, steps, options.images))
        for name, dataset in domains.items():
            differences.append(
                compare_scales(run, name, dataset, TEST_DOMAIN_STEPS, options.images)
            )
    to_best, to_fit = np.transpose(differences)
    print(
        f"\n* The choice of auto. It is {-to_best.mean():.1f} below the best scale in the mean. "
        f"Against fit it gains {to_fit.mean():.1f} in the mean, and {to_fit.min():.1f} at worst."
    )


if __name__ == "__main__":
    main()
