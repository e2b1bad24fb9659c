"""Read results with one text file per image, as Ultralytics and YOLOv5 write with `save_txt`."""

import os
from array import array
from dataclasses import replace
from pathlib import Path

import msgspec
import numpy as np

from divalign_cli.datasets.dataset import Dataset, to_string_array
from divalign_cli.datasets.file_tree import get_stem, iter_listing_paths, list_files_by_suffix
from divalign_cli.datasets.formats.yolo import filter_label_files
from divalign_cli.datasets.formats.yolo_config import read_directory_class_names
from divalign_cli.datasets.formats.yolo_coordinates import (
    check_normalized_coordinates,
    convert_cxcywh_to_xyxy,
    has_keypoints,
)
from divalign_cli.datasets.image_info import read_image_header
from divalign_cli.datasets.parsing import parse_number, read_records
from divalign_cli.datasets.results.id_resolution import IdConvention, IdResolver, KeyEncoder
from divalign_cli.datasets.results.lookup import GroundTruthLookup, GroundTruthLookupError
from divalign_cli.datasets.results.validation import validate_results
from divalign_cli.datasets.unvalidated import compute_enclosing_box
from divalign_cli.errors import InputError
from divalign_cli.structures import DetectionTable

_FORMAT_HINT = (
    "Each line should hold the class's number, the box's centre x, centre y, width and height as "
    "fractions of the image, and the confidence, as Ultralytics writes with save_txt=True and "
    "save_conf=True."
)


def read_yolo_results(directory: Path, ground_truth: Dataset) -> DetectionTable:
    """Read the text files in `directory` or in its `labels` subdirectory.

    An image without a file has no detections.
    """
    label_directory = str(directory / "labels" if (directory / "labels").is_dir() else directory)
    if not (
        paths := [
            *iter_listing_paths(filter_label_files(list_files_by_suffix(label_directory, [".txt"])))
        ]
    ):
        raise InputError(
            f"{directory} holds no results file and no text file per image. {_FORMAT_HINT}"
        )
    lookup, class_encoder = GroundTruthLookup(ground_truth), KeyEncoder()
    row_values = array("d")  # per detection: file, line, image, class, x1, y1, x2, y2, confidence
    masks: dict[int, str] = {}
    all_have_keypoints = True  # until a line shows otherwise
    for file_index, path in enumerate(paths):
        try:
            image_index = lookup.find_image_by_name(get_stem(path))
        except GroundTruthLookupError as error:
            raise InputError(f"{path} {error}") from None
        size_wh = _get_image_size_wh(ground_truth, image_index)
        for line_number, fields in read_records(path):
            try:
                class_index, values, confidence = _parse_detection_fields(fields)
            except ValueError as error:
                raise InputError(f"{path}, line {line_number}: {error}. {_FORMAT_HINT}") from None
            box = convert_cxcywh_to_xyxy(values)
            if len(values) > 4:
                all_have_keypoints = all_have_keypoints and has_keypoints(values)
                box = compute_enclosing_box(values)
                polygon = (np.reshape(values, (-1, 2)) * size_wh).round(3).ravel().tolist()
                masks[len(row_values) // 9] = msgspec.json.encode([polygon]).decode()
            box_xyxy = [value * side for value, side in zip(box, size_wh * 2, strict=True)]
            row_values.extend(
                (
                    file_index,
                    line_number,
                    image_index,
                    class_encoder[class_index],
                    *box_xyxy,
                    confidence,
                )
            )
    if masks and all_have_keypoints:
        raise InputError(
            f"{label_directory}: the boxes seem to be followed by keypoints. {_FORMAT_HINT}"
        )
    rows = np.array(row_values).reshape(-1, 9)
    file_indices, line_numbers, image_indices, class_codes = rows[:, :4].astype(np.int64).T
    table = DetectionTable(image_indices, rows[:, 4:8], rows[:, 8], class_codes)
    if masks:
        segmentations = to_string_array([masks.get(row, "") for row in range(len(rows))])
        table = replace(table, segmentations=segmentations)
    class_names = read_directory_class_names(label_directory) or read_directory_class_names(
        str(directory)
    )
    resolver = IdResolver(
        directory,
        ground_truth,
        lambda row: f"{paths[file_indices[row]]}, line {line_numbers[row]},",
    )
    table = resolver.resolve_column(
        table, "labels", class_encoder, *_build_class_conventions(lookup, ground_truth, class_names)
    )
    validate_results(directory, table, ground_truth, classes_matched_by_name=bool(class_names))
    return table


def _parse_detection_fields(fields: list[str]) -> tuple[int, list[float], float]:
    """Parse one line into the class index, the normalized box or polygon, and the confidence."""
    class_index = parse_number(fields[0], "the class number")
    values = [parse_number(text, "a value") for text in fields[1:]]
    if class_index < 0 or not class_index.is_integer():
        raise ValueError(f"the class is {class_index:g}, but must be a non-negative integer")
    if len(values) % 2 == 0 and len(values) > 4 and values[-1] >= 1 and values[-1].is_integer():
        values.pop()  # the track id
    if len(values) % 2 == 0 or len(values) < 5:
        raise ValueError(f"{len(values)} numbers follow the class, so there is no confidence")
    if not 0 <= (confidence := values.pop()) <= 1:
        raise ValueError(f"the confidence is {confidence:g}, but must be between 0 and 1")
    check_normalized_coordinates(values)
    if len(values) == 4 and min(values[2:]) < 0:
        raise ValueError("the width or the height is negative")
    return int(class_index), values, confidence


def _get_image_size_wh(ground_truth: Dataset, image_index: int) -> tuple[int, int]:
    height, width = ground_truth.sizes_hw[image_index].tolist()
    if not height:
        info = read_image_header(os.fspath(ground_truth.get_image_path(image_index)))
        if info.error_message:
            raise InputError(
                f"{info.error_message} Its size is needed to convert the detections to pixels."
            )
        height, width = info.height, info.width
    return width, height


def _build_class_conventions(
    lookup: GroundTruthLookup, ground_truth: Dataset, class_names: dict[int, str]
) -> list[IdConvention]:
    if class_names:
        return [
            IdConvention(
                lambda index: lookup.find_label_by_name(class_names.get(index, str(index)))
            )
        ]
    if ground_truth.has_generated_ids:
        return [IdConvention(lookup.find_label_by_zero_based_id)]
    conventions = [IdConvention(lookup.find_label_by_index)]
    # Roboflow's COCO files start with a supercategory that no model predicts.
    if 0 not in ground_truth.labels:
        description = f'class 0 as the one after "{"".join(ground_truth.classes[:1])}"'
        conventions.append(
            IdConvention(lambda index: lookup.find_label_by_index(index + 1), description)
        )
    return conventions
