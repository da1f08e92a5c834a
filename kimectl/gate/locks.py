"""`--locked`: whether every launch of NEW is one that was tuned, as its lock records it."""

import os
from pathlib import Path

from kimectl.base.sizes import format_dims
from kimectl.build.builder import lock_beside
from kimectl.gate.sides import SPECS
from kimectl.gate.verdicts import Check, Verdict, some
from kimectl.plan.model import Plan
from kimectl.planner.lock import read_entries


def check_lock(name: str, plan: Plan, path: Path) -> Check:
    """`path` is the spec that `plan` was compiled from, or else the plan's own file."""
    is_spec, lock = path.suffix.lower() in SPECS, lock_beside(path.absolute())
    if is_spec and not os.path.lexists(lock):
        return Check(name, {}, "lock", Verdict.UNLOCKED, f"there is no {lock.name} beside {path.name}")
    faults, launched = [], dict[tuple[str, str, str], list[str]]()
    for program in plan.programs:
        hashes = {kernel.name: kernel.sha256 for kernel in program.kernels}
        for bucket in program.buckets:
            label = format_dims(bucket.dims)
            for step in bucket.steps:
                if step.tuned:
                    launched.setdefault((program.arch, label, step.choice), []).append(
                        hashes[step.launch.kernel]
                    )
                else:
                    faults.append(f"{_place(step.line, label, program.arch)} is not tuned")
    archs = {program.arch for program in plan.programs}
    for entry in read_entries(lock) if is_spec else ():
        found = launched.get((entry.arch, entry.bucket, entry.choice), [])
        if entry.arch in archs and not any(sha256.startswith(entry.cubin) for sha256 in found):
            cause = "its code has changed since it was tuned" if found else "it no longer applies"
            faults.append(f"the entry for {_place(entry.line, entry.bucket, entry.arch)} is stale: {cause}")
    if faults:
        return Check(name, {}, "lock", Verdict.UNLOCKED, some(list(dict.fromkeys(faults))))
    return Check(name, {}, "lock", Verdict.PASS, "every launch is tuned")


def _place(line: str, bucket: str, arch: str) -> str:
    return f"line {line} at {bucket} on {arch}" if bucket else f"line {line} on {arch}"
