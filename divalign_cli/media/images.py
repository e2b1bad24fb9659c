"""Decode image files. Pillow is imported lazily, as scoring a results file does not need it."""

import warnings
from collections.abc import Generator, Iterator
from contextlib import contextmanager, suppress
from functools import cache
from itertools import islice
from pathlib import Path
from typing import TYPE_CHECKING, Any, BinaryIO, NamedTuple

import numpy as np

from divalign_cli.errors import InputError
from divalign_cli.media import tiff
from divalign_cli.media.bit_depth import ValueRange, compute_intensity_range
from divalign_cli.media.raw_image import MAX_PIXELS, RawImage, apply_exif_orientation
from divalign_cli.structures import Image

if TYPE_CHECKING:
    from PIL.Image import Image as PilImage
    from PIL.ImageFile import ImageFile
    from tifffile import TiffPage

THUMBNAIL_SIZE = 32

IMAGE_SUFFIXES = frozenset(
    {".jpg", ".jpeg", ".jpe", ".jfif", ".mpo", ".png", ".bmp", ".tif", ".tiff", ".webp", ".gif"}
    | {".apng", ".ppm", ".pgm", ".pbm", ".pnm", ".jp2", ".avif"}
    | {".heic", ".heif"}  # not decodable, but listed so that they are reported, not skipped
)
_DECODERS = ("JPEG", "PNG", "BMP", "TIFF", "WEBP", "GIF", "PPM", "JPEG2000", "AVIF")
_ORIENTATION_TAG = 0x0112
_GDAL_NODATA_TAG = 42113
_DEFAULT_FRAME_MILLISECONDS = 100  # as browsers show a frame without a duration


class ImageProbe(NamedTuple):
    """The metadata that `probe_image` extracts from an image file."""

    height: int  # after EXIF orientation
    width: int
    is_transposed: bool  # the EXIF orientation swaps the stored height and width
    thumbnail: bytes = b""  # greyscale, after EXIF orientation, `THUMBNAIL_SIZE` pixels square
    intensity_range: tuple[float, float] | None = None  # only for bit depths above 8


def read_image(path: str | Path, value_range: ValueRange = ()) -> Image:
    """Read an image as (H, W, 3) uint8 RGB, with its EXIF orientation applied.

    Transparency is composited on white, or on black if the content is nearly white. For more than
    8 bits per channel, `value_range` holds the values that map to 0 and 255; a run stores its range
    in `settings.input.value_range`. If it is empty, the image is scaled by the smallest bit depth
    that holds its values.
    """
    with _open_first_page(path) as (pil_image, page):
        raw_image = _decode_file(pil_image, path) if pil_image else tiff.decode_page(page, path)
    return raw_image.to_rgb(value_range, Path(path).parent)


def from_pillow(pil_image: PilImage, value_range: ValueRange = ()) -> Image:
    """Convert `pil_image` in the same way as `read_image`, without modifying it."""
    try:
        image_copy = pil_image.copy()
    except (OSError, ValueError) as error:
        raise InputError(f"A PIL image cannot be read ({error}).") from None
    if not image_copy.width * image_copy.height:
        raise InputError("A PIL image has no pixels.")
    image_copy.format = pil_image.format
    nodata_text = getattr(pil_image, "tag_v2", {}).get(_GDAL_NODATA_TAG)
    return _to_raw_image(image_copy, nodata_text).to_rgb(value_range, "The input")


def probe_image(path: str | Path, *, decode: bool) -> ImageProbe:
    """Read the size from the header. With `decode`, also decode the pixels and fill all fields."""
    with _open_first_page(path) as (pil_image, page):
        raw_image, draft = None, None
        if pil_image:
            width, height = pil_image.size
            if decode:
                # `draft` still reads a JPEG to its last byte, but decodes it at down to 1/8 scale.
                draft = pil_image.draft(None, (2 * THUMBNAIL_SIZE,) * 2)
                raw_image = _decode_file(pil_image, path)
            orientation = _get_exif_orientation(pil_image)
        else:
            width, height = page.imagewidth, page.imagelength
            raw_image = tiff.decode_page(page, path) if decode else None
            orientation = tiff.get_page_orientation(page)
    is_transposed = orientation >= 5
    return ImageProbe(
        *((width, height) if is_transposed else (height, width)),
        is_transposed,
        *(_compute_thumbnail_and_range(raw_image, draft and draft[1]) if raw_image else ()),
    )


def read_stored_size_hw(path: str | Path) -> tuple[int, int]:
    """Return the size without reading the EXIF orientation, for which Pillow may decode a PNG."""
    with _open_first_page(path) as (pil_image, page):
        return pil_image.size[::-1] if pil_image else (page.imagelength, page.imagewidth)


def _compute_thumbnail_and_range(
    raw_image: RawImage, box: tuple[float, float, float, float] | None
) -> tuple[bytes, tuple[float, float] | None]:
    from PIL import Image as Pillow

    bounds = compute_intensity_range(raw_image.values) if raw_image.is_high_bit_depth else None
    value_range = bounds if bounds and bounds[0] < bounds[1] else ()
    grey = Pillow.fromarray(raw_image._replace(orientation=1).to_rgb(value_range)).convert("L")
    thumbnail = np.asarray(grey.resize((THUMBNAIL_SIZE,) * 2, Pillow.Resampling.BILINEAR, box))
    return apply_exif_orientation(thumbnail, raw_image.orientation).tobytes(), bounds


def is_multipage(path: str | Path) -> bool:
    """Return whether the file is an animation or a TIFF stack; False if it cannot be read."""
    with suppress(InputError), _raise_as_input_error(path), tiff.open_tiff(path) as tiff_file:
        if tiff_file:
            return len(list(islice(tiff.iter_stack_pages(tiff_file), 2))) > 1
        with open_image(path) as pil_image:  # the second image of a phone's MPO file is a preview
            return pil_image.format != "MPO" and getattr(pil_image, "is_animated", False)
    return False


def count_pages(path: str | Path) -> int:
    """Return the number of items that `iter_pages` yields for an intact file."""
    with _raise_as_input_error(path), tiff.open_tiff(path) as tiff_file:
        if tiff_file:
            return sum(1 for _ in tiff.iter_stack_pages(tiff_file))
        with open_image(path) as pil_image:
            return getattr(pil_image, "n_frames", 1)


def iter_pages(path: str | Path) -> Generator[tuple[RawImage, float | None]]:
    """Yield each frame of an animation with its duration in seconds, or each page with None."""
    from PIL import ImageSequence

    with _open_first_page(path) as (pil_image, first_page):
        if first_page is None:
            for frame in ImageSequence.Iterator(pil_image):
                raw_image = _to_raw_image(frame)  # WebP sets the duration only while decoding
                yield raw_image, (frame.info.get("duration") or _DEFAULT_FRAME_MILLISECONDS) / 1000
            return
        for page in tiff.iter_stack_pages(first_page.parent):
            if pil_image:
                pil_image.seek(page.index)
            yield _to_raw_image(pil_image) if pil_image else tiff.decode_page(page, path), None


def get_compatible_suffix(path: str | Path) -> str:
    """Return ".jpg" or ".png" if any viewer shows the file as `read_image` decodes it, else ""."""
    with _open_first_page(path) as (pil_image, _):
        if not pil_image or pil_image.mode not in ("RGB", "L") or pil_image.has_transparency_data:
            return ""
        if _is_high_bit_depth_colour(pil_image) or _get_exif_orientation(pil_image) != 1:
            return ""
        return {"JPEG": ".jpg", "PNG": ".png"}.get(pil_image.format or "", "")


@contextmanager
def open_image(path: str | Path | BinaryIO) -> Iterator[ImageFile]:
    """Open an image by content, ignoring its suffix. Errors in the block become `InputError`."""
    from PIL import Image as Pillow

    _increase_pillow_pixel_limit()
    with _raise_as_input_error(path), Pillow.open(path, formats=_DECODERS) as pil_image:
        if pil_image.width * pil_image.height > MAX_PIXELS:
            raise Pillow.DecompressionBombError
        yield pil_image


@contextmanager
def _open_first_page(path: str | Path) -> Iterator[tuple[ImageFile | None, TiffPage]]:
    """Yield the Pillow image, or None if only `tiff.decode_page` can decode the file.

    The second item is the first page of a TIFF file, and None for other formats.
    """
    with _raise_as_input_error(path), tiff.open_tiff(path) as tiff_file:
        page: Any = tiff_file.pages.first if tiff_file else None
        if page is not None and tiff.is_multiband_or_high_bit_depth(page):
            yield None, page
        else:
            with open_image(path) as pil_image:
                yield pil_image, page


@contextmanager
def _raise_as_input_error(path: str | Path | BinaryIO) -> Iterator[None]:
    from PIL import Image as Pillow

    try:
        yield
    except FileNotFoundError:
        raise InputError(f"{path}: the image is missing.") from None
    except Pillow.DecompressionBombError:
        raise InputError(
            f"{path}: the image is over the limit of {MAX_PIXELS:,} pixels. Cut it into tiles."
        ) from None
    except Pillow.UnidentifiedImageError, KeyError:  # KeyError: a Pillow built without AVIF
        raise InputError(
            f"{path}: not an image, or of a kind that cannot be read. Save it as JPEG or PNG."
        ) from None
    except InputError, MemoryError:
        raise
    except Exception as error:  # decoders raise arbitrary exception types on corrupt files
        raise InputError(f"{path}: the image cannot be read ({error}).") from None


@cache
def _increase_pillow_pixel_limit() -> None:
    """Allow `MAX_PIXELS`. Pillow's default rejects the largest phone photos.

    Pillow warns above `MAX_IMAGE_PIXELS` and raises above twice that value.
    """
    from PIL import Image as Pillow

    if Pillow.MAX_IMAGE_PIXELS is not None:
        Pillow.MAX_IMAGE_PIXELS = max(Pillow.MAX_IMAGE_PIXELS, MAX_PIXELS // 2)
    warnings.filterwarnings("ignore", category=Pillow.DecompressionBombWarning)


def _decode_file(pil_image: ImageFile, path: str | Path) -> RawImage:
    if _is_high_bit_depth_colour(pil_image):
        values = _decode_with_opencv(path)
        if values.dtype != np.uint8:
            alpha = (values[..., 3] >> 8).astype(np.uint8) if values.shape[2] == 4 else None
            return RawImage(values[..., 2::-1], alpha, _get_exif_orientation(pil_image))
    return _to_raw_image(pil_image)


def _to_raw_image(pil_image: PilImage, nodata_text: str | None = None) -> RawImage:
    alpha = None
    if pil_image.mode.startswith(("I", "F")):
        values = tiff.mask_nodata(np.asarray(pil_image), nodata_text)
    elif pil_image.has_transparency_data:
        pixels = np.array(pil_image.convert("RGBA"))
        values, alpha = pixels[..., :3], pixels[..., 3]
    else:
        values = np.array(pil_image if pil_image.mode == "RGB" else pil_image.convert("RGB"))
    return RawImage(values, alpha, _get_exif_orientation(pil_image))


def _get_exif_orientation(pil_image: PilImage) -> int:
    if pil_image.format == "TIFF":  # Pillow already applies the orientation
        return 1
    try:
        orientation = pil_image.getexif().get(_ORIENTATION_TAG, 1)
    except SyntaxError:  # raised by Pillow for corrupt EXIF data, which viewers also ignore
        return 1
    return int(orientation) if orientation in range(1, 9) else 1


def _is_high_bit_depth_colour(pil_image: ImageFile) -> bool:
    """Return whether the image may have 16-bit colour channels, and needs the OpenCV decoder.

    Pillow keeps only the high byte of 16-bit colour, which makes 12-bit data nearly black.
    """
    if len(pil_image.getbands()) == 1:
        return False
    if pil_image.format == "JPEG2000":  # Pillow hides the bit depth; 8-bit data is unaffected
        return pil_image.mode in ("RGB", "RGBA")
    # For example "RGB;16B" for PNG, or ("RGB", 65535) for PPM.
    decoder_arguments = pil_image.tile[0][3] if pil_image.tile else None
    if pil_image.format == "PPM":
        return isinstance(decoder_arguments, tuple) and decoder_arguments[-1] > 255
    return pil_image.format == "PNG" and ";16" in str(decoder_arguments)


def _decode_with_opencv(path: str | Path) -> np.ndarray:
    """Return (H, W, 3) BGR or (H, W, 4) BGRA values at the stored bit depth."""
    import cv2

    values = cv2.imdecode(np.fromfile(path, np.uint8), cv2.IMREAD_UNCHANGED)
    if values is None:
        raise ValueError("its data is damaged")
    return values
