"""`compare`: a table of runs, in which runs that differ only in their seed form one row."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path

from divalign_cli.datasets import ReadOptions
from divalign_cli.engine.evaluation.domains import check_domains_comparable, load_evaluation_input
from divalign_cli.engine.evaluation.stored_scores import fall_back_to_stored_scores
from divalign_cli.errors import InputError
from divalign_cli.metrics import DomainScores, ScoreOptions
from divalign_cli.metrics.bootstrap import resolve_resample_count
from divalign_cli.reports.comparison import Comparison, ComparisonRow
from divalign_cli.runs import Run, find_runs
from divalign_cli.runs.grouping import group_runs

_ScoresByDomain = dict[str, DomainScores]


def compare(
    runs: Sequence[str | Path] = (),
    *,
    test: Mapping[str, str | Path] | None = None,
    metrics: Sequence[str] | None = None,
    iou: float | None = None,
    threshold: float | None = None,
    bootstrap: int | None = None,
    raw: bool = False,
    reading: ReadOptions | None = None,
    device: str = "auto",
) -> Comparison:
    """Evaluate `runs`, or the runs inside those directories, with the first run's eval settings.

    `bootstrap` is the number of resamples for each row's difference from the first row. A run whose
    data cannot be read contributes its stored metrics, and the differences then have no intervals.
    """
    resample_count = resolve_resample_count(bootstrap)
    resolved_runs = find_runs(runs)
    eval_settings = resolved_runs[0].settings.eval
    metrics = metrics or [name for name in eval_settings.metrics if not name.endswith("coco")]
    if any(name.endswith("coco") for name in metrics):
        raise InputError(
            "compare does not support --metric coco or mask-coco, which have 12 values each. "
            "Use --metric map, or `divalign eval`."
        )
    iou = eval_settings.iou if iou is None else iou
    threshold = eval_settings.threshold if threshold is None else threshold
    groups = group_runs(resolved_runs, raw)
    resample_count = resample_count if len(groups) > 1 else 0
    scores_by_run: dict[Run, _ScoresByDomain] = {}
    stored_runs, reference = [], None
    for run in resolved_runs:
        try:
            evaluation_input = load_evaluation_input(
                run.directory,
                test=test,
                raw=raw,
                read_options=reading,
                device=device,
                metrics=metrics,
                iou=iou,
                threshold=threshold,
            )
        except InputError as error:
            if test:
                raise
            options = ScoreOptions(tuple(metrics) or ("map",), iou, threshold)
            scores_by_run[run] = {
                domain: _select_stored_metrics(run, scores, options, raw)
                for domain, scores in fall_back_to_stored_scores(run, error, reading).items()
            }
            stored_runs.append(run.directory)
            continue
        reference = reference or evaluation_input
        check_domains_comparable([reference, evaluation_input])
        scores_by_run[run] = evaluation_input.compute_scores(resample_count)
    if stored_runs:
        _check_object_counts_equal(scores_by_run)
        resample_count = 0
        for domains in scores_by_run.values():
            domains |= {name: replace(domains[name], bootstrap_samples={}) for name in domains}
    rows = [
        ComparisonRow(
            settings, [run.directory for run in members], [scores_by_run[run] for run in members]
        )
        for settings, members in groups
    ]
    return Comparison(rows, resample_count=resample_count, stored_runs=stored_runs)


def _select_stored_metrics(
    run: Run, scores: DomainScores, options: ScoreOptions, raw: bool
) -> DomainScores:
    """Reduce `scores` to `options.metrics`. Raise `InputError` if they need a new evaluation."""
    stored_options = scores.options
    if (
        not set(options.metrics) <= set(scores.values)
        or (options.iou, options.threshold) != (stored_options.iou, stored_options.threshold)
        or (raw and scores.calibrator)
    ):
        raise InputError(
            f"{run.scores_path} has only {', '.join(scores.values)} at --iou "
            f"{stored_options.iou:g} and --threshold {stored_options.threshold:g}, for "
            f"{'calibrated' if scores.calibrator else 'raw'} scores. Request those, or pass the "
            "data with --test NAME=DATA."
        )
    return replace(scores, values={metric: scores.values[metric] for metric in options.metrics})


def _check_object_counts_equal(scores_by_run: Mapping[Run, _ScoresByDomain]) -> None:
    """Approximate `check_domains_comparable` for stored metrics, which identify no images."""
    references: dict[tuple[str, str], tuple[Run, int]] = {}
    for run, domains in scores_by_run.items():
        for domain, scores in domains.items():
            for name, counts in scores.per_class_counts.items():
                other_run, count = references.setdefault((domain, name), (run, counts.object_count))
                if count != counts.object_count:
                    raise InputError(
                        f'Domain "{domain}" has different data in two runs: {count:,} objects of '
                        f'class "{name}" in {other_run.directory}, and {counts.object_count:,} in '
                        f"{run.directory}. Pass --test NAME=DATA to compare on the same images."
                    )
