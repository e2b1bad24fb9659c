"""Validation images that arrive through another source are not trained on."""

import logging
from pathlib import Path

import numpy as np
import pytest
from synthetic_images import generate_textured_image, write_frame_dataset
from tiny import TINY_OVERRIDES
from video_files import write_video

from divalign_cli import InputError, train
from divalign_cli.datasets.image_info import get_image_paths
from divalign_cli.engine.analysis.source_summary import load_or_create_source_summary
from divalign_cli.engine.training.data import load_training_data
from divalign_cli.runs import Run
from divalign_cli.settings import DataSettings


def write_scenes(directory, seeds, suffix="png"):
    names = [f"scene{seed}x.{suffix}" for seed in seeds]
    return str(write_frame_dataset(directory, map(generate_textured_image, seeds), names=names))


def get_seeds(dataset):
    return sorted(int(Path(path).stem[5:-1]) for path in get_image_paths(dataset))


@pytest.fixture
def val(tmp_path):
    return write_scenes(tmp_path / "v", range(100, 108))


@pytest.mark.parametrize("first_count", [4, 20])  # the larger source is the primary one
def test_recompressed_val_images_in_second_source_are_excluded(tmp_path, val, first_count, caplog):
    caplog.set_level(logging.INFO, "divalign_cli")
    first = write_scenes(tmp_path / "a", range(first_count))
    second = write_scenes(tmp_path / "b", [50, 51, *range(100, 105)], "jpg")
    data_settings = DataSettings(train=first, more_train=[second], val=val, val_fraction=0)
    data = load_training_data(data_settings, with_unlabelled=False)
    assert get_seeds(data.train) == [*range(first_count), 50, 51]
    assert len(data.mixture.source_indices) == len(data.train)
    assert "leaving 5 of its 7 images out of training" in caplog.text


def test_fixed_camera_with_explicit_val_keeps_its_training_frames(tmp_path):
    rng, scene = np.random.default_rng(0), np.asarray(generate_textured_image(0))
    frames = [(scene + rng.normal(0, 3, scene.shape)).clip(0, 255).astype("u1") for _ in range(14)]
    data_settings = DataSettings(
        train=str(write_frame_dataset(tmp_path / "camera", frames[:12])),
        more_train=[write_scenes(tmp_path / "b", [50, 51])],
        val=str(write_frame_dataset(tmp_path / "v", frames[12:])),
        val_fraction=0,
    )
    data = load_training_data(data_settings, with_unlabelled=False)
    assert (data.mixture.source_indices == 0).sum() >= 10


def test_single_source_with_its_own_val_is_unchanged(tmp_path, val):
    data_settings = DataSettings(train=write_scenes(tmp_path / "a", [0, 1, 100]), val=val)
    assert get_seeds(load_training_data(data_settings, with_unlabelled=False).train) == [0, 1, 100]


def test_val_frames_of_unlabelled_video_are_excluded(tmp_path, val):
    frames = list(map(generate_textured_image, [60, 100, 61, 101, 62]))
    video = str(write_video(tmp_path / "gate.mp4", frames))
    data_settings = DataSettings(
        train=write_scenes(tmp_path / "a", range(4)), val=val, unlabelled=[video, val]
    )
    (unlabelled,) = load_training_data(data_settings, with_unlabelled=True).unlabelled
    assert [int(Path(name).stem[-6:]) for name in unlabelled.file_names] == [0, 2, 4]
    with pytest.raises(InputError, match="are validation images"):
        load_training_data(
            data_settings.model_copy(update={"unlabelled": [val]}), with_unlabelled=True
        )


def test_rebuilt_source_summary_covers_all_sources(tmp_path):
    sources = [write_scenes(tmp_path / "a", range(14)), write_scenes(tmp_path / "b", range(9, 22))]
    run = Run(train("small-fcos", train=sources, overrides=TINY_OVERRIDES, out=tmp_path / "r").run)
    original_summary = run.source_summary_path.read_text()
    run.source_summary_path.unlink()
    load_or_create_source_summary(run, "cpu")
    assert run.source_summary_path.read_text() == original_summary
