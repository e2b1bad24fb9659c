"""`--scale auto` for frames that arrive one at a time, as a live camera's do."""

import threading
from collections import OrderedDict, deque
from collections.abc import Sequence

import numpy as np

from divalign_cli.engine.inference.predictor import Predictor
from divalign_cli.engine.inference.scale_search import (
    MIN_DATASET_SIZE,
    log_search_result,
    search_scale,
)
from divalign_cli.engine.inference.scaling import FixedScale
from divalign_cli.structures import Image

_SAMPLE_PERIOD = 40  # frames between two that join the sample
_MAX_SEARCH_OVERHEAD = 0.1  # relative to the work of the frames that follow a search
_MAX_STREAM_COUNT = 8
_MAX_SAMPLE_BYTES = 128 << 20  # per stream


class StreamScaleSelector:
    """Caches a scale per frame size, assuming one camera per size. Thread-safe.

    The first frame is searched as a single image. Later searches run on a sample of the frames,
    within `_MAX_SEARCH_OVERHEAD`, until a full sample has had confident detections.
    """

    def __init__(self, predictor: Predictor) -> None:
        self._predictor, self._lock = predictor, threading.Lock()
        self._streams: OrderedDict[tuple[int, ...], _Stream] = OrderedDict()

    def select_scales(self, images: Sequence[Image]) -> list[FixedScale]:
        with self._lock:
            return [
                self._get_stream(image).select_scale(self._predictor, image) for image in images
            ]

    def _get_stream(self, image: Image) -> _Stream:
        if image.shape not in self._streams:
            self._streams[image.shape] = _Stream(image.nbytes)
        self._streams.move_to_end(image.shape)
        if len(self._streams) > _MAX_STREAM_COUNT:
            self._streams.popitem(last=False)
        return self._streams[image.shape]


class _Stream:
    """The search state of the frames of one size."""

    def __init__(self, frame_bytes: int) -> None:
        capacity = int(np.clip(_MAX_SAMPLE_BYTES // frame_bytes, 1, MIN_DATASET_SIZE))
        self._sample: deque[Image] = deque(maxlen=capacity)
        self._scale: FixedScale = "fit"
        self._frame_count = self._sampled_count = 0
        self._next_search_frame = 0.0
        self._is_final = False

    def select_scale(self, predictor: Predictor, image: Image) -> FixedScale:
        is_sampled = not self._is_final and self._frame_count % _SAMPLE_PERIOD == 0
        # A repeated image is no new evidence, and must keep getting the same detections.
        if is_sampled and not any(np.array_equal(image, other) for other in self._sample):
            self._sample.appendleft(image.copy())  # the caller may reuse its buffer
            self._sampled_count += 1
            if self._frame_count >= self._next_search_frame:
                self._update_scale(predictor, image)
        self._frame_count += 1
        return self._scale

    def _update_scale(self, predictor: Predictor, image: Image) -> None:
        result = search_scale(predictor, list(self._sample), self._sampled_count)
        if result.scale != self._scale or not self._frame_count:
            log_search_result(f"Frames of {image.shape[1]}x{image.shape[0]}", result)
        self._scale = result.scale
        frame_cost = result.enlargement**2
        self._next_search_frame = (
            self._frame_count + result.cost / frame_cost / _MAX_SEARCH_OVERHEAD
        )
        if result.has_evidence and self._sampled_count >= MIN_DATASET_SIZE:
            self._is_final = True
            self._sample.clear()
