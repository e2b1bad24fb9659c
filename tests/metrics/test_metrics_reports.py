"""Metric tables and reliability diagrams."""

import io

import matplotlib
import pytest
from metric_cases import build_case, build_case_from_scores, make_box
from rich.console import Console

from divalign_cli.calibration import PlattCalibrator
from divalign_cli.errors import InputError
from divalign_cli.metrics import METRICS, ScoreOptions, reliability, score
from divalign_cli.reports.metric_tables import (
    build_calibration_table,
    build_domain_metrics_table,
    build_per_class_table,
)
from divalign_cli.reports.plotting import check_plot_path
from divalign_cli.reports.reliability import plot_reliability

BOX_METRICS = tuple(name for name in METRICS if not name.startswith("mask-"))

CASE = build_case_from_scores([0.95, 0.85, 0.55, 0.2], [True, False, True, False])


def render_table(table):
    console = Console(file=io.StringIO(), width=80)
    console.print(table)
    return console.file.getvalue()


def split_table_rows(table):
    return [line.split() for line in render_table(table).splitlines()]


def test_d_ece_row_includes_threshold_and_detection_count():
    lines = split_table_rows(
        build_domain_metrics_table({"[bold]val": score(*CASE, ScoreOptions())})
    )
    assert lines[0] == ["Domain", "mAP50", "D-ECE", "Threshold", "Detections", "Recall@0.3"]
    assert lines[2] == ["[bold]val", "42.2", "45.0", "0.3", "3", "50.0", "*"]


def test_heading_shows_non_default_iou():
    scores = score(*CASE, ScoreOptions(("map50",), iou=0.75))
    assert split_table_rows(build_domain_metrics_table({"val": scores}))[0] == ["Domain", "mAP75"]


@pytest.mark.parametrize("build_table", [build_domain_metrics_table, build_per_class_table])
@pytest.mark.parametrize("name", ["val", "Z" * 30, "Z" * 120])
def test_all_metrics_fit_80_columns_without_truncation(build_table, name):
    text = render_table(build_table({name: score(*CASE, ScoreOptions(BOX_METRICS))}))
    headings = [line for line in text.splitlines() if line.startswith("Domain")]
    assert "…" not in text
    footnote_count = build_table is build_domain_metrics_table  # for the class with only 4 objects
    assert text.count("Z") == name.count("Z") * (len(headings) + footnote_count)
    assert {"mAP50", "mAP", "VOC12", "D-ECE", "LaACE0", "LRP"} <= set(" ".join(headings).split())
    assert all("Detections" in line for line in headings if "ECE" in line)


def test_lists_classes_without_ap():
    case = build_case(
        [make_box(0)], [make_box(0, category_id=2, score=0.5)], classes=("car", "bus", "tram")
    )
    lines = split_table_rows(build_per_class_table({"val": score(*case, ScoreOptions(("map50",)))}))
    assert lines[2:-1] == [
        ["val", "car", "1", "0.0", "*"],
        ["val", "bus", "0", "-"],
        ["val", "tram", "0", "-"],
    ]
    assert "no AP, for bus, tram." in render_table(
        build_domain_metrics_table({"val": score(*case, ScoreOptions())})
    )


@pytest.mark.parametrize("truck_count", [1, 9, 10])
def test_marks_rare_class_and_reports_mean_without_it(truck_count):
    cars = [make_box(0, image_id=i) for i in range(1, 21)]
    records = [make_box(50, image_id=i + 1, category_id=2, score=0.9) for i in range(truck_count)]
    scores = score(
        *build_case(cars + records, records, ("car", "truck"), 20), ScoreOptions(("map50",))
    )
    table, is_rare = build_domain_metrics_table({"val": scores}), truck_count < 10
    assert split_table_rows(table)[2] == ["val", "50.0", "*"][: 2 + is_rare]
    footnote = f"too few objects of truck ({truck_count}). Over the other classes, mAP50 is 0.0."
    assert (footnote in render_table(table)) == (footnote in table.to_markdown()) == is_rare
    assert scores.to_json()["thin_classes"] == ["truck"] * is_rare
    assert scores.to_json()["without_thin_classes"] == {"map50": 0 if is_rare else 0.5}


def test_calibration_table_has_raw_and_calibrated_rows():
    options = ScoreOptions(("d-ece",))
    raw_scores, calibrated_scores = (
        score(*CASE, options),
        score(*CASE, options, PlattCalibrator(1, -50)),
    )
    assert split_table_rows(
        build_calibration_table({"val": raw_scores}, {"val": calibrated_scores})
    )[2:4] == [
        ["val", "raw", "45.0", "0.3", "3", "50.0", "*"],
        ["val", "calibrated", "-", "0.3", "0", "0.0", "*"],
    ]


def test_markdown_escapes_names():
    lines = (
        build_domain_metrics_table({"a|*b*\n<c>": score(*CASE, ScoreOptions(("voc12",)))})
        .to_markdown()
        .splitlines()
    )
    assert lines[:3] == [
        "| Domain         | VOC12 |     |",
        "| :------------- | ----: | --: |",
        r"| a\|\*b\* \<c\> |  41.7 |   * |",
    ]
    assert lines[4].startswith(r"a\|\*b\* \<c\>: too few")


@pytest.mark.parametrize(("suffix", "magic_bytes"), [(".PNG", b"\x89PNG"), (".pdf", b"%PDF")])
def test_file_suffix_selects_plot_format(tmp_path, suffix, magic_bytes):
    path, original_rc_params = (
        tmp_path / "new" / f"plot{suffix}",
        dict(matplotlib.rcParams.find_all("text")),
    )
    plot_reliability({"val": {"raw": reliability(*CASE, ScoreOptions())}}, path)
    assert path.read_bytes().startswith(magic_bytes)
    assert list(path.parent.iterdir()) == [path]
    assert dict(matplotlib.rcParams.find_all("text")) == original_rc_params


def test_diagram_renders_names_literally_and_handles_no_detections(tmp_path):
    nonempty_bins, empty_bins = (
        reliability(*CASE, ScoreOptions(threshold=threshold)) for threshold in (0.3, 1)
    )
    with matplotlib.rc_context({"svg.fonttype": "none"}):
        plot_reliability(
            {"$x^$": {"_a": nonempty_bins, "b": empty_bins}, "fog": {"b": empty_bins}},
            tmp_path / "p.svg",
        )
    svg = (tmp_path / "p.svg").read_text(encoding="utf-8")
    for text in (">$x^$<", ">_a<", "D-ECE 45.0% (N = 3, score ≥ 0.3)", "No detections"):
        assert text in svg


def test_rejects_invalid_plot_paths(tmp_path):
    with pytest.raises(InputError, match=r"\.png, \.svg, \.pdf"):
        check_plot_path(tmp_path / "plot.txt")
    with pytest.raises(InputError, match="path of a file"):
        check_plot_path(tmp_path)
