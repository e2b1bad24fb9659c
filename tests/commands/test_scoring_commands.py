import json
import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import PIL.Image
import pytest
from pycocotools.coco import COCO
from pycocotools.cocoeval import COCOeval
from tiny import write_squares_dataset

from divalign_cli import InputError, ReadOptions, evaluate, load, read_image, reliability_plot


def list_heavy_imports(*arguments):
    command_line = [sys.executable, "-X", "importtime", "-m", "divalign_cli", *map(str, arguments)]
    process = subprocess.run(command_line, capture_output=True, text=True, check=True)
    imported = {line.rpartition("|")[2].strip() for line in process.stderr.splitlines()}
    return imported & {"torch", "numpy", "matplotlib", "scipy"}


@pytest.fixture
def results_file(run, squares, tmp_path):
    """The run's predictions on `dusk`, made through the Python API."""
    images = [read_image(squares["dusk"].parent / f"{index}.png") for index in range(12)]
    records = [
        {"image_id": index, "category_id": int(label) + 1, "score": float(score), "bbox": bbox}
        for index, detections in enumerate(load(run).predict(images, threshold=0))
        for box, score, label in zip(
            detections.boxes_xyxy, detections.scores, detections.labels, strict=True
        )
        if (bbox := np.r_[box[:2], box[2:] - box[:2]].tolist())
    ]
    (tmp_path / "results.json").write_text(json.dumps(records))
    return tmp_path / "results.json"


def test_eval_predict_and_pycocotools_agree(cli, squares, results_file):
    ground_truth = COCO(squares["dusk"])
    evaluator = COCOeval(ground_truth, ground_truth.loadRes(str(results_file)), "bbox")
    evaluator.evaluate()
    evaluator.accumulate()
    evaluator.summarize()
    metrics = ["--metric", "map", "--metric", "map50", "--json"]
    run_scores = cli("eval", *metrics).json["domains"]["dusk"]
    file_options = ["--truth", squares["dusk"], "--detections", results_file]
    file_scores = cli("eval", *file_options, *metrics).json["domains"]["all"]
    for scores in (run_scores, file_scores):
        assert [scores["map"], scores["map50"]] == pytest.approx(evaluator.stats[:2], abs=1e-6)


def test_d_ece_row_shows_threshold_and_detection_count(cli, run):
    scores = cli("eval", "--metric", "d-ece", "--threshold", 0.25, "--json").json["domains"]["dusk"]
    result = cli("eval", "--metric", "d-ece", "--threshold", 0.25, "--bootstrap", 0)
    row = next(line for line in result.stdout.splitlines() if "dusk" in line).split()
    assert row[1:4] == [f"{100 * scores['d-ece']:.1f}", "0.25", f"{scores['detections']:,}"]
    assert "runs/squares" in result.stderr


def test_commands_skip_unneeded_heavy_imports(cli, run, squares, results_file):
    assert list_heavy_imports("--help") == set()
    file_options = ["--truth", squares["dusk"], "--detections", results_file]
    assert list_heavy_imports("eval", *file_options) == {"numpy"}
    assert "torch" not in list_heavy_imports("eval", "--metric", "map")  # its detections are cached


def test_detection_cache_is_invalidated_by_changed_images_or_corrupt_entries(run, tmp_path):
    def evaluate_new_images(seed):
        labels = write_squares_dataset(tmp_path / "changing", 6, seed=seed)
        return evaluate(run, test={"new": labels}).domains["new"].values["map50"]

    assert min(evaluate_new_images(5), evaluate_new_images(6)) > 0.6
    for cached in (run / "detections").iterdir():
        cached.write_bytes(b"damaged")
    assert evaluate_new_images(6) > 0.6


@pytest.mark.parametrize("method", ["temperature", "platt", "isotonic"])
def test_calibrator_is_stored_and_applied_and_preserves_ap(cli, run, method):
    raw = cli("eval", "--json").json["domains"]
    fitted = cli("calibrate", "--method", method, "--json").json
    assert fitted["before"] == raw == cli("eval", "--raw", "--json").json["domains"]
    assert fitted["after"] == cli("eval", "--json").json["domains"] != raw
    assert fitted["after"] == json.loads((run / "scores.json").read_text())["domains"]
    assert [domain["map50"] for domain in fitted["after"].values()] == [
        domain["map50"] for domain in raw.values()
    ]


def test_predict_applies_calibrator(cli, run, squares):
    platt = cli("calibrate", "--json").json["calibrator"]
    model, image = load(run), squares["val"].parent / "0.png"
    raw, calibrated = (
        model.predict([image], threshold=0, raw=is_raw)[0].scores for is_raw in (True, False)
    )
    logits = platt["slope"] * np.log(raw / (1 - raw)) + platt["bias"]
    np.testing.assert_allclose(calibrated, 1 / (1 + np.exp(-logits)), atol=1e-5)
    assert len(model.predict([image], threshold=0.3)[0].scores) == (calibrated >= 0.3).sum()


def test_calibrator_is_cross_validated_on_its_fitting_set(cli, run):
    """Without cross-validation, isotonic regression would have zero error on its fitting set."""
    after = cli("calibrate", "--method", "isotonic", "--json").json["after"]
    assert after["val"]["d-ece"] > 1e-5


@pytest.mark.parametrize(("image_count", "method"), [(99, "platt"), (100, "isotonic")])
def test_auto_method_selects_isotonic_from_200_objects(cli, tmp_path, image_count, method):
    ground_truth_path = write_squares_dataset(tmp_path / "data", image_count)
    boxes = json.loads(ground_truth_path.read_text())["annotations"]
    records = [box | {"score": (index + 1) / 201} for index, box in enumerate(boxes)]
    Path("detections.json").write_text(json.dumps(records))
    fitted = cli(
        "calibrate", "--truth", ground_truth_path, "--detections", "detections.json", "--json"
    ).json
    assert fitted["calibrator"]["method"] == method


def test_calibrates_and_plots_results_file(cli, squares, results_file):
    file_options = ["--truth", squares["dusk"], "--detections", results_file]
    fitted = cli("calibrate", *file_options, "--out", "platt.json", "--json").json
    applied = cli("eval", *file_options, "--calibrator", "platt.json", "--json").json
    assert applied["domains"] == fitted["after"] != fitted["before"]
    assert cli("reliability-plot", "file.svg", *file_options).exit_code == 0
    assert "<svg" in Path("file.svg").read_text()
    original_bytes = results_file.read_bytes()
    assert cli("calibrate", *file_options, "--out", results_file).exit_code == 2
    assert results_file.read_bytes() == original_bytes


def test_calibrate_requires_validation_set(cli, run, squares):
    settings = (run / "settings.toml").read_text().splitlines()
    (run / "settings.toml").write_text(
        "\n".join(line for line in settings if not line.startswith("val ="))
    )
    rejected_result = cli("calibrate")
    assert (rejected_result.exit_code, "--val" in rejected_result.stderr) == (2, True)
    assert cli("calibrate", "--val", squares["val"]).exit_code == 0


def test_reliability_plot_has_panel_per_domain_and_series_per_run(cli, run):
    other_run = shutil.copytree(run, run.with_name("other"))
    assert (
        cli("calibrate", other_run).exit_code
        == cli("reliability-plot", "output.png").exit_code
        == 0
    )
    assert PIL.Image.open("output.png").format == "PNG"
    panels = reliability_plot("both.pdf", [run, other_run])
    assert list(panels) == ["val", "dusk"]
    assert list(panels["dusk"]) == ["squares (raw)", "other (platt)"]


def test_domain_names_are_not_parsed_as_markup(cli, run, squares):
    assert "[bold]$x^" in cli("eval", "--test", f"[bold]$x^={squares['dusk']}").stdout


@pytest.mark.parametrize("command", [["eval"], ["calibrate"], ["reliability-plot", "out.png"]])
def test_error_suggests_train_when_no_run_exists(cli, command):
    result = cli(*command)
    assert (result.exit_code, "divalign train" in result.stderr) == (2, True)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["eval", "--metric", "dece"], '"d-ece"'),
        (["eval", "--threshold", "30"], "from 0 to 1"),
        (["eval", "runs"], "not a run directory"),
        (["eval", "--truth", "a.json"], "both --truth"),
        (["eval", "--device", "tpu"], "not a device"),
        (["calibrate", "--method", "plat"], '"platt"'),
        (["reliability-plot", "out.txt"], ".png"),
    ],
)
def test_rejects_invalid_arguments(cli, run, arguments, message):
    result = cli(*arguments)
    assert (result.exit_code, result.stdout) == (2, "")
    assert message in result.stderr


@pytest.mark.parametrize(
    "name", ["run.json", "settings.toml", "model.safetensors", "calibrator.json"]
)
def test_error_names_corrupt_run_file(cli, run, name):
    (run / name).write_text("{damaged")
    result = cli("eval", run)
    assert (result.exit_code, name in result.stderr) == (2, True)


def test_rejects_newer_run_format_version(run):
    (run / "run.json").write_text('{"format_version": 99}')
    with pytest.raises(InputError, match="Upgrade"):
        load(run)


def test_predict_rejects_bare_array_and_non_uint8_image(run):
    model = load(run)
    assert model.predict([]) == []
    with pytest.raises(InputError, match=r"predict\(\[image\]\)"):
        model.predict(np.zeros((8, 8, 3), np.uint8))
    with pytest.raises(InputError, match="uint8"):
        model.predict([np.zeros((8, 8, 3))])


def test_ignores_detections_of_class_unlabelled_in_test_set(run, squares):
    def evaluate_with_options(**read_options):
        test = {"x": squares["val"]}
        return evaluate(run, test=test, reading=ReadOptions(**read_options)).domains["x"]

    all_class_scores, red_only_scores = (
        evaluate_with_options(),
        evaluate_with_options(drop=["blue"]),
    )
    assert red_only_scores.values == pytest.approx(all_class_scores.per_class["red"])
    assert red_only_scores.tally == all_class_scores.per_class_counts["red"]


def test_eval_raises_max_detections_for_crowded_test_set(run):
    settings = run / "settings.toml"
    settings.write_text(settings.read_text().replace("max_detections = 100", "max_detections = 1"))
    assert evaluate(run).domains["val"].tally.found > 0.8  # each image has two objects


def test_calibrating_on_other_val_keeps_run_domains_in_scores_file(cli, run, squares):
    assert cli("calibrate", "--val", squares["dusk"]).exit_code == 0
    assert (
        json.loads((run / "scores.json").read_text())["domains"]
        == cli("eval", "--json").json["domains"]
    )
