"""`kimectl refit`: replace or strip a plan's weights."""

from pathlib import Path
from typing import Annotated

import typer


def command(
    plan: Annotated[Path, typer.Argument(metavar="PLAN", help="The plan file.")],
    weights: Annotated[
        str | None,
        typer.Option(metavar="PATH", help="A safetensors file, index of shards, model folder, .npz or plan."),
    ] = None,
    output: Annotated[
        Path | None, typer.Option("--output", "-o", metavar="OUT", help="Write here instead of over PLAN.")
    ] = None,
    partial: Annotated[bool, typer.Option("--partial", help="Keep the weights that PATH lacks.")] = False,
    strip: Annotated[bool, typer.Option("--strip", help="Write the plan without its weights.")] = False,
) -> None:
    """Replace a plan's weights. It compiles nothing and needs no GPU."""
    import os
    from dataclasses import replace

    from kimectl.cli.console import warn
    from kimectl.cli.plan_output import check_plan_output
    from kimectl.cli.quantized import quantization_lines
    from kimectl.errors import InputError
    from kimectl.plan.file import read_plan
    from kimectl.plan.refit import refit

    if strip == (weights is not None) or (strip and partial):
        raise InputError("give either --weights PATH, with or without --partial, or --strip")
    if output and os.path.realpath(output) != os.path.realpath(plan):
        check_plan_output(output, weights)
    old, output = read_plan(plan), output or plan
    if weights is None:
        replace(old, values={}).save(output)
        print(f"wrote {output}, stripped")
        return
    new = refit(old, weights, partial)
    new.save(output)
    changed = [name for name, values in new.values.items() if values is not old.values.get(name)]
    print(f"wrote {output}: refitted {len(changed)} of {len(new.weights)} weights from {weights}")
    for line in quantization_lines(new, set(changed)):
        print(line)
    if new.missing:
        warn(f"{output} still has no values for {', '.join(new.missing)}")
