"""AP under each corruption and severity (Michaelis et al. 2019), as a table and a chart."""

from pathlib import Path
from statistics import fmean

from rich import box
from rich.console import Group
from rich.table import Table
from rich.text import Text

from divalign_cli.corruptions import SEVERITIES
from divalign_cli.reports.metric_tables import format_percent
from divalign_cli.reports.plotting import FOREGROUND_COLOUR, SERIES_COLOURS, open_figure_file
from divalign_cli.runs.robustness import RobustnessScores

_MEAN_NAMES = {"mpc": "mPC", "rpc": "rPC", "trained": "trained on", "unseen": "unseen"}


def format_robustness_title(robustness: RobustnessScores, domain: str) -> str:
    return f"{domain}: {robustness.heading} by severity, on {robustness.images:,} images"


def format_robustness_summary(robustness: RobustnessScores) -> str:
    """Format the clean AP and each defined mean (mPC, rPC, trained on, unseen) as a sentence."""
    values_by_name = {"Clean": robustness.clean} | {
        _MEAN_NAMES[key]: value for key, value in robustness.means.items()
    }
    return (
        ", ".join(
            f"{name} {format_percent(value)}"
            for name, value in values_by_name.items()
            if value is not None
        )
        + "."
    )


def build_robustness_table(domain: str, robustness: RobustnessScores) -> Group:
    table = Table("Corruption", box=box.SIMPLE_HEAD, show_edge=False, pad_edge=False)
    for heading in (*map(str, SEVERITIES), "Mean", "Trained on"):
        table.add_column(heading, justify="right")
    for name, values in robustness.corrupted.items():
        trained_on_cell = "yes" if name in robustness.trained_on else ""
        table.add_row(name, *map(format_percent, [*values, fmean(values)]), trained_on_cell)
    title = format_robustness_title(robustness, domain)
    summary = format_robustness_summary(robustness)
    return Group(Text(title, "bold"), table, Text(summary))


def plot_robustness(robustness_by_domain: dict[str, RobustnessScores], path: Path) -> None:
    """Plot AP with one row per corruption; the marker size grows from severity 1 to 5."""
    row_count = len(next(iter(robustness_by_domain.values())).corrupted)
    with open_figure_file(
        path, (1.5 + 4 * len(robustness_by_domain), 1.5 + 0.23 * row_count)
    ) as figure:
        panels = figure.subplots(1, len(robustness_by_domain), sharey=True, squeeze=False)[0]
        for axes, (domain, robustness) in zip(panels, robustness_by_domain.items(), strict=True):
            legend = {}
            for row, (name, values) in enumerate(robustness.corrupted.items()):
                is_trained_on = name in robustness.trained_on
                colour = SERIES_COLOURS[0 if is_trained_on else 1]
                percentages = [100 * value for value in values]
                (line,) = axes.plot(
                    percentages, [row] * len(percentages), color=colour, linewidth=1.2
                )
                marker_sizes = [4 + 2 * severity**2 for severity in SEVERITIES]
                axes.scatter(
                    percentages,
                    [row] * len(percentages),
                    marker_sizes,
                    colour,
                    alpha=0.7,
                    linewidths=0,
                )
                legend["trained on" if is_trained_on else "unseen"] = line
            legend["clean"] = axes.axvline(
                100 * robustness.clean, color=FOREGROUND_COLOUR, linestyle="--", lw=1
            )
            axes.set_yticks(range(row_count), list(robustness.corrupted))
            axes.set(xlim=(-2, 102), ylim=(row_count - 0.4, -0.6))
            axes.set_xlabel(f"{robustness.heading}; dots grow with the severity")
            mpc, rpc = (format_percent(robustness.means[key]) for key in ("mpc", "rpc"))
            axes.set_title(f"{domain}: mPC {mpc}, rPC {rpc}, on {robustness.images:,} images")
            axes.grid(axis="x")
        figure.legend(legend.values(), legend, loc="outside lower center", ncols=3)
