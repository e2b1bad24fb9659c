"""The corruption registry, and `corrupt`, which validates its arguments and applies one."""

from collections.abc import Callable, Iterable
from numbers import Integral

import numpy as np
from numpy.random import Generator

from divalign_cli.corruptions import blur, digital, fourier, noise, weather
from divalign_cli.errors import InputError, validate_names
from divalign_cli.structures import Image, check_image

CorruptionFunction = Callable[[Image, int, Generator], Image]
"""Takes a contiguous image, a severity and a generator; returns a new image. Never in place."""

_FUNCTIONS_BY_GROUP: dict[str, tuple[CorruptionFunction, ...]] = {
    "noise": (noise.gaussian_noise, noise.shot_noise, noise.impulse_noise, noise.speckle_noise),
    "blur": (
        blur.gaussian_blur,
        blur.defocus_blur,
        blur.glass_blur,
        blur.motion_blur,
        blur.zoom_blur,
    ),
    "digital": (
        digital.brightness,
        digital.contrast,
        digital.saturate,
        digital.jpeg_compression,
        digital.pixelate,
        digital.elastic_transform,
    ),
    "weather": (weather.fog, weather.snow, weather.frost, weather.spatter),
    "fourier": (fourier.high_pass_filter, fourier.phase_scaling, fourier.constant_amplitude),
}
_FUNCTIONS_BY_NAME = {
    function.__name__: function for group in _FUNCTIONS_BY_GROUP.values() for function in group
}

SEVERITIES = (1, 2, 3, 4, 5)
CORRUPTION_NAMES = tuple(_FUNCTIONS_BY_NAME)
CORRUPTION_GROUPS = {
    group: tuple(function.__name__ for function in functions)
    for group, functions in _FUNCTIONS_BY_GROUP.items()
}
# DivAlign does not train on weather, zoom blur or constant amplitude.
TRAINING_CORRUPTIONS = tuple(
    name
    for name in CORRUPTION_NAMES
    if name not in ("zoom_blur", "constant_amplitude", *CORRUPTION_GROUPS["weather"])
)

# The corruptions that mPC averages; ImageNet-C holds the other four out for validation.
IMAGENET_C_15 = tuple(
    name
    for name in CORRUPTION_NAMES
    if name
    not in ("speckle_noise", "gaussian_blur", "spatter", "saturate", *CORRUPTION_GROUPS["fourier"])
)

_NAMES_BY_SELECTOR = {
    **{name: (name,) for name in CORRUPTION_NAMES},
    **{
        group: tuple(name for name in names if name in TRAINING_CORRUPTIONS) or names
        for group, names in CORRUPTION_GROUPS.items()
    },
    "pool": TRAINING_CORRUPTIONS,
    "imagenet-c": tuple(
        name for name in TRAINING_CORRUPTIONS if name not in CORRUPTION_GROUPS["fourier"]
    ),
}


def corrupt(image: Image, name: str, severity: int = 3, rng: Generator | None = None) -> Image:
    """Return a corrupted copy of an (H, W, 3) uint8 RGB image of any size.

    All randomness comes from `rng`; with None, an unseeded generator is used.
    """
    check_corruption_available(name)
    if isinstance(severity, bool) or not isinstance(severity, Integral) or not 1 <= severity <= 5:
        raise InputError(f"The severity must be an integer from 1 to 5, not {severity!r}.")
    check_image(image)
    if rng is None:
        rng = np.random.default_rng()
    elif not isinstance(rng, Generator):
        raise InputError(f"rng must be a generator such as np.random.default_rng(0), not {rng!r}.")
    return _FUNCTIONS_BY_NAME[name](np.ascontiguousarray(image), int(severity), rng)


def resolve_names(names_or_groups: Iterable[str]) -> tuple[str, ...]:
    """Expand `names_or_groups` to corruption names, in order and without duplicates.

    Each item is a corruption, a group (its members in `TRAINING_CORRUPTIONS`; for weather, all
    four), "pool" (`TRAINING_CORRUPTIONS`), or "imagenet-c" (the same without the Fourier group).
    """
    requested_selectors = [names_or_groups] if isinstance(names_or_groups, str) else names_or_groups
    selectors = validate_names("corruption", requested_selectors, _NAMES_BY_SELECTOR)
    return tuple(
        dict.fromkeys(name for selector in selectors for name in _NAMES_BY_SELECTOR[selector])
    )


def is_corruption_available(name: str) -> bool:
    """Return whether the corruption `name` is installed. Only frost needs an optional extra."""
    validate_names("corruption", [name], _FUNCTIONS_BY_NAME)
    return name != "frost" or bool(weather.find_frost_texture_paths())


def check_corruption_available(name: str) -> None:
    if not is_corruption_available(name):
        raise InputError(
            "The frost corruption needs texture images from an optional extra. "
            'In the divalign directory, run: pip install ".[frost]"'
        )
