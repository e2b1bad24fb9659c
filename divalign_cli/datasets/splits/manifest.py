"""Identify a run's training and validation images by content, independent of their file names."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Self

import msgspec
import numpy as np

from divalign_cli.datasets.dataset import Dataset
from divalign_cli.datasets.image_info import (
    DIGEST_BYTES,
    compute_dataset_fingerprint,
    get_image_paths,
    inspect_images,
)
from divalign_cli.datasets.splits.holdout import BoolArray, SplitAssignment
from divalign_cli.datasets.splits.near_duplicates import compute_dct_coefficients, load_thumbnails
from divalign_cli.datasets.splits.nearest_neighbors import IndexArray, find_nearest_neighbors

_HASH_SIDE = 16
_HASH_BITS = _HASH_SIDE**2
_ENTRY_DTYPE = np.dtype([("digest", f"V{DIGEST_BYTES}"), ("hash", np.uint8, _HASH_BITS // 8)])
_MAX_HAMMING_DISTANCE = 32  # bits; unrelated images differ in about 128
_MIN_HAMMING_MARGIN = 12  # bits between the nearest and the second-nearest distance


@dataclass(frozen=True)
class ManifestMatches:
    """The split in which a run used each image of a dataset. All arrays are (I,)."""

    train_mask: BoolArray
    val_entry_indices: IndexArray  # the index among the run's validation images, or -1
    possible_train_mask: BoolArray  # includes ambiguous matches, as in frames of a static scene

    @property
    def split_assignment(self) -> SplitAssignment:
        return SplitAssignment(
            self.possible_train_mask, (self.val_entry_indices >= 0) & ~self.possible_train_mask
        )


class SplitManifest(msgspec.Struct, frozen=True):
    """The training images of a run and its ancestors, and the run's validation images.

    Each entry is a file digest and a perceptual hash, which still matches after the image is
    re-encoded or resized.
    """

    trained: bytes = b""
    val: bytes = b""
    val_names: tuple[str, ...] = ()
    val_fingerprint: str = ""
    more_val: bytes = b""  # the validation images of the run's additional sources

    def __post_init__(self) -> None:
        entry_size = _ENTRY_DTYPE.itemsize
        is_aligned = not len(self.trained) % entry_size and not len(self.more_val) % entry_size
        if not is_aligned or len(self.val) != entry_size * len(self.val_names):
            raise ValueError("`trained`, `val` or `more_val` is truncated")

    @classmethod
    def from_datasets(cls, train: Dataset, val: Dataset | None, parent: Self | None = None) -> Self:
        train_entries = np.concatenate(
            [_compute_entries(train), _unpack_entries(parent.trained if parent else b"")]
        )
        train_entries = train_entries[np.unique(train_entries["digest"], return_index=True)[1]]
        if val is None:
            return cls(train_entries.tobytes())
        val_entries = _compute_entries(val)
        unique_indices = np.sort(np.unique(val_entries["digest"], return_index=True)[1])
        val_names = tuple(val.file_names[unique_indices].tolist())
        return cls(
            train_entries.tobytes(),
            val_entries[unique_indices].tobytes(),
            val_names,
            compute_dataset_fingerprint(val),
        )

    def add_extra_val_sets(self, val_datasets: Sequence[Dataset]) -> Self:
        entries = b"".join(_compute_entries(val).tobytes() for val in val_datasets)
        return msgspec.structs.replace(self, more_val=entries)

    def get_extra_val_mask(self, dataset: Dataset) -> BoolArray:
        """Return an (I,) mask of the images that were held out of the run's additional sources."""
        placeholder_names = ("",) * (len(self.more_val) // _ENTRY_DTYPE.itemsize)
        matches = SplitManifest(self.trained, self.more_val, placeholder_names).match_images(
            dataset
        )
        return (matches.val_entry_indices >= 0) & ~matches.train_mask

    def match_images(self, dataset: Dataset) -> ManifestMatches:
        """Match the images of `dataset` by file digest, and the remainder by perceptual hash."""
        query_entries, stored_entries, val_count = (
            _compute_entries(dataset),
            _unpack_entries(self.val + self.trained),
            len(self.val_names),
        )
        digests = query_entries["digest"].tolist()
        val_index_by_digest = {
            digest: entry_index
            for entry_index, digest in enumerate(stored_entries["digest"][:val_count].tolist())
        }
        val_indices = np.array(
            [val_index_by_digest.get(digest, -1) for digest in digests], np.int64
        )
        train_mask = np.isin(query_entries["digest"], stored_entries["digest"][val_count:])

        unmatched_indices = np.flatnonzero(~train_mask & (val_indices < 0))
        neighbors, products = find_nearest_neighbors(
            _unpack_hash_signs(query_entries[unmatched_indices]),
            _unpack_hash_signs(stored_entries),
            2,
        )
        (nearest_entries, _), (nearest_distances, second_distances) = (
            neighbors.T,
            (_HASH_BITS - products.T) / 2,
        )
        is_similar = nearest_distances <= _MAX_HAMMING_DISTANCE
        is_unambiguous = is_similar & (second_distances >= nearest_distances + _MIN_HAMMING_MARGIN)
        possible_train_mask = train_mask.copy()
        possible_train_mask[unmatched_indices] = is_similar & (nearest_entries >= val_count)
        train_mask[unmatched_indices] = is_unambiguous & (nearest_entries >= val_count)
        # A validation entry without a digest match is assigned to its closest hash match only.
        val_candidates = np.flatnonzero(
            is_unambiguous & (nearest_entries < val_count) & ~np.isin(nearest_entries, val_indices)
        )
        val_candidates = val_candidates[
            np.argsort(nearest_distances[val_candidates], kind="stable")
        ]
        best_candidates = val_candidates[
            np.unique(nearest_entries[val_candidates], return_index=True)[1]
        ]
        val_indices[unmatched_indices[best_candidates]] = nearest_entries[best_candidates]
        return ManifestMatches(train_mask, val_indices, possible_train_mask)


def _compute_entries(dataset: Dataset) -> np.ndarray:
    paths, entries = get_image_paths(dataset), np.zeros(len(dataset), _ENTRY_DTYPE)
    entries["digest"] = [info.digest for info in inspect_images(paths)]
    coefficients = compute_dct_coefficients(load_thumbnails(paths), _HASH_SIDE).reshape(
        len(paths), _HASH_BITS
    )
    entries["hash"] = np.packbits(coefficients > 0, axis=1)
    return entries


def _unpack_entries(entries: bytes) -> np.ndarray:
    return np.frombuffer(entries, _ENTRY_DTYPE)


def _unpack_hash_signs(entries: np.ndarray) -> np.ndarray:
    """Unpack the hashes to (I, bits) of 1 and -1, whose dot products give Hamming distances."""
    return np.unpackbits(entries["hash"], axis=1).astype(np.int8) * 2 - 1
