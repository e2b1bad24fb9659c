"""The `Run` class: the paths of a run directory's files, and their readers and writers."""

import json
import time
from collections.abc import Mapping
from functools import cached_property
from pathlib import Path
from typing import Any

import msgspec

from divalign_cli.calibration import StoredCalibrator
from divalign_cli.calibration.thresholds import ClassThresholds
from divalign_cli.datasets.splits.manifest import SplitManifest
from divalign_cli.errors import InputError
from divalign_cli.runs import migrations
from divalign_cli.runs.record import FORMAT_VERSION, RunRecord
from divalign_cli.runs.split import RunSplit
from divalign_cli.runtime.files import read_json, write_json, write_text
from divalign_cli.settings import (
    ResolvedSettings,
    Settings,
    load_preset,
    read_saved_settings,
    to_toml,
)


class _FormatHeader(msgspec.Struct):
    format_version: int


class Run:
    """A run directory. Files are read on demand, and upgraded in memory by `migrations`."""

    def __init__(self, directory: Path) -> None:
        self.directory = directory
        self.record_path = directory / "run.json"
        self.settings_path = directory / "settings.toml"
        self.split_path = directory / "split.json"
        self.weights_path = directory / "model.safetensors"
        self.checkpoint_path = directory / "checkpoint.pt"
        self.log_path = directory / "log.jsonl"
        self.warnings_path = directory / "warnings.json"
        self.calibrator_path = directory / "calibrator.json"
        self.thresholds_path = directory / "thresholds.json"
        self.source_summary_path = directory / "source.json"
        self.scores_path = directory / "scores.json"
        self.results_path = directory / "results.md"
        self.reliability_plot_path = directory / "reliability.png"
        self.example_detections_path = directory / "detections.png"
        self.robustness_plot_path = directory / "robustness.png"
        self.robustness_scores_path = directory / "robustness.json"
        self.report_path = directory / "report.html"
        self.tensorboard_directory = directory / "tensorboard"
        self.detection_cache_directory = directory / "detections"

    def list_artifact_paths(self) -> list[Path]:
        """Return the path of every file and subdirectory that a run directory may contain."""
        return [path for path in vars(self).values() if isinstance(path, Path)][1:]

    def write_initial_files(
        self, settings: ResolvedSettings, record: RunRecord, split_manifest: SplitManifest
    ) -> None:
        write_json(self.split_path, msgspec.to_builtins(split_manifest))
        write_text(self.settings_path, to_toml(settings))
        write_json(self.record_path, msgspec.to_builtins(record))

    def preload_metadata(self) -> Run:
        """Read and cache `record` and `settings`, and return `self`."""
        _ = self.record, self.settings
        return self

    def mark_finished(self) -> None:
        """Set `finished_at` and delete the checkpoint. Call this after the weights are saved."""
        self.record = msgspec.structs.replace(self.record, finished_at=time.time())
        write_json(self.record_path, msgspec.to_builtins(self.record))
        self.checkpoint_path.unlink(missing_ok=True)

    @cached_property
    def record(self) -> RunRecord:
        version = read_json(self.record_path, _FormatHeader).format_version
        if version > FORMAT_VERSION:
            raise InputError(
                f"{self.directory} has run format {version}, and this divalign reads up to "
                f"{FORMAT_VERSION}. Upgrade divalign."
            )
        return read_json(self.record_path, RunRecord)

    @cached_property
    def settings(self) -> ResolvedSettings:
        return read_saved_settings(self.settings_path, migrations.ADDED_SETTINGS)

    @property
    def exists(self) -> bool:
        return self.record_path.is_file()

    @property
    def is_finished(self) -> bool:
        return self.record.finished_at is not None

    def read_split(self) -> RunSplit:
        return migrations.read_upgraded_split(self.split_path, self.record, self.settings.data)

    def read_calibrator(self) -> StoredCalibrator | None:
        path = self.calibrator_path
        return StoredCalibrator.from_file(path) if path.exists() else None

    def read_thresholds(self) -> ClassThresholds | None:
        """Return a threshold for every class, or None for a run without validation data."""
        if not self.thresholds_path.exists():
            return None
        thresholds = self.read_partial_thresholds()
        if missing := [name for name in self.record.classes if name not in thresholds]:
            raise InputError(
                f'{self.thresholds_path} lacks the class "{missing[0]}". '
                "Run `divalign calibrate` to regenerate the file."
            )
        return thresholds

    def read_partial_thresholds(self) -> ClassThresholds:
        """Return the stored thresholds even if classes are missing; empty without the file."""
        if not self.thresholds_path.exists():
            return {}
        return migrations.upgrade_thresholds(read_json(self.thresholds_path, ClassThresholds))

    def read_warnings(self) -> list[str]:
        """Return the warnings that were logged during training."""
        return read_json(self.warnings_path, list[str]) if self.warnings_path.exists() else []

    def append_log_record(self, log_record: dict[str, Any]) -> None:
        with self.log_path.open("a", encoding="utf-8") as log:
            log.write(json.dumps(log_record, allow_nan=False) + "\n")

    def read_log(self) -> list[dict[str, Any]]:
        """Return the records of `log.jsonl`, ignoring a last line that was only partly written."""
        text = self.log_path.read_bytes() if self.log_path.exists() else b""
        try:
            return [msgspec.json.decode(line, type=dict) for line in text.split(b"\n")[:-1]]
        except msgspec.DecodeError as error:
            raise InputError(
                f"{self.log_path} is damaged: {error}. Repair or remove the file."
            ) from error

    def truncate_log(self, step: int) -> None:
        """Delete the log records after `step`, which a resumed run is about to write again."""
        lines = [json.dumps(record) + "\n" for record in self.read_log() if record["step"] <= step]
        if self.log_path.exists():
            write_text(self.log_path, "".join(lines))


def load_settings(
    preset: str | Path | None = None, overrides: Mapping[str, Any] | None = None
) -> Settings:
    """Load `preset`, a name or a TOML file, and apply `overrides` such as `{"train.steps": 100}`.

    String values are parsed as on the command line. `preset` may be any run's `settings.toml`.
    """
    return load_preset(preset, overrides, _get_preset_fallbacks)


def _get_preset_fallbacks(path: Path) -> dict[str, Any]:
    run = Run(path.parent)
    return migrations.get_preset_fallbacks() if run.exists and path == run.settings_path else {}
