"""Write synthetic scenes in every annotation format, sharing no code with the readers."""

import csv
import json
from dataclasses import dataclass, field
from pathlib import Path
from xml.sax.saxutils import escape, quoteattr

import numpy as np
from PIL import Image

from divalign_cli.datasets import ReadOptions
from divalign_cli.datasets.load import discover_splits, load_dataset_splits

WIDTH, HEIGHT = 96, 64
CAR, BUS = ("car", 8, 10, 40, 30), ("bus", 50, 30, 90, 58)


@dataclass
class Scene:
    name: str = "a.jpg"
    boxes: list = field(default_factory=lambda: [CAR, BUS])  # class, x1, y1, x2, y2
    size_wh: tuple = (WIDTH, HEIGHT)


def make_scene_image(background_value=128):
    """Return an image of a red `CAR` and a blue `BUS` on a grey level of `background_value`."""
    pixels = np.full((HEIGHT, WIDTH, 3), background_value, np.uint8)
    pixels[10:30, 8:40] = (220, 30, 30)
    pixels[30:58, 50:90] = (30, 30, 220)
    return Image.fromarray(pixels)


def write_file(path, content=None):
    """Write `content` (text, bytes, an image or JSON); by default, an image unique to `path`."""
    path = Path(path)
    path.parent.mkdir(parents=True, exist_ok=True)
    if content is None:
        make_scene_image().save(path, comment=str(path).encode())
    elif isinstance(content, Image.Image):
        content.save(path)
    elif isinstance(content, bytes):
        path.write_bytes(content)
    else:
        text = content if isinstance(content, str) else json.dumps(content, indent=1)
        path.write_bytes(text.encode())
    return path


def list_classes(scenes):
    return list(dict.fromkeys(box[0] for scene in scenes for box in scene.boxes))


def make_coco_document(scenes, prefix=""):
    classes = list_classes(scenes)
    rows = [(image, box) for image, scene in enumerate(scenes, 1) for box in scene.boxes]
    return {
        "images": [
            {"id": id, "file_name": prefix + scene.name}
            | dict(zip(("width", "height"), scene.size_wh, strict=True))
            for id, scene in enumerate(scenes, 1)
        ],
        "annotations": [
            {"id": id, "image_id": image, "category_id": classes.index(name) + 1}
            | {"bbox": [x1, y1, x2 - x1, y2 - y1], "area": (x2 - x1) * (y2 - y1), "iscrowd": 0}
            for id, (image, (name, x1, y1, x2, y2)) in enumerate(rows, 1)
        ],
        "categories": [{"id": id, "name": name} for id, name in enumerate(classes, 1)],
    }


def make_voc_text(scene, difficult=()):
    objects = "".join(
        f"<object><name>{escape(name)}</name><difficult>{int(name in difficult)}</difficult>\n"
        f"<bndbox><xmin>{x1 + 1}</xmin><ymin>{y1 + 1}</ymin><xmax>{x2}</xmax><ymax>{y2}</ymax>"
        "</bndbox></object>\n"
        for name, x1, y1, x2, y2 in scene.boxes
    )
    size = "<size><width>{}</width><height>{}</height></size>".format(*scene.size_wh)
    return f"<annotation><filename>{escape(scene.name)}</filename>{size}\n{objects}</annotation>\n"


def make_yolo_text(scene, classes=("car", "bus")):
    width, height = scene.size_wh
    return "".join(
        f"{classes.index(name)} {(x1 + x2) / 2 / width} {(y1 + y2) / 2 / height} "
        f"{(x2 - x1) / width} {(y2 - y1) / height}\n"
        for name, x1, y1, x2, y2 in scene.boxes
    )


def make_kitti_text(scene):
    return "".join(
        f"{name} 0.00 0 -1.57 {x1} {y1} {x2} {y2} 1.5 1.6 3.9 0.4 1.4 69.4 -1.56\n"
        for name, x1, y1, x2, y2 in scene.boxes
    )


def make_labelme_document(scene):
    shapes = [
        {"label": name, "points": [[x1, y1], [x2, y2]], "shape_type": "rectangle"}
        for name, x1, y1, x2, y2 in scene.boxes
    ]
    width, height = scene.size_wh
    return {"shapes": shapes, "imagePath": scene.name, "imageWidth": width, "imageHeight": height}


def make_bdd_frame(scene, **attributes):
    labels = [
        {"category": name, "box2d": dict(zip(("x1", "y1", "x2", "y2"), corners, strict=True))}
        for name, *corners in scene.boxes
    ]
    return {"name": scene.name, "attributes": {"timeofday": "night"} | attributes, "labels": labels}


def _write_per_image_files(directory, scenes, suffix, make_content):
    return [
        write_file(directory / (Path(scene.name).stem + suffix), make_content(scene))
        for scene in scenes
    ]


def _write_yolo(directory, scenes):
    classes = list_classes(scenes)
    write_file(directory / "classes.txt", "".join(f"{name}\n" for name in classes))
    return _write_per_image_files(
        directory / "labels", scenes, ".txt", lambda scene: make_yolo_text(scene, classes)
    )


def _write_cvat(directory, scenes):
    images = "".join(
        f"<image name={quoteattr(scene.name)} "
        f'width="{scene.size_wh[0]}" height="{scene.size_wh[1]}">\n'
        + "".join(
            f'<box label={quoteattr(name)} xtl="{x1}" ytl="{y1}" xbr="{x2}" ybr="{y2}"/>\n'
            for name, x1, y1, x2, y2 in scene.boxes
        )
        + "</image>\n"
        for scene in scenes
    )
    return [write_file(directory / "annotations.xml", f"<annotations>\n{images}</annotations>\n")]


def _write_csv(directory, scenes):
    with (path := directory / "boxes.csv").open("w", newline="", encoding="utf-8") as file:
        writer = csv.writer(file, lineterminator="\n")
        writer.writerow(["filename", "width", "height", "class", "xmin", "ymin", "xmax", "ymax"])
        for scene in scenes:
            writer.writerows(
                [scene.name, *scene.size_wh, *box] for box in scene.boxes or [[""] * 5]
            )
    return [path]


def make_label_studio_result(name, x1, y1, x2, y2, size_wh=(WIDTH, HEIGHT), **extra_values):
    width, height = size_wh
    value = {"x": x1 / width, "y": y1 / height, "width": (x2 - x1) / width}
    value = {
        key: 100 * fraction for key, fraction in (value | {"height": (y2 - y1) / height}).items()
    }
    sizes = {"original_width": width, "original_height": height}
    return sizes | {
        "type": "rectanglelabels",
        "value": value | {"rectanglelabels": [name]} | extra_values,
    }


def make_label_studio_task(scene):
    results = [make_label_studio_result(*box, scene.size_wh) for box in scene.boxes]
    return {"annotations": [{"result": results}], "data": {"image": scene.name}}


def make_via_image(scene):
    regions = [
        {
            "shape_attributes": {"name": "rect", "x": x, "y": y, "width": x2 - x, "height": y2 - y},
            "region_attributes": {"vehicle": name},
        }
        for name, x, y, x2, y2 in scene.boxes
    ]
    return {"filename": scene.name, "size": 900, "regions": regions, "file_attributes": {}}


def make_createml_image(scene):
    annotations = [
        {
            "label": name,
            "coordinates": {"x": (x1 + x2) / 2, "y": (y1 + y2) / 2}
            | {"width": x2 - x1, "height": y2 - y1},
        }
        for name, x1, y1, x2, y2 in scene.boxes
    ]
    return {"image": scene.name, "annotations": annotations}


def _write_imagefolder(directory, scenes):
    lines = []
    for scene in scenes:
        boxes = [[x1, y1, x2 - x1, y2 - y1] for _, x1, y1, x2, y2 in scene.boxes]
        objects = {"bbox": boxes, "category": [box[0] for box in scene.boxes]}
        lines.append(json.dumps({"file_name": scene.name, "objects": objects}) + "\n")
    return [write_file(directory / "metadata.jsonl", "".join(lines))]


def make_dota_text(scene):
    return "".join(
        f"{x1} {y1} {x2} {y1} {x2} {y2} {x1} {y2} {name} 0\n"
        for name, x1, y1, x2, y2 in scene.boxes
    )


VISDRONE_CLASSES = {"pedestrian": 1, "car": 4, "bus": 9, "motor": 10}


def make_visdrone_text(scene):
    return "".join(
        f"{x1},{y1},{x2 - x1},{y2 - y1},1,{VISDRONE_CLASSES[name]},0,1\n"
        for name, x1, y1, x2, y2 in scene.boxes
    )


WRITERS = {
    "coco": lambda directory, scenes: [
        write_file(directory / "boxes.json", make_coco_document(scenes, "images/"))
    ],
    "voc": lambda directory, scenes: _write_per_image_files(
        directory / "Annotations", scenes, ".xml", make_voc_text
    ),
    "yolo": _write_yolo,
    "kitti": lambda directory, scenes: _write_per_image_files(
        directory / "label_2", scenes, ".txt", make_kitti_text
    ),
    "bdd100k": lambda directory, scenes: [
        write_file(directory / "frames.json", [*map(make_bdd_frame, scenes)])
    ],
    "cvat": _write_cvat,
    "labelme": lambda directory, scenes: _write_per_image_files(
        directory / "images", scenes, ".json", make_labelme_document
    ),
    "csv": _write_csv,
    "label-studio": lambda directory, scenes: [
        write_file(directory / "p.json", [*map(make_label_studio_task, scenes)])
    ],
    "via": lambda directory, scenes: [
        write_file(
            directory / "via.json", {f"{scene.name}900": make_via_image(scene) for scene in scenes}
        )
    ],
    "createml": lambda directory, scenes: [
        write_file(directory / "ml.json", [*map(make_createml_image, scenes)])
    ],
    "imagefolder": _write_imagefolder,
    "visdrone": lambda directory, scenes: _write_per_image_files(
        directory / "annotations", scenes, ".txt", make_visdrone_text
    ),
    "dota": lambda directory, scenes: _write_per_image_files(
        directory / "labelTxt", scenes, ".txt", make_dota_text
    ),
}


def write_dataset(format, directory, scenes=None):
    """Write images to `directory/images` and labels in `format`; return the label file paths."""
    scenes = scenes or [Scene()]
    for scene in scenes:
        write_file(directory / "images" / scene.name)
    return WRITERS[format](directory, scenes)


def write_cityscapes(root, split, frame_index, regions):
    """Write one frame; `regions` maps instance ids to xyxy boxes, later boxes occluding earlier."""
    instance_map = np.full((HEIGHT, WIDTH), 7, np.uint16)  # road
    for instance_id, (x1, y1, x2, y2) in regions.items():
        instance_map[y1:y2, x1:x2] = instance_id
    name = f"{split}/ulm/ulm_{frame_index:06d}_000019"
    write_file(root / f"gtFine/{name}_gtFine_instanceIds.png", Image.fromarray(instance_map))
    write_file(root / f"leftImg8bit/{name}_leftImg8bit.png", make_scene_image(frame_index))
    return name


def get_boxes_by_image(dataset, digits=2):
    """Map each image's file name to its boxes, in the format of `Scene.boxes`."""
    return {
        dataset.get_image_path(index).name: [
            (dataset.classes[label], *corners)
            for label, corners in zip(
                dataset.labels[dataset.get_box_slice(index)],
                dataset.boxes_xyxy[dataset.get_box_slice(index)].round(digits).tolist(),
                strict=True,
            )
        ]
        for index in range(len(dataset))
    }


def write_files(root, files):
    for name, content in files.items():
        write_file(root / name, content)
    return root


def load_splits(source, options=None):
    """Load every split of `source`, as `prepare-data` does."""
    options = options or ReadOptions()
    return load_dataset_splits(source, discover_splits(source, options)[1], options)
