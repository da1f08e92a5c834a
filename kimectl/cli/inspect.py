"""`kimectl inspect`: what a plan holds."""

from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

from kimectl.cli.arguments import NoLock, compile_stripped, is_spec

if TYPE_CHECKING:
    from kimectl.plan.model import Kernel, Plan


def command(
    path: Annotated[Path, typer.Argument(metavar="PLAN|SPEC", help="A plan, or a spec to compile.")],
    as_json: Annotated[bool, typer.Option("--json", help="Print JSON instead of tables.")] = False,
    source: Annotated[
        str | None, typer.Option(metavar="KERNEL", help="Print a kernel's CUDA source.")
    ] = None,
    ptx: Annotated[str | None, typer.Option(metavar="KERNEL", help="Print a kernel's PTX.")] = None,
    sass: Annotated[str | None, typer.Option(metavar="KERNEL", help="Print a kernel's SASS.")] = None,
    graph: Annotated[
        bool, typer.Option("--graph", help="Show what each launch fuses and stores, and why.")
    ] = False,
    passes: Annotated[bool, typer.Option("--passes", help="With --graph, print it after each pass.")] = False,
    output: Annotated[
        Path | None, typer.Option("--output", "-o", help="With --graph, draw it in this SVG file.")
    ] = None,
    arch: Annotated[str | None, typer.Option(help="Look at this architecture's code only.")] = None,
    no_lock: NoLock = False,
) -> None:
    """Verify a plan file, and show its tensors, kernels, buckets and memory."""
    import json

    from kimectl.base.errors import InputError
    from kimectl.plan.file import read_plan, stored_format
    from kimectl.plan.summary import summarise

    if as_json + sum(name is not None for name in (source, ptx, sass)) > 1:
        raise InputError("give only one of --json, --source, --ptx and --sass")
    if (passes or output) and not graph:
        raise InputError("--passes and -o go with --graph")
    if graph:
        from kimectl.cli.inspect_graph import show_graph

        if (source, ptx, sass) != (None, None, None):
            raise InputError("--graph cannot go with --source, --ptx or --sass")
        stored = None if is_spec(path) else _only(read_plan(path), arch)
        show_graph(path, stored, arch, as_json=as_json, passes=passes, output=output)
        return
    plan = compile_stripped(path, arch, no_lock) if is_spec(path) else read_plan(path)
    shown = _only(plan, arch)
    if source is not None:
        print(_kernel(shown, source).source.rstrip("\n"))
    elif ptx is not None:
        print(_kernel(shown, ptx).ptx.rstrip("\n"))
    elif sass is not None:
        from kimectl.nvrtc.toolkit import disassemble

        print(disassemble(_kernel(shown, sass).cubin).rstrip("\n"))
    else:
        summary = summarise(shown) | {"key": plan.key}
        summary |= {} if is_spec(path) else {"format": stored_format(path)}
        if as_json:
            print(json.dumps(summary, indent=2))
        else:
            _print_tables(summary)
            _print_memory(shown)


def _only(plan: "Plan", arch: str | None) -> "Plan":
    from dataclasses import replace

    from kimectl.base.errors import InputError
    from kimectl.base.targets import parse_target

    if arch is None:
        return plan
    if programs := tuple(program for program in plan.programs if program.arch == parse_target(arch).name):
        return replace(plan, programs=programs)
    raise InputError(f"the plan has no code for {arch}, only for {', '.join(p.arch for p in plan.programs)}")


def _kernel(plan: "Plan", name: str) -> "Kernel":
    """The kernel of that name, with or without its hash, in the first program that has it."""
    from kimectl.base.errors import InputError, suggest

    kernels = {kernel.name: kernel for program in reversed(plan.programs) for kernel in program.kernels}
    kernels = {name: kernel for name, kernel in kernels.items() if not kernel.is_library}
    found = [name] if name in kernels else [each for each in kernels if each.rpartition("_")[0] == name]
    if not found:
        raise InputError(f"the plan has no kernel '{name}'{suggest(name, kernels)}")
    if len(found) > 1:
        raise InputError(f"{len(found)} kernels are called '{name}', so name one: {', '.join(found[:12])}")
    return kernels[found[0]]


def _error(weight: dict[str, Any]) -> str:
    if (error := weight["quantization_error"]) is not None:
        return f"{error:.2%}"
    return "unknown" if weight["sha256"] else "no values"


def _brief(choice: str) -> str:
    """Without the settings that are 0, unless it has only one."""
    words = choice.split()
    return " ".join(word for word in words if len(words) == 2 or not word.endswith("=0"))


def _weight_row(group: list[dict[str, Any]]) -> tuple[object, ...]:
    """Its size is that of them all."""
    from kimectl.base.sizes import format_shape
    from kimectl.cli.console import format_bytes
    from kimectl.plan.layers import any_round, group_label

    first, alone = group[0], len(group) == 1
    source = first["source"] if alone else any_round(first["source"])
    return (
        group_label(first["name"], group),
        format_shape(first["shape"]),
        first["dtype"],
        format_bytes(len(group) * first["bytes"]),
        first["layout"],
        f"{source} (transposed)" if first["transpose"] else source,
        "no values" if not first["sha256"] else first["sha256"][:12] if alone else "in --json",
    )


def _step_row(group: list[dict[str, Any]]) -> tuple[object, ...]:
    from kimectl.plan.layers import group_label

    first = group[0]
    tuned = "yes" if first["tuned"] else "no"
    return group_label(first["line"], group), first["kernel"], _brief(first["choice"]), tuned


def _print_state(summary: dict[str, Any]) -> None:
    from kimectl.base.sizes import format_dims, format_shape
    from kimectl.cli.console import format_bytes, print_table
    from kimectl.plan.layers import group_label, group_rounds

    groups = group_rounds(
        summary["state"], lambda each: each["name"], lambda each: (each["dtype"], *each["shape"])
    )
    rows = [
        (
            group_label(group[0]["name"], group),
            format_shape(group[0]["shape"]),
            group[0]["dtype"],
            format_bytes(sum(each["bytes"] for each in group)),
        )
        for group in groups
    ]
    sizes = (
        f", with {format_dims(dims)} unless a load says otherwise" if (dims := summary["state_dims"]) else ""
    )
    print_table(f"State{sizes}", ("name", "shape", "dtype", ">size"), rows)


def _print_tables(summary: dict[str, Any]) -> None:
    from operator import itemgetter

    from kimectl.base.sizes import format_dims, format_shape
    from kimectl.base.text import printable
    from kimectl.cli.console import format_bytes, print_table
    from kimectl.plan.layers import group_rounds

    state = f"no values for {', '.join(summary['missing'])}" if summary["missing"] else "complete"
    state = "stripped" if summary["stripped"] else state
    print(f"{summary['name']}: format {summary['format']}, for {', '.join(summary['archs'])}, {state}")
    for library in summary["libraries"]:
        steps = [step["kernel"] for bucket in summary["buckets"] for step in bucket["steps"]]
        print(f"needs {library} at load, which does {steps.count(library)} of its {len(steps)} launches")
    if assets := [f"{name} ({format_bytes(size)})" for name, size in summary["assets"].items()]:
        print(printable(f"carries {', '.join(assets)}"))
    if versions := summary["versions"]:
        print(printable(f"compiled by kimectl {versions['kimectl']} with NVRTC {versions['nvrtc']}"))
    else:
        print("compiled by unknown versions of kimectl and NVRTC")
    print(f"key {summary['key']}\n")
    tensors = [
        (role, each["name"], format_shape(each["shape"]), each["dtype"])
        for role in ("input", "output")
        for each in summary[f"{role}s"]
    ]
    print_table("Inputs and outputs", ("role", "name", "shape", "dtype"), tensors)
    if summary["state"]:
        _print_state(summary)
    alike = itemgetter("dtype", "bytes", "layout", "transpose")
    groups = group_rounds(
        summary["weights"],
        itemgetter("name"),
        lambda each: (*alike(each), *each["shape"], not each["sha256"]),
    )
    weights = list(map(_weight_row, groups))
    if weights:
        print_table("Weights", ("name", "shape", "dtype", ">size", "layout", "from", "sha256"), weights)
    quantised = [
        (
            *(each["name"], each["quantization"]["scheme"], each["quantization"]["group"]),
            _error(each),
        )
        for each in summary["weights"]
        if each["quantization"]
    ]
    if quantised:
        print_table("Quantised weights", ("name", "scheme", ">group", ">error"), quantised)
    kernels = [
        (
            each["name"],
            each["arch"],
            each["registers"],
            *map(format_bytes, (each["spill_bytes"], each["shared_bytes"])),
        )
        for each in summary["kernels"]
    ]
    print_table("Kernels", ("name", "arch", ">registers", ">spills", ">shared"), kernels)
    for bucket in summary["buckets"]:
        sizes = (
            f"{part} {format_bytes(bucket[f'{part}_bytes'])}" for part in ("arena", "scratch", "staging")
        )
        print_table(
            f"Bucket {format_dims(bucket['dims'])} on {bucket['arch']}: {', '.join(sizes)}",
            ("line", "kernel", "choice", "tuned"),
            list(
                map(
                    _step_row,
                    group_rounds(bucket["steps"], itemgetter("line"), itemgetter("kernel", "choice")),
                )
            ),
        )


def _print_memory(plan: "Plan") -> None:
    from kimectl.cli.console import format_bytes, print_table
    from kimectl.plan.summary import predict_memory

    rows = []
    for program in plan.programs:
        memory = predict_memory(plan, program)
        parts = memory.weights, memory.plans, memory.scratch, *([memory.state] if plan.state else [])
        rows.append((program.arch, *map(format_bytes, (*parts, sum(parts)))))
    columns = "arch", ">weights", ">plans", ">scratch", *([">state"] if plan.state else []), ">total"
    print_table("Device memory, with every bucket built", columns, rows)
