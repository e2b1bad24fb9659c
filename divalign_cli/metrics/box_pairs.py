"""A sparse IoU join of two sets of boxes."""

import numpy as np

from divalign_cli.metrics.arrays import FloatArray, IndexArray


def find_overlapping_pairs(
    first_xyxy: np.ndarray, second_xyxy: np.ndarray, min_iou: float
) -> tuple[IndexArray, IndexArray, FloatArray]:
    """Return the rows in each (N, 4) array, and the IoU, of all pairs with an IoU above `min_iou`.

    `min_iou` must be at least 0.5. Each box of such a pair then contains the other's center, so a
    range query along one axis finds the candidates without an (N, M) matrix.
    """
    centers = (second_xyxy[:, :2] + second_xyxy[:, 2:]) / 2
    axis = int(np.ptp(centers, axis=0).argmax()) if len(centers) else 0
    order = np.argsort(centers[:, axis], kind="stable")
    starts = np.searchsorted(centers[order, axis], first_xyxy[:, axis], side="left")
    counts = np.searchsorted(centers[order, axis], first_xyxy[:, axis + 2], side="right") - starts
    counts = counts.clip(0)
    first_rows = np.repeat(np.arange(len(first_xyxy)), counts)
    second_rows = order[
        np.arange(counts.sum()) + np.repeat(starts - counts.cumsum() + counts, counts)
    ]

    first, second = first_xyxy[first_rows].astype(float), second_xyxy[second_rows].astype(float)
    sides = np.minimum(first[:, 2:], second[:, 2:]) - np.maximum(first[:, :2], second[:, :2])
    intersections = sides.clip(0).prod(axis=1)
    areas = (first[:, 2:] - first[:, :2]).prod(axis=1) + (second[:, 2:] - second[:, :2]).prod(
        axis=1
    )
    ious = intersections / np.maximum(areas - intersections, 1e-12)
    is_match = ious > min_iou
    return first_rows[is_match], second_rows[is_match], ious[is_match]
