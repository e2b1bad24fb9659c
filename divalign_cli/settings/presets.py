"""Find and merge presets, apply overrides, and serialise settings as TOML."""

import tomllib
from collections.abc import Callable, Mapping, Sequence
from operator import attrgetter
from pathlib import Path
from typing import Any

import tomli_w

from divalign_cli.errors import InputError, format_suggestion
from divalign_cli.settings.resolved import ResolvedSettings
from divalign_cli.settings.schema import Settings
from divalign_cli.settings.validation import (
    SettingsLayer,
    iter_setting_fields,
    parse_assignment,
    validate_settings,
)

DEFAULT_PRESET = "robust"
RUNTIME_KEYS = (
    "description",
    "train.workers",
    "train.checkpoint_every",
    "train.val_every",
    "train.micro_batch",
    "train.image_cache_gb",
    "train.feature_cache_gb",
)
"""Settings that control execution, not what is learnt. A resumed run may change them."""

_FallbackGetter = Callable[[Path], Mapping[str, Any]]

_PACKAGE_DIRECTORY = Path(__file__).resolve().parents[1]
# Inside the package when installed from a wheel; beside it in a checkout.
_PRESETS_DIRECTORY = (
    _PACKAGE_DIRECTORY / "presets"
    if (_PACKAGE_DIRECTORY / "presets").is_dir()
    else _PACKAGE_DIRECTORY.parent / "presets"
)


def preset_names() -> list[str]:
    return sorted(path.stem for path in _PRESETS_DIRECTORY.glob("*.toml"))


def load_settings(
    preset: str | Path | None = None, overrides: Mapping[str, Any] | None = None
) -> Settings:
    """Load `preset`, a name or a TOML file, and apply `overrides` such as `{"train.steps": 100}`.

    String values are parsed as on the command line.
    """
    return load_preset(preset, overrides, lambda _: {})


def load_preset(
    preset: str | Path | None, overrides: Mapping[str, Any] | None, get_fallbacks: _FallbackGetter
) -> Settings:
    """Load `preset` and the files that it inherits from, then apply `overrides`.

    `get_fallbacks(path)` returns values, by dotted key, for the settings that `path` omits.
    """
    layer: SettingsLayer = {}
    inherited = _read_layer(_find_preset(str(preset or DEFAULT_PRESET), Path()), get_fallbacks)
    for key, value in (overrides or {}).items():
        layer = _deep_merge(layer, parse_assignment(key, value))
        if key == "data.test":  # replaces the whole table, so that domains can be removed
            inherited = _deep_merge(inherited, {"data": {"test": None}})
    return validate_settings(_apply_layer(inherited, _make_paths_absolute(layer, Path())), Settings)


def read_saved_settings(path: Path, fallbacks: Mapping[str, Any]) -> ResolvedSettings:
    """Read a run's `settings.toml`, using `fallbacks` (by dotted key) for omitted settings.

    The run's method need not be installed, since only training uses it.
    """
    layer = _read_layer(path, lambda _: fallbacks)
    if "custom" not in layer:  # written last; truncated keys would silently take their defaults
        raise InputError(
            f"{path} is damaged: it ends before its last table, [custom]. Copy the run again."
        )
    try:
        return validate_settings(layer, ResolvedSettings, allow_unknown_method=True)
    except InputError as error:
        raise InputError(f"{path} is damaged or was edited. {error}") from None


def to_toml(settings: Settings) -> str:
    """Serialise every setting as TOML that is valid as a preset."""
    layer, fields = settings.model_dump(exclude_none=True), dict(iter_setting_fields())
    for key in get_unresolved_keys(settings):
        if fields[key].default is not None:  # omitting the key would select that default
            layer = _deep_merge(layer, parse_assignment(key, "auto"))
    return tomli_w.dumps(layer)


def flatten_settings(settings: Settings) -> dict[str, Any]:
    """Return every setting's value by dotted key."""
    return {key: attrgetter(key)(settings) for key, _ in iter_setting_fields()}


def get_unresolved_keys(settings: Settings) -> tuple[str, ...]:
    """Return the keys of the settings that are still to be resolved automatically."""
    values, fields = flatten_settings(settings), dict(iter_setting_fields())
    resolvable_keys = [
        key
        for key, field in iter_setting_fields(ResolvedSettings)
        if field.annotation != fields[key].annotation
    ]
    return tuple(
        key
        for key in ("method", "model.backbone", *resolvable_keys)
        if values[key] in (None, "auto")
    )


def merge_option_overrides(
    overrides: Mapping[str, Any] | None,
    train: Sequence[str | Path] | str | Path | None,
    val: str | Path | None,
    test: Mapping[str, str | Path] | None,
    unlabelled: Sequence[str | Path],
    **top_level_settings: Any,
) -> dict[str, Any]:
    """Merge `overrides` with the dedicated options, such as `--train`, which take precedence."""
    unlabelled_sources = [unlabelled] if isinstance(unlabelled, str | Path) else unlabelled
    labelled_sources = [train] if isinstance(train, str | Path) else list(train or ())
    options = {
        "data.train": labelled_sources[0] if labelled_sources else None,
        "data.val": val,
        **top_level_settings,
    }
    option_overrides: dict[str, Any] = {
        key: value for key, value in options.items() if value is not None
    }
    option_overrides |= {f"data.test.{name}": source for name, source in (test or {}).items()}
    option_overrides |= (
        {"data.more_train": list(map(str, labelled_sources[1:]))} if labelled_sources[1:] else {}
    )
    option_overrides |= (
        {"data.unlabelled": list(map(str, unlabelled_sources))} if unlabelled_sources else {}
    )
    return {**(overrides or {}), **option_overrides}


def _find_preset(name: str, directory: Path) -> Path:
    if name in preset_names():
        return _PRESETS_DIRECTORY / f"{name}.toml"
    path = directory / Path(name).expanduser()
    if path.is_file():
        return path.resolve()
    raise InputError(
        f'There is no preset or file "{name}". {format_suggestion(name, preset_names())}'
    )


def _read_layer(
    path: Path, get_fallbacks: _FallbackGetter, derived_paths: tuple[Path, ...] = ()
) -> SettingsLayer:
    """Read `path` merged over its `base`. `derived_paths` inherit from it, and detect cycles."""
    if path in derived_paths:
        raise InputError(f"{path} inherits from itself. Change its `base`.")
    try:
        layer = tomllib.loads(path.read_text(encoding="utf-8-sig"))
    except (tomllib.TOMLDecodeError, UnicodeDecodeError, RecursionError) as error:
        raise InputError(f"{path} is not valid TOML in UTF-8: {error}") from error
    fallback_layer: SettingsLayer = {}
    for key, value in get_fallbacks(path).items():
        fallback_layer = _deep_merge(fallback_layer, parse_assignment(key, value))
    layer = _make_paths_absolute(_deep_merge(fallback_layer, layer), path.parent)
    if "base" not in layer:
        return layer
    base = _find_preset(str(layer.pop("base")), path.parent)
    return _apply_layer(_read_layer(base, get_fallbacks, (*derived_paths, path)), layer)


def _apply_layer(base_layer: SettingsLayer, override_layer: SettingsLayer) -> SettingsLayer:
    """Merge two layers. Setting `data.train` discards all inherited `data` settings."""
    if isinstance(override_layer.get("data"), dict) and "train" in override_layer["data"]:
        base_layer = base_layer | {"data": {}}
    return _deep_merge(base_layer, override_layer)


def _deep_merge(base_layer: SettingsLayer, override_layer: SettingsLayer) -> SettingsLayer:
    nested_keys = [
        key
        for key in override_layer
        if all(isinstance(layer.get(key), dict) for layer in (base_layer, override_layer))
    ]
    return (
        base_layer
        | override_layer
        | {key: _deep_merge(base_layer[key], override_layer[key]) for key in nested_keys}
    )


def _make_paths_absolute(layer: SettingsLayer, directory: Path) -> SettingsLayer:
    """Resolve the paths in `layer` against `directory`, so that derived presets can use them."""

    def make_absolute(value: Any) -> Any:
        if isinstance(value, dict):
            return {name: make_absolute(path) for name, path in value.items()}
        if isinstance(value, list):
            return list(map(make_absolute, value))
        if isinstance(value, str) and value:
            return str((directory / Path(value).expanduser()).absolute())
        return value

    for section, keys in (
        ("data", ("train", "more_train", "val", "test", "unlabelled")),
        ("model", ("backbone_weights", "detail_weights", "start_from")),
        ("self_train", ("teacher",)),
    ):
        values = layer.get(section)
        if isinstance(values, dict) and "benchmark" not in values:
            layer = _deep_merge(
                layer, {section: {key: make_absolute(values[key]) for key in keys if key in values}}
            )
    return layer
