"""Video colours, bit depths, pixel shapes and streams, and the numbering of sampled frames."""

import av
import numpy as np
import PIL.Image
import pytest
import tifffile
from synthetic_images import generate_textured_image
from video_files import compute_mean_absolute_error, write_stream_frames, write_video

from divalign_cli import InputError, read_image
from divalign_cli.datasets import frame_sampling, load_dataset
from divalign_cli.media.frame_readers import has_multiple_frames, open_frame_reader
from divalign_cli.media.frame_sources import VideoSource
from divalign_cli.media.video import VideoReader
from divalign_cli.media.video_colour import convert_frame_colours

RED = (200, 30, 30)
SCENES = [generate_textured_image(seed, 64, 96) for seed in range(6)]
PANORAMA = generate_textured_image(0, 64, 400)
PANNING_FRAMES = [PANORAMA[:, left : left + 96] for left in range(0, 240, 4)]
THERMAL_FRAME = np.linspace(7000, 8000, 64 * 96).reshape(64, 96).astype(np.uint16)


def encode_ycbcr(signal_rgb, red_weight, blue_weight):
    """Return the 8-bit limited-range Y, Cb and Cr of a signal from 0 to 1 (ITU-T H.273)."""
    red, green, blue = signal_rgb
    luma = red_weight * red + (1 - red_weight - blue_weight) * green + blue_weight * blue
    blue_difference, red_difference = (
        (blue - luma) / (1 - blue_weight),
        (red - luma) / (1 - red_weight),
    )
    return 16 + 219 * luma, 128 + 112 * blue_difference, 128 + 112 * red_difference


def decode_flat_video(directory, samples, size_hw=(32, 32), **tags):
    planes = np.tile(np.round(samples).astype(np.uint8)[:, None, None], (1, *size_hw))
    path = write_stream_frames(directory / "a.mkv", [[planes]], "yuv444p", **tags)
    (frame,) = VideoReader(path).iter_frames()
    return frame.image[9, 9].tolist()


@pytest.mark.parametrize(
    ("size_hw", "matrix", "weights"),
    [
        ((720, 1280), 2, (0.2126, 0.0722)),
        ((576, 720), 2, (0.299, 0.114)),
        ((720, 1280), 6, (0.299, 0.114)),
        ((32, 32), 10, (0.2627, 0.0593)),
    ],
    ids=["untagged HD", "untagged SD", "HD tagged BT.601", "BT.2020 constant luminance"],
)
def test_selects_colour_matrix(tmp_path, size_hw, matrix, weights):
    samples = encode_ycbcr(np.divide(RED, 255), *weights)
    pixel = decode_flat_video(tmp_path, samples, size_hw, colorspace=matrix)
    assert pixel == pytest.approx(RED, abs=3)


def test_decodes_ycgco(tmp_path):
    samples = (72.5, 128 - 42.5, 128 + 85)  # R/4 + G/2 + B/4, G/2 - R/4 - B/4, R/2 - B/2
    pixel = decode_flat_video(tmp_path, samples, colorspace=8, color_range=2)
    assert pixel == pytest.approx(RED, abs=2)


def test_unsupported_colour_matrix_names_video(tmp_path):
    with pytest.raises(InputError, match=r"a\.mkv: .* colour matrix, number 14"):
        decode_flat_video(tmp_path, (128, 128, 128), colorspace=14)


# ITU-R BT.2408, table 1: an 18% grey card is 26 cd/m2, and 26 / 203 is 100 in sRGB.
@pytest.mark.parametrize(("transfer", "grey", "white"), [(18, 0.38, 0.75), (16, 0.38, 0.58)])
def test_hdr_preserves_midtones_and_compresses_highlights(tmp_path, transfer, grey, white):
    tags = {"colorspace": 9, "color_primaries": 9, "color_trc": transfer}
    levels = [
        decode_flat_video(tmp_path, (16 + 219 * signal, 128, 128), **tags)[1]
        for signal in (0, grey, white, 0.95)
    ]
    assert levels == pytest.approx([0, 100, 243, 255], abs=3)


def test_converts_wide_gamut_to_srgb(tmp_path):
    # ITU-R BT.2087: the red of BT.709 is (0.6274, 0.0691, 0.0164) in linear BT.2020.
    signal = 1.055 * np.array([0.6274, 0.0691, 0.0164]) ** (1 / 2.4) - 0.055
    samples = encode_ycbcr(signal, 0.2627, 0.0593)
    pixel = decode_flat_video(tmp_path, samples, colorspace=9, color_primaries=9, color_trc=1)
    assert pixel == pytest.approx([255, 0, 0], abs=8)


@pytest.mark.parametrize("value_range", [(), (7000, 8000)])
@pytest.mark.parametrize("pixel_format", ["gray16le", "gray14le", "gbrp16le"])
def test_sensor_video_is_scaled_like_png(tmp_path, pixel_format, value_range):
    PIL.Image.fromarray(THERMAL_FRAME).save(tmp_path / "a.png")
    expected = read_image(tmp_path / "a.png", value_range)
    values = THERMAL_FRAME if "gray" in pixel_format else np.dstack([THERMAL_FRAME] * 3)
    path = write_stream_frames(tmp_path / "a.mkv", [[values]], pixel_format)
    (frame,) = VideoReader(path, value_range).iter_frames()
    np.testing.assert_array_equal(frame.image, expected)
    sampled_path = load_dataset(path, "unlabelled").get_image_path(0)
    np.testing.assert_array_equal(read_image(sampled_path, value_range), expected)


@pytest.mark.parametrize(
    ("pixel_format", "stored_pixel", "expected_pixel"),
    [("gray10le", 200, [50, 50, 50]), ("bgr48le", [0, 0, 65535], [255, 0, 0])],
)
def test_uses_declared_bit_depth_and_channel_order(pixel_format, stored_pixel, expected_pixel):
    values = np.full((8, 8, *np.shape(stored_pixel)), stored_pixel, np.uint16)
    image = convert_frame_colours(av.VideoFrame.from_ndarray(values, pixel_format)).to_rgb()
    assert image[0, 0].tolist() == expected_pixel


def test_dark_sampled_frame_keeps_declared_bit_depth(tmp_path):
    path = write_stream_frames(tmp_path / "a.mkv", [[THERMAL_FRAME // 40]], "gray12le")
    (frame,) = VideoReader(path).iter_frames()
    sampled_path = load_dataset(path, "unlabelled").get_image_path(0)
    np.testing.assert_array_equal(read_image(sampled_path), frame.image)


@pytest.mark.parametrize(("pixel_aspect_ratio", "width"), [(2, 192), (0.75, 72)])
def test_resamples_to_square_pixels(tmp_path, pixel_aspect_ratio, width):
    ratio = av.AVRational(*float(pixel_aspect_ratio).as_integer_ratio())
    path = write_video(tmp_path / "a.mp4", SCENES[:1], sample_aspect_ratio=ratio)
    (frame,) = VideoReader(path).iter_frames()
    expected = PIL.Image.fromarray(SCENES[0]).resize((width, 64))
    assert compute_mean_absolute_error(frame.image, expected) < 5
    assert load_dataset(path, "unlabelled").sizes_hw.tolist() == [[64, width]]


@pytest.mark.parametrize("name", ["a.mp4", "a.mkv", "a.ts", "a.avi", "a.h264"])
@pytest.mark.parametrize(
    "x264_params", ["intra-refresh=1:bframes=0", "open-gop=1:bframes=3:b-adapt=0"]
)
def test_sampled_frames_equal_sequentially_decoded_frames(tmp_path, name, x264_params):
    path = write_video(tmp_path / name, PANNING_FRAMES, x264_params=f"{x264_params}:scenecut=0")
    assert_samples_match_sequence(VideoReader(path), min_count=5)


def test_sampled_frames_of_recording_that_starts_between_keyframes(tmp_path):
    path = write_video(
        tmp_path / "a.ts", PANNING_FRAMES, x264_params="open-gop=1:b-adapt=0:scenecut=0"
    )
    with av.open(path) as container:
        offset = list(container.demux())[4].pos
    path.write_bytes(path.read_bytes()[offset:])
    assert_samples_match_sequence(VideoReader(path), min_count=4)


def assert_samples_match_sequence(video, min_count):
    frames = list(video.iter_frames())
    samples = [frame for _, frame in video.sample_frames_uniformly(3, 6)]
    assert len(samples) >= min_count
    for sample in samples:
        np.testing.assert_array_equal(sample.image, frames[sample.frame_index].image)


def test_samples_every_video_stream(tmp_path, caplog):
    path = write_stream_frames(tmp_path / "a.mov", [SCENES[:2], SCENES[2:4]], "rgb24", "png")
    dataset = load_dataset(path, "unlabelled")
    assert dataset.file_names.tolist() == [
        f"a.mov/a-stream{stream}-00000{frame}.jpg" for stream in (0, 1) for frame in (0, 1)
    ]
    assert compute_mean_absolute_error(read_image(dataset.get_image_path(3)), SCENES[3]) < 3
    VideoSource(path, stream_index=1)
    assert "video streams" not in caplog.text
    VideoSource(path)
    assert "a.mov has 2 video streams" in caplog.text
    with pytest.raises(InputError, match="no video stream 2"):
        VideoSource(path, stream_index=2)


@pytest.mark.parametrize(
    ("name", "encoding", "is_assumed"),
    [
        ("a.mjpeg", {"codec": "mjpeg", "pix_fmt": "yuvj420p"}, True),
        ("a.h264", {}, False),
        ("a.mp4", {}, False),
    ],
)
def test_warns_if_frame_rate_is_assumed(tmp_path, caplog, name, encoding, is_assumed):
    VideoSource(write_video(tmp_path / name, SCENES, **encoding))
    assert (f"{name} has neither timestamps nor a frame rate" in caplog.text) == is_assumed


@pytest.mark.parametrize("suffix", ["gif", "png", "webp", "tif"])
def test_reads_every_frame_of_animation(tmp_path, suffix):
    first_image, *other_images = map(PIL.Image.fromarray, SCENES[:3])
    path = tmp_path / f"a.{suffix}"
    first_image.save(path, save_all=True, append_images=other_images, duration=[100, 300, 100])
    _, timestamps, images = zip(*open_frame_reader(path).iter_frames(), strict=True)
    assert timestamps == ((0, 0.04, 0.08) if suffix == "tif" else (0, 0.1, 0.4))
    assert max(map(compute_mean_absolute_error, images, SCENES[:3], strict=True)) < 8
    assert len(load_dataset(path, "unlabelled")) == 3


def test_tiff_stack_keeps_bit_depth_and_excludes_masks(tmp_path):
    tifffile.imwrite(tmp_path / "stack.tif", np.stack([THERMAL_FRAME, THERMAL_FRAME + 500]))
    frames = open_frame_reader(tmp_path / "stack.tif", (7000, 8000)).iter_frames()
    assert [frame.image.min() for frame in frames] == [0, 128]
    with tifffile.TiffWriter(tmp_path / "masked.tif") as writer:
        writer.write(THERMAL_FRAME)
        writer.write(THERMAL_FRAME > 0, subfiletype=4, photometric="mask")
    assert not has_multiple_frames(tmp_path / "masked.tif")


def test_adding_video_extracts_only_that_video(tmp_path, monkeypatch):
    monkeypatch.setattr(frame_sampling, "MAX_FRAMES_PER_VIDEO", 6)
    monkeypatch.setattr(frame_sampling, "MAX_FRAMES_PER_SOURCE", 12)
    for name in "ab":
        write_video(tmp_path / f"{name}.mp4", SCENES)
    dataset = load_dataset(tmp_path, "unlabelled")
    modification_times = {path: path.stat().st_mtime_ns for path in dataset.root.rglob("*.jpg")}
    write_video(tmp_path / "c.mp4", SCENES)
    extended_dataset = load_dataset(tmp_path, "unlabelled")
    assert (len(dataset), len(extended_dataset)) == (12, 12)
    assert extended_dataset.root == dataset.root
    assert modification_times == {path: path.stat().st_mtime_ns for path in modification_times}
