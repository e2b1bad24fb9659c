"""Time each command as a CLI process and as a Python call, on small and large datasets.

The demo's small network is used, so that each command's overhead is visible. A Python call is timed
with torch already imported. The CLI and Python each have their own run and cache.
"""

import argparse
import os
import subprocess
import sys
import time
from collections.abc import Callable
from contextlib import chdir
from importlib import import_module
from pathlib import Path

import divalign_cli as api
from benchmarks.common import print_row, use_temporary_directory, write_street_dataset

TRAINING_STEPS = 30


def build_commands(train: Path, data: Path) -> dict[str, Callable[[], object]]:
    """Return a mapping from each command line to the equivalent Python call."""
    test, steps = {"new": data}, {"train.steps": TRAINING_STEPS}
    return {
        f"prepare-data {data} --out prepared": lambda: api.prepare_data(data, "prepared"),
        f"augment-preview {data.with_name('0.jpg')}": lambda: api.augment_preview(
            data.with_name("0.jpg")
        ),
        f"train --preset demo --train {train} --set train.steps={TRAINING_STEPS}": lambda: (
            api.train("demo", train=train, overrides=steps)
        ),
        f"eval --test new={data}": lambda: api.evaluate(test=test),
        f"eval --metric map --test new={data}": lambda: api.evaluate(test=test, metrics=["map"]),
        f"eval --corruption snow --test new={data}": lambda: api.evaluate_corruptions(
            test=test, corruptions=["snow"]
        ),
        f"calibrate --val {data}": lambda: api.calibrate(val=data),
        f"reliability-plot r.png --test new={data}": lambda: api.reliability_plot(
            "r.png", test=test
        ),
        f"compare --test new={data}": lambda: api.compare(test=test),
        f"report --test new={data}": lambda: api.report(test=test),
        f"predict {data.parent}": lambda: api.predict([data.parent]),
        "export --out model.onnx": lambda: api.export(out="model.onnx"),
    }


def time_command(command_line: str, call: Callable[[], object], interface: str) -> float:
    start_time = time.perf_counter()
    if interface == "Python":
        call()
    else:
        arguments = [sys.executable, "-m", "divalign_cli", *command_line.split()]
        process = subprocess.run(arguments, capture_output=True, text=True, check=False)
        if process.returncode:
            raise SystemExit(f"{command_line} failed:\n{process.stderr}")
    return time.perf_counter() - start_time


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--images", type=int, nargs="+", default=[40, 1000])
    options = parser.parse_args()
    import_module("divalign_cli.engine.training.trainer")
    columns: dict[str, list[float]] = {}
    with use_temporary_directory() as working_directory:
        for image_count in options.images:
            train, data = (
                write_street_dataset(
                    working_directory / f"{image_count}-{seed}", image_count, (640, 360), seed
                )
                for seed in (0, 1)
            )
            for interface in ("CLI", "Python"):
                (directory := working_directory / f"{image_count}-{interface}").mkdir()
                os.environ["DIVALIGN_CACHE"] = str(directory / "cache")
                with chdir(directory):
                    durations = [
                        time_command(*command, interface)
                        for command in build_commands(train, data).items()
                    ]
                columns[f"{interface}, {image_count:,} images"] = durations
    print_row("Seconds", *columns, heading=True)
    for command_line, *row in zip(
        build_commands(Path("DATA/x"), Path("DATA/x")), *columns.values(), strict=True
    ):
        label = command_line.replace("DATA/x", "DATA").replace("DATA/0.jpg", "IMAGE")
        print_row(f"`{label}`", *(f"{value:.1f}" for value in row))


if __name__ == "__main__":
    main()
