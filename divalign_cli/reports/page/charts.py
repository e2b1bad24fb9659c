"""The report's line charts: their series, and the mapping from data to SVG coordinates."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass

import numpy as np
from matplotlib.ticker import MaxNLocator

from divalign_cli.metrics.precision import COCO_RECALL_THRESHOLDS
from divalign_cli.reports.metric_tables import format_metric_heading
from divalign_cli.reports.page.report_data import ReportData

SERIES_COLOUR_COUNT = 6  # .series-0 to .series-5 in style.css
_UNIT_TICKS = (0, 0.2, 0.4, 0.6, 0.8, 1)
_MAX_POINTS = 200


@dataclass(frozen=True)
class LineSeries:
    """One named series of a chart."""

    name: str
    x: np.ndarray
    y: np.ndarray
    css_classes: str  # space-separated; defined in style.css


@dataclass(frozen=True)
class LineChart:
    """A chart of line series, whose axis limits are the first and last ticks."""

    LEFT, RIGHT, TOP, BOTTOM = 42, 304, 8, 208  # the axes' edges, in SVG units

    title: str
    lines: Sequence[LineSeries]
    x_label: str
    y_label: str
    x_ticks: Sequence[float] = _UNIT_TICKS
    y_ticks: Sequence[float] = _UNIT_TICKS

    @property
    def legend(self) -> list[tuple[str, str]]:
        return [(line.name, line.css_classes) for line in self.lines]

    def to_svg_x(self, value: float) -> float:
        return _to_svg_coordinate(value, self.x_ticks, self.LEFT, self.RIGHT)

    def to_svg_y(self, value: float) -> float:
        return _to_svg_coordinate(value, self.y_ticks, self.BOTTOM, self.TOP)

    def format_polyline_points(self, line: LineSeries) -> str:
        return " ".join(
            f"{self.to_svg_x(x):g},{self.to_svg_y(y):g}"
            for x, y in zip(line.x, line.y, strict=True)
        )


def build_precision_recall_charts(report_data: ReportData) -> list[LineChart]:
    """Build one chart per domain, with the mean curve and those of the most frequent classes."""
    top_class_names, charts = list(report_data.class_object_counts)[:SERIES_COLOUR_COUNT], []
    for title, domain in report_data.domains.items():
        if curves := domain.error_analysis.precision_curves:
            mean_curve = np.mean(list(curves.values()), axis=0)
            lines = [
                LineSeries(
                    "mean of all classes", COCO_RECALL_THRESHOLDS, mean_curve, "foreground bold"
                )
            ]
            lines += [
                LineSeries(name, COCO_RECALL_THRESHOLDS, curves[name], _get_css_classes(index))
                for index, name in enumerate(top_class_names)
                if name in curves
            ]
            charts.append(LineChart(title, lines, "Recall", "Precision"))
    return charts


def build_training_charts(report_data: ReportData) -> list[LineChart]:
    """Build charts of the total loss, loss terms and validation AP, if they have several points."""
    log, options = report_data.training_log, report_data.options
    validation_points = (
        (
            record["step"],
            {
                format_metric_heading(metric, options): value
                for metric, value in record.get("val", {}).items()
            },
        )
        for record in log
    )
    panels = [
        (
            "Loss",
            "Loss",
            _build_line_series((record["step"], {"total": record["loss"]}) for record in log),
        ),
        (
            "Loss terms",
            "Loss",
            _build_line_series((record["step"], record.get("losses", {})) for record in log),
        ),
        ("Validation", "AP", _build_line_series(validation_points)),
    ]
    charts = []
    for title, y_label, lines in panels:
        if any(len(line.x) > 1 for line in lines):
            ticks = (
                _compute_ticks(line.x for line in lines),
                _compute_ticks(line.y for line in lines),
            )
            charts.append(LineChart(title, lines, "Step", y_label, *ticks))
    return charts


def format_tick_label(value: float) -> str:
    return f"{value / 1000:g}k" if abs(value) >= 1000 else f"{value:zg}"


def _build_line_series(
    values_by_step: Iterable[tuple[int, Mapping[str, float | None]]],
) -> list[LineSeries]:
    """Build one series per name from (step, values by name) pairs.

    Series longer than `_MAX_POINTS` are averaged in windows, which bounds the page's size.
    """
    series: dict[str, list[tuple[int, float]]] = {}
    for step, values in values_by_step:
        for name, value in values.items():
            if value is not None:
                series.setdefault(name, []).append((step, value))
    lines = []
    for index, (name, points) in enumerate(series.items()):
        windows = np.array_split(np.array(points), min(len(points), _MAX_POINTS))
        x, y = np.transpose([window.mean(axis=0) for window in windows])
        lines.append(LineSeries(name, x, y, _get_css_classes(index)))
    return lines


def _get_css_classes(index: int) -> str:
    """Return the CSS classes of series `index`. Colours repeat with a dashed line style."""
    return f"series-{index % SERIES_COLOUR_COUNT}" + (
        " dashed" if index >= SERIES_COLOUR_COUNT else ""
    )


def _to_svg_coordinate(value: float, ticks: Sequence[float], start: int, end: int) -> float:
    return round(float(start + (end - start) * (value - ticks[0]) / (ticks[-1] - ticks[0])), 1)


def _compute_ticks(series: Iterable[np.ndarray]) -> list[float]:
    """Return round tick values whose range includes zero and all values of `series`."""
    values = np.concatenate([[0], *series])
    locator = MaxNLocator(6, steps=[1, 2, 5, 10])
    return [float(tick) for tick in locator.tick_values(values.min(), values.max() or 1)]
