"""Minimal copies of each benchmark download, in the directory layout that its authors document."""

import shutil
from pathlib import Path

import pytest
from annotation_writers import (
    BUS,
    CAR,
    Scene,
    get_boxes_by_image,
    load_splits,
    make_kitti_text,
    make_scene_image,
    make_voc_text,
    write_cityscapes,
    write_file,
)

from divalign_cli import load_settings, train

ROOT = Path("download")


def write_voc_layout(root, image_sets, boxes=(CAR, BUS), difficult=()):
    for name, image_ids in image_sets.items():
        write_file(ROOT / root / f"ImageSets/Main/{name}.txt", "\n".join(image_ids.split()))
        for image_id in image_ids.split():
            write_file(ROOT / root / f"JPEGImages/{image_id}.jpg")
            write_file(
                ROOT / root / f"Annotations/{image_id}.xml",
                make_voc_text(Scene(f"{image_id}.jpg", boxes), difficult),
            )


def write_cityscapes_layout():
    regions = {26001: CAR[1:], 28000: BUS[1:], 26: (0, 40, 20, 60)}
    for frame, split in enumerate(("train", "val", "test")):
        name = write_cityscapes(ROOT, split, frame, regions)
        for level_number, level in enumerate(("0.005", "0.01", "0.02"), 1):
            path = ROOT / f"leftImg8bit_foggy/{name}_leftImg8bit_foggy_beta_{level}.png"
            write_file(path, make_scene_image(50 * level_number + frame))


@pytest.fixture
def prepare_benchmark(cli):
    def run_prepare_data(name, *options):
        result = cli("prepare-data", ROOT, "--benchmark", name, *options)
        assert result.exit_code == 0, result.stderr
        files = sorted(Path("data", name).glob("*.json"))
        return {path.stem: load_splits(path).popitem()[1] for path in files}, result.stderr

    return run_prepare_data


def assert_presets_train(*presets):
    """Train each preset on the output of `prepare-data`, with a tiny backbone."""
    overrides = {"model.backbone": "test_resnet", "model.pretrained": False, "model.channels": 32}
    overrides |= {"input.short_side": 64, "train.steps": 2, "train.workers": 0}
    overrides |= {"model.rcnn.regions": 8, "model.rcnn.test_proposals": 8}
    for preset in presets:
        settings = load_settings(preset)
        batch_size = min(settings.train.batch_size, 3)
        result = train(preset, overrides=overrides | {"train.batch_size": batch_size})
        # no `val` split, so no calibrator is fitted
        assert list(result.domains) == list(settings.data.test)
        assert {scores.calibrator for scores in result.domains.values()} == {None}
        assert all("voc07" in scores.values for scores in result.domains.values())


def get_image_stems(splits):
    return {
        name: " ".join(Path(file_name).stem for file_name in get_boxes_by_image(split))
        for name, split in splits.items()
    }


def test_diverse_weather(prepare_benchmark):
    write_voc_layout("Daytime_Sunny/daytime_clear/VOC2007", {"train": "a b", "test": "c"})
    write_voc_layout("night_sunny", {"train": "d", "test": "unused"})
    write_voc_layout(
        "Dusk-rainy/dusk_rainy/VOC2007",
        {"train": "e"},
        [("car", -1, 10, 40, 30), ("bus", 9, 9, 2, 2)],
    )
    write_voc_layout("Night_rainy/night_rainy/VOC2007", {"train": "f"})
    write_voc_layout("daytime_foggy/VOC2007", {"train": "g"})
    write_file(
        ROOT / "night_sunny/Annotations/d.xml", make_voc_text(Scene("d.jpg", size_wh=(1280, 720)))
    )
    splits, stderr = prepare_benchmark("diverse-weather")
    assert get_image_stems(splits) == {
        "train": "a b",
        "day-clear": "c",
        "night-clear": "d",
        "dusk-rainy": "e",
        "night-rainy": "f",
        "day-foggy": "g",
    }
    assert {split.classes for split in splits.values()} == {
        ("bus", "bike", "car", "motor", "person", "rider", "truck")
    }
    assert get_boxes_by_image(splits["dusk-rainy"]) == {"e.jpg": [("car", 0, 10, 40, 30)]}
    assert "images 1 (expected 26,158); bus 1 (expected 2,012)" in stderr
    assert_presets_train("urban-fcos", "urban-rcnn")


def test_partial_download_is_written_to_data_root_with_warnings(cli, monkeypatch):
    monkeypatch.setenv("DIVALIGN_DATA", "elsewhere")
    write_voc_layout("daytime_clear/VOC2007", {"train": "a b", "test": "c"})
    (ROOT / "daytime_clear/VOC2007/Annotations/b.xml").unlink()
    assert "b.xml" in cli("prepare-data", ROOT, "--benchmark", "diverse-weather").stderr
    result = cli("prepare-data", ROOT, "--benchmark", "diverse-weather", "--skip-bad")
    assert 'no split "night-clear"' in result.stderr
    assert Path("elsewhere/diverse-weather/train.json").is_file()


def test_voc_art(prepare_benchmark):
    write_voc_layout("VOCdevkit/VOC2007", {"trainval": "a", "test": "b"}, difficult=["bus"])
    write_voc_layout("VOCdevkit/VOC2012", {"trainval": "c", "other": "unused"})
    write_voc_layout("clipart", {"train": "d", "test": "e"})
    for name in ("watercolor", "comic"):
        write_voc_layout(name, {"train": "f", "test": "g", "extra": "h"}, [CAR])
    splits, _ = prepare_benchmark("voc-art")
    assert get_image_stems(splits) == {
        "train": "a c",
        "voc": "b",
        "clipart": "d e",
        "watercolor": "g",
        "comic": "g",
    }
    assert get_boxes_by_image(splits["train"]) == {"a.jpg": [CAR], "c.jpg": [CAR, BUS]}
    assert splits["voc"].difficult.tolist() == [False, True]
    assert [len(splits[name].classes) for name in ("clipart", "watercolor", "comic")] == [20, 6, 6]
    assert_presets_train("art-fcos", "art-rcnn")


def test_m5(prepare_benchmark, cli):
    for microscope in ("HCM", "LCM"):
        for split in ("train", "val", "test"):
            write_file(ROOT / f"Annotations/{microscope}/{split}/train.txt", f"{split}_127.9\n")
            for magnification in ("400x", "1000x"):
                name = f"{microscope}/{split}/{magnification}/{split}_127.9_{magnification}"
                write_file(ROOT / f"Images/{name}.png", make_scene_image())
                write_file(
                    ROOT / f"Annotations/{name}.xml",
                    make_voc_text(Scene(boxes=[("Ring", *CAR[1:])])),
                )
    splits, _ = prepare_benchmark("m5")
    assert {name: dataset.get_image_path(0).parts[-4:-1] for name, dataset in splits.items()} == {
        "train": ("HCM", "train", "1000x"),
        "val": ("HCM", "val", "1000x"),
        "hcm": ("HCM", "test", "1000x"),
        "lcm": ("LCM", "test", "1000x"),
        "unlabelled": ("LCM", "train", "1000x"),
    }
    assert get_boxes_by_image(splits["lcm"]) == {"test_127.9_1000x.png": [("ring", *CAR[1:])]}
    assert len(splits["unlabelled"].labels) == 0
    assert_presets_train("malaria-rcnn")
    assert (
        get_image_stems(prepare_benchmark("m5", "--magnification", "400")[0])["lcm"]
        == "test_127.9_400x"
    )
    shutil.rmtree(ROOT / "Images/LCM")  # the other microscope's images have the same names
    assert cli("prepare-data", ROOT, "--benchmark", "m5").exit_code == 2


def test_foggy_cityscapes(prepare_benchmark):
    write_cityscapes_layout()
    splits, stderr = prepare_benchmark("foggy-cityscapes")
    assert get_image_stems(splits) == {
        "train": "ulm_000000_000019_leftImg8bit",
        "val": "ulm_000001_000019_leftImg8bit",
        "unlabelled": "ulm_000000_000019_leftImg8bit_foggy_beta_0.02",
        "foggy": "ulm_000001_000019_leftImg8bit_foggy_beta_0.02",
    }
    assert list(get_boxes_by_image(splits["foggy"]).values()) == [
        [("car", 0, 40, 20, 60), CAR, BUS]
    ]
    assert (splits["foggy"].crowd.any(), splits["foggy"].masks.has_mask.all()) == (False, True)
    assert len(splits["unlabelled"].labels) == 0
    assert "beta 0.02" in stderr
    assert_presets_train("foggy-rcnn", "foggy-mask-rcnn")
    splits, stderr = prepare_benchmark("foggy-cityscapes", "--fog", "all")
    assert (len(splits["foggy"]), len(splits["foggy"].labels)) == (3, 9)
    assert "images 3 (expected 1,500)" in stderr


@pytest.mark.parametrize("image_set_text", [None, "3384827.jpg\n"])
def test_sim10k(prepare_benchmark, image_set_text):
    write_cityscapes_layout()
    write_voc_layout("VOC2012", {"trainval10k": "3384827"}, [CAR, ("motorbike", *BUS[1:])])
    shutil.rmtree(ROOT / "VOC2012/ImageSets")
    if image_set_text:
        write_file(ROOT / "VOC2012/ImageSets/Main/trainval10k.txt", image_set_text)
    splits, _ = prepare_benchmark("sim10k")
    assert get_boxes_by_image(splits["train"]) == {"3384827.jpg": [CAR]}
    assert {name: len(dataset.labels) for name, dataset in splits.items()} == {
        "train": 1,
        "unlabelled": 0,
        "cityscapes": 2,
    }
    assert_presets_train("sim10k-rcnn")


def test_kitti(prepare_benchmark):
    write_cityscapes_layout()
    boxes = [(name, *CAR[1:]) for name in ("Car", "Van", "DontCare")]
    write_file(
        ROOT / "data_object_label_2/training/label_2/000000.txt",
        make_kitti_text(Scene(boxes=boxes)),
    )
    for split in ("testing", "training"):
        write_file(ROOT / f"data_object_image_2/{split}/image_2/000000.png", make_scene_image())
    splits, _ = prepare_benchmark("kitti")
    assert set(splits) == {"train", "kitti", "cityscapes-train", "cityscapes"}
    assert (
        get_boxes_by_image(splits["train"])
        == get_boxes_by_image(splits["kitti"])
        == {"000000.png": [CAR]}
    )
    assert "training" in splits["train"].get_image_path(0).parts
    assert_presets_train("kitti-rcnn", "cityscapes-kitti-rcnn")


def test_real_samples_in_benchmark_layouts(prepare_benchmark, shared_data):
    formats = shared_data / "formats"
    for link, target in {
        "kitti": "kitti",
        "gtFine/val": "cityscapes/gtFine/train",
        "leftImg8bit/val": "cityscapes/leftImg8bit/train",
        "clipart/Annotations": "voc-pascal/Annotations",
        "clipart/JPEGImages": "voc-pascal/JPEGImages",
    }.items():
        (ROOT / link).parent.mkdir(parents=True, exist_ok=True)
        (ROOT / link).symlink_to(formats / target)
    image_ids = [path.stem for path in formats.glob("voc-pascal/Annotations/*")]
    write_file(ROOT / "clipart/ImageSets/Main/train.txt", "\n".join(image_ids[:3]))
    write_file(ROOT / "clipart/ImageSets/Main/test.txt", "\n".join(image_ids[3:]))
    splits = prepare_benchmark("kitti")[0] | prepare_benchmark("voc-art")[0]
    assert {name: len(dataset.labels) for name, dataset in splits.items()} == {
        "train": 2,
        "kitti": 2,
        "cityscapes": 32,
        "clipart": 20,
    }
