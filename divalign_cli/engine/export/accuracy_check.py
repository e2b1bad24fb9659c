"""Verify that an exported model, configured from its metadata, keeps its run's mAP50 on val."""

import logging
from collections.abc import Callable
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Self

import numpy as np

from divalign_cli.datasets import Dataset, read_image
from divalign_cli.datasets.dataset import get_evenly_spaced_indices, select_subset
from divalign_cli.engine.export.result import AccuracyComparison
from divalign_cli.engine.inference.predictor import Predictor
from divalign_cli.engine.training.data import load_evaluation_datasets
from divalign_cli.errors import InputError, RunError
from divalign_cli.metrics import ScoreOptions, score
from divalign_cli.runs import Run
from divalign_cli.structures import VAL_DOMAIN, Detections, DetectionTable, Image

_SAMPLE_SIZE = 16
# Drops in mAP50. Padding and resampling alone change it by a few points on so small a sample.
_WARNING_DROP, _FAILURE_DROP = 0.05, 0.25
_log = logging.getLogger(__name__)


def load_validation_set(run: Run, source: str | Path | None) -> Dataset:
    """Load the dataset at `source`, or the run's own validation set if `source` is None."""
    if not (source or run.settings.data.val or run.record.held_out):
        raise InputError(f"{run.directory} has no validation set.")
    dataset = load_evaluation_datasets(run, None, None, source, first_domain_only=True)[VAL_DOMAIN]
    if dataset.ignored.all():
        raise InputError(f"{dataset.source} has no objects.")
    return dataset


@dataclass(frozen=True)
class AccuracyCheck:
    """A sample of a validation set, and the mAP50 of `predict --scale fit` on it."""

    run: Run
    sample: Dataset
    torch_map50: float = 0.0

    @classmethod
    def from_predictor(cls, run: Run, predictor: Predictor, val: Dataset) -> Self:
        """Sample evenly among the images of `val` that have objects, and run `predictor`."""
        indices = np.unique(val.image_indices[~val.ignored])
        check = cls(
            run, select_subset(val, indices[get_evenly_spaced_indices(len(indices), _SAMPLE_SIZE)])
        )
        map50 = check._compute_map50(lambda image: predictor.predict_images([image])[0])
        return replace(check, torch_map50=map50)

    def compare_model(self, detect: Callable[[Image], Detections]) -> AccuracyComparison:
        """Score the unthresholded model `detect`. Raise `RunError` if it is far less accurate."""
        onnx_map50 = self._compute_map50(detect)
        message = (
            f"On {len(self.sample)} images of val, the exported model has an mAP50 of "
            f"{100 * onnx_map50:.1f}, and `predict --scale fit` {100 * self.torch_map50:.1f}. "
            "If you passed --size, pass the size of those images, or omit it."
        )
        if self.torch_map50 - onnx_map50 > _FAILURE_DROP:
            raise RunError(f"{message} No file was written.")
        if self.torch_map50 - onnx_map50 > _WARNING_DROP:
            _log.warning("%s", message)
        return AccuracyComparison(len(self.sample), self.torch_map50, onnx_map50)

    def _compute_map50(self, detect: Callable[[Image], Detections]) -> float:
        value_range = self.run.settings.input.value_range
        table = DetectionTable.from_detections(
            [
                detect(read_image(self.sample.get_image_path(index), value_range))
                for index in range(len(self.sample))
            ]
        )
        options = ScoreOptions(("map50",), max_detections=self.run.settings.model.max_detections)
        return score(self.sample, table, options).get_value("map50") or 0.0
