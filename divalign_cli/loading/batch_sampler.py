"""Select each step's images. Deterministic in the seed and the step, so any step can resume."""

from dataclasses import dataclass

import numpy as np

from divalign_cli.datasets import Dataset
from divalign_cli.settings import TrainSettings

_BATCHES_PER_SORT_GROUP = 8  # each group is sorted by aspect ratio, to reduce padding


class AspectRatioBatchSampler:
    """Shuffles images each epoch and groups them into batches of similar aspect ratio."""

    def __init__(
        self,
        sizes_hw: np.ndarray,
        repeat_factors: np.ndarray,
        batch_size: int,
        seed: tuple[int, ...],
    ) -> None:
        """Each epoch samples image i `repeat_factors[i]` times on average."""
        self.repeat_factors, self.batch_size, self.seed = repeat_factors, batch_size, seed
        self.aspect_ratios = sizes_hw[:, 1] / sizes_hw[:, 0]
        self.steps_per_epoch = -(-round(self.repeat_factors.sum()) // self.batch_size)
        self._epoch, self._batches = -1, np.empty(0, np.int64)

    def get_batch_indices(self, step: int) -> np.ndarray:
        """Return the (B,) image indices of the zero-based `step`."""
        epoch, position = divmod(step, self.steps_per_epoch)
        if epoch != self._epoch:
            self._epoch, self._batches = epoch, self._sample_epoch_batches(epoch)
        return self._batches[position]

    def _sample_epoch_batches(self, epoch: int) -> np.ndarray:
        rng = np.random.default_rng([*self.seed, epoch])
        sample_count = self.steps_per_epoch * self.batch_size
        # Systematic sampling: each image appears its repeat factor times, rounded up or down.
        shuffled_indices = rng.permutation(len(self.repeat_factors))
        cumulative_factors = np.cumsum(self.repeat_factors[shuffled_indices])
        sample_points = (
            (np.arange(sample_count) + rng.random()) * cumulative_factors[-1] / sample_count
        )
        indices = rng.permutation(
            shuffled_indices[np.searchsorted(cumulative_factors[:-1], sample_points, side="right")]
        )
        group_indices = np.arange(sample_count) // (_BATCHES_PER_SORT_GROUP * self.batch_size)
        indices = indices[np.lexsort((self.aspect_ratios[indices], group_indices))]
        return rng.permutation(indices.reshape(-1, self.batch_size))


def compute_class_repeat_factors(dataset: Dataset, balance_exponent: float) -> np.ndarray:
    """Return the (I,) expected occurrences of each image per epoch (Gupta et al. 2019, LVIS)."""
    class_count, trainable_mask = len(dataset.classes), ~dataset.ignored
    image_class_pairs = np.unique(
        dataset.image_indices[trainable_mask] * class_count + dataset.labels[trainable_mask]
    )
    image_indices, labels = np.divmod(image_class_pairs, class_count)
    images_per_class = np.bincount(labels, minlength=class_count)
    repeat_factors = np.ones(len(dataset))
    np.maximum.at(
        repeat_factors,
        image_indices,
        (images_per_class.max() / images_per_class[labels]) ** balance_exponent,
    )
    return repeat_factors


@dataclass(frozen=True)
class SourceMixture:
    """The source of each image in a training set that concatenates several sources."""

    source_indices: np.ndarray  # (I,), numbered from 0
    replay_mask: np.ndarray  # (I,) bool: true for images that the parent run was trained on

    @property
    def has_replay(self) -> bool:
        """Whether the training set has both new images and replayed images of the parent run."""
        return bool(self.replay_mask.any() and not self.replay_mask.all())

    def compute_repeat_factors(
        self, base_factors: np.ndarray, train_settings: TrainSettings, max_replay_images: int | None
    ) -> np.ndarray:
        """Return (I,) repeat factors: `base_factors` reweighted by source, with a mean of 1.

        Each source has a total weight of `size ** (1 - source_balance)`, and new images have at
        least the fraction `new_share`. At most `max_replay_images` replayed images are sampled.
        """
        source_sizes = np.bincount(self.source_indices)
        source_weights = source_sizes ** (1 - train_settings.source_balance)
        factors = (
            base_factors
            * (source_weights / np.bincount(self.source_indices, base_factors))[self.source_indices]
        )
        if self.has_replay:
            new_fraction = max(
                factors[~self.replay_mask].sum() / factors.sum(), train_settings.new_share
            )
            factors[self.replay_mask] = _subsample_weights(
                factors[self.replay_mask], max_replay_images
            )
            for group_mask, group_fraction in (
                (~self.replay_mask, new_fraction),
                (self.replay_mask, 1 - new_fraction),
            ):
                factors[group_mask] *= group_fraction / factors[group_mask].sum()
        return factors * len(factors) / factors.sum()


def _subsample_weights(weights: np.ndarray, max_count: int | None) -> np.ndarray:
    """Zero all but `max_count` weights, preserving the expected value of each weight.

    This is priority sampling (Duffield et al. 2007). It does not depend on the run's seed, so runs
    on the same data share their cached features.
    """
    if max_count is None or max_count >= len(weights):
        return weights
    priorities = weights / (1 - np.random.default_rng(0).random(len(weights)))
    threshold = np.sort(priorities)[-max_count - 1]
    return np.where(priorities > threshold, np.maximum(weights, threshold), 0)
