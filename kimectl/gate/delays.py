"""Slowdowns inside a kernel, of a chosen size. The launches, their work and their results stay the same."""

import re
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace

from kimectl.base.errors import InputError
from kimectl.base.targets import TARGETS
from kimectl.nvrtc.build import compile_source
from kimectl.nvrtc.model import Job, Source
from kimectl.plan.model import Kernel, Plan, Program

_SPIN = """{{
.reg .b32 spin_start, spin_now;
.reg .pred spin_more;
mov.u32 spin_start, %clock;
SPIN_AGAIN:
mov.u32 spin_now, %clock;
sub.u32 spin_now, spin_now, spin_start;
setp.lt.u32 spin_more, spin_now, {cycles};
@spin_more bra SPIN_AGAIN;
}}"""
_WAIT = re.compile(r"griddepcontrol\.wait;")
_ENTRY = re.compile(r"^[^/\n]*\.entry\b[^{;]*\{", re.MULTILINE)

_FIRST_CYCLES, _CYCLES_A_MICROSECOND = 100, 1700
_STEPS = 5
_MOST_GROWTH = 3.0

# From a delay for each case, in cycles, to its microseconds without the delay and with it.
Probe = Callable[[Sequence[int]], Sequence[tuple[float, float]]]


def spinning(ptx: str, cycles: int) -> str:
    """A kernel that overlaps the one before it spins after its wait, since the overlap hides the rest."""
    place = _WAIT if _WAIT.search(ptx) else _ENTRY
    return place.sub(lambda found: f"{found[0]}\n{_SPIN.format(cycles=cycles)}", ptx)


def delayed(plan: Plan, dims: Mapping[str, int], cycles: int) -> Plan:
    """Each kernel of that bucket spins for so many cycles."""

    def slow(kernel: Kernel, arch: str) -> Kernel:
        source = Source(spinning(kernel.ptx, cycles), f"{kernel.name}.ptx")
        binary = compile_source(Job(source, TARGETS[arch]))
        return replace(kernel, cubin=binary.cubin, ptx=binary.ptx)

    def slow_bucket(program: Program) -> Program:
        used = {step.launch.kernel for each in program.buckets if each.dims == dims for step in each.steps}
        if used and all(each.is_library for each in program.kernels if each.name in used):
            raise InputError(f"{plan.name} only calls cuBLASLt, whose kernels cannot be slowed")
        kernels = (
            slow(each, program.arch) if each.name in used and not each.is_library else each
            for each in program.kernels
        )
        return replace(program, kernels=tuple(kernels))

    return replace(plan, programs=tuple(map(slow_bucket, plan.programs)))


def fit_delays(probe: Probe, cases: int, slowdown: float) -> list[int]:
    """By trial, since loads in flight hide part of a delay, and each wave of blocks repeats it."""
    delays, seen = [_FIRST_CYCLES] * cases, [{0: 0.0} for _ in range(cases)]
    for step in range(_STEPS + 1):
        for index, (plain, slowed) in enumerate(probe(delays)):
            if step:
                seen[index][delays[index]] = slowed / plain - 1
            cycles = _next_delay(seen[index], slowdown) if step else slowdown * plain * _CYCLES_A_MICROSECOND
            delays[index] = max(1, round(cycles))
    return delays


def _next_delay(seen: Mapping[int, float], wanted: float) -> float:
    """`seen` has the slowdown of each delay so far."""
    high = min((cycles for cycles, slowdown in seen.items() if slowdown >= wanted), default=None)
    if high is None:
        return max(seen) * wanted / max(seen[max(seen)], wanted / _MOST_GROWTH)
    low = max(cycles for cycles in seen if cycles < high)
    return low + (high - low) * (wanted - seen[low]) / (seen[high] - seen[low])
