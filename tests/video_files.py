"""Write, corrupt and compare small video files."""

import struct
from fractions import Fraction
from pathlib import Path

import av
import cv2
import numpy as np

FASTSTART_OPTIONS = {"movflags": "faststart"}


def write_video(
    path,
    images,
    times=None,
    codec="libx264",
    options=None,
    audio_seconds=0,
    x264_params="",
    **encoding,
):
    """Encode `images` at the timestamps `times` in milliseconds, or at 25 frames per second.

    `options` are container options, and `encoding` sets attributes of the codec context.
    """
    path = Path(path).absolute()
    path.parent.mkdir(parents=True, exist_ok=True)
    with av.open(f"file:{path}", "w", container_options=options or {}) as container:
        encoder_options = {"crf": "12", "x264-params": x264_params} if codec == "libx264" else {}
        stream = container.add_stream(codec, 25, encoder_options)
        audio_stream = audio_seconds and container.add_stream("aac", 8000)
        height, width, _ = images[0].shape
        codec_defaults = {"height": height, "width": width, "pix_fmt": "yuv420p", "gop_size": 10}
        codec_defaults |= {"time_base": Fraction(1, 1000)} if times else {"bit_rate": 2_000_000}
        for name, value in (codec_defaults | encoding).items():
            setattr(stream.codec_context, name, value)
        colorspace = "itu709" if encoding.get("colorspace") == 1 else "itu601"
        for frame_index, image in enumerate(images):
            frame = av.VideoFrame.from_ndarray(np.ascontiguousarray(image), "rgb24")
            frame = frame.reformat(format=stream.codec_context.pix_fmt, dst_colorspace=colorspace)
            frame.pts = times[frame_index] if times else frame_index
            container.mux(stream.encode(frame))
        container.mux(stream.encode())
        if audio_seconds:
            silence = av.AudioFrame.from_ndarray(
                np.zeros((2, 8000 * audio_seconds), np.float32), "fltp"
            )
            silence.sample_rate, silence.pts = 8000, 0
            container.mux(audio_stream.encode(silence) + audio_stream.encode())
    return path


def write_stream_frames(path, streams, pixel_format, codec="ffv1", **encoding):
    """Encode each list of arrays in `streams` as one video stream, without converting samples."""
    with av.open(str(path), "w") as container:
        outputs = [container.add_stream(codec, 10) for _ in streams]
        frames_by_stream = [
            [av.VideoFrame.from_ndarray(array, pixel_format) for array in arrays]
            for arrays in streams
        ]
        for stream, (frame, *_) in zip(outputs, frames_by_stream, strict=True):
            layout = {"width": frame.width, "height": frame.height, "pix_fmt": pixel_format}
            for name, value in (layout | encoding).items():
                setattr(stream.codec_context, name, value)
        for stream, frames in zip(outputs, frames_by_stream, strict=True):
            for frame in frames:
                container.mux(stream.encode(frame))
            container.mux(stream.encode())
    return path


def set_display_matrix(path, a, b, c, d):
    """Overwrite the display matrix in an MP4 file's track header (ISO 14496-12)."""
    content = bytearray(path.read_bytes())
    start = content.index(b"tkhd") + 44
    fixed_point_values = [int(value * 65536) for value in (a, b, 0, c, d, 0, 0, 0)]
    content[start : start + 36] = struct.pack(">9i", *fixed_point_values, 1 << 30)
    path.write_bytes(content)


def truncate_file(path, fraction):
    """Truncate the file to `fraction` of its size."""
    path.write_bytes(path.read_bytes()[: int(fraction * path.stat().st_size)])


def decode_frames_with_opencv(path):
    """Decode all frames as RGB with OpenCV, as an independent reference."""
    capture, frames = cv2.VideoCapture(str(path)), []
    while (result := capture.read())[0]:
        frames.append(result[1][..., ::-1])
    return frames


def compute_mean_absolute_error(first, second):
    return np.abs(np.subtract(first, second, dtype=int)).mean()
