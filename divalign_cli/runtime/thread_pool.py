"""A thread pool that divides torch's intra-op CPU threads among its workers.

Decoding, corruption and NMS are single-threaded, and small layers scale poorly. With several
workers, the serial part of one item overlaps the convolutions of another.

`torch.set_num_threads` sets both the calling thread's count and a process-wide default, which every
other thread copies on its first use of torch.
"""

import threading
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor

import torch

_MAX_WORKERS = 4  # each worker holds an item in memory and contends for the GIL
_default_count_lock = threading.Lock()  # held while the process-wide default is a worker's count


def initialize_thread_count() -> int:
    """Return the calling thread's torch thread count. Call it before a thread first uses torch.

    A new thread then cannot copy the reduced count of another thread's workers.
    """
    with _default_count_lock:
        return torch.get_num_threads()


def map_in_threads[Item, Result](
    function: Callable[[Item], Result], items: Sequence[Item], max_workers: int = _MAX_WORKERS
) -> Iterator[Result]:
    """Yield `function(item)` for each of `items`, in order, using up to `max_workers` threads.

    Every worker gets the same number of torch threads, so results do not depend on scheduling.
    """
    thread_count = initialize_thread_count()
    candidate_worker_counts = range(min(thread_count, len(items), max_workers, _MAX_WORKERS), 1, -1)
    if not candidate_worker_counts:
        yield from map(function, items)
        return
    worker_count = min(candidate_worker_counts, key=lambda count: thread_count % count)
    pool = ThreadPoolExecutor(worker_count)
    try:
        _start_workers(pool, worker_count, thread_count)
        yield from pool.map(function, items)
    finally:
        pool.shutdown(cancel_futures=True)


def _start_workers(pool: ThreadPoolExecutor, worker_count: int, thread_count: int) -> None:
    """Divide `thread_count` among all workers of `pool`, then restore the process-wide default."""
    barrier = threading.Barrier(worker_count)

    def set_worker_thread_count() -> None:
        barrier.wait()  # so that each call occupies a different thread
        torch.get_num_threads()  # the first call copies the default, so it must precede the setter
        torch.set_num_threads(thread_count // worker_count)

    with _default_count_lock:
        try:
            for future in [pool.submit(set_worker_thread_count) for _ in range(worker_count)]:
                future.result()
        finally:
            barrier.abort()  # releases the workers after Ctrl-C
            torch.set_num_threads(thread_count)
