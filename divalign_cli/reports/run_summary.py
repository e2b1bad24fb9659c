"""The summary files of a run: metric tables, a reliability diagram and example detections."""

from dataclasses import replace

from divalign_cli.engine.evaluation import Evaluation
from divalign_cli.engine.evaluation.domains import EvaluationInput
from divalign_cli.reports.detection_sheet import write_detection_sheet
from divalign_cli.reports.metric_tables import (
    build_calibration_table,
    build_domain_metrics_table,
    build_per_class_table,
)
from divalign_cli.reports.operating_point import build_operating_point_table
from divalign_cli.reports.reliability import write_reliability_diagrams
from divalign_cli.runs import Run
from divalign_cli.runtime.files import write_text


def write_run_summary(run: Run, evaluation_input: EvaluationInput, evaluation: Evaluation) -> None:
    """Write `results.md`, `reliability.png` and `detections.png` into the run directory.

    `evaluation` must be computed from `evaluation_input`, which must have at least one domain.
    """
    raw_input = replace(evaluation_input, stored_calibrator=None)
    if evaluation_input.stored_calibrator:
        domain_table = build_calibration_table(raw_input.compute_scores(), evaluation.domains)
        diagram_inputs = {"before": raw_input, "after": evaluation_input}
    else:
        domain_table = build_domain_metrics_table(evaluation.domains)
        diagram_inputs = {"scores": raw_input}
    tables = [
        domain_table,
        build_operating_point_table(evaluation, per_class=True),
        build_per_class_table(evaluation.domains),
    ]
    sections = ["# Results", *(table.to_markdown() for table in tables)]
    sections += [
        f"![]({path.name})" for path in (run.reliability_plot_path, run.example_detections_path)
    ]
    write_text(run.results_path, "\n\n".join(section.strip() for section in sections) + "\n")
    write_reliability_diagrams(diagram_inputs, run.reliability_plot_path)
    write_detection_sheet({"detections": evaluation_input}, run.example_detections_path)
