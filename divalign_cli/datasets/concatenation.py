"""Concatenate several datasets into one."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from divalign_cli.datasets.dataset import Dataset, compute_offsets, to_string_array
from divalign_cli.datasets.image_info import get_image_paths
from divalign_cli.datasets.masks import pack_masks


def concatenate_datasets(datasets: Sequence[Dataset]) -> Dataset:
    """Concatenate `datasets`, which must have the same classes, and renumber their ids from 1."""
    first_dataset, *other_datasets = datasets
    if not other_datasets:
        return first_dataset
    file_names = [
        *first_dataset.file_names.tolist(),
        *(path for dataset in other_datasets for path in get_image_paths(dataset)),
    ]
    columns: dict[str, Any] = {
        column: np.concatenate([getattr(dataset, column) for dataset in datasets])
        for column in ("sizes_hw", "boxes_xyxy", "labels", "areas", "crowd", "difficult")
    }
    masks = [
        b"" if dataset.masks is None else dataset.masks[row]
        for dataset in datasets
        for row in range(len(dataset.labels))
    ]
    class_masks = np.concatenate([dataset.get_labelled_class_masks() for dataset in datasets])
    return replace(
        first_dataset,
        source=" and ".join(dict.fromkeys(dataset.source for dataset in datasets)),
        category_ids=tuple(range(1, len(first_dataset.classes) + 1)),
        file_names=to_string_array(file_names),  # an absolute path overrides `root`
        image_ids=to_string_array([str(index + 1) for index in range(len(file_names))]),
        box_starts=compute_offsets(
            np.concatenate([np.diff(dataset.box_starts) for dataset in datasets])
        ),
        masks=pack_masks(masks),
        videos=None,
        labelled_class_masks=None if class_masks.all() else class_masks,
        **columns,
    )
