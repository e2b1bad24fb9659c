"""Convert a teacher's detections on unlabelled images to pseudo-labels.

The thresholds apply to calibrated scores, the probability that a detection is correct, so the same
settings work for any detector at any stage of training.
"""

import logging
from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from divalign_cli.calibration import fit_calibrator
from divalign_cli.datasets import Dataset
from divalign_cli.datasets.dataset import compute_box_areas, compute_offsets
from divalign_cli.engine.evaluation.domains import get_labelled_class_mask
from divalign_cli.engine.inference.postprocessing import PostProcessor
from divalign_cli.engine.inference.predictor import Predictor
from divalign_cli.engine.inference.source_prediction import predict_dataset
from divalign_cli.errors import InputError
from divalign_cli.metrics import ScoreOptions
from divalign_cli.settings import SelfTrainSettings
from divalign_cli.structures import DetectionTable

_log = logging.getLogger(__name__)


def predict_pseudo_labels(
    teacher: Predictor, val: Dataset, unlabelled: Sequence[Dataset], settings: SelfTrainSettings
) -> list[DetectionTable]:
    """Return each unlabelled set's thresholded detections, with scores calibrated on `val`.

    Each set is labelled at the teacher's `input.scale`, which `auto` selects for that set. The list
    is empty if the teacher cannot be calibrated.
    """

    def predict_table(predictor: Predictor, dataset: Dataset) -> DetectionTable:
        return predict_dataset(predictor, dataset, teacher.input_settings.scale).to_table()

    val_table = predict_table(teacher, val)
    val_table = val_table.select_rows(get_labelled_class_mask(val)[val_table.labels])
    try:
        calibrator = fit_calibrator("platt", val, val_table, ScoreOptions())
    except InputError:
        _log.warning("No pseudo-labels: the teacher has too few detections on `val` to calibrate.")
        return []
    tables, min_score = [], min(settings.label_from, settings.ignore_from)
    postprocessor = PostProcessor(calibrator, np.zeros(1)).override_thresholds(min_score)
    uncapped_teacher = teacher.lift_detection_limit(postprocessor.uncapped_score)
    for dataset in unlabelled:
        detections = predict_table(uncapped_teacher, dataset)
        detections = replace(detections, scores=calibrator(detections.scores))
        sizes_wh = detections.boxes_xyxy[:, 2:] - detections.boxes_xyxy[:, :2]
        tables.append(
            detections.select_rows((detections.scores >= min_score) & (sizes_wh >= 1).all(1))
        )
    return tables


def build_pseudo_labelled_dataset(
    unlabelled_dataset: Dataset,
    pseudo_labels: DetectionTable,
    classes: Sequence[str],
    settings: SelfTrainSettings,
) -> Dataset:
    """Annotate `unlabelled_dataset` with `pseudo_labels`.

    Detections that score below `settings.label_from` become ignored regions.
    """
    boxes_xyxy = pseudo_labels.boxes_xyxy.astype(np.float64)
    return replace(
        unlabelled_dataset,
        classes=tuple(classes),
        box_starts=compute_offsets(
            np.bincount(pseudo_labels.image_indices, minlength=len(unlabelled_dataset))
        ),
        boxes_xyxy=boxes_xyxy,
        labels=pseudo_labels.labels.astype(np.int64),
        areas=compute_box_areas(boxes_xyxy),
        crowd=np.zeros(len(boxes_xyxy), np.bool_),
        difficult=pseudo_labels.scores < settings.label_from,
        masks=None,
        labelled_class_masks=None,  # the teacher predicts every class
    )
