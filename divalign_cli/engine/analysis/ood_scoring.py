"""Out-of-distribution scoring by k-nearest-neighbour distance between image embeddings."""

from math import ceil
from typing import Self

import msgspec
import numpy as np

from divalign_cli.metrics.arrays import FloatArray

IN_DISTRIBUTION_THRESHOLD = 1.0
"""The largest distance of an in-distribution ("familiar") image."""
OOD_THRESHOLD = 5.0
"""The distance above which an image is unrelated to the training set."""

DOMAIN_SHIFT_FRACTION = 0.3
"""The fraction of images above `IN_DISTRIBUTION_THRESHOLD` that indicates a domain shift."""

_COVERAGE = 0.95  # the fraction of source-domain images that are scored as in-distribution
_NEIGHBOR_COUNT = 3


class OutOfDistributionScorer(msgspec.Struct, frozen=True):
    """Reference embeddings of R training images, and the distance threshold fitted on them."""

    references: bytes  # (R, D) in fp32
    embedding_size: int = msgspec.field(name="width")  # D
    distance_threshold: float = msgspec.field(name="limit")

    def __post_init__(self) -> None:
        if (
            not self.references
            or self.embedding_size < 1
            or len(self.references) % (4 * self.embedding_size)
        ):
            raise ValueError("the reference embeddings are truncated")

    @classmethod
    def fit(cls, train_embeddings: np.ndarray, val_embeddings: np.ndarray | None) -> Self:
        distances = [
            _compute_knn_distances(train_embeddings, train_embeddings, skip_count=1),
            *(
                []
                if val_embeddings is None
                else [_compute_knn_distances(val_embeddings, train_embeddings)]
            ),
        ]
        threshold = max(1e-6, *map(_compute_conformal_quantile, distances))
        return cls(train_embeddings.astype("<f4").tobytes(), train_embeddings.shape[1], threshold)

    def compute_distances(self, embeddings: np.ndarray) -> FloatArray:
        """Return the (I,) distances of (I, D) `embeddings`, in units of `distance_threshold`."""
        references = np.frombuffer(self.references, "<f4").reshape(-1, self.embedding_size)
        return _compute_knn_distances(embeddings, references) / self.distance_threshold


def _compute_knn_distances(
    embeddings: np.ndarray, references: np.ndarray, skip_count: int = 0
) -> FloatArray:
    """Return the mean cosine distance to the nearest `references`, after `skip_count` nearest."""
    distances = np.sort(1 - embeddings.astype(float) @ references.T, axis=1)
    skip_count = min(skip_count, len(references) - 1)
    return distances[:, skip_count : skip_count + _NEIGHBOR_COUNT].mean(axis=1)


def _compute_conformal_quantile(values: FloatArray) -> float:
    """Return a bound that holds for a new exchangeable sample with probability `_COVERAGE`."""
    return float(np.sort(values)[min(ceil(_COVERAGE * (len(values) + 1)), len(values)) - 1])
