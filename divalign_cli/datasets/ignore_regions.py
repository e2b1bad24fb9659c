"""Annotations that mark regions in which detections are not counted as false positives."""

from dataclasses import replace

import numpy as np
from numpy.typing import NDArray

from divalign_cli.datasets.dataset import Dataset
from divalign_cli.datasets.names import normalize_name

DONT_CARE_CLASS = "dontcare"  # KITTI lists its ignored regions as a class of this name

# BDD100K's distractors, each with the 2020 and 2018 names of the class that it resembles.
DISTRACTOR_CLASSES = {
    "other vehicle": ("car",),
    "other person": ("pedestrian", "person"),
    "trailer": ("truck",),
}


def get_dont_care_mask(dataset: Dataset) -> NDArray[np.bool_]:
    """Return an (N,) mask of the ignored boxes of the class DontCare."""
    is_dont_care_class = np.array(
        [normalize_name(name) == DONT_CARE_CLASS for name in dataset.classes], np.bool_
    )
    return is_dont_care_class[dataset.labels] & dataset.ignored


def get_classless_region_mask(dataset: Dataset) -> NDArray[np.bool_]:
    """Return an (N,) mask of the ignore regions whose label is only a placeholder."""
    return dataset.is_ignore_region & ~get_dont_care_mask(dataset)


def get_object_classes(dataset: Dataset) -> list[str]:
    """Return the classes that a model should predict: all except a DontCare without objects."""
    object_labels = set(np.unique(dataset.labels[~dataset.ignored]).tolist())
    return [
        name
        for label, name in enumerate(dataset.classes)
        if normalize_name(name) != DONT_CARE_CLASS or label in object_labels
    ]


def merge_distractors(dataset: Dataset) -> Dataset:
    """Convert BDD100K's distractors to crowd boxes of the class that each resembles.

    This matches BDD100K's official evaluation. The other classes keep their category ids.
    """
    classes, normalized_names = list(dataset.classes), [*map(normalize_name, dataset.classes)]
    target_labels, is_merged_class = np.arange(len(classes)), np.zeros(len(classes), np.bool_)
    for label, name in enumerate(normalized_names):
        if name in DISTRACTOR_CLASSES and dataset.ignored[dataset.labels == label].all():
            is_merged_class[label] = True
            resembled_labels = [
                normalized_names.index(target_name)
                for target_name in DISTRACTOR_CLASSES[name]
                if target_name in normalized_names
            ]
            target_labels[label], classes[label] = (
                resembled_labels[0] if resembled_labels else label,
                DISTRACTOR_CLASSES[name][0],
            )
    remaining_labels, label_map = np.unique(target_labels, return_inverse=True)
    is_merged_box = is_merged_class[dataset.labels] & ~dataset.is_ignore_region
    return replace(
        dataset,
        classes=tuple(classes[label] for label in remaining_labels),
        category_ids=tuple(dataset.category_ids[label] for label in remaining_labels),
        labels=label_map[dataset.labels],
        crowd=dataset.crowd | is_merged_box,
        difficult=dataset.difficult & ~is_merged_box,
    )
