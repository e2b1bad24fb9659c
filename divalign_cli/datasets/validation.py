"""Validation shared by all formats.

Invalid annotations raise `InputError`. Repairable boxes are clipped or dropped, and the counts are
logged.
"""

import logging
import os
import zlib
from collections.abc import Iterator, Sequence
from dataclasses import replace

import msgspec
import numpy as np
from numpy.typing import NDArray

from divalign_cli.datasets.dataset import (
    Dataset,
    RepairSummary,
    compute_box_areas,
    filter_dataset_boxes,
    find_duplicate_rows,
    select_subset,
)
from divalign_cli.datasets.image_info import (
    ImageInfo,
    get_image_paths,
    inspect_images,
    read_image_header,
)
from divalign_cli.datasets.masks import pack_masks
from divalign_cli.datasets.names import format_count
from divalign_cli.datasets.unvalidated import BoxFormat, UnvalidatedDataset, ValidationProblem
from divalign_cli.errors import InputError

_log = logging.getLogger(__name__)

_CLIP_TOLERANCE_PX = 0.05  # a box that exceeds the image by less is clipped without being counted
_MIN_BOX_SIDE_PX = 1e-3  # above the rounding residue of a box that only touches the image border
_MAX_LISTED_PROBLEMS = 200


def validate_dataset(unvalidated: UnvalidatedDataset, *, check_images: bool) -> UnvalidatedDataset:
    """Return `unvalidated` with the actual image sizes, boxes in pixels and all its problems."""
    if unvalidated.preserve_annotations and not check_images:
        return unvalidated
    dataset, problems = unvalidated.dataset, list(unvalidated.problems)
    if check_images or unvalidated.has_normalized_coordinates:
        paths = get_image_paths(dataset)
        infos = inspect_images(paths) if check_images else _read_missing_sizes(dataset, paths)
        sizes_hw = np.array([(info.height, info.width) for info in infos], np.int32).reshape(-1, 2)
        if unvalidated.lenient:
            _warn_size_mismatches(dataset, sizes_hw)
            unvalidated = replace(unvalidated, dataset=replace(dataset, sizes_hw=sizes_hw))
        _log_lossy_decoding(dataset, infos)
        problems += _find_image_problems(unvalidated, paths, infos)
        dataset = replace(dataset, sizes_hw=sizes_hw)
    if unvalidated.has_normalized_coordinates:
        dataset = _denormalize_coordinates(dataset)
    else:
        problems += _find_normalized_boxes(dataset, unvalidated.annotation_paths)
    if not unvalidated.lenient:
        problems += _find_inverted_boxes(dataset, unvalidated.annotation_paths)
        problems += _find_box_format_mismatch(
            dataset, unvalidated.annotation_paths, unvalidated.box_format
        )
    return replace(
        unvalidated, dataset=dataset, problems=problems, has_normalized_coordinates=False
    )


def raise_for_problems(
    source: str, problems: Sequence[ValidationProblem], *, skip_bad: bool
) -> None:
    """Raise one `InputError` that lists all `problems`, except those that `skip_bad` skips."""
    fatal_problems = [
        problem for problem in problems if problem.image_index is None or not skip_bad
    ]
    if not fatal_problems:
        return
    messages = list(dict.fromkeys(problem.message for problem in fatal_problems))
    if all(problem.image_index is not None for problem in fatal_problems):
        advice = "\nCorrect the files, or exclude these images with --skip-bad."
    elif len(messages) == 1:
        raise InputError(messages[0])
    else:
        advice = ""
    raise InputError(
        f"{source} has {format_count(len(messages), 'problem')}:"
        f"{_format_message_list(messages)}{advice}"
    )


def repair_dataset(unvalidated: UnvalidatedDataset, *, check_images: bool) -> Dataset:
    """Exclude images with problems, clip boxes to their image, and drop empty boxes."""
    dataset = unvalidated.dataset
    invalid_indices = sorted(
        {problem.image_index for problem in unvalidated.problems if problem.image_index is not None}
    )
    valid_indices = np.delete(np.arange(len(dataset)), invalid_indices)
    skip_messages = tuple(dict.fromkeys(problem.message for problem in unvalidated.problems))
    if invalid_indices:
        _log.warning(
            "Left out %s:%s",
            format_count(len(invalid_indices), "bad image"),
            _format_message_list(skip_messages),
        )
        dataset = replace(
            select_subset(dataset, valid_indices), repairs=RepairSummary(skipped=skip_messages)
        )
    if not unvalidated.lenient:
        dataset = _handle_duplicate_boxes(dataset, keep_duplicates=unvalidated.preserve_annotations)
    if unvalidated.preserve_annotations and not check_images:
        return dataset

    image_indices = dataset.image_indices
    bounds = _get_box_bounds(dataset).astype(np.float64)
    boxes_xyxy = dataset.boxes_xyxy.clip(0, np.where(bounds > 0, bounds, np.inf))
    keep_mask = (boxes_xyxy[:, 2:] - boxes_xyxy[:, :2]).min(axis=1) > _MIN_BOX_SIDE_PX
    clip_distances = np.abs(boxes_xyxy - dataset.boxes_xyxy).max(axis=1, initial=0)
    is_clipped = keep_mask & (clip_distances > _CLIP_TOLERANCE_PX)
    for template, box_mask in (
        ("Clipped %s to the image bounds", is_clipped),
        ("Dropped %s, empty or outside,", ~keep_mask),
    ):
        if box_mask.any():
            first_image_index = image_indices[box_mask.argmax()]
            _log.warning(
                "%s: %s in %s (first: %s).",
                dataset.source,
                template % format_count(int(box_mask.sum()), "box"),
                format_count(len(np.unique(image_indices[box_mask])), "image"),
                dataset.file_names[first_image_index],
            )
    areas = np.where(
        clip_distances > 0, np.minimum(dataset.areas, compute_box_areas(boxes_xyxy)), dataset.areas
    )
    dropped_count = dataset.repairs.dropped_boxes + int((~keep_mask).sum())
    repairs = RepairSummary(int(is_clipped.sum()), dropped_count, skip_messages)
    return filter_dataset_boxes(
        replace(dataset, boxes_xyxy=boxes_xyxy, areas=areas, repairs=repairs), keep_mask
    )


def _handle_duplicate_boxes(dataset: Dataset, *, keep_duplicates: bool) -> Dataset:
    """Drop exact duplicate boxes, or only warn about them if `keep_duplicates` (COCO files).

    A detector can match only one of two identical boxes, so the other would be a false negative.
    """
    image_indices, masks = dataset.image_indices, dataset.masks
    columns = [dataset.labels, dataset.crowd, dataset.difficult]
    duplicate_rows = find_duplicate_rows(image_indices, dataset.boxes_xyxy, *columns)
    if len(duplicate_rows) and masks is not None:  # distinct masks may share one box
        digests = np.array([zlib.crc32(masks[row]) for row in range(len(image_indices))])
        duplicate_rows = find_duplicate_rows(image_indices, dataset.boxes_xyxy, *columns, digests)
    if not len(duplicate_rows):
        return dataset
    log_arguments = (
        dataset.source,
        format_count(len(duplicate_rows), "box"),
        dataset.file_names[image_indices[duplicate_rows[0]]],
    )
    if keep_duplicates:
        _log.warning(
            "%s repeats %s exactly (first: %s). As in pycocotools, each duplicate counts as an "
            "object and becomes a false negative. Remove the duplicates.",
            *log_arguments,
        )
        return dataset
    _log.warning("%s: Dropped %s written twice (first: %s).", *log_arguments)
    dataset = replace(dataset, repairs=replace(dataset.repairs, dropped_boxes=len(duplicate_rows)))
    return filter_dataset_boxes(
        dataset, np.bincount(duplicate_rows, minlength=len(image_indices)) == 0
    )


def _format_message_list(messages: Sequence[str]) -> str:
    lines = sorted(messages)[:_MAX_LISTED_PROBLEMS]
    if len(messages) > len(lines):
        lines.append(f"and {len(messages) - len(lines):,} more.")
    return "".join(f"\n  {line}" for line in lines)


def _get_box_bounds(dataset: Dataset) -> NDArray[np.int32]:
    """Return the (N, 4) upper bounds W, H, W, H of each box's xyxy coordinates."""
    return dataset.sizes_hw[:, [1, 0, 1, 0]][dataset.image_indices]


def _read_missing_sizes(dataset: Dataset, paths: Sequence[str]) -> list[ImageInfo]:
    """Return the declared sizes, reading the header of images that have boxes but no size."""
    box_counts = np.diff(dataset.box_starts).tolist()
    return [
        read_image_header(path) if box_count and not height else ImageInfo(height, width)
        for path, box_count, (height, width) in zip(
            paths, box_counts, dataset.sizes_hw.tolist(), strict=True
        )
    ]


def _warn_size_mismatches(dataset: Dataset, sizes_hw: NDArray[np.int32]) -> None:
    is_mismatched = ((dataset.sizes_hw != sizes_hw) & (dataset.sizes_hw > 0) & (sizes_hw > 0)).any(
        axis=1
    )
    if is_mismatched.any():
        _log.warning(
            "The labels give another size for %s (first: %s); using the actual image sizes.",
            format_count(int(is_mismatched.sum()), "image"),
            dataset.file_names[is_mismatched.argmax()],
        )


def _log_lossy_decoding(dataset: Dataset, infos: Sequence[ImageInfo]) -> None:
    if high_bit_depth_count := sum(info.intensity_range is not None for info in infos):
        message = "%s has %s of more than 8 bits. They are scaled to 8 bits, all over one range."
        _log.info(message, dataset.source, format_count(high_bit_depth_count, "image"))
    if multipage_indices := [
        image_index for image_index, info in enumerate(infos) if info.is_multipage
    ]:
        _log.warning(
            "%s has %s with several pages or frames (first: %s). Only the first page is read: "
            "save other pages as separate images, or as the channels of one image.",
            dataset.source,
            format_count(len(multipage_indices), "image"),
            dataset.file_names[multipage_indices[0]],
        )


def _find_image_problems(
    unvalidated: UnvalidatedDataset, paths: Sequence[str], infos: Sequence[ImageInfo]
) -> Iterator[ValidationProblem]:
    first_index_by_path: dict[str, int] = {}
    for image_index, (height, width) in enumerate(unvalidated.dataset.sizes_hw.tolist()):
        info, annotation_path, path = (
            infos[image_index],
            unvalidated.annotation_paths[image_index],
            paths[image_index],
        )
        if info.error_message:
            annotation_note = (
                ""
                if annotation_path == path
                else f" It belongs to {os.path.basename(annotation_path)}."
            )
            yield ValidationProblem(info.error_message + annotation_note, image_index)
        elif height and (height, width) != (info.height, info.width):
            cause = "If it was resized after labelling, restore it or scale its boxes."
            if info.is_transposed and (width, height) == (info.height, info.width):
                cause = (
                    "It seems to have been labelled without its EXIF rotation: "
                    "remove that tag from the image, or label it upright."
                )
            yield ValidationProblem(
                f"{path}: the image is {info.width}x{info.height}, but "
                f"{os.path.basename(annotation_path)} says {width}x{height}. {cause}",
                image_index,
            )
        elif (first_index := first_index_by_path.setdefault(path, image_index)) != image_index:
            annotation_files = " and ".join(
                dict.fromkeys([unvalidated.annotation_paths[first_index], annotation_path])
            )
            message = f"{path}: the image is described twice, in {annotation_files}. Keep one."
            yield from (
                ValidationProblem(message, first_index),
                ValidationProblem(message, image_index),
            )


def _denormalize_coordinates(dataset: Dataset) -> Dataset:
    scales = _get_box_bounds(dataset)
    boxes_xyxy = dataset.boxes_xyxy * scales
    masks = dataset.masks
    if masks is not None:
        segmentations = [b""] * len(scales)
        for row in np.flatnonzero(masks.has_mask).tolist():
            polygons = [
                (np.reshape(polygon, (-1, 2)) * scales[row, :2]).round(3).ravel().tolist()
                for polygon in msgspec.json.decode(masks[row])
            ]
            segmentations[row] = msgspec.json.encode(polygons)
        masks = pack_masks(segmentations)
    return replace(dataset, boxes_xyxy=boxes_xyxy, areas=compute_box_areas(boxes_xyxy), masks=masks)


def _find_inverted_boxes(
    dataset: Dataset, annotation_paths: Sequence[str]
) -> Iterator[ValidationProblem]:
    rows = np.flatnonzero((dataset.boxes_xyxy[:, 2:] < dataset.boxes_xyxy[:, :2]).any(axis=1))
    image_indices, first_occurrences = np.unique(dataset.image_indices[rows], return_index=True)
    for image_index, row in zip(image_indices.tolist(), rows[first_occurrences], strict=True):
        x1, y1, x2, y2 = dataset.boxes_xyxy[row]
        yield ValidationProblem(
            f'{annotation_paths[image_index]}: a "{dataset.classes[dataset.labels[row]]}" box on '
            f"{dataset.file_names[image_index]} ends before it starts, from ({x1:g}, {y1:g}) to "
            f"({x2:g}, {y2:g}). Are its corners swapped, or mixed up with width and height?",
            image_index,
        )


def _find_box_format_mismatch(
    dataset: Dataset, annotation_paths: Sequence[str], box_format: BoxFormat
) -> Iterator[ValidationProblem]:
    """Yield a problem if all boxes fit another format and several are invalid in `box_format`.

    The problem is not skippable, because the remaining boxes would be misinterpreted too.
    """
    sizes_wh = _get_box_bounds(dataset)[:, :2]
    has_size = sizes_wh[:, 0] > 0
    image_indices, sizes_wh = dataset.image_indices[has_size], sizes_wh[has_size]
    top_left, bottom_right = dataset.boxes_xyxy[has_size, :2], dataset.boxes_xyxy[has_size, 2:]
    if box_format == "corners":
        is_invalid = (bottom_right < top_left).any(axis=1)
        if (
            len(np.unique(image_indices[is_invalid])) > 1
            and (top_left + bottom_right <= sizes_wh + 1).all()
        ):
            yield ValidationProblem(
                f"{annotation_paths[image_indices[is_invalid.argmax()]]}: every box looks like "
                "x, y, width and height, but this format requires two corners. "
                "Add x and y to the last two numbers."
            )
        return
    first_pair, second_pair = (
        (top_left + bottom_right) / 2 if box_format == "centre" else top_left,
        bottom_right - top_left,
    )
    if (
        len(image_indices) > 1
        and ((first_pair < second_pair) & (second_pair <= sizes_wh + 1)).all()
    ):
        is_invalid = (bottom_right > 1.25 * sizes_wh).any(axis=1)
        if box_format == "centre":
            is_invalid |= (top_left < -0.1 * sizes_wh).any(axis=1)
        if is_invalid.mean() >= 0.1:
            image_index = image_indices[is_invalid.argmax()]
            anchor = "the centre" if box_format == "centre" else "the top left corner"
            yield ValidationProblem(
                f"{annotation_paths[image_index]}: every box looks like corners (see "
                f"{dataset.file_names[image_index]}), but this format requires {anchor}, the width "
                "and the height. Convert the boxes."
            )


def _find_normalized_boxes(
    dataset: Dataset, annotation_paths: Sequence[str]
) -> Iterator[ValidationProblem]:
    """Yield a problem for each image whose boxes appear normalized instead of in pixels.

    All boxes of such an image lie within the first pixel, and at least one has a positive area and
    a non-integer coordinate.
    """
    boxes, image_indices = dataset.boxes_xyxy, dataset.image_indices
    in_unit_range = (np.abs(boxes) <= 1.01).all(axis=1)
    is_likely_normalized = (
        in_unit_range & (compute_box_areas(boxes) > 0) & (boxes % 1 > 0).any(axis=1)
    )
    for image_index in np.setdiff1d(
        image_indices[is_likely_normalized], image_indices[~in_unit_range]
    ).tolist():
        yield ValidationProblem(
            f"{annotation_paths[image_index]}: the boxes on {dataset.file_names[image_index]} are "
            "fractions of the image, but must be in pixels. Multiply them by its width and height.",
            image_index,
        )
