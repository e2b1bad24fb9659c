"""An onnxruntime session for an exported model, callable on an image to get its detections."""

from collections.abc import Iterator
from contextlib import contextmanager

import numpy as np
import onnxruntime  # type: ignore[import-untyped]
import torch

from divalign_cli.engine.export.graph import IMAGE_INPUT_NAME
from divalign_cli.engine.export.letterbox import compute_content_hw, letterbox_image
from divalign_cli.engine.inference.masks import paste_masks
from divalign_cli.errors import RunError
from divalign_cli.structures import Detections, Image

_bindings = onnxruntime.capi.onnxruntime_pybind11_state
_ONNXRUNTIME_ERRORS = (
    _bindings.Fail,
    _bindings.InvalidArgument,
    _bindings.InvalidGraph,
    _bindings.NotImplemented,
    _bindings.RuntimeException,
)


class OnnxSession:
    """Runs a dynamic or static model on the CPU, with the steps that its metadata describes."""

    def __init__(self, model: str | bytes) -> None:
        self._session = create_inference_session(model)
        shape = self._session.get_inputs()[0].shape
        self.size_hw: tuple[int, int] | None = (shape[2], shape[3]) if len(shape) == 4 else None

    def __call__(self, image: Image, with_masks: bool = False) -> Detections:
        with _convert_onnxruntime_errors():
            boxes_xyxy, scores, labels, *mask_outputs = self._session.run(
                None, self.build_input_feed(image)
            )
        original_hw = image.shape[0], image.shape[1]
        if self.size_hw:
            extent = np.array(original_hw[::-1] * 2, np.float32)
            content_extent = np.array(
                compute_content_hw(original_hw, self.size_hw)[::-1] * 2, np.float32
            )
            boxes_xyxy = np.minimum(boxes_xyxy * (extent / content_extent), extent)
            is_in_image = (boxes_xyxy[:, 2:] > boxes_xyxy[:, :2]).all(axis=1)
            return Detections(boxes_xyxy, scores, labels)[(scores > 0) & is_in_image]
        masks = (
            paste_masks(mask_outputs[0], boxes_xyxy, original_hw)
            if mask_outputs and with_masks
            else None
        )
        return Detections(boxes_xyxy, scores, labels, masks)

    def build_input_feed(self, image: Image) -> dict[str, np.ndarray]:
        if self.size_hw is None:
            return {IMAGE_INPUT_NAME: image}
        image_nchw = letterbox_image(image, self.size_hw).transpose(2, 0, 1)[None]
        return {IMAGE_INPUT_NAME: image_nchw.astype(np.float32, "C")}


def create_inference_session(model: str | bytes) -> onnxruntime.InferenceSession:
    """Create a CPU session from a `model` path or serialised bytes, with torch's thread count."""
    options = onnxruntime.SessionOptions()
    options.log_severity_level = 4  # log only fatal errors; the others raise exceptions
    options.intra_op_num_threads = torch.get_num_threads()
    # Idle threads would otherwise keep spinning and slow down later work, such as another session.
    options.add_session_config_entry("session.force_spinning_stop", "1")
    with _convert_onnxruntime_errors():
        return onnxruntime.InferenceSession(model, options, ["CPUExecutionProvider"])


@contextmanager
def _convert_onnxruntime_errors() -> Iterator[None]:
    try:
        yield
    except _ONNXRUNTIME_ERRORS as error:
        raise RunError(f"onnxruntime cannot run the exported detector: {error}") from error
