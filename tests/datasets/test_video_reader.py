"""Video decoding, and sampling video frames as unlabelled images."""

import logging
import shutil

import av
import numpy as np
import PIL.Image
import pytest
from synthetic_images import generate_textured_image
from video_files import (
    FASTSTART_OPTIONS,
    compute_mean_absolute_error,
    decode_frames_with_opencv,
    set_display_matrix,
    truncate_file,
    write_video,
)

from divalign_cli import InputError, ReadOptions, read_image
from divalign_cli.datasets import compute_dataset_fingerprint, frame_sampling, load_dataset
from divalign_cli.media.video import VideoReader

SCENES = [generate_textured_image(seed, 64, 96) for seed in range(40)]
PANNING_FRAMES = [
    generate_textured_image(0, 64, 256)[:, left : left + 96] for left in range(0, 160, 4)
]
ENCODINGS_BY_FILE_NAME = {
    "a.mp4": {"options": FASTSTART_OPTIONS},
    "a.mkv": {},
    "a.webm": {"codec": "libvpx"},
    "h264.avi": {},
    "mjpeg.avi": {"codec": "mjpeg", "pix_fmt": "yuvj420p"},
    "a.flv": {},
    "a.ts": {},
    "a.h264": {},
    "a.mpg": {"codec": "mpeg2video"},
    "12:30 é.mov": {"audio_seconds": 3},
    "audio.mkv": {"audio_seconds": 3},
}


@pytest.fixture
def captured_log(caplog, monkeypatch):
    monkeypatch.setattr(logging.getLogger("divalign_cli"), "propagate", True)
    return caplog


@pytest.mark.parametrize("name", ENCODINGS_BY_FILE_NAME)
def test_decodes_frames_in_order_with_timestamps(tmp_path, name):
    video = VideoReader(
        write_video(tmp_path / name, PANNING_FRAMES, **ENCODINGS_BY_FILE_NAME[name])
    )
    frame_indices, timestamps, images = zip(*video.iter_frames(), strict=True)
    assert frame_indices == tuple(range(40))
    assert timestamps == pytest.approx(np.arange(40) / 25, abs=1e-3)
    assert max(map(compute_mean_absolute_error, images, PANNING_FRAMES, strict=False)) < 5
    assert not video.decode_warning
    assert [frame.frame_index for frame in video.iter_frames(15)] == [0, 15, 30]
    for _, frame in video.sample_frames_uniformly(2, 4):
        assert compute_mean_absolute_error(frame.image, PANNING_FRAMES[frame.frame_index]) < 5


@pytest.mark.parametrize("name", ["a.mp4", "a.mkv"])
def test_variable_frame_rate_preserves_timestamps(tmp_path, name):
    timestamps = [0, 33, 67, 100, 400, 410, 2000, 2033]
    video = VideoReader(write_video(tmp_path / name, PANNING_FRAMES[:8], timestamps))
    assert [round(1000 * frame.timestamp) for frame in video.iter_frames()] == timestamps
    assert not video.decode_warning


def test_timestamps_continue_across_concatenated_recordings(tmp_path):
    path = write_video(tmp_path / "a.ts", PANNING_FRAMES[:10])
    path.write_bytes(2 * path.read_bytes())
    assert [frame.timestamp for frame in VideoReader(path).iter_frames()] == pytest.approx(
        np.arange(20) / 25
    )


@pytest.mark.parametrize(
    "matrix",
    [(0, 1, -1, 0), (-1, 0, 0, -1), (0, -1, 1, 0), (-1, 0, 0, 1), (0, 1, 1, 0), (0, -1, -1, 0)],
)
def test_applies_display_matrix(tmp_path, matrix):
    path = write_video(tmp_path / "phone.mp4", PANNING_FRAMES[:2])
    set_display_matrix(path, *matrix)
    (a, b, c, d), (y, x) = matrix, np.indices((64, 96))
    display_y, display_x = (
        coordinates - coordinates.min() for coordinates in (b * x + d * y, a * x + c * y)
    )
    for frame, stored_frame in zip(VideoReader(path).iter_frames(), PANNING_FRAMES, strict=False):
        assert compute_mean_absolute_error(frame.image[display_y, display_x], stored_frame) < 5
    if a * d > b * c:  # OpenCV applies rotations, but not reflections
        assert compute_mean_absolute_error(frame.image, decode_frames_with_opencv(path)[1]) < 2


@pytest.mark.parametrize("encoding", [{"colorspace": 1}, {"pix_fmt": "yuv420p10le"}, {}])
def test_uses_declared_colorspace(tmp_path, encoding):
    red = np.full((32, 32, 3), (200, 30, 30), np.uint8)
    (frame,) = VideoReader(write_video(tmp_path / "a.mp4", [red], **encoding)).iter_frames()
    assert compute_mean_absolute_error(frame.image, red) < 3


@pytest.mark.parametrize("name", list(ENCODINGS_BY_FILE_NAME)[:6])
def test_truncated_file_yields_leading_frames_and_warns(tmp_path, name):
    truncate_file(path := write_video(tmp_path / name, SCENES, **ENCODINGS_BY_FILE_NAME[name]), 0.6)
    video = VideoReader(path)
    frames = list(video.iter_frames())
    assert 15 < len(frames) < 30
    assert (
        max(
            compute_mean_absolute_error(frame.image, SCENES[frame.frame_index])
            for frame in frames[:15]
        )
        < 8
    )
    assert "cut short" in video.decode_warning
    assert (
        f"stopped at frame {frames[-1].frame_index} ({frames[-1].timestamp:.2f} s)"
        in video.decode_warning
    )


def test_decoding_continues_after_corrupt_packet(tmp_path):
    path = write_video(tmp_path / "a.mp4", SCENES)
    with av.open(path) as file:
        corrupted_packet = list(file.demux())[15]
    with path.open("rb+") as file:
        file.seek(corrupted_packet.pos)
        file.write(bytes(corrupted_packet.size))
    video = VideoReader(path)
    last_frame = list(video.iter_frames())[-1]
    assert (
        last_frame.timestamp,
        compute_mean_absolute_error(last_frame.image, SCENES[39]) < 5,
    ) == (1.56, True)
    assert "damaged near frame 1" in video.decode_warning


@pytest.mark.parametrize("name", ["a.mp4", "a.mkv", "h264.avi", "a.ts"])
def test_random_corruption_gives_input_error_or_monotonic_timestamps(tmp_path, name):
    path, rng = (
        write_video(tmp_path / name, PANNING_FRAMES[:12], **ENCODINGS_BY_FILE_NAME[name]),
        np.random.default_rng(0),
    )
    original_bytes = np.fromfile(path, np.uint8)
    for _ in range(25):
        corrupted_bytes = original_bytes[
            : rng.choice([len(original_bytes), rng.integers(1, len(original_bytes))])
        ].copy()
        corrupted_bytes[rng.integers(len(corrupted_bytes), size=20)] = rng.integers(256, size=20)
        corrupted_bytes.tofile(path)
        try:
            timestamps = [frame.timestamp for frame in VideoReader(path).iter_frames()]
            list(VideoReader(path).sample_frames_uniformly(1, 4))
        except InputError:
            continue
        assert timestamps == sorted(timestamps)


def test_rejects_unreadable_files_and_playlists(tmp_path):
    write_video(tmp_path / "other.ts", PANNING_FRAMES)
    truncate_file(write_video(tmp_path / "no index.mp4", PANNING_FRAMES), 0.7)
    (tmp_path / "empty.mp4").touch()
    (tmp_path / "list.mp4").write_text("ffconcat version 1.0\nfile other.ts\n")
    for name in ("no index.mp4", "empty.mp4", "list.mp4", "absent.mp4"):
        with pytest.raises(InputError, match=f"{name}: the video (cannot be read|is missing)"):
            list(VideoReader(tmp_path / name).iter_frames())


def get_sampled_frame_indices(dataset):
    return [int(name[-10:-4]) for name in dataset.file_names.tolist()]


def test_samples_one_static_frame_and_more_with_small_moving_object(tmp_path):
    frames = [SCENES[0].copy() for _ in range(100)] + SCENES[1:6]
    for step, frame in enumerate(frames[60:100]):
        frame[20:24, 2 * step : 2 * step + 4] = 255
    dataset = load_dataset(write_video(tmp_path / "gate.mp4", frames), "unlabelled")
    assert get_sampled_frame_indices(dataset) == [0, 60, 73, 86, 99, 100, 101, 102, 103, 104]
    assert dataset.file_names[1] == "gate.mp4/gate-000060.jpg"
    assert compute_mean_absolute_error(read_image(dataset.get_image_path(-1)), SCENES[5]) < 5


@pytest.mark.parametrize(
    ("max_frames", "expected_indices"), [(4, [0, 10, 20, 30]), (8, list(range(0, 40, 5)))]
)
def test_sampled_frames_span_entire_video(tmp_path, monkeypatch, max_frames, expected_indices):
    monkeypatch.setattr(frame_sampling, "MAX_FRAMES_PER_VIDEO", max_frames)
    path = write_video(tmp_path / "a.avi", SCENES, codec="mjpeg", pix_fmt="yuvj420p")
    frame_indices = get_sampled_frame_indices(load_dataset(path, "unlabelled"))
    assert frame_indices == pytest.approx(expected_indices, abs=2)


def test_directory_loads_images_and_video_frames(tmp_path, captured_log):
    write_video(tmp_path / "north/a.mp4", SCENES[:3])
    write_video(tmp_path / "south/a.MOV", SCENES[3:5])
    PIL.Image.fromarray(SCENES[9]).save(tmp_path / "photo.png")
    dataset = load_dataset(tmp_path, "unlabelled")
    assert dataset.videos.tolist() == ["", *["north/a.mp4"] * 3, *["south/a.MOV"] * 2]
    for index, scene_index in enumerate([9, 0, 1, 2, 3, 4]):
        assert (
            compute_mean_absolute_error(
                read_image(dataset.get_image_path(index)), SCENES[scene_index]
            )
            < 5
        )

    (tmp_path / "broken.mp4").write_text("not a video")
    with pytest.raises(InputError, match=r"broken\.mp4.*--skip-bad"):
        load_dataset(tmp_path, "unlabelled")
    assert len(load_dataset(tmp_path, "unlabelled", ReadOptions(skip_bad=True))) == 6
    assert "broken.mp4" in captured_log.text


def test_sampled_frames_are_cached_until_video_changes(tmp_path, monkeypatch, captured_log):
    truncate_file(path := write_video(tmp_path / "a.mkv", SCENES), 0.5)
    dataset = load_dataset(path, "unlabelled")
    fingerprint = compute_dataset_fingerprint(dataset)
    with monkeypatch.context() as patch:
        patch.delattr(av, "open")
        assert compute_dataset_fingerprint(load_dataset(path, "unlabelled")) == fingerprint
    assert captured_log.text.count("cut short") == 2
    dataset.get_image_path(1).unlink()
    assert compute_dataset_fingerprint(load_dataset(path, "unlabelled")) == fingerprint
    shutil.rmtree(dataset.root)
    assert compute_dataset_fingerprint(load_dataset(path, "unlabelled")) == fingerprint
    assert len(load_dataset(write_video(path, SCENES[:2]), "unlabelled")) == 2


def test_rejects_video_as_labelled_source(tmp_path):
    for source in (write_video(tmp_path / "a.mp4", PANNING_FRAMES[:2]), tmp_path):
        with pytest.raises(InputError, match=r"a\.mp4 is a video.*--unlabelled"):
            load_dataset(source, "train")
