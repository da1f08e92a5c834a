"""Compiling recipes into a plan's kernels, and checking each launch against its kernel and target."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass

from kimectl.base.errors import InputError
from kimectl.base.sizes import MULTIPROCESSORS, evaluate, resolve
from kimectl.families.task import Dims, KernelJob
from kimectl.nvrtc.build import compile_many
from kimectl.nvrtc.launch_config import LaunchConfig, check_launch
from kimectl.nvrtc.model import Binary
from kimectl.nvrtc.pointers import check_pointers
from kimectl.nvrtc.resources import Kind, read_signature
from kimectl.plan.launch import LIBRARY, Argument, Integer, Launch, Real, argument_bytes
from kimectl.plan.model import Kernel

Progress = Callable[[str, int, int], None]

_LIBRARY = Kernel(LIBRARY, "", 0, 0, 0, 0, b"", "", "")


@dataclass(frozen=True)
class Built:
    kernel: Kernel
    launch: Launch
    # Bytes spilt, plus one if the compiler had to serialise wgmma. Only 0 runs at full speed.
    spill_penalty: int


def build(
    requests: Sequence[tuple[KernelJob, Dims]], progress: Progress | None = None
) -> list[Built | InputError]:
    jobs = [recipe.job for recipe, _ in requests if not recipe.launch.library]
    finished = iter(range(1, len(jobs) + 1))
    done = (lambda: progress("compiling", next(finished), len(jobs))) if progress else None
    binaries = iter(compile_many(jobs, done))
    results: list[Built | InputError] = []
    for recipe, dims in requests:
        if recipe.launch.library:
            results.append(Built(_LIBRARY, recipe.launch, 0))
            continue
        binary = next(binaries)
        try:
            results.append(_built(recipe, dims, binary) if isinstance(binary, Binary) else binary)
        except InputError as error:
            results.append(error)
    return results


def build_all(requests: Sequence[tuple[KernelJob, Dims]]) -> list[Built]:
    results = build(requests)
    for result in results:
        if isinstance(result, InputError):
            raise result
    return [result for result in results if isinstance(result, Built)]


def _kind(argument: Argument) -> Kind:
    return "float" if isinstance(argument, Integer | Real) and argument.ctype.startswith("f") else "integer"


def _built(recipe: KernelJob, dims: Dims, binary: Binary) -> Built:
    function, launch, target = binary.function(recipe.function), recipe.launch, recipe.job.target
    given = tuple(map(argument_bytes, launch.arguments))
    if given != function.parameter_bytes:
        raise InputError(
            f"{recipe.job.source.name}: {function.name} takes {len(function.parameter_bytes)} arguments of "
            f"{list(function.parameter_bytes)} bytes, but is given {len(given)} of {list(given)}"
        )
    signature = read_signature(binary.ptx, function)
    for number, (argument, parameter) in enumerate(
        zip(launch.arguments, signature.parameters, strict=True), 1
    ):
        if not parameter.takes(kind := _kind(argument)):
            raise InputError(
                f"{recipe.job.source.name}: argument {number} of {function.name} is {parameter}, "
                f"but is given {'a' if kind == 'float' else 'no'} float"
            )
    if recipe.given:
        try:
            check_pointers(function, recipe.given)
        except InputError as error:
            raise InputError(f"{recipe.job.source.name}: {error}") from None
    sizes = {**dims, MULTIPROCESSORS: target.multiprocessors}
    shared = function.shared_bytes + evaluate(launch.shared_bytes, sizes)
    grid, block, cluster = (resolve(triple, sizes) for triple in (launch.grid, launch.block, launch.cluster))
    if math.prod(grid):
        config = LaunchConfig(grid, block, cluster, shared - function.shared_bytes)
        check_launch(function, signature, target, config)
    kernel = Kernel(
        launch.kernel,
        function.symbol,
        function.registers,
        function.spill_bytes,
        function.stack_bytes,
        shared,
        binary.cubin,
        recipe.job.source.text,
        binary.ptx,
    )
    return Built(kernel, launch, function.spill_bytes + binary.serialises_wgmma)
