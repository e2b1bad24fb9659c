"""The contract of `corrupt`: shapes, determinism, name resolution and argument validation."""

import subprocess
import sys

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from divalign_cli.corruptions import (
    CORRUPTION_GROUPS,
    CORRUPTION_NAMES,
    SEVERITIES,
    TRAINING_CORRUPTIONS,
    corrupt,
    is_corruption_available,
    resolve_names,
)
from divalign_cli.errors import InputError

STOCHASTIC_CORRUPTIONS = {
    *CORRUPTION_GROUPS["noise"],
    *CORRUPTION_GROUPS["weather"],
    "glass_blur",
    "motion_blur",
    "elastic_transform",
}
GREY_IMAGE = np.full((8, 8, 3), 128, np.uint8)


@pytest.fixture(params=CORRUPTION_NAMES, scope="module")
def name(request):
    if not is_corruption_available(request.param):
        pytest.skip("needs the frost extra")
    return request.param


def corrupt_seeded(image, name, severity=3, seed=0):
    return corrupt(image, name, severity, np.random.default_rng(seed))


def generate_noise_image(height, width):
    return np.random.default_rng(0).integers(0, 256, (height, width, 3), np.uint8)


@settings(max_examples=15)
@given(height=st.integers(1, 40), width=st.integers(1, 40), severity=st.sampled_from(SEVERITIES))
def test_strided_view_and_contiguous_copy_give_equal_new_images(name, height, width, severity):
    view = generate_noise_image(2 * width, height).transpose(1, 0, 2)[::-1, ::2, ::-1]
    view.flags.writeable = False
    contiguous_copy = view.copy()
    result = corrupt_seeded(contiguous_copy, name, severity)
    assert (result.shape, result.dtype) == (view.shape, np.uint8)
    assert result.flags.writeable
    assert result.flags.c_contiguous
    assert not np.shares_memory(result, contiguous_copy)
    assert np.array_equal(contiguous_copy, view)
    assert np.array_equal(result, corrupt_seeded(view, name, severity))


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize(
    "size", [(1, 1), (4, 1), (1, 4), (5, 3000), (3000, 5), (1, 66_000)], ids=str
)
@pytest.mark.parametrize("level", [0, 255])
def test_handles_constant_images_of_extreme_shapes(name, size, level):
    image = np.full((*size, 3), level, np.uint8)
    assert corrupt_seeded(image, name, 5 if level else 1).shape == image.shape


def test_rng_is_only_source_of_randomness(name, sample_image):
    first_result = corrupt_seeded(sample_image, name)
    assert np.array_equal(first_result, corrupt_seeded(sample_image, name))
    assert np.array_equal(first_result, corrupt_seeded(sample_image, name, seed=1)) == (
        name not in STOCHASTIC_CORRUPTIONS
    )


def test_each_severity_gives_distinct_image(name, sample_image):
    results = {corrupt_seeded(sample_image, name, severity).tobytes() for severity in SEVERITIES}
    assert len(results | {sample_image.tobytes()}) == 6


def test_calls_without_a_generator_differ():
    assert not np.array_equal(corrupt(GREY_IMAGE, "shot_noise"), corrupt(GREY_IMAGE, "shot_noise"))


def test_32_bit_generator_gives_unbiased_noise():
    rng = np.random.Generator(np.random.MT19937(0))
    noisy = corrupt(np.full((64, 64, 3), 128, np.uint8), "gaussian_noise", 1, rng)
    assert noisy.mean() == pytest.approx(127.5, abs=1)


def test_names_equal_imagecorruptions_plus_fourier(corrupt_reference):
    from imagecorruptions import get_corruption_names

    fourier_names = ["high_pass_filter", "phase_scaling", "constant_amplitude"]
    assert sorted(CORRUPTION_NAMES) == sorted(get_corruption_names("all") + fourier_names)


def test_training_corruptions_match_paper():
    excluded_names = {"zoom_blur", "constant_amplitude", "fog", "snow", "frost", "spatter"}
    assert len(TRAINING_CORRUPTIONS) == 16
    assert set(CORRUPTION_NAMES) - set(TRAINING_CORRUPTIONS) == excluded_names


@pytest.mark.parametrize(
    ("selectors", "expected"),
    [
        (["fourier"], ("high_pass_filter", "phase_scaling")),
        (["blur"], ("gaussian_blur", "defocus_blur", "glass_blur", "motion_blur")),
        (["snow", "weather"], ("snow", "fog", "frost", "spatter")),
        (["imagenet-c", "fourier"], TRAINING_CORRUPTIONS),
        (["pool", "zoom_blur"], (*TRAINING_CORRUPTIONS, "zoom_blur")),
        ("fog", ("fog",)),
        ([], ()),
    ],
    ids=["fourier", "blur", "duplicates", "pool subsets", "pool and name", "string", "empty"],
)
def test_resolves_names_and_groups(selectors, expected):
    assert resolve_names(selectors) == expected


def test_unknown_name_suggests_closest_match():
    with pytest.raises(InputError, match='Did you mean "gaussian_noise"'):
        corrupt(GREY_IMAGE, "gausian-noise")
    with pytest.raises(InputError, match='Did you mean "weather"'):
        resolve_names(["fog", "wether"])


@pytest.mark.parametrize("severity", [0, 6, -1, 2.5, "3", True, None])
def test_rejects_invalid_severity(severity):
    with pytest.raises(InputError, match="from 1 to 5"):
        corrupt(GREY_IMAGE, "fog", severity)


@pytest.mark.parametrize(
    "image",
    [GREY_IMAGE / 255, GREY_IMAGE[..., 0], GREY_IMAGE[..., :2], GREY_IMAGE[:0], "street.jpg"],
    ids=["float", "grey", "two channels", "empty", "path"],
)
def test_rejects_invalid_image(image):
    with pytest.raises(InputError, match=r"\(height, width, 3\)"):
        corrupt(image, "fog")


def test_rejects_integer_seed_as_rng():
    with pytest.raises(InputError, match="default_rng"):
        corrupt(GREY_IMAGE, "fog", 3, 0)


def test_frost_without_extra_reports_install_command(monkeypatch):
    monkeypatch.setitem(sys.modules, "imagecorruptions", None)
    assert [name for name in CORRUPTION_NAMES if not is_corruption_available(name)] == ["frost"]
    with pytest.raises(InputError, match=r'pip install "\.\[frost\]"'):
        corrupt(GREY_IMAGE, "frost")


def test_frost_does_not_import_imagecorruptions_or_torch(corrupt_reference):
    script = (
        "import sys, numpy as np; from divalign_cli.corruptions import corrupt;"
        "corrupt(np.zeros((8, 8, 3), np.uint8), 'frost');"
        "assert not {'imagecorruptions', 'torch'} & set(sys.modules)"
    )
    subprocess.run([sys.executable, "-c", script], check=True)
