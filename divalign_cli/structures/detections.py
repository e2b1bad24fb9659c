"""The detections of one image, of one video frame and of a whole dataset."""

import json
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from divalign_cli.structures.image import Image

if TYPE_CHECKING:
    import supervision

_MAX_REPR_ROWS = 3


@dataclass(frozen=True, eq=False, repr=False)
class Detections:
    """The detections of one image, in descending order of score.

    `len` counts them. Indexing with a boolean mask, an index array, a slice or an integer returns
    a `Detections` with those rows. `==` compares the rows and ignores `embedding`.
    """

    boxes_xyxy: NDArray[np.floating]  # (N, 4), pixels of the original image
    scores: NDArray[np.floating]  # (N,)
    labels: NDArray[np.integer]  # (N,), 0..K-1
    segmentations: np.ndarray | None = None  # (N,) StringDType, each COCO's RLE as JSON text
    embedding: np.ndarray | None = None  # (D,) L2-normalized, of the whole image

    @classmethod
    def concatenate(cls, parts: Sequence[Detections]) -> Detections:
        """Concatenate the rows of `parts`, which must not be empty. The embedding is dropped."""
        masks = [part.segmentations for part in parts if part.segmentations is not None]
        return cls(
            np.concatenate([part.boxes_xyxy for part in parts]),
            np.concatenate([part.scores for part in parts]),
            np.concatenate([part.labels for part in parts]),
            np.concatenate(masks) if masks else None,
        )

    def __len__(self) -> int:
        return len(self.scores)

    def __getitem__(self, index: int | slice | Sequence[int] | np.ndarray) -> Detections:
        return _select_rows(self, [index] if isinstance(index, int | np.integer) else index)

    def __eq__(self, other: object) -> bool:
        if not isinstance(other, Detections):
            return NotImplemented
        columns, other_columns = _get_columns(self), _get_columns(other)
        return columns.keys() == other_columns.keys() and all(
            np.array_equal(column, other_columns[name]) for name, column in columns.items()
        )

    def __repr__(self) -> str:
        head = self[:_MAX_REPR_ROWS]
        rows = [
            f"label {label} score {score:.2f} box {[round(value) for value in box]}"
            for box, score, label in zip(
                head.boxes_xyxy.tolist(), head.scores, head.labels, strict=True
            )
        ]
        if len(self) > _MAX_REPR_ROWS:
            rows.append("...")
        count = f"{len(self)}" if self.segmentations is None else f"{len(self)} with masks"
        return f"Detections({count}{': ' if rows else ''}{'; '.join(rows)})"

    @property
    def masks(self) -> list[NDArray[np.bool_]] | None:
        """An (H, W) mask for each detection, or None if the detector predicts no masks."""
        return None if self.segmentations is None else list(self.iter_masks())

    def iter_masks(self) -> Iterator[NDArray[np.bool_]]:
        """Decode the masks lazily: 100 masks of a 12-megapixel image take over a gigabyte."""
        from pycocotools.mask import decode

        for rle_json in () if self.segmentations is None else self.segmentations:
            yield decode(json.loads(rle_json)).astype(bool)

    def to_supervision(self, classes: Sequence[str]) -> supervision.Detections:
        """Convert for the annotators and zones of the optional `supervision` package.

        `classes` are the model's class names, and give each detection its `class_name`.
        """
        import supervision

        return supervision.Detections(
            xyxy=self.boxes_xyxy.copy(),
            mask=np.stack(masks) if (masks := self.masks) else None,
            confidence=self.scores.copy(),
            class_id=self.labels.copy(),
            data={"class_name": np.array(classes)[self.labels]},
        )


class FrameResult(NamedTuple):
    """One frame of a video with its detections."""

    frame: int  # zero-based frame index
    time: float  # seconds from the start of the video
    image: Image  # upright
    detections: Detections


@dataclass(frozen=True)
class DetectionTable:
    """The detections of a whole dataset, one row each."""

    image_indices: NDArray[np.integer]  # (N,), indices into the dataset's images
    boxes_xyxy: NDArray[np.floating]  # (N, 4), pixels of the original image
    scores: NDArray[np.floating]  # (N,), raw
    labels: NDArray[np.integer]  # (N,), indices into the dataset's classes
    segmentations: np.ndarray | None = None  # as in `Detections`, or polygons instead of RLE

    @classmethod
    def from_detections(cls, per_image: Sequence[Detections]) -> DetectionTable:
        """Concatenate the detections of images 0, 1, 2 and so on; `per_image` must not be empty."""
        image_indices = np.repeat(np.arange(len(per_image)), list(map(len, per_image)))
        return cls(image_indices, **_get_columns(Detections.concatenate(per_image)))

    def select_rows(self, rows: np.ndarray) -> DetectionTable:
        """Return the rows that a boolean mask or an index array selects."""
        return _select_rows(self, rows)

    def get_image_detections(self, index: int) -> Detections:
        table = self.select_rows(self.image_indices == index)
        return Detections(table.boxes_xyxy, table.scores, table.labels, table.segmentations)

    def split_by_image(self, image_count: int) -> list[Detections]:
        """Invert `from_detections`, in O(N log N) time."""
        order = np.argsort(self.image_indices, kind="stable")
        offsets = np.searchsorted(self.image_indices[order], np.arange(1, image_count))
        detections = Detections(self.boxes_xyxy, self.scores, self.labels, self.segmentations)
        return [detections[rows] for rows in np.split(order, offsets)]


def _select_rows[Record: (Detections, DetectionTable)](record: Record, rows: Any) -> Record:
    return replace(record, **{name: column[rows] for name, column in _get_columns(record).items()})


def _get_columns(record: Detections | DetectionTable) -> dict[str, Any]:
    """Return the arrays that have one row per detection, by field name."""
    return {
        name: column
        for name, column in vars(record).items()
        if column is not None and name != "embedding"
    }
