"""The teacher and student comparison table that `distill` prints."""

from divalign_cli.engine.evaluation.distillation import DistillationResult, ModelProfile
from divalign_cli.reports.metric_tables import (
    MetricTable,
    MetricTableRow,
    format_metric_heading,
    format_percent,
)


def build_distillation_table(result: DistillationResult) -> MetricTable:
    teacher_cells = _format_profile_cells(result.teacher)
    student_cells = _format_profile_cells(result.student)
    rows = [
        MetricTableRow((name,), [{"Teacher": teacher_cells[name], "Student": student_cells[name]}])
        for name in student_cells
    ]
    footnote = "Times are from an array to boxes, one validation image at a time on this machine."
    return MetricTable(("",), rows, footnote)


def _format_profile_cells(profile: ModelProfile) -> dict[str, str]:
    metric_cells = {
        f"{domain}: {format_metric_heading(metric, scores.options)}": format_percent(value)
        for domain, scores in profile.evaluation.domains.items()
        for metric, value in scores.values.items()
    }
    return metric_cells | {
        "Milliseconds an image": f"{profile.milliseconds:.1f}",
        "Megabytes": f"{profile.megabytes:.1f}",
    }
