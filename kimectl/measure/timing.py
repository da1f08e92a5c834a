"""Timing graphs of successive calls with device events."""

import itertools
import random
import statistics
from collections.abc import Callable, Hashable, Mapping, Sequence
from dataclasses import dataclass
from typing import TypeVar

from kimectl.base.sizes import ceil_div
from kimectl.runtime.core.driver import check, cuda
from kimectl.runtime.core.resources import CudaGraph, Event
from kimectl.verify.buffers import Enqueue, GuardedBuffers
from kimectl.verify.plan_under_test import PlanUnderTest
from kimectl.verify.tools import DeviceTools

Key = TypeVar("Key", bound=Hashable)

# Round figures for a recent GPU. They only size graphs and samples.
_FLOPS_A_MICROSECOND, _BYTES_A_MICROSECOND = 7e8, 3e6
_TICKS = 128
_LEAST_MICROSECONDS = 0.01  # reports hold positive times only


def rough_microseconds(flops: int, moved: int) -> float:
    return max(flops / _FLOPS_A_MICROSECOND, moved / _BYTES_A_MICROSECOND) + 2


def shuffled_rounds(entrants: Sequence[Key], rounds: int) -> list[Key]:
    """At the power limit the clock swings within tens of milliseconds, which a fixed order can follow."""
    shuffler = random.Random(0)
    return [each for _ in range(rounds) for each in shuffler.sample(entrants, len(entrants))]


@dataclass(frozen=True)
class Replay:
    """`launch` puts `calls` calls in the tools' stream."""

    launch: Callable[[], None]
    calls: int
    keep: object = None  # owns the memory that they use


def graph_replay(tools: DeviceTools, enqueue: Callable[[], None], calls: int, keep: object = None) -> Replay:
    graph = CudaGraph.capture(tools.stream, enqueue)
    return Replay(lambda: graph.launch(tools.stream.handle), calls, keep)


def rotations_for(period: int, microseconds: float) -> int:
    """Enough for 32 calls or more, unless fewer of this length fill two milliseconds."""
    return ceil_div(max(2, min(32, int(2000 / max(microseconds, 1)))), period)


def rotating_calls(guarded: GuardedBuffers, microseconds: float) -> list[dict[str, int]]:
    """Addresses for whole rotations."""
    return guarded.rotation * rotations_for(len(guarded.rotation), microseconds)


def calls_replay(guarded: GuardedBuffers, enqueue: Enqueue, microseconds: float) -> Replay:
    """A graph of successive calls, of about `microseconds` each."""
    calls = rotating_calls(guarded, microseconds)

    def enqueue_all() -> None:
        for number, addresses in enumerate(calls):
            enqueue(addresses)
            guarded.end_call(number / len(calls))

    return graph_replay(guarded.reference.tools, enqueue_all, len(calls), keep=guarded)


def plan_replay(tested: PlanUnderTest) -> Replay:
    guarded, microseconds = tested.guarded, rough_microseconds(tested.flops, tested.bytes)
    if not tested.program.movers:
        return calls_replay(guarded, tested.enqueue, microseconds)
    # One graph of many calls would hide the gaps around each call's own.
    calls = tested.fixed_calls() * (len(rotating_calls(guarded, microseconds)) // len(guarded.rotation))

    def launch() -> None:
        for call in calls:
            call()
            guarded.end_call()

    return Replay(launch, len(calls), keep=tested)


class Timer:
    def __init__(self, tools: DeviceTools) -> None:
        self._tools, self._stream = tools, tools.stream.handle
        self._events: list[Event] = []

    def series(
        self, turns: Sequence[tuple[Replay, int]], meanwhile: Callable[[], None] = lambda: None
    ) -> list[float]:
        """Microseconds a call in each turn of so many replays. After an untimed one, the GPU never idles."""
        self._events += [Event(timing=True) for _ in range(len(self._events), len(turns) + 1)]
        turns[0][0].launch()
        self._events[0].record(self._stream)
        for (replay, repeats), event in zip(turns, self._events[1:], strict=False):
            for _ in range(repeats):
                replay.launch()
            event.record(self._stream)
        meanwhile()
        self._events[len(turns)].synchronize()
        return [
            check(cuda.cuEventElapsedTime(start.handle, end.handle)) * 1e3 / (repeats * replay.calls)
            for (replay, repeats), (start, end) in zip(turns, itertools.pairwise(self._events), strict=False)
        ]

    def sample(self, replay: Replay, repeats: int) -> float:
        return self.series([(replay, repeats)])[0]

    def repeats(self, replay: Replay, milliseconds: float) -> int:
        """How many replays fill a sample of this length."""
        return max(1, round(milliseconds * 1e3 / max(self.sample(replay, 1) * replay.calls, 1)))

    def race(
        self, replays: Mapping[Key, Replay], rounds: int, milliseconds: float = 0
    ) -> dict[Key, list[float]]:
        """A sample of each in every round. With no length given, a sample is one replay.

        A first round is discarded: it runs on a GPU that has not yet warmed to the work.
        """
        order = shuffled_rounds(list(replays), rounds + 1)
        samples: dict[Key, list[float]] = {key: [] for key in replays}
        for key, time in zip(order, self.in_order(replays, order, milliseconds), strict=True):
            samples[key].append(time)
        return {key: times[1:] for key, times in samples.items()}

    def in_order(
        self, replays: Mapping[Key, Replay], order: Sequence[Key], milliseconds: float
    ) -> list[float]:
        """A sample of about this length for each key in `order`."""
        repeats = {
            key: self.repeats(each, milliseconds) if milliseconds else 1 for key, each in replays.items()
        }
        return self.series([(replays[key], repeats[key]) for key in order])

    def race_apart(
        self, replays: Mapping[str, Replay], rounds: int, milliseconds: float
    ) -> dict[str, list[float]]:
        """For replays with a tick after each call. The ticks' own time is taken off."""

        def ticks() -> None:
            for _ in range(_TICKS):
                self._tools.tick()

        # Among the others, ticks would rest the GPU, and raise the clock of whichever came next.
        alone = {None: graph_replay(self._tools, ticks, _TICKS)}
        tick = statistics.median(self.race(alone, rounds, milliseconds / rounds)[None])
        samples = self.race(replays, rounds, milliseconds)
        return {name: [max(time - tick, _LEAST_MICROSECONDS) for time in samples[name]] for name in replays}


def ranking(samples: Mapping[Key, Sequence[float]]) -> list[Key]:
    """The fastest first, by medians."""
    return sorted(samples, key=lambda key: statistics.median(samples[key]))
