"""Time each corruption against imagecorruptions, on one thread, and print a Markdown table.

python -m benchmarks corruptions [IMAGE] [--size 1280x720]
"""

import argparse
import sys
import time
from collections.abc import Callable, Sequence
from functools import partial
from pathlib import Path
from statistics import mean, median

import cv2
import numpy as np

from divalign_cli.corruptions import (
    CORRUPTION_GROUPS,
    CORRUPTION_NAMES,
    SEVERITIES,
    corrupt,
    resolve_names,
)
from divalign_cli.datasets import read_image
from divalign_cli.errors import InputError
from divalign_cli.structures import Image

Timings = dict[str, list[float]]
"""Milliseconds at each severity, by corruption."""


def render_synthetic_photo(width: int, height: int) -> Image:
    """Render overlapping shaded discs, whose edges and spectrum resemble a photograph's."""
    rng = np.random.default_rng(0)
    image = np.full((height, width, 3), 120, np.uint8)
    for radius in sorted(width / 200 * (1 + rng.pareto(1.2, 1500)), reverse=True):
        centre = int(rng.integers(width)), int(rng.integers(height))
        colour = (rng.uniform(30, 220) + rng.normal(0, 20, 3)).tolist()
        cv2.circle(image, centre, int(min(radius, width)), colour, cv2.FILLED, cv2.LINE_AA)
    shade = cv2.resize(rng.uniform(0.7, 1.1, (9, 16)), (width, height))[..., None]
    return (image * shade + rng.normal(0, 3, image.shape)).clip(0, 255).astype(np.uint8)


def measure_cpu_ms(call: Callable[[], object], repeats: int) -> float:
    """Return the median CPU time of `call`, which other load affects less than wall time."""
    durations_ms = []
    for _ in range(repeats):
        start = time.process_time()
        call()
        durations_ms.append(1000 * (time.process_time() - start))
    return median(durations_ms)


def time_corruptions(
    image: Image, reference: Callable[..., Image], repeats: int
) -> tuple[Timings, Timings]:
    rng = np.random.default_rng(0)
    divalign_timings: Timings = {}
    reference_timings: Timings = {}
    for name in CORRUPTION_NAMES:
        print(f"Timing {name}", file=sys.stderr)
        for severity in SEVERITIES:
            divalign_call = partial(corrupt, image, name, severity, rng)
            divalign_call()  # warm-up: builds the lookup tables
            divalign_timings.setdefault(name, []).append(measure_cpu_ms(divalign_call, repeats))
            if name not in CORRUPTION_GROUPS["fourier"]:
                reference(image[:32, :32], severity, name)  # compiles glass blur with numba
                reference_call = partial(reference, image, severity, name)
                reference_timings.setdefault(name, []).append(
                    measure_cpu_ms(reference_call, repeats)
                )
    return divalign_timings, reference_timings


def print_tables(divalign_timings: Timings, reference_timings: Timings) -> None:
    def print_timing_row(title: str, names: Sequence[str]) -> None:
        divalign_ms, reference_ms = (
            np.mean([timings_by_name[name] for name in names], axis=0)
            for timings_by_name in (divalign_timings, reference_timings)
        )
        speedups = reference_ms / divalign_ms
        speedup_range = f"{speedups.min():.1f} to {speedups.max():.1f}"
        ratio = reference_ms.mean() / divalign_ms.mean()
        times = f"{divalign_ms.mean():.1f} | {reference_ms.mean():.1f}"
        print(f"| {title} | {times} | {ratio:.1f}x | {speedup_range} |")

    training_names = resolve_names(["imagenet-c"])
    print("| Corruption | divalign, ms | imagecorruptions, ms | Speed-up | Over severities |")
    print("|---|--:|--:|--:|--:|")
    for name in reference_timings:
        print_timing_row(name, [name])
    print_timing_row("**The pool's 14**", training_names)
    print_timing_row(
        "**The other 5**", [name for name in reference_timings if name not in training_names]
    )

    mean_reference_ms = mean(mean(reference_timings[name]) for name in training_names)
    print("\n| Fourier corruption | Slowest severity, ms | Of imagecorruptions' mean over the 14 |")
    print("|---|--:|--:|")
    for name in CORRUPTION_GROUPS["fourier"]:
        slowest_ms = max(divalign_timings[name])
        print(f"| {name} | {slowest_ms:.1f} | {slowest_ms / mean_reference_ms:.0%} |")


def parse_size(text: str) -> tuple[int, int]:
    width, height = map(int, text.split("x"))
    if min(width, height) < 32:
        raise argparse.ArgumentTypeError("imagecorruptions needs at least 32x32")
    return width, height


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("image", nargs="?", type=Path, help="resized to --size; default: generated")
    parser.add_argument("--size", type=parse_size, default="1280x720", metavar="WIDTHxHEIGHT")
    parser.add_argument("--repeats", type=int, default=2, help="calls per severity (default: 2)")
    options = parser.parse_args()
    try:
        from imagecorruptions import corrupt as reference

        source = (
            read_image(options.image) if options.image else render_synthetic_photo(*options.size)
        )
    except ImportError as error:
        parser.error(f'{error}. Install the baseline with: pip install ".[frost]"')
    except InputError as error:
        parser.error(str(error))
    cv2.setNumThreads(0)
    timings = time_corruptions(cv2.resize(source, options.size), reference, max(1, options.repeats))
    print("{}x{}, one thread, CPU time, mean over the five severities.\n".format(*options.size))
    print_tables(*timings)


if __name__ == "__main__":
    main()
