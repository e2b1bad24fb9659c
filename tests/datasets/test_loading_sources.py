"""Format and split selection, class matching, holdout splits and the validation cache."""

import subprocess
import sys
from dataclasses import fields

import numpy as np
import pytest
from annotation_writers import (
    BUS,
    CAR,
    Scene,
    get_boxes_by_image,
    load_splits,
    make_coco_document,
    make_scene_image,
    make_voc_text,
    write_dataset,
    write_file,
)
from PIL import Image
from pycocotools.coco import COCO
from synthetic_images import generate_textured_image

from divalign_cli.datasets import (
    ReadOptions,
    compute_dataset_fingerprint,
    list_split_names,
    load_dataset,
    match_classes,
    select_subset,
    split_dataset,
    warn_split_leakage,
    write_coco,
)
from divalign_cli.errors import InputError


def write_splits(root, *names):
    for name in names:
        write_dataset("coco", root / name, [Scene(f"{name}.jpg")])
    return root


def build_dataset(directory, scenes):
    write_dataset("coco", directory, scenes)
    return load_dataset(directory, "train")


@pytest.mark.parametrize(
    ("split_names", "role", "expected_split"),
    [
        ("train valid test", "train", "train"),
        ("train valid test", "val", "valid"),
        ("train valid test", "test", "test"),
        ("train valid test", "unlabelled", "train"),
        ("train valid", "test", "valid"),
        ("trainval test", "train", "trainval"),
    ],
)
def test_role_selects_split_and_logs_it(split_names, role, expected_split, tmp_path, caplog):
    dataset = load_dataset(write_splits(tmp_path, *split_names.split()), role)
    assert list(get_boxes_by_image(dataset)) == [f"{expected_split}.jpg"]
    assert "Took the split" in caplog.text


@pytest.mark.parametrize(
    ("split_names", "role"), [("val test", "train"), ("train test", "val"), ("day night", "test")]
)
def test_rejects_role_without_matching_split(split_names, role, tmp_path):
    with pytest.raises(InputError, match="Name one"):
        load_dataset(write_splits(tmp_path, *split_names.split()), role)


def test_selects_split_by_hash_suffix(tmp_path, caplog):
    source = write_splits(tmp_path / "set #2", "train", "valid")
    assert list_split_names(source) == ["train", "val"]
    assert list(get_boxes_by_image(load_dataset(f"{source}#valid", "train"))) == ["valid.jpg"]
    assert "but is used as" not in caplog.text
    load_dataset(source / "train", "test")
    assert "is a train split, but is used as the test set" in caplog.text
    with pytest.raises(InputError, match='no split "test"'):
        load_dataset(f"{source}#test", "test")


def test_ambiguous_format_requires_format_option(tmp_path):
    write_dataset("coco", tmp_path)
    write_dataset("voc", tmp_path, [Scene(boxes=[CAR])])
    with pytest.raises(InputError, match=r"(?s)coco.*voc.*--format"):
        load_dataset(tmp_path, "train")
    assert get_boxes_by_image(load_dataset(tmp_path, "train", ReadOptions(format="VOC"))) == {
        "a.jpg": [CAR]
    }


def test_rejects_two_annotation_files_for_same_images(tmp_path):
    write_file(tmp_path / "older.csv", write_dataset("csv", tmp_path)[0].read_text())
    with pytest.raises(InputError, match=r"boxes\.csv and .*older\.csv describe the same images"):
        load_splits(tmp_path)


def test_unknown_annotation_format_is_not_treated_as_unlabelled(tmp_path):
    write_file(tmp_path / "a.jpg")
    write_file(tmp_path / "via.json", {"a.jpg": {"regions": []}})
    with pytest.raises(InputError, match=r"via\.json is not in a known annotation format"):
        load_splits(tmp_path)
    assert len(load_dataset(tmp_path, "unlabelled")) == 1


def test_val_role_requires_boxes_and_unlabelled_role_ignores_labels(tmp_path):
    write_dataset("coco", tmp_path / "bare", [Scene(boxes=[])])
    for source in ("bare", "bare/images"):
        with pytest.raises(InputError, match="has no boxes"):
            load_dataset(tmp_path / source, "val")
    write_file(
        write_dataset("voc", tmp_path / "voc", [Scene(), Scene("b.jpg")])[1], "<annotation>cut"
    )
    assert get_boxes_by_image(load_dataset(tmp_path / "voc", "unlabelled")) == {
        "a.jpg": [],
        "b.jpg": [],
    }


def test_loading_without_images_skips_repairs_and_heavy_imports(tmp_path):
    boxes = [("car", -6, 10, 140, 30), ("bus", 50, 30, 50, 30)]
    path = write_file(tmp_path / "ground_truth.json", make_coco_document([Scene(boxes=boxes)]))
    assert get_boxes_by_image(load_dataset(path, "test", check_images=False)) == {"a.jpg": boxes}
    script = (
        "import sys; from divalign_cli.datasets import load_dataset;"
        "load_dataset(sys.argv[1], 'test', check_images=False);"
        "assert not {'torch', 'scipy', 'cv2', 'matplotlib', 'PIL', 'yaml'} & set(sys.modules)"
    )
    subprocess.run([sys.executable, "-c", script, path], check=True)


def test_classes_match_by_name(tmp_path):
    matched = match_classes(build_dataset(tmp_path, [Scene()]), ["Van", "BUS", "Car"])
    assert (matched.labels.tolist(), matched.category_ids) == ([2, 1], (-1, 2, 1))
    with pytest.raises(InputError, match=r'(?s)"bus" is unknown to this model \(Car\).*--rename'):
        match_classes(load_dataset(tmp_path, "test"), ["Car"])


def test_renames_merges_and_drops_classes(tmp_path):
    write_dataset(
        "voc",
        tmp_path,
        [
            Scene(
                boxes=[
                    (name, x, 2, 9, 9) for x, name in enumerate(["Van", "car", "CAR", "car", "dog"])
                ]
            )
        ],
    )
    dataset = load_dataset(tmp_path, "train", ReadOptions(rename={"van": "car"}, drop=["Dog"]))
    assert (dataset.classes, dataset.labels.tolist()) == (("car",), [0, 0, 0, 0])


def test_splits_share_one_list_of_classes(tmp_path):
    write_dataset("coco", tmp_path / "train", [Scene()])
    write_dataset("coco", tmp_path / "val", [Scene(boxes=[("BUS", *BUS[1:])])])
    train, val = load_splits(tmp_path).values()
    assert (train.classes, train.category_ids) == (val.classes, val.category_ids)
    assert get_boxes_by_image(val) == {"a.jpg": [BUS]}


def test_difficult_flag_round_trips_and_is_ignored_by_pycocotools(tmp_path):
    write_file(write_dataset("voc", tmp_path / "voc")[0], make_voc_text(Scene(), difficult=["bus"]))
    write_coco(load_dataset(tmp_path / "voc", "test"), path := tmp_path / "out/all.json")
    assert [row["iscrowd"] for row in COCO(path).anns.values()] == [0, 1]
    reloaded = load_dataset(path, "test")
    assert (reloaded.difficult.tolist(), reloaded.crowd.tolist()) == ([False, True], [False, False])


def test_subset_preserves_boxes_and_masks(tmp_path):
    document = make_coco_document([Scene("a.jpg", [CAR]), Scene("b.jpg", []), Scene("c.jpg")])
    document["annotations"][2]["segmentation"] = [[50, 30, 90, 30, 90, 58]]
    dataset = load_dataset(write_file(tmp_path / "c.json", document), "test", check_images=False)
    subset = select_subset(dataset, [2, 0])
    assert list(get_boxes_by_image(subset).items()) == [("c.jpg", [CAR, BUS]), ("a.jpg", [CAR])]
    assert [subset.get_mask_rle(row) is not None for row in range(3)] == [False, True, False]
    # Accessing a Python object writes its reference count, so each forked worker would copy it.
    for column in [
        getattr(record, field.name) for record in (subset, subset.masks) for field in fields(record)
    ]:
        assert not isinstance(column, list | dict)
        assert not (isinstance(column, np.ndarray) and column.dtype == object)


@pytest.mark.parametrize(
    ("pattern", "group_by"),
    [
        ("{group}_jpg.rf.{copy}f.jpg", None),
        ("clip{group}-{copy}.jpg", "video"),
        ("{group}/{copy}.jpg", "folder"),
        ("{copy}-p{group}.jpg", r"p\d+"),
    ],
)
def test_split_is_seeded_and_keeps_groups_together(pattern, group_by, tmp_path):
    groups = {
        f"images/{pattern.format(group=group, copy=copy)}": group
        for group in range(10)
        for copy in range(3)
    }
    dataset = build_dataset(tmp_path, [Scene(name.removeprefix("images/")) for name in groups])
    for image_index in range(len(dataset)):
        write_file(
            dataset.get_image_path(image_index),
            Image.fromarray(generate_textured_image(image_index, 64, 96)),
        )
    val_names_by_run = []
    for seed in (0, 0, 1):
        train, val = split_dataset(dataset, 0.3, seed, group_by)
        assert (len(train), len(val)) == (21, 9)
        assert {groups[name] for name in train.file_names}.isdisjoint(
            map(groups.get, val.file_names)
        )
        val_names_by_run.append(val.file_names.tolist())
    assert val_names_by_run[0] == val_names_by_run[1] != val_names_by_run[2]


def test_duplicate_files_form_one_group_and_warn_across_splits(tmp_path, caplog):
    distinct_dataset = build_dataset(tmp_path / "other", [Scene()])
    dataset = build_dataset(tmp_path / "duplicates", [Scene(), Scene("b.jpg")])
    write_file(dataset.get_image_path(1), dataset.get_image_path(0).read_bytes())
    with pytest.raises(InputError, match="form one group"):
        split_dataset(dataset, 0.5, 0)
    warn_split_leakage({"train": dataset, "val": distinct_dataset})
    assert "The same image" not in caplog.text
    warn_split_leakage({"train": select_subset(dataset, [0]), "val": select_subset(dataset, [1])})
    assert "first: images/b.jpg and images/a.jpg" in caplog.text


def test_image_validation_is_cached_until_file_changes(tmp_path, monkeypatch):
    dataset = build_dataset(tmp_path, [Scene(), Scene("b.jpg")])
    original_fingerprint = compute_dataset_fingerprint(dataset)
    with monkeypatch.context() as patch:
        patch.delattr("PIL.Image.open")
        assert compute_dataset_fingerprint(load_dataset(tmp_path, "train")) == original_fingerprint
    write_file(dataset.get_image_path(1), make_scene_image(7))
    assert (
        len(
            {
                original_fingerprint,
                compute_dataset_fingerprint(dataset),
                compute_dataset_fingerprint(select_subset(dataset, [1, 0])),
            }
        )
        == 3
    )
    write_file(dataset.get_image_path(1), bytes(dataset.get_image_path(1).stat().st_size))
    with pytest.raises(InputError, match=r"b\.jpg"):
        load_dataset(tmp_path, "train")


def test_unwritable_cache_does_not_prevent_loading(tmp_path, monkeypatch):
    monkeypatch.setenv("DIVALIGN_CACHE", str(write_file(tmp_path / "file", "not a directory")))
    assert len(build_dataset(tmp_path / "set", [Scene()])) == 1
