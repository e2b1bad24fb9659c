"""M5 malaria (Sultani et al., CVPR 2022): from a high-cost microscope to a low-cost one."""

import logging
import os
import re
from functools import partial

from divalign_cli.datasets.benchmarks.base import (
    Benchmark,
    BenchmarkVariant,
    ExpectedSplit,
    LabelDirectoryPair,
    read_label_directories,
    resolve_subpath,
)
from divalign_cli.datasets.formats.per_image_files import read_image_ids
from divalign_cli.datasets.unvalidated import ReadContext, SplitReader, UnvalidatedDataset
from divalign_cli.errors import InputError

_log = logging.getLogger(__name__)

_LABEL_DIRECTORY_PATTERN = re.compile(
    r"(.*)[/\\]annotations[/\\](hcm|lcm)[/\\](train|val|test)[/\\](\d+x)", re.IGNORECASE
)
_SOURCE_BY_SPLIT = {
    "train": ("HCM", "train"),
    "val": ("HCM", "val"),
    "hcm": ("HCM", "test"),
    "lcm": ("LCM", "test"),
    "unlabelled": ("LCM", "train"),
}


def _find_splits(context: ReadContext, variant: BenchmarkVariant) -> list[SplitReader]:
    matches = [
        match for match in map(_LABEL_DIRECTORY_PATTERN.fullmatch, context.tree.listing) if match
    ]
    magnifications = sorted(
        {match[4].lower() for match in matches}, key=lambda name: int(name[:-1])
    )
    if not magnifications:
        return []
    magnification = (variant.magnification or magnifications[-1]).lower().removesuffix("x") + "x"
    if magnification not in magnifications:
        raise InputError(
            f"{context.tree.source} has no labels at magnification {magnification}. "
            f"Choose from: {', '.join(magnifications)}."
        )
    _log.info("Using magnification %s; pass --magnification to select another.", magnification)
    match_by_split = {
        (match[2].upper(), match[3].lower()): match
        for match in matches
        if match[4].lower() == magnification
    }
    return [
        SplitReader(
            name, match[0], partial(_read_split, context, match), is_labelled=name != "unlabelled"
        )
        for name, key in _SOURCE_BY_SPLIT.items()
        if (match := match_by_split.get(key))
    ]


def _read_split(context: ReadContext, label_match: re.Match[str]) -> UnvalidatedDataset:
    root, microscope, split, magnification = label_match.groups()
    image_directory = resolve_subpath(root, "Images", microscope, split, magnification)
    id_list_paths = [
        os.path.join(os.path.dirname(label_match[0]), f"{name}.txt") for name in (split, "train")
    ]
    image_ids = None
    if id_list_path := next(filter(os.path.isfile, id_list_paths), None):
        image_ids = [f"{name}_{magnification}" for name in read_image_ids(id_list_path)]
    return read_label_directories(
        context, [LabelDirectoryPair(label_match[0], image_directory, image_ids)]
    )


M5 = Benchmark(
    ("gametocyte", "schizont", "trophozoite", "ring"),
    {name: ExpectedSplit(f"Annotations/{'/'.join(key)}") for name, key in _SOURCE_BY_SPLIT.items()},
    _find_splits,
    variant_fields=["magnification"],
)
