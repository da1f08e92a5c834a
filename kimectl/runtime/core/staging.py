"""The way of a call's bytes from the host to the device and back."""

from collections.abc import Mapping, Sequence

from kimectl.base.sizes import round_up
from kimectl.base.tensors import Tensor
from kimectl.runtime.core.resources import DeviceMemory, PinnedMemory, Stream, copy_to_device, copy_to_host


class Staging:
    """Room for one bucket's inputs and outputs, pinned on the host and mirrored on the device, and a stream.

    One call uses it at a time.
    """

    def __init__(self, tensors: Sequence[Tensor], dims: Mapping[str, int]) -> None:
        self.offsets, size = {}, 0
        for tensor in tensors:
            self.offsets[tensor.name] = size
            size += round_up(tensor.bytes(dims), 256)
        self.device, self.host, self.stream = DeviceMemory(size, "staging"), PinnedMemory(size), Stream()
        self.addresses = tuple((name, self.device.address + offset) for name, offset in self.offsets.items())

    def send(self, name: str, size: int) -> None:
        """Starts to copy a tensor's first `size` bytes to the device."""
        if size:
            offset = self.offsets[name]
            copy_to_device(self.device.address + offset, self.host.address + offset, size, self.stream.handle)

    def receive(self, sizes: Mapping[str, int]) -> None:
        """Copies so many bytes of each tensor to the host, and waits for them."""
        for name, size in sizes.items():
            if size:
                offset = self.offsets[name]
                copy_to_host(
                    self.host.address + offset, self.device.address + offset, size, self.stream.handle
                )
        self.stream.synchronize()
