"""Select the reader for a file with several frames: a video, an animation or a TIFF stack."""

from collections.abc import Generator, Iterator
from contextlib import closing, suppress
from functools import partial
from itertools import islice
from math import ceil
from pathlib import Path

from divalign_cli.errors import InputError
from divalign_cli.media.bit_depth import ValueRange
from divalign_cli.media.images import IMAGE_SUFFIXES, count_pages, is_multipage, iter_pages
from divalign_cli.media.raw_image import RawImage
from divalign_cli.media.video import (
    DEFAULT_FRAME_RATE,
    VIDEO_SUFFIXES,
    FrameReader,
    RawFrame,
    VideoReader,
    count_video_streams,
)

_MULTIPAGE_SUFFIXES = (".gif", ".png", ".apng", ".webp", ".avif", ".tif", ".tiff")


def has_multiple_frames(path: str | Path) -> bool:
    """Return whether the file has a video suffix, or is an animation or a TIFF stack."""
    suffix = Path(path).suffix.lower()
    return suffix in VIDEO_SUFFIXES or (suffix in _MULTIPAGE_SUFFIXES and is_multipage(path))


def list_stream_indices(path: str | Path) -> list[int | None]:
    """Return the index of each video stream, or [None] unless the file has several."""
    stream_count = 0 if _has_image_suffix(path) else count_video_streams(path)
    return [*range(stream_count)] if stream_count > 1 else [None]


def open_frame_reader(
    path: str | Path, value_range: ValueRange = (), stream_index: int | None = None
) -> FrameReader:
    """Open the first stream, or `stream_index`. Raises `InputError` if no frame can be read."""
    if _has_image_suffix(path):
        return MultipageImageReader(path, value_range)
    return VideoReader(path, value_range, stream_index or 0)


class MultipageImageReader(FrameReader):
    """Reads the frames of an animation or the pages of a TIFF stack."""

    def __init__(self, path: str | Path, value_range: ValueRange = ()) -> None:
        super().__init__(path, value_range)
        with closing(iter_pages(self.path)) as pages:
            _, duration = next(pages)
        self.frame_rate = 1 / duration if duration else DEFAULT_FRAME_RATE
        self.is_frame_rate_assumed = not duration
        self.size_hw = self._read_first_size_hw()

    def estimate_frame_count(self) -> int:
        with suppress(InputError):  # `iter_raw_frames` reports a damaged file
            return count_pages(self.path)
        return 1

    def iter_raw_frames(self) -> Generator[RawFrame]:
        frame_index, timestamp = 0, 0.0
        try:
            for image, duration in iter_pages(self.path):
                yield RawFrame(frame_index, round(timestamp, 6), partial(RawImage, *image))
                frame_index += 1
                timestamp += duration or 1 / self.frame_rate
        except InputError as error:
            if not frame_index:
                raise
            self.decode_warning = f"{error} Reading stopped at frame {frame_index - 1}."

    def sample_raw_frames(
        self, min_keyframes: int, max_frames: int
    ) -> Iterator[tuple[float, RawFrame]]:
        frame_count = self.estimate_frame_count()
        frames = islice(self.iter_raw_frames(), 0, None, ceil(frame_count / max_frames))
        return ((frame.frame_index / frame_count, frame) for frame in frames)


def _has_image_suffix(path: str | Path) -> bool:
    return Path(path).suffix.lower() in IMAGE_SUFFIXES
