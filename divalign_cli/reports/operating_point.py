"""Tables of precision and recall at the operating point, and of the per-class thresholds."""

from collections.abc import Mapping

from rich.console import Group

from divalign_cli.calibration.thresholds import (
    ClassThreshold,
    ClassThresholds,
    get_threshold_constraint,
)
from divalign_cli.engine.evaluation import Evaluation
from divalign_cli.metrics.operating_point import OperatingPointCounts
from divalign_cli.reports.metric_tables import (
    MAX_DISPLAYED_CLASSES,
    MetricTable,
    MetricTableRow,
    build_domain_metrics_table,
    build_per_class_table,
    format_percent,
)


def build_evaluation_tables(evaluation: Evaluation, per_class: bool = False) -> Group:
    """Build the tables that `train` and `eval` print."""
    tables = [
        build_domain_metrics_table(evaluation.domains),
        "",
        build_operating_point_table(evaluation, per_class),
    ]
    if per_class:
        tables += ["", build_per_class_table(evaluation.domains)]
    return Group(*tables)  # type: ignore[arg-type]


def build_operating_point_table(evaluation: Evaluation, per_class: bool = False) -> MetricTable:
    """Build a table with one row per domain and one per class.

    Above `MAX_DISPLAYED_CLASSES` classes, the class rows appear only if `per_class` is true.
    """
    rows, footnote = (
        [],
        f"{evaluation.operating_point_description} Precision and recall in percent.",
    )
    for domain, scores in evaluation.domains.items():
        assert scores.deployed
        rows.append(
            MetricTableRow(
                (domain, "all classes"), [format_operating_point_cells(scores.deployed.overall)]
            )
        )
        counts_by_class = {
            name: counts
            for name, counts in scores.deployed.per_class.items()
            if counts.object_count or counts.detections
        }
        if len(scores.per_class) > 1 and (
            per_class or len(counts_by_class) <= MAX_DISPLAYED_CLASSES
        ):
            rows += [
                MetricTableRow(
                    (domain, name),
                    [format_operating_point_cells(counts)],
                    is_low_support=name in scores.thin_classes,
                )
                for name, counts in counts_by_class.items()
            ]
    return MetricTable(("Domain", "Class"), rows, footnote)


def format_operating_point_cells(metrics: OperatingPointCounts) -> Mapping[str, str]:
    false_positive_rate = metrics.false_alarms_per_image
    return {
        "Objects": f"{metrics.object_count:,}",
        "Returned": f"{metrics.detections:,}",
        "Precision": format_percent(metrics.precision),
        "Recall": format_percent(metrics.recall),
        "False positives/image": format(
            false_positive_rate, ".2g" if 0 < false_positive_rate < 0.01 else ".2f"
        ),
    }


def build_thresholds_table(thresholds: ClassThresholds) -> MetricTable:
    """Build a table of each class's calibrated and raw threshold."""
    rows = [
        MetricTableRow(
            (name, format_threshold_source(threshold)),
            [{"Calibrated": f"{threshold.delivered:.3f}", "Raw": f"{threshold.raw:.3f}"}],
        )
        for name, threshold in thresholds.items()
    ]
    footnote = (
        f"The minimum score of each class, "
        f"fitted for {get_threshold_constraint(thresholds)}. "
        "Metrics on the fitting images are slightly optimistic."
    )
    return MetricTable(("Class", "Fitted on"), rows, footnote)


def format_threshold_source(threshold: ClassThreshold) -> str:
    return "edited" if threshold.is_edited else "all classes" if threshold.pooled else "this class"
