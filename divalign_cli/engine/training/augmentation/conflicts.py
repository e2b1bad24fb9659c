"""Find the pairs of classes that an augmentation confuses, and whether images have an upright.

Each test tries several feature sets, since unrelated differences between two classes (their
surroundings, for example) hide a confusion from the features that capture them. The thresholds lie
between the values of real datasets and those of the same datasets relabelled by each transform;
see `benchmarks/augmentation_selection.py`.

Background is not treated as a class. That ripe apples resemble leaves after a hue change is what
teaches a detector to find green ones.
"""

from functools import cached_property

import numpy as np

from divalign_cli.engine.training.augmentation import features
from divalign_cli.engine.training.augmentation.probe import ClassProbe
from divalign_cli.engine.training.augmentation.sampling import Crops
from divalign_cli.loading.geometry import Orientation

LabelPair = tuple[int, int]

MIRROR = Orientation(horizontal_flip=True)
QUARTER_TURN = Orientation(horizontal_flip=True, transposed=True)
HALF_TURN = Orientation(horizontal_flip=True, vertical_flip=True)

_SHAPE_FEATURES = (
    features.compute_pattern_features,
    features.compute_edge_features,
    features.compute_size_features,
)
_MIN_Z_SCORE = 3.0
# Lower: a missed mirror pair makes two classes indistinguishable, and a false one costs little.
_MIN_MIRROR_Z_SCORE = 2.5
_MIN_COLOUR_DISTANCE = 0.02
_DISTINCT_HUE_DISTANCE = 0.6
# The largest distances from the transformed copy at which objects and images have no upright.
_MAX_OBJECT_ASYMMETRY, _MAX_IMAGE_ASYMMETRY = 0.012, 0.06


class ConflictFinder:
    """Tests augmentations on the crops of `objects` and on `thumbnails` of their images.

    Each `find_` method returns the labels of a confused pair of classes, or None.
    """

    def __init__(self, objects: Crops, thumbnails: Crops) -> None:
        self._objects, self._thumbnails = objects, thumbnails
        self._interiors = objects.remove_context()

    @cached_property
    def _interior_probe(self) -> ClassProbe:
        return ClassProbe(self._interiors, _SHAPE_FEATURES)

    @cached_property
    def _position_probe(self) -> ClassProbe:
        return ClassProbe(self._objects, [*_SHAPE_FEATURES, features.get_position_features])

    def find_orientation_conflict(self, orientation: Orientation) -> LabelPair | None:
        """Find classes that `orientation` swaps, by their shape or by their side of the image."""
        interiors = self._interiors.reorient(orientation)
        for probe, transformed, whiten, min_fraction in (
            (self._interior_probe, interiors, False, 0.6),
            (self._interior_probe, interiors, True, 0.7),
            (self._position_probe, self._objects.reorient(orientation), False, 0.85),
        ):
            reductions = probe.measure_transform(transformed, whiten=whiten)
            if pair := reductions.find_confused_pair(min_fraction, _MIN_MIRROR_Z_SCORE):
                return pair
        return None

    def find_inversion_conflict(self) -> LabelPair | None:
        """Find a class that is the negative of another, with or without its surroundings."""
        probe = ClassProbe(self._objects, [*_SHAPE_FEATURES, features.compute_brightness_features])
        with_context = probe.measure_transform(self._objects.invert())
        without_context = self._interior_probe.measure_transform(self._interiors.invert())
        pair = with_context.find_confused_pair(0.6, _MIN_Z_SCORE)
        return pair or without_context.find_confused_pair(0.7, _MIN_Z_SCORE)

    def find_hue_conflict(self) -> LabelPair | None:
        """Find classes that differ by little but hue, or have equal sizes and distinct hues.

        Traffic lights are of the second kind: the lamp's position also tells them apart, but not at
        night or from a distance.
        """
        hues = features.compute_hue_features(self._objects)
        beside_shape = ClassProbe(self._objects, _SHAPE_FEATURES).measure_feature_removal(hues)
        if pair := beside_shape.find_confused_pair(0.8, _MIN_Z_SCORE, _MIN_COLOUR_DISTANCE):
            return pair
        size_probe = ClassProbe(self._objects, [features.compute_size_features])
        beside_size = size_probe.measure_feature_removal(hues)
        return beside_size.find_confused_pair(0.8, _MIN_Z_SCORE, _DISTINCT_HUE_DISTANCE)

    def find_brightness_conflict(self) -> LabelPair | None:
        """Find classes that differ by little but brightness or contrast."""
        brightness = features.compute_brightness_features(self._objects)
        probe = ClassProbe(self._objects.stretch_contrast(), _SHAPE_FEATURES)
        reductions = probe.measure_feature_removal(brightness)
        return reductions.find_confused_pair(0.8, _MIN_Z_SCORE, _MIN_COLOUR_DISTANCE)

    def is_distinguishable_after(self, orientation: Orientation) -> bool:
        """Return whether `orientation` changes how the images, or the objects of a class, look."""
        image_probe = ClassProbe(self._thumbnails, _SHAPE_FEATURES)
        images = image_probe.measure_transform(self._thumbnails.reorient(orientation))
        if -images.reductions.item() > _MAX_IMAGE_ASYMMETRY:
            return True
        objects = self._position_probe.measure_transform(self._objects.reorient(orientation))
        asymmetries, errors = -objects.reductions.diagonal(), objects.standard_errors.diagonal()
        crop_counts = np.unique(self._objects.labels, return_counts=True)[1]
        mean_asymmetry = np.average(asymmetries, weights=crop_counts)
        max_lower_bound = (asymmetries - _MIN_Z_SCORE * errors).max()
        return bool(max(mean_asymmetry, max_lower_bound) > _MAX_OBJECT_ASYMMETRY)
