"""Load and split several labelled sources, each with its own validation set.

The primary source provides `val` as if it were the only source, so that runs with and without the
additional sources are comparable. Each additional source provides a domain such as `val-night`.
"""

import logging
from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from divalign_cli.datasets import Dataset, list_split_names, split_dataset
from divalign_cli.datasets.classes import deduplicate_names, match_classes
from divalign_cli.datasets.image_info import get_image_paths
from divalign_cli.datasets.load import LabelledDatasetReader
from divalign_cli.datasets.model_labels import describe_model_labels
from divalign_cli.datasets.names import normalize_name
from divalign_cli.datasets.splits.holdout import (
    BoolArray,
    InfeasibleSplitError,
    SplitAssignment,
    split_by_mask,
)
from divalign_cli.datasets.splits.manifest import SplitManifest
from divalign_cli.datasets.splits.near_duplicates import find_near_duplicates, load_thumbnails
from divalign_cli.engine.training.run_split import SPLIT_SEED, assign_to_training
from divalign_cli.engine.training.val_exclusion import exclude_val_from_labelled
from divalign_cli.errors import InputError
from divalign_cli.runs import Run
from divalign_cli.settings import DataSettings
from divalign_cli.structures import VAL_DOMAIN

_log = logging.getLogger(__name__)


class LabelledSources(NamedTuple):
    """Labelled datasets with a common class list; `data_settings` lists them in this order."""

    data_settings: DataSettings
    primary: Dataset
    additional: list[Dataset]


def read_labelled_sources(
    data_settings: DataSettings,
    reader: LabelledDatasetReader,
    parent_manifest: SplitManifest | None,
    inherited_classes: Sequence[str] = (),
    previous_primary_source: str | None = None,
) -> LabelledSources:
    """Read all labelled sources and map them to the union of their classes and `inherited_classes`.

    The primary source is `previous_primary_source` if it has training images of the parent run, and
    otherwise the one with the most of them; ties go to the largest. An entirely model-labelled
    source cannot provide `val`, so any other takes precedence.
    """
    assert data_settings.train is not None
    datasets = {
        source: reader.read_dataset(source, "train")
        for source in dict.fromkeys([data_settings.train, *data_settings.more_train])
    }
    for dataset in datasets.values():
        _check_model_labels(dataset, reader.model_label_masks[dataset.source], data_settings)

    def get_priority(source: str) -> tuple[bool, bool, int, int]:
        dataset = datasets[source]
        trained_count = (
            int(parent_manifest.match_images(dataset).train_mask.sum()) if parent_manifest else 0
        )
        return (
            not reader.model_label_masks[dataset.source].all(),
            source == previous_primary_source and trained_count > 0,
            trained_count,
            len(dataset),
        )

    primary_source = max(datasets, key=get_priority) if len(datasets) > 1 else data_settings.train
    additional_sources = [source for source in datasets if source != primary_source]
    ordered_datasets = [datasets[source] for source in (primary_source, *additional_sources)]
    classes = deduplicate_names(
        [*(name for dataset in ordered_datasets for name in dataset.classes), *inherited_classes]
    )
    primary, *additional = _mask_unlabelled_classes(ordered_datasets, classes, inherited_classes)
    return LabelledSources(
        data_settings.model_copy(
            update={"train": primary_source, "more_train": additional_sources}
        ),
        primary,
        additional,
    )


def _check_model_labels(
    dataset: Dataset, model_label_mask: BoolArray, data_settings: DataSettings
) -> None:
    if not model_label_mask.any():
        return
    description = describe_model_labels(dataset, model_label_mask)
    if not data_settings.allow_model_labels:
        raise InputError(
            f"{description} Training on them reproduces that model's errors. Correct the labels, "
            "or pass --set data.allow_model_labels=true to train on them as they are."
        )
    _log.info(f"{description} They are trained on, and never held out.")


def _mask_unlabelled_classes(
    datasets: Sequence[Dataset], classes: Sequence[str], inherited_classes: Sequence[str]
) -> list[Dataset]:
    """Map `datasets` to `classes`, and set the `labelled_class_masks` of each.

    A source labels the classes that it lists, except inherited classes that have no object in any
    source: training on negatives alone would erase them.
    """
    matched_datasets, names = (
        [match_classes(dataset, classes) for dataset in datasets],
        np.array(classes),
    )
    is_absent = _get_name_mask(classes, inherited_classes) & ~np.any(
        [dataset.count_objects_by_class() for dataset in matched_datasets], axis=0
    )
    if is_absent.any():
        _log.info(
            f"The training data has no {', '.join(names[is_absent])}. The run keeps these classes "
            "of its parent, and leaves them out of the loss. To remove one, use --drop."
        )
    masked_datasets = []
    for dataset, matched_dataset in zip(datasets, matched_datasets, strict=True):
        is_listed = _get_name_mask(classes, dataset.classes)
        if unlisted_names := ", ".join(names[~is_listed & ~is_absent]):
            _log.info(
                f"{dataset.source} does not label {unlisted_names}, so the loss on its images "
                "leaves them out. If it names them differently, use --rename."
            )
        class_masks = np.tile(is_listed & ~is_absent, (len(dataset), 1))
        masked_datasets.append(
            replace(
                matched_dataset, labelled_class_masks=None if class_masks.all() else class_masks
            )
        )
    return masked_datasets


def _get_name_mask(classes: Sequence[str], names: Sequence[str]) -> BoolArray:
    normalized_names = set(map(normalize_name, names))
    return np.array([normalize_name(name) in normalized_names for name in classes], np.bool_)


def find_sibling_val_split(source: str, data_settings: DataSettings) -> str | None:
    """Return `SOURCE#val` if `source` has a validation split in addition to its training split."""
    splits = (
        [] if data_settings.benchmark else list_split_names(source, data_settings.to_read_options())
    )
    return f"{source}#{VAL_DOMAIN}" if len(splits) > 1 and VAL_DOMAIN in splits else None


def split_additional_sources(
    sources: LabelledSources,
    reader: LabelledDatasetReader,
    train: Dataset,
    val: Dataset | None,
    parent_manifest: SplitManifest | None,
) -> tuple[list[Dataset], dict[str, Dataset]]:
    """Return all training sets, and the additional sources' validation sets by domain name.

    `train` and `val` are the primary source's splits. If there are several sources, no training set
    has an image of any validation set.
    """
    if not sources.additional:
        return [train], {}
    held_out_from = {VAL_DOMAIN: 0} if len(train) < len(sources.primary) else {}
    data_settings, train_datasets = sources.data_settings, [train]
    val_datasets: dict[str, Dataset] = {}
    for (name, source), source_dataset in zip(
        data_settings.get_additional_val_sources().items(), sources.additional, strict=True
    ):
        model_label_mask = reader.model_label_masks[source_dataset.source]
        if val_source := find_sibling_val_split(source, data_settings):
            val_datasets[name] = reader.read_dataset(val_source, "val", source_dataset.classes)
        elif data_settings.val_fraction and not model_label_mask.all():
            split_assignment = _inherit_split_assignment(
                source_dataset,
                train_datasets,
                [*filter(None, [val]), *val_datasets.values()],
                parent_manifest,
            )
            try:
                source_dataset, val_datasets[name] = split_dataset(
                    source_dataset,
                    data_settings.val_fraction,
                    SPLIT_SEED,
                    data_settings.group_by,
                    assign_to_training(split_assignment, model_label_mask),
                    cover_all_classes=False,
                )
                _log.info(f"{source}: holding out {len(val_datasets[name]):,} images as `{name}`.")
                held_out_from[name] = len(train_datasets)
            except InfeasibleSplitError:
                _log.warning(f"{source}: no images can be held out, so calibration excludes it.")
        train_datasets.append(source_dataset)
    all_vals = ({VAL_DOMAIN: val} if val else {}) | val_datasets
    return exclude_val_from_labelled(train_datasets, all_vals, held_out_from), val_datasets


def restore_additional_val_sets(run: Run, reader: LabelledDatasetReader) -> dict[str, Dataset]:
    """Load the validation sets of `run`'s additional sources, from the images that still exist."""
    data_settings, classes, val_datasets = run.settings.data, run.record.classes, {}
    for name, source in data_settings.get_additional_val_sources().items():
        if val_source := find_sibling_val_split(source, data_settings):
            val_datasets[name] = reader.read_dataset(val_source, "val", classes)
        elif manifest := run.read_split().load_manifest():
            source_dataset = reader.read_dataset(source, "train", classes)
            if (val_mask := manifest.get_extra_val_mask(source_dataset)).any():
                _, val_datasets[name] = split_by_mask(source_dataset, val_mask)
    return val_datasets


def _inherit_split_assignment(
    source_dataset: Dataset,
    train_datasets: Sequence[Dataset],
    val_datasets: Sequence[Dataset],
    parent_manifest: SplitManifest | None,
) -> SplitAssignment:
    """Assign each image to the split in which a previous source or run has it or a duplicate."""
    train_mask, val_mask = (
        _get_near_duplicate_mask(source_dataset, datasets)
        for datasets in (train_datasets, val_datasets)
    )
    if parent_manifest:
        parent_assignment = parent_manifest.match_images(source_dataset).split_assignment
        train_mask |= parent_assignment.train_mask
        val_mask |= parent_assignment.val_mask | parent_manifest.get_extra_val_mask(source_dataset)
    # If most of the source was held out before, the user now intends to train on it.
    return SplitAssignment(train_mask, val_mask & ~train_mask & (val_mask.mean() <= 0.5))


def _get_near_duplicate_mask(dataset: Dataset, references: Sequence[Dataset]) -> BoolArray:
    if not references:
        return np.zeros(len(dataset), np.bool_)
    thumbnails = load_thumbnails(
        [path for reference in references for path in get_image_paths(reference)]
    )
    return find_near_duplicates(load_thumbnails(get_image_paths(dataset)), thumbnails) >= 0
