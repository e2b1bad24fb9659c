"""`reliability_plot`: draw reliability diagrams of runs or of a results file."""

from collections.abc import Mapping, Sequence
from pathlib import Path

from divalign_cli.datasets import ReadOptions
from divalign_cli.engine.evaluation.domains import load_evaluation_inputs
from divalign_cli.metrics import ReliabilityBins
from divalign_cli.reports.plotting import check_plot_path
from divalign_cli.reports.reliability import write_reliability_diagrams


def reliability_plot(
    out: str | Path,
    runs: Sequence[str | Path] = (),
    *,
    test: Mapping[str, str | Path] | None = None,
    truth: str | Path | None = None,
    detections: str | Path | None = None,
    iou: float | None = None,
    threshold: float | None = None,
    bins: int | None = None,
    raw: bool = False,
    calibrator: str | Path | None = None,
    reading: ReadOptions | None = None,
    device: str = "auto",
    force: bool = False,
) -> dict[str, dict[str, ReliabilityBins]]:
    """Plot one panel per domain to `out`, overlaying `runs`. Return the bins by domain and run.

    `force` replaces an `out` that divalign did not write.
    """
    check_plot_path(Path(out), force=force, advice="OUT is the file to write. Choose another path")
    evaluation_inputs = load_evaluation_inputs(
        runs,
        test=test,
        ground_truth=truth,
        detections=detections,
        calibrator=calibrator,
        raw=raw,
        read_options=reading,
        device=device,
        iou=iou,
        threshold=threshold,
        bins=bins,
    )
    return write_reliability_diagrams(evaluation_inputs, Path(out))
