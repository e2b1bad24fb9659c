"""Fog, snow, frost and spatter overlays. DivAlign never trains on these."""

from functools import cache
from importlib.util import find_spec
from pathlib import Path

import cv2
import numpy as np
import PIL.Image
from numpy.random import Generator

from divalign_cli.corruptions import filters
from divalign_cli.corruptions.sampling import sample_normal
from divalign_cli.structures import Image

_MAX_FRACTAL_SIZE = 512  # cells per side; finer octaves add less than half a grey level
_WATER_RGB = (175, 238, 238)
_MUD_RGB = (63, 42, 20)
_EMBOSS_KERNEL = np.array([[-2, -1, 0], [-1, 1, 1], [0, 1, 2]], np.float32)


def fog(image: Image, severity: int, rng: Generator) -> np.ndarray:
    thickness, decay = ((1.5, 2), (2, 2), (2.5, 1.7), (2.5, 1.5), (3, 1.4))[severity - 1]
    height, width = image.shape[:2]
    padded_size = 1 << (max(image.shape) - 1).bit_length()
    fractal_size = min(padded_size, _MAX_FRACTAL_SIZE)
    max_intensity = int(image.max()) / 255
    gain = max_intensity / (max_intensity + thickness)
    fractal = _generate_plasma_fractal(fractal_size, decay, rng) * (255 * thickness * gain)
    step = fractal_size / padded_size
    fog_layer = filters.resample_bilinear(fractal, (step, step), (height, width))
    return cv2.addWeighted(
        image, gain, _convert_grey_to_rgb(cv2.convertScaleAbs(fog_layer)), 1, -0.5
    )


def snow(image: Image, severity: int, rng: Generator) -> np.ndarray:
    mean, flake_size, threshold, radius, sigma, image_weight = (
        (0.1, 3, 0.5, 10, 4, 0.8),
        (0.2, 2, 0.5, 12, 4, 0.7),
        (0.55, 4, 0.9, 12, 8, 0.7),
        (0.55, 4.5, 0.85, 12, 8, 0.65),
        (0.55, 2.5, 0.85, 12, 12, 0.55),
    )[severity - 1]
    coarse_hw = tuple(filters.compute_zoom_crop_size(side, flake_size) for side in image.shape[:2])
    noise_field = filters.zoom_crop(
        sample_normal(rng, mean, 0.3, coarse_hw), flake_size, image.shape[:2]
    )
    flakes = cv2.convertScaleAbs(
        cv2.threshold(noise_field, threshold, 0, cv2.THRESH_TOZERO)[1], alpha=255
    )
    flakes = filters.apply_motion_filter(flakes, radius, sigma, rng.uniform(-135, -45))
    flakes = cv2.add(flakes, cv2.flip(flakes, -1))
    # The unweighted glare can exceed 255, so the maximum is taken after blending.
    grey = cv2.cvtColor(image, cv2.COLOR_RGB2GRAY)
    glare = cv2.convertScaleAbs(
        grey, alpha=1.5 * (1 - image_weight), beta=127.5 * (1 - image_weight)
    )
    whitened = np.maximum(
        image, cv2.addWeighted(image, image_weight, _convert_grey_to_rgb(glare), 1, -0.5)
    )
    return cv2.add(whitened, _convert_grey_to_rgb(flakes))


def frost(image: Image, severity: int, rng: Generator) -> np.ndarray:
    image_weight, texture_weight = ((1, 0.4), (0.8, 0.6), (0.7, 0.7), (0.65, 0.7), (0.6, 0.75))[
        severity - 1
    ]
    paths = find_frost_texture_paths()
    texture = _read_texture(paths[rng.integers(len(paths))])
    height, width = image.shape[:2]
    scale = 1.1 * max(1, height / texture.shape[0], width / texture.shape[1])
    # Cropping before upscaling avoids resizing the unused part of the texture.
    crop_height, crop_width = (
        filters.compute_zoom_crop_size(side, scale) for side in (height, width)
    )
    top = rng.integers(texture.shape[0] - crop_height + 1)
    left = rng.integers(texture.shape[1] - crop_width + 1)
    crop = texture[top : top + crop_height, left : left + crop_width]
    frost_layer = cv2.resize(crop, (width, height), interpolation=cv2.INTER_CUBIC)
    return cv2.addWeighted(image, image_weight, frost_layer, texture_weight, -0.5)


def spatter(image: Image, severity: int, rng: Generator) -> np.ndarray:
    """Overlay water drops at severities 1 to 3, and mud at 4 and 5."""
    mean, std, sigma, threshold = (
        (0.65, 0.3, 4, 0.69),
        (0.65, 0.3, 3, 0.68),
        (0.65, 0.3, 2, 0.68),
        (0.65, 0.3, 1, 0.65),
        (0.67, 0.4, 1, 0.65),
    )[severity - 1]
    depth = filters.apply_gaussian_filter(sample_normal(rng, mean, std, image.shape[:2]), sigma)
    liquid_mask = depth > threshold
    if severity <= 3:
        highlights = (
            _render_water_highlights((depth * liquid_mask * 255).astype(np.uint8))
            * (0.6, 0.6, 0.5)[severity - 1]
        )
        return cv2.add(
            image, cv2.merge([(highlights * level).astype(np.uint8) for level in _WATER_RGB])
        )
    opacity = filters.apply_gaussian_filter(liquid_mask.astype(np.float32), 1.5)
    opacity *= opacity >= 0.8
    channels = zip(cv2.split(image), map(np.float32, _MUD_RGB), strict=True)
    return cv2.merge(
        [
            (channel + (mud_level - channel) * opacity).astype(np.uint8)
            for channel, mud_level in channels
        ]
    )


def find_frost_texture_paths() -> list[Path]:
    """Locate the frost textures of `imagecorruptions` without importing it, which needs libGL."""
    spec = find_spec("imagecorruptions")
    directories = (spec and spec.submodule_search_locations) or []
    return sorted(
        path for directory in directories for path in Path(directory, "frost").glob("frost?.*")
    )


@cache
def _read_texture(path: Path) -> Image:
    with PIL.Image.open(path) as texture:
        return np.asarray(texture.convert("RGB"))


def _convert_grey_to_rgb(channel: np.ndarray) -> np.ndarray:
    return cv2.cvtColor(channel, cv2.COLOR_GRAY2RGB)


def _generate_plasma_fractal(fractal_size: int, decay: float, rng: Generator) -> np.ndarray:
    """Generate a square, tileable fractal in [0, 1] with the diamond-square algorithm."""
    grid = np.zeros((1, 1), np.float32)
    roughness = 1.0
    while (grid_size := len(grid)) < fractal_size:
        jitter = (2 * rng.random((3, grid_size, grid_size), np.float32) - 1) * roughness
        horizontal_sums = grid + np.roll(grid, -1, axis=1)
        vertical_sums = grid + np.roll(grid, -1, axis=0)
        centres = (horizontal_sums + np.roll(horizontal_sums, -1, axis=0)) / 4 + jitter[0]
        refined_grid = np.empty((2 * grid_size, 2 * grid_size), np.float32)
        refined_grid[::2, ::2] = grid
        refined_grid[1::2, 1::2] = centres
        refined_grid[::2, 1::2] = (
            horizontal_sums + centres + np.roll(centres, 1, axis=0)
        ) / 4 + jitter[1]
        refined_grid[1::2, ::2] = (
            vertical_sums + centres + np.roll(centres, 1, axis=1)
        ) / 4 + jitter[2]
        grid = refined_grid
        roughness /= decay**2  # ImageNet-C applies its decaying amplitude twice
    return (grid - grid.min()) / np.ptp(grid)


def _render_water_highlights(depth: np.ndarray) -> np.ndarray:
    """Return highlights in [0, 1] for the uint8 map `depth`: the embossed distance to its edges."""
    distance = cv2.distanceTransform(cv2.bitwise_not(cv2.Canny(depth, 50, 150)), cv2.DIST_L2, 5)
    relief = cv2.equalizeHist(cv2.blur(np.minimum(distance, 20), (3, 3)).astype(np.uint8))
    highlights = (
        cv2.blur(cv2.filter2D(relief, -1, _EMBOSS_KERNEL), (3, 3)).astype(np.float32) * depth
    )
    return highlights / max(1, highlights.max())
