"""Identify model-predicted labels that have not been manually corrected.

File formats and labelling tools do not preserve provenance marks, so the boxes are compared with a
record of the predictions. The record is stored beside the labels, and in the cache directory for
labels that are exported or copied elsewhere.
"""

import hashlib
import logging
import os
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

import msgspec
import numpy as np
from numpy.typing import NDArray

from divalign_cli.datasets.dataset import Dataset
from divalign_cli.datasets.file_tree import get_stem
from divalign_cli.datasets.generated import compute_file_digest
from divalign_cli.datasets.image_info import DIGEST_BYTES, get_image_paths, inspect_images
from divalign_cli.datasets.names import format_count, normalize_name, strip_upload_prefix
from divalign_cli.errors import InputError
from divalign_cli.runtime.files import (
    create_private_directory,
    get_cache_directory,
    write_atomically,
)

_RECORD_NAME = ".divalign-predictions"
_MAX_RECORD_DEPTH = 3  # directories searched from an image upwards, as in images/train/a.jpg
_MAX_CACHED_RECORDS = 200
_PRECISION_TOLERANCE = 0.05  # pixels; the error of a format's decimal places
_ROUNDING_TOLERANCE = 0.51  # pixels; the error of a tool that stores integer coordinates
_MIN_BOXES_FOR_ROUNDING = 10  # fewer predictions may round to the true integer boxes by chance
_MIN_BOX_SIDE = 2  # pixels; validation and labelling tools may drop a thinner box
# A smaller subset of a corrected dataset, such as a validation split, may hold only the images
# whose predictions were confirmed.
_MIN_SUBSET_IMAGES = 50
_log = logging.getLogger(__name__)


class _PredictedImage(msgspec.Struct, array_like=True, gc=False):
    name_key: str
    digest: bytes
    size_hw: tuple[int, int]
    boxes_xyxy: list[tuple[float, float, float, float]]
    class_names: list[str]  # normalized, one per box


class _RecordComparison(NamedTuple):
    """The result of comparing one record with the images of a dataset."""

    uncorrected_indices: list[int]  # empty if an image was changed, or too few are in the dataset
    # Some boxes were changed and others were not. Labels of another origin share no box.
    is_corrected: bool


def record_model_labels(dataset: Dataset, output_directory: Path) -> None:
    """Record the predicted boxes of `dataset`, which has been written to `output_directory`."""
    class_names = list(map(normalize_name, dataset.classes))
    content = msgspec.msgpack.encode(
        [
            _PredictedImage(
                _get_name_key(path),
                bytes.fromhex(compute_file_digest(Path(path)))[:DIGEST_BYTES],
                dataset.sizes_hw[index].tolist(),
                dataset.boxes_xyxy[dataset.get_box_slice(index)].tolist(),
                [class_names[label] for label in dataset.labels[dataset.get_box_slice(index)]],
            )
            for index, path in enumerate(get_image_paths(dataset))
        ]
    )
    (output_directory / _RECORD_NAME).write_bytes(content)
    with suppress(OSError):  # the cache directory may be read-only
        create_private_directory(cache_directory := _get_record_cache_directory())
        cache_path = cache_directory / f"{hashlib.sha256(content).hexdigest()[:32]}.msgpack"
        with write_atomically(cache_path) as temporary_path:
            temporary_path.write_bytes(content)
        cached_paths = sorted(cache_directory.iterdir(), key=lambda path: path.stat().st_mtime)
        for path in cached_paths[:-_MAX_CACHED_RECORDS]:
            path.unlink()


def find_model_labelled_images(dataset: Dataset, *, read_images: bool = True) -> NDArray[np.bool_]:
    """Return an (I,) mask of the images whose labels are uncorrected predictions.

    One changed image shows that a set of predictions was reviewed, so its other images count as
    confirmed. Images are identified by content if `read_images` is set, and otherwise by name.
    """
    mask = np.zeros(len(dataset), np.bool_)
    for comparison in _compare_records(dataset, read_images):
        mask[comparison.uncorrected_indices] = True
    return mask


def warn_unless_corrected(dataset: Dataset, *, read_images: bool = True) -> None:
    """Warn about `dataset`, whose file marks it as predicted, unless a record shows corrections."""
    comparisons = _compare_records(dataset, read_images)
    is_corrected = any(comparison.is_corrected for comparison in comparisons)
    if not is_corrected or any(comparison.uncorrected_indices for comparison in comparisons):
        _log.warning(
            f"{dataset.source} is model-labelled, and shows no sign of correction. Training on it "
            "reproduces that model's errors, and metrics computed against it are biased high."
        )


def describe_model_labels(dataset: Dataset, model_label_mask: NDArray[np.bool_]) -> str:
    return (
        f"{dataset.source} is model-labelled: the labels of "
        f"{format_count(int(model_label_mask.sum()), 'image')} (first: "
        f"{dataset.file_names[model_label_mask.argmax()]}) are unchanged since `pick` or "
        "`predict --labels` wrote them."
    )


def check_no_model_labels(dataset: Dataset, *, read_images: bool = True) -> None:
    """Raise `InputError` if `dataset`, the ground truth of an evaluation, is model-labelled."""
    if (mask := find_model_labelled_images(dataset, read_images=read_images)).any():
        raise InputError(
            f"{describe_model_labels(dataset, mask)} Metrics, calibrators and thresholds from them "
            "would measure only the agreement with that model. Correct the labels first."
        )


def _compare_records(dataset: Dataset, read_images: bool) -> list[_RecordComparison]:
    if not (records := list(_iter_records(dataset))):
        return []
    paths = get_image_paths(dataset)
    indices_by_key: dict[str | bytes, list[int]] = {}
    for index, path in enumerate(paths):
        indices_by_key.setdefault(_get_name_key(path), []).append(index)
    for index, info in enumerate(inspect_images(paths) if read_images else ()):
        indices_by_key.setdefault(info.digest, []).append(index)
    return [_compare_record(dataset, record, indices_by_key) for record in records]


def _compare_record(
    dataset: Dataset, record: list[_PredictedImage], indices_by_key: dict[str | bytes, list[int]]
) -> _RecordComparison:
    candidates = [
        (image, indices)
        for image in record
        if (indices := indices_by_key.get(image.digest) or indices_by_key.get(image.name_key))
    ]
    # Some tools do not export images without boxes, so those are not counted.
    matched_count = sum(bool(image.boxes_xyxy) for image, _ in candidates)
    recorded_count = sum(bool(image.boxes_xyxy) for image in record)
    is_representative = matched_count > recorded_count / 2 or matched_count >= _MIN_SUBSET_IMAGES
    allow_rounding = (
        sum(len(image.boxes_xyxy) for image, _ in candidates) >= _MIN_BOXES_FOR_ROUNDING
    )
    matched_indices: list[int] = []
    has_changes = has_shared_box = False
    for image, indices in candidates:
        unchanged_indices = []
        for index in indices:
            is_unchanged, shares_box = _compare_boxes(dataset, index, image, allow_rounding)
            has_shared_box |= shares_box
            if is_unchanged:
                unchanged_indices.append(index)
        has_changes |= not unchanged_indices
        if has_changes and has_shared_box:
            return _RecordComparison([], is_corrected=True)
        matched_indices += unchanged_indices
    is_uncorrected = is_representative and not has_changes
    return _RecordComparison(matched_indices if is_uncorrected else [], is_corrected=False)


def _compare_boxes(
    dataset: Dataset, image_index: int, image: _PredictedImage, allow_rounding: bool
) -> tuple[bool, bool]:
    """Return whether the image at `image_index` equals `image`, and whether they share a box."""
    rows, size_hw = dataset.get_box_slice(image_index), dataset.sizes_hw[image_index]
    boxes_xyxy, predicted_xyxy = dataset.boxes_xyxy[rows], np.reshape(image.boxes_xyxy, (-1, 4))
    if size_hw.all():  # an export may have resized the image
        predicted_xyxy = predicted_xyxy * np.tile((size_hw / image.size_hw)[::-1], 2)
    is_rounded = allow_rounding and np.allclose(
        boxes_xyxy, boxes_xyxy.round(), rtol=0, atol=_PRECISION_TOLERANCE
    )
    tolerance = _ROUNDING_TOLERANCE if is_rounded else _PRECISION_TOLERANCE
    class_names = [normalize_name(dataset.classes[label]) for label in dataset.labels[rows]]
    is_match = (np.abs(boxes_xyxy[:, None] - predicted_xyxy) <= tolerance).all(-1)  # (N, M)
    is_match &= np.array(class_names, str)[:, None] == np.array(image.class_names, str)
    is_match &= ~(dataset.crowd[rows] | dataset.difficult[rows])[:, None]
    is_thin = (predicted_xyxy[:, 2:] - predicted_xyxy[:, :2]).min(1) < _MIN_BOX_SIDE
    return bool(is_match.any(1).all() and (is_match.any(0) | is_thin).all()), bool(is_match.any())


def _iter_records(dataset: Dataset) -> Iterator[list[_PredictedImage]]:
    """Yield the cached records and those beside the images of `dataset`, skipping corrupt ones."""
    image_directories = map(Path, set(map(os.path.dirname, get_image_paths(dataset))))
    paths = {
        directory / _RECORD_NAME
        for image_directory in image_directories
        for directory in [image_directory, *image_directory.parents][:_MAX_RECORD_DEPTH]
    }
    for path in paths.union(_get_record_cache_directory().glob("*.msgpack")):
        with suppress(OSError, ValueError, msgspec.MsgspecError):
            yield msgspec.msgpack.decode(path.read_bytes(), type=list[_PredictedImage])


def _get_record_cache_directory() -> Path:
    return get_cache_directory() / "model-labels-1"


def _get_name_key(path: str) -> str:
    """Return the part of an image's name that labelling tools preserve, as ASCII."""
    return ascii(normalize_name(strip_upload_prefix(get_stem(path))))
