"""What makes NEW worse than BASE, as far as code that has not run can show it."""

import math
from collections.abc import Iterator, Mapping, Sequence
from difflib import SequenceMatcher

from kimectl.base.sizes import MULTIPROCESSORS, resolve
from kimectl.base.targets import TARGETS, Target
from kimectl.gate.verdicts import Footprint, some
from kimectl.nvrtc.limits import occupancy
from kimectl.nvrtc.model import Function
from kimectl.plan.model import Kernel, Step

# A bucket's steps, each with its kernel.
Code = Sequence[tuple[Step, Kernel]]

_TOTALS = {"launches": "launches", "arena_bytes": "bytes of arena", "scratch_bytes": "bytes of scratch"}
_LOCAL_MEMORY = {"spill_bytes": "spills {} bytes", "stack_bytes": "has {} bytes of stack"}


def grown_totals(base: Footprint, new: Footprint) -> list[str]:
    values = ((words, getattr(base, measure), getattr(new, measure)) for measure, words in _TOTALS.items())
    return [f"{now} {words}, up from {was}" for words, was, now in values if now > was]


def lost_tuning(before: Code, after: Code) -> list[str]:
    """A lock was deleted, or its entries no longer apply."""
    was, now = (sum(step.tuned for step, _ in code) for code in (before, after))
    untuned = {step.line for step, _ in before if not step.tuned}
    lost = dict.fromkeys(
        f"line {step.line}" for step, _ in after if not step.tuned and step.line not in untuned
    )
    return [f"no longer tuned: {some(list(lost), ', ')}"] if lost and now < was else []


def line_faults(before: Code, after: Code, arch: str, dims: Mapping[str, int]) -> list[str]:
    """Line by line, so that a cure in one line does not hide a fault in another."""
    target = TARGETS.get(arch)
    sizes = {**dims, MULTIPROCESSORS: target.multiprocessors if target else 1}
    hashes = {kernel.name: kernel.sha256 for kernel in {kernel.name: kernel for _, kernel in after}.values()}
    known = {kernel.sha256 for kernel in {kernel.name: kernel for _, kernel in before}.values()}
    by_line: dict[str, list[tuple[Step, Kernel]]] = {}
    for step, kernel in before:
        by_line.setdefault(step.line, []).append((step, kernel))
    faults, old_names = [], _old_names([*by_line], [*dict.fromkeys(step.line for step, _ in after)])
    for step, kernel in after:
        earlier, found = by_line.get(step.line, []), list[str]()
        if hashes[kernel.name] not in known:
            found += _more_local_memory([old for _, old in earlier], kernel)
        earlier = by_line[old_names[step.line]] if step.line in old_names else earlier
        # Another choice trades registers and shared memory for speed on purpose.
        if alike := [(old_step, old) for old_step, old in earlier if old_step.choice == step.choice]:
            threads = math.prod(resolve(step.launch.block, sizes))
            losses = [
                [
                    *_less_occupancy(
                        old, kernel, target, (math.prod(resolve(old_step.launch.block, sizes)), threads)
                    )
                ]
                for old_step, old in alike
            ]
            found += losses[-1] if all(losses) else []
        faults += [f"line {step.line} {fault}" for fault in found]
    return list(dict.fromkeys(faults))


def _old_names(before: Sequence[str], after: Sequence[str]) -> dict[str, str]:
    """A line that only NEW has is taken for a line that only BASE has, if that stood in its place."""
    names: dict[str, str] = {}
    for _, start, stop, new_start, new_stop in SequenceMatcher(None, before, after, False).get_opcodes():
        if stop - start == new_stop - new_start:
            names.update(zip(after[new_start:new_stop], before[start:stop], strict=True))
    kept = set(before) & set(after)
    return {new: old for new, old in names.items() if kept.isdisjoint((new, old))}


def kernel_faults(old: Function, new: Function, target: Target | None, threads: tuple[int, int]) -> list[str]:
    """`threads` has each side's block size."""
    return [*_more_local_memory([old], new), *_less_occupancy(old, new, target, threads)]


def _more_local_memory(earlier: Sequence[Kernel | Function], new: Kernel | Function) -> Iterator[str]:
    for measure, words in _LOCAL_MEMORY.items():
        if (now := getattr(new, measure)) > (
            was := max((getattr(old, measure) for old in earlier), default=0)
        ):
            yield f"{words.format(now)}, up from {was}"


def _less_occupancy(
    old: Kernel | Function, new: Kernel | Function, target: Target | None, threads: tuple[int, int]
) -> Iterator[str]:
    """More registers or shared memory cost nothing until fewer warps fit a multiprocessor."""
    if new.registers <= old.registers and new.shared_bytes <= old.shared_bytes:
        return
    if not target:
        yield "takes more registers or shared memory, on a GPU whose limits kimectl does not know"
        return
    was, now = (
        occupancy(target, each.registers, count, each.shared_bytes)
        for each, count in zip((old, new), threads, strict=True)
    )
    if now.warps < was.warps and now.limit in ("registers", "shared memory"):
        yield f"has an occupancy of {now.fraction:.0%}, down from {was.fraction:.0%}, for its {now.limit}"
