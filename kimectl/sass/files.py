"""The kernels of a .cu, .ptx or cubin file, in one form."""

import os
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path

from kimectl.base.errors import InputError
from kimectl.base.files import read_file
from kimectl.base.targets import DEFAULT_TARGET, Target
from kimectl.nvrtc.architectures import ARCHITECTURES, parse_architecture
from kimectl.nvrtc.build import compile_source
from kimectl.nvrtc.limits import RESERVED_SHARED_BYTES
from kimectl.nvrtc.model import Binary, Function, Job, Options, read_source
from kimectl.nvrtc.resources import read_functions
from kimectl.runtime.core.device import present_target
from kimectl.sass.cubin import Entry, is_linked, read_entries
from kimectl.sass.listing import read_sass, spill_bytes

SOURCES = (".cu", ".cuh", ".ptx")
_LARGEST_CUBIN = 256 << 20


@dataclass(frozen=True)
class KernelCode:
    """One kernel for one architecture. A file's has the same name whichever kind of file that is."""

    function: Function
    arch: str
    sha256: str  # in a file, of its own code alone, which an edit to a neighbour does not change
    cubin: bytes = field(repr=False)
    ptx: str = field(default="", repr=False)
    job: Job | None = field(default=None, repr=False)  # a cubin has none

    @property
    def target(self) -> Target | None:
        """A cubin may be for a GPU that kimectl does not know."""
        return self.job.target if self.job else ARCHITECTURES.get(self.arch)


def is_source(path: Path) -> bool:
    return path.suffix.lower() in SOURCES and not os.path.isdir(path)


def is_kernel_file(path: Path) -> bool:
    return path.suffix.lower() in (*SOURCES, ".cubin") and not os.path.isdir(path)


def read_kernels(path: Path, arch: str | None, options: Options) -> tuple[KernelCode, ...]:
    """A source is compiled as `kimectl compile` does it. `arch` may list several, with commas."""
    targets = list(dict.fromkeys(map(parse_architecture, arch.split(",") if arch else ())))
    if is_source(path):
        source = read_source(path)
        return tuple(
            each
            for target in targets or [present_target()]
            for each in _from_job(Job(source, target, options))
        )
    kernels = _from_cubin(read_file(path, _LARGEST_CUBIN, "a cubin"), str(path))
    for target in targets:
        if target.name != kernels[0].arch:
            raise InputError(f"{path} has no code for {target.name}, only for {kernels[0].arch}")
    return kernels


@dataclass(frozen=True)
class FileKernels:
    """With `any_name`, a file's only kernel answers to every name."""

    kernels: Sequence[KernelCode]
    any_name: bool = False

    def labelled(self) -> dict[str, KernelCode]:
        return {each.function.name: each for each in self.kernels if each.arch == self.kernels[0].arch}

    def pick(self, name: str) -> KernelCode:
        """By its name or its symbol. A template's only instance needs no arguments."""
        kernels = self.labelled()
        instances = [each for label, each in kernels.items() if label.startswith(f"{name}<")]
        if len(instances) == 1 or (self.any_name and len(kernels) == 1):
            return next(iter(instances or kernels.values()))
        if instances:
            names = "; ".join(each.function.name for each in instances[:12])
            raise InputError(f"the template '{name}' has {len(instances)} instances, so name one: {names}")
        functions = tuple(each.function for each in kernels.values())
        return kernels[Binary(b"", "", "", functions).function(name).name]


def _names(entries: Sequence[Entry]) -> list[str]:
    declarations = "".join(f".entry {entry.symbol}() {{}}\n" for entry in entries)
    named = {each.symbol: each.name for each in read_functions(declarations, "", DEFAULT_TARGET, {})}
    return [named.get(entry.symbol, entry.symbol) for entry in entries]


def _from_job(job: Job) -> list[KernelCode]:
    binary = compile_source(job)
    entries = {entry.symbol: entry for entry in read_entries(binary.cubin, job.source.name)}
    ordered = [entries[function.symbol] for function in binary.functions]
    return [
        KernelCode(
            replace(function, name=name),
            job.target.name,
            entry.sha256,
            binary.cubin,
            binary.ptx,
            job,
        )
        for function, entry, name in zip(binary.functions, ordered, _names(ordered), strict=True)
    ]


def _from_cubin(cubin: bytes, origin: str) -> tuple[KernelCode, ...]:
    # The compiler lays kernels out last first.
    if not (entries := read_entries(cubin, origin)[::-1]):
        raise InputError(f"{origin} has no kernel")
    sass = read_sass(cubin, origin)
    if lost := [entry.symbol for entry in entries if entry.symbol not in sass.functions]:
        raise InputError(f"{origin} is a damaged cubin: it has no instructions for {lost[0]}")
    # From sm_90 on, a linked kernel's section starts with the driver's own part of shared memory.
    reserved = RESERVED_SHARED_BYTES if int(sass.arch[3:].rstrip("af")) >= 90 and is_linked(cubin) else 0
    kernels = []
    for entry, name in zip(entries, _names(entries), strict=True):
        function = Function(
            name=name,
            symbol=entry.symbol,
            registers=entry.registers,
            spill_bytes=spill_bytes(sass.reached_from(entry.symbol)),
            stack_bytes=entry.stack_bytes,
            shared_bytes=max(entry.shared_section_bytes - reserved, 0),
            parameter_bytes=entry.parameter_bytes,
            max_threads=entry.max_threads,
        )
        kernels.append(KernelCode(function, sass.arch, entry.sha256, cubin))
    return tuple(kernels)
