"""Uncorrected labels from `pick` and `predict --labels` are not ground truth."""

import json
import shutil
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
from tiny import make_tiny_cli_options

from divalign_cli import InputError, calibrate, evaluate, pick, predict, report
from divalign_cli.datasets import load_dataset, select_subset, write_coco
from divalign_cli.datasets.concatenation import concatenate_datasets
from divalign_cli.datasets.dataset import filter_dataset_boxes
from divalign_cli.datasets.model_labels import find_model_labelled_images, record_model_labels


@pytest.fixture(autouse=True)
def _use_empty_cache(tmp_path, monkeypatch):
    monkeypatch.setenv("DIVALIGN_CACHE", str(tmp_path / "cache"))


@pytest.fixture
def picked(cli, run, squares):
    pick(squares["dusk"], count=8, out="picked", labels="cvat")
    return load_dataset("picked", "train")


def count_model_labelled_images(dataset):
    """Export `dataset` as COCO without scores, and count its model-labelled images."""
    write_coco(dataset, "exported/labels.json")
    return find_model_labelled_images(load_dataset("exported/labels.json", "train")).sum()


@pytest.mark.parametrize("format_name", ["yolo", "coco", "cvat", "label-studio"])
def test_eval_rejects_labels_in_place_and_copied(cli, run, squares, format_name):
    labels = predict(squares["dusk"], out="output", labels=format_name, draw=False).labels
    shutil.copytree(labels, "copy", ignore=shutil.ignore_patterns(".*"))
    with pytest.raises(InputError, match="copy is model-labelled: the labels of 12 images"):
        evaluate(run, test={"new": "copy"})
    shutil.rmtree("cache")  # as on another machine
    with pytest.raises(InputError, match="is model-labelled"):
        evaluate(run, test={"new": labels})


def test_every_use_as_ground_truth_is_rejected(cli, run, squares, picked):
    results = predict("picked", out="output", draw=False).results
    for command in (
        lambda: calibrate(run, val="picked"),
        lambda: report(run, test={"new": "picked"}),
        lambda: evaluate(truth="picked", detections=results),
    ):
        with pytest.raises(InputError, match="is model-labelled"):
            command()
    options = make_tiny_cli_options(data__allow_model_labels=True)
    for data_option in ("--val=picked", "--test=new=picked"):
        result = cli("train", "--train", squares["val"], data_option, *options)
        assert (result.exit_code, "Correct the labels first" in result.stderr) == (2, True)


def test_train_requires_setting_and_holds_out_no_model_labels(cli, squares, picked):
    write_coco(select_subset(load_dataset(squares["val"], "val"), range(6)), "few/labels.json")
    command = ["train", "--train", "picked", *make_tiny_cli_options()]
    result = cli(*command)
    assert (result.exit_code, "data.allow_model_labels=true" in result.stderr) == (2, True)
    command += ["--set", "data.allow_model_labels=true", "--json"]
    assert cli(*command).json["domains"] == {}
    scores = cli(*command, "--train", "few/labels.json").json
    held_out = json.loads(Path(scores["run"], "run.json").read_text())["held_out"]
    assert list(scores["domains"]) == ["val"]
    assert Path(held_out[0]).parent.name == squares["val"].parent.name


def test_round_trip_without_changes_is_recognised(picked, squares):
    annotations = Path("picked/annotations.xml")
    annotations.write_text(annotations.read_text().replace('source="auto"', 'source="file"'))
    assert find_model_labelled_images(load_dataset("picked", "train")).all()
    assert count_model_labelled_images(replace(picked, boxes_xyxy=picked.boxes_xyxy.round())) == 8
    merged = concatenate_datasets([picked, load_dataset(squares["val"], "val")])
    assert count_model_labelled_images(merged) == 8
    for name in picked.file_names:
        (picked.root / name).rename((picked.root / name).with_stem(f"x{Path(name).stem}"))
    names = [str(Path(name).with_stem(f"x{Path(name).stem}")) for name in picked.file_names]
    assert count_model_labelled_images(replace(picked, file_names=np.array(names, "T"))) == 8


def test_one_correction_confirms_the_other_images(picked):
    is_first_box = np.arange(len(picked.labels)) == 0
    for corrected in (
        replace(picked, boxes_xyxy=picked.boxes_xyxy + np.outer(is_first_box, [0.5, 0, 0, 0])),
        replace(picked, labels=picked.labels ^ is_first_box),
        filter_dataset_boxes(picked, ~is_first_box),
        filter_dataset_boxes(picked, picked.image_indices > 0),
        select_subset(picked, [0, 1]),  # such as the validation split of a corrected dataset
    ):
        assert count_model_labelled_images(corrected) == 0


@pytest.mark.parametrize("format_name", ["coco", "cvat"])
def test_marks_cause_warning_unless_record_shows_correction(tmp_path, squares, format_name, caplog):
    dataset = load_dataset(squares["val"], "val")
    if format_name == "coco":
        write_coco(dataset, path := tmp_path / "labels.json")
        document = json.loads(path.read_text())
        document["annotations"] = [box | {"score": 0.9} for box in document["annotations"]]
        path.write_text(json.dumps(document))
    else:
        images = "".join(
            f'<image name="{dataset.get_image_path(index)}">'
            + "".join(
                '<box label="{}" source="auto" xtl="{}" ytl="{}" xbr="{}" ybr="{}"/>'.format(
                    dataset.classes[dataset.labels[row]], *dataset.boxes_xyxy[row]
                )
                for row in np.flatnonzero(dataset.image_indices == index)
            )
            + "</image>"
            for index in range(len(dataset))
        )
        path = tmp_path / "annotations.xml"
        path.write_text(f"<annotations><version>1.1</version>{images}</annotations>")

    def is_warning_logged(recorded_offsets):
        predicted = replace(dataset, boxes_xyxy=dataset.boxes_xyxy + recorded_offsets)
        record_model_labels(predicted, tmp_path)
        caplog.clear()
        load_dataset(path, "train")
        return "shows no sign of correction" in caplog.text

    assert is_warning_logged(3)  # no box is shared, so the labels are from another model
    assert not is_warning_logged(3 * (np.arange(len(dataset.labels)) == 0)[:, None])
    assert is_warning_logged(0)
