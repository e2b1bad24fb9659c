"""The synthetic demo dataset: its contents, and how existing output files are handled."""

import json
from random import Random

import numpy as np
import PIL.Image
import pytest
from hypothesis import given
from hypothesis import strategies as st
from pycocotools.coco import COCO

from divalign_cli.demo import scenes as demo_scenes
from divalign_cli.demo.canvas import Canvas, ShapeRenderer
from divalign_cli.demo.scenes import write_demo_dataset
from divalign_cli.demo.street import OBJECT_RENDERERS, render_street_scene
from divalign_cli.errors import InputError


@pytest.fixture(scope="module")
def annotation_paths(tmp_path_factory):
    return write_demo_dataset(tmp_path_factory.mktemp("demo") / "scènes")


@pytest.fixture
def small_splits(monkeypatch):
    monkeypatch.setattr(demo_scenes, "DEMO_SPLITS", {"train": ("day", 3), "fog": ("fog", 2)})


def read_images(path, count):
    entries = json.loads(path.read_text())["images"][:count]
    return np.stack([PIL.Image.open(path.parent / entry["file_name"]) for entry in entries])


def read_directory_files(directory):
    return {path.relative_to(directory): path.read_bytes() for path in directory.rglob("*.*")}


@pytest.mark.parametrize(
    ("split", "count"), [("train", 600), ("val", 150), ("night", 150), ("fog", 150)]
)
def test_each_split_is_valid_coco_marked_as_synthetic(annotation_paths, split, count):
    coco = COCO(annotation_paths[split])
    assert "synthetic" in coco.dataset["info"]["description"]
    assert [category["name"] for category in coco.cats.values()] == ["car", "bus", "person"]
    assert len(coco.imgs) == len(coco.imgToAnns) == count
    assert all(image["file_name"].startswith(f"{split}/") for image in coco.imgs.values())
    assert all(len(coco.getAnnIds(catIds=[category])) > count / 3 for category in coco.cats)
    boxes = np.array([annotation["bbox"] for annotation in coco.anns.values()])
    assert boxes.min() >= 0
    assert (boxes[:, :2] + boxes[:, 2:] <= (192, 96)).all()
    assert ((boxes[:, 2:] >= 14) & (boxes[:, 2:] <= 60)).mean() > 0.85


def test_all_images_are_distinct(annotation_paths):
    files = list(annotation_paths["train"].parent.rglob("*.jpg"))
    assert len({file.read_bytes() for file in files}) == len(files) == 1050


def test_night_is_darker_and_fog_has_lower_contrast(annotation_paths):
    day, night, fog = (
        read_images(annotation_paths[split], 20)[:, 14:] for split in ("val", "night", "fog")
    )
    assert day.shape == (20, 82, 192, 3)
    assert night.mean() < 0.5 * day.mean()
    assert fog.std() < 0.6 * day.std()


def test_watermark_is_legible_in_every_condition(annotation_paths):
    watermarks = np.concatenate(
        [read_images(path, 10)[:, 3:11, 4:36] for path in annotation_paths.values()]
    )
    grey = watermarks.mean(axis=3).reshape(len(watermarks), -1)
    assert np.corrcoef(grey).min() > 0.8
    assert np.ptp(grey, axis=1).min() > 80


@given(
    draw_object=st.sampled_from(OBJECT_RENDERERS),
    seed=st.integers(0, 999),
    height=st.integers(14, 36),
    is_flipped=st.booleans(),
)
def test_drawn_object_bounds_equal_its_box(draw_object, seed, height, is_flipped):
    width = height // 2 if draw_object is OBJECT_RENDERERS[2] else height * 2
    box = (60, 40, 60 + width, 40 + height)
    canvas = Canvas("day", Random(seed))
    draw_object(ShapeRenderer(canvas, box, 0.3, is_flipped), Random(seed))
    rows, columns = np.nonzero(canvas.pixels.any(axis=2))
    drawn_bounds = np.array([columns.min(), rows.min(), columns.max() + 1, rows.max() + 1])
    assert drawn_bounds * 96 / len(canvas.pixels) == pytest.approx(box, abs=0.26)


@given(seed=st.integers(0, 9999))
def test_occlusion_is_at_most_one_quarter(seed):
    box_slices = [
        np.s_[y1:y2, x1:x2]
        for x1, y1, x2, y2 in render_street_scene("day", Random(seed)).boxes_xyxy
    ]
    coverage_counts = np.zeros((96, 192), int)
    for box_slice in box_slices:
        coverage_counts[box_slice] += 1
    assert min((coverage_counts[box_slice] == 1).mean() for box_slice in box_slices) >= 0.75


def test_complete_dataset_is_not_rendered_again(annotation_paths, monkeypatch):
    monkeypatch.delattr(demo_scenes, "render_street_scene")
    assert write_demo_dataset(annotation_paths["train"].parent) == annotation_paths


@pytest.mark.usefixtures("small_splits")
@pytest.mark.parametrize(
    ("name", "truncated_size"),
    [("train.json", None), ("train/0001.jpg", None), ("fog/0001.jpg", 900), ("fog/0000.jpg", 0)],
)
def test_restores_missing_and_truncated_files(tmp_path, name, truncated_size):
    write_demo_dataset(tmp_path)
    expected_files, damaged_path = read_directory_files(tmp_path), tmp_path / name
    if truncated_size is None:
        damaged_path.unlink()
    else:
        damaged_path.write_bytes(damaged_path.read_bytes()[:truncated_size])
    write_demo_dataset(tmp_path)
    assert read_directory_files(tmp_path) == expected_files


@pytest.mark.usefixtures("small_splits")
@pytest.mark.parametrize(
    ("name", "data"),
    [
        ("fog.json", b'{"info": {}, "images": []}'),
        ("train.json", b"[not json"),
        ("train/0001.jpg", b"\xff\xd8 unrelated \xff\xd9"),
    ],
    ids=["annotations", "invalid JSON", "image"],
)
def test_does_not_overwrite_unrelated_file(tmp_path, name, data):
    (tmp_path / name).parent.mkdir(exist_ok=True)
    (tmp_path / name).write_bytes(data)
    with pytest.raises(InputError, match="not part of the demo dataset"):
        write_demo_dataset(tmp_path)
    assert (tmp_path / name).read_bytes() == data
