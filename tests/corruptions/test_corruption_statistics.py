"""Statistics of the stochastic corruptions, against those of imagecorruptions.

The tests also check that each tolerance is tight: every other severity must fall outside it.
"""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
import pytest

from divalign_cli.corruptions import CORRUPTION_GROUPS, SEVERITIES, corrupt


def corrupt_seeded(image, name, severity, seed=0):
    return corrupt(image, name, severity, np.random.default_rng(seed))


def make_constant_image(height, width, colour):
    return np.full((height, width, 3), colour, np.uint8)


def make_coordinate_image(height, width, levels_per_pixel):
    """Encode x in red and y in green, so an output pixel's colour gives its source position."""
    y, x = np.mgrid[:height, :width]
    return (np.dstack([x, y, 0 * x]) * levels_per_pixel).clip(0, 255).astype(np.uint8)


def compute_rms_differences(values, lags):
    """Measure spatial correlation: the RMS difference at each lag, vertically and horizontally."""
    return [
        np.sqrt(np.mean((oriented_values[lag:] - oriented_values[:-lag]) ** 2))
        for oriented_values in (values, values.swapaxes(0, 1))
        for lag in lags
    ]


def compute_noise_statistics(result, image):
    difference = result - image
    channel_difference_std = (difference[..., 0] - difference[..., 1]).std()
    channel_moments = [*result.mean(axis=(0, 1)), *result.std(axis=(0, 1))]
    return [
        *channel_moments,
        np.abs(difference).mean(),
        channel_difference_std,
        *compute_rms_differences(result, [1]),
    ]


def compute_warp_statistics(result, image):
    displacements = (result - image)[16:240, 16:240, :2]
    return [*displacements.std(axis=(0, 1)), *compute_rms_differences(displacements, [1, 2, 6])]


def compute_glass_statistics(result, image):
    # Copying pixels, unlike swapping them, gives a nonzero mean displacement.
    return [
        *(result - image)[16:, 16:, :2].mean(axis=(0, 1)),
        *compute_warp_statistics(result, image),
    ]


def compute_overlay_statistics(result, image):
    difference = result - image
    return [
        *difference.mean(axis=(0, 1)),
        difference.std(axis=(0, 1)).mean(),
        *compute_rms_differences(difference, [1, 4]),
    ]


def compute_fog_statistics(result, image):
    # The mean change from fog can be too close to 0 for a relative tolerance, so use the output.
    return compute_overlay_statistics(result, 0)


@dataclass
class StatisticsCase:
    image: np.ndarray
    compute_statistics: Callable
    seed_count: int
    relative_tolerance: float
    absolute_tolerance: float = 0

    def compute_mean_statistics(self, corrupt_function, name, severity):
        results = (
            corrupt_function(self.image, name, severity, seed) for seed in range(self.seed_count)
        )
        return np.mean(
            [self.compute_statistics(result.astype(np.float32), self.image) for result in results],
            axis=0,
        )


CASES = {
    **dict.fromkeys(
        CORRUPTION_GROUPS["noise"],
        StatisticsCase(
            make_constant_image(200, 240, (30, 128, 230)), compute_noise_statistics, 3, 0.03
        ),
    ),
    # With an integer gradient, the reference's truncation would depend on its rounding errors.
    "glass_blur": StatisticsCase(
        make_coordinate_image(104, 104, 2.37), compute_glass_statistics, 40, 0.04, 0.04
    ),
    "elastic_transform": StatisticsCase(
        make_coordinate_image(300, 420, 1), compute_warp_statistics, 6, 0.07
    ),
    "fog": StatisticsCase(
        make_constant_image(48, 64, (200, 120, 40)), compute_fog_statistics, 150, 0.07
    ),
    "snow": StatisticsCase(
        make_constant_image(120, 160, (150, 60, 20)), compute_overlay_statistics, 30, 0.09
    ),
    "spatter": StatisticsCase(
        make_constant_image(240, 320, (150, 100, 90)), compute_overlay_statistics, 10, 0.15, 0.15
    ),
}


@pytest.mark.parametrize("name", CASES)
def test_statistics_match_reference_only_at_same_severity(corrupt_reference, name):
    case = CASES[name]
    actual_by_severity = {
        severity: case.compute_mean_statistics(corrupt_seeded, name, severity)
        for severity in SEVERITIES
    }
    for severity in SEVERITIES:
        expected = case.compute_mean_statistics(corrupt_reference, name, severity)
        approx_expected = pytest.approx(
            expected, rel=case.relative_tolerance, abs=case.absolute_tolerance
        )
        assert actual_by_severity[severity] == approx_expected, severity
        assert [
            other_severity
            for other_severity, row in actual_by_severity.items()
            if row == approx_expected
        ] == [severity]


@pytest.mark.parametrize("severity", SEVERITIES)
@pytest.mark.parametrize("name", CORRUPTION_GROUPS["noise"])
def test_noise_distribution_matches_reference(corrupt_reference, name, severity):
    image = make_constant_image(200, 200, (8, 100, 250))
    results = (
        corrupt_function(image, name, severity)
        for corrupt_function in (corrupt_seeded, corrupt_reference)
    )
    actual_cdfs, expected_cdfs = (
        [
            np.bincount(result[..., channel].ravel(), minlength=256).cumsum() / 200**2
            for channel in range(3)
        ]
        for result in results
    )
    assert (
        np.abs(np.subtract(actual_cdfs, expected_cdfs)).max() < 0.016
    )  # Kolmogorov-Smirnov at p = 1e-4


@pytest.mark.parametrize("severity", [1, 5])
def test_upscaled_fog_matches_reference_spatial_correlation(corrupt_reference, severity):
    def compute_statistics(result, image):
        return compute_rms_differences(result[..., 0], [2, 8, 32])

    case = StatisticsCase(make_constant_image(64, 600, 200), compute_statistics, 20, 0.15)
    expected = case.compute_mean_statistics(corrupt_reference, "fog", severity)
    assert case.compute_mean_statistics(corrupt_seeded, "fog", severity) == pytest.approx(
        expected, rel=case.relative_tolerance
    )


@pytest.mark.parametrize("severity", SEVERITIES)
def test_frost_blend_weights_match_reference(corrupt_reference, severity):
    def measure_blend_weights(corrupt_function):
        black, grey = (
            corrupt_function(make_constant_image(40, 60, level), "frost", severity).mean()
            for level in (0, 50)
        )
        return (grey - black) / 50, black / corrupt_function(
            make_constant_image(40, 60, 0), "frost", 3
        ).mean()

    assert measure_blend_weights(corrupt_seeded) == pytest.approx(
        measure_blend_weights(corrupt_reference), abs=0.015
    )


@pytest.mark.parametrize("index", range(6))
def test_frost_texture_colour_and_scale_match_reference(corrupt_reference, index):
    # Both sample the texture index first. At this image size, any crop covers most of the texture.
    divalign_seed = next(
        candidate_seed
        for candidate_seed in range(99)
        if np.random.default_rng(candidate_seed).integers(6) == index
    )
    reference_seed = next(
        candidate_seed
        for candidate_seed in range(99)
        if np.random.RandomState(candidate_seed).randint(6) == index
    )
    black = make_constant_image(620, 920, 0)
    actual, expected = (
        compute_overlay_statistics(
            corrupt_function(black, "frost", 5, seed).astype(np.float32), black
        )
        for corrupt_function, seed in (
            (corrupt_seeded, divalign_seed),
            (corrupt_reference, reference_seed),
        )
    )
    assert actual[:3] == pytest.approx(expected[:3], rel=0.06)
    assert actual[3:] == pytest.approx(expected[3:], rel=0.15)
