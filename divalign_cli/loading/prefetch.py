"""Prefetch batches in worker processes, in parallel with the model's computation."""

import multiprocessing
import os
import signal
import threading
import traceback
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, nullcontext
from copy import copy
from typing import Any, Protocol

import cv2
import torch
from torch.utils.data import DataLoader, get_worker_info

from divalign_cli.errors import InputError, RunError
from divalign_cli.loading.worker_transport import WorkerTransport, get_usable_worker_count
from divalign_cli.runtime.process_pool import hide_main_module, wait_for_parent_exit


class MapStyleDataset[Item](Protocol):
    """A map-style dataset: any object that returns an item for a key."""

    def __getitem__(self, key: Any, /) -> Item: ...


@contextmanager
def prefetch_items[Item](
    dataset: MapStyleDataset[Item], keys: Sequence[Any], worker_count: int, pin_memory: bool
) -> Iterator[Iterator[Item]]:
    """Yield an iterator over `dataset[key]` for `keys`, prefetched by `worker_count` processes.

    The workers are terminated when the `with` block exits. A killed worker raises `RunError`.
    """
    worker_count = get_usable_worker_count(worker_count)
    workers: list[multiprocessing.Process] = []

    def record_process(**arguments: Any) -> multiprocessing.Process:
        workers.append(multiprocessing.Process(**arguments))
        return workers[-1]

    def fetch_item(_key: Any) -> Item:
        try:
            item = next(iterator)
        except BaseException as error:
            traceback.clear_frames(error.__traceback__)  # the frames reference the iterator
            raise
        if isinstance(item, InputError | RunError):
            raise item
        return item

    context: Any = copy(multiprocessing.get_context())
    context.Process = record_process
    if worker_count and context.get_start_method() == "forkserver":
        # Without preloading, every worker imports torch separately.
        context.set_forkserver_preload([__name__, "divalign_cli.loading.training"])
    loader: DataLoader[Item] = DataLoader(
        _WorkerDataset(dataset),
        batch_size=None,
        sampler=keys,
        num_workers=worker_count,
        collate_fn=_collate_identity,
        pin_memory=pin_memory,
        worker_init_fn=_initialize_worker,
        multiprocessing_context=context if worker_count else None,
        generator=torch.Generator(),  # the default would advance the global RNG state
    )
    with hide_main_module() if worker_count else nullcontext():
        iterator: Iterator[Any] = iter(loader)
    try:
        try:
            yield map(fetch_item, keys)
        except Exception:
            # A killed worker's connections close before its exit code is available.
            for worker in workers:
                worker.join(0.05)
            raise
    except Exception:
        # The exception type does not identify a killed worker: torch raises from a signal handler
        # at an arbitrary point, unless a broken connection to the worker is detected first.
        if not any(worker.exitcode for worker in workers):
            raise
        raise RunError(
            "A data loader worker was killed, most likely because it ran out of memory. "
            "Run the command again; for training, add --resume and --set train.workers=0."
        ) from None
    finally:
        iterator = iter(())  # a DataLoader stops its workers when its iterator is released
        # torch terminates remaining workers with SIGTERM, which `_initialize_worker` ignores.
        for worker in workers:
            worker.kill()
            worker.join()


class _WorkerDataset(torch.utils.data.Dataset):
    """Returns `InputError` and `RunError` as items: torch adds a traceback to those it reraises."""

    def __init__(self, dataset: MapStyleDataset[Any]) -> None:
        self.dataset, self.transport = dataset, WorkerTransport()

    def __getitem__(self, key: Any) -> Any:
        try:
            item = self.dataset[key]
            return self.transport.serialize_item(item) if get_worker_info() else item
        except (InputError, RunError) as error:
            return error


def _collate_identity(item: Any) -> Any:
    return item


def _initialize_worker(_worker_id: int) -> None:
    cv2.setNumThreads(0)
    # Terminals and job schedulers signal every process. The main process saves a checkpoint first,
    # then terminates the workers.
    for signal_number in (signal.SIGINT, signal.SIGTERM):
        signal.signal(signal_number, signal.SIG_IGN)
    threading.Thread(target=_exit_with_parent, daemon=True).start()


def _exit_with_parent() -> None:
    """Exit when the main process does. The forkserver exits after its last worker.

    torch's watchdog polls `os.getppid()`, which is the forkserver, so it never fires.
    """
    wait_for_parent_exit()
    os._exit(1)
