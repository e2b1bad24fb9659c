"""The metadata of an exported model, which documents its input, outputs and processing steps."""

import json

from divalign_cli.engine.export.letterbox import PAD_VALUE, StaticGeometry
from divalign_cli.engine.inference.postprocessing import PostProcessor
from divalign_cli.runs import Run

_HIGH_BIT_DEPTH_DESCRIPTION = (
    " For an image of more than 8 bits, with `value_range` as [black, white], pass "
    "round(255 * clip((value - black) / (white - black), 0, 1))."
)
_OUTPUTS_DESCRIPTION = (
    "boxes: float32 (N, 4), x1, y1, x2, y2 in the pixels of `image`. "
    "scores: float32 (N,), best first. labels: int64 (N,), positions in `classes`."
)
_MASKS_DESCRIPTION = (
    " masks: float32 (N, M, M), probabilities on a grid that spans each box; cut at 0.5."
)


def build_model_metadata(
    run: Run, postprocessing: PostProcessor, geometry: StaticGeometry | None, int8: bool
) -> dict[str, str]:
    """Return the ONNX metadata properties. `geometry` is None for a dynamic graph."""
    classes = run.record.classes
    input_settings, model_settings = run.settings.input, run.settings.model
    thresholds = postprocessing.calibrate_scores(postprocessing.thresholds).round(4).tolist()
    if geometry:
        height, width = geometry.size_hw
        network_height, network_width = geometry.network_hw
        input_description = (
            f"float32 (1, 3, {height}, {width}), RGB from 0 to 255, turned upright by its EXIF "
            f"orientation. Keep its aspect ratio: resize it by r = min({width} / its width, "
            f"{height} / its height), and pad it at the right and bottom with {PAD_VALUE} to "
            f"{width}x{height}. Do not stretch or normalise it."
        )
        is_resized = geometry.network_hw != geometry.size_hw
        resize_description = f"resize to {network_width}x{network_height}; " * is_resized
        postprocessing_description = (
            "Keep the rows whose score is above 0; suppression and thresholds are in the graph. "
            "Divide the boxes by r, clip them to your image, and drop those that are then empty."
        )
        scope_description = " on images with the aspect ratio of the training images"
        limit_description = str(model_settings.max_detections)
    else:
        input_description = (
            "uint8 (height, width, 3), RGB, turned upright by its EXIF orientation, at its own "
            "size. Do not resize, pad or normalise it."
        )
        resize_description = (
            f"scale by min({input_settings.short_side} / short side, "
            f"{input_settings.max_aspect * input_settings.short_side:g} / long side), "
            "averaging whole blocks and then bilinear as OpenCV does; "
        )
        postprocessing_description = "None; suppression and thresholds are in the graph."
        scope_description, limit_description = "", _describe_dynamic_limit(run, postprocessing)
    statistics_source = "the image's own" if model_settings.standardise else "the backbone's"
    calibrator = postprocessing.calibrator
    if value_range := input_settings.value_range:
        input_description += _HIGH_BIT_DEPTH_DESCRIPTION
    return {
        "input": f"image: {input_description}",
        **({"value_range": json.dumps(value_range)} if value_range else {}),
        "preprocessing": f"In the graph: {resize_description}normalise with {statistics_source} "
        "mean and contrast; pad with zeros at the right and bottom. It makes no tiles, so it "
        f"gives what `divalign predict --scale fit` gives{scope_description}.",
        "outputs": _OUTPUTS_DESCRIPTION + _MASKS_DESCRIPTION * model_settings.has_masks,
        "postprocessing": postprocessing_description,
        "classes": json.dumps(classes, ensure_ascii=False),
        "calibration": calibrator.format_description() if calibrator else "none",
        "thresholds": json.dumps(dict(zip(classes, thresholds, strict=True)), ensure_ascii=False),
        "max_detections": limit_description,
        "agnostic_nms": json.dumps(postprocessing.agnostic_nms),
        "precision": "int8" if int8 else "fp32",
    }


def _describe_dynamic_limit(run: Run, postprocessing: PostProcessor) -> str:
    model_settings, uncapped_score = run.settings.model, postprocessing.uncapped_score
    description = "unlimited"
    if postprocessing.thresholds.min() < uncapped_score:
        description = str(model_settings.max_detections)
        if uncapped_score <= 1:
            description += f", and all others with a raw score of at least {uncapped_score:.4g}"
    if model_settings.detector.endswith("rcnn"):
        description += ", from a fixed number of region proposals"
    return description
