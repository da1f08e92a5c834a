"""Which stream a caller means: one that is given, or else the ambient one."""

import reprlib
import sys
from typing import Any

from kimectl.errors import InputError
from kimectl.runtime.arrays import TORCH

_NO_HANDLES = (bool, float, str, bytes)  # though `int` takes them


def stream_handle(stream: Any) -> int:
    """The CUstream of an integer, or of torch's, CuPy's or cuda.core's stream."""
    try:
        if hasattr(stream, "__cuda_stream__"):
            return int(stream.__cuda_stream__()[1])
        handle = getattr(stream, "cuda_stream", getattr(stream, "ptr", stream))
        if not isinstance(handle, _NO_HANDLES) and 0 <= (address := int(handle)) < 1 << 64:
            return address
    except (TypeError, ValueError):
        pass
    raise InputError(f"stream= takes a CUDA stream or its handle, not {reprlib.repr(stream)}")


def ambient_stream(device: int) -> int:
    """The stream of work that comes with no array: torch's current one if torch is using CUDA."""
    return (
        TORCH.stream(device) if "torch" in sys.modules and sys.modules["torch"].cuda.is_initialized() else 0
    )
