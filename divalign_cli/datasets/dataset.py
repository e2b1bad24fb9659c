"""The `Dataset` record that every annotation format is parsed into, and operations on it."""

import re
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from divalign_cli.datasets.masks import PackedMasks, Rle, to_rle
from divalign_cli.errors import InputError

_INTEGER_PATTERN = re.compile(r"0|-?[1-9][0-9]{0,17}")


@dataclass(frozen=True)
class RepairSummary:
    """The repairs that validation applied while loading a dataset."""

    clipped_boxes: int = 0
    dropped_boxes: int = 0
    skipped: tuple[str, ...] = ()  # the error messages of the images that `skip_bad` excluded


@dataclass(frozen=True, eq=False)
class Dataset:
    """A detection dataset of I images and their N boxes, stored as columns.

    Columns hold no Python objects, so forked loader workers share them without copying.
    """

    source: str  # the path or name that it was loaded from, for messages
    classes: tuple[str, ...]
    category_ids: tuple[int, ...]  # per class, the id in the source and in results files
    root: Path
    file_names: np.ndarray  # (I,) StringDType, relative to `root`
    image_ids: np.ndarray  # (I,) StringDType, the ids that results files refer to
    sizes_hw: NDArray[np.int32]  # (I, 2), after EXIF orientation; 0 if undeclared and not probed
    box_starts: NDArray[np.int64]  # (I + 1,); image i has rows box_starts[i]:box_starts[i + 1]
    boxes_xyxy: NDArray[np.float64]  # (N, 4), in pixels, after EXIF orientation
    labels: NDArray[np.int64]  # (N,), 0..K-1
    areas: NDArray[np.float64]  # (N,), the annotated area if present, else the box area
    crowd: NDArray[np.bool_]  # (N,), a region of many objects, ignored in training and evaluation
    difficult: NDArray[np.bool_]  # (N,), a single object, ignored in training and evaluation
    masks: PackedMasks | None = None  # None if no box has a mask
    videos: np.ndarray | None = None  # (I,) StringDType, each frame's video name, if annotated
    repairs: RepairSummary = field(default_factory=RepairSummary)
    has_generated_ids: bool = False  # the source has no image or category ids; the loader set them
    # (I, K), the classes that are annotated in each training image; None if all are in every image.
    labelled_class_masks: NDArray[np.bool_] | None = None

    def __len__(self) -> int:
        return len(self.file_names)

    def get_image_path(self, index: int) -> Path:
        return self.root / str(self.file_names[index])

    def get_labelled_class_masks(self) -> NDArray[np.bool_]:
        """Return `labelled_class_masks`, or an (I, K) array of True if it is None."""
        if self.labelled_class_masks is None:
            return np.ones((len(self), len(self.classes)), np.bool_)
        return self.labelled_class_masks

    def get_json_image_ids(self) -> list[Any]:
        """Return the image ids for a COCO file: integers if all fit in 64 bits, else strings."""
        ids = self.image_ids.tolist()
        return list(map(int, ids)) if all(map(_INTEGER_PATTERN.fullmatch, ids)) else ids

    def get_box_slice(self, image_index: int) -> slice:
        """Return the slice of the box columns that belongs to the image at `image_index`."""
        return slice(int(self.box_starts[image_index]), int(self.box_starts[image_index + 1]))

    @property
    def image_indices(self) -> NDArray[np.int64]:
        """(N,), the index of each box's image."""
        return np.repeat(np.arange(len(self)), np.diff(self.box_starts))

    @property
    def ignored(self) -> NDArray[np.bool_]:
        """(N,), True for crowd and difficult boxes, which are not positives."""
        return self.crowd | self.difficult

    @property
    def is_ignore_region(self) -> NDArray[np.bool_]:
        """(N,), True for regions in which detections of every class are ignored.

        Their label has no effect. They are encoded as both crowd and difficult, a combination
        that no object has.
        """
        return self.crowd & self.difficult

    def count_objects_by_class(self) -> NDArray[np.int64]:
        """Return the (K,) number of boxes of each class, excluding the ignored ones."""
        return np.bincount(self.labels[~self.ignored], minlength=len(self.classes))

    def require_masks(self, purpose: str) -> None:
        """Raise `InputError` if a non-ignored box has no mask. `purpose` names what needs them."""
        lacks_mask = ~self.ignored if self.masks is None else ~self.ignored & ~self.masks.has_mask
        if lacks_mask.any():
            first_file = self.file_names[self.image_indices[lacks_mask.argmax()]]
            raise InputError(
                f"{self.source}: {lacks_mask.sum():,} objects have no mask (the first is in "
                f"{first_file}), and {purpose} requires masks. Use data with masks, or use boxes."
            )

    def get_mask_rle(self, row: int) -> Rle | None:
        """Return the mask of box `row` as pycocotools' compressed RLE, or None if it has none."""
        if self.masks is None:
            return None
        image_index = int(np.searchsorted(self.box_starts, row, side="right")) - 1
        height, width = self.sizes_hw[image_index].tolist()
        try:
            return to_rle(self.masks[row], height, width)
        except ValueError as error:
            raise InputError(
                f"{self.source}: a mask on {self.file_names[image_index]} is damaged: {error}. "
                "Correct or remove its segmentation."
            ) from None


def to_string_array(texts: Sequence[str]) -> np.ndarray:
    return np.array(texts, dtype=np.dtypes.StringDType())


def compute_offsets(counts: NDArray[np.integer] | NDArray[np.bool_]) -> NDArray[np.int64]:
    """Convert (I,) box counts per image to (I + 1,) offsets, as in `Dataset.box_starts`."""
    return np.concatenate([[0], np.cumsum(counts)]).astype(np.int64)


def compute_box_sizes_wh(boxes_xyxy: np.ndarray) -> NDArray[np.float64]:
    """Return the (N, 2) widths and heights of `boxes_xyxy`.

    Rounding removes the floating-point error of `(x + w) - x`, which would break exact IoU ties.
    """
    corners = boxes_xyxy.astype(np.float64, copy=False).T
    return np.stack([corners[2] - corners[0], corners[3] - corners[1]]).round(10).T


def compute_box_areas(boxes_xyxy: NDArray[np.float64]) -> NDArray[np.float64]:
    return (boxes_xyxy[:, 2] - boxes_xyxy[:, 0]) * (boxes_xyxy[:, 3] - boxes_xyxy[:, 1])


def find_duplicate_rows(
    image_indices: np.ndarray, boxes_xyxy: np.ndarray, *extra_columns: np.ndarray
) -> np.ndarray:
    """Return the indices of rows that equal a previous row in image, box and `extra_columns`."""
    # Sorting a scalar hash per row finds the few candidates much faster than sorting entire rows.
    row_hashes = sum(
        (boxes_xyxy[:, i] * np.pi ** (i + 1) for i in range(4)), image_indices * 12345.678
    )
    sorted_hashes = np.sort(row_hashes)
    if not len(repeated_hashes := sorted_hashes[1:][sorted_hashes[1:] == sorted_hashes[:-1]]):
        return np.arange(0)
    candidate_rows = np.flatnonzero(np.isin(row_hashes, repeated_hashes))
    candidate_values = np.column_stack(
        [column[candidate_rows] for column in (image_indices, boxes_xyxy, *extra_columns)]
    )
    return np.delete(candidate_rows, np.unique(candidate_values, axis=0, return_index=True)[1])


def select_subset(dataset: Dataset, indices: Sequence[int] | NDArray[np.integer]) -> Dataset:
    """Return a dataset of the images at `indices`, in that order, with their boxes."""
    image_indices = np.asarray(indices, dtype=np.int64)
    box_counts = np.diff(dataset.box_starts)[image_indices]
    box_starts = compute_offsets(box_counts)
    rows = np.arange(box_starts[-1]) + np.repeat(
        dataset.box_starts[:-1][image_indices] - box_starts[:-1], box_counts
    )
    return replace(
        select_box_rows(dataset, rows, box_starts),
        file_names=dataset.file_names[image_indices],
        image_ids=dataset.image_ids[image_indices],
        sizes_hw=dataset.sizes_hw[image_indices],
        videos=None if dataset.videos is None else dataset.videos[image_indices],
        labelled_class_masks=None
        if dataset.labelled_class_masks is None
        else dataset.labelled_class_masks[image_indices],
    )


def get_evenly_spaced_indices(total: int, max_count: int) -> NDArray[np.int64]:
    """Return up to `max_count` distinct, evenly spaced indices from 0 to `total - 1`."""
    return np.linspace(0, total - 1, min(max_count, total)).round().astype(np.int64)


def filter_dataset_boxes(dataset: Dataset, keep_mask: NDArray[np.bool_]) -> Dataset:
    """Keep every image, and only the boxes for which the (N,) `keep_mask` is True."""
    if keep_mask.all():
        return dataset
    return select_box_rows(
        dataset, np.flatnonzero(keep_mask), compute_offsets(keep_mask)[dataset.box_starts]
    )


def select_box_rows(
    dataset: Dataset, rows: NDArray[np.integer], box_starts: NDArray[np.int64]
) -> Dataset:
    """Return `dataset` with the boxes at `rows`, assigned to images by the offsets `box_starts`."""
    return replace(
        dataset,
        box_starts=box_starts,
        boxes_xyxy=dataset.boxes_xyxy[rows],
        labels=dataset.labels[rows],
        areas=dataset.areas[rows],
        crowd=dataset.crowd[rows],
        difficult=dataset.difficult[rows],
        masks=None if dataset.masks is None else dataset.masks.select_rows(rows),
    )
