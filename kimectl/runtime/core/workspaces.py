"""One plan's part in the GPU's arenas: what its eager and its captured calls have reserved."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass

from kimectl.base.errors import KimeError
from kimectl.base.sizes import round_up
from kimectl.runtime.core.arenas import Arena, pool_of
from kimectl.runtime.core.captures import CallerGraphs
from kimectl.runtime.core.device import Context
from kimectl.runtime.core.driver import cuda
from kimectl.runtime.core.resources import allocated

ALIGNMENT = 1024


@dataclass(frozen=True)
class Room:
    """The bytes that a call needs. Its lines come first, then its scratch, and then any copies of views."""

    lines: int
    scratch: int
    copies: int = 0

    @property
    def scratch_start(self) -> int:
        return round_up(self.lines, ALIGNMENT)

    @property
    def copies_start(self) -> int:
        return self.scratch_start + round_up(self.scratch, ALIGNMENT)

    @property
    def bytes(self) -> int:
        if self.copies:
            return self.copies_start + self.copies
        return self.scratch_start + self.scratch if self.scratch else self.lines


@dataclass(eq=False)
class Share:
    """The most that calls have needed of an arena, or with none, of memory that a caller's graph owns."""

    arena: Arena | None
    plans: int = 0
    scratch: int = 0

    def reserve(self, room: Room) -> None:
        if self.arena:
            self.arena.reserve(self, room.bytes)
        self.plans, self.scratch = max(self.plans, room.lines + room.copies), max(self.scratch, room.scratch)

    def release(self) -> None:
        if self.arena:
            self.arena.release(self)


@dataclass(eq=False)
class _Capture:
    share: Share | None = None  # once a call in it has needed memory


class Workspaces:
    def __init__(self, context: Context) -> None:
        self._context, self.pool = context, pool_of(context)
        self.eager: dict[Arena, Share] = {}
        self._captured: dict[Arena | None, Share] = {}
        self._graphs = CallerGraphs[_Capture]()

    def reserve(self, arena: Arena, room: Room) -> None:
        if room.bytes:
            self.eager.setdefault(arena, Share(arena)).reserve(room)

    @contextmanager
    def capturing(self, stream: int, room: Room) -> Iterator[int]:
        """Gives the address of a captured call's room.

        Nothing here can know which graphs will be replayed at once. So once the pool has no arena to lend,
        the graph allocates: the driver gives one memory to the graphs that are replayed in one stream.
        """
        self._graphs.take_ended()
        capture = self._graphs.hold(stream, None, _Capture)
        if not room.bytes:
            yield 0
            return
        arena = self.pool.lend_to_capture(stream)
        capture.share = self._captured.setdefault(arena, Share(arena))
        capture.share.reserve(room)
        if arena:
            yield arena.address
            return
        size = room.bytes + ALIGNMENT
        owned = allocated(cuda.cuMemAllocAsync(size, stream), size, "a captured call's arena")
        try:
            yield round_up(int(owned), ALIGNMENT)
        finally:
            cuda.cuMemFreeAsync(owned, stream)

    def is_captured(self) -> bool:
        self._graphs.take_ended()
        return bool(self._graphs.held)

    def bytes(self) -> tuple[int, int]:
        """Of lines and of scratch. First it frees what only dead graphs had, which no call would wait for."""
        self._graphs.take_ended()
        self._release_all_but(self._graphs.held)
        shares = [*self.eager.values(), *self._captured.values()]
        return sum(each.plans for each in shares), sum(each.scratch for each in shares)

    def close(self, release: Callable[[], None]) -> None:
        """Once the eager calls have ended. `release` is called when the last graph is gone."""
        while self.eager:
            self.eager.popitem()[1].release()

        def release_all() -> None:
            release()
            with suppress(KimeError), self._context:
                self._release_all_but([])

        self._graphs.close(release_all)

    def _release_all_but(self, captures: Sequence[_Capture]) -> None:
        for share in set(self._captured.values()) - {each.share for each in captures}:
            self._captured.pop(share.arena).release()
            if not share.arena:
                cuda.cuDeviceGraphMemTrim(self._context.gpu.ordinal)
