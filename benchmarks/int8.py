"""Compare int8 with fp32 exports on a run's test domains, which `export --int8` does not use.

    python -m benchmarks.int8 RUN...

Both models run in onnxruntime, interleaved on the same images. Prints a Markdown table.
"""

import argparse
from pathlib import Path

import numpy as np

from benchmarks.common import print_row, use_temporary_directory
from divalign_cli import export
from divalign_cli.datasets import select_subset
from divalign_cli.engine.export.int8_validation import Int8Validator
from divalign_cli.engine.export.session import OnnxSession
from divalign_cli.engine.training.data import load_evaluation_datasets
from divalign_cli.metrics import ScoreOptions, score
from divalign_cli.runs import find_run
from divalign_cli.structures import VAL_DOMAIN


def compare_precisions(run_directory: Path, model_directory: Path, max_images: int) -> None:
    run = find_run(run_directory)
    paths = [model_directory / f"{run_directory.name}-{bits}.onnx" for bits in (32, 8)]
    for path, int8 in zip(paths, (False, True), strict=True):
        if not path.exists():
            export(run_directory, out=path, int8=int8, threshold=0, raw=True)
    sessions = [OnnxSession(str(path)) for path in paths]
    for name, dataset in load_evaluation_datasets(run, None, None).items():
        if name == VAL_DOMAIN:
            continue
        subset = select_subset(
            dataset, np.linspace(0, len(dataset) - 1, min(max_images, len(dataset)), dtype=int)
        )
        results = Int8Validator(run, subset, overlaps_training_set=False).benchmark_sessions(
            *sessions
        )
        options = ScoreOptions(metrics=("map50",))
        fp32_map50, int8_map50 = (
            100 * score(subset, result.detections, options).get_value("map50") for result in results
        )
        fp32_ms, int8_ms = (result.latency_ms for result in results)
        megabytes = " to ".join(f"{path.stat().st_size / 1e6:.0f}" for path in paths)
        scores = f"{fp32_map50:.1f} to {int8_map50:.1f}", f"{int8_map50 - fp32_map50:+.1f}"
        print_row(
            name, *scores, f"{fp32_ms:.0f} to {int8_ms:.0f}", f"{fp32_ms / int8_ms:.2f}x", megabytes
        )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("runs", type=lambda text: Path(text).resolve(), nargs="+")
    parser.add_argument("--images", type=int, default=150, help="maximum image count per domain")
    parser.add_argument(
        "--keep", type=Path, help="a directory in which to keep and reuse the models"
    )
    options = parser.parse_args()
    keep_directory = options.keep and options.keep.absolute()
    with use_temporary_directory() as working_directory:
        (model_directory := keep_directory or working_directory).mkdir(parents=True, exist_ok=True)
        print_row("Domain", "mAP50", "Change", "ms", "Speed-up", "MB", heading=True)
        for run in options.runs:
            compare_precisions(run, model_directory, options.images)


if __name__ == "__main__":
    main()
