"""Training samples, and their collation into a batch."""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from typing import Self

import numpy as np
import torch
from pycocotools import mask as coco_mask

from divalign_cli.datasets import Dataset
from divalign_cli.loading.batch import Batch
from divalign_cli.loading.geometry import GeometricTransform
from divalign_cli.loading.layouts import Layout
from divalign_cli.loading.views import AugmentedViews, CorruptionSpec
from divalign_cli.structures import Image
from divalign_cli.structures.image_batch import ContextImages, ImageBatch

_MIN_VISIBLE_FRACTION = 0.3  # an object with a smaller visible area fraction is ignored


@dataclass(frozen=True)
class TrainingSample:
    """The views of one training image, and its annotations in the views' pixel coordinates."""

    views: list[Image]
    corruptions: list[CorruptionSpec | None]
    boxes_xyxy: np.ndarray  # (N, 4)
    labels: np.ndarray  # (N,)
    confidences: np.ndarray  # (N,), 1 except for pseudo-labels
    ignored_xyxy: np.ndarray  # (M, 4)
    masks: list[np.ndarray]  # (H, W) uint8 per object, if the detector predicts masks
    context_images: list[Image] = field(default_factory=list)  # one per view, in crop training
    # The crop, in normalized coordinates of its context image.
    window_xyxy: tuple[float, float, float, float] = (0, 0, 1, 1)
    labelled_class_mask: np.ndarray | None = None  # (K,), see `GroundTruth.labelled_class_mask`

    @classmethod
    def from_views(
        cls,
        views: AugmentedViews,
        dataset: Dataset,
        layout: Layout,
        geometry: GeometricTransform,
        confidences: np.ndarray | None = None,
        with_masks: bool = False,
    ) -> Self:
        """Apply `geometry` to the boxes of `layout`; `views` must already be transformed.

        `confidences` has one value for each box of the whole `dataset`.
        """
        box_indices = layout.box_indices
        boxes_xyxy, visible_fractions = geometry.transform_boxes(layout.boxes_xyxy)
        visible_fractions = visible_fractions * layout.visible_fractions
        trainable_mask = (
            (visible_fractions >= _MIN_VISIBLE_FRACTION)
            & ~dataset.crowd[box_indices]
            & ~dataset.difficult[box_indices]
        )
        masks = []
        for box_index in box_indices[trainable_mask & with_masks]:
            mask = np.ascontiguousarray(
                coco_mask.decode(dataset.get_mask_rle(box_index))
            ) * np.uint8(255)
            masks.append((geometry.transform_image(mask) > 127).view(np.uint8))
        return cls(
            views.images,
            views.corruptions,
            boxes_xyxy[trainable_mask],
            dataset.labels[box_indices][trainable_mask],
            np.ones(trainable_mask.sum())
            if confidences is None
            else confidences[box_indices][trainable_mask],
            boxes_xyxy[~trainable_mask & (visible_fractions > 0)],
            masks,
        )


def collate_samples(
    samples: Sequence[TrainingSample], min_size_hw: Sequence[int], with_masks: bool
) -> Batch:
    """Pad the samples' views to at least `min_size_hw`, and concatenate their annotations."""
    sample_view_pairs = [
        (sample, view) for view in range(len(samples[0].views)) for sample in samples
    ]
    image_batch = ImageBatch.from_images(
        [sample.views[view] for sample, view in sample_view_pairs], min_size_hw
    )
    if samples[0].context_images:
        context_batch = ImageBatch.from_images(
            [sample.context_images[view] for sample, view in sample_view_pairs]
        )
        image_batch = replace(
            image_batch,
            context_images=ContextImages(
                context_batch, [sample.window_xyxy for sample, _ in sample_view_pairs]
            ),
        )
    boxes = [array for sample in samples for array in (sample.boxes_xyxy, sample.ignored_xyxy)]
    labels = [
        array
        for sample in samples
        for array in (sample.labels, np.full(len(sample.ignored_xyxy), -1))
    ]
    masks = [mask for sample in samples for mask in sample.masks]
    padded_masks = np.zeros((len(masks), *image_batch.images.shape[2:]), np.uint8)
    for padded_mask, mask in zip(padded_masks, masks, strict=True):
        padded_mask[: mask.shape[0], : mask.shape[1]] = mask
    class_masks = [
        sample.labelled_class_mask for sample in samples if sample.labelled_class_mask is not None
    ]
    return Batch(
        image_batch,
        torch.from_numpy(np.concatenate(boxes)),
        torch.from_numpy(np.concatenate(labels)).long(),
        [len(array) for array in boxes],
        torch.from_numpy(padded_masks) if with_masks else None,
        torch.from_numpy(np.concatenate([sample.confidences for sample in samples])).float(),
        labelled_class_masks=torch.from_numpy(np.stack(class_masks)) if class_masks else None,
    )
