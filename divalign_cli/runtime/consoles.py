"""The rich consoles. Logs and progress bars share `stderr_console`, so a bar never erases a log."""

from rich.console import Console

# Markup is off, so that a class or file called "[bold]" is shown as written.
stdout_console = Console(markup=False, emoji=False, highlight=False)
stderr_console = Console(markup=False, emoji=False, highlight=False, stderr=True)
