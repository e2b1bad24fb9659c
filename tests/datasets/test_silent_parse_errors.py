"""Inputs that could be parsed incorrectly without an error, and layouts of real tool exports."""

import json

import cv2
import numpy as np
import pytest
from annotation_writers import (
    BUS,
    CAR,
    WRITERS,
    Scene,
    get_boxes_by_image,
    load_splits,
    make_bdd_frame,
    make_coco_document,
    make_scene_image,
    make_voc_text,
    make_yolo_text,
    write_dataset,
    write_file,
    write_files,
)

from divalign_cli.datasets import ReadOptions, image_locator, load_dataset, read_image
from divalign_cli.datasets.file_tree import FileTree
from divalign_cli.errors import InputError

EXPECTED_BOXES = {"a.jpg": [CAR, BUS]}
YOLO_LABELS = make_yolo_text(Scene())
SKIP_BAD_OPTIONS = ReadOptions(skip_bad=True)
CSV_ROWS = "a.jpg,car,8,10,40,30\na.jpg,bus,50,30,90,58"


@pytest.mark.parametrize("format", ["coco", "bdd100k", "cvat", "csv"])
@pytest.mark.parametrize("prefix", ["", "images/", "D:\\set\\"])
def test_missing_image_is_not_resolved_in_sibling_directory(format, prefix, tmp_path):
    write_file(tmp_path / "images/right/a.jpg")
    scenes = [Scene(f"{prefix}left/a.jpg", [CAR]), Scene(f"{prefix}right/a.jpg", [BUS])]
    WRITERS[format](tmp_path, scenes)
    with pytest.raises(InputError, match=r"left.a\.jpg: the image is missing"):
        load_dataset(tmp_path, "train")
    assert get_boxes_by_image(load_dataset(tmp_path, "train", SKIP_BAD_OPTIONS)) == {"a.jpg": [BUS]}


def test_rows_of_two_directories_are_not_merged_into_one_image(tmp_path):
    write_file(tmp_path / "images/a.jpg")
    WRITERS["csv"](tmp_path, [Scene("left/a.jpg", [CAR]), Scene("right/a.jpg", [BUS])])
    with pytest.raises(InputError, match=r"left.a\.jpg: the image is missing"):
        load_dataset(tmp_path, "train")


def test_stale_stored_name_does_not_match_already_labelled_image(tmp_path):
    files = {"b.jpg": None, "b.xml": make_voc_text(Scene("b.jpg", [BUS]))}
    write_files(tmp_path, files | {"a.xml": make_voc_text(Scene("b.jpg", [CAR]))})
    with pytest.raises(InputError, match=r"a\.jpg: the image is missing"):
        load_dataset(tmp_path, "train")
    assert get_boxes_by_image(load_dataset(tmp_path, "train", SKIP_BAD_OPTIONS)) == {"b.jpg": [BUS]}


def test_skip_bad_drops_image_with_duplicate_entries(tmp_path):
    write_dataset("coco", tmp_path, [Scene(), Scene("b.jpg", [CAR]), Scene("b.jpg", [BUS])])
    assert get_boxes_by_image(load_dataset(tmp_path, "train", SKIP_BAD_OPTIONS)) == EXPECTED_BOXES


@pytest.mark.parametrize("format", ["voc", "kitti", "bdd100k", "cvat", "csv"])
def test_skip_bad_does_not_hide_xywh_in_xyxy_format(format, tmp_path):
    scenes = [Scene(name, [("bus", 50, 30, 40, 28)]) for name in ("b.jpg", "c.jpg")]
    write_dataset(format, tmp_path / "all", [Scene(boxes=[("car", 8, 10, 32, 20)]), *scenes])
    with pytest.raises(InputError, match="every box looks like x, y, width and height"):
        load_dataset(tmp_path / "all", "train", SKIP_BAD_OPTIONS)
    write_dataset(format, tmp_path / "some", [Scene(), *scenes])
    assert (
        get_boxes_by_image(load_dataset(tmp_path / "some", "train", SKIP_BAD_OPTIONS))
        == EXPECTED_BOXES
    )


def make_coco_without_image_sizes():
    document = make_coco_document([Scene(boxes=[("car", 8, 10, 48, 40), ("bus", 50, 30, 140, 88)])])
    return document | {"images": [{"id": 1, "file_name": "a.jpg"}]}


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("t.json", make_coco_without_image_sizes()),
        ("t.csv", "image,class,x,y,w,h\n" + CSV_ROWS),
        ("t.csv", 'image,class,bbox\na.jpg,car,"[8,10,40,30]"\na.jpg,bus,"[50,30,90,58]"'),
        ("a.txt", "0 .083 .156 .417 .469\n1 .521 .469 .938 .906"),
    ],
    ids=["coco-without-sizes", "csv", "csv-bbox", "yolo"],
)
def test_rejects_xyxy_where_width_and_height_are_expected(name, content, tmp_path):
    with pytest.raises(InputError, match=rf"{name}.*looks like corners"):
        load_dataset(write_files(tmp_path, {"a.jpg": None, name: content}), "train")


def test_skip_bad_does_not_hide_one_based_yolo_class_ids(tmp_path):
    files = {"classes.txt": "car\nbus", "a.jpg": None, "b.jpg": None, "b.txt": "2 .5 .5 .2 .2"}
    write_files(tmp_path, files | {"a.txt": "1 .5 .5 .2 .2"})
    with pytest.raises(InputError, match="appear to start at 1"):
        load_dataset(tmp_path, "train", SKIP_BAD_OPTIONS)
    write_file(tmp_path / "a.txt", YOLO_LABELS)
    assert get_boxes_by_image(load_dataset(tmp_path, "train", SKIP_BAD_OPTIONS)) == EXPECTED_BOXES


@pytest.mark.parametrize("source", ["train", "train/images"])
def test_kpt_shape_applies_when_source_is_one_split(source, tmp_path):
    files = {"data.yaml": "train: train\nkpt_shape: [1, 2]\nnames: [car, bus]"}
    files |= {
        "train/images/a.jpg": None,
        "train/labels/a.txt": YOLO_LABELS.replace("\n", " .9 .9\n"),
    }
    assert (
        get_boxes_by_image(load_dataset(write_files(tmp_path, files) / source, "train"))
        == EXPECTED_BOXES
    )


def test_rejects_yolo_split_with_all_images_missing(tmp_path):
    files = {"data.yaml": "train: images/train\nval: images/val\nnames: [car, bus]"}
    files |= {
        "images/train/a.jpg": None,
        "labels/train/a.txt": YOLO_LABELS,
        "labels/val/b.txt": YOLO_LABELS,
    }
    (write_files(tmp_path, files) / "images/val").mkdir()
    with pytest.raises(InputError, match=r"b\.jpg: the image is missing"):
        load_splits(tmp_path)


def test_existing_yaml_path_has_priority_over_its_subpath(tmp_path):
    files = {"day/data.yaml": "val: ../night/val\nnames: [car, bus]"}
    files |= {"day/val/b.jpg": None, "day/val/b.txt": YOLO_LABELS}
    write_files(tmp_path, files | {"night/val/a.jpg": None, "night/val/a.txt": YOLO_LABELS})
    assert get_boxes_by_image(load_dataset(tmp_path / "day/data.yaml", "val")) == EXPECTED_BOXES


@pytest.mark.parametrize("source", [".", "cfg/obj.data"])
def test_darknet_paths_resolve_from_parent_of_config_directory(source, tmp_path):
    files = {"cfg/obj.data": "train = data/train.txt\nnames = data/obj.names"}
    files |= {"data/obj.names": "car\nbus", "data/coco.names": "person\nbicycle"}
    files |= {
        "data/train.txt": "data/obj/a.jpg",
        "data/obj/a.jpg": None,
        "data/obj/a.txt": YOLO_LABELS,
    }
    assert (
        get_boxes_by_image(load_dataset(write_files(tmp_path, files) / source, "train"))
        == EXPECTED_BOXES
    )


def test_yolo_labels_match_images_by_exact_name_first(tmp_path):
    files = {"data.yaml": "train: images\nnames: [car, bus]", "images/b.jpg": None}
    files |= {"images/a.jpg": None, "labels/a.txt": YOLO_LABELS, "labels/b.jpg.txt": YOLO_LABELS}
    expected = EXPECTED_BOXES | {"b.jpg": [CAR, BUS]}
    if not (write_files(tmp_path, files) / "images/A.jpg").exists():  # case-sensitive file system
        write_files(
            tmp_path, {"images/A.jpg": None, "labels/A.txt": make_yolo_text(Scene(boxes=[BUS]))}
        )
        expected["A.jpg"] = [BUS]
    assert get_boxes_by_image(load_dataset(tmp_path, "train")) == expected


@pytest.mark.parametrize("scale", [1, 16])
def test_colour_jpeg_2000_of_8_and_12_bits(scale, tmp_path):
    pixels = np.asarray(make_scene_image()).astype(np.uint8 if scale == 1 else np.uint16)
    cv2.imwrite(str(tmp_path / "a.jp2"), pixels[..., ::-1] * scale)
    assert read_image(tmp_path / "a.jp2")[15, 15] == pytest.approx([220, 30, 30], abs=2)


@pytest.mark.parametrize("suffix", ["jpg", "png", "webp"])
def test_corrupt_exif_is_ignored(suffix, tmp_path):
    make_scene_image().save(tmp_path / f"a.{suffix}", exif=b"Exif\0\0garbled garbled")
    assert read_image(tmp_path / f"a.{suffix}").shape == (64, 96, 3)


def test_yolo_reads_class_names_file_and_rejects_conflict(tmp_path):
    write_files(tmp_path, {"a.jpg": None, "a.txt": YOLO_LABELS, "class_names.txt": "car\nbus"})
    assert get_boxes_by_image(load_dataset(tmp_path, "train")) == EXPECTED_BOXES
    write_file(tmp_path / "coco.names", "person\nbicycle")
    with pytest.raises(InputError, match=r"class_names\.txt and coco\.names"):
        load_dataset(tmp_path, "train")


def test_resolves_paths_from_parent_of_annotation_directory(tmp_path):
    files = {"meta/boxes.json": make_coco_document([Scene()], "raw/may/"), "raw/may/a.jpg": None}
    assert (
        get_boxes_by_image(load_dataset(write_files(tmp_path, files) / "meta/boxes.json", "train"))
        == EXPECTED_BOXES
    )


@pytest.mark.parametrize(
    ("format", "key"), [("coco", "annotations"), ("bdd100k", "labels"), ("bdd100k", "box2d")]
)
def test_optional_keys_are_case_insensitive(format, key, tmp_path):
    (path,) = write_dataset(format, tmp_path)
    write_file(path, path.read_text().replace(f'"{key}"', f'"{key.title()}"'))
    assert get_boxes_by_image(load_dataset(tmp_path, "train")) == EXPECTED_BOXES


def test_reads_camel_case_crowd_key_and_prefers_exact_id_key(tmp_path):
    document = make_coco_document([Scene()])
    document["images"][0]["ID"] = "shot 7"
    text = json.dumps(document).replace('"iscrowd": 0', '"isCrowd": 1', 1)
    dataset = load_dataset(write_files(tmp_path, {"a.jpg": None, "c.json": text}), "train")
    assert (dataset.crowd.tolist(), dataset.image_ids.tolist()) == ([True, False], ["1"])


def test_bdd_with_one_file_per_image(tmp_path):
    for split, name, weather in (("train", "a", "rainy"), ("val", "b", "clear")):
        objects = [*make_bdd_frame(Scene())["labels"], {"category": "lane/road curb", "poly2d": []}]
        document = {"name": name, "frames": [{"timestamp": 10000, "objects": objects}]}
        document["attributes"] = {"weather": weather, "timeofday": "night"}
        write_file(tmp_path / f"labels/100k/{split}/{name}.json", document)
        write_file(tmp_path / f"images/100k/{split}/{name}.jpg")
    splits = {name: get_boxes_by_image(split) for name, split in load_splits(tmp_path).items()}
    assert splits == {"train": EXPECTED_BOXES, "val": {"b.jpg": [CAR, BUS]}}
    assert (
        get_boxes_by_image(load_dataset(tmp_path, "train", ReadOptions(weather=["rainy"])))
        == EXPECTED_BOXES
    )


def test_voc_object_with_two_boxes(tmp_path):
    second_bndbox = "<bndbox><xmin>51</xmin><ymin>31</ymin><xmax>90</xmax><ymax>58</ymax></bndbox>"
    text = make_voc_text(Scene(boxes=[CAR])).replace("</object>", second_bndbox + "</object>")
    dataset = load_dataset(write_files(tmp_path, {"a.jpg": None, "a.xml": text}), "train")
    assert get_boxes_by_image(dataset) == {"a.jpg": [CAR, ("car", *BUS[1:])]}


CSV_LAYOUTS = {
    "image-column-name": "Name,Class,xmin,ymin,xmax,ymax\n" + CSV_ROWS,
    "image-column-photo": "Photo,Name,xmin,ymin,xmax,ymax\n" + CSV_ROWS,
    "width-and-height-of-box": "image,class,x1,y1,x2,y2,width,height\n"
    "a.jpg,car,8,10,40,30,32,20\na.jpg,bus,50,30,90,58,40,28",
    "percent": "image,class,x (%),y (%),width (%),height (%)\n"
    "a.jpg,car,8.3333,15.625,33.3333,31.25\na.jpg,bus,52.0833,46.875,41.6667,43.75",
}


@pytest.mark.parametrize("table", CSV_LAYOUTS)
def test_csv_headers(table, tmp_path):
    write_files(tmp_path, {"a.jpg": None, "t.csv": CSV_LAYOUTS[table]})
    assert get_boxes_by_image(load_dataset(tmp_path, "train")) == EXPECTED_BOXES


def test_headerless_csv_keeps_leading_rows(tmp_path):
    rows = "b.jpg,,,,,\na.jpg,8,10,40,30,car\na.jpg,50,30,90,58,bus"
    write_files(tmp_path, {"a.jpg": None, "b.jpg": None, "t.csv": rows})
    assert get_boxes_by_image(load_dataset(tmp_path, "train")) == EXPECTED_BOXES | {"b.jpg": []}


def test_csv_quadrilateral_becomes_enclosing_box(tmp_path):
    rows = "image,class,x1,y1,x2,y2,x3,y3,x4,y4\na.jpg,car,8,20,24,30,40,20,24,10"
    write_files(tmp_path, {"a.jpg": None, "t.csv": rows})
    assert get_boxes_by_image(load_dataset(tmp_path, "train")) == {"a.jpg": [CAR]}


def test_reads_tsv_with_txt_suffix(tmp_path):
    rows = ("image,class,x1,y1,x2,y2\n" + CSV_ROWS).replace(",", "\t")
    write_files(tmp_path, {"a.jpg": None, "export.txt": rows})
    assert get_boxes_by_image(load_dataset(tmp_path, "train")) == EXPECTED_BOXES


def test_rejects_boxes_in_unknown_text_format(tmp_path):
    write_files(tmp_path, {"a.jpg": None, "_annotations.txt": "a.jpg 8,10,40,30,0 50,30,90,58,1"})
    with pytest.raises(InputError, match=r"_annotations\.txt is not in a known"):
        load_splits(tmp_path)


def test_warns_of_unrecognized_split_file(tmp_path, caplog):
    files = {"a.jpg": None, "train.csv": "image,class,x1,y1,x2,y2\n" + CSV_ROWS}
    load_splits(write_files(tmp_path, files | {"val.csv": "Bild,Art,l,o,r,u\n" + CSV_ROWS}))
    assert "val.csv" in caplog.text


@pytest.mark.parametrize("layout", ["videos", "directory-per-image"])
def test_image_lookup_has_linear_complexity(layout, tmp_path, monkeypatch):
    if layout == "videos":
        files = [f"images/v{video}/{frame}.jpg" for video in range(100) for frame in range(3)]
        names = [f"D:/set/{file}" for file in files]
    else:
        files = [f"images/{image}.jpg" for image in range(300)]
        names = [f"https://x.org/{image}/{image}.jpg" for image in range(300)]
    write_files(tmp_path, dict.fromkeys(files, b""))
    calls, get_stem = [], image_locator.get_stem
    monkeypatch.setattr(
        image_locator, "get_stem", lambda name: calls.append(name) or get_stem(name)
    )
    tree = FileTree(tmp_path)
    image_paths = image_locator.ImageLocator(tree).find_images(names, tree.root)
    assert [*map(tree.get_relative_path, image_paths)] == files
    assert len(calls) < 10 * len(files)
