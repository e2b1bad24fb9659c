"""The number of CPU cores that this process may use."""

import os

_core_limit: int | None = None


def get_usable_core_count() -> int:
    """Return the limit from `set_core_limit`, else the core count of the CPU affinity mask."""
    return _core_limit or os.process_cpu_count() or 1


def set_core_limit(core_count: int) -> None:
    """Limit this process to `core_count` cores. Call it before importing torch."""
    global _core_limit
    _core_limit = core_count
    os.environ.setdefault("OMP_NUM_THREADS", str(core_count))
