"""Decode video files. PyAV is imported lazily, because most commands do not need it."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Generator, Iterator
from contextlib import ExitStack, closing, contextmanager, suppress
from functools import partial
from itertools import pairwise
from math import ceil
from pathlib import Path
from typing import TYPE_CHECKING, NamedTuple

import numpy as np

from divalign_cli.errors import InputError
from divalign_cli.media.bit_depth import ValueRange
from divalign_cli.media.raw_image import RawImage
from divalign_cli.media.video_colour import convert_frame_colours
from divalign_cli.structures import Image

if TYPE_CHECKING:
    from av import Packet, VideoFrame
    from av.container import InputContainer
    from av.video.stream import VideoStream

VIDEO_SUFFIXES = frozenset(
    {".mp4", ".m4v", ".mov", ".3gp", ".mkv", ".webm", ".avi", ".wmv", ".asf", ".flv", ".ogv"}
    | {".mpg", ".mpeg", ".ts", ".mts", ".m2ts", ".dav", ".mxf", ".y4m"}
    | {".h264", ".264", ".h265", ".265", ".hevc", ".mjpeg", ".mjpg"}
)
# An allowlist: FFmpeg detects formats by content, and would follow playlists to files and URLs.
_DEMUXERS = (
    "mov,matroska,avi,asf,flv,ogg,mpeg,mpegts,mpegvideo,m4v,dhav,mxf,yuv4mpegpipe,h264,hevc,"
    "mjpeg,mpjpeg,jpeg_pipe"
)
_FORMATS_WITH_DURATION = ("mov", "matroska", "flv")  # for others, FFmpeg estimates the duration
_RAW_FORMATS = ("h264", "hevc", "m4v", "mpegvideo")  # only their codec may state a frame rate
_JPEG_SEQUENCE_FORMATS = ("mjpeg", "mpjpeg", "jpeg_pipe")  # these never state one
DEFAULT_FRAME_RATE = 25  # frames per second, if the file declares none
_MAX_PIXEL_ASPECT_RATIO = 8  # a more extreme ratio is a corrupt header
_MAX_REORDER_DISTANCE = 32  # between a frame's indices in decoding order and in display order
# An intact file may be shorter than its declared duration by the larger of these.
_TOLERANCE_FRAMES, _TOLERANCE_SECONDS = 3, 0.1
# Maps the signs of the display matrix entries a, b, c and d to the equivalent EXIF orientation.
_ORIENTATIONS = {
    (-1, 0, 0, 1): 2,
    (-1, 0, 0, -1): 3,
    (1, 0, 0, -1): 4,
    (0, 1, 1, 0): 5,
    (0, 1, -1, 0): 6,
    (0, -1, -1, 0): 7,
    (0, -1, 1, 0): 8,
}


class Frame(NamedTuple):
    """One decoded video frame."""

    frame_index: int  # zero-based
    timestamp: float  # in seconds from the video's start
    image: Image  # as displayed: upright, with square pixels


class RawFrame(NamedTuple):
    """A frame whose colour conversion is deferred, so that skipping it costs only its decoding."""

    frame_index: int
    timestamp: float
    convert: Callable[[], RawImage]


class FrameReader(ABC):
    """Reads the frames of a file. Each iteration reopens the file and decodes from its start.

    Frames that cannot be decoded are skipped, and `decode_warning` then gives their location.
    """

    frame_rate: float
    is_frame_rate_assumed: bool  # the file has neither timestamps nor a frame rate
    size_hw: tuple[int, int]  # display size of the first frame

    def __init__(self, path: str | Path, value_range: ValueRange) -> None:
        """`value_range` scales sensor values of more than 8 bits, as in `read_image`."""
        self.path, self.value_range = Path(path).expanduser(), value_range
        self.decode_warning = ""

    @abstractmethod
    def estimate_frame_count(self) -> int: ...

    @abstractmethod
    def iter_raw_frames(self) -> Generator[RawFrame]: ...

    @abstractmethod
    def sample_raw_frames(
        self, min_keyframes: int, max_frames: int
    ) -> Iterator[tuple[float, RawFrame]]:
        """Yield up to `max_frames` evenly spaced frames, each with its position from 0 to 1.

        If the video has at least `min_keyframes` keyframes, only keyframes are decoded, so that
        hours of video take seconds.
        """

    def iter_frames(self, stride: int = 1) -> Generator[Frame]:
        """Yield every `stride`-th frame, starting with frame 0."""
        with closing(self.iter_raw_frames()) as frames:
            for raw_frame in frames:
                if not raw_frame.frame_index % stride and (frame := self._to_frame(raw_frame)):
                    yield frame

    def sample_frames_uniformly(
        self, min_keyframes: int, max_frames: int
    ) -> Iterator[tuple[float, Frame]]:
        """Yield the frames of `sample_raw_frames` as 8-bit RGB."""
        for position, raw_frame in self.sample_raw_frames(min_keyframes, max_frames):
            if frame := self._to_frame(raw_frame):
                yield position, frame

    def _read_first_size_hw(self) -> tuple[int, int]:
        with closing(self.iter_frames()) as frames:
            height, width, _ = next(frames).image.shape
        return height, width

    def _to_frame(self, frame: RawFrame) -> Frame | None:
        """Return None for a frame after the first whose colours cannot be converted."""
        try:
            image = frame.convert().to_rgb(self.value_range, self.path)
        except InputError as error:
            if not frame.frame_index:
                raise
            self.decode_warning = (
                self.decode_warning or f"{error} The first skipped frame is {frame.frame_index}."
            )
            return None
        return Frame(frame.frame_index, frame.timestamp, image)


class VideoReader(FrameReader):
    """Reads one video stream of a file."""

    def __init__(
        self, path: str | Path, value_range: ValueRange = (), stream_index: int = 0
    ) -> None:
        """Raises `InputError` unless at least one frame can be read."""
        super().__init__(path, value_range)
        self._stream_index = stream_index
        self._orientation = 0  # unknown until the first frame is decoded
        with self._open() as (container, stream):
            frame_rate = _get_declared_frame_rate(container, stream)
            self.frame_rate = frame_rate or DEFAULT_FRAME_RATE
            self.is_frame_rate_assumed = not frame_rate and container.format.name in (
                _RAW_FORMATS + _JPEG_SEQUENCE_FORMATS
            )
            self._declared_frame_count = stream.frames or round(
                (container.duration or 0) * self.frame_rate / 1e6
            )
            aspect_ratio = float(stream.sample_aspect_ratio or 1)
            is_plausible = 1 / _MAX_PIXEL_ASPECT_RATIO <= aspect_ratio <= _MAX_PIXEL_ASPECT_RATIO
            self._pixel_aspect_ratio = aspect_ratio if is_plausible else 1
        self.size_hw = self._read_first_size_hw()

    def estimate_frame_count(self) -> int:
        """Return the declared frame count, or the number of packets if there is none."""
        return self._declared_frame_count or len(self._read_packet_index().timestamps)

    def iter_raw_frames(self) -> Generator[RawFrame]:
        for frame_index, (timestamp, av_frame) in enumerate(self._decode_frames()):
            yield RawFrame(frame_index, timestamp, partial(self._convert_frame, av_frame))

    def sample_raw_frames(
        self, min_keyframes: int, max_frames: int
    ) -> Iterator[tuple[float, RawFrame]]:
        index = self._read_packet_index()
        packet_count = max(len(index.timestamps), 1)
        keyframes = list(self._get_keyframe_indices_by_packet(index).items())
        next_index = 0
        if len(keyframes) >= min_keyframes:
            selected_keyframes = dict(keyframes[:: ceil(len(keyframes) / max_frames)])
            for frame in self._decode_keyframes(selected_keyframes):
                yield frame.frame_index / packet_count, frame
                next_index = frame.frame_index + 1
            if next_index > max(selected_keyframes.values()):
                return
        stride = ceil(packet_count / max_frames)
        for frame in self.iter_raw_frames():
            if frame.frame_index >= next_index and not frame.frame_index % stride:
                yield frame.frame_index / packet_count, frame

    @contextmanager
    def _open(self) -> Iterator[tuple[InputContainer, VideoStream]]:
        with _open_container(self.path) as container:
            streams = _list_video_streams(container)
            if not streams:
                raise InputError(f"{self.path}: the file has no video of a kind that can be read.")
            if self._stream_index not in range(len(streams)):
                raise InputError(
                    f"{self.path}: there is no video stream {self._stream_index}. "
                    f"The streams are numbered 0 to {len(streams) - 1}."
                )
            yield container, streams[self._stream_index]

    def _decode_frames(self) -> Generator[tuple[float, VideoFrame]]:
        """Yield the timestamp in seconds and the PyAV frame of each decodable frame.

        Frame threading stays disabled, because it hides decoding errors and drops frames.
        """
        import av

        with self._open() as (container, stream):
            tracker, error_position = _TimestampTracker(container, stream, self.frame_rate), ""
            start_seconds = end_seconds = 0.0  # time span of all packets; audio may begin before 0
            try:
                for packet in container.demux():  # includes audio, which may be the longest stream
                    if packet.pts is not None:
                        time_base = float(packet.time_base)
                        start_seconds = min(start_seconds, packet.pts * time_base)
                        end_seconds = max(
                            end_seconds, (packet.pts + (packet.duration or 0)) * time_base
                        )
                    if packet.stream is not stream:
                        continue
                    try:
                        av_frames = stream.decode(packet)
                    except av.FFmpegError:
                        av_frames, error_position = [], error_position or tracker.format_position()
                    if packet.is_corrupt or any(av_frame.is_corrupt for av_frame in av_frames):
                        error_position = error_position or tracker.format_position()
                    yield from ((tracker.advance(av_frame), av_frame) for av_frame in av_frames)
            except av.FFmpegError, OSError:
                error_position = error_position or tracker.format_position()
            declared_duration = _get_declared_duration(container, stream)
        if not tracker.frame_count:
            raise _build_read_error(self.path, "no frame could be decoded")
        if declared_duration - (end_seconds - start_seconds) > max(
            _TOLERANCE_FRAMES / self.frame_rate, _TOLERANCE_SECONDS
        ):
            self.decode_warning = (
                f"{self.path}: the video is cut short. Its declared duration is "
                f"{declared_duration:.2f} s, and reading stopped at {tracker.format_position()}."
            )
        elif error_position:
            self.decode_warning = (
                f"{self.path}: the video is damaged near {error_position}, so later frames may be "
                f"missing or corrupt. Reading stopped at {tracker.format_position()}."
            )

    def _read_packet_index(self) -> _PacketIndex:
        """Demux the file without decoding it."""
        timestamps: list[int | None] = []
        keyframe_indices = []
        with self._open() as (container, stream):
            for packet in _iter_frame_packets(container, stream):
                if packet.is_keyframe:
                    keyframe_indices.append(len(timestamps))
                timestamps.append(None if container.format.name == "avi" else packet.pts)
            is_reordered = stream.codec_context.has_b_frames
        return _PacketIndex(np.array(timestamps, float), keyframe_indices, is_reordered)

    def _get_keyframe_indices_by_packet(self, index: _PacketIndex) -> dict[int, int]:
        """Map each keyframe's packet index to its frame index; {} if that requires decoding."""
        timestamps, keyframe_indices, is_reordered = index
        if np.isnan(timestamps).any():
            is_in_order = not is_reordered and keyframe_indices[:1] == [0]
            return {packet_index: packet_index for packet_index in keyframe_indices if is_in_order}
        with closing(self._decode_frames()) as frames:
            first_pts = next(frames)[1].pts
        if not (matches := np.flatnonzero(timestamps == first_pts)).size:
            return {}
        # A recording that starts within a group of pictures has frames that cannot be decoded.
        dropped_count = int((timestamps[: matches[0] + _MAX_REORDER_DISTANCE] < first_pts).sum())
        frame_indices = {}
        for start, stop in pairwise([*keyframe_indices, len(timestamps)]):
            # In an open group, some frames follow their keyframe but are displayed before it.
            next_timestamps = timestamps[start + 1 : min(stop, start + _MAX_REORDER_DISTANCE)]
            frame_index = start + int((next_timestamps < timestamps[start]).sum()) - dropped_count
            if frame_index >= 0:
                frame_indices[start] = frame_index
        return frame_indices

    def _decode_keyframes(self, frame_indices: dict[int, int]) -> Iterator[RawFrame]:
        """Decode the packets in `frame_indices`, up to the first that is not a complete picture.

        With intra refresh, a packet that is flagged as a keyframe only starts a gradual recovery.
        """
        import av

        with self._open() as (container, stream):
            decoder, start_pts = stream.codec_context, stream.start_time or 0
            for packet_index, packet in enumerate(_iter_frame_packets(container, stream)):
                if (frame_index := frame_indices.get(packet_index)) is None:
                    continue
                timestamp = frame_index / self.frame_rate
                if packet.pts is not None:
                    timestamp = max(float((packet.pts - start_pts) * packet.time_base), 0)
                try:
                    av_frames = [*decoder.decode(packet), *decoder.decode(None)]
                except av.FFmpegError:
                    return
                if not av_frames or av_frames[0].pict_type != av.video.frame.PictureType.I:
                    return
                yield RawFrame(frame_index, timestamp, partial(self._convert_frame, av_frames[0]))
                decoder.flush_buffers()

    def _convert_frame(self, av_frame: VideoFrame) -> RawImage:
        import av

        self._orientation = self._orientation or _get_display_orientation(av_frame)
        try:
            values, alpha, _, default_range = convert_frame_colours(av_frame)
        except (av.FFmpegError, OSError, ValueError) as error:
            raise InputError(
                f"{self.path}: the video cannot be converted to RGB "
                f"({getattr(error, 'strerror', error)}). Export it as H.264 with BT.709 colours."
            ) from None
        if (width := max(round(av_frame.width * self._pixel_aspect_ratio), 1)) != av_frame.width:
            import cv2

            values = cv2.resize(values, (width, av_frame.height))
            alpha = None if alpha is None else cv2.resize(alpha, (width, av_frame.height))
        return RawImage(values, alpha, self._orientation, default_range)


class _PacketIndex(NamedTuple):
    """The packets of a stream, one per frame, in decoding order."""

    timestamps: np.ndarray  # presentation timestamps; NaN where the container stores none
    keyframe_indices: list[int]
    is_reordered: bool  # the display order may differ


def count_video_streams(path: str | Path) -> int:
    """Return the number of video streams, or 0 if the file cannot be opened as a video."""
    with suppress(InputError), _open_container(Path(path).expanduser()) as container:
        return len(_list_video_streams(container))
    return 0


@contextmanager
def _open_container(path: Path) -> Iterator[InputContainer]:
    import av

    with ExitStack() as stack:
        try:
            # Pass a file object, because FFmpeg parses a name like "12:30.mp4" as a URL.
            file = stack.enter_context(path.open("rb"))
            options = {"format_whitelist": _DEMUXERS}
            container = stack.enter_context(av.open(file, "r", container_options=options))
        except FileNotFoundError:
            raise InputError(f"{path}: the video is missing.") from None
        except (av.FFmpegError, OSError, UnicodeError) as error:
            raise _build_read_error(path, getattr(error, "strerror", error)) from None
        yield container


def _list_video_streams(container: InputContainer) -> list[VideoStream]:
    """Return the decodable video streams, without cover art and thumbnails."""
    from av.stream import Disposition

    thumbnail_flags = Disposition.attached_pic | Disposition.timed_thumbnails
    streams = [
        stream
        for stream in container.streams.video
        if stream.codec_context and not stream.disposition & thumbnail_flags
    ]
    return [stream for stream in streams if stream.frames != 1] or streams


def _get_declared_frame_rate(container: InputContainer, stream: VideoStream) -> float:
    """Return the frames per second that the file states, or 0. FFmpeg reports 25 in that case."""
    if container.format.name in _JPEG_SEQUENCE_FORMATS:
        return 0
    if container.format.name in _RAW_FORMATS:
        return float(stream.codec_context.framerate or 0)
    return float(stream.guessed_rate or stream.average_rate or 0)


def _build_read_error(path: Path, cause: object) -> InputError:
    return InputError(
        f"{path}: the video cannot be read ({cause}). If its recording or copying was "
        "interrupted, it may lack its index: copy it again, or repair it."
    )


class _TimestampTracker:
    """Assigns each frame a monotonically increasing timestamp, in seconds from the start."""

    def __init__(self, container: InputContainer, stream: VideoStream, frame_rate: float) -> None:
        self.frame_count, self._timestamp, self._frame_period = 0, 0.0, 1 / frame_rate
        self._time_base = float(stream.time_base or 0)
        self._uses_dts = container.format.name == "avi"  # AVI stores no presentation timestamps
        start_pts = None if self._uses_dts else stream.start_time
        self._origin = None if start_pts is None else start_pts * self._time_base

    def advance(self, av_frame: VideoFrame) -> float:
        timestamp = self._timestamp + self._frame_period if self.frame_count else 0.0
        if (raw_timestamp := av_frame.dts if self._uses_dts else av_frame.pts) is not None:
            seconds = raw_timestamp * self._time_base
            if self._origin is None or (
                self.frame_count and seconds - self._origin <= self._timestamp
            ):
                self._origin = seconds - timestamp  # rebase, as for concatenated recordings
            timestamp = max(seconds - self._origin, 0.0)
        self.frame_count, self._timestamp = self.frame_count + 1, timestamp
        return round(timestamp, 6)

    def format_position(self) -> str:
        return f"frame {max(self.frame_count - 1, 0)} ({self._timestamp:.2f} s)"


def _iter_frame_packets(container: InputContainer, stream: VideoStream) -> Iterator[Packet]:
    """Yield one packet per displayed frame, stopping at the first demuxing error."""
    import av

    with suppress(av.FFmpegError):
        yield from (
            packet for packet in container.demux(stream) if packet.size and not packet.is_discard
        )


def _get_declared_duration(container: InputContainer, stream: VideoStream) -> float:
    """Return the duration in seconds that the container declares, or 0 if it declares none."""
    if container.format.name == "avi":
        return float(stream.frames * (stream.time_base or 0))
    has_duration = container.format.name.startswith(_FORMATS_WITH_DURATION)
    return (container.duration or 0) / 1e6 if has_duration else 0.0


def _get_display_orientation(av_frame: VideoFrame) -> int:
    """Return the EXIF orientation that is equivalent to the frame's display matrix.

    Phones store frames in sensor orientation, and record the rotation in this matrix.
    """
    if (matrix := av_frame.side_data.get("DISPLAYMATRIX")) is None:
        return 1
    linear_part = np.frombuffer(bytes(matrix), np.int32)[[0, 1, 3, 4]].astype(float)
    return _ORIENTATIONS.get(
        tuple((linear_part / max(np.abs(linear_part).max(), 1)).round().tolist()), 1
    )
