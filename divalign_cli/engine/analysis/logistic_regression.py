"""L2-regularised logistic regression on one feature, with a per-class offset."""

from typing import Self

import msgspec
import numpy as np

from divalign_cli.calibration.calibrators import sigmoid
from divalign_cli.metrics.arrays import BoolArray, FloatArray, IndexArray

_BIAS_PENALTY, _SLOPE_PENALTY = 0.01, 1.0
_OFFSET_PENALTY = 2.0  # shrinks the offsets of classes with few examples towards 0


class LogisticRegression(msgspec.Struct, frozen=True):
    """Predicts the probability `sigmoid(bias + slope * (value - center) + offsets[label])`."""

    center: float = msgspec.field(name="centre")
    bias: float
    slope: float
    offsets: list[float]

    @classmethod
    def fit(
        cls, values: FloatArray, outcomes: BoolArray, labels: IndexArray, class_count: int
    ) -> Self:
        from scipy.optimize import minimize

        center = float(values.mean())
        values = values - center
        penalties = np.array([_BIAS_PENALTY, _SLOPE_PENALTY, *[_OFFSET_PENALTY] * class_count])

        def compute_loss_and_gradient(weights: FloatArray) -> tuple[float, FloatArray]:
            logits = weights[0] + weights[1] * values + weights[2:][labels]
            errors = sigmoid(logits) - outcomes
            loss = (np.logaddexp(0, logits) - outcomes * logits).sum() + penalties @ weights**2 / 2
            gradient = np.r_[
                errors.sum(), errors @ values, np.bincount(labels, errors, class_count)
            ]
            return float(loss), gradient + penalties * weights

        initial_weights = np.zeros(len(penalties))
        bias, slope, *offsets = minimize(
            compute_loss_and_gradient, initial_weights, jac=True, method="L-BFGS-B"
        ).x
        return cls(center, float(bias), float(slope), list(map(float, offsets)))

    def __call__(self, values: FloatArray, labels: np.ndarray | int = 0) -> FloatArray:
        logits = self.bias + self.slope * (values - self.center)
        return sigmoid(logits + np.array(self.offsets)[labels])
