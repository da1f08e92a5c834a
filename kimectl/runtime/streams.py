"""Which stream a caller means, and using the caller's arrays in one that their library does not know."""

import reprlib
import sys
import threading
from collections import deque
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from kimectl.base.errors import InputError
from kimectl.runtime.arrays import TORCH
from kimectl.runtime.core.device import Context
from kimectl.runtime.core.driver import cuda
from kimectl.runtime.core.resources import Event, is_capturing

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


class Loans:
    """Arrays in use outside their library's stream. It would reuse their memory once they are dropped."""

    def __init__(self, context: Context) -> None:
        self._context = context
        self.pending: dict[int, deque[tuple[Event, object]]] = {}  # by stream, the oldest first
        self._lock = threading.RLock()

    @contextmanager
    def lend(self, home: int, stream: int, arrays: object) -> Iterator[None]:
        """Around work in `stream` on `arrays`, whose library works in `home`.

        The work comes after all that is now in `home`, and `arrays` is kept alive until it has ended.
        In a capture both are the caller's affair: no event can join it to the outside.
        """
        with self._context:
            if home == stream or is_capturing(stream) or is_capturing(home):
                yield
                return
            event = Event()
            event.record(home)
            event.hold(stream)
            try:
                yield
            finally:
                event.record(stream)
                with self._lock:
                    self.pending.setdefault(stream, deque()).append((event, arrays))

    def settle(self, wait: bool = False) -> None:
        """Lets go of the arrays whose work has ended."""
        if not self.pending:
            return
        with self._context, self._lock:
            for stream, loans in list(self.pending.items()):
                if wait:
                    cuda.cuEventSynchronize(loans[-1][0].handle)
                while loans and loans[0][0].has_ended():
                    loans.popleft()
                if not loans:
                    del self.pending[stream]
