"""Pixelwise comparison of corruptions with imagecorruptions or with their direct formulas."""

import numpy as np
import pytest

from divalign_cli.corruptions import SEVERITIES, corrupt

pytestmark = pytest.mark.parametrize("severity", SEVERITIES)

MAX_GREY_LEVEL_ERRORS = {
    "gaussian_blur": 1,
    "defocus_blur": 2,
    "zoom_blur": 1,
    "brightness": 1,
    "contrast": 0,
    "saturate": 1,
    "jpeg_compression": 0,
    "pixelate": 0,
}


def compute_max_error(actual, expected):
    return np.abs(actual.astype(float) - expected).max()


@pytest.mark.parametrize("name", MAX_GREY_LEVEL_ERRORS)
def test_deterministic_corruptions_match_reference(corrupt_reference, sample_image, name, severity):
    actual = corrupt(sample_image, name, severity)
    assert (
        compute_max_error(actual, corrupt_reference(sample_image, name, severity))
        <= MAX_GREY_LEVEL_ERRORS[name]
    )


@pytest.mark.parametrize("name", ["defocus_blur", "brightness", "saturate"])
def test_chunked_processing_matches_reference(corrupt_reference, sample_image, name, severity):
    tall_image = np.tile(sample_image, (3, 1, 1))
    assert (
        compute_max_error(
            corrupt(tall_image, name, severity), corrupt_reference(tall_image, name, severity)
        )
        <= 2
    )


@pytest.mark.parametrize("seed", range(4))
def test_motion_blur_matches_reference_at_same_angle(
    corrupt_reference, sample_image, severity, seed, monkeypatch
):
    tall_image = np.tile(sample_image, (2, 1, 1))
    monkeypatch.setattr(np.random, "uniform", np.random.default_rng(seed).uniform)
    actual = corrupt(tall_image, "motion_blur", severity, np.random.default_rng(seed))
    assert compute_max_error(actual, corrupt_reference(tall_image, "motion_blur", severity)) <= 3


@pytest.fixture(params=[(111, 157), (300, 256), (222, 7)], ids=str)
def image(request, sample_image):
    height, width = request.param
    noise = np.random.default_rng(0).integers(0, 8, (height, width, 3), np.uint8)
    return np.tile(sample_image, (3, 2, 1))[:height, :width] | noise


def compute_spectrum(image):
    return np.fft.fft2(image / 255, axes=(0, 1))


def invert_spectrum(spectrum):
    return np.fft.ifft2(spectrum, axes=(0, 1)) * 255


def test_high_pass_filter_matches_formula(image, severity):
    height, width = image.shape[:2]
    centred = np.fft.fftshift(compute_spectrum(image), axes=(0, 1))
    y, x = np.mgrid[:height, :width]
    centred[np.hypot(y - height // 2, x - width // 2) < int(0.01 * severity * height)] = 0
    expected = np.abs(invert_spectrum(np.fft.ifftshift(centred, axes=(0, 1)))).clip(0, 255)
    assert compute_max_error(corrupt(image, "high_pass_filter", severity), expected) < 0.6


def test_phase_scaling_matches_clipped_formula(image, severity):
    original = compute_spectrum(image)
    scaled = np.abs(original) * np.exp(1j * np.angle(original) * (1 - 0.1 * severity))
    expected = invert_spectrum(scaled).real.clip(0, 255)
    assert compute_max_error(corrupt(image, "phase_scaling", severity), expected) < 1


def test_constant_amplitude_matches_formula_with_fixed_gain(image, severity):
    unscaled = (
        invert_spectrum((1 - 0.05 * severity) * np.exp(1j * np.angle(compute_spectrum(image)))).real
        / 255
    )
    expected = (127.5 + 48 * np.sqrt(image.size / 3) * unscaled).clip(0, 255)
    assert compute_max_error(corrupt(image, "constant_amplitude", severity), expected) < 0.6
