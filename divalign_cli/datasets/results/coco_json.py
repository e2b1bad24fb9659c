"""Read and write COCO results files: a JSON list with one record per detection."""

import codecs
import json
import re
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import suppress
from dataclasses import replace
from itertools import chain
from operator import attrgetter
from pathlib import Path
from typing import Any, NamedTuple

import msgspec
import numpy as np

from divalign_cli.datasets.dataset import Dataset, compute_box_sizes_wh, to_string_array
from divalign_cli.datasets.masks import to_rle
from divalign_cli.datasets.names import normalize_name
from divalign_cli.datasets.parsing import MAX_FILE_BYTES, MAX_NUMBER_MAGNITUDE, read_bytes
from divalign_cli.datasets.results.id_resolution import IdConvention, IdResolver, KeyEncoder
from divalign_cli.datasets.results.lookup import CocoId, GroundTruthLookup, GroundTruthLookupError
from divalign_cli.datasets.results.validation import validate_results
from divalign_cli.errors import InputError
from divalign_cli.runtime.files import write_atomically
from divalign_cli.structures import Detections, DetectionTable

BATCH_BYTES = 1 << 17

_RECORD_SEPARATOR = re.compile(rb"\}\s*(,)\s*\{")
_RESULTS_FILE_NAMES = ("detections.json", "predictions.json", "best_predictions.json")
_NO_MASK = msgspec.Raw()
_FORMAT_HINT = (
    "A results file is a list of records such as "
    '{"image_id": 1, "category_id": 3, "bbox": [x, y, width, height], "score": 0.9}.'
)


class ImageResults(NamedTuple):
    """One image's detections, with the file name and image id to write in their records."""

    file_name: str
    image_id: CocoId
    detections: Detections
    frame_index: int | None = None  # in a video, from 0
    timestamp: float | None = None  # in seconds
    size_hw: tuple[int, ...] | None = None  # display size of a video frame
    stream_index: int | None = None  # in a file with several video streams, from 0


class _Record(msgspec.Struct, gc=False, omit_defaults=True):
    score: float
    bbox: tuple[float, float, float, float] | None = None  # if None, the mask's bounding box
    segmentation: msgspec.Raw = _NO_MASK  # parsed only by the mask metrics
    image_id: CocoId | None = None
    category_id: CocoId | None = None
    file_name: str | None = None
    category: str | None = None
    category_name: str | None = None
    class_name: str | None = None


class _OutputRecord(_Record, gc=False, omit_defaults=True):
    """Adds write-only fields, which are not parsed because other tools may reuse their keys."""

    frame: int | None = None
    time: float | None = None
    height: int | None = None
    width: int | None = None
    stream: int | None = None


class _NamedEntry(msgspec.Struct):
    """An item of "images" or "categories" in a COCO document."""

    id: CocoId
    file_name: str | None = None
    name: str | None = None


class _Document(msgspec.Struct):
    annotations: list[_Record]
    images: list[_NamedEntry] = []
    categories: list[_NamedEntry] = []


def read_results(path: Path, ground_truth: Dataset) -> DetectionTable:
    """Read and validate any detector's results on `ground_truth`, preserving their order.

    `path` is a COCO results file, a directory that contains one, or a directory with one text file
    per image.
    """
    if path.is_dir():
        if not (files := [path / name for name in _RESULTS_FILE_NAMES if (path / name).is_file()]):
            from divalign_cli.datasets.results.yolo_text import read_yolo_results

            return read_yolo_results(path, ground_truth)
        path = files[0]
    batches = _iter_record_batches(path)
    first_batch = next(batches)
    image_field, name_field = (
        next(
            (
                key
                for key in keys
                if any(getattr(record, key) for record in first_batch.annotations[:1])
            ),
            "",
        )
        for keys in (["file_name"], ["category", "category_name", "class_name"])
    )
    get_image_key = attrgetter(image_field or "image_id")
    get_class_key = (
        attrgetter("category_id", name_field) if name_field else attrgetter("category_id")
    )
    image_encoder, class_encoder = KeyEncoder(), KeyEncoder()
    column_batches, row_count = [], 0
    masks: dict[int, str] = {}
    rows_without_box: list[int] = []

    def format_row_location(row: int) -> str:
        return f"{path}: record {row + 1}"

    for batch in chain([first_batch], batches):
        records = batch.annotations
        rows_without_box += [
            row_count + offset for offset, record in enumerate(records) if record.bbox is None
        ]
        boxes_and_scores = _extract_boxes_and_scores(records, format_row_location, row_count)
        column_batches.append(
            (
                image_encoder.encode_keys(map(get_image_key, records)),
                *boxes_and_scores,
                class_encoder.encode_keys(map(get_class_key, records)),
            )
        )
        masks |= {
            row_count + offset: str(record.segmentation, "utf-8")
            for offset, record in enumerate(records)
            if record.segmentation is not _NO_MASK
        }
        row_count += len(records)
    table = DetectionTable(*map(np.concatenate, zip(*column_batches, strict=True)))
    del column_batches
    lookup, resolver = (
        GroundTruthLookup(ground_truth),
        IdResolver(path, ground_truth, format_row_location),
    )
    conventions = _build_image_conventions(first_batch, lookup, ground_truth, image_field)
    table = resolver.resolve_column(table, "image_indices", image_encoder, *conventions)
    for row in rows_without_box:
        size_hw = ground_truth.sizes_hw[table.image_indices[row]]
        table.boxes_xyxy[row] = _compute_mask_box(
            masks.get(row, ""), size_hw, format_row_location(row)
        )
    conventions, matched_by_name = _build_class_conventions(
        first_batch, lookup, ground_truth, class_encoder, name_field
    )
    table = resolver.resolve_column(table, "labels", class_encoder, *conventions)
    validate_results(path, table, ground_truth, classes_matched_by_name=matched_by_name)
    if not masks:
        return table
    return replace(
        table, segmentations=to_string_array([masks.get(row, "") for row in range(row_count)])
    )


def write_results(
    path: Path,
    image_results: Iterable[ImageResults],
    classes: Sequence[str],
    category_ids: Sequence[int | None],
) -> None:
    """Stream `image_results` to `path`, one record per line.

    Each record has names, which `read_results` prefers, and ids, which pycocotools needs.
    """
    with write_atomically(path) as temporary_path, temporary_path.open("wb") as file:
        file.write(b"[")
        separator = b"\n"
        for result in image_results:
            detections = result.detections
            boxes_xyxy = detections.boxes_xyxy.astype(np.float64)
            boxes_xywh = np.column_stack(
                [boxes_xyxy[:, :2], compute_box_sizes_wh(boxes_xyxy)]
            ).tolist()
            rows = zip(
                detections.scores.tolist(), boxes_xywh, detections.labels.tolist(), strict=True
            )
            for row, (score, box, label) in enumerate(rows):
                record = _OutputRecord(
                    score, box, image_id=result.image_id, category_id=category_ids[label]
                )
                record.file_name, record.category = result.file_name, classes[label]
                record.frame, record.time = result.frame_index, result.timestamp
                record.height, record.width = result.size_hw or (None, None)
                record.stream = result.stream_index
                if detections.segmentations is not None:
                    record.segmentation = msgspec.Raw(detections.segmentations[row])
                file.write(separator + msgspec.json.encode(record))
                separator = b",\n"
        file.write(b"\n]\n")


def _iter_record_batches(path: Path) -> Iterator[_Document]:
    """Yield the records in batches, which limits peak memory.

    Evaluating 500,000 records peaks at 125 MB, against 288 MB without batching. The list is split
    at `},{`. A split inside a record never gives valid JSON, so if a batch fails to parse, the
    whole file is decoded at once.
    """
    if not path.exists():
        raise InputError(
            f"Cannot read the detections in {path}: there is no such file or directory. "
            "Give the path of a COCO results file, or of a directory with a text file per image."
        )
    content = read_bytes(str(path), MAX_FILE_BYTES).removeprefix(codecs.BOM_UTF8)
    decoder = msgspec.json.Decoder(list[_Record], strict=False)
    yielded_count, start, prefix = 0, 0, b""
    with suppress(msgspec.DecodeError, UnicodeDecodeError, RecursionError):
        while boundary := _RECORD_SEPARATOR.search(content, start + BATCH_BYTES):
            records = decoder.decode(prefix + content[start : boundary.start(1)] + b"]")
            yield _Document(records)
            yielded_count, start, prefix = yielded_count + len(records), boundary.end(1), b"["
        yield _Document(decoder.decode(prefix + content[start:]))
        return
    document = _decode_document(path, content)
    del document.annotations[:yielded_count]
    yield document


def _decode_document(path: Path, content: bytes) -> _Document:
    schema: Any = list[_Record] | _Document
    try:
        try:
            decoded = msgspec.json.decode(content, type=schema, strict=False)
        except msgspec.ValidationError:
            raise
        except msgspec.DecodeError, UnicodeDecodeError:
            # The slower standard parser reports line numbers, and accepts Python's NaN.
            parsed = json.loads(content, parse_constant=str)
            decoded = msgspec.json.decode(json.dumps(parsed), type=schema, strict=False)
    except msgspec.ValidationError as error:
        raise InputError(f"{path}: {_format_validation_error(error)}. {_FORMAT_HINT}") from error
    except (ValueError, RecursionError) as error:
        raise InputError(f"{path} is not valid JSON: {error}. {_FORMAT_HINT}") from error
    return decoded if isinstance(decoded, _Document) else _Document(decoded)


def _format_validation_error(error: msgspec.ValidationError) -> str:
    """Turn msgspec's "... - at `$[2].score`" into "record 3, score: ..."."""
    match = re.fullmatch(r"(.*) - at `\$(?:\.annotations)?\[(\d+)\]\.?(\w*).*`", str(error))
    if not match:
        return str(error)
    problem, index, field = match.groups()
    location = f"record {int(index) + 1}" + (f', "{field}"' if field else "")
    return f"{location}: {problem[0].lower()}{problem[1:]}"


def _compute_mask_box(
    segmentation: str, size_hw: np.ndarray, location: str
) -> tuple[float, float, float, float]:
    from pycocotools.mask import toBbox

    try:
        mask = to_rle(segmentation.encode(), *size_hw.tolist())
    except ValueError as error:
        raise InputError(f"{location} has a damaged segmentation: {error}.") from error
    if mask is None:
        raise InputError(f'{location} has no "bbox". {_FORMAT_HINT}')
    x, y, width, height = toBbox(mask).tolist()
    return x, y, x + width, y + height


def _extract_boxes_and_scores(
    records: list[_Record], format_row_location: Callable[[int], str], first_row: int
) -> tuple[np.ndarray, np.ndarray]:
    """Validate `records`, and return their (N, 4) xyxy boxes (0 if absent) and (N,) scores."""
    box_values = chain.from_iterable([record.bbox or (0, 0, 0, 0) for record in records])
    boxes = np.fromiter(box_values, np.float64, 4 * len(records)).reshape(-1, 4)
    scores = np.fromiter([record.score for record in records], np.float64, len(records))
    problems = {
        "a score that is not a finite number. Remove the record.": ~np.isfinite(scores),
        "a bbox that is not finite. Remove the record.": ~(np.abs(boxes) < MAX_NUMBER_MAGNITUDE),
        "a negative width or height. Write each bbox as [x, y, width, height].": (
            np.minimum(boxes[:, 2], boxes[:, 3]) < 0
        ),
    }
    for problem, is_invalid in problems.items():
        if is_invalid.any():
            index = int(is_invalid.nonzero()[0][0])
            record_summary = f"bbox {boxes[index].tolist()}, score {scores[index]}"
            raise InputError(
                f"{format_row_location(first_row + index)} ({record_summary}) has {problem}"
            )
    boxes[:, 2] += boxes[:, 0]
    boxes[:, 3] += boxes[:, 1]
    return boxes, scores


def _build_image_conventions(
    document: _Document, lookup: GroundTruthLookup, ground_truth: Dataset, field: str
) -> list[IdConvention]:
    """Return the candidate conventions for image keys, in order of preference.

    A file name in `field` takes precedence over ids, which often differ between tools.
    """
    if field:
        return [IdConvention(_require_field(field, lookup.find_image_by_name))]
    file_name_by_id = {entry.id: entry.file_name for entry in document.images}
    by_id, by_stem = (
        IdConvention(
            _require_field(
                "image_id",
                _prefer_declared_names(file_name_by_id, lookup.find_image_by_name, find_image),
            ),
            description,
        )
        for find_image, description in (
            (lookup.find_image_by_id, "each image_id as a 1-based index into the ground truth"),
            (lookup.find_image_by_stem, "each image_id as the name of the image's file"),
        )
    )
    return [by_stem, by_id] if ground_truth.has_generated_ids else [by_id, by_stem]


def _build_class_conventions(
    document: _Document,
    lookup: GroundTruthLookup,
    ground_truth: Dataset,
    class_encoder: KeyEncoder,
    field: str,
) -> tuple[list[IdConvention], bool]:
    """Return the candidate conventions for class keys, and whether they match by name.

    If the name `field` is set, the keys of `class_encoder` are (category id, name) pairs.
    """
    ground_truth_names = set(map(normalize_name, ground_truth.classes))
    # SAHI generates placeholder names for a model without class names; those are ignored.
    if field == "category" or (
        field and any(normalize_name(name or "") in ground_truth_names for _, name in class_encoder)
    ):
        find_by_name = _require_field(field, lookup.find_label_by_name)
        return [IdConvention(lambda id_and_name: find_by_name(id_and_name[1]))], True
    name_by_id = {entry.id: entry.name for entry in document.categories}

    def build_convention(find_by_id: Callable[[CocoId], int], description: str) -> IdConvention:
        find_label = _require_field(
            "category_id", _prefer_declared_names(name_by_id, lookup.find_label_by_name, find_by_id)
        )
        return IdConvention(
            (lambda id_and_name: find_label(id_and_name[0])) if field else find_label, description
        )

    conventions = [build_convention(lookup.find_label_by_id, "")]
    if ground_truth.has_generated_ids:
        conventions.append(
            build_convention(lookup.find_label_by_zero_based_id, "the classes as counting from 0")
        )
    return conventions, any(name_by_id.values())


def _require_field(field: str, find_index: Callable[[Any], int]) -> Callable[[Any], int]:
    """Wrap `find_index` to raise `GroundTruthLookupError` if a record lacks `field`."""

    def find_required_key(key: CocoId | None) -> int:
        if key is None:
            raise GroundTruthLookupError(f'has no "{field}". {_FORMAT_HINT}')
        return find_index(key)

    return find_required_key


def _prefer_declared_names(
    name_by_id: dict[CocoId, str | None],
    find_by_name: Callable[[str], int],
    find_by_id: Callable[[CocoId], int],
) -> Callable[[CocoId], int]:
    """Return a lookup that resolves an id by the name that the results file declares, if any."""
    return lambda key: find_by_name(name) if (name := name_by_id.get(key)) else find_by_id(key)
