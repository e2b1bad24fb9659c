"""The HTML report of a detector: one self-contained file without scripts."""

from pathlib import Path

from divalign_cli.corruptions import SEVERITIES
from divalign_cli.metrics.domain_scores import MIN_OBJECTS_PER_CLASS
from divalign_cli.reports.metric_tables import (
    format_class_support_warnings,
    format_metrics_footnote,
    format_percent,
    format_with_interval,
)
from divalign_cli.reports.operating_point import (
    format_operating_point_cells,
    format_threshold_source,
)
from divalign_cli.reports.page import charts
from divalign_cli.reports.page.confusion import build_confusion_matrix
from divalign_cli.reports.page.false_positives import crop_false_positive
from divalign_cli.reports.page.report_data import ReportData
from divalign_cli.reports.page.templating import render_template
from divalign_cli.reports.reliability import format_reliability_summary, render_reliability_svg
from divalign_cli.reports.robustness import format_robustness_summary, format_robustness_title
from divalign_cli.runtime.output_paths import check_output_file
from divalign_cli.settings import to_toml

# Identifies existing reports, which may be overwritten. It must never change.
_SIGNATURE = (
    '<!doctype html>\n<html lang="en"><head><meta name="generator" content="divalign report">'
)
# Jinja filters, registered under their function names.
_FILTERS = (
    charts.format_tick_label,
    format_threshold_source,
    format_class_support_warnings,
    build_confusion_matrix,
    crop_false_positive,
    format_operating_point_cells,
    format_percent,
    format_reliability_summary,
    render_reliability_svg,
    format_robustness_summary,
    format_robustness_title,
    format_metrics_footnote,
    to_toml,
    format_with_interval,
)


def render_report_html(report_data: ReportData) -> str:
    """Render the report as HTML, with all user-supplied strings escaped."""
    return render_template(
        "report.html",
        _FILTERS,
        signature=_SIGNATURE,
        report=report_data,
        precision_recall_charts=charts.build_precision_recall_charts(report_data),
        training_charts=charts.build_training_charts(report_data),
        colour_count=charts.SERIES_COLOUR_COUNT,
        min_object_count=MIN_OBJECTS_PER_CLASS,
        severities=SEVERITIES,
    )


def check_report_path(path: Path, force: bool) -> None:
    """Raise `InputError` unless `path` is an HTML path: new, a report, or any with `force`."""
    check_output_file(
        path,
        (".html", ".htm"),
        is_replaceable=_is_report,
        file_description="a divalign report",
        force=force,
    )


def _is_report(path: Path) -> bool:
    with path.open(encoding="utf-8", errors="replace") as html_file:
        return html_file.read(len(_SIGNATURE)) == _SIGNATURE
