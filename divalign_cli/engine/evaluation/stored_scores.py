"""The fallback of `report` and `compare` for a run whose data can no longer be read."""

import logging

from divalign_cli.datasets import ReadOptions
from divalign_cli.engine.training.data import load_evaluation_datasets
from divalign_cli.errors import InputError
from divalign_cli.metrics import DomainScores
from divalign_cli.runs import Run
from divalign_cli.runs.scores import read_stored_scores

_log = logging.getLogger(__name__)


def fall_back_to_stored_scores(
    run: Run, error: InputError, read_options: ReadOptions | None
) -> dict[str, DomainScores]:
    """Return the stored metrics of `run`, whose evaluation on its own data raised `error`.

    Reraise `error` if unreadable data did not cause it, if `read_options` would have changed the
    ground truth, or if the run has no stored metrics.
    """
    if read_options not in (None, ReadOptions()):
        raise error
    try:
        load_evaluation_datasets(run, None, None)
    except InputError as data_error:
        if str(data_error) == str(error) and (scores := read_stored_scores(run)):
            _log.warning("Using the metrics stored in %s. %s", run.scores_path, error)
            return scores
    raise error
