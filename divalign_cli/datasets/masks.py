"""Instance masks, stored as the JSON text of COCO segmentations and decoded on demand."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import msgspec
import numpy as np
from numpy.typing import NDArray

Rle = dict[str, Any]
"""pycocotools' compressed run-length encoding: {"size": [H, W], "counts": bytes}."""

_MAX_EMPTY_JSON_LENGTH = len("[ [ ] ]")  # also covers `null` and `[]`


@dataclass(frozen=True, eq=False)
class PackedMasks:
    """One segmentation per box, in a single buffer instead of N Python objects."""

    json_buffer: bytearray
    spans: NDArray[np.int64]  # (N, 2), start and end in `json_buffer`; equal if there is no mask

    def __getitem__(self, row: int) -> bytes:
        start, end = self.spans[row].tolist()
        return bytes(self.json_buffer[start:end])

    @property
    def has_mask(self) -> NDArray[np.bool_]:
        """(N,), True for boxes that have a mask."""
        return self.spans[:, 1] > self.spans[:, 0]

    def select_rows(self, rows: NDArray[np.integer]) -> PackedMasks:
        return PackedMasks(self.json_buffer, self.spans[rows])


def pack_masks(segmentations: Sequence[Any]) -> PackedMasks | None:
    """Pack one bytes-like JSON segmentation per box. Return None if all of them are empty."""
    lengths = np.fromiter(map(len, segmentations), np.int64, len(segmentations))
    has_mask = lengths > _MAX_EMPTY_JSON_LENGTH
    if not has_mask.any():
        return None
    ends = np.cumsum(lengths)
    json_buffer = bytearray()
    for segmentation in segmentations:  # `bytes.join` would hold an 80-byte view of each
        json_buffer += segmentation
    return PackedMasks(json_buffer, np.stack([ends - lengths * has_mask, ends], axis=1))


def encode_mask(mask: NDArray[np.bool_]) -> Rle:
    """Encode an (H, W) binary mask as a COCO RLE segmentation."""
    from pycocotools import mask as coco_mask

    rle = coco_mask.encode(np.asfortranarray(mask, dtype=np.uint8))
    return {"size": rle["size"], "counts": rle["counts"].decode()}


class _RleSegmentation(msgspec.Struct):
    size: tuple[int, int]
    counts: str | list[int]


def to_rle(segmentation: bytes, height: int, width: int) -> Rle | None:
    """Convert a JSON segmentation to compressed RLE, or return None if it is empty.

    Raises ValueError for input that pycocotools' C code would misinterpret or crash on.
    """
    from pycocotools import mask as coco_mask

    try:
        decoded = msgspec.json.decode(
            segmentation or b"null",
            type=list[list[float] | float] | _RleSegmentation | None,
            strict=False,
        )
    except msgspec.MsgspecError as error:
        raise ValueError(str(error)) from None
    if isinstance(decoded, _RleSegmentation):
        if height and decoded.size != (height, width):
            raise ValueError(
                f"its size is {list(decoded.size)}, but the image's is {[height, width]}"
            )
        rle = {"size": list(decoded.size), "counts": decoded.counts}
        if isinstance(decoded.counts, str):
            return {**rle, "counts": decoded.counts.encode()}
        if (
            sum(decoded.counts) != decoded.size[0] * decoded.size[1]
            or min(decoded.counts, default=-1) < 0
        ):
            raise ValueError("its run lengths do not add up to its size")
        return coco_mask.frPyObjects(rle, *decoded.size)
    nested_polygons = [item for item in decoded or () if isinstance(item, list)]
    # A single polygon may be written without the outer list.
    flat_polygon = [item for item in decoded or () if isinstance(item, float)]
    polygons = [polygon for polygon in [*nested_polygons, flat_polygon] if len(polygon) >= 6]
    if not polygons:
        return None
    if not (height and width):
        raise ValueError("the image's width and height are not given")
    if not all(abs(value) < 100 * max(height, width) for polygon in polygons for value in polygon):
        raise ValueError("its polygon lies far outside the image")
    return coco_mask.merge(coco_mask.frPyObjects(polygons, height, width))
