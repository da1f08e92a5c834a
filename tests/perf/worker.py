"""`bench`'s worker, with what only the figures need: two more peers, and compiling ahead of a race."""

import fcntl
import threading
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace
from typing import Any

from kimectl import __version__
from kimectl.base.errors import InputError
from kimectl.base.files import StrPath
from kimectl.bench.peers.cublaslt_products import bare_products, spec_of
from kimectl.bench.peers.side import Implementation
from kimectl.bench.report import CUBLASLT, Case
from kimectl.bench.runner import COMPILED, BenchJob, BenchWorker, Peer
from kimectl.measure.timing import plan_replay
from kimectl.plan.model import Plan
from kimectl.verify.plan_under_test import PlanUnderTest
from kimectl.verify.reference import DeviceReference

UNTUNED, UNSCALED = "untuned", f"{CUBLASLT}, unscaled"

_COMPILING_THREADS = 4


class UntunedPeer:
    version = __version__

    def __init__(self, plan: Plan) -> None:
        self._plan = plan

    def side(self, reference: DeviceReference, rotation_bytes: int, apart: bool = False) -> Implementation:
        tested = PlanUnderTest(self._plan, reference, rotation_bytes, apart=apart)
        verdict = tested.verify()
        if verdict.fault:
            raise InputError(verdict.fault)
        replay = plan_replay(tested)
        return Implementation(replace(replay, keep=(tested, replay.keep)), verdict.error)


class UnscaledPeer:
    """cuBLASLt on a spec's one product, without its scales."""

    def __init__(self, library: Peer) -> None:
        self._library, self.version = library, library.version

    def side(
        self, reference: DeviceReference, rotation_bytes: int, apart: bool = False
    ) -> Implementation | None:
        (product,) = bare_products(reference.spec, reference.dims)
        unscaled = DeviceReference(reference.tools, spec_of(product), {})
        found = self._library.side(unscaled, rotation_bytes, apart)
        return replace(found, note="products only") if found else None


class FiguresWorker(BenchWorker):
    _untuned: Plan | None = None

    def set_untuned(self, plan: Plan) -> None:
        """Makes `plan` the peer UNTUNED of the next case."""
        self._untuned = plan

    def peer(self, name: str) -> Peer:
        if name == UNTUNED:
            assert self._untuned
            return UntunedPeer(self._untuned)
        if name == UNSCALED:
            return UnscaledPeer(super().peer(CUBLASLT))
        return super().peer(name)

    def load(self, peers: Sequence[str]) -> None:
        """Opens the peers' libraries ahead of their first case, which reports any failure."""
        for name in peers:
            with suppress(Exception):
                self.peer(name)

    def rehearse(self, job: BenchJob, lock: StrPath) -> None:
        """Compiles the case's torch.compile peer. Processes that share `lock` measure one at a time."""
        autotune_in_turns(lock)
        self.peer(COMPILED).side(self.reference(job), 0)


def separate_untuned(case: Case) -> Case:
    """With the untuned plan's timing in its own field, where no ratio counts it as a peer's."""
    if case.failure:
        return case
    timings = {timing.side: timing for timing in case.timings}
    if not (untuned := timings.pop(UNTUNED, None)):
        return replace(case, timings=(), failure="the untuned plan could not be timed")
    return replace(case, timings=tuple(timings.values()), untuned=untuned)


def autotune_in_turns(lock: StrPath) -> None:
    """For processes that compile at once: Inductor times a kernel only while it holds `lock`."""
    from torch._inductor import config
    from torch._inductor.runtime.benchmarking import benchmarker

    measure, holding = benchmarker.benchmark_gpu, threading.Lock()

    def measure_alone(*arguments: Any, **keywords: Any) -> Any:
        if holding.locked():  # the first call of a timed subgraph tunes its own kernels
            return measure(*arguments, **keywords)
        with holding, open(lock, "a") as file:
            fcntl.flock(file, fcntl.LOCK_EX)
            return measure(*arguments, **keywords)

    benchmarker.benchmark_gpu, config.compile_threads = measure_alone, _COMPILING_THREADS
