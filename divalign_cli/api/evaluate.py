"""`evaluate`: compute the metrics of a run or a results file."""

from collections.abc import Mapping, Sequence
from pathlib import Path

from divalign_cli.datasets import ReadOptions
from divalign_cli.engine.evaluation import Evaluation
from divalign_cli.engine.evaluation.domains import load_evaluation_input
from divalign_cli.metrics.bootstrap import resolve_resample_count


def evaluate(
    run: str | Path | None = None,
    *,
    test: Mapping[str, str | Path] | None = None,
    truth: str | Path | None = None,
    detections: str | Path | None = None,
    metrics: Sequence[str] | None = None,
    iou: float | None = None,
    threshold: float | None = None,
    bins: int | None = None,
    max_detections: int | None = None,
    box_features: Sequence[str] | None = None,
    bootstrap: int | None = None,
    scale: str | float | None = None,
    raw: bool = False,
    calibrator: str | Path | None = None,
    reading: ReadOptions | None = None,
    device: str = "auto",
) -> Evaluation:
    """Evaluate a run on its own domains or on `test`, or evaluate `detections` against `truth`.

    Options left at None take the run's value, or else the default of `ScoreOptions`. `bootstrap` is
    the number of resamples for confidence intervals; by default a run gets intervals if they are
    fast to compute. `scale` is as in `Model.predict`.
    """
    resolve_resample_count(bootstrap)  # validate it before the slow inference
    evaluation_input = load_evaluation_input(
        run,
        test=test,
        ground_truth=truth,
        detections=detections,
        calibrator=calibrator,
        scale=scale,
        raw=raw,
        read_options=reading,
        device=device,
        metrics=metrics,
        iou=iou,
        threshold=threshold,
        bins=bins,
        max_detections=max_detections,
        box_features=box_features,
    )
    return Evaluation.from_input(evaluation_input, bootstrap)
