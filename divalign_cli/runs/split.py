"""Identify the images that a run was trained and validated on."""

import hashlib
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple, Protocol

import numpy as np

from divalign_cli.datasets import Dataset, compute_dataset_fingerprint
from divalign_cli.datasets.splits.holdout import BoolArray
from divalign_cli.datasets.splits.manifest import SplitManifest


class ValChanges(NamedTuple):
    """The difference between a dataset and the validation set that a run was trained with."""

    original_count: int
    missing_names: list[str]  # original images that were removed or modified
    added_count: int


class RunSplit(Protocol):
    """A run's train/validation split, as returned by `Run.read_split`."""

    def find_held_out_images(self, source_dataset: Dataset) -> BoolArray:
        """Return an (I,) mask of the images in `source_dataset` that were held out as `val`."""

    def find_val_changes(self, val: Dataset) -> ValChanges:
        """Compare `val` with the validation set that the run was trained with."""

    def load_manifest(self, *, allow_changed_data: bool = False) -> SplitManifest | None:
        """Return the manifest of the run's images, or None if they cannot be identified.

        With `allow_changed_data`, the manifest may list images that were added to the training
        source after the run as training images.
        """


@dataclass(frozen=True)
class ManifestSplit:
    """A `RunSplit` that matches images by content, using the manifest in `split.json`."""

    manifest: SplitManifest

    def find_held_out_images(self, source_dataset: Dataset) -> BoolArray:
        return self.manifest.match_images(source_dataset).val_entry_indices >= 0

    def find_val_changes(self, val: Dataset) -> ValChanges:
        names = self.manifest.val_names
        entry_indices = self.manifest.match_images(val).val_entry_indices
        missing_indices = np.setdiff1d(np.arange(len(names)), entry_indices)
        missing_names = [names[index] for index in missing_indices]
        return ValChanges(len(names), missing_names, int((entry_indices < 0).sum()))

    def load_manifest(self, *, allow_changed_data: bool = False) -> SplitManifest:
        return self.manifest


def compute_training_digest(train: Dataset, unlabelled: Sequence[Dataset]) -> str:
    """Hash the images and annotations that training reads, for `RunRecord.train_fingerprint`."""
    digest = hashlib.sha256(
        " ".join(map(compute_dataset_fingerprint, [train, *unlabelled])).encode()
    )
    for column in (train.box_starts, train.boxes_xyxy, train.labels, train.ignored):
        digest.update(column.tobytes())
    digest.update(train.masks.json_buffer if train.masks else b"")
    return digest.hexdigest()[:32]
