"""The input images and videos of `predict`, and their ids in the results file."""

import logging
import os
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from divalign_cli.datasets import IMAGE_SUFFIXES, ReadOptions, load_dataset
from divalign_cli.datasets.file_tree import get_suffix, iter_listing_paths
from divalign_cli.datasets.image_info import get_image_paths
from divalign_cli.datasets.load import (
    discover_splits,
    open_file_tree,
    parse_source,
    read_validated_splits,
)
from divalign_cli.datasets.names import normalize_name
from divalign_cli.datasets.results import CocoId
from divalign_cli.errors import InputError
from divalign_cli.media.frame_readers import has_multiple_frames, list_stream_indices
from divalign_cli.media.images import open_image
from divalign_cli.media.video import VIDEO_SUFFIXES
from divalign_cli.runtime.generated_images import drop_generated_images

_MEDIA_SUFFIXES = IMAGE_SUFFIXES | VIDEO_SUFFIXES
_log = logging.getLogger(__name__)


@dataclass(frozen=True, slots=True)
class InputFile:
    """An input image or video, with its `file_name` and `image_id` in the results file."""

    path: str
    file_name: str
    image_id: CocoId  # 0 for a video, whose frames are numbered as they are decoded
    stream_index: int | None = None  # only in a file with several video streams


@dataclass(frozen=True)
class PredictionInputs:
    """All input files of a prediction, and the category ids of its results file."""

    images: list[InputFile]
    category_ids: list[int | None]  # for each class of the run; None where the data lacks it
    skip_reasons: tuple[str, ...] = ()  # one message per image that failed validation
    videos: tuple[InputFile, ...] = ()


def find_prediction_inputs(
    input_paths: Sequence[str | Path], classes: Sequence[str]
) -> PredictionInputs:
    """Expand `input_paths` into image and video files.

    Animations and TIFF stacks count as videos, and each stream of a file as a separate video.
    Images are numbered from 1, unless the only input is an annotated dataset, whose image and
    category ids are then preserved.
    """
    if not input_paths:
        raise InputError("No inputs. Pass at least one image, video or directory.")
    if len(input_paths) == 1 and _is_annotated(input_paths[0]):
        return _load_annotated_inputs(input_paths[0], classes)
    # Deduplicate files that are listed twice, directly or through a directory.
    paths = {
        os.path.realpath(path.parent) + os.sep + path.name: path
        for input_path in input_paths
        for path in _iter_media_files(input_path)
    }
    images: list[InputFile] = []
    videos: list[InputFile] = []
    for path in paths.values():
        name = escape_surrogates(path.as_posix())
        if has_multiple_frames(path):
            videos += (InputFile(str(path), name, 0, index) for index in list_stream_indices(path))
        else:
            images.append(InputFile(str(path), name, len(images) + 1))
    return PredictionInputs(images, [*range(1, len(classes) + 1)], videos=tuple(videos))


def _is_annotated(input_path: str | Path) -> bool:
    path, split = parse_source(input_path)
    if split is not None:
        return True
    if not path.is_file() or get_suffix(path.name) in _MEDIA_SUFFIXES:
        return False
    with suppress(InputError), open_image(path):
        return False
    return True


def _load_annotated_inputs(source: str | Path, classes: Sequence[str]) -> PredictionInputs:
    read_options = ReadOptions(skip_bad=True)
    split_readers = discover_splits(source, read_options)[1]
    if len(split_readers) == 1:  # may have no boxes, like a challenge's test set
        (dataset,) = read_validated_splits(str(source), split_readers, read_options).values()
    else:
        dataset = load_dataset(source, "test", read_options)

    category_id_by_name = dict(
        zip(map(normalize_name, dataset.classes), dataset.category_ids, strict=True)
    )
    category_ids = [category_id_by_name.get(normalize_name(name)) for name in classes]
    missing_classes = [name for name in classes if normalize_name(name) not in category_id_by_name]
    if len(missing_classes) == len(classes):
        _log.warning("%s has none of the run's classes, so they are numbered from 1.", source)
        category_ids = [*range(1, len(classes) + 1)]
    elif missing_classes:
        _log.info(
            "%s does not label %s, so those detections are omitted.",
            source,
            ", ".join(missing_classes),
        )

    image_ids = dataset.get_json_image_ids()
    images = list(
        map(
            InputFile, get_image_paths(dataset), dataset.file_names.tolist(), image_ids, strict=True
        )
    )
    return PredictionInputs(images, category_ids, dataset.repairs.skipped)


def _iter_media_files(input_path: str | Path) -> Iterator[Path]:
    path = Path(input_path).expanduser()
    tree = open_file_tree(path).exclude_prelabelled()
    if tree.source_file:
        yield path
        return
    media_paths = list(iter_listing_paths(tree.list_source_files(*_MEDIA_SUFFIXES)))
    media_paths = drop_generated_images(tree.root, media_paths)
    if not media_paths:
        raise InputError(
            f"There are no images or videos in {path}. Pass media files or a directory of them."
        )
    yield from (path / tree.get_relative_path(file) for file in media_paths)


def escape_surrogates(name: str) -> str:
    """JSON cannot hold the bytes of a name that is not valid text."""
    return name.encode("utf-8", "surrogateescape").decode("utf-8", "backslashreplace")
