"""The settings schema, presets and validation."""

from divalign_cli.settings.presets import (
    DEFAULT_PRESET,
    RUNTIME_KEYS,
    flatten_settings,
    get_unresolved_keys,
    load_preset,
    load_settings,
    merge_option_overrides,
    preset_names,
    read_saved_settings,
    to_toml,
)
from divalign_cli.settings.resolved import (
    ResolvedInputSettings,
    ResolvedSettings,
    ResolvedTrainSettings,
    ResolvedViewSettings,
)
from divalign_cli.settings.schema import (
    AlignSettings,
    DataSettings,
    EffortBudget,
    InputSettings,
    ModelSettings,
    RcnnSettings,
    SelfTrainSettings,
    Settings,
    TrainSettings,
    ViewSettings,
)

__all__ = [
    "DEFAULT_PRESET",
    "RUNTIME_KEYS",
    "AlignSettings",
    "DataSettings",
    "EffortBudget",
    "InputSettings",
    "ModelSettings",
    "RcnnSettings",
    "ResolvedInputSettings",
    "ResolvedSettings",
    "ResolvedTrainSettings",
    "ResolvedViewSettings",
    "SelfTrainSettings",
    "Settings",
    "TrainSettings",
    "ViewSettings",
    "flatten_settings",
    "get_unresolved_keys",
    "load_preset",
    "load_settings",
    "merge_option_overrides",
    "preset_names",
    "read_saved_settings",
    "to_toml",
]
