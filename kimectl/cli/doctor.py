"""`kimectl doctor`."""

import json
from typing import Annotated

import typer

from kimectl.base.errors import MachineError
from kimectl.cli.console import print_table


def command(as_json: Annotated[bool, typer.Option("--json", help="Print JSON.")] = False) -> None:
    """List the driver, GPUs, compiler, headers and optional tools, and how to get what is missing.

    Exits 0 if compiling works, and 4 if not.
    """
    from kimectl.cli.findings import COMPILE, examine

    findings = examine()
    trial = next(finding for finding in findings if finding.name == COMPILE)
    if as_json:
        print(json.dumps({"can_compile": trial.ok, "checks": [*map(vars, findings)]}, indent=2))
    else:
        rows = (
            (found.name, "ok" if found.ok else "missing", found.purpose, found.detail) for found in findings
        )
        print_table("This machine", ("part", "state", "needed for", "detail"), rows)
        for finding in findings:
            if finding.fix:
                print(f"{finding.name}: {finding.fix}")
    if not trial.ok:
        raise MachineError(f"compiling does not work: {trial.detail}")
