"""Drawing of boxes, masks and heatmaps on images, and contact sheets of captioned images."""

import colorsys
from collections.abc import Iterable, Sequence
from functools import lru_cache
from importlib.util import find_spec
from itertools import accumulate
from pathlib import Path
from typing import Any

import numpy as np
import PIL.Image
from numpy.typing import ArrayLike
from PIL import ExifTags, ImageDraw, ImageFont, PngImagePlugin

from divalign_cli.errors import InputError
from divalign_cli.runtime.files import write_atomically
from divalign_cli.runtime.generated_images import (
    IMAGE_SIGNATURE,
    append_signature,
    is_generated_image,
)
from divalign_cli.runtime.output_paths import check_output_file
from divalign_cli.structures import Image

RgbColour = tuple[int, int, int]
Font = ImageFont.FreeTypeFont | ImageFont.ImageFont

_TEXT_COLOUR: RgbColour = (24, 26, 32)
_BACKGROUND_COLOUR: RgbColour = (255, 255, 255)
_TILE_SPACING = 6
_MAX_TILE_ASPECT_RATIO = 2  # height / width; keeps one narrow image from stretching a whole row
_IMAGE_SUFFIXES = (".png", ".jpg", ".jpeg", ".webp", ".bmp", ".tif", ".tiff", ".pdf")
_LOSSY_QUALITY = 92
# For scripts that DejaVu lacks. Pillow looks these up in the system's font directories.
_SYSTEM_FONTS = (
    "NotoSansCJK-Regular.ttc",
    "wqy-microhei.ttc",
    "DroidSansFallbackFull.ttf",
    "Arial Unicode.ttf",
    "msyh.ttc",
    "malgun.ttf",
    "Nirmala.ttf",
)


def get_class_colour(label: int) -> RgbColour:
    """Return a fixed RGB colour for class index `label`. Golden-ratio steps separate the hues."""
    red, green, blue = colorsys.hsv_to_rgb((0.13 + label * 0.618034) % 1, 0.72, 1.0)
    return round(red * 255), round(green * 255), round(blue * 255)


def draw_boxes(
    image: Image,
    boxes_xyxy: ArrayLike,
    labels: ArrayLike,
    classes: Sequence[str],
    scores: ArrayLike | None = None,
) -> Image:
    """Return a copy of `image` with captioned boxes; earlier boxes are drawn over later ones."""
    canvas = PIL.Image.fromarray(image).copy()
    draw = ImageDraw.Draw(canvas)
    width, height = canvas.size
    scale = (width * height) ** 0.5
    line_width, font_size = max(2, round(scale / 240)), max(10, round(scale / 52))

    boxes = np.asarray(boxes_xyxy, dtype=float).reshape(-1, 4)
    label_list = np.asarray(labels, dtype=int).tolist()
    captions = [classes[label] for label in label_list]
    if scores is not None:
        score_values = np.asarray(scores, dtype=float)
        captions = [
            f"{name} {score:.2f}" for name, score in zip(captions, score_values, strict=True)
        ]

    visible_boxes = []
    for box, label, caption in zip(boxes, label_list, captions, strict=True):
        x1, y1, x2, y2 = np.clip(box, 0, [width, height, width, height]).tolist()
        if x2 > x1 and y2 > y1:  # also false for NaN
            left, top = int(x1), int(y1)
            corners = (left, top, max(left, round(x2) - 1), max(top, round(y2) - 1))
            visible_boxes.append((corners, get_class_colour(label), _collapse_whitespace(caption)))
    for corners, colour, _ in reversed(visible_boxes):
        left, top, right, bottom = corners
        if min(right - left, bottom - top) > 6 * line_width:
            # A dark inner edge keeps the outline visible on a background of a similar colour.
            draw.rectangle(corners, outline=_TEXT_COLOUR, width=line_width + 1)
        draw.rectangle(corners, outline=colour, width=line_width)
    # Captions are drawn after all outlines, so that no outline covers text.
    for (left, top, _, _), colour, caption in reversed(visible_boxes):
        font = _select_font(caption, font_size)
        padding = font_size // 5
        caption_width = round(font.getlength(caption)) + 2 * padding
        caption_height = font_size + padding
        x = max(0, min(left, width - caption_width))
        y = top - caption_height if top >= caption_height else top
        draw.rectangle((x, y, x + caption_width - 1, y + caption_height - 1), fill=colour)
        draw.text((x + padding, y + caption_height / 2), caption, _TEXT_COLOUR, font, anchor="lm")
    return np.array(canvas)


def draw_masks(image: Image, masks: Iterable[np.ndarray], labels: np.ndarray) -> Image:
    """Return a copy of `image`, with each (H, W) boolean mask tinted in its class's colour."""
    tinted = image.copy()
    for mask, label in zip(masks, labels, strict=False):
        rows, columns = (np.flatnonzero(mask.any(axis)) for axis in (1, 0))
        if len(rows):  # boolean indexing is slow, so crop to the mask's bounding box first
            extent = np.s_[rows[0] : rows[-1] + 1, columns[0] : columns[-1] + 1]
            cropped_mask, colour = mask[extent], np.array(get_class_colour(label))
            tinted[extent][cropped_mask] = 0.55 * image[extent][cropped_mask] + 0.45 * colour
    return tinted


def draw_heatmap(image: Image, heatmap: np.ndarray) -> Image:
    """Resize `heatmap`, with values in [0, 1], and blend it over a greyscale copy of `image`."""
    from matplotlib import colormaps

    resized_heatmap = PIL.Image.fromarray(heatmap.astype(np.float32)).resize(
        image.shape[1::-1], PIL.Image.Resampling.BILINEAR
    )
    colours = colormaps["inferno"](np.asarray(resized_heatmap).clip(0, 1), bytes=True)[..., :3]
    return (0.7 * colours + 0.3 * image.mean(2, keepdims=True)).astype(np.uint8)


def build_contact_sheet(
    tiles: Sequence[tuple[str, Image]], column_count: int, tile_width: int = 320
) -> PIL.Image.Image:
    """Arrange (caption, image) `tiles` in a row-major grid, preserving each aspect ratio."""
    if not tiles or column_count < 1 or tile_width < 1:
        raise InputError("A contact sheet needs at least one image, one column and one pixel.")
    column_count = min(column_count, len(tiles))
    font_size = max(11, tile_width // 22)
    caption_height = round(font_size * 1.5)
    tile_images = [_resize_to_fit_tile(image, tile_width) for _, image in tiles]
    row_heights = [
        caption_height
        + max(tile_image.height for tile_image in tile_images[start : start + column_count])
        + _TILE_SPACING
        for start in range(0, len(tile_images), column_count)
    ]
    row_tops = list(accumulate(row_heights, initial=_TILE_SPACING))
    sheet = PIL.Image.new(
        "RGB",
        (_TILE_SPACING + column_count * (tile_width + _TILE_SPACING), row_tops[-1]),
        _BACKGROUND_COLOUR,
    )
    draw = ImageDraw.Draw(sheet)
    for index, ((caption, _), tile_image) in enumerate(zip(tiles, tile_images, strict=True)):
        row, column = divmod(index, column_count)
        x, y = _TILE_SPACING + column * (tile_width + _TILE_SPACING), row_tops[row]
        font = _select_font(caption, font_size)
        text = _truncate_to_width(_collapse_whitespace(caption), font, tile_width)
        draw.text((x, y + caption_height / 2), text, _TEXT_COLOUR, font, anchor="lm")
        sheet.paste(tile_image, (x + (tile_width - tile_image.width) // 2, y + caption_height))
    return sheet


def check_image_output_path(
    path: Path,
    input_paths: Iterable[str | Path] = (),
    *,
    force: bool,
    advice: str = "Choose another --out",
) -> None:
    """Call `check_output_file` for `save_image`, which would replace any file at `path`."""
    check_output_file(
        path,
        _IMAGE_SUFFIXES,
        input_paths=input_paths,
        is_replaceable=is_generated_image,
        file_description="an image that divalign wrote",
        force=force,
        advice=advice,
    )


def save_image(image: PIL.Image.Image | Image, path: Path) -> None:
    """Write `image` atomically with `IMAGE_SIGNATURE`, in the format of the suffix of `path`."""
    check_output_file(path, _IMAGE_SUFFIXES)
    if isinstance(image, np.ndarray):
        image = PIL.Image.fromarray(image)
    with write_atomically(path) as temporary_path:
        image.save(temporary_path, None, **_build_save_options(path.suffix.lower()))
        append_signature(temporary_path)


def _build_save_options(suffix: str) -> dict[str, Any]:
    """Return Pillow's encoder options, with `IMAGE_SIGNATURE` in the format's `Software` field."""
    if suffix == ".png":
        png_info = PngImagePlugin.PngInfo()
        png_info.add_text("Software", IMAGE_SIGNATURE)
        return {"pnginfo": png_info}
    if suffix in (".jpg", ".jpeg", ".webp"):
        exif = PIL.Image.Exif()
        exif[ExifTags.Base.Software] = IMAGE_SIGNATURE
        return {"exif": exif, "quality": _LOSSY_QUALITY, "subsampling": 0}
    return {"software": IMAGE_SIGNATURE} if suffix in (".tif", ".tiff") else {}


def _resize_to_fit_tile(image: Image, tile_width: int) -> PIL.Image.Image:
    height, width = image.shape[:2]
    scale = min(tile_width / width, _MAX_TILE_ASPECT_RATIO * tile_width / height)
    size = max(1, round(width * scale)), max(1, round(height * scale))
    return PIL.Image.fromarray(image).resize(size, PIL.Image.Resampling.LANCZOS)


def _collapse_whitespace(text: str) -> str:
    return " ".join(text.split())


def _truncate_to_width(text: str, font: Font, width: int) -> str:
    if font.getlength(text) <= width:
        return text
    while text and font.getlength(f"{text}…") > width:
        text = text[:-1]
    return f"{text}…"


@lru_cache(maxsize=1024)
def _select_font(text: str, size: int) -> Font:
    """Return the first font with the fewest missing glyphs for `text`."""
    non_ascii_characters = {character for character in text if not character.isascii()}
    fonts = _load_fonts(size, include_system_fonts=bool(non_ascii_characters))
    return min(
        fonts,
        key=lambda font: sum(
            _is_glyph_missing(font, character) for character in non_ascii_characters
        ),
    )


@lru_cache(maxsize=32)
def _load_fonts(size: int, include_system_fonts: bool) -> list[Font]:
    # matplotlib ships DejaVu, which has Greek, Cyrillic, Hebrew and Arabic. Importing it is slow.
    spec = find_spec("matplotlib")
    package_directories = (spec and spec.submodule_search_locations) or []
    bundled_font_paths = [
        str(Path(directory, "mpl-data/fonts/ttf/DejaVuSans.ttf"))
        for directory in package_directories
    ]
    fonts: list[Font] = []
    for name in [*bundled_font_paths, *(_SYSTEM_FONTS if include_system_fonts else ())]:
        try:
            fonts.append(ImageFont.truetype(name, size))
        except OSError:
            continue
    return fonts or [ImageFont.load_default(size)]


def _is_glyph_missing(font: Font, character: str) -> bool:
    """Return whether `character` renders like U+FFFF, for which no font has a glyph."""
    return bytes(font.getmask(character)) == bytes(font.getmask("\uffff"))
