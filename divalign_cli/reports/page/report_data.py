"""The metrics and run data that the report's templates render."""

from collections import Counter
from dataclasses import dataclass, replace
from datetime import UTC, date, datetime
from functools import cached_property
from typing import Any, Self

from divalign_cli.calibration import Calibrator, ThresholdConstraint
from divalign_cli.calibration.thresholds import ClassThresholds, get_threshold_constraint
from divalign_cli.datasets import Dataset
from divalign_cli.engine.evaluation.domains import Domain, EvaluationInput
from divalign_cli.metrics import AP_METRICS, DomainScores, ReliabilityBins, ScoreOptions
from divalign_cli.metrics.bootstrap import compute_metric_difference
from divalign_cli.metrics.error_analysis import ErrorAnalysis, analyze_errors
from divalign_cli.metrics.operating_point import ConfusionMatrixCounts, compute_confusion_matrix
from divalign_cli.reports.metric_tables import (
    format_metric_heading,
    format_signed_percent,
    format_with_interval,
)
from divalign_cli.runs import Run
from divalign_cli.runs.robustness import RobustnessScores, read_robustness_scores
from divalign_cli.structures import VAL_DOMAIN

_FALSE_POSITIVES_PER_DOMAIN = 6


@dataclass(frozen=True)
class DomainReportData:
    """The reliability bins and error analysis of one domain, which need its ground truth."""

    ground_truth: Dataset
    raw_reliability: ReliabilityBins
    calibrated_reliability: ReliabilityBins | None
    error_analysis: ErrorAnalysis
    confusions: ConfusionMatrixCounts

    @classmethod
    def from_domain(cls, domain: Domain, evaluation_input: EvaluationInput) -> Self:
        options = evaluation_input.options
        stored_calibrator = evaluation_input.stored_calibrator
        thresholds = evaluation_input.raw_thresholds
        return cls(
            domain.ground_truth,
            domain.compute_reliability(options, None),
            domain.compute_reliability(options, stored_calibrator) if stored_calibrator else None,
            analyze_errors(
                domain.ground_truth, domain.detections, options, _FALSE_POSITIVES_PER_DOMAIN
            ),
            compute_confusion_matrix(
                domain.ground_truth, domain.get_thresholded_detections(thresholds), options.iou
            ),
        )


@dataclass(frozen=True)
class ReportData:
    """The template context of a report on a run, or on another detector's results file."""

    name: str
    run: Run | None
    options: ScoreOptions
    calibrator: Calibrator | None
    thresholds: ClassThresholds
    operating_point_description: str  # describes which thresholds were applied
    scores: dict[str, DomainScores]
    domains: dict[str, DomainReportData]  # empty if `scores` are the run's stored metrics
    source_domain: str  # the baseline for the other domains; may be absent from `scores`
    robustness: dict[str, RobustnessScores]
    training_log: list[dict[str, Any]]
    warnings: list[str]  # warnings logged during training

    @classmethod
    def from_evaluation_input(
        cls, name: str, evaluation_input: EvaluationInput, resample_count: int
    ) -> Self:
        evaluation_input = replace(
            evaluation_input, options=build_report_score_options(evaluation_input.options)
        )
        run, stored_calibrator = evaluation_input.run, evaluation_input.stored_calibrator
        calibrator = stored_calibrator.calibrator if stored_calibrator else None
        thresholds = (run.read_thresholds() if run else evaluation_input.thresholds) or {}
        return cls(
            name=name,
            run=run,
            options=evaluation_input.options,
            calibrator=calibrator,
            thresholds={
                class_name: threshold.replace_raw_score(threshold.raw, calibrator)
                for class_name, threshold in thresholds.items()
            },
            operating_point_description=evaluation_input.operating_point_description.replace(
                "`", ""
            ),
            scores=evaluation_input.compute_scores(resample_count),
            domains={
                domain_name: DomainReportData.from_domain(domain, evaluation_input)
                for domain_name, domain in evaluation_input.domains.items()
            },
            source_domain=VAL_DOMAIN,
            robustness=read_robustness_scores(run) if run else {},
            training_log=run.read_log() if run else [],
            warnings=run.read_warnings() if run else [],
        )

    @classmethod
    def from_stored_scores(cls, name: str, run: Run, scores: dict[str, DomainScores]) -> Self:
        """Build a report without the sections that need the run's images or annotations."""
        options = next(iter(scores.values())).options
        evaluation_input = EvaluationInput(run, {}, options, run.read_calibrator())
        return replace(
            cls.from_evaluation_input(name, evaluation_input, 0),
            options=options,
            scores=scores,
            operating_point_description="The output of divalign predict when these were stored.",
        )

    @property
    def finish_date(self) -> date:
        assert self.run
        return datetime.fromtimestamp(self.run.record.finished_at or 0, UTC).date()

    @property
    def value_range(self) -> list[float]:
        return self.run.settings.input.value_range if self.run else []

    @property
    def threshold_constraint(self) -> ThresholdConstraint:
        return get_threshold_constraint(self.thresholds)

    @property
    def metric_headings(self) -> dict[str, str]:
        return {name: format_metric_heading(name, self.options) for name in self.options.metrics}

    @property
    def target_domains(self) -> list[str]:
        """The domains to compare with `source_domain`; empty if that was not evaluated."""
        return [
            name
            for name in self.scores
            if name != self.source_domain and self.source_domain in self.scores
        ]

    @cached_property
    def class_object_counts(self) -> dict[str, int]:
        """The object count of each class over all domains, in descending order."""
        object_counts: Counter[str] = Counter()
        for scores in self.scores.values():
            object_counts.update(
                {name: counts.object_count for name, counts in scores.per_class_counts.items()}
            )
        return dict(object_counts.most_common())

    def get_scored_classes(self, metric: str) -> list[str]:
        """Return the classes that have objects or a value of `metric` in some domain."""
        return [
            name
            for name, object_count in self.class_object_counts.items()
            if object_count
            or any(scores.get_value(metric, name) is not None for scores in self.scores.values())
        ]

    def format_target_difference(self, target_domain: str, metric: str) -> tuple[str, str | None]:
        """Format `metric` on `target_domain` minus its value on the source domain.

        Also return "better" or "worse" if the confidence interval excludes 0, else None.
        """
        difference = compute_metric_difference(
            [self.scores[target_domain]], [self.scores[self.source_domain]], metric
        )
        text = format_with_interval(difference.value, difference.interval, format_signed_percent)
        if difference.interval is None or difference.interval[0] <= 0 <= difference.interval[1]:
            return text, None
        return text, "better" if (difference.interval[0] > 0) == (metric in AP_METRICS) else "worse"


def build_report_score_options(score_options: ScoreOptions) -> ScoreOptions:
    """Return `score_options` with an AP metric and D-ECE included, and `coco` replaced by `map`."""
    score_options = replace(
        score_options, metrics=tuple(name.replace("coco", "map") for name in score_options.metrics)
    )
    return replace(
        score_options, metrics=(*score_options.ap_metrics, "d-ece", *score_options.metrics)
    )
