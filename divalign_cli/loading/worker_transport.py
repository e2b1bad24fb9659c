"""Transfer items from loader workers to the main process: shared memory, or pipes as fallback."""

import logging
import multiprocessing
import os
import pickle
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from functools import cache
from multiprocessing.connection import Connection
from multiprocessing.reduction import ForkingPickler
from pathlib import Path
from threading import Thread
from typing import Any

_LOCKS_PER_WORKER = 11  # 3 for its queue, and 8 shared by all workers
_log = logging.getLogger(__name__)


@dataclass(frozen=True)
class _SerializedItem:
    """Unpickles as `deserialize(payload)`."""

    deserialize: Callable[[Any], Any]
    payload: Any

    def __reduce__(self) -> tuple[Any, ...]:
        return self.deserialize, (self.payload,)


class WorkerTransport:
    """Serializes one worker's items so that each unpickles to the original item.

    If the queue serialized them, a shared-memory allocation failure would drop the item and block
    the main process forever. Here a worker falls back to pipes after such a failure, so as many
    workers use /dev/shm as fit in it.
    """

    def __init__(self) -> None:
        self.uses_shared_memory = True

    def serialize_item(self, item: Any) -> object:
        if self.uses_shared_memory:
            with suppress(RuntimeError):
                return _SerializedItem(pickle.loads, bytes(ForkingPickler.dumps(item)))
            # Never retry: on each failure, torch leaks a file descriptor and an empty file.
            self.uses_shared_memory = False
            for leaked_path in Path("/dev/shm").glob(f"torch_{os.getpid()}_*"):
                with suppress(OSError):
                    if not leaked_path.stat().st_size:
                        leaked_path.unlink()
        # Use a separate pipe: the reader of the queue's pipe would block forever if this worker
        # were killed while writing a long message.
        reader, writer = multiprocessing.Pipe()
        Thread(target=_send_bytes, args=(writer, pickle.dumps(item)), daemon=True).start()
        return _SerializedItem(_receive_item, reader)


def get_usable_worker_count(requested_count: int) -> int:
    """Return `requested_count`, or 0 if shared memory cannot hold the workers' queue locks."""
    try:
        _locks = [multiprocessing.Lock() for _ in range(_LOCKS_PER_WORKER * requested_count)]
    except OSError:
        _warn_shared_memory_full()
        return 0
    return requested_count


def _send_bytes(writer: Connection, pickled: bytes) -> None:
    with writer, suppress(OSError):  # the main process may have closed the reader
        writer.send_bytes(pickled)


def _receive_item(reader: Connection) -> Any:
    _warn_shared_memory_full()
    with reader:
        return reader.recv()


@cache
def _warn_shared_memory_full() -> None:
    _log.warning(
        "Shared memory (/dev/shm) is full, so images load more slowly. "
        "In Docker, add --shm-size=2g to enlarge it."
    )
