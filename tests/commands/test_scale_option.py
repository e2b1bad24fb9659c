"""`--scale` in `eval` and `pick`, and `scale="auto"` in frame-by-frame `Model.predict`."""

from pathlib import Path

import numpy as np
import PIL.Image
import pytest
from rectangle_detector import RectangleDetector, paint_images

from divalign_cli import load, read_image
from divalign_cli.engine.inference.predictor import Predictor

OBJECT_SIDE = 16


@pytest.fixture
def rectangle_model(run, monkeypatch):
    """A `Model` with the input settings of `run`, trained at 64x96, and a `RectangleDetector`."""

    def build_predictor(run, device):
        return Predictor(RectangleDetector(OBJECT_SIDE), run.settings.input)

    monkeypatch.setattr(Predictor, "from_run", build_predictor)
    return load(run)


def test_eval_json_reports_scale_that_reproduces_metrics(cli, run):
    def evaluate_domains(scale):
        return cli("eval", "--bootstrap", 0, "--scale", scale, "--json").json["domains"]

    for name, metrics in evaluate_domains("auto").items():
        assert metrics["scale"] == "fit" or metrics["scale"] > 0
        assert evaluate_domains(metrics["scale"])[name] == metrics
    assert [metrics["scale"] for metrics in evaluate_domains(1.5).values()] == [1.5, 1.5]


def test_pick_detects_at_requested_scale(cli, run, squares):
    images = [read_image(squares["val"].with_name(f"{index}.png")) for index in range(16)]
    mosaic = np.vstack([np.hstack(images[start : start + 4]) for start in range(0, 16, 4)])
    Path("wide").mkdir()
    PIL.Image.fromarray(mosaic).save("wide/mosaic.png")
    detection_counts = {}
    for scale in ("fit", "1"):
        result = cli("pick", "wide", "--count", 1, "--scale", scale, "--out", scale, "--json")
        detection_counts[scale] = result.json["detections"]
        assert detection_counts[scale] == len(load(run).predict([mosaic], scale=scale)[0])
    assert detection_counts["1"] > detection_counts["fit"]
    assert cli("pick", "wide", "--scale", "big", "--out", "invalid").exit_code == 2


@pytest.mark.parametrize(
    ("size_hw", "object_side", "fixed_scale"),
    [
        pytest.param((64, 96), OBJECT_SIDE, "fit", id="source-domain"),
        pytest.param((256, 384), 4 * OBJECT_SIDE, "fit", id="sharper-image"),
        pytest.param((256, 384), OBJECT_SIDE, 1, id="wider-scene"),
        pytest.param((64, 96), OBJECT_SIDE / 2, 0.5, id="half-size-objects"),
    ],
)
def test_frame_by_frame_auto_scale_has_bounded_overhead(
    rectangle_model, size_hw, object_side, fixed_scale
):
    frames, detector = paint_images(37, size_hw, object_side), rectangle_model.predictor.detector
    rectangle_model.predict(frames[:1], scale=fixed_scale)
    fixed_pixels_per_frame = detector.pixel_count
    rectangle_model.predict(frames[:1], scale="auto")
    pixel_count = 0
    for frame_index in range(1, 500):
        detector.input_sizes_hw.clear()
        frame = frames[frame_index % len(frames)]
        detections = rectangle_model.predict([frame], threshold=0, scale="auto")
        pixel_count += detector.pixel_count
        assert pixel_count <= 1.2 * frame_index * fixed_pixels_per_frame, frame_index
    assert detections == rectangle_model.predict([frame], threshold=0, scale=fixed_scale)
