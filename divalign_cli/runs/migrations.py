"""Upgrade the files of runs written by older versions to the current format, as they are read.

This is the only module that knows about older formats. It upgrades in memory and never writes, so
read-only runs can be opened. `tests/stored` holds runs written by each released version.
"""

import logging
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import msgspec
import numpy as np

from divalign_cli.calibration.thresholds import ClassThresholds
from divalign_cli.datasets import Dataset, ReadOptions, load_dataset
from divalign_cli.datasets.load import LabelledDatasetReader
from divalign_cli.datasets.splits.holdout import BoolArray, split_by_mask
from divalign_cli.datasets.splits.manifest import SplitManifest
from divalign_cli.errors import InputError
from divalign_cli.runs.record import RunRecord
from divalign_cli.runs.split import ManifestSplit, RunSplit, ValChanges, compute_training_digest
from divalign_cli.runtime.files import read_json
from divalign_cli.settings import DataSettings
from divalign_cli.settings.validation import iter_setting_fields

ADDED_SETTINGS: dict[str, Any] = {
    "effort": "normal",
    "model.context_stride": 0,
    "input.source_side": 0,  # unknown
    "input.crop": 0,
    "input.crops_per_image": 1,
    "input.value_range": [],
    "adapt.sca_classifier": "learnt",
    "train.lr_factor": 1.0,
}
"""The value of each setting in runs whose `settings.toml` predates it, by dotted key.

Add a row for each new setting that is automatic, or whose default differs from the previous
behaviour. A setting that may be None in a finished run cannot have a row, because TOML omits None.
"""

_log = logging.getLogger(__name__)


def get_preset_fallbacks() -> dict[str, Any]:
    """Return the rows of `ADDED_SETTINGS` that apply when a run's settings are used as a preset.

    Settings that default to automatic are omitted, so that a new run resolves them for its own
    data. A resumed run resolves them to the values in `Run.settings`.
    """
    fields = dict(iter_setting_fields())
    return {key: value for key, value in ADDED_SETTINGS.items() if fields[key].default is not None}


def upgrade_thresholds(thresholds: ClassThresholds) -> ClassThresholds:
    """Fill in `fitted`, which version 0.1.0 did not store, unless the user has edited `raw`.

    An unedited `raw` is a detection's score: an fp32 value with more than six decimals. For an
    edited one the fitted value is lost, so `fitted` stays None and differs from `raw`.
    """
    return {
        name: msgspec.structs.replace(threshold, fitted=threshold.raw)
        if threshold.fitted is None and _is_detection_score(threshold.raw)
        else threshold
        for name, threshold in thresholds.items()
    }


def _is_detection_score(value: float) -> bool:
    return round(value, 6) != value and float(np.float32(value)) == value


def upgrade_weights_metadata(metadata: Mapping[str, str] | None, checksum: str) -> dict[str, str]:
    """Fill in `crc32`, which version 0.1.0 did not store, with the computed `checksum`."""
    return {"crc32": checksum, **(metadata or {})}


def read_upgraded_split(
    split_path: Path, record: RunRecord, data_settings: DataSettings
) -> RunSplit:
    """Read `split.json`, or use the names in `run.json` for version 0.1.0, which wrote none."""
    if split_path.exists():
        return ManifestSplit(read_json(split_path, SplitManifest))
    return _FileNameSplit(split_path.parent, record, data_settings)


@dataclass(frozen=True)
class _FileNameSplit:
    """A `RunSplit` that matches images by the file names in `RunRecord.held_out`."""

    run_directory: Path
    record: RunRecord
    data_settings: DataSettings

    def find_held_out_images(self, source_dataset: Dataset) -> BoolArray:
        val_mask = self._match_held_out_names(source_dataset)
        if val_mask.any() and not self._is_unchanged(split_by_mask(source_dataset, val_mask)[0]):
            _log.warning(
                f"{source_dataset.source} has changed since {self.run_directory} was trained, and "
                "that run identifies its held-out images only by name. If files were renamed, "
                "`val` now contains training images."
            )
        return val_mask

    def find_val_changes(self, val: Dataset) -> ValChanges:
        names = self.record.held_out
        return ValChanges(len(names), sorted(set(names).difference(val.file_names.tolist())), 0)

    def load_manifest(self, *, allow_changed_data: bool = False) -> SplitManifest | None:
        """Rebuild the manifest from the run's training source, if that is readable."""
        data_settings, record = self.data_settings, self.record
        with suppress(InputError):
            reader, val = LabelledDatasetReader(data_settings.to_read_options()), None
            train = reader.read_dataset(data_settings.train or "", "train", record.classes)
            if record.held_out:
                train, val = split_by_mask(train, self._match_held_out_names(train))
            if allow_changed_data or self._is_unchanged(train):
                return SplitManifest.from_datasets(train, val)
        return None

    def _match_held_out_names(self, dataset: Dataset) -> BoolArray:
        return np.isin(dataset.file_names.tolist(), self.record.held_out)

    def _is_unchanged(self, train: Dataset) -> bool:
        """Return whether `train` and the unlabelled sources match the run's `train_fingerprint`."""
        data_settings = self.data_settings
        with suppress(InputError):
            read_options = ReadOptions(skip_bad=data_settings.skip_bad)
            unlabelled = [
                load_dataset(source, "unlabelled", read_options)
                for source in data_settings.unlabelled
            ]
            return compute_training_digest(train, unlabelled) == self.record.train_fingerprint
        return False
