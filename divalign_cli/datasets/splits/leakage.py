"""Warn about duplicate and near-duplicate images across user-provided splits."""

import logging
from collections.abc import Collection, Mapping
from functools import cache
from itertools import combinations

import numpy as np

from divalign_cli.datasets.dataset import Dataset
from divalign_cli.datasets.image_info import get_image_paths
from divalign_cli.datasets.names import format_count, infer_split_type
from divalign_cli.datasets.splits.grouping import compute_duplicate_keys
from divalign_cli.datasets.splits.near_duplicates import find_near_duplicates, load_thumbnails

_log = logging.getLogger(__name__)

_TRAINING_SPLIT_TYPES = ("train", "trainval", "unlabelled")


def warn_split_leakage(
    splits: Mapping[str, Dataset], disjoint_split_names: Collection[str] = ()
) -> None:
    """Warn about duplicates across any splits, and near-duplicates of training images.

    `disjoint_split_names` names a pair of splits from `split_dataset`, which is not checked again.
    """
    get_duplicate_keys = cache(lambda name: compute_duplicate_keys(splits[name]))
    get_thumbnails = cache(lambda name: load_thumbnails(get_image_paths(splits[name])))
    training_splits = {
        name
        for name, split in splits.items()
        if infer_split_type(name) in _TRAINING_SPLIT_TYPES or not split.classes
    }
    for reference_split, query_split in combinations(
        sorted(splits, key=lambda name: name not in training_splits), 2
    ):
        if {reference_split, query_split} in (
            {"trainval", "train"},
            {"trainval", "val"},
            set(disjoint_split_names),
        ):
            continue
        exact_matches = np.full(len(splits[query_split]), -1)
        for reference_keys, query_keys in zip(
            get_duplicate_keys(reference_split), get_duplicate_keys(query_split), strict=True
        ):
            index_by_key = {
                key: image_index for image_index, key in enumerate(reference_keys) if key
            }
            exact_matches = np.maximum(
                exact_matches, [index_by_key.get(key, -1) for key in query_keys]
            )
        matches_by_subject = {"The same image is": exact_matches}
        if reference_split in training_splits and query_split not in training_splits:
            near_matches = find_near_duplicates(
                get_thumbnails(query_split), get_thumbnails(reference_split)
            )
            matches_by_subject["Near-duplicates, such as neighbouring frames, are"] = np.where(
                exact_matches < 0, near_matches, -1
            )
        for subject, match_indices in matches_by_subject.items():
            if len(leaked_indices := np.flatnonzero(match_indices >= 0)):
                _log.warning(
                    f'{subject} in two splits: "{query_split}" shares '
                    f'{format_count(len(leaked_indices), "image")} with "{reference_split}" '
                    f"(first: {splits[query_split].file_names[leaked_indices[0]]} and "
                    f"{splits[reference_split].file_names[match_indices[leaked_indices[0]]]}). "
                    "Metrics on images that were used for training are biased high."
                )
