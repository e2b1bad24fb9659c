"""The result of an evaluation."""

import logging
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from divalign_cli.engine.evaluation.domains import EvaluationInput
from divalign_cli.metrics import DomainScores
from divalign_cli.metrics.bootstrap import DEFAULT_RESAMPLE_COUNT, choose_resample_count

_log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Evaluation:
    """The metrics of a run or a results file on each of its domains."""

    run: Path | None  # None for a results file
    domains: dict[str, DomainScores]
    resample_count: int = 0  # the number of bootstrap resamples used for the confidence intervals
    operating_point_description: str = (
        ""  # states which detections the `deployed` metrics are computed on
    )
    # By domain, the number of its images that the run was trained on. Empty for a results file.
    training_overlap_counts: dict[str, int | None] = field(default_factory=dict)
    # By domain, the number that `--scale` would take, or "fit". None for a results file.
    scales: dict[str, float | str | None] = field(default_factory=dict)

    @classmethod
    def from_input(cls, evaluation_input: EvaluationInput, resamples: int | None = 0) -> Evaluation:
        """Compute the metrics of each domain, with `resamples` bootstrap resamples.

        With None, a run gets as many as the bootstrap's time budget allows, and a results file 0.
        """
        resamples = (
            _choose_default_resample_count(evaluation_input) if resamples is None else resamples
        )
        run_directory = evaluation_input.run.directory if evaluation_input.run else None
        training_overlap_counts = {
            name: domain.training_overlap_count
            for name, domain in evaluation_input.domains.items()
            if evaluation_input.run
        }
        return cls(
            run_directory,
            evaluation_input.compute_scores(resamples),
            resamples,
            evaluation_input.operating_point_description,
            training_overlap_counts,
            {name: domain.scale for name, domain in evaluation_input.domains.items()},
        )

    def to_json(self) -> dict[str, Any]:
        domains = {name: scores.to_json() for name, scores in self.domains.items()}
        for name, count in self.training_overlap_counts.items():
            domains[name]["trained_on"] = count
            domains[name]["scale"] = self.scales[name]
        intervals = None
        if self.resample_count:
            by_domain = {name: scores.to_intervals_json() for name, scores in self.domains.items()}
            intervals = {"resamples": self.resample_count, "domains": by_domain}
        return {"run": self.run and str(self.run), "domains": domains, "intervals": intervals}


def _choose_default_resample_count(evaluation_input: EvaluationInput) -> int:
    if evaluation_input.run is None:
        return 0
    evaluation_sets = [
        (domain.ground_truth, domain.detections) for domain in evaluation_input.domains.values()
    ]
    if not (resamples := choose_resample_count(evaluation_sets, evaluation_input.options)):
        _log.info(
            "Skipped the confidence intervals, which are slow on this data. To compute them, "
            "pass --bootstrap %d.",
            DEFAULT_RESAMPLE_COUNT,
        )
    return resamples
