"""The memory of calls that were captured into callers' graphs. It lives as long as the graph does."""

import ctypes
from dataclasses import dataclass
from typing import Any

from kimectl.plan.model import Bucket
from kimectl.runtime.driver import check, cuda
from kimectl.runtime.resources import DeviceMemory

_libc = ctypes.CDLL(None)
_libc.malloc.restype = ctypes.c_void_p
_SEMAPHORE_BYTES = 64


class _Lifetime:
    """Tells when a graph and all its instances are gone.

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

    def take_if_ended(self) -> bool:
        """Once this is true, the object must not be used again."""
        ended = _libc.sem_trywait(self._semaphore) == 0
        if ended:
            _libc.free(self._semaphore)
        return bool(ended)


@dataclass(frozen=True)
class Workspace:
    bucket: int
    arena: DeviceMemory
    scratch: DeviceMemory


class Captures:
    def __init__(self) -> None:
        self._live: dict[tuple[int, int, int], tuple[Workspace, _Lifetime]] = {}
        self._spare: list[Workspace] = []  # their graphs are gone

    @property
    def workspaces(self) -> list[Workspace]:
        return [workspace for workspace, _ in self._live.values()] + self._spare

    def workspace(self, stream: Any, index: int, bucket: Bucket) -> Workspace:
        """Calls that one capture puts in one stream run in order, so they share it."""
        _, capture, graph, *_ = check(cuda.cuStreamGetCaptureInfo(stream))
        key = (int(capture), int(stream), index)
        if key not in self._live:
            self._find_spare()
            if found := next((each for each in self._spare if each.bucket == index), None):
                self._spare.remove(found)
            else:
                arena = DeviceMemory(bucket.arena_bytes, "a captured call's arena")
                found = Workspace(
                    index, arena, DeviceMemory(bucket.scratch_bytes, "a captured call's scratch")
                )
            self._live[key] = found, _Lifetime(graph)
        return self._live[key][0]

    def collect(self) -> None:
        """Frees what belonged to graphs that are gone. Freeing waits for the device, so no call does it."""
        self._find_spare()
        self._spare.clear()

    def close(self) -> None:
        for workspace in self.workspaces:
            workspace.arena.close()
            workspace.scratch.close()

    def _find_spare(self) -> None:
        for key in [key for key, (_, lifetime) in self._live.items() if lifetime.take_if_ended()]:
            self._spare.append(self._live.pop(key)[0])
