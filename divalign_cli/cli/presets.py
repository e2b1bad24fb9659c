from typing import Annotated

from typer import Argument

from divalign_cli.cli import options
from divalign_cli.cli.console import print_text, stdout_console


def show_presets(
    name: Annotated[
        str | None, Argument(metavar="[NAME]", help="A preset or a TOML file to print.")
    ] = None,
    set_: options.OverridesOption = None,
) -> None:
    """List the presets, or print one with every setting, ready to save and edit."""
    from rich.table import Table

    from divalign_cli.runs import load_settings
    from divalign_cli.settings import DEFAULT_PRESET, preset_names, to_toml

    if name or set_:
        print_text(to_toml(load_settings(name, options.parse_overrides(set_))))
        return
    table = Table("Preset", "What it is", box=None, pad_edge=False)
    for preset in preset_names():
        default_suffix = " (the default)" if preset == DEFAULT_PRESET else ""
        table.add_row(preset, load_settings(preset).description + default_suffix)
    stdout_console.print(table)
