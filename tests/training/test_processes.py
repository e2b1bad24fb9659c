"""Two gloo processes under torchrun give the same results as one process."""

import json
import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from in_two_processes import compute_gradients
from safetensors.torch import load_file
from tiny import (
    METHODS,
    TINY_OVERRIDES,
    make_tiny_cli_options,
    write_backbone_weights,
    write_squares_dataset,
)

from divalign_cli import evaluate, train

TEST_DIRECTORY = Path(__file__).parent


def run_torchrun(*arguments):
    torchrun_options = ["--nproc-per-node=2", "--rdzv-backend=c10d", "--rdzv-endpoint=127.0.0.1:0"]
    return subprocess.run(
        [
            sys.executable,
            "-m",
            "torch.distributed.run",
            *torchrun_options,
            "--local-addr=127.0.0.1",
            *map(str, arguments),
        ],
        env=os.environ | {"PYTHONPATH": str(TEST_DIRECTORY.parent), "CUDA_VISIBLE_DEVICES": ""},
        capture_output=True,
        text=True,
        timeout=300,
    )


def write_mixed_size_dataset(directory):
    """Write seven images in three sizes, so that the ranks get unequal shards."""
    document = {"images": [], "annotations": []}
    for part_index, (count, size_hw) in enumerate([(3, (64, 96)), (2, (96, 96)), (2, (64, 128))]):
        part_document = json.loads(
            write_squares_dataset(
                directory / f"m{part_index}", count, part_index + 5, size_hw=size_hw
            ).read_text()
        )
        for image in part_document["images"]:
            image.update(
                id=image["id"] + 10 * part_index, file_name=f"m{part_index}/{image['file_name']}"
            )
        for box in part_document["annotations"]:
            box.update(id=box["id"] + 100 * part_index, image_id=box["image_id"] + 10 * part_index)
        document = part_document | {
            key: document[key] + part_document[key] for key in ("images", "annotations")
        }
    (directory / "mixed.json").write_text(json.dumps(document))


@pytest.fixture(scope="module")
def directory(tmp_path_factory):
    directory = tmp_path_factory.mktemp("processes")
    data, *_ = (write_squares_dataset(directory / name, 8, seed) for seed, name in enumerate("abc"))
    write_mixed_size_dataset(directory)
    write_backbone_weights(directory)
    overrides = TINY_OVERRIDES | {"train.steps": 40, "data.val_fraction": 0}
    train(
        "small-fcos", train=data, method="source-only", overrides=overrides, out=directory / "run"
    )
    shutil.copytree(directory / "run", directory / "untouched")
    process = run_torchrun(TEST_DIRECTORY / "in_two_processes.py", directory)
    assert process.returncode == 0, process.stderr[-5000:]
    return directory


@pytest.fixture(scope="module")
def rank_results(directory):
    return [torch.load(directory / f"{rank}.pt") for rank in (0, 1)]


@pytest.mark.parametrize("method", METHODS)
def test_replicas_stay_equal_and_match_saved_weights(directory, rank_results, method):
    first, second = (rank_result["weights"][method] for rank_result in rank_results)
    torch.testing.assert_close(first, second, atol=0, rtol=0)
    prefix = "average.detector." if method == "self-train" else "detector."
    saved = load_file(directory / method / "model.safetensors")
    assert all(torch.equal(value, second[prefix + name]) for name, value in saved.items())
    lines = (directory / method / "log.jsonl").read_text().splitlines()
    assert [json.loads(line)["step"] for line in lines] == [1, 3]


def test_default_preset_replicas_stay_equal_in_self_training(directory, rank_results):
    first, second = (rank_result["weights"]["default"] for rank_result in rank_results)
    torch.testing.assert_close(first, second, atol=0, rtol=0)
    saved = load_file(directory / "default/model.safetensors")
    assert all(
        torch.equal(value, second[f"average.detector.{name}"]) for name, value in saved.items()
    )


def test_divalign_gradients_match_single_process(directory, rank_results):
    single_process = compute_gradients(directory)
    assert all(gradient.any() for gradient in single_process)
    for rank_result in rank_results:
        torch.testing.assert_close(rank_result["gradients"], single_process, atol=1e-5, rtol=1e-3)


def test_distributed_evaluation_matches_single_process(directory, rank_results):
    single_process = evaluate(
        directory / "untouched", test={"mixed": directory / "mixed.json"}, device="cpu"
    )
    expected = single_process.to_json()["domains"]["mixed"]
    assert expected["map50"] > 0.2
    for rank_result in rank_results:
        actual = rank_result["scores"]["domains"]["mixed"]
        assert (actual["detections"], actual["objects"]) == (expected["detections"], 14)
        assert (actual["map50"], actual["d-ece"]) == pytest.approx(
            (expected["map50"], expected["d-ece"]), abs=1e-5
        )


def test_cli_creates_one_run_and_prints_one_result(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    data = write_squares_dataset(tmp_path / "data", 8)
    process = run_torchrun(
        "-m", "divalign_cli", "train", "--train", data, *make_tiny_cli_options(), "--json"
    )
    assert process.returncode == 0, process.stderr[-5000:]
    assert [Path(json.loads(process.stdout)["run"])] == list(Path("runs").iterdir())
    assert process.stderr.count("Training fcos") == 1
