"""Compare real samples with counts and boxes computed independently of the readers."""

import json
from collections import Counter

import numpy as np
import pytest
from annotation_writers import get_boxes_by_image, load_splits
from PIL import Image
from pycocotools import mask as coco_mask
from pycocotools.coco import COCO

from divalign_cli.datasets import ReadOptions, load_dataset, write_coco


@pytest.fixture
def samples_directory(shared_data):
    return shared_data / "formats"


def read_expected(directory):
    return json.loads((directory / "expected.json").read_text())


def assert_matches_expected(expected, *datasets, origin_offset=0):
    """Compare `datasets` with `expected`; `origin_offset` is 1 for formats with 1-based pixels."""
    boxes_by_image = {
        name: boxes
        for dataset in datasets
        for name, boxes in get_boxes_by_image(dataset, 4).items()
    }
    assert len(boxes_by_image) == expected["images"]
    assert (
        Counter(box[0] for boxes in boxes_by_image.values() for box in boxes)
        == expected["boxes_per_class"]
    )
    for example in expected["examples"]:
        corners = np.subtract(example["xyxy"], [origin_offset, origin_offset, 0, 0]).tolist()
        assert (
            pytest.approx((example["class"], *corners), abs=0.01)
            in boxes_by_image[example["image"]]
        )


@pytest.mark.parametrize(
    ("source", "ignored_count"),
    [
        ("coco-tiny", 2),
        ("almost-coco", 0),
        ("voc-bccd", 0),
        ("voc-pascal", 8),
        ("kitti", 4),
        ("csv-blood-cells/annotations.csv", 0),
    ],
)
def test_counts_and_boxes(samples_directory, source, ignored_count):
    splits = load_splits(samples_directory / source).values()
    assert_matches_expected(
        read_expected(samples_directory / source.split("/")[0]),
        *splits,
        origin_offset=source.startswith("voc"),
    )
    assert sum(split.ignored.sum() for split in splits) == ignored_count


@pytest.mark.parametrize("source", ["yolo-roboflow", "yolo-polygons", "voc-bccd"])
def test_split_names_and_counts(samples_directory, source):
    splits = load_splits(samples_directory / source)
    expected = {
        name.replace("valid", "val"): counts
        for name, counts in read_expected(samples_directory / source)["splits"].items()
    }
    assert {name: (len(dataset), len(dataset.labels)) for name, dataset in splits.items()} == {
        name: (counts["images"], counts["boxes"]) for name, counts in expected.items()
    }
    for name in splits if source.startswith("yolo") else ():
        assert_matches_expected(expected[name], splits[name])


def test_bdd_labels_without_images(samples_directory):
    for name, expected in read_expected(samples_directory / "bdd100k")["files"].items():
        dataset = load_dataset(samples_directory / "bdd100k" / name, "test", check_images=False)
        # loaded as an ignored box of the class "person"
        if "other person" in expected["boxes_per_class"]:
            expected |= {"boxes_per_class": {"person": 2}, "crowd": 1}
            expected["examples"][0]["class"] = "person"
        assert_matches_expected(expected, dataset)
        assert dataset.crowd.sum() == expected["crowd"]


def test_cityscapes_masks_match_instance_maps(samples_directory):
    dataset = load_dataset(samples_directory / "cityscapes", "train")
    assert_matches_expected(
        read_expected(samples_directory / "cityscapes")["from_instance_ids"], dataset
    )
    assert dataset.crowd.sum() == 2
    instance_map = np.asarray(
        Image.open(min(samples_directory.glob("cityscapes/**/*instanceIds.png")))
    )
    mask = np.asfortranarray(
        instance_map == np.unique(instance_map[instance_map > 1000])[-1], np.uint8
    )
    assert dataset.get_mask_rle(dataset.get_box_slice(0).stop - 1) == coco_mask.encode(mask)


def test_coco_without_images_matches_pycocotools(samples_directory):
    path = samples_directory / "coco-val2014/instances_val2014_100.json"
    dataset, reference_coco = load_dataset(path, "test", check_images=False), COCO(path)
    assert_matches_expected(read_expected(path.parent), dataset)
    rows = [row for image in reference_coco.imgs for row in reference_coco.imgToAnns[image]]
    assert dataset.areas.tolist() == [row["area"] for row in rows]
    assert dataset.boxes_xyxy.tolist() == [
        [x, y, x + w, y + h] for x, y, w, h in (row["bbox"] for row in rows)
    ]


def test_coco_masks_round_trip(samples_directory, tmp_path):
    write_coco(load_dataset(samples_directory / "coco-tiny", "val"), tmp_path / "val.json")
    dataset = load_dataset(tmp_path / "val.json", "val")
    reference_coco = COCO(samples_directory / "coco-tiny/annotations/instances_val2017.json")
    expected_rles = [
        reference_coco.annToRLE(row)
        for image in reference_coco.imgs
        for row in reference_coco.imgToAnns[image]
    ]
    assert [dataset.get_mask_rle(row) for row in range(84)] == expected_rles


@pytest.mark.parametrize(
    "export",
    [
        "pascalvoc_format",
        "imagenet_format",
        "coco_format_v1/instances_default.json",
        "coco_format_v2",
        "cvat_format",
        "labelme_format",
        "openimages_format",
        "yolo_format",
    ],
)
def test_exports_of_same_boxes_match_coco_reference(samples_directory, export):
    directory = samples_directory / "same-boxes"
    dataset = load_dataset(directory / export, "train", ReadOptions(skip_bad=True))
    origin_offset = int(export.startswith(("pascal", "imagenet")))
    assert_matches_expected(read_expected(directory), dataset, origin_offset=origin_offset)
    reference_coco = COCO(directory / "coco_format_v1/instances_default.trimmed.json")
    assert {name: sorted(boxes) for name, boxes in get_boxes_by_image(dataset, 1).items()} == {
        image["file_name"]: sorted(
            (
                reference_coco.cats[row["category_id"]]["name"],
                x - origin_offset,
                y - origin_offset,
                x + w,
                y + h,
            )
            for row in reference_coco.imgToAnns[image_id]
            for x, y, w, h in [row["bbox"]]
        )
        for image_id, image in reference_coco.imgs.items()
    }
