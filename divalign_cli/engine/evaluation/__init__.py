"""Evaluation and calibration of a run or a results file, per domain."""

from divalign_cli.engine.evaluation.result import Evaluation
from divalign_cli.engine.evaluation.run_calibration import calibrate_trained_run

__all__ = ["Evaluation", "calibrate_trained_run"]
