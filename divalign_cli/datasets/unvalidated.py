"""The interface of the format readers: their inputs, and the unvalidated dataset they return."""

import os
from array import array
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path
from typing import Literal, NamedTuple

import msgspec
import numpy as np

from divalign_cli.datasets.dataset import (
    Dataset,
    compute_box_areas,
    compute_offsets,
    filter_dataset_boxes,
    select_box_rows,
    to_string_array,
)
from divalign_cli.datasets.file_tree import FileTree, get_stem
from divalign_cli.datasets.image_locator import ImageLocator
from divalign_cli.datasets.masks import Rle, pack_masks
from divalign_cli.datasets.names import normalize_name, sanitize_class_name
from divalign_cli.datasets.options import ReadOptions
from divalign_cli.errors import InputError

_MAX_IMAGE_SIDE = 2**31 - 1

BoxFormat = Literal["corners", "sizes", "centre"]
"""The box format of a source: xyxy ("corners"), xywh ("sizes") or cxcywh ("centre")."""


class ValidationProblem(NamedTuple):
    """One error in an image or its annotations."""

    message: str  # starts with the file's path
    image_index: int | None = None  # the image that `skip_bad` excludes; None if not skippable


@dataclass(frozen=True)
class UnvalidatedDataset:
    """A dataset as parsed from its files, before validation and repair."""

    dataset: Dataset
    annotation_paths: Sequence[str]  # (I,), the annotation file that describes each image
    problems: Sequence[ValidationProblem] = ()
    has_normalized_coordinates: bool = False  # boxes and polygons are fractions of the image's size
    # Skip repairs unless images are checked, because other tools evaluate this format unmodified.
    preserve_annotations: bool = False
    lenient: bool = False  # for published benchmarks: wrong sizes and inverted boxes only warn
    box_format: BoxFormat = "corners"
    is_marked_as_predicted: bool = False  # the file marks all boxes as a model's predictions


@dataclass(frozen=True)
class ReadContext:
    """The input of a format reader: the source's files and the user's options."""

    tree: FileTree
    options: ReadOptions
    check_images: bool = True
    read_labels: bool = True  # False if only the images will be used

    def is_format_forced(self, format_name: str) -> bool:
        """Return whether `--format` is `format_name`, so that its reader should try any file."""
        return normalize_name(self.options.format or "") == format_name

    @cached_property
    def locator(self) -> ImageLocator:
        return ImageLocator(self.tree)


@dataclass(frozen=True)
class SplitReader:
    """A discovered split, with a function that parses it on demand."""

    name: str
    source_path: str  # the file or directory that defines the split
    read: Callable[[], UnvalidatedDataset] = field(repr=False)
    is_labelled: bool = True


def group_boxes_by_image(dataset: Dataset, image_indices: np.ndarray) -> Dataset:
    """Sort the box rows of `dataset` by their (N,) `image_indices`, and set `box_starts`."""
    box_starts = compute_offsets(np.bincount(image_indices, minlength=len(dataset)))
    return select_box_rows(dataset, np.argsort(image_indices, kind="stable"), box_starts)


def to_size_array(sizes_hw: Sequence[tuple[float, float]]) -> np.ndarray:
    """Convert declared sizes to an (I, 2) int32 array, with (0, 0) if either side is missing."""
    sizes = np.clip(np.array(sizes_hw, np.float64).reshape(-1, 2), 0, _MAX_IMAGE_SIDE)
    return np.where((sizes >= 1).all(axis=1, keepdims=True), sizes, 0).round().astype(np.int32)


class DatasetBuilder:
    """Builds an `UnvalidatedDataset` incrementally. Boxes belong to `current_image_index`."""

    def __init__(self, tree: FileTree, classes: Sequence[str] = ()) -> None:
        """Classes that are not in `classes` are appended after those, in alphabetical order."""
        self.tree = tree
        self.current_image_index = -1
        self.image_paths: list[str] = []
        self.problems: list[ValidationProblem] = []
        self._declared_classes = list(
            dict.fromkeys(filter(None, map(sanitize_class_name, classes)))
        )
        self._labels_by_name: dict[str, int] = {}
        self._annotation_paths: list[str] = []
        self._video_names: list[str] = []
        self._sizes_hw: list[tuple[float, float]] = []
        # Per box: image index, label, x1, y1, x2, y2, area, crowd, difficult.
        self._box_values = array("d")
        self._masks: list[bytes] = []

    def add_image(self, path: str, annotation_path: str, video_name: str = "") -> None:
        self.current_image_index = len(self.image_paths)
        self.image_paths.append(path)
        self._annotation_paths.append(annotation_path)
        self._video_names.append(video_name)
        self._sizes_hw.append((0, 0))

    def set_image_size(self, height: float, width: float) -> None:
        """Record the annotated size of the current image, which validation checks on the file."""
        self._sizes_hw[self.current_image_index] = (height, width)

    def add_box(
        self,
        name: str,
        box_xyxy: Sequence[float],
        *,
        crowd: bool = False,
        difficult: bool = False,
        mask: Sequence[Sequence[float]] | Rle | None = None,
        area: float = np.nan,
    ) -> None:
        if (label := self._labels_by_name.get(name)) is None:
            if not sanitize_class_name(name):
                raise ValueError("a box has no class name")
            label = self._labels_by_name[name] = len(self._labels_by_name)
        self._box_values.extend(
            (self.current_image_index, label, *box_xyxy, area, crowd, difficult and not crowd)
        )
        self._masks.append(msgspec.json.encode(mask) if mask else b"")

    def add_ignore_region(self, box_xyxy: Sequence[float], class_name: str = "") -> None:
        """Add an ignore region for all classes. A non-empty `class_name` is listed as a class."""
        label = (
            self._labels_by_name.setdefault(class_name, len(self._labels_by_name))
            if class_name
            else -1
        )
        self._box_values.extend((self.current_image_index, label, *box_xyxy, np.nan, True, True))
        self._masks.append(b"")

    def add_problem(self, message: str) -> None:
        """Record a problem in the current image's annotations without raising."""
        self.problems.append(ValidationProblem(message, self.current_image_index))

    @contextmanager
    def collect_parse_errors(self, location: str) -> Iterator[None]:
        """Record an `InputError` or `ValueError` in the block as the current image's problem."""
        try:
            yield
        except InputError as error:
            self.add_problem(str(error))
        except ValueError as error:
            self.add_problem(f"{location}: {error}.")

    def build(
        self, *, has_normalized_coordinates: bool = False, box_format: BoxFormat = "corners"
    ) -> UnvalidatedDataset:
        box_values = np.array(self._box_values).reshape(-1, 9)
        used_classes = [sanitize_class_name(name) for name in self._labels_by_name]
        undeclared_classes = set(used_classes).difference(self._declared_classes)
        classes = self._declared_classes + sorted(
            undeclared_classes, key=lambda name: (normalize_name(name), name)
        )
        label_by_name = {name: label for label, name in enumerate(classes)}
        # The last entry maps the label -1 of ignore regions to 0.
        label_map = np.array([*(label_by_name[name] for name in used_classes), 0], np.int64)
        boxes_xyxy = box_values[:, 2:6].clip(-_MAX_IMAGE_SIDE, _MAX_IMAGE_SIDE)
        file_names = [self.tree.get_relative_path(path) for path in self.image_paths]
        dataset = Dataset(
            source=str(self.tree.source),
            classes=tuple(classes),
            category_ids=tuple(range(1, len(classes) + 1)),
            root=Path(self.tree.root),
            file_names=_to_file_name_array(file_names, self.tree.root),
            image_ids=to_string_array(_generate_image_ids(file_names)),
            sizes_hw=to_size_array(self._sizes_hw),
            box_starts=np.zeros(0, np.int64),
            boxes_xyxy=boxes_xyxy,
            labels=label_map[box_values[:, 1].astype(np.int64)],
            areas=np.where(
                np.isnan(box_values[:, 6]), compute_box_areas(boxes_xyxy), box_values[:, 6]
            ),
            crowd=box_values[:, 7] > 0,
            difficult=box_values[:, 8] > 0,
            masks=pack_masks(self._masks),
            videos=to_string_array(self._video_names) if any(self._video_names) else None,
            has_generated_ids=True,
        )
        dataset = group_boxes_by_image(dataset, box_values[:, 0].astype(np.int64))
        if not classes:  # ignore regions then have no effect and no valid label
            dataset = filter_dataset_boxes(dataset, ~dataset.is_ignore_region)
        return UnvalidatedDataset(
            dataset,
            self._annotation_paths,
            self.problems,
            has_normalized_coordinates,
            box_format=box_format,
        )


def compute_enclosing_box(coordinates: Sequence[float]) -> tuple[float, float, float, float]:
    """Return the xyxy bounding box of the flat `coordinates` x1, y1, x2, y2, ..."""
    if not coordinates or len(coordinates) % 2:
        raise ValueError(
            f"a shape has {len(coordinates)} coordinates, but must have pairs of x and y"
        )
    xs, ys = coordinates[0::2], coordinates[1::2]
    return min(xs), min(ys), max(xs), max(ys)


def _generate_image_ids(names: Sequence[str]) -> list[str]:
    """Use the file stems if all are distinct integers, as other tools do; else count from 1."""
    stems = [get_stem(name) for name in names]
    if all(stem.isdecimal() and len(stem) < 16 for stem in stems):
        ids = [str(int(stem)) for stem in stems]
        if len(set(ids)) == len(ids):
            return ids
    return [str(index + 1) for index in range(len(names))]


def _to_file_name_array(names: Sequence[str], root: str) -> np.ndarray:
    try:
        return to_string_array(names)
    except UnicodeEncodeError as error:
        raise InputError(
            f"{root}: the file name {os.fsencode(error.object)!r} is not UTF-8. Rename the file."
        ) from None
