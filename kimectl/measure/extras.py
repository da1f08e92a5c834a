"""What `bench` measures beside the back-to-back time of a call: its latency and its energy."""

import itertools
import statistics
import time
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from typing import Any

from kimectl.measure.sensors import Sensors
from kimectl.measure.timing import Replay, Timer
from kimectl.runtime.core.resources import CudaGraph, Stream
from kimectl.verify.buffers import Enqueue, GuardedBuffers

LATENCY_CALLS = 7
_SETTLING_SECONDS, _ENERGY_SECONDS, _BURST_MILLISECONDS = 0.5, 1.0, 100


def latencies(guarded: GuardedBuffers, enqueue: Enqueue, replay: Replay) -> tuple[float, ...]:
    """Microseconds on the host's clock, from launching one call's graph on an idle GPU to seeing it end."""
    stream = guarded.reference.tools.stream
    graphs = [
        CudaGraph.capture(stream, partial(enqueue, addresses))
        for addresses in guarded.rotation[:LATENCY_CALLS]
    ]
    return launch_latencies(stream, [graph.launch for graph in graphs], replay)


def launch_latencies(
    stream: Stream, launches: Sequence[Callable[[Any], None]], replay: Replay
) -> tuple[float, ...]:
    """Each of `launches` puts one call's graph in the stream that it is given."""
    for launch in launches:  # a graph's first launch also uploads it
        launch(stream.handle)
    replay.launch()  # the rest of the rotation pushes their operands out of L2
    stream.synchronize()
    samples = []
    for launch in itertools.islice(itertools.cycle(launches), LATENCY_CALLS):
        start = time.perf_counter()
        launch(stream.handle)
        stream.synchronize()
        samples.append((time.perf_counter() - start) * 1e6)
    return tuple(samples)


def joules(sensors: Sensors, timer: Timer, replay: Replay) -> float | None:
    """The whole board's energy for a call, in a sustained run."""
    repeats, samples = timer.repeats(replay, _BURST_MILLISECONDS), list[float]()
    # Reading the counter is slow enough to starve the GPU, so another thread does it.
    with ThreadPoolExecutor(1) as pool:
        reading = pool.submit(sensors.watts, _SETTLING_SECONDS, _ENERGY_SECONDS)
        while not samples or not reading.done():
            samples.append(timer.sample(replay, repeats))
    watts = reading.result()
    return None if watts is None else watts * statistics.median(samples) / 1e6
