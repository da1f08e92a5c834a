"""A decoder's steps: sequences that own pages of the cache, and their new tokens packed into one call.

A KeyboardInterrupt can come between any two lines. So no page is ever handed back: the free ones are those
that no open sequence holds, and are counted again when they run short.
"""

import threading
import weakref
from array import array
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple, Self

import numpy as np

from kimectl.base.dtypes import Array
from kimectl.base.errors import InputError, KimeError
from kimectl.base.sizes import ceil_div, resolve
from kimectl.models.sampling import Sampling
from kimectl.plan.model import Plan
from kimectl.runtime.loaded import LoadedPlan
from kimectl.runtime.ring import SLOTS, ring_of

# In the order in which `Stepper._fill` takes them.
_BY_TOKEN = ("input_ids", "position_ids", "carried")
_BY_ROW = ("ends", "lengths", "logit_rows", "temperature", "top_k", "top_p", "seeds", "page_table")
INPUTS = {*_BY_TOKEN, *_BY_ROW, "previous_ids"}
STALE = "was refitted or reset while the sequence was running, so its cached tokens are lost; start it again"
_INTERRUPTED = InputError("the step was interrupted")


@dataclass(frozen=True)
class Limits:
    """What a decoder's plan can hold."""

    tokens: int  # in a step
    rows: int  # of logits in a step, and so its sequences
    vocabulary: int
    page_size: int
    page_bytes: int  # over all the layers
    longest: int  # the tokens of a sequence
    held: int  # the most pages that a sequence needs at once
    narrowest: int | None = None  # of the layers' windows

    @classmethod
    def of(cls, plan: Plan, longest: int, windows: Sequence[int]) -> Self:
        """`windows` has the keys that a query sees in each layer, where that is known."""
        largest = plan.programs[0].buckets[-1].dims
        shapes = {each.name: resolve(each.shape, largest) for each in (*plan.inputs, *plan.outputs)}
        tokens, page_size = largest["tokens"], resolve(plan.state[0].shape, plan.state_dims)[2]
        longest = min(longest, shapes["page_table"][1] * page_size)
        # A step reads a window before its first token, and may start anywhere in a page.
        reach = min(longest, max(windows, default=longest) + tokens + page_size)
        return cls(
            tokens,
            min(largest["sequences"], *shapes["previous_ids"]),
            shapes["logits"][1],
            page_size,
            sum(each.bytes({"pages": 1}) for each in plan.state),
            longest,
            ceil_div(reach, page_size),
            min(windows, default=None),
        )

    def pages(self, tokens: int) -> int:
        return ceil_div(tokens, self.page_size)


@dataclass(eq=False, slots=True)
class Flight:
    """A step that was launched."""

    slot: int
    rows: int = 0
    ids: list[int] | None = None  # once they have been read
    error: KimeError | None = _INTERRUPTED


class CachedSequence:
    """A sequence's tokens in the cache. Its pages are free again once it is closed or dropped."""

    def __init__(self, owner: "Stepper", sampling: Sampling) -> None:
        self._owner, self._sampling = owner, sampling
        self._table = array("i")  # under a window it goes round the pages that it holds
        self._length = 0
        self._flight: Flight | None = None  # its last step,
        self._row = 0  # and its place in that step's ids
        self._closed = ""  # why, if it is

    @property
    def length(self) -> int:
        """The number of tokens that it has been fed."""
        return self._length

    def close(self) -> None:
        self._closed = self._closed or "it is closed"

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def __repr__(self) -> str:
        return f"<kimectl sequence of {self._length} tokens>"


class Feed(NamedTuple):
    """A sequence's part of a step."""

    sequence: CachedSequence
    ids: Array | None = None  # None stands for the id that its last step chose
    rows: int = 1  # how many of its last tokens give logits
    positions: Array | None = None  # by default they go on from its length


class Stepper:
    """Its callers hold `lock`."""

    def __init__(self, plan: LoadedPlan, limits: Limits) -> None:
        self.plan, self.limits, self.lock = plan, limits, threading.RLock()
        self.pages = plan.state_dims["pages"]
        self.epoch = plan.refits, plan.resets  # that of the cache's contents
        self.ring = ring_of(plan)
        self._free = list(reversed(range(self.pages)))
        self._holders = weakref.WeakSet[CachedSequence]()
        self._views = [
            [slot[name].reshape(-1).data for name in _BY_TOKEN + _BY_ROW] for slot in self.ring.slots
        ]
        self._width = self.ring.slots[0]["page_table"].shape[1]
        self._counting = np.arange(limits.longest)
        self._flights = [Flight(slot, ids=[]) for slot in range(SLOTS)]
        self._latest = self._flights[-1]
        self._launching = False

    def renew(self) -> None:
        """Closes the sequences that a refit or a reset has left stale, and makes the plan usable again."""
        plan = self.plan
        if self.epoch != (plan.refits, plan.resets):
            refits = plan.refits
            for sequence in self._holders:
                if sequence._length:
                    sequence._closed = sequence._closed or f"{plan.name} {STALE}"
            plan.reset()
            self.epoch = refits, plan.resets

    def free_pages(self) -> int:
        held = self.limits.held
        return self.pages - sum([min(len(each._table), held) for each in self._holders if not each._closed])

    def reserve(self, lengths: Mapping[CachedSequence, int]) -> bool:
        """Gives each the pages for that length, or else gives none."""
        limits = self.limits
        short = [
            (sequence, entries, max(0, min(entries, limits.held) - len(sequence._table)))
            for sequence, length in lengths.items()
            if (entries := limits.pages(length)) > len(sequence._table)
        ]
        if (wanted := sum(count for _, _, count in short)) > len(self._free):
            if wanted > self.free_pages():
                return False
            self._sweep()
        for sequence, entries, count in short:
            self._holders.add(sequence)
            table, rest = sequence._table, len(self._free) - count
            taken, self._free[rest:] = self._free[rest:], []
            table.extend(taken)
            for index in range(len(table), entries):
                table.append(table[index - limits.held])
        return True

    def step(self, given: Mapping[CachedSequence, Array | None], logits: str | None) -> "Step":
        """Checks a caller's step, finds its pages, and launches it. A refused step changes nothing."""
        limits, name = self.limits, self.plan.name
        self.renew()
        feeds, lengths, rows, tokens, stop = [], {}, {}, 0, 0
        for index, (sequence, ids) in enumerate(given.items()):
            count = 1 if ids is None else len(ids)
            if cause := self._objection(sequence, ids, count):
                raise InputError(f"the step cannot take sequence {index}: {cause}")
            feeds.append(feed := Feed(sequence, ids, count if logits == "all" else 1))
            lengths[sequence], tokens = sequence._length + count, tokens + count
            rows[sequence] = slice(stop, stop := stop + feed.rows)
        if tokens > limits.tokens or stop > limits.rows:
            raise InputError(
                f"the step has {tokens} tokens and {stop} rows of logits, but {name} takes at most "
                f"{limits.tokens} and {limits.rows}; divide it"
            )
        if not self.reserve(lengths):
            raise self.full("the step")
        if any(sequence._closed for sequence in given):  # its pages may have gone to one of the others
            raise InputError("another thread closed a sequence of the step")
        flight = self.launch(feeds, logits is not None)
        kept = {each: self.ring.logits[part].copy() for each, part in rows.items()} if logits else None
        return Step(self, flight, rows, kept)

    def launch(self, feeds: Sequence[Feed], logits: bool = False) -> Flight:
        """The feeds fit, and have their pages. With `logits` it waits, and the ring then holds them."""
        if self._launching:
            self.ring.settle()
        slot = (self._latest.slot + 1) % SLOTS
        self._land(self._flights[slot])
        if logits:
            self.ring.keep_logits(sum(feed.rows for feed in feeds))
        self._launching, flight = True, Flight(slot)
        try:
            tokens, flight.rows = self._fill(feeds, flight)
            self.ring.launch(slot, tokens, flight.rows, logits)
            if self.epoch != (self.plan.refits, self.plan.resets):
                raise InputError(f"{self.plan.name} {STALE}")
        except KimeError as error:
            flight.error = self._spoil(error)
            raise
        self._latest = self._flights[slot] = flight
        flight.error, self._launching = None, False
        if logits:
            self.read(flight)
        return flight

    def read(self, flight: Flight) -> list[int]:
        """The id of each row, waiting for them if it must."""
        self._land(flight)
        if flight.error:
            raise anew(flight.error)
        assert flight.ids
        return flight.ids

    def settle(self) -> None:
        """Waits for every step, so that no fault is left for a later one."""
        for flight in self._flights:
            self._land(flight)

    def full(self, subject: str) -> InputError:
        size = self.limits.page_size
        return InputError(
            f"the cache of {self.plan.name} is too full for {subject}: open sequences leave "
            f"{self.free_pages() * size} of its {self.pages * size} tokens; close some, or load it with a "
            "larger cache_tokens"
        )

    def _objection(self, sequence: CachedSequence, ids: Array | None, count: int) -> str:
        if sequence._owner is not self:
            return "it belongs to another model"
        if sequence._closed:
            return sequence._closed
        if (flight := sequence._flight) is None and ids is None:
            return "it has had no step, so there is no id for None to stand for"
        if flight and ids is None and flight is not self._latest:
            self._land(flight)
        if flight and flight.error:
            return f"its last step failed ({flight.error}); start it again"
        if sequence._length + count > self.limits.longest:
            return (
                f"it would have {sequence._length + count} tokens, but {self.plan.name} has positions for "
                f"{self.limits.longest}"
            )
        return ""

    def _fill(self, feeds: Sequence[Feed], flight: Flight) -> tuple[int, int]:
        """Gives the numbers of tokens and rows. Memoryviews take one value in a third of NumPy's time."""
        ids, positions, carried, *by_row = self._views[flight.slot]
        ends, lengths, logit_rows, temperature, top_k, top_p, seeds, tables = by_row
        arrays, latest, width = self.ring.slots[flight.slot], self._latest, self._width
        end = row = 0
        for sequence, given, rows, places in feeds:
            start, length = end, sequence._length
            if given is None:
                end += 1
                positions[start] = length
                if (last := sequence._flight) is latest and not latest.error:
                    ids[start], carried[start] = 0, sequence._row
                else:
                    assert last
                    ids[start], carried[start] = self.read(last)[sequence._row], -1
            else:
                end += len(given)
                if places is None:
                    places = self._counting[length : length + end - start]
                arrays["input_ids"][start:end] = given
                arrays["position_ids"][start:end] = places
                arrays["carried"][start:end] = -1
            if rows > 1:  # each further row of logits is an empty sequence
                empty = slice(row, row := row + rows - 1)
                for name, value in {
                    "ends": start,
                    "lengths": 0,
                    "temperature": 0,
                    "top_k": 0,
                    "top_p": 1,
                }.items():
                    arrays[name][empty] = value
                arrays["logit_rows"][empty] = range(end - rows, end - 1)
            sampling, table, length = sequence._sampling, sequence._table, length + end - start
            ends[row], lengths[row], logit_rows[row] = end, length, end - 1
            temperature[row], top_k[row], top_p[row], key = sampling  # type: ignore[call-overload]
            seeds[row] = key and sampling.seed_at(length)
            tables[row * width : row * width + len(table)] = table
            sequence._flight, sequence._row, sequence._length = flight, row, length
            row += 1
        return end, row

    def _land(self, flight: Flight) -> None:
        if flight.ids is None and not flight.error:
            try:
                self.ring.wait(flight.slot)
                flight.ids = self.ring.slots[flight.slot]["next_ids"][: flight.rows].tolist()
            except KimeError as error:
                self._spoil(error)

    def _spoil(self, error: KimeError) -> KimeError:
        """A fault does not say which of the unread steps it came from."""
        kept = anew(error)
        for flight in self._flights:
            if flight.ids is None:
                flight.error = flight.error or kept
        return kept

    def _sweep(self) -> None:
        is_free = np.ones(self.pages, bool)
        for sequence in list(self._holders):
            if sequence._closed:
                self._holders.discard(sequence)
            else:
                is_free[sequence._table[: self.limits.held]] = False
        self._free = np.flatnonzero(is_free)[::-1].tolist()


class Step:
    """A step that has been started."""

    def __init__(
        self,
        stepper: Stepper,
        flight: Flight,
        rows: Mapping[CachedSequence, slice],
        logits: dict[CachedSequence, Array] | None,
    ) -> None:
        self._stepper, self._flight, self._rows = stepper, flight, rows
        self.logits = logits

    @cached_property
    def ids(self) -> dict[CachedSequence, int]:
        """The id that was chosen to follow each sequence. Reading it waits for the step."""
        with self._stepper.lock:
            ids = self._stepper.read(self._flight)
        return {sequence: ids[part.stop - 1] for sequence, part in self._rows.items()}


def anew(error: KimeError, place: str = "") -> KimeError:
    """A copy with no traceback, which would keep sequences alive and be shared between threads."""
    return type(error)(f"{place}{error}")
