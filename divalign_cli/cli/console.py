"""Console output: results go to stdout, status messages and logs to stderr."""

import json
import logging
import sys
from typing import Any

from divalign_cli.runtime.consoles import stderr_console
from divalign_cli.runtime.consoles import stdout_console as stdout_console


def print_json(document: Any) -> None:
    """Print `document` as JSON, which must be the command's only output on stdout."""
    print_text(json.dumps(document, indent=2, allow_nan=False) + "\n")


def print_text(text: str) -> None:
    """Write `text` to stdout verbatim, bypassing rich's line wrapping."""
    if not stdout_console.quiet:
        sys.stdout.write(text)


def print_status(text: str, style: str | None = None) -> None:
    """Print a line on stderr, unwrapped, so that paths and commands in it can be copied."""
    stderr_console.print(text, style=style, soft_wrap=True)


class StderrLogHandler(logging.Handler):
    """A logging handler that prints records on stderr, with warnings in yellow."""

    def emit(self, record: logging.LogRecord) -> None:
        if record.levelno >= logging.WARNING:
            print_status(f"Warning: {record.getMessage()}", "yellow")
        else:
            print_status(record.getMessage())
