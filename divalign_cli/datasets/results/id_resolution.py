"""Resolve the ids and names in results to ground-truth indices, with one convention per file.

A number may be an image id or a file stem, and class ids may start at 0 or at 1. If several
conventions are possible, the overlap of the boxes with the ground truth decides.
"""

import logging
from collections.abc import Callable, Hashable, Iterable
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from divalign_cli.datasets.dataset import Dataset
from divalign_cli.datasets.results.lookup import GroundTruthLookupError
from divalign_cli.datasets.results.validation import (
    MIN_OVERLAP_SCORE_RATIO,
    compute_overlap_score,
    select_top_score_rows,
)
from divalign_cli.errors import InputError
from divalign_cli.structures import DetectionTable

_log = logging.getLogger(__name__)


class IdConvention(NamedTuple):
    """One interpretation of the image or class keys in a results file."""

    find_index: Callable[[Any], int]
    description: str = ""  # completes the log message "read ..."; empty for the default convention


class KeyEncoder(dict[Any, int]):
    """Assigns consecutive codes to a field's distinct values, so that each is resolved once."""

    def __missing__(self, key: Hashable) -> int:
        self[key] = len(self)
        return self[key]

    def encode_keys(self, keys: Iterable[Hashable]) -> np.ndarray:
        return np.fromiter(map(self.__getitem__, keys), np.int64)


class IdResolver:
    """Replaces the `KeyEncoder` codes in a `DetectionTable` by ground-truth indices."""

    def __init__(
        self, path: Path, ground_truth: Dataset, format_row_location: Callable[[int], str]
    ) -> None:
        """`format_row_location` returns the location of a table row in `path`, for messages."""
        self._path, self._ground_truth, self._format_row_location = (
            path,
            ground_truth,
            format_row_location,
        )

    def resolve_column(
        self,
        table: DetectionTable,
        column: str,
        key_encoder: KeyEncoder,
        *conventions: IdConvention,
    ) -> DetectionTable:
        """Resolve the codes in `column` with the first of `conventions` that resolves every key.

        The last such convention is used instead if its overlap score is much higher.
        """
        codes = getattr(table, column)
        indices_per_convention = [
            np.array([_try_find_index(candidate, key) for key in key_encoder], np.int64)
            for candidate in conventions
        ]
        valid_conventions = [
            (candidate, candidate_indices)
            for candidate, candidate_indices in zip(
                conventions, indices_per_convention, strict=True
            )
            if (candidate_indices >= 0).all()
        ]
        if not valid_conventions:
            closest_index = int(
                np.argmin(
                    [(candidate_indices < 0).sum() for candidate_indices in indices_per_convention]
                )
            )
            code = int((indices_per_convention[closest_index] < 0).argmax())
            try:
                conventions[closest_index].find_index([*key_encoder][code])
            except GroundTruthLookupError as error:
                raise InputError(
                    f"{self._format_row_location(int((codes == code).argmax()))} {error}"
                ) from None
        (default_convention, default_indices), (alternative_convention, alternative_indices) = (
            valid_conventions[0],
            valid_conventions[-1],
        )
        if (default_indices != alternative_indices).any():
            sample = table.select_rows(select_top_score_rows(table.scores, self._ground_truth))
            default_score, alternative_score = (
                compute_overlap_score(
                    replace(sample, **{column: candidate_indices[getattr(sample, column)]}),
                    self._ground_truth,
                    by_class=column == "labels",
                )
                for candidate_indices in (default_indices, alternative_indices)
            )
            if alternative_score > max(MIN_OVERLAP_SCORE_RATIO * default_score, 0.1):
                _log.warning(
                    "%s: read %s, which fits the objects far better.",
                    self._path,
                    alternative_convention.description,
                )
                return replace(table, **{column: alternative_indices[codes]})
            if alternative_score > max(default_score, 0.1):
                _log.warning(
                    "%s: the boxes would fit better if one read %s. To remove the ambiguity, give "
                    'each record its "file_name" and "category".',
                    self._path,
                    alternative_convention.description,
                )
        if default_convention is not conventions[0] and default_convention.description:
            _log.info("%s: read %s.", self._path, default_convention.description)
        return replace(table, **{column: default_indices[codes]})


def _try_find_index(convention: IdConvention, key: Any) -> int:
    with suppress(GroundTruthLookupError):
        return convention.find_index(key)
    return -1
