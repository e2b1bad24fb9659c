"""Look up the ground-truth image or class that a results file refers to, by id or by name."""

import os
import unicodedata
from collections.abc import Iterable
from functools import cached_property

from divalign_cli.datasets.dataset import Dataset
from divalign_cli.datasets.file_tree import get_stem
from divalign_cli.datasets.names import normalize_name
from divalign_cli.errors import format_suggestion

CocoId = int | float | str

_AMBIGUOUS = -1


class GroundTruthLookupError(Exception):
    """A record refers to an image or class that is not in the ground truth.

    The message is appended to the record's location, such as "record 3".
    """


class GroundTruthLookup:
    """Finds the ground-truth index of an image or class, or raises `GroundTruthLookupError`."""

    def __init__(self, ground_truth: Dataset) -> None:
        self._ground_truth = ground_truth
        self._index_by_image_id = {
            key: index for index, key in enumerate(ground_truth.image_ids.tolist())
        }
        self._label_by_category_id = {
            str(key): label for label, key in enumerate(ground_truth.category_ids)
        }
        self._label_by_name = {
            _normalize_unicode(name): label for label, name in enumerate(ground_truth.classes)
        }
        self._label_by_normalized_name = {
            normalize_name(name): label for name, label in self._label_by_name.items()
        }
        self._first_name_by_index: dict[int, str] = {}

    def find_image_by_id(self, key: CocoId) -> int:
        for text in (str(key), _normalize_id(key)):
            if text in self._index_by_image_id:
                return self._index_by_image_id[text]
        if (index := self._index_by_numeric_id.get(_normalize_id(key), _AMBIGUOUS)) != _AMBIGUOUS:
            return index
        raise GroundTruthLookupError(
            f"has image_id {key!r}, which {self._ground_truth.source} does not have "
            f"(its ids include {', '.join(list(self._index_by_image_id)[:3])}). Check that the "
            'detections were made on these images, or give each image its "file_name".'
        )

    def find_image_by_stem(self, key: CocoId) -> int:
        """Treat `key` as a file stem, which Ultralytics writes as the id (an int if numeric)."""
        if isinstance(key, str):
            return self.find_image_by_name(key)
        if (index := self._index_by_stem.get(_normalize_id(key), _AMBIGUOUS)) == _AMBIGUOUS:
            raise GroundTruthLookupError(
                f"has image_id {key!r}, but not exactly one file of {self._ground_truth.source} "
                "has that name. Check that the detections were made on these images, or give each "
                'its "file_name".'
            )
        return index

    def find_image_by_name(self, name: str) -> int:
        index = self._find_image_by_path(name)
        if index is None:
            raise GroundTruthLookupError(
                f'is for the file "{name}", which {self._ground_truth.source} does not have '
                f"(its files include {', '.join(self._ground_truth.file_names[:2])}). Check that "
                "the detections were made on these images."
            )
        if index == _AMBIGUOUS:
            raise GroundTruthLookupError(
                f'is for the file "{name}", which fits several images of '
                f"{self._ground_truth.source}. Include the directories in the name."
            )
        if (first_name := self._first_name_by_index.setdefault(index, name)) != name:
            raise GroundTruthLookupError(
                f'is for the file "{name}" and an earlier one for "{first_name}", but only one '
                f"image of {self._ground_truth.source} has such a name. Remove the other file's "
                "detections."
            )
        return index

    def find_label_by_id(self, key: CocoId) -> int:
        if (text := _normalize_id(key)) in self._label_by_category_id:
            return self._label_by_category_id[text]
        if _normalize_unicode(text) in self._label_by_name:
            return self.find_label_by_name(text)
        categories = [
            f"{text} {self._ground_truth.classes[label]}"
            for text, label in self._label_by_category_id.items()
        ]
        raise GroundTruthLookupError(
            f"has category_id {key!r}, which {self._ground_truth.source} does not have (it has "
            f"{', '.join(categories[:8])}{', ...' * (len(categories) > 8)}). Use those ids, "
            "which may start at another number than the detector's, "
            'or name each class in "category".'
        )

    def find_label_by_zero_based_id(self, key: CocoId) -> int:
        """Treat `key` as a YOLO class index, which is the class name if the names are numeric."""
        if (text := _normalize_id(key)).isdecimal() and len(text) < 16:
            if all(map(str.isdecimal, self._label_by_name)) and text in self._label_by_name:
                return self._label_by_name[text]
            if (label := self._label_by_category_id.get(str(int(text) + 1))) is not None:
                return label
        raise self._build_class_index_error(text)

    def find_label_by_index(self, index: int) -> int:
        if index >= len(self._ground_truth.classes):
            raise self._build_class_index_error(str(index))
        return index

    def _build_class_index_error(self, text: str) -> GroundTruthLookupError:
        return GroundTruthLookupError(
            f"is of class {text}, but {self._ground_truth.source} has "
            f"{len(self._ground_truth.classes)} classes, counted from 0. Name the classes, as "
            '"category" in each record or in classes.txt in the results directory.'
        )

    def find_label_by_name(self, name: str) -> int:
        if _normalize_unicode(name) in self._label_by_name:
            return self._label_by_name[_normalize_unicode(name)]
        if normalize_name(name) in self._label_by_normalized_name:  # as in `match_classes`
            return self._label_by_normalized_name[normalize_name(name)]
        raise GroundTruthLookupError(
            f'is of the class "{name}", which {self._ground_truth.source} does not have. '
            f"{format_suggestion(name, self._label_by_name)} Rename the class, or remove its "
            "detections."
        )

    def _find_image_by_path(self, name: str) -> int | None:
        """Return the index of the image whose path shares the longest suffix with `name`."""
        if name in self._index_by_file_name:
            return self._index_by_file_name[name]
        return next(
            (
                self._index_by_path_suffix[suffix]
                for suffix in _list_path_suffixes(name)
                if suffix in self._index_by_path_suffix
            ),
            None,
        )

    @cached_property
    def _index_by_numeric_id(self) -> dict[str, int]:
        return _build_id_index(self._index_by_image_id)

    @cached_property
    def _index_by_stem(self) -> dict[str, int]:
        return _build_id_index(map(get_stem, self._ground_truth.file_names.tolist()))

    @cached_property
    def _index_by_file_name(self) -> dict[str, int]:
        return {name: index for index, name in enumerate(self._ground_truth.file_names.tolist())}

    @cached_property
    def _index_by_path_suffix(self) -> dict[str, int]:
        index_by_suffix: dict[str, int] = {}
        root = self._ground_truth.root.absolute()
        for index, name in enumerate(self._ground_truth.file_names.tolist()):
            path = root / name
            for suffix in (
                *_list_path_suffixes(os.path.normpath(path)),
                _normalize_unicode(path.stem),
            ):
                index_by_suffix[suffix] = (
                    index if index_by_suffix.get(suffix, index) == index else _AMBIGUOUS
                )
        return index_by_suffix


def _build_id_index(ids: Iterable[str]) -> dict[str, int]:
    index_by_id: dict[str, int] = {}
    for index, normalized_id in enumerate(map(_normalize_id, ids)):
        index_by_id[normalized_id] = _AMBIGUOUS if normalized_id in index_by_id else index
    return index_by_id


def _list_path_suffixes(path: str) -> list[str]:
    """Return the suffixes of `path`, longest first: `a/b/c.jpg`, `b/c.jpg` and `c.jpg`."""
    components = _normalize_unicode(path).replace("\\", "/").split("/")
    return ["/".join(components[start:]) for start in range(len(components))]


def _normalize_unicode(name: str) -> str:
    """Normalize to NFC, because macOS may store an accented letter as two code points."""
    return unicodedata.normalize("NFC", name)


def _normalize_id(key: CocoId) -> str:
    """Return the same string for 7, 7.0, "7" and "007"."""
    is_integer = key.isdecimal() and len(key) < 100 if isinstance(key, str) else key % 1 == 0
    return str(int(key)) if is_integer else str(key)
