"""Kernels that a spec declares under `kernels:`."""

import hashlib
import itertools

from kimectl.base.errors import InputError
from kimectl.base.sizes import Size, evaluate, format_dims, format_shape, resolve, substitute
from kimectl.base.targets import Target
from kimectl.families.task import Dims, Family, KernelJob, Settings, Task
from kimectl.nvrtc.model import Job, Options, read_source
from kimectl.plan.launch import Argument, Integer, Launch, Pointer, Real
from kimectl.spec.model import KernelArgument, UserKernel


def _candidates(task: Task, dims: Dims, target: Target) -> list[tuple[float, Settings]]:
    """Every allowed combination. Nothing is known of their speed, so they keep the spec's order."""
    if not (kernel := task.kernel):
        return []
    combinations = [
        dict(zip(kernel.tune, values, strict=True)) for values in itertools.product(*kernel.tune.values())
    ]
    try:
        if task.invariant:
            # Another configuration may add in another order, so the one choice must not depend on the bucket.
            combinations = [each for each in combinations if _meets(kernel, each)][:1]
        allowed = [each for each in combinations if _meets(kernel, {**dims, **each})]
        if not allowed:
            kept = task.invariant and combinations and combinations[0]
            reason = f", since batch_invariant keeps {format_dims(kept)} for every bucket" if kept else ""
            raise InputError(f"nothing meets the constraints{reason}")
        for each in allowed:
            _check_integers(kernel, {**dims, **each})
            _check_grid(kernel, dims, each)
    except InputError as error:
        raise InputError(f"{kernel.place}: '{kernel.name}' at {format_dims(dims)}: {error}") from None
    return list(enumerate(allowed))


def _meets(kernel: UserKernel, values: Dims) -> bool:
    """Whether these values make no constraint false. One that needs other values too is left open."""
    return all(substitute(rule, values) != 0 for rule in kernel.constraints)


def _check_integers(kernel: UserKernel, values: Dims) -> None:
    """Otherwise the plan would compile, and fail only when its largest bucket is first run."""
    for number, argument in enumerate(kernel.arguments, 1):
        if argument.ctype.startswith(("i", "u")) and not isinstance(argument.value, float):
            value, span = evaluate(argument.value, values), 1 << int(argument.ctype[1:])
            low = -span // 2 if argument.ctype.startswith("i") else 0
            if not low <= value < low + span:
                raise InputError(f"argument {number} is {value}, which does not fit {argument.ctype}")


def _check_grid(kernel: UserKernel, dims: Dims, settings: Settings) -> None:
    """Tuning runs only at the buckets' own sizes, so a grid that rounds down would fail first in use."""
    smaller = {name: max(size - 1, 1) for name, size in dims.items()}
    for sizes in (dims, smaller, dict.fromkeys(dims, 1)):
        values = {**sizes, **settings}
        grid, cluster = resolve(kernel.grid, values), resolve(kernel.cluster, values)
        where = f"with {format_dims(values)} its grid is {format_shape(grid)}"
        if min(grid) < 1:
            raise InputError(f"{where}, which runs nothing; round it up with cdiv")
        if any(side % max(part, 1) for side, part in zip(grid, cluster, strict=True)):
            raise InputError(f"{where}, which clusters of {format_shape(cluster)} do not divide; round it up")


def _kernel(task: Task, settings: Settings, target: Target) -> KernelJob:
    kernel = task.kernel
    assert kernel
    buffers = dict(zip(kernel.inputs, (argument.name for argument in task.value.args), strict=True))
    buffers["out"] = task.name

    def sizes(triple: tuple[Size, Size, Size]) -> tuple[Size, Size, Size]:
        x, y, z = (substitute(size, settings) for size in triple)
        return x, y, z

    def argument(declared: KernelArgument) -> Argument:
        if declared.tensor:
            return Pointer(buffers[declared.tensor])
        if isinstance(declared.value, float):
            return Real(declared.value, declared.ctype)
        return Integer(substitute(declared.value, settings), declared.ctype)

    defines = tuple((name, str(value)) for name, value in {**kernel.defines, **settings}.items())
    try:
        source = read_source(kernel.source)
    except InputError as error:
        raise InputError(f"{kernel.place}: {error}") from None
    # A template's instance exists only if the compiler is asked for it by name.
    instances = (kernel.function,) if kernel.function.endswith(">") else ()
    # PTX has no macros, so there the names serve only the launch.
    job = Job(source, target, Options() if source.is_ptx else Options(defines=defines, instances=instances))
    digest = hashlib.sha256(repr((source.text, kernel.function, defines)).encode()).hexdigest()
    launch = Launch(
        f"{kernel.name}_{digest[:10]}",
        sizes(kernel.grid),
        sizes(kernel.block),
        tuple(map(argument, kernel.arguments)),
        substitute(kernel.shared_bytes, settings),
        sizes(kernel.cluster),
    )
    return KernelJob(job, kernel.function, launch)


USER = Family("user", _candidates, _kernel)
