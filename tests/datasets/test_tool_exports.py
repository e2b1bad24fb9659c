"""Format variants written by annotation tools and public datasets."""

import csv
import io
import json

import pytest
from annotation_writers import (
    BUS,
    CAR,
    WRITERS,
    Scene,
    get_boxes_by_image,
    load_splits,
    make_coco_document,
    make_createml_image,
    make_dota_text,
    make_label_studio_result,
    make_label_studio_task,
    make_scene_image,
    make_via_image,
    make_voc_text,
    make_yolo_text,
    write_dataset,
    write_file,
    write_files,
)

from divalign_cli.datasets import ReadOptions, load_dataset, parsing
from divalign_cli.errors import InputError

EXPECTED_BOXES = {"a.jpg": [CAR, BUS]}
YOLO_LABELS = make_yolo_text(Scene())
LABEL_STUDIO_RESULTS = [make_label_studio_result(*CAR), make_label_studio_result(*BUS)]
VIA_IMAGE = make_via_image(Scene())


def write_and_load_boxes(tmp_path, files, options=None):
    write_files(tmp_path, {"a.jpg": None} | files)
    return get_boxes_by_image(load_dataset(tmp_path, "train", options or ReadOptions()))


def make_task(*annotations, **extra_fields):
    return {"data": {"photo": "/data/upload/3/a.jpg"}, "annotations": annotations} | extra_fields


def split_shape_and_label(result, region_id):
    """Split `result` in two, as <Rectangle> with <Labels> saves it: without and with the class."""
    value = dict(result["value"])
    names = value.pop("rectanglelabels")
    return [
        result | {"id": region_id, "value": variant}
        for variant in (value, value | {"labels": names})
    ]


def make_via_csv():
    writer = csv.writer(text := io.StringIO())
    writer.writerow(["#filename", "file_size", "region_shape_attributes", "region_attributes"])
    writer.writerows(
        ["a.jpg", 9, *map(json.dumps, region.values())] for region in VIA_IMAGE["regions"]
    )
    return text.getvalue()


def make_via_files_with_attributes(make_attributes):
    regions = [
        region | {"region_attributes": make_attributes(region["region_attributes"]["vehicle"])}
        for region in VIA_IMAGE["regions"]
    ]
    return {"via.json": {"a": VIA_IMAGE | {"regions": regions}}}


def make_jsonl_files(objects):
    return {"metadata.jsonl": json.dumps({"file_name": "a.jpg", "objects": objects})}


BOXES_XYWH = [[8, 10, 32, 20], [50, 30, 40, 28]]
JSONL_WITH_CLASS_IDS = make_jsonl_files({"bbox": BOXES_XYWH, "categories": [1, 0]})
DATASET_CARD = """---
dataset_info:
  features:
  - name: weather
    dtype: {class_label: {names: [sun, rain]}}
  - name: objects
    sequence:
    - name: category
      dtype: {class_label: {names: {'0': bus, '1': car}}}
---
# Vehicles"""
EQUIVALENT_EXPORTS = {
    "studio-cancelled-and-predicted": {
        "p.json": [
            make_task(
                {"result": LABEL_STUDIO_RESULTS},
                {"result": [], "was_cancelled": True},
                predictions=[{"result": LABEL_STUDIO_RESULTS[:1]}],
            )
        ]
    },
    "studio-latest-annotation": {
        "p.json": [
            make_task(
                {"result": LABEL_STUDIO_RESULTS, "updated_at": "2024-05-02"},
                {"result": LABEL_STUDIO_RESULTS[:1], "updated_at": "2024-05-01"},
            )
        ]
    },
    "studio-unlabelled-task": {
        "b.jpg": None,
        "p.json": [
            {"data": {"image": "b.jpg"}, "annotations": []},
            make_task({"result": LABEL_STUDIO_RESULTS}),
        ],
    },
    "studio-only-predictions": {
        "p.json": [make_task(predictions=[{"result": LABEL_STUDIO_RESULTS}])]
    },
    "studio-separate-labels": {
        "p.json": [
            make_task(
                {
                    "result": [
                        *split_shape_and_label(LABEL_STUDIO_RESULTS[0], "x"),
                        *split_shape_and_label(LABEL_STUDIO_RESULTS[1], "y"),
                        {"value": {"choices": ["sunny"]}},
                        {"type": "relation", "from_id": "x", "to_id": "y"},
                    ]
                }
            )
        ]
    },
    "studio-min": {
        "p.json": [
            {
                "image": "/data/local-files/?d=set%5Ca.jpg",
                "box": [result["value"] for result in LABEL_STUDIO_RESULTS],
            }
        ]
    },
    "via-1": {"via.json": {"a": VIA_IMAGE | {"regions": dict(enumerate(VIA_IMAGE["regions"]))}}},
    "via-project": {"via.json": {"_via_settings": {}, "_via_img_metadata": {"a": VIA_IMAGE}}},
    "via-csv": {"via.csv": make_via_csv()},
    "via-checkboxes": make_via_files_with_attributes(
        lambda name: {"vehicle": {name: True, "van": False}}
    ),
    "via-several-attributes": make_via_files_with_attributes(
        lambda name: {"name": "Herbie", "Type": name}
    ),
    "createml-per-image": {"a.json": [make_createml_image(Scene("old name.jpg"))]},
    "imagefolder-card": JSONL_WITH_CLASS_IDS | {"README.md": DATASET_CARD},
    "imagefolder-class-list": JSONL_WITH_CLASS_IDS | {"classes.txt": "bus\ncar"},
    "imagefolder-list-of-objects": make_jsonl_files(
        [{"bbox": box, "label": name} for box, name in zip(BOXES_XYWH, ("car", "bus"), strict=True)]
    ),
    "dota-header": {"labelTxt/a.txt": "imagesource:GF\ngsd:0.5\n" + make_dota_text(Scene())},
    "dota-from-roboflow": {
        "data.yaml": "train: .\nnames: [bus, car]",
        "labelTxt/a.txt": make_dota_text(Scene()),
    },
    "csv-numbers-and-names": {
        "t.csv": "image,class,name,x1,y1,x2,y2\na.jpg,2,car,8,10,40,30\na.jpg,5,bus,50,30,90,58"
    },
    "csv-makesense": {"t.csv": "car,8,10,32,20,a.jpg,96,64\nbus,50,30,40,28,a.jpg,96,64"},
    "csv-trailing-comma": {"t.csv": "car,8,10,32,20,a.jpg,96,64,\nbus,50,30,40,28,a.jpg,96,64,"},
    "csv-tensorflow": {"t.csv": "a.jpg,96,64,car,8,10,40,30\na.jpg,96,64,bus,50,30,90,58"},
    "csv-automl": {
        "t.csv": "TRAIN,gs://b/a.jpg,car,.08333,.15625,,,.41667,.46875,,\n"
        "TRAIN,gs://b/a.jpg,bus,.52083,.46875,,,.9375,.90625,,"
    },
    "yolo-yaml-lists-images": {
        "data.yaml": "train: [a.jpg]\nnames: [car, bus]",
        "a.txt": YOLO_LABELS,
    },
    "yolo-uploaded": {"classes.txt": "car\nbus", "labels/0a1b2c3d-a.txt": YOLO_LABELS},
    "yolo-yaml-uploaded": {
        "data.yaml": "train: .\nnames: [car, bus]",
        "0a1b2c3d__a.txt": YOLO_LABELS,
    },
}


@pytest.mark.parametrize("case", EQUIVALENT_EXPORTS)
def test_equivalent_exports_load_same_boxes(case, tmp_path):
    assert write_and_load_boxes(tmp_path, EQUIVALENT_EXPORTS[case]) == EXPECTED_BOXES


def make_cvat_coco_document(**overrides):
    document = make_coco_document([Scene(boxes=[("car", 14, 4, 34, 36)])])
    document["annotations"][0] |= overrides
    return document


def make_via_files_with_shape(**shape):
    region = {"shape_attributes": shape, "region_attributes": {"class": "car"}}
    return {"via.json": {"a": VIA_IMAGE | {"regions": [region]}}}


def make_label_studio_files(**value):
    return {"p.json": [make_task({"result": [LABEL_STUDIO_RESULTS[0] | {"value": value}]})]}


ROTATION_ATTRIBUTE_XML = (
    "<attributes><attribute><name>rotation</name><value>90.0</value></attribute></attributes>"
)
ROTATED_SHAPE_EXPORTS = {
    "cvat-coco": {
        "c.json": make_cvat_coco_document(attributes={"occluded": False, "rotation": 270.0})
    },
    "cvat-voc": {
        "a.xml": make_voc_text(Scene(boxes=[("car", 14, 4, 34, 36)])).replace(
            "</object>", ROTATION_ATTRIBUTE_XML + "</object>"
        )
    },
    "rolabelimg": {
        "a.xml": "<annotation><object><name>car</name><robndbox><cx>24</cx><cy>20</cy><w>20</w>"
        "<h>32</h><angle>1.570796</angle></robndbox></object></annotation>"
    },
    "studio-rotated-about-corner": {
        "p.json": [
            make_task({"result": [make_label_studio_result("car", 40, 10, 60, 42, rotation=90)]})
        ]
    },
    "studio-ellipse": make_label_studio_files(
        x=25, y=31.25, radiusX=1000 / 96, radiusY=25, rotation=90, ellipselabels=["car"]
    ),
    "studio-polygon": make_label_studio_files(
        points=[[800 / 96, 15.625], [4000 / 96, 20], [20, 46.875]], polygonlabels=["car"]
    ),
    "via-ellipse": make_via_files_with_shape(
        name="ellipse", cx=24, cy=20, rx=10, ry=16, theta=1.570796
    ),
    "via-polygon": make_via_files_with_shape(
        name="polygon", all_points_x=[8, 40, 20], all_points_y=[20, 10, 30]
    ),
    "dota": {"labelTxt/a.txt": "8 20 24 10 40 20 24 30 car"},
}


@pytest.mark.parametrize("case", ROTATED_SHAPE_EXPORTS)
def test_rotated_shape_becomes_enclosing_box(case, tmp_path):
    assert write_and_load_boxes(tmp_path, ROTATED_SHAPE_EXPORTS[case]) == {"a.jpg": [CAR]}


@pytest.mark.parametrize("format", ["coco", "label-studio", "csv"])
def test_upload_names_resolve_to_original_files(format, tmp_path):
    write_file(tmp_path / "images/my car (1).jpg")
    WRITERS[format](tmp_path, [Scene("/data/upload/4/1a2b3c4d-my_car_1.jpg")])
    assert get_boxes_by_image(load_dataset(tmp_path, "train")) == {"my car (1).jpg": [CAR, BUS]}
    WRITERS[format](tmp_path, [Scene("20240131-my_car_1.jpg")])
    with pytest.raises(InputError, match="the image is missing"):
        load_dataset(tmp_path, "train")


def test_clears_crowd_on_cvat_masks_and_warns_of_other_crowds(tmp_path, caplog):
    mask = {"iscrowd": 1, "segmentation": {"size": [64, 96], "counts": [900, 30, 5214]}}
    write_files(
        tmp_path,
        {"a.jpg": None, "c.json": make_cvat_coco_document(**mask, attributes={"occluded": False})},
    )
    assert not load_dataset(tmp_path, "train").ignored.any()
    write_file(tmp_path / "c.json", make_cvat_coco_document(**mask))
    assert load_dataset(tmp_path, "train").crowd.all()
    assert (
        'leaves no training boxes of car. If they are single objects, set "iscrowd"' in caplog.text
    )


def test_empty_category_is_background_only_without_box(tmp_path):
    document = make_coco_document([Scene(), Scene("b.jpg", [("empty", 1, 2, 9, 9)])])
    assert write_and_load_boxes(tmp_path, {"b.jpg": None, "c.json": document})["b.jpg"] == [
        ("empty", 1, 2, 9, 9)
    ]
    del document["annotations"][2]["bbox"]
    assert write_and_load_boxes(tmp_path, {"c.json": document}) == EXPECTED_BOXES | {"b.jpg": []}
    assert load_dataset(tmp_path, "train").classes == ("car", "bus")


@pytest.mark.parametrize("format", WRITERS)
def test_duplicate_boxes_are_logged_and_dropped_except_in_coco(format, tmp_path, caplog):
    boxes = [CAR, BUS, ("bus", *CAR[1:]), CAR]
    write_dataset(format, tmp_path, [Scene(boxes=boxes), Scene("b.jpg")])
    expected = {"a.jpg": boxes if format == "coco" else boxes[:3], "b.jpg": [CAR, BUS]}
    assert get_boxes_by_image(load_dataset(tmp_path, "train")) == expected
    assert "1 box" in caplog.text
    assert "(first: images/a.jpg)" in caplog.text


def test_csv_keeps_class_ids_without_class_name_column(tmp_path):
    rows = "image,class,type,x1,y1,x2,y2\na.jpg,2,rect,8,10,40,30\na.jpg,5,rect,50,30,90,58"
    assert [box[0] for box in write_and_load_boxes(tmp_path, {"t.csv": rows})["a.jpg"]] == [
        "2",
        "5",
    ]


@pytest.mark.parametrize("encoding", ["GB2312", "Shift_JIS", "Big5", "EUC-KR", "UTF-16"])
def test_xml_uses_declared_encoding(encoding, tmp_path):
    scene = Scene(boxes=[("人", *CAR[1:])])
    text = f"<?xml version='1.0' encoding='{encoding}'?>{make_voc_text(scene)}"
    assert write_and_load_boxes(tmp_path, {"a.xml": text.encode(encoding)}) == {
        "a.jpg": scene.boxes
    }


@pytest.mark.parametrize(
    ("extra_fields", "cause"),
    [
        ((".15 .4 2 .35 .4 2", ".6 .85 2 0 0 0"), "kpt_shape"),
        ((".15 .4 1 .35 .4 1", ".6 .85 1 0 0 0"), "kpt_shape"),
        ((".15 .4 .35 .4", ".6 .85 0 0"), "kpt_shape"),
        ((".9 1", ".8 1"), "track id"),
        ((".9 17", ".8 18"), "track id"),
    ],
)
def test_rejects_yolo_box_with_keypoints_or_track_fields(extra_fields, cause, tmp_path):
    lines = "".join(
        f"{line} {fields}\n"
        for line, fields in zip(YOLO_LABELS.splitlines(), extra_fields, strict=True)
    )
    with pytest.raises(InputError, match=rf"a\.txt, line 1: .*{cause}"):
        write_and_load_boxes(tmp_path, {"a.txt": lines})


@pytest.mark.parametrize(
    "polygon", ["0 0 1 0 1 1 0 1", ".3 .3 .4 .32 .38 .42 .28 .4", ".2 .2 .4 .2 .3 .4"]
)
def test_accepts_valid_yolo_polygons(polygon, tmp_path):
    ((_, *box),) = write_and_load_boxes(tmp_path, {"a.txt": f"0 {polygon}"})["a.jpg"]
    assert box[2] == pytest.approx(96 * max(map(float, polygon.split()[::2])))


@pytest.mark.parametrize(
    "files",
    [
        {"gt/gt.txt": "1,1,8,10,32,20,1,1,1.0\n2,1,9,10,32,20,1,1,1.0", "gt/labels.txt": "car"},
        {"det/det.txt": "1,-1,8.5,10,32,20,0.9,-1,-1,-1"},
        {"gt_a.txt": "8,10,40,10,40,30,8,30"},
        {"a.txt": "108 110 140 130 1"},
    ],
    ids=["mot", "mot-detections", "quadrangles", "corners-then-class"],
)
def test_other_numeric_layouts_are_not_detected_as_yolo(files, tmp_path):
    with pytest.raises(
        InputError, match=r"\.txt has numeric rows in .* not supported"
    ) as error_info:
        write_and_load_boxes(tmp_path, files)
    assert "yolo" not in str(error_info.value).replace(str(tmp_path), "").lower()


@pytest.mark.parametrize("dataset_directory", ["cones", "datasets/cones"])
def test_yaml_path_resolves_from_working_directory(dataset_directory, tmp_path, monkeypatch):
    files = {
        f"{dataset_directory}/images/train/a.jpg": None,
        f"{dataset_directory}/labels/train/a.txt": YOLO_LABELS,
    }
    files |= {
        "cfg/train/notes.md": "",
        "cfg/set.yaml": "path: cones\ntrain: images/train\nnames: [car, bus]",
    }
    monkeypatch.chdir(write_files(tmp_path, files))
    assert get_boxes_by_image(load_dataset("cfg/set.yaml", "train")) == EXPECTED_BOXES


@pytest.mark.parametrize(
    ("files", "message"),
    [
        (
            {"a.txt": YOLO_LABELS, "train.txt": "a.jpg", "train1.txt": "a.jpg"},
            r"train\.txt and .*train1\.txt",
        ),
        ({"labels.tar.gz": b"\x1f\x8b"}, r"labels\.tar\.gz is an archive. Unpack"),
        (make_via_files_with_attributes(lambda name: {"a": name, "b": "red"}), "attributes a, b"),
        (make_label_studio_files(format="rle", rle=[0, 1], brushlabels=["car"]), "brush masks"),
        (JSONL_WITH_CLASS_IDS | {"classes.txt": "bus"}, "class 1 has no name"),
        (
            make_jsonl_files({"bbox": [CAR[1:], BUS[1:]], "category": ["car", "bus"]}),
            "looks like corners",
        ),
        (
            {"metadata.jsonl": JSONL_WITH_CLASS_IDS["metadata.jsonl"] + "\n\n{"},
            r"metadata\.jsonl, line 3",
        ),
    ],
    ids=["lists", "archive", "via", "brush", "unnamed", "corners", "truncated-line"],
)
def test_rejects_unreadable_export_and_names_cause(files, message, tmp_path):
    with pytest.raises(InputError, match=message):
        write_and_load_boxes(tmp_path, files)


@pytest.mark.parametrize("key", ["x", "y", "width", "height"])
def test_rejects_label_studio_box_with_missing_coordinate(key, tmp_path):
    incomplete_result = LABEL_STUDIO_RESULTS[0] | {
        "value": LABEL_STUDIO_RESULTS[0]["value"] | {key: None}
    }
    with pytest.raises(InputError, match=r'p\.json.*a number of "car" is missing'):
        write_and_load_boxes(
            tmp_path,
            {"p.json": [make_task({"result": [incomplete_result, LABEL_STUDIO_RESULTS[1]]})]},
        )


def test_converted_format_has_priority_over_native_export(tmp_path, caplog):
    files = {
        "c.json": make_coco_document([Scene()]),
        "p.json": [make_label_studio_task(Scene(boxes=[CAR]))],
    }
    assert write_and_load_boxes(tmp_path, files) == EXPECTED_BOXES
    assert "--format label-studio" in caplog.text
    assert write_and_load_boxes(tmp_path, {}, ReadOptions(format="label-studio")) == {
        "a.jpg": [CAR]
    }


@pytest.mark.parametrize("format", ["yolo", "voc", "kitti"])
def test_rejects_per_image_label_file_over_size_limit(format, tmp_path):
    (path,) = write_dataset(format, tmp_path)
    write_file(path, path.read_bytes() + b"\n" * parsing.MAX_LABEL_FILE_BYTES)
    with pytest.raises(InputError, match=rf"{path.name}: over the limit of 8 MiB"):
        load_splits(tmp_path)


@pytest.mark.parametrize("name", ["a.tiff", "a.gif", "a.png"])
def test_warns_of_multipage_images_on_cache_miss_and_hit(name, tmp_path, caplog):
    make_scene_image().save(tmp_path / name, save_all=True, append_images=[make_scene_image(0)])
    make_scene_image().save(
        tmp_path / "b.tiff", save_all=True, append_images=[make_scene_image().resize((6, 4))]
    )
    write_file(tmp_path / "a.txt", YOLO_LABELS)
    load_splits(tmp_path), load_splits(tmp_path)
    assert caplog.text.count(f"1 image with several pages or frames (first: {name})") == 2
