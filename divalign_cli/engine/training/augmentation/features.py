"""Hand-crafted crop features that keep colour, polarity and layout.

Pretrained embeddings are trained to be invariant to the very transforms that are tested here. Each
function returns (N, D) features, scaled so that a distance of about 1 is a clear difference. Flips,
quarter turns and inversion preserve the distances between them.
"""

from collections.abc import Callable

import numpy as np

from divalign_cli.engine.training.augmentation.sampling import Crops

FeatureFunction = Callable[[Crops], np.ndarray]

# Added to the normalizers, so that noise in flat or grey crops is not amplified. White is 1.
_CONTRAST_FLOOR, _CHROMA_FLOOR = 0.02, 0.05
# Twelve RGB unit vectors, 30 degrees apart in the plane that is orthogonal to grey.
_HUE_AXES = np.sqrt(2 / 3) * np.cos(np.pi * (np.arange(12)[:, None] / 6 - np.arange(3) * 2 / 3))


def compute_pattern_features(crops: Crops) -> np.ndarray:
    """Intensity on an 8x8 grid, with normalized brightness and contrast. Inversion negates it."""
    intensity = _to_channels(crops).mean(axis=0)
    mean, std = intensity.mean((1, 2), keepdims=True), intensity.std((1, 2), keepdims=True)
    return 1.2 * _flatten_maps(_pool_maps((intensity - mean) / (std + _CONTRAST_FLOOR), 8)[None])


def compute_edge_features(crops: Crops) -> np.ndarray:
    """Unsigned gradients at multiples of 45 degrees, on a 6x6 grid, with normalized contrast."""
    rgb = _to_channels(crops)
    falling, rising = rgb[..., 1:, 1:] - rgb[..., :-1, :-1], rgb[..., :-1, 1:] - rgb[..., 1:, :-1]
    falling_energy, rising_energy, product = (
        _pool_maps(np.einsum("cnyx,cnyx->nyx", first, second) / 3, 6)
        for first, second in ((falling, falling), (rising, rising), (falling, rising))
    )
    mean_energy = (falling_energy + rising_energy) / 2
    energies = [falling_energy, rising_energy, mean_energy + product, mean_energy - product]
    return 3 * _normalize_rows(_flatten_maps(np.sqrt(np.maximum(energies, 0))), _CONTRAST_FLOOR)


def compute_hue_features(crops: Crops) -> np.ndarray:
    """The 4-norm of the chroma in each hue, which a small saturated region such as a lamp sets."""
    chroma = np.maximum(np.tensordot(_HUE_AXES.astype(np.float32), _to_channels(crops), 1), 0)
    norms = _pool_maps(np.square(np.square(chroma)), 1) ** 0.25
    return 2 * _normalize_rows(_flatten_maps(norms), _CHROMA_FLOOR)


def compute_brightness_features(crops: Crops) -> np.ndarray:
    """The mean and the standard deviation of the intensity."""
    intensity = _to_channels(crops).mean(axis=0)
    return 2 * np.stack([intensity.mean((1, 2)), intensity.std((1, 2))], axis=1)


def compute_size_features(crops: Crops) -> np.ndarray:
    return 0.8 * np.log(crops.sizes_wh)


def get_position_features(crops: Crops) -> np.ndarray:
    return crops.offsets_xy


def _to_channels(crops: Crops) -> np.ndarray:
    """Return the pixels as (3, N, S, S) floats from 0 to 1."""
    return np.ascontiguousarray(crops.pixels.transpose(3, 0, 1, 2)) / np.float32(255)


def _pool_maps(maps: np.ndarray, grid_side: int) -> np.ndarray:
    """Average (..., S, S) `maps` over a grid of overlapping cells, with triangular weights."""
    side = maps.shape[-1]
    positions = (np.arange(side) + 0.5) * grid_side / side - 0.5
    weights = np.maximum(1 - np.abs(positions[:, None] - np.arange(grid_side)), 0)
    weights = (weights / weights.sum(axis=0)).astype(np.float32)
    pooled = maps.reshape(-1, side * side) @ np.kron(weights, weights)
    return pooled.reshape(*maps.shape[:-2], grid_side, grid_side)


def _flatten_maps(maps: np.ndarray) -> np.ndarray:
    """Convert (C, N, G, G) `maps` to (N, D) vectors whose norm is the maps' root mean square."""
    vectors = maps.swapaxes(0, 1).reshape(maps.shape[1], -1)
    return vectors / vectors.shape[1] ** 0.5


def _normalize_rows(vectors: np.ndarray, norm_floor: float) -> np.ndarray:
    return vectors / (np.linalg.norm(vectors, axis=1, keepdims=True) + norm_floor)
