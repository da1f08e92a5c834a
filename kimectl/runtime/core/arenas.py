"""The memory for lines between launches, which all of a GPU's plans share.

Calls in one stream run in order, so they can use one arena whatever their plans. Streams take turns on a few.
"""

import ctypes
import threading
import time
from collections.abc import Hashable

from kimectl.base.sizes import round_up
from kimectl.runtime.core.captures import CallerGraphs
from kimectl.runtime.core.device import Context
from kimectl.runtime.core.driver import check, cuda, direct, failure, pointer
from kimectl.runtime.core.resources import LEGACY_STREAM, Event, allocated, out_of_memory

LEGACY = -1  # in place of that stream's id
MOST_ARENAS = 8  # as many streams as the driver has queues for
_CAPTURE_ARENAS = 2
_PAGE_BYTES, _PIECE_BYTES = 2 << 20, 32 << 20
_UNCONTESTED_SECONDS = 5.0


def identity_of(stream: int) -> int:
    """Of a stream that is not being captured. The driver gives a destroyed stream's handle to another."""
    return LEGACY if stream <= LEGACY_STREAM else int(check(cuda.cuStreamGetId(stream)))


class Tenancy:
    """A stream's turn on an arena. Whoever enqueues work there holds `lock`, and then calls `end_call`.

    The caller may destroy a stream at any time between calls, so only the legacy one is used outside them.
    """

    def __init__(self, arena: "Arena", stream: int, identity: int) -> None:
        self.stream, self.identity, self.lock = stream, identity, arena.lock
        self.handle, self.is_legacy = ctypes.c_void_p(stream), identity == LEGACY
        self.is_current, self.began = True, time.monotonic()
        self.is_claimed = False  # by `warm`, so no other stream takes the arena only because it is idle
        self._finished = Event()
        self._record = direct().cuEventRecord, pointer(int(self._finished.handle))

    def end_call(self) -> None:
        if not self.is_legacy:
            record, event = self._record
            if status := record(event, self.handle):
                raise failure(status)

    def mark(self) -> Event:
        """An event that follows all its calls so far."""
        if self.is_legacy:
            # This fails, and breaks nothing, where using the legacy stream would break another's capture.
            check(cuda.cuStreamIsCapturing(self.stream))
            self._finished.record(self.stream)
        return self._finished

    def is_idle(self) -> bool:
        """Calls in the legacy stream spare the time of an event, so it never counts as idle."""
        return not self.is_legacy and self._finished.has_ended()


class Arena:
    """It grows and shrinks at one address, so the graphs that are bound to it stay right."""

    def __init__(self, context: Context) -> None:
        self.address = self.bytes = 0
        self.lock = threading.RLock()
        self.tenancy: Tenancy | None = None
        self._gpu = context.gpu
        # Not `lock`: the collector may close a plan in a thread that holds another arena's.
        self._sizing = threading.RLock()
        self._needs: dict[Hashable, int] = {}
        self._pieces: list[int] = []  # where each starts

    def take(self, stream: int, identity: int) -> Tenancy:
        """Under `lock`. Later work in the stream comes after all that has used the arena."""
        if (last := self.tenancy) and last.identity == identity:
            return last
        tenancy = Tenancy(self, stream, identity)
        if last:
            last.mark().hold(stream)
            tenancy.end_call()
            last.is_current = False
        self.tenancy = tenancy
        return tenancy

    def reserve(self, holder: Hashable, size: int) -> None:
        with self._sizing:
            if size > self.bytes and size > (room := self.bytes + check(cuda.cuMemGetInfo())[0]):
                raise out_of_memory("an arena", size, room)  # before it takes all that there is
            before = self._needs.get(holder, 0)
            self._needs[holder] = max(size, before)
            try:
                while self.bytes < size:
                    self._add_piece(min(round_up(size - self.bytes, _PAGE_BYTES), _PIECE_BYTES))
            except BaseException:
                self._needs[holder] = before
                self._trim()
                raise

    def release(self, holder: Hashable) -> None:
        """Once the holder's work has ended."""
        with self._sizing:
            self._needs.pop(holder, None)
            self._trim()
            if not self._needs:
                self.tenancy = None

    def _add_piece(self, size: int) -> None:
        if not self.address:
            room = round_up(self._gpu.memory_bytes, _PIECE_BYTES)
            self.address = int(check(cuda.cuMemAddressReserve(room, _PAGE_BYTES, 0, 0)))
        kind, access = cuda.CUmemAllocationProp(), cuda.CUmemAccessDesc()
        kind.type = cuda.CUmemAllocationType.CU_MEM_ALLOCATION_TYPE_PINNED
        access.flags = cuda.CUmemAccess_flags.CU_MEM_ACCESS_FLAGS_PROT_READWRITE
        for place in (kind.location, access.location):
            place.type, place.id = cuda.CUmemLocationType.CU_MEM_LOCATION_TYPE_DEVICE, self._gpu.ordinal
        start = self.address + self.bytes
        piece = allocated(cuda.cuMemCreate(size, kind, 0), size, "an arena")
        try:
            check(cuda.cuMemMap(start, size, 0, piece, 0))
        finally:
            cuda.cuMemRelease(piece)  # the mapping keeps it
        self._pieces.append(self.bytes)
        self.bytes += size
        check(cuda.cuMemSetAccess(start, size, [access], 1))

    def _trim(self) -> None:
        while self._pieces and self._pieces[-1] >= max(self._needs.values(), default=0):
            end, self.bytes = self.bytes, self._pieces.pop()
            cuda.cuMemUnmap(self.address + self.bytes, end - self.bytes)  # after a fault, nothing can be


class ArenaPool:
    def __init__(self, context: Context) -> None:
        self.arenas = tuple(Arena(context) for _ in range(MOST_ARENAS))
        self.capture_arenas = tuple(Arena(context) for _ in range(_CAPTURE_ARENAS))
        self._ordinal = context.gpu.ordinal
        self._lent = CallerGraphs[Arena | None]()

    @property
    def bytes(self) -> int:
        """With what the driver holds for graphs that allocate, be they ours or another library's."""
        reserved = cuda.CUgraphMem_attribute.CU_GRAPH_MEM_ATTR_RESERVED_MEM_CURRENT
        owned = int(check(cuda.cuDeviceGetGraphMemAttribute(self._ordinal, reserved)))
        return owned + sum(arena.bytes for arena in (*self.arenas, *self.capture_arenas))

    def lend_to_capture(self, stream: int) -> Arena | None:
        """For all that this stream's present capture holds, whatever the plans, until its graph is gone."""

        def find() -> Arena | None:
            self._lent.take_ended()
            return next((each for each in self.capture_arenas if each not in self._lent.held), None)

        return self._lent.hold(stream, None, find)

    def choose(self, identity: int, present: Arena | None) -> Arena:
        """For a stream's next call. To leave `present` is to build its graphs again, so that must stay rare.

        Any choice is safe, since `take` orders the streams. A poor one only makes them wait for each other.
        """
        held = {arena: tenancy for arena in self.arenas if arena.bytes and (tenancy := arena.tenancy)}
        if present and (present not in held or held[present].identity == identity or held[present].is_idle()):
            return present
        empty = [arena for arena in self.arenas if arena not in held]
        own = [arena for arena in held if held[arena].identity == identity]
        idle = [arena for arena in held if held[arena].is_idle()]
        if present:
            quiet = [arena for arena in idle if time.monotonic() - held[arena].began > _UNCONTESTED_SECONDS]
            return [*(own + empty if empty else quiet), present][0]
        unclaimed = sorted((each for each in idle if not held[each].is_claimed), key=lambda each: -each.bytes)
        oldest = sorted(held, key=lambda arena: (held[arena].is_legacy, held[arena].began))
        return (own + unclaimed + empty + idle + oldest)[0]


_pools: dict[Context, ArenaPool] = {}


def pool_of(context: Context) -> ArenaPool:
    return _pools.get(context) or _pools.setdefault(context, ArenaPool(context))
