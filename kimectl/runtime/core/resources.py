"""Memory, streams, events and graphs. Each is released by `close`, or when it is dropped."""

import ctypes
import os
import weakref
from collections.abc import Callable
from functools import partial
from typing import Any, Self

from kimectl.base.errors import MachineError
from kimectl.base.faults import RECORD_BYTES, Fault
from kimectl.runtime.core.driver import beside_capture, check, cuda, direct, pointer

LEGACY_STREAM = 1  # 0 is the same


def _release(process: int, context: Any, destroy: Callable[[Any], object], handle: Any) -> None:
    if os.getpid() != process:  # a forked child owns nothing on the GPU
        return
    # Statuses are ignored: after a fault nothing can be released, and that error was already raised.
    cuda.cuCtxPushCurrent(context)
    with beside_capture():
        destroy(handle)
    cuda.cuCtxPopCurrent()


class Resource:
    """A handle of the current context."""

    def __init__(self, handle: Any, destroy: Callable[[Any], object]) -> None:
        self.handle = handle
        self._finalizer = weakref.finalize(
            self, _release, os.getpid(), check(cuda.cuCtxGetCurrent()), destroy, handle
        )
        self._finalizer.atexit = False

    def close(self) -> None:
        self._finalizer()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()


def out_of_memory(purpose: str, size: int, free: int) -> MachineError:
    return MachineError(f"out of GPU memory for {purpose}: {size:,} bytes needed, {free:,} bytes free")


def allocated(result: tuple[Any, ...], size: int, purpose: str) -> Any:
    """What an allocation of the driver's returned."""
    if result[0] == cuda.CUresult.CUDA_ERROR_OUT_OF_MEMORY:
        raise out_of_memory(purpose, size, check(cuda.cuMemGetInfo())[0])
    return check(result)


class DeviceMemory(Resource):
    def __init__(self, size: int, purpose: str) -> None:
        with beside_capture():
            self.address = int(allocated(cuda.cuMemAlloc(size), size, purpose)) if size else 0
        self.bytes = size
        super().__init__(self.address, cuda.cuMemFree)


class PinnedMemory(Resource):
    def __init__(self, size: int) -> None:
        with beside_capture():
            result = cuda.cuMemHostAlloc(size, 0)
        if result[0] == cuda.CUresult.CUDA_ERROR_OUT_OF_MEMORY:
            raise MachineError(f"out of pinned host memory for staging: {size:,} bytes needed")
        self.address = int(check(result))
        self.content = memoryview((ctypes.c_uint8 * size).from_address(self.address))
        super().__init__(self.address, cuda.cuMemFreeHost)


class FaultRecord(PinnedMemory):
    """Where kernels report a value that they cannot use. Reading it takes no call of the driver."""

    def __init__(self) -> None:
        super().__init__(RECORD_BYTES)
        self.words = (ctypes.c_int64 * (RECORD_BYTES // 8)).from_address(self.address)
        self.words[0] = 0

    def take(self) -> str:
        """The report's message, if there is a whole one. It makes room for the next."""
        kind = self.words[0]
        if kind <= 0:
            return ""
        _, value, limit = self.words
        self.words[0] = 0
        return Fault(kind).message(value, limit)


class Stream(Resource):
    def __init__(self) -> None:
        super().__init__(
            check(cuda.cuStreamCreate(cuda.CUstream_flags.CU_STREAM_NON_BLOCKING)), cuda.cuStreamDestroy
        )

    def synchronize(self) -> None:
        synchronize(self.handle)


class Event(Resource):
    def __init__(self, timing: bool = False) -> None:
        flags = 0 if timing else cuda.CUevent_flags.CU_EVENT_DISABLE_TIMING
        super().__init__(check(cuda.cuEventCreate(flags)), cuda.cuEventDestroy)

    def record(self, stream: Any) -> None:
        check(cuda.cuEventRecord(self.handle, stream))

    def hold(self, stream: Any) -> None:
        """Makes later work in `stream` wait for the last `record`."""
        check(cuda.cuStreamWaitEvent(stream, self.handle, 0))

    def synchronize(self) -> None:
        check(cuda.cuEventSynchronize(self.handle))

    def has_ended(self) -> bool:
        """Whether the work before the last `record` has, be it by a fault."""
        return bool(cuda.cuEventQuery(self.handle)[0] != cuda.CUresult.CUDA_ERROR_NOT_READY)


class CudaGraph(Resource):
    """A CUgraph, made ready to replay in any stream."""

    def __init__(self, description: Resource) -> None:
        with beside_capture():
            super().__init__(check(cuda.cuGraphInstantiate(description.handle, 0)), cuda.cuGraphExecDestroy)
        # `launch` for a call's path: it takes a stream as a c_void_p, and returns a status.
        self.replay: Callable[[Any], int] = partial(direct().cuGraphLaunch, pointer(int(self.handle)))

    @classmethod
    def capture(cls, stream: Stream, enqueue: Callable[[], None]) -> Self:
        """All that `enqueue` puts in `stream`. Meanwhile no other thread may synchronise the device."""
        relaxed = cuda.CUstreamCaptureMode.CU_STREAM_CAPTURE_MODE_RELAXED
        with beside_capture():
            check(cuda.cuStreamBeginCapture(stream.handle, relaxed))
            try:
                enqueue()
            finally:
                ended = cuda.cuStreamEndCapture(stream.handle)
        with Resource(check(ended), cuda.cuGraphDestroy) as description:
            return cls(description)

    def launch(self, stream: Any) -> None:
        check(cuda.cuGraphLaunch(self.handle, stream))


def synchronize(stream: Any) -> None:
    check(cuda.cuStreamSynchronize(stream))


def is_capturing(stream: int) -> bool:
    return stream > LEGACY_STREAM and bool(check(cuda.cuStreamIsCapturing(stream)))


def copy_to_device(address: int, host: int, size: int, stream: Any) -> None:
    """Unless the host's bytes are pinned, they may be changed as soon as this returns."""
    check(cuda.cuMemcpyHtoDAsync(address, host, size, stream))


def copy_to_host(host: int, address: int, size: int, stream: Any) -> None:
    """The bytes have arrived once `stream` has been waited for."""
    check(cuda.cuMemcpyDtoHAsync(host, address, size, stream))


def set_bytes(address: int, value: int, size: int, stream: Any) -> None:
    check(cuda.cuMemsetD8Async(address, value, size, stream))
