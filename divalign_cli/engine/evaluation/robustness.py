"""Evaluation of a run's AP on corrupted copies of a domain."""

from collections.abc import Sequence
from itertools import product

import numpy as np

from divalign_cli.corruptions import SEVERITIES
from divalign_cli.datasets import Dataset, select_subset
from divalign_cli.engine.inference.cached_predictor import CachedPredictor
from divalign_cli.errors import InputError
from divalign_cli.metrics import AP_METRICS, ScoreOptions, score
from divalign_cli.runs.robustness import RobustnessScores
from divalign_cli.runtime.progress import track_progress


def select_ap_metric(requested_metrics: Sequence[str] | None, run_options: ScoreOptions) -> str:
    """Return the single AP metric in `requested_metrics`, or else the run's first AP metric."""
    if not requested_metrics:
        return run_options.ap_metrics[0]
    if len(requested_metrics) > 1 or requested_metrics[0] not in AP_METRICS:
        raise InputError(
            f"--corruptions takes one --metric from {', '.join(AP_METRICS)}; "
            f"got {', '.join(requested_metrics)}."
        )
    return requested_metrics[0]


def sample_images(dataset: Dataset, count: int | None, seed: int) -> Dataset:
    """Return a random subset of `count` images, or all images if `count` is None."""
    subset = select_subset(
        dataset, np.sort(np.random.default_rng(seed).permutation(len(dataset))[:count])
    )
    if subset.ignored.all():
        raise InputError(
            f"The images sampled from {dataset.source} have no objects. Increase --sample."
        )
    return subset


def measure_robustness(
    predictor: CachedPredictor,
    domain_name: str,
    ground_truth: Dataset,
    corruption_names: Sequence[str],
    options: ScoreOptions,
    heading: str,
) -> RobustnessScores:
    """Compute AP on the clean images, and under each of `corruption_names` at each severity."""
    (metric,) = options.metrics
    ap_by_variant: dict[tuple[str, int] | None, float] = {}
    variants = [None, *product(corruption_names, SEVERITIES)]
    with track_progress(f"Corrupting {domain_name}", len(variants)) as progress:
        for variant in variants:
            table = predictor.predict_dataset(ground_truth, corruption=variant)
            ap_by_variant[variant] = score(ground_truth, table, options).values[metric] or 0.0
            progress.advance()
    corrupted = {
        name: [ap_by_variant[name, severity] for severity in SEVERITIES]
        for name in corruption_names
    }
    training_corruptions = predictor.run.record.corruptions
    return RobustnessScores(
        metric, heading, len(ground_truth), ap_by_variant[None], corrupted, training_corruptions
    )
