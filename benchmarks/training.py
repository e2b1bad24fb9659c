"""Measure training images per second, with data loading, against the same network in torchvision.

The plain baseline is fp32. The tuned baseline is channels-last, and 16-bit if the hardware supports
it. All variants run in interleaved rounds, with the same number of data loader workers.
"""

import argparse
import time
from collections import defaultdict
from collections.abc import Iterator
from contextlib import closing
from itertools import islice
from pathlib import Path
from statistics import median
from typing import Any

import numpy as np
import torch
from torch.utils.flop_counter import FlopCounterMode

from benchmarks.common import (
    describe_machine,
    format_median_range,
    format_ratios,
    print_row,
    use_temporary_directory,
    write_street_dataset,
)
from divalign_cli.datasets import Dataset, load_dataset, select_subset
from divalign_cli.engine.training.builders import build_objective
from divalign_cli.engine.training.data import TrainingData
from divalign_cli.engine.training.plan import resolve_settings
from divalign_cli.engine.training.train_step import TrainStep
from divalign_cli.engine.training.trainer import build_training_batches
from divalign_cli.loading.prefetch import prefetch_items
from divalign_cli.objectives import Objective
from divalign_cli.runtime.devices import select_device
from divalign_cli.settings import load_settings

METHODS = ("source-only", "diversify", "divalign", "channel-align", "self-train")
SMALL_SIZE_WH, PAPER_SIZE_WH = (384, 192), (1280, 720)
_CACHED_SCENE_COUNT = 12  # few enough that the warm-up caches all their features
# The learning rate is tiny, since these few steps have no warm-up.
COMMON_OVERRIDES = {"train.steps": 100_000, "train.lr": 1e-5, "self_train.start": 1e-9}
# At the papers' image size a CPU needs 15 s per image, so it uses a smaller batch and fewer RoIs.
PAPER_CPU_OVERRIDES = {"train.batch_size": 1, "model.rcnn.regions": 64}


def build_preset_objective(
    preset: str, dataset: Dataset, device: torch.device, overrides: dict
) -> Objective:
    settings = load_settings(preset, COMMON_OVERRIDES | overrides)
    training_data = TrainingData(dataset, {}, [dataset], settings.data, ())
    return build_objective(resolve_settings(settings, training_data, device), dataset, device)


def iter_divalign_steps(
    train_step: TrainStep, dataset: Dataset, wait_seconds: list[float]
) -> Iterator[None]:
    """Train indefinitely, yielding after each step. `wait_seconds` collects the loader waits."""
    objective, train_settings = train_step.objective.train(), train_step.settings
    batches = build_training_batches(objective, dataset, [dataset] if objective.adapts else [])
    steps = range(train_step.completed_steps + 1, train_settings.steps)
    with prefetch_items(
        batches, steps, train_settings.workers, train_step.device.type == "cuda"
    ) as batch_iterator:
        while True:
            start_time = time.perf_counter()
            micro_batches = next(batch_iterator)
            wait_seconds.append(time.perf_counter() - start_time)
            train_step.run(micro_batches)
            objective.after_step(train_step.completed_steps, None)
            yield


def measure_step_seconds(
    steps: Iterator[None], warmup_steps: int, timed_steps: int, device: torch.device
) -> float:
    with closing(steps):
        timestamps = []
        for step_count in (warmup_steps, timed_steps):
            list(islice(steps, step_count))
            if device.type == "cuda":
                torch.cuda.synchronize()
            timestamps.append(time.perf_counter())
    return (timestamps[1] - timestamps[0]) / timed_steps


def measure_peak_flops(device: torch.device, dtype: torch.dtype) -> float:
    matrix_size = 8192 if device.type == "cuda" else 2048
    matrix = torch.randn(matrix_size, matrix_size, device=device, dtype=dtype)
    products = ((matrix @ matrix)[0, 0].item() for _ in range(100))
    return 2 * matrix_size**3 / measure_step_seconds(products, 2, 5, device)


def compare_with_baselines(
    preset: str, dataset: Dataset, device: torch.device, rounds: int
) -> None:
    from benchmarks import torchvision_baseline

    is_small, is_gpu = preset.startswith("small"), device.type == "cuda"
    overrides = {} if is_small else {"model.backbone": "resnet50.tv_in1k"}
    objective = build_preset_objective(
        preset, dataset, device, overrides | ({} if is_small or is_gpu else PAPER_CPU_OVERRIDES)
    )
    detector, settings, train_step = objective.detector, objective.settings, TrainStep(objective)
    warmup_steps, timed_steps = (
        ((10, 60) if is_small else (3, 6)) if is_gpu else ((8, 16) if is_small else (2, 1))
    )
    variants = {"plain": torch.float32, "tuned": detector.precision}
    baselines = {
        variant: torchvision_baseline.build_stock_model(
            detector, settings, len(dataset.classes), variant == "tuned"
        )
        for variant in variants
    }
    rates: dict[str, list[float]] = {"divalign": [], "plain": [], "tuned": []}
    wait_fractions, batch_size = [], settings.train.batch_size
    for round_index in range(rounds):
        wait_seconds: list[float] = []
        seconds = measure_step_seconds(
            iter_divalign_steps(train_step, dataset, wait_seconds),
            warmup_steps,
            timed_steps,
            device,
        )
        rates["divalign"].append(batch_size / seconds)
        wait_fractions.append(sum(wait_seconds[warmup_steps:]) / timed_steps / seconds)
        for variant, precision in variants.items():
            steps = torchvision_baseline.iter_training_steps(
                baselines[variant], dataset, settings, precision, 10_000 * round_index
            )
            rates[variant].append(
                batch_size / measure_step_seconds(steps, warmup_steps, timed_steps, device)
            )
    with FlopCounterMode(display=False, custom_mapping=_FLOP_FORMULAS) as counter:
        train_step.run(build_training_batches(objective, dataset, [])[0])
    flops = counter.get_total_flops() * median(rates["divalign"]) / batch_size
    max_flops = measure_peak_flops(device, detector.precision)
    print_row(
        f"`{preset}`",
        format_median_range(rates["divalign"]),
        *(f"{median(rates[variant]):.3g}" for variant in variants),
        *(format_ratios(rates["divalign"], rates[variant]) for variant in variants),
        f"{median(wait_fractions):.0%}",
        f"{flops / max_flops:.0%} of {max_flops / 1e9:,.0f}",
    )


def _count_backward_flops(
    output: torch.Size, _input: torch.Size, kernel: torch.Size, *other_arguments: Any, **_: Any
) -> int:
    """Count a convolution's backward FLOPs; torch's formula treats a depthwise filter as dense."""
    return 2 * output.numel() * kernel[1:].numel() * sum(other_arguments[-1][:2])


_FLOP_FORMULAS = {torch.ops.aten.convolution_backward: _count_backward_flops}


def benchmark_methods(preset: str, dataset: Dataset, device: torch.device) -> None:
    cells = []
    for method in METHODS:
        objective = build_preset_objective(preset, dataset, device, {"method": method})
        seconds = measure_step_seconds(
            iter_divalign_steps(TrainStep(objective), dataset, []), 2, 6, device
        )
        cells.append(f"{objective.settings.train.batch_size / seconds:.3g}")
    print_row(f"`{preset}`", *cells)


def benchmark_robust_preset(name: str, dataset: Dataset, device: torch.device, rounds: int) -> None:
    """Benchmark the `robust` preset against itself without the cache, and also in fp32.

    Stock torchvision has no equivalent network to use as a baseline.
    """
    subset = select_subset(dataset, np.arange(_CACHED_SCENE_COUNT))
    uncached_overrides = {"views.bank": 0, "views.target_bank": 0, "train.workers": 0}
    variants = {
        "divalign": {},
        "uncached": uncached_overrides,
        "plain": uncached_overrides | {"train.precision": "fp32"},
    }
    if device.type == "cuda":  # views are not cached on a GPU
        variants = {"divalign": {}, "uncached": {}, "plain": {"train.precision": "fp32"}}
    train_steps = {
        variant: TrainStep(
            build_preset_objective("robust", subset, device, overrides | {"method": "source-only"})
        )
        for variant, overrides in variants.items()
    }
    settings, rates = train_steps["divalign"].objective.settings, defaultdict(list)
    for _ in range(rounds):
        for variant, train_step in train_steps.items():
            step_counts = (30, 30) if variant == "divalign" or device.type == "cuda" else (1, 3)
            seconds = measure_step_seconds(
                iter_divalign_steps(train_step, subset, []), *step_counts, device
            )
            rates[variant].append(settings.train.batch_size / seconds)
    divalign_rates = rates.pop("divalign")
    baseline_cells = [f"{median(baseline_rates):.3g}" for baseline_rates in rates.values()]
    speedups = [format_ratios(divalign_rates, baseline_rates) for baseline_rates in rates.values()]
    print_row(
        name,
        f"{settings.input.crop} px",
        format_median_range(divalign_rates),
        *baseline_cells,
        *speedups,
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    all_presets = ["small-fcos", "small-rcnn", "urban-fcos", "urban-rcnn"]
    parser.add_argument("--presets", nargs="*", default=all_presets)
    parser.add_argument("--methods-of", nargs="*", default=all_presets[:2], metavar="PRESET")
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--device", default="auto")
    options = parser.parse_args()
    device = select_device(options.device)
    print(describe_machine(options.device))
    with use_temporary_directory():
        small_dataset, large_dataset = (
            load_dataset(write_street_dataset(Path(name), image_count, size_wh), "train")
            for name, image_count, size_wh in (
                ("small", 256, SMALL_SIZE_WH),
                ("large", 64, PAPER_SIZE_WH),
            )
        )
        columns = ["Plain", "Tuned", "Over plain", "Over tuned", "Waiting", "Of peak GFLOP/s"]
        print_row("DivAlign, images/s", "divalign", *columns, heading=True)
        for preset in options.presets:
            compare_with_baselines(
                preset,
                small_dataset if preset.startswith("small") else large_dataset,
                device,
                options.rounds,
            )
        print()
        columns = ["Crops", "divalign", "No bank", "No bank, fp32", "Over no bank", "Over fp32"]
        print_row("`robust`, crops/s", *columns, heading=True)
        for name, dataset in (("384x192", small_dataset), ("1280x720", large_dataset)):
            benchmark_robust_preset(name, dataset, device, options.rounds)
        print()
        print_row("Images/s", *METHODS, heading=True)
        for preset in options.methods_of:
            benchmark_methods(preset, small_dataset, device)


if __name__ == "__main__":
    main()
