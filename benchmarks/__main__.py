"""Benchmark divalign against baselines, and print Markdown tables.

    python -m benchmarks                  all benchmarks
    python -m benchmarks training --help  one benchmark, with its own options

Run it from a checkout after `make test`, on an otherwise idle machine.
"""

import subprocess
import sys

BENCHMARK_NAMES = (
    "training",
    "inference",
    "exports",
    "corruptions",
    "scoring",
    "datasets",
    "splits",
    "commands",
)


def main() -> None:
    selected_name, *options = sys.argv[1:] or [None]
    if selected_name and selected_name not in BENCHMARK_NAMES:
        raise SystemExit(f"{__doc__}\nBenchmarks: {', '.join(BENCHMARK_NAMES)}.")
    for name in [selected_name] if selected_name else BENCHMARK_NAMES:
        print(f"\n## {name.capitalize()}\n", flush=True)
        # Use separate processes, so that no benchmark inherits another's threads or memory.
        if exit_code := subprocess.call([sys.executable, "-m", f"benchmarks.{name}", *options]):
            raise SystemExit(exit_code)


main()
