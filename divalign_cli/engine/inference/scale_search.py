"""`--scale auto`: selecting the scale of a domain from the detections on a sample of it.

docs/deploy.md describes the method, and benchmarks/scale_search.py measures it.
"""

import logging
import math
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np

from divalign_cli.datasets.names import format_count
from divalign_cli.engine.inference.predictor import Predictor
from divalign_cli.engine.inference.scaling import (
    MAX_SCALE,
    MIN_SCALE,
    FixedScale,
    Scale,
    compute_resize_factor,
    format_scale,
)
from divalign_cli.errors import InputError
from divalign_cli.loading.geometry import compute_effective_short_sides
from divalign_cli.media.frame_sources import FrameSource
from divalign_cli.structures import Image

MIN_DATASET_SIZE = 8
"""With fewer images, only those that are much larger than the training images are searched."""
MAX_SAMPLE_SIZE = 24
_MAX_SAMPLE_BYTES = 384 << 20
_MAX_STEP_AREA = 4 * MAX_SAMPLE_SIZE  # network input of one candidate, in images at scale `fit`
_MIN_STEP_SAMPLE_SIZE = 2
_STEP = math.sqrt(2)  # ratio between the resize factors of consecutive candidates
_MAX_REDUCTION_STEPS = 3
_MAX_UPSAMPLING = 3.0  # of the real pixels, relative to what the training images got
_LARGE_IMAGE_RATIO = 1.5  # to the training images' side
_SIZE_GROUP_RATIO = 4.0  # images whose sides differ by more than this never share a scale

_SCORE_POWERS = np.array([4, 2])
_NOISE_PER_OBJECT = 0.25  # bounds the standard error from below, where images are too few to tell
CONFIDENT_SCORE = 0.3  # raw, so that the selected scale does not depend on the calibration
_MIN_EVIDENCE = 0.2  # the sum of s^4 over confident scores: one of 0.67, or four of 0.48
_log = logging.getLogger(__name__)


class _Test(NamedTuple):
    """A paired test of the gain in `sum(s^4)^a * sum(s^2)^b`, over the raw scores s."""

    exponents: tuple[float, float]  # a and b
    min_gain: float  # in the logarithm
    min_z_score: float


# The denominator penalizes the many weak detections that appear when objects are enlarged until
# they break into parts. A plain sum of scores keeps rising past the best scale, and even this
# ratio can rise by chance there, so steps after the first need stronger evidence.
_CONFIDENCE_TEST = _Test((1, -0.75), min_gain=0.02, min_z_score=1.5)
_FIRST_STEP_CONFIDENCE_TEST = _CONFIDENCE_TEST._replace(min_z_score=0.7)
# One step adds at most about 12% to sum(s^2) where objects have their training size. A larger gain
# means that `fit` misses objects, even if those that appear have low scores.
_MISSED_OBJECTS_TEST = _Test((0, 1), min_gain=0.18, min_z_score=2.0)


@dataclass(frozen=True)
class ScaleSelection:
    """The fixed scale for each size group of a source. Nearly every source has only group 0."""

    scale_by_group: dict[int, FixedScale] = field(default_factory=dict)
    median_side: float = 1.0  # the center of group 0
    max_aspect: float = 1.0

    @property
    def main_scale(self) -> FixedScale:
        """The scale of the images that are within a factor of 2 of the median size."""
        return self.scale_by_group.get(0, "fit")

    def compute_groups(self, sizes_hw: np.ndarray) -> np.ndarray:
        """Return the (I,) group of each of (I, 2) sizes."""
        ratios = compute_effective_short_sides(sizes_hw, self.max_aspect) / self.median_side
        return np.rint(np.log(ratios) / np.log(_SIZE_GROUP_RATIO)).astype(int)

    def get_scales(self, images: Sequence[Image]) -> list[FixedScale]:
        sizes_hw = np.array([image.shape[:2] for image in images]).reshape(-1, 2)
        groups = self.compute_groups(sizes_hw).tolist()
        return [self.scale_by_group.get(group, self.main_scale) for group in groups]


class SearchResult(NamedTuple):
    """The outcome of one search."""

    scale: FixedScale
    enlargement: float  # the resize factor at `scale`, relative to `fit`
    cost: float  # the network input of the search, in images at scale `fit`
    has_evidence: bool  # whether anything was detected with confidence


def select_scale(predictor: Predictor, source: FrameSource, scale: Scale) -> ScaleSelection:
    """Resolve `scale` for `source`. For `auto`, search on a sample and log the result."""
    if scale != "auto":
        return ScaleSelection({0: scale})
    max_aspect = predictor.input_settings.max_aspect
    readable_rows = np.flatnonzero(source.sizes_hw.all(axis=1))
    if not len(readable_rows):
        return ScaleSelection()
    sizes_hw = source.sizes_hw[readable_rows]
    sides = np.sort(compute_effective_short_sides(sizes_hw, max_aspect))
    selection = ScaleSelection({}, float(sides[len(sides) // 2]), max_aspect)
    groups = selection.compute_groups(sizes_hw)
    for group in np.unique(groups).tolist():
        rows = readable_rows[groups == group]
        image_bytes = 3 * source.sizes_hw[rows].prod(axis=1).mean()
        sample_size = int(np.clip(_MAX_SAMPLE_BYTES // image_bytes, 1, MAX_SAMPLE_SIZE))
        image_count = source.frame_count * len(rows) // len(source.sizes_hw)
        name = source.name
        if len(rows) < len(groups):
            name += f" ({format_count(len(rows), 'image')} of similar size)"
        result = search_scale(predictor, source.sample_images(rows, sample_size), image_count)
        log_search_result(name, result)
        selection.scale_by_group[group] = result.scale
    return selection


def search_scale(predictor: Predictor, sample: Sequence[Image], image_count: int) -> SearchResult:
    """Hill-climb from `fit` over resize factors, on a `sample` of a source of `image_count` images.

    A step is taken only if it raises the confidence significantly. Enlarging is tried first.
    """
    if not sample:
        return SearchResult("fit", 1.0, 0.0, has_evidence=False)
    search = ScaleSearch(predictor, sample)
    size_ratio = search.size_ratio
    if image_count >= MIN_DATASET_SIZE:
        max_enlargement, min_step = _MAX_UPSAMPLING * size_ratio, -_MAX_REDUCTION_STEPS
    else:
        max_enlargement, min_step = size_ratio if size_ratio >= _LARGE_IMAGE_RATIO else 1, 0
    max_step = round(math.log(max_enlargement, _STEP))
    native_step = round(math.log(size_ratio, _STEP))

    best_step = 0
    for step in range(1, max_step + 1):
        if search.is_improvement(best_step, step):
            best_step = step
        elif search.has_evidence(best_step) or step >= native_step:
            break  # otherwise the objects of a wide scene may still be too small to be seen
    if best_step == 0:
        while best_step > min_step and search.is_improvement(best_step, best_step - 1):
            best_step -= 1
    return SearchResult(
        search.get_scale(best_step), _STEP**best_step, search.cost, search.has_evidence(best_step)
    )


def log_search_result(source_name: str, result: SearchResult) -> None:
    if not result.cost:
        return
    if result.scale == "fit":
        reason = "the size of the training images; no other is clearly better"
    elif result.enlargement > 1:
        reason = (
            f"{result.enlargement:.2g} times the size of --scale fit, for about "
            f"{result.enlargement**2:.0f} times the work"
        )
    else:
        reason = f"{result.enlargement:.2g} times the size of --scale fit"
    _log.info("%s: chose --scale %s (%s).", source_name, format_scale(result.scale), reason)


class ScaleSearch:
    """Runs the detector on a sample at steps of `_STEP` from `fit`, each at most once."""

    def __init__(self, predictor: Predictor, sample: Sequence[Image]) -> None:
        self._predictor = predictor.lift_detection_limit(CONFIDENT_SCORE)
        self._sample, settings = sample, predictor.input_settings
        fit_factors = [compute_resize_factor(image.shape[:2], settings, "fit") for image in sample]
        native_factor = settings.short_side / settings.source_side
        # The side of the median image, relative to the training images'.
        self.size_ratio = native_factor / float(np.median(fit_factors))
        self.cost = 0.0
        self._scores_by_step: dict[int, list[np.ndarray]] = {}

    def get_scale(self, step: int) -> FixedScale:
        """Return the scale of `step`, rounded so that typing it gives the same detections."""
        scale = float(np.clip(self.size_ratio / _STEP**step, MIN_SCALE, MAX_SCALE))
        return float(f"{scale:.3g}") if step else "fit"

    def has_evidence(self, step: int) -> bool:
        """Return whether `step` has been run, and gave more than stray confident detections."""
        scores = _get_confident_scores(self._scores_by_step.get(step, []))
        return bool((scores**4).sum() >= _MIN_EVIDENCE)

    def is_improvement(self, current_step: int, candidate_step: int) -> bool:
        """Compare two steps on the same images, with paired tests of their scores."""
        try:
            current, candidate = map(self._predict_scores, (current_step, candidate_step))
        except InputError:  # the candidate needs tiles, which a detector with masks cannot join
            return False
        if not self.has_evidence(candidate_step):
            return False
        image_count = min(len(current), len(candidate))
        tests = (
            [_CONFIDENCE_TEST]
            if current_step
            else [_FIRST_STEP_CONFIDENCE_TEST, _MISSED_OBJECTS_TEST]
        )
        noise_floor = _NOISE_PER_OBJECT / math.sqrt(len(_get_confident_scores(candidate)))
        for test in tests:
            current_value, current_influences = _compute_log_statistic(current[:image_count], test)
            value, influences = _compute_log_statistic(candidate[:image_count], test)
            standard_error = math.sqrt(image_count) * float(np.std(influences - current_influences))
            min_gain = max(test.min_gain, test.min_z_score * max(standard_error, noise_floor))
            if value - current_value > min_gain:
                return True
        return False

    def _predict_scores(self, step: int) -> list[np.ndarray]:
        """Return each image's raw scores at `step`. Large steps use fewer images."""
        if step not in self._scores_by_step:
            area = _STEP ** (2 * step)
            images = self._sample[: max(round(_MAX_STEP_AREA / area), _MIN_STEP_SAMPLE_SIZE)]
            per_image = self._predictor.predict_images(images, self.get_scale(step))
            self._scores_by_step[step] = [item.scores.astype(float) for item in per_image]
            self.cost += area * len(images)
        return self._scores_by_step[step]


def _get_confident_scores(per_image_scores: Sequence[np.ndarray]) -> np.ndarray:
    scores = np.concatenate([[], *per_image_scores])
    return scores[scores >= CONFIDENT_SCORE]


def _compute_log_statistic(
    per_image_scores: Sequence[np.ndarray], test: _Test
) -> tuple[float, np.ndarray]:
    """Return the logarithm of the statistic of `test`, and each image's influence on it."""
    sums = np.array([(scores[:, None] ** _SCORE_POWERS).sum(axis=0) for scores in per_image_scores])
    totals = sums.sum(axis=0) + CONFIDENT_SCORE**_SCORE_POWERS  # finite for empty images
    return float(np.log(totals) @ test.exponents), sums / totals @ test.exponents
