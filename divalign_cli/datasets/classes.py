"""Rename, merge and drop classes, and match them across datasets by name."""

import logging
from collections.abc import Mapping, Sequence
from dataclasses import replace

import numpy as np

from divalign_cli.datasets.dataset import Dataset, filter_dataset_boxes
from divalign_cli.datasets.ignore_regions import DISTRACTOR_CLASSES
from divalign_cli.datasets.names import normalize_name, sanitize_class_name
from divalign_cli.datasets.options import ReadOptions
from divalign_cli.errors import InputError, format_suggestion

_log = logging.getLogger(__name__)

MISSING_CATEGORY_ID = -1
"""The category id of a class that `match_classes` added and that the source does not have."""

# Names that occur in annotation files but are not loaded as classes.
_RESERVED_CLASS_NAMES = (*DISTRACTOR_CLASSES, "__ignore__", "_background_")


def match_classes(dataset: Dataset, classes: Sequence[str]) -> Dataset:
    """Remap the labels of `dataset` to a model's `classes`, matching names case-insensitively.

    A class that the dataset lacks gets the category id -1. A class that the model lacks raises
    `InputError`, unless it has no boxes or only ignored ones, which are dropped.
    """
    model_classes = set(map(normalize_name, classes))
    annotated_classes = [
        dataset.classes[label] for label in np.unique(dataset.labels[~dataset.ignored])
    ]
    if unknown := [name for name in annotated_classes if normalize_name(name) not in model_classes]:
        quoted_names = ", ".join(f'"{name}"' for name in unknown)
        subject = f"class {quoted_names} is" if len(unknown) == 1 else f"classes {quoted_names} are"
        raise InputError(
            f"{dataset.source}: {subject} unknown to this model ({', '.join(classes)}).\n"
            f'Map each to one of these with --rename "{unknown[0]}=NAME", '
            f'or leave it out with --drop "{unknown[0]}".'
        )
    return remap_classes(dataset, dataset.classes, classes)


def remap_classes(
    dataset: Dataset, source_names: Sequence[str], target_classes: Sequence[str]
) -> Dataset:
    """Rename the classes of `dataset` to `source_names`, and relabel to `target_classes`.

    Boxes of classes that are not in `target_classes` are dropped. Ignore regions are kept, because
    they apply to every class.
    """
    label_by_name = {normalize_name(name): label for label, name in enumerate(target_classes)}
    new_labels = np.array(
        [label_by_name.get(normalize_name(name), -1) for name in source_names], np.int64
    )
    category_ids = [MISSING_CATEGORY_ID] * len(target_classes)
    # A merged class takes the category id of its most frequent source class.
    for old_label in _sort_labels_by_frequency(dataset):
        if new_labels[old_label] >= 0:
            category_ids[new_labels[old_label]] = dataset.category_ids[old_label]
    labels = new_labels[dataset.labels]
    if target_classes:
        labels[dataset.is_ignore_region] = labels[dataset.is_ignore_region].clip(0)
    dataset = replace(
        dataset, classes=tuple(target_classes), category_ids=tuple(category_ids), labels=labels
    )
    return filter_dataset_boxes(dataset, labels >= 0)


def rename_and_drop_names(names: Sequence[str], options: ReadOptions) -> list[str]:
    """Apply `options.rename` to `names`. A name in `options.drop`, old or new, becomes empty."""
    renames = {
        normalize_name(old_name): sanitize_class_name(new_name)
        for old_name, new_name in options.rename.items()
    }
    dropped_names = set(map(normalize_name, options.drop))
    new_names = [renames.get(normalize_name(name), name) for name in names]
    return [
        "" if {normalize_name(name), normalize_name(new_name)} & dropped_names else new_name
        for name, new_name in zip(names, new_names, strict=True)
    ]


def apply_class_options(dataset: Dataset, options: ReadOptions) -> Dataset:
    """Apply `options.rename` and `options.drop`, and merge names that differ only in case."""
    names = rename_and_drop_names(dataset.classes, options)
    canonical_names = {
        normalize_name(names[label]): names[label] for label in _sort_labels_by_frequency(dataset)
    }
    classes = deduplicate_names([canonical_names[normalize_name(name)] for name in names if name])
    for name in dict.fromkeys(names):
        if canonical_names.get(normalize_name(name), name) != name:
            _log.info(
                '%s: read "%s" as "%s".',
                dataset.source,
                name,
                canonical_names[normalize_name(name)],
            )
    return remap_classes(dataset, names, classes)


def check_class_options(options: ReadOptions, classes: Sequence[str]) -> None:
    """Raise `InputError` if `options.rename` or `options.drop` names a class not in `classes`."""
    for option, names, valid_names in (
        ("--rename", options.rename, classes),
        ("--drop", options.drop, [*classes, *options.rename.values()]),
    ):
        for name in names:
            if normalize_name(name) not in (
                *map(normalize_name, valid_names),
                *_RESERVED_CLASS_NAMES,
            ):
                raise InputError(
                    f'{option}: there is no class "{name}". {format_suggestion(name, valid_names)}'
                )


def unify_split_classes(splits: Mapping[str, Dataset]) -> dict[str, Dataset]:
    """Give all splits the same classes and category ids, keeping the source's if consistent."""
    categories = {
        (category_id, name): None
        for dataset in splits.values()
        for category_id, name in zip(dataset.category_ids, dataset.classes, strict=True)
    }
    classes = deduplicate_names([name for _, name in categories])
    category_ids = tuple(category_id for category_id, _ in categories)
    if not len(classes) == len(categories) == len(set(category_ids)):
        classes.sort(key=normalize_name)
        category_ids = tuple(range(1, len(classes) + 1))
    return {
        name: replace(remap_classes(dataset, dataset.classes, classes), category_ids=category_ids)
        for name, dataset in splits.items()
    }


def _sort_labels_by_frequency(dataset: Dataset) -> list[int]:
    """Return the labels in ascending order of box count."""
    counts = np.bincount(dataset.labels[~dataset.is_ignore_region], minlength=len(dataset.classes))
    # On a tie "car" comes after "Car".
    return sorted(range(len(counts)), key=lambda label: (counts[label], dataset.classes[label]))


def deduplicate_names(names: Sequence[str]) -> list[str]:
    """Remove names that are equal after `normalize_name`, keeping the first spelling of each."""
    spellings: dict[str, str] = {}
    for name in names:
        spellings.setdefault(normalize_name(name), name)
    return list(spellings.values())
