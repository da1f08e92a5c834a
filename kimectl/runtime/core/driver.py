"""The CUDA driver, with its failures as kimectl's errors."""

import ctypes
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache
from typing import Any

from cuda.bindings import driver as cuda

from kimectl.base.errors import CheckError, KimeError, MachineError, RefusedError

__all__ = ["beside_capture", "check", "cuda", "direct", "failure", "fork_error", "pointer", "relax"]

# A kernel faulted. These ruin the context, for every library in the process.
_FAULTS = (700, 702, 710, *range(714, 720))
# A launch has an invalid value, too many registers or threads, or a cluster that this GPU cannot place.
_REFUSALS = (1, 701, 912)
_RELAXED = cuda.CUstreamCaptureMode.CU_STREAM_CAPTURE_MODE_RELAXED


def check(result: tuple[Any, ...]) -> Any:
    """What a driver call returned beside its status, if it succeeded."""
    if result[0]:
        raise failure(result[0])
    return result[1] if len(result) == 2 else result[1:]


@cache
def direct() -> ctypes.CDLL:
    """The same driver with no conversions, for a call's path. Its functions return only a status."""
    return ctypes.CDLL("libcuda.so.1")


def pointer(address: int) -> Any:
    """As `direct`'s functions take it fastest."""
    return ctypes.c_void_p.from_param(address)


def fork_error() -> MachineError:
    return MachineError(
        "CUDA cannot be used in this process, which was forked after its parent had started CUDA; "
        "load plans after the fork, or start workers with multiprocessing's 'spawn' or 'forkserver'"
    )


def failure(code: int) -> KimeError:
    status = cuda.CUresult(code)
    if status == cuda.CUresult.CUDA_ERROR_NOT_INITIALIZED:  # every path has called cuInit
        return fork_error()
    text = f"{status.name} ({(cuda.cuGetErrorString(status)[1] or b'').decode()})"
    if int(status) in _FAULTS:
        return CheckError(f"a kernel faulted: {text}")
    kind = RefusedError if int(status) in _REFUSALS else MachineError
    return kind(f"the CUDA driver reported {text}")


def relax() -> Any:
    """Keeps this thread's waits and allocations from breaking a capture. It returns the previous mode."""
    return check(cuda.cuThreadExchangeStreamCaptureMode(_RELAXED))


@contextmanager
def beside_capture() -> Iterator[None]:
    previous = relax()
    try:
        yield
    finally:
        cuda.cuThreadExchangeStreamCaptureMode(previous)
