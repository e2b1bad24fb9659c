"""Deployed output: one box per object, no limit above the thresholds, undistorted exports."""

import json
import re
from dataclasses import replace
from pathlib import Path

import numpy as np
import PIL.Image
import pytest
import torch
from tiny import (
    CLASSES,
    FAMILIES,
    build_tiny_detector,
    make_noise_images,
    make_tiny_settings,
    write_squares_dataset,
)
from torchvision.ops import box_iou, nms

from divalign_cli import InputError, RunError, audit, evaluate, export, load, predict, read_image
from divalign_cli.datasets import ReadOptions, load_dataset
from divalign_cli.engine.export.accuracy_check import AccuracyCheck, load_validation_set
from divalign_cli.engine.export.letterbox import StaticGeometry
from divalign_cli.engine.inference.agnostic_nms import (
    compute_agnostic_nms_mask,
    find_coinciding_classes,
)
from divalign_cli.engine.inference.postprocessing import PostProcessor
from divalign_cli.engine.inference.torch_detector import TorchDetector
from divalign_cli.runs import find_run
from divalign_cli.structures import Detections, DetectionTable


def set_run_setting(run, key, value):
    path = run / "settings.toml"
    path.write_text(re.sub(rf"(?m)^{key} = .*$", f"{key} = {value}", path.read_text(), count=1))


def set_raw_thresholds(run, raw_score):
    record = {"raw": raw_score, "delivered": raw_score, "pooled": False}
    (run / "thresholds.json").write_text(json.dumps(dict.fromkeys(CLASSES, record)))


def count_coinciding_pairs(boxes_xyxy):
    boxes = torch.tensor(boxes_xyxy)
    return int((box_iou(boxes, boxes) > 0.7).triu(1).sum())


@pytest.fixture
def val_images(squares):
    return [read_image(squares["val"].parent / f"{index}.png") for index in range(24)]


@pytest.fixture
def onnx():
    pytest.importorskip("onnxruntime")
    pytest.importorskip("onnxscript")
    return pytest.importorskip("onnx")


def test_agnostic_nms_matches_torchvision_in_each_image():
    rng = np.random.default_rng(0)
    corners = rng.uniform(0, 40, (3, 300, 2))
    boxes = np.concatenate([corners, corners + rng.uniform(25, 35, (3, 300, 2))], axis=2)
    per_image = [Detections(item, rng.random(300), rng.integers(3, size=300)) for item in boxes]
    keep_masks = compute_agnostic_nms_mask(DetectionTable.from_detections(per_image), 0.7)
    for detections, keep_mask in zip(per_image, keep_masks.reshape(3, -1), strict=True):
        expected = nms(torch.tensor(detections.boxes_xyxy), torch.tensor(detections.scores), 0.7)
        assert np.flatnonzero(keep_mask).tolist() == sorted(expected.tolist())
        assert 20 < len(expected) < 250


@pytest.mark.parametrize(
    ("threshold", "agnostic_nms", "expected_labels"),
    [
        (None, None, [0]),
        (None, False, [0, 1]),
        (0, None, [0, 1]),
        ({"*": 0}, None, [0, 1]),
        (0, True, [0]),
        ({"cycle": 0}, None, [0]),
        ({"motorbike": 0.9}, None, []),  # NMS precedes the thresholds
    ],
)
def test_options_select_agnostic_nms(threshold, agnostic_nms, expected_labels):
    boxes = np.array([[10.0, 10, 50, 50], [11, 10, 50, 51]])
    detections = Detections(boxes, np.array([0.83, 0.66]), np.array([0, 1]))
    processor = PostProcessor(None, np.full(2, 0.5), ("motorbike", "cycle"), agnostic_nms=True)
    deployed = processor.apply_options(threshold, False, agnostic_nms)(detections)
    assert deployed.labels.tolist() == expected_labels


@pytest.mark.parametrize(("pair_count", "expected"), [(0, []), (1, []), (4, [CLASSES])])
def test_only_recurring_label_pairs_count_as_coinciding(tmp_path, pair_count, expected):
    path = write_squares_dataset(tmp_path, 10)
    coco = json.loads(path.read_text())
    for index in range(pair_count):
        coco["annotations"][2 * index + 1]["bbox"] = coco["annotations"][2 * index]["bbox"]
    path.write_text(json.dumps(coco))
    assert find_coinciding_classes(load_dataset(path, "train", ReadOptions()), 0.7) == expected


def test_predict_and_eval_deploy_the_same_boxes_and_ap_keeps_all(cli, run, squares, val_images):
    set_raw_thresholds(run, 0.06)  # low enough for both classes on one object
    model, scores = load(run), evaluate(run).domains["val"]
    deployed, per_class = model.predict(val_images), model.predict(val_images, agnostic_nms=False)
    assert sum(count_coinciding_pairs(item.boxes_xyxy) for item in deployed) == 0
    assert sum(count_coinciding_pairs(item.boxes_xyxy) for item in per_class) > 0
    assert scores.deployed.overall.precision * sum(map(len, deployed)) == pytest.approx(
        scores.deployed.overall.recall * 48
    )
    records = cli("predict", squares["val"], "--no-draw", "--json", "--no-agnostic-nms").json
    assert len(records) == sum(map(len, per_class))

    record = json.loads((run / "run.json").read_text())
    del record["agnostic_nms"]
    (run / "run.json").write_text(json.dumps(record))
    assert load(run).predict(val_images) == per_class
    per_class_scores = evaluate(run).domains["val"]
    assert per_class_scores.values == scores.values
    assert per_class_scores.deployed.overall.precision < scores.deployed.overall.precision


@pytest.mark.parametrize("family", FAMILIES)
def test_every_family_returns_all_detections_from_uncapped_score(family):
    def build_detector(max_detections):
        settings = make_tiny_settings(
            family, model__max_detections=max_detections, model__score_floor=0
        )
        return TorchDetector(build_tiny_detector(settings).eval(), CLASSES)

    arguments, detector = (make_noise_images(1), [1.0]), build_detector(3)
    (expected,) = build_detector(100).detect(*arguments)
    uncapped_score = float(expected.scores[9:11].mean())
    (actual,) = detector.lift_detection_limit(uncapped_score).detect(*arguments)
    np.testing.assert_allclose(actual.boxes_xyxy, expected.boxes_xyxy[:10], atol=1e-3)
    assert len(detector.detect(*arguments)[0]) == 3


def test_max_detections_does_not_limit_predict_or_eval(run, squares, val_images, tmp_path):
    set_raw_thresholds(run, 0.3)
    expected = load(run).predict(val_images)
    assert sum(map(len, expected)) > 40  # each image has two objects
    set_run_setting(run, "max_detections", 1)
    for actual, uncapped in zip(load(run).predict(val_images), expected, strict=True):
        np.testing.assert_allclose(actual.boxes_xyxy, uncapped.boxes_xyxy, atol=1e-3)
    result = predict(squares["val"], run, out=tmp_path / "out", draw=False)
    assert result.detections == sum(map(len, expected))

    set_raw_thresholds(run, 0.06)
    detection_count = sum(map(len, load(run).predict(val_images)))
    assert detection_count > 4 * 24  # AP's limit is twice the object count
    deployed = evaluate(run).domains["val"].deployed.overall
    assert deployed.precision * detection_count == pytest.approx(deployed.recall * 48)


def test_max_detections_does_not_limit_confident_detections_in_audit(run, val_images, tmp_path):
    set_raw_thresholds(run, 0.3)
    set_run_setting(run, "max_detections", 1)
    PIL.Image.fromarray(val_images[0]).save(path := tmp_path / "a.png")
    (expected,) = load(run).predict([path])
    assert len(expected) > 1
    page = audit(path, run, out=tmp_path / "out").page.read_text(encoding="utf-8")
    assert f"Detections: {len(expected)}." in page


def test_dynamic_export_is_uncapped_and_agnostic_without_data(onnx, cli, run, val_images):
    from divalign_cli.engine.export.session import OnnxSession

    set_run_setting(run, "max_detections", 1)
    set_run_setting(run, "val", '"/missing/val.json"')
    set_raw_thresholds(run, 0.06)
    Path("model.onnx").write_text("notes")
    result = cli("export", "--out", "model.onnx", "--force")
    assert result.exit_code == 0, result.stderr
    assert "could not be checked" in " ".join(result.stderr.split())
    session = OnnxSession("model.onnx")
    for image, expected in zip(val_images, load(run).predict(val_images[:8]), strict=False):
        assert len(expected) > 1
        np.testing.assert_allclose(session(image).scores, expected.scores, atol=1e-4)


def test_square_export_of_wide_run_follows_its_metadata(onnx, run, val_images, tmp_path):
    import onnxruntime

    set_raw_thresholds(run, 0.06)
    result = export(run, out=tmp_path / "model.onnx", size="192x192")
    assert "pad it at the right and bottom with 114" in result.metadata["input"]
    assert "resize to 96x96" in result.metadata["preprocessing"]  # the run has 96x64 images
    assert result.metadata["max_detections"] == "100"
    assert result.accuracy.onnx_map50 > 0.9 * result.accuracy.torch_map50 > 0.7

    canvas = PIL.Image.new("RGB", (192, 192), (114, 114, 114))
    canvas.paste(PIL.Image.fromarray(val_images[0]).resize((192, 128)))
    image = np.asarray(canvas, np.float32).transpose(2, 0, 1)[None].copy()
    boxes, scores, _ = onnxruntime.InferenceSession(result.path).run(None, {"image": image})
    assert count_coinciding_pairs(boxes[scores > 0]) == 0
    (expected,) = load(run).predict(val_images[:1])
    ious = box_iou(torch.tensor(expected.boxes_xyxy[:2]), torch.tensor(boxes[:2] / 2))
    assert ious.amax(1).min() > 0.7


def test_static_geometry_uses_val_for_run_without_aspect_ratio(run):
    record = json.loads((run / "run.json").read_text())
    assert record.pop("aspect_ratio") == 1.5
    (run / "run.json").write_text(json.dumps(record))
    older_run = find_run(run)
    val = load_validation_set(older_run, None)
    assert StaticGeometry.from_run(older_run, (640, 640), val).network_hw == (96, 96)
    with pytest.raises(InputError, match="nearly all padding"):
        StaticGeometry.from_run(older_run, (16, 4096), val)


def test_accuracy_check_rejects_model_with_distorted_boxes(run):
    predictor = load(run).predictor
    val = load_validation_set(find_run(run), None)
    check = AccuracyCheck.from_predictor(find_run(run), predictor, val)

    def detect_distorted(image):
        (detections,) = predictor.predict_images([image])
        return replace(detections, boxes_xyxy=detections.boxes_xyxy * [1, 2, 1, 2])

    with pytest.raises(RunError, match="No file was written"):
        check.compare_model(detect_distorted)


@pytest.mark.parametrize(
    ("producer", "graph_name", "precision", "is_divalign_export"),
    [
        ("pytorch", "main_graph", "fp32", False),
        ("onnx.quantize", "divalign", "fp32", False),  # the user's own quantisation of an export
        ("onnx.quantize", "divalign", "int8", True),
        ("divalign", "divalign", "fp32", True),
    ],
)
def test_export_replaces_only_its_own_models(
    onnx, tmp_path, producer, graph_name, precision, is_divalign_export
):
    graph = onnx.helper.make_graph(
        [onnx.helper.make_node("Relu", ["x"], ["y"])], graph_name, [], []
    )
    model = onnx.helper.make_model(graph, producer_name=producer)
    onnx.helper.set_model_props(model, {"precision": precision})
    onnx.save(model, path := tmp_path / "model.onnx")
    with pytest.raises(InputError) as error:
        export(tmp_path / "missing-run", out=path)
    assert ("--force" not in str(error.value)) == is_divalign_export
    assert onnx.load(path) == model
