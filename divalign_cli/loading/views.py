"""Create the photometrically augmented and corrupted views of a training image."""

from dataclasses import dataclass

import numpy as np

from divalign_cli.corruptions import corrupt, resolve_names
from divalign_cli.loading.photometric import apply_color_jitter, reduce_resolution
from divalign_cli.settings import ResolvedViewSettings
from divalign_cli.structures import Image

CorruptionSpec = tuple[str, int]
"""A corruption's name and severity."""


@dataclass(frozen=True)
class AugmentedViews:
    """One or two views of an image, and the corruption of each."""

    images: list[Image]
    corruptions: list[CorruptionSpec | None]

    @property
    def nbytes(self) -> int:
        return sum(image.nbytes for image in self.images)


def make_augmented_views(
    image: Image,
    corruption_flags: list[bool] | None,
    settings: ResolvedViewSettings,
    rng: np.random.Generator,
    *,
    augment: bool = True,
) -> AugmentedViews:
    """Return one view of `image` per entry of `corruption_flags`, corrupted where it is true.

    If `corruption_flags` is None, return one view, corrupted with probability `settings.mix`. If
    `augment` is false, only the corruptions that `corruption_flags` requests are applied.
    """
    if corruption_flags is None:
        corruption_flags = [rng.random() < settings.mix and augment]
    if augment and settings.colour_jitter and rng.random() < settings.colour_jitter:
        image = apply_color_jitter(image, rng, keep_hue=settings.keep_hue)
    if augment and settings.invert and rng.random() < settings.invert:
        image = np.invert(image)
    if augment and settings.soften and rng.random() < settings.soften:
        image = reduce_resolution(image, rng)
    corruptions = [_sample_corruption(settings, rng) if flag else None for flag in corruption_flags]
    images = [corrupt(image, *spec, rng=rng) if spec else image for spec in corruptions]
    return AugmentedViews(images, corruptions)


def _sample_corruption(settings: ResolvedViewSettings, rng: np.random.Generator) -> CorruptionSpec:
    names, severities = resolve_names(settings.corruptions), settings.severities
    return names[rng.integers(len(names))], severities[rng.integers(len(severities))]
