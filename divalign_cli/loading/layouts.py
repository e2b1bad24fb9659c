"""Layout augmentation: a training image as it is, rotated, or in a mosaic with three others.

A layout only describes where images go. Pixels are rendered for the requested window alone, so the
cost of a crop does not depend on the size of the images.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import NamedTuple, Self

import cv2
import numpy as np

from divalign_cli.datasets import Dataset
from divalign_cli.loading.geometry import resize_image
from divalign_cli.structures import Image

_MOSAIC_SCALE_RANGE = 0.5, 0.75
_MAX_ROTATION_DEGREES = 15
# A rotated object is bounded as a superellipse: 1 would bound a rectangle, and 2 an ellipse.
_SHAPE_EXPONENT = 1.6


class Placement(NamedTuple):
    """One image of the dataset on the canvas."""

    image_index: int
    matrix: np.ndarray  # (2, 3), from the image's original pixels to the canvas
    cell_xyxy: tuple[int, int, int, int]  # the part of the canvas that it fills


@dataclass(frozen=True)
class Layout:
    """A canvas with the size of one training image, and the boxes that are visible on it."""

    size_hw: tuple[int, int]
    boxes_xyxy: np.ndarray  # (N, 4), clipped to their cells
    box_indices: np.ndarray  # (N,), rows of the dataset
    visible_fractions: np.ndarray  # (N,), of each box's area
    placements: Sequence[Placement] = ()  # empty if the canvas is the image itself
    object_scale: float = 1.0  # relative to the original images

    @classmethod
    def from_image(cls, dataset: Dataset, image_index: int) -> Self:
        box_slice = dataset.get_box_slice(image_index)
        box_indices = np.arange(box_slice.start, box_slice.stop)
        size_hw = tuple(dataset.sizes_hw[image_index].tolist())
        return cls(size_hw, dataset.boxes_xyxy[box_slice], box_indices, np.ones(len(box_indices)))

    @classmethod
    def sample_rotation(cls, dataset: Dataset, image_index: int, rng: np.random.Generator) -> Self:
        height, width = dataset.sizes_hw[image_index].tolist()
        degrees = rng.uniform(-_MAX_ROTATION_DEGREES, _MAX_ROTATION_DEGREES)
        matrix = cv2.getRotationMatrix2D((width / 2, height / 2), degrees, 1)
        placement = Placement(image_index, matrix, (0, 0, width, height))
        return cls._from_placements(dataset, (height, width), [placement], 1.0)

    @classmethod
    def sample_mosaic(
        cls,
        dataset: Dataset,
        image_index: int,
        partner_indices: np.ndarray,
        rng: np.random.Generator,
    ) -> Self:
        """Fill 2x2 cells with reduced parts of the image and of three of `partner_indices`."""
        height, width = dataset.sizes_hw[image_index].tolist()
        object_scale = rng.uniform(*_MOSAIC_SCALE_RANGE)
        split_xy = rng.uniform(1 - object_scale, object_scale, 2) * (width, height)
        x, y = np.rint(split_xy).astype(int).tolist()
        cells = [(0, 0, x, y), (x, 0, width, y), (0, y, x, height), (x, y, width, height)]
        image_indices = [image_index, *rng.choice(partner_indices, 3).tolist()]
        placements = [
            _sample_cell_placement(dataset, index, cell, object_scale**2 * height * width, rng)
            for index, cell in zip(image_indices, cells, strict=True)
        ]
        return cls._from_placements(dataset, (height, width), placements, object_scale)

    @classmethod
    def _from_placements(
        cls,
        dataset: Dataset,
        size_hw: tuple[int, int],
        placements: Sequence[Placement],
        object_scale: float,
    ) -> Self:
        columns = zip(
            *(_transform_boxes(dataset, placement) for placement in placements), strict=True
        )
        boxes_xyxy, box_indices, visible_fractions = map(np.concatenate, columns)
        return cls(size_hw, boxes_xyxy, box_indices, visible_fractions, placements, object_scale)

    def render_window(
        self,
        window_xyxy: np.ndarray,
        output_hw: tuple[int, ...],
        dataset: Dataset,
        load_image: Callable[[int], Image],
    ) -> Image:
        """Render `window_xyxy` of the canvas. `load_image` may return a reduced copy."""
        output_wh = np.array(output_hw[::-1])
        origin_xy = window_xyxy[:2]
        scale_xy = output_wh / (window_xyxy[2:] - origin_xy)
        output = np.zeros((*output_hw, 3), np.uint8)
        for image_index, matrix, cell_xyxy in self.placements:
            corners = np.rint((np.reshape(cell_xyxy, (2, 2)) - origin_xy) * scale_xy)
            (left, top), (right, bottom) = corners.clip(0, output_wh).astype(int).tolist()
            if left < right and top < bottom:
                image = load_image(image_index)
                reduction_xy = (dataset.sizes_hw[image_index] / image.shape[:2])[::-1]
                linear = scale_xy[:, None] * matrix[:, :2] * reduction_xy
                offset = scale_xy * (matrix[:, 2] - origin_xy) - (left, top)
                cell_wh = right - left, bottom - top
                output[top:bottom, left:right] = _warp_image(image, linear, offset, cell_wh)
        return output


def _sample_cell_placement(
    dataset: Dataset,
    image_index: int,
    cell_xyxy: tuple[int, int, int, int],
    resized_area: float,
    rng: np.random.Generator,
) -> Placement:
    """Resize an image to `resized_area`, or to cover the cell, with one of its objects in view."""
    image_wh = dataset.sizes_hw[image_index, ::-1].astype(float)
    cell_wh = np.subtract(cell_xyxy[2:], cell_xyxy[:2])
    scale = max(np.sqrt(resized_area / image_wh.prod()), *cell_wh / image_wh)
    max_offset_xy = (scale * image_wh - cell_wh).clip(0)
    offset_xy = rng.random(2) * max_offset_xy
    if len(boxes_xyxy := dataset.boxes_xyxy[dataset.get_box_slice(image_index)]):
        center_xy = scale * rng.choice(boxes_xyxy).reshape(2, 2).mean(axis=0)
        offset_xy = np.clip(center_xy - cell_wh * rng.uniform(0.2, 0.8, 2), 0, max_offset_xy)
    return Placement(image_index, np.c_[scale * np.eye(2), cell_xyxy[:2] - offset_xy], cell_xyxy)


def _transform_boxes(
    dataset: Dataset, placement: Placement
) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Return the boxes that are visible in the cell, their rows, and their visible fractions."""
    box_slice, linear = dataset.get_box_slice(placement.image_index), placement.matrix[:, :2]
    corners = dataset.boxes_xyxy[box_slice].reshape(-1, 2, 2)
    centers = corners.mean(axis=1) @ linear.T + placement.matrix[:, 2]
    half_sizes = (corners[:, 1] - corners[:, 0]) / 2
    half_sizes = (half_sizes**_SHAPE_EXPONENT @ np.abs(linear.T) ** _SHAPE_EXPONENT) ** (
        1 / _SHAPE_EXPONENT
    )
    clipped = np.stack([centers - half_sizes, centers + half_sizes], axis=1).clip(
        placement.cell_xyxy[:2], placement.cell_xyxy[2:]
    )
    areas = (clipped[:, 1] - clipped[:, 0]).prod(axis=1)
    is_visible = areas > 0
    return (
        clipped[is_visible].reshape(-1, 4),
        box_slice.start + np.flatnonzero(is_visible),
        areas[is_visible] / (4 * half_sizes[is_visible].prod(axis=1)),
    )


def _warp_image(
    image: Image, linear: np.ndarray, offset: np.ndarray, output_wh: tuple[int, int]
) -> Image:
    """Apply `linear @ xy + offset`, in coordinates of pixel edges, with antialiasing."""
    output_corners = np.array([[0, 0], [0, 1], [1, 0], [1, 1]]) * output_wh
    source_corners = (output_corners - offset) @ np.linalg.inv(linear).T
    image_wh = np.array(image.shape[1::-1])
    start_xy = np.floor(source_corners.min(axis=0) - 1).clip(0, image_wh - 1).astype(int)
    end_xy = np.ceil(source_corners.max(axis=0) + 1).clip(start_xy + 1, image_wh).astype(int)
    region = image[start_xy[1] : end_xy[1], start_xy[0] : end_xy[0]]
    offset = offset + linear @ start_xy
    # `warpAffine` samples bilinearly, which aliases when it reduces by a factor of 2 or more.
    if (scale := np.sqrt(abs(np.linalg.det(linear)))) <= 0.5:
        region_wh = end_xy - start_xy
        reduced_width, reduced_height = np.ceil(scale * region_wh).astype(int).tolist()
        region = resize_image(region, (reduced_height, reduced_width))
        linear = linear * region_wh / (reduced_width, reduced_height)
    matrix = np.c_[linear, offset + linear @ (0.5, 0.5) - 0.5]  # OpenCV maps pixel centers
    return np.asarray(cv2.warpAffine(region, matrix, output_wh, borderMode=cv2.BORDER_REPLICATE))
