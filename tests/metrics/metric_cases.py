"""Ground truth and detections for the metric tests, built without the package's readers.

A *case* is a (`Dataset`, `DetectionTable`) pair. A *COCO case* is a (document, records) pair: a
parsed COCO annotation file and a parsed COCO results list.
"""

from pathlib import Path
from random import Random

import numpy as np

from divalign_cli.datasets.dataset import Dataset
from divalign_cli.structures import DetectionTable


def convert_xywh_to_xyxy(boxes_xywh):
    boxes = np.array(boxes_xywh, float).reshape(-1, 4)
    boxes[:, 2:] += boxes[:, :2]
    return boxes


def build_dataset(document):
    images, categories = document["images"], document["categories"]
    index_by_id = {image["id"]: index for index, image in enumerate(images)}
    category_ids = tuple(category["id"] for category in categories)
    boxes = sorted(document["annotations"], key=lambda box: index_by_id[box["image_id"]])
    box_image_indices = [index_by_id[box["image_id"]] for box in boxes]
    file_names = [image.get("file_name", f"{image['id']}.jpg") for image in images]
    sizes_hw = [(image.get("height", 0), image.get("width", 0)) for image in images]
    string_dtype = np.dtypes.StringDType()
    return Dataset(
        source="truth.json",
        classes=tuple(category["name"] for category in categories),
        category_ids=category_ids,
        root=Path("images"),
        file_names=np.array(file_names, string_dtype),
        image_ids=np.array([str(image["id"]) for image in images], string_dtype),
        sizes_hw=np.array(sizes_hw, np.int32),
        box_starts=np.searchsorted(box_image_indices, range(len(images) + 1)),
        boxes_xyxy=convert_xywh_to_xyxy([box["bbox"] for box in boxes]),
        labels=np.array([category_ids.index(box["category_id"]) for box in boxes], np.int64),
        areas=np.array([box.get("area", box["bbox"][2] * box["bbox"][3]) for box in boxes], float),
        crowd=np.array([box.get("iscrowd", 0) for box in boxes], bool),
        difficult=np.array([box.get("difficult", 0) for box in boxes], bool),
    )


def build_detection_table(records, ground_truth):
    image_ids = ground_truth.image_ids.tolist()
    index_by_id = {image_id: index for index, image_id in enumerate(image_ids)}
    labels = [ground_truth.category_ids.index(record["category_id"]) for record in records]
    return DetectionTable(
        np.array([index_by_id[str(record["image_id"])] for record in records], np.int64),
        convert_xywh_to_xyxy([record["bbox"] for record in records]),
        np.array([record["score"] for record in records], float),
        np.array(labels, np.int64),
    )


def convert_coco_case(document, records):
    ground_truth = build_dataset(document)
    return ground_truth, build_detection_table(records, ground_truth)


def make_box(x, y=0, w=10, h=10, **fields):
    """Return a COCO annotation or result record, by default in image 1 and category 1."""
    return {"image_id": 1, "category_id": 1, "bbox": [x, y, w, h], **fields}


def build_case(annotations, records, classes=("car",), image_count=1):
    """Build a case with images of 100 x 100 pixels. Image and category ids start at 1."""
    document = {
        "images": [{"id": index + 1, "width": 100, "height": 100} for index in range(image_count)],
        "categories": [{"id": index + 1, "name": name} for index, name in enumerate(classes)],
        "annotations": annotations,
    }
    return convert_coco_case(document, records)


def build_case_from_scores(scores, is_true_positive):
    """Build a case with one image per score, each with one object and one detection."""
    return build_case(
        [make_box(0, image_id=index + 1) for index in range(len(scores))],
        [
            make_box(0 if is_match else 50, image_id=index + 1, score=score)
            for index, (score, is_match) in enumerate(zip(scores, is_true_positive, strict=True))
        ],
        image_count=len(scores),
    )


def generate_tied_coco_case(seed, max_boxes=8, max_detections=25):
    """Generate boxes on a coarse grid with one-decimal scores, so IoUs and scores often tie."""
    rng = np.random.default_rng(seed)
    image_ids = rng.permutation([2, 9, 10, 33, 100]).tolist()

    def sample_box(image_id):
        xy, wh = rng.integers(0, 6, 2), rng.choice([0, 1, 2, 2, 3, 4, 6, 6, 8], 2)
        return {
            "image_id": image_id,
            "category_id": int(rng.choice([3, 3, 3, 7])),
            "bbox": (16.0 * np.concatenate([xy, wh])).tolist(),
        }

    annotations, records = [], []
    for image_id in image_ids[1:]:
        for _ in range(rng.integers(0, max_boxes + 1)):
            box = sample_box(image_id)
            area = box["bbox"][2] * box["bbox"][3] * rng.choice([1, 0.5])
            is_crowd = int(rng.random() < 0.15)
            annotations.append(
                box | {"id": len(annotations) + 1, "area": area, "iscrowd": is_crowd}
            )
    for image_id in image_ids[:-1]:
        image_annotations = [box for box in annotations if box["image_id"] == image_id]
        for _ in range(rng.integers(1, max_detections + 1)):
            record = sample_box(image_id)
            if image_annotations and rng.random() < 0.7:
                target = image_annotations[rng.integers(len(image_annotations))]
                record["bbox"] = np.add(target["bbox"], 8 * rng.integers(0, 2, 4)).tolist()
                record["category_id"] = target["category_id"]
            records.append(record | {"score": round(rng.random(), 1)})
    document = {
        "images": [{"id": image_id, "width": 224, "height": 224} for image_id in image_ids],
        "categories": [{"id": number, "name": f"class {number}"} for number in (7, 3, 5)],
        "annotations": annotations,
    }
    return document, [records[index] for index in rng.permutation(len(records))]


def generate_reference_coco_case():
    """Generate the fixed, tie-free COCO case of `test_metrics_reference_values.py`.

    It has crowds, objects in all three COCO area ranges, `area` fields below the box area, images
    without objects or without detections, and one image with over 100 detections of one class.
    Stored values depend on it, so it uses only `Random.random` and `Random.uniform`, whose
    sequences do not change between Python versions.
    """
    rng = Random(0)
    images, annotations, records = [], [], []

    def sample_box(image, category_id, min_side=10, max_side=220):
        side = min_side * (max_side / min_side) ** rng.random()
        width, height = side * rng.uniform(0.7, 1.3), side * rng.uniform(0.7, 1.3)
        # The margins keep jittered detections inside the image.
        x = rng.uniform(0.2 * width, image["width"] - 1.4 * width)
        y = rng.uniform(0.2 * height, image["height"] - 1.4 * height)
        return {"image_id": image["id"], "category_id": category_id, "bbox": [x, y, width, height]}

    def add_annotation(box, is_crowd):
        area = box["bbox"][2] * box["bbox"][3] * rng.uniform(0.5, 1)
        annotations.append(box | {"id": len(annotations) + 1, "area": area, "iscrowd": is_crowd})

    def add_jittered_detection(box):
        x, y, width, height = box["bbox"]
        jitter = rng.uniform(0, 0.2)
        dx, dy, dw, dh = (rng.uniform(-jitter, jitter) for _ in range(4))
        bbox = [x + dx * width, y + dy * height, width * (1 + dw), height * (1 + dh)]
        records.append(box | {"bbox": bbox, "score": rng.uniform(0.02, 1 - 2 * jitter) ** 0.5})

    for image_id in range(1, 41):
        width, height = (640, 480) if image_id % 2 else (512, 720)
        image = {"id": image_id, "file_name": f"{image_id}.jpg", "width": width, "height": height}
        images.append(image)
        is_dense, has_detections = image_id == 1, image_id % 13 != 0
        for _ in range(40 if is_dense else image_id % 9):
            box = sample_box(image, 1 if is_dense else 1 + int(3 * rng.random()))
            add_annotation(box, is_crowd=0)
            for probability in (0.85, 0.25):  # the second is a duplicate detection
                if has_detections and rng.random() < probability:
                    add_jittered_detection(box)
        if image_id % 5 == 0:
            crowd = sample_box(image, 1 + image_id % 3, min_side=150)
            add_annotation(crowd, is_crowd=1)
            add_jittered_detection(crowd)
            x, y, width, height = crowd["bbox"]
            add_jittered_detection(crowd | {"bbox": [x + 30, y + 30, width / 4, height / 4]})
        for _ in range(150 if is_dense else 3 * has_detections):
            box = sample_box(image, 1 if is_dense else 1 + int(3 * rng.random()))
            records.append(box | {"score": rng.uniform(0.01, 0.9)})

    categories = [{"id": 1, "name": "apple"}, {"id": 2, "name": "pear"}, {"id": 3, "name": "plum"}]
    return {"images": images, "categories": categories, "annotations": annotations}, records
