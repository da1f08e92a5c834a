"""Kernels that a spec declares under `kernels:`."""

import hashlib
import itertools
import re

from kimectl.compiler.model import Job, Options, read_source
from kimectl.errors import InputError
from kimectl.families.task import Dims, Family, Recipe, Settings, Task
from kimectl.plan.recipes import Argument, Integer, Launch, Pointer, Real
from kimectl.sizes import Size, evaluate, format_dims, substitute
from kimectl.spec.model import KernelArgument
from kimectl.targets import Target


def _candidates(task: Task, dims: Dims, target: Target) -> list[tuple[float, Settings]]:
    """Every allowed combination. Nothing is known of their speed, so they keep the spec's order."""
    if not (kernel := task.kernel):
        return []
    combinations = (
        dict(zip(kernel.tune, values, strict=True)) for values in itertools.product(*kernel.tune.values())
    )
    allowed = [
        each for each in combinations if all(evaluate(rule, {**dims, **each}) for rule in kernel.constraints)
    ]
    if not allowed:
        raise InputError(
            f"{kernel.place}: nothing meets the constraints of '{kernel.name}' at {format_dims(dims)}"
        )
    # Another configuration may add in another order, so an invariant spec uses one.
    return [(rank, settings) for rank, settings in enumerate(allowed[: 1 if task.invariant else None])]


def _recipe(task: Task, settings: Settings, target: Target) -> Recipe:
    kernel = task.kernel
    assert kernel
    buffers = dict(zip(kernel.inputs, (argument.name for argument in task.value.args), strict=True))
    buffers["out"] = task.output.name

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
    # A template's instance exists only if the compiler is asked for it by name.
    instances = () if re.fullmatch(r"[\w:$]+", kernel.function) else (kernel.function,)
    job = Job(read_source(kernel.source), target, Options(defines=defines, instances=instances))
    digest = hashlib.sha256(repr((job.source.text, kernel.function, defines)).encode()).hexdigest()
    launch = Launch(
        f"{kernel.name}_{digest[:10]}",
        sizes(kernel.grid),
        sizes(kernel.block),
        tuple(map(argument, kernel.arguments)),
        substitute(kernel.shared_bytes, settings),
        sizes(kernel.cluster),
    )
    return Recipe(job, kernel.function, launch)


USER = Family("user", _candidates, _recipe)
