"""Edge cases of input data, each tested in every format to which it applies."""

import json

import pytest
from annotation_writers import (
    BUS,
    CAR,
    WRITERS,
    Scene,
    get_boxes_by_image,
    make_scene_image,
    write_dataset,
    write_file,
)
from PIL import Image

from divalign_cli.datasets import ReadOptions, load_dataset
from divalign_cli.errors import InputError

parametrize_formats = pytest.mark.parametrize("format", WRITERS)
TWO_SCENES = [Scene("a.jpg"), Scene("b.jpg")]


def save_with_exif_rotation(path):
    """Save the test image rotated, with the EXIF orientation tag that restores it."""
    exif = Image.Exif()
    exif[0x0112] = 6
    make_scene_image().rotate(90, expand=True).save(path, exif=exif)


@parametrize_formats
def test_clips_or_drops_boxes_and_logs_counts(format, tmp_path, caplog):
    boxes = [("car", -6, 10, 40, 30), ("bus", 200, 200, 240, 230), ("bus", 50, 30, 50, 30)]
    write_dataset(format, tmp_path, [Scene(boxes=boxes)])
    dataset = load_dataset(tmp_path, "train")
    assert get_boxes_by_image(dataset) == {"a.jpg": [("car", 0, 10, 40, 30)]}
    assert dataset.areas.tolist() == pytest.approx([800])
    assert "Clipped 1 box to the image bounds" in caplog.text
    assert "Dropped 2 boxes" in caplog.text


@parametrize_formats
def test_reports_all_bad_images_in_one_error_or_skips_them(format, tmp_path, caplog):
    write_dataset(format, tmp_path, [Scene(), Scene("gone.jpg"), Scene("cut.jpg")])
    (tmp_path / "images/gone.jpg").unlink()
    truncated_path = tmp_path / "images/cut.jpg"
    truncated_path.write_bytes(truncated_path.read_bytes()[:-200])
    with pytest.raises(InputError, match=r"(?s)cut\.jpg.*gone\.jpg.*--skip-bad"):
        load_dataset(tmp_path, "train")
    dataset = load_dataset(tmp_path, "train", ReadOptions(skip_bad=True))
    assert get_boxes_by_image(dataset) == {"a.jpg": [CAR, BUS]}
    assert "gone.jpg" in caplog.text
    assert "cut.jpg" in caplog.text


@parametrize_formats
def test_image_size_follows_exif_orientation(format, tmp_path):
    write_dataset(format, tmp_path)
    save_with_exif_rotation(tmp_path / "images/a.jpg")
    dataset = load_dataset(tmp_path, "train")
    assert dataset.sizes_hw.tolist() == [[64, 96]]
    assert get_boxes_by_image(dataset) == {"a.jpg": [CAR, BUS]}


@pytest.mark.parametrize("format", ["coco", "voc", "cvat", "labelme", "csv", "label-studio"])
@pytest.mark.parametrize(("size_wh", "cause"), [((64, 96), "EXIF"), ((192, 128), "resized")])
def test_rejects_size_mismatch_and_names_cause(format, size_wh, cause, tmp_path):
    write_dataset(format, tmp_path, [Scene(size_wh=size_wh)])
    save_with_exif_rotation(tmp_path / "images/a.jpg")
    with pytest.raises(InputError, match=rf"a\.jpg: the image is 96x64.*{cause}"):
        load_dataset(tmp_path, "train")


@pytest.mark.parametrize("format", [name for name in WRITERS if name not in ("labelme", "dota")])
def test_rejects_xywh_in_xyxy_format(format, tmp_path):
    (path,) = write_dataset(format, tmp_path, [Scene(boxes=[("bus", 50, 30, 40, 28)])])
    with pytest.raises(InputError, match=rf"{path.name}.*ends before it starts"):
        load_dataset(tmp_path, "train")


def test_rejects_xyxy_in_xywh_format(tmp_path):
    write_dataset(
        "coco", tmp_path, [Scene(boxes=[("car", 8, 10, 48, 40), ("bus", 50, 30, 140, 88)])]
    )
    with pytest.raises(InputError, match=r"boxes\.json.*looks like corners"):
        load_dataset(tmp_path, "train")


@pytest.mark.parametrize(
    "format", ["coco", "kitti", "bdd100k", "cvat", "labelme", "createml", "imagefolder"]
)
def test_rejects_normalized_coordinates_in_pixel_format(format, tmp_path):
    (path,) = write_dataset(format, tmp_path, [Scene(boxes=[("car", 0.1, 0.2, 0.4, 0.5)])])
    with pytest.raises(InputError, match=rf"{path.name}.*fractions"):
        load_dataset(tmp_path, "train")


@pytest.mark.parametrize("line", ["0 24 20 32 20", "0 8 10 40 10 40 30"], ids=["box", "polygon"])
def test_rejects_pixel_coordinates_in_yolo(line, tmp_path):
    write_file(write_dataset("yolo", tmp_path)[0], line)
    with pytest.raises(InputError, match=r"a\.txt, line 1.*pixels"):
        load_dataset(tmp_path, "train")


@parametrize_formats
def test_preserves_special_file_names_and_subpixel_boxes(format, tmp_path):
    label = "car" if format == "visdrone" else "소형차"
    scenes = [
        Scene(name, [(label, 8.25, 10.5, 40.75, 30.5)]) for name in ("도로 (1).jpg", "v1.2.JPG")
    ]
    write_dataset(format, tmp_path / "my data [2]", scenes)
    assert get_boxes_by_image(load_dataset(tmp_path / "my data [2]", "train")) == {
        scene.name: scene.boxes for scene in scenes
    }


@pytest.mark.parametrize("format", ["coco", "bdd100k", "cvat", "csv", "label-studio", "via"])
@pytest.mark.parametrize(
    "stored_path",
    ["images\\a.jpg", "C:\\Users\\me\\set\\A.JPG", "/content/x/a.jpg", "https://x.org/a.jpg?s=1"],
)
def test_resolves_paths_from_another_machine(format, stored_path, tmp_path):
    write_file(tmp_path / "images/a.jpg")
    WRITERS[format](tmp_path, [Scene(stored_path)])
    assert get_boxes_by_image(load_dataset(tmp_path, "train")) == {"a.jpg": [CAR, BUS]}


@pytest.mark.parametrize("format", ["voc", "yolo", "kitti", "labelme", "visdrone", "dota"])
def test_empty_or_missing_label_file_is_background(format, tmp_path, caplog):
    write_dataset(format, tmp_path, [Scene(), Scene("b.jpg", [])])
    write_file(tmp_path / "images/c.jpg")
    assert get_boxes_by_image(load_dataset(tmp_path, "train")) == {
        "a.jpg": [CAR, BUS],
        "b.jpg": [],
        "c.jpg": [],
    }
    assert "1 image without a label file" in caplog.text
    assert len(load_dataset(tmp_path, "train", ReadOptions(labelled_only=True))) == 2


@pytest.mark.parametrize("format", ["voc", "labelme"])
def test_label_file_stem_overrides_stale_stored_name(format, tmp_path):
    _, second_path = write_dataset(format, tmp_path, [Scene(), Scene("b.jpg", [BUS])])
    write_file(second_path, second_path.read_text().replace("b.jpg", "a.jpg"))
    assert get_boxes_by_image(load_dataset(tmp_path, "train")) == {
        "a.jpg": [CAR, BUS],
        "b.jpg": [BUS],
    }


@parametrize_formats
@pytest.mark.parametrize("missing_names", [["a.jpg"], ["a.jpg", "b.jpg"]], ids=["one", "all"])
def test_missing_image_is_not_resolved_in_another_split(format, missing_names, tmp_path):
    for split in ("train", "val"):
        write_dataset(format, tmp_path / split, TWO_SCENES)
    for name in missing_names:
        (tmp_path / "val/images" / name).unlink()
    with pytest.raises(InputError, match=r"val.*a\.jpg: the image is missing"):
        load_dataset(tmp_path, "val")
    with pytest.raises(InputError, match=r"val.*a\.jpg: the image is missing"):
        load_dataset(tmp_path / "val", "val")


def test_coco_accepts_missing_sizes_and_areas_and_irregular_ids(tmp_path):
    write_file(tmp_path / "a.jpg")
    document = {
        "images": [{"id": "0001", "file_name": "a.jpg"}],
        "annotations": [
            {"id": 0, "image_id": "0001", "category_id": 90, "bbox": [8, 10, 32, 20]},
            {"id": 0, "image_id": "0001", "category_id": "7", "bbox": [50, 30, 40, 28]},
        ],
        "categories": [{"id": 90, "name": "car"}, {"id": 7, "name": "bus"}],
    }
    dataset = load_dataset(write_file(tmp_path / "labels.json", document), "train")
    assert get_boxes_by_image(dataset) == {"a.jpg": [CAR, BUS]}
    assert dict(zip(dataset.classes, dataset.category_ids, strict=True)) == {"bus": 7, "car": 90}
    assert (dataset.image_ids.tolist(), dataset.areas.tolist()) == (["0001"], [640, 1120])


def test_shared_edge_cases_match_expected_results(shared_data, cli, tmp_path):
    cases = sorted(shared_data.glob("awkward/*/expected.json"))
    assert cases
    for case in cases:
        expected, output_directory = json.loads(case.read_text()), tmp_path / case.parent.name
        result = cli("prepare-data", case.parent / "input", "--out", output_directory)
        if "refused_naming" in expected:
            assert (result.exit_code, output_directory.exists()) == (2, False), case
            assert expected["refused_naming"] in result.stderr
            continue
        boxes_by_image = get_boxes_by_image(load_dataset(output_directory / "all.json", "train"))
        assert len(boxes_by_image) == expected["images"], case
        boxes = [
            [name, corners]
            for image_boxes in boxes_by_image.values()
            for name, *corners in image_boxes
        ]
        assert boxes == expected["boxes_xyxy"], case
