"""`pick`: image selection and the exported dataset."""

import shlex
import shutil
from pathlib import Path

import numpy as np
import PIL.Image
import pytest
from synthetic_images import generate_camera_motion_frames, generate_textured_image
from video_files import write_video

from divalign_cli import predict
from divalign_cli.datasets import load_dataset
from divalign_cli.engine.analysis.image_selection import solve_facility_location


def is_always_allowed(index, selected_indices):
    return True


@pytest.mark.parametrize("seed", range(5))
def test_selects_highest_utility_image_of_each_cluster(seed):
    rng, clusters = np.random.default_rng(seed), np.repeat(range(4), [40, 25, 20, 15])
    embeddings = np.eye(16)[clusters] + rng.normal(0, 0.02, (100, 16))
    utility, expected_indices = np.ones(100), [7, 50, 70, 99]
    utility[expected_indices] = 1.3
    assert (
        sorted(solve_facility_location(embeddings, utility, 4, is_always_allowed))
        == expected_indices
    )


def test_lazy_greedy_equals_naive_greedy():
    rng = np.random.default_rng(0)
    embeddings, utility = rng.normal(size=(60, 8)), rng.uniform(1, 2, 60)
    directions = embeddings - embeddings.mean(axis=0)
    directions /= np.linalg.norm(directions, axis=1, keepdims=True)
    similarities, coverage, expected = directions @ directions.T, np.zeros(60), []
    for _ in range(10):
        expected.append(int((utility * (similarities - coverage).clip(0).sum(axis=1)).argmax()))
        coverage = np.maximum(coverage, similarities[expected[-1]])
    assert solve_facility_location(embeddings, utility, 10, is_always_allowed) == expected


def test_excludes_near_duplicates_and_training_images(cli, run, squares):
    Path("new").mkdir()
    for view in range(3):
        for frame_index, frame in enumerate(
            generate_camera_motion_frames(
                generate_textured_image(view), 3, np.random.default_rng(0)
            )
        ):
            PIL.Image.fromarray(frame).save(f"new/view{view}-{frame_index}.png")
    for name in ("blank-1", "blank-2"):
        PIL.Image.new("RGB", (96, 64)).save(f"new/{name}.png")
    for name in ("train", "val"):
        shutil.copy(squares[name].with_name("1.png"), f"new/{name}-1.png")
    Path("new/broken.jpg").write_text("no image")
    result = cli("pick", "new", "--count", 8, "--out", "picked", "--json")
    views = sorted(name.rpartition("-")[0] for name in result.json["picked"])
    assert views == ["new/blank", "new/view0", "new/view1", "new/view2"]
    assert "Picked only 4 images" in result.stderr
    assert "Skipped 2 images" in result.stderr


def test_output_matches_predict_and_next_command_trains_on_it(cli, run, squares):
    result = cli("pick", squares["dusk"], "--count", 3, "--out", "my picks", "--json").json
    dataset = load_dataset("my picks", "train")
    assert [Path(name).name for name in dataset.file_names] == result["picked"]
    originals = [squares["dusk"].with_name(name) for name in result["picked"]]
    assert len(dataset.labels) == result["detections"] == predict(originals).detections > 0
    training_result = cli(
        *shlex.split(result["next_command"])[1:],
        "--set",
        "train.steps=1",
        "--set",
        "data.allow_model_labels=true",
    )
    assert (training_result.exit_code, "is model-labelled" in training_result.stderr) == (0, True)


def test_selects_video_frames(cli, run):
    write_video(
        "videos/gate.mp4", [generate_textured_image(frame_index // 20) for frame_index in range(80)]
    )
    picked_names = cli(
        "pick", "videos", "--count", 4, "--out", "set", "--labels", "cvat"
    ).stdout.split()
    frame_indices = [
        int(name.removeprefix("videos/gate-").removesuffix(".jpg")) for name in picked_names
    ]
    assert sorted(frame_index // 20 for frame_index in frame_indices) == [0, 1, 2, 3]
    assert len(list(Path("set/images").iterdir())) == 4


@pytest.mark.parametrize(
    ("data", "options", "message"),
    [
        ("dusk", ["--out", "runs"], "overwrites nothing"),
        ("dusk", ["--out", "set", "--count", 0], "--count must be a number of images"),
        ("dusk", ["--out", "set", "--labels", "voc"], "Choose from: yolo"),
        ("val", ["--out", "set"], "No candidates"),
    ],
)
def test_invalid_arguments_write_no_output(cli, run, squares, data, options, message):
    result = cli("pick", squares[data], *options)
    assert (result.exit_code, message in result.stderr, Path("set").exists()) == (2, True, False)
