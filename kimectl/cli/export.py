"""`kimectl export`: write a plan out as C."""

from pathlib import Path
from typing import Annotated

import typer


def command(
    plan: Annotated[Path, typer.Argument(metavar="PLAN", help="The plan file, which may be stripped.")],
    folder: Annotated[
        Path, typer.Option("--output", "-o", metavar="DIR", help="The folder of the C project.")
    ],
    prefix: Annotated[
        str | None,
        typer.Option(metavar="NAME", help="What its C names start with. [default: the plan's name]"),
    ] = None,
    force: Annotated[
        bool, typer.Option("--force", help="Overwrite files that were edited, or that no export wrote.")
    ] = False,
) -> None:
    """Write C source that runs a plan with only the CUDA driver. It needs no GPU."""
    import os
    import shlex

    from kimectl.base.errors import InputError
    from kimectl.export.project import default_prefix, project_files, write_project
    from kimectl.plan.file import read_plan

    opened = read_plan(plan)
    prefix = default_prefix(opened.name) if prefix is None else prefix
    files = project_files(opened, prefix)
    if any(os.path.exists(folder / name) and os.path.samefile(folder / name, plan) for name in files):
        raise InputError(
            f"cannot export into {folder}: that would overwrite {plan}; name another folder with -o"
        )
    write_project(files, folder, force)
    source, build = shlex.quote(str(folder)), shlex.quote(str(folder / "build"))
    print(f"wrote {folder}: {opened.name} as C, declared in include/{prefix}_plan.h")
    if opened.missing:
        print(f"  {plan} is stripped, so load a plan file that has the same key and its weights")
    print(f"next: cmake -S {source} -B {build} && cmake --build {build}")
