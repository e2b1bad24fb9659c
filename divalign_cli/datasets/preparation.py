"""Load all splits of a source for `prepare-data`."""

import logging
from collections.abc import Collection
from pathlib import Path

from divalign_cli.datasets.dataset import Dataset
from divalign_cli.datasets.file_tree import iter_listing_paths
from divalign_cli.datasets.image_info import get_image_paths
from divalign_cli.datasets.load import discover_splits, load_dataset_splits, open_file_tree
from divalign_cli.datasets.names import format_count
from divalign_cli.datasets.options import ReadOptions
from divalign_cli.datasets.splits.holdout import split_dataset
from divalign_cli.datasets.splits.leakage import warn_split_leakage
from divalign_cli.errors import InputError

_log = logging.getLogger(__name__)


def load_source_splits(source: str | Path, options: ReadOptions) -> tuple[str, dict[str, Dataset]]:
    """Return the format name and all splits of `source`, logging leakage and unused images."""
    format_name, split_readers = discover_splits(source, options)
    splits = load_dataset_splits(source, split_readers, options)
    warn_split_leakage(splits)
    if format_name != "cityscapes" and Path(source).is_dir():
        _log_unused_images(Path(source), splits.values())
    if not any(len(dataset.labels) for dataset in splits.values()):
        _log.warning("%s has no boxes, so its images can only serve as --unlabelled.", source)
    return format_name, splits


def _log_unused_images(source: Path, datasets: Collection[Dataset]) -> None:
    tree = open_file_tree(source)
    used_paths = {path for dataset in datasets for path in get_image_paths(dataset)}
    if unused_paths := set(iter_listing_paths(tree.image_listing)) - used_paths:
        first_path = tree.get_relative_path(min(unused_paths))
        _log.info(
            "In none of the splits: %s (first: %s).",
            format_count(len(unused_paths), "image"),
            first_path,
        )


def add_validation_split(
    splits: dict[str, Dataset], val_fraction: float, seed: int, group_by: str | None
) -> dict[str, Dataset]:
    """Return `splits` with a "val" split of `val_fraction` held out of the training split."""
    train_split_name = next((name for name in ("train", "trainval", "all") if name in splits), None)
    if train_split_name is None or "val" in splits:
        raise InputError(
            f"--val-fraction is for training data without a validation set, and this has the "
            f"splits {', '.join(splits)}. Omit the option, or name one split, as in SOURCE#train."
        )
    train, val = split_dataset(splits[train_split_name], val_fraction, seed, group_by)
    return {"train": train, "val": val} | {
        name: split for name, split in splits.items() if name != train_split_name
    }
