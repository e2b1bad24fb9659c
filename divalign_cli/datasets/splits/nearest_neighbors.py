"""Approximate nearest-neighbour search with random projection trees."""

from collections.abc import Iterator

import numpy as np
from numpy.typing import NDArray

_LEAF_SIZE = 1024  # references; up to this many, the search is exact
_TREE_COUNT = 6

IndexArray = NDArray[np.int64]


def find_nearest_neighbors(
    queries: np.ndarray, references: np.ndarray, neighbor_count: int
) -> tuple[IndexArray, np.ndarray]:
    """Return the indices and dot products of the references that best match each query.

    Both arrays are (Q, `neighbor_count`), in descending order of dot product, and padded with -1
    and minus infinity. More than `_LEAF_SIZE` references are searched with random projection trees,
    which rarely miss a neighbour that is much closer than the others.
    """
    rng = np.random.default_rng(0)
    tree_count = _TREE_COUNT if len(references) > _LEAF_SIZE else 1
    neighbors = np.full((len(queries), tree_count, neighbor_count), -1)
    products = np.full(neighbors.shape, -np.inf, np.float32)
    for tree in range(tree_count):
        for query_indices, reference_indices in _iter_leaves(queries, references, rng):
            dot_products = (
                queries[query_indices].astype(np.float32)
                @ references[reference_indices].astype(np.float32).T
            )
            for rank in range(min(neighbor_count, len(reference_indices))):
                best = np.arange(len(query_indices)), dot_products.argmax(axis=1)
                neighbors[query_indices, tree, rank], products[query_indices, tree, rank] = (
                    reference_indices[best[1]],
                    dot_products[best],
                )
                dot_products[best] = -np.inf
    shape = (len(queries), tree_count * neighbor_count)
    neighbors, products = _sort_neighbors(
        neighbors.reshape(shape), products.reshape(shape), -neighbors.reshape(shape)
    )
    products[:, 1:][neighbors[:, 1:] == neighbors[:, :-1]] = -np.inf  # found by several trees
    neighbors, products = _sort_neighbors(
        np.where(products > -np.inf, neighbors, -1), products, products
    )
    return neighbors[:, :neighbor_count], products[:, :neighbor_count]


def _sort_neighbors(
    neighbors: IndexArray, products: np.ndarray, keys: np.ndarray
) -> tuple[IndexArray, np.ndarray]:
    """Sort each row of `neighbors` and `products` by descending `keys`."""
    order = np.argsort(-keys, axis=1, kind="stable")
    return np.take_along_axis(neighbors, order, 1), np.take_along_axis(products, order, 1)


def _iter_leaves(
    queries: np.ndarray, references: np.ndarray, rng: np.random.Generator
) -> Iterator[tuple[IndexArray, IndexArray]]:
    """Yield the query and reference indices of each leaf of one random projection tree.

    Each node splits its references at the median of their projections on a random direction.
    """
    pending = [(np.arange(len(queries)), np.arange(len(references)))]
    while pending:
        query_indices, reference_indices = pending.pop()
        if len(reference_indices) <= _LEAF_SIZE or not len(query_indices):
            yield from (
                (query_indices[start : start + _LEAF_SIZE], reference_indices)
                for start in range(0, len(query_indices), _LEAF_SIZE)
            )
            continue
        pivots = references[rng.choice(reference_indices, 2, replace=False)].astype(np.float32)
        direction = pivots[0] - pivots[1] + 1e-3 * rng.standard_normal(pivots.shape[1], np.float32)
        projections = references[reference_indices] @ direction
        order, half = np.argsort(projections), len(reference_indices) // 2
        is_left = (
            queries[query_indices] @ direction < projections[order[half - 1 : half + 1]].mean()
        )
        pending += [
            (query_indices[is_left], reference_indices[order[:half]]),
            (query_indices[~is_left], reference_indices[order[half:]]),
        ]
