"""A batch's annotations as padded tensors, for batched target assignment."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor
from torch.nn.functional import pad
from torch.nn.utils.rnn import pad_sequence

from divalign_cli.structures.ground_truth import GroundTruth

BACKGROUND_LABEL, IGNORE_LABEL = -1, -2
_MAX_PAIRS_PER_CHUNK = 2**23  # (location, box) pairs; bounds memory use on crowded images


@dataclass(frozen=True)
class PaddedGroundTruth:
    """The annotations of several images, padded with empty boxes, which match no location."""

    batch_slice: slice  # the position of these images in the batch
    boxes_xyxy: Tensor  # (B, N, 4)
    labels: Tensor  # (B, N); BACKGROUND_LABEL for padding
    confidences: Tensor | None  # (B, N, 1)
    ignored_xyxy: Tensor  # (B, M, 4)

    @classmethod
    def iter_chunks(
        cls, ground_truth: Sequence[GroundTruth], location_count: int
    ) -> Iterator[PaddedGroundTruth]:
        """Split `ground_truth` into the fewest chunks that respect `_MAX_PAIRS_PER_CHUNK`.

        `location_count` is the number of locations per image.
        """
        max_box_count = max(
            max(len(annotations.labels), len(annotations.ignored_xyxy), 1)
            for annotations in ground_truth
        )
        chunk_size = max(_MAX_PAIRS_PER_CHUNK // (max_box_count * location_count), 1)
        for start in range(0, len(ground_truth), chunk_size):
            chunk = ground_truth[start : start + chunk_size]
            confidences = [
                annotations.confidences[:, None]
                for annotations in chunk
                if annotations.confidences is not None
            ]
            yield cls(
                slice(start, start + chunk_size),
                stack_padded([annotations.boxes_xyxy for annotations in chunk]),
                stack_padded(
                    [annotations.labels[:, None] for annotations in chunk], BACKGROUND_LABEL
                )[..., 0],
                stack_padded(confidences) if confidences else None,
                stack_padded([annotations.ignored_xyxy for annotations in chunk]),
            )

    def gather_targets(
        self, matched_indices: Tensor, positive_mask: Tensor, ignore_mask: Tensor
    ) -> tuple[Tensor, Tensor]:
        """Return the labels (B, P) and boxes (B, P, 4) at the (B, P) `matched_indices`.

        Outside `positive_mask`, the label is `IGNORE_LABEL` within `ignore_mask`, and
        `BACKGROUND_LABEL` elsewhere.
        """
        unassigned = torch.where(ignore_mask, IGNORE_LABEL, BACKGROUND_LABEL)
        labels = torch.where(positive_mask, self.labels.gather(1, matched_indices), unassigned)
        return labels, gather_boxes(self.boxes_xyxy, matched_indices)


def stack_labelled_class_masks(ground_truth: Sequence[GroundTruth]) -> Tensor | None:
    """Return the (B, K) mask of the classes annotated in each image, or None if all are."""
    masks = [annotations.labelled_class_mask for annotations in ground_truth]
    template = next((mask for mask in masks if mask is not None), None)
    if template is None:
        return None
    return torch.stack([torch.ones_like(template) if mask is None else mask for mask in masks])


def stack_padded(tensors: list[Tensor], padding_value: float = 0) -> Tensor:
    """Stack per-image (n, C) `tensors` into a padded (B, N, C) tensor with N >= 1."""
    stacked = pad_sequence(tensors, batch_first=True, padding_value=padding_value)
    return stacked if stacked.shape[1] else pad(stacked, (0, 0, 0, 1), value=padding_value)


def gather_boxes(boxes: Tensor, indices: Tensor) -> Tensor:
    """Gather (B, R, 4) boxes from (B, N, 4) `boxes` at the (B, R) `indices`."""
    return boxes.gather(1, indices[..., None].expand(-1, -1, 4))
