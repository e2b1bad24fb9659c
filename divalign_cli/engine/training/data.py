"""Load the datasets named in the `data` settings, with labels mapped to the training classes."""

import logging
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from itertools import islice
from pathlib import Path

import numpy as np

from divalign_cli.datasets import (
    Dataset,
    ReadOptions,
    get_data_root,
    load_dataset,
    select_subset,
    warn_split_leakage,
)
from divalign_cli.datasets.concatenation import concatenate_datasets
from divalign_cli.datasets.image_info import compute_dataset_value_range
from divalign_cli.datasets.load import LabelledDatasetReader, parse_source
from divalign_cli.datasets.names import normalize_name
from divalign_cli.datasets.splits.manifest import SplitManifest
from divalign_cli.engine.training.inheritance import (
    get_new_class_options,
    get_parent_class_names,
    has_parent,
)
from divalign_cli.engine.training.multi_source import (
    find_sibling_val_split,
    read_labelled_sources,
    restore_additional_val_sets,
    split_additional_sources,
)
from divalign_cli.engine.training.run_split import (
    find_inherited_val_source,
    hold_out_validation_set,
    restore_run_split,
    warn_if_val_changed,
)
from divalign_cli.engine.training.val_exclusion import exclude_val_from_unlabelled
from divalign_cli.errors import InputError
from divalign_cli.loading.batch_sampler import SourceMixture
from divalign_cli.runs import Run
from divalign_cli.runs.split import compute_training_digest
from divalign_cli.settings import DataSettings
from divalign_cli.structures import VAL_DOMAIN

_DEMO_BENCHMARK = "demo"
_log = logging.getLogger(__name__)


@dataclass(frozen=True)
class TrainingData:
    """The datasets of one run, with labels mapped to the training classes."""

    train: Dataset
    domains: dict[str, Dataset]  # `val` first, if there is one
    unlabelled: list[Dataset]
    data_settings: DataSettings  # with the sources that were actually loaded
    held_out_names: tuple[str, ...]  # file names, if `val` was split off the training source
    parent_manifest: SplitManifest | None = None  # the images of the parent run
    mixture: SourceMixture | None = None  # set if `train` concatenates several sources

    def compute_digest(self) -> str:
        """Hash the training images, their annotations and the unlabelled images."""
        return compute_training_digest(self.train, self.unlabelled)

    def build_split_manifest(self) -> SplitManifest:
        additional_vals = [
            self.domains[name]
            for name in self.data_settings.get_additional_val_sources()
            if name in self.domains
        ]
        return SplitManifest.from_datasets(
            self.train, self.domains.get(VAL_DOMAIN), self.parent_manifest
        ).add_extra_val_sets(additional_vals)

    def get_parent_trained_mask(self) -> np.ndarray:
        """Return an (I,) mask of the training images that the parent run was trained on."""
        if self.parent_manifest is None:
            return np.zeros(len(self.train), np.bool_)
        return self.parent_manifest.match_images(self.train).train_mask

    def compute_value_range(self) -> list[float]:
        """Return `[black, white]` for images of over 8 bits, or `[]` if there are none.

        The range comes from the training set, else from the first unlabelled set with such images.
        """
        return next(
            filter(None, map(compute_dataset_value_range, [self.train, *self.unlabelled])), []
        )


def resolve_data_paths(data_settings: DataSettings) -> DataSettings:
    """Resolve a benchmark's relative paths against the data root, and check that they exist.

    The demo dataset is generated if it is missing.
    """
    if data_settings.train is None:
        raise InputError(
            "No training data was given. Pass --train DATA (a COCO file, or anything else that "
            "`divalign prepare-data` reads), or try `divalign train --preset demo`."
        )
    if data_settings.benchmark is None:
        return data_settings
    directory = (get_data_root() / data_settings.benchmark).absolute()
    train, val = (
        str(directory / data_settings.train),
        data_settings.val and str(directory / data_settings.val),
    )
    test = {name: str(directory / path) for name, path in data_settings.test.items()}
    unlabelled = [str(directory / path) for path in data_settings.unlabelled]
    if data_settings.benchmark == _DEMO_BENCHMARK and Path(train).parent.name == _DEMO_BENCHMARK:
        from divalign_cli.demo.scenes import write_demo_dataset

        write_demo_dataset(Path(train).parent)
    for path in map(Path, filter(None, [train, val, *test.values(), *unlabelled])):
        if path.parent == directory and not path.exists():
            raise InputError(
                f"This preset needs the {data_settings.benchmark} data, and there is no {path}\n"
                "Download and unpack it (docs/data.md lists the sources), then run:\n"
                f"  divalign prepare-data SOURCE --benchmark {data_settings.benchmark}\n"
                "If it is prepared elsewhere, set DIVALIGN_DATA to the directory that contains "
                f"{data_settings.benchmark}. For your own data, pass --train DATA. "
                "To try divalign without data, use --preset demo."
            )
    paths = {"train": train, "val": val, "test": test, "unlabelled": unlabelled}
    more_train = [str(directory / path) for path in data_settings.more_train]
    return data_settings.model_copy(update=paths | {"more_train": more_train})


def load_training_data(
    data_settings: DataSettings,
    *,
    with_unlabelled: bool,
    parent_run: Run | None = None,
    resumed_run: Run | None = None,
    fine_tuning: bool = False,
) -> TrainingData:
    """Load and validate all datasets. `data_settings` comes from `resolve_data_paths`.

    Images stay in the split that `parent_run` or `resumed_run` assigned them to. With
    `fine_tuning`, the images that `parent_run` was trained on are marked for replay. The run keeps
    all classes of `parent_run` that are not dropped.
    """
    reader = LabelledDatasetReader(data_settings.to_read_options())
    parent_manifest = (
        parent_run.read_split().load_manifest(allow_changed_data=True) if parent_run else None
    )
    # The parent of a finished run may no longer exist, but the run has recorded what it inherited.
    previous_run = parent_run or (resumed_run if resumed_run and has_parent(resumed_run) else None)
    inherited_classes = [
        name
        for name in (get_parent_class_names(previous_run, data_settings) if previous_run else ())
        if name
        and (
            not resumed_run
            or normalize_name(name) in map(normalize_name, resumed_run.record.classes)
        )
    ]
    split_run = resumed_run or parent_run
    sources = read_labelled_sources(
        data_settings,
        reader,
        parent_manifest,
        inherited_classes,
        split_run.settings.data.train if split_run else None,
    )
    data_settings, train, val = sources.data_settings, sources.primary, None
    for dataset in (train, *sources.additional):
        if dataset.ignored.all():
            raise InputError(f"{dataset.source}: all boxes are dropped, crowds or difficult.")
    assert data_settings.train is not None
    val_update = {
        "val": data_settings.val or find_sibling_val_split(data_settings.train, data_settings)
    }
    data_settings = data_settings.model_copy(
        update=val_update | ({} if with_unlabelled else {"unlabelled": []})
    )
    if parent_run and not parent_manifest:
        _log.warning(
            f"The training images of {parent_run.directory} cannot be identified, because its data "
            "is unreadable. If the new data includes any, metrics on `val` may be biased high."
        )
    if not data_settings.val and data_settings.val_fraction and len(train) > 1:
        split_assignment = (
            parent_manifest.match_images(train).split_assignment if parent_manifest else None
        )
        if (
            parent_run
            and split_assignment
            and (
                source := find_inherited_val_source(
                    parent_run, split_assignment, data_settings, train.classes
                )
            )
        ):
            data_settings = data_settings.model_copy(update={"val": source})
        elif (
            resumed_run
            and resumed_run.record.held_out
            and resumed_run.settings.data.train == data_settings.train
        ):
            train, val = restore_run_split(resumed_run, train)
        else:
            train, val = hold_out_validation_set(
                train, data_settings, split_assignment, reader.model_label_masks[train.source]
            )
    held_out_names = tuple(val.file_names.tolist()) if val else ()
    if data_settings.val:
        val = reader.read_dataset(data_settings.val, "val", train.classes)
    trains, additional_vals = split_additional_sources(sources, reader, train, val, parent_manifest)
    train = concatenate_datasets(trains)
    val_datasets = ({VAL_DOMAIN: val} if val else {}) | additional_vals
    domains = val_datasets | reader.read_test_sets(data_settings.test, train.classes)
    reader.validate_class_options(
        get_new_class_options(data_settings, previous_run),
        previous_run.record.classes if previous_run else (),
    )
    read_options = ReadOptions(skip_bad=data_settings.skip_bad)
    unlabelled = exclude_val_from_unlabelled(
        [load_dataset(target, "unlabelled", read_options) for target in data_settings.unlabelled],
        val_datasets,
        train,
    )
    all_datasets = domains | {"train": train} | {target.source: target for target in unlabelled}
    warn_split_leakage(
        all_datasets,
        disjoint_split_names=("train", VAL_DOMAIN) if held_out_names and len(trains) == 1 else (),
    )
    training_data = TrainingData(
        train, domains, unlabelled, data_settings, held_out_names, parent_manifest
    )
    if len(trains) == 1:
        return training_data
    replay_mask = training_data.get_parent_trained_mask() & fine_tuning
    return replace(training_data, mixture=SourceMixture(_get_source_indices(trains), replay_mask))


def load_evaluation_datasets(
    run: Run,
    test: Mapping[str, str | Path] | None,
    read_options: ReadOptions | None,
    val: str | Path | None = None,
    *,
    first_domain_only: bool = False,
) -> dict[str, Dataset]:
    """Load `test`, or else the run's validation and test sets. `val` replaces its validation set.

    The run's `data.rename` and `data.drop` are applied together with those of `read_options`.
    """
    data_settings, classes = run.settings.data, run.record.classes
    requested_options = read_options or ReadOptions()
    merged_options = replace(
        requested_options,
        rename={**data_settings.rename, **requested_options.rename},
        drop=[*data_settings.drop, *requested_options.drop],
        labelled_only=data_settings.labelled_only or requested_options.labelled_only,
    )
    reader, domains = LabelledDatasetReader(merged_options), {}
    if val:
        domains[VAL_DOMAIN] = reader.read_dataset(val, "val", classes)
    if not test:
        if data_settings.benchmark == _DEMO_BENCHMARK:
            data_settings = resolve_data_paths(data_settings)
        val_source = (
            None if val else data_settings.train if run.record.held_out else data_settings.val
        )
        other_sources = [*data_settings.more_train, *data_settings.test.values()]
        _check_sources_exist(run, [val_source, *([] if first_domain_only else other_sources)])
        skip_bad = data_settings.skip_bad or requested_options.skip_bad
        reader.options = replace(merged_options, format=data_settings.format, skip_bad=skip_bad)
        if not val and data_settings.train and run.record.held_out:
            _, domains[VAL_DOMAIN] = restore_run_split(
                run, reader.read_dataset(data_settings.train, "train", classes)
            )
        elif not val and data_settings.val:
            domains[VAL_DOMAIN] = reader.read_dataset(data_settings.val, "val", classes)
        if not val and VAL_DOMAIN in domains:
            warn_if_val_changed(run, domains[VAL_DOMAIN])
        domains |= {} if first_domain_only else restore_additional_val_sets(run, reader)
        test = dict(
            islice(data_settings.test.items(), 1 - len(domains) if first_domain_only else None)
        )
    domains |= reader.read_test_sets(test, classes)
    if not domains:
        raise InputError(
            f"{run.directory} has no labelled data to evaluate. Pass --test NAME=DATA."
        )
    reader.validate_class_options(requested_options)
    return domains


def load_source_datasets(run: Run) -> tuple[Dataset, Dataset | None, np.ndarray | None]:
    """Load the training set of `run`, its `val` if it has one, and each training image's source.

    The (I,) source indices are None if there is one source.
    """
    data_settings, classes = run.settings.data, run.record.classes
    if data_settings.benchmark == _DEMO_BENCHMARK:
        data_settings = resolve_data_paths(data_settings)
    reader, val = LabelledDatasetReader(data_settings.to_read_options()), None
    trains = [
        reader.read_dataset(source, "train", classes)
        for source in (data_settings.train or "", *data_settings.more_train)
    ]
    if run.record.held_out:
        trains[0], val = restore_run_split(run, trains[0])
    elif data_settings.val:
        val = reader.read_dataset(data_settings.val, "val", classes)
    if len(trains) == 1:
        return trains[0], val, None
    if manifest := run.read_split().load_manifest():
        trains = [
            select_subset(train, np.flatnonzero(manifest.match_images(train).train_mask))
            for train in trains
        ]
    return concatenate_datasets(trains), val, _get_source_indices(trains)


def _get_source_indices(datasets: Sequence[Dataset]) -> np.ndarray:
    """Return the index in `datasets` of each image of their concatenation."""
    return np.repeat(range(len(datasets)), list(map(len, datasets)))


def _check_sources_exist(run: Run, sources: list[str | None]) -> None:
    for source in filter(None, sources):
        if not parse_source(source)[0].exists():
            raise InputError(
                f"{run.directory} was trained with {source}, which does not exist. If the data has "
                f"moved, pass each new path: --test {VAL_DOMAIN}=DATA --test NAME=DATA."
            )
