"""Graceful shutdown: SIGINT and SIGTERM set an event that training checks between steps."""

import signal
import threading
from collections.abc import Iterator
from contextlib import contextmanager


@contextmanager
def capture_stop_signals() -> Iterator[threading.Event]:
    """Yield an event that SIGINT or SIGTERM sets. A second SIGINT raises `KeyboardInterrupt`."""
    stop_requested = threading.Event()
    # Only the main thread can install signal handlers.
    if threading.current_thread() is not threading.main_thread():
        yield stop_requested
        return
    sigint_count = 0

    def handle_signal(signal_number: int, _frame: object) -> None:
        nonlocal sigint_count
        sigint_count += signal_number == signal.SIGINT
        if sigint_count > 1:
            raise KeyboardInterrupt
        stop_requested.set()

    previous_handlers = {
        signal_number: signal.signal(signal_number, handle_signal)
        for signal_number in (signal.SIGINT, signal.SIGTERM)
    }
    try:
        yield stop_requested
    finally:
        for signal_number, handler in previous_handlers.items():
            signal.signal(signal_number, handler)
