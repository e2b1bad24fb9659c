"""Handle the non-standard COCO conventions of some annotation tools and datasets."""

import logging
import re
from collections.abc import Sequence
from dataclasses import replace

import msgspec
import numpy as np
from numpy.typing import NDArray

from divalign_cli.datasets.dataset import Dataset
from divalign_cli.datasets.ignore_regions import (
    DISTRACTOR_CLASSES,
    get_dont_care_mask,
    merge_distractors,
)
from divalign_cli.datasets.names import format_count, normalize_name

_log = logging.getLogger(__name__)

_ROTATION_PATTERN = re.compile(
    rb'"rotation"\s*:\s*"?(-?[0-9]{1,9}(\.[0-9]+)?([eE][-+]?[0-9])?)[",}\s]'
)
_CVAT_ATTRIBUTE_PATTERN = re.compile(rb'"occluded"\s*:')
_CROWD_ATTRIBUTE_PATTERN = re.compile(rb'"(is_?)?crowd"\s*:\s*(true|1)')


def apply_cvat_attributes(dataset: Dataset, attributes: Sequence[msgspec.Raw]) -> Dataset:
    """Correct the boxes and crowd flags of a CVAT export from each annotation's raw `attributes`.

    CVAT stores a rotated box unrotated, with a "rotation" attribute, and sets "iscrowd" on masks.
    """
    if not any(attributes):
        return dataset
    has_mask = (
        np.zeros(len(attributes), np.bool_) if dataset.masks is None else dataset.masks.has_mask
    )
    degrees = [
        float(match[1]) if match else 0 for match in map(_ROTATION_PATTERN.search, attributes)
    ]
    boxes_xyxy = dataset.boxes_xyxy.copy()
    rotated_indices = np.flatnonzero((np.array(degrees) != 0) & ~has_mask)
    boxes_xyxy[rotated_indices] = _enclose_rotated_boxes(
        boxes_xyxy[rotated_indices], np.radians(degrees)[rotated_indices]
    )
    crowd = dataset.crowd.copy()
    for row in np.flatnonzero(crowd & has_mask).tolist():
        text = attributes[row]
        crowd[row] = bool(
            _CROWD_ATTRIBUTE_PATTERN.search(text)
        ) or not _CVAT_ATTRIBUTE_PATTERN.search(text)
    if count := int((dataset.crowd & ~crowd).sum()):
        _log.warning(
            '%s: CVAT sets "iscrowd" on every mask, so the flag was cleared on %s. '
            'To keep a real crowd ignored, set its attribute "is_crowd".',
            dataset.source,
            format_count(count, "mask"),
        )
    return replace(dataset, boxes_xyxy=boxes_xyxy, crowd=crowd)


def apply_ignored_classes(dataset: Dataset) -> Dataset:
    """Restore the ignore semantics of KITTI and BDD100K classes in a converted COCO file."""
    dont_care_mask = get_dont_care_mask(dataset)
    dataset = replace(
        dataset, crowd=dataset.crowd | dont_care_mask, difficult=dataset.difficult | dont_care_mask
    )
    is_from_bdd = any(
        normalize_name(name) in DISTRACTOR_CLASSES.keys() - {"trailer"} for name in dataset.classes
    )
    return merge_distractors(dataset) if is_from_bdd and dataset.difficult.any() else dataset


def warn_if_excessive_crowds(dataset: Dataset) -> None:
    """Warn if most boxes, or all boxes of a class, are crowds and thus excluded from training.

    Some converters set "iscrowd" on every RLE mask.
    """
    crowd = dataset.crowd & ~dataset.is_ignore_region
    if not crowd.any():
        return
    crowd_only_labels = np.setdiff1d(dataset.labels[crowd], dataset.labels[~crowd]).tolist()
    if crowd_only_labels or crowd.mean() > 0.5:
        names = ", ".join(dataset.classes[label] for label in crowd_only_labels[:8])
        _log.warning(
            '%s: %s of %s have "iscrowd": 1, so they are excluded from training and evaluation%s. '
            'If they are single objects, set "iscrowd" to 0.',
            dataset.source,
            f"{crowd.sum():,}",
            format_count(len(crowd), "box"),
            f", which leaves no training boxes of {names}" if crowd_only_labels else "",
        )


def _enclose_rotated_boxes(
    boxes_xyxy: NDArray[np.float64], radians: np.ndarray
) -> NDArray[np.float64]:
    """Return the (N, 4) axis-aligned boxes that enclose `boxes_xyxy` rotated about each centre."""
    top_left, bottom_right = boxes_xyxy[:, :2], boxes_xyxy[:, 2:]
    half_sizes = (bottom_right - top_left) / 2
    half_extents = (
        half_sizes * abs(np.cos(radians))[:, None]
        + half_sizes[:, ::-1] * abs(np.sin(radians))[:, None]
    )
    return np.hstack(
        [top_left + half_sizes - half_extents, top_left + half_sizes + half_extents]
    ).round(3)
