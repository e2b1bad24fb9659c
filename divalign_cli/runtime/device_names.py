"""Handling of `--device` without importing torch, which cached detections do not need."""

import hashlib
import os
import platform
import re
from contextlib import suppress
from importlib.metadata import version

from divalign_cli.errors import InputError
from divalign_cli.runtime.files import get_cache_directory, read_json, write_json


def check_device_name(name: str) -> None:
    if not re.fullmatch(r"auto|cpu|mps|cuda(:(0|[1-9]\d?))?", name):
        raise InputError(f'"{name}" is not a device. Choose from: auto, cpu, cuda, cuda:N, mps.')


class DeviceSelectionCache:
    """An on-disk cache of the (device type, precision) that a request resolved to on this host.

    Resolving it with torch takes seconds, mostly for the import.
    """

    def __init__(self, device: str, precision: str) -> None:
        host_fingerprint = platform.node(), version("torch"), os.environ.get("CUDA_VISIBLE_DEVICES")
        key = hashlib.sha256(ascii((device, precision, host_fingerprint)).encode()).hexdigest()
        self.path = get_cache_directory() / "devices" / f"{key[:24]}.json"

    def read_selection(self) -> tuple[str, str] | None:
        with suppress(OSError, InputError):
            return read_json(self.path, tuple[str, str])
        return None

    def write_selection(self, selection: tuple[str, str]) -> None:
        if selection != self.read_selection():
            with suppress(OSError):  # a failed write only causes a later cache miss
                write_json(self.path, selection)
