"""Calibrators: non-decreasing maps from a raw score to the probability of a true positive."""

from abc import ABC, abstractmethod
from dataclasses import dataclass
from itertools import pairwise
from typing import Annotated, Any, ClassVar

import msgspec
import numpy as np
from numpy.typing import ArrayLike

from divalign_cli.errors import InputError, validate_names
from divalign_cli.metrics.arrays import FloatArray
from divalign_cli.metrics.matching import Matcher

LOGIT_EPSILON = 1e-7  # keeps the logits of 0 and 1 finite

_PositiveFloat = Annotated[float, msgspec.Meta(gt=0, le=1e12)]
_FiniteFloat = Annotated[float, msgspec.Meta(ge=-1e12, le=1e12)]
_Probabilities = tuple[Annotated[float, msgspec.Meta(ge=0, le=1)], ...]


def logit(scores: ArrayLike, eps: float = LOGIT_EPSILON) -> FloatArray:
    clipped = np.clip(np.asarray(scores, np.float64), eps, 1 - eps)
    return np.log(clipped) - np.log1p(-clipped)


def sigmoid(logits: FloatArray) -> FloatArray:
    return np.exp(-np.logaddexp(0, -logits))


def apply_platt_scaling(scores: ArrayLike, slope: float, bias: float) -> FloatArray:
    return sigmoid(slope * logit(scores) + bias)


class Calibrator(ABC):
    """A non-decreasing map from a raw score to the probability of a true positive."""

    method: ClassVar[str]
    cross_validated: ClassVar[bool] = False

    @abstractmethod
    def __call__(self, scores: ArrayLike) -> FloatArray:
        """Return the calibrated value of each raw score."""

    @abstractmethod
    def format_description(self) -> str:
        """Return a short description of the method and its parameters."""

    def calibrate_ranked_scores(self, matcher: Matcher) -> FloatArray:
        """Return the calibrated score of each detection in `matcher.ranking`."""
        return self(matcher.ranking.scores)

    def to_json(self) -> dict[str, Any]:
        """Return the JSON object that `deserialize_calibrator` reads."""
        return {"method": self.method, **msgspec.json.decode(msgspec.json.encode(self))}


@dataclass(frozen=True)
class TemperatureCalibrator(Calibrator):
    """Temperature scaling: Platt scaling with a slope of 1 / temperature and no bias."""

    method: ClassVar[str] = "temperature"
    bias: ClassVar[float] = 0.0
    temperature: _PositiveFloat

    @property
    def slope(self) -> float:
        return 1 / self.temperature

    def __call__(self, scores: ArrayLike) -> FloatArray:
        return apply_platt_scaling(scores, self.slope, self.bias)

    def format_description(self) -> str:
        return f"temperature scaling (T = {self.temperature:.3g})"


@dataclass(frozen=True)
class PlattCalibrator(Calibrator):
    """Platt scaling: a linear map of the score's logit."""

    method: ClassVar[str] = "platt"
    slope: _PositiveFloat
    bias: _FiniteFloat

    def __call__(self, scores: ArrayLike) -> FloatArray:
        return apply_platt_scaling(scores, self.slope, self.bias)

    def format_description(self) -> str:
        return f"Platt scaling (slope {self.slope:.3g}, bias {self.bias:.3g})"


@dataclass(frozen=True)
class IsotonicCalibrator(Calibrator):
    """Isotonic regression: linear between the points (raw, calibrated), constant outside."""

    method: ClassVar[str] = "isotonic"
    raw: _Probabilities
    calibrated: _Probabilities

    def __post_init__(self) -> None:
        if not 0 < len(self.raw) == len(self.calibrated):
            raise ValueError("`raw` and `calibrated` must have the same nonzero length")
        if any(previous >= current for previous, current in pairwise(self.raw)):
            raise ValueError("`raw` must be strictly increasing")
        if any(previous > current for previous, current in pairwise(self.calibrated)):
            raise ValueError("`calibrated` must be non-decreasing")

    def __call__(self, scores: ArrayLike) -> FloatArray:
        return np.interp(np.asarray(scores, np.float64), self.raw, self.calibrated)

    def format_description(self) -> str:
        level_count = len(set(self.calibrated))
        return f"isotonic regression ({level_count} level{'s' * (level_count != 1)})"


_CALIBRATOR_CLASSES: dict[str, Any] = {
    calibrator_class.method: calibrator_class
    for calibrator_class in (TemperatureCalibrator, PlattCalibrator, IsotonicCalibrator)
}
CALIBRATION_METHODS = tuple(_CALIBRATOR_CLASSES)


class _MethodHeader(msgspec.Struct):
    method: str


def deserialize_calibrator(document: Any) -> Calibrator:
    """Rebuild a calibrator from its `to_json()` output. Unknown keys are ignored."""
    try:
        method = msgspec.convert(document, _MethodHeader).method
        validate_names("calibrator", [method], CALIBRATION_METHODS)
        return msgspec.convert(document, _CALIBRATOR_CLASSES[method])
    except msgspec.ValidationError as error:
        raise InputError(
            f"The stored calibrator is invalid: {error}. Fit it again with `divalign calibrate`."
        ) from error
