"""The state that `train --from` inherits from its parent run."""

import json
import shutil
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file
from tiny import write_squares_dataset

from divalign_cli import calibrate, evaluate, train
from divalign_cli.engine.training.resume import get_fine_tuning_config
from divalign_cli.runs import Run, load_settings
from divalign_cli.settings import to_toml

ONE_STEP_OVERRIDES = {"train.steps": 1, "train.lr": 1e-9}
CLASS_BIAS_KEY = "head.classification_head.cls_logits.bias"


def write_red_labels(directory, name="red", other_categories=()):
    """Write images with red and blue squares, of which only the red ones are labelled."""
    path = write_squares_dataset(Path(directory), 24, seed=5)
    document = json.loads(path.read_text())
    document["annotations"] = [box for box in document["annotations"] if box["category_id"] == 1]
    document["categories"] = [{"id": 1, "name": name}, *other_categories]
    path.write_text(json.dumps(document))
    return path


def update_data_settings(run, **values):
    settings = Run(run).settings
    settings = settings.model_copy(update={"data": settings.data.model_copy(update=values)})
    Run(run).settings_path.write_text(to_toml(settings))


@pytest.mark.parametrize("other_categories", [[], [{"id": 2, "name": "blue"}]])
def test_absent_class_keeps_weights_and_threshold(cli, run, other_categories):
    calibrate(run, min_recall=0.6)
    source = write_red_labels("new", "Red", other_categories)
    child = Run(train(start_from=run, train=source, overrides={"train.steps": 3}, out="child").run)
    assert child.record.classes == ("Red", "blue")
    before, after = (
        load_file(saved_run.weights_path)[CLASS_BIAS_KEY] for saved_run in (Run(run), child)
    )
    assert after[1] == before[1]
    assert 0 < abs(after[0] - before[0]) < 0.05
    thresholds = child.read_thresholds()
    assert thresholds["blue"].raw == Run(run).read_thresholds()["blue"].raw
    assert thresholds["Red"].min_recall == 0.6
    assert calibrate("child").thresholds["blue"].raw == thresholds["blue"].raw
    assert list(evaluate("child").domains) == ["val", "dusk"]
    shutil.rmtree(run)
    assert cli("train", "--resume", "--out", "child").exit_code == 0


def test_unlabelled_class_does_not_count_in_calibration(cli, run, squares):
    """The blue squares in `val-new` are unlabelled, and would halve the precision of blue."""
    sources = [squares["train"], write_red_labels("new")]
    train(start_from=run, train=sources, overrides=ONE_STEP_OVERRIDES, out="child")
    pooled = calibrate("child", method="platt").thresholds["blue"]
    assert (
        pooled.raw == calibrate("child", method="platt", val=squares["val"]).thresholds["blue"].raw
    )
    assert evaluate("child").to_json()["domains"]["val-new"]["deployed"]["precision"] > 0.8


def test_renamed_class_keeps_weights_and_dropped_class_is_removed(cli, run):
    overrides = ONE_STEP_OVERRIDES | {"data.rename": {"red": "pink"}, "data.drop": ["blue"]}
    source = write_red_labels("new", "pink")
    child = Run(train(start_from=run, train=source, overrides=overrides, out="child").run)
    assert child.record.classes == ("pink",)
    before, after = (
        load_file(saved_run.weights_path)[CLASS_BIAS_KEY] for saved_run in (Run(run), child)
    )
    torch.testing.assert_close(after, before[:1])


def test_unreachable_constraint_does_not_fail_training(cli, run, caplog):
    calibrate(run, min_recall=0.6)
    path = write_red_labels("new")
    document = json.loads(path.read_text())
    for box in document["annotations"][4:]:
        box["bbox"] = [0, 0, 90, 4]
    path.write_text(json.dumps(document))
    child = Run(train(start_from=run, train=path, val=path, overrides=ONE_STEP_OVERRIDES).run)
    assert "No thresholds give a recall of 60%" in caplog.text
    assert child.read_thresholds()["red"].min_recall is None


def test_read_options_and_test_domains_are_inherited(cli, run, squares):
    parent_values = {"skip_bad": True, "labelled_only": True, "val_fraction": 0.3}
    test = {"dusk": str(squares["dusk"])}
    update_data_settings(
        run,
        **parent_values,
        rename={"crimson": "red"},
        drop=["sky"],
        format="coco",
        allow_model_labels=True,
        test=test | {"moved": "missing.json"},
    )

    def load_data_settings(**overrides):
        overrides = {f"data.{key}": value for key, value in overrides.items()}
        return load_settings(*get_fine_tuning_config(run, None, overrides)).data

    data = load_data_settings(train="new", rename={"red": "pink"}, drop=["sea"])
    assert {key: getattr(data, key) for key in parent_values} == parent_values
    assert (data.rename, data.drop) == ({"crimson": "pink", "red": "pink"}, ["sky", "sea"])
    assert (data.test, data.format, data.val, data.allow_model_labels) == (test, None, None, False)
    data = load_data_settings(train=squares["train"], skip_bad="false", drop=[], test={})
    assert (data.skip_bad, data.drop, data.test, data.format) == (False, [], {}, "coco")
    data = load_data_settings(rename={"red": "pink"}, drop=["sea"])  # on the parent's own data
    assert (data.rename, data.drop) == ({"crimson": "pink", "red": "pink"}, ["sky", "sea"])
    # The new data has neither of the classes that the inherited options name.
    train(start_from=run, train=write_red_labels("new"), overrides=ONE_STEP_OVERRIDES)
