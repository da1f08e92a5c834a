"""One call of a plan under compute-sanitizer's memcheck.

The runtime keeps many tensors in one allocation, inside which memcheck sees no bounds. Here each has its own.
"""

import re
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path

import numpy as np

from kimectl.bench.once import random_inputs, with_random_weights
from kimectl.bench.tooling import Watched, call_under
from kimectl.dtypes import Array
from kimectl.errors import CheckError, InputError, MachineError
from kimectl.plan import transfer
from kimectl.plan.file import read_plan
from kimectl.plan.model import Plan
from kimectl.plan.safetensors import read_tensors
from kimectl.runtime.arrays import host_view
from kimectl.runtime.device import Gpu, context_of, find_gpu
from kimectl.runtime.launch import Code
from kimectl.runtime.programs import program_for
from kimectl.runtime.request import check_names, find_bucket, resolve_request
from kimectl.runtime.resources import DeviceMemory, Stream, upload
from kimectl.runtime.weights import Packer

_OPTIONS = (
    # Padding keeps an overrun from landing in the next allocation.
    *("--tool", "memcheck", "--padding", "4096", "--print-limit", "3", "--show-backtrace", "device"),
    # Some driver calls are questions, whose failure is an answer.
    *("--report-api-errors", "no"),
)

# A plan's file, its inputs, and their sizes.
Call = tuple[Path, Mapping[str, Array], Mapping[str, int]]


def sanitize(path: Path, inputs: Path | None, device: str, sizes: Mapping[str, int]) -> None:
    """Raises a CheckError that quotes the first findings, if there are any."""
    plan = read_plan(path)
    arrays = random_inputs(plan, sizes) if inputs is None else read_tensors(inputs)
    try:
        check_names(plan, arrays, ())
        dims = resolve_request(plan, {name: host_view(array) for name, array in arrays.items()}).dims
    except InputError as error:
        raise InputError(f"{inputs or path}: {error}") from None
    if 0 in dims.values():
        raise InputError("a size of 0 launches nothing, so there is nothing to sanitize")
    gpu = find_gpu(device)
    program_for(plan, gpu)
    copies = {name: np.array(array, order="C") for name, array in arrays.items()}
    judge(memcheck([(path.absolute(), copies, dims)], gpu), path)


def memcheck(calls: Sequence[Call], gpu: Gpu) -> Watched:
    return call_under("compute-sanitizer", _OPTIONS, _call_each, calls, gpu.ordinal)


def judge(watched: Watched, path: Path) -> None:
    """A finding names a place in a kernel. The tool counts its own troubles as errors too."""
    report = re.sub(r"(?m)^=+ ?(COMPUTE-SANITIZER)?", "", watched.log).strip()
    if re.search(r"(?m)^\s+(at \S|by thread )", report):
        raise CheckError(f"{path}: memcheck found errors:\n{report}")
    if watched.error:
        raise type(watched.error)(f"{path}: under compute-sanitizer, {watched.error}\n{report}".strip())
    if not watched.finished or "ERROR SUMMARY: 0 errors" not in report:
        raise MachineError(
            f"compute-sanitizer could not check {path}; it needs a version that knows this GPU and driver:\n"
            f"{watched.last_words}"
        )


def call_apart(
    plan: Plan,
    inputs: Mapping[str, Array],
    dims: Mapping[str, int],
    gpu: Gpu,
    allocate: Callable[[str, int], int],
) -> None:
    """Loads the weights and runs one call, in the current context. `allocate` gives each buffer's address."""
    program = program_for(plan, gpu)
    bucket = program.buckets[find_bucket(program.buckets, dims)]
    sizes = {tensor.name: tensor.bytes(dims) for tensor in (*plan.inputs, *plan.outputs)}
    sizes |= {slot.weight: slot.bytes for slot in program.slots} | {transfer.FLAG: 4}
    sizes |= {fold.name: fold.bytes for fold in program.folds}
    sizes |= {buffer.name: buffer.bytes for buffer in bucket.buffers}
    addresses = {name: allocate(name, size) for name, size in sizes.items()}
    stream, code = Stream(), Code(gpu, program.kernels)
    for name, array in inputs.items():
        upload(addresses[name], array, stream.handle)
    weights = {weight: plan.values[weight.name] for weight in plan.weights}
    Packer(code, program.slots, program.folds).write(weights, addresses, stream.handle)
    for step in bucket.steps:
        code.launcher(step.launch, dims)(addresses, stream.handle)
    stream.synchronize()


def _call_each(calls: Sequence[Call], ordinal: int) -> None:
    gpu, held = find_gpu(ordinal), []

    def allocate(name: str, size: int) -> int:
        held.append(memory := DeviceMemory(size, f"'{name}'"))
        return memory.address

    with context_of(gpu):
        for path, inputs, dims in calls:
            call_apart(with_random_weights(read_plan(path)), inputs, dims, gpu, allocate)
