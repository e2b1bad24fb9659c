"""Metric tables, rendered with rich or as Markdown."""

import re
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass

from rich import box
from rich.cells import cell_len
from rich.console import Console, ConsoleOptions, RenderResult
from rich.table import Table
from rich.text import Text

from divalign_cli.metrics import DomainScores, ScoreOptions
from divalign_cli.metrics.domain_scores import MIN_OBJECTS_PER_CLASS, ConfidenceInterval

_METRIC_HEADINGS = {
    "map50": "mAP",
    "map": "mAP",
    "mask-map50": "Mask mAP",
    "mask-map": "Mask mAP",
    "voc07": "VOC07",
    "voc12": "VOC12",
    "d-ece": "D-ECE",
    "laece0": "LaECE0",
    "laace0": "LaACE0",
    "lrp": "LRP",
}
_THRESHOLDED_METRICS = ("d-ece", "laece0", "laace0", "lrp")
_COUNT_HEADINGS = ("Threshold", "Detections", "Recall@")  # see `_format_heading`
_UNDEFINED_CELL = "-"
_COLUMN_SPACING = 2  # terminal cells
_LOW_SUPPORT_MARKER = "*"
MAX_DISPLAYED_CLASSES = 20  # without --per-class


@dataclass(frozen=True)
class MetricTableRow:
    """One row of a `MetricTable`."""

    label_cells: tuple[str, ...]
    # Cells by heading. When a table is split to fit, each group stays together if possible.
    column_groups: list[Mapping[str, str]]
    count_cells: tuple[str, str, str] = ("", "", "")
    is_low_support: bool = False  # includes a class with under MIN_OBJECTS_PER_CLASS objects


@dataclass(frozen=True)
class MetricTable:
    """A table of metrics for rich or Markdown. A terminal table is split if it is too wide."""

    label_headings: tuple[str, ...]
    rows: Sequence[MetricTableRow]
    footnote: str
    warnings: Sequence[str] = ()  # caveats, printed below the table

    def __rich_console__(self, console: Console, options: ConsoleOptions) -> RenderResult:
        for index, headings in enumerate(self._paginate_headings(options.max_width)):
            if index:
                yield Text()
            table = Table(
                box=box.SIMPLE_HEAD, show_edge=False, pad_edge=False, padding=(0, 0, 0, 1)
            )
            for heading in self.label_headings:
                table.add_column(Text(heading), overflow="fold")
            for heading in headings:
                table.add_column(Text(self._format_heading(heading)), justify="right", no_wrap=True)
            for cells in self._format_rows(headings):
                table.add_row(*map(Text, cells))
            yield table
        yield from (Text(warning, style="yellow") for warning in self.warnings)
        yield Text(self._full_footnote, style="dim")

    def to_markdown(self) -> str:
        headings = self._list_headings()
        label_headings = self.label_headings
        table = format_markdown_table(
            [*label_headings, *map(self._format_heading, headings)],
            self._format_rows(headings),
            len(label_headings),
        )
        warning_text = "".join(f"{escape_markdown(warning)}\n\n" for warning in self.warnings)
        return f"{table}\n{warning_text}{self._full_footnote}\n"

    @property
    def _marker_headings(self) -> list[str]:
        """The blank heading of the low-support marker column, or [] if no row is marked."""
        return [""] if any(row.is_low_support for row in self.rows) else []

    @property
    def _full_footnote(self) -> str:
        legend = (
            f" {_LOW_SUPPORT_MARKER} Includes a class with under {MIN_OBJECTS_PER_CLASS} objects."
        )
        return self.footnote + (legend if self._marker_headings else "")

    def _format_heading(self, heading: str) -> str:
        """Append the score threshold to "Recall@", to distinguish it from the deployed recall."""
        return heading + self.rows[0].count_cells[0] if heading == _COUNT_HEADINGS[2] else heading

    def _list_heading_groups(self) -> list[tuple[str, ...]]:
        return list(dict.fromkeys(tuple(group) for row in self.rows for group in row.column_groups))

    def _list_headings(self) -> list[str]:
        headings = [heading for group in self._list_heading_groups() for heading in group]
        return _append_count_headings(headings) + self._marker_headings

    def _format_rows(self, headings: Sequence[str]) -> list[tuple[str, ...]]:
        lines = []
        for row in self.rows:
            cells = {
                heading: cell for group in row.column_groups for heading, cell in group.items()
            }
            cells |= zip(_COUNT_HEADINGS, row.count_cells, strict=True)
            cells[""] = _LOW_SUPPORT_MARKER if row.is_low_support else ""
            lines.append([cells.get(heading, _UNDEFINED_CELL) for heading in headings])
        columns = [_align_intervals(column) for column in zip(*lines, strict=True)]
        return [
            (*row.label_cells, *(column[index] for column in columns))
            for index, row in enumerate(self.rows)
        ]

    def _paginate_headings(self, width: int) -> list[list[str]]:
        """Split the headings into one list per table, so that each table fits `width` cells.

        Label columns get at most half of `width`; longer labels wrap.
        """
        headings = self._list_headings()
        columns = zip(
            [*self.label_headings, *map(self._format_heading, headings)],
            *self._format_rows(headings),
            strict=True,
        )
        widths = [max(map(cell_len, column)) + _COLUMN_SPACING for column in columns]
        label_count = len(self.label_headings)
        available_width = width + _COLUMN_SPACING - min(sum(widths[:label_count]), width // 2)
        width_by_heading = dict(zip(headings, widths[label_count:], strict=True))

        def is_within_width(*page: str) -> bool:
            all_headings = _append_count_headings(page) + self._marker_headings
            return sum(width_by_heading[heading] for heading in all_headings) <= available_width

        pages: list[list[str]] = [[]]
        for group in self._list_heading_groups():
            for page_headings in (
                [group] if is_within_width(*group) else [(heading,) for heading in group]
            ):
                if pages[-1] and not is_within_width(*pages[-1], *page_headings):
                    pages.append([])
                pages[-1] += page_headings
        return [_append_count_headings(page) + self._marker_headings for page in pages]


def build_domain_metrics_table(domains: Mapping[str, DomainScores]) -> MetricTable:
    """Build a table with one row per domain."""
    rows = [_build_domain_row((name,), scores) for name, scores in domains.items()]
    return MetricTable(
        ("Domain",),
        rows,
        format_metrics_footnote(list(domains.values())),
        format_class_support_warnings(domains),
    )


def build_per_class_table(domains: Mapping[str, DomainScores]) -> MetricTable:
    """Build a table with one row per domain and class."""
    rows = [
        _build_metric_row((domain, name), scores, name, {"Objects": f"{counts.object_count:,}"})
        for domain, scores in domains.items()
        for name, counts in scores.per_class_counts.items()
    ]
    return MetricTable(("Domain", "Class"), rows, format_metrics_footnote(list(domains.values())))


def build_calibration_table(
    raw_scores: Mapping[str, DomainScores], calibrated_scores: Mapping[str, DomainScores]
) -> MetricTable:
    """Build a table with two rows per domain: metrics of the raw and of the calibrated scores."""
    rows = [
        _build_domain_row((name, stage), scores)
        for name in calibrated_scores
        for stage, scores in (("raw", raw_scores[name]), ("calibrated", calibrated_scores[name]))
    ]
    footnote = format_metrics_footnote([*raw_scores.values(), *calibrated_scores.values()])
    return MetricTable(
        ("Domain", "Scores"), rows, footnote, format_class_support_warnings(calibrated_scores)
    )


def format_class_support_warnings(
    domains: Mapping[str, DomainScores], include_values: bool = True
) -> list[str]:
    """Return warnings about each domain's classes that have too few objects, or none.

    With `include_values`, also report the metrics without the low-support classes.
    """
    warnings = []
    for domain, scores in domains.items():
        if scores.thin_classes:
            low_support_classes = _format_class_list(
                [f"{name} ({count})" for name, count in scores.thin_classes.items()]
            )
            remaining_metrics = ", ".join(
                f"{format_metric_heading(metric, scores.options)} is {format_percent(value)}"
                for metric, value in scores.without_thin_classes.items()
                if value is not None and include_values
            )
            remaining_sentence = (
                f" Over the other classes, {remaining_metrics}." if remaining_metrics else ""
            )
            warnings.append(
                f"{domain}: too few objects of {low_support_classes}.{remaining_sentence}"
            )
        if not scores.tally.object_count:
            warnings.append(f"{domain}: no objects, so no AP. See its false positives.")
        elif scores.unscored_classes:
            class_list = _format_class_list(scores.unscored_classes)
            warnings.append(f"{domain}: no objects, so no AP, for {class_list}.")
    return warnings


def _format_class_list(names: Sequence[str]) -> str:
    omitted_count = len(names) - MAX_DISPLAYED_CLASSES
    return ", ".join(names[:MAX_DISPLAYED_CLASSES]) + (
        f" and {omitted_count:,} more" if omitted_count > 0 else ""
    )


def format_markdown_table(
    headings: Sequence[str], rows: Iterable[Sequence[str]], label_column_count: int
) -> str:
    """Format a Markdown table, padded so that it is also readable as plain text.

    The first `label_column_count` columns are escaped and left-aligned; the others hold numbers
    and are right-aligned.
    """
    lines = [
        list(map(escape_markdown, headings)),
        *(
            [*map(escape_markdown, row[:label_column_count]), *row[label_column_count:]]
            for row in rows
        ),
    ]
    widths = [max(3, *map(len, column)) for column in zip(*lines, strict=True)]
    justifiers = [str.ljust] * label_column_count + [str.rjust] * (len(widths) - label_column_count)
    columns = list(zip(justifiers, widths, strict=True))
    lines.insert(1, [justify(":", width, "-") for justify, width in columns])
    padded_lines = (
        [justify(cell, width) for cell, (justify, width) in zip(line, columns, strict=True)]
        for line in lines
    )
    return "".join(f"| {' | '.join(line)} |\n" for line in padded_lines)


def format_percent(fraction: float | None) -> str:
    return _UNDEFINED_CELL if fraction is None else f"{100 * fraction:.1f}"


def format_signed_percent(fraction: float | None) -> str:
    return _UNDEFINED_CELL if fraction is None else f"{100 * fraction:+z.1f}"


def format_with_interval(
    value: float | None,
    interval: ConfidenceInterval | None,
    format_value: Callable[[float | None], str] = format_percent,
) -> str:
    return format_value(value) + (
        f" [{format_value(interval[0])}, {format_value(interval[1])}]" if interval else ""
    )


def format_metric_heading(metric: str, options: ScoreOptions) -> str:
    return _METRIC_HEADINGS[metric] + (f"{100 * options.iou:g}" if metric.endswith("map50") else "")


def _build_domain_row(label_cells: tuple[str, ...], scores: DomainScores) -> MetricTableRow:
    coco_groups = [
        {
            prefix + name: format_percent(value)
            for name, value in coco.items()
            if name.startswith(metric_prefix)
        }
        for prefix, coco in (("", scores.coco or {}), ("Mask ", scores.mask_coco or {}))
        for metric_prefix in ("AP", "AR")
    ]
    return _build_metric_row(label_cells, scores, None, *coco_groups)


def _build_metric_row(
    label_cells: tuple[str, ...],
    scores: DomainScores,
    class_name: str | None,
    *leading_groups: dict[str, str],
) -> MetricTableRow:
    """Build the row of metrics for `class_name`, or for all classes if it is None."""
    options = scores.options
    counts = scores.tally if class_name is None else scores.per_class_counts[class_name]
    accuracy_cells: dict[str, str] = {}
    thresholded_cells: dict[str, str] = {}
    for metric in scores.values:
        group = thresholded_cells if metric in _THRESHOLDED_METRICS else accuracy_cells
        group[format_metric_heading(metric, options)] = format_with_interval(
            scores.get_value(metric, class_name), scores.compute_interval(metric, class_name)
        )
    count_cells = (f"{options.threshold:g}", f"{counts.detections:,}", format_percent(counts.found))
    is_low_support = (
        bool(scores.thin_classes) if class_name is None else class_name in scores.thin_classes
    )
    return MetricTableRow(
        label_cells,
        [*leading_groups, accuracy_cells, thresholded_cells],
        count_cells,
        is_low_support,
    )


def _align_intervals(column: Sequence[str]) -> list[str]:
    """Pad the confidence intervals in `column` to one width, so that the values line up."""
    parts = [cell.partition(" ") for cell in column]
    width = max(len(interval) for *_, interval in parts)
    return [f"{score} {interval:>{width}}" if width else score for score, _, interval in parts]


def _append_count_headings(headings: Sequence[str]) -> list[str]:
    """Deduplicate `headings`, and append `_COUNT_HEADINGS` if a metric depends on the threshold."""
    has_thresholded_metric = any(
        _METRIC_HEADINGS[metric] in headings for metric in _THRESHOLDED_METRICS
    )
    return [*dict.fromkeys(headings), *(_COUNT_HEADINGS if has_thresholded_metric else ())]


def format_metrics_footnote(all_scores: Sequence[DomainScores]) -> str:
    sentences = ["Metrics in percent."]
    if any(scores.bootstrap_samples for scores in all_scores):
        sentences.append("In brackets: 95% bootstrap intervals over images.")
    ious = {scores.options.iou for scores in all_scores}
    if ious - {ScoreOptions.iou}:
        sentences.append(f"Matched at IoU {', '.join(f'{iou:g}' for iou in sorted(ious))}.")
    thresholded_metrics = [
        name for name in _THRESHOLDED_METRICS if any(name in scores.values for scores in all_scores)
    ]
    if thresholded_metrics:
        headings = ", ".join(_METRIC_HEADINGS[name] for name in thresholded_metrics)
        sentences.append(f"Lower is better for {headings}.")
        sentences.append(
            f"Detections and Recall@{all_scores[0].options.threshold:g} are counted at their score "
            "threshold, not at the thresholds of predict."
        )
        if methods := sorted({scores.calibrator for scores in all_scores if scores.calibrator}):
            sentences.append(f"Calibrator: {', '.join(methods)}.")
    return " ".join(sentences)


def escape_markdown(text: str) -> str:
    return re.sub(
        r"([\\`*\[\]<>|~&$]|(?<![^\W_])_|_(?![^\W_]))", r"\\\1", " ".join(text.splitlines())
    )
