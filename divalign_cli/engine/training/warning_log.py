"""Record training warnings in the run's `warnings.json`, for the report."""

import logging
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress

from divalign_cli.runs import Run
from divalign_cli.runtime.files import write_json

TRANSIENT_WARNING_EXTRA = {"transient": True}
"""Pass as `extra` to keep a warning that does not concern the trained detector out of the file."""


class RunWarningHandler(logging.Handler):
    """Collects distinct warnings, and writes each one immediately once a run is attached."""

    def __init__(self) -> None:
        super().__init__(logging.WARNING)
        self._messages: list[str] = []
        self._run: Run | None = None

    def attach_run(self, run: Run) -> None:
        self._run, self._messages = run, [*run.read_warnings(), *self._messages]
        self._write_warnings()

    def emit(self, record: logging.LogRecord) -> None:
        if not getattr(record, "transient", False):
            # A path that is not UTF-8 contains surrogates, which cannot be encoded.
            self._messages.append(record.getMessage().encode(errors="replace").decode())
            self._write_warnings()

    def _write_warnings(self) -> None:
        if self._run and self._messages:
            with suppress(OSError):  # the warning may report that this disk is full
                write_json(self._run.warnings_path, list(dict.fromkeys(self._messages)))


@contextmanager
def capture_run_warnings() -> Iterator[RunWarningHandler]:
    """Add a `RunWarningHandler` to the package's logger, without suppressing existing output."""
    logger, run_handler = logging.getLogger("divalign_cli"), RunWarningHandler()
    # `logging` uses `lastResort` only if there is no handler, so it must be added explicitly.
    handlers = [run_handler] if logger.hasHandlers() else [run_handler, logging.lastResort]
    with ExitStack() as exit_stack:
        for handler in filter(None, handlers):
            logger.addHandler(handler)
            exit_stack.callback(logger.removeHandler, handler)
        yield run_handler
