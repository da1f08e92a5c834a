"""Fresh processes for both sides' Python files. Starting one takes longer than timing in it.

So several pairs start together, while nothing is timed, and then wait for their turns.
"""

import os
from collections.abc import Callable, Iterable, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import Any

from kimectl.base.errors import KimeError
from kimectl.base.processes import Worker
from kimectl.callables.loading import CaseFile
from kimectl.callables.worker import LOADING_SECONDS, CaseProcess, CaseWorker, SizedCase
from kimectl.runtime.core.device import Gpu

Pair = Mapping[str, CaseProcess]  # by side
Call = tuple[CaseProcess, Callable[[CaseWorker], object]]

_CONTEXT_BYTES = 1 << 30
_MEMORY_LIMITS = (Path("/sys/fs/cgroup/memory.max"), Path("/sys/fs/cgroup/memory/memory.limit_in_bytes"))


class ProcessPairs:
    """`most` pairs are alive at once."""

    def __init__(self, files: Mapping[str, CaseFile], most: int) -> None:
        self._files, self._most, self._is_used = files, most, False
        self.current = self._pair()
        self.spares: list[Pair] = []

    def _pair(self) -> Pair:
        return {side: Worker(CaseWorker, file) for side, file in self._files.items()}

    def load(self) -> None:
        _together((each, CaseWorker.names) for each in self.current.values())

    def advance(self, cases: Mapping[str, Sequence[SizedCase]], gpu: Gpu) -> None:
        """Makes `current` a pair in which no call has run. `cases` has those of each side that is needed."""

        def rehearsals(pairs: Iterable[Pair], is_first: bool = False) -> list[Call]:
            rehearse = partial(CaseWorker.rehearse, device=f"cuda:{gpu.ordinal}", is_first=is_first)
            return [(pair[side], partial(rehearse, cases=cases[side])) for pair in pairs for side in cases]

        if not self._is_used:
            self._is_used = True
            # What the cases take of the GPU is known only after the first rehearsal.
            self.spares = [self._pair() for _ in range(self._room(cases, gpu) - 1)]
            imports = [(pair[side], CaseWorker.sources) for pair in self.spares for side in cases]
            done = _together([*rehearsals([self.current], is_first=True), *imports])
            kept = self._room(cases, gpu) - 1 if all(done) else 0
            _close(self.spares[kept:])
            del self.spares[kept:]
            _together(rehearsals(self.spares))
            return
        count = 0 if self.spares else self._room(cases, gpu)
        _close([self.current])
        self.spares += [self._pair() for _ in range(count)]
        _together(rehearsals(self.spares[:count]))
        self.current = self.spares.pop()

    def _room(self, sides: Iterable[str], gpu: Gpu) -> int:
        """For pairs like the current one. Each gets two cores, and all together half of each memory."""
        peaks = _together((self.current[side], CaseWorker.peak_bytes) for side in sides)
        if None in peaks:
            return 1
        host, device = (sum(each) for each in zip(*peaks, strict=True))
        limits = (
            self._most,
            len(os.sched_getaffinity(0)) // 2,
            _host_bytes() // (2 * host),
            gpu.memory_bytes // (2 * (device + len(peaks) * _CONTEXT_BYTES)),
        )
        return max(min(limits), 1)

    def close(self) -> None:
        _close([self.current, *self.spares])


def _together(calls: Iterable[Call]) -> list[Any]:
    """None where one fails. The next call will meet the same error, in a new process."""

    def attempt(call: Call) -> object:
        process, method = call
        with suppress(KimeError):
            return process.call(LOADING_SECONDS, method)
        process.close()
        return None

    listed = list(calls)
    with ThreadPoolExecutor(len(listed) or 1) as pool:
        return list(pool.map(attempt, listed))


def _close(pairs: Sequence[Pair]) -> None:
    with ThreadPoolExecutor() as pool:
        list(pool.map(Worker.close, [process for pair in pairs for process in pair.values()]))


def _host_bytes() -> int:
    """A container may have less than its machine."""
    limits = [each.read_text().strip() for each in _MEMORY_LIMITS if each.exists()]
    installed = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")
    return min([installed, *(int(each) for each in limits if each.isdigit())])
