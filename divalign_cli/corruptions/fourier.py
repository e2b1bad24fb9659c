"""DivAlign's corruptions of each channel's 2-D Fourier transform (Danish et al. 2024).

Images are real-valued, so half of the spectrum suffices, and float32 is precise enough for uint8.
"""

from collections.abc import Callable

import cv2
import numpy as np
from numpy.random import Generator

from divalign_cli.corruptions.chunking import split_into_row_chunks
from divalign_cli.structures import Image

_PHASE_ONLY_STD = 48  # grey levels at amplitude 1; 0 and 255 are 2.7 sigma from the mean


def high_pass_filter(image: Image, severity: int, rng: Generator) -> np.ndarray:
    height, width = image.shape[:2]
    radius = int(0.01 * severity * height)
    if radius == 0:
        return image.copy()
    columns = np.arange(min(radius, width // 2 + 1))
    rows = np.minimum(np.arange(height), height - np.arange(height))[:, None]
    is_low_frequency = rows**2 + columns**2 < radius**2

    def remove_low_frequencies(spectrum: np.ndarray) -> None:
        spectrum[is_low_frequency] = 0

    return _transform_spectrum(image, remove_low_frequencies, cv2.convertScaleAbs, len(columns))


def phase_scaling(image: Image, severity: int, rng: Generator) -> np.ndarray:
    def scale_phase(spectrum: np.ndarray) -> None:
        for chunk in (spectrum[rows] for rows in split_into_row_chunks(spectrum.shape)):
            # OpenCV's angles are accurate to 0.0002 and much faster than NumPy's, but range from
            # 0 to 2 pi. Reflecting the lower half-plane keeps the discontinuity exactly at pi.
            amplitude, phase = cv2.cartToPolar(chunk.real.copy(), np.abs(chunk.imag))
            chunk.real, imaginary_part = cv2.polarToCart(amplitude, phase * (1 - 0.1 * severity))
            np.copysign(imaginary_part, chunk.imag, out=chunk.imag)

    # The authors cast without clipping, so values wrap around into coloured speckles. We clip.
    return _transform_spectrum(image, scale_phase, _clip_to_uint8)


def constant_amplitude(image: Image, severity: int, rng: Generator) -> np.ndarray:
    """Reconstruct the image from its phase alone, centred on mid-grey.

    Unscaled, the result has a standard deviation of amplitude / sqrt(H * W) and is nearly black.
    The gain is the same at every severity, because min-max normalisation would cancel `amplitude`.
    """
    amplitude = (1 - 0.05 * severity) * _PHASE_ONLY_STD

    def normalize_amplitude(spectrum: np.ndarray) -> None:
        for chunk in (spectrum[rows] for rows in split_into_row_chunks(spectrum.shape)):
            # The lower bound avoids amplifying the rounding errors at absent frequencies.
            chunk *= amplitude / np.maximum(np.abs(chunk), 1e-3)

    return _transform_spectrum(
        image, normalize_amplitude, lambda values: _clip_to_uint8(values + 127.5)
    )


def _clip_to_uint8(values: np.ndarray) -> np.ndarray:
    return cv2.convertScaleAbs(cv2.threshold(values, 0, 0, cv2.THRESH_TOZERO)[1])


def _transform_spectrum(
    image: Image,
    modify_spectrum: Callable[[np.ndarray], None],
    to_uint8: Callable[[np.ndarray], np.ndarray],
    column_count: int | None = None,
) -> np.ndarray:
    """Apply the FFT, `modify_spectrum` (in place) and the inverse FFT to each channel.

    Only the first `column_count` horizontal frequencies, by default all, are transformed vertically
    and passed to `modify_spectrum`.
    """
    height, width = image.shape[:2]
    channels = cv2.split(image)
    spectrum = np.empty((height, width // 2 + 1), np.complex64)
    selected_columns = spectrum[:, :column_count]
    for channel in channels:
        for rows in split_into_row_chunks(channel.shape):
            np.fft.rfft(channel[rows].astype(np.float32), norm="ortho", out=spectrum[rows])
        np.fft.fft(selected_columns, axis=0, norm="ortho", out=selected_columns)
        modify_spectrum(selected_columns)
        np.fft.ifft(selected_columns, axis=0, norm="ortho", out=selected_columns)
        for rows in split_into_row_chunks(channel.shape):
            channel[rows] = to_uint8(np.fft.irfft(spectrum[rows], width, norm="ortho"))
    return cv2.merge(channels)
