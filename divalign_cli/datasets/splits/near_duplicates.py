"""Find near-duplicate images from their thumbnails.

A near-duplicate may be re-encoded, resized, letterboxed, mirrored, brighter or darker, and slightly
shifted, zoomed or rotated. Low-frequency DCT descriptors propose candidate pairs. Each pair is then
aligned and compared after high-pass filtering, which distinguishes two frames of one video from two
scenes with the same layout.
"""

from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray

from divalign_cli.datasets.image_info import inspect_images
from divalign_cli.datasets.splits.nearest_neighbors import IndexArray, find_nearest_neighbors
from divalign_cli.media.images import THUMBNAIL_SIZE

NEAR_DUPLICATE_THRESHOLD = 0.93
"""The minimum `compute_aligned_similarity` of two near-duplicates."""

Thumbnails = NDArray[np.uint8]  # (I, 32, 32), grey

_CANDIDATES_PER_IMAGE = 3
_DESCRIPTOR_FREQUENCIES = 6
_MIN_DESCRIPTOR_CORRELATION = 0.5  # pairs below this are not aligned
_MAX_SHIFT = 4  # thumbnail pixels
_LETTERBOX_TOLERANCE = 3  # grey levels
_MAX_MERGE_ROUNDS = 4


def load_thumbnails(paths: Sequence[str]) -> Thumbnails:
    """Return the thumbnails of readable image files, from the cache that validation fills."""
    joined = b"".join(info.thumbnail for info in inspect_images(paths))
    return np.frombuffer(joined, np.uint8).reshape(len(paths), THUMBNAIL_SIZE, THUMBNAIL_SIZE)


def find_near_duplicates(
    query_thumbnails: Thumbnails, reference_thumbnails: Thumbnails
) -> IndexArray:
    """Return, for each query, the index of a near-duplicate among the references, or -1."""
    match_indices = np.full(len(query_thumbnails), -1)
    for query_index, reference_index, is_mirrored in _find_candidate_pairs(
        _compute_descriptors(query_thumbnails),
        _compute_descriptors(reference_thumbnails),
        _CANDIDATES_PER_IMAGE,
    ):
        if match_indices[query_index] < 0 and _is_near_duplicate(
            query_thumbnails[query_index], reference_thumbnails[reference_index], is_mirrored
        ):
            match_indices[query_index] = reference_index
    return match_indices


def find_near_duplicate_pairs(thumbnails: Thumbnails) -> IndexArray:
    """Return (L, 2) index pairs of near-duplicates that form a spanning tree of each group."""
    from scipy.cluster.hierarchy import DisjointSet

    groups, descriptors, edges = (
        DisjointSet(range(len(thumbnails))),
        _compute_descriptors(thumbnails),
        [],
    )
    query_indices = reference_indices = np.arange(len(thumbnails))
    # The frames of a burst use up each other's candidate slots, so each merged group is queried
    # again through one representative.
    for _ in range(_MAX_MERGE_ROUNDS):
        merged_indices = []
        for row, column, is_mirrored in _find_candidate_pairs(
            descriptors[query_indices], descriptors[reference_indices], _CANDIDATES_PER_IMAGE + 1
        ):
            query_index, reference_index = int(query_indices[row]), int(reference_indices[column])
            if not groups.connected(query_index, reference_index) and _is_near_duplicate(
                thumbnails[query_index], thumbnails[reference_index], is_mirrored
            ):
                groups.merge(query_index, reference_index)
                merged_indices.append(query_index)
                edges.append((query_index, reference_index))
        if not merged_indices:
            break
        query_indices, reference_indices = (
            np.unique([groups[int(index)] for index in indices])
            for indices in (merged_indices, reference_indices)
        )
    return np.array(edges, np.int64).reshape(-1, 2)


def compute_aligned_similarity(first: np.ndarray, second: np.ndarray) -> float:
    """Return the correlation of two high-pass filtered thumbnails after affine (ECC) alignment."""
    import cv2

    first, second = (
        _remove_letterbox(thumbnail).astype(np.float32) for thumbnail in (first, second)
    )
    first, second = (
        thumbnail - cv2.GaussianBlur(thumbnail, (0, 0), 2) for thumbnail in (first, second)
    )
    template_crop, alignment_crop = slice(_MAX_SHIFT, -_MAX_SHIFT), slice(2, -2)
    shift_correlations = cv2.matchTemplate(
        second, first[template_crop, template_crop], cv2.TM_CCOEFF_NORMED
    )
    _, peak_correlation, _, (x, y) = cv2.minMaxLoc(shift_correlations)
    if peak_correlation < 0.4:  # too far apart for the alignment to converge
        return peak_correlation
    x, y = x - _MAX_SHIFT + alignment_crop.start, y - _MAX_SHIFT + alignment_crop.start
    warp = np.array([[1, 0, x], [0, 1, y]], np.float32)
    criteria = (cv2.TERM_CRITERIA_COUNT | cv2.TERM_CRITERIA_EPS, 6, 0.003)
    try:
        return cv2.findTransformECC(  # type: ignore[call-overload]  # the mask may be None
            first[alignment_crop, alignment_crop],
            second,
            warp,
            cv2.MOTION_AFFINE,
            criteria,
            None,
            3,
        )[0]
    except cv2.error:  # it did not converge, or an image is blank
        return 0.0


def compute_dct_coefficients(thumbnails: Thumbnails, frequency_count: int) -> NDArray[np.float32]:
    """Return each thumbnail's lowest 2D DCT coefficients: (I, F, F), F = `frequency_count`."""
    angles = (
        np.outer(np.arange(frequency_count), np.arange(THUMBNAIL_SIZE) + 0.5)
        * np.pi
        / THUMBNAIL_SIZE
    )
    basis = np.cos(angles).astype(np.float32)
    chunks = np.array_split(thumbnails, len(thumbnails) // 4096 + 1)
    return np.concatenate([basis @ chunk.astype(np.float32) @ basis.T for chunk in chunks])


def _is_near_duplicate(first: np.ndarray, second: np.ndarray, is_mirrored: int) -> bool:
    return (
        compute_aligned_similarity(first, second[:, ::-1] if is_mirrored else second)
        >= NEAR_DUPLICATE_THRESHOLD
    )


def _compute_descriptors(thumbnails: Thumbnails) -> NDArray[np.float32]:
    """Return (I, F * F) weighted DCT descriptors with unit norm, or near 0 for a blank image."""
    frequency_count = _DESCRIPTOR_FREQUENCIES
    cropped = np.fromiter(
        map(_remove_letterbox, thumbnails), (np.uint8, thumbnails.shape[1:]), len(thumbnails)
    )
    # Without the weights, the lowest frequencies (such as the sky's gradient) would dominate.
    weights = np.hypot(*np.indices((frequency_count, frequency_count))) ** 0.7
    descriptors = (
        compute_dct_coefficients(cropped, frequency_count) * weights.astype(np.float32)
    ).reshape(-1, frequency_count**2)
    return descriptors / np.maximum(np.linalg.norm(descriptors, axis=1, keepdims=True), 10)


def _find_candidate_pairs(
    queries: np.ndarray, references: np.ndarray, neighbor_count: int
) -> list[list[int]]:
    """Return [query index, reference index, is_mirrored] rows, by descending correlation."""
    mirror_signs = np.resize(np.array([1, -1], np.float32), references.shape[1])
    neighbors, correlations = find_nearest_neighbors(
        queries, np.concatenate([references, references * mirror_signs]), neighbor_count
    )
    rows, ranks = np.nonzero(correlations >= _MIN_DESCRIPTOR_CORRELATION)
    is_mirrored, columns = np.divmod(neighbors[rows, ranks], max(len(references), 1))
    order = np.argsort(-correlations[rows, ranks], kind="stable")
    return np.stack([rows, columns, is_mirrored], axis=1)[order].tolist()


def _remove_letterbox(image: np.ndarray) -> np.ndarray:
    """Crop letterbox bars and resize back; their edges would make any two images correlate."""
    import cv2

    corners = image[:: THUMBNAIL_SIZE - 1, :: THUMBNAIL_SIZE - 1].ravel().tolist()
    if max(corners) - min(corners) > _LETTERBOX_TOLERANCE:
        return image
    is_content = np.abs(image.astype(np.int16) - corners[0]) > _LETTERBOX_TOLERANCE
    top, left = (
        int(min(has_content.argmax(), has_content[::-1].argmax()))
        for has_content in (is_content.any(axis=1), is_content.any(axis=0))
    )
    # Margins on all sides, or very wide ones, are a uniform background and not a letterbox.
    if bool(top) == bool(left) or top + left > THUMBNAIL_SIZE // 3:
        return image
    cropped = image[top + 1 : -top - 1] if top else image[:, left + 1 : -left - 1]
    return cv2.resize(cropped, image.shape, interpolation=cv2.INTER_LINEAR)
