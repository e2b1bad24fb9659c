"""Transparency, nodata values and multi-band TIFF files."""

import cv2
import numpy as np
import PIL.Image
import pytest
import tifffile

from divalign_cli.datasets import load_dataset, read_image
from divalign_cli.datasets.image_info import compute_dataset_value_range
from divalign_cli.media.images import from_pillow, get_compatible_suffix

BANDS = np.random.default_rng(0).integers(1, 255, (16, 24, 6), np.uint8)
SHAPE_ALPHA = np.pad(np.full((8, 8), 255, np.uint8), ((4, 4), (8, 8)))


@pytest.mark.parametrize(
    ("mode", "suffix"),
    [
        ("RGBA", "png"),
        ("LA", "png"),
        ("P", "png"),
        ("RGBA", "gif"),
        ("RGBA", "webp"),
        ("RGBA", "tif"),
        ("LA", "tif"),
    ],
)
@pytest.mark.parametrize("level", [0, 255])
def test_content_in_alpha_is_composited_on_contrasting_background(tmp_path, mode, suffix, level):
    image = PIL.Image.new("RGBA", (24, 16), (level,) * 3)
    image.putalpha(PIL.Image.fromarray(SHAPE_ALPHA))
    image.convert(mode).save(path := tmp_path / f"a.{suffix}", lossless=True)
    expected = np.where(SHAPE_ALPHA, level, 255 - level)
    np.testing.assert_array_equal(read_image(path)[..., 0], expected)
    np.testing.assert_array_equal(from_pillow(image)[..., 0], expected)
    assert not get_compatible_suffix(path)


def test_composites_16_bit_alpha(tmp_path):
    values = np.dstack([np.zeros((16, 24, 3), np.uint16), SHAPE_ALPHA * np.uint16(257)])
    cv2.imwrite(str(tmp_path / "a.png"), values)
    np.testing.assert_array_equal(read_image(tmp_path / "a.png")[..., 0], 255 - SHAPE_ALPHA)


@pytest.mark.parametrize("alpha", [BANDS[..., 3], 0 * BANDS[..., 3]], ids=["infrared", "unset"])
def test_alpha_that_is_not_transparency_is_ignored(tmp_path, alpha):
    PIL.Image.fromarray(np.dstack([BANDS[..., :3], alpha])).save(tmp_path / "a.png")
    np.testing.assert_array_equal(read_image(tmp_path / "a.png"), BANDS[..., :3])


@pytest.mark.parametrize("band_count", [1, 3])
@pytest.mark.parametrize(
    ("dtype", "nodata", "tag"),
    [
        ("float32", -9999, "-9999"),
        ("float32", -3.4028235e38, "-3.40282346638528898e+38"),
        ("float32", -3.4028235e38, None),
        ("float64", np.nan, "nan"),
        ("int16", -32768, "-32768"),
        ("uint16", 65535, "65535"),
    ],
)
def test_nodata_is_black_and_excluded_from_range(tmp_path, dtype, nodata, tag, band_count):
    values = BANDS[..., :band_count].astype(dtype)
    values[:4] = nodata
    extra_tags = [(42113, "s", 0, tag)] if tag else []
    photometric = "rgb" if band_count == 3 else "minisblack"
    tifffile.imwrite(
        tmp_path / "a.tif", values.squeeze(), photometric=photometric, extratags=extra_tags
    )
    image = read_image(tmp_path / "a.tif")
    assert not image[:4].any()
    np.testing.assert_array_equal(image[4:, :, :band_count], BANDS[4:, :, :band_count])
    assert compute_dataset_value_range(load_dataset(tmp_path, "unlabelled")) == [0, 255]


@pytest.mark.parametrize("layout", ["contig", "separate"])
@pytest.mark.parametrize(
    ("dtype", "band_count"), [("uint8", 6), ("uint16", 4), ("uint16", 2), ("float32", 3)]
)
def test_reads_leading_bands_and_names_band_count(tmp_path, caplog, dtype, band_count, layout):
    values = BANDS[..., :band_count].astype(dtype)
    tifffile.imwrite(
        tmp_path / "a.tif",
        values if layout == "contig" else np.moveaxis(values, 2, 0),
        photometric="minisblack",
        planarconfig=layout,
        compression="lzw",
    )
    expected = BANDS[..., [0, 1, 2] if band_count >= 3 else [0, 0, 0]]
    np.testing.assert_array_equal(read_image(tmp_path / "a.tif"), expected)
    assert load_dataset(tmp_path, "unlabelled").sizes_hw.tolist() == [[16, 24]]
    assert caplog.text.count(f"with {band_count} bands") == (band_count != 3)


def test_high_bit_depth_tiff_applies_orientation(tmp_path):
    values = BANDS[..., 0].astype(np.uint16)
    tifffile.imwrite(tmp_path / "a.tif", values, extratags=[(274, "H", 1, 6)])
    np.testing.assert_array_equal(read_image(tmp_path / "a.tif")[..., 0], np.rot90(values, -1))
    assert load_dataset(tmp_path, "unlabelled").sizes_hw.tolist() == [[24, 16]]
