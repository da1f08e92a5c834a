"""Timing graphs of back-to-back calls with device events."""

import statistics
from collections.abc import Callable, Hashable, Mapping, Sequence
from dataclasses import dataclass
from typing import TypeVar

from kimectl.bench.station import Station
from kimectl.runtime.driver import check, cuda
from kimectl.runtime.resources import Event, Graph

Key = TypeVar("Key", bound=Hashable)

# Round figures for a recent GPU. They only size graphs and samples.
_FLOPS_A_MICROSECOND, _BYTES_A_MICROSECOND = 7e8, 3e6


def rough_microseconds(flops: int, moved: int) -> float:
    return max(flops / _FLOPS_A_MICROSECOND, moved / _BYTES_A_MICROSECOND) + 2


@dataclass(frozen=True)
class Replay:
    """`launch` puts `calls` calls in the station's stream."""

    launch: Callable[[], None]
    calls: int
    keep: object = None  # owns the memory that they use


def graph_replay(station: Station, enqueue: Callable[[], None], calls: int, keep: object = None) -> Replay:
    graph = Graph.capture(station.stream, enqueue)
    return Replay(lambda: graph.launch(station.stream.handle), calls, keep)


class Timer:
    def __init__(self, station: Station) -> None:
        self._stream, self._start, self._end = station.stream.handle, Event(timing=True), Event(timing=True)

    def sample(self, replay: Replay, repeats: int) -> float:
        """Microseconds a call. An untimed replay goes first, so that the GPU is busy when timing starts."""
        replay.launch()
        self._start.record(self._stream)
        for _ in range(repeats):
            replay.launch()
        self._end.record(self._stream)
        self._end.synchronize()
        return (
            float(check(cuda.cuEventElapsedTime(self._start.handle, self._end.handle)))
            * 1e3
            / (repeats * replay.calls)
        )

    def repeats(self, replay: Replay, milliseconds: float) -> int:
        """How many replays fill a sample of this length."""
        return max(1, round(milliseconds * 1e3 / max(self.sample(replay, 1) * replay.calls, 1)))

    def race(
        self, replays: Mapping[Key, Replay], rounds: int, milliseconds: float = 0
    ) -> dict[Key, list[float]]:
        """A sample of each in every round. They take turns, forwards and back, so that all see the same clocks.

        With no length given, a sample is one replay.
        """
        repeats = {
            key: self.repeats(replay, milliseconds) if milliseconds else 1 for key, replay in replays.items()
        }
        samples: dict[Key, list[float]] = {key: [] for key in replays}
        for turn in range(rounds):
            for key in list(replays)[:: -1 if turn % 2 else 1]:
                samples[key].append(self.sample(replays[key], repeats[key]))
        return samples


def ranking(samples: Mapping[Key, Sequence[float]]) -> list[Key]:
    """The fastest first, by medians."""
    return sorted(samples, key=lambda key: statistics.median(samples[key]))
