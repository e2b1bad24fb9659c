"""Mask AP against pycocotools, and the errors for missing masks."""

import json

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from pycocotools import mask as coco_mask
from pycocotools.coco import COCO
from pycocotools.cocoeval import COCOeval
from reference_metrics import summarize_cocoeval

from divalign_cli import InputError, evaluate


def sample_disk_record(rng):
    """Sample a disk mask whose area is in one of COCO's three ranges."""
    rows, columns = np.ogrid[:192, :256]
    scale = rng.choice([1, 4, 8])
    (y, x), radius = scale * rng.integers(9, 15, 2), scale * rng.integers(5, 9)
    mask = np.asfortranarray((rows - y) ** 2 + (columns - x) ** 2 < radius**2, np.uint8)
    rle = coco_mask.encode(mask)
    return {
        "image_id": int(rng.integers(3)),
        "category_id": int(rng.integers(2)),
        "segmentation": rle | {"counts": rle["counts"].decode()},
    }


@settings(max_examples=10)
@given(seed=st.integers(0, 10**6))
def test_mask_statistics_match_pycocotools(seed, tmp_path_factory):
    rng, directory = np.random.default_rng(seed), tmp_path_factory.mktemp("masks")
    # The boxes do not match the masks, so any use of them would change the result.
    annotations = [
        sample_disk_record(rng)
        | {"id": number, "iscrowd": int(number % 5 == 0), "bbox": [254, 190, 1, 1]}
        for number in range(1, 25)
    ]
    for annotation in annotations:
        annotation["area"] = float(coco_mask.area(annotation["segmentation"]))
    images = [
        {"id": number, "file_name": f"{number}.png", "height": 192, "width": 256}
        for number in range(3)
    ]
    categories = [{"id": number, "name": f"c{number}"} for number in range(2)]
    paths = {"truth": directory / "truth.json", "detections": directory / "detections.json"}
    paths["truth"].write_text(
        json.dumps({"images": images, "annotations": annotations, "categories": categories})
    )
    paths["detections"].write_text(
        json.dumps([sample_disk_record(rng) | {"score": rng.random()} for _ in range(80)])
    )

    coco = COCO(paths["truth"])
    evaluator = COCOeval(coco, coco.loadRes(str(paths["detections"])), "segm")
    evaluator.evaluate()
    evaluator.accumulate()
    expected = summarize_cocoeval(evaluator)
    metrics = ["mask-coco", "mask-map", "mask-map50"]
    scores = evaluate(**paths, metrics=metrics, iou=0.75).domains["all"]
    assert list(scores.mask_coco.values()) == pytest.approx(expected, abs=1e-9)
    assert scores.values == pytest.approx(
        {"mask-map": expected[0], "mask-map50": expected[2]}, abs=1e-9
    )


@pytest.mark.parametrize("file_without_masks", ["truth", "detections"])
def test_rejects_input_without_masks(tmp_path, file_without_masks):
    box = {"image_id": 1, "category_id": 1, "bbox": [1, 1, 5, 5]}
    masked_box = box | {"segmentation": [[1, 1, 6, 1, 6, 6]]}
    document = {
        "images": [{"id": 1, "file_name": "a.png", "height": 9, "width": 9}],
        "categories": [{"id": 1, "name": "c"}],
        "annotations": [(box if file_without_masks == "truth" else masked_box) | {"id": 1}],
    }
    (tmp_path / "t.json").write_text(json.dumps(document))
    (tmp_path / "d.json").write_text(
        json.dumps([(masked_box if file_without_masks == "truth" else box) | {"score": 1}])
    )
    with pytest.raises(InputError, match="no mask"):
        evaluate(truth=tmp_path / "t.json", detections=tmp_path / "d.json", metrics=["mask-map"])
