"""Hold out a validation set that has no duplicates or near-duplicates in the training set."""

import logging
from dataclasses import dataclass, replace

import numpy as np
from numpy.typing import NDArray

from divalign_cli.datasets.dataset import Dataset, RepairSummary, select_subset
from divalign_cli.datasets.names import format_count
from divalign_cli.datasets.splits.grouping import build_image_graph
from divalign_cli.datasets.splits.nearest_neighbors import IndexArray
from divalign_cli.errors import InputError

_log = logging.getLogger(__name__)

BoolArray = NDArray[np.bool_]

_MIN_SEGMENT_FRAMES = 50  # unless the validation set is smaller; each boundary leaks slightly
_VAL_SEGMENT_COUNT = 4  # in a large validation set, so that it covers several time ranges


class InfeasibleSplitError(InputError):
    """Every possible validation set would leak, or would remove a class from the training set."""


@dataclass(frozen=True)
class SplitAssignment:
    """The images of a dataset that a previous run trained and validated on, as (I,) masks."""

    train_mask: BoolArray
    val_mask: BoolArray


def split_dataset(
    dataset: Dataset,
    val_fraction: float,
    seed: int,
    group_by: str | None = None,
    previous_assignment: SplitAssignment | None = None,
    *,
    cover_all_classes: bool = True,
) -> tuple[Dataset, Dataset]:
    """Return a training set and a validation set with about `val_fraction` of the images.

    Duplicates, near-duplicates, adjacent frames and annotated videos stay in one split. So do the
    groups of `group_by`: "folder", "video" (the annotated video name, else the file name without
    its last number), or a regular expression whose match in the file name is the group key.

    Images in `previous_assignment` keep their split, and `val_fraction` then applies to the new
    images. With `cover_all_classes`, extra images are held out if necessary so that the validation
    set has every class, where possible.
    """
    if not 0 < val_fraction < 1:
        raise InputError(f"The validation fraction must lie between 0 and 1, not {val_fraction}.")
    if seed < 0:
        raise InputError(f"The seed must be 0 or more, not {seed}.")
    previous_assignment = previous_assignment or SplitAssignment(*np.zeros((2, len(dataset)), bool))
    graph, target_val_size = build_image_graph(dataset, group_by), val_fraction * len(dataset)
    component_ids = graph.compute_group_ids()
    component_sizes, segment_length = (
        np.bincount(component_ids),
        max(target_val_size / _VAL_SEGMENT_COUNT, min(target_val_size, _MIN_SEGMENT_FRAMES), 1),
    )
    # Segment a video only if too few images lie outside it, or if no whole group can be held out.
    for is_long in (
        component_sizes > max(len(dataset) - target_val_size / 2, 1),
        component_sizes > max(segment_length, 1),
    ):
        group_ids = (
            graph.segment_long_groups(component_ids, np.flatnonzero(is_long), segment_length)
            if is_long.any()
            else component_ids
        )
        if (
            val_mask := _select_val_images(
                dataset, group_ids, val_fraction, seed, previous_assignment, cover_all_classes
            )
        ).any():
            break
    else:
        cause = (
            f"its {format_count(len(dataset), 'image')} form one group"
            if not group_ids.any()
            else "training needs every group of images that has objects"
        )
        raise InfeasibleSplitError(
            f"{dataset.source}: cannot hold out a validation set, because {cause}. "
            "Add images or change --group-by."
        )
    if len(divided_components := np.intersect1d(component_ids[val_mask], component_ids[~val_mask])):
        _log.info(
            f"{dataset.source}: {component_sizes[divided_components].sum():,} images are "
            "continuous footage or show one view, so contiguous segments of them are held out. "
            "Metrics on other footage may be lower."
        )
    train, val = split_by_mask(dataset, val_mask)
    train_labels, val_labels = (np.unique(split.labels[~split.ignored]) for split in (train, val))
    for labels, template in (
        (
            np.setdiff1d(train_labels, val_labels if cover_all_classes else train_labels),
            "`val` has no %s, so that class is not evaluated. Too few "
            "independent images contain it, and the training set has priority.",
        ),
        (
            np.setdiff1d(val_labels, train_labels),
            "%s is only in images that the previous run held out, so it is not learnt.",
        ),
    ):
        if len(labels):
            _log.warning(
                f"%s: {template}",
                dataset.source,
                ", ".join(dataset.classes[label] for label in labels),
            )
    return train, val


def split_by_mask(dataset: Dataset, val_mask: BoolArray) -> tuple[Dataset, Dataset]:
    """Return the training set and the validation set that the (I,) `val_mask` selects."""
    train, val = (select_subset(dataset, np.flatnonzero(mask)) for mask in (~val_mask, val_mask))
    return train, replace(val, source=f"{dataset.source} (held out)", repairs=RepairSummary())


def _select_val_images(
    dataset: Dataset,
    group_ids: IndexArray,
    val_fraction: float,
    seed: int,
    previous_assignment: SplitAssignment,
    cover_all_classes: bool,
) -> BoolArray:
    """Return an (I,) mask of the images to hold out; all False if they would contain no object."""
    in_train_group, in_val_group = (
        np.isin(group_ids, group_ids[mask])
        for mask in (previous_assignment.train_mask, previous_assignment.val_mask)
    )
    fixed_val_mask, is_unassigned = (
        previous_assignment.val_mask | in_val_group & ~in_train_group,
        ~in_train_group & ~in_val_group,
    )
    group_order = np.random.default_rng(seed).permutation(group_ids.max() + 1)
    group_order = group_order[np.isin(group_order, group_ids[is_unassigned])]
    target_size = fixed_val_mask.sum() + val_fraction * is_unassigned.sum()
    max_size = max(fixed_val_mask.sum() + is_unassigned.sum() / 3, target_size)

    selector = _ValGroupSelector(dataset, group_ids, fixed_val_mask)
    selector.fill(group_order, target_size)
    if cover_all_classes and selector.get_missing_labels().size:
        # The random selection missed a class, so restart and cover each class first.
        selector = _ValGroupSelector(dataset, group_ids, fixed_val_mask)
        selector.add_groups_for_missing_classes(group_order, max_size)
        selector.fill(group_order, target_size)
    if not selector.total_counts.any():  # images without labels
        return np.isin(group_ids, selector.selected_groups)
    if not selector.val_counts.any():
        selector = _ValGroupSelector(dataset, group_ids, fixed_val_mask)
        selector.add_smallest_group(group_order)
    return (
        fixed_val_mask | np.isin(group_ids, selector.selected_groups)
    ) & selector.val_counts.any()


class _ValGroupSelector:
    """Greedily adds whole groups of images to a validation set, counting objects per class."""

    def __init__(self, dataset: Dataset, group_ids: IndexArray, fixed_val_mask: BoolArray) -> None:
        from scipy.sparse import csr_array

        image_indices, labels = (
            column[~dataset.ignored] for column in (dataset.image_indices, dataset.labels)
        )
        self.group_sizes, class_count = np.bincount(group_ids), len(dataset.classes)
        self.group_counts = csr_array(  # (G, K), objects of each class in each group
            (np.ones(len(labels), np.int64), (group_ids[image_indices], labels)),
            (len(self.group_sizes), class_count),
        )
        self.total_counts = np.bincount(labels, minlength=class_count)
        self.val_counts = np.bincount(labels[fixed_val_mask[image_indices]], minlength=class_count)
        self.image_count, self.selected_groups = int(fixed_val_mask.sum()), list[int]()

    def get_missing_labels(self) -> IndexArray:
        """Return the labels that have objects, but none in the validation set, rarest first."""
        labels_by_frequency = np.argsort(self.total_counts, kind="stable")
        return labels_by_frequency[
            ((self.total_counts > 0) & (self.val_counts == 0))[labels_by_frequency]
        ]

    def fill(self, group_order: IndexArray, target_size: float) -> None:
        """Add groups in `group_order` until the validation set has about `target_size` images."""
        max_class_fraction = max(target_size / self.group_sizes.sum() + 0.25, 0.5)
        for group in group_order[~np.isin(group_order, self.selected_groups)].tolist():
            if self.image_count + self.group_sizes[group] / 2 <= target_size:
                self._try_add_group(group, max_class_fraction)

    def add_groups_for_missing_classes(self, group_order: IndexArray, max_size: float) -> None:
        """Add one group for each missing class, without exceeding `max_size` images."""
        by_class = self.group_counts[group_order].tocsc()
        for label in self.get_missing_labels().tolist():
            rows = by_class.indices[by_class.indptr[label] : by_class.indptr[label + 1]]
            for group in group_order[rows].tolist():
                if self.val_counts[label]:
                    break
                if self.image_count + self.group_sizes[group] <= max_size:
                    self._try_add_group(group, 0.5)

    def add_smallest_group(self, group_order: IndexArray) -> None:
        """Add the smallest group that has an object and leaves every class in the training set."""
        groups_with_objects = group_order[np.diff(self.group_counts.indptr)[group_order] > 0]
        for group in groups_with_objects[
            np.argsort(self.group_sizes[groups_with_objects], kind="stable")
        ].tolist():
            if not self.val_counts.any():
                self._try_add_group(group, 1)

    def _try_add_group(self, group: int, max_class_fraction: float) -> None:
        """Add `group`, unless that holds out all or over `max_class_fraction` of any class."""
        row = slice(self.group_counts.indptr[group], self.group_counts.indptr[group + 1])
        labels = self.group_counts.indices[row]
        new_counts, total_counts = (
            self.val_counts[labels] + self.group_counts.data[row],
            self.total_counts[labels],
        )
        if ((new_counts <= max_class_fraction * total_counts) & (new_counts < total_counts)).all():
            self.val_counts[labels] = new_counts
            self.image_count += self.group_sizes[group]
            self.selected_groups.append(group)
