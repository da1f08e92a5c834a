"""A program's launches as each kind of call needs them, and the bounded caches of their bindings."""

from collections.abc import Mapping, Sequence
from functools import lru_cache
from typing import NamedTuple

from kimectl.base.sizes import Size, combine
from kimectl.plan import wire
from kimectl.plan.launch import Launch
from kimectl.plan.model import Program
from kimectl.runtime.core.binding import buffer_addresses, fixed_addresses
from kimectl.runtime.core.fixed import FixedGraph
from kimectl.runtime.core.lanes import Words
from kimectl.runtime.core.launch import AnyLauncher, ModuleTable
from kimectl.runtime.core.rebinding import Rebinder, can_rebind
from kimectl.runtime.core.strided import Copy, pitch_name, pitched

Bases = tuple[int, int, int]  # the addresses of a call's lines, its scratch and its faults
_BASES = "$lines", "$scratch", wire.FAULT
_MOST_ROUTES, _MOST_SIZES = 64, 16


class BoundCall(NamedTuple):
    """A checked call.

    Its `words` are its bucket's dims, and then the address of each input and each output. If TMA reads some
    view in place, two more follow for each input: the bytes of a row and its pitch, or zeros.
    """

    bucket: int
    words: Words
    copies: tuple[Copy, ...] = ()


class Routes:
    """It serves one thread at a time. `addresses` has all the buffers that belong to no call."""

    def __init__(
        self, program: Program, tensors: Sequence[str], code: ModuleTable, addresses: Mapping[str, int]
    ) -> None:
        dims = list(program.buckets[0].dims)
        self._program, self._code, self._addresses = program, code, addresses
        self._dims, self._tensors, self._plain_words = dims, tensors, len(dims) + len(tensors)
        self._rebinders: dict[int | Words, Rebinder | None] = {}

        @lru_cache(maxsize=_MOST_ROUTES)
        def launches(bucket: int, rows: Words) -> list[Launch] | None:
            found: list[Launch] | None = [step.launch for step in program.buckets[bucket].steps]
            for tensor, row in zip(tensors, rows, strict=False):
                found = pitched(found, tensor, row) if row and found else found
            return found

        @lru_cache(maxsize=_MOST_SIZES)
        def launchers(bucket: int, sizes: Words, views: Words) -> list[AnyLauncher]:
            named = dict(zip(dims, sizes, strict=True))
            named |= dict(zip(map(pitch_name, tensors), views[1::2], strict=False))
            return [code.launcher(each, named) for each in launches(bucket, views[::2]) or ()]

        self._launches, self._launchers = launches, launchers

    def reads_in_place(self, bucket: int, place: int, row: int) -> bool:
        """Whether the input at this place may have gaps between rows of so many bytes. Any thread may ask."""
        return not self._program.movers and bool(self._launches(bucket, (0,) * place + (row,)))

    def launchers(self, bucket: int, words: Words, bases: Bases) -> tuple[list[AnyLauncher], dict[str, int]]:
        """With the addresses to give them."""
        count = len(self._dims)
        given = dict(zip(self._tensors, words[count:], strict=False))
        launchers = self._launchers(bucket, words[:count], words[self._plain_words :])
        return launchers, self._buffers(bucket, bases) | given

    def rebinder(self, bucket: int, words: Words) -> Rebinder | None:
        key = (bucket, *words[self._plain_words :: 2]) if len(words) > self._plain_words else bucket
        if key not in self._rebinders:
            if len(self._rebinders) >= len(self._program.buckets) + _MOST_ROUTES:
                self.drop_rebinders()
            self._rebinders[key] = self._new_rebinder(bucket, words[self._plain_words :: 2])
        return self._rebinders[key]

    def drop_rebinders(self) -> None:
        self._rebinders.clear()

    def fixed_graph(self, bucket: int, bases: Bases) -> FixedGraph:
        assert self._program.movers
        own = self._program.buckets[bucket]
        addresses = self._buffers(bucket, bases) | fixed_addresses(own, bases[0])
        return FixedGraph(self._code, self._program.movers, own, addresses)

    def _buffers(self, bucket: int, bases: Bases) -> dict[str, int]:
        lines, scratch, faults = bases
        placed = buffer_addresses(self._program.buckets[bucket], lines, scratch)
        return {**placed, **self._addresses, wire.FAULT: faults}

    def _new_rebinder(self, bucket: int, rows: Words) -> Rebinder | None:
        if not can_rebind(launches := self._launches(bucket, rows) or []):
            return None
        buffers: dict[str, Size] = {
            each.name: combine("+", _BASES[each.scratch], each.offset)
            for each in self._program.buckets[bucket].buffers
        }
        buffers |= {**self._addresses, wire.FAULT: wire.FAULT, wire.SIZES: 0}
        buffers |= {tensor: wire.given(tensor) for tensor in self._tensors}
        views = [
            name for tensor in self._tensors[: len(rows)] for name in (f"$row {tensor}", pitch_name(tensor))
        ]
        names = [*self._dims, *map(wire.given, self._tensors), *views]
        return Rebinder(
            self._code, launches, names, range(len(self._dims), self._plain_words), buffers, _BASES
        )
