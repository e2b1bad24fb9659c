"""Corrupt or stale files in a run directory are detected, and never produce a result."""

import shutil
from pathlib import Path

import pytest
import torch
from tiny import TINY_OVERRIDES

from divalign_cli import InputError, evaluate, train
from divalign_cli.runs import Run

STORED_RUNS_DIRECTORY = Path(__file__).parents[1] / "stored"


@pytest.mark.parametrize("offset_fraction", [0.2, 0.6, 1.0])
def test_all_commands_reject_corrupt_weights(cli, run, squares, offset_fraction):
    content = (run / "model.safetensors").read_bytes()
    end = int(offset_fraction * len(content))
    (run / "model.safetensors").write_bytes(content[: end - 512] + bytes(512) + content[end:])
    for command in (
        ["predict", squares["val"].parent / "0.png"],
        ["eval"],
        ["train", "--from", run, "--train", squares["dusk"], "--set", "train.steps=1"],
    ):
        result = cli(*command)
        assert (result.exit_code, "model.safetensors is damaged" in result.stderr) == (2, True)


def test_rejects_truncated_settings(run):
    for directory in (
        run,
        shutil.copytree(STORED_RUNS_DIRECTORY / "format-1", run.with_name("released")),
    ):
        content = (directory / "settings.toml").read_text().rstrip()
        line_ends = [index for index, character in enumerate(content) if character == "\n"]
        for end in [0, *line_ends[::3], *range(len(content) - 40, len(content))]:
            (directory / "settings.toml").write_text(content[:end])
            with pytest.raises(InputError, match=r"settings\.toml"):
                Run(directory).preload_metadata()


def test_detection_cache_is_keyed_by_precision(squares, tmp_path, monkeypatch):
    def evaluate_with_cpu_capabilities(native_bf16):
        monkeypatch.setattr(torch.cpu, "get_capabilities", lambda: {"amx_bf16": native_bf16})
        return evaluate(run, metrics=["d-ece"], bootstrap=0, device="cpu").to_json()

    monkeypatch.setattr(torch.cpu, "get_capabilities", dict)
    overrides = TINY_OVERRIDES | {
        "train.precision": "bf16",
        "model.score_floor": 0,
        "eval.threshold": 0,
    }
    data = {"train": squares["dusk"], "val": squares["val"]}
    run = train("small-fcos", **data, overrides=overrides, out=tmp_path / "run", device="cpu").run
    cached = [evaluate_with_cpu_capabilities(False), evaluate_with_cpu_capabilities(True)]
    shutil.rmtree(run / "detections")
    assert cached[1] == evaluate_with_cpu_capabilities(True) != cached[0]
    shutil.rmtree(run / "detections")
    assert cached[0] == evaluate_with_cpu_capabilities(False)


def test_detection_cache_does_not_hide_invalid_device(cli, run):
    assert cli("eval", "--device", "cpu").exit_code == 0
    result = cli("eval", "--device", "cuda:99")
    assert (result.exit_code, "cuda:99" in result.stderr) == (2, True)
