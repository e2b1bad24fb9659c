"""The output directory of `predict`, with its visualizations. No file is ever overwritten."""

import os
from collections import deque
from collections.abc import Callable, Generator, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from itertools import chain, count
from math import prod
from pathlib import Path

from divalign_cli.datasets.names import normalize_name
from divalign_cli.engine.inference.input_files import InputFile
from divalign_cli.media.frame_sources import MAX_CHUNK_BYTES, MAX_CHUNK_FRAMES
from divalign_cli.media.video import FrameReader
from divalign_cli.media.video_writer import open_video_writer
from divalign_cli.reports.drawing import draw_boxes, draw_masks, save_image
from divalign_cli.runtime.output_journal import OutputJournal
from divalign_cli.structures import Detections, FrameResult, Image

DETECTIONS_FILE_NAME = "detections.json"
VISUALIZATION_DIRECTORY_NAME = "drawn"
SKIPPED_FILE_NAME = "skipped.txt"
_MAX_JPEG_SIDE = 65500
_MAX_FILE_NAME_BYTES = 255


class VisualizationWriter:
    """Writes images and videos with their detections drawn.

    The output mirrors the directory layout of `sources` below their common parent.
    """

    def __init__(
        self,
        output_directory: Path,
        sources: Sequence[InputFile],
        classes: Sequence[str],
        journal: OutputJournal,
    ) -> None:
        self._journal = journal
        self.output_directory, self.classes = output_directory, classes
        parent_directories = {_to_absolute_without_drive(source.path).parent for source in sources}
        self._input_root = Path(os.path.commonpath(list(parent_directories)))
        relative_parents = [parent.relative_to(self._input_root) for parent in parent_directories]
        # Names are normalized, since A.jpg and a.jpg collide on case-insensitive file systems.
        self._reserved_names = {
            normalize_name(str(path))
            for parent_path in relative_parents
            for path in (parent_path, *parent_path.parents)
        }
        self._is_directory_created = False

    def add_image(
        self, source: InputFile, image: Image, detections: Detections
    ) -> Callable[[], object]:
        """Reserve an output path, and return a callable that saves `image` from any thread."""
        path = self._reserve_output_path(
            source, ".jpg" if max(image.shape) <= _MAX_JPEG_SIDE else ".png"
        )

        def write_image() -> None:
            with self._journal.write_file(path) as temporary_path:
                save_image(self._draw_detections(image, detections), temporary_path)

        return write_image

    def add_video(
        self,
        source: InputFile,
        video: FrameReader,
        frame_results: Iterator[FrameResult],
        error_messages: list[str],
    ) -> Generator[FrameResult]:
        """Yield all of `frame_results`, while a background thread draws and encodes them.

        The thread lags by at most one chunk. If the file cannot be written, the error is appended
        to `error_messages`.
        """

        def draw_and_write_frame(result: FrameResult) -> None:
            write_frame(result.time, self._draw_detections(result.image, result.detections))

        pending_writes: deque[Future[None]] = deque()
        max_pending_frames = min(MAX_CHUNK_FRAMES, MAX_CHUNK_BYTES // (3 * prod(video.size_hw)))
        try:
            with (
                self._journal.write_file(self._reserve_output_path(source, ".mp4")) as path,
                open_video_writer(path, video) as write_frame,
                ThreadPoolExecutor(1) as executor,
            ):
                for result in frame_results:
                    yield result
                    pending_writes.append(executor.submit(draw_and_write_frame, result))
                    if len(pending_writes) > max(max_pending_frames, 1):
                        pending_writes.popleft().result()
                for pending_write in pending_writes:
                    pending_write.result()
        except OSError as error:
            error_messages.append(str(error))
            yield from frame_results

    def _draw_detections(self, image: Image, detections: Detections) -> Image:
        if detections.segmentations is not None:
            image = draw_masks(image, detections.iter_masks(), detections.labels)
        return draw_boxes(
            image, detections.boxes_xyxy, detections.labels, self.classes, detections.scores
        )

    def _reserve_output_path(self, source: InputFile, suffix: str) -> Path:
        """Return a unique output path for `source`, creating the output directory on first use."""
        if not self._is_directory_created:
            self._journal.mark_generated_directory(self.output_directory)
            self._is_directory_created = True
        relative_path = _to_absolute_without_drive(source.path).relative_to(self._input_root)
        suffixes = chain([suffix], (f"-{number}{suffix}" for number in count(2)))
        candidate_names = (
            str(relative_path.with_name(_truncate_file_name(relative_path.stem, numbered_suffix)))
            for numbered_suffix in suffixes
        )
        name = next(
            name for name in candidate_names if normalize_name(name) not in self._reserved_names
        )
        self._reserved_names.add(normalize_name(name))
        return self.output_directory / name


def _truncate_file_name(stem: str, suffix: str) -> str:
    while len(os.fsencode(stem + suffix)) > _MAX_FILE_NAME_BYTES:
        stem = stem[:-1]
    return stem + suffix


def _to_absolute_without_drive(path: str) -> Path:
    # Unlike `Path.resolve`, `abspath` does not follow symbolic links.
    return Path(os.path.splitdrive(os.path.abspath(path))[1])  # noqa: PTH100
