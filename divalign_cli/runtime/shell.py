"""Shell quoting for the commands that messages suggest."""

import re
import shlex
import sys


def quote_shell_argument(argument: object) -> str:
    """Quote `argument` for this platform's shell. cmd.exe does not support single quotes."""
    text = str(argument)
    if sys.platform != "win32":
        return shlex.quote(text)
    return text if re.fullmatch(r"[\w.:/\\-]+", text) else f'"{text}"'
