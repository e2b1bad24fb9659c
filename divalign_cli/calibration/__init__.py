"""Calibrators and thresholds: fitting, applying and storing them. See docs/metrics.md."""

from divalign_cli.calibration.calibrators import CALIBRATION_METHODS as CALIBRATION_METHODS
from divalign_cli.calibration.calibrators import Calibrator as Calibrator
from divalign_cli.calibration.calibrators import IsotonicCalibrator as IsotonicCalibrator
from divalign_cli.calibration.calibrators import PlattCalibrator as PlattCalibrator
from divalign_cli.calibration.calibrators import TemperatureCalibrator as TemperatureCalibrator
from divalign_cli.calibration.calibrators import deserialize_calibrator as deserialize_calibrator
from divalign_cli.calibration.fitting import CrossValidated as CrossValidated
from divalign_cli.calibration.fitting import fit_calibrator as fit_calibrator
from divalign_cli.calibration.serialization import StoredCalibrator as StoredCalibrator
from divalign_cli.calibration.threshold_constraints import (
    ThresholdConstraint as ThresholdConstraint,
)
from divalign_cli.calibration.thresholds import fit_thresholds as fit_thresholds
