"""Read and write TIFF files that Pillow rejects or truncates: multi-band, or more than 8 bits."""

import logging
import re
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from functools import cache
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np

from divalign_cli.media.bit_depth import to_uint8
from divalign_cli.media.raw_image import MAX_PIXELS, RawImage, apply_exif_orientation

if TYPE_CHECKING:
    from tifffile import TiffFile, TiffPage

_SIGNATURES = (b"II*\0", b"MM\0*", b"II+\0", b"MM\0+")  # TIFF and BigTIFF, in both byte orders
_MIN_IS_BLACK, _RGB = 1, 2  # values of PhotometricInterpretation
_ASSOCIATED_ALPHA, _UNASSOCIATED_ALPHA = 1, 2  # values of ExtraSamples
_MIN_SENTINEL_MAGNITUDE = 1e30  # GIS tools fill with the float minimum, often without the tag
_MAX_SAMPLES = 4 * MAX_PIXELS
_WHITE_LEVEL_PREFIX = "divalign white level: "  # in the ImageDescription of `write_tiff`
_log = logging.getLogger(__name__)


@contextmanager
def open_tiff(path: str | Path) -> Iterator[TiffFile | None]:
    """Yield the parsed file, or None if its content is not TIFF."""
    with open(path, "rb") as file:
        if file.read(4) not in _SIGNATURES:
            yield None
            return
        import tifffile

        tifffile.logger().setLevel(logging.CRITICAL)  # errors are raised too, with the file's name
        file.seek(0)
        with tifffile.TiffFile(file) as tiff:
            if not tiff.pages:
                raise ValueError("it has no pages")
            yield tiff


def iter_stack_pages(tiff: TiffFile) -> Iterator[TiffPage]:
    """Yield the pages with the shape of the first, which excludes previews, overviews and masks."""
    for page in tiff.pages:
        page = page.aspage()
        if page.shape == tiff.pages.first.shape and not page.is_mask:
            yield page


def is_multiband_or_high_bit_depth(page: TiffPage) -> bool:
    """Return whether `page` needs `decode_page`. Pillow decodes all other pages."""
    if page.photometric not in (_MIN_IS_BLACK, _RGB):
        return False
    has_extra_bands = page.samplesperpixel > (3 if page.photometric == _RGB else 1)
    return has_extra_bands or np.max(page.bitspersample) > 8


def get_page_orientation(page: TiffPage) -> int:
    orientation = page.tags.valueof("Orientation", 1)
    return int(orientation) if orientation in range(1, 9) else 1


def decode_page(page: TiffPage, path: str | Path) -> RawImage:
    """Return the first three bands as RGB, or the first as grey if there are fewer."""
    from PIL.Image import DecompressionBombError

    if page.imagelength * page.imagewidth > MAX_PIXELS or page.size > _MAX_SAMPLES:
        raise DecompressionBombError
    planes = page.asarray(squeeze=False, maxworkers=1)[:, 0]  # (planar bands, H, W, bands)
    if planes.dtype.kind not in "uif":
        raise ValueError(f"its bands have the type {planes.dtype}")
    bands = np.moveaxis(planes, 0, 2).reshape(page.imagelength, page.imagewidth, -1)
    alpha = None
    if page.extrasamples and page.extrasamples[-1] in (_ASSOCIATED_ALPHA, _UNASSOCIATED_ALPHA):
        bands, alpha = bands[..., :-1], to_uint8(bands[..., -1])
    band_count = bands.shape[2]
    if band_count not in (1, 3):
        _warn_unused_bands(Path(path).parent, band_count)
    values = bands[..., :3] if band_count >= 3 else bands[..., 0]
    if values.dtype != np.uint8:
        values = mask_nodata(values, page.tags.valueof("GDAL_NODATA"))
    white_level = re.fullmatch(rf"{_WHITE_LEVEL_PREFIX}([1-9]\d*)", page.description)
    default_range = (0, int(white_level[1])) if white_level else ()
    return RawImage(values, alpha, get_page_orientation(page), default_range)


def write_tiff(image: RawImage, path: Path) -> None:
    """Write the upright, unscaled values of `image`, and its `default_range` for `decode_page`."""
    import tifffile

    default_range = image.default_range
    tifffile.imwrite(
        path,
        apply_exif_orientation(image.values, image.orientation),
        photometric="rgb" if image.values.ndim == 3 else "minisblack",
        compression="zlib",
        description=f"{_WHITE_LEVEL_PREFIX}{default_range[1]}" if default_range else None,
        metadata=None,
    )


def mask_nodata(values: np.ndarray, nodata_text: str | None) -> np.ndarray:
    """Replace the value that the GDAL_NODATA tag states, and float sentinels, by NaN."""
    is_nodata = np.abs(values) >= np.float64(_MIN_SENTINEL_MAGNITUDE)
    with suppress(ValueError), np.errstate(over="ignore"):
        is_nodata |= values == float(nodata_text or "nan")
    return np.where(is_nodata, np.float32(np.nan), values) if is_nodata.any() else values


@cache
def _warn_unused_bands(directory: Path, band_count: int) -> None:
    usage = "bands 1 to 3 are read, as RGB" if band_count > 3 else "band 1 is read, as grey"
    _log.warning(
        f"{directory} has TIFF images with {band_count} bands. Only {usage}. To use other bands, "
        "select them first, as in `gdal_translate -b 4 -b 3 -b 2`."
    )
