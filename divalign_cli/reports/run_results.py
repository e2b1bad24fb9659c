"""Evaluate a run with its own settings and calibrator, and write its result files."""

from divalign_cli.engine.evaluation import Evaluation
from divalign_cli.engine.evaluation.domains import Domain, EvaluationInput
from divalign_cli.reports.run_summary import write_run_summary
from divalign_cli.runs import Run
from divalign_cli.runtime.files import write_json


def evaluate_and_write_results(
    run: Run, domains: dict[str, Domain], *, overwrite: bool
) -> Evaluation:
    """Evaluate `run` on `domains`. Existing result files are replaced only with `overwrite`."""
    score_options = run.settings.eval.to_score_options()
    evaluation_input = EvaluationInput(run, domains, score_options, run.read_calibrator())
    evaluation = Evaluation.from_input(evaluation_input)
    if overwrite or not run.scores_path.exists():
        if evaluation.domains:
            write_run_summary(run, evaluation_input, evaluation)
        # Written last: `run_training_job` treats this file as the completion marker.
        write_json(run.scores_path, evaluation.to_json())
    return evaluation
