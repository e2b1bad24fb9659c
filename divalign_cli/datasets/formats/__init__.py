"""Annotation format registry and detection. Each format module has `find_splits(context)`."""

import logging
import os
from collections import Counter
from collections.abc import Callable
from dataclasses import replace

from divalign_cli.datasets.file_tree import FileTree
from divalign_cli.datasets.formats import (
    bdd100k,
    box_csv,
    cityscapes,
    coco,
    createml,
    cvat,
    dota,
    imagefolder,
    kitti,
    label_studio,
    labelme,
    unlabelled,
    via,
    visdrone,
    voc,
    yolo,
)
from divalign_cli.datasets.names import normalize_name
from divalign_cli.datasets.unvalidated import ReadContext, SplitReader
from divalign_cli.errors import InputError, format_suggestion

_log = logging.getLogger(__name__)

_COMMON_FORMATS: dict[str, Callable[[ReadContext], list[SplitReader]]] = {
    "coco": coco.find_splits,
    "voc": voc.find_splits,
    "yolo": yolo.find_splits,
    "kitti": kitti.find_splits,
    "cityscapes": cityscapes.find_splits,
    "bdd100k": bdd100k.find_splits,
    "cvat": cvat.find_splits,
    "labelme": labelme.find_splits,
    "csv": box_csv.find_splits,
}
# Native exports, often stored next to a conversion to a common format. The conversion has priority.
_NATIVE_FORMATS = {
    "label-studio": label_studio.find_splits,
    "via": via.find_splits,
    "createml": createml.find_splits,
    "imagefolder": imagefolder.find_splits,
    "visdrone": visdrone.find_splits,
    "dota": dota.find_splits,
}
_LABELLED_FORMATS = _COMMON_FORMATS | _NATIVE_FORMATS
FORMAT_REGISTRY = {**_LABELLED_FORMATS, "images": unlabelled.find_splits}

_SPLIT_ORDER = {"train": 0, "val": 1, "trainval": 2, "test": 3}


def detect_format_and_splits(context: ReadContext) -> tuple[str, list[SplitReader]]:
    """Return the format name of the source and a reader for each of its splits."""
    tree, options = context.tree, context.options
    unlabelled.reject_archive(tree.source_file or "")
    if options.format is None:
        name, readers = _detect_format(context)
    elif (name := normalize_name(options.format)) in FORMAT_REGISTRY:
        readers = FORMAT_REGISTRY[name](context)
    else:
        raise InputError(f'There is no format "{name}". {format_suggestion(name, FORMAT_REGISTRY)}')
    if not readers:
        description = (
            f"nothing in the format {name}" if options.format else "no annotations or images"
        )
        raise InputError(
            f"{tree.source}: found {description}. Check the path, and unpack any archive."
        )
    if name != "bdd100k" and (options.weather or options.time_of_day):
        raise InputError(
            f"{tree.source} is {name}; only BDD100K labels record weather and time of day. "
            "Remove --weather and --time-of-day."
        )
    return name, sorted(
        _deduplicate_split_names(readers, tree), key=lambda reader: _SPLIT_ORDER.get(reader.name, 4)
    )


def _detect_format(context: ReadContext) -> tuple[str, list[SplitReader]]:
    """Probe every labelled format; fall back to "images" if none matches."""
    tree = context.tree
    readers_by_format: dict[str, list[SplitReader]] = {}
    errors_by_format: dict[str, InputError] = {}
    for name, find_splits in _LABELLED_FORMATS.items():
        try:
            if readers := find_splits(context):
                readers_by_format[name] = readers
        except InputError as error:
            errors_by_format[name] = error
    if native_formats := [name for name in readers_by_format if name in _NATIVE_FORMATS]:
        # No YOLO labels: only the YAML file that Roboflow adds to exports has matched.
        if not any(reader.is_labelled for reader in readers_by_format.get("yolo", ())):
            readers_by_format.pop("yolo", None)
        for name in (
            native_formats if not _COMMON_FORMATS.keys().isdisjoint(readers_by_format) else ()
        ):
            source_path = readers_by_format.pop(name)[0].source_path
            if context.read_labels:
                _log.warning("Skipped %s; to read it instead, pass --format %s.", source_path, name)
    if context.read_labels:  # otherwise ambiguous or invalid annotations are irrelevant
        candidates = {
            name: readers[0].source_path for name, readers in readers_by_format.items()
        } | errors_by_format
        if len(candidates) > 1:
            summary = "".join(f"\n  {name}: {detail}" for name, detail in candidates.items())
            raise InputError(
                f"{tree.source} contains annotations in {len(candidates)} formats:{summary}\n"
                f"Choose one, as in --format {next(iter(candidates))}, or pass its path."
            )
        if errors_by_format:
            raise errors_by_format.popitem()[1]
        if not readers_by_format:
            unlabelled.reject_unrecognized_label_files(tree, list(_LABELLED_FORMATS))
    return next(iter(readers_by_format.items()), None) or (
        "images",
        unlabelled.find_splits(context),
    )


def _deduplicate_split_names(readers: list[SplitReader], tree: FileTree) -> list[SplitReader]:
    """Rename splits after their paths if their names collide, or if "all" is one of several."""
    name_counts = Counter(normalize_name(reader.name) for reader in readers)
    ambiguous_readers = [
        reader
        for reader in readers
        if name_counts[normalize_name(reader.name)] > 1
        or (reader.name == "all" and len(readers) > 1)
    ]
    names: list[str] = []
    for use_full_path in (False, True):
        paths = [tree.get_relative_path(reader.source_path) for reader in ambiguous_readers]
        path_components = [
            (path if use_full_path else os.path.splitext(path)[0]).split("/") for path in paths
        ]
        common_components = (
            set()
            if use_full_path or not path_components
            else set(path_components[0][:-1]).intersection(*path_components)
        )
        names = [
            "-".join(
                component for component in components if component not in common_components
            ).strip(".")
            for components in path_components
        ]
        names = [name or "all" for name in names]
        unique_readers = [reader for reader in readers if reader not in ambiguous_readers]
        all_names = [*names, *(reader.name for reader in unique_readers)]
        if len({normalize_name(name) for name in all_names}) == len(readers):
            break
    return unique_readers + [
        replace(reader, name=name) for reader, name in zip(ambiguous_readers, names, strict=True)
    ]
