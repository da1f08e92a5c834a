"""A user's kernel on a GPU."""

import ctypes
import math
import weakref
from typing import Any, Self

from kimectl.base.errors import InputError
from kimectl.custom.arguments import OnDevice, bind_values, check_device, pointer_bytes
from kimectl.nvrtc.launch_config import LaunchConfig, changed, check_launch
from kimectl.nvrtc.model import Function
from kimectl.nvrtc.resources import Signature
from kimectl.runtime.arrays import OTHER, device_view, library_of
from kimectl.runtime.core.binding import encode_map
from kimectl.runtime.core.captures import CallerGraphs
from kimectl.runtime.core.device import Context, Gpu, context_of
from kimectl.runtime.core.driver import check, cuda
from kimectl.runtime.core.launch import Module, configure
from kimectl.runtime.core.resources import is_capturing, synchronize
from kimectl.runtime.streams import Loans, ambient_stream, stream_handle


class LoadedKernel:
    """A call launches it. `close` unloads it, as does dropping it, once no graph holds it.

    `config` may be set at any time.
    """

    def __init__(
        self, cubin: bytes, resources: Function, signature: Signature, gpu: Gpu, config: LaunchConfig | None
    ) -> None:
        self.name, self.device, self.config = resources.name, f"cuda:{gpu.ordinal}", config
        self._resources, self._signature = resources, signature
        self._context, self._target = context_of(gpu), gpu.target
        with self._context:
            # All shared memory is allowed now, so that other libraries can launch it with any amount.
            self._module: Module | None = Module(cubin, resources.symbol, gpu.target.block_shared_bytes)
            if gpu.target.capability == (9, 0):
                self._module.set("NON_PORTABLE_CLUSTER_SIZE_ALLOWED", 1)
        self._graphs, self._loans = CallerGraphs[None](), Loans(self._context)
        self._finalizer = weakref.finalize(
            self, _close, self._context, self._module, self._graphs, self._loans
        )
        self._finalizer.atexit = False

    @property
    def module(self) -> Any:
        """The `CUmodule`, in the device's primary context. `int()` gives its address."""
        return self._open().handle

    @property
    def function(self) -> Any:
        """The `CUfunction`. It is valid for as long as this kernel stays loaded."""
        return self._open().function

    def __call__(self, *arguments: Any, **changes: Any) -> None:
        """Launches it. Keywords replace fields of `config`, for this launch alone."""
        function, config, ordinal = self.function, changed(self.config, changes), self._context.gpu.ordinal
        check_launch(self._resources, self._signature, self._target, config)
        bound = bind_values(self.name, self._signature.parameters, arguments)
        tensors = [each for each in bound if isinstance(each, OnDevice)]
        for each in tensors:
            check_device(each, ordinal)
        if not math.prod(config.grid):
            return

        libraries = [library_of(each.tensor) for each in tensors]
        leader = next((library for library in libraries if library.knows_streams), OTHER)
        home = leader.stream(ordinal) if tensors else ambient_stream(ordinal)
        stream = home if config.stream is None else stream_handle(config.stream)
        views = {each: device_view(each.tensor, leader, stream, each.label) for each in tensors}

        def content(argument: bytes | OnDevice) -> bytes:
            if isinstance(argument, bytes):
                return argument
            view = views[argument]
            return (
                encode_map(argument.layout, view.address)
                if argument.layout
                else pointer_bytes(argument, view)
            )

        launch = configure(config.grid, config.block, config.cluster, config.shared_bytes)
        launch.hStream = stream
        self._loans.settle()
        with self._loans.lend(home if leader.knows_streams else stream, stream, views):
            if is_capturing(stream):
                self._graphs.take_ended()
                self._graphs.hold(stream, None, lambda: None)
            cells = [ctypes.create_string_buffer(content(argument)) for argument in bound]
            pointers = (ctypes.c_void_p * len(cells))(*map(ctypes.addressof, cells))
            check(cuda.cuLaunchKernelEx(launch, function, ctypes.addressof(pointers) if cells else 0, 0))
            # A library that does not work in this stream could read a tensor, or reuse its memory, too soon.
            if not all(library is leader and library.knows_streams for library in libraries):
                synchronize(stream)

    def _open(self) -> Module:
        if not self._module:
            raise InputError(f"{self.name} is closed; load it again")
        return self._module

    def close(self) -> None:
        self._module = None
        self._finalizer()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def __repr__(self) -> str:
        return f"<LoadedKernel {self.name} on {self.device}>"


def _close(context: Context, module: Module, graphs: CallerGraphs[None], loans: Loans) -> None:
    if not context.is_inherited:
        loans.settle(wait=True)
        graphs.close(module.close)
