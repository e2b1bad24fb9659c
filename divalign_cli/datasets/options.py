"""User options that control how a dataset is loaded."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field


@dataclass(frozen=True)
class ReadOptions:
    """Options for loading a dataset: its format, class edits and which images to exclude."""

    format: str | None = None  # detected from the files when None
    skip_bad: bool = False  # exclude images that are unreadable or have invalid annotations
    rename: Mapping[str, str] = field(default_factory=dict)  # equal new names merge classes
    drop: Sequence[str] = ()  # classes to exclude, by their old or new name
    labelled_only: bool = False  # exclude images without a label file; else they are background
    weather: Sequence[str] = ()  # BDD100K frames to keep; empty keeps all
    time_of_day: Sequence[str] = ()
