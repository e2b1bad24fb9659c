"""A disk cache of a frozen backbone's features, to avoid recomputing them for repeated images.

An entry's name is a hash of the weights and the exact input pixels, so entries cannot be stale and
runs can share them. The operating system's page cache keeps frequently used entries in memory.

Each file is in the .npy format, followed by a CRC-32 of its name and content.
"""

import hashlib
import io
import logging
import os
import shutil
import threading
import time
import zlib
from contextlib import AbstractContextManager, suppress
from pathlib import Path

import numpy as np
import torch
from filelock import FileLock
from torch import Tensor

from divalign_cli.runtime.files import (
    create_private_directory,
    remove_partial_files,
    write_atomically,
)

_LOCK_TIMEOUT_SECONDS = 2  # a suspended training process may hold the lock
_log = logging.getLogger(__name__)
_npy_parse_lock = threading.Lock()  # inference runs in several threads


class FeatureCache:
    """A user-private directory of feature maps, with a disk space budget.

    Deep copies of a model share one instance. All processes that write to the directory update one
    byte count, in a file beside it, so the budget applies to their total.
    """

    def __init__(self, directory: Path, network_key: str, budget_bytes: float) -> None:
        """`network_key` identifies the weights and everything else that the features depend on."""
        self.directory, self.network_key = directory, network_key
        self._usage_path = directory.with_suffix(".bytes")
        self._opened_at = time.time() - 2  # some file systems round timestamps down
        self._budget_bytes = 0.0
        self._eviction_candidates: list[tuple[float, Path]] = []  # (mtime, path), oldest last
        with suppress(OSError):  # if the directory is not writable, nothing is cached
            create_private_directory(directory)
            with self._acquire_lock():
                remove_partial_files(directory)
                files = [(path.stat(), path) for path in directory.glob(f"{'[0-9a-f]' * 32}.npy")]
                used_bytes = sum(stat_result.st_size for stat_result, _ in files)
                self._usage_path.write_text(str(used_bytes))
            self._eviction_candidates = sorted(
                ((stat_result.st_mtime, path) for stat_result, path in files), reverse=True
            )
            self._budget_bytes = min(
                budget_bytes, (used_bytes + shutil.disk_usage(directory).free) / 2
            )
        self._has_warned = False

    def __deepcopy__(self, _memo: object) -> FeatureCache:
        return self

    def get_entry_path(self, image: Tensor) -> Path:
        """Return the cache file path for a (3, H, W) uint8 `image`."""
        thread_count = torch.get_num_threads()  # affects floating-point summation order
        key = hashlib.sha256(f"{self.network_key} {thread_count} {tuple(image.shape)}".encode())
        key.update(image.permute(1, 2, 0).contiguous().cpu().numpy().data)
        return self.directory / f"{key.hexdigest()[:32]}.npy"

    def read_entry(self, path: Path) -> Tensor | None:
        """Return the cached features, or None if the entry is missing or corrupt."""
        try:
            content = path.read_bytes()
        except OSError:
            return None
        if content[-4:] != _compute_checksum(path, memoryview(content)[:-4]):
            return None
        with suppress(OSError):
            os.utime(path)
        with _npy_parse_lock:
            return torch.from_numpy(np.load(io.BytesIO(content), allow_pickle=False))

    def write_entry(self, path: Path, features: Tensor) -> None:
        if not features.isfinite().all():  # otherwise the retry in fp32 would read them back
            return
        np.save(content := io.BytesIO(), features.cpu().numpy())
        content.write(_compute_checksum(path, content.getbuffer()))
        with suppress(OSError, ValueError), self._acquire_lock():
            if self._reserve_space(path, content.tell()):
                with write_atomically(path) as temporary_path:
                    temporary_path.touch(0o600)
                    temporary_path.write_bytes(content.getbuffer())
                return
        if not self._has_warned:
            self._has_warned = True
            _log.warning(
                f"The feature cache in {self.directory} is full, so further features are "
                "recomputed on each use. Raise train.feature_cache_gb, or set DIVALIGN_CACHE to a "
                "directory on a larger disk."
            )

    def _acquire_lock(self) -> AbstractContextManager[object]:
        return FileLock(self.directory.with_suffix(".lock")).acquire(
            _LOCK_TIMEOUT_SECONDS, poll_interval=0.002
        )

    def _reserve_space(self, new_path: Path, size_bytes: int) -> bool:
        """Reserve `size_bytes` for `new_path`, and return whether they fit in the budget.

        Only entries last used before this cache was opened are evicted, because the current run
        will read each of its entries again.
        """
        used_bytes = int(self._usage_path.read_text())
        with suppress(FileNotFoundError):  # a corrupt entry, or another process's copy
            used_bytes -= new_path.stat().st_size
            new_path.unlink()
        while used_bytes + size_bytes > self._budget_bytes and self._eviction_candidates:
            path = self._eviction_candidates.pop()[1]
            with suppress(FileNotFoundError):
                if (stat_result := path.stat()).st_mtime < self._opened_at:
                    path.unlink()
                    used_bytes -= stat_result.st_size
        fits = used_bytes + size_bytes <= self._budget_bytes
        self._usage_path.write_text(str(used_bytes + size_bytes if fits else used_bytes))
        return fits


def _compute_checksum(path: Path, content: memoryview) -> bytes:
    return zlib.crc32(content, zlib.crc32(path.name.encode())).to_bytes(4)
