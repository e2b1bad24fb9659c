"""Results in other tools' conventions are parsed correctly, or produce a warning or an error."""

import pytest
from annotation_writers import (
    BUS,
    CAR,
    Scene,
    make_coco_document,
    make_yolo_text,
    write_dataset,
    write_file,
    write_files,
)

from divalign_cli.datasets import load_dataset
from divalign_cli.datasets.results import read_results
from divalign_cli.errors import InputError

SCENES = [
    Scene("0002.jpg", [CAR, BUS]),
    Scene("3.jpg", [("car", 60, 2, 90, 22), ("bus", 2, 36, 30, 60)]),
    Scene("yard.jpg", [("bus", 30, 20, 60, 40)]),
]


def build_records(image_ids, category_ids=(1, 2), bbox=lambda x, y, x2, y2: [x, y, x2 - x, y2 - y]):
    return [
        {"image_id": image_id, "category_id": category_ids[name == "bus"]}
        | {"bbox": bbox(*corners), "score": 0.9}
        for image_id, scene in zip(image_ids, SCENES, strict=False)
        for name, *corners in scene.boxes
    ]


def load_ground_truth(format_name, tmp_path):
    write_dataset(format_name, tmp_path / "set", SCENES)
    return load_dataset(tmp_path / "set", "test", check_images=False)


def parse_results(tmp_path, ground_truth, content):
    """Write and parse `content`, and return the detections in the form of `SCENES`.

    `content` is a list of COCO records, or a dict of file names to file contents.
    """
    if isinstance(content, dict):
        table = read_results(write_files(tmp_path / "results", content), ground_truth)
    else:
        table = read_results(write_file(tmp_path / "results.json", content), ground_truth)
    boxes_by_file = {}
    for image_index, label, box in zip(
        table.image_indices, table.labels, table.boxes_xyxy, strict=True
    ):
        boxes_by_file.setdefault(ground_truth.get_image_path(image_index).name, []).append(
            (ground_truth.classes[label], *box.round(2).tolist())
        )
    return [Scene(*item) for item in boxes_by_file.items()]


@pytest.mark.parametrize("format_name", ["yolo", "coco"])
@pytest.mark.parametrize(
    "image_ids", [(2, 3, "yard"), (2, 3), (1, 2, 3)], ids=["stems", "only-numbers", "indices"]
)
def test_numeric_image_id_resolves_as_id_or_file_stem(format_name, image_ids, tmp_path):
    assert (
        parse_results(tmp_path, load_ground_truth(format_name, tmp_path), build_records(image_ids))
        == SCENES[: len(image_ids)]
    )


def test_resolves_zero_padded_image_ids(tmp_path):
    document = make_coco_document(SCENES)
    for item, key in [(image, "id") for image in document["images"]] + [
        (annotation, "image_id") for annotation in document["annotations"]
    ]:
        item[key] = f"{item[key]:04d}"
    ground_truth = load_dataset(
        write_file(tmp_path / "t.json", document), "test", check_images=False
    )
    assert parse_results(tmp_path, ground_truth, build_records((1, 2, 3))) == SCENES


def test_resolves_zero_based_class_ids_against_yolo_labels(tmp_path):
    ground_truth, records = (
        load_ground_truth("yolo", tmp_path),
        build_records((2, 3, "yard"), (0, 1)),
    )
    assert parse_results(tmp_path, ground_truth, records) == SCENES
    assert parse_results(tmp_path, ground_truth, records[-1:]) == SCENES[-1:]


def test_category_names_override_ids_unless_placeholders(tmp_path):
    ground_truth = load_ground_truth("coco", tmp_path)
    swapped = [
        record | {"category_name": ("bus", "car")[record["category_id"] - 1]}
        for record in build_records((1, 2, 3), (2, 1))
    ]
    assert parse_results(tmp_path, ground_truth, swapped) == SCENES
    assert (
        parse_results(
            tmp_path,
            ground_truth,
            [record | {"category_name": "7"} for record in build_records((1, 2, 3))],
        )
        == SCENES
    )


@pytest.mark.parametrize(
    ("bbox", "format_description"),
    [
        (lambda *corners: corners, "two corners"),
        (lambda x, y, x2, y2: [(x + x2) / 2, (y + y2) / 2, x2 - x, y2 - y], "the centre"),
        (lambda x, y, x2, y2: [y, x, y2, x2], "y before x"),
        (lambda x, y, x2, y2: [x / 96, y / 64, (x2 - x) / 96, (y2 - y) / 64], "fractions"),
    ],
)
def test_rejects_wrong_box_format(bbox, format_description, tmp_path):
    with pytest.raises(InputError, match=rf"results\.json: .*{format_description}"):
        parse_results(
            tmp_path, load_ground_truth("coco", tmp_path), build_records((1, 2, 3), bbox=bbox)
        )


@pytest.mark.parametrize(
    ("records", "expected_warning"),
    [
        (build_records((1, 2, 3)), ""),
        (
            build_records((1, 2, 3), bbox=lambda x, y, x2, y2: [x + 3, y - 2, x2 - x, y2 - y + 5]),
            "",
        ),
        (build_records((1, 2, 3), (2, 1)), 'they put "car" on "bus", "bus" on "car"'),
        (build_records((1, 2, 3)) * 2, "repeats 5 detections"),
    ],
    ids=["perfect", "loose", "swapped-ids", "duplicated"],
)
def test_warns_only_for_swapped_ids_and_duplicates(records, expected_warning, tmp_path, caplog):
    parse_results(tmp_path, load_ground_truth("coco", tmp_path), records)
    assert expected_warning in caplog.text
    assert bool(caplog.text) == bool(expected_warning)


def test_warns_about_boxes_of_resized_images(tmp_path, caplog):
    document = make_coco_document([Scene(f"{index}.png") for index in range(1, 11)])
    ground_truth = load_dataset(
        write_file(tmp_path / "t.json", document), "test", check_images=False
    )
    annotations = document["annotations"]
    parse_results(
        tmp_path,
        ground_truth,
        [
            record | {"bbox": [6 * value for value in record["bbox"]], "score": 1}
            for record in annotations
        ],
    )
    assert "hardly any" in caplog.text


def build_text_files(line_suffix=" 0.9", classes=("car", "bus")):
    return {
        f"labels/{scene.name[:-4]}.txt": make_yolo_text(scene, classes).replace(
            "\n", line_suffix + "\n"
        )
        for scene in SCENES
    }


@pytest.mark.parametrize("format_name", ["yolo", "coco"])
@pytest.mark.parametrize(
    "files",
    [
        build_text_files(),
        build_text_files(" 0.9 12"),
        build_text_files(classes=("bus", "car")) | {"classes.txt": "bus\ncar"},
        build_text_files("") | {"predictions.json": build_records((2, 3, "yard"))},
    ],
    ids=["plain", "tracked", "class-names-file", "sibling-json"],
)
def test_reads_directory_of_text_files(format_name, files, tmp_path):
    assert parse_results(tmp_path, load_ground_truth(format_name, tmp_path), files) == SCENES


def test_class_indices_skip_roboflow_supercategory(tmp_path):
    document = make_coco_document(SCENES)
    document["categories"].insert(0, {"id": 0, "name": "vehicles"})
    ground_truth = load_dataset(
        write_file(tmp_path / "t.json", document), "test", check_images=False
    )
    assert parse_results(tmp_path, ground_truth, build_text_files()) == SCENES


def test_polygon_with_confidence_is_parsed_as_mask(tmp_path):
    directory = write_files(tmp_path / "results", {"3.txt": "1 .25 .25 .75 .25 .75 .5 0.8"})
    table = read_results(directory, load_ground_truth("yolo", tmp_path))
    assert (table.boxes_xyxy.tolist(), table.scores.tolist()) == ([[24, 16, 72, 32]], [0.8])
    assert table.segmentations.tolist() == ["[[24.0,16.0,72.0,16.0,72.0,32.0]]"]


@pytest.mark.parametrize(
    ("files", "message"),
    [
        (build_text_files(""), r"0002\.txt, line 1: .*no confidence.*save_conf=True"),
        (build_text_files(" 12"), "the confidence is 12"),
        ({"3.txt": "0 24 20 32 20 .9"}, "look like pixels"),
        ({"3.txt": "0 .5 .5 .2 .2 .9\n7 .5 .5 .2 .2 .9"}, r"3\.txt, line 2, is of class 7"),
        ({"4.txt": "0 .5 .5 .2 .2 .9"}, r'4\.txt is for the file "4"'),
        ({"3.txt": "0 .5 .5 .2 .2 .45 .45 .55 .55 .9"}, "keypoints"),
        ({"notes.md": "nothing"}, "no text file per image"),
    ],
    ids=["no-score", "track", "pixels", "class", "image", "keypoints", "no-text-files"],
)
def test_invalid_results_directory_raises_input_error(files, message, tmp_path):
    with pytest.raises(InputError, match=message):
        parse_results(tmp_path, load_ground_truth("yolo", tmp_path), files)
