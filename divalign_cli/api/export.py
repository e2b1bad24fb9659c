"""`export`: write a run's detector as one ONNX file."""

import logging
import re
from importlib.util import find_spec
from pathlib import Path

from divalign_cli.datasets import Dataset
from divalign_cli.engine.export.accuracy_check import load_validation_set
from divalign_cli.engine.export.int8_validation import Int8Validator
from divalign_cli.engine.export.letterbox import StaticGeometry
from divalign_cli.engine.export.producer import is_exported_model
from divalign_cli.engine.export.result import ExportResult
from divalign_cli.engine.inference.postprocessing import MinScores
from divalign_cli.errors import InputError
from divalign_cli.runs import Run, find_run
from divalign_cli.runtime.output_paths import check_output_file

_REQUIRED_PACKAGES = ("onnx", "onnxscript", "onnxruntime")
_MIN_SIDE_PIXELS, _MAX_SIDE_PIXELS = 16, 4096
_log = logging.getLogger(__name__)


def export(
    run: str | Path | None = None,
    *,
    out: str | Path,
    threshold: MinScores = None,
    raw: bool = False,
    agnostic_nms: bool | None = None,
    size: str | tuple[int, int] | None = None,
    int8: bool = False,
    val: str | Path | None = None,
    force: bool = False,
) -> ExportResult:
    """Write an ONNX model that maps a uint8 RGB image to `predict`'s detections at scale "fit".

    `threshold`, `raw` and `agnostic_nms` are as in `predict`. With `size`, as "640x360" or
    (640, 360), the graph has static shapes and takes float images of that width and height,
    padded to keep their aspect ratio. OpenCV's `dnn` can run it.

    With `int8`, the model is quantised, and the result compares its metrics with fp32 on the run's
    validation set, or on `val`.

    `out` is written only after onnxruntime has reproduced torch's detections on sample images,
    and its mAP50 on a sample of the validation set, if that is available. A file that `export` did
    not write is replaced only with `force`.
    """
    if missing := [name for name in _REQUIRED_PACKAGES if not find_spec(name)]:
        raise InputError(
            f'export needs {", ".join(missing)}. Install the extra: pip install ".[onnx]"'
        )
    path, size_hw = Path(out).expanduser(), None if size is None else _parse_size_hw(size)
    check_output_file(
        path,
        [".onnx"],
        is_replaceable=is_exported_model,
        file_description="an ONNX model that divalign wrote",
        force=force,
    )
    resolved_run = find_run(run)
    int8_validator = Int8Validator.from_run(resolved_run, val) if int8 else None
    dataset = (
        int8_validator.ground_truth if int8_validator else _load_optional_val(resolved_run, val)
    )
    geometry = StaticGeometry.from_run(resolved_run, size_hw, dataset) if size_hw else None

    from divalign_cli.engine.export.job import ExportJob

    return ExportJob(
        resolved_run, threshold, raw, agnostic_nms, geometry, dataset, int8_validator
    ).write_model(path)


def _parse_size_hw(size: str | tuple[int, int]) -> tuple[int, int]:
    text = "x".join(map(str, size)) if isinstance(size, tuple | list) else str(size)
    if match := re.fullmatch(r"(\d{1,9})[xX](\d{1,9})", text.strip()):
        width, height = map(int, match.groups())
        if min(width, height) >= _MIN_SIDE_PIXELS and max(width, height) <= _MAX_SIDE_PIXELS:
            return height, width
    raise InputError(
        f"--size must be a width and a height from {_MIN_SIDE_PIXELS} to {_MAX_SIDE_PIXELS} "
        f'pixels, as in 640x360, not "{text}".'
    )


def _load_optional_val(run: Run, source: str | Path | None) -> Dataset | None:
    """Return None, with a warning, if `source` is None and the run's own data is unavailable."""
    try:
        return load_validation_set(run, source)
    except InputError as error:
        if source:
            raise
        _log.warning(
            "The export's accuracy could not be checked, because the run has no readable "
            "validation set. To check it, pass --val DATA. Cause: %s",
            str(error).splitlines()[0],
        )
        return None
