"""Parse `KEY=VALUE` assignments and validate settings, reporting all errors in one message."""

import os
import tomllib
from collections.abc import Iterator
from contextlib import suppress
from types import NoneType, UnionType
from typing import Annotated, Any, Literal, Union, get_args, get_origin

from pydantic import ValidationError
from pydantic.fields import FieldInfo
from pydantic_core import ErrorDetails

from divalign_cli.errors import InputError, format_suggestion
from divalign_cli.settings.schema import Settings, SettingsSection

SettingsLayer = dict[str, Any]
"""A partial set of settings, nested as in a TOML file."""


def iter_setting_fields(
    section: type[SettingsSection] = Settings, prefix: str = ""
) -> Iterator[tuple[str, FieldInfo]]:
    """Yield the dotted key and the pydantic field of every setting in `section`, recursively."""
    for name, field in section.model_fields.items():
        if isinstance(field.annotation, type) and issubclass(field.annotation, SettingsSection):
            yield from iter_setting_fields(field.annotation, f"{prefix}{name}.")
        else:
            yield prefix + name, field


def parse_assignment(key: str, value: Any) -> SettingsLayer:
    """Convert `key="train.steps"` and `value="100"` to `{"train": {"steps": 100}}`."""
    fields = dict(iter_setting_fields())
    path = key.split(".")
    if isinstance(value, os.PathLike):
        value = os.fspath(value)
    table = next((name for name in fields if key.startswith(f"{name}.")), None)
    if table:  # an entry of a table such as `data.test`, whose name may contain dots
        path = [*table.split("."), key.removeprefix(f"{table}.")]
        value = _parse_value(value, Any) if table == "custom" and isinstance(value, str) else value
    elif isinstance(value, str) and key in fields:
        value = _parse_value(value, fields[key].annotation)
    for name in reversed(path):
        value = {name: value}
    return value


def validate_settings[SettingsT: Settings](
    layer: SettingsLayer, settings_class: type[SettingsT], allow_unknown_method: bool = False
) -> SettingsT:
    try:
        return settings_class.model_validate(
            layer, context={"allow_unknown_method": allow_unknown_method}
        )
    except ValidationError as error:
        lines = dict.fromkeys(_format_validation_error(details) for details in error.errors())
        raise InputError("\n  ".join(["The settings are not valid:", *lines])) from None


def _parse_value(text: str, annotation: Any) -> Any:
    """Parse `text` as a TOML value of type `annotation`. Quotes and list brackets are optional."""
    if annotation in (str, str | None) or (text == "auto" and NoneType in get_args(annotation)):
        return text
    if get_origin(annotation) in (Union, UnionType):  # unwrap `T | None`
        annotation = get_args(annotation)[0]
    if get_origin(annotation) is Annotated:
        annotation = get_args(annotation)[0]
    if annotation is float:
        with suppress(ValueError):  # TOML has no `.5`
            return float(text)
    if get_origin(annotation) is list and not text.startswith(('["', "['")):
        items = [item.strip() for item in text.strip("[]").split(",")]
        return [_parse_value(item, get_args(annotation)[0]) for item in items if item]
    try:
        return tomllib.loads(f"value = {text.lower() if annotation is bool else text}")["value"]
    except tomllib.TOMLDecodeError:
        return text


def _format_validation_error(details: ErrorDetails) -> str:
    key = ".".join(part for part in details["loc"] if isinstance(part, str))
    fields, value = dict(iter_setting_fields()), details["input"]
    if details["type"] == "extra_forbidden":
        while isinstance(value, dict) and value:  # rebuild the full dotted key that was passed
            name, value = next(iter(value.items()))
            key = f"{key}.{name}"
        similar_keys = [other for other in fields if other.split(".")[-1] == key.split(".")[-1]]
        hint = 'Did you mean "{}"?'.format('" or "'.join(similar_keys)) if similar_keys else ""
        hint = hint or format_suggestion(key, [*fields, "base"], max_listed_names=0)
        hint = hint or "`divalign presets small-fcos` shows them all."
        return f"{key} is not a setting. {hint}"
    if details["type"] == "missing":
        return f"{key} is missing."
    if details["type"] == "value_error":
        return f"{key}: {details['ctx']['error']}".removeprefix(": ")
    if details["type"] == "literal_error" and (
        choices := _get_literal_choices(fields[key].annotation)
    ):
        return f'{key} cannot be "{value}". {format_suggestion(str(value), choices)}'
    return f"{key} cannot be {value!r}. {details['msg']}."


def _get_literal_choices(annotation: Any) -> list[str]:
    if get_origin(annotation) is Literal:
        return [choice for choice in get_args(annotation) if isinstance(choice, str)]
    if get_origin(annotation) in (list, Union, UnionType):
        return [choice for part in get_args(annotation) for choice in _get_literal_choices(part)]
    return []
