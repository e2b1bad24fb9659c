"""Videos in `predict`, as a stream in Python, and as unlabelled images."""

import json
import re
import shutil
import threading
import weakref
from importlib import import_module
from pathlib import Path

import av
import numpy as np
import pytest
from tiny import make_tiny_cli_options
from video_files import (
    FASTSTART_OPTIONS,
    compute_mean_absolute_error,
    decode_frames_with_opencv,
    set_display_matrix,
    truncate_file,
    write_video,
)

from divalign_cli import InputError, load, predict, read_image
from divalign_cli.datasets import load_dataset
from divalign_cli.media import frame_sources
from divalign_cli.media.video import VideoReader
from divalign_cli.reports.drawing import draw_boxes


@pytest.fixture(scope="module")
def frames(squares):
    return [read_image(squares["val"].with_name(f"{index}.png")) for index in range(24)]


def group_by_frame(records):
    grouped = {}
    for record in records:
        grouped.setdefault(record.get("frame"), []).append(record)
    return grouped


def test_rotated_variable_rate_video_matches_upright_frames(cli, run, frames):
    timestamps_ms = [0, 33, 67, 400, 410, 2000]
    path = write_video("phone.MOV", [np.rot90(frame) for frame in frames[:6]], timestamps_ms)
    set_display_matrix(path, 0, 1, -1, 0)
    records = group_by_frame(cli("predict", "phone.MOV", "--out", "o", "--json").json)
    model, upright_frames = load(run), decode_frames_with_opencv(path)
    expected_detections, drawn_frames = (
        model.predict(upright_frames),
        decode_frames_with_opencv("o/drawn/phone.mp4"),
    )
    assert (len(records), len(drawn_frames), drawn_frames[0].shape) == (6, 6, (64, 96, 3))
    for result, expected in zip(model.stream(path), expected_detections, strict=True):
        frame_records = records[result.frame]
        identifiers = {
            (record["file_name"], record["image_id"], record["time"]) for record in frame_records
        }
        assert identifiers == {("phone.MOV", result.frame + 1, timestamps_ms[result.frame] / 1000)}
        assert [record["score"] for record in frame_records] == result.detections.scores.tolist()
        assert np.allclose(result.detections.boxes_xyxy, expected.boxes_xyxy, atol=1)
        expected_frame = draw_boxes(
            result.image, expected.boxes_xyxy, expected.labels, model.classes, expected.scores
        )
        error = compute_mean_absolute_error(drawn_frames[result.frame], expected_frame)
        assert error < 0.8 * compute_mean_absolute_error(drawn_frames[result.frame], result.image)
    assert [
        round(1000 * frame.timestamp) for frame in VideoReader("o/drawn/phone.mp4").iter_frames()
    ] == timestamps_ms


def test_browser_plays_output_video_with_correct_colours(run, tmp_path, browser):
    colour = (30, 160, 220)
    odd_sized_frames = [np.full((65, 97, 3), colour, np.uint8)] * 10
    path = write_video(tmp_path / "a:b.mkv", odd_sized_frames, pix_fmt="yuv444p10le")
    predict(path, run, out=tmp_path / "12:30", threshold=1)
    content = (tmp_path / "12:30/drawn/a:b.mp4").read_bytes()
    assert content.index(b"moov") < content.index(b"mdat")
    playback = browser.new_page().evaluate(
        """async bytes => {
            const video = document.createElement("video");
            video.muted = true;
            video.src = URL.createObjectURL(new Blob([new Uint8Array(bytes)]));
            const ended = new Promise(resolve => video.onended = resolve);
            await video.play();
            await ended;
            const context = document.createElement("canvas").getContext("2d");
            context.drawImage(video, 0, 0);
            const [r, g, b] = context.getImageData(9, 9, 1, 1).data;
            return [video.videoHeight, video.videoWidth, video.duration, r, g, b];
        }""",
        list(content),
    )
    assert playback[:3] == pytest.approx([66, 98, 0.4], abs=0.01)
    assert playback[3:] == pytest.approx(colour, abs=6)


def test_mixed_directory_preserves_frame_indices_with_stride(cli, run, squares, frames):
    write_video("in/a.avi", frames[:7])
    write_video("in/a.mp4", frames[:4])
    shutil.copy(squares["val"].with_name("0.png"), "in/b.png")
    options = ("--every", 3, "--threshold", 0)
    records = cli("predict", "in", *options, "--out", "in", "--json").json
    frame_keys = [
        (record["image_id"], record["file_name"], record.get("frame"), record.get("time"))
        for record in records
    ]
    assert list(dict.fromkeys(frame_keys)) == [
        (1, "in/b.png", None, None),
        *((2 + frame, "in/a.avi", frame, frame / 25) for frame in (0, 3, 6)),
        *((9 + frame, "in/a.mp4", frame, frame / 25) for frame in (0, 3)),
    ]
    frame_counts = [len(decode_frames_with_opencv(f"in/drawn/{name}.mp4")) for name in ("a", "a-2")]
    assert frame_counts == [3, 2]
    assert "in 1 image and 5 frames" in cli("predict", "in", *options).stdout
    assert cli("predict", "in", "--every", 0).exit_code == 2


def test_exports_frames_as_labelled_dataset(cli, run, frames):
    options = ("--every", 2, "--labels", "yolo", "--out", "o", "--json")
    records = cli("predict", write_video("gate.mp4", frames[:3]), *options).json
    dataset = load_dataset("o/labels", "train")
    assert [Path(name).name for name in dataset.file_names] == [
        "gate-000000.jpg",
        "gate-000002.jpg",
    ]
    assert len(dataset.labels) == len(records)
    assert compute_mean_absolute_error(read_image(dataset.get_image_path(1)), frames[2]) < 8


def test_keeps_results_of_truncated_video_and_skips_unreadable_video(cli, run, frames):
    full_records = cli(
        "predict", write_video("in/a.mp4", frames, options=FASTSTART_OPTIONS), "--json"
    ).json
    truncate_file(Path("in/a.mp4"), 0.6)
    truncate_file(write_video("in/0.mp4", frames), 0.6)
    result = cli("predict", "in", "--out", "o", "--json")
    truncated_records = group_by_frame(result.json)
    boxes, expected_boxes = (
        [record["bbox"] for record in grouped_records[9]]
        for grouped_records in (truncated_records, group_by_frame(full_records))
    )
    np.testing.assert_allclose(boxes, expected_boxes, atol=1e-3)  # rounding varies with batch size
    assert 10 < len(decode_frames_with_opencv("o/drawn/a.mp4")) == max(truncated_records) + 1 < 20
    unreadable_reason, truncation_reason = Path("o/skipped.txt").read_text().splitlines()
    assert "0.mp4: the video cannot be read" in unreadable_reason
    assert f"stopped at frame {max(truncated_records)} " in truncation_reason
    assert truncation_reason in " ".join(result.stderr.split())
    assert cli("predict", "in/0.mp4", "--out", "none").exit_code == 2
    assert not list(Path().glob("none/*"))


def test_video_write_error_preserves_results(cli, run, frames, monkeypatch):
    open_container = av.open

    def open_on_full_disk(file, mode, **options):
        return (
            open_container("/dev/full", mode, "mp4")
            if mode == "w"
            else open_container(file, mode, **options)
        )

    if not Path("/dev/full").exists():
        pytest.skip("needs /dev/full")
    write_video("a.mp4", frames)
    monkeypatch.setattr(av, "open", open_on_full_disk)
    result = cli("predict", "a.mp4", "--out", "o", "--threshold", 0)
    assert (result.exit_code, "could not be written" in result.stderr) == (1, True)
    assert len(group_by_frame(json.loads(Path("o/detections.json").read_text()))) == 24
    assert not list(Path("o/drawn").glob("*.mp4"))


def test_decoded_frame_count_is_bounded(run, frames, tmp_path, monkeypatch):
    frame_references, live_counts, iter_frames = [], [], VideoReader.iter_frames

    def iter_tracked_frames(*arguments):
        for frame in iter_frames(*arguments):
            frame_references.append(weakref.ref(frame.image))
            live_counts.append(sum(reference() is not None for reference in frame_references))
            yield frame

    monkeypatch.setattr(VideoReader, "iter_frames", iter_tracked_frames)
    for module in (frame_sources, import_module("divalign_cli.api.predict")):
        monkeypatch.setattr(module, "MAX_CHUNK_BYTES", 3 * frames[0].nbytes)
    path = write_video(tmp_path / "long.mp4", frames * 3)
    assert predict(path, run, out=tmp_path / "o", scale="fit").frames == 72
    assert max(live_counts) <= 4 * 3

    frame_references.clear()
    thread_count, stream = threading.active_count(), load(run).stream(path, scale="fit")
    assert next(stream).frame == 0
    stream.close()
    assert (len(frame_references) < 10, threading.active_count()) == (True, thread_count)


def test_auto_scale_samples_entire_video(cli, run, frames):
    wide_frame = np.vstack([np.hstack(frames[start : start + 2]) for start in (0, 2)])
    empty_frames = [np.full_like(wide_frame, 125)] * 40
    write_video("late.mp4", [*empty_frames[:30], *[wide_frame] * 10])
    command = ("predict", "late.mp4", "--every", 35, "--no-draw", "--json", "--scale")
    auto_result = cli(*command, "auto")
    (scale,) = re.findall(r"chose --scale ([\d.]+)", auto_result.stderr)
    assert 0.7 <= float(scale) <= 1.5
    assert auto_result.json == cli(*command, scale).json != cli(*command, "fit").json
    assert (
        "--scale fit"
        in cli("predict", write_video("none.mp4", empty_frames[:2]), "--scale=auto").stderr
    )


def test_invalid_stream_arguments_raise_before_iteration(run, frames, tmp_path):
    model, path = load(run), write_video(tmp_path / "a.mp4", frames[:1])
    for call, message in [
        (lambda: model.predict([path]), "stream"),
        (lambda: model.predict(path), "stream"),
        (lambda: model.stream(tmp_path / "b.mp4"), "missing"),
        (lambda: model.stream(path, every=0.5), "whole number"),
        (lambda: model.stream(frames), "path of a video"),
    ]:
        with pytest.raises(InputError, match=message):
            call()


def test_trains_with_video_as_unlabelled_data(cli, squares, frames):
    data = ["--train", squares["train"], "--val", squares["dusk"]]
    data += ["--unlabelled", write_video("gate.mp4", frames[:5])]
    result = cli("train", *make_tiny_cli_options(), "--method", "self-train", *data)
    assert (result.exit_code, "sampled 5 frames of 1 video" in result.stderr) == (0, True)
