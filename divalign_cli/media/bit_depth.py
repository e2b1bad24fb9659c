"""Convert images with more than 8 bits per channel to uint8."""

from collections.abc import Sequence

import numpy as np

ValueRange = Sequence[float]
"""The values that map to 0 and 255. If empty, each image is scaled by its inferred bit depth."""

_OUTLIER_PERCENTILE = 2  # of images at either end, whose extreme values may be clipped
_RANGE_MARGIN = 0.1  # fraction of a narrow range, added on each side as headroom for unseen images


def to_uint8(values: np.ndarray, value_range: ValueRange = ()) -> np.ndarray:
    """Map `value_range` linearly to 0..255.

    If `value_range` is empty, use the range of the smallest bit depth that holds `values`, after
    shifting negative values so that the minimum is 0. NaN maps to 0.
    """
    is_float = values.dtype.kind == "f"
    values = values.astype(np.float32)
    if value_range:
        black, white = value_range
        values = np.nan_to_num(values, nan=black, copy=False).clip(black, white) - black
        white -= black
    else:
        values -= values.min(initial=0, where=np.isfinite(values))
        white = _infer_white_level(compute_intensity_range(values)[1], is_float)
        values = np.nan_to_num(values, posinf=0, neginf=0, copy=False)
    return np.minimum(values * (255 / white) + 0.5, 255).astype(np.uint8)


def compute_intensity_range(values: np.ndarray) -> tuple[float, float]:
    """Return an image's minimum and maximum finite value, ignoring a few dead or hot pixels."""
    channel_min, channel_max = (
        (values.min(axis=2), values.max(axis=2)) if values.ndim == 3 else (values, values)
    )
    is_finite = np.isfinite(channel_min) & np.isfinite(channel_max)
    if not (finite_count := int(is_finite.sum())):
        return 0.0, 0.0
    outlier_count = min(finite_count // 1000, 1 + finite_count // 10_000)
    return (
        float(np.partition(channel_min[is_finite], outlier_count)[outlier_count]),
        float(np.partition(channel_max[is_finite], -1 - outlier_count)[-1 - outlier_count]),
    )


def compute_common_value_range(intensity_ranges: Sequence[tuple[float, float]]) -> list[float]:
    """Return one [black, white] range for images with the given `intensity_ranges`.

    It is the full range of the inferred bit depth if the images span at least half of that, else
    the range that they span plus a margin. It is [] if there are no images.
    """
    if not intensity_ranges:
        return []
    non_blank_ranges = [bounds for bounds in intensity_ranges if any(bounds)]  # not all nodata
    lows, highs = np.transpose(non_blank_ranges or intensity_ranges)
    low = float(np.percentile(lows, _OUTLIER_PERCENTILE, method="lower"))
    high = float(np.percentile(highs, 100 - _OUTLIER_PERCENTILE, method="higher"))
    white = _infer_white_level(high, is_float=True)
    if low == high or (low >= 0 and high - low >= white / 2):
        return [min(low, 0.0), float(white)]
    margin = _RANGE_MARGIN * (high - low)
    return [max(low - margin, 0.0) if low >= 0 else low - margin, high + margin]


def _infer_white_level(max_value: float, is_float: bool) -> int:
    """Return the maximum of the smallest even bit depth, 8 or more, that holds `max_value`.

    Files do not record how many bits the sensor used. Float images below 2 have a white level of 1.
    """
    bits = max(8, int(max_value).bit_length())
    return 1 if is_float and max_value < 2 else 2 ** (bits + bits % 2) - 1
