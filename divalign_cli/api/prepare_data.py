"""`prepare_data`: validate a dataset and convert it to COCO files."""

from collections.abc import Callable
from dataclasses import asdict, dataclass
from functools import partial
from pathlib import Path
from typing import Any

from divalign_cli.datasets import ReadOptions, get_data_root, write_coco
from divalign_cli.datasets.benchmarks import BENCHMARKS, BenchmarkVariant, load_benchmark
from divalign_cli.datasets.load import open_file_tree, parse_source
from divalign_cli.datasets.preparation import add_validation_split, load_source_splits
from divalign_cli.datasets.writers.output_directory import PreparedDataDirectory
from divalign_cli.errors import InputError
from divalign_cli.reports.dataset_summary import (
    SplitSummary,
    summarise_split,
    write_dataset_contact_sheet,
)
from divalign_cli.runtime.files import write_text

_DEFAULT_READ_OPTIONS = ReadOptions()


@dataclass(frozen=True)
class PreparedDataset:
    """The output paths of `prepare_data`, and a summary of each split."""

    format: str  # the name of the annotation format, or of the benchmark
    output_directory: Path
    splits: dict[str, SplitSummary]

    def file(self, split: str) -> Path:
        """Return the path of the COCO file of `split`."""
        return self.output_directory / f"{split}.json"

    def get_contact_sheet_path(self, split: str) -> Path:
        return self.output_directory / f"{split}-sheet.jpg"

    def to_json(self) -> dict[str, Any]:
        splits = {
            name: {
                "file": str(self.file(name)),
                "sheet": str(self.get_contact_sheet_path(name)),
                **asdict(summary),
            }
            for name, summary in self.splits.items()
        }
        classes = list(next(iter(self.splits.values())).boxes_per_class)
        return {
            "format": self.format,
            "out": str(self.output_directory),
            "classes": classes,
            "splits": splits,
        }


def prepare_data(
    source: str | Path,
    out: str | Path | None = None,
    *,
    options: ReadOptions = _DEFAULT_READ_OPTIONS,
    benchmark: str | None = None,
    val_fraction: float | None = None,
    seed: int = 0,
    group_by: str | None = None,
    magnification: str | None = None,
    fog: str | None = None,
) -> PreparedDataset:
    """Validate `source`, and write `<split>.json` and a contact sheet for each split into `out`.

    `out` defaults to a subdirectory of `get_data_root()`. `val_fraction` holds out a validation
    set, with `seed` and `group_by` as in `split_dataset`. `magnification` and `fog` select a
    variant of the benchmarks m5 and foggy-cityscapes.
    """
    path, split = parse_source(source)
    open_file_tree(path)
    if group_by and val_fraction is None:
        raise InputError("--group-by controls the validation split, so it needs --val-fraction.")
    if benchmark is None and (magnification or fog):
        raise InputError("--magnification and --fog select a variant, so they need --benchmark.")
    if benchmark and split:
        raise InputError(f'--benchmark prepares every split. Remove "#{split}" from the source.')
    if output_path := out or (benchmark and get_data_root() / benchmark):
        output_directory = PreparedDataDirectory(Path(output_path).expanduser(), path, split)
    else:  # avoid the directory names from which presets load their data
        output_directory = PreparedDataDirectory.from_source(
            path, split, reserved_names=[*BENCHMARKS, "demo"]
        )

    if benchmark:
        format_name = benchmark
        splits = load_benchmark(benchmark, path, options, BenchmarkVariant(magnification, fog))
    else:
        format_name, splits = load_source_splits(source, options)
    if val_fraction is not None:
        splits = add_validation_split(splits, val_fraction, seed, group_by)
    summaries = {name: summarise_split(dataset) for name, dataset in splits.items()}
    skip_messages = dict.fromkeys(
        text for summary in summaries.values() for text in summary.skipped
    )

    prepared = PreparedDataset(format_name, output_directory.path, summaries)
    writers: dict[str, Callable[[Path], None]] = {}
    for name, dataset in splits.items():
        writers[prepared.file(name).name] = partial(write_coco, dataset)
        writers[prepared.get_contact_sheet_path(name).name] = partial(
            write_dataset_contact_sheet, dataset
        )
    if skip_messages:
        writers["skipped.txt"] = partial(write_text, text="\n".join(skip_messages) + "\n")
    output_directory.write_files(writers)
    return prepared
