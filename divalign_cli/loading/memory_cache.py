"""An in-memory cache with a size limit in bytes."""

from collections.abc import Callable, Hashable
from typing import Any, Protocol


class SupportsNbytes(Protocol):
    """An object that reports its memory size in bytes."""

    @property
    def nbytes(self) -> int: ...


class MemoryCache:
    """A cache that never evicts: each epoch reads every entry, so eviction would add no hits."""

    def __init__(self, budget_bytes: float) -> None:
        self.remaining_bytes = budget_bytes
        self._entries: dict[Hashable, Any] = {}

    def get_or_compute[Value: SupportsNbytes](
        self, key: Hashable, compute: Callable[[], Value]
    ) -> Value:
        if key in self._entries:
            return self._entries[key]
        value = compute()
        if value.nbytes <= self.remaining_bytes:
            self.remaining_bytes -= value.nbytes
            self._entries[key] = value
        return value
