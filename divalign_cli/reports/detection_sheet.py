"""A contact sheet of the ground truth beside the detections of one or more runs."""

from collections.abc import Mapping, Sequence
from pathlib import Path

import numpy as np

from divalign_cli.datasets import Dataset, read_image
from divalign_cli.engine.evaluation.domains import EvaluationInput
from divalign_cli.engine.inference.postprocessing import MinScores, PostProcessor
from divalign_cli.errors import InputError
from divalign_cli.loading.geometry import resize_image
from divalign_cli.reports.drawing import build_contact_sheet, draw_boxes, draw_masks, save_image
from divalign_cli.structures import Detections, Image

_TILE_SIDE = 384
MAX_TILE_COUNT = 400


def write_detection_sheet(
    evaluation_inputs: Mapping[str, EvaluationInput],
    output_path: Path,
    images_per_domain: int = 3,
    seed: int = 0,
    threshold: MinScores = None,
) -> None:
    """Write `images_per_domain` random images of each domain that all `evaluation_inputs` have.

    Each image appears with its ground truth, then with each run's post-processed detections.
    """
    first_input = next(iter(evaluation_inputs.values()))
    common_domains = [
        name
        for name in first_input.domains
        if all(name in evaluation_input.domains for evaluation_input in evaluation_inputs.values())
    ]
    if not common_domains:
        raise InputError("These runs share no domain. Add one with --test NAME=DATA.")
    image_count = sum(
        min(images_per_domain, len(first_input.domains[name].ground_truth))
        for name in common_domains
    )
    if image_count * (1 + len(evaluation_inputs)) > MAX_TILE_COUNT and images_per_domain > 3:
        raise InputError(f"A sheet holds at most {MAX_TILE_COUNT} tiles. Lower --images.")
    postprocessors = {
        label: PostProcessor.from_run(evaluation_input.run).apply_options(
            threshold, raw=evaluation_input.stored_calibrator is None, agnostic_nms=None
        )
        for label, evaluation_input in evaluation_inputs.items()
        if evaluation_input.run
    }
    tiles, value_range = [], first_input.run.settings.input.value_range if first_input.run else []
    for name in common_domains:
        ground_truth = first_input.domains[name].ground_truth
        for index in np.sort(
            np.random.default_rng(seed).permutation(len(ground_truth))[:images_per_domain]
        ):
            image = read_image(ground_truth.get_image_path(index), value_range)
            tiles.append((f"{name}: truth", _draw_ground_truth(image, ground_truth, index)))
            for label, evaluation_input in evaluation_inputs.items():
                domain = evaluation_input.domains[name]
                postprocessor, table = postprocessors[label], domain.detections
                if domain.candidates:  # `postprocessor` applies NMS, unless the threshold is 0
                    table = domain.candidates.get_table(
                        postprocessor.uncapped_score, agnostic_nms=False
                    )
                detections = postprocessor(table.get_image_detections(index))
                tiles.append(
                    (label, _draw_detections(image, detections, domain.ground_truth.classes))
                )
    column_count = (
        1 + len(evaluation_inputs) if len(evaluation_inputs) > 1 else 2 * min(images_per_domain, 3)
    )
    save_image(build_contact_sheet(tiles, column_count, _TILE_SIDE), output_path)


def resize_to_tile(image: Image) -> tuple[Image, float]:
    """Resize `image` to a long side of `_TILE_SIDE` pixels; return it and the scale factor."""
    scale = _TILE_SIDE / max(image.shape[:2])
    height, width = (max(round(side * scale), 1) for side in image.shape[:2])
    return resize_image(image, (height, width)), scale


def _draw_ground_truth(image: Image, ground_truth: Dataset, index: int) -> Image:
    tile, scale = resize_to_tile(image)
    box_slice = ground_truth.get_box_slice(index)
    is_evaluated = ~ground_truth.ignored[box_slice]
    boxes_xyxy = ground_truth.boxes_xyxy[box_slice][is_evaluated]
    labels = ground_truth.labels[box_slice][is_evaluated]
    return draw_boxes(tile, boxes_xyxy * scale, labels, ground_truth.classes)


def _draw_detections(image: Image, detections: Detections, classes: Sequence[str]) -> Image:
    tile, scale = resize_to_tile(draw_masks(image, detections.masks or [], detections.labels))
    return draw_boxes(
        tile, detections.boxes_xyxy * scale, detections.labels, classes, detections.scores
    )
