"""`predict --labels`: detections exported as a dataset of pre-annotations."""

import json
from pathlib import Path
from xml.etree import ElementTree

import numpy as np
import PIL.Image
import pytest
import yaml
from pycocotools.coco import COCO

from divalign_cli import predict, read_image
from divalign_cli.datasets import load_dataset
from divalign_cli.datasets.masks import encode_mask
from divalign_cli.datasets.writers.label_formats import get_label_format
from divalign_cli.reports.label_exporter import LabelExporter
from divalign_cli.runs import Run
from divalign_cli.runtime.output_journal import OutputJournal
from divalign_cli.structures import Detections

FORMATS = ["yolo", "coco", "cvat", "label-studio"]
BLANK_IMAGE = np.zeros((64, 96, 3), np.uint8)
ONE_BOX = Detections(np.array([[8.0, 10, 40, 30]]), np.array([0.75]), np.array([1]))


@pytest.fixture
def edge_case_directory(squares, tmp_path):
    """Images with colliding names, EXIF rotation or 16 bits, which labelling tools mishandle."""
    images = [PIL.Image.open(squares["val"].with_name(f"{index}.png")) for index in range(6)]
    (tmp_path / "new/left").mkdir(parents=True)
    rotation_exif = PIL.Image.Exif()
    rotation_exif[0x0112] = 6
    images[0].save(tmp_path / "new/a.png")
    images[1].save(tmp_path / "new/A.bmp")
    images[2].rotate(90, expand=True).save(
        tmp_path / "new/left/a.jpg", exif=rotation_exif, quality=99
    )
    images[3].save(tmp_path / "new/classes.png")
    images[4].save(tmp_path / "new/도로 #1 & 50%.png")
    PIL.Image.fromarray(np.full((64, 96), 2000, np.uint16)).save(tmp_path / "new/deep.png")
    return tmp_path / "new"


@pytest.mark.parametrize("format_name", FORMATS)
def test_images_and_boxes_round_trip_through_readers(
    format_name, run, edge_case_directory, cli, caplog
):
    result = cli(
        "predict",
        edge_case_directory,
        "--out",
        "output",
        "--labels",
        format_name,
        "--no-draw",
        "--json",
    )
    originals = sorted(path for path in edge_case_directory.rglob("*.*"))
    dataset = load_dataset("output/labels", "train")
    assert (len(dataset), set(dataset.classes)) == (len(originals), {"red", "blue"})
    assert len(dataset.labels) == len(result.json) > len(originals)
    for original in originals:
        differences = [
            np.abs(
                read_image(original).astype(int) - read_image(dataset.get_image_path(index))
            ).mean()
            for index in range(len(dataset))
        ]
        assert min(differences) < 2
        rows = dataset.get_box_slice(int(np.argmin(differences)))
        records = [record for record in result.json if record["file_name"] == original.as_posix()]
        assert [dataset.classes[label] for label in dataset.labels[rows]] == [
            record["category"] for record in records
        ]
        corners = [[x, y, x + w, y + h] for x, y, w, h in (record["bbox"] for record in records)]
        assert dataset.boxes_xyxy[rows] == pytest.approx(np.reshape(corners, (-1, 4)), abs=0.02)
    for index in range(len(dataset)):
        with PIL.Image.open(dataset.get_image_path(index)) as image:
            assert (image.size, image.mode, dict(image.getexif())) == ((96, 64), "RGB", {})
    prepare_result = cli("prepare-data", "output/labels", "--out", "checked")
    assert ("is model-labelled" in " ".join(prepare_result.stderr.split())) == (
        format_name != "yolo"
    )


def export_labels(directory, format_name, run, detections=ONE_BOX):
    journal = OutputJournal(directory, "pick")
    exporter = LabelExporter(directory, get_label_format(format_name), Run(run), journal)
    with journal.start_writing():
        exporter.add_image("a.jpg", BLANK_IMAGE, detections)()
        exporter.add_image("b.jpg", BLANK_IMAGE, detections[:0])()
        return exporter.write_labels()


def test_yolo_has_ultralytics_layout(run, tmp_path):
    directory = export_labels(tmp_path / "set", "yolo", run)
    config = yaml.safe_load((directory / "data.yaml").read_text())
    assert config == {
        "train": "images/train",
        "val": "images/train",
        "names": {0: "red", 1: "blue"},
    }
    assert (directory / "images/train/a.jpg").is_file()
    assert (
        directory / "labels/train/a.txt"
    ).read_text() == "1 0.250000 0.312500 0.333333 0.312500\n"
    assert (directory / "labels/train/b.txt").read_text() == ""


def test_pycocotools_reads_the_boxes_and_masks(run, tmp_path):
    mask = np.zeros((64, 96), bool)
    mask[10:30, 8:20] = True
    masks = np.array([json.dumps(encode_mask(mask))], np.dtypes.StringDType())
    detections = Detections(ONE_BOX.boxes_xyxy, ONE_BOX.scores, ONE_BOX.labels, masks)
    coco = COCO(export_labels(tmp_path / "set", "coco", run, detections) / "annotations.json")
    (box,) = coco.anns.values()
    assert (box["bbox"], box["score"], box["iscrowd"]) == ([8, 10, 32, 20], 0.75, 0)
    assert coco.cats[box["category_id"]]["name"] == "blue"
    assert [image["file_name"] for image in coco.imgs.values()] == ["a.jpg", "b.jpg"]
    assert (coco.annToMask(box) == mask).all()


def test_cvat_has_attributes_required_by_importer(run, tmp_path):
    root = ElementTree.parse(
        export_labels(tmp_path / "set", "cvat", run) / "annotations.xml"
    ).getroot()
    assert [element.text for element in root.iterfind("meta/task/labels/label/name")] == [
        "red",
        "blue",
    ]
    assert root.find("image").attrib == {"id": "0", "name": "a.jpg", "width": "96", "height": "64"}
    corners = {"xtl": "8.00", "ytl": "10.00", "xbr": "40.00", "ybr": "30.00"}
    attributes = {"label": "blue", "source": "auto", "occluded": "0"}
    assert [box.attrib for box in root.iter("box")] == [corners | attributes]


def test_label_studio_predictions_match_interface_config(run, tmp_path):
    directory = export_labels(tmp_path / "set", "label-studio", run)
    task, _ = json.loads((directory / "tasks.json").read_text())
    (result,), view = (
        task["predictions"][0]["result"],
        ElementTree.parse(directory / "interface.xml"),
    )
    image, tool = view.find("Image"), view.find("RectangleLabels")
    assert task.keys() == {"data", "predictions"}
    assert task["data"][image.get("value").lstrip("$")] == "/data/local-files/?d=images/a.jpg"
    assert (result["from_name"], result["to_name"]) == (tool.get("name"), image.get("name"))
    assert [label.get("value") for label in tool] == ["red", "blue"]
    percentages = {"x": 8.3333, "y": 15.625, "width": 33.3333, "height": 31.25, "rotation": 0}
    assert result["value"] == percentages | {"rectanglelabels": ["blue"]}


def test_overwrites_nothing_and_excludes_exported_images_from_inputs(run, squares, cli):
    image = squares["val"].with_name("0.png")
    Path("output/labels").mkdir(parents=True)
    Path("output/labels/annotations.json").write_text("corrected")
    assert cli("predict", image, "--out", "output", "--labels", "coco").exit_code == 2
    assert Path("output/labels/annotations.json").read_text() == "corrected"
    assert "Choose from: yolo" in cli("predict", image, "--labels", "voc").stderr

    prediction = predict(image, out="new/output", labels="coco")
    assert (prediction.labels / "images/0.png").read_bytes() == image.read_bytes()
    PIL.Image.fromarray(BLANK_IMAGE).save("new/1.png")
    assert predict("new", draw=False).images == 1
