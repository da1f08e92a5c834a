"""The tensors that last from call to call, on the device."""

from collections.abc import Mapping, Sequence
from typing import Any

from kimectl.base.sizes import format_dims, round_up
from kimectl.base.tensors import Tensor
from kimectl.runtime.core.resources import DeviceMemory, set_bytes

_ALIGNMENT = 1024


class State(DeviceMemory):
    """All of a plan's, in one allocation. It holds anything until it has been zeroed."""

    def __init__(self, tensors: Sequence[Tensor], dims: Mapping[str, int]) -> None:
        offsets, size = {}, 0
        for tensor in tensors:
            offsets[tensor.name] = size
            size += round_up(tensor.bytes(dims), _ALIGNMENT)
        sized = f" with {format_dims(dims)}, which `state=` can lower at load" if dims else ""
        super().__init__(size, f"the state{sized}")
        self.addresses = {name: self.address + offset for name, offset in offsets.items()}
        self.tensor_bytes = sum(tensor.bytes(dims) for tensor in tensors)

    def zero(self, stream: Any) -> None:
        if self.bytes:
            set_bytes(self.address, 0, self.bytes, stream)
