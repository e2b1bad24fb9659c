"""The statistics of its source data that a run stores, so that `audit` works without that data."""

import logging
from typing import Annotated, Self

import msgspec
import numpy as np

from divalign_cli.datasets import Dataset
from divalign_cli.datasets.dataset import get_evenly_spaced_indices, select_subset
from divalign_cli.engine.analysis.accuracy_estimation import AccuracyEstimator
from divalign_cli.engine.analysis.ood_scoring import OutOfDistributionScorer
from divalign_cli.engine.evaluation.domains import Domain, predict_domains
from divalign_cli.engine.inference.cached_predictor import CachedPredictor
from divalign_cli.engine.training.data import load_source_datasets
from divalign_cli.errors import InputError
from divalign_cli.runs import Run
from divalign_cli.runtime.files import read_json, write_json
from divalign_cli.structures import VAL_DOMAIN

_MIN_REFERENCE_COUNT, _MAX_REFERENCE_COUNT = 64, 1000
_TRAINING_SAMPLES_PER_REFERENCE = 250  # keeps the summary a small fraction of the training time
_MIN_REFERENCES_PER_SOURCE = 12
_log = logging.getLogger(__name__)


class SourceSummary(msgspec.Struct, frozen=True):
    """Statistics of a run's training and validation images, from which no image can be rebuilt."""

    ood_scorer: OutOfDistributionScorer = msgspec.field(name="familiarity")
    estimator: AccuracyEstimator | None  # None without a validation set that it could be fitted on
    version: Annotated[int, msgspec.Meta(le=1)] = 1

    @classmethod
    def from_datasets(
        cls,
        predictor: CachedPredictor,
        train_dataset: Dataset,
        val_domain: Domain | None,
        source_indices: np.ndarray | None = None,
    ) -> Self:
        """`source_indices` is (I,), the source of each training image if there are several."""
        train_settings = predictor.run.settings.train
        count = np.clip(
            train_settings.steps * train_settings.batch_size // _TRAINING_SAMPLES_PER_REFERENCE,
            _MIN_REFERENCE_COUNT,
            _MAX_REFERENCE_COUNT,
        )
        references = select_subset(
            train_dataset, _select_reference_indices(len(train_dataset), count, source_indices)
        )
        if val_domain is None:
            selection = predictor.get_scale_selection(references)
            embeddings = predictor.compute_embeddings(references, selection, len(references))
            return cls(OutOfDistributionScorer.fit(embeddings, None), None)
        # Embeddings depend on the scale, and new source-domain images will get the scale of `val`.
        selection = predictor.get_scale_selection(val_domain.ground_truth)
        scorer = OutOfDistributionScorer.fit(
            predictor.compute_embeddings(references, selection, len(references)),
            predictor.compute_embeddings(val_domain.ground_truth, selection),
        )
        return cls(scorer, AccuracyEstimator.fit(val_domain))

    @classmethod
    def read_from_run(cls, run: Run) -> Self | None:
        """Return None if `run` has no stored summary."""
        if not run.source_summary_path.exists():
            return None
        try:
            return read_json(run.source_summary_path, cls)
        except InputError as error:
            raise InputError(f"{error}. Delete it, and `audit` will recompute it.") from error

    def write_to_run(self, run: Run) -> None:
        write_json(run.source_summary_path, msgspec.to_builtins(self))


def load_or_create_source_summary(run: Run, device: str) -> SourceSummary:
    """Return the stored summary, or else compute it from the run's data and store it."""
    if summary := SourceSummary.read_from_run(run):
        return summary
    _log.info("%s has no source summary yet. Computing and storing it.", run.directory)
    try:
        train, val, source_indices = load_source_datasets(run)
    except InputError as error:
        raise InputError(
            f"{run.directory} has no {run.source_summary_path.name}, and the data to make it from "
            f"cannot be read. If that has moved, correct the paths in {run.settings_path}.\n{error}"
        ) from error
    predictor = CachedPredictor(run, device)
    val_domain = predict_domains(predictor, {VAL_DOMAIN: val})[VAL_DOMAIN] if val else None
    summary = SourceSummary.from_datasets(predictor, train, val_domain, source_indices)
    try:
        summary.write_to_run(run)
    except OSError as error:  # a read-only run can still be audited
        _log.warning("The summary could not be stored: %s", error)
    return summary


def _select_reference_indices(
    image_count: int, count: int, source_indices: np.ndarray | None
) -> np.ndarray:
    """Return `count` evenly spaced indices, plus more for each under-represented source."""
    indices = get_evenly_spaced_indices(image_count, count)
    for source_index in () if source_indices is None else np.unique(source_indices):
        source_rows = np.flatnonzero(source_indices == source_index)
        if np.isin(source_rows, indices).sum() < _MIN_REFERENCES_PER_SOURCE:
            extra = get_evenly_spaced_indices(len(source_rows), _MIN_REFERENCES_PER_SOURCE)
            indices = np.union1d(indices, source_rows[extra])
    return indices
