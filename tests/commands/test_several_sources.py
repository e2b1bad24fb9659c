"""Training and fine-tuning on several sources, with a repeated `--train`."""

import json
import shutil
from pathlib import Path

import numpy as np
import pytest
from test_manual import write_yolo
from tiny import (
    format_set_options,
    has_same_weights,
    make_tiny_cli_options,
    make_tiny_robust_overrides,
    resolve_preset_for_dataset,
    write_squares_dataset,
)

from divalign_cli import train
from divalign_cli.datasets import load_dataset
from divalign_cli.datasets.concatenation import concatenate_datasets
from divalign_cli.datasets.image_info import get_image_paths
from divalign_cli.engine.training.data import load_evaluation_datasets, load_training_data
from divalign_cli.loading.batch_sampler import SourceMixture
from divalign_cli.loading.training import TrainingBatches
from divalign_cli.runs import Run
from divalign_cli.settings import DataSettings, TrainSettings


def load_sources(primary_source, *additional_sources, parent=None, **settings):
    data_settings = DataSettings(
        train=str(primary_source), more_train=list(map(str, additional_sources)), **settings
    )
    return load_training_data(
        data_settings,
        with_unlabelled=False,
        parent_run=parent and Run(Path(parent)),
        fine_tuning=True,
    )


def test_sources_in_two_formats_are_merged_by_class_name(squares, tmp_path, caplog):
    write_yolo(tmp_path / "night", 8, 7)
    (tmp_path / "night/data.yaml").write_text("train: images\nnames: [BLUE, green]")
    primary_only, data = (
        load_sources(squares["train"]),
        load_sources(tmp_path / "night", squares["train"]),
    )
    assert data.train.classes == ("red", "blue", "green")
    assert "night does not label red" in caplog.text
    assert (data.held_out_names, list(data.domains)) == (
        primary_only.held_out_names,
        ["val", "val-night"],
    )
    assert len(data.train) == len(primary_only.train) + 8 - len(data.domains["val-night"])

    night, last_index = load_dataset(tmp_path / "night", "train"), len(data.train) - 1
    box_slice = night.get_box_slice(
        get_image_paths(night).index(str(data.train.get_image_path(last_index)))
    )
    assert (
        data.train.boxes_xyxy[data.train.get_box_slice(last_index)].tolist()
        == night.boxes_xyxy[box_slice].tolist()
    )
    assert data.train.labels[data.train.get_box_slice(last_index)].tolist() == [1, 2]


def test_concatenation_keeps_masks_aligned_with_boxes(squares):
    first, second = (load_dataset(squares[name], "train") for name in ("train", "dusk"))
    assert concatenate_datasets([first, second]).get_mask_rle(
        len(first.labels) + 3
    ) == second.get_mask_rle(3)


def test_image_in_two_sources_stays_in_one_split(squares, tmp_path):
    data = load_sources(
        squares["train"], shutil.copytree(squares["train"].parent, tmp_path / "again")
    )
    trained = {Path(path).name for path in get_image_paths(data.train)}
    assert data.domains["val-again"].file_names.tolist() == list(data.held_out_names)
    assert trained.isdisjoint(data.held_out_names)


@pytest.mark.parametrize(
    ("fine_tuning", "expected_fraction"), [(False, 20**0.5 / (20**0.5 + 1000**0.5)), (True, 0.5)]
)
def test_small_source_is_oversampled(fine_tuning, expected_fraction):
    sources = np.repeat([0, 1], [1000, 20])
    mixture = SourceMixture(sources, (sources == 0) & fine_tuning)
    repeats = mixture.compute_repeat_factors(np.linspace(1, 3, 1020), TrainSettings(), 300)
    assert repeats[1000:].sum() / repeats.sum() == pytest.approx(expected_fraction)
    assert np.count_nonzero(repeats) == (320 if fine_tuning else 1020)


def test_short_fine_tuning_replays_subset_of_parent_images(squares, tmp_path):
    dataset = load_dataset(squares["train"], "train")
    settings = resolve_preset_for_dataset(
        "robust", dataset, make_tiny_robust_overrides(tmp_path) | {"train.steps": 20}
    )
    replay_mask = np.arange(48) < 44
    batches = TrainingBatches(
        dataset, settings, 1, mixture=SourceMixture(1 - replay_mask, replay_mask)
    )
    samples = [
        (sample.image_index, sample.view_index)
        for step in range(96)
        for sample in batches._create_source_specs(step)
    ]
    assert np.mean([index >= 44 for index, _ in samples]) == pytest.approx(0.5, abs=0.02)
    assert len({sample for sample in samples if sample[0] < 44}) == 10
    assert len({sample for sample in samples if sample[0] >= 44}) == 4 * settings.views.bank > 4


def test_fine_tuning_learns_and_calibrates_new_source_without_forgetting(
    cli, run, squares, tmp_path
):
    write_squares_dataset(tmp_path / "new", 20, 5, brightness=0.15)
    test = write_squares_dataset(tmp_path / "test", 12, 6, brightness=0.15)
    sources = ["--train", "new", "--train", squares["train"], "--test", f"dark={test}"]
    options = [*sources, "--set", "train.steps=40", "--set", "eval.calibrator=platt"]
    after = cli("train", "--from", run, *options, "--out", "second", "--json").json["domains"]
    before = cli("eval", run, "--test", f"dark={test}", "--json").json["domains"]
    assert list(after) == ["val", "val-new", "dusk", "dark"]
    assert after["dark"]["map50"] > before["dark"]["map50"] + 0.1
    assert after["val"]["map50"] > 0.7
    assert cli("compare", run, "second").exit_code == 0

    for path in Path("new").glob("*.png"):  # as a new export would
        path.rename(path.with_stem(f"x{path.stem}"))
    labels = Path("new/labels.json")
    labels.write_text(labels.read_text().replace('"file_name": "', '"file_name": "x'))
    reevaluated = cli("eval", "second", "--json").json["domains"]["val-new"]
    assert (reevaluated["deployed"], reevaluated["trained_on"]) == (after["val-new"]["deployed"], 0)
    assert reevaluated["d-ece"] == pytest.approx(after["val-new"]["d-ece"])

    stored_calibrator = Run(Path("second")).read_calibrator()
    primary_only = cli(
        "calibrate", "second", "--method", "platt", "--val", squares["val"], "--json"
    ).json
    assert (
        primary_only["calibrator"]
        == stored_calibrator.primary_set_calibrator.to_json()
        != stored_calibrator.calibrator.to_json()
    )
    all_sources = cli("calibrate", "second", "--method", "platt", "--json").json
    assert all_sources["calibrator"] == pytest.approx(stored_calibrator.calibrator.to_json())

    child_data = load_sources(squares["train"], "new", parent="second")
    held_out = load_evaluation_datasets(Run(Path("second")), None, None)["val-new"]
    assert child_data.domains["val-new"].file_names.tolist() == held_out.file_names.tolist()
    assert child_data.mixture.replay_mask.all()


def test_replay_shortens_schedule_and_inherits_input_settings(cli, squares, tmp_path):
    overrides = {
        key: value
        for key, value in make_tiny_robust_overrides(tmp_path).items()
        if key != "train.steps"
    }
    overrides |= {"input.short_side": "auto", "budget.least_short_side": 32}
    overrides |= {"budget.least_steps": [4] * 4, "budget.most_steps": [4] * 4}
    first = Run(train(train=squares["train"], overrides=overrides, out="first").run)
    wide = write_squares_dataset(tmp_path / "wide", 2, 3, size_hw=(64, 400))
    budget_options = format_set_options(
        {"budget.least_steps": [16] * 4, "budget.most_steps": [16] * 4}
    )
    sources = ["--train", squares["train"], "--train", wide, "--set", "budget.object_side=9,9,9,9"]
    assert (
        cli("train", "--from", "first", *sources, *budget_options, "--out", "second").exit_code == 0
    )
    second = Run(Path("second")).settings
    assert (second.train.steps, second.input) == (16 // 4 + 5 * 1, first.settings.input)
    assert (first.settings.train.lr_factor, second.train.lr_factor) == (1, 0.25)
    line = json.loads(Run(Path("second")).log_path.read_text().splitlines()[0])
    assert line["lr"] == pytest.approx(first.settings.train.lr / 4)


def test_multi_source_run_resumes(cli, squares):
    options = ["--train", squares["dusk"], "--train", squares["train"], *make_tiny_cli_options()]
    assert cli("train", *options, "--out", "whole").exit_code == 0
    shutil.copytree("whole", "cut", ignore=shutil.ignore_patterns("model.*", "scores.json"))
    record = json.loads(Path("cut/run.json").read_text())
    Path("cut/run.json").write_text(json.dumps(record | {"finished_at": None}))
    assert cli("train", *options, "--out", "cut", "--resume").exit_code == 0
    assert has_same_weights("whole", "cut")
