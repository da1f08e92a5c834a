"""Kernels that a spec declares under `kernels:`."""

import hashlib
import itertools
import os
import re
from collections.abc import Iterator
from dataclasses import dataclass, replace

from kimectl.base.dtypes import DType
from kimectl.base.errors import InputError
from kimectl.base.sizes import (
    Shape,
    Size,
    canonical,
    combine,
    divisor,
    evaluate,
    fixed,
    format_dims,
    format_shape,
    names_in,
    product,
    resolve,
    substitute,
)
from kimectl.base.targets import Target
from kimectl.families.task import Dims, Family, KernelJob, Settings, Task
from kimectl.ir.node import Node
from kimectl.nvrtc.flags import check_ptx_options
from kimectl.nvrtc.model import Job, Options, Source, read_source
from kimectl.nvrtc.pointers import CUDA_TYPES, Given
from kimectl.plan.launch import Argument, Integer, Launch, MapArgument, Pointer, Real
from kimectl.plan.maps import MAP_ALIGNMENT, check_box
from kimectl.spec.model import KernelMap, UserKernel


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
            list(_arguments(task, kernel, each))  # which checks its tensor maps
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


@dataclass(frozen=True)
class _Tensor:
    buffer: str
    shape: Shape
    dtype: DType
    is_written: bool


def _tensors(task: Task, kernel: UserKernel) -> dict[str, _Tensor]:
    """By the kernel's names for them. An input that is updated in place is its output's buffer."""
    given = zip(kernel.inputs, task.value.args, strict=False)
    found = {name: _Tensor(each.name, each.shape, each.dtype, is_written=False) for name, each in given}
    scratch = {each.name: each for each in kernel.scratch}
    for part in task.parts:
        assert part.value.call
        result = part.value.call.result
        form = scratch.get(result.name, result)
        found[result.name] = _Tensor(part.name, form.shape, form.dtype, is_written=True)
        if result.overwrites is not None and not result.is_scratch:
            found[kernel.inputs[result.overwrites]] = found[result.name]
    return found


def _map(name: str, over: _Tensor, declared: KernelMap, settings: Settings) -> MapArgument:
    """Its extents follow the call's sizes, so loads past the last row give zeros, and stores are dropped."""
    own, shape = (
        [substitute(side, settings) for side in each] for each in (over.shape, declared.shape or over.shape)
    )
    subject = f"the tensor map at {declared.place}, over '{name}' as {over.dtype} {format_shape(shape)},"
    if canonical(product(shape)) != canonical(product(own)):
        raise InputError(f"{subject} has another size than that tensor's {format_shape(own)}")
    swizzle, *box = (substitute(side, settings) for side in (declared.swizzle, *declared.box))
    if any(map(names_in, (swizzle, *box))):
        raise InputError(f"{subject} cannot have a bucketed dim in its box or swizzle")
    check_box(subject, len(shape), over.dtype.bytes, resolve(box, {}), fixed(swizzle))
    # The driver refuses an empty axis, and a grid of fixed size is launched even on no rows.
    extents = [combine("max", side, 1) for side in reversed(shape)]
    strides = [product((*extents[:axis], over.dtype.bytes)) for axis in range(1, len(shape))]
    if divisor(*strides) % MAP_ALIGNMENT:
        raise InputError(f"{subject} needs rows that are a multiple of {MAP_ALIGNMENT} bytes at every size")
    return MapArgument(
        over.buffer, over.dtype.bytes, tuple(extents), tuple(strides), tuple(box[::-1]), fixed(swizzle)
    )


def _arguments(task: Task, kernel: UserKernel, settings: Settings) -> Iterator[tuple[Argument, Given | None]]:
    tensors = _tensors(task, kernel)
    for declared in kernel.arguments:
        if not (name := declared.tensor):
            if isinstance(declared.value, float):
                yield Real(declared.value, declared.ctype), Given()
            else:
                value = substitute(declared.value, settings)
                yield Integer(value, declared.ctype), None if value == 0 else Given()
        elif declared.map:
            yield _map(name, tensors[name], declared.map, settings), None
        else:
            own = tensors[name]
            yield Pointer(own.buffer), Given(name, None if declared.raw else own.dtype, own.is_written)


def compile_job(
    kernel: UserKernel, call: Node, settings: Settings, source: Source, target: Target
) -> tuple[str, str, Job]:
    """For one call of a kernel and one candidate: its name in a plan, its function, and what compiles it."""
    assert call.call
    dtypes = {name: each.dtype for name, each in zip(kernel.inputs, call.args, strict=False)}
    dtypes |= {each.name: each.dtype for each in call.call.results}
    dtypes |= {each.name: each.dtype for each in kernel.scratch}
    types = {name: CUDA_TYPES[dtypes[of] if isinstance(of, str) else of] for name, of in kernel.types.items()}
    # A name such as the T of `norm<T>` is no macro, or it would also rewrite `template <class T>`.
    base, *rest = re.split(r"(?=[<(])", kernel.function, maxsplit=1)
    words = re.split(r"(\w+)", "".join(rest))
    function = base + "".join(types.get(word, word) for word in words)
    numbers = tuple((name, str(value)) for name, value in {**kernel.defines, **settings}.items())
    texts = (
        *((name, text) for name, text in types.items() if name not in words),
        *kernel.options.defines.items(),
    )
    declared, registers = kernel.options, kernel.options.max_registers
    try:
        options = Options(
            defines=texts,
            include_dirs=declared.include_dirs,
            flags=declared.flags,
            max_registers=None if registers is None else evaluate(registers, settings),
            **declared.plain,
        )
        if source.is_ptx:
            check_ptx_options(Job(source, target, options))
    except InputError as error:
        raise InputError(f"{declared.place}: {error}") from None
    # Folders differ from one machine to the next, and a name must not.
    portable = replace(options, include_dirs=())
    chosen = () if portable == Options() else (portable,)
    digest = hashlib.sha256(repr((source.text, function, numbers, *chosen)).encode()).hexdigest()
    if not source.is_ptx:  # which has no macros, so there the numbers serve only the launch
        # A template's instance exists only if the compiler is asked for it by name.
        instances = (function,) if function.endswith(">") else ()
        options = replace(options, defines=numbers + texts, instances=instances)
    return f"{kernel.name}_{digest[:10]}", function, Job(source, target, options)


def _kernel(task: Task, settings: Settings, target: Target) -> KernelJob:
    kernel = task.kernel
    assert kernel

    def sizes(triple: tuple[Size, Size, Size]) -> tuple[Size, Size, Size]:
        x, y, z = (substitute(size, settings) for size in triple)
        return x, y, z

    try:
        source = read_source(kernel.source)
    except InputError as error:
        raise InputError(f"{kernel.place}: {error}") from None
    if missing := [folder for folder in kernel.options.include_dirs if not os.path.isdir(folder)]:
        raise InputError(f"{kernel.options.place}: include_dirs: there is no folder {missing[0]}")
    name, function, job = compile_job(kernel, task.value, settings, source, target)
    arguments, given = zip(*_arguments(task, kernel, settings), strict=True)
    shared = substitute(kernel.shared_bytes, settings)
    launch = Launch(name, sizes(kernel.grid), sizes(kernel.block), arguments, shared, sizes(kernel.cluster))
    return KernelJob(job, function, launch, given)


USER = Family("user", _candidates, _kernel)
