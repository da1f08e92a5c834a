"""Loaded kernels, and launches of them bound to their addresses."""

import ctypes
import math
from collections import deque
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, NamedTuple

from kimectl.base.sizes import MULTIPROCESSORS, evaluate, resolve
from kimectl.plan.launch import Launch
from kimectl.plan.model import Kernel
from kimectl.runtime.core.binding import MAP_BYTES, AddressOf, bind_arguments, encode_map
from kimectl.runtime.core.cublaslt import LibraryLauncher, current_handle
from kimectl.runtime.core.device import Gpu
from kimectl.runtime.core.driver import check, cuda
from kimectl.runtime.core.resources import Resource

# Of a launch's configuration and a graph's kernel node. In a node they are u32, after the function.
GEOMETRY = (*(f"{part}Dim{axis}" for part in ("grid", "block") for axis in "XYZ"), "sharedMemBytes")
NODE_GEOMETRY = 8  # bytes
_PORTABLE_CLUSTER = 8  # blocks
_CAPTURED_ENDS: deque[tuple[int, ...]] = deque(maxlen=64)  # of the latest calls


class KernelNode(NamedTuple):
    """A launch as a graph takes it."""

    parameters: Any  # a CUDA_KERNEL_NODE_PARAMS
    cluster: Sequence[int] = (1, 1, 1)
    overlap: bool = False


def configure(
    grid: Sequence[int],
    block: Sequence[int],
    cluster: Sequence[int],
    shared_bytes: int,
    overlap: bool = False,
) -> Any:
    """A CUlaunchConfig that lacks only its stream."""
    attributes = []
    if math.prod(cluster) > 1:
        attributes.append(grouped := cuda.CUlaunchAttribute())
        grouped.id = cuda.CUlaunchAttributeID.CU_LAUNCH_ATTRIBUTE_CLUSTER_DIMENSION
        sides = grouped.value.clusterDim
        sides.x, sides.y, sides.z = cluster
    if overlap:
        attributes.append(early := cuda.CUlaunchAttribute())
        early.id = cuda.CUlaunchAttributeID.CU_LAUNCH_ATTRIBUTE_PROGRAMMATIC_STREAM_SERIALIZATION
        early.value.programmaticStreamSerializationAllowed = 1
    config = cuda.CUlaunchConfig()
    config.gridDimX, config.gridDimY, config.gridDimZ = grid
    config.blockDimX, config.blockDimY, config.blockDimZ = block
    config.sharedMemBytes, config.attrs, config.numAttrs = shared_bytes, attributes, len(attributes)
    return config


class Module(Resource):
    """A cubin or PTX in the current context, and one function of it, which may use `shared_bytes` in all."""

    def __init__(self, cubin: bytes, symbol: str, shared_bytes: int) -> None:
        super().__init__(check(cuda.cuModuleLoadData(cubin)), cuda.cuModuleUnload)
        self.function = check(cuda.cuModuleGetFunction(self.handle, symbol.encode()))
        static = cuda.CUfunction_attribute.CU_FUNC_ATTRIBUTE_SHARED_SIZE_BYTES
        dynamic = shared_bytes - check(cuda.cuFuncGetAttribute(static, self.function))
        self.set("MAX_DYNAMIC_SHARED_SIZE_BYTES", max(dynamic, 0))

    def allow(self, cluster: Sequence[int], overlap: bool) -> None:
        if math.prod(cluster) > _PORTABLE_CLUSTER:
            self.set("NON_PORTABLE_CLUSTER_SIZE_ALLOWED", 1)
        if overlap:
            # Two kernels share a multiprocessor only under the same division of L1 and shared memory.
            self.set("PREFERRED_SHARED_MEMORY_CARVEOUT", 100)

    def parameters(self, geometry: Iterable[int], arguments: int) -> Any:
        """Of a graph's node. `arguments` is the address of their addresses."""
        parameters = cuda.CUDA_KERNEL_NODE_PARAMS()
        parameters.func, parameters.kernelParams = self.function, arguments
        for name, value in zip(GEOMETRY, geometry, strict=True):
            setattr(parameters, name, value)
        return parameters

    def set(self, attribute: str, value: int) -> None:
        check(
            cuda.cuFuncSetAttribute(
                self.function, getattr(cuda.CUfunction_attribute, f"CU_FUNC_ATTRIBUTE_{attribute}"), value
            )
        )


class Launcher:
    """A launch at fixed sizes. It rewrites only the arguments whose buffers have moved since its last use."""

    def __init__(self, module: Module, launch: Launch, sizes: Mapping[str, int]) -> None:
        self._module = module
        grid = resolve(launch.grid, sizes)
        self._config = None
        if not math.prod(grid):
            return
        block, cluster = resolve(launch.block, sizes), resolve(launch.cluster, sizes)
        self._config = configure(grid, block, cluster, evaluate(launch.shared_bytes, sizes), launch.overlap)
        self._sides, self._cluster, self._overlap = (grid, block), cluster, launch.overlap
        self._plain: Any = None if launch.overlap else self._config
        module.allow(cluster, launch.overlap)
        arguments = bind_arguments(launch, sizes)
        self._cells = [
            ctypes.create_string_buffer(each if isinstance(each, bytes) else b"", MAP_BYTES)
            for each in arguments
        ]
        self._pointers = (ctypes.c_void_p * len(arguments))(*map(ctypes.addressof, self._cells))
        self._references = [
            (index, each) for index, each in enumerate(arguments) if isinstance(each, AddressOf)
        ]
        self._addresses = [-1] * len(arguments)

    def __call__(self, addresses: Mapping[str, int], stream: Any) -> None:
        self._launch(self._config, addresses, stream)

    def without_overlap(self, addresses: Mapping[str, int], stream: Any) -> None:
        """For a stream that may be destroyed with work in it.

        The driver gives what orders a destroyed stream's overlapping launches to the next new stream at once.
        If both then run such launches, neither ever ends. Those in graphs are safe.
        """
        if self._config is not None:
            self._plain = self._plain or configure(*self._sides, self._cluster, self._config.sharedMemBytes)
            self._launch(self._plain, addresses, stream)

    def node(self, addresses: Mapping[str, int]) -> KernelNode | None:
        """None if its grid is empty. The node's arguments last until the launcher's next use."""
        if self._config is None:
            return None
        geometry = (getattr(self._config, name) for name in GEOMETRY)
        parameters = self._module.parameters(geometry, self._arguments(addresses))
        return KernelNode(parameters, self._cluster, self._overlap)

    def _launch(self, config: Any, addresses: Mapping[str, int], stream: Any) -> None:
        if config is not None:
            config.hStream = stream
            check(cuda.cuLaunchKernelEx(config, self._module.function, self._arguments(addresses), 0))

    def _arguments(self, addresses: Mapping[str, int]) -> int:
        for index, reference in self._references:
            if (address := reference.find(addresses)) != self._addresses[index]:
                layout = reference.layout
                self._cells[index].raw = (
                    encode_map(layout, address) if layout else address.to_bytes(8, "little")
                )
                self._addresses[index] = address
        return ctypes.addressof(self._pointers)


AnyLauncher = Launcher | LibraryLauncher


def _capture_end(stream: Any) -> tuple[int, ...]:
    """The number of the stream's capture and the nodes that its next launch follows, if there are any."""
    _, capture, _, nodes, *_ = check(cuda.cuStreamGetCaptureInfo(stream))
    return (int(capture), *map(int, nodes)) if nodes else ()


def enqueue_call(
    launchers: Sequence[Callable[[Mapping[str, int], Any], None]], addresses: Mapping[str, int], stream: Any
) -> None:
    """In a capture, the first launch overlaps only another call of ours.

    Other kernels seldom let their successor start early, and an edge that allows it costs up to 0.5 µs.
    """
    end = _capture_end(stream)
    follows_stranger = bool(end) and end not in _CAPTURED_ENDS
    for launch in launchers:
        if follows_stranger and isinstance(launch, Launcher):
            launch.without_overlap(addresses, stream)
        else:
            launch(addresses, stream)
        follows_stranger = False
    if end := _capture_end(stream):
        _CAPTURED_ENDS.append(end)


class ModuleTable:
    """Kernels loaded into the current context, by name. All their launches have `state_dims`."""

    def __init__(
        self, gpu: Gpu, kernels: Iterable[Kernel] = (), state_dims: Mapping[str, int] | None = None
    ) -> None:
        self.sizes = {**(state_dims or {}), MULTIPROCESSORS: gpu.multiprocessors}
        self.modules: dict[str, Module] = {}
        self._kernels: dict[str, Kernel] = {}
        for kernel in kernels:
            self.add(kernel)

    def add(self, kernel: Kernel) -> None:
        """A name may come again: with another spec's code, or with another bucket's shared memory."""
        known = self._kernels.get(kernel.name)
        if kernel.is_library:
            current_handle()  # so that a missing library shows now, and not in the first call
        elif not known or known.cubin != kernel.cubin or known.shared_bytes < kernel.shared_bytes:
            self._kernels[kernel.name] = kernel
            self.modules[kernel.name] = Module(kernel.cubin, kernel.function, kernel.shared_bytes)

    def launcher(self, launch: Launch, sizes: Mapping[str, int]) -> AnyLauncher:
        if launch.library:
            return LibraryLauncher(launch, {**sizes, **self.sizes})
        return Launcher(self.modules[launch.kernel], launch, {**sizes, **self.sizes})

    def close(self) -> None:
        for module in self.modules.values():
            module.close()
