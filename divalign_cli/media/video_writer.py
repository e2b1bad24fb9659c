"""Write MP4 files that browsers can play: H.264, 4:2:0 chroma, with the index first (faststart)."""

import errno
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from fractions import Fraction
from pathlib import Path

import numpy as np

from divalign_cli.media.video import FrameReader
from divalign_cli.runtime.files import write_atomically
from divalign_cli.structures import Image

_TICKS_PER_SECOND = 90_000
_ENCODER_OPTIONS = {"preset": "veryfast", "crf": "23"}
_BT709, _LIMITED_RANGE = 1, 1  # FFmpeg's enum values


@contextmanager
def open_video_writer(
    path: Path, source_video: FrameReader
) -> Iterator[Callable[[float, Image], None]]:
    """Yield `write_frame(timestamp, image)`, which encodes a frame at `timestamp` seconds.

    The size and frame rate are those of `source_video`. `path` is created only if the block
    succeeds. Write failures raise `OSError`.
    """
    import av

    height, width = (side + side % 2 for side in source_video.size_hw)
    last_pts, is_writable = -1, True

    def write_frame(timestamp: float, image: Image) -> None:
        nonlocal last_pts, is_writable
        if not is_writable:  # FFmpeg may crash if it receives frames after a failure
            raise OSError(errno.EIO, "a previous frame could not be written", str(path))
        is_writable = False
        padding = [(0, side % 2) for side in image.shape[:2]]  # 4:2:0 needs even sides
        av_frame = av.VideoFrame.from_ndarray(np.pad(image, [*padding, (0, 0)], "edge"), "rgb24")
        av_frame = av_frame.reformat(
            width, height, "yuv420p", dst_colorspace="itu709", dst_color_range="MPEG"
        )
        av_frame.pts = last_pts = max(round(timestamp * _TICKS_PER_SECOND), last_pts + 1)
        container.mux(stream.encode(av_frame))
        is_writable = True

    try:
        with (
            write_atomically(path) as temporary_path,
            # Without "file:", FFmpeg parses the text before a colon as a protocol.
            av.open(
                f"file:{temporary_path}", "w", container_options={"movflags": "faststart"}
            ) as container,
        ):
            frame_rate = Fraction(source_video.frame_rate).limit_denominator(1001)
            stream = container.add_stream("libx264", frame_rate, dict(_ENCODER_OPTIONS))
            encoder = stream.codec_context
            encoder.height, encoder.width, encoder.pix_fmt = height, width, "yuv420p"
            encoder.colorspace = encoder.color_primaries = encoder.color_trc = _BT709
            encoder.color_range = _LIMITED_RANGE
            encoder.time_base = stream.time_base = Fraction(1, _TICKS_PER_SECOND)
            yield write_frame
            container.mux(stream.encode())
    except av.FFmpegError as error:
        raise OSError(errno.EIO, error.strerror, str(path)) from error
