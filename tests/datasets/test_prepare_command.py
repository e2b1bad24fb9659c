from pathlib import Path

import numpy as np
import pytest
from annotation_writers import CAR, Scene, make_scene_image, write_dataset, write_file
from PIL import Image
from pycocotools.coco import COCO

from divalign_cli.datasets import read_image


def snapshot_directory(directory):
    return {path: path.is_file() and path.read_bytes() for path in Path(directory).rglob("*")}


@pytest.fixture
def source(tmp_path):
    scenes = [Scene(f"{index}.jpg", [CAR, ("[bold]버스", 50, 30, 99, 58)]) for index in range(5)]
    write_dataset("voc", tmp_path / "dataset", scenes)
    return tmp_path / "dataset"


def test_writes_coco_summary_and_contact_sheet_without_modifying_source(cli, source):
    original_snapshot = snapshot_directory(source)
    result = cli("prepare-data", source)
    assert (result.exit_code, snapshot_directory(source)) == (0, original_snapshot)
    assert "[bold]버스" in result.stdout
    assert "Clipped 5 boxes" in result.stderr
    path = Path("data/dataset/all.json")
    assert path.read_bytes().isascii()
    coco = COCO(path)
    assert [row["bbox"] for row in coco.imgToAnns[3]] == [[8, 10, 32, 20], [50, 30, 46, 28]]
    assert (path.parent / coco.imgs[3]["file_name"]).samefile(source / "images/3.jpg")
    assert min(coco.anns) == 1
    assert read_image("data/dataset/all-sheet.jpg").std() > 10


def test_json_output_contains_counts(cli, source):
    (source / "images/0.jpg").unlink()
    document = cli(
        "prepare-data", source, "--json", "--skip-bad", "--rename", "[bold]버스=bus"
    ).json
    split = document["splits"]["all"]
    assert (document["format"], split["images"], split["clipped_boxes"]) == ("voc", 4, 4)
    assert split["boxes_per_class"] == {"bus": 4, "car": 4}
    assert split["box_sizes"] == {"small": 4, "medium": 4, "large": 0}
    assert "0.jpg" in Path(document["out"], "skipped.txt").read_text()


def test_second_run_overwrites_only_unmodified_outputs(cli, source):
    for index in range(5):  # splitting near-duplicates depends on the CPU's rounding
        noise = np.random.default_rng(index).integers(
            0, 256, make_scene_image().size[::-1], np.uint8
        )
        write_file(source / f"images/{index}.jpg", Image.fromarray(noise))
    cli("prepare-data", source, "--out", "out")
    write_file("out/notes.json", "mine")
    splits = cli("prepare-data", source, "--out", "out", "--val-fraction", "0.4", "--json").json[
        "splits"
    ]
    assert {name: split["images"] for name, split in splits.items()} == {"train": 3, "val": 2}
    assert sorted(path.stem for path in Path("out").glob("*.json")) == ["notes", "train", "val"]
    write_file("out/val.json", "corrected by hand")
    original_snapshot = snapshot_directory("out")
    result = cli("prepare-data", source, "--out", "out", "--val-fraction", "0.2")
    assert (result.exit_code, snapshot_directory("out")) == (2, original_snapshot)
    assert "val.json" in result.stderr


def test_default_output_directory_avoids_other_sources_and_benchmarks(cli, tmp_path):
    for name in ("a/kitti", "b/kitti", "data/local"):
        write_dataset("kitti", tmp_path / name)
    output_directories = [
        cli("prepare-data", source_path, "--json").json["out"]
        for source_path in ("a/kitti", "b/kitti", "a/kitti", "data/local")
    ]
    assert [Path(directory).name for directory in output_directories] == [
        "kitti-2",
        "kitti-3",
        "kitti-2",
        "local-2",
    ]


def test_file_names_are_relative_to_resolved_output_directory(cli, source, tmp_path):
    (tmp_path / "far/away").mkdir(parents=True)
    Path("link").symlink_to(tmp_path / "far/away")
    cli("prepare-data", source, "--out", "link")
    assert Image.open(Path("link") / COCO("link/all.json").imgs[0]["file_name"]).size == (96, 64)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["dataset", "--out", "dataset/out"], "never changed"),
        (["datsaet"], 'Did you mean "dataset"'),
        (["dataset", "--format", "yoloo"], 'Did you mean "yolo"'),
        (["dataset", "--format", "coco"], "nothing in the format coco"),
        (["dataset", "--drop", "cars"], 'Did you mean "car"'),
        (["dataset", "--val-fraction", "20"], "between 0 and 1"),
        (["dataset", "--group-by", "video"], "needs --val-fraction"),
        (["dataset", "--val-fraction", "0.2", "--group-by", "("], "Cannot group"),
        (["dataset", "--weather", "rainy"], "only BDD100K"),
        (["dataset", "--benchmark", "m6"], 'no benchmark "m6"'),
        (["dataset", "--benchmark", "m5"], "does not contain the m5 data"),
        (["dataset", "--benchmark", "m5", "--fog", "all"], "--fog does not apply"),
    ],
)
def test_invalid_arguments_report_error_and_write_nothing(
    cli, source, arguments, message, tmp_path
):
    original_snapshot = snapshot_directory(tmp_path)
    result = cli("prepare-data", *arguments)
    assert (result.exit_code, result.stdout, snapshot_directory(tmp_path)) == (
        2,
        "",
        original_snapshot,
    )
    assert message in result.stderr


def test_logs_images_that_are_in_no_split(cli):
    write_dataset("yolo", Path("set/train"))
    write_dataset("yolo", Path("set/val"), [Scene(boxes=[])])
    write_file("set/test/images/unlabelled.jpg")
    result = cli("prepare-data", "set", "--json")
    assert list(result.json["splits"]) == ["train", "val"]
    assert "1 image (first: test/images/unlabelled.jpg)" in result.stderr
