"""`kimectl inspect`: its options, and what a plan holds."""

from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

from kimectl.cli.arguments import NoLock, compile_stripped, is_spec, parse_sizes
from kimectl.cli.kernel_options import Defines, Flags, Includes, Instances, Standard, kernel_options

if TYPE_CHECKING:
    from kimectl.cli.inspect_code import Kernels, View
    from kimectl.plan.model import Plan

_KERNEL = "KERNEL|LINE"


def command(
    path: Annotated[
        Path, typer.Argument(metavar="FILE", help="A plan, a spec to compile, or a .cu, .ptx or .cubin file.")
    ],
    as_json: Annotated[bool, typer.Option("--json", help="Print JSON instead of tables.")] = False,
    source: Annotated[
        str | None, typer.Option(metavar=_KERNEL, help="Print a kernel's CUDA source, ready to compile.")
    ] = None,
    ptx: Annotated[str | None, typer.Option(metavar=_KERNEL, help="Print a kernel's PTX.")] = None,
    sass: Annotated[
        str | None, typer.Option(metavar=_KERNEL, help="Print a kernel's SASS beside its source lines.")
    ] = None,
    mix: Annotated[
        str | None, typer.Option(metavar=_KERNEL, help="Count a kernel's instructions by class.")
    ] = None,
    diff: Annotated[
        Path | None, typer.Option(metavar="NEW", help="Show how this later version's code differs.")
    ] = None,
    sizes: Annotated[
        list[str] | None, typer.Option("--set", metavar="DIM=V", help="Take kernels from this size's bucket.")
    ] = None,
    graph: Annotated[
        bool, typer.Option("--graph", help="Show what each launch fuses and stores, and why.")
    ] = False,
    passes: Annotated[bool, typer.Option("--passes", help="With --graph, print it after each pass.")] = False,
    output: Annotated[
        Path | None, typer.Option("--output", "-o", help="With --graph, draw it in this SVG file.")
    ] = None,
    arch: Annotated[str | None, typer.Option(help="Look at this architecture's code only.")] = None,
    no_lock: NoLock = False,
    defines: Defines = None,
    include_dirs: Includes = None,
    instances: Instances = None,
    standard: Standard = None,
    flags: Flags = None,
) -> None:
    """Show a plan's tensors, kernels, buckets and memory, or the code of a plan or a kernel file."""
    from kimectl.base.errors import InputError
    from kimectl.cli import inspect_code
    from kimectl.cli.console import warn
    from kimectl.plan.file import read_plan
    from kimectl.sass.files import FileKernels, is_kernel_file, is_source, read_kernels

    asked: dict[View, str | None] = {"source": source, "ptx": ptx, "sass": sass, "mix": mix}
    views = [(view, name) for view, name in asked.items() if name is not None]
    paths = [path, diff] if diff else [path]
    options = kernel_options(defines, include_dirs, instances, standard, flags)
    if len(views) + (as_json and mix is None) > 1:
        raise InputError(
            "give only one of --json, --source, --ptx, --sass and --mix; --mix may go with --json"
        )
    if (passes or output) and not graph:
        raise InputError("--passes and -o go with --graph")
    if graph and (views or diff):
        raise InputError("--graph cannot go with --source, --ptx, --sass, --mix or --diff")
    if graph and is_kernel_file(path):
        raise InputError(f"--graph shows a plan or a spec, but {path} is a kernel file")
    if diff and as_json:
        raise InputError(
            "--diff cannot go with --json; compare each side's --json, or use `kimectl gate --static`"
        )
    if sizes and (not (views or diff) or all(map(is_kernel_file, paths))):
        raise InputError("--set chooses a plan's bucket for --source, --ptx, --sass, --mix or --diff")
    if any((defines, include_dirs, instances, standard, flags)) and not any(map(is_source, paths)):
        raise InputError("-D, -I, --instance, --std and --flag are for .cu and .ptx files")

    def plan_of(file: Path) -> "Plan":
        return compile_stripped(file, arch, no_lock) if is_spec(file) else read_plan(file)

    def kernels_of(file: Path) -> "Kernels":
        if is_kernel_file(file):
            return FileKernels(read_kernels(file, arch, options), any_name=bool(diff))
        from kimectl.sass.plans import PlanKernels

        return PlanKernels(_only(plan_of(file), arch), file.parent, parse_sizes(sizes or ()), warn)

    if graph:
        from kimectl.cli.inspect_graph import show_graph

        stored = None if is_spec(path) else _only(read_plan(path), arch)
        show_graph(path, stored, arch, as_json=as_json, passes=passes, output=output)
    elif views:
        ((view, name),) = views
        old, *new = (kernels_of(file).pick(name) for file in paths)
        if new:
            inspect_code.show_difference(old, new[0], view, paths)
        else:
            inspect_code.show_kernel(old, view, as_json)
    elif diff:
        inspect_code.show_differences(kernels_of(path), kernels_of(diff), paths)
    elif is_kernel_file(path):
        inspect_code.show_file(path, read_kernels(path, arch, options), as_json)
    else:
        _show_plan(path, plan_of(path), arch, as_json)


def _show_plan(path: Path, plan: "Plan", arch: str | None, as_json: bool) -> None:
    import json

    from kimectl.plan.file import stored_format
    from kimectl.plan.summary import summarise

    shown = _only(plan, arch)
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
    from kimectl.base.text import format_bytes
    from kimectl.plan.layers import any_round, group_label

    first, alone = group[0], len(group) == 1
    source = first["source"] if alone else any_round(first["source"])
    return (
        group_label(first["name"], group),
        format_shape(first["shape"]),
        first["dtype"],
        format_bytes(len(group) * first["device_bytes" if first["lossless"] else "bytes"]),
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
    from kimectl.base.text import format_bytes
    from kimectl.cli.console import print_table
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
    from kimectl.base.text import format_bytes, printable
    from kimectl.cli.console import print_table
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
    from kimectl.base.text import format_bytes
    from kimectl.cli.console import print_table
    from kimectl.plan.summary import predict_memory

    rows = []
    for program in plan.programs:
        memory = predict_memory(plan, program)
        parts = memory.weights, memory.plans, memory.scratch, *([memory.state] if plan.state else [])
        rows.append((program.arch, *map(format_bytes, (*parts, sum(parts)))))
    columns = "arch", ">weights", ">plans", ">scratch", *([">state"] if plan.state else []), ">total"
    print_table("Device memory, with every bucket built", columns, rows)
