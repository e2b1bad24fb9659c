"""Each component of an exported graph, tested against its reference implementation."""

import json
import platform
from dataclasses import replace

import numpy as np
import pytest
import torch
from torch.nn.functional import gelu, interpolate
from torchvision.ops import batched_nms

from divalign_cli import calibrate
from divalign_cli.calibration import IsotonicCalibrator, PlattCalibrator, TemperatureCalibrator
from divalign_cli.engine.export.int8_validation import Int8Validator, TimedDetections
from divalign_cli.engine.inference.cached_predictor import CachedPredictor
from divalign_cli.engine.inference.postprocessing import PostProcessor
from divalign_cli.loading.geometry import compute_input_hw, resize_image
from divalign_cli.runs import find_run
from divalign_cli.settings import ResolvedInputSettings

onnxruntime = pytest.importorskip("onnxruntime")
pytest.importorskip("onnxscript")

import onnx  # noqa: E402

from divalign_cli.engine.export.calibration_graph import build_calibration_graph  # noqa: E402
from divalign_cli.engine.export.operator_rewrites import OperatorRewriteMode  # noqa: E402
from divalign_cli.engine.export.resize_graph import build_resize_graph  # noqa: E402
from divalign_cli.engine.export.static_graph import compute_cluster_nms_mask, resize_to_input_size  # noqa: E402


def create_session(graph):
    opsets = [onnx.helper.make_opsetid("", 18)]
    model = onnx.helper.make_model(graph, opset_imports=opsets, ir_version=8)
    return onnxruntime.InferenceSession(model.SerializeToString())


def test_dynamic_and_static_resize_match_opencv():
    session, rng = create_session(build_resize_graph().graph), np.random.default_rng(0)
    settings = ResolvedInputSettings(short_side=64, max_aspect=1.7)
    constants = {"short_side": np.array(64.0), "max_aspect": np.array(1.7)}
    sizes_hw = [(1, 1), (1, 900), (64, 96), (131, 193), *rng.integers(2, 700, (30, 2)).tolist()]
    for size_hw in sizes_hw:
        image = rng.integers(0, 256, (*size_hw, 3), np.uint8)
        expected = resize_image(image, compute_input_hw(*size_hw, settings)).astype(int)
        pixel_errors = np.abs(session.run(None, {"image": image} | constants)[0] - expected)
        assert pixel_errors.max() <= (0 if platform.machine() in ("x86_64", "AMD64") else 2)
        static_output = resize_to_input_size(
            torch.from_numpy(image).permute(2, 0, 1)[None].float(), expected.shape[:2]
        )
        np.testing.assert_allclose(static_output[0].permute(1, 2, 0), expected, atol=2, rtol=0)


@pytest.mark.parametrize("size_hw", [(12, 24), (37, 37), (2, 90), (1, 38)])
def test_operator_rewrites_match_torch(size_hw):
    feature_maps = torch.randn((1, 5, 37, 37), generator=torch.manual_seed(0))

    def resize_and_gelu():
        return interpolate(feature_maps, size=size_hw, mode="bicubic", antialias=True), gelu(
            feature_maps
        )

    with OperatorRewriteMode():
        rewritten = resize_and_gelu()
    torch.testing.assert_close(rewritten, resize_and_gelu(), atol=5e-5, rtol=0)


@pytest.mark.parametrize("seed", range(5))
def test_cluster_nms_matches_torchvision(seed):
    torch.manual_seed(seed)
    corners, labels = torch.rand(500, 2) * 0.4, torch.randint(3, (500,))
    boxes = torch.cat([corners, corners + 0.2 + torch.rand(500, 2) * 0.2], 1)
    expected = batched_nms(boxes, torch.linspace(1, 0.1, 500), labels, 0.5)
    assert 10 < len(expected) < 250
    assert (
        compute_cluster_nms_mask(boxes, labels, 0.5).nonzero()[:, 0].tolist() == expected.tolist()
    )


@pytest.mark.parametrize(
    "calibrator",
    [
        PlattCalibrator(1.5, 0.5),
        TemperatureCalibrator(0.7),
        IsotonicCalibrator((0.1, 0.4, 0.9), (0.0, 0.7, 0.8)),
        IsotonicCalibrator((0.0,), (0.4,)),
    ],
    ids=repr,
)
def test_calibration_graph_matches_calibrator_and_zeroes_only_padding(calibrator):
    graph, constants = build_calibration_graph(calibrator)
    raw = np.linspace(0, 1, 41, dtype=np.float32)
    (scores,) = create_session(graph).run(None, {"raw": raw} | constants)
    np.testing.assert_allclose(scores[1:], calibrator(raw[1:]), atol=1e-6)
    assert (scores > 0).tolist() == (raw > 0).tolist()


@pytest.fixture
def timed_detections(run):
    """The run's detections on val, and those of a model whose scores are half as high."""
    calibrate(run, method="platt")
    table = CachedPredictor(find_run(run), "cpu").predict_dataset(
        Int8Validator.from_run(find_run(run), None).ground_truth
    )
    return TimedDetections(table, 1), TimedDetections(replace(table, scores=table.scores / 2), 1)


def refit_postprocessing(run, fp32, int8, val=None):
    """Return the run's post-processing, the int8 one, and the names of the refitted components."""
    original = PostProcessor.from_run(find_run(run))
    return original, *Int8Validator.from_run(find_run(run), val).refit_postprocessing(
        original, fp32, int8
    )


def test_skips_refit_for_unchanged_scores_or_training_images(run, timed_detections, squares):
    for original, refitted, refitted_components in (
        refit_postprocessing(run, timed_detections[0], timed_detections[0]),
        refit_postprocessing(run, *timed_detections, squares["train"]),
    ):
        assert (refitted_components, refitted.calibrator) == ((), original.calibrator)
        assert refitted.thresholds.tolist() == original.thresholds.tolist()


def test_refits_calibrator_when_no_score_reaches_threshold(run, timed_detections):
    table = timed_detections[0].detections
    original, refitted, refitted_components = refit_postprocessing(
        run, timed_detections[0], TimedDetections(replace(table, scores=table.scores / 5), 1)
    )
    assert original.calibrate_scores(table.scores / 5).max() < 0.3
    assert "calibrator" in refitted_components
    assert refitted.calibrate_scores(table.scores / 5).max() > 0.7


def test_refit_compensates_shifted_scores_and_preserves_edited_thresholds(run, timed_detections):
    stored = json.loads((run / "thresholds.json").read_text())
    stored["blue"]["raw"] = 0.125
    (run / "thresholds.json").write_text(json.dumps(stored))
    original, refitted, refitted_components = refit_postprocessing(run, *timed_detections)
    assert refitted_components == ("calibrator", "thresholds")
    assert refitted.thresholds.tolist() == [stored["red"]["raw"] / 2, 0.125]
    raw = timed_detections[0].detections.scores
    np.testing.assert_allclose(
        refitted.calibrate_scores(raw / 2), original.calibrate_scores(raw), atol=0.1
    )
