"""Recognise the pre-labelled datasets that divalign wrote, and which of their files were edited."""

import hashlib
import os
from pathlib import Path

import msgspec

from divalign_cli.runtime.files import write_json

LABEL_MANIFEST_NAME = ".divalign-labels"  # JSON: the SHA-256 of each label file, as written
COCO_FILE_NAME = "annotations.json"
CVAT_COCO_FILE_NAME = "annotations/instances_default.json"  # the same content, where CVAT searches
_LABEL_SUFFIXES = (".json", ".jsonl", ".xml", ".txt", ".yaml", ".yml", ".csv", ".tsv")


def write_label_manifest(directory: Path) -> None:
    """Record the label files below `directory`, so that later corrections can be detected."""
    write_json(directory / LABEL_MANIFEST_NAME, _compute_label_digests(directory))


def has_corrected_labels(directory: Path) -> bool:
    """Return whether a label file was edited, added or removed since `write_label_manifest`."""
    return _read_label_manifest(directory) != _compute_label_digests(directory)


def drop_redundant_coco_copies(paths: list[str]) -> list[str]:
    """Keep one of the two COCO files of each pre-labelled dataset: the edited one, if any.

    Both are kept if they were edited differently, which the loader reports as ambiguous.
    """
    redundant_paths = set()
    for path in map(Path, paths):
        copy_path = path.parent / CVAT_COCO_FILE_NAME
        if path.name != COCO_FILE_NAME or str(copy_path) not in paths:
            continue
        digest = compute_file_digest(path)
        written_digest = _read_label_manifest(path.parent).get(COCO_FILE_NAME)
        if compute_file_digest(copy_path) in (digest, written_digest):
            redundant_paths.add(str(copy_path))
        elif digest == written_digest:
            redundant_paths.add(str(path))
    return [path for path in paths if path not in redundant_paths]


def _read_label_manifest(directory: Path) -> dict[str, str]:
    try:
        content = (directory / LABEL_MANIFEST_NAME).read_bytes()
        return msgspec.json.decode(content, type=dict[str, str])
    except OSError, ValueError, msgspec.MsgspecError:
        return {}


def _compute_label_digests(directory: Path) -> dict[str, str]:
    paths = (
        parent / name
        for parent, _, names in directory.walk()
        for name in names
        if name.lower().endswith(_LABEL_SUFFIXES) and not name.startswith(".")
    )
    return {
        path.relative_to(directory).as_posix(): compute_file_digest(path)
        for path in sorted(paths)
        if os.access(path, os.R_OK)
    }


def compute_file_digest(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()
