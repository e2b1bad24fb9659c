import json
import shutil
import tomllib
from pathlib import Path

import pytest
from tiny import TINY_OVERRIDES, format_set_options, write_backbone_weights, write_squares_dataset

from divalign_cli import InputError, distill, evaluate, train
from divalign_cli.engine.training.resume import get_student_overrides
from divalign_cli.runs import Run

STUDENT_OVERRIDES = {"model.channels": 32, "input.short_side": 64, "train.batch_size": 4}
STUDENT_OVERRIDES |= {"train.precision": "fp32", "train.workers": 0, "train.steps": 60}


@pytest.fixture(scope="module")
def workspace(tmp_path_factory):
    """A directory with a teacher of another detector family, trained with a held-out split."""
    directory = tmp_path_factory.mktemp("distill")
    train_path, dark_path = (
        write_squares_dataset(directory / "a", 60),
        write_squares_dataset(directory / "b", 12, 1, brightness=0.8),
    )
    overrides = TINY_OVERRIDES | {
        "train.steps": 60,
        "train.batch_size": 4,
        "input.vertical_flip": True,
    }
    overrides |= {"method": "source-only", "data.val_fraction": 0.3}
    train(
        "small-fcos",
        train=train_path,
        test={"dark": dark_path},
        overrides=overrides,
        out=directory / "teacher",
    )
    return directory


def read_settings(run):
    return tomllib.loads((run / "settings.toml").read_text())


def test_student_trains_on_pseudo_labels_and_supports_fine_tuning(cli, workspace, tmp_path):
    teacher, student = workspace / "teacher", tmp_path / "student"
    options = [
        *format_set_options(STUDENT_OVERRIDES | write_backbone_weights(tmp_path)),
        "--out",
        student,
        "--json",
    ]
    comparison = cli("distill", teacher, "--unlabelled", workspace / "b", *options).json
    for role, run in (("teacher", teacher), ("student", student)):
        expected_map50 = evaluate(run).to_json()["domains"]["dark"]["map50"]
        assert comparison[role]["domains"]["dark"]["map50"] == expected_map50 > 0.5
        assert comparison[role]["megabytes"] == (run / "model.safetensors").stat().st_size / 1e6
        assert comparison[role]["milliseconds"] > 0
    first_record = json.loads((student / "log.jsonl").read_text().splitlines()[0])
    assert 0.5 < first_record["measures"]["labels_per_image"] < 6  # at step 1; 2 objects per image
    assert read_settings(student)["input"]["vertical_flip"]
    records = [json.loads((run / "run.json").read_text()) for run in (teacher, student)]
    assert records[0]["held_out"] == records[1]["held_out"] != []
    assert (student / "thresholds.json").exists()

    shutil.copytree(student, copied_run := tmp_path / "moved")
    train(start_from=copied_run, overrides={"train.steps": 2, "data.unlabelled": []}, out="tuned")
    assert read_settings(tmp_path / "tuned")["method"] == "source-only"


def test_distill_without_unlabelled_images_prints_comparison_table(cli, workspace, tmp_path):
    options = format_set_options(
        STUDENT_OVERRIDES | write_backbone_weights(tmp_path) | {"train.steps": 2}
    )
    result = cli("distill", workspace / "teacher", *options)
    assert result.exit_code == 0, result.stderr
    for expected_text in ("Teacher", "Student", "dark: mAP50", "Milliseconds", "Megabytes"):
        assert expected_text in result.stdout
    (student,) = (tmp_path / "runs").iterdir()
    first_record = json.loads((student / "log.jsonl").read_text().splitlines()[0])
    assert first_record["measures"]["labels_per_image"] > 0


def test_rejects_teacher_with_different_classes(workspace, tmp_path):
    overrides = (
        STUDENT_OVERRIDES | write_backbone_weights(tmp_path) | {"data.rename": {"red": "pink"}}
    )
    with pytest.raises(InputError, match="same"):
        distill(workspace / "teacher", overrides=overrides, out=tmp_path / "student")
    assert not (tmp_path / "student").exists()


def test_student_keeps_the_augmentations_that_its_teacher_was_told_to_omit(tmp_path):
    stored_run = Path(__file__).parents[1] / "stored" / "format-1-e550343-default"
    teacher = Run(shutil.copytree(stored_run, tmp_path / "teacher"))
    settings_text = teacher.settings_path.read_text()
    teacher.settings_path.write_text(settings_text.replace("invert = 0.2", "invert = 0.0"))
    overrides = get_student_overrides(teacher)
    assert (overrides["views.invert"], "views.colour_jitter" in overrides) == (0, False)
