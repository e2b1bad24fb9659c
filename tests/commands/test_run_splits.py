"""A run's stored split, as used by fine-tuning, `eval` and `calibrate`."""

import json
import shutil
from pathlib import Path

import numpy as np
import pytest
from synthetic_images import generate_textured_image, write_frame_dataset
from tiny import TINY_OVERRIDES

from divalign_cli import calibrate, evaluate, train
from divalign_cli.engine.evaluation.domains import load_evaluation_input

ONE_STEP_OVERRIDES = TINY_OVERRIDES | {"train.steps": 1}
ONE_STEP_OPTIONS = ["--set", "train.steps=1"]


def write_scenes(directory, seeds, suffix="png"):
    """Replace `directory` with one synthetic image per seed, in files numbered from 0."""
    shutil.rmtree(directory, ignore_errors=True)
    names = [f"{index}.{suffix}" for index in range(len(seeds))]
    return write_frame_dataset(Path(directory), map(generate_textured_image, seeds), names=names)


def read_held_out_seeds(run, seeds):
    names = json.loads(Path(run, "run.json").read_text())["held_out"]
    return {seeds[int(Path(name).stem)] for name in names}


def delete_split_manifest(run):
    (run / "split.json").unlink()


@pytest.fixture(scope="module")
def _trained_parent(tmp_path_factory):
    directory = tmp_path_factory.mktemp("parent")
    source = write_scenes(directory / "data", range(40))
    overrides = ONE_STEP_OVERRIDES | {"model.score_floor": 0}
    return train("small-fcos", train=source, overrides=overrides, out=directory / "run").run


@pytest.fixture
def parent(_trained_parent, cli, tmp_path):
    """A run that held out 6 of the 40 images in ./data."""
    shutil.copytree(_trained_parent.parent, tmp_path, dirs_exist_ok=True)
    settings = tmp_path / "run" / "settings.toml"
    settings.write_text(
        settings.read_text().replace(_trained_parent.parent.as_posix(), tmp_path.as_posix())
    )
    return tmp_path / "run"


def load_val_domain(run):
    return load_evaluation_input(run, raw=True, read_options=None, device="cpu").domains["val"]


@pytest.mark.parametrize("without_manifest", [False, True])
def test_child_run_inherits_split(cli, parent, without_manifest):
    parent_val_seeds = read_held_out_seeds(parent, range(40))
    if without_manifest:
        delete_split_manifest(parent)
    extended_seeds = np.random.default_rng(0).permutation(60).tolist()
    arguments = [
        "--from",
        parent,
        "--train",
        write_scenes("grown", extended_seeds, "jpg"),
        "--out",
        "child",
    ]
    assert cli("train", *arguments, *ONE_STEP_OPTIONS).exit_code == 0
    child_val_seeds = read_held_out_seeds("child", extended_seeds)
    assert (child_val_seeds & set(range(40)), len(child_val_seeds)) == (parent_val_seeds, 9)


def test_val_excludes_training_images_of_all_ancestors(cli, parent):
    cli(
        "train",
        "--from",
        parent,
        "--train",
        write_scenes("b", range(40, 50)),
        "--out",
        "child",
        *ONE_STEP_OPTIONS,
    )
    cli(
        "train",
        "--from",
        "child",
        "--train",
        write_scenes("c", range(50)),
        "--out",
        "last",
        *ONE_STEP_OPTIONS,
    )
    allowed_seeds = read_held_out_seeds("child", range(40, 50)) | read_held_out_seeds(
        parent, range(40)
    )
    assert (
        read_held_out_seeds("child", range(40, 50))
        < read_held_out_seeds("last", range(50))
        <= allowed_seeds
    )


def test_child_with_same_images_inherits_validation_set(cli):
    source, val = write_scenes("a", range(8)), write_scenes("b", range(8, 11))
    train("small-fcos", train=source, val=val, overrides=ONE_STEP_OVERRIDES, out="parent")
    arguments = ["train", "--from", "parent", "--train", source, *ONE_STEP_OPTIONS, "--json"]
    assert cli(*arguments).json["domains"]["val"]["objects"] == 3
    shutil.rmtree("b")
    result = cli(*arguments)
    assert (result.json["domains"], "leaves none to hold out" in result.stderr) == ({}, True)


@pytest.mark.parametrize("suffix", ["png", "jpg"])
def test_held_out_images_match_after_renaming(parent, suffix, caplog):
    seeds = list(reversed(range(45)))
    write_scenes("data", seeds, suffix)
    names = load_val_domain(parent).ground_truth.file_names
    assert {seeds[int(Path(name).stem)] for name in names} == read_held_out_seeds(parent, range(40))
    assert "has changed" not in caplog.text


def test_reports_missing_validation_images(cli, parent):
    val_seeds = sorted(read_held_out_seeds(parent, range(40)))
    write_scenes("data", [seed for seed in range(40) if seed not in val_seeds[1:]])
    result = cli("eval", parent, "--json")
    assert result.json["domains"]["val"]["objects"] == 1
    assert f"5 of its 6 images missing or modified (first: {val_seeds[1]}.png)" in " ".join(
        result.stderr.split()
    )
    write_scenes("data", [seed for seed in range(40) if seed not in val_seeds])
    assert "has none of the images" in " ".join(cli("eval", parent).stderr.split())


def test_run_without_manifest_matches_names_and_warns_if_source_changed(parent, caplog):
    delete_split_manifest(parent)
    names = json.loads((parent / "run.json").read_text())["held_out"]
    assert (load_val_domain(parent).ground_truth.file_names.tolist(), caplog.text) == (names, "")
    write_scenes("data", list(reversed(range(40))))
    assert load_val_domain(parent).ground_truth.file_names.tolist() == names
    assert "only by name" in caplog.text


def test_rejects_truncated_split_manifest(cli, parent):
    record = json.loads((parent / "split.json").read_text())
    (parent / "split.json").write_text(json.dumps(record | {"trained": record["trained"][:-8]}))
    result = cli("eval", parent)
    assert (result.exit_code, "split.json is damaged" in " ".join(result.stderr.split())) == (
        2,
        True,
    )


@pytest.mark.parametrize("without_manifest", [False, True])
def test_eval_counts_training_images_and_calibrate_rejects_them(cli, parent, without_manifest):
    train_seeds = sorted(set(range(40)) - read_held_out_seeds(parent, range(40)))
    if without_manifest:
        delete_split_manifest(parent)
    mixed = write_scenes("mixed", [70, *train_seeds[:3], 71], "jpg")
    result = cli("eval", parent, "--test", f"mixed={mixed}", "--json")
    assert result.json["domains"]["mixed"]["trained_on"] == 3
    assert '3 of the 5 images of "mixed" (first: 1.jpg)' in " ".join(result.stderr.split())
    result = cli("calibrate", parent, "--val", mixed)
    assert (result.exit_code, "trained on 3 of these 5" in " ".join(result.stderr.split())) == (
        2,
        True,
    )
    assert not (parent / "calibrator.json").exists()


def test_renamed_val_still_uses_cross_validated_calibrator(run, squares, tmp_path):
    labels = json.loads(squares["val"].read_text())
    for image in labels["images"]:
        name, image["file_name"] = image["file_name"], f"new-{image['file_name']}"
        shutil.copy(squares["val"].with_name(name), tmp_path / image["file_name"])
    (renamed := tmp_path / "renamed.json").write_text(json.dumps(labels))
    calibrate(run, method="isotonic")
    scores = evaluate(run, test={"a": squares["val"], "b": renamed}, metrics=["d-ece"], bootstrap=0)
    domains = scores.to_json()["domains"]
    assert domains["a"] == domains["b"]
