"""Active learning: selection of the unlabelled images to label next."""

import heapq
import logging
from collections.abc import Callable, Sequence

import numpy as np

from divalign_cli.datasets import Dataset, select_subset
from divalign_cli.datasets.dataset import get_evenly_spaced_indices
from divalign_cli.datasets.image_info import get_image_paths, inspect_images
from divalign_cli.datasets.names import format_count
from divalign_cli.datasets.splits.manifest import SplitManifest
from divalign_cli.datasets.splits.near_duplicates import find_near_duplicates, load_thumbnails
from divalign_cli.errors import InputError
from divalign_cli.structures import Detections

_MAX_CANDIDATES = 2000
_MIN_CANDIDATES_PER_SELECTION = 4  # takes precedence over `_MAX_CANDIDATES`
# Fraction of the mean utility added to every image, as missed objects produce no uncertainty.
_BASE_UTILITY_FRACTION = 0.1

_log = logging.getLogger(__name__)


def select_candidate_images(
    dataset: Dataset, manifest: SplitManifest | None, count: int
) -> Dataset:
    """Return the images of `dataset` that are not in a run's `manifest`, subsampled if many."""
    is_new = np.ones(len(dataset), np.bool_)
    if manifest:
        matches = manifest.match_images(dataset)
        is_val = (matches.val_entry_indices >= 0) | manifest.get_extra_val_mask(dataset)
        is_new = ~matches.train_mask & ~is_val
    if not is_new.any():
        raise InputError(
            f"No candidates: all the images of {dataset.source} are in the run's training or "
            "validation set."
        )
    if not is_new.all():
        skipped_images = format_count(int((~is_new).sum()), "image")
        _log.info("Skipped %s of the run's training and validation sets.", skipped_images)
    indices = np.flatnonzero(is_new)
    max_count = max(_MAX_CANDIDATES, _MIN_CANDIDATES_PER_SELECTION * count)
    if len(indices) > max_count:
        _log.info(f"Sampling {max_count:,} of the {len(indices):,} images, evenly spaced.")
        indices = indices[get_evenly_spaced_indices(len(indices), max_count)]
    return select_subset(dataset, indices)


def compute_class_uncertainty(detections: Detections, class_count: int) -> np.ndarray:
    """Return the (K,) variance of each class's object count, with raw scores as probabilities."""
    return np.bincount(detections.labels, detections.scores * (1 - detections.scores), class_count)


def select_images_to_label(
    dataset: Dataset, embeddings: np.ndarray, uncertainties: np.ndarray, count: int
) -> list[int]:
    """Return up to `count` image indices of `dataset` in priority order, without near-duplicates.

    `embeddings` is (I, D) and `uncertainties` is (I, K).
    """
    paths = get_image_paths(dataset)
    thumbnails = load_thumbnails(paths)
    digests = [info.digest for info in inspect_images(paths)]

    def is_distinct(image_index: int, selected_indices: Sequence[int]) -> bool:
        if digests[image_index] in (digests[index] for index in selected_indices):
            return False
        return (
            not selected_indices
            or find_near_duplicates(thumbnails[[image_index]], thumbnails[selected_indices])[0] < 0
        )

    # mAP weights classes equally, so uncertainty in a rare class gets a higher weight.
    utility = (uncertainties / np.sqrt(uncertainties.sum(axis=0)).clip(1)).sum(axis=1)
    return solve_facility_location(
        embeddings, utility + _BASE_UTILITY_FRACTION * utility.mean() + 1e-9, count, is_distinct
    )


def solve_facility_location(
    embeddings: np.ndarray,
    utility: np.ndarray,
    count: int,
    is_allowed: Callable[[int, Sequence[int]], bool],
) -> list[int]:
    """Greedily select up to `count` rows of the (I, D) `embeddings`, and return their indices.

    Each step selects the row with the largest marginal gain in cosine-similarity coverage, weighted
    by `utility`, for which `is_allowed(index, selected_indices)` holds. Gains never increase, so
    stale gains are upper bounds and few need recomputing (lazy greedy, Minoux 1978).
    """
    directions = embeddings - embeddings.mean(axis=0)
    directions /= np.linalg.norm(directions, axis=1, keepdims=True).clip(1e-12)
    coverage, selected_indices = np.zeros(len(directions)), list[int]()
    queue = [(-np.inf, index) for index in range(len(directions))]
    while queue and len(selected_indices) < count:
        _, index = heapq.heappop(queue)
        similarities = directions @ directions[index]
        entry = (-utility[index] * (similarities - coverage).clip(0).sum(), index)
        if queue and entry > queue[0]:
            heapq.heappush(queue, entry)
        elif is_allowed(index, selected_indices):
            selected_indices.append(index)
            coverage = np.maximum(coverage, similarities)
    return selected_indices
