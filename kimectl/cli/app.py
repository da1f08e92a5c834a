"""The table of commands. Each is the function `command` in the module of its name."""

import importlib
from typing import Annotated

import typer

from kimectl import __version__

COMMANDS = ("init", "compile", "inspect", "run", "refit", "bench", "profile", "gate", "doctor", "cache")

app = typer.Typer(no_args_is_help=True, pretty_exceptions_enable=False, rich_markup_mode=None)
for name in COMMANDS:
    app.command(name)(importlib.import_module(f"kimectl.cli.{name}").command)


def _show_version(asked: bool) -> None:
    if asked:
        print(f"kimectl {__version__}")
        raise typer.Exit


@app.callback()
def _options(
    version: Annotated[
        bool, typer.Option("--version", callback=_show_version, help="Show the version.")
    ] = False,
) -> None:
    """Compile, tune, verify and profile GPU kernels."""
