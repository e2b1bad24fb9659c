"""`divalign predict`: from files and directories to visualizations and a results file."""

import errno
import json
import shutil
import weakref
from importlib import import_module
from pathlib import Path

import numpy as np
import PIL.Image
import pytest
from pycocotools.coco import COCO
from pycocotools.cocoeval import COCOeval
from tiny import TINY_OVERRIDES, write_squares_dataset

from divalign_cli import load, predict, read_image, train
from divalign_cli.calibration import IsotonicCalibrator, PlattCalibrator, StoredCalibrator
from divalign_cli.engine.inference.postprocessing import PostProcessor
from divalign_cli.media import frame_sources
from divalign_cli.reports.drawing import get_class_colour

STEP_CALIBRATOR = IsotonicCalibrator((0.0, 0.3, 0.31, 1.0), (0.2, 0.2, 0.9, 0.9))


def write_calibrator(run, calibrator):
    StoredCalibrator(calibrator, "other images", 0.5, 0.3).write_file(run / "calibrator.json")


def copy_val_images(squares, *names):
    for index, name in enumerate(names):
        Path(name).parent.mkdir(parents=True, exist_ok=True)
        shutil.copy(squares["val"].parent / f"{index}.png", name)


def read_files(directory):
    paths = (path for path in Path(directory).rglob("[!.]*") if path.is_file())
    return {path.relative_to(directory).as_posix(): path.read_bytes() for path in paths}


def get_column(records, key):
    return [record[key] for record in records]


@pytest.mark.parametrize(
    "calibrator", [PlattCalibrator(2.0, 1.0), STEP_CALIBRATOR], ids=["platt", "isotonic"]
)
def test_results_file_gives_same_metrics_as_run(cli, run, squares, calibrator):
    write_calibrator(run, calibrator)
    printed_records = cli(
        "predict", squares["dusk"].parent, "--threshold", 0, "--out", "o", "--json"
    ).json
    assert printed_records == json.loads(Path("o/detections.json").read_text())
    metrics = ("--metric", "map50", "--metric", "map", "--json")
    file_result = cli(
        "eval", "--truth", squares["dusk"], "--detections", "o/detections.json", *metrics
    )
    run_metrics = cli("eval", *metrics).json["domains"]["dusk"]
    assert run_metrics["map"] > 0
    for metric in ("map50", "map"):
        assert file_result.json["domains"]["all"][metric] == pytest.approx(run_metrics[metric])


def test_tie_breaking_never_lowers_plateau_scores():
    postprocessor = PostProcessor(IsotonicCalibrator((0.2, 0.6, 0.7), (0.5, 0.5, 1.0)), np.zeros(1))
    scores = postprocessor.calibrate_scores([0.2, 0.4, 0.8, 1.0])
    assert 0.5 <= scores[0] < scores[1] < scores[2] < scores[3] <= 1


def test_preserves_ids_and_classes_of_annotation_file(cli, run, squares):
    document = json.loads(squares["val"].read_text())
    shutil.copytree(squares["val"].parent, "data/images")
    document["categories"] = [{"id": 7, "name": "Blue"}]
    document["annotations"] = [
        box | {"category_id": 7} for box in document["annotations"] if box["category_id"] == 2
    ]
    Path("data/blue.json").write_text(json.dumps(document | {"info": {}}))
    prediction = predict("data/blue.json", threshold=0, draw=False)
    assert list(read_files(prediction.results.parent)) == ["detections.json"]

    ground_truth = COCO("data/blue.json")
    coco_eval = COCOeval(ground_truth, ground_truth.loadRes(str(prediction.results)), "bbox")
    coco_eval.evaluate()
    coco_eval.accumulate()
    coco_eval.summarize()
    run_scores = cli("eval", "--test", "blue=data/blue.json", "--json").json["domains"]["blue"]
    file_scores = cli(
        "eval", "--truth", "data/blue.json", "--detections", prediction.results, "--json"
    ).json
    assert coco_eval.stats[1] > 0.2
    assert run_scores["map50"] == pytest.approx(coco_eval.stats[1])
    assert file_scores["domains"]["all"]["map50"] == pytest.approx(coco_eval.stats[1])


def test_applies_per_class_raw_thresholds(cli, run, squares):
    image = squares["val"].parent / "0.png"
    all_records = cli("predict", image, "--threshold", 0, "--raw", "--agnostic-nms", "--json").json
    red, blue = (
        [record for record in all_records if record["category"] == name] for name in ("red", "blue")
    )
    raw_thresholds = {"red": red[2]["score"], "blue": blue[0]["score"]}
    thresholds_json = {
        name: {"raw": threshold, "delivered": 0.0, "pooled": False}
        for name, threshold in raw_thresholds.items()
    }
    (run / "thresholds.json").write_text(json.dumps(thresholds_json))
    write_calibrator(run, PlattCalibrator(2.0, 1.0))

    raw, calibrated = (
        cli("predict", image, "--json", *options).json for options in (["--raw"], [])
    )
    assert raw == [record for record in all_records if record in red[:3] + blue[:1]]
    assert get_column(calibrated, "bbox") == get_column(raw, "bbox")
    odds = np.array([record["score"] / (1 - record["score"]) for record in raw]) ** 2 * np.e
    assert get_column(calibrated, "score") == pytest.approx(odds / (1 + odds))
    assert load(run).predict([image])[0].scores.tolist() == get_column(calibrated, "score")


def test_threshold_option_applies_to_calibrated_scores(cli, run, squares):
    write_calibrator(run, PlattCalibrator(2.0, 1.0))
    (run / "thresholds.json").unlink()
    model, images = load(run), [squares["val"].parent / "0.png"]
    scores = model.predict(images, threshold=0, agnostic_nms=True)[0].scores
    assert model.predict(images, threshold=scores[4])[0].scores.tolist() == scores[:5].tolist()
    assert 0 < len(model.predict(images)[0].scores) == (scores >= 0.3).sum() < len(scores)
    assert cli("predict", *images, "--threshold", 1, "--json").json == []
    assert cli("predict", *images, "--threshold", 50).exit_code == 2


def test_searches_directories_recursively_and_overwrites_nothing(cli, run, squares):
    names = ["in/A.bmp", "in/a.jpg", "in/a.png", "in/b.png", "in/b.jpg/a.png"]
    copy_val_images(squares, *names, "in/.hidden.png", "in/.git/x.png")
    before = read_files("in")
    records = cli("predict", "in", "in/a.png", "--out", "in", "--threshold", 0, "--json").json
    assert {(record["image_id"], record["file_name"]) for record in records} == set(
        enumerate(names, 1)
    )
    assert {(record["category_id"], record["category"]) for record in records} == {
        (1, "red"),
        (2, "blue"),
    }
    assert set(read_files("in/drawn")) == {"A.jpg", "a-2.jpg", "a-3.jpg", "b-2.jpg", "b.jpg/a.jpg"}
    after = read_files("in")
    assert before.items() < after.items()

    second_result = cli("predict", "in", "--out", "in")
    assert second_result.exit_code == 2
    assert "overwrites nothing" in second_result.stderr
    for directory in ("runs/predict", "runs/predict-2"):
        assert "in 5 images" in cli("predict", "in").stdout
        assert len(read_files(directory)) == 6
    assert read_files("in") == after


@pytest.mark.parametrize("stem", ["a" * 251, "é" * 125 + "a"], ids=["ascii", "two-byte"])
def test_deduplicates_maximum_length_file_names(cli, run, squares, stem):
    copy_val_images(squares, f"in/{stem}.png", f"in/{stem}.jpg")
    assert "in 2 images" in cli("predict", "in", "--out", "o").stdout
    assert set(read_files("o/drawn")) == {f"{stem}.jpg", f"{stem[:-2]}-2.jpg"}


def test_visualization_write_error_preserves_results(cli, run, squares, monkeypatch):
    def raise_os_error(*_, **__):
        raise OSError(errno.EINVAL, "invalid file name")

    copy_val_images(squares, "in/a.png", "in/b.png")
    monkeypatch.setattr(PIL.Image.Image, "save", raise_os_error)
    result = cli("predict", "in", "--out", "o", "--threshold", 0)
    assert (result.exit_code, "2 files could not be written" in result.stderr) == (1, True)
    assert set(get_column(json.loads(Path("o/detections.json").read_text()), "image_id")) == {1, 2}


def test_skips_unreadable_image(cli, run, squares):
    copy_val_images(squares, "in/a.png", "in/b.png", "in/c.png")
    Path("in/b.png").write_bytes(Path("in/b.png").read_bytes()[:500])
    result = cli("predict", "in", "--threshold", 0, "--json")
    assert set(get_column(result.json, "file_name")) == {"in/a.png", "in/c.png"}
    assert "b.png: the image cannot be read" in result.stderr
    (skip_reason,) = Path("runs/predict/skipped.txt").read_text().splitlines()
    assert "b.png: the image cannot be read" in skip_reason

    Path("empty").mkdir()
    for invalid_input in ("in/b.png", "empty", "absent.png"):
        assert cli("predict", invalid_input, "--out", "o").exit_code == 2
    assert not read_files("o")


def test_boxes_are_in_upright_pixels(cli, run, squares):
    upright = squares["dusk"].parent / "0.png"
    exif = PIL.Image.Exif()
    exif[0x0112] = 6
    PIL.Image.fromarray(np.rot90(read_image(upright))).save("rotated.png", exif=exif)
    upright_boxes, rotated_boxes = (
        get_column(cli("predict", path, "--threshold", 0, "--json").json, "bbox")
        for path in (upright, "rotated.png")
    )
    assert rotated_boxes == upright_boxes
    assert max(x + width for x, _, width, _ in rotated_boxes) > 128
    assert read_image("runs/predict-2/drawn/rotated.jpg").shape == (128, 192, 3)


def test_decoded_image_count_is_bounded(run, squares, tmp_path, monkeypatch):
    image_references, live_counts = [], []

    def read_tracked_image(*arguments):
        image_references.append(weakref.ref(image := read_image(*arguments)))
        live_counts.append(sum(reference() is not None for reference in image_references))
        return image

    monkeypatch.setattr(frame_sources, "read_image", read_tracked_image)
    for module in (frame_sources, import_module("divalign_cli.api.predict")):
        monkeypatch.setattr(module, "MAX_CHUNK_BYTES", 2 * 64 * 96 * 3)
    assert predict(squares["train"].parent, run, out=tmp_path / "o", scale="fit").images == 48
    assert max(live_counts) <= 10
    assert len(read_files(tmp_path / "o" / "drawn")) == 48


def test_moved_run_without_data_predicts_masks_and_verbatim_class_names(cli, tmp_path):
    classes = ("<script> [bold]", "$x^")
    data = write_squares_dataset(tmp_path / "data", 6, classes=classes)
    overrides = {"model.detector": "mask-rcnn", "train.steps": 12, "model.score_floor": 0.0}
    trained = train(
        "small-fcos", train=data, val=data, overrides=TINY_OVERRIDES | overrides, out="first"
    )
    shutil.move(trained.run, "moved")
    shutil.copy(data.parent / "0.png", "photo")
    shutil.rmtree(data.parent)

    records = cli("predict", "photo", "--run", "moved", "--threshold", 0, "--json").json
    assert set(get_column(records, "category")) == set(classes)
    (detections,) = load("moved").predict(["photo"], threshold=0)
    assert get_column(records, "segmentation") == [
        json.loads(text) for text in detections.segmentations
    ]
    assert np.any(detections.masks)
    visualization = read_image("runs/predict/drawn/photo.jpg").astype(int)
    assert np.abs(visualization - get_class_colour(detections.labels[0])).max(2).min() < 12
