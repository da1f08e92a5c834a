"""The way of a call's bytes from the host to the device and back."""

from collections.abc import Mapping, Sequence

from kimectl.base.sizes import round_up
from kimectl.base.tensors import Tensor
from kimectl.runtime.core.resources import DeviceMemory, PinnedMemory, Stream, copy_to_device, copy_to_host


class Staging:
    """Pinned room for inputs and outputs, which grows to the largest bucket that it serves, and a stream.

    If `mirrored`, kernels work on a copy on the device. Otherwise movers reach the host's memory themselves.
    One call uses it at a time.
    """

    def __init__(self, tensors: Sequence[Tensor], mirrored: bool) -> None:
        self._tensors, self._mirrored = tensors, mirrored
        self._dims: Mapping[str, int] | None = None
        self.device, self.host, self.stream = DeviceMemory(0, "staging"), PinnedMemory(1), Stream()
        self.offsets: dict[str, int] = {}
        self.addresses: tuple[int, ...] = ()

    def arrange(self, dims: Mapping[str, int]) -> None:
        """Makes room for the bucket of these dims."""
        if dims == self._dims:
            return
        offsets, size = {}, 0
        for tensor in self._tensors:
            offsets[tensor.name] = size
            size += round_up(tensor.bytes(dims), 256)
        if size > len(self.host.content):
            larger = DeviceMemory(size if self._mirrored else 0, "staging"), PinnedMemory(size)
            self.stream.synchronize()  # an interrupted call may have left work
            self.device, self.host = larger
        base = self.device.address if self._mirrored else self.host.address
        self._dims, self.offsets = dims, offsets
        self.addresses = tuple(base + offset for offset in offsets.values())

    def send(self, name: str, size: int) -> None:
        """Starts to copy a tensor's first `size` bytes to the device."""
        if size and self._mirrored:
            offset = self.offsets[name]
            copy_to_device(self.device.address + offset, self.host.address + offset, size, self.stream.handle)

    def receive(self, sizes: Mapping[str, int]) -> None:
        """Copies so many bytes of each tensor to the host, and waits for them."""
        for name, size in sizes.items():
            if size and self._mirrored:
                offset = self.offsets[name]
                copy_to_host(
                    self.host.address + offset, self.device.address + offset, size, self.stream.handle
                )
        self.stream.synchronize()
