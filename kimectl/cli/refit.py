"""`kimectl refit`: replace or strip a plan's weights."""

from pathlib import Path
from typing import Annotated

import typer


def command(
    plan: Annotated[Path, typer.Argument(metavar="PLAN", help="The plan file.")],
    weights: Annotated[
        str | None,
        typer.Option(
            metavar="PATH", help="A safetensors file, index of shards, model folder, .npz, .onnx or plan."
        ),
    ] = None,
    lora: Annotated[
        str | None,
        typer.Option(metavar="ADAPTER", help="The folder of a PEFT LoRA adapter, to merge into --weights."),
    ] = None,
    output: Annotated[
        Path | None, typer.Option("--output", "-o", metavar="OUT", help="Write here instead of over PLAN.")
    ] = None,
    partial: Annotated[bool, typer.Option("--partial", help="Keep the weights that PATH lacks.")] = False,
    strip: Annotated[bool, typer.Option("--strip", help="Write the plan without its weights.")] = False,
    dims: Annotated[
        list[str] | None,
        typer.Option("--set", metavar="DIM=V", help="Set a dim of the `from:` names, such as layer=5."),
    ] = None,
    prefix: Annotated[
        str, typer.Option(metavar="TEXT", help="Use only the tensors whose names start with this.")
    ] = "",
) -> None:
    """Replace a plan's weights. It compiles nothing and needs no GPU."""
    import os
    from contextlib import nullcontext
    from dataclasses import replace

    from kimectl.base.errors import InputError
    from kimectl.base.files import taking_turns
    from kimectl.checkpoints.refit import refit, with_adapted, with_dims
    from kimectl.cli.arguments import parse_sizes
    from kimectl.cli.console import warn
    from kimectl.cli.plans import check_plan_output, checkpoint_files, quantization_lines
    from kimectl.importers.assets import following, parsed_once
    from kimectl.plan.file import check_replaceable, read_plan, write_plan

    if lora is not None and weights is None:
        raise InputError("--lora needs --weights too: give the base model that the adapter was trained on")
    if strip == (weights is not None) or (strip and (partial or prefix)):
        raise InputError("give either --weights PATH, with or without --partial and --prefix, or --strip")
    sizes, output = parse_sizes(dims or []), output or plan
    in_place = os.path.realpath(output) == os.path.realpath(plan)
    if not in_place:
        check_plan_output(output, weights, checkpoint_files(lora))
        check_replaceable(output)
    with taking_turns(plan) if in_place else nullcontext(lambda: None) as last_check:
        old = read_plan(plan)
        if weights is None:
            new = replace(with_adapted(with_dims(old, sizes), (), ()), values={})
        else:
            given = parsed_once(weights)
            new = refit(following(old, given, prefix), given, partial, prefix=prefix, dims=sizes, lora=lora)
        write_plan(new, output, last_check)
    if weights is None:
        print(f"wrote {output}, stripped")
        return
    changed = [name for name, values in new.values.items() if values is not old.values.get(name)]
    print(f"wrote {output}: refitted {len(changed)} of {len(new.weights)} weights from {weights}")
    if lora is not None:
        print(f"  merged {lora} into {sum(weight.adapted for weight in new.weights)} of them")
    for line in quantization_lines(new, set(changed)):
        print(line)
    if new.missing:
        warn(f"{output} still has no values for {', '.join(new.missing)}")
