"""For the commands that take a spec in place of a plan."""

from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from kimectl.cli.console import warn

if TYPE_CHECKING:
    from kimectl.plan.model import Plan

NoLock = Annotated[bool, typer.Option("--no-lock", help="Ignore the .lock file beside a spec.")]


def is_spec(path: Path) -> bool:
    return path.suffix.lower() in (".yaml", ".yml")


def compile_stripped(spec: Path, arch: str | None, no_lock: bool) -> "Plan":
    from kimectl.build import api

    return api.compile(spec, arch=arch, lock=False if no_lock else None, warn=warn)
