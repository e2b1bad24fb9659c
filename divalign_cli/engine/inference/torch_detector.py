"""The `ImageDetector` that runs one of this package's torch networks."""

import logging
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from copy import copy
from dataclasses import dataclass, replace
from functools import cache
from math import prod
from typing import Self

import numpy as np
import torch

from divalign_cli.detectors import Detector
from divalign_cli.detectors.ops.batch_norm_fusion import cache_fused_parameters, use_cached_fusion
from divalign_cli.detectors.outputs import Features, Instances
from divalign_cli.engine.inference.detection_limit import is_saturated
from divalign_cli.engine.inference.embeddings import compute_image_embeddings
from divalign_cli.engine.inference.masks import paste_masks
from divalign_cli.engine.weights import load_detector
from divalign_cli.errors import NonFiniteOutputError, RunError
from divalign_cli.loading.geometry import compute_scaled_hw, resize_image
from divalign_cli.runs import Run
from divalign_cli.runtime.devices import is_out_of_memory
from divalign_cli.runtime.thread_pool import map_in_threads
from divalign_cli.structures import Detections, Image
from divalign_cli.structures.image_batch import ImageBatch, ceil_divide, compute_padded_hw

_MAX_BATCH_PIXELS = {"cpu": 2**19, "mps": 2**21, "cuda": 2**23}
_MAX_CONCURRENT_PIXELS = 25_000_000  # network input pixels, summed over all CPU threads
_LIMIT_GROWTH_FACTOR = 4
_log = logging.getLogger(__name__)


@dataclass(frozen=True)
class TorchDetector:
    """Resizes and batches images for `network`, and maps its boxes back to the original pixels."""

    network: Detector
    classes: tuple[str, ...]
    uncapped_score: float = np.inf  # raw scores from here up are exempt from `max_detections`

    @classmethod
    def from_run(cls, run: Run, device: str, max_detections: int | None = None) -> Self:
        """Load the weights of a finished run."""
        max_detections = max_detections or run.settings.model.max_detections
        network = load_detector(run, device, max_detections=max_detections)
        if network.device.type == "cpu":  # fusing in each call would slow single frames down
            cache_fused_parameters(network)
        return cls(network, run.record.classes)

    def lift_detection_limit(self, uncapped_score: float) -> Self:
        return replace(self, uncapped_score=uncapped_score)

    def detect(self, images: Sequence[Image], resize_factors: Sequence[float]) -> list[Detections]:
        resized_sizes = [
            compute_scaled_hw(image.shape[0], image.shape[1], factor)
            for image, factor in zip(images, resize_factors, strict=True)
        ]
        batches = _group_into_batches(resized_sizes, _MAX_BATCH_PIXELS[self.network.device.type])
        detections: dict[int, Detections] = {}

        def prepare_batch(indices: list[int]) -> ImageBatch:
            return ImageBatch.from_images(
                [resize_image(images[index], resized_sizes[index]) for index in indices]
            )

        def store_batch(indices: list[int], batch_instances: list[Instances]) -> None:
            for index, instances in zip(indices, batch_instances, strict=True):
                original_hw = images[index].shape[:2]
                detections[index] = _convert_instances(instances, original_hw, resized_sizes[index])

        def process_batch(indices: list[int]) -> None:
            store_batch(indices, self._run_network(prepare_batch(indices)))

        if was_training := self.network.training:
            self.network.eval()
        if self.network.device.type == "cpu":
            max_workers = _MAX_CONCURRENT_PIXELS // max(map(prod, resized_sizes), default=1)
            with use_cached_fusion(self.network):
                list(map_in_threads(process_batch, batches, max_workers))
        else:
            self._run_pipelined(batches, prepare_batch, store_batch)
        if was_training:
            self.network.train()
        return [detections[index] for index in range(len(images))]

    @torch.no_grad()
    def compute_feature_map(self, image: Image, stride: int) -> np.ndarray:
        """Return the unpadded (C, H, W) backbone stage at `stride` for an already resized image."""
        batch = ImageBatch.from_images([image])
        row_count, column_count = (ceil_divide(side, stride) for side in batch.sizes_hw[0])
        stage = self.network.run_backbone(batch.to(self.network.device))[stride]
        return stage[0, :, :row_count, :column_count].float().cpu().numpy()

    def _run_pipelined(
        self,
        batches: list[list[int]],
        prepare_batch: Callable[[list[int]], ImageBatch],
        store_batch: Callable[[list[int], list[Instances]], None],
    ) -> None:
        """Overlap the accelerator's work with resizing the next batch and storing the previous."""
        with ThreadPoolExecutor(2) as executor:

            def iter_prepared_batches() -> Iterator[ImageBatch]:
                future = executor.submit(prepare_batch, batches[0])
                for indices in batches[1:]:
                    current, future = future, executor.submit(prepare_batch, indices)
                    yield current.result()
                yield future.result()

            stores = []
            for indices, batch in zip(batches, iter_prepared_batches(), strict=False):
                stores.append(executor.submit(store_batch, indices, self._run_network(batch)))
                if self.network.device.type == "mps":  # MPS is not thread-safe
                    stores[-1].result()
            for store in stores:
                store.result()

    @torch.no_grad()
    def _run_network(self, batch: ImageBatch) -> list[Instances]:
        """Detect in `batch`, halving it recursively if the device runs out of memory."""
        try:
            return _detect_with_fp32_fallback(
                self.network, batch.to(self.network.device), self.uncapped_score
            )
        except RuntimeError as error:
            if not is_out_of_memory(error):
                raise
        if len(batch.sizes_hw) == 1:
            raise RunError(
                f"{self.network.device} has too little free memory for one image. Free some, use "
                "--device cpu or --scale fit, or train with a lower input.short_side."
            )
        return [item for half in batch.split_in_half() for item in self._run_network(half)]


def _group_into_batches(sizes_hw: Sequence[tuple[int, int]], max_pixels: int) -> list[list[int]]:
    """Batch only images of one padded size, so that no image's padding depends on another."""
    indices_by_shape = defaultdict(list)
    for index, size_hw in enumerate(sizes_hw):
        indices_by_shape[compute_padded_hw(*size_hw)].append(index)
    batches = []
    for padded_hw, indices in indices_by_shape.items():
        size = max(max_pixels // prod(padded_hw), 1)
        batches += [indices[start : start + size] for start in range(0, len(indices), size)]
    return batches


def _detect_with_fp32_fallback(
    network: Detector, batch: ImageBatch, uncapped_score: float
) -> list[Instances]:
    """Run a batch again in fp32 if it overflows in 16 bits."""
    if network.precision != torch.float32:
        with suppress(NonFiniteOutputError):
            return _detect_and_embed(network, batch, uncapped_score)
        _warn_of_overflow(network.precision)
        network = copy(network)  # shares the weights; other threads are using the original
        network.precision = torch.float32
    return _detect_and_embed(network, batch, uncapped_score)


def _detect_and_embed(
    network: Detector, batch: ImageBatch, uncapped_score: float
) -> list[Instances]:
    features = network.features(batch)
    per_image = network.detect(features)
    if uncapped_score <= 1:
        per_image = [
            _add_detections_beyond_limit(
                network, features.slice_batch(slice(index, index + 1)), instances, uncapped_score
            )
            for index, instances in enumerate(per_image)
        ]
    rows = zip(per_image, compute_image_embeddings(features), strict=True)
    return [replace(instances, embedding=embedding) for instances, embedding in rows]


def _add_detections_beyond_limit(
    network: Detector, features: Features, instances: Instances, uncapped_score: float
) -> Instances:
    """Complete one image's `instances` from `uncapped_score` up, by running only the head again.

    Weaker detections remain those of `instances`.
    """
    extended = instances
    while True:
        high_score_count = int((extended.scores >= uncapped_score).sum())
        if not is_saturated(high_score_count, len(extended.scores), network.max_detections):
            break
        network = copy(network)  # shares the weights; other threads are using the original
        network.max_detections *= _LIMIT_GROWTH_FACTOR
        (extended,) = network.detect(features)
    if extended is instances:
        return instances
    is_low_score = instances.scores < uncapped_score
    return Instances(
        **{
            name: torch.cat([column[:high_score_count], getattr(instances, name)[is_low_score]])
            for name, column in vars(extended).items()
            if column is not None
        }
    )


@cache
def _warn_of_overflow(precision: torch.dtype) -> None:
    _log.warning("Some outputs are not finite in %s, so those images are run in fp32.", precision)


def _convert_instances(
    instances: Instances, original_hw: tuple[int, int], resized_hw: tuple[int, int]
) -> Detections:
    """Copy `instances` to the host, with boxes and masks in pixels of the original image."""
    boxes_xyxy = instances.boxes_xyxy.cpu().numpy()
    boxes_xyxy = boxes_xyxy * np.tile(original_hw[::-1], 2) / np.tile(resized_hw[::-1], 2)
    segmentations = None
    if instances.masks is not None:
        segmentations = paste_masks(instances.masks.cpu().numpy(), boxes_xyxy, original_hw)
    scores, labels = instances.scores.cpu().numpy(), instances.labels.cpu().numpy()
    embedding = None if instances.embedding is None else instances.embedding.cpu().numpy()
    return Detections(boxes_xyxy.astype(np.float32), scores, labels, segmentations, embedding)
