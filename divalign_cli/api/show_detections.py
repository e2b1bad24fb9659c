"""`show_detections`: draw the ground truth and each run's detections on the same images."""

from collections.abc import Mapping, Sequence
from pathlib import Path

from divalign_cli.datasets import ReadOptions
from divalign_cli.engine.evaluation.domains import load_evaluation_inputs
from divalign_cli.engine.inference.postprocessing import MinScores
from divalign_cli.errors import InputError
from divalign_cli.reports.detection_sheet import write_detection_sheet
from divalign_cli.reports.drawing import check_image_output_path

_OUTPUT_PATH_ADVICE = (
    "The argument of show-detections is the contact sheet to write, not an input. To detect in an "
    "image, run `divalign predict IMAGE`. Otherwise choose another path"
)


def show_detections(
    out: str | Path,
    runs: Sequence[str | Path] = (),
    *,
    test: Mapping[str, str | Path] | None = None,
    images: int = 3,
    seed: int = 0,
    threshold: MinScores = None,
    raw: bool = False,
    reading: ReadOptions | None = None,
    device: str = "auto",
    force: bool = False,
) -> Path:
    """Write a contact sheet of `images` images per domain to `out`, and return its path.

    Each image is shown with its ground truth, then with the output of `predict` for each run.
    `force` replaces an `out` that divalign did not write.
    """
    check_image_output_path(Path(out), force=force, advice=_OUTPUT_PATH_ADVICE)
    if images < 1:
        raise InputError(f"--images must be at least 1, not {images}.")
    if seed < 0:
        raise InputError(f"--seed must be at least 0, not {seed}.")
    evaluation_inputs = load_evaluation_inputs(
        runs, test=test, raw=raw, read_options=reading, device=device
    )
    write_detection_sheet(evaluation_inputs, Path(out), images, seed, threshold)
    return Path(out)
