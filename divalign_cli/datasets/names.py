"""Normalize and compare the names of classes, files and splits."""

import re
import unicodedata

BACKGROUND_CLASS_NAMES = frozenset(
    {"empty", "blank", "background", "_background_", "__background__", "negative", "nothing"}
    | {"none", "no finding", "no object", "no animal", "false trigger"}
)
"""The class names that datasets give to images without objects."""

_UPLOAD_PREFIX = re.compile(r"^(?!(19|20)\d\d[01]\d[0-3]\d)[0-9a-f]{8}(-|__)")  # excludes dates
_SPLIT_TYPES = {
    **dict.fromkeys(["train", "training"], "train"),
    **dict.fromkeys(["val", "valid", "validation", "validate"], "val"),
    **dict.fromkeys(["test", "testing"], "test"),
    **dict.fromkeys(["unlabelled", "unlabeled"], "unlabelled"),
    "trainval": "trainval",
}


def normalize_name(name: str) -> str:
    """Return a comparison key that ignores letter case, repeated whitespace and Unicode form."""
    return " ".join(unicodedata.normalize("NFKC", name).split()).casefold()


def sanitize_class_name(text: str) -> str:
    """Collapse whitespace and remove invisible characters, which would create duplicate classes."""
    printable_text = re.sub(r"[\x00-\x1f\x7f-\x9f]", " ", re.sub(r"[\u200b\ufeff]", "", text))
    return unicodedata.normalize("NFC", " ".join(printable_text.split()))


def strip_upload_prefix(name: str) -> str:
    """Remove the eight hex digits that Label Studio prepends to the name of an uploaded file."""
    return _UPLOAD_PREFIX.sub("", name)


def to_upload_name(name: str) -> str:
    """Sanitize a file name as Label Studio does on upload: "a (1).jpg" becomes "a_1.jpg"."""
    return re.sub(r"[^-\w.]", "", name.replace(" ", "_"))


def infer_split_type(path: str) -> str | None:
    """Return the split type of the last component of `path` that contains a split name.

    The type is "train", "val", "trainval", "test" or "unlabelled", or None without a match.
    """
    for component in reversed(re.split(r"[/\\]", path)):
        words = re.findall(r"[A-Z]?[a-z]+|[A-Z]+(?![a-z])", component)
        if split_types := [
            _SPLIT_TYPES[word.lower()] for word in words if word.lower() in _SPLIT_TYPES
        ]:
            return "trainval" if split_types[-2:] == ["train", "val"] else split_types[-1]
    return None


def mask_split_names(path: str) -> str:
    """Replace split names in `path` by "*", so that `train.csv` and `val.csv` compare equal."""
    return re.sub(r"[a-z]+", lambda word: "*" if word[0] in _SPLIT_TYPES else word[0], path.lower())


def format_count(count: int, noun: str) -> str:
    """Format `count` with a pluralized `noun`, as in "1 box" and "1,200 boxes"."""
    plural_suffix = "" if count == 1 else "es" if noun.endswith(("x", "s")) else "s"
    return f"{count:,} {noun}{plural_suffix}"
