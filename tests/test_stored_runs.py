"""Runs written by released versions. Add a directory for each new format, and never rewrite one.

Each `expected.json` holds the released version's detections in the run's `image.png`.
"""

import json
import shutil
from pathlib import Path

import msgspec
import numpy as np
import PIL.Image
import pytest
import timm
from safetensors.numpy import save_file
from tiny import write_squares_dataset

from divalign_cli import load
from divalign_cli.datasets import load_dataset
from divalign_cli.datasets.splits.manifest import SplitManifest
from divalign_cli.engine.analysis.source_summary import SourceSummary
from divalign_cli.engine.training.data import load_training_data
from divalign_cli.engine.training.resume import get_resumed_settings
from divalign_cli.runs import Run, load_settings, migrations
from divalign_cli.settings import flatten_settings, get_unresolved_keys

STORED_RUNS_DIRECTORY = Path(__file__).with_name("stored")
FINISHED_RUN_DETECTORS = {
    "format-1": "task-aligned",  # the default preset, `robust`
    "format-1-small-fcos": "fcos",
    "format-1-small-rcnn": "faster-rcnn",
    "format-1-e550343-default": "task-aligned",
    "format-1-e550343-student": "task-aligned",
    "format-1-e550343-fine-tuned": "task-aligned",
}
UNFINISHED_RUN_STEPS = {"format-1-unfinished": 130, "format-1-e550343-unfinished": 145}
ALL_RUNS = [*FINISHED_RUN_DETECTORS, *UNFINISHED_RUN_STEPS]


def assert_expected_detections(run_directory):
    expected = json.loads((run_directory / "expected.json").read_text())
    model = load(run_directory, "cpu")
    (actual,) = model.predict([run_directory / "image.png"], **expected.get("options", {}))
    assert actual.labels.tolist() == expected["labels"]
    np.testing.assert_allclose(actual.scores, expected["scores"], atol=2e-3)
    np.testing.assert_allclose(actual.boxes_xyxy, expected["boxes_xyxy"], atol=0.1)


def write_training_inputs(directory):
    """Write the unfinished runs' data and backbone, identically for any timm and zlib version."""
    labels = write_squares_dataset(directory, 16)
    for path in list(directory.glob("*.png")):
        PIL.Image.open(path).save(path.with_suffix(".bmp"))
        path.unlink()
    labels.write_text(labels.read_text().replace(".png", ".bmp"))
    rng = np.random.default_rng(0)
    weights = {
        name: rng.normal("norm" in name and "weight" in name, 0.02, value.shape).astype(np.float32)
        for name, value in sorted(timm.create_model("test_vit").state_dict().items())
    }
    save_file(weights, directory / "test_vit.safetensors")


def copy_stored_run(name, tmp_path):
    """Copy run `name` to `tmp_path`, with its data paths redirected to `tmp_path / "squares"`."""
    run = Run(shutil.copytree(STORED_RUNS_DIRECTORY / name, tmp_path / "run"))
    text = run.settings_path.read_text()
    run.settings_path.write_text(text.replace('"/squares', f'"{tmp_path.as_posix()}/squares'))
    return run


def read_files(directory):
    return {path: path.read_bytes() for path in directory.rglob("*") if path.is_file()}


def test_every_stored_run_is_tested():
    assert {path.parent.name for path in STORED_RUNS_DIRECTORY.glob("*/run.json")} == set(ALL_RUNS)


@pytest.mark.parametrize(("name", "detector"), FINISHED_RUN_DETECTORS.items())
def test_finished_run_loads_and_predicts_without_writing(tmp_path, name, detector):
    run = copy_stored_run(name, tmp_path)
    original_files = read_files(run.directory)
    assert_expected_detections(run.directory)
    assert run.settings.model.detector == detector

    stored_thresholds = json.loads(run.thresholds_path.read_text())
    thresholds, calibrator = run.read_thresholds(), run.read_calibrator().calibrator
    assert tuple(thresholds) == run.record.classes
    for class_name, threshold in thresholds.items():
        assert threshold.raw == threshold.fitted == stored_thresholds[class_name]["raw"]
        assert float(calibrator(threshold.raw)) == pytest.approx(threshold.delivered, abs=1e-5)

    has_data_summaries = "e550343" in name
    assert (run.read_split().load_manifest() is not None) == has_data_summaries
    assert (SourceSummary.read_from_run(run) is not None) == has_data_summaries
    assert bool(run.read_warnings()) == has_data_summaries
    assert run.read_log()[-1]["step"] == run.settings.train.steps
    assert read_files(run.directory) == original_files


@pytest.mark.parametrize("name", FINISHED_RUN_DETECTORS)
def test_finished_run_generates_report(cli, tmp_path, name):
    run = copy_stored_run(name, tmp_path)
    result = cli(
        "report", run.directory, "--test", f"new={write_squares_dataset(tmp_path / 'new', 4)}"
    )
    assert result.exit_code == 0, result.stderr


@pytest.mark.parametrize(
    "name", [name for name in ALL_RUNS if "e550343" in name] + ["format-1-unfinished"]
)
def test_split_identifies_training_and_held_out_images(tmp_path, name):
    run = copy_stored_run(name, tmp_path)
    write_training_inputs(tmp_path / "squares")
    dataset = load_dataset(tmp_path / "squares/labels.json", "train")
    is_held_out = np.isin(dataset.file_names.tolist(), run.record.held_out)
    split = run.read_split()
    np.testing.assert_array_equal(split.find_held_out_images(dataset), is_held_out)
    matches = split.load_manifest().match_images(dataset)
    np.testing.assert_array_equal(matches.train_mask, ~is_held_out)


@pytest.mark.parametrize(("name", "step"), UNFINISHED_RUN_STEPS.items())
def test_checkpoint_resumes_to_expected_detections(cli, tmp_path, name, step):
    run = copy_stored_run(name, tmp_path)
    write_training_inputs(tmp_path / "squares")
    result = cli("train", "--resume", "--out", run.directory, "--device", "cpu")
    assert (result.exit_code, f"Continuing after step {step}." in result.stderr) == (0, True), (
        result.stderr
    )
    assert_expected_detections(run.directory)

    format_version = json.loads(run.record_path.read_text())["format_version"]
    stored_directory = STORED_RUNS_DIRECTORY / f"format-{format_version}"
    assert stored_directory.is_dir(), "store a run in the new format"


def test_original_command_resumes_or_states_how_to_resume(cli, tmp_path):
    run = copy_stored_run("format-1-e550343-unfinished", tmp_path)
    write_training_inputs(tmp_path / "squares")
    command = ["train", "--train", tmp_path / "squares/labels.json", "--out", run.directory]
    command += ["--resume", "--device", "cpu"]
    result = cli(*command, "--preset", "robust")  # which has changed since
    assert result.exit_code == 2
    assert "To continue it: divalign train --resume --out" in " ".join(result.stderr.split())
    result = cli(*command)
    assert (result.exit_code, "Continuing after step 145." in result.stderr) == (0, True)
    assert_expected_detections(run.directory)


def test_student_keeps_primary_source_when_added_source_is_larger(tmp_path):
    """The primary source determines `val` and the class order, which must be the teacher's."""
    teacher = copy_stored_run("format-1-e550343-unfinished", tmp_path)
    write_training_inputs(tmp_path / "squares")
    added_source = write_squares_dataset(tmp_path / "added", 40, seed=6)
    manifest = teacher.read_split().load_manifest()
    extended = SplitManifest.from_datasets(load_dataset(added_source, "train"), None, manifest)
    manifest = msgspec.structs.replace(manifest, trained=extended.trained)
    teacher.split_path.write_bytes(msgspec.json.encode(manifest))
    data_settings = teacher.settings.data.model_copy(update={"more_train": [str(added_source)]})
    data = load_training_data(data_settings, with_unlabelled=False, parent_run=teacher)
    assert data.data_settings.train == teacher.settings.data.train
    assert data.held_out_names == teacher.record.held_out


@pytest.mark.parametrize("name", ["format-1", "format-1-e550343-default"])
def test_finished_run_can_be_fine_tuned(cli, tmp_path, name):
    run = copy_stored_run(name, tmp_path)
    options = ["--train", write_squares_dataset(tmp_path / "new", 4), "--set", "train.steps=1"]
    result = cli("train", "--from", run.directory, *options, "--device", "cpu")
    assert result.exit_code == 0, result.stderr


@pytest.mark.parametrize("name", ALL_RUNS)
def test_settings_file_is_valid_preset(name):
    run = Run(STORED_RUNS_DIRECTORY / name)
    preset = load_settings(run.settings_path)
    run_values = flatten_settings(run.settings)
    differing_keys = {
        key for key, value in flatten_settings(preset).items() if value != run_values[key]
    }
    assert differing_keys == set(get_unresolved_keys(preset)) <= set(migrations.ADDED_SETTINGS)


def test_run_without_sca_classifier_resumes_with_learnt_classifier():
    run = Run(STORED_RUNS_DIRECTORY / "format-1-small-fcos")
    assert get_resumed_settings(run)["adapt.sca_classifier"] == "learnt"
    assert "adapt.sca_classifier" in get_unresolved_keys(load_settings(run.settings_path))


def test_added_setting_applies_only_to_runs_that_omit_it(tmp_path, monkeypatch):
    monkeypatch.setitem(migrations.ADDED_SETTINGS, "input.zoom_out", 3.0)
    run = copy_stored_run("format-1", tmp_path)
    (derived_preset := tmp_path / "derived.toml").write_text('base = "run/settings.toml"')
    for settings in (run.settings, load_settings(run.settings_path), load_settings(derived_preset)):
        assert settings.input.zoom_out == 3.0
    assert Run(STORED_RUNS_DIRECTORY / "format-1-e550343-default").settings.input.zoom_out == 1.2
    assert load_settings("small-fcos").input.zoom_out == 1.0


@pytest.mark.parametrize(
    ("raw", "is_edited"), [(0.3498716354370117, False), (0.5, True), (0.35, True), (1 / 3, True)]
)
def test_detects_edited_threshold_in_file_without_fitted_values(tmp_path, raw, is_edited):
    run = copy_stored_run("format-1", tmp_path)
    thresholds = json.loads(run.thresholds_path.read_text())
    thresholds["red"]["raw"] = raw
    run.thresholds_path.write_text(json.dumps(thresholds))
    assert run.read_thresholds()["red"].is_edited == is_edited
