"""`divalign export`: each runtime must reproduce the detections of `predict`."""

import json
import re
import shutil
import sys
from dataclasses import replace
from pathlib import Path

import numpy as np
import PIL.Image
import pytest
from tiny import CLASSES, TINY_OVERRIDES, make_tiny_robust_overrides

from divalign_cli import InputError, RunError, evaluate, export, load, read_image, train
from divalign_cli.calibration import IsotonicCalibrator, PlattCalibrator, StoredCalibrator
from divalign_cli.engine.inference.masks import paste_masks
from divalign_cli.loading.geometry import resize_image
from divalign_cli.structures import Detections

onnxruntime = pytest.importorskip("onnxruntime")
pytest.importorskip("onnxscript")

import onnx  # noqa: E402
from runtimes import RUNTIME_LOADERS, find_tensorrt_incompatibilities  # noqa: E402

from divalign_cli.engine.export.parity_check import TorchReference  # noqa: E402
from divalign_cli.engine.export.session import OnnxSession  # noqa: E402

ROOT = Path(__file__).parents[2]
SIZES_HW = [(64, 96), (128, 128), (301, 173), (45, 70), (90, 500), (700, 1001)]
CALIBRATORS = {
    "robust": PlattCalibrator(1.5, 0.5),
    "mask-rcnn": IsotonicCalibrator((0.1, 0.4, 0.9), (0.0, 0.7, 0.8)),
}


@pytest.fixture(scope="module")
def images(squares):
    val_images = (
        read_image(squares["val"].parent / f"{index}.png") for index in range(len(SIZES_HW))
    )
    low_contrast_image = np.random.default_rng(0).integers(123, 126, (80, 100, 3), np.uint8)
    return [*map(resize_image, val_images, SIZES_HW, strict=False), low_contrast_image]


@pytest.fixture(scope="module")
def exported(request, squares, images, tmp_path_factory):
    """A run and its ONNX file, with per-class thresholds at which one image has no detections."""
    family, directory = request.param, tmp_path_factory.mktemp("exported")
    if family == "robust":
        preset, overrides = (
            "robust",
            make_tiny_robust_overrides(directory) | {"train.lr": 0.02, "train.steps": 60},
        )
    else:
        preset = "small-fcos"
        overrides = TINY_OVERRIDES | {
            "model.detector": family,
            "model.standardise": True,
            "train.steps": 30,
        }
    overrides |= {"train.workers": 0, "eval.calibrator": "none", "input.value_range": [7, 900]}
    data = {"train": squares["val"], "val": squares["dusk"], "method": "source-only"}
    run = train(preset, **data, overrides=overrides, out=directory / "run").run
    StoredCalibrator(CALIBRATORS[family], "other", 0.5, 0.3).write_file(run / "calibrator.json")
    predictions = load(run).predict(images, threshold=0, raw=True, scale="fit")
    lowest_scoring = min(predictions, key=lambda detections: detections.scores.max(initial=0))
    thresholds = [
        lowest_scoring.scores[lowest_scoring.labels == label].max(initial=0) + 0.002
        for label in range(2)
    ]
    records = [
        {"raw": float(threshold), "delivered": 0.0, "pooled": False} for threshold in thresholds
    ]
    (run / "thresholds.json").write_text(json.dumps(dict(zip(CLASSES, records, strict=True))))
    return run, export(run, out=directory / "model.onnx").path


@pytest.fixture(scope="module")
def static_model_path(exported):
    """A static model for twice the network's input size, where its resize equals OpenCV's."""
    run, path = exported
    return export(run, out=path.parents[1] / f"{path.parent.name}.onnx", size=(192, 128)).path


def read_docs_example(runtime):
    blocks = re.findall(r"```python\n(.*?)```", (ROOT / "docs/deploy.md").read_text(), re.S)
    (example,) = (block for block in blocks if f"import {runtime}" in block and ".onnx" in block)
    return example


def to_nchw_float(image):
    return image.transpose(2, 0, 1)[None].astype(np.float32, "C")


def assert_same_detections(detect, images, predicted):
    detection_counts = []
    for image, expected in zip(images, predicted, strict=True):
        boxes, scores, labels, *mask_outputs = detect(image)
        assert boxes.shape == expected.boxes_xyxy.shape
        np.testing.assert_allclose(scores, expected.scores, atol=1e-3)
        assert bool(mask_outputs) == (expected.masks is not None)
        detection_counts.append(len(scores))
        if not len(scores):
            continue
        distances = np.abs(expected.boxes_xyxy[:, None] - boxes).max(2)
        matched_indices = (distances + (expected.labels[:, None] != labels)).argmin(
            1
        )  # equal scores may swap
        np.testing.assert_allclose(
            boxes[matched_indices], expected.boxes_xyxy, atol=2e-4 * max(image.shape)
        )
        np.testing.assert_array_equal(labels[matched_indices], expected.labels)
        if mask_outputs:
            pasted = paste_masks(
                mask_outputs[0][matched_indices], boxes[matched_indices], image.shape[:2]
            )
            masks = Detections(boxes, scores, labels, pasted).masks
            assert np.not_equal(masks, expected.masks).sum() <= 0.01 * np.sum(expected.masks)
    assert 0 in detection_counts
    assert np.count_nonzero(detection_counts) >= 3


@pytest.mark.parametrize("runtime", ["onnxruntime", "openvino"])
@pytest.mark.parametrize("exported", CALIBRATORS, indirect=True)
def test_dynamic_model_matches_predict(exported, images, runtime):
    run, path = exported
    assert_same_detections(
        RUNTIME_LOADERS[runtime](path), images, load(run).predict(images, scale="fit")
    )


@pytest.mark.parametrize("runtime", RUNTIME_LOADERS)
@pytest.mark.parametrize("exported", ["robust"], indirect=True)
def test_static_model_matches_predict(exported, static_model_path, images, runtime):
    images = [resize_image(image, (128, 192)) for image in images]
    forward = RUNTIME_LOADERS[runtime](static_model_path)

    def detect(image):
        boxes, scores, labels = forward(to_nchw_float(image))
        assert (boxes.shape, scores.shape, labels.shape) == ((100, 4), (100,), (100,))
        return boxes[scores > 0], scores[scores > 0], labels[scores > 0]

    assert_same_detections(detect, images, load(exported[0]).predict(images, scale="fit"))


@pytest.mark.parametrize("exported", ["robust"], indirect=True)
def test_static_model_uses_only_tensorrt_operators(exported, static_model_path):
    assert find_tensorrt_incompatibilities(static_model_path) == set()
    assert {"If", "NonZero", "dynamic dimension", "UINT8"} <= find_tensorrt_incompatibilities(
        exported[1]
    )


@pytest.mark.parametrize("exported", ["robust"], indirect=True)
def test_docs_opencv_example_matches_predict(
    exported, static_model_path, images, tmp_path, monkeypatch
):
    RUNTIME_LOADERS["opencv"](static_model_path)  # skips the test if OpenCV is too old
    monkeypatch.chdir(tmp_path)
    shutil.copy(static_model_path, "plain.onnx")
    PIL.Image.fromarray(resize_image(images[0], (128, 192))).save("street.jpg", quality=95)
    exec(read_docs_example("cv2").replace("640, 360", "192, 128"), namespace := {})
    (expected,) = load(exported[0]).predict(["street.jpg"], scale="fit")
    assert len(expected.scores)
    np.testing.assert_allclose(namespace["boxes"], expected.boxes_xyxy, atol=0.05)


@pytest.mark.parametrize("exported", ["mask-rcnn"], indirect=True)
def test_rejects_static_export_of_two_stage_detector(exported, tmp_path):
    with pytest.raises(InputError, match="--size needs a one-stage detector"):
        export(exported[0], out=tmp_path / "plain.onnx", size="96x64")
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize("exported", CALIBRATORS, indirect=True)
def test_model_has_metadata_and_no_antialiasing_or_local_paths(exported):
    run, path = exported
    metadata = onnxruntime.InferenceSession(path).get_modelmeta().custom_metadata_map
    assert json.loads(metadata["value_range"]) == [7, 900]
    attributes = [attribute for node in onnx.load(path).graph.node for attribute in node.attribute]
    # OpenVINO silently ignores `antialias`.
    assert not any(attribute.i for attribute in attributes if attribute.name == "antialias")
    content = path.read_bytes()
    for directory in (run.parent, ROOT, sys.prefix):
        assert str(directory).encode() not in content
    assert {file.name for file in path.parent.glob("*onnx*")} == {"model.onnx"}


@pytest.mark.parametrize("exported", ["mask-rcnn"], indirect=True)
def test_parity_check_rejects_wrong_boxes_scores_labels_and_masks(exported, images):
    run, path = exported
    model, session = load(run), OnnxSession(str(path))
    raw_detections = model.predict(images, threshold=0, raw=True)
    assert TorchReference(images, raw_detections).check_parity(session, model.postprocessor) > 0
    for field in ("boxes_xyxy", "scores", "labels", "segmentations"):
        permuted = [
            replace(detections, **{field: np.roll(getattr(detections, field), 7, 0)})
            for detections in raw_detections
        ]
        with pytest.raises(RunError, match="agrees with PyTorch on only"):
            TorchReference(images, permuted).check_parity(session, model.postprocessor)


def test_raw_fcos_export_and_docs_examples_match_predict(cli, run, squares, images):
    StoredCalibrator(PlattCalibrator(3.0, 2.0), "other", 0.5, 0.3).write_file(
        run / "calibrator.json"
    )
    (run / "thresholds.json").unlink()
    onnx.save(onnx.ModelProto(producer_name="divalign"), "model.onnx")
    result = cli("export", "--out", "model.onnx", "--raw", "--threshold", 0.25)
    assert result.exit_code == 0, result.stderr
    assert "min(64 / short side, 128 / long side)" in result.stdout
    assert '{"red": 0.25, "blue": 0.25}' in result.stdout
    first_words = [line.split()[0] for line in result.stderr.splitlines()]
    assert first_words == ["Using", "Exporting", "onnxruntime", "mAP50", "Wrote"]
    model = load(run)
    predicted = model.predict(images, threshold=0.25, raw=True)
    assert_same_detections(RUNTIME_LOADERS["onnxruntime"]("model.onnx"), images, predicted)

    shutil.copy(squares["dusk"].parent / "0.png", "street.jpg")
    (expected,) = model.predict(["street.jpg"], threshold=0.25, raw=True)
    assert len(expected.scores)
    namespace = {}
    for runtime in ("onnxruntime", "openvino"):
        pytest.importorskip(runtime)
        exec(read_docs_example(runtime), namespace)
        np.testing.assert_allclose(namespace.pop("scores"), expected.scores, atol=1e-4)
    assert namespace["classes"] == list(CLASSES)


def assert_similar_detections(outputs, expected):
    """Assert that the top-scoring detection of each class is approximately equal."""
    boxes, scores, labels = outputs
    assert len(expected.scores)
    for label in np.unique(expected.labels):
        expected_index, actual_index = (
            np.argmax(expected.labels == label),
            np.argmax(labels == label),
        )
        assert labels[actual_index] == label
        np.testing.assert_allclose(boxes[actual_index], expected.boxes_xyxy[expected_index], atol=4)
        np.testing.assert_allclose(scores[actual_index], expected.scores[expected_index], atol=0.05)


def test_int8_export_quantizes_convolutions_and_reports_val_metrics(cli, run, images):
    original_files = {path: path.read_bytes() for path in run.glob("*.json")}
    result = cli("export", "--out", "model.onnx", "--int8", "--size", "96x64", "--raw")
    assert result.exit_code == 0, result.stderr
    first_words = [line.split()[0] for line in result.stderr.splitlines()]
    assert first_words == ["Using", "Exporting", "Converting", "onnxruntime", "mAP50", "Wrote"]
    assert original_files == {path: path.read_bytes() for path in run.glob("*.json")}
    map50_by_precision = dict(re.findall(r"^ *(fp32|int8) +([\d.]+) ", result.stdout, re.M))
    expected = 100 * evaluate(run).domains["val"].get_value("map50")
    assert float(map50_by_precision["fp32"]) == pytest.approx(expected, abs=0.1)
    assert float(map50_by_precision["int8"]) == pytest.approx(expected, abs=3)

    nodes = onnx.load("model.onnx").graph.node
    dequantized_names = {node.output[0] for node in nodes if node.op_type == "DequantizeLinear"}
    stem, *other_convolutions = (
        node for node in nodes if node.op_type == "Conv" and "backbone" in node.name
    )
    assert stem.input[1] not in dequantized_names
    assert other_convolutions
    assert all({*node.input[:2]} <= dequantized_names for node in other_convolutions)
    (expected,) = load(run).predict(images[:1], raw=True)
    for runtime in ("onnxruntime", "openvino"):
        assert_similar_detections(
            RUNTIME_LOADERS[runtime]("model.onnx")(to_nchw_float(images[0])), expected
        )


def test_int8_export_of_stored_default_run_preserves_accuracy(squares, tmp_path):
    run = shutil.copytree(ROOT / "tests/stored/format-1", tmp_path / "run")
    with pytest.raises(InputError, match="Pass --val DATA"):  # its val path does not exist
        export(run, out=tmp_path / "model.onnx", int8=True)
    export_result = export(
        run, out=tmp_path / "model.onnx", int8=True, val=squares["val"], raw=True
    )
    assert export_result.verified_detection_count > 100
    assert export_result.int8.fp32.scores.get_value("map50") > 0.5
    assert abs(export_result.int8.map50_drop) < 0.03
    assert "MatMulInteger" in {node.op_type for node in onnx.load(export_result.path).graph.node}
    image = read_image(run / "image.png")
    (expected,) = load(run).predict([image], raw=True)
    for runtime in ("onnxruntime", "openvino"):
        assert_similar_detections(RUNTIME_LOADERS[runtime](export_result.path)(image), expected)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        *((["--size", size], "as in 640x360") for size in ("640", "0x64", "64x9000", "6.5x64")),
        (["--val", "absent.json"], "absent.json"),
        (["--int8", "--val", "absent.json"], "absent.json"),
    ],
)
def test_rejects_invalid_options(cli, run, options, message):
    result = cli("export", "--out", "model.onnx", *options)
    assert (result.exit_code, message in result.stderr) == (2, True), result.stderr
    assert not Path("model.onnx").exists()


@pytest.mark.parametrize("name", ["notes.onnx", "runs/squares/model.safetensors"])
def test_does_not_overwrite_non_onnx_files(cli, run, name):
    Path("notes.onnx").write_text("my notes")
    before = Path(name).read_bytes()
    assert cli("export", "--out", name).exit_code == 2
    assert Path(name).read_bytes() == before


def test_error_names_missing_onnx_dependency(cli, run, monkeypatch):
    monkeypatch.setitem(sys.modules, "onnxscript", None)
    result = cli("export", "--out", "model.onnx")
    assert result.exit_code == 2
    assert 'needs onnxscript. Install the extra: pip install ".[onnx]"' in result.stderr
