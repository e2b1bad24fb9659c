"""Behaviour that is specific to a single annotation format."""

import base64
import io

import numpy as np
import pytest
from annotation_writers import (
    BUS,
    CAR,
    Scene,
    get_boxes_by_image,
    load_splits,
    make_bdd_frame,
    make_coco_document,
    make_kitti_text,
    make_labelme_document,
    make_scene_image,
    make_voc_text,
    make_yolo_text,
    write_cityscapes,
    write_dataset,
    write_file,
    write_files,
)
from PIL import Image
from pycocotools import mask as coco_mask

from divalign_cli.datasets import ReadOptions, list_split_names, load_dataset
from divalign_cli.errors import InputError

EXPECTED_BOXES = {"a.jpg": [CAR, BUS]}
YOLO_LABELS = make_yolo_text(Scene())


def compute_mask_box(dataset, row):
    x, y, width, height = coco_mask.toBbox(dataset.get_mask_rle(row)).tolist()
    return x, y, x + width, y + height


YOLO_LAYOUTS = {
    "roboflow": {
        "data.yaml": "train: ../train/images\ntest: ../test/images\nnc: 2\nnames: [car, bus]",
        "train/images/a.jpg": None,
        "train/labels/a.txt": YOLO_LABELS,
    },
    "paths-from-another-machine": {
        "set.yml": "path: D:\\sets\\x\ntrain: Images\\Train\nnames:\n  1: bus\n  0: car",
        "images/train/a.jpg": None,
        "labels/train/a.txt": YOLO_LABELS,
    },
    "list-of-images": {
        "data.yaml": "train: train.txt\nnames: [car, bus]",
        "train.txt": "./images/a.jpg",
        "images/a.jpg": None,
        "images/unlisted.jpg": None,
        "labels/a.txt": YOLO_LABELS,
    },
    "darknet": {
        "obj.data": "classes = 2\ntrain = data/train.txt\nnames = data/obj.names",
        "obj.names": "car\nbus\n",
        "train.txt": "data/obj/a.jpg",
        "obj/a.jpg": None,
        "obj/a.txt": YOLO_LABELS,
    },
    "label-studio": {
        "notes.json": {"categories": [{"id": 0, "name": "car"}, {"id": 1, "name": "bus"}]},
        "images/a.jpg": None,
        "labels/a.txt": YOLO_LABELS,
    },
    "labelimg": {
        "classes.txt": "car\nbus",
        "a.jpg": None,
        "a.txt": YOLO_LABELS,
        "README.txt": "Hello",
    },
    "keypoints": {
        "data.yaml": "train: images\nkpt_shape: [1, 2]\nnames: [car, bus]",
        "images/a.jpg": None,
        "labels/a.txt": YOLO_LABELS.replace("\n", " 0.9 0.9\n"),
    },
}


@pytest.mark.parametrize("layout", YOLO_LAYOUTS)
def test_yolo_layouts(layout, tmp_path):
    assert (
        get_boxes_by_image(load_dataset(write_files(tmp_path, YOLO_LAYOUTS[layout]), "train"))
        == EXPECTED_BOXES
    )


def test_yolo_split_reads_class_names_from_parent_directory(tmp_path):
    write_files(tmp_path, YOLO_LAYOUTS["roboflow"])
    for source in ("train", "train/images"):
        assert get_boxes_by_image(load_dataset(tmp_path / source, "train")) == EXPECTED_BOXES


def test_yolo_class_names_are_parsed_as_strings(tmp_path):
    write_files(
        tmp_path, YOLO_LAYOUTS["roboflow"] | {"data.yaml": "train: train\nnames: [no, 010]"}
    )
    assert load_dataset(tmp_path, "train").classes == ("no", "010")


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"train/labels/a.txt": "2 .5 .5 .1 .1"}, "class 2 has no name"),
        ({"train/labels/a.txt": "0 .5 .5 .1 .1 .9"}, "5 numbers follow the class"),
        ({"train/labels/b.txt": YOLO_LABELS}, r"b\.jpg: the image is missing"),
        ({"data.yaml": "train: train/images\nnc: 3\nnames: [car, bus]"}, '"nc" is 3'),
        ({"data.yaml": "train: nowhere\nnames: [car, bus]"}, "found nothing at"),
        ({"other.yaml": "train: train\nnames: [bus, car]"}, "several YOLO datasets"),
    ],
    ids=["class", "score", "orphan", "count", "path", "two-yamls"],
)
def test_rejects_invalid_yolo_dataset(change, message, tmp_path):
    with pytest.raises(InputError, match=message):
        load_dataset(write_files(tmp_path, YOLO_LAYOUTS["roboflow"] | change), "train")


def test_yolo_polygons_become_masks_in_pixels(tmp_path):
    write_file(write_dataset("yolo", tmp_path)[0], "0 .25 .25 .75 .25 .75 .5 .25 .5\n1 .5 .5 .2 .2")
    dataset = load_dataset(tmp_path, "train")
    assert compute_mask_box(dataset, 0) == tuple(dataset.boxes_xyxy[0]) == (24, 16, 72, 32)
    assert dataset.get_mask_rle(1) is None


def test_voc_uses_image_sets_and_ignores_part_elements(tmp_path):
    part = "<part><name>wheel</name><bndbox><xmin>1</xmin></bndbox></part>"
    write_dataset("voc", tmp_path, [Scene(name) for name in ("a.jpg", "b.jpg", "extra.jpg")])
    write_file(
        tmp_path / "Annotations/a.xml", make_voc_text(Scene()).replace("<name>", part + "<name>")
    )
    image_sets = {"train.txt": "a\n", "val.txt": "b.jpg\n", "car_train.txt": "a  1\nb -1\n"}
    write_files(tmp_path / "ImageSets/Main", image_sets)
    splits = {name: get_boxes_by_image(split) for name, split in load_splits(tmp_path).items()}
    assert splits == {"train": EXPECTED_BOXES, "val": {"b.jpg": [CAR, BUS]}}
    write_file(tmp_path / "ImageSets/Main/val.txt", "b\nlost\n")
    with pytest.raises(InputError, match=r"lost\.xml"):
        load_splits(tmp_path)


def test_voc_splits_with_shared_image_directory_stay_disjoint(tmp_path):
    files = {"images/a.jpg": None, "images/b.jpg": None, "masks/a.png": make_scene_image()}
    files |= {"train/a.xml": make_voc_text(Scene()), "val/b.xml": make_voc_text(Scene("b.jpg"))}
    assert get_boxes_by_image(load_dataset(write_files(tmp_path, files), "train")) == EXPECTED_BOXES


def test_kitti_test_image_set_does_not_use_training_labels(tmp_path):
    files = {
        "training/label_2/000000.txt": make_kitti_text(Scene()),
        "training/image_2/000000.jpg": None,
    }
    files |= {"testing/image_2/000000.jpg": None, "training/calib/000000.txt": "P0: " + "1.0 " * 15}
    write_files(tmp_path, files | {"ImageSets/train.txt": "000000", "ImageSets/test.txt": "000000"})
    assert list_split_names(tmp_path) == ["train"]
    dataset = load_dataset(tmp_path, "train")
    assert (dataset.file_names.tolist(), dataset.image_ids.tolist()) == (
        ["training/image_2/000000.jpg"],
        ["0"],
    )


def test_cityscapes_boxes_enclose_visible_pixels(tmp_path):
    regions = {
        26000: (0, 0, 40, 30),
        28001: (30, 0, 96, 64),
        24: (2, 40, 12, 50),
        29000: (14, 40, 20, 50),
    }
    write_cityscapes(tmp_path, "train", 1, regions)
    dataset = load_dataset(tmp_path, "train")
    (boxes,) = get_boxes_by_image(dataset).values()
    assert boxes == [("person", 2, 40, 12, 50), ("car", 0, 0, 30, 30), ("bus", 30, 0, 96, 64)]
    assert dataset.crowd.tolist() == [True, False, False]
    assert [coco_mask.area(dataset.get_mask_rle(row)) for row in range(3)] == [100, 900, 66 * 64]


def test_bdd_selects_by_weather_and_time(tmp_path):
    conditions = {
        "a.jpg": ("rainy", "dawn/dusk"),
        "b.jpg": ("rainy", "night"),
        "c.jpg": ("clear", "dawn/dusk"),
    }
    write_dataset("bdd100k", tmp_path, [Scene(name) for name in conditions])
    frames = [
        make_bdd_frame(Scene(name), weather=weather, timeofday=time_of_day)
        for name, (weather, time_of_day) in conditions.items()
    ]
    frames[0]["labels"].append({"category": "lane", "poly2d": []})
    write_file(tmp_path / "frames.json", frames)
    options = ReadOptions(weather=["Rainy", "snowy"], time_of_day=["dusk"])
    assert get_boxes_by_image(load_dataset(tmp_path, "train", options)) == EXPECTED_BOXES
    with pytest.raises(InputError, match='Did you mean "rainy"'):
        load_dataset(tmp_path, "train", ReadOptions(weather=["rain"]))


def test_cvat_shapes_and_subsets(tmp_path, caplog):
    text = """<annotations><image name="a.jpg" width="96" height="64" subset="Validation">
      <box label="turned" xtl="20" ytl="20" xbr="60" ybr="30" rotation="90"/>
      <ellipse label="round" cx="50" cy="30" rx="20" ry="10"/>
      <polygon label="halves" points="0,0;10,0;10,10;0,10" group_id="1"/>
      <polygon label="halves" points="20,20;30,20;30,30;20,30" group_id="1"/>
      <mask label="painted" left="5" top="6" width="3" height="2" rle="1, 4, 1"/>
      <polyline label="lane" points="0,0;9,9"/>
    </image><image name="b.jpg" subset="Train"/></annotations>"""
    splits = load_splits(write_files(tmp_path, {"a.jpg": None, "b.jpg": None, "job.xml": text}))
    assert list(splits) == ["train", "val"]
    assert get_boxes_by_image(splits["val"])["a.jpg"] == [
        ("turned", 35, 5, 45, 45),
        ("round", 30, 20, 70, 40),
        ("halves", 0, 0, 30, 30),
        ("painted", 5, 6, 8, 8),
    ]
    assert coco_mask.area(splits["val"].get_mask_rle(2)) == 200
    expected_mask = np.zeros((64, 96), np.uint8, order="F")
    expected_mask[6:8, 5:8] = [[0, 1, 1], [1, 1, 0]]
    assert splits["val"].get_mask_rle(3) == coco_mask.encode(expected_mask)
    assert "1 polyline" in caplog.text


def test_cvat_tracks_become_frames(tmp_path):
    box = '<box frame="{}" outside="{}" xtl="8" ytl="10" xbr="40" ybr="30"/>'
    text = f"""<annotations><meta><task><size>3</size></task></meta>
      <track label="car">{box.format(0, 0)}{box.format(1, 1)}</track></annotations>"""
    frames = {f"images/frame_{index:06d}.PNG": make_scene_image() for index in range(3)}
    dataset = load_dataset(write_files(tmp_path, frames | {"annotations.xml": text}), "train")
    assert list(get_boxes_by_image(dataset).values()) == [[CAR], [], []]


def encode_png_base64(image):
    image.save(data := io.BytesIO(), "PNG")
    return base64.b64encode(data.getvalue()).decode()


def test_labelme_shapes_and_embedded_image(tmp_path):
    document = make_labelme_document(Scene("a.png", [("car", 40, 30, 8, 10)]))
    document["imageData"] = encode_png_base64(make_scene_image())
    patch = encode_png_base64(Image.new("L", (4, 2), 1))
    document["shapes"] += [
        {"label": "ball", "points": [[50, 30], [53, 34]], "shape_type": "circle"},
        {"label": "sign", "points": [[5, 6], [8, 7]], "shape_type": "mask", "mask": patch},
        {"label": "tip", "points": [[5, 6]], "shape_type": "point"},
    ]
    write_file(tmp_path / "set/a.json", document)
    dataset = load_dataset(tmp_path / "set", "train")
    assert get_boxes_by_image(dataset) == {
        "a.png": [CAR, ("ball", 45, 25, 55, 35), ("sign", 5, 6, 9, 8)]
    }
    assert compute_mask_box(dataset, 2) == (5, 6, 9, 8)
    assert [path.name for path in (tmp_path / "set").iterdir()] == ["a.json"]


CSV_LAYOUTS = {
    "spreadsheet": "Cars;;\n\nFile Name;Label;X Min;Y Min;X Max;Y Max\n;;px;px;px;px\n"
    "a.jpg;car;8,0;10,0;40,0;30,0\n;;;;;\na.jpg;bus;50;30;90;58\nTotal;;58;40;130;88",
    "tabs-and-sizes": "image\tx\ty\twidth\theight\tclass\n"
    "a.jpg\t8\t10\t32\t20\tcar\na.jpg\t50\t30\t40\t28\tbus",
    "centres": "img,label,cx,cy,w,h\na.jpg,car,24,20,32,20\nA.JPG,bus,70,44,40,28",
    "from-zero": "path,x0,y0,x1,y1,class\na.jpg,8,10,40,30,car\na.jpg,50,30,90,58,bus",
    "bbox": "image_id,width,height,bbox,class\n"
    'a,96,64,"[8, 10, 32, 20]",car\na,96,64,"[50, 30, 40, 28]",bus',
    "no-header": "a.jpg,8,10,40,30,car\na.jpg,50,30,90,58,bus",
}


@pytest.mark.parametrize("table", CSV_LAYOUTS)
def test_csv_layouts(table, tmp_path):
    write_files(tmp_path, {"a.jpg": None, "t.csv": CSV_LAYOUTS[table]})
    assert get_boxes_by_image(load_dataset(tmp_path, "train")) == EXPECTED_BOXES


def test_open_images_label_codes_normalized_boxes_and_crowds(tmp_path):
    rows = "ImageID,LabelName,XMin,XMax,YMin,YMax,IsGroupOf\na,/m/0k4j,0.25,0.5,0,0.75,1"
    files = {"validation/a.jpg": None, "validation-annotations-bbox.csv": rows}
    files |= {"class-descriptions.csv": "/m/0k4j,Car"}
    dataset = load_splits(write_files(tmp_path, files))["val"]
    assert (get_boxes_by_image(dataset), dataset.crowd.tolist()) == (
        {"a.jpg": [("Car", 24, 0, 48, 48)]},
        [True],
    )


def test_csv_split_column(tmp_path):
    rows = "image,label,x1,y1,x2,y2,Split\na.jpg,car,8,10,40,30,TRAIN\nb.jpg,bus,50,30,90,58,valid"
    splits = load_splits(write_files(tmp_path, {"a.jpg": None, "b.jpg": None, "t.csv": rows}))
    assert {name: get_boxes_by_image(dataset) for name, dataset in splits.items()} == {
        "train": {"a.jpg": [CAR]},
        "val": {"b.jpg": [BUS]},
    }


@pytest.mark.parametrize(
    ("row", "x2"),
    [
        ("8.5;10;1,234;30", 1234),
        ("8,5;10;1.234;30", 1234),
        ("8;10;1 234,5;30", 1234.5),
        ("8,5;10;40,125;30", 40.125),
    ],
)
def test_csv_distinguishes_thousands_and_decimal_separators(row, x2, tmp_path):
    path = write_file(tmp_path / "t.csv", f"image;class;x1;y1;x2;y2\na.jpg;car;{row}")
    assert load_dataset(path, "test", check_images=False).boxes_xyxy[0, 2] == x2


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("image;class;x1;y1;x2;y2\na.jpg;car;8;10;1,234;30", 'line 2: "1,234" could be 1234'),
        ("image,class,x1,y1,x2,y2\na.jpg,car,8,5,10,40,30", "line 2: 7 values for 6 columns"),
        ("image,Tier,x1,y1,x2,y2\na.jpg,car,8,10,40,30", 'no column is called "class".*Tier'),
        ('image,class,x1,y1,x2,y2\na.jpg,"car,8,10,40,30\na.jpg,car,8,10,40,30', "quote"),
    ],
    ids=["thousands", "bare-decimal-comma", "class-column", "open-quote"],
)
def test_rejects_ambiguous_csv_and_names_cause(text, message, tmp_path):
    with pytest.raises(InputError, match=message):
        load_dataset(write_files(tmp_path, {"a.jpg": None, "t.csv": text}), "train")


@pytest.mark.parametrize(
    ("key", "change", "message"),
    [
        ("annotations", {"category_id": 0}, "reference the category id 0"),
        ("annotations", {"image_id": 9}, "reference the image id 9"),
        ("annotations", {"bbox": [1, 2, 3]}, r"annotations\[0\].*four numbers"),
        ("categories", {"id": 2}, "category id 2 is used twice"),
    ],
    ids=["shifted-class", "unknown-image", "short-box", "repeated-id"],
)
def test_rejects_invalid_coco_file(key, change, message, tmp_path):
    document = make_coco_document([Scene()])
    document[key][0] |= change
    with pytest.raises(InputError, match=message):
        load_dataset(write_files(tmp_path, {"a.jpg": None, "c.json": document}), "train")


def test_coco_derives_box_from_mask_and_rejects_invalid_rle(tmp_path):
    document = make_coco_document([Scene()])
    document["annotations"][0] |= {"bbox": [], "segmentation": [[8, 10, 40, 10, 40, 30, 8, 30]]}
    document["annotations"][1] |= {"segmentation": {"size": [64, 96], "counts": [5, 10**9]}}
    dataset = load_dataset(write_files(tmp_path, {"a.jpg": None, "c.json": document}), "train")
    assert get_boxes_by_image(dataset) == EXPECTED_BOXES
    with pytest.raises(InputError, match=r"a mask on a\.jpg is damaged"):
        dataset.get_mask_rle(1)


@pytest.mark.parametrize(("key", "area"), [("isCrowd", "6"), ("iscrowd", "NaN")])
def test_coco_accepts_camel_case_optional_key_and_nan_area(key, area, tmp_path):
    row = f'{{"image_id": 1, "category_id": 1, "bbox": [0, 0, 2, 3], "{key}": 1, "area": {area}}}'
    images_and_categories = '"images": [{"id": 1}], "categories": [{"id": 1, "name": "car"}]'
    path = write_file(tmp_path / "a.json", f'{{{images_and_categories}, "annotations": [{row}]}}')
    dataset = load_dataset(path, "test", check_images=False)
    assert (dataset.crowd.tolist(), dataset.areas.tolist()) == ([True], [6])
