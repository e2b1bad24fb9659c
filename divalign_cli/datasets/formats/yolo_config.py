"""Read YOLO dataset configs: Ultralytics YAML, Darknet .data files and class name lists."""

import logging
import os
import re
from dataclasses import dataclass, field
from typing import Any

import msgspec

from divalign_cli.datasets.file_tree import (
    FileTree,
    get_stem,
    get_suffix,
    iter_listing_paths,
    list_directory,
    resolve_path_case,
)
from divalign_cli.datasets.names import infer_split_type
from divalign_cli.datasets.parsing import read_file_head, read_json, read_lines, read_text
from divalign_cli.errors import InputError
from divalign_cli.media.images import IMAGE_SUFFIXES

_log = logging.getLogger(__name__)

_CLASS_NAMES_FILE_PATTERN = re.compile(
    r"(_?classes|predefined_classes|labels|names|(class|label)[_-]?(names|list))\.txt"
    r"|.*\.(names|labels)"
)
_NAMES_KEY_PATTERN = re.compile(rb"""(^|[\r{,])\s*["']?names["']?\s*[:=]""", re.MULTILINE)
MAX_YAML_BYTES = 4 << 20
_NULL_VALUES = ("", "~", "null", "Null", "NULL", "None")


@dataclass(frozen=True)
class YoloConfig:
    """A YOLO dataset's class names and splits, from its YAML, .data file or list of names."""

    class_names: dict[int, str] = field(default_factory=dict)
    # The image directories, image files or image list files of each split.
    split_paths: dict[str, list[str]] = field(default_factory=dict)
    has_keypoints: bool = False


class _Category(msgspec.Struct):
    id: int
    name: str


class _LabelStudioNotes(msgspec.Struct):
    categories: list[_Category]


def find_yolo_config(tree: FileTree) -> YoloConfig | None:
    """Parse the source's shallowest YAML or .data config file; return None if there is none."""
    for suffixes in ((".yaml", ".yml"), (".data",)):
        paths = [
            path
            for path in iter_listing_paths(tree.list_source_files(*suffixes))
            if tree.source_file or _NAMES_KEY_PATTERN.search(read_file_head(path))
        ]
        depth = min((path.count(os.sep) for path in paths), default=0)
        paths = [path for path in paths if path.count(os.sep) == depth]
        if len(paths) > 1:
            raise InputError(
                f"{tree.source} contains several YOLO datasets: "
                f"{', '.join(map(tree.get_relative_path, paths))}. "
                "Pass the path of one of these files."
            )
        if paths:
            is_yaml = get_suffix(paths[0]) != ".data"
            return _read_yaml_config(paths[0], tree) if is_yaml else _read_darknet_config(paths[0])
    return None


def is_class_names_file(file_name: str) -> bool:
    return bool(_CLASS_NAMES_FILE_PATTERN.fullmatch(file_name.lower()))


def is_non_label_text_file(file_name: str) -> bool:
    """Return whether `file_name` is a class name list, a README or a licence file."""
    return is_class_names_file(file_name) or file_name.lower().startswith(("readme", "license"))


def is_image_list(path: str) -> bool:
    lines = read_file_head(path).split(b"\n")[:5]
    return any(get_suffix(line.strip().decode("latin-1")) in IMAGE_SUFFIXES for line in lines)


def find_nearest_yolo_config(directory: str, tree: FileTree) -> YoloConfig:
    """Return the nearest class names at or above `directory`, as a config without splits."""
    # The source is often a split directory, up to two levels below the dataset's YAML.
    search_root = os.path.dirname(os.path.dirname(tree.root))
    while True:
        candidates = (
            (name, _read_class_config(os.path.join(directory, name)))
            for name in list_directory(directory)
        )
        if configs_by_file := {
            name: config for name, config in candidates if config and config.class_names
        }:
            first_name, config = next(iter(configs_by_file.items()))
            for name, other_config in configs_by_file.items():
                if other_config.class_names != config.class_names:
                    raise InputError(
                        f"{directory}: {first_name} and {name} list different classes. "
                        "Move the file that does not describe these labels elsewhere."
                    )
            if not (directory + os.sep).startswith(tree.root + os.sep):
                _log.info("Read the class names from %s.", os.path.join(directory, first_name))
            return YoloConfig(
                config.class_names,
                has_keypoints=any(
                    file_config.has_keypoints for file_config in configs_by_file.values()
                ),
            )
        if len(directory) <= len(search_root):
            return YoloConfig()
        directory = os.path.dirname(directory)


def read_directory_class_names(directory: str) -> dict[int, str]:
    """Return class names by id from a class name list in `directory`, or {} if it has none."""
    file_names = filter(is_class_names_file, list_directory(directory))
    return next((_read_class_names_file(os.path.join(directory, name)) for name in file_names), {})


def _read_class_config(path: str) -> YoloConfig | None:
    """Return a config with the class names in the file at `path`, or None for other files."""
    name = os.path.basename(path)
    if is_class_names_file(name):
        return YoloConfig(_read_class_names_file(path))
    if name == "notes.json" and b'"categories"' in read_file_head(path):  # Label Studio
        return YoloConfig(
            {
                category.id: category.name.strip()
                for category in read_json(path, _LabelStudioNotes).categories
            }
        )
    if get_suffix(name) in (".yaml", ".yml") and _NAMES_KEY_PATTERN.search(read_file_head(path)):
        document = _load_yaml(path)
        return YoloConfig(
            _parse_yaml_class_names(path, document), has_keypoints="kpt_shape" in document
        )
    return None


def _read_class_names_file(path: str) -> dict[int, str]:
    lines = [line for _, line in read_lines(path)]
    id_matches = [re.fullmatch(r"(\d+)\s*[:\s]\s*(.+)", line) for line in lines]
    if [int(match[1]) if match else None for match in id_matches] == list(range(len(lines))):
        lines = [match[2] for match in id_matches if match]
    return dict(enumerate(lines))


def _load_yaml(path: str) -> dict[str, Any]:
    return parse_yaml(read_text(path, MAX_YAML_BYTES), path)


def parse_yaml(text: str, path: str) -> dict[str, Any]:
    import yaml

    try:  # BaseLoader builds only strings, lists and mappings, so a class named "no" stays "no"
        document = yaml.load(text, yaml.BaseLoader)
    except RecursionError:
        raise InputError(f"{path}: nested too deeply for a dataset config.") from None
    except (yaml.YAMLError, ValueError) as error:
        raise InputError(f"{path}: not valid YAML ({' '.join(str(error).split())}).") from None
    if not isinstance(document, dict):
        raise InputError(f'{path}: expected keys such as "train", "val" and "names".')
    return {key.strip().lower(): value for key, value in document.items()}


def _get_typed_value(
    path: str, document: dict[str, Any], key: str, schema: Any, expected: str
) -> Any:
    """Convert `document[key]` to the type `schema`; `expected` describes that type in the error."""
    if document.get(key, "") in _NULL_VALUES:
        return None
    try:
        return msgspec.convert(document[key], schema, strict=False)
    except msgspec.ValidationError:
        raise InputError(f'{path}: "{key}" must be {expected}.') from None


def _parse_yaml_class_names(path: str, document: dict[str, Any]) -> dict[int, str]:
    schema = list[str] | dict[int, str]
    names = (
        _get_typed_value(
            path, document, "names", schema, "a list, or a mapping from class ids to names"
        )
        or []
    )
    class_count = _get_typed_value(path, document, "nc", int, "an integer")
    if names and class_count not in (None, len(names)):
        raise InputError(
            f'{path}: "nc" is {class_count}, but "names" has {len(names)}. Correct one.'
        )
    return dict(sorted(names.items()) if isinstance(names, dict) else enumerate(names))


def _read_yaml_config(path: str, tree: FileTree) -> YoloConfig:
    document = _load_yaml(path)
    entries = {}
    for key in filter(infer_split_type, document):
        if key.isalpha() and (
            paths := _get_typed_value(path, document, key, str | list[str], "paths")
        ):
            entries[key] = [paths] if isinstance(paths, str) else paths
    base = _get_typed_value(path, document, "path", str, "a directory") or ""
    names = _parse_yaml_class_names(path, document)
    if base:
        paths = [entry for split in entries.values() for entry in split]
        base = _resolve_base_directory(path, base, paths, prefer_local=not tree.source_file)
    return YoloConfig(names, _resolve_split_paths(path, entries, base), "kpt_shape" in document)


def _resolve_base_directory(path: str, base: str, entries: list[str], *, prefer_local: bool) -> str:
    """Resolve the YAML's `path` value, `base`, to a root at which one of `entries` exists.

    Tries it relative to the YAML file, then where Ultralytics searches: the working directory and
    `datasets`. `prefer_local` means that the user passed the YAML's directory as the source, so
    images in that directory have priority over those search locations.
    """
    directory, expanded_base = os.path.dirname(path), os.path.expanduser(base.replace("\\", "/"))

    def contains_data(root: str) -> bool:
        candidate_paths = (
            os.path.normpath(os.path.join(root, entry.replace("\\", "/"))) for entry in entries
        )
        return any(map(os.path.exists, candidate_paths))

    if contains_data(os.path.join(directory, expanded_base)) or (
        prefer_local and contains_data(directory)
    ):
        return base
    for search_root in (os.getcwd(), os.path.abspath("datasets")):
        if contains_data(root := os.path.normpath(os.path.join(search_root, expanded_base))):
            _log.info('%s: resolved "path: %s" to %s.', path, base, root)
            return root
    return base


def _read_darknet_config(path: str) -> YoloConfig:
    pairs = (line.partition("=") for _, line in read_lines(path))
    settings = {key.strip().lower(): value.strip() for key, _, value in pairs}
    names_path = _resolve_entry(settings.get("names", ""), os.path.dirname(path), "")
    names = _read_class_names_file(names_path) if names_path else {}
    if names and settings.get("classes", str(len(names))) != str(len(names)):
        raise InputError(
            f"{path}: classes = {settings['classes']}, but {names_path} has {len(names)} names."
        )
    entries = {key: [value] for key, value in settings.items() if infer_split_type(key) and value}
    return YoloConfig(names, _resolve_split_paths(path, entries, ""))


def _resolve_split_paths(
    path: str, entries: dict[str, list[str]], base: str
) -> dict[str, list[str]]:
    """Resolve each split's `entries` from the config file at `path`, skipping missing splits."""
    splits: dict[str, list[str]] = {}
    all_missing = []
    for key, split_entries in entries.items():
        resolved_paths = {
            entry: _resolve_entry(entry, os.path.dirname(path), base) for entry in split_entries
        }
        missing = [
            f'"{key}: {entry}"'
            for entry, resolved_path in resolved_paths.items()
            if not resolved_path
        ]
        if missing and any(resolved_paths.values()):
            raise InputError(f"{path}: found nothing at {missing[0]}. Correct or remove it.")
        all_missing += missing
        if not missing:
            splits[infer_split_type(key) or key] = [
                resolved_path for resolved_path in resolved_paths.values() if resolved_path
            ]
    if all_missing and not splits:
        raise InputError(f"{path}: found nothing at {' or '.join(all_missing)}. Correct the paths.")
    if all_missing:  # Roboflow lists a test split whether or not there is one
        _log.warning(
            "%s: found nothing at %s, so that split is skipped.", path, ", ".join(all_missing)
        )
    if "val" in splits and splits["val"] == splits.get("train"):
        del splits["val"]  # a placeholder for Ultralytics, which requires both keys
    return splits


def _resolve_entry(entry: str, directory: str, base: str) -> str | None:
    """Return the local path for `entry`, or None if no candidate exists.

    `entry` may have been written on another machine or for another working directory.
    """
    entry, base = entry.strip().replace("\\", "/"), base.replace("\\", "/")
    components = [component for component in entry.split("/") if component not in ("", ".", "..")]
    subpaths = ["/".join(components[start:]) for start in range(len(components))]
    # Roboflow writes `../train/images` for a directory next to the YAML, so try the path without
    # `..` first.
    candidates = [os.path.join(os.path.expanduser(base), entry)] if base or entry == "." else []
    candidates += [entry] if components and os.path.isabs(entry) else []
    subpaths = [
        subpath for subpath in subpaths if infer_split_type(subpath) == infer_split_type(entry)
    ]
    candidates += [*subpaths[:1], entry, *subpaths[1:]] if components else []
    # Darknet paths are relative to the parent of the directory of `cfg/obj.data`.
    if components and os.pardir not in entry:
        candidates.append(os.path.join(os.pardir, entry))
    candidate_paths = (
        os.path.normpath(os.path.join(directory, candidate)) for candidate in candidates
    )
    return next(filter(os.path.exists, map(resolve_path_case, candidate_paths)), None)


def find_image_lists(tree: FileTree) -> dict[str, list[str]]:
    """Return the image list files of each split, such as Darknet's `train.txt`, in `tree.root`."""
    splits: dict[str, list[str]] = {}
    for path in iter_listing_paths({tree.root: tree.list_source_files(".txt").get(tree.root, [])}):
        if (split_type := infer_split_type(get_stem(path))) and is_image_list(path):
            splits.setdefault(split_type, []).append(path)
    return splits
