"""The record that `run.json` stores."""

import msgspec

FORMAT_VERSION = 1


class RunRecord(msgspec.Struct, kw_only=True, frozen=True):
    """The contents of `run.json`: metadata derived from the data, as opposed to settings."""

    format_version: int = FORMAT_VERSION
    classes: tuple[str, ...]
    train_fingerprint: str
    held_out: tuple[str, ...] = ()  # file names of the training source's images used as `val`
    corruptions: tuple[str, ...] = ()  # names of the corruptions applied in training
    automatic: tuple[str, ...] = ()  # keys of the settings resolved from the data and the device
    agnostic_nms: bool = False  # whether deployed boxes of different classes suppress each other
    aspect_ratio: float | None = None  # width / height of the median training image, if known
    finished_at: float | None = None  # Unix time; None until training has finished
