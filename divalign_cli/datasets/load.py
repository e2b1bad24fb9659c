"""Load datasets from a path: detect the format, select splits, parse, validate, edit classes."""

import logging
import os
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Literal

import numpy as np

from divalign_cli.datasets.classes import (
    apply_class_options,
    check_class_options,
    match_classes,
    remap_classes,
    unify_split_classes,
)
from divalign_cli.datasets.dataset import Dataset
from divalign_cli.datasets.file_tree import FileTree
from divalign_cli.datasets.formats import detect_format_and_splits
from divalign_cli.datasets.ignore_regions import get_object_classes
from divalign_cli.datasets.model_labels import (
    check_no_model_labels,
    find_model_labelled_images,
    warn_unless_corrected,
)
from divalign_cli.datasets.names import infer_split_type, normalize_name
from divalign_cli.datasets.options import ReadOptions
from divalign_cli.datasets.unvalidated import (
    ReadContext,
    SplitReader,
    UnvalidatedDataset,
    ValidationProblem,
)
from divalign_cli.datasets.validation import raise_for_problems, repair_dataset, validate_dataset
from divalign_cli.errors import InputError, format_suggestion

_log = logging.getLogger(__name__)

DatasetRole = Literal["train", "val", "test", "unlabelled"]

# The split types that are accepted for each role, in order of preference.
_SPLIT_TYPES_BY_ROLE = {
    "train": ("train", "trainval"),
    "val": ("val",),
    "test": ("test", "val"),
    "unlabelled": ("unlabelled", "train", "trainval"),
}
_DEFAULT_OPTIONS = ReadOptions()


def get_data_root() -> Path:
    """Return the root directory of prepared data: `$DIVALIGN_DATA`, else `./data`."""
    return Path(os.environ.get("DIVALIGN_DATA") or "data").expanduser()


def load_dataset(
    source: str | Path,
    role: DatasetRole,
    options: ReadOptions = _DEFAULT_OPTIONS,
    *,
    check_images: bool = True,
    reject_model_labels: bool = False,
) -> Dataset:
    """Load the split of `source` that matches `role`, or the split named as in `PATH#valid`.

    With `check_images=False`, images are opened only if the format needs their sizes, and COCO
    boxes are not repaired. For the role "unlabelled", the result has no boxes or classes.
    With `reject_model_labels`, uncorrected predictions raise `InputError`.
    """
    _, split_readers = discover_splits(
        source, options, check_images=check_images, read_labels=role != "unlabelled"
    )
    reader = (
        split_readers[0]
        if len(split_readers) == 1
        else _select_split_for_role(str(source), split_readers, role)
    )
    name = str(source) if len(split_readers) == 1 else f"{source}#{reader.name}"
    if len(split_readers) == 1 and parse_source(source)[1] is None:
        _warn_role_mismatch(name, reader, role)
    if role == "unlabelled":
        read_split = reader.read
        reader = replace(reader, read=lambda: strip_labels(read_split()))
    (dataset,) = read_validated_splits(name, [reader], options, check_images=check_images).values()
    if role == "unlabelled":
        return dataset
    if reject_model_labels:
        check_no_model_labels(dataset, read_images=check_images)
    if not len(dataset.labels) and role == "test":
        _log.warning(
            f"{name} has no boxes, so every detection in it counts as a false positive. If its "
            "images do contain objects, pass the path of their annotations."
        )
        return apply_class_options(dataset, options)
    if not len(dataset.labels):
        raise InputError(
            f"{name} has no boxes, so it cannot be the {role} set. Pass the path of the "
            "annotations. Use images without labels as --unlabelled, or as --test if they contain "
            "no objects."
        )
    if check_images or options.rename or options.drop:
        dataset = apply_class_options(dataset, options)
    if not len(dataset.labels):
        raise InputError(f"{name}: no boxes are left after dropping {', '.join(options.drop)}.")
    return dataset


def load_dataset_splits(
    source: str | Path, split_readers: list[SplitReader], options: ReadOptions
) -> dict[str, Dataset]:
    """Load and validate the splits of `split_readers`, and give them one common class list."""
    splits = read_validated_splits(str(source), split_readers, options)
    check_class_options(options, [name for dataset in splits.values() for name in dataset.classes])
    return unify_split_classes(
        {name: apply_class_options(split, options) for name, split in splits.items()}
    )


def list_split_names(source: str | Path, options: ReadOptions = _DEFAULT_OPTIONS) -> list[str]:
    """Return the split names of `source` without reading its labels or images."""
    return [reader.name for reader in discover_splits(source, options)[1]]


def open_file_tree(path: Path) -> FileTree:
    if path.is_file() or path.is_dir():
        return FileTree(path)
    sibling_names = os.listdir(path.parent) if path.parent.is_dir() else []
    hint = format_suggestion(path.name, sibling_names)
    hint = hint if hint.endswith("?") else "Check the path."
    raise InputError(f"{path}: there is no such file or directory. {hint}")


def discover_splits(
    source: str | Path, options: ReadOptions, *, check_images: bool = True, read_labels: bool = True
) -> tuple[str, list[SplitReader]]:
    """Return the format name of `source` and its split readers; only one for `PATH#split`."""
    path, requested_split = parse_source(source)
    tree = open_file_tree(path) if read_labels else open_file_tree(path).exclude_prelabelled()
    format_name, split_readers = detect_format_and_splits(
        ReadContext(tree, options, check_images, read_labels)
    )
    if requested_split is None:
        return format_name, split_readers
    for name in (
        normalize_name(requested_split),
        infer_split_type(requested_split) if requested_split.isalpha() else None,
    ):
        if matching_readers := [
            reader for reader in split_readers if normalize_name(reader.name) == name
        ]:
            return format_name, matching_readers
    split_names = [reader.name for reader in split_readers]
    raise InputError(
        f'{path} has no split "{requested_split}". '
        f"{format_suggestion(requested_split, split_names)}"
    )


def read_validated_splits(
    source: str,
    split_readers: Sequence[SplitReader],
    options: ReadOptions,
    *,
    check_images: bool = True,
) -> dict[str, Dataset]:
    """Parse, validate and repair each split. One `InputError` lists the problems of all splits."""
    parsed_splits: dict[str, UnvalidatedDataset] = {}
    problems: list[ValidationProblem] = []
    for reader in split_readers:
        try:
            parsed_splits[reader.name] = validate_dataset(reader.read(), check_images=check_images)
            problems += parsed_splits[reader.name].problems
        except InputError as error:
            problems.append(ValidationProblem(str(error)))
    problems += _find_duplicate_annotation_files(split_readers, parsed_splits)
    raise_for_problems(source, problems, skip_bad=options.skip_bad)
    splits = {}
    for name, parsed_split in parsed_splits.items():
        named_dataset = replace(
            parsed_split.dataset, source=source if len(split_readers) == 1 else f"{source}#{name}"
        )
        dataset = repair_dataset(
            replace(parsed_split, dataset=named_dataset), check_images=check_images
        )
        if len(dataset):
            splits[name] = dataset
            if parsed_split.is_marked_as_predicted:
                warn_unless_corrected(dataset, read_images=check_images)
        elif len(split_readers) > 1:
            _log.warning("%s has no usable images, and is skipped.", dataset.source)
    if not splits:
        raise InputError(
            f"{source} has no usable images. Put them beside the annotations, "
            "and correct any problems listed above."
        )
    return splits


def _find_duplicate_annotation_files(
    split_readers: Sequence[SplitReader], parsed_splits: Mapping[str, UnvalidatedDataset]
) -> Iterator[ValidationProblem]:
    """Yield a problem for annotation files that list the same images and name no split type."""
    reader_by_images: dict[frozenset[str], SplitReader] = {}
    untyped_readers = [
        reader
        for reader in split_readers
        if reader.name in parsed_splits and not infer_split_type(reader.name)
    ]
    for reader in untyped_readers if len(untyped_readers) > 1 else ():
        file_names = frozenset(parsed_splits[reader.name].dataset.file_names.tolist())
        if (
            file_names
            and (first_reader := reader_by_images.setdefault(file_names, reader)) is not reader
        ):
            yield ValidationProblem(
                f"{first_reader.source_path} and {reader.source_path} describe the same images. "
                "Give the path of the one to read."
            )


def parse_source(source: str | Path) -> tuple[Path, str | None]:
    """Split `PATH#split` into the path and the split name, unless "#" is part of a file name."""
    text = os.path.expanduser(source)
    path, separator, split = text.rpartition("#")
    if separator and os.path.exists(path) and not os.path.exists(text):
        return Path(path), split
    return Path(text), None


def _select_split_for_role(
    source: str, split_readers: Sequence[SplitReader], role: DatasetRole
) -> SplitReader:
    eligible_readers = [
        reader for reader in split_readers if reader.is_labelled or role == "unlabelled"
    ]
    for split_type in _SPLIT_TYPES_BY_ROLE[role]:
        matching_readers = [reader for reader in eligible_readers if reader.name == split_type] or [
            reader for reader in eligible_readers if infer_split_type(reader.name) == split_type
        ]
        if len(matching_readers) == 1:
            _log.info(
                'Took the split "%s" of %s as the %s set.', matching_readers[0].name, source, role
            )
            return matching_readers[0]
        if matching_readers:
            break
    raise InputError(
        f"{source} has the splits {', '.join(reader.name for reader in split_readers)}, "
        f"and none is clearly the {role} set. "
        f'Name one, as in "{source}#{split_readers[-1].name}".'
    )


def _warn_role_mismatch(source: str, reader: SplitReader, role: DatasetRole) -> None:
    split_type = infer_split_type(reader.name) or infer_split_type(os.path.basename(source))
    if split_type not in (None, "unlabelled", *_SPLIT_TYPES_BY_ROLE[role]):
        _log.warning("%s is a %s split, but is used as the %s set.", source, split_type, role)


def strip_labels(unvalidated: UnvalidatedDataset) -> UnvalidatedDataset:
    dataset = remap_classes(unvalidated.dataset, unvalidated.dataset.classes, ())
    dataset = replace(dataset, masks=None, sizes_hw=np.zeros_like(dataset.sizes_hw))
    return UnvalidatedDataset(dataset, unvalidated.annotation_paths)


class LabelledDatasetReader:
    """Loads several labelled datasets with the same `ReadOptions`.

    `--rename` and `--drop` may name a class of any of them, so call `validate_class_options` after
    loading the last. Uncorrected model labels are rejected, except in the role "train".
    """

    def __init__(self, options: ReadOptions) -> None:
        self.options = options
        self._loaded_class_names: list[str] = []
        # By the `Dataset.source` of each training set, its (I,) mask of model-labelled images.
        self.model_label_masks: dict[str, np.ndarray] = {}

    def read_dataset(
        self, source: str | Path, role: DatasetRole, classes: Sequence[str] | None = None
    ) -> Dataset:
        """Load a dataset, and remap its labels to a model's `classes` if those are given."""
        options = replace(self.options, rename={}, drop=())
        dataset = load_dataset(source, role, options, reject_model_labels=role != "train")
        if role == "train":
            self.model_label_masks[dataset.source] = find_model_labelled_images(dataset)
        self._loaded_class_names += dataset.classes
        dataset = apply_class_options(dataset, self.options)
        return match_classes(dataset, get_object_classes(dataset) if classes is None else classes)

    def read_test_sets(
        self, test_sources: Mapping[str, str | Path], classes: Sequence[str]
    ) -> dict[str, Dataset]:
        return {
            name: self.read_dataset(source, "test", classes)
            for name, source in test_sources.items()
        }

    def validate_class_options(
        self, requested_options: ReadOptions, other_class_names: Sequence[str] = ()
    ) -> None:
        """Check that each class in `requested_options` was loaded or is in `other_class_names`."""
        check_class_options(requested_options, [*self._loaded_class_names, *other_class_names])
