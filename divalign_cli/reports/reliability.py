"""Reliability diagrams: precision against score, in the bins of D-ECE."""

import io
import math
import re
import textwrap
from collections.abc import Collection, Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np

from divalign_cli.engine.evaluation.domains import EvaluationInput
from divalign_cli.metrics import ReliabilityBins
from divalign_cli.reports.metric_tables import format_percent
from divalign_cli.reports.plotting import (
    FOREGROUND_COLOUR,
    SERIES_COLOURS,
    create_styled_figure,
    open_figure_file,
)

if TYPE_CHECKING:
    from matplotlib.artist import Artist
    from matplotlib.axes import Axes
    from matplotlib.figure import Figure

_MARKERS = ("o", "s", "^", "D", "v", "P")
_GAP_COLOUR = SERIES_COLOURS[1]
_PANEL_INCHES = 3.7
_LEGEND_LINE_INCHES = 0.18
# In the HTML report, CSS variables replace fixed colours, to follow the light or dark scheme.
_CSS_COLOUR_VARIABLES = {
    SERIES_COLOURS[0].lower(): "var(--bar)",
    _GAP_COLOUR.lower(): "var(--red)",
    FOREGROUND_COLOUR: "var(--foreground)",
    "#000000": "var(--foreground)",
    "#666666": "var(--muted-foreground)",
    "#e6e6e6": "var(--border)",
    "#f4f4f4": "var(--inactive)",
    "#ffffff": "var(--card-background)",
}
ReliabilityByDomain = Mapping[str, Mapping[str, ReliabilityBins]]


def write_reliability_diagrams(
    evaluation_inputs: Mapping[str, EvaluationInput], output_path: Path
) -> dict[str, dict[str, ReliabilityBins]]:
    """Plot the reliability diagrams of `evaluation_inputs`, overlaid, to `output_path`.

    Return the bins by domain, then by series label.
    """
    panels: dict[str, dict[str, ReliabilityBins]] = {}
    for name, evaluation_input in evaluation_inputs.items():
        calibration_method = (
            evaluation_input.stored_calibrator.calibrator.method
            if evaluation_input.stored_calibrator
            else "raw"
        )
        for domain, reliability in evaluation_input.compute_reliabilities().items():
            panels.setdefault(domain, {})[f"{name} ({calibration_method})"] = reliability
    plot_reliability(panels, output_path)
    return panels


def plot_reliability(panels: ReliabilityByDomain, path: Path) -> None:
    """Plot one panel per domain: a single series as bars, or several as overlaid lines."""
    column_count = 2 if len(panels) == 4 else min(len(panels), 3)
    row_count = math.ceil(len(panels) / column_count)
    max_series_count = max(map(len, panels.values()))
    legend_line_count = max(
        sum(_format_legend_label(name, "").count("\n") + 1 for name in series)
        for series in panels.values()
    )
    legend_inches = _LEGEND_LINE_INCHES * (legend_line_count + (max_series_count == 1))
    size_inches = _PANEL_INCHES * column_count, (_PANEL_INCHES + 0.9 + legend_inches) * row_count
    with open_figure_file(path, size_inches) as figure:
        figure.set_layout_engine("constrained", w_pad=0.09, h_pad=0.06)
        _draw_panels(figure, panels, row_count, column_count, legend_inches)


def render_reliability_svg(reliability: ReliabilityBins) -> str:
    """Render one panel without title or legend, as an inline SVG element for the HTML report."""
    buffer = io.StringIO()
    with create_styled_figure(
        (3.2, 3.3), {"svg.fonttype": "none", "svg.hashsalt": "divalign"}
    ) as figure:
        histogram_axes, precision_axes = figure.subplots(2, height_ratios=[0.7, 3.1])
        _configure_axes(
            histogram_axes,
            precision_axes,
            [reliability],
            _compute_bin_percentages(reliability).max(),
        )
        _draw_bars(histogram_axes, precision_axes, "", reliability)
        figure.savefig(buffer, format="svg", transparent=True)
    svg = buffer.getvalue()
    # Once inlined, the SVG's style rule would apply to the whole page, and its ids would collide.
    svg = re.sub(
        r'<(metadata|style)\b.*?</\1>|(?<=<g) id="[^"]*"| font-family: [^;"]*;?',
        "",
        svg[svg.index("<svg") :],
        flags=re.DOTALL,
    )
    return re.sub(
        r"#[0-9a-f]{6}\b", lambda colour: _CSS_COLOUR_VARIABLES.get(colour[0], colour[0]), svg
    )


def _draw_panels(
    figure: Figure,
    panels: ReliabilityByDomain,
    row_count: int,
    column_count: int,
    legend_inches: float,
) -> None:
    series_names = list(dict.fromkeys(name for series in panels.values() for name in series))
    max_series_count = max(map(len, panels.values()))
    grid = figure.add_gridspec(
        3 * row_count, column_count, height_ratios=[0.7, 3.1, legend_inches] * row_count
    )
    max_bin_percentage = max(
        _compute_bin_percentages(reliability).max()
        for series in panels.values()
        for reliability in series.values()
    )
    for index, (domain, series) in enumerate(panels.items()):
        row, column = divmod(index, column_count)
        histogram_axes, precision_axes, legend_axes = (
            figure.add_subplot(grid[3 * row + offset, column]) for offset in range(3)
        )
        histogram_axes.set_title(textwrap.fill(domain, 34), fontsize=11, fontweight="bold")
        _configure_axes(histogram_axes, precision_axes, series.values(), max_bin_percentage)
        if max_series_count == 1:
            entries = _draw_bars(histogram_axes, precision_axes, *next(iter(series.items())))
        else:
            entries = [
                _draw_line(
                    histogram_axes, precision_axes, name, reliability, series_names.index(name)
                )
                for name, reliability in series.items()
            ]
        legend_axes.set_axis_off()
        handles, labels = zip(*entries, strict=True)
        legend = legend_axes.legend(handles, [""] * len(labels), loc="upper left", borderaxespad=0)
        for text, label in zip(legend.get_texts(), labels, strict=True):
            text.set_text(label)  # `legend()` in matplotlib 3.9 drops labels such as "_a"
        legend.set_in_layout(False)


def _configure_axes(
    histogram_axes: Axes,
    precision_axes: Axes,
    reliabilities: Collection[ReliabilityBins],
    max_bin_percentage: float,
) -> None:
    histogram_axes.set(
        xlim=(0, 1), ylim=(0, max(max_bin_percentage, 1) * 1.1), ylabel="Detections (%)"
    )
    histogram_axes.tick_params(labelbottom=False)
    histogram_axes.locator_params(axis="y", nbins=3, steps=[1, 2, 5, 10])
    histogram_axes.grid(axis="y")
    precision_axes.set(xlim=(0, 1), ylim=(0, 1), xlabel="Score", ylabel="Precision")
    precision_axes.grid()
    precision_axes.plot(
        [0, 1], [0, 1], linestyle="--", linewidth=1, color=FOREGROUND_COLOUR, zorder=3
    )
    threshold = min(reliability.threshold for reliability in reliabilities)
    for axes in (histogram_axes, precision_axes):
        axes.axvspan(0, threshold, color="#F4F4F4", linewidth=0, zorder=0)
    if threshold >= 0.2:
        note = f"below the\nthreshold\nof {threshold:g}"
        precision_axes.text(
            threshold / 2, 0.97, note, ha="center", va="top", color="#666666", fontsize=8
        )
    if not any(reliability.detection_count for reliability in reliabilities):
        precision_axes.text(
            0.97,
            0.05,
            "No detections at or\nabove the threshold",
            ha="right",
            color=FOREGROUND_COLOUR,
        )


def _draw_bars(
    histogram_axes: Axes, precision_axes: Axes, name: str, reliability: ReliabilityBins
) -> list[tuple[Artist, str]]:
    from matplotlib.patches import Patch

    is_nonempty = reliability.counts > 0
    left_edges = reliability.bin_edges[:-1][is_nonempty]
    widths = np.diff(reliability.bin_edges)[is_nonempty]
    precisions = reliability.precisions[is_nonempty]
    line_style = {"linewidth": min(0.8, 20 / len(reliability.counts))}
    bar_style: dict[str, Any] = {"facecolor": SERIES_COLOURS[0], "edgecolor": "white", **line_style}
    gap_style: dict[str, Any] = {
        "facecolor": ("white", 0.55),
        "edgecolor": _GAP_COLOUR,
        "hatch": "/////",
        **line_style,
    }
    histogram_style: dict[str, Any] = bar_style | {"facecolor": "#8C8C8C"}
    histogram_axes.bar(
        left_edges,
        _compute_bin_percentages(reliability)[is_nonempty],
        widths,
        align="edge",
        **histogram_style,
    )
    precision_axes.bar(left_edges, precisions, widths, align="edge", **bar_style)
    precision_axes.bar(
        left_edges,
        reliability.mean_scores[is_nonempty] - precisions,
        widths,
        precisions,
        align="edge",
        **gap_style,
    )
    return [
        (Patch(**bar_style), _format_legend_label(name, format_reliability_summary(reliability))),
        (Patch(**gap_style), "gap to the bin's mean score"),
    ]


def _draw_line(
    histogram_axes: Axes, precision_axes: Axes, name: str, reliability: ReliabilityBins, index: int
) -> tuple[Artist, str]:
    colour = SERIES_COLOURS[index % len(SERIES_COLOURS)]
    histogram_axes.stairs(
        _compute_bin_percentages(reliability), reliability.bin_edges, color=colour, linewidth=1.3
    )
    # An empty bin is NaN, which breaks the line instead of bridging it.
    (line,) = precision_axes.plot(
        reliability.mean_scores,
        reliability.precisions,
        color=colour,
        marker=_MARKERS[index % len(_MARKERS)],
        markersize=5.5,
        markeredgecolor="white",
        markeredgewidth=0.6,
        clip_on=False,
        in_layout=False,
        zorder=4,
    )
    return line, _format_legend_label(name, format_reliability_summary(reliability))


def _compute_bin_percentages(reliability: ReliabilityBins) -> np.ndarray:
    return 100 * reliability.counts / max(reliability.detection_count, 1)


def format_reliability_summary(reliability: ReliabilityBins) -> str:
    error = "undefined" if reliability.d_ece is None else f"{format_percent(reliability.d_ece)}%"
    return f"D-ECE {error} (N = {reliability.detection_count:,}, score ≥ {reliability.threshold:g})"


def _format_legend_label(name: str, summary: str) -> str:
    return f"{textwrap.fill(name, 42)}\n{summary}"
