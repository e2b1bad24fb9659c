import csv
import json
import shutil
import statistics
from pathlib import Path

import numpy as np
import PIL.Image
import pytest
import torch
from safetensors.torch import load_file
from tiny import TINY_OVERRIDES, make_tiny_cli_options

from divalign_cli import (
    InputError,
    corrupt,
    evaluate,
    evaluate_corruptions,
    read_image,
    show_channels,
    sweep,
)
from divalign_cli.corruptions import IMAGENET_C_15, is_corruption_available
from divalign_cli.runs.robustness import RobustnessScores


def copy_run_with_settings(run, name, **overrides):
    """Copy `run` to the sibling directory `name`, with `overrides` applied to its settings file."""
    copied_run = shutil.copytree(run, run.with_name(name))
    text = (copied_run / "settings.toml").read_text()
    for key, value in overrides.items():
        old_line = next(line for line in text.splitlines() if line.startswith(f"{key} = "))
        text = text.replace(old_line, f"{key} = {json.dumps(value)}")
    (copied_run / "settings.toml").write_text(text)
    return copied_run


def test_sweep_trains_each_combination_once_and_resumes(cli, squares):
    command = [
        "sweep",
        "--train",
        squares["dusk"],
        *make_tiny_cli_options(),
        "--unlabelled",
        squares["val"],
    ]
    command += ["--vary", "method=source-only,channel-align"]
    assert "channel-align" in cli(*command).stdout
    modification_times = {
        path: path.stat().st_mtime_ns for path in Path("runs").rglob("model.safetensors")
    }
    assert len(modification_times) == 2

    rows = cli(*command, "--seeds", 2, "--json").json["rows"]
    assert [row["settings"] for row in rows] == [
        {"method": "source-only", "model.frozen_stride": 4},
        {"method": "channel-align", "model.frozen_stride": 0},
    ]
    assert [len(row["runs"]) for row in rows] == [2, 2]
    assert modification_times == {path: path.stat().st_mtime_ns for path in modification_times}
    assert cli("compare", "--json").json["rows"] == rows
    assert "seed=1" in cli("eval").stderr


def test_parallel_sweep_matches_sequential_and_reports_failures(cli, squares):
    command = [
        "sweep",
        "--train",
        squares["dusk"],
        *make_tiny_cli_options(),
        "--json",
        "--device",
        "cpu",
    ]
    command += ["--vary", "train.lr=0.001,1e30,0.002"]
    sequential, parallel = (
        cli(*command, "--out", "sequential"),
        cli(*command, "--out", "jobs", "--jobs", 2),
    )
    assert (parallel.exit_code, sequential.exit_code) == (1, 1)
    assert "diverged" in parallel.stderr
    sequential, parallel = json.loads(sequential.stdout), json.loads(parallel.stdout)
    assert parallel["failed"] == [str(Path("jobs", "train.lr=1e30,seed=0"))]
    assert [row["settings"] for row in parallel["rows"]] == [
        {"train.lr": lr} for lr in (1e-3, 2e-3)
    ]
    for rows in zip(sequential["rows"], parallel["rows"], strict=True):
        weights = [load_file(Path(row["runs"][0], "model.safetensors")) for row in rows]
        torch.testing.assert_close(*weights, atol=1e-3, rtol=0)


def test_sweep_supports_joined_keys_and_list_values(cli, squares):
    vary_option = "align.kl_weight:views.severities=0:[1,2],0.5:[5]"
    rows = cli(
        "sweep",
        "--train",
        squares["dusk"],
        *make_tiny_cli_options(),
        "--vary",
        vary_option,
        "--json",
    ).json
    assert [list(row["settings"].values()) for row in rows["rows"]] == [[[1, 2], 0], [[5], 0.5]]


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["--vary", "train.lr=0.1,fast"], "train.lr"),
        (["--vary", "method=divalign,channel-align"], "--unlabelled"),
        (["--vary", "model.backbone=resnet18,resnt34"], "resnet34"),
        (["--vary", "train.lr:train.steps=1"], "2 parts"),
        (["--vary", "method"], "KEY=A,B,C"),
        (["--vary", "eval.iou=0.5,0.7"], "same detector"),
        (["--seeds", "0"], "has 0"),
        (["--jobs", "0"], "--jobs takes 1 to"),
        (["--unlabelled", "."], "would ignore"),
    ],
)
def test_sweep_validates_all_settings_before_training(cli, squares, arguments, message):
    result = cli("sweep", "--train", squares["dusk"], *make_tiny_cli_options(), *arguments)
    assert (result.exit_code, message in result.stderr) == (2, True)
    assert not Path("runs").exists()


def test_sweep_rejects_existing_run_with_different_settings(squares, tmp_path):
    sweep(train=squares["dusk"], overrides=TINY_OVERRIDES, out=tmp_path)
    with pytest.raises(InputError, match=r"train\.steps was 3"):
        sweep(train=squares["dusk"], overrides=TINY_OVERRIDES | {"train.steps": 4}, out=tmp_path)


def test_compare_reports_mean_and_std_over_seeds_in_each_format(cli, run):
    runs = [
        run,
        copy_run_with_settings(run, "second", seed=1),
        copy_run_with_settings(run, "other", max_detections=1),
    ]
    (runs[1] / "model.safetensors").write_bytes(serialize_with_shifted_bias(run))
    values = [evaluate(run_directory).domains["dusk"].values["d-ece"] for run_directory in runs]
    assert values[0] != values[1]
    mean, std = statistics.mean(values[:2]), statistics.stdev(values[:2])

    two_seed_row, single_seed_row = cli("compare", *runs, "--json").json["rows"]
    assert two_seed_row["domains"]["dusk"]["d-ece"] == {
        "mean": pytest.approx(mean),
        "std": std,
        "values": values[:2],
    }
    assert single_seed_row["settings"] == {"model.max_detections": 1}
    assert single_seed_row["domains"]["dusk"]["d-ece"]["std"] is None
    assert f"{100 * mean:.1f} ± {100 * std:.1f}" in cli("compare", *runs).stdout
    assert "| red" in cli("compare", *runs, "--per-class").stdout.replace("  ", "")
    lines = list(csv.DictReader(cli("compare", *runs, "--format", "csv").stdout.splitlines()))
    assert (lines[3]["domain"], lines[3]["metric"], float(lines[3]["std"])) == (
        "dusk",
        "d-ece",
        std,
    )


def serialize_with_shifted_bias(run):
    from safetensors.numpy import load_file, save

    weights = load_file(run / "model.safetensors")
    weights["head.classification_head.cls_logits.bias"] += 1
    return save(weights)


def test_compare_escapes_domain_names_and_rejects_duplicate_seeds(cli, run, squares):
    test = ["--test", f"@a|b={squares['dusk']}"]
    assert "'@a|b," in cli("compare", run, *test, "--format", "csv").stdout
    assert r"@a\|b" in cli("compare", run, *test).stdout
    assert (
        "same settings and seed" in cli("compare", run, copy_run_with_settings(run, "copy")).stderr
    )


def test_corruption_ap_equals_ap_on_corrupted_files(run, squares, tmp_path):
    blurred_directory = shutil.copytree(squares["dusk"].parent, tmp_path / "blurred")
    for path in blurred_directory.glob("*.png"):
        PIL.Image.fromarray(corrupt(read_image(path), "defocus_blur", 5)).save(path)
    options = {"metrics": ["map"], "test": {"x": squares["dusk"]}}
    robustness = evaluate_corruptions(run, corruptions=["defocus_blur"], **options).domains["x"]
    blurred_files_map = (
        evaluate(run, metrics=["map"], test={"x": blurred_directory}).domains["x"].values["map"]
    )
    assert robustness.corrupted["defocus_blur"][4] == pytest.approx(blurred_files_map)
    assert (
        robustness.clean == evaluate(run, **options).domains["x"].values["map"] != blurred_files_map
    )
    assert robustness.means["mpc"] is None


@pytest.mark.skipif(not is_corruption_available("frost"), reason="needs the frost extra")
def test_eval_corruptions_marks_training_corruptions(cli, run):
    ((name, val),) = cli("eval", "--corruptions", "--sample", 2, "--json").json["domains"].items()
    assert (name, val["images"], len(val["corruptions"])) == ("val", 2, 19)
    unseen = {name for name, row in val["corruptions"].items() if not row["trained"]}
    assert unseen == {"zoom_blur", "fog", "snow", "frost", "spatter"}
    assert f"mPC {100 * val['mpc']:.1f}" in cli("eval", "--corruptions", "--sample", 2).stdout
    assert PIL.Image.open(run / "robustness.png").format == "PNG"


def test_mpc_matches_manually_computed_values():
    corrupted = {name: [0.5, 0.4, 0.3, 0.2, 0.1] for name in IMAGENET_C_15}
    corrupted |= {"fog": [0.6] * 5, "spatter": [0.0] * 5}
    trained = tuple(set(corrupted) - {"fog", "spatter"})
    means = RobustnessScores("map50", "", 1, 0.8, corrupted, trained).means
    assert len(IMAGENET_C_15) == 15
    assert means == pytest.approx({"mpc": 0.32, "rpc": 0.4, "trained": 0.3, "unseen": 0.3})


def test_show_detections_draws_ground_truth_and_each_run(cli, run):
    run_options = ["--run", run, "--run", copy_run_with_settings(run, "other", score_floor=0.99)]
    assert (
        cli(
            "show-detections", "side.png", *run_options, "--images", 2, "--threshold", 0.2
        ).exit_code
        == 0
    )
    sheet = np.asarray(PIL.Image.open("side.png"))
    _, first_run_tile, second_run_tile = np.split(sheet[30:270, 6:], 3, axis=1)
    assert sheet.shape[0] > 4 * 256
    assert 0 < (first_run_tile != second_run_tile).mean() < 0.3


def test_show_channels_draws_top_channels(cli, run, squares):
    images = [squares[name].parent / "0.png" for name in ("val", "dusk")]
    assert cli("show-channels", *images).exit_code == 0
    assert len(set(show_channels("c.png", images, run, stride=8, channels=3))) == 3
    assert PIL.Image.open("c.png").width < PIL.Image.open("channels.png").width
    assert "strides" in cli("show-channels", *images, "--stride", 7).stderr


def test_rejects_same_domain_name_for_different_images(cli, run, squares):
    other_run = copy_run_with_settings(run, "other", seed=1, dusk=str(squares["train"]))
    assert "--test" in cli("compare", run, other_run).stderr
    assert cli("reliability-plot", "both.png", "--run", run, "--run", other_run).exit_code == 2


def test_sweep_continues_after_diverged_run(cli, squares):
    options = make_tiny_cli_options(train__optimizer="sgd", train__steps=12)
    result = cli(
        "sweep", "--train", squares["dusk"], *options, "--vary", "train.lr=1e12,0.01", "--json"
    )
    assert result.exit_code == 1
    assert [len(json.loads(result.stdout)[key]) for key in ("rows", "failed")] == [1, 1]
