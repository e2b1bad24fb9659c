"""Group the images that must stay in the same split: duplicates, video frames and user groups."""

import os
import re
from dataclasses import dataclass
from itertools import pairwise
from typing import TYPE_CHECKING

import numpy as np

from divalign_cli.datasets.dataset import Dataset
from divalign_cli.datasets.file_tree import get_stem
from divalign_cli.datasets.image_info import get_image_paths, inspect_images
from divalign_cli.datasets.splits.near_duplicates import (
    Thumbnails,
    compute_aligned_similarity,
    find_near_duplicate_pairs,
    load_thumbnails,
)
from divalign_cli.datasets.splits.nearest_neighbors import IndexArray
from divalign_cli.errors import InputError

if TYPE_CHECKING:
    from scipy.sparse import csr_array

# Roboflow names each augmented copy of `a.jpg` `a_jpg.rf.<hash>.jpg`.
_ROBOFLOW_COPY = re.compile(
    r"(.+?)(?:_(?:jpe?g|png|bmp|webp|tiff?))?\.rf\.[0-9a-z]+", re.IGNORECASE
)
_MIN_ADJACENT_FRAME_SIMILARITY = 0.75  # below the near-duplicate threshold, as objects move
_MAX_OCCLUSION_FRAMES = 25  # the longest interruption after which a view is linked again


@dataclass(frozen=True)
class ImageGraph:
    """A graph of images that must stay in the same split. Each edge array is (L, 2)."""

    fixed_edges: IndexArray  # duplicates of one file, and the groups of `group_by`
    video_edges: IndexArray  # frames with the same video name
    similarity_edges: IndexArray  # near-duplicates and adjacent frames
    temporal_order: IndexArray  # (I,), image indices in estimated capture order

    def compute_group_ids(self) -> IndexArray:
        """Return each image's connected component, (I,), numbered in order of first occurrence."""
        return _find_connected_components(
            len(self.temporal_order), self.fixed_edges, self.video_edges, self.similarity_edges
        )

    def segment_long_groups(
        self, group_ids: IndexArray, long_group_ids: IndexArray, segment_length: float
    ) -> IndexArray:
        """Split each of `long_group_ids` into segments of about `segment_length` images.

        Returns the new (I,) group ids. Named videos stay whole if a group has several. Duplicates
        of one file always stay together.
        """
        image_count = len(group_ids)
        duplicate_ids, video_ids = (
            _find_connected_components(image_count, self.fixed_edges),
            _find_connected_components(image_count, self.fixed_edges, self.video_edges),
        )
        segment_ids = group_ids.copy()
        for group in long_group_ids.tolist():
            members = self.temporal_order[group_ids[self.temporal_order] == group]
            has_several_videos = np.bincount(video_ids[members]).max() <= len(members) / 2
            unit_ids = (video_ids if has_several_videos else duplicate_ids)[members]
            _, first_occurrences, inverse = np.unique(
                unit_ids, return_index=True, return_inverse=True
            )
            positions = first_occurrences[inverse]  # the position of each unit's first image
            segment_starts = self._find_segment_starts(members, positions, segment_length)
            segment_ids[members] = (
                segment_ids.max() + 1 + np.searchsorted(segment_starts, positions, side="right")
            )
        return np.unique(segment_ids, return_inverse=True)[1]

    def _find_segment_starts(
        self, members: IndexArray, positions: IndexArray, segment_length: float
    ) -> list[int]:
        """Return a start near each multiple of `segment_length` that cuts the fewest edges."""
        position_by_image = np.full(len(self.temporal_order), -1)
        position_by_image[members] = positions
        edge_positions = np.sort(position_by_image[self.similarity_edges], axis=1)
        edge_starts, edge_ends = (
            np.bincount(endpoints + 1, minlength=len(members) + 1)
            for endpoints in edge_positions[edge_positions[:, 0] >= 0].T
        )
        crossing_counts, segment_starts = np.cumsum(edge_starts - edge_ends), []
        for nominal_start in np.linspace(
            0, len(members), max(round(len(members) / segment_length), 2) + 1
        )[1:-1]:
            candidates = np.arange(
                round(nominal_start - segment_length / 4),
                round(nominal_start + segment_length / 4) + 1,
            )
            candidates = candidates.clip(1, len(members) - 1)
            segment_starts.append(
                int(
                    candidates[
                        np.lexsort(
                            (np.abs(candidates - nominal_start), crossing_counts[candidates])
                        )[0]
                    ]
                )
            )
        return sorted(segment_starts)


def build_image_graph(dataset: Dataset, group_by: str | None = None) -> ImageGraph:
    """Build the `ImageGraph` of `dataset`. See `split_dataset` for `group_by`."""
    file_names: list[str] = dataset.file_names.tolist()
    video_names = [""] * len(file_names) if dataset.videos is None else dataset.videos.tolist()
    original_names, user_keys = list(map(_get_original_name, file_names)), []
    if group_by == "video":
        inferred_names = (
            re.sub(r"\d+(?=[^\d/]*$)", "", original_name) for original_name in original_names
        )
        video_names = [
            video_name or inferred_name
            for video_name, inferred_name in zip(video_names, inferred_names, strict=True)
        ]
    elif group_by is not None:
        user_keys = [_compute_group_keys(file_names, group_by)]
    fixed_edges = np.concatenate(
        [_link_equal_keys(keys) for keys in [*compute_duplicate_keys(dataset), *user_keys]]
    )
    name_order = sorted(
        range(len(file_names)),
        key=lambda index: (video_names[index], _get_natural_sort_key(original_names[index])),
    )
    sequence_keys = [
        "" if video_name else re.sub(r"\d+", "0", original_name)
        for video_name, original_name in zip(video_names, original_names, strict=True)
    ]
    thumbnails = load_thumbnails(get_image_paths(dataset))
    duplicate_edges = find_near_duplicate_pairs(thumbnails)
    similarity_edges = np.concatenate(
        [
            duplicate_edges,
            _link_adjacent_frames(thumbnails, name_order, sequence_keys, duplicate_edges),
        ]
    )
    return ImageGraph(
        fixed_edges,
        _link_equal_keys(video_names),
        similarity_edges,
        _estimate_temporal_order(thumbnails, np.array(name_order), duplicate_edges),
    )


def compute_duplicate_keys(dataset: Dataset) -> list[list[str]]:
    """Return two lists of per-image keys, in each of which equal keys mark duplicates.

    The first holds content digests. The second holds the original stem of a Roboflow copy, or "".
    """
    paths = get_image_paths(dataset)
    matches = [_ROBOFLOW_COPY.fullmatch(get_stem(path)) for path in paths]
    return [
        [info.digest.hex() for info in inspect_images(paths)],
        [match[1] if match else "" for match in matches],
    ]


def _link_adjacent_frames(
    thumbnails: Thumbnails,
    name_order: list[int],
    sequence_keys: list[str],
    duplicate_edges: IndexArray,
) -> IndexArray:
    """Return (L, 2) edges between similar images with consecutively numbered file names."""
    adjacent_pairs = np.array(
        [
            (left, right)
            for left, right in pairwise(name_order)
            if sequence_keys[left] and sequence_keys[left] == sequence_keys[right]
        ],
        np.int64,
    ).reshape(-1, 2)
    group_ids = _find_connected_components(len(thumbnails), duplicate_edges).tolist()
    joins_groups = np.array(
        [group_ids[left] != group_ids[right] for left, right in adjacent_pairs.tolist()], bool
    )
    is_similar = np.array(
        [
            group_ids[left] == group_ids[right]
            or compute_aligned_similarity(thumbnails[left], thumbnails[right])
            >= _MIN_ADJACENT_FRAME_SIMILARITY
            for left, right in adjacent_pairs.tolist()
        ],
        bool,
    )
    if 2 * is_similar.sum() > len(is_similar):
        # Most pairs are similar, so this is video. Also link across frames with a large occluder.
        group_ids, last_pair_by_group = (
            _find_connected_components(
                len(thumbnails), duplicate_edges, adjacent_pairs[is_similar]
            ).tolist(),
            {},
        )
        for pair_index, (previous_image, next_image) in enumerate(adjacent_pairs.tolist()):
            last_pair_by_group[group_ids[previous_image]] = pair_index
            if (
                pair_index
                - (start := last_pair_by_group.get(group_ids[next_image], -_MAX_OCCLUSION_FRAMES))
                < _MAX_OCCLUSION_FRAMES
            ):
                is_similar[start : pair_index + 1] = True
    return adjacent_pairs[is_similar & joins_groups]


def _estimate_temporal_order(
    thumbnails: Thumbnails, name_order: IndexArray, duplicate_edges: IndexArray
) -> IndexArray:
    """Return `name_order`, or a traversal of the near-duplicate graph if names appear shuffled."""
    from scipy.sparse.csgraph import reverse_cuthill_mckee

    downsampled = thumbnails[name_order, ::4, ::4].astype(np.int16)
    adjacent_distance, random_distance = (
        np.median(np.abs(downsampled - paired_images).sum(axis=(1, 2)))
        for paired_images in (
            np.roll(downsampled, 1, axis=0),
            np.random.default_rng(0).permutation(downsampled),
        )
    )
    if adjacent_distance <= 0.8 * random_distance or 2 * len(duplicate_edges) < len(thumbnails):
        return name_order
    return reverse_cuthill_mckee(_build_adjacency_matrix(len(thumbnails), duplicate_edges)).astype(
        np.int64
    )


def _get_original_name(name: str) -> str:
    """Return the path `name` without its extension and without a Roboflow copy suffix."""
    match = _ROBOFLOW_COPY.fullmatch(get_stem(name))
    return f"{os.path.dirname(name)}/{match[1] if match else get_stem(name)}"


def _get_natural_sort_key(name: str) -> list[str | int]:
    return [
        int(token) if index % 2 else token for index, token in enumerate(re.split(r"(\d+)", name))
    ]


def _compute_group_keys(names: list[str], group_by: str) -> list[str]:
    if group_by == "folder":
        return [os.path.dirname(name) or "." for name in names]
    try:
        matches = [re.search(group_by, name) for name in names]
    except re.error as error:
        raise InputError(f'Cannot group by "{group_by}": {error}.') from None
    if not any(matches):
        raise InputError(
            f'Cannot group by "{group_by}": it matches no file name, such as {names[0]}. '
            'Give "folder", "video" or a regular expression.'
        )
    return [(match[match.lastindex or 0] or "") if match else "" for match in matches]


def _link_equal_keys(keys: list[str]) -> IndexArray:
    """Return (L, 2) edges from each image to the first with its key. Empty keys are skipped."""
    first_index_by_key: dict[str, int] = {}
    pairs = [
        (first_index_by_key.setdefault(key, image_index), image_index)
        for image_index, key in enumerate(keys)
        if key
    ]
    return np.array(pairs, np.int64).reshape(-1, 2)


def _build_adjacency_matrix(image_count: int, *edges: IndexArray) -> csr_array:
    from scipy.sparse import csr_array

    starts, ends = np.concatenate(edges).T
    return csr_array((np.ones(len(starts)), (starts, ends)), shape=(image_count, image_count))


def _find_connected_components(image_count: int, *edges: IndexArray) -> IndexArray:
    from scipy.sparse.csgraph import connected_components

    return connected_components(_build_adjacency_matrix(image_count, *edges), directed=False)[
        1
    ].astype(np.int64)
