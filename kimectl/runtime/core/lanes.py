"""What a plan keeps for each stream that calls it. A new stream takes over from one that is done."""

from dataclasses import dataclass, field
from typing import Any

from kimectl.runtime.core.arenas import LEGACY, Arena, Tenancy
from kimectl.runtime.core.fixed import FixedGraph
from kimectl.runtime.core.graphs import Chain
from kimectl.runtime.core.resources import FaultRecord

Words = tuple[int, ...]

MOST_LANES = 32
_MOST_GRAPHS, _MOST_SIGHTINGS, _MOST_UNREAD = 64, 1024, 1024
# A graph costs as much to build as tens of plain calls. With no room left, a call must repay that first.
_REPEATS, _REPEATS_TO_DISPLACE = 3, 256


@dataclass(eq=False)
class Lane:
    arena: Arena
    tenancy: Tenancy  # of its last call
    faults: FaultRecord | None  # for a program that can report any
    # By bucket, once its memory is reserved: the addresses of its lines, its scratch and its faults.
    bases: dict[int, tuple[int, int, int]] = field(default_factory=dict)
    fixed: dict[int, FixedGraph] = field(default_factory=dict)  # by bucket, for a program with movers
    graphs: dict[Words, Chain] = field(default_factory=dict)
    sightings: dict[Words, int] = field(default_factory=dict)
    # It has run since the last refit or reset, and is ordered after that. With state, only one lane is.
    active: bool = False
    is_claimed: bool = False  # by `warm`

    def is_worth_a_graph(self, words: Words) -> bool:
        """Counts a call that has none."""
        if len(self.sightings) >= _MOST_SIGHTINGS:
            self.sightings.clear()
        count = self.sightings[words] = self.sightings.get(words, 0) + 1
        return count >= (_REPEATS if len(self.graphs) < _MOST_GRAPHS else _REPEATS_TO_DISPLACE)

    def remember(self, words: Words, graph: Chain) -> None:
        self.sightings.pop(words, None)
        self.graphs[words] = graph
        if len(self.graphs) > _MOST_GRAPHS:
            del self.graphs[next(iter(self.graphs))]

    def move_to(self, arena: Arena) -> None:
        bound: tuple[dict[Any, Any], ...] = self.bases, self.fixed, self.graphs
        for each in bound:
            each.clear()
        self.arena = arena

    def take_fault(self) -> str:
        """The message of any fault that its calls have reported so far. Only then does it wait for them."""
        if not (self.faults and self.faults.words[0]):
            return ""
        self.tenancy.mark().synchronize()
        return self.faults.take()


class Lanes(dict[int, Lane]):
    """By their streams' identities, the oldest first."""

    def __init__(self) -> None:
        self._unread: dict[int, str] = {}  # the faults of streams that have lost their lanes

    def take_spare(self) -> Lane | None:
        """One whose work has ended. It waits for the oldest only if there is no room for another."""
        sides = [key for key in self if key != LEGACY]
        idle = (key for key in sides if not self[key].is_claimed and self[key].tenancy.is_idle())
        if (key := next(idle, None)) is None:
            if len(self) < MOST_LANES:
                return None
            key = next((key for key in sides if self[key].tenancy.is_idle()), sides[0])
            self[key].tenancy.mark().synchronize()
        lane = self.pop(key)
        if fault := lane.take_fault():
            self._unread.setdefault(key, fault)
            if len(self._unread) > _MOST_UNREAD:
                del self._unread[next(iter(self._unread))]
        lane.active = lane.is_claimed = False
        return lane

    def take_fault(self, identity: int) -> str:
        return self._unread.pop(identity, "") or (self[identity].take_fault() if identity in self else "")
