"""The kernels that copy a call's arrays into and out of the fixed buffers of a plan with `device_sizes`."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import partial, reduce

from kimectl.base.sizes import MULTIPROCESSORS, combine, product
from kimectl.base.targets import Target
from kimectl.base.tensors import Tensor
from kimectl.families.codegen.source import KernelSource
from kimectl.families.task import KernelJob
from kimectl.plan import wire
from kimectl.plan.launch import ADDRESS_ALIGNMENT, Pointer
from kimectl.spec.model import Spec

_THREADS, _RESIDENT = 256, 4
_BLOCK_BYTES = _THREADS * ADDRESS_ALIGNMENT


def record_bytes(spec: Spec) -> int:
    """Room for the Record of kernels/portable/mover.cuh."""
    return 8 * (1 + len(spec.dims) + len(spec.outputs))


def inward_kernel(spec: Spec, target: Target) -> KernelJob:
    code = _source("move_in", spec)
    sizes = {dim: code.integer(dim, "i64") for dim in spec.dims}
    given = {
        each.name: code.parameter("u8*", Pointer(wire.given(each.name)))
        for each in (*spec.inputs, *spec.outputs)
    }
    record = code.parameter("Record*", Pointer(wire.SIZES))
    moves = [
        f"{{{given[each.name]}, {code.parameter('u8*', Pointer(each.name))}, {_bytes(each, sizes)}}}"
        for each in spec.inputs
    ]
    call = (
        ", ".join(f"i32({size})" for size in sizes.values()),
        ", ".join(given[each.name] for each in spec.outputs),
    )
    arguments = f"{{{{{call[0]}}}, {{{call[1]}}}}}, {record}, {{{', '.join(moves)}}}"
    job = _finish(code, "move_in", arguments, spec.inputs, target)
    # It overwrites the sizes, which the kernels before it read and those after it read early.
    return replace(job, launch=replace(job.launch, overlap=False))


def outward_kernel(spec: Spec, target: Target) -> KernelJob:
    code = _source("move_out", spec)
    record = code.parameter("const Record*", Pointer(wire.SIZES))
    sizes = {dim: f"{record}->sizes[{index}]" for index, dim in enumerate(spec.dims)}
    moves = [
        f"{{{code.parameter('u8*', Pointer(each.name))}, {record}->outputs[{index}], {_bytes(each, sizes)}}}"
        for index, each in enumerate(spec.outputs)
    ]
    return _finish(code, "move_out", f"{{{', '.join(moves)}}}", spec.outputs, target)


def _source(name: str, spec: Spec) -> KernelSource:
    return KernelSource(name, "portable/mover.cuh", SIZES=max(len(spec.dims), 1), OUTPUTS=len(spec.outputs))


def _bytes(tensor: Tensor, sizes: Mapping[str, str]) -> str:
    factors = (sizes[size] if isinstance(size, str) else str(size) for size in tensor.shape)
    return " * ".join([f"i64({tensor.dtype.bytes})", *factors])


def _finish(
    code: KernelSource, function: str, arguments: str, tensors: Sequence[Tensor], target: Target
) -> KernelJob:
    sizes = (combine("cdiv", product((each.dtype.bytes, *each.shape)), _BLOCK_BYTES) for each in tensors)
    wanted = combine("max", reduce(partial(combine, "max"), sizes), 1)
    blocks = combine("min", wanted, combine("*", MULTIPROCESSORS, _RESIDENT))
    job = code.finish(f"{function}<{len(tensors)}>({arguments})", target, blocks, _THREADS, _RESIDENT)
    return replace(job, launch=replace(job.launch, grid=(blocks, len(tensors), 1)))
