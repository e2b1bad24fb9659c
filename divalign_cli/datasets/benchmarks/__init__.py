"""Load published benchmarks from their unpacked downloads, using the papers' splits and rules."""

import logging
from dataclasses import asdict, replace
from pathlib import Path

import numpy as np

from divalign_cli.datasets.benchmarks.base import (
    Benchmark,
    BenchmarkVariant,
    ExpectedSplit,
    apply_benchmark_classes,
)
from divalign_cli.datasets.benchmarks.diverse_weather import DIVERSE_WEATHER
from divalign_cli.datasets.benchmarks.driving import FOGGY_CITYSCAPES, KITTI, SIM10K
from divalign_cli.datasets.benchmarks.m5 import M5
from divalign_cli.datasets.benchmarks.voc_art import VOC_ART
from divalign_cli.datasets.dataset import Dataset
from divalign_cli.datasets.load import open_file_tree, read_validated_splits, strip_labels
from divalign_cli.datasets.options import ReadOptions
from divalign_cli.datasets.splits.leakage import warn_split_leakage
from divalign_cli.datasets.unvalidated import ReadContext, SplitReader, UnvalidatedDataset
from divalign_cli.errors import InputError, format_suggestion

__all__ = ["BENCHMARKS", "BenchmarkVariant", "load_benchmark"]

_log = logging.getLogger(__name__)

BENCHMARKS = {
    "diverse-weather": DIVERSE_WEATHER,
    "voc-art": VOC_ART,
    "m5": M5,
    "foggy-cityscapes": FOGGY_CITYSCAPES,
    "sim10k": SIM10K,
    "kitti": KITTI,
}


def load_benchmark(
    name: str, source: Path, options: ReadOptions, variant: BenchmarkVariant
) -> dict[str, Dataset]:
    """Load the splits of benchmark `name` from the directory `source`.

    Logs a warning for each split that is missing or whose counts differ from the published ones.
    """
    if (benchmark := BENCHMARKS.get(name)) is None:
        raise InputError(f'There is no benchmark "{name}". {format_suggestion(name, BENCHMARKS)}')
    option_values = asdict(variant) | asdict(replace(options, skip_bad=False))
    if unsupported_options := [
        key for key, value in option_values.items() if value and key not in benchmark.variant_fields
    ]:
        raise InputError(
            f"--{unsupported_options[0].replace('_', '-')} does not apply to --benchmark {name}, "
            "which follows the papers' rules. Remove one of the two options."
        )
    tree = open_file_tree(source)
    if tree.source_file:
        raise InputError(f"{source} is a file. Unpack the download, and pass its directory.")
    readers_by_split = {
        reader.name: reader for reader in benchmark.find_splits(ReadContext(tree, options), variant)
    }
    missing_paths = {
        split: expected.expected_paths
        for split, expected in benchmark.splits.items()
        if split not in readers_by_split
    }
    if not readers_by_split:
        raise InputError(
            f"{source} does not contain the {name} data. Pass the directory where these are "
            f"unpacked: {'; '.join(dict.fromkeys(missing_paths.values()))}."
        )
    readers = [
        _wrap_with_benchmark_classes(readers_by_split[split], benchmark)
        for split in benchmark.splits
        if split in readers_by_split
    ]
    splits = read_validated_splits(str(source), readers, options)
    for split, expected_paths in missing_paths.items():
        _log.warning('Found no %s in %s, so there is no split "%s".', expected_paths, source, split)
    for split, dataset in splits.items():
        has_all_fog_levels = variant.fog == "all" and split in ("unlabelled", "foggy")
        _warn_count_mismatch(
            split, dataset, benchmark.splits[split], repeat_count=3 if has_all_fog_levels else 1
        )
    warn_split_leakage(splits)
    return splits | {
        alias: splits[split] for alias, split in benchmark.split_aliases.items() if split in splits
    }


def _wrap_with_benchmark_classes(reader: SplitReader, benchmark: Benchmark) -> SplitReader:
    def read_split() -> UnvalidatedDataset:
        return apply_benchmark_classes(
            reader.read() if reader.is_labelled else strip_labels(reader.read()),
            benchmark,
            reader.name,
        )

    return replace(reader, read=read_split)


def _warn_count_mismatch(
    split: str, dataset: Dataset, expected: ExpectedSplit, repeat_count: int
) -> None:
    """Warn if the image or box counts of `dataset` differ from `expected`.

    `repeat_count` is the number of versions of each image, such as fog levels.
    """
    differences = []
    if expected.image_count is not None and len(dataset) != expected.image_count * repeat_count:
        differences.append(
            f"images {len(dataset):,} (expected {expected.image_count * repeat_count:,})"
        )
    box_counts = np.bincount(dataset.labels[~dataset.ignored], minlength=len(dataset.classes))
    for name, count in zip(dataset.classes, box_counts.tolist(), strict=True):
        if expected.box_counts.get(name, count) != count:
            differences.append(f"{name} {count:,} (expected {expected.box_counts[name]:,})")
    if differences:
        _log.warning(
            'The counts of "%s" differ from the published ones: %s. '
            "Its metrics may not be comparable with the papers'.",
            split,
            "; ".join(differences),
        )
