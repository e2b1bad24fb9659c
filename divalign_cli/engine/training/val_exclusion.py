"""Exclude validation images, and their near-duplicates, from the other sources of a run."""

import logging
from collections.abc import Mapping, Sequence

import numpy as np

from divalign_cli.datasets import Dataset, select_subset
from divalign_cli.datasets.image_info import get_image_paths, inspect_images
from divalign_cli.datasets.splits.near_duplicates import find_near_duplicates, load_thumbnails
from divalign_cli.errors import InputError

_log = logging.getLogger(__name__)


def exclude_val_from_labelled(
    trains: Sequence[Dataset],
    val_datasets: Mapping[str, Dataset],
    held_out_from: Mapping[str, int],
) -> list[Dataset]:
    """Return each of `trains`, the primary source first, without images of `val_datasets`.

    `held_out_from` maps a validation domain to the index of the source that it was split off, from
    which it is already disjoint. Sources with no images left are omitted.
    """
    filtered_trains: list[Dataset] = []
    for index, train in enumerate(trains):
        other_vals = {
            name: val for name, val in val_datasets.items() if held_out_from.get(name) != index
        }
        filtered_trains.append(_exclude_val_images(train, other_vals, filtered_trains[:1]))
    if not len(filtered_trains[0]):
        raise InputError(f"All images of {trains[0].source} are validation images.")
    return list(filter(len, filtered_trains))


def exclude_val_from_unlabelled(
    unlabelled: Sequence[Dataset], val_datasets: Mapping[str, Dataset], train: Dataset
) -> list[Dataset]:
    """Return the `unlabelled` sets without images of `val_datasets`, omitting the empty ones."""
    filtered = [_exclude_val_images(dataset, val_datasets, [train]) for dataset in unlabelled]
    if unlabelled and not any(map(len, filtered)):
        raise InputError(
            f"All images of {unlabelled[0].source} are validation images or near-duplicates of "
            "them, which are never trained on. Pass other images as --unlabelled, or another --val."
        )
    return list(filter(len, filtered))


def _exclude_val_images(
    dataset: Dataset, val_datasets: Mapping[str, Dataset], trains: Sequence[Dataset]
) -> Dataset:
    """Remove the copies of validation images, and the near-duplicates that are closest to one.

    A fixed camera's frames are all near-duplicates, so those closest to an image of `trains` stay.
    Without `trains`, if most images are near-duplicates, each validation image removes only one.
    """
    if not val_datasets:
        return dataset
    paths = get_image_paths(dataset)
    val_paths = [path for val in val_datasets.values() for path in get_image_paths(val)]
    train_paths = [path for train in trains for path in get_image_paths(train)]
    thumbnails = load_thumbnails(paths)
    matches = find_near_duplicates(thumbnails, load_thumbnails(val_paths + train_paths))
    val_digests = {info.digest for info in inspect_images(val_paths)}
    exclude_mask = (matches >= 0) & (matches < len(val_paths))
    if not trains and exclude_mask.mean() > 0.5:
        closest_indices = find_near_duplicates(load_thumbnails(val_paths), thumbnails)
        exclude_mask = np.isin(np.arange(len(dataset)), closest_indices)
    exclude_mask |= [info.digest in val_digests for info in inspect_images(paths)]
    if not exclude_mask.any():
        return dataset
    _log.info(
        f"{dataset.source}: leaving {exclude_mask.sum():,} of its {len(dataset):,} images out of "
        f"training (first: {dataset.file_names[exclude_mask.argmax()]}), because they or their "
        f"near-duplicates are in {' or '.join(f'`{name}`' for name in val_datasets)}."
    )
    return select_subset(dataset, np.flatnonzero(~exclude_mask))
