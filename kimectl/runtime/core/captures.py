"""Callers' graphs that hold launches of ours. What such a graph uses lives for as long as it does."""

import _thread
import ctypes
import threading
from collections.abc import Callable, Hashable
from typing import Any, Generic, TypeVar

from kimectl.runtime.core.driver import check, cuda

Held = TypeVar("Held")

_libc = ctypes.CDLL(None)
_libc.malloc.restype = ctypes.c_void_p
_SEMAPHORE_BYTES = 64


class _Lifetime:
    """Tells when a graph and all its instances are gone, and their replays have ended.

    The driver says so from a thread of its own, at any time, even while Python shuts down. So its
    callback is C's sem_post, and the semaphore is freed only once it has been posted.
    """

    def __init__(self, graph: Any) -> None:
        self._semaphore = ctypes.c_void_p(_libc.malloc(_SEMAPHORE_BYTES))
        _libc.sem_init(self._semaphore, 0, 0)
        post = cuda.CUhostFn(ctypes.cast(_libc.sem_post, ctypes.c_void_p).value)
        flags = cuda.CUuserObject_flags.CU_USER_OBJECT_NO_DESTRUCTOR_SYNC
        witness = check(cuda.cuUserObjectCreate(self._semaphore.value, post, 1, flags))
        check(
            cuda.cuGraphRetainUserObject(
                graph, witness, 1, cuda.CUuserObjectRetain_flags.CU_GRAPH_USER_OBJECT_MOVE
            )
        )

    def take_if_ended(self, wait: bool = False) -> bool:
        """Once this is true, the object must not be used again. A signal can cut a wait short."""
        ended = (_libc.sem_wait if wait else _libc.sem_trywait)(self._semaphore) == 0
        if ended:
            _libc.free(self._semaphore)
        return bool(ended)


class CallerGraphs(Generic[Held]):
    """The graphs that captured one plan's or kernel's launches, each with what it alone uses."""

    def __init__(self) -> None:
        self._live: dict[Hashable, tuple[Held, _Lifetime]] = {}
        self._lock = threading.RLock()

    @property
    def held(self) -> list[Held]:
        with self._lock:
            return [held for held, _ in self._live.values()]

    def hold(self, stream: Any, purpose: Hashable, make: Callable[[], Held]) -> Held:
        """What this stream's present capture has for this purpose. `make` is called if it has nothing yet."""
        _, capture, graph, *_ = check(cuda.cuStreamGetCaptureInfo(stream))
        key = (int(capture), int(stream), purpose)
        with self._lock:
            if key not in self._live:
                self._live[key] = make(), _Lifetime(graph)
            return self._live[key][0]

    def take_ended(self) -> list[Held]:
        with self._lock:
            ended = [key for key, (_, lifetime) in self._live.items() if lifetime.take_if_ended()]
            return [self._live.pop(key)[0] for key in ended]

    def close(self, release: Callable[[], None]) -> None:
        """Calls `release` once every graph is gone: now, or else from a thread that waits for them."""
        with self._lock:
            self.take_ended()
            live, self._live = list(self._live.values()), {}

        def outlast() -> None:
            while live:
                if live[-1][1].take_if_ended(wait=True):
                    live.pop()
            release()

        if live:
            # The collector may call this while it interrupts `threading` itself.
            _thread.start_new_thread(outlast, ())
        else:
            release()
