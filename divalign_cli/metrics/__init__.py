"""AP, LRP and calibration errors, all computed from one `Matcher`. See docs/metrics.md."""

from importlib import import_module
from typing import Any

from divalign_cli.metrics.calibration_errors import ReliabilityBins as ReliabilityBins
from divalign_cli.metrics.domain_scores import DomainScores as DomainScores
from divalign_cli.metrics.options import AP_METRICS as AP_METRICS
from divalign_cli.metrics.options import METRICS as METRICS
from divalign_cli.metrics.options import ScoreOptions as ScoreOptions
from divalign_cli.metrics.ranking import DEFAULT_MAX_DETECTIONS as DEFAULT_MAX_DETECTIONS
from divalign_cli.metrics.ranking import compute_max_detections as compute_max_detections
from divalign_cli.metrics.scoring import reliability as reliability
from divalign_cli.metrics.scoring import score as score

_LAZY_EXPORTS = {"fit_calibrator": "calibration", "read_results": "datasets.results"}


def __getattr__(name: str) -> Any:
    """Import the documented re-exports lazily, because `calibration` imports this package."""
    if name not in _LAZY_EXPORTS:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(import_module(f"divalign_cli.{_LAZY_EXPORTS[name]}"), name)
