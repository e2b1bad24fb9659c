import struct
import zlib

import cv2
import numpy as np
import pytest
from annotation_writers import make_scene_image, write_file
from PIL import Image, ImageOps

from divalign_cli.datasets import load_dataset, read_image
from divalign_cli.datasets.image_info import compute_dataset_value_range
from divalign_cli.errors import InputError

RGB = np.asarray(make_scene_image())
GREY = np.asarray(make_scene_image().convert("L"))


@pytest.mark.parametrize(
    ("mode", "image_format"),
    [
        ("CMYK", "JPEG"),
        ("RGBA", "PNG"),
        ("P", "PNG"),
        ("P", "GIF"),
        ("RGB", "WEBP"),
        ("RGB", "BMP"),
        ("CMYK", "TIFF"),
    ],
)
def test_decodes_colour_modes_regardless_of_suffix(mode, image_format, tmp_path):
    make_scene_image().convert(mode, palette=Image.Palette.ADAPTIVE).save(
        tmp_path / "a.JPG", image_format
    )
    image = read_image(tmp_path / "a.JPG")
    assert (image.dtype, image.shape, image.flags.writeable) == (np.uint8, RGB.shape, True)
    assert np.abs(image.astype(int) - RGB).mean() < 4


@pytest.mark.parametrize("suffix", ["jpg", "png", "tif", "webp"])
@pytest.mark.parametrize("orientation", range(1, 9))
def test_exif_orientation_matches_pillow_and_dataset_sizes(orientation, suffix, tmp_path):
    exif = Image.Exif()
    exif[0x0112] = orientation
    make_scene_image().save(path := tmp_path / f"a.{suffix}", exif=exif)
    with path.open("rb") as file:
        expected = np.asarray(ImageOps.exif_transpose(Image.open(file)))
    assert expected.shape[:2] == ((96, 64) if orientation > 4 else (64, 96))
    np.testing.assert_array_equal(read_image(path), expected)
    assert load_dataset(path, "unlabelled").sizes_hw.tolist() == [list(expected.shape[:2])]


@pytest.mark.parametrize("suffix", ["png", "tif", "pnm"])
@pytest.mark.parametrize("bits", [8, 10, 12, 14, 16])
@pytest.mark.parametrize("is_colour", [False, True])
def test_high_bit_depth_is_scaled_by_inferred_depth(bits, suffix, is_colour, tmp_path):
    values = RGB if is_colour else GREY[..., None]
    scaled_values = (values[..., ::-1] / 255 * (2**bits - 1)).round().astype(np.uint16)
    cv2.imwrite(str(path := tmp_path / f"a.{suffix}"), scaled_values)
    np.testing.assert_array_equal(read_image(path), np.broadcast_to(values, RGB.shape))


@pytest.mark.parametrize("white_level", [1, 255, 4095])
def test_float_images_are_scaled_by_inferred_white_level(white_level, tmp_path):
    write_file(tmp_path / "a.tif", Image.fromarray((GREY / 255 * white_level).astype(np.float32)))
    np.testing.assert_array_equal(read_image(tmp_path / "a.tif")[..., 0], GREY)


@pytest.mark.filterwarnings("ignore:Image size")
@pytest.mark.parametrize("side", [15_000, 60_000])
def test_rejects_oversized_image_from_header(side, tmp_path):
    data = bytearray(write_file(tmp_path / "a.png", make_scene_image()).read_bytes())
    data[16:24] = struct.pack(">II", side, side)
    data[29:33] = struct.pack(">I", zlib.crc32(data[12:29]))
    with pytest.raises(InputError, match="over the limit of 200,000,000 pixels"):
        read_image(write_file(tmp_path / "a.png", bytes(data)))


@pytest.mark.parametrize("suffix", ["jpg", "png", "tif", "webp", "bmp"])
@pytest.mark.parametrize("retained_fraction", [0, 0.1, 0.7])
@pytest.mark.filterwarnings("ignore::UserWarning")
def test_truncated_image_fails_in_reader_and_validation(suffix, retained_fraction, tmp_path):
    data = write_file(path := tmp_path / f"cut.{suffix}", make_scene_image()).read_bytes()
    path.write_bytes(data[: int(len(data) * retained_fraction)])
    for read in (read_image, lambda path: load_dataset(path, "unlabelled")):
        with pytest.raises(InputError, match=path.name):
            read(path)


def test_bit_depth_inference_ignores_hot_pixel(tmp_path):
    values = np.full((64, 96), 2048, np.uint16)
    values[3, 5] = 65535
    Image.fromarray(values).save(tmp_path / "hot.png")
    image = read_image(tmp_path / "hot.png")
    assert (image[0, 0, 0], image[3, 5, 0]) == (128, 255)


def write_frames_and_compute_range(directory, frames):
    for index, frame in enumerate(frames):
        write_file(directory / f"{index}.tif", Image.fromarray(frame))
    return compute_dataset_value_range(load_dataset(directory, "unlabelled"))


def test_dataset_value_range_preserves_relative_brightness(tmp_path):
    frames = [
        np.linspace(0, max_value, 6144).reshape(64, 96).astype(np.uint16)
        for max_value in (4000, 1000)
    ]
    assert write_frames_and_compute_range(tmp_path, frames) == [0, 4095]
    assert [read_image(tmp_path / f"{index}.tif", [0, 4095]).max() for index in (0, 1)] == [249, 62]


@pytest.mark.parametrize(
    ("low", "high", "dtype", "expected_range"),
    [
        (29_000, 30_000, np.uint16, [28_900, 30_100]),
        (-20, 30, np.float32, [-25, 35]),
        (290, 310, np.float32, [288, 312]),
        (0.1, 0.9, np.float32, [0, 1]),
        (700, 700, np.uint16, [0, 1023]),
    ],
)
def test_narrow_value_range_ignores_dead_and_hot_pixels(low, high, dtype, expected_range, tmp_path):
    frames = [np.full((64, 96), value, dtype) for value in (low, high)]
    frames[0][0, 0], frames[1][0, 0] = (np.nan if dtype is np.float32 else 0), 65535
    assert write_frames_and_compute_range(tmp_path, frames) == pytest.approx(expected_range)
    grey_levels = [
        read_image(tmp_path / f"{index}.tif", expected_range)[9, 9, 0] for index in (0, 1)
    ]
    assert grey_levels == pytest.approx(np.interp([low, high], expected_range, [0, 255]), abs=0.51)


@pytest.mark.parametrize("suffix", ["png", "jp2"])
def test_value_range_does_not_affect_8_bit_images(suffix, tmp_path):
    path = write_file(tmp_path / f"a.{suffix}", make_scene_image())
    assert compute_dataset_value_range(load_dataset(path, "unlabelled")) == []
    np.testing.assert_array_equal(read_image(path, [7000, 8000]), RGB)


def test_warns_once_for_images_outside_value_range(tmp_path, caplog):
    write_frames_and_compute_range(tmp_path, [np.full((8, 8), 9000, np.uint16)] * 2)
    assert [read_image(tmp_path / f"{index}.tif", [7000, 8000]).min() for index in (0, 1)] == [
        255,
        255,
    ]
    assert caplog.text.count("outside the run's range, 7000 to 8000") == 1
