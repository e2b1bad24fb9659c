import json
import tomllib
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator
from tiny import FAMILIES, TINY_OVERRIDES, detect_objects, make_noise_images, write_squares_dataset

from divalign_cli import load, train
from divalign_cli.detectors import build_detector
from divalign_cli.engine.training.fine_tuning import load_parent_weights
from divalign_cli.runs import Run


def test_class_weights_transfer_by_name(cli, run, tmp_path):
    data = json.loads(write_squares_dataset(tmp_path / "new", 24, seed=5).read_text())
    data["categories"].insert(0, {"id": 0, "name": "green"})
    Path("new/labels.json").write_text(json.dumps(data))
    one_step_options = ["--set", "train.steps=1", "--set", "train.lr=1e-9"]
    result = cli("train", "--from", run, "--train", "new/labels.json", *one_step_options, "--json")
    assert "has 2 of the 3 classes" in result.stderr
    assert result.json["domains"]["val"]["map50"] > 0.7
    assert load(result.json["run"]).classes == ("green", "red", "blue")
    settings = tomllib.loads(Path(result.json["run"], "settings.toml").read_text())
    assert (settings["model"]["start_from"], [*settings["data"]["test"]]) == (str(run), ["dusk"])


@pytest.mark.parametrize("family", FAMILIES)
def test_reordering_classes_reorders_outputs(family, tmp_path):
    overrides = TINY_OVERRIDES | {
        "model.detector": family,
        "data.val_fraction": 0,
        "model.score_floor": 0,
    }
    run = Run(
        train(
            "small-fcos",
            train=write_squares_dataset(tmp_path, 2),
            overrides=overrides,
            out=tmp_path / "r",
        ).run
    )
    (before,) = load(run.directory).predict(make_noise_images(1, 64, 64), threshold=0, raw=True)
    network = build_detector(run.settings.model, 2, load_pretrained=False).eval()
    load_parent_weights(run, network, ["blue", "red"])
    (after,) = detect_objects(network, run.settings, make_noise_images(1, 64, 64))
    assert after.scores[0] == pytest.approx(before.scores[0], abs=1e-5)
    assert after.boxes_xyxy[0] == pytest.approx(before.boxes_xyxy[0], abs=1e-2)
    assert after.labels[0] == 1 - before.labels[0]
    saved, current = load_file(run.weights_path), network.state_dict()
    changed_layers = {
        name.rpartition(".")[0] for name in saved if not torch.equal(saved[name], current[name])
    }
    assert len(changed_layers) == {"faster-rcnn": 2, "mask-rcnn": 3}.get(family, 1)


def test_sweep_fine_tunes_from_run(cli, run, squares):
    options = ["--train", squares["dusk"], "--set", "train.steps=1", "--vary", "train.lr=1e-9"]
    (row,) = cli("sweep", "--from", run, *options, "--json").json["rows"]
    assert row["domains"]["val"]["map50"]["mean"] > 0.5


def test_rejects_different_architecture(cli, run, squares):
    result = cli("train", "--from", run, "--train", squares["dusk"], "--set", "model.channels=64")
    assert (result.exit_code, "different architecture" in result.stderr) == (2, True)
    assert list(Path("runs").iterdir()) == [Path("runs/squares")]


def test_tensorboard_events_match_log(run):
    events = EventAccumulator(str(run / "tensorboard")).Reload()
    lines = list(map(json.loads, (run / "log.jsonl").read_text().splitlines()))
    tensorboard_losses = {event.step: event.value for event in events.Scalars("losses/box")}
    assert tensorboard_losses == pytest.approx(
        {line["step"]: line["losses"]["box"] for line in lines}
    )
    assert [event.step for event in events.Scalars("val/map50")] == [50]
