"""Checking that a plan's parts refer to each other."""

from collections import Counter
from collections.abc import Iterable

from kimectl.base.errors import InputError
from kimectl.base.targets import TARGETS
from kimectl.plan.launch import LIBRARY
from kimectl.plan.model import Plan


def check_plan(plan: Plan) -> None:
    weights = _unique("weights", (weight.name for weight in plan.weights))
    for weight in plan.weights:
        if min(weight.shape, default=0) < 0 or (weight.transpose and len(weight.shape) != 2):
            raise InputError(f"the weight '{weight.name}' has an impossible shape")
        if fault := weight.quantization_fault:
            raise InputError(f"the weight '{weight.name}' is impossible: {fault}")
    if not _unique("programs", (program.arch for program in plan.programs)):
        raise InputError("the plan has no program")
    for program in plan.programs:
        if program.arch not in TARGETS:
            raise InputError(f"the architecture '{program.arch}' is unknown")
        kernels = _unique("kernels", (kernel.name for kernel in program.kernels))
        launches = [step.launch for bucket in program.buckets for step in bucket.steps]
        launches += [launch for slot in program.slots for launch in (slot.pack, slot.unpack)]
        launches += [fold.launch for fold in program.folds]
        if unknown := {launch.kernel for launch in launches} - kernels:
            raise InputError(f"a launch names the kernel '{min(unknown)}', which {program.arch} lacks")
        if any((launch.kernel == LIBRARY) != bool(launch.library) for launch in launches):
            raise InputError(f"a launch of {program.arch} is half a kernel's and half a library's")
        if unknown := {slot.weight for slot in program.slots} - weights:
            raise InputError(f"a slot names the weight '{min(unknown)}', which the plan lacks")
        for bucket in program.buckets:
            for tensor in plan.inputs + plan.outputs:
                if unknown := {size for size in tensor.shape if isinstance(size, str)} - bucket.dims.keys():
                    raise InputError(f"'{tensor.name}' uses the dim '{min(unknown)}', which a bucket lacks")


def _unique(what: str, names: Iterable[str]) -> set[str]:
    counts = Counter(names)
    if repeated := [name for name, count in counts.items() if count > 1]:
        raise InputError(f"two {what} are named '{repeated[0]}'")
    return set(counts)
