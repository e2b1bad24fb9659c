"""Comparison of runs by domain: mean and standard deviation over seeds, and paired differences."""

import csv
import io
import json
import textwrap
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from statistics import fmean, stdev
from typing import Any

from rich.cells import cell_len

from divalign_cli.metrics import DomainScores
from divalign_cli.metrics.bootstrap import MetricDifference, compute_metric_difference
from divalign_cli.reports.metric_tables import (
    escape_markdown,
    format_class_support_warnings,
    format_markdown_table,
    format_metric_heading,
    format_percent,
    format_signed_percent,
    format_with_interval,
)

_FORMULA_PREFIXES = ("=", "+", "-", "@", "\t", "\r")
_MAX_SETTING_COLUMNS = 3
_Column = tuple[str, str, str, str | None]  # heading, domain, metric, and class name or None


@dataclass(frozen=True)
class SeedStatistics:
    """One metric's values over seeds, with their mean and standard deviation."""

    values: list[float | None]  # one per seed

    @property
    def mean(self) -> float | None:
        """The mean, or None if any seed's value is None: omitting that seed would bias the mean."""
        return None if None in self.values else fmean(self._defined_values)

    @property
    def std(self) -> float | None:
        """The sample standard deviation."""
        return None if None in self.values or len(self.values) < 2 else stdev(self._defined_values)

    @property
    def _defined_values(self) -> list[float]:
        return [value for value in self.values if value is not None]

    def __str__(self) -> str:
        return format_percent(self.mean) + (
            "" if self.std is None else f" ± {format_percent(self.std)}"
        )

    def to_json(self) -> dict[str, Any]:
        return {"mean": self.mean, "std": self.std, "values": self.values}


@dataclass(frozen=True)
class ComparisonRow:
    """The scores of runs that differ only in their seed."""

    settings: dict[str, Any]  # only the settings that differ between rows
    run_directories: list[Path]
    scores_per_run: list[dict[str, DomainScores]]  # for each run, by domain

    def compute_seed_statistics(
        self, domain: str, metric: str, class_name: str | None = None
    ) -> SeedStatistics:
        """Collect each seed's `metric` on `domain`, for `class_name` or else the class mean."""
        domain_scores = (run_scores.get(domain) for run_scores in self.scores_per_run)
        return SeedStatistics(
            [scores.get_value(metric, class_name) if scores else None for scores in domain_scores]
        )

    def compute_difference(
        self, baseline: ComparisonRow, domain: str, metric: str, class_name: str | None = None
    ) -> MetricDifference:
        if any(
            domain not in run_scores
            for run_scores in (*self.scores_per_run, *baseline.scores_per_run)
        ):
            return MetricDifference(None, None)
        candidate_scores, baseline_scores = (
            [run_scores[domain] for run_scores in row.scores_per_run] for row in (self, baseline)
        )
        return compute_metric_difference(candidate_scores, baseline_scores, metric, class_name)

    @property
    def calibration_method(self) -> str:
        return next(iter(self.scores_per_run[0].values())).calibrator or "raw"

    def compute_mean_detection_count(self, domain: str) -> int | None:
        """Return the number of detections that D-ECE counts on `domain`, averaged over seeds."""
        counts = [
            run_scores[domain].tally.detections
            for run_scores in self.scores_per_run
            if domain in run_scores
        ]
        return round(fmean(counts)) if counts else None


@dataclass(frozen=True)
class Comparison:
    """Rows of runs and their differences from the first, as Markdown, CSV or JSON."""

    rows: list[ComparisonRow]
    failed_runs: Sequence[Path] = ()  # runs of a sweep that diverged, and are in no row
    resample_count: int = 0  # bootstrap resamples for the differences' confidence intervals
    stored_runs: Sequence[Path] = ()  # runs whose metrics were read from `scores.json`

    @property
    def domains(self) -> dict[str, DomainScores]:
        """One run's scores for each domain, from which the metric and class names are read."""
        return {
            name: scores
            for row in self.rows
            for run_scores in row.scores_per_run
            for name, scores in run_scores.items()
        }

    def to_json(self) -> dict[str, Any]:
        rows = [
            {
                "settings": row.settings,
                "scores": row.calibration_method,
                "runs": list(map(str, row.run_directories)),
                "domains": {domain: self._serialize_scores(row, domain) for domain in self.domains},
                "differences": None if row is self.rows[0] else self._serialize_differences(row),
            }
            for row in self.rows
        ]
        return {
            "rows": rows,
            "resamples": self.resample_count,
            "failed": list(map(str, self.failed_runs)),
            "stored": list(map(str, self.stored_runs)),
        }

    def to_markdown(self, per_class: bool = False, max_width: int | None = None) -> str:
        """Format the tables in percent. `per_class` adds a table for each domain and metric.

        With `max_width`, tables are split by columns and text is wrapped to that many characters.
        """
        labels = _RowLabels.from_rows(self.rows, max_width)
        columns = list(self._iter_columns())
        tables = [
            self._format_tables(
                [
                    (f"{domain} {heading}", domain, metric, None)
                    for domain, metric, heading in columns
                ],
                labels,
                max_width,
            )
        ]
        for domain, metric, heading in columns if per_class else ():
            classes = [
                name
                for name, counts in self.domains[domain].per_class_counts.items()
                if counts.object_count
            ]
            table = self._format_tables(
                [(name, domain, metric, name) for name in classes], labels, max_width
            )
            tables.append(f"{escape_markdown(domain)} {heading}:\n\n{table}")
        reference_scores = next(iter(self.domains.values()))
        footnote = "Percent; mean ± standard deviation over seeds."
        if "d-ece" in reference_scores.values:
            calibration_methods = " or ".join(
                dict.fromkeys(row.calibration_method for row in self.rows)
            )
            footnote += (
                f" D-ECE counts {calibration_methods} scores "
                f"from {reference_scores.options.threshold:g}; "
                "in parentheses, the mean number of those detections."
            )
        if self.resample_count:
            footnote += (
                " In brackets: paired 95% bootstrap intervals over images, "
                "which exclude the variance over seeds."
            )
        warnings = format_class_support_warnings(self.domains, include_values=False)
        if self.stored_runs:
            stored_names = ", ".join(map(str, self.stored_runs))
            warnings.append(f"Stored metrics, since the data could not be read: {stored_names}.")
        paragraphs = [*map(escape_markdown, [*labels.legend, *warnings]), footnote]
        if max_width:
            paragraphs = [
                textwrap.fill(text, max_width, break_on_hyphens=False) for text in paragraphs
            ]
        return "\n".join([*tables, *(f"{text}\n" for text in paragraphs)])

    def to_csv(self, per_class: bool = False) -> str:
        """Format one CSV record for each row, domain and metric, with values as fractions."""
        buffer = io.StringIO()
        writer = csv.writer(buffer, lineterminator="\n")
        field_names = [
            "domain",
            "class",
            "metric",
            "mean",
            "std",
            "seeds",
            "calibrator",
            "threshold",
            "detections",
            "difference",
            "difference_low",
            "difference_high",
            "runs",
        ]
        writer.writerow([*self.rows[0].settings, *field_names])
        for row in self.rows:
            settings = list(map(_format_setting, row.settings.values()))
            for domain, metric, _ in self._iter_columns():
                reference_scores = self.domains[domain]
                for class_name in [None, *(reference_scores.per_class if per_class else ())]:
                    seed_statistics = row.compute_seed_statistics(domain, metric, class_name)
                    text_cells = [*settings, domain, class_name or "", metric]
                    detection_count = (
                        None if class_name else row.compute_mean_detection_count(domain)
                    )
                    calibration_cells = [
                        row.calibration_method,
                        reference_scores.options.threshold,
                        detection_count,
                    ]
                    difference = MetricDifference(None, None)
                    if row is not self.rows[0]:
                        difference = row.compute_difference(
                            self.rows[0], domain, metric, class_name
                        )
                    value_cells = [
                        seed_statistics.mean,
                        seed_statistics.std,
                        len(row.run_directories),
                        *calibration_cells,
                        difference.value,
                    ]
                    writer.writerow(
                        [
                            *map(_escape_formula, text_cells),
                            *value_cells,
                            *(difference.interval or ("", "")),
                            _escape_formula(";".join(map(str, row.run_directories))),
                        ]
                    )
        return buffer.getvalue()

    def _iter_columns(self) -> Iterator[tuple[str, str, str]]:
        for domain, reference_scores in self.domains.items():
            for metric in reference_scores.values:
                yield domain, metric, format_metric_heading(metric, reference_scores.options)

    def _serialize_scores(self, row: ComparisonRow, domain: str) -> dict[str, Any]:
        threshold = self.domains[domain].options.threshold
        count = row.compute_mean_detection_count(domain)
        return self._serialize_domain(
            domain, row.compute_seed_statistics, threshold=threshold, detections=count
        )

    def _serialize_differences(self, row: ComparisonRow) -> dict[str, Any]:
        compute_baseline_difference = partial(row.compute_difference, self.rows[0])
        return {
            domain: self._serialize_domain(domain, compute_baseline_difference)
            for domain in self.domains
        }

    def _serialize_domain(
        self,
        domain: str,
        compute_cell: Callable[..., SeedStatistics | MetricDifference],
        **extra_fields: Any,
    ) -> dict[str, Any]:
        """Serialize `compute_cell(domain, metric, class_name)` for every metric and class."""
        reference_scores = self.domains[domain]

        def serialize_metrics(class_name: str | None) -> dict[str, Any]:
            return {
                metric: compute_cell(domain, metric, class_name).to_json()
                for metric in reference_scores.values
            }

        per_class = {name: serialize_metrics(name) for name in reference_scores.per_class}
        return serialize_metrics(None) | extra_fields | {"per_class": per_class}

    def _format_tables(
        self, columns: list[_Column], labels: _RowLabels, max_width: int | None
    ) -> str:
        """Format the table of metrics and the table of differences from the first row."""
        metric_columns = [["Seeds", *(str(len(row.run_directories)) for row in self.rows)]]
        difference_columns = []
        for heading, domain, metric, class_name in columns:
            key = (domain, metric, class_name)
            metric_columns.append([heading, *(_format_score_cell(row, *key) for row in self.rows)])
            differences = (row.compute_difference(self.rows[0], *key) for row in self.rows[1:])
            cells = [
                format_with_interval(difference.value, difference.interval, format_signed_percent)
                for difference in differences
            ]
            difference_columns.append([heading, *cells])
        text = _format_split_table(labels.columns, metric_columns, max_width)
        if len(self.rows) > 1 and columns:
            label_columns = [[heading, *cells] for heading, _, *cells in labels.columns]
            text += "\nDifference from the first row:\n\n"
            text += _format_split_table(label_columns, difference_columns, max_width)
        return text


@dataclass(frozen=True)
class _RowLabels:
    """The table columns that identify each row, and a legend with whatever they omit."""

    columns: list[list[str]]  # each is a heading, followed by one cell per row
    legend: list[str]

    @classmethod
    def from_rows(cls, rows: Sequence[ComparisonRow], max_width: int | None) -> _RowLabels:
        """Use at most 60% of `max_width`: omit the settings first, then number the rows."""
        paths = [path for row in rows for path in row.run_directories]
        names = {path: path.resolve().name for path in paths}
        if len(set(names.values())) < len(paths):
            names = {path: str(path) for path in paths}
        run_names = [", ".join(names[path] for path in row.run_directories) for row in rows]
        setting_columns = [
            [key, *(_format_setting(row.settings[key]) for row in rows)] for key in rows[0].settings
        ]

        def is_within_width(*columns: list[str]) -> bool:
            return not max_width or _measure_table_width(columns) <= 0.6 * max_width

        name_column = ["Run", *run_names]
        if has_numbers := not is_within_width(name_column):
            name_column = ["Run", *(f"({number})" for number in range(1, len(rows) + 1))]
        has_settings = len(setting_columns) <= _MAX_SETTING_COLUMNS and is_within_width(
            name_column, *setting_columns
        )
        legend = []
        for index, row in enumerate(rows if has_numbers or not has_settings else ()):
            text = f"({index + 1}) {run_names[index]}" if has_numbers else run_names[index]
            settings = (f"{key}={_format_setting(value)}" for key, value in row.settings.items())
            legend.append(text if has_settings else f"{text}: {', '.join(settings)}")
        return cls([name_column, *(setting_columns if has_settings else ())], legend)


def _measure_table_width(columns: Sequence[list[str]]) -> int:
    """Return the width of `format_markdown_table`'s lines for `columns`, in terminal cells."""
    widths = (max(3, *(cell_len(escape_markdown(cell)) for cell in column)) for column in columns)
    return 1 + sum(width + 3 for width in widths)


def _format_split_table(
    label_columns: list[list[str]], value_columns: list[list[str]], max_width: int | None
) -> str:
    """Format as many tables as `max_width` requires. Each repeats `label_columns`."""
    pages: list[list[list[str]]] = [[]]
    for column in value_columns:
        width = _measure_table_width([*label_columns, *pages[-1], column])
        if pages[-1] and max_width and width > max_width:
            pages.append([])
        pages[-1].append(column)
    tables = []
    for page in pages:
        headings, *rows = zip(*label_columns, *page, strict=True)
        tables.append(format_markdown_table(headings, rows, len(label_columns)))
    return "\n".join(tables)


def _format_score_cell(row: ComparisonRow, domain: str, metric: str, class_name: str | None) -> str:
    detection_count = (
        row.compute_mean_detection_count(domain)
        if metric == "d-ece" and class_name is None
        else None
    )
    return str(row.compute_seed_statistics(domain, metric, class_name)) + (
        f" ({detection_count:,})" if detection_count else ""
    )


def _format_setting(value: Any) -> str:
    return value if isinstance(value, str) else "default" if value is None else json.dumps(value)


def _escape_formula(text: str) -> str:
    """Prefix `text` with an apostrophe if a spreadsheet would evaluate it as a formula."""
    return f"'{text}" if text.startswith(_FORMULA_PREFIXES) else text
