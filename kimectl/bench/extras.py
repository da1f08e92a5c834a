"""What `bench` measures beside the back-to-back time of a whole plan: latency, energy, and its lines."""

import itertools
import statistics
import time
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, replace
from functools import partial

from kimectl.bench.report import Case
from kimectl.bench.rig import Enqueue, Rig
from kimectl.bench.sensors import Sensors
from kimectl.bench.subject import Subject
from kimectl.bench.timing import Replay, Timer
from kimectl.plan.model import Plan, Step
from kimectl.runtime.resources import Graph

_LATENCY_CALLS = 7
_SETTLING_SECONDS, _ENERGY_SECONDS, _BURST_MILLISECONDS = 0.5, 1.0, 100


def latencies(rig: Rig, enqueue: Enqueue, replay: Replay) -> tuple[float, ...]:
    """Microseconds on the host's clock, from launching one call's graph on an idle GPU to seeing it end."""
    stream = rig.oracle.station.stream
    graphs = [
        Graph.capture(stream, partial(enqueue, addresses)) for addresses in rig.rotation[:_LATENCY_CALLS]
    ]
    for graph in graphs:  # a graph's first launch also uploads it
        graph.launch(stream.handle)
    replay.launch()  # the rest of the rotation pushes their operands out of L2
    stream.synchronize()
    samples = []
    for graph in itertools.islice(itertools.cycle(graphs), _LATENCY_CALLS):
        start = time.perf_counter()
        graph.launch(stream.handle)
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


def describe(plan: Plan, subject: Subject, steps: tuple[Step, ...], line: str = "") -> Case:
    """The case of these steps, not yet timed."""
    dims = subject.rig.oracle.dims
    return Case(
        plan.name,
        dims,
        *replace(subject.bucket, steps=steps).work(dims),
        tuple(step.choice for step in steps),
        sum(subject.kernels[step.launch.kernel].spill_bytes for step in steps if not step.launch.library),
        (),
        line,
        quantization_error=None if line else subject.rig.oracle.quantization_error,
    )


@dataclass(frozen=True)
class LineSteps:
    name: str
    steps: tuple[Step, ...]
    buffers: tuple[str, ...]
    inherited: tuple[str, ...]  # the buffers that earlier lines use too, so that this one only reads them


def split_lines(steps: tuple[Step, ...]) -> Iterator[LineSteps]:
    earlier: set[str] = set()
    for line, group in itertools.groupby(steps, key=lambda step: step.line):
        own = tuple(group)
        buffers = tuple(dict.fromkeys(name for step in own for name in step.launch.buffers))
        yield LineSteps(line, own, buffers, tuple(name for name in buffers if name in earlier))
        earlier.update(buffers)
