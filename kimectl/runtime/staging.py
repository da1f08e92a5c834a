"""The way of NumPy arrays to the device and back."""

from collections.abc import Mapping, Sequence

import numpy as np

from kimectl.base.dtypes import Array
from kimectl.base.sizes import round_up
from kimectl.base.tensors import Tensor
from kimectl.runtime.core.driver import check, cuda
from kimectl.runtime.core.resources import DeviceMemory, PinnedMemory, Stream, upload


class Staging:
    """Room for one bucket's inputs and outputs, pinned on the host and mirrored on the device, and a stream.

    One call uses it at a time.
    """

    def __init__(self, tensors: Sequence[Tensor], dims: Mapping[str, int]) -> None:
        self._offsets, size = {}, 0
        for tensor in tensors:
            self._offsets[tensor.name] = size
            size += round_up(tensor.bytes(dims), 256)
        self.device, self._host, self.stream = DeviceMemory(size, "staging"), PinnedMemory(size), Stream()
        self.addresses = tuple((name, self.device.address + offset) for name, offset in self._offsets.items())

    def send(self, inputs: Mapping[str, Array]) -> None:
        for name, array in inputs.items():
            np.copyto(pinned := self._pinned(name, array), array)
            if array.size:
                upload(self.device.address + self._offsets[name], pinned, self.stream.handle)

    def receive(self, outputs: Mapping[str, Array]) -> None:
        for name, array in outputs.items():
            if array.size:
                host, device = (memory.address + self._offsets[name] for memory in (self._host, self.device))
                check(cuda.cuMemcpyDtoHAsync(host, device, array.nbytes, self.stream.handle))
        self.stream.synchronize()
        for name, array in outputs.items():
            np.copyto(array, self._pinned(name, array))

    def _pinned(self, name: str, like: Array) -> Array:
        start = self._offsets[name]
        return self._host.array[start : start + like.nbytes].view(like.dtype).reshape(like.shape)
