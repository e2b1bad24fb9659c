"""The `deployed` metrics describe the output of `predict`, at thresholds that the user can set."""

import json
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
from tiny import TINY_OVERRIDES, format_set_options, write_squares_dataset

from divalign_cli import load


def edit_threshold(path, name, **values):
    stored = json.loads(path.read_text())
    stored.get("thresholds", stored)[name] |= values
    path.write_text(json.dumps(stored))


def run_predict(cli, data, *options):
    shutil.rmtree("predictions", ignore_errors=True)
    return cli("predict", data, "--no-draw", "--out", "predictions", "--json", *options).json


def write_modified_labels(labels, name, **changes):
    output_path = labels.with_name(name)
    output_path.write_text(json.dumps(json.loads(labels.read_text()) | changes))
    return output_path


@pytest.mark.parametrize("case", ["as trained", "edited", "no thresholds", "limit of one"])
def test_deployed_metrics_match_predict_output(cli, run, squares, case):
    if case == "edited":
        edit_threshold(run / "thresholds.json", "red", raw=0.0)
    elif case == "no thresholds":
        (run / "thresholds.json").unlink()
    elif case == "limit of one":  # eval raises this limit for AP; predict does not
        settings = run / "settings.toml"
        settings.write_text(settings.read_text().replace("detections = 100", "detections = 1"))
    records = run_predict(cli, squares["dusk"])
    file_options = ["--truth", squares["dusk"], "--detections", "predictions/detections.json"]
    expected = cli("eval", *file_options, "--threshold", 0, "--json").json["domains"]["all"]
    for options in ([], ["--raw", "--threshold", 0.9, "--max-detections", 1]):
        dusk = cli("eval", "--bootstrap", 0, "--json", *options).json["domains"]["dusk"]
        assert dusk["deployed"] == expected["deployed"]
        assert dusk["deployed"]["detections"] == len(records) > 0
        assert dusk["deployed"]["recall"] == expected["found"]
        assert dusk["deployed"]["precision"] == pytest.approx(24 * expected["found"] / len(records))
        red_count = sum(record["category"] == "red" for record in records)
        assert dusk["per_class"]["red"]["deployed"]["detections"] == red_count
    row = f"dusk red 12 {red_count:,} {100 * dusk['per_class']['red']['deployed']['precision']:.1f}"
    assert row in " ".join(cli("eval", "--bootstrap", 0).stdout.split())


def test_threshold_option_accepts_per_class_values(cli, run, squares):
    def predict_scores_by_class(*thresholds):
        options = [f"--threshold={threshold}" for threshold in thresholds]
        records = run_predict(cli, squares["dusk"], "--agnostic-nms", *options)
        return [
            [record["score"] for record in records if record["category"] == name]
            for name in ("red", "blue")
        ]

    (default_red, default_blue), (all_red, all_blue) = (
        predict_scores_by_class(),
        predict_scores_by_class(0),
    )
    assert default_red != all_red
    assert predict_scores_by_class("RED=0") == [all_red, default_blue]
    assert predict_scores_by_class("red=0.2", 0) == [
        [score for score in all_red if score >= 0.2],
        all_blue,
    ]
    image = squares["dusk"].with_name("0.png")
    assert set(load(run).predict([image], threshold={"*": 1, "blue": 0})[0].labels) == {1}
    assert cli("show-detections", "sheet.png", "--threshold", "red=0.5").exit_code == 0
    for invalid_value, message in [
        ("rad=0.5", '"red"'),
        ("red=50", "0 to 1"),
        ("red", "CLASS=SCORE"),
    ]:
        result = cli("predict", image, "--threshold", invalid_value)
        assert (result.exit_code, message in result.stderr) == (2, True)


def test_threshold_constraint_is_satisfied_and_persists_until_reset(cli, run):
    def calibrate_and_get_deployed(*options):
        after = cli("calibrate", "--json", *options).json["after"]
        assert after == cli("eval", "--bootstrap", 0, "--json").json["domains"]
        return after["val"]["deployed"]

    default_scores, constrained = (
        json.loads((run / "scores.json").read_text()),
        calibrate_and_get_deployed("--min-recall", 0.3),
    )
    assert constrained["recall"] >= 0.3
    assert calibrate_and_get_deployed("--method", "temperature") == constrained
    assert json.loads((run / "thresholds.json").read_text())["red"]["min_recall"] == 0.3
    assert calibrate_and_get_deployed("--min-precision", 1)["precision"] == 1
    assert (
        calibrate_and_get_deployed("--reset-thresholds")
        == default_scores["domains"]["val"]["deployed"]
    )
    assert "min_" not in (run / "thresholds.json").read_text()

    original_files = {path: path.read_bytes() for path in run.glob("*.json")}
    for options in (["--min-recall", 90], ["--min-recall", 1, "--iou", 0.8]):
        assert cli("calibrate", *options).exit_code == 2
    assert {path: path.read_bytes() for path in run.glob("*.json")} == original_files


def test_edited_thresholds_persist_until_reset(cli, run):
    path = run / "thresholds.json"
    fitted = json.loads(path.read_text())
    edit_threshold(path, "red", raw=0.123)
    edit_threshold(path, "blue", delivered=0.456)
    result = cli("calibrate")
    assert "Kept the edited thresholds of red," in result.stderr
    assert '"delivered" of blue is 0.456, which has no effect' in result.stderr
    assert "red edited" in " ".join(result.stdout.split())
    assert load(run).postprocessor.thresholds.tolist() == [0.123, fitted["blue"]["raw"]]

    path.write_text(invalid_json := path.read_text().replace("0.123", "0,123"))
    assert (cli("calibrate").exit_code, path.read_text()) == (2, invalid_json)
    (run / "calibrator.json").write_text("{damaged")
    assert cli("calibrate", "--reset-thresholds").exit_code == 0
    assert json.loads(path.read_text())["red"]["raw"] == fitted["red"]["raw"]


@pytest.mark.parametrize("source_type", ["listed classes", "no classes", "directory"])
def test_background_images_report_false_positives_per_image(cli, run, tmp_path, source_type):
    labels = write_squares_dataset(tmp_path / "empty", 4, seed=7)
    classes = {"categories": []} if source_type == "no classes" else {}
    data = write_modified_labels(labels, labels.name, annotations=[], **classes)
    if source_type == "directory":
        labels.unlink()
        data = labels.parent
    detection_count = len(run_predict(cli, labels.parent))
    result = cli("eval", "--test", f"empty={data}", "--json")
    scores = result.json["domains"]["empty"]
    assert scores["deployed"]["false_alarms_per_image"] == detection_count / 4 > 0
    assert (scores["map50"], scores["deployed"]["recall"]) == (None, None)
    assert "every detection in it counts as a false" in result.stderr
    assert "empty: no objects" in cli("eval", "--test", f"empty={data}").stdout
    file_options = ["--truth", data, "--detections", "predictions/detections.json"]
    if source_type == "listed classes":
        assert (
            cli("eval", *file_options, "--json").json["domains"]["all"]["deployed"]
            == scores["deployed"]
        )
    else:
        assert "names no classes" in cli("eval", *file_options).stderr
    if source_type == "directory":
        assert cli("report", "--test", f"empty={data}", "--bootstrap", 20).exit_code == 0


def test_train_prints_deployed_metrics_and_report_includes_warnings(cli, tmp_path, squares):
    labels = write_squares_dataset(tmp_path / "few", 4)
    boxes = json.loads(labels.read_text())["annotations"]
    boxes[0]["bbox"][2] = 500
    write_modified_labels(labels, labels.name, annotations=boxes)
    empty = write_modified_labels(
        write_squares_dataset(tmp_path / "empty", 2, 9), "none.json", annotations=[]
    )
    data = [
        "--train",
        labels,
        "--val",
        write_squares_dataset(tmp_path / "val", 3, 8),
        "--test",
        f"no={empty}",
    ]
    result = cli(
        "train",
        "--preset",
        "small-fcos",
        *data,
        *format_set_options(TINY_OVERRIDES),
        "--out",
        "run",
    )
    assert result.exit_code == 0, result.stderr
    for text in (result.stdout, Path("run/results.md").read_text()):
        assert "val: too few objects of red (3), blue (3)" in text
        assert all(heading in text for heading in ("Precision", "Recall", "False positives/image"))
    assert cli("report", "run", "--bootstrap", 0).exit_code == 0
    assert "Clipped 1 box" in Path("run/report.html").read_text(encoding="utf-8")


def test_captured_warnings_are_still_written_to_stderr():
    script = """
import logging
from divalign_cli.engine.training.warning_log import capture_run_warnings
with capture_run_warnings():
    logging.getLogger("divalign_cli.datasets").warning("Test warning.")
"""
    process = subprocess.run(
        [sys.executable, "-c", script], capture_output=True, text=True, check=True
    )
    assert process.stderr == "Test warning.\n"


def test_results_file_uses_calibrator_thresholds_and_reports_without_images(cli, tmp_path):
    ground_truth_path = write_squares_dataset(tmp_path / "data", 12)
    boxes = json.loads(ground_truth_path.read_text())["annotations"]
    false_positives = [box | {"bbox": [0, 0, 2, 2], "score": 0.2} for box in boxes]
    Path("detections.json").write_text(
        json.dumps([box | {"score": 0.7} for box in boxes] + false_positives)
    )
    file_options = ["--truth", ground_truth_path, "--detections", "detections.json"]

    def get_precision(*options):
        return cli("eval", *file_options, *options, "--json").json["domains"]["all"]["deployed"][
            "precision"
        ]

    assert (
        cli("calibrate", *file_options, "--min-precision", 0.9, "--out", "fitted.json").exit_code
        == 0
    )
    assert (get_precision(), get_precision("--calibrator", "fitted.json")) == (0.5, 1)
    edit_threshold(Path("fitted.json"), "red", raw=0.1)
    assert "Kept the edited" in cli("calibrate", *file_options, "--out", "fitted.json").stderr
    assert get_precision("--calibrator", "fitted.json") == 24 / 36

    for expected_image_count in (6, 0):
        assert (
            cli("report", *file_options, "--calibrator", "fitted.json", "--bootstrap", 0).exit_code
            == 0
        )
        html = Path("report.html").read_text(encoding="utf-8")
        assert (html.count("<img"), html.count("Background")) == (expected_image_count, 6)
        assert "50.0 / 100.0" in html
        for image in ground_truth_path.parent.glob("*.png"):
            image.unlink()
    assert "both --truth" in cli("report", "--truth", ground_truth_path).stderr


def test_yolo_text_results_match_coco_json_results(cli, tmp_path):
    ground_truth_path, records = write_squares_dataset(tmp_path / "data", 16), []
    Path("predict/labels").mkdir(parents=True)
    for index, box in enumerate(json.loads(ground_truth_path.read_text())["annotations"]):
        x, y, w, h = box["bbox"] if index % 4 else (0, 0, 3, 3)
        records.append(box | {"bbox": [x, y, w, h], "score": 0.3 + index / 50})
        normalized_cxcywh = ((x + w / 2) / 96, (y + h / 2) / 64, w / 96, h / 64)
        with Path(f"predict/labels/{box['image_id']}.txt").open("a") as label_file:
            print(box["category_id"] - 1, *normalized_cxcywh, records[-1]["score"], file=label_file)
    Path("detections.json").write_text(json.dumps(records))
    directory_options, json_options = (
        ["--truth", ground_truth_path, "--detections", results_path]
        for results_path in ("predict", "detections.json")
    )
    for command in ("eval", "calibrate"):
        assert (
            cli(command, *directory_options, "--json").json
            == cli(command, *json_options, "--json").json
        )
    assert cli("reliability-plot", "plot.svg", *directory_options).exit_code == 0
    assert cli("report", *directory_options, "--bootstrap", 0).exit_code == 0
    assert "<td>75.0</td>" in Path("report.html").read_text(encoding="utf-8")
