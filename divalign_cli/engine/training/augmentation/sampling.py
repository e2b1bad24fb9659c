"""Sample a class-balanced set of object crops, at a cost independent of the dataset's size."""

from dataclasses import dataclass, replace
from typing import Self

import cv2
import numpy as np

from divalign_cli.datasets import Dataset, read_image
from divalign_cli.loading.geometry import Orientation, resize_image
from divalign_cli.media.bit_depth import ValueRange
from divalign_cli.structures import Image

CROP_SIDE = 24
_CONTEXT_FRACTION = 0.1  # of the box's side, added on each side
_CONTEXT_PIXELS = 3  # of a crop's side; includes the pixels that blend with the context
_SUPERSAMPLING = 4
_TARGET_CROP_COUNT, _MAX_CROP_COUNT = 1800, 2400
_MIN_CROPS_PER_CLASS, _MAX_CROPS_PER_CLASS = 10, 450
_MAX_CROPS_PER_CLASS_AND_IMAGE = 4
# Decoding dominates the cost. `_MIN_IMAGES` takes precedence over `_MAX_DECODED_PIXELS`.
_MIN_IMAGES, _MAX_IMAGES = 24, 600
_MAX_DECODED_PIXELS = 150_000_000


@dataclass(frozen=True)
class Crops:
    """N image regions, each resized to `CROP_SIDE` pixels square."""

    pixels: np.ndarray  # (N, CROP_SIDE, CROP_SIDE, 3) uint8
    sizes_wh: np.ndarray  # (N, 2), relative to the square root of the image's area
    offsets_xy: np.ndarray  # (N, 2), from the image's center, relative to its width and height
    labels: np.ndarray  # (N,)
    image_indices: np.ndarray  # (N,), in ascending order

    def __len__(self) -> int:
        return len(self.labels)

    def invert(self) -> Self:
        return replace(self, pixels=np.invert(self.pixels))

    def stretch_contrast(self) -> Self:
        """Scale each crop's values to the range 0 to 255."""
        crops = [cv2.normalize(crop, crop.copy(), 0, 255, cv2.NORM_MINMAX) for crop in self.pixels]
        return replace(self, pixels=np.stack(crops))

    def remove_context(self) -> Self:
        interior = slice(_CONTEXT_PIXELS, -_CONTEXT_PIXELS)
        return replace(self, pixels=self.pixels[:, interior, interior])

    def reorient(self, orientation: Orientation) -> Self:
        """Return the crops that the images would give after `orientation`."""
        step_x, step_y = (
            -1 if flip else 1 for flip in (orientation.horizontal_flip, orientation.vertical_flip)
        )
        pixels, sizes_wh = self.pixels[:, ::step_y, ::step_x], self.sizes_wh
        offsets_xy = self.offsets_xy * (step_x, step_y)
        if orientation.transposed:
            pixels, sizes_wh, offsets_xy = (
                pixels.swapaxes(1, 2),
                sizes_wh[:, ::-1],
                offsets_xy[:, ::-1],
            )
        return replace(self, pixels=pixels, sizes_wh=sizes_wh, offsets_xy=offsets_xy)


def sample_crops(dataset: Dataset, value_range: ValueRange) -> tuple[Crops, Crops]:
    """Return crops of sampled objects, and thumbnails of the images that contain them.

    The sample depends only on `dataset`, not on the run's seed.
    """
    rows = _sample_box_rows(dataset)
    image_indices, boxes_xyxy = dataset.image_indices[rows], dataset.boxes_xyxy[rows]
    unique_indices = np.unique(image_indices)
    crops, thumbnails = [], []
    for image_index in unique_indices:
        image = read_image(dataset.get_image_path(image_index), value_range)
        crops += [_extract_crop(image, box) for box in boxes_xyxy[image_indices == image_index]]
        thumbnails.append(resize_image(image, (CROP_SIDE, CROP_SIDE)))
    image_sizes_wh = dataset.sizes_hw[image_indices, ::-1].astype(float)
    top_left, bottom_right = boxes_xyxy[:, :2], boxes_xyxy[:, 2:]
    object_crops = Crops(
        np.stack(crops),
        (bottom_right - top_left) / np.sqrt(image_sizes_wh.prod(axis=1, keepdims=True)),
        (top_left + bottom_right) / 2 / image_sizes_wh - 0.5,
        dataset.labels[rows],
        image_indices,
    )
    shape = (len(unique_indices), 2)
    labels = np.zeros_like(unique_indices)
    return object_crops, Crops(
        np.stack(thumbnails), np.ones(shape), np.zeros(shape), labels, unique_indices
    )


def _sample_box_rows(dataset: Dataset) -> np.ndarray:
    """Return sorted box rows. Each next image is one that has the least sampled class."""
    rng = np.random.default_rng(0)
    is_usable, labels, image_indices = ~dataset.ignored, dataset.labels, dataset.image_indices
    shuffled_rows = rng.permutation(np.flatnonzero(is_usable))
    sorted_rows = shuffled_rows[np.argsort(labels[shuffled_rows], kind="stable")]
    rows_by_class = np.split(sorted_rows, np.flatnonzero(np.diff(labels[sorted_rows])) + 1)
    candidate_images = {int(labels[rows[0]]): iter(image_indices[rows]) for rows in rows_by_class}
    class_quota = np.clip(
        _TARGET_CROP_COUNT // len(candidate_images), _MIN_CROPS_PER_CLASS, _MAX_CROPS_PER_CLASS
    )
    crop_counts = np.zeros(len(dataset.classes), int)
    rows_by_image: dict[int, list[int]] = {}
    decoded_pixels = 0
    while candidate_images and len(rows_by_image) < _MAX_IMAGES:
        if crop_counts.sum() >= _MAX_CROP_COUNT or (
            decoded_pixels >= _MAX_DECODED_PIXELS and len(rows_by_image) >= _MIN_IMAGES
        ):
            break
        label = min(candidate_images, key=crop_counts.__getitem__)
        unread_images = (index for index in candidate_images[label] if index not in rows_by_image)
        if crop_counts[label] >= class_quota or (image_index := next(unread_images, None)) is None:
            del candidate_images[label]
            continue
        decoded_pixels += int(dataset.sizes_hw[image_index].prod())
        max_counts = np.minimum(crop_counts + _MAX_CROPS_PER_CLASS_AND_IMAGE, class_quota)
        rows_by_image[image_index] = []
        for row in rng.permutation(np.r_[dataset.get_box_slice(image_index)]).tolist():
            if is_usable[row] and crop_counts[labels[row]] < max_counts[labels[row]]:
                crop_counts[labels[row]] += 1
                rows_by_image[image_index].append(row)
    return np.sort(np.concatenate(list(rows_by_image.values())))


def _extract_crop(image: Image, box_xyxy: np.ndarray) -> np.ndarray:
    """Resize the box and its context to `CROP_SIDE` square, replicating the image's border.

    Sampling is subpixel: rounding the corners would shift all small objects in one direction.
    """
    corners = box_xyxy.reshape(2, 2)
    corners = corners + (corners - corners[::-1]) * _CONTEXT_FRACTION
    sample_count = _SUPERSAMPLING * CROP_SIDE
    step_xy = (corners[1] - corners[0]) / sample_count
    sample_to_image = np.c_[np.diag(step_xy), corners[0] + step_xy / 2 - 0.5]
    samples = cv2.warpAffine(
        image,
        sample_to_image,
        (sample_count, sample_count),
        flags=cv2.INTER_LINEAR | cv2.WARP_INVERSE_MAP,
        borderMode=cv2.BORDER_REPLICATE,
    )
    return cv2.resize(samples, (CROP_SIDE, CROP_SIDE), interpolation=cv2.INTER_AREA)
