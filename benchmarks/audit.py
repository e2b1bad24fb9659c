"""Measure the error of `audit`'s estimates on the test domains of the given runs.

    python -m benchmarks.audit RUN...

`audit` uses only the images; their labels provide the true metrics. Prints a Markdown table.
"""

import argparse
from pathlib import Path
from statistics import fmean

from benchmarks.common import print_row, use_temporary_directory
from divalign_cli import audit, evaluate
from divalign_cli.engine.analysis.accuracy_estimation import MetricEstimate
from divalign_cli.runs import Run


def format_estimate(true_value: float, metric: MetricEstimate) -> str:
    if metric.estimate is None or metric.low is None or metric.high is None:
        return f"{100 * true_value:.0f}; declined"
    interval = f"{100 * metric.low:.0f} to {100 * metric.high:.0f}"
    return f"{100 * true_value:.0f}; {100 * metric.estimate:.0f} ({interval})"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("runs", nargs="+", type=lambda text: Path(text).resolve())
    options, rows = parser.parse_args(), []
    columns = ["Unfamiliar", "Distance", "mAP50 on `val`", "mAP50", "Precision", "Recall"]
    print_row("True; estimated", *columns, heading=True)
    with use_temporary_directory():
        for run in options.runs:
            scores = evaluate(run, metrics=["map50"], bootstrap=0).to_json()["domains"]
            for name, data in Run(run).settings.data.test.items():
                result = audit(data, run)
                val_map50, true_map50 = scores["val"]["map50"], scores[name]["map50"]
                print_row(
                    f"`{name}`",
                    f"{result.unfamiliar:.0%}",
                    f"{result.distance:.1f}",
                    f"{100 * val_map50:.0f}",
                    format_estimate(true_map50, result.map50),
                    format_estimate(scores[name]["deployed"]["precision"], result.precision),
                    format_estimate(scores[name]["deployed"]["recall"], result.recall),
                )
                if (metric := result.map50).estimate is not None:
                    is_covered = metric.low <= true_map50 <= metric.high
                    errors = abs(metric.estimate - true_map50), abs(val_map50 - true_map50)
                    rows.append((*errors, is_covered, metric.high - metric.low))
    if not rows:
        return
    estimate_error, val_error, coverage, interval_width = (
        100 * fmean(column) for column in zip(*rows, strict=True)
    )
    print(
        f"\nMean absolute error of mAP50: {estimate_error:.1f} for the estimate, "
        f"{val_error:.1f} for val's value. The interval contains the true value on "
        f"{coverage:.0f}% of the targets, and is {interval_width:.0f} points wide."
    )


if __name__ == "__main__":
    main()
