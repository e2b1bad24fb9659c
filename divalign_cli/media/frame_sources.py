"""The one source of frames for inference: image files, decoded arrays and videos.

A source yields its frames once, in chunks of bounded size, and decodes the next chunk in
background threads while the caller works on the current one.
"""

import logging
from collections.abc import Callable, Generator, Iterable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import closing, suppress
from functools import cached_property
from pathlib import Path
from typing import Protocol

import numpy as np

from divalign_cli.errors import InputError
from divalign_cli.media.bit_depth import ValueRange
from divalign_cli.media.frame_readers import list_stream_indices, open_frame_reader
from divalign_cli.media.images import read_image, read_stored_size_hw
from divalign_cli.media.video import Frame
from divalign_cli.runtime.cores import get_usable_core_count
from divalign_cli.structures import Image

MAX_CHUNK_BYTES = 96 << 20  # decoded size; a larger image forms a chunk by itself
MAX_CHUNK_FRAMES = 32  # video frames have one size, so they fill batches sooner
_MAX_CHUNK_IMAGES = 64
_MIN_CHUNK_FRAMES = 4
_MAX_DECODER_THREADS = 8
_log = logging.getLogger(__name__)


class FrameSource(Protocol):
    """The frames of one dataset or video."""

    @property
    def name(self) -> str:
        """The description of the source in log messages."""

    @property
    def frame_count(self) -> int:
        """The number of frames, which is an estimate for a video."""

    @property
    def sizes_hw(self) -> np.ndarray:
        """(I, 2) frame sizes, known before decoding. A video has one row for all its frames."""

    def iter_chunks(self) -> Generator[list[Frame]]:
        """Yield the frames in order. Closing the generator stops the decoder threads."""

    def sample_images(self, rows: np.ndarray, max_count: int) -> list[Image]:
        """Return a reproducible sample of the frames that these `rows` of `sizes_hw` describe.

        The order is shuffled, because the scale search uses only a prefix at large scales.
        """


class ArraySource:
    """Images that are already decoded."""

    def __init__(self, images: Sequence[Image], name: str = "the images") -> None:
        self.name, self.frame_count, self._images = name, len(images), images
        self.sizes_hw = np.array([image.shape[:2] for image in images], np.int64).reshape(-1, 2)

    def iter_chunks(self) -> Generator[list[Frame]]:
        yield [Frame(index, 0.0, image) for index, image in enumerate(self._images)]

    def sample_images(self, rows: np.ndarray, max_count: int) -> list[Image]:
        return [self._images[row] for row in _sample_rows(rows, max_count)]


class ImageFileSource:
    """Image files. A frame's `frame_index` is the index of its path."""

    def __init__(
        self,
        paths: Sequence[str],
        value_range: ValueRange,
        name: str,
        *,
        on_error: Callable[[InputError], None] | None = None,
        transform: Callable[[Image, int], Image] | None = None,
        shard: slice = slice(None),
    ) -> None:
        """
        `on_error` receives the error of each unreadable file, which is then skipped; without it,
        the error is raised. `transform(image, index)` runs in the decoder threads. `shard` selects
        whole chunks, so that the number of processes does not change the batches.
        """
        self.name, self.frame_count = name, len(paths)
        self._paths, self._value_range = paths, value_range
        self._on_error, self._transform, self._shard = on_error, transform, shard

    @cached_property
    def sizes_hw(self) -> np.ndarray:
        """From the file headers, ignoring EXIF orientation; 0 for an unreadable file."""
        return np.array(list(map(_read_size_hw, self._paths)), np.int64).reshape(-1, 2)

    def iter_chunks(self) -> Generator[list[Frame]]:
        byte_counts = (3 * self.sizes_hw.prod(axis=1)).tolist()
        groups = _iter_groups(range(self.frame_count), byte_counts.__getitem__, _MAX_CHUNK_IMAGES)
        executor = ThreadPoolExecutor(min(get_usable_core_count(), _MAX_DECODER_THREADS))
        pending: dict[int, Future[Image]] = {}
        try:
            for group in [*list(groups)[self._shard], []]:
                current = pending
                pending = {index: executor.submit(self._read_image, index) for index in group}
                if current:
                    yield self._collect_frames(current)
        finally:
            executor.shutdown(cancel_futures=True)

    def sample_images(self, rows: np.ndarray, max_count: int) -> list[Image]:
        images = []
        for row in _sample_rows(rows, max_count):
            with suppress(InputError):  # `iter_chunks` reports it
                images.append(self._read_image(row))
        return images

    def _read_image(self, index: int) -> Image:
        image = read_image(self._paths[index], self._value_range)
        return self._transform(image, index) if self._transform else image

    def _collect_frames(self, futures: dict[int, Future[Image]]) -> list[Frame]:
        frames = []
        for index, future in futures.items():
            if self._on_error and isinstance(error := future.exception(), InputError):
                self._on_error(error)
            else:
                frames.append(Frame(index, 0.0, future.result()))
        return frames


class VideoSource:
    """Frames 0, `frame_stride`, 2 * `frame_stride` and so on of a video file."""

    def __init__(
        self,
        path: str | Path,
        frame_stride: int = 1,
        value_range: ValueRange = (),
        stream_index: int | None = None,
    ) -> None:
        """Raises `InputError` unless at least one frame can be decoded."""
        check_frame_stride(frame_stride)
        self.reader = open_frame_reader(path, value_range, stream_index)
        self.frame_stride = frame_stride
        self.name, self.sizes_hw = str(path), np.array([self.reader.size_hw])
        if stream_index is None and (stream_count := len(list_stream_indices(path))) > 1:
            _log.warning(
                f"{path} has {stream_count} video streams. Reading stream 0; pass stream_index to "
                "select one."
            )
        if self.reader.is_frame_rate_assumed:
            _log.warning(
                f'{path} has neither timestamps nor a frame rate, so each "time" assumes '
                f'{self.reader.frame_rate:g} frames per second. Divide "frame" by the true rate.'
            )

    @cached_property
    def frame_count(self) -> int:
        return self.reader.estimate_frame_count()

    def iter_chunks(self) -> Generator[list[Frame]]:
        # Skipped frames are decoded too, so they count towards the latency of a chunk.
        max_frames = max(MAX_CHUNK_FRAMES // self.frame_stride, _MIN_CHUNK_FRAMES)
        with (
            closing(self.reader.iter_frames(self.frame_stride)) as frames,
            ThreadPoolExecutor(1) as executor,
        ):
            chunks = _iter_groups(frames, lambda frame: frame.image.nbytes, max_frames)
            next_chunk: Future[list[Frame]] = executor.submit(next, chunks, [])
            while chunk := next_chunk.result():
                next_chunk = executor.submit(next, chunks, [])
                yield chunk

    def sample_images(self, rows: np.ndarray, max_count: int) -> list[Image]:
        samples = self.reader.sample_frames_uniformly((max_count + 1) // 2, max_count)
        images = [frame.image for _, frame in samples]
        return [images[index] for index in _sample_rows(np.arange(len(images)), max_count)]


def check_frame_stride(frame_stride: int) -> None:
    if not isinstance(frame_stride, int) or frame_stride < 1:
        raise InputError(f"--every must be a whole number of frames, from 1, not {frame_stride}.")


def _sample_rows(rows: np.ndarray, max_count: int) -> list[int]:
    """Sample with a fixed seed: a regular stride could alias with a camera's day and night."""
    return np.random.default_rng(0).permutation(rows)[:max_count].tolist()


def _iter_groups[Item](
    items: Iterable[Item], get_byte_count: Callable[[Item], int], max_items: int
) -> Iterator[list[Item]]:
    """Group consecutive `items` into lists of at most `max_items` and `MAX_CHUNK_BYTES`."""
    group: list[Item] = []
    group_bytes = 0
    for item in items:
        item_bytes = get_byte_count(item)
        if group and (group_bytes + item_bytes > MAX_CHUNK_BYTES or len(group) == max_items):
            yield group
            group, group_bytes = [], 0
        group.append(item)
        group_bytes += item_bytes
    yield group


def _read_size_hw(path: str) -> tuple[int, int]:
    with suppress(InputError):
        return read_stored_size_hw(path)
    return 0, 0
