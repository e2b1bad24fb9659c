"""Progress on stderr: a bar in a terminal, and periodic log lines otherwise."""

import logging
import time
from collections import deque
from collections.abc import Iterator
from contextlib import contextmanager
from datetime import timedelta

from rich.live import Live
from rich.progress_bar import ProgressBar
from rich.table import Table
from rich.text import Text

from divalign_cli.runtime.consoles import stderr_console

_REFRESH_INTERVAL_SECONDS = {True: 0.2, False: 30.0}  # by whether stderr is a terminal
# The remaining time is estimated from the recent rate, since training speeds up as caches fill.
_RATE_WINDOW_SECONDS = 30
_log = logging.getLogger(__name__)


class ProgressTracker:
    """A counter that displays the completed count, the estimated remaining time and `detail`."""

    def __init__(
        self, title: str, total_count: int, completed_count: int, live_display: Live | None
    ) -> None:
        self.title = title
        self.total_count = total_count
        self.completed_count = completed_count
        self.live_display = live_display
        self.detail = ""
        self.reset_rate_estimate()

    def reset_rate_estimate(self) -> None:
        """Discard the rate samples. Call it after unrelated work, which would skew the estimate."""
        self._last_refresh_time = time.monotonic()
        self._rate_samples = deque([(self._last_refresh_time, self.completed_count)])

    def advance(self, count: int = 1) -> None:
        self.completed_count = min(self.completed_count + count, self.total_count)
        now = time.monotonic()
        if now - self._last_refresh_time < _REFRESH_INTERVAL_SECONDS[self.live_display is not None]:
            return
        self._last_refresh_time = now
        while (
            len(self._rate_samples) > 1 and now - self._rate_samples[1][0] >= _RATE_WINDOW_SECONDS
        ):
            self._rate_samples.popleft()
        window_start_time, window_start_count = self._rate_samples[0]
        self._rate_samples.append((now, self.completed_count))
        remaining_seconds = (
            (now - window_start_time)
            / max(self.completed_count - window_start_count, 1)
            * (self.total_count - self.completed_count)
        )
        remaining_time = timedelta(seconds=round(remaining_seconds))
        status = f"{self.completed_count:,}/{self.total_count:,}, {remaining_time} left"
        if self.live_display is None:
            _log.info("%s %s  %s", self.title, status, self.detail)
            return
        bar = Table.grid(padding=(0, 1))
        bar.add_row(
            Text(self.title),
            ProgressBar(self.total_count, self.completed_count, width=30),
            Text(status),
        )
        lines = Table.grid()
        lines.add_row(bar)
        lines.add_row(Text(self.detail))
        self.live_display.update(lines, refresh=True)


@contextmanager
def track_progress(
    title: str, total_count: int, completed_count: int = 0
) -> Iterator[ProgressTracker]:
    """Yield a `ProgressTracker` that displays progress towards `total_count` during the block."""
    if not stderr_console.is_terminal:
        yield ProgressTracker(title, total_count, completed_count, None)
        return
    # No refresh thread: loader workers are forked while the bar is displayed.
    with Live(
        console=stderr_console, auto_refresh=False, transient=True, redirect_stdout=False
    ) as display:
        yield ProgressTracker(title, total_count, completed_count, display)
