"""`kimectl compile` for a .cu or .ptx file."""

import json
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

from kimectl.base.errors import CheckError, CompileError, InputError
from kimectl.base.files import write_file
from kimectl.base.targets import Target
from kimectl.cli.console import print_table, warn
from kimectl.cli.outputs import CUBIN, PTX, check_output
from kimectl.nvrtc.architectures import parse_architecture
from kimectl.nvrtc.build import compile_many
from kimectl.nvrtc.diagnostics import warnings
from kimectl.nvrtc.limits import occupancy
from kimectl.nvrtc.model import Binary, Function, Job, Options, Skipped, read_source

_DEFAULT_THREADS = 256
_MOST_NAMES = 20


@dataclass(frozen=True)
class Reporting:
    """`threads` and `dynamic_shared_bytes` describe the launch that occupancy is worked out for."""

    threads: int | None
    dynamic_shared_bytes: int
    fail_on_spill: bool
    as_json: bool


def _outputs(file: Path, output: Path | None, architectures: list[str]) -> dict[Target, Path]:
    output = output or Path(f"{file.stem}.cubin")
    if output.suffix.lower() not in (".cubin", ".ptx"):
        raise InputError(f"cannot write {output}: a kernel compiles to a .cubin or a .ptx file")
    targets = list(dict.fromkeys(map(parse_architecture, architectures)))
    if not targets:
        from kimectl.runtime.core.device import present_target

        targets = [present_target()]
    if len(targets) == 1:
        return {targets[0]: output}
    return {target: output.with_suffix(f".{target.name}{output.suffix}") for target in targets}


def _describe(function: Function, target: Target, reporting: Reporting) -> dict[str, Any]:
    threads = reporting.threads or function.max_threads or _DEFAULT_THREADS
    fit = occupancy(
        target, function.registers, threads, function.shared_bytes + reporting.dynamic_shared_bytes
    )
    if function.max_threads and threads > function.max_threads:
        warn(
            f"{function.name} is bound to {function.max_threads} threads, so it cannot launch with {threads}"
        )
    return asdict(function) | {"arch": target.name, "occupancy": {"threads": threads} | asdict(fit)}


def _print_kernels(file: Path, kernels: list[dict[str, Any]]) -> None:
    columns = (
        "kernel",
        "arch",
        ">registers",
        ">spill B",
        ">stack B",
        ">shared B",
        ">threads",
        ">occupancy",
        "limit",
    )
    fields = ("name", "arch", "registers", "spill_bytes", "stack_bytes", "shared_bytes")
    rows = []
    for kernel in kernels:
        fit = kernel["occupancy"]
        rows.append(
            [*(kernel[field] for field in fields), fit["threads"], f"{fit['fraction']:.0%}", fit["limit"]]
        )
    print_table(str(file), columns, rows)


def _print_skipped(skipped: Skipped) -> None:
    code = list(skipped.host_code[:_MOST_NAMES])
    if len(skipped.host_code) > _MOST_NAMES:
        code.append(f"{len(skipped.host_code) - _MOST_NAMES} more")
    if skipped.in_headers:
        code.append(f"{skipped.in_headers} in headers")
    if skipped.headers:
        print(f"skipped host headers: {', '.join(skipped.headers)}")
    if code:
        print(f"skipped host code: {', '.join(code)}")
    if skipped.templates:
        print(
            "not instantiated; name each with --instance and its arguments:", *skipped.templates, sep="\n  "
        )


def _compile(file: Path, targets: list[Target], options: Options) -> dict[Target, Binary]:
    source, binaries = read_source(file), {}
    for target, result in zip(
        targets, compile_many(Job(source, target, options) for target in targets), strict=True
    ):
        if isinstance(result, CompileError):
            raise CompileError(f"for {target.name}, {result}") if len(targets) > 1 else result
        binaries[target] = result
    for warning in warnings("\n".join(binary.log for binary in binaries.values())):
        warn(warning)
    return binaries


def compile_kernel(
    file: Path, output: Path | None, architectures: list[str], options: Options, reporting: Reporting
) -> None:
    outputs = _outputs(file, output, architectures)
    for path in outputs.values():
        check_output(path, [file], PTX if path.suffix.lower() == ".ptx" else CUBIN)
    binaries = _compile(file, list(outputs), options)
    kernels = [
        _describe(function, target, reporting)
        for target in binaries
        for function in binaries[target].functions
    ]
    spilling = [f"{kernel['name']} ({kernel['arch']})" for kernel in kernels if kernel["spill_bytes"]]
    failed = reporting.fail_on_spill and spilling
    written = {} if failed else outputs
    for target, path in written.items():
        write_file(path, binaries[target].ptx if path.suffix.lower() == ".ptx" else binaries[target].cubin)
    if reporting.as_json:
        files = {target.name: str(path) for target, path in written.items()}
        skipped = {target.name: asdict(binary.skipped) for target, binary in binaries.items()}
        print(
            json.dumps(
                {"source": str(file), "outputs": files, "kernels": kernels, "skipped": skipped}, indent=2
            )
        )
    else:
        _print_kernels(file, kernels)
        for each in dict.fromkeys(binary.skipped for binary in binaries.values()):
            _print_skipped(each)
        for path in written.values():
            print(f"wrote {path}")
    if failed:
        raise CheckError(f"registers spill in {', '.join(spilling)}, so nothing was written")
