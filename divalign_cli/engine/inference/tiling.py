"""Sliced inference: detect in overlapping tiles of a large image, and merge the results."""

import math
from collections.abc import Sequence
from dataclasses import replace
from functools import partial, reduce
from typing import NamedTuple

import numpy as np

from divalign_cli.engine.inference.protocol import ImageDetector
from divalign_cli.errors import InputError
from divalign_cli.metrics.box_pairs import find_overlapping_pairs
from divalign_cli.structures import Detections, Image

_MIN_OVERLAP = 0.1  # fraction of the maximum tile side
_TRUNCATION_MARGIN = 0.03  # fraction of the overlap; a box this close to a tile's edge is truncated
_MATCH_IOU = 0.5
_X_AXIS, _Y_AXIS = 0, 1


class _Span(NamedTuple):
    """Consecutive tiles that cover `start` to `end` along one axis.

    `open_detections` can still match those of the next tile. `closed_detections` end before the
    last tile's overlap, and are set aside so that merging takes linear time and memory.
    """

    open_detections: Detections
    start: int
    end: int
    closed_detections: list[Detections]


def detect_in_tiles(
    detector: ImageDetector, image: Image, max_tile_hw: Sequence[float], resize_factor: float
) -> Detections:
    """Detect at `resize_factor`, in tiles that are at most `max_tile_hw` after resizing."""
    row_ranges, column_ranges = (
        _compute_tile_ranges(length, max_side / resize_factor)
        for length, max_side in zip(image.shape, max_tile_hw, strict=False)
    )
    tiles = [
        image[top:bottom, left:right] for top, bottom in row_ranges for left, right in column_ranges
    ]
    per_tile = detector.detect(tiles, [resize_factor] * len(tiles))
    if per_tile[0].segmentations is not None:
        raise InputError("Masks cannot be joined across tiles. Use --scale fit.")
    tile_detections = iter(per_tile)
    per_row = [
        _merge_along_axis(
            [_translate_boxes(next(tile_detections), left, top) for left, _ in column_ranges],
            column_ranges,
            _X_AXIS,
        )
        for top, _ in row_ranges
    ]
    merged = _merge_along_axis(per_row, row_ranges, _Y_AXIS)
    if embeddings := [tile.embedding for tile in per_tile if tile.embedding is not None]:
        total = np.sum(embeddings, axis=0)
        merged = replace(merged, embedding=total / max(np.linalg.norm(total), 1e-12))
    return merged[np.argsort(-merged.scores, kind="stable")]


def _compute_tile_ranges(length: int, max_side: float) -> list[tuple[int, int]]:
    """Return the minimum number of equally long, overlapping ranges that cover `length`."""
    overlap = _MIN_OVERLAP * max_side
    count = max(math.ceil((length - overlap) / (max_side - overlap)), 1)
    size = min(math.ceil((length + (count - 1) * overlap) / count), length)
    starts = np.linspace(0, length - size, count).round().astype(int).tolist()
    return [(start, start + size) for start in starts]


def _translate_boxes(detections: Detections, x_offset: int, y_offset: int) -> Detections:
    offset = np.array([x_offset, y_offset] * 2, np.float32)
    return replace(detections, boxes_xyxy=detections.boxes_xyxy + offset)


def _merge_along_axis(
    per_range: Sequence[Detections], ranges: Sequence[tuple[int, int]], axis: int
) -> Detections:
    spans = [_Span(item, *bounds, []) for item, bounds in zip(per_range, ranges, strict=True)]
    merged = reduce(partial(_merge_spans, axis=axis), spans)
    return Detections.concatenate([*merged.closed_detections, merged.open_detections])


def _merge_spans(first_span: _Span, second_span: _Span, axis: int) -> _Span:
    """Merge two adjacent spans, so that an object in their overlap gets one box."""
    overlap_start, overlap_end, low_column, high_column = (
        second_span.start,
        first_span.end,
        axis,
        axis + 2,
    )
    is_closed = first_span.open_detections.boxes_xyxy[:, high_column] <= overlap_start
    first_span.closed_detections.append(first_span.open_detections[is_closed])
    first, second = first_span.open_detections[~is_closed], second_span.open_detections

    margin = _TRUNCATION_MARGIN * (overlap_end - overlap_start) + 1
    first_truncated = first.boxes_xyxy[:, high_column] > overlap_end - margin
    second_truncated = second.boxes_xyxy[:, low_column] < overlap_start + margin
    first_rows, second_rows = _match_in_overlap(first, second, axis, overlap_start, overlap_end)
    matched = _fuse_pairs(
        first[first_rows],
        second[second_rows],
        first_truncated[first_rows],
        second_truncated[second_rows],
    )
    # An unmatched truncated box is dropped if it lies wholly inside the other tile.
    keep_first = ~(first_truncated & (first.boxes_xyxy[:, low_column] > overlap_start + margin))
    keep_second = ~(second_truncated & (second.boxes_xyxy[:, high_column] < overlap_end - margin))
    keep_first[first_rows] = keep_second[second_rows] = False
    merged = Detections.concatenate([matched, first[keep_first], second[keep_second]])
    return _Span(merged, first_span.start, second_span.end, first_span.closed_detections)


def _fuse_pairs(
    first: Detections, second: Detections, first_truncated: np.ndarray, second_truncated: np.ndarray
) -> Detections:
    """Keep each pair's untruncated box, else its higher score; unite two truncated boxes."""
    use_first = np.where(
        first_truncated == second_truncated, first.scores >= second.scores, second_truncated
    )
    boxes_xyxy = np.where(use_first[:, None], first.boxes_xyxy, second.boxes_xyxy)
    both_truncated = first_truncated & second_truncated
    boxes_xyxy[both_truncated, :2] = np.minimum(first.boxes_xyxy, second.boxes_xyxy)[
        both_truncated, :2
    ]
    boxes_xyxy[both_truncated, 2:] = np.maximum(first.boxes_xyxy, second.boxes_xyxy)[
        both_truncated, 2:
    ]
    return Detections(boxes_xyxy, np.where(use_first, first.scores, second.scores), first.labels)


def _match_in_overlap(
    first: Detections, second: Detections, axis: int, overlap_start: int, overlap_end: int
) -> tuple[np.ndarray, np.ndarray]:
    """Return the rows of `first` and `second` whose boxes agree within the overlap.

    Pairs are matched greedily by the product of their scores and their IoU.
    """
    clipped = []
    for detections in (first, second):
        boxes_xyxy = detections.boxes_xyxy.copy()
        boxes_xyxy[:, axis::2] = boxes_xyxy[:, axis::2].clip(overlap_start, overlap_end)
        clipped.append(boxes_xyxy)
    first_rows, second_rows, ious = find_overlapping_pairs(clipped[0], clipped[1], _MATCH_IOU)
    is_same_class = first.labels[first_rows] == second.labels[second_rows]
    gains = first.scores[first_rows] * second.scores[second_rows] * ious
    order = np.flatnonzero(is_same_class)[np.argsort(-gains[is_same_class], kind="stable")]
    matches: dict[int, int] = {}
    matched_second_rows = set[int]()
    for first_row, second_row in zip(
        first_rows[order].tolist(), second_rows[order].tolist(), strict=True
    ):
        if first_row not in matches and second_row not in matched_second_rows:
            matches[first_row] = second_row
            matched_second_rows.add(second_row)
    return np.array(list(matches), np.int64), np.array(list(matches.values()), np.int64)
