"""`evaluate_corruptions`: compute a run's AP on corrupted copies of its images."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from divalign_cli.corruptions import (
    CORRUPTION_GROUPS,
    CORRUPTION_NAMES,
    check_corruption_available,
    resolve_names,
)
from divalign_cli.datasets import ReadOptions
from divalign_cli.engine.evaluation.robustness import (
    measure_robustness,
    sample_images,
    select_ap_metric,
)
from divalign_cli.engine.inference.cached_predictor import CachedPredictor
from divalign_cli.engine.training.data import load_evaluation_datasets
from divalign_cli.errors import InputError
from divalign_cli.reports.metric_tables import format_metric_heading
from divalign_cli.reports.plotting import check_plot_path
from divalign_cli.reports.robustness import plot_robustness
from divalign_cli.runs import find_run
from divalign_cli.runs.robustness import RobustnessScores, write_robustness_scores
from divalign_cli.runtime import distributed


@dataclass(frozen=True)
class CorruptionScores:
    """A run's AP under corruptions by domain, and the chart that shows it."""

    run: Path
    domains: dict[str, RobustnessScores]
    chart: Path

    def to_json(self) -> dict[str, Any]:
        domains = {name: robustness.to_json() for name, robustness in self.domains.items()}
        return {"run": str(self.run), "domains": domains, "chart": str(self.chart)}


def evaluate_corruptions(
    run: str | Path | None = None,
    *,
    test: Mapping[str, str | Path] | None = None,
    corruptions: Sequence[str] = (),
    metrics: Sequence[str] | None = None,
    iou: float | None = None,
    max_detections: int | None = None,
    sample: int | None = None,
    seed: int = 0,
    chart: str | Path | None = None,
    scale: str | float | None = None,
    reading: ReadOptions | None = None,
    device: str = "auto",
    force: bool = False,
) -> CorruptionScores:
    """Compute AP at each severity of `corruptions`, by default the 19 of ImageNet-C.

    Evaluates each domain in `test`, or else the run's source domain, which is its first. `sample`
    limits each domain to that many random images, selected with `seed`. `force` replaces a `chart`
    that divalign did not write.
    """
    corruption_names = resolve_names(corruptions) or [
        name for name in CORRUPTION_NAMES if name not in CORRUPTION_GROUPS["fourier"]
    ]
    for name in corruption_names:
        check_corruption_available(name)
    if sample is not None and sample < 1:
        raise InputError(f"--sample must be at least 1, not {sample}.")
    if seed < 0:
        raise InputError(f"--seed must be at least 0, not {seed}.")
    resolved_run = find_run(run)
    chart = Path(chart) if chart else resolved_run.robustness_plot_path
    check_plot_path(chart, force=force, advice="Choose another --chart")
    options = resolved_run.settings.eval.to_score_options()
    options = replace(
        options,
        metrics=(select_ap_metric(metrics, options),),
        iou=options.iou if iou is None else iou,
        max_detections=max_detections,
    )
    heading = format_metric_heading(options.metrics[0], options)
    predictor = CachedPredictor(resolved_run, device, max_detections, scale=scale)
    datasets = load_evaluation_datasets(resolved_run, test, reading, first_domain_only=True)
    domains = {
        domain: measure_robustness(
            predictor,
            domain,
            sample_images(dataset, sample, seed),
            corruption_names,
            options,
            heading,
        )
        for domain, dataset in datasets.items()
    }
    distributed.run_on_rank_zero(lambda: plot_robustness(domains, chart))
    distributed.run_on_rank_zero(lambda: write_robustness_scores(resolved_run, domains))
    return CorruptionScores(resolved_run.directory, domains, chart)
