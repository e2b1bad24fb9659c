"""Read and write a calibrator's JSON file."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any, Self

import msgspec

from divalign_cli.calibration.calibrators import Calibrator, deserialize_calibrator
from divalign_cli.calibration.thresholds import ClassThresholds
from divalign_cli.errors import InputError
from divalign_cli.runtime.files import read_json, write_json


class _FitMetadata(msgspec.Struct, omit_defaults=True):
    """The JSON keys other than the calibrator's parameters. `StoredCalibrator` documents them."""

    fitted_on: str
    iou: float
    threshold: float
    thresholds: ClassThresholds | None = None
    also_fitted_on: tuple[str, ...] = ()
    without_those: dict[str, Any] | None = None  # `StoredCalibrator.primary_set_calibrator`


@dataclass(frozen=True)
class StoredCalibrator:
    """A calibrator, with the metadata needed to cross-validate it on its fitting data."""

    calibrator: Calibrator
    fitted_on: str  # the fingerprint of the primary fitting set
    iou: float
    threshold: float
    thresholds: ClassThresholds | None = None  # per class; a run stores them in a separate file
    also_fitted_on: tuple[str, ...] = ()  # additional sets, possibly too small to cross-validate
    # Fitted on the primary set only, to evaluate the additional sets out of sample.
    primary_set_calibrator: Calibrator | None = None

    @classmethod
    def from_file(cls, path: Path) -> Self:
        metadata = read_json(path, _FitMetadata)
        calibrator = deserialize_calibrator(read_json(path, dict))
        primary_set_calibrator = (
            deserialize_calibrator(metadata.without_those) if metadata.without_those else None
        )
        return cls(
            calibrator,
            metadata.fitted_on,
            metadata.iou,
            metadata.threshold,
            metadata.thresholds,
            metadata.also_fitted_on,
            primary_set_calibrator,
        )

    @classmethod
    def is_valid_file(cls, path: Path) -> bool:
        try:
            cls.from_file(path)
        except InputError:
            return False
        return True

    def write_file(self, path: Path) -> None:
        primary_set_json = (
            self.primary_set_calibrator.to_json() if self.primary_set_calibrator else None
        )
        metadata = _FitMetadata(
            self.fitted_on,
            self.iou,
            self.threshold,
            self.thresholds,
            self.also_fitted_on,
            primary_set_json,
        )
        write_json(path, self.calibrator.to_json() | msgspec.to_builtins(metadata))
