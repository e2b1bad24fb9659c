"""`report`: write an HTML report of a run or a results file."""

from collections.abc import Mapping
from pathlib import Path

from divalign_cli.datasets import ReadOptions
from divalign_cli.engine.evaluation.domains import load_evaluation_input
from divalign_cli.errors import InputError
from divalign_cli.metrics.bootstrap import resolve_resample_count
from divalign_cli.reports.page import check_report_path, render_report_html
from divalign_cli.reports.page.report_data import ReportData
from divalign_cli.runs import find_run
from divalign_cli.runtime.files import write_text


def report(
    run: str | Path | None = None,
    *,
    out: str | Path | None = None,
    test: Mapping[str, str | Path] | None = None,
    truth: str | Path | None = None,
    detections: str | Path | None = None,
    calibrator: str | Path | None = None,
    bootstrap: int | None = None,
    reading: ReadOptions | None = None,
    device: str = "auto",
    force: bool = False,
) -> Path:
    """Write a self-contained HTML report, and return its path.

    The report covers a run on its own domains or on `test`, or `detections` against `truth`. `out`
    defaults to report.html in the run directory or, without a run, in the working directory.
    `force` replaces an `out` that divalign did not write. If the run's data cannot be read,
    the report shows its stored metrics.
    """
    resample_count = resolve_resample_count(bootstrap)
    resolved_run = None if truth or detections else find_run(run)
    path = Path(out or (resolved_run.report_path if resolved_run else "report.html"))
    check_report_path(path, force)
    name = resolved_run.directory.resolve().name if resolved_run else str(detections)
    try:
        evaluation_input = load_evaluation_input(
            resolved_run.directory if resolved_run else run,
            test=test,
            ground_truth=truth,
            detections=detections,
            calibrator=calibrator,
            raw=False,
            read_options=reading,
            device=device,
        )
    except InputError as error:
        if resolved_run is None or test or calibrator:
            raise
        from divalign_cli.engine.evaluation.stored_scores import fall_back_to_stored_scores

        scores = fall_back_to_stored_scores(resolved_run, error, reading)
        report_data = ReportData.from_stored_scores(name, resolved_run, scores)
    else:
        report_data = ReportData.from_evaluation_input(name, evaluation_input, resample_count)
    html = render_report_html(report_data)
    check_report_path(path, force)  # check again, because inference can take a long time
    write_text(path, html)
    return path
