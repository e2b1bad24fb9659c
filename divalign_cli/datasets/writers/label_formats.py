"""Write a model's detections as pre-annotations, in the formats that labelling tools import."""

import shutil
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple
from urllib.parse import quote
from xml.etree.ElementTree import Element, SubElement, indent, tostring

import numpy as np

from divalign_cli.datasets.dataset import Dataset, compute_box_sizes_wh
from divalign_cli.datasets.file_tree import get_stem
from divalign_cli.datasets.generated import COCO_FILE_NAME, CVAT_COCO_FILE_NAME
from divalign_cli.datasets.writers.coco import write_coco
from divalign_cli.errors import InputError, format_suggestion
from divalign_cli.runtime.files import write_json, write_text


@dataclass(frozen=True)
class PredictedLabels:
    """Predicted boxes with their scores. `dataset.source` names the model that predicted them."""

    dataset: Dataset
    scores: np.ndarray  # (N,)

    @property
    def provenance_note(self) -> str:
        return f"Model-labelled by {self.dataset.source}. Correct these labels before using them."

    def iter_images(self) -> Iterator[tuple[str, int, int, range]]:
        """Yield the file name, width, height and box rows of each image."""
        dataset = self.dataset
        for index, (height, width) in enumerate(dataset.sizes_hw.tolist()):
            rows = dataset.get_box_slice(index)
            yield str(dataset.file_names[index]), width, height, range(rows.start, rows.stop)

    def to_normalized_xywh(self) -> np.ndarray:
        """Return the (N, 4) boxes as top-left x, y, width and height, divided by the image size."""
        boxes, sizes_hw = self.dataset.boxes_xyxy, self.dataset.sizes_hw
        image_sizes = np.tile(sizes_hw[self.dataset.image_indices, ::-1], 2)
        return np.hstack([boxes[:, :2], compute_box_sizes_wh(boxes)]) / image_sizes


def _write_yolo(labels: PredictedLabels, output_directory: Path) -> None:
    """Write Ultralytics' layout, without scores. Only `data.yaml` has the provenance note."""
    import yaml

    boxes = labels.to_normalized_xywh()
    boxes[:, :2] += boxes[:, 2:] / 2
    (label_directory := output_directory / "labels" / "train").mkdir(parents=True)
    for name, _, _, rows in labels.iter_images():
        lines = (
            "{} {:.6f} {:.6f} {:.6f} {:.6f}\n".format(labels.dataset.labels[row], *boxes[row])
            for row in rows
        )
        (label_directory / f"{get_stem(name)}.txt").write_text("".join(lines))
    # Ultralytics requires "val". `find_yolo_config` ignores a "val" that equals "train".
    splits = {"train": "images/train", "val": "images/train"}
    config = splits | {"names": dict(enumerate(labels.dataset.classes))}
    text = yaml.safe_dump(config, allow_unicode=True, sort_keys=False)
    notes = (
        labels.provenance_note,
        "val repeats train. Set it to held-out images before training with Ultralytics.",
        "Delete val before importing into CVAT, which reads each image once per split.",
    )
    write_text(output_directory / "data.yaml", "".join(f"# {note}\n" for note in notes) + text)


def _write_coco(labels: PredictedLabels, output_directory: Path) -> None:
    write_coco(
        labels.dataset,
        output_directory / COCO_FILE_NAME,
        image_root=labels.dataset.root,
        scores=labels.scores,
        description=labels.provenance_note,
    )
    (cvat_path := output_directory / CVAT_COCO_FILE_NAME).parent.mkdir()
    shutil.copyfile(output_directory / COCO_FILE_NAME, cvat_path)


def _write_cvat(labels: PredictedLabels, output_directory: Path) -> None:
    """Write "CVAT for images 1.1", in which `source="auto"` marks a model-generated shape."""
    dataset, root = labels.dataset, Element("annotations")
    SubElement(root, "version").text = "1.1"
    task = SubElement(SubElement(root, "meta"), "task")
    for tag, text in (("name", dataset.source), ("size", len(dataset)), ("mode", "annotation")):
        SubElement(task, tag).text = str(text)
    labels_element = SubElement(task, "labels")
    for name in dataset.classes:
        label = SubElement(labels_element, "label")
        for tag, text in (("name", name), ("type", "rectangle"), ("attributes", "")):
            SubElement(label, tag).text = text
    for index, (name, width, height, rows) in enumerate(labels.iter_images()):
        size = {"width": str(width), "height": str(height)}
        image = SubElement(root, "image", {"id": str(index), "name": name} | size)
        for row in rows:
            corners = (f"{value:.2f}" for value in dataset.boxes_xyxy[row])
            SubElement(
                image,
                "box",
                {"label": dataset.classes[dataset.labels[row]], "source": "auto", "occluded": "0"}
                | dict(zip(("xtl", "ytl", "xbr", "ybr"), corners, strict=True)),
            )
    write_text(
        output_directory / "annotations.xml",
        '<?xml version="1.0" encoding="utf-8"?>\n' + _serialize_xml(root),
    )


def _write_label_studio(labels: PredictedLabels, output_directory: Path) -> None:
    """Write tasks with `predictions`, and the labelling configuration that they refer to."""
    dataset, percent_xywh = labels.dataset, (100 * labels.to_normalized_xywh()).round(4).tolist()

    def build_result(row: int, width: int, height: int) -> dict[str, Any]:
        value = dict(zip(("x", "y", "width", "height"), percent_xywh[row], strict=True))
        names = [dataset.classes[dataset.labels[row]]]
        return {
            "id": f"box{row}",
            "type": "rectanglelabels",
            "from_name": "label",
            "to_name": "image",
            "original_width": width,
            "original_height": height,
            "image_rotation": 0,
            "value": value | {"rotation": 0, "rectanglelabels": names},
            "score": float(labels.scores[row]),
        }

    tasks = [
        {
            "data": {"image": f"/data/local-files/?d=images/{quote(name)}"},
            "predictions": [
                {
                    "model_version": dataset.source,
                    "result": [build_result(row, width, height) for row in rows],
                }
            ],
        }
        for name, width, height, rows in labels.iter_images()
    ]
    view = Element("View")
    SubElement(view, "Image", name="image", value="$image", zoomControl="true")
    rectangle_labels = SubElement(view, "RectangleLabels", name="label", toName="image")
    for name in dataset.classes:
        SubElement(rectangle_labels, "Label", value=name)
    write_text(output_directory / "interface.xml", _serialize_xml(view))
    write_json(output_directory / "tasks.json", tasks)


def _serialize_xml(root: Element) -> str:
    indent(root)
    return tostring(root, encoding="unicode") + "\n"


class LabelFormat(NamedTuple):
    """A format's image directory, relative to the dataset root, and its annotation writer."""

    image_subdirectory: str
    write: Callable[[PredictedLabels, Path], None]


_FORMATS = {
    "yolo": LabelFormat("images/train", _write_yolo),
    "coco": LabelFormat("images", _write_coco),
    "cvat": LabelFormat("images", _write_cvat),
    "label-studio": LabelFormat("images", _write_label_studio),
}


def get_label_format(name: str) -> LabelFormat:
    if name.lower() not in _FORMATS:
        raise InputError(f'--labels cannot write "{name}". {format_suggestion(name, _FORMATS)}')
    return _FORMATS[name.lower()]
