"""The images and annotations of one micro-batch."""

from collections.abc import Callable
from dataclasses import dataclass
from itertools import repeat

import torch
from torch import Tensor

from divalign_cli.structures.ground_truth import GroundTruth
from divalign_cli.structures.image_batch import ImageBatch, copy_to_device


@dataclass(frozen=True)
class Batch:
    """V views of B images: the B clean images first, then their B corrupted views.

    The boxes of all images are concatenated, because each separate tensor costs one shared-memory
    file in a loader worker and one host-to-device copy.
    """

    pixels: ImageBatch
    boxes_xyxy: Tensor  # (T, 4); for each image its objects, then its ignored regions
    labels: Tensor  # (T,)
    box_counts: list[int]  # (2B,); per image, its object count and its ignored region count
    masks: Tensor | None = None  # (objects, H, W) uint8, padded to the size of the images
    confidences: Tensor | None = None  # (objects,), see `GroundTruth.confidences`
    unlabelled: Batch | None = None  # B target images, with pseudo-labels or without boxes
    labelled_class_masks: Tensor | None = None  # (B, K), see `GroundTruth.labelled_class_mask`

    @property
    def target(self) -> ImageBatch | None:
        """The unlabelled target-domain images, for domain adaptation methods."""
        return self.unlabelled.pixels if self.unlabelled else None

    @property
    def image_count(self) -> int:
        """The number of images B, not counting additional views."""
        return len(self.box_counts) // 2

    @property
    def truth(self) -> list[GroundTruth]:
        """The ground truth of each of the B images, split from the concatenated tensors."""
        boxes, labels = self.boxes_xyxy.split(self.box_counts), self.labels.split(self.box_counts)
        masks, confidences = (
            repeat(None) if packed is None else packed.split(self.box_counts[::2])
            for packed in (self.masks, self.confidences)
        )
        class_masks = (
            repeat(None) if self.labelled_class_masks is None else self.labelled_class_masks
        )
        columns = boxes[::2], labels[::2], boxes[1::2], masks, confidences, class_masks
        return list(map(GroundTruth, *columns, strict=False))

    def to(self, device: torch.device) -> Batch:
        return self._map_tensors(lambda tensor: copy_to_device(tensor, device))

    def pin_memory(self) -> Batch:
        return self._map_tensors(Tensor.pin_memory)

    def _map_tensors(self, transform: Callable[[Tensor], Tensor]) -> Batch:
        return Batch(
            self.pixels.map_tensors(transform),
            transform(self.boxes_xyxy),
            transform(self.labels),
            self.box_counts,
            None if self.masks is None else transform(self.masks),
            None if self.confidences is None else transform(self.confidences),
            self.unlabelled and self.unlabelled._map_tensors(transform),
            None if self.labelled_class_masks is None else transform(self.labelled_class_masks),
        )
