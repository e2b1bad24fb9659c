"""BDD100K and Scalabel JSON: a list of frames."""

import logging
import os
import re
from collections.abc import Sequence
from dataclasses import replace
from functools import partial

import msgspec

from divalign_cli.datasets.file_tree import get_stem, iter_listing_paths
from divalign_cli.datasets.formats.per_image_files import find_matching_directories
from divalign_cli.datasets.formats.per_split_files import (
    find_annotation_files,
    infer_split_from_path,
    locate_images,
    make_split_readers,
)
from divalign_cli.datasets.ignore_regions import DISTRACTOR_CLASSES, merge_distractors
from divalign_cli.datasets.names import format_count, normalize_name
from divalign_cli.datasets.parsing import MAX_SMALL_FILE_BYTES, is_valid_number, read_json
from divalign_cli.datasets.unvalidated import (
    DatasetBuilder,
    ReadContext,
    SplitReader,
    UnvalidatedDataset,
)
from divalign_cli.errors import InputError, format_suggestion

_log = logging.getLogger(__name__)

_SIGNATURE_PATTERN = re.compile(rb'"box_?2d"\s*:\s*{|"timeofday"\s*:|"videoname"\s*:')
_PER_IMAGE_PATTERN = re.compile(
    rb'"frames"\s*:\s*\[\s*{\s*("timestamp"\s*:\s*\d+\s*,\s*)?"objects"'
)
_WEATHER_VALUES = ("clear", "overcast", "partly cloudy", "rainy", "snowy", "foggy", "undefined")
_TIME_OF_DAY_VALUES = ("daytime", "night", "dawn/dusk", "undefined")
_VALUE_ALIASES = {"day": "daytime", "dawn": "dawn/dusk", "dusk": "dawn/dusk"}


class _Box(msgspec.Struct, gc=False):
    x1: float
    y1: float
    x2: float
    y2: float


class _Attributes(msgspec.Struct, gc=False):
    weather: str | None = None
    timeofday: str | None = None
    crowd: bool | None = False
    ignored: bool | None = False


class _Label(msgspec.Struct, gc=False):
    category: str
    box2d: _Box | None = None  # lanes and drivable areas have none
    attributes: _Attributes | None = None


class _Size(msgspec.Struct, gc=False):
    width: int
    height: int


class _Frame(msgspec.Struct, rename="camel", gc=False):
    name: str
    video_name: str | None = None
    size: _Size | None = None
    attributes: _Attributes | None = None
    labels: list[_Label] | None = None


class _Export(msgspec.Struct):
    frames: list[_Frame]


class _PerImageFrame(msgspec.Struct):
    objects: list[_Label]


class _PerImageFile(msgspec.Struct):
    """A file of the 2018 labels in their one-file-per-image download."""

    frames: tuple[_PerImageFrame]
    attributes: _Attributes | None = None


def find_splits(context: ReadContext) -> list[SplitReader]:
    per_image_listing = find_matching_directories(context, ".json", _PER_IMAGE_PATTERN.search)
    paths = find_annotation_files(context, "bdd100k", [".json"], _matches_format)
    if not (paths := [path for path in paths if os.path.dirname(path) not in per_image_listing]):
        return [
            SplitReader(
                infer_split_from_path(context, directory) or "all",
                directory,
                partial(_read_directory, context, directory, names),
            )
            for directory, names in per_image_listing.items()
        ]
    # A full download also contains the 2018 labels and other tasks' labels for the same images.
    det_20_paths = [path for path in paths if os.path.basename(os.path.dirname(path)) == "det_20"]
    if det_20_paths and len(det_20_paths) < len(paths):
        skipped_text = format_count(len(paths) - len(det_20_paths), "other label file")
        _log.info(
            "Using the labels in det_20 and skipping %s; pass a file's path to read it.",
            skipped_text,
        )
    return make_split_readers(context, det_20_paths or paths, _read_file)


def _matches_format(head: bytes) -> bool:
    """Match BDD100K keys, but not a converted COCO file, which keeps them and adds "images"."""
    return bool(_SIGNATURE_PATTERN.search(head)) and not re.search(rb'"images"\s*:\s*\[', head)


def _read_file(context: ReadContext, path: str) -> UnvalidatedDataset:
    document: list[_Frame] | _Export
    document = read_json(path, list[_Frame] | _Export)  # type: ignore[arg-type]
    return _build_dataset(
        context, path, document if isinstance(document, list) else document.frames
    )


def _read_directory(context: ReadContext, directory: str, names: list[str]) -> UnvalidatedDataset:
    frames = []
    for path in iter_listing_paths({directory: names}):
        document = read_json(path, _PerImageFile, MAX_SMALL_FILE_BYTES)
        labels = document.frames[0].objects
        frames.append(
            _Frame(f"{get_stem(path)}.jpg", attributes=document.attributes, labels=labels)
        )
    return _build_dataset(context, directory, frames)


def _build_dataset(context: ReadContext, path: str, frames: list[_Frame]) -> UnvalidatedDataset:
    """Filter `frames` by the read options and convert them; `path` is their file or directory."""
    frames = _filter_frames(path, frames, "weather", context.options.weather, _WEATHER_VALUES)
    frames = _filter_frames(
        path, frames, "timeofday", context.options.time_of_day, _TIME_OF_DAY_VALUES
    )
    builder = DatasetBuilder(context.tree)
    names = [frame.name for frame in frames]
    if len(set(names)) < len(names):  # frame names restart in each video
        names = [f"{frame.video_name or '.'}/{frame.name}" for frame in frames]
    for frame, image_path in zip(frames, locate_images(context, path, names), strict=True):
        builder.add_image(image_path, path, frame.video_name or "")
        if frame.size:
            builder.set_image_size(frame.size.height, frame.size.width)
        with builder.collect_parse_errors(f"{path}, frame {frame.name}"):
            for label in frame.labels or ():
                if label.box2d:
                    _add_box(builder, label, msgspec.structs.astuple(label.box2d))
    unvalidated = builder.build()
    return replace(unvalidated, dataset=merge_distractors(unvalidated.dataset))


def _add_box(builder: DatasetBuilder, label: _Label, corners: Sequence[float]) -> None:
    if not is_valid_number(sum(map(abs, corners))):
        raise ValueError(f'a corner of a "{label.category}" is not a number')
    attributes = label.attributes or _Attributes()
    difficult = bool(attributes.ignored) or normalize_name(label.category) in DISTRACTOR_CLASSES
    builder.add_box(label.category, corners, crowd=bool(attributes.crowd), difficult=difficult)


def _filter_frames(
    path: str,
    frames: list[_Frame],
    attribute: str,
    requested_values: Sequence[str],
    valid_values: Sequence[str],
) -> list[_Frame]:
    """Keep the frames whose `attribute` is in `requested_values`; all frames if that is empty."""
    if not requested_values:
        return frames
    values = [
        normalize_name(getattr(frame.attributes, attribute, None) or "undefined")
        for frame in frames
    ]
    selected_values = {
        _VALUE_ALIASES.get(name, name) for name in map(normalize_name, requested_values)
    }
    for name in selected_values - {*valid_values, *values}:
        raise InputError(
            f'There is no {attribute} "{name}". {format_suggestion(name, valid_values)}'
        )
    selected_frames = [
        frame for frame, value in zip(frames, values, strict=True) if value in selected_values
    ]
    if not selected_frames and frames:
        raise InputError(
            f"{path}: no frame has the {attribute} {' or '.join(sorted(selected_values))}. "
            f"Its frames have: {', '.join(sorted(set(values)))}."
        )
    _log.info(
        "%s: kept %s of %s by %s.",
        path,
        f"{len(selected_frames):,}",
        format_count(len(frames), "frame"),
        attribute,
    )
    return selected_frames
