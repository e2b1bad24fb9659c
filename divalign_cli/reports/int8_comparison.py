"""The table that compares the accuracy, latency and size of the fp32 and int8 exports."""

from divalign_cli.engine.export.result import ModelBenchmark, QuantizationReport
from divalign_cli.reports.metric_tables import (
    MetricTable,
    MetricTableRow,
    format_metric_heading,
    format_percent,
)
from divalign_cli.reports.operating_point import format_operating_point_cells


def build_int8_comparison_table(comparison: QuantizationReport) -> MetricTable:
    """Build a table with one row for the fp32 model and one for the int8 model."""
    rows = [
        MetricTableRow(("fp32",), [_format_benchmark_cells(comparison.fp32)]),
        MetricTableRow(("int8",), [_format_benchmark_cells(comparison.int8)]),
    ]
    footnote = (
        f"In percent, on the {comparison.image_count:,} images of val. Times are for one image, in "
        "onnxruntime on this CPU and without thresholds. "
    )
    if comparison.refitted_components:
        components = " and ".join(comparison.refitted_components)
        footnote += f"The file has its own {components}, fitted again on val."
    else:
        footnote += "Nothing was fitted again."
    return MetricTable(("Model",), rows, footnote)


def _format_benchmark_cells(benchmark: ModelBenchmark) -> dict[str, str]:
    scores = benchmark.scores
    assert scores.deployed
    operating_point_cells = format_operating_point_cells(scores.deployed.overall)
    return {
        **{
            format_metric_heading(metric, scores.options): format_percent(scores.get_value(metric))
            for metric in ("map50", "map")
        },
        **{heading: operating_point_cells[heading] for heading in ("Precision", "Recall")},
        "ms": f"{benchmark.latency_ms:.1f}",
        "MB": f"{benchmark.size_mb:.1f}",
    }
