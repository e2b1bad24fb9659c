import json
import shutil
import subprocess
import sys
import tomllib
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file
from tiny import FAMILIES, has_same_weights, make_tiny_cli_options, write_squares_dataset

import divalign_cli
from divalign_cli import load
from divalign_cli.engine.weights import load_checkpoint, save_checkpoint
from divalign_cli.runs import lock_run_directory


def read_log(run):
    return [json.loads(line) for line in Path(run, "log.jsonl").read_text().splitlines()]


def test_training_converges_and_writes_run_files(run):
    domains = json.loads((run / "scores.json").read_text())["domains"]
    assert domains["val"]["map50"] > 0.8
    assert domains["dusk"]["map50"] > 0.6
    log = read_log(run)
    assert [line["step"] for line in log] == [1, *range(10, 91, 10), 95]
    assert log[-1]["loss"] < log[0]["loss"]
    assert all(line["images_per_second"] > 0 for line in log)
    assert [line["step"] for line in log if "val" in line] == [50]
    assert tomllib.loads((run / "settings.toml").read_text())["model"]["max_detections"] == 100
    assert "dusk" in (run / "results.md").read_text()


@pytest.mark.parametrize("method", ["source-only", "diversify", "divalign", "channel-align"])
@pytest.mark.parametrize("family", FAMILIES)
def test_every_method_trains_every_detector(cli, squares, family, method):
    options = [
        *make_tiny_cli_options(model__detector=family, data__val_fraction=0),
        "--method",
        method,
    ]
    if method == "channel-align":
        options += ["--unlabelled", squares["val"]]
    run = cli("train", "--train", squares["dusk"], *options, "--json").json["run"]
    last_record = read_log(run)[-1]
    assert ("align_class" in last_record["losses"]) == (method == "divalign")
    assert ("rdc_accuracy" in last_record["measures"]) == (method == "channel-align")
    saved_weights = load_file(Path(run, "model.safetensors"))
    # No alignment module is saved.
    assert saved_weights.keys() == load(run).predictor.detector.network.state_dict().keys()


def test_labels_of_unlabelled_source_are_ignored(cli, squares, tmp_path):
    unlabelled_directory = shutil.copytree(squares["val"].parent, tmp_path / "bare")
    document = json.loads((unlabelled_directory / "labels.json").read_text())
    (unlabelled_directory / "labels.json").write_text(json.dumps(document | {"annotations": []}))
    for name, target in (
        ("with", squares["val"]),
        ("without", unlabelled_directory / "labels.json"),
    ):
        options = ["--method", "channel-align", "--unlabelled", target, "--out", name]
        assert (
            cli("train", "--train", squares["dusk"], *make_tiny_cli_options(), *options).exit_code
            == 0
        )
    assert has_same_weights("with", "without")


def test_mask_rcnn_learns_and_predicts_masks(cli, squares):
    options = make_tiny_cli_options(
        model__detector="mask-rcnn",
        eval__metrics="mask-map50",
        train__steps=80,
        train__batch_size=4,
    )
    data = ["--train", squares["train"], "--val", squares["val"], "--method", "source-only"]
    trained_result = cli("train", *data, *options, "--json").json
    assert trained_result["domains"]["val"]["mask-map50"] > 0.7
    assert cli("eval", "--json").json["domains"] == trained_result["domains"]  # from the cache
    (detections,) = load().predict([squares["dusk"].parent / "0.png"], threshold=0)
    assert [mask.shape for mask in detections.masks] == [(128, 192)] * len(detections.scores)


def test_custom_method_needs_only_one_file(cli, squares, tmp_path):
    """The example of docs/architecture.md, in a copy of the package."""
    package = Path(divalign_cli.__file__).parent
    page = (package.parent / "docs" / "architecture.md").read_text(encoding="utf-8")
    for directory in (package, package.parent / "presets"):
        shutil.copytree(directory, tmp_path / directory.name)
    example = page.partition("```python\n")[2].partition("```")[0]
    (tmp_path / "divalign_cli/objectives/methods/same_features.py").write_text(example)
    options = ["--method", "same-features", "--set", "custom.weight=0.5", "--out", "run"]
    command = [
        "train",
        "--train",
        squares["dusk"],
        *make_tiny_cli_options(data__val_fraction=0),
        *options,
    ]
    subprocess.run([sys.executable, "-m", "divalign_cli", *command], check=True)
    assert read_log("run")[-1]["losses"]["features"] > 0
    assert load("run").classes == ("RED", "BLUE")  # this process lacks the method


def test_saved_settings_reproduce_weights_and_seed_changes_them(cli, squares):
    assert cli("train", "--train", squares["dusk"], *make_tiny_cli_options()).exit_code == 0
    assert (
        cli("train", "--preset", "runs/small-fcos/settings.toml", "--out", "again").exit_code == 0
    )
    assert (
        cli("train", "--train", squares["dusk"], *make_tiny_cli_options(), "--seed", 1).exit_code
        == 0
    )
    assert has_same_weights("runs/small-fcos", "again")
    assert not has_same_weights("runs/small-fcos", "runs/small-fcos-2")


def test_eval_reuses_held_out_images(cli, squares):
    trained_result = cli(
        "train", "--train", squares["train"], *make_tiny_cli_options(), "--json"
    ).json
    held_out = json.loads(Path(trained_result["run"], "run.json").read_text())["held_out"]
    assert len(held_out) == 7
    assert trained_result["domains"]["val"]["objects"] == 14
    assert cli("eval", "--json").json["domains"] == trained_result["domains"]


def test_uses_validation_split_of_source(cli, tmp_path):
    for split, count in (("train", 6), ("valid", 5)):
        labels = write_squares_dataset(tmp_path / "export" / split, count, seed=count)
        labels.rename(labels.with_name("_annotations.coco.json"))
    result = cli("train", "--train", "export", *make_tiny_cli_options(), "--json").json
    assert result["domains"]["val"]["objects"] == 10
    assert cli("eval", "--json").json["domains"] == result["domains"]


def test_does_not_overwrite_existing_files(cli, run, squares):
    arguments = ["train", "--train", squares["dusk"], *make_tiny_cli_options(), "--out"]
    original_weights = (run / "model.safetensors").read_bytes()
    assert "already holds a run" in cli(*arguments, run).stderr
    assert "already finished" in cli("train", "--resume", "--out", run).stderr
    assert (run / "model.safetensors").read_bytes() == original_weights

    Path("results.md").write_text("mine")
    assert cli(*arguments, ".").exit_code == cli(*arguments, "results.md").exit_code == 2
    assert Path("results.md").read_text() == "mine"
    with lock_run_directory(Path("busy"), ""):
        assert "Another training" in cli(*arguments, "busy").stderr


def test_missing_benchmark_error_has_download_instructions(cli, tmp_path):
    result = cli("train", "--preset", "urban-fcos")
    assert result.exit_code == 2
    assert str(tmp_path / "data" / "diverse-weather") in result.stderr
    assert "divalign prepare-data SOURCE --benchmark diverse-weather" in result.stderr
    assert "--preset demo" in result.stderr
    assert list(tmp_path.iterdir()) == []


def test_demo_generates_data_and_writes_results(cli):
    result = cli("train", "--preset", "demo", "--set", "train.steps=40", "--json").json
    assert list(result["domains"]) == ["val", "night", "fog"]
    assert result["domains"]["fog"]["calibrator"] == "platt"
    for name in ("results.md", "reliability.png", "detections.png"):
        assert Path("runs/demo", name).stat().st_size > 500


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["--train", "gone.json"], "gone.json"),
        (["--train", "broken.json"], "broken.json"),
        (["--test", "night"], "NAME=DATA"),
        (["--test", "a=x", "--test", "a=y"], "twice"),
        (["--test", "other=other/labels.json"], '"green" is unknown'),
        (["--unlabelled", "other"], "would ignore"),
        (["--method", "channel-align"], "--unlabelled DATA"),
        (["--set", "eval.metrics=mask-map"], "mask-rcnn"),
        (["--drop", "bleu"], '"BLUE"'),
        (["--set", "views.kind=np", "--set", "model.backbone=test_vit"], "stride 4 or 8"),
        (["--method", "diversity"], '"diversify"'),
        (["--preset", "smal-fcos"], '"small-fcos"'),
        (["--set", "train.steps"], "KEY=VALUE"),
        (["--set", "model.backbone=resnt18"], '"resnet18"'),
        (["--set", "model.pretrained=true"], "model.pretrained=false"),
        (["--device", "tpu"], "not a device"),
        (["--resume"], "no unfinished run"),
    ],
)
def test_rejects_invalid_input_before_creating_run(cli, squares, tmp_path, arguments, message):
    Path("broken.json").write_text('{"images": [')
    write_squares_dataset(tmp_path / "other", 1, seed=9, classes=("red", "green"))
    result = cli("train", "--train", squares["dusk"], *make_tiny_cli_options(), *arguments)
    assert (result.exit_code, result.stdout) == (2, "")
    assert message in result.stderr
    assert not Path("runs").exists()


def test_missing_data_error_suggests_demo(cli):
    result = cli("train")
    assert (result.exit_code, "--preset demo" in result.stderr) == (2, True)


def test_warns_about_boxes_smaller_than_stride(cli, squares):
    arguments = ["train", "--train", squares["dusk"], *make_tiny_cli_options(data__val_fraction=0)]
    assert "px on a side" not in cli(*arguments).stderr
    assert "24 of 24 boxes are under 8 px" in cli(*arguments, "--set", "input.short_side=16").stderr


def test_resume_rejects_changed_labels(cli, tmp_path):
    labels = write_squares_dataset(tmp_path / "data", 4)
    arguments = [
        "train",
        "--train",
        labels,
        *make_tiny_cli_options(data__val_fraction=0),
        "--out",
        "run",
    ]
    assert cli(*arguments).exit_code == cli(*arguments, "--resume").exit_code == 0
    document = json.loads(labels.read_text())
    document["annotations"][0]["bbox"][2] -= 1
    labels.write_text(json.dumps(document))
    assert "labels have changed" in cli(*arguments, "--resume").stderr


@pytest.mark.skipif(not Path("/dev/full").exists(), reason="needs a device that is always full")
def test_full_disk_raises_os_error_and_preserves_checkpoint(tmp_path, monkeypatch):
    path = tmp_path / "checkpoint.pt"
    save_checkpoint({"step": 1}, path)
    monkeypatch.setattr("secrets.token_hex", lambda count: "full")
    (tmp_path / ".full.partial.pt").symlink_to("/dev/full")
    with pytest.raises(OSError, match="No space"):
        save_checkpoint({"step": 2, "weights": torch.zeros(100_000)}, path)
    assert load_checkpoint(path) == {"step": 1}


def test_single_validation_image_skips_calibration(cli, squares, tmp_path):
    options = make_tiny_cli_options(train__steps=40, eval__calibrator="platt")
    result = cli(
        "train",
        "--train",
        squares["dusk"],
        "--val",
        write_squares_dataset(tmp_path / "v", 1),
        *options,
    )
    assert (result.exit_code, "at least 2 images" in result.stderr) == (0, True)
    assert cli("eval", "--json").json["domains"]["val"]["calibrator"] is None
