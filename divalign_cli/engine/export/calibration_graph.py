# mypy: ignore-errors
"""Score calibrators as ONNX graphs, separate from the traced network so a refit needs no retrace.

onnxscript compiles the `@script` functions; Python never executes them.
"""

import numpy as np
import onnx
from onnxscript import FLOAT, script
from onnxscript import opset18 as op

from divalign_cli.calibration import (
    Calibrator,
    IsotonicCalibrator,
    PlattCalibrator,
    TemperatureCalibrator,
)
from divalign_cli.calibration.calibrators import LOGIT_EPSILON
from divalign_cli.errors import InputError

_MAX_SCORE = 1 - LOGIT_EPSILON


def build_calibration_graph(
    calibrator: Calibrator,
) -> tuple[onnx.GraphProto, dict[str, np.ndarray]]:
    """Return a graph that calibrates the (N,) input `raw`, and the values of its other inputs.

    A raw score of 0 marks a padding row and stays 0. No other score is mapped to 0.
    """
    match calibrator:
        case TemperatureCalibrator() | PlattCalibrator():
            script_function, parameters = (
                _apply_platt_scaling,
                {"slope": calibrator.slope, "bias": calibrator.bias},
            )
        case IsotonicCalibrator(raw, calibrated):
            # A sum of clipped linear ramps. The first spans [-2, -1], so it is a constant offset.
            knots, levels = np.array([-2, *raw], np.float32), np.array([0, *calibrated])
            widths = np.maximum(np.diff(knots), np.finfo(np.float32).tiny)
            widths[0] = 1
            script_function = _apply_isotonic_ramps
            parameters = {"starts": knots[:-1], "widths": widths, "rises": np.diff(levels)}
        case _:
            raise InputError(f"{calibrator.format_description()} cannot be exported. Use --raw.")
    constants = {name: np.array(value, np.float32) for name, value in parameters.items()}
    return script_function.to_model_proto().graph, constants


@script()
def _apply_platt_scaling(raw: FLOAT[None], slope: FLOAT, bias: FLOAT) -> FLOAT[None]:
    clipped_scores = op.Clip(raw, LOGIT_EPSILON, _MAX_SCORE)
    calibrated = op.Sigmoid(slope * (op.Log(clipped_scores) - op.Log(1.0 - clipped_scores)) + bias)
    return op.Max(calibrated, LOGIT_EPSILON) * op.Sign(raw)


@script()
def _apply_isotonic_ramps(
    raw: FLOAT[None], starts: FLOAT[None], widths: FLOAT[None], rises: FLOAT[None]
) -> FLOAT[None]:
    ramp_fractions = op.Clip((op.Unsqueeze(raw, [1]) - starts) / widths, 0.0, 1.0)
    calibrated = op.ReduceSum(ramp_fractions * rises, [1], keepdims=0)
    return op.Max(calibrated, LOGIT_EPSILON) * op.Sign(raw)
