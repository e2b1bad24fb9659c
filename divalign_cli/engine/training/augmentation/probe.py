"""Kernel two-sample tests of what a transform does to the distances between classes.

The distance between two classes is the squared maximum mean discrepancy (MMD; Gretton et al., JMLR
2012) of their crops' features under a Gaussian kernel. A transform that confuses two classes
removes most of their distance. One that only makes crops look unusual, as inversion does to cars,
moves them away from every class.
"""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from scipy import sparse

from divalign_cli.engine.training.augmentation.features import FeatureFunction
from divalign_cli.engine.training.augmentation.sampling import Crops

_MIN_IMAGES_PER_CLASS = 4
_BANDWIDTH_FLOOR = 0.2  # for drawn classes without variation
_EPSILON = 1e-6


@dataclass(frozen=True)
class DistanceReductions:
    """How much a change reduces the distance between each pair of the K sampled classes."""

    labels: np.ndarray  # (K,)
    distances: np.ndarray  # (K, K), before the change; 0 on the diagonal
    reductions: np.ndarray  # (K, K)
    standard_errors: np.ndarray  # (K, K), of `reductions`; infinite for too few images

    def find_confused_pair(
        self, min_fraction: float, min_z_score: float, min_distance: float = 0
    ) -> tuple[int, int] | None:
        """Return the labels of the most significant pair that loses `min_fraction` of its distance.

        Returns None if no pair at least `min_distance` apart reaches `min_z_score`.
        """
        is_candidate = (self.reductions >= min_fraction * self.distances) & (
            self.distances >= min_distance
        )
        np.fill_diagonal(is_candidate, False)
        z_scores = np.where(is_candidate, self.reductions / self.standard_errors, 0)
        first, second = sorted(np.unravel_index(z_scores.argmax(), z_scores.shape))
        if z_scores.max() < min_z_score:
            return None
        return int(self.labels[first]), int(self.labels[second])


class ClassProbe:
    """Measures class distances on `crops`, with the concatenated `feature_functions`.

    The independent observations are U groups: the crops of one class in one image. Groups from the
    same image are never compared, since they share its background and lighting.
    """

    def __init__(self, crops: Crops, feature_functions: Sequence[FeatureFunction]) -> None:
        self._feature_functions = feature_functions
        self._features = self._compute_features(crops)
        self._labels, self._class_indices = np.unique(crops.labels, return_inverse=True)
        groups, group_indices = np.unique(
            np.c_[self._class_indices, crops.image_indices], axis=0, return_inverse=True
        )
        self._group_classes, group_images = groups.T
        self._group_averaging = _build_averaging_matrix(group_indices)
        self._class_summing = _build_averaging_matrix(self._group_classes).sign()  # (K, U)
        self._is_other_image = group_images[:, None] != group_images  # (U, U)
        self._comparison_counts = (self._class_summing @ self._is_other_image).T  # (U, K)
        self._pair_counts = (self._class_summing @ self._comparison_counts).clip(1)  # (K, K)

    def measure_transform(self, transformed: Crops, *, whiten: bool = False) -> DistanceReductions:
        """Measure how much closer transformed class a is to real class b than real class a is.

        The transform must preserve feature distances. On the diagonal, the reduction is minus the
        distance from a class to its transformed copy. `whiten` equalizes the variances of the
        features' principal components, which reveals small consistent details.
        """
        features, transformed_features = self._features, self._compute_features(transformed)
        if whiten:
            whitening = _compute_whitening_matrix(np.vstack([features, transformed_features]))
            features, transformed_features = features @ whitening, transformed_features @ whitening
        bandwidth = self._compute_bandwidth(features)
        kernel = self._compute_kernel(features, features, bandwidth)
        change = self._compute_kernel(transformed_features, features, bandwidth) - kernel
        means, row_residuals = self._compute_class_means(change)
        column_residuals = self._compute_class_means(change.T)[1]
        variances = self._sum_squares(row_residuals) + self._sum_squares(column_residuals).T
        return self._build_result(kernel, 2 * means, variances)

    def measure_feature_removal(self, removed_features: np.ndarray) -> DistanceReductions:
        """Measure how much of each distance is due to the (N, D) additional `removed_features`."""
        remaining_features = self._features
        features = np.hstack([remaining_features, removed_features], dtype=np.float32)
        bandwidth = self._compute_bandwidth(features)
        kernel = self._compute_kernel(features, features, bandwidth)
        change = kernel - self._compute_kernel(remaining_features, remaining_features, bandwidth)
        means, residuals = self._compute_class_means(change)
        same_class_residuals = np.take_along_axis(residuals, self._group_classes[:, None], axis=1)
        variances = self._sum_squares(same_class_residuals - residuals)
        return self._build_result(kernel, _compute_distances(means), variances + variances.T)

    def _compute_features(self, crops: Crops) -> np.ndarray:
        features = [compute(crops) for compute in self._feature_functions]
        return np.hstack(features, dtype=np.float32)

    def _compute_bandwidth(self, features: np.ndarray) -> float:
        """Return twice the mean squared distance between crops of the same class."""
        class_means = _build_averaging_matrix(self._class_indices) @ features
        variance = np.square(features - class_means[self._class_indices]).sum(axis=1).mean()
        return 4 * float(variance) + _BANDWIDTH_FLOOR

    def _compute_kernel(
        self, rows: np.ndarray, columns: np.ndarray, bandwidth: float
    ) -> np.ndarray:
        """Return the (U, U) mean kernel values between groups; 0 within an image."""
        kernel = (rows * (2 / bandwidth)) @ columns.T
        kernel -= np.square(rows).sum(axis=1, keepdims=True) / bandwidth
        kernel -= np.square(columns).sum(axis=1) / bandwidth
        np.exp(kernel, out=kernel)
        return self._group_averaging @ kernel @ self._group_averaging.T * self._is_other_image

    def _compute_class_means(self, kernel: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Return the (K, K) means of `kernel`, and the (U, K) residuals of its rows."""
        row_sums = (self._class_summing @ kernel.T).T
        means = self._class_summing @ row_sums / self._pair_counts
        residuals = row_sums - self._comparison_counts * means[self._group_classes]
        return means, residuals / self._pair_counts[self._group_classes]

    def _sum_squares(self, residuals: np.ndarray) -> np.ndarray:
        """Return the (K, K) jackknife variances that (U, K) `residuals` give."""
        image_counts = self._class_summing.sum(axis=1)[:, None]
        correction = image_counts / (image_counts - 1).clip(1)
        return correction * (self._class_summing @ np.square(residuals))

    def _build_result(
        self, kernel: np.ndarray, reductions: np.ndarray, variances: np.ndarray
    ) -> DistanceReductions:
        is_testable = self._class_summing.sum(axis=1) >= _MIN_IMAGES_PER_CLASS
        return DistanceReductions(
            self._labels,
            _compute_distances(self._compute_class_means(kernel)[0]),
            reductions,
            np.where(is_testable[:, None] & is_testable, 2 * np.sqrt(variances) + _EPSILON, np.inf),
        )


def _compute_distances(kernel_means: np.ndarray) -> np.ndarray:
    return kernel_means.diagonal()[:, None] + kernel_means.diagonal() - 2 * kernel_means


def _compute_whitening_matrix(features: np.ndarray) -> np.ndarray:
    """Return a matrix that whitens (N, D) `features`, with shrinkage towards the mean variance."""
    variances, components = np.linalg.eigh(np.cov(features.T))
    mean_variance = variances.mean() + _EPSILON
    return (components * np.sqrt(10 / (variances / mean_variance + 1))).astype(np.float32)


def _build_averaging_matrix(group_indices: np.ndarray) -> sparse.csr_array:
    """Return the (G, N) matrix that averages N rows by their `group_indices`."""
    weights = (1 / np.bincount(group_indices)[group_indices]).astype(np.float32)
    return sparse.csr_array((weights, (group_indices, np.arange(len(group_indices)))))
