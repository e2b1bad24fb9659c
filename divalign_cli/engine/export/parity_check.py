"""Verification that an exported model in onnxruntime reproduces PyTorch's detections."""

from dataclasses import dataclass, replace
from typing import Self

import numpy as np
import torch

from divalign_cli.demo.scenes import render_sample_image
from divalign_cli.engine.export.letterbox import StaticGeometry
from divalign_cli.engine.export.session import OnnxSession
from divalign_cli.engine.export.static_graph import resize_to_input_size
from divalign_cli.engine.inference.postprocessing import PostProcessor
from divalign_cli.engine.inference.predictor import Predictor
from divalign_cli.errors import RunError
from divalign_cli.loading.geometry import resize_image
from divalign_cli.structures import Detections, Image

_BOX_TOLERANCE = 1e-3  # fraction of the image's long side
_SCORE_TOLERANCE = 2e-3  # in raw scores
_FP32_TOLERANCE = 2e-5  # in calibrated scores
_MIN_MASK_IOU = 0.9
# Rounding decides ties and scores at a threshold, so some mismatches are allowed: a fixed count
# plus a fraction of the detections.
_ALLOWED_MISMATCH_COUNT = 2
_ALLOWED_MISMATCH_FRACTION = 0.1


@dataclass(frozen=True)
class TorchReference:
    """Sample images and PyTorch's raw detections on them, which an exported model must match."""

    images: list[Image]
    raw_detections: list[Detections]

    @classmethod
    def from_predictor(cls, predictor: Predictor, geometry: StaticGeometry | None) -> Self:
        """Run `predictor` on synthetic images.

        With a static `geometry` there is one image of its size. With None there are two: one that
        the model downscales and one that it upscales.
        """
        short_side = predictor.input_settings.short_side
        if geometry is None:
            relative_sizes_hw = (2.3, 3.3), (0.9, 0.7)
            images = [
                _render_noisy_sample((int(height * short_side), int(width * short_side)))
                for height, width in relative_sizes_hw
            ]
            return cls(images, predictor.predict_images(images))
        # The static graph's resize rounds differently from OpenCV's, so PyTorch gets its output.
        image = _render_noisy_sample(geometry.size_hw)
        resized_nchw = resize_to_input_size(
            torch.from_numpy(image).permute(2, 0, 1)[None].float(), geometry.network_hw
        )
        resized_image = resized_nchw[0].permute(1, 2, 0).byte().contiguous().numpy()
        (detections,) = predictor.detector.detect([resized_image], [1.0])
        scale_factors = np.tile(np.divide(geometry.size_hw, resized_image.shape[:2])[::-1], 2)
        return cls([image], [replace(detections, boxes_xyxy=detections.boxes_xyxy * scale_factors)])

    def check_parity(self, session: OnnxSession, postprocessing: PostProcessor) -> int:
        """Return the number of reference detections that `session` reproduces.

        Raises `RunError` if too many differ from the reference after `postprocessing`.
        """
        verified_count = 0
        for image, reference in zip(self.images, self.raw_detections, strict=True):
            actual = session(image, with_masks=True)
            is_match = _compare_detections(
                postprocessing.filter_detections(reference), actual, image, postprocessing
            )
            match_count = int(min(is_match.any(0).sum(), is_match.any(1).sum()))
            detection_count = max(is_match.shape)
            # A static graph has a fixed number of candidates, so it may return fewer detections.
            if session.size_hw and len(actual):
                detection_count = len(actual)
            is_tied = _are_all_scores_tied(reference, actual.scores, postprocessing)
            max_mismatches = _ALLOWED_MISMATCH_COUNT + _ALLOWED_MISMATCH_FRACTION * detection_count
            if detection_count - match_count > max_mismatches and not is_tied:
                raise RunError(
                    f"The exported detector agrees with PyTorch on only {match_count} of "
                    f"{detection_count} detections in a sample image, so no file was written. "
                    "Use `divalign predict`, or train with another model.backbone."
                )
            verified_count += match_count
        return verified_count


def _render_noisy_sample(size_hw: tuple[int, int]) -> Image:
    """Render a demo scene with added noise, because uniform regions produce tied scores."""
    scene = resize_image(render_sample_image(0), size_hw)
    return (0.8 * scene + np.random.default_rng(0).integers(50, size=scene.shape)).astype(np.uint8)


def _compare_scores(
    raw_scores: np.ndarray, actual_scores: np.ndarray, postprocessing: PostProcessor
) -> np.ndarray:
    """Return the (len(raw_scores), len(actual_scores)) mask of pairs equal after calibration.

    The tolerance is applied to the raw scores, because a steep calibrator amplifies differences.
    """
    low, high = (
        postprocessing.calibrate_scores(raw_scores + offset)
        for offset in (-_SCORE_TOLERANCE, _SCORE_TOLERANCE)
    )
    return (low[:, None] - _FP32_TOLERANCE <= actual_scores) & (
        actual_scores <= high[:, None] + _FP32_TOLERANCE
    )


def _are_all_scores_tied(
    reference: Detections, actual_scores: np.ndarray, postprocessing: PostProcessor
) -> bool:
    """Return whether all reference and actual scores are equal within the tolerance.

    An undertrained head scores every location equally, so rounding alone selects its boxes.
    """
    is_close = _compare_scores(reference.scores, actual_scores, postprocessing)
    return bool(is_close.size and is_close.all())


def _compare_detections(
    expected: Detections, actual: Detections, image: Image, postprocessing: PostProcessor
) -> np.ndarray:
    """Return an (expected, actual) matrix of the pairs equal in label, box, score and mask."""
    box_errors = np.abs(expected.boxes_xyxy[:, None] - actual.boxes_xyxy).max(2) / max(image.shape)
    is_match = (expected.labels[:, None] == actual.labels) & (box_errors <= _BOX_TOLERANCE)
    is_match &= _compare_scores(expected.scores, actual.scores, postprocessing)
    if actual.segmentations is not None:
        for row, column in np.argwhere(is_match):
            expected_mask = next(expected[np.array([row])].iter_masks())
            actual_mask = next(actual[np.array([column])].iter_masks())
            intersection, union = (
                (expected_mask & actual_mask).sum(),
                (expected_mask | actual_mask).sum(),
            )
            is_match[row, column] = intersection >= _MIN_MASK_IOU * union
    return is_match
