"""The table of commands. Each is the function `command` in the module of its name."""

import importlib
from pathlib import Path
from typing import Annotated, Any

import typer
from typer.core import TyperCommand

from kimectl import __version__

COMMANDS = (
    "init",
    "compile",
    "inspect",
    "run",
    "refit",
    "export",
    "bench",
    "profile",
    "gate",
    "doctor",
    "cache",
)
_WRITTEN = ("output", "lock", "json", "csv", "html", "trace", "junit", "markdown")


class _Command(TyperCommand):
    def parse_args(self, context: Any, args: list[str]) -> list[str]:
        """Checks the names of files to write as they were typed, before they become paths."""
        rest = super().parse_args(context, list(args))
        if not context.resilient_parsing:  # as it is in a shell's completion
            from kimectl.base.files import check_file_name

            typed = self.make_parser(context).parse_args(args)[0]
            if len(typed.get("files") or ()) > 1:  # several specs compile into a folder
                typed.pop("output", None)
            for option in _WRITTEN:
                if isinstance(path := typed.get(option), str):
                    check_file_name(path)
        return rest


class _Gate(_Command):
    def parse_args(self, context: Any, args: list[str]) -> list[str]:
        """Removes the old reports first, so that no error, even of usage, leaves their verdict standing."""
        lenient = self.context_class(self, resilient_parsing=True, ignore_unknown_options=True)
        typed = self.make_parser(lenient).parse_args(list(args))[0]
        if not (context.resilient_parsing or typed.get("help")):
            from kimectl.cli.outputs import GATE_REPORTS, remove_reports

            remove_reports((Path(typed[name]), kind) for name, kind in GATE_REPORTS.items() if name in typed)
        return super().parse_args(context, args)


app = typer.Typer(no_args_is_help=True, pretty_exceptions_enable=False, rich_markup_mode=None)
for name in COMMANDS:
    module = importlib.import_module(f"kimectl.cli.{name}")
    app.command(name, cls=_Gate if name == "gate" else _Command)(module.command)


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
