"""`robustness.json`: a run's AP under each corruption and severity (Michaelis et al. 2019)."""

import logging
from collections.abc import Iterable
from dataclasses import asdict, dataclass
from statistics import fmean
from typing import Any

from divalign_cli.corruptions import IMAGENET_C_15
from divalign_cli.runs.run import Run
from divalign_cli.runtime.files import read_json, write_json

_log = logging.getLogger(__name__)


@dataclass(frozen=True)
class RobustnessScores:
    """One run's AP on one domain, clean and under corruptions."""

    metric: str
    heading: str  # the metric's name in tables
    images: int  # the number of evaluated images
    clean: float
    corrupted: dict[str, list[float]]  # by corruption, for severities 1 to 5
    trained_on: tuple[str, ...]  # the corruptions applied in training

    @property
    def corruption_means(self) -> dict[str, float]:
        return {name: fmean(values) for name, values in self.corrupted.items()}

    @property
    def means(self) -> dict[str, float | None]:
        """Mean APs. mPC and rPC are None unless all 15 ImageNet-C corruptions were evaluated.

        "trained" and "unseen" average the evaluated corruptions that were, and were not, applied in
        training.
        """
        mpc = (
            self._compute_mean(IMAGENET_C_15) if set(IMAGENET_C_15) <= set(self.corrupted) else None
        )
        return {
            "mpc": mpc,
            "rpc": mpc / self.clean if mpc is not None and self.clean else None,
            "trained": self._compute_mean(
                name for name in self.corrupted if name in self.trained_on
            ),
            "unseen": self._compute_mean(
                name for name in self.corrupted if name not in self.trained_on
            ),
        }

    def to_json(self) -> dict[str, Any]:
        corruptions = {
            name: {"severities": values, "mean": fmean(values), "trained": name in self.trained_on}
            for name, values in self.corrupted.items()
        }
        summary = {"metric": self.metric, "images": self.images, "clean": self.clean}
        return summary | self.means | {"corruptions": corruptions}

    def _compute_mean(self, names: Iterable[str]) -> float | None:
        values = [value for name in names for value in self.corrupted[name]]
        return fmean(values) if values else None


def write_robustness_scores(run: Run, domains: dict[str, RobustnessScores]) -> None:
    """Save the results for `report`, or log a warning if the run directory is not writable."""
    path = run.robustness_scores_path
    try:
        write_json(path, {name: asdict(scores) | scores.means for name, scores in domains.items()})
    except OSError as error:
        _log.warning("The scores were not stored in %s: %s.", path, error.strerror)


def read_robustness_scores(run: Run) -> dict[str, RobustnessScores]:
    """Return the saved results by domain; empty if robustness has not been evaluated."""
    path = run.robustness_scores_path
    return read_json(path, dict[str, RobustnessScores]) if path.exists() else {}
