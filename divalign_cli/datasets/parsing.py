"""Parse annotation files as text, JSON, XML and numbers, with size limits and clear errors."""

import codecs
import json
import math
import os
import re
from collections.abc import Iterator, Sequence
from contextlib import suppress
from functools import cache
from itertools import chain, islice
from typing import Any
from xml.etree import ElementTree

import msgspec

from divalign_cli.datasets.file_tree import ARCHIVE_SUFFIXES, get_suffix
from divalign_cli.errors import InputError
from divalign_cli.media.images import IMAGE_SUFFIXES

MAX_FILE_BYTES = 4 << 30  # one split, in a format whose parser needs a few times the file size
MAX_DOM_FILE_BYTES = 512 << 20  # one split, where parsing needs 10 times the file size or more
MAX_SMALL_FILE_BYTES = 64 << 20  # one image's JSON, which may embed the image, or a list
MAX_LABEL_FILE_BYTES = 8 << 20  # one image's text or XML
MAX_XML_DEPTH = 100
MAX_NUMBER_MAGNITUDE = 1e12
HEAD_BYTES = 1 << 16

_JSON_KEY = re.compile(rb'"([A-Za-z][\w -]{0,20})"\s*:')
_LINE = re.compile(r"[^\r\n]*(?:\r\n?|\n)|[^\r\n]+")
_XML_ENCODING = re.compile(rb"""<\?xml[^>]{0,100}?encoding\s*=\s*["']([\w.-]+)""")
_NUMERIC = re.compile(r"-?\.?\d")
# The decimal comma, the Unicode minus sign and the full-width point and hyphen.
_TO_ASCII = str.maketrans(",\u2212\uff0e\uff0d", ".-.-")


def read_bytes(path: str, max_bytes: int) -> bytes:
    try:
        with open(path, "rb") as file:
            check_file_size(path, max_bytes)
            return file.read()
    except OSError as error:
        raise InputError(f"{path}: cannot be opened ({error.strerror}).") from None


def check_file_size(path: str, max_bytes: int) -> None:
    if (size := os.path.getsize(path)) > max_bytes:
        raise InputError(
            f"{path}: over the limit of {max_bytes >> 20:,} MiB for this file type, with "
            f"{size:,} bytes. Check that it is the right file, or split it."
        )


def read_file_head(path: str) -> bytes:
    """Return the first `HEAD_BYTES` in lowercase for format detection, or b"" if unreadable.

    NUL bytes are removed, so that a UTF-16 file is still detected and its reader handles it.
    """
    try:
        with open(path, "rb") as file:
            return file.read(HEAD_BYTES).replace(b"\0", b"").lstrip(b"\xef\xbb\xbf\xff\xfe").lower()
    except OSError:
        return b""


def read_text(path: str, max_bytes: int = MAX_SMALL_FILE_BYTES) -> str:
    try:
        return read_bytes(path, max_bytes).decode("utf-8-sig")
    except UnicodeDecodeError as error:
        if get_suffix(path) in IMAGE_SUFFIXES | ARCHIVE_SUFFIXES:
            raise InputError(f"{path}: expected a text file, got an image or archive.") from None
        line = error.object.count(b"\n", 0, error.start) + 1
        raise InputError(f"{path}, line {line}: not UTF-8 text. Save it as UTF-8.") from None


def iter_lines(text: str) -> Iterator[str]:
    """Yield lines with their line endings. A list of short lines needs 30 times the memory."""
    return (line[0] for line in _LINE.finditer(text))


def read_lines(path: str, max_bytes: int = MAX_SMALL_FILE_BYTES) -> Iterator[tuple[int, str]]:
    """Yield the 1-based number and stripped text of each line, except blanks and `# comments`."""
    for line_number, line in enumerate(iter_lines(read_text(path, max_bytes)), 1):
        if (text := line.strip().lstrip("\ufeff")) and not text.startswith("# "):
            yield line_number, text


def read_json[T](path: str, schema: type[T], max_bytes: int = MAX_FILE_BYTES) -> T:
    """Decode a JSON file into `schema`. Keys are case-insensitive, and numbers may be quoted."""
    return decode_json(read_bytes(path, max_bytes).removeprefix(codecs.BOM_UTF8), schema, path)


def decode_json[T](data: bytes, schema: type[T], path: str, line_number: int = 0) -> T:
    """Decode `data` like `read_json`. A nonzero `line_number` marks it as one line of `path`."""
    location = f"{path}, line {line_number}" if line_number else path
    key_aliases = _build_key_aliases(schema)  # type: ignore[arg-type]

    def add_canonical_keys(item: dict[str, Any]) -> dict[str, Any]:
        return {
            key_aliases.get(_normalize_key(key), key): value for key, value in item.items()
        } | item

    # Only the standard library's parser accepts NaN and key aliases and reports the line of an
    # error. msgspec is tried first: on 112 MB of COCO it needs 0.3 s of CPU and 300 MB, against
    # 5.6 s and 700 MB. It would silently skip an alias of an optional key, such as "isCrowd", so
    # both ends of the file are searched for aliases (searching the whole file takes 0.5 s).
    sampled_keys = {
        key.decode() for key in _JSON_KEY.findall(data[:HEAD_BYTES] + data[-HEAD_BYTES:])
    }
    try:
        if not any(
            _normalize_key(key) in key_aliases
            for key in sampled_keys.difference(key_aliases.values())
        ):
            with suppress(msgspec.MsgspecError, UnicodeDecodeError):
                return msgspec.json.decode(data, type=schema, strict=False)
        untyped_document = json.loads(data, object_hook=add_canonical_keys)
        return msgspec.json.decode(msgspec.json.encode(untyped_document), type=schema, strict=False)
    except RecursionError:
        raise InputError(f"{location}: nested too deeply to be an annotation file.") from None
    except json.JSONDecodeError as error:
        raise InputError(
            f"{path}, line {line_number or error.lineno}, column {error.colno}: not valid JSON "
            f"({error.msg}). Correct it or export it again."
        ) from None
    except UnicodeError:
        raise InputError(f"{path}: not UTF-8 text. Save it as UTF-8.") from None
    except (msgspec.MsgspecError, ValueError) as error:
        raise InputError(f"{location}: {error}. Correct it or export it again.") from None


def _normalize_key(key: str) -> str:
    return key.lower().replace("_", "").replace("-", "").replace(" ", "")


@cache
def _build_key_aliases(schema: Any) -> dict[str, str]:
    """Map each key of `schema`, and its normalized form, to that key."""
    keys = list(_iter_schema_keys(msgspec.inspect.type_info(schema)))
    return {key: key for key in keys} | {_normalize_key(key): key for key in keys}


def _iter_schema_keys(type_info: Any) -> Iterator[str]:
    """Yield the keys of every struct nested in a msgspec `type_info`."""
    for field in getattr(type_info, "fields", ()):
        yield field.encode_name
        yield from _iter_schema_keys(field.type)
    for member_type in getattr(type_info, "types", ()):
        yield from _iter_schema_keys(member_type)
    for attribute in ("item_type", "value_type"):
        if hasattr(type_info, attribute):
            yield from _iter_schema_keys(getattr(type_info, attribute))


def read_xml(path: str, max_bytes: int = MAX_LABEL_FILE_BYTES) -> ElementTree.Element:
    """Return the root element of an XML file, with tags lowercased and namespaces removed."""
    data = read_bytes(path, max_bytes).lstrip(b" \t\r\n")
    try:
        # The parser does not support multi-byte encodings such as GB2312 and Shift JIS.
        if encoding_match := _XML_ENCODING.match(data):
            data = data.decode(encoding_match[1].decode()).encode()
        # Only entities allow expansion attacks and file access; no annotation tool writes them.
        if b"<!ENTITY" in data.replace(b"\0", b""):
            raise InputError(f"{path}: declares XML entities, which are not read. Remove them.")
        parser = ElementTree.XMLParser(encoding="utf-8" if encoding_match else None)
        root = ElementTree.fromstring(data, parser)
    except (ElementTree.ParseError, ValueError, LookupError) as error:
        raise InputError(
            f"{path}: not valid XML ({error}). Correct it, and save it as UTF-8."
        ) from None
    level_elements = [root]
    for _ in range(MAX_XML_DEPTH):
        for element in level_elements:
            if not element.tag.islower() or element.tag[0] == "{":
                element.tag = element.tag.rpartition("}")[2].lower()
        if not (level_elements := [child for element in level_elements for child in element]):
            return root
    raise InputError(f"{path}: nested deeper than the limit of {MAX_XML_DEPTH} levels.")


def is_valid_number(value: float) -> bool:
    """Return whether `value` is not NaN and is small enough that arithmetic cannot overflow."""
    return abs(value) < MAX_NUMBER_MAGNITUDE


def validate_numbers(values: Sequence[float], field_name: str) -> tuple[float, ...]:
    """Return `values` as a tuple, or raise ValueError naming `field_name` if any is invalid."""
    if not all(map(is_valid_number, values)):
        raise ValueError(f'a number of "{field_name}" is missing or not usable')
    return tuple(values)


def parse_number(text: str | None, field_name: str) -> float:
    """Parse a finite number with a decimal point or comma, or raise ValueError for `field_name`."""
    if not text or text.isspace():
        raise ValueError(f"{field_name} is missing")
    try:
        value = float(text if text.isascii() and "," not in text else text.translate(_TO_ASCII))
    except ValueError:
        value = math.nan
    if not is_valid_number(value) or "_" in text:
        raise ValueError(f'{field_name} is "{text.strip()[:40]}", which is not a usable number')
    return value


def read_records(path: str) -> Iterator[tuple[int, list[str]]]:
    """Iterate over the line number and fields of each line, skipping non-numeric header lines."""

    def iter_records() -> Iterator[tuple[int, list[str]]]:
        lines = read_lines(path, MAX_LABEL_FILE_BYTES)
        return (
            (line_number, fields) for line_number, line in lines if (fields := _split_fields(line))
        )

    remaining_records = iter_records()
    first_record = next(
        (record for record in remaining_records if any(map(_NUMERIC.match, record[1]))), None
    )
    return chain([first_record], remaining_records) if first_record else iter_records()


def parse_head_records(head: bytes) -> Iterator[list[str]]:
    """Return the fields of the first 12 non-blank lines of `head`, from `read_file_head`."""
    return map(
        _split_fields, islice(filter(str.strip, iter_lines(head.decode(errors="replace"))), 12)
    )


def parse_numeric_rows(head: bytes) -> list[list[float]]:
    """Return the first lines of `head` that consist only of numbers, at least five each."""
    rows = []
    for fields in parse_head_records(head):
        with suppress(ValueError):
            rows.append([parse_number(text, "") for text in fields])
    return [row for row in rows if len(row) >= 5]


def _split_fields(line: str) -> list[str]:
    """Split `line` at whitespace, semicolons, and commas that are not decimal separators."""
    line = line.replace('"', "").replace(";", " ")
    fields = line.split()
    if "," in line and ("." in line or len(fields) == 1 or fields[0].endswith(",")):
        return line.replace(",", " ").split()
    return fields


def parse_boolean(text: object, field_name: str) -> bool:
    """Parse a boolean flag (absent means False), or raise ValueError naming `field_name`."""
    token = str(text).strip().casefold()
    if token in ("1", "1.0", "1,0", "true", "yes", "y"):
        return True
    # Open Images writes -1 for "not known", and some VOC writers "Unspecified".
    if token in ("", "0", "0.0", "0,0", "false", "no", "n", "none", "-1", "unspecified"):
        return False
    raise ValueError(f'{field_name} is "{token[:40]}", but must be 0 or 1')
