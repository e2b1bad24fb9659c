"""glibc malloc tuning. It is process-wide, so importing or calling the API never applies it."""

import ctypes
import platform


def configure_malloc_thresholds() -> None:
    """Raise glibc's mmap and trim thresholds, so that freed tensor memory is reused.

    By default glibc unmaps each large tensor when it is freed, causing page faults in every step.
    """
    if platform.libc_ver()[0] == "glibc":
        trim_threshold, mmap_threshold = -1, -3  # mallopt parameter numbers, from malloc.h
        libc = ctypes.CDLL(None)
        for size in (32 << 20, 256 << 20):  # older versions of glibc reject values above 32 MiB
            libc.mallopt(mmap_threshold, size)
        libc.mallopt(trim_threshold, 1 << 30)
