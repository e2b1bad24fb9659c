"""Detections cached in the run directory, so that a second metric needs no inference."""

import hashlib
import logging
from contextlib import suppress
from functools import cache
from pathlib import Path
from typing import Any, NamedTuple
from zipfile import BadZipFile

import msgspec
import numpy as np

from divalign_cli.datasets import Dataset, compute_dataset_fingerprint
from divalign_cli.engine.inference.scale_search import ScaleSelection
from divalign_cli.runs.run import Run
from divalign_cli.runtime.files import write_atomically
from divalign_cli.structures import DetectionTable

_CACHE_VERSION = 3  # increment when inference gives other detections for the same key
_log = logging.getLogger(__name__)


class CacheEntry(NamedTuple):
    """The raw detections of one dataset, and the scale that they were made at."""

    detections: DetectionTable
    selection: ScaleSelection


class DetectionCache:
    """Cache entries whose file names are hashes of everything that they depend on."""

    def __init__(self, run: Run) -> None:
        self.directory = run.detection_cache_directory
        with run.weights_path.open("rb") as weights_file:
            self._model_key = hashlib.file_digest(weights_file, "sha256").hexdigest()
        self._model_key += run.settings.model_dump_json(include={"model", "input"})
        self._get_fingerprint = cache(compute_dataset_fingerprint)

    def get_entry_path(
        self, dataset: Dataset, variant: str, device_and_precision: tuple[str, str]
    ) -> Path:
        """`variant` describes the inference options, such as the scale and the corruption."""
        fingerprint = self._get_fingerprint(dataset)
        key = f"{_CACHE_VERSION} {self._model_key} {fingerprint} {variant} {device_and_precision}"
        return self.directory / f"{hashlib.sha256(key.encode()).hexdigest()[:24]}.npz"

    @staticmethod
    def read_entry(path: Path) -> CacheEntry | None:
        """Return None if the entry is missing or corrupt."""
        with suppress(OSError, ValueError, EOFError, BadZipFile), path.open("rb") as file:
            return _deserialize_entry(dict(np.load(file, allow_pickle=False)))
        return None

    @staticmethod
    def write_entry(path: Path, entry: CacheEntry) -> None:
        try:
            with write_atomically(path) as temporary_path:
                np.savez(temporary_path, **_serialize_entry(entry))
        except OSError as error:  # a read-only run can still be evaluated
            _log.warning("The detections could not be cached: %s", error)


def _serialize_entry(entry: CacheEntry) -> dict[str, Any]:
    """Store text as bytes, since numpy would pickle variable-length strings."""
    arrays = dict(vars(entry.detections))
    arrays["selection"] = np.frombuffer(msgspec.json.encode(entry.selection), np.uint8)
    if (segmentations := arrays.pop("segmentations")) is not None:
        arrays["segmentations"] = np.frombuffer("\n".join(segmentations).encode(), np.uint8)
    return arrays


def _deserialize_entry(arrays: dict[str, Any]) -> CacheEntry:
    selection = msgspec.json.decode(arrays.pop("selection").tobytes(), type=ScaleSelection)
    if "segmentations" in arrays:
        lines = arrays["segmentations"].tobytes().decode().splitlines()
        arrays["segmentations"] = np.array(lines, np.dtypes.StringDType())
    return CacheEntry(DetectionTable(**arrays), selection)
