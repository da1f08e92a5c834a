"""Running a plan outside the runtime, where each line can be checked on the reference's inputs."""

from collections.abc import Callable, Collection, Iterator, Mapping
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from kimectl.base.dtypes import Array
from kimectl.base.sizes import evaluate, resolve
from kimectl.ir.graph import Graph
from kimectl.ir.operand import Operand
from kimectl.plan import wire
from kimectl.plan.model import Bucket, Plan
from kimectl.runtime.arrays import download, upload
from kimectl.runtime.call import find_bucket
from kimectl.runtime.core.binding import buffer_addresses
from kimectl.runtime.core.device import Gpu, program_for
from kimectl.runtime.core.launch import ModuleTable
from kimectl.runtime.core.resources import DeviceMemory, Stream, set_bytes
from kimectl.runtime.refit import ValuePacker
from kimectl.verify.live import judged_lines

POISON = 0xFF  # NaN in every float type


@dataclass(frozen=True)
class BoundBucket:
    """A bucket whose buffers all have addresses, and whose inputs, weights and state are in place."""

    bucket: Bucket
    code: ModuleTable
    dims: Mapping[str, int]  # with those of the state
    addresses: Mapping[str, int]
    stream: Stream
    packer: ValuePacker | None = None  # which keeps parts of the weights alive

    @cached_property
    def shared(self) -> Mapping[str, str]:
        return self.bucket.shared

    def address(self, line: Operand) -> int:
        return self.addresses[self.shared.get(line.buffer, line.memory)]

    def run(self) -> None:
        for step in self.bucket.steps:
            self.code.launcher(step.launch, self.dims)(self.addresses, self.stream.handle)
        self.stream.synchronize()

    def download(self, line: Operand) -> Array:
        array = np.empty(resolve(line.shape, self.dims), line.dtype.numpy)
        if array.size:
            download(array, self.address(line), self.stream.handle)
        return array

    def stored_lines(self, graph: Graph) -> Iterator[tuple[Operand, Collection[str]]]:
        """Launches the steps one by one, and yields each line as it is stored, with those stored before.

        It goes by the launches alone, and so holds for any way of fusing: a line is stored by the first
        launch that names it, and a state tensor has its last version after the last launch that names it.
        Only of a buffer that is updated in place do the steps say what they store there.
        The caller may overwrite a line's value for later launches to read.
        """
        held = {*graph.outputs, *(buffer.name for buffer in self.bucket.buffers)} - self.shared.keys()
        lines = {line.name: line.output for line in graph.live().definitions}
        waiting = {name: line for name, line in lines.items() if name in held}
        known, buffers, versions = set[str](), graph.buffers, graph.last_versions
        last = {name: index for index, step in enumerate(self.bucket.steps) for name in step.launch.buffers}
        for index, step in enumerate(self.bucket.steps):
            stored = [waiting.pop(name) for name in step.launch.buffers if name in waiting]
            for line in stored:
                if size := evaluate(line.bytes, self.dims):
                    set_bytes(self.addresses[line.buffer], POISON, size, self.stream.handle)
            self.code.launcher(step.launch, self.dims)(self.addresses, self.stream.handle)
            stored += (lines[value] for value, _ in step.stores if value in lines)
            stored[:0] = (buffers[line] for state, line in versions.items() if last.get(state) == index)
            yield from ((line, known) for line in stored)
            known.update(line.buffer for line in stored)


def first_wrong_line(bound: BoundBucket, graph: Graph, check: Callable[[str, Collection[str]], str]) -> str:
    """`check` says what is wrong with a line, given the known ones, and puts its right value in place."""
    unseen = set(judged_lines(graph))
    for line, known in bound.stored_lines(graph):
        unseen.discard(line.buffer)
        if fault := check(line.buffer, known):
            fused = ", ".join(f"'{each.name}'" for each in graph.behind([line.buffer], known)[:-1])
            return f"line '{line.buffer}' {fault}" + (f"; it is fused with {fused}" if fused else "")
    return f"line '{min(unseen)}' is computed by no launch" if unseen else ""


def bind_bucket(
    plan: Plan,
    inputs: Mapping[str, Array],
    dims: Mapping[str, int],
    gpu: Gpu,
    allocate: Callable[[str, int], int],
    in_arena: bool = False,
) -> BoundBucket:
    """Uploads the inputs and weights, in the current context. `allocate` gives each buffer's address.

    `inputs` may hold state too, which is otherwise zeros, and `dims` its sizes, which have defaults.
    With `in_arena`, the values between launches share memory as they do in the runtime.
    """
    program = program_for(plan, gpu)
    own = {name: size for name, size in dims.items() if name not in plan.state_dims}
    bucket, dims = program.buckets[find_bucket(program.buckets, own)], {**plan.state_dims, **dims}
    sizes = {tensor.name: tensor.bytes(dims) for tensor in (*plan.inputs, *plan.outputs, *plan.state)}
    sizes |= {slot.weight: slot.bytes for slot in program.slots} | {wire.FLAG: 4}
    sizes |= {fold.name: fold.bytes for fold in program.folds}
    sizes |= {} if in_arena else {buffer.name: buffer.bytes for buffer in bucket.buffers}
    addresses = {name: allocate(name, size) for name, size in sizes.items()}
    if in_arena:
        places = allocate("the arena", bucket.arena_bytes), allocate("scratch", bucket.scratch_bytes)
        addresses |= buffer_addresses(bucket, *places)
    stream, code = Stream(), ModuleTable(gpu, program.kernels)
    for tensor in plan.state:
        set_bytes(addresses[tensor.name], 0, sizes[tensor.name], stream.handle)
    for name, array in inputs.items():
        upload(addresses[name], array, stream.handle)
    weights = {weight: plan.values[weight.name] for weight in plan.weights}
    packer = ValuePacker(code, program.slots, program.folds)
    packer.write(weights, addresses, stream.handle)
    return BoundBucket(bucket, code, dims, addresses, stream, packer)


class Allocations(list[DeviceMemory]):
    """An `allocate` that gives each buffer memory of its own, for as long as it lives."""

    def __call__(self, name: str, size: int) -> int:
        self.append(DeviceMemory(size, f"'{name}'"))
        return self[-1].address
