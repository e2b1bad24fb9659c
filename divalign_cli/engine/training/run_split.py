"""Create a run's train/validation split, inherit it from a parent run, and restore it later."""

import hashlib
import logging
from collections.abc import Mapping, Sequence
from contextlib import suppress
from typing import NamedTuple

import numpy as np

from divalign_cli.datasets import Dataset, split_dataset
from divalign_cli.datasets.load import LabelledDatasetReader
from divalign_cli.datasets.names import format_count
from divalign_cli.datasets.splits.holdout import (
    BoolArray,
    InfeasibleSplitError,
    SplitAssignment,
    split_by_mask,
)
from divalign_cli.errors import InputError
from divalign_cli.runs import Run
from divalign_cli.settings import DataSettings

SPLIT_SEED = 0  # not the run's seed: runs that are compared must have the same validation images
_log = logging.getLogger(__name__)


def assign_to_training(assignment: SplitAssignment | None, mask: BoolArray) -> SplitAssignment:
    """Return `assignment` with the images in the (I,) `mask` assigned to the training split."""
    if assignment is None:
        return SplitAssignment(mask, np.zeros_like(mask))
    return SplitAssignment(assignment.train_mask | mask, assignment.val_mask & ~mask)


def hold_out_validation_set(
    source_dataset: Dataset,
    data_settings: DataSettings,
    split_assignment: SplitAssignment | None,
    model_label_mask: BoolArray,
) -> tuple[Dataset, Dataset | None]:
    """Split `source_dataset` into a training set and a validation set (None if infeasible).

    Images in `split_assignment` stay in the split that the parent run assigned them to. Those in
    the (I,) `model_label_mask` are not held out.
    """
    if model_label_mask.all():
        _log.warning(
            f"{source_dataset.source} has only model labels, so no images are held out. To have a "
            "validation set, pass --val DATA."
        )
        return source_dataset, None
    # If most images are the parent's validation images, the user now intends to train on them.
    if split_assignment and split_assignment.val_mask.mean() > 0.5:
        split_assignment = SplitAssignment(
            split_assignment.train_mask, np.zeros_like(split_assignment.val_mask)
        )
    try:
        return split_dataset(
            source_dataset,
            data_settings.val_fraction,
            SPLIT_SEED,
            data_settings.group_by,
            assign_to_training(split_assignment, model_label_mask),
        )
    except InfeasibleSplitError as error:
        if split_assignment and split_assignment.train_mask.any():
            _log.warning(
                f"{source_dataset.source}: the parent run was trained on "
                f"{split_assignment.train_mask.sum():,} of these images, which leaves none to hold "
                "out. To have a validation set, pass --val DATA."
            )
        elif data_settings.group_by:
            raise
        else:
            _log.warning("%s Training continues without a validation set.", error)
    return source_dataset, None


def find_inherited_val_source(
    parent_run: Run,
    split_assignment: SplitAssignment,
    data_settings: DataSettings,
    classes: Sequence[str],
) -> str | None:
    """Return the parent's `data.val` if the new source consists mostly of its training images."""
    source = parent_run.settings.data.val
    if source and split_assignment.train_mask.mean() > 0.5 and not split_assignment.val_mask.any():
        with suppress(InputError):  # the source is missing, or has other classes
            reader = LabelledDatasetReader(data_settings.to_read_options())
            reader.read_dataset(source, "val", classes)
            _log.info("Using %s, the validation set of %s.", source, parent_run.directory)
            return source
    return None


def restore_run_split(run: Run, source_dataset: Dataset) -> tuple[Dataset, Dataset]:
    """Split `source_dataset`, the current contents of `run`'s source, into (train, held out)."""
    val_mask = run.read_split().find_held_out_images(source_dataset)
    if not val_mask.any():
        raise InputError(
            f"{source_dataset.source} has none of the images that {run.directory} held out. "
            "Restore them, or pass other images that it was not trained on: --test val=DATA."
        )
    return split_by_mask(source_dataset, val_mask)


def warn_if_val_changed(run: Run, val: Dataset) -> None:
    """Log how `val` differs from the validation set that `run` was trained with, if it does."""
    original_count, missing_names, added_count = run.read_split().find_val_changes(val)
    changes = []
    if missing_names:
        changes.append(
            f"{len(missing_names):,} of its {format_count(original_count, 'image')} missing or "
            f"modified (first: {missing_names[0]})"
        )
    if added_count:
        changes.append(format_count(added_count, "new image"))
    if changes:
        _log.warning(
            f"`val` has changed since {run.directory} was trained, with {' and '.join(changes)}. "
            "Its metrics are not comparable with those from training."
        )


class RunDataOverlap(NamedTuple):
    """The overlap between a dataset and a run's training and validation images."""

    trained_image_count: int | None = None  # None if the run's images cannot be identified
    val_fingerprint: str = ""  # set if most of the dataset is in the run's validation data


def find_run_data_overlaps(run: Run, datasets: Mapping[str, Dataset]) -> dict[str, RunDataOverlap]:
    """Return each dataset's overlap with `run`, and warn about those with training images."""
    manifest = run.read_split().load_manifest()
    if manifest is None:
        return dict.fromkeys(datasets, RunDataOverlap())
    overlaps = {}
    for name, dataset in datasets.items():
        matches = manifest.match_images(dataset)
        if trained_count := int(matches.train_mask.sum()):
            _log.warning(
                f"{run.directory} was trained on {trained_count:,} of the {len(dataset):,} images "
                f'of "{name}" (first: {dataset.file_names[matches.train_mask.argmax()]}), so its '
                "metrics are biased high."
            )
        val_fingerprint = ""
        if np.mean(matches.val_entry_indices >= 0) > 0.5:
            val_fingerprint = manifest.val_fingerprint
        elif manifest.more_val and manifest.get_extra_val_mask(dataset).mean() > 0.5:
            val_fingerprint = hashlib.sha256(manifest.more_val).hexdigest()[:32]
        overlaps[name] = RunDataOverlap(trained_count, val_fingerprint)
    return overlaps
