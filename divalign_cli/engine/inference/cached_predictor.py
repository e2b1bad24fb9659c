"""A run's detections on datasets, read from its cache where possible."""

import logging
import sys
from collections.abc import Callable
from functools import cached_property

import numpy as np

from divalign_cli.datasets import Dataset
from divalign_cli.datasets.dataset import get_evenly_spaced_indices, select_subset
from divalign_cli.datasets.image_info import get_image_paths
from divalign_cli.engine.inference.detection_cache import CacheEntry, DetectionCache
from divalign_cli.engine.inference.detection_limit import find_saturated_images
from divalign_cli.engine.inference.predictor import Predictor
from divalign_cli.engine.inference.scale_search import ScaleSelection
from divalign_cli.engine.inference.scaling import Scale, parse_scale
from divalign_cli.engine.inference.source_prediction import iter_predictions, predict_dataset
from divalign_cli.media.frame_sources import ImageFileSource
from divalign_cli.metrics import compute_max_detections
from divalign_cli.runs import Run
from divalign_cli.runtime import distributed
from divalign_cli.runtime.device_names import DeviceSelectionCache, check_device_name
from divalign_cli.structures import DetectionTable

_MAX_EMBEDDINGS = 400  # per dataset
_log = logging.getLogger(__name__)


class CachedPredictor:
    """Returns a run's raw detections on datasets, and imports torch only on a cache miss."""

    def __init__(
        self,
        run: Run,
        device: str,
        max_detections: int | None = None,
        trained_predictor: Predictor | None = None,
        scale: str | float | None = None,
    ) -> None:
        """`trained_predictor` holds the weights that training has just saved.

        It avoids loading them again, unless inference uses another precision than training did.
        """
        check_device_name(device)
        self.scale = parse_scale(scale, run.settings.input)
        self.run, self.device, self.cache = run, device, DetectionCache(run)
        self.default_max_detections = max(run.settings.model.max_detections, max_detections or 0)
        self._device_cache = DeviceSelectionCache(device, run.settings.train.precision)
        self._predictors: dict[int, Predictor] = {}  # by detection limit
        self._embeddings: dict[Dataset, np.ndarray] = {}
        self._selections: dict[Dataset, ScaleSelection] = {}
        if trained_predictor and run.settings.train.precision == self._device_and_precision[1]:
            self._predictors[run.settings.model.max_detections] = trained_predictor

    def predict_dataset(
        self,
        dataset: Dataset,
        on_progress: Callable[[int], None] = lambda image_count: None,
        corruption: tuple[str, int] | None = None,
    ) -> DetectionTable:
        """Return the detections, with a higher limit per image if `dataset` is crowded.

        `corruption` is a name and a severity. Corrupted images get the scale of the clean ones.
        """
        limit = compute_max_detections(dataset, self.default_max_detections)
        if limit > self.default_max_detections and not corruption:
            _log.info(f"{dataset.source} is so crowded that {limit} detections an image are kept.")
        return self._predict_with_limit(limit, dataset, on_progress, corruption)

    def add_detections_beyond_limit(
        self, dataset: Dataset, table: DetectionTable, uncapped_score: float
    ) -> DetectionTable:
        """Complete `predict_dataset`'s `table` with all detections from `uncapped_score` up.

        Only images that may have reached the limit are processed again. That is not sharded, so a
        single process of a distributed job may call this.
        """
        limit = compute_max_detections(dataset, self.default_max_detections)
        image_indices = find_saturated_images(table, limit, uncapped_score)
        if not len(image_indices):
            return table
        variant = f"{limit} {self.scale} uncapped from {uncapped_score}"
        if entry := self._read_entry(dataset, variant):
            return entry.detections
        predictor = self._get_predictor(limit).lift_detection_limit(uncapped_score)
        paths, selection = get_image_paths(dataset), self._selections[dataset]
        source = ImageFileSource(
            [paths[index] for index in image_indices],
            predictor.input_settings.value_range,
            dataset.source,
        )
        per_image = table.split_by_image(len(dataset))
        for result in iter_predictions(predictor, source, selection):
            per_image[image_indices[result.frame]] = result.detections
        entry = CacheEntry(DetectionTable.from_detections(per_image), selection)
        self._write_entry(dataset, variant, entry)
        return entry.detections

    def get_scale_selection(self, dataset: Dataset) -> ScaleSelection:
        """Return the scale of `dataset`, detecting in it first if necessary."""
        if dataset not in self._selections:
            self.predict_dataset(dataset)
        return self._selections[dataset]

    def compute_embeddings(
        self, dataset: Dataset, selection: ScaleSelection, max_images: int = _MAX_EMBEDDINGS
    ) -> np.ndarray:
        """Return (I, D) embeddings of evenly spaced images, at the scale of `selection`.

        Those of a dataset that `predict_dataset` has just processed are reused.
        """
        if dataset in self._embeddings:
            return self._embeddings[dataset]
        sample = select_subset(dataset, get_evenly_spaced_indices(len(dataset), max_images))
        predictor = self._get_predictor(self.default_max_detections)
        prediction = predict_dataset(predictor, sample, selection)
        return np.array([detections.embedding for detections in prediction.per_image])

    def _predict_with_limit(
        self,
        limit: int,
        dataset: Dataset,
        on_progress: Callable[[int], None],
        corruption: tuple[str, int] | None,
    ) -> DetectionTable:
        variant = f"{limit} {corruption} {self.scale}"
        entry = distributed.run_on_rank_zero(lambda: self._read_entry(dataset, variant))
        if entry is None:
            scale: Scale | ScaleSelection = self._selections.get(dataset, self.scale)
            if corruption and scale == "auto":
                scale = self.get_scale_selection(dataset)
            prediction = predict_dataset(
                self._get_predictor(limit), dataset, scale, on_progress, corruption
            )
            if not corruption:
                rows = get_evenly_spaced_indices(len(dataset), _MAX_EMBEDDINGS)
                embeddings = [prediction.per_image[row].embedding for row in rows]
                self._embeddings[dataset] = np.array(embeddings)
            entry = CacheEntry(prediction.to_table(), prediction.selection)
            distributed.run_on_rank_zero(lambda: self._write_entry(dataset, variant, entry))
        self._selections[dataset] = entry.selection
        return entry.detections

    def _get_predictor(self, limit: int) -> Predictor:
        if limit not in self._predictors:
            self._predictors[limit] = Predictor.from_run(self.run, self.device, limit)
        return self._predictors[limit]

    def _read_entry(self, dataset: Dataset, variant: str) -> CacheEntry | None:
        cached_selection = None if "torch" in sys.modules else self._device_cache.read_selection()
        path = self.cache.get_entry_path(
            dataset, variant, cached_selection or self._device_and_precision
        )
        return self.cache.read_entry(path)

    def _write_entry(self, dataset: Dataset, variant: str, entry: CacheEntry) -> None:
        path = self.cache.get_entry_path(dataset, variant, self._device_and_precision)
        self.cache.write_entry(path, entry)

    @cached_property
    def _device_and_precision(self) -> tuple[str, str]:
        """The device type and the precision that the run uses for inference on this machine."""
        from divalign_cli.engine.weights import select_inference_device_and_precision

        device, precision = select_inference_device_and_precision(self.run, self.device)
        self._device_cache.write_selection((device.type, precision))
        return device.type, precision
