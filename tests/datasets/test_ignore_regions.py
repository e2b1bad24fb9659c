"""Detections inside ignore regions are not counted as false positives."""

import json

import numpy as np
import pytest
from annotation_writers import (
    BUS,
    CAR,
    Scene,
    get_boxes_by_image,
    make_coco_document,
    write_dataset,
    write_file,
)

from divalign_cli.datasets import ReadOptions, load_dataset, match_classes, write_coco
from divalign_cli.datasets.load import LabelledDatasetReader
from divalign_cli.datasets.results import read_results
from divalign_cli.metrics import ScoreOptions, score

REGION = (44, 0, 96, 28)
INSIDE, OUTSIDE = (50, 4, 60, 14), (0, 40, 10, 50)
METRICS = ("map50", "map", "voc12")


def write_dataset_with_ignore_region(format_name, directory):
    if format_name == "visdrone":
        (path,) = write_dataset(format_name, directory)
        write_file(path, path.read_text() + "44,0,52,28,0,0,0,0\n")
    else:
        name = {"kitti": "DontCare", "labelme": "__ignore__"}[format_name]
        write_dataset(format_name, directory, [Scene(boxes=[CAR, BUS, (name, *REGION)])])
    return directory


def compute_metrics(ground_truth, tmp_path, extra_detections, true_positives=(CAR, BUS)):
    """Return `METRICS` for `true_positives` plus `extra_detections`, which have higher scores."""
    records = [
        {
            "file_name": "a.jpg",
            "category": name,
            "bbox": [x, y, x2 - x, y2 - y],
            "score": confidence,
        }
        for confidence, boxes in ((0.9, extra_detections), (0.8, true_positives))
        for name, x, y, x2, y2 in boxes
    ]
    table = read_results(write_file(tmp_path / "results.json", records), ground_truth)
    return [*score(ground_truth, table, ScoreOptions(metrics=METRICS)).values.values()]


@pytest.mark.parametrize("format_name", ["kitti", "labelme", "visdrone"])
@pytest.mark.parametrize("variant", ["source", "prepared", "model", "dropped"])
def test_ignore_region_applies_to_every_class(format_name, variant, tmp_path):
    drop = ["DontCare"] if variant == "dropped" else []
    ground_truth = load_dataset(
        write_dataset_with_ignore_region(format_name, tmp_path / "set"),
        "test",
        ReadOptions(drop=drop),
    )
    if variant == "prepared":
        write_coco(ground_truth, tmp_path / "test.json")
        ground_truth = load_dataset(tmp_path / "test.json", "test", check_images=False)
    if variant == "model":
        ground_truth = match_classes(ground_truth, ["van", "car", "bus"])
    assert compute_metrics(ground_truth, tmp_path, [("car", *INSIDE), ("bus", *INSIDE)]) == [
        1,
        1,
        1,
    ]
    assert compute_metrics(ground_truth, tmp_path, [("car", *OUTSIDE)]) == pytest.approx([0.75] * 3)


@pytest.mark.parametrize("format_name", ["kitti", "labelme"])
def test_ignore_region_is_not_a_training_class(format_name, tmp_path):
    train = LabelledDatasetReader(ReadOptions()).read_dataset(
        write_dataset_with_ignore_region(format_name, tmp_path), "train"
    )
    assert train.classes == ("bus", "car")
    assert train.boxes_xyxy[train.ignored].tolist() == [list(REGION)]


def test_prepare_data_writes_labelme_ignore_regions_separately(cli, tmp_path):
    source = write_dataset_with_ignore_region("labelme", tmp_path / "set")
    summary = cli("prepare-data", source, "--out", tmp_path / "out", "--json").json
    assert summary["splits"]["all"]["boxes_per_class"] == {"bus": 1, "car": 1}
    document = json.loads((tmp_path / "out/all.json").read_text())
    assert len(document["annotations"]) == 2
    assert document["ignored_regions"] == [{"image_id": 1, "bbox": [44, 0, 52, 28]}]


@pytest.mark.parametrize(
    ("distractor", "resembled_class"),
    [("other vehicle", "car"), ("other person", "pedestrian"), ("trailer", "truck")],
)
def test_bdd_distractor_applies_only_to_resembled_class(distractor, resembled_class, tmp_path):
    objects = [(resembled_class, *CAR[1:]), BUS]
    write_dataset("bdd100k", tmp_path / "set", [Scene(boxes=[*objects, (distractor, *REGION)])])
    ground_truth = load_dataset(tmp_path / "set", "test")
    assert ground_truth.classes == ("bus", resembled_class)
    assert compute_metrics(ground_truth, tmp_path, [(resembled_class, *REGION)], objects) == [
        1,
        1,
        1,
    ]
    assert compute_metrics(ground_truth, tmp_path, [("bus", *REGION)], objects) == pytest.approx(
        [0.75] * 3
    )


@pytest.mark.parametrize(("name", "difficult"), [("DontCare", 0), ("other vehicle", 1)])
def test_reads_coco_files_with_dont_care_or_distractor_categories(name, difficult, tmp_path):
    document = make_coco_document([Scene(boxes=[(name, *REGION), CAR, BUS])])
    document["annotations"][0] |= {"iscrowd": 1, "difficult": difficult}
    ground_truth = load_dataset(
        write_file(tmp_path / "test.json", document), "test", check_images=False
    )
    assert ground_truth.category_ids[-2:] == (2, 3)
    assert compute_metrics(ground_truth, tmp_path, [("car", *REGION)]) == [1, 1, 1]


@pytest.mark.parametrize(
    ("format_name", "lines"),
    [
        ("dota", "8 10 40 10 40 30 8 30 car 0\n50 30 90 30 90 58 50 58 bus 1"),
        ("visdrone", "8,10,32,20,1,4,0,0,\n50,30,40,28,0,9,0,0,"),
    ],
)
def test_dota_and_visdrone_flags_map_to_difficult(format_name, lines, tmp_path):
    write_file(write_dataset(format_name, tmp_path)[0], lines)
    dataset = load_dataset(tmp_path, "train")
    assert get_boxes_by_image(dataset) == {"a.jpg": [CAR, BUS]}
    assert np.flatnonzero(dataset.difficult & ~dataset.crowd).tolist() == [1]
