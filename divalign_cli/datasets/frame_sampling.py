"""Sample diverse frames from videos and cache them as image files, to load videos as datasets."""

import hashlib
import logging
import os
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass
from math import ceil
from pathlib import Path

import msgspec
import numpy as np

from divalign_cli.datasets.file_tree import FileTree, get_stem
from divalign_cli.datasets.image_info import get_file_signature
from divalign_cli.datasets.names import format_count
from divalign_cli.errors import InputError
from divalign_cli.media.bit_depth import ValueRange, compute_intensity_range
from divalign_cli.media.frame_readers import list_stream_indices, open_frame_reader
from divalign_cli.media.raw_image import RawImage
from divalign_cli.media.tiff import write_tiff
from divalign_cli.media.video import FrameReader
from divalign_cli.runtime.files import (
    create_private_directory,
    get_cache_directory,
    read_json,
    write_atomically,
)
from divalign_cli.runtime.progress import track_progress

_log = logging.getLogger(__name__)

MAX_FRAMES_PER_VIDEO, MAX_FRAMES_PER_SOURCE = 300, 2000
_CANDIDATES_PER_FRAME = 4  # frames decoded for each frame that may be selected
_THUMBNAIL_SIZE = 64
_PIXEL_CHANGE_THRESHOLD = 10  # grey levels; a thumbnail pixel that differs by more has changed
_SCENE_CHANGE_FRACTION = 0.2  # changed-pixel fraction that bypasses the minimum interval
_MIN_INTERVAL_SECONDS = 0.5  # between selected frames with a smaller changed fraction
_JPEG_QUALITY = 95
_MAX_STEM_LENGTH = 50  # characters, of up to 4 bytes each
_CACHE_VERSION = 2


@dataclass(frozen=True)
class FrameSample:
    """The cached frames that were sampled from a list of videos."""

    directory: Path
    frames: list[tuple[str, str]]  # per frame: the video's name, and the file's path in `directory`


class _CacheEntry(msgspec.Struct):
    """One video's frame file names and its decoding warning."""

    names: list[str]
    problem: str
    video_signature: str = ""


def sample_frames(tree: FileTree, video_paths: Sequence[str], *, skip_bad: bool) -> FrameSample:
    """Sample frames from `video_paths`, reusing the cached frames of each unchanged video."""
    cache_root = get_cache_directory().resolve() / f"frames-{_CACHE_VERSION}"
    sample = FrameSample(cache_root / hashlib.sha256(os.fsencode(tree.root)).hexdigest()[:16], [])
    create_private_directory(cache_root)
    sample.directory.mkdir(exist_ok=True)
    max_frames = max(min(MAX_FRAMES_PER_VIDEO, MAX_FRAMES_PER_SOURCE // len(video_paths)), 1)
    # The extracted count changes only when the number of videos doubles, so that adding a video
    # does not invalidate the others. It does not depend on what the cache already holds.
    extracted_count = MAX_FRAMES_PER_VIDEO
    while extracted_count > ceil(extracted_count / 2) >= max_frames:
        extracted_count = ceil(extracted_count / 2)
    with track_progress("Sampling videos", len(video_paths)) as progress:
        for path in video_paths:
            video_name = tree.get_relative_path(path)
            try:
                cache_entry = _load_or_extract_frames(
                    path, sample.directory / video_name, extracted_count
                )
            except InputError as error:
                if not skip_bad:
                    raise InputError(f"{error} Use --skip-bad to exclude such videos.") from None
                cache_entry = _CacheEntry([], f"Left out {error}")
            if cache_entry.problem:
                _log.warning("%s", cache_entry.problem)
            names, selected_count = cache_entry.names, min(len(cache_entry.names), max_frames)
            sample.frames.extend(
                (video_name, str(sample.directory / video_name / names[index]))
                for index in np.linspace(0, len(names) - 1, selected_count).round().astype(int)
            )
            progress.advance()
    frame_count_text = format_count(len(sample.frames), "frame")
    _log.info(
        "%s: sampled %s of %s.",
        tree.source,
        frame_count_text,
        format_count(len(video_paths), "video"),
    )
    return sample


def iter_diverse_frames(video: FrameReader, max_frames: int) -> Iterator[tuple[int, RawImage]]:
    """Yield at most one frame, with its index, from each of `max_frames` equal segments of `video`.

    It is the segment's first candidate that differs from all previously selected frames.
    """
    import cv2

    selected_thumbnails = np.zeros((0, _THUMBNAIL_SIZE**2), np.int16)
    last_segment, last_timestamp = -1, -np.inf
    thumbnail_range: ValueRange = ()
    for relative_position, frame in video.sample_raw_frames(
        max_frames, _CANDIDATES_PER_FRAME * max_frames
    ):
        if (segment := min(int(relative_position * max_frames), max_frames - 1)) == last_segment:
            continue
        image = frame.convert()
        if image.is_high_bit_depth and not thumbnail_range:  # a thermal camera spans few levels
            low, high = compute_intensity_range(image.values)
            thumbnail_range = (low, high + (high - low) / 2) if low < high else ()
        pixels = image.to_rgb(thumbnail_range)
        resized = cv2.resize(pixels, (_THUMBNAIL_SIZE,) * 2, interpolation=cv2.INTER_AREA)
        thumbnail = cv2.cvtColor(resized, cv2.COLOR_RGB2GRAY).ravel()
        changed_fraction = (
            (np.abs(selected_thumbnails - thumbnail) > _PIXEL_CHANGE_THRESHOLD)
            .mean(axis=1)
            .min(initial=1)
        )
        if changed_fraction >= _SCENE_CHANGE_FRACTION or (
            changed_fraction and frame.timestamp - last_timestamp >= _MIN_INTERVAL_SECONDS
        ):
            selected_thumbnails, last_segment, last_timestamp = (
                np.vstack([selected_thumbnails, thumbnail]),
                segment,
                frame.timestamp,
            )
            yield frame.frame_index, image if image.is_high_bit_depth else RawImage(pixels)


def format_frame_file_name(
    video_path: str, frame_index: int, stream_index: int | None = None, suffix: str = ".jpg"
) -> str:
    """Return a frame's file name, such as `gate-000012.jpg` for frame 12 of `clips/gate.mp4`."""
    stream_text = "" if stream_index is None else f"-stream{stream_index}"
    return f"{get_stem(video_path)[:_MAX_STEM_LENGTH]}{stream_text}-{frame_index:06d}{suffix}"


def _load_or_extract_frames(path: str, directory: Path, max_frames: int) -> _CacheEntry:
    entry_path, signature = directory / f"frames-{max_frames}.json", get_file_signature(path)
    with suppress(InputError, OSError):
        cache_entry = read_json(entry_path, _CacheEntry)
        is_complete = set(cache_entry.names) <= set(os.listdir(directory))
        if is_complete and cache_entry.video_signature == signature:
            return cache_entry
    names, problems, stream_indices = [], [], list_stream_indices(path)
    for stream_index in stream_indices:
        video = open_frame_reader(path, stream_index=stream_index)
        for frame_index, image in iter_diverse_frames(
            video, ceil(max_frames / len(stream_indices))
        ):
            suffix = ".tif" if image.is_high_bit_depth else ".jpg"
            names.append(format_frame_file_name(path, frame_index, stream_index, suffix))
            _write_frame(image, directory / names[-1])
        problems.append(video.decode_warning)
    cache_entry = _CacheEntry(names, " ".join(filter(None, problems)), signature)
    with write_atomically(entry_path) as temporary_path:
        temporary_path.write_bytes(msgspec.json.encode(cache_entry))
    return cache_entry


def _write_frame(image: RawImage, path: Path) -> None:
    """Write a JPEG file, or a TIFF file with the unscaled values, for a run's `value_range`."""
    import PIL.Image

    with write_atomically(path) as temporary_path:
        if image.is_high_bit_depth:
            write_tiff(image, temporary_path)
        else:
            PIL.Image.fromarray(image.to_rgb()).save(
                temporary_path, quality=_JPEG_QUALITY, subsampling=0
            )
