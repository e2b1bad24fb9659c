"""Convert decoded video frames to sRGB samples, interpreting their colour tags as players do."""

from functools import cache
from typing import TYPE_CHECKING

import numpy as np

from divalign_cli.media.raw_image import RawImage

if TYPE_CHECKING:
    from av import VideoFrame

# MatrixCoefficients, TransferCharacteristics and ColourPrimaries, as numbered in ITU-T H.273.
_BT709, _UNSPECIFIED, _BT601, _YCGCO, _BT2020 = 1, 2, 6, 8, 9
_PQ, _HLG = 16, 18
_DISPLAY_P3 = 12
_SWSCALE_MATRICES = (_BT709, 4, 5, _BT601, 7, _BT2020)
_UNTAGGED_MATRICES = (0, _UNSPECIFIED, 3)  # 0 is RGB, a wrong tag on YUV samples; 3 is reserved
_BT2020_CONSTANT_LUMINANCE = 10
_CHROMATICITY_DERIVED_MATRICES = (12, 13)
_FULL_RANGE = 2  # FFmpeg's enum value
# From linear RGB with these primaries to linear sRGB. The first is from ITU-R BT.2407.
_GAMUT_MATRICES = {
    _BT2020: [[1.6605, -0.5876, -0.0728], [-0.1246, 1.1329, -0.0083], [-0.0182, -0.1006, 1.1187]],
    _DISPLAY_P3: [[1.2249, -0.2249, 0], [-0.0421, 1.0421, 0], [-0.0196, -0.0786, 1.0983]],
}
_BT2020_LUMINANCE_WEIGHTS = np.array([0.2627, 0.6780, 0.0593], np.float32)
_REFERENCE_WHITE_NITS, _HLG_PEAK_NITS, _PQ_PEAK_NITS = 203, 1000, 10_000  # ITU-R BT.2408, BT.2100
_HLG_SYSTEM_GAMMA = 1.2
_TONE_CURVE_KNEE = 0.8  # fraction of reference white above which values are compressed
_UINT16_MAX = 65535


def convert_frame_colours(frame: VideoFrame) -> RawImage:
    """Return the samples of `frame`. Raises `ValueError` for an unsupported colour matrix.

    Grey and RGB formats of more than 8 bits hold sensor values, which are returned unscaled.
    """
    pixel_format = frame.format
    components = [component for component in pixel_format.components if not component.is_alpha]
    is_yuv = len(components) == 3 and not pixel_format.is_rgb
    matrix = _select_matrix(frame) if is_yuv else _UNSPECIFIED
    frame.colorspace = _BT709 if matrix == _YCGCO else matrix  # swscale rejects all other tags
    is_hdr = frame.color_trc in (_PQ, _HLG)
    if matrix == _YCGCO:
        return RawImage(_convert_ycgco(frame))
    if is_hdr or (is_yuv and frame.color_primaries in _GAMUT_MATRICES):
        return RawImage(_convert_to_srgb(frame, is_hdr))
    if not is_yuv and components[0].bits > 8:
        bits = components[0].bits  # 16 bits are often a container for fewer
        declared_range = (0, 2**bits - 1) if bits < 16 else ()
        return RawImage(_read_sensor_values(frame), default_range=declared_range)
    if len(components) < len(pixel_format.components):
        pixels = frame.to_ndarray(format="rgba")
        return RawImage(pixels[..., :3], pixels[..., 3])
    return RawImage(frame.to_ndarray(format="rgb24"))


def _select_matrix(frame: VideoFrame) -> int:
    """Return the matrix to decode with. Constant luminance is decoded as non-constant."""
    matrix = frame.colorspace
    if matrix in (*_SWSCALE_MATRICES, _YCGCO):
        return matrix
    if matrix == _BT2020_CONSTANT_LUMINANCE:
        return _BT2020
    if matrix not in (*_UNTAGGED_MATRICES, *_CHROMATICITY_DERIVED_MATRICES):
        raise ValueError(f"its colour matrix, number {matrix} in ITU-T H.273, is not supported")
    if frame.color_primaries in (_BT709, _BT2020):
        return frame.color_primaries
    return _BT709 if frame.width >= 1280 or frame.height > 576 else _BT601  # as mpv guesses


def _read_sensor_values(frame: VideoFrame) -> np.ndarray:
    from av.video.frame import supported_np_pix_fmts

    name = frame.format.name
    if name.startswith(("gray", "gbr")) and name in supported_np_pix_fmts:
        values = frame.to_ndarray()
        return values[..., :3] if values.ndim == 3 else values
    return _read_rgb48(frame) >> max(16 - frame.format.components[0].bits, 0)


def _read_rgb48(frame: VideoFrame) -> np.ndarray:
    return frame.to_ndarray(format="rgb48le")


def _convert_ycgco(frame: VideoFrame) -> np.ndarray:
    is_full_range = frame.color_range == _FULL_RANGE
    luma, green, orange = frame.to_ndarray(format="yuv444p").astype(np.float32)
    green, orange = green - 128, orange - 128
    pixels = np.dstack([luma - green + orange, luma + green, luma - green - orange])
    if not is_full_range:
        pixels = (pixels - 16) * (255 / 219)
    return pixels.round().clip(0, 255).astype(np.uint8)


def _convert_to_srgb(frame: VideoFrame, is_hdr: bool) -> np.ndarray:
    """Convert the gamut, and tone-map HDR so that levels below reference white are preserved.

    swscale's own tone mapping compresses the whole range, which darkens the midtones.
    """
    import cv2

    linear = _build_decoding_table(frame.color_trc)[_read_rgb48(frame)]
    if frame.color_trc == _HLG:  # the OOTF of BT.2100, from scene light to display light
        gain = (linear @ _BT2020_LUMINANCE_WEIGHTS) ** (_HLG_SYSTEM_GAMMA - 1)
        linear *= (gain * (_HLG_PEAK_NITS / _REFERENCE_WHITE_NITS))[..., None]
    primaries = _BT2020 if frame.color_primaries == _UNSPECIFIED else frame.color_primaries
    if primaries in _GAMUT_MATRICES:
        linear = cv2.transform(linear, np.array(_GAMUT_MATRICES[primaries], np.float32))
    if is_hdr:  # one gain for all channels preserves the hue
        peak = np.maximum(np.maximum(linear[..., 0], linear[..., 1]), linear[..., 2])
        peak, headroom = np.maximum(peak, _TONE_CURVE_KNEE), 1 - _TONE_CURVE_KNEE
        compressed_peak = 1 - headroom**2 / (peak - _TONE_CURVE_KNEE + headroom)
        linear *= (compressed_peak / peak)[..., None]
    return _build_srgb_table()[(linear.clip(0, 1) * _UINT16_MAX).astype(np.uint16)]


@cache
def _build_decoding_table(transfer: int) -> np.ndarray:
    """Map 16-bit codes to linear light: scene light for HLG, else 1 at reference white."""
    signal = np.linspace(0, 1, _UINT16_MAX + 1)
    if transfer == _PQ:
        power = signal ** (1 / 78.84375)
        ratio = np.maximum(power - 0.8359375, 0) / (18.8515625 - 18.6875 * power)
        linear = ratio ** (1 / 0.1593017578125) * (_PQ_PEAK_NITS / _REFERENCE_WHITE_NITS)
    elif transfer == _HLG:
        highlights = (np.exp((signal - 0.55991073) / 0.17883277) + 0.28466892) / 12
        linear = np.where(signal <= 0.5, signal**2 / 3, highlights)
    else:  # the inverse of `_build_srgb_table`, so that greys do not change
        linear = np.where(signal <= 0.04045, signal / 12.92, ((signal + 0.055) / 1.055) ** 2.4)
    return linear.astype(np.float32)


@cache
def _build_srgb_table() -> np.ndarray:
    """Map 16-bit linear light to 8-bit sRGB."""
    linear = np.linspace(0, 1, _UINT16_MAX + 1)
    signal = np.where(linear <= 0.0031308, 12.92 * linear, 1.055 * linear ** (1 / 2.4) - 0.055)
    return (255 * signal).round().astype(np.uint8)
