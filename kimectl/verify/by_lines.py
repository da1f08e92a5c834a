"""Running a plan outside the runtime, where each line can be checked on the reference's inputs."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass

from kimectl.base.dtypes import Array
from kimectl.base.tensors import Tensor
from kimectl.plan import wire
from kimectl.plan.model import Bucket, Plan
from kimectl.runtime.arrays import upload
from kimectl.runtime.call import find_bucket
from kimectl.runtime.core.device import Gpu, program_for
from kimectl.runtime.core.launch import ModuleTable
from kimectl.runtime.core.resources import DeviceMemory, Stream, set_bytes
from kimectl.runtime.refit import ValuePacker

POISON = 0xFF  # NaN in every float type


@dataclass(frozen=True)
class BoundBucket:
    """A bucket whose buffers all have addresses, and whose inputs and weights are in place."""

    bucket: Bucket
    code: ModuleTable
    dims: Mapping[str, int]
    addresses: Mapping[str, int]
    stream: Stream

    def run(self) -> None:
        for step in self.bucket.steps:
            self.code.launcher(step.launch, self.dims)(self.addresses, self.stream.handle)
        self.stream.synchronize()

    def run_line(self, line: Tensor) -> str:
        """Puts a line's launches in the stream, or says that it has none.

        The caller compares the line's value, then overwrites it with the right one for later lines to read.
        """
        launches = [step.launch for step in self.bucket.steps if step.line == line.name]
        if not launches or line.name not in self.addresses:
            return "is computed by no launch"
        for launch in launches:
            # Until its last launch, the line's memory may hold an earlier value.
            if launch is launches[-1] and line.bytes(self.dims):
                set_bytes(self.addresses[line.name], POISON, line.bytes(self.dims), self.stream.handle)
            self.code.launcher(launch, self.dims)(self.addresses, self.stream.handle)
        return ""


def bind_bucket(
    plan: Plan,
    inputs: Mapping[str, Array],
    dims: Mapping[str, int],
    gpu: Gpu,
    allocate: Callable[[str, int], int],
) -> BoundBucket:
    """Uploads the inputs and weights, in the current context. `allocate` gives each buffer's address."""
    program = program_for(plan, gpu)
    bucket = program.buckets[find_bucket(program.buckets, dims)]
    sizes = {tensor.name: tensor.bytes(dims) for tensor in (*plan.inputs, *plan.outputs)}
    sizes |= {slot.weight: slot.bytes for slot in program.slots} | {wire.FLAG: 4}
    sizes |= {fold.name: fold.bytes for fold in program.folds}
    sizes |= {buffer.name: buffer.bytes for buffer in bucket.buffers}
    addresses = {name: allocate(name, size) for name, size in sizes.items()}
    stream, code = Stream(), ModuleTable(gpu, program.kernels)
    for name, array in inputs.items():
        upload(addresses[name], array, stream.handle)
    weights = {weight: plan.values[weight.name] for weight in plan.weights}
    ValuePacker(code, program.slots, program.folds).write(weights, addresses, stream.handle)
    return BoundBucket(bucket, code, dims, addresses, stream)


class Allocations(list[DeviceMemory]):
    """An `allocate` that gives each buffer memory of its own, for as long as it lives."""

    def __call__(self, name: str, size: int) -> int:
        self.append(DeviceMemory(size, f"'{name}'"))
        return self[-1].address
