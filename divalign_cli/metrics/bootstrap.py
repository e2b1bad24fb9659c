"""Bootstrap confidence intervals over images. See "Intervals" in docs/metrics.md."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from statistics import fmean
from typing import Any

import numpy as np

from divalign_cli.datasets.dataset import Dataset
from divalign_cli.errors import InputError
from divalign_cli.metrics.arrays import FloatArray
from divalign_cli.metrics.domain_scores import (
    BootstrapSamples,
    ConfidenceInterval,
    DomainScores,
    compute_confidence_interval,
)
from divalign_cli.metrics.options import AP_METRICS, ScoreOptions
from divalign_cli.metrics.precision import COCO_IOU_THRESHOLDS
from divalign_cli.metrics.weighted_metrics import WeightedMetric
from divalign_cli.structures import DetectionTable

DEFAULT_RESAMPLE_COUNT = 1000
MIN_RESAMPLE_COUNT, MAX_RESAMPLE_COUNT = 20, 10_000
BOOTSTRAP_SEED = 0
MAX_CHUNK_ELEMENTS = 2**21  # 16 MiB per float64 array
# About one second of computation. One operation is the cost of one true positive in one resample.
BOOTSTRAP_OPERATION_BUDGET = 30_000_000


@dataclass(frozen=True)
class MetricDifference:
    """The difference of two metric values, with its paired bootstrap confidence interval."""

    value: float | None
    interval: ConfidenceInterval | None

    def to_json(self) -> dict[str, Any]:
        return {"difference": self.value, "interval": self.interval and list(self.interval)}


def resolve_resample_count(resample_count: int | None) -> int:
    """Validate and return `resample_count`, or the default for None. 0 disables the bootstrap."""
    if resample_count and not MIN_RESAMPLE_COUNT <= resample_count <= MAX_RESAMPLE_COUNT:
        raise InputError(
            f"--bootstrap takes {MIN_RESAMPLE_COUNT} to {MAX_RESAMPLE_COUNT} resamples, such as "
            f"{DEFAULT_RESAMPLE_COUNT}, or 0 for no intervals; not {resample_count}."
        )
    return DEFAULT_RESAMPLE_COUNT if resample_count is None else resample_count


def choose_resample_count(
    evaluation_sets: Iterable[tuple[Dataset, DetectionTable]], options: ScoreOptions
) -> int:
    """Return the largest of 1000, 500 and 200 resamples that takes about a second, or else 0.

    The cost is estimated from the data size, not timed, so the output is the same on any machine.
    """
    ap_metrics = [name for name in options.metrics if name in AP_METRICS]
    curve_count = sum(
        len(COCO_IOU_THRESHOLDS) if name.endswith("map") else 1 for name in ap_metrics
    )
    operations_per_resample = 0.0
    for ground_truth, detections in evaluation_sets:
        operations_per_metric = len(detections.scores) / 50 + len(ground_truth.classes) * 5
        operations_per_resample += len(ground_truth) + curve_count * len(ground_truth.labels)
        operations_per_resample += (
            curve_count + len(options.metrics) - len(ap_metrics)
        ) * operations_per_metric
    return next(
        (
            resample_count
            for resample_count in (DEFAULT_RESAMPLE_COUNT, 500, 200)
            if resample_count * operations_per_resample <= BOOTSTRAP_OPERATION_BUDGET
        ),
        0,
    )


def generate_bootstrap_weights(
    image_count: int, resample_count: int, chunk_size: int
) -> Iterator[FloatArray]:
    """Yield how often each image is sampled, as (`image_count`, up to `chunk_size`) arrays.

    The samples depend only on `image_count`, so the resamples of any two detectors are paired.
    """
    rng = np.random.default_rng(BOOTSTRAP_SEED)
    for start in range(0, resample_count, chunk_size):
        resamples = (
            rng.integers(image_count, size=image_count)
            for _ in range(min(chunk_size, resample_count - start))
        )
        yield np.stack(
            [np.bincount(indices, minlength=image_count) for indices in resamples], 1, dtype=float
        )


def bootstrap_metrics(
    weighted_metrics: Mapping[str, WeightedMetric],
    ground_truth: Dataset,
    detection_count: int,
    resample_count: int,
) -> BootstrapSamples:
    """Evaluate each metric on each resample, over all classes and per class.

    `detection_count` is the number of detections at or above the score threshold. It is used only
    to choose a chunk size that bounds the memory.
    """
    # With one image, all resamples are identical and the interval would have zero width.
    if not resolve_resample_count(resample_count) or len(ground_truth) < 2:
        return {}
    max_row_count = max(
        len(ground_truth), len(ground_truth.labels), len(ground_truth.classes), detection_count
    )
    value_chunks: dict[str, list[FloatArray]] = {metric: [] for metric in weighted_metrics}
    for weights in generate_bootstrap_weights(
        len(ground_truth), resample_count, max(1, MAX_CHUNK_ELEMENTS // max_row_count)
    ):
        for metric, weighted_metric in weighted_metrics.items():
            value_chunks[metric].append(weighted_metric(weights))
    return {
        (metric, class_name): samples
        for metric, chunks in value_chunks.items()
        for class_name, samples in zip(
            (None, *ground_truth.classes), np.hstack(chunks), strict=True
        )
    }


def compute_metric_difference(
    candidate_scores: Sequence[DomainScores],
    baseline_scores: Sequence[DomainScores],
    metric: str,
    class_name: str | None = None,
) -> MetricDifference:
    """Return the mean `metric` of `candidate_scores` minus that of `baseline_scores`.

    The metric is taken over all classes, or for `class_name` if that is given.
    """
    score_groups = (candidate_scores, baseline_scores)
    values = [
        [
            value
            for run_scores in group
            if (value := run_scores.get_value(metric, class_name)) is not None
        ]
        for group in score_groups
    ]
    if not all(
        0 < len(group_values) == len(group)
        for group_values, group in zip(values, score_groups, strict=True)
    ):
        return MetricDifference(None, None)
    difference = fmean(values[0]) - fmean(values[1])
    if any(
        (metric, class_name) not in scores.bootstrap_samples
        for scores in (*candidate_scores, *baseline_scores)
    ):
        return MetricDifference(difference, None)
    candidate_samples, baseline_samples = (
        np.mean([run_scores.bootstrap_samples[metric, class_name] for run_scores in group], axis=0)
        for group in score_groups
    )
    return MetricDifference(
        difference,
        compute_confidence_interval(
            difference, candidate_samples - baseline_samples, lower_bound=-1
        ),
    )
