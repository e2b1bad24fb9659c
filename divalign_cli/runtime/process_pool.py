"""A process pool for independent tasks, with the CPU cores divided among its workers."""

import logging
import multiprocessing
import os
import signal
import sys
import threading
from collections.abc import Callable, Iterator, Mapping
from concurrent.futures import FIRST_COMPLETED, Future, ProcessPoolExecutor, wait
from concurrent.futures.process import BrokenProcessPool
from contextlib import contextmanager
from itertools import islice
from types import ModuleType

from divalign_cli.errors import RunError
from divalign_cli.runtime.allocator import configure_malloc_thresholds
from divalign_cli.runtime.consoles import stderr_console
from divalign_cli.runtime.cores import get_usable_core_count, set_core_limit

_task_lock = threading.Lock()  # held by a worker process while it runs a task


def run_in_process_pool[Key, Result](
    tasks: Mapping[Key, Callable[[], Result]], worker_count: int
) -> Iterator[tuple[Key, Result]]:
    """Run `tasks` in `worker_count` processes, and yield (key, result) in order of completion.

    Workers print nothing. After an error, no further task starts, and running tasks are awaited.
    """
    cores_per_worker = max(get_usable_core_count() // worker_count, 1)
    pending_tasks = iter(tasks.items())
    context = multiprocessing.get_context("spawn")  # CUDA is not fork-safe
    keys_by_future: dict[Future[Result], Key] = {}
    with ProcessPoolExecutor(
        worker_count, context, _initialize_worker, (cores_per_worker,)
    ) as pool:
        try:
            while True:
                # Submit only to idle workers: the pool would start queued tasks even after Ctrl-C.
                with hide_main_module():
                    for key, task in islice(pending_tasks, worker_count - len(keys_by_future)):
                        keys_by_future[pool.submit(_run_task, task)] = key
                if not keys_by_future:
                    return
                for future in wait(keys_by_future, return_when=FIRST_COMPLETED).done:
                    yield keys_by_future.pop(future), future.result()
        except BrokenProcessPool:
            raise RunError(
                "A job was killed, most likely for lack of memory. Run it again with fewer --jobs."
            ) from None


@contextmanager
def hide_main_module() -> Iterator[None]:
    """Replace `__main__` with an empty module, so that spawned processes do not import it.

    They would otherwise run the user's script again, and they need nothing from it.
    """
    main_module, sys.modules["__main__"] = sys.modules["__main__"], ModuleType("__main__")
    try:
        yield
    finally:
        sys.modules["__main__"] = main_module


def wait_for_parent_exit() -> None:
    """Block until the process that started this worker exits, even by SIGKILL."""
    parent = multiprocessing.parent_process()
    assert parent
    parent.join()


def _initialize_worker(cores_per_worker: int) -> None:
    set_core_limit(cores_per_worker)
    configure_malloc_thresholds()
    multiprocessing.set_start_method(None, force=True)  # platform default, for data loaders
    stderr_console.quiet = True
    logging.getLogger("divalign_cli").addHandler(logging.NullHandler())
    threading.Thread(target=_exit_when_parent_exits, daemon=True).start()


def _run_task[Result](task: Callable[[], Result]) -> Result:
    signal.signal(signal.SIGINT, signal.default_int_handler)
    try:
        with _task_lock:
            return task()
    finally:  # idle workers also receive Ctrl-C; ignore it so that the pool shuts down cleanly
        signal.signal(signal.SIGINT, signal.SIG_IGN)


def _exit_when_parent_exits() -> None:
    """Wait for the parent to exit, then send SIGTERM to this worker and exit after its task.

    A training task handles SIGTERM by saving a checkpoint and stopping.
    """
    wait_for_parent_exit()
    os.kill(os.getpid(), signal.SIGTERM)
    with _task_lock:
        os._exit(1)
