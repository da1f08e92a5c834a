"""The CUDA driver, with its failures as kimectl's errors."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from cuda.bindings import driver as cuda

from kimectl.errors import CheckError, KimeError, MachineError

__all__ = ["beside_capture", "check", "cuda"]

# A kernel faulted. These ruin the context, for every library in the process.
_FAULTS = (700, 702, 710, *range(714, 720))


def check(result: tuple[Any, ...]) -> Any:
    """What a driver call returned beside its status, if it succeeded."""
    if result[0]:
        raise _error(result[0])
    return result[1] if len(result) == 2 else result[1:]


def _error(status: Any) -> KimeError:
    text = f"{status.name} ({(cuda.cuGetErrorString(status)[1] or b'').decode()})"
    if int(status) in _FAULTS:
        return CheckError(f"a kernel faulted: {text}")
    return MachineError(f"the CUDA driver reported {text}")


@contextmanager
def beside_capture() -> Iterator[None]:
    """Lets this thread allocate and free while a graph is being captured, here or in another thread."""
    relaxed = cuda.CUstreamCaptureMode.CU_STREAM_CAPTURE_MODE_RELAXED
    previous = check(cuda.cuThreadExchangeStreamCaptureMode(relaxed))
    try:
        yield
    finally:
        cuda.cuThreadExchangeStreamCaptureMode(previous)
