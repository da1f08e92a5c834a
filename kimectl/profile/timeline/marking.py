"""Compiling a plan's kernels again, with their markers on."""

import re
import struct
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from enum import IntEnum
from pathlib import Path

from kimectl.base.errors import CompileError, InputError
from kimectl.base.targets import TARGETS
from kimectl.nvrtc.build import compile_many
from kimectl.nvrtc.limits import occupancy
from kimectl.nvrtc.model import Binary, Job
from kimectl.plan.model import Kernel, Plan, Program
from kimectl.sass.cubin import code_hashes
from kimectl.sass.plans import PlanKernels

_ENTRY = re.compile(r'^(extern "C" __global__ void __launch_bounds__\(THREADS, \d+\) \w+\(.*)\) \{$', re.M)
_MARKER = re.compile(r"// kimectl marker((?: -?\d+){8})")
_ADDED_PARAMETERS = (8, 4, 4, 4)
_ADVICE = (
    "a kernel with markers needs TIMELINE_PARAMETER after its last parameter and TIMELINE_START() as its "
    "first statement, and a function with markers must be inlined into it"
)


class Kind(IntEnum):
    ROLE = 0
    PHASE = 1
    SPAN = 2
    RESUME = 3


@dataclass(frozen=True)
class Marker:
    kind: Kind
    name: str


@dataclass(frozen=True)
class Marked:
    kernel: Kernel  # under a name of its own, since a fold may launch the plain one
    markers: Mapping[int, Marker]
    serialised: bool  # the markers made the compiler serialise wgmma

    def harm(self, plain: Kernel, arch: str, threads: int, share: int) -> str:
        """How it falls short of the plain kernel, other than by its markers' own instructions.

        A multiprocessor gets `share` of its blocks, and needs room for one more if launches are to overlap.
        """
        before, after = (
            occupancy(TARGETS[arch], each.registers, threads, each.shared_bytes).blocks
            for each in (plain, self.kernel)
        )
        spilt = self.kernel.spill_bytes - plain.spill_bytes
        harms = {
            f"spills {spilt} more bytes": spilt > 0,
            f"fits {after} blocks on a multiprocessor, not {before}": after < min(before, share + 1),
            "has its wgmma serialised": self.serialised,
        }
        return " and ".join(harm for harm, suffered in harms.items() if suffered)


def read_markers(ptx: str) -> dict[int, Marker]:
    markers: dict[int, Marker] = {}
    for found in _MARKER.findall(ptx):
        number, kind, *words = map(int, found.split())
        name = struct.pack("<6Q", *(word % 2**64 for word in words)).rstrip(b"\0").decode(errors="replace")
        if (known := markers.setdefault(number, marker := Marker(Kind(kind), name))) != marker:
            raise InputError(f"the timeline markers '{known.name}' and '{name}' have one hash; rename either")
    return markers


def with_markers(job: Job) -> Job:
    """A generated source gets its start here: its text names its kernel, and so must not change for this."""
    source, options = job.source, job.options
    if not source.from_user:
        entry = r'#include "kimectl/timeline.cuh"\n\1 TIMELINE_PARAMETER) { TIMELINE_START();'
        source = replace(source, text=_ENTRY.sub(entry, source.text))
    return Job(source, job.target, replace(options, defines=(*options.defines, ("KIMECTL_TIMELINE", "1"))))


def mark_kernels(plan: Plan, program: Program, names: Sequence[str], folder: Path) -> dict[str, Marked | str]:
    """Text says why a kernel cannot record. Users' headers are looked for from `folder`, as a spec's are."""
    kernels = {kernel.name: kernel for kernel in program.kernels if kernel.name in names}
    codes = PlanKernels(replace(plan, programs=(program,)), folder, {}, lambda _: None)
    found: dict[str, Marked | str] = {}
    jobs: dict[str, Job] = {}
    for name, kernel in kernels.items():
        code = None if kernel.is_library else codes.pick(name)
        if not code or not code.job:
            found[name] = "its code is the library's"
        elif code.job.source.is_ptx:
            found[name] = "it is PTX"
        else:
            jobs[name] = code.job
    binaries = compile_many(each for job in jobs.values() for each in (job, with_markers(job)))
    for (name, job), plain, marked in zip(jobs.items(), binaries[::2], binaries[1::2], strict=True):
        wanted = code_hashes(kernels[name].cubin, name)
        if isinstance(plain, Binary) and code_hashes(plain.cubin, name) == wanted:
            found[name] = _marked(kernels[name], plain, marked)
        elif job.source.from_user:
            cause = "does not compile" if isinstance(plain, CompileError) else "compiles to other code"
            found[name] = f"{job.source.name} {cause} with the headers in {job.source.folder}"
        else:
            raise InputError(
                f"{plan.name}: the timeline needs its kernels compiled again, but {name} no longer gives the "
                "plan's code, as after a change of kimectl or NVRTC; profile its spec, or compile it again"
            )
    return found


def _marked(kernel: Kernel, plain: Binary, marked: Binary | CompileError) -> Marked | str:
    before = plain.function(kernel.function)
    if isinstance(marked, CompileError):
        advice = f"\n{_ADVICE}" if re.search(r"kimectl_(waited|place|records)", str(marked)) else ""
        raise CompileError(f"{before.name} does not compile with its markers on: {marked}{advice}")
    # The new parameters change a mangled symbol, and an overload's name.
    wanted = (*before.parameter_bytes, *_ADDED_PARAMETERS)
    functions = [
        each
        for each in marked.functions
        if each.name.partition("(")[0] == before.name.partition("(")[0] and each.parameter_bytes == wanted
    ]
    if not functions:
        return "it has no TIMELINE_PARAMETER"
    if len(functions) > 1:
        return "its overloads cannot be told apart once they have TIMELINE_PARAMETER"
    if ".reg .u64 kimectl_records" not in marked.ptx:
        return "it has no TIMELINE_START()"
    (after,) = functions
    kernel = Kernel(
        f"{kernel.name} with markers",
        after.symbol,
        after.registers,
        after.spill_bytes,
        after.stack_bytes,
        kernel.shared_bytes,
        marked.cubin,
        source="",
        ptx="",
    )
    return Marked(kernel, read_markers(marked.ptx), marked.serialises_wgmma and not plain.serialises_wgmma)
