"""An encoder and a decoder under many threads, short-lived streams and refits. Exits 1 unless all is well.

python -m tests.perf.soak [--seconds 120] [--threads 16] [--device cpu] [--plant FAULT]

Every result must be that of a quiet call with the weights then in force, or beside a refit with either set.
Once the first part of the run has warmed the caches, neither the host's nor the device's memory may grow.
The device's figure counts every process, so give it the GPU to itself. `--device cpu` is a dry run, with no
streams. `--plant` adds a fault, which the run must then report.
"""

import argparse
import ctypes
import faulthandler
import gc
import mmap
import os
import sys
import tempfile
import threading
import time
import traceback
from collections.abc import Callable, Sequence
from contextlib import ExitStack
from functools import partial
from itertools import cycle, islice
from pathlib import Path
from statistics import median
from typing import NamedTuple

import torch

from tests.perf.soak_callers import Callers, Judge, Round
from tests.perf.soak_models import Subjects, prepare

_MIB = 1 << 20
_LIBC, _M_TRIM_THRESHOLD = ctypes.CDLL(None), -1
_WARM_UP = 0.4  # of the run
_SAMPLES, _SAMPLES_A_ROW = 120, 10
# In MiB. A heap drifts, and a pool may meet its busiest moment late.
_MOST_GROWTH = {"host": 16, "device": 8}


class Sample(NamedTuple):
    seconds: float
    results: int
    host: float  # resident MiB
    device: float  # MiB that are not free


class Runner(threading.Thread):
    """Repeats a round until the judge says stop."""

    def __init__(self, name: str, begin: Callable[[], Round], judge: Judge) -> None:
        super().__init__(name=name, daemon=True)
        self._begin, self._judge = begin, judge
        self.last_round = time.monotonic()

    def run(self) -> None:
        try:
            work = self._begin()
            while not self._judge.stop.is_set():
                work()
                self.last_round = time.monotonic()
        except BaseException:
            self._judge.failures.append(f"{self.name} raised:\n{traceback.format_exc()}")


def memory(device: str) -> tuple[float, float]:
    """Without what Python and the C library have only not yet given back."""
    gc.collect()
    _LIBC.malloc_trim(0)
    resident = int(Path("/proc/self/statm").read_text().split()[1]) * mmap.PAGESIZE
    free, total = (0, 0) if device == "cpu" else torch.cuda.mem_get_info(device)
    return resident / _MIB, (total - free) / _MIB


def growth(sizes: Sequence[float]) -> float:
    """From the first third of the samples after the warm-up to their last third."""
    warm = sizes[int(_WARM_UP * len(sizes)) :]
    third = len(warm) // 3
    return median(warm[-third:]) - median(warm[:third])


def watch(runners: list[Runner], judge: Judge, device: str, options: argparse.Namespace) -> list[Sample]:
    """Samples until the time is up, or something has failed."""
    samples: list[Sample] = []
    leaked, start = [], time.monotonic()
    print(f"{'seconds':>8}{'results':>10}{'host MiB':>10}{'device MiB':>12}")
    while len(samples) < _SAMPLES and not judge.failures:
        # A thread that hangs with the interpreter's lock would hold up this one too.
        faulthandler.dump_traceback_later(2 * options.patience, exit=True, file=sys.__stderr__ or 2)
        due = start + options.seconds * (len(samples) + 1) / _SAMPLES
        time.sleep(max(0, due - time.monotonic()))
        if options.plant == "leak":
            leaked.append(torch.ones(2 * _MIB, dtype=torch.uint8, device=device))
        results = sum(count for (_, outcome), count in judge.counts.copy().items() if "right" in outcome)
        samples.append(last := Sample(time.monotonic() - start, results, *memory(device)))
        if len(samples) % _SAMPLES_A_ROW == 0:
            print(f"{last.seconds:8.1f}{last.results:10}{last.host:10.1f}{last.device:12.1f}", flush=True)
        if any(time.monotonic() - each.last_round > options.patience for each in runners):
            break
    return samples


def soak(subjects: Subjects, options: argparse.Namespace) -> list[str]:
    """Prints what it saw, and gives the failures."""
    judge, samples = Judge(options.plant), []
    callers = Callers(subjects, judge, options.seed)
    kinds = list(islice(cycle(callers.kinds), options.threads))
    runners = [Runner(kind, partial(callers.kinds[kind], kind), judge) for kind in kinds]
    runners.append(Runner("refit", lambda: callers.refit, judge))
    if options.plant == "hang":
        runners.append(Runner("planted", lambda: partial(time.sleep, 10 * options.patience), judge))
    gc.freeze()  # so that a sample's collection is quick
    try:
        for runner in runners:
            runner.start()
        samples = watch(runners, judge, subjects.encoder.device, options)
    except RuntimeError as error:  # after a kernel's crash; the threads' failures say more
        judge.failures.append(f"memory could not be measured: {error}")
    finally:
        judge.stop.set()
        for runner in runners:
            runner.join(max(0, runner.last_round + options.patience - time.monotonic()))
        faulthandler.cancel_dump_traceback_later()
        gc.unfreeze()
    for runner in runners:
        if frame := sys._current_frames().get(runner.ident or 0) if runner.is_alive() else None:
            judge.failures.append(f"{runner.name} hung:\n{''.join(traceback.format_stack(frame))}")
    for kind in dict.fromkeys([*kinds, "refit"]):
        counts = sorted(
            (outcome, count) for (own, outcome), count in judge.counts.copy().items() if own == kind
        )
        print(f"{kind}: {'; '.join(f'{count} {outcome}' for outcome, count in counts)}")
    if judge.failures:
        return judge.failures
    if len(samples) < _SAMPLES:
        return [f"a thread stalled for {options.patience:g} seconds"]
    needed = [("refit", "done"), *((kind, "right") for kind in dict.fromkeys(kinds))]
    needed += [(kind, "destroyed busy") for kind, outcome in judge.counts if outcome == "destroyed idle"]
    failures = [
        f"{kind}: none was {outcome}; run it for longer"
        for kind, outcome in needed
        if not judge.counts[kind, outcome]
    ]
    for place, most in _MOST_GROWTH.items():
        grown = growth([getattr(each, place) for each in samples])
        print(f"after the warm-up, the {place}'s memory changed by {grown:+.1f} MiB")
        if grown > most:
            failures.append(f"the {place}'s memory grew by {grown:.1f} MiB, and {most} are allowed")
    return failures


def parse(words: Sequence[str] | None = None) -> argparse.Namespace:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("--seconds", type=float, default=120)
    parser.add_argument("--threads", type=int, default=16, help="those that call; one more refits")
    parser.add_argument("--device", default="cuda")
    parser.add_argument("--cases", type=int, default=256, help="the random batches that calls choose from")
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument(
        "--patience", type=float, default=30, help="the seconds after which a thread has hung"
    )
    parser.add_argument("--plant", choices=("bit", "stale", "leak", "hang"))
    return parser.parse_args(words)


def main() -> None:
    options = parse()
    # By default this limit rises, and each thread's heap keeps ever more of what it has freed.
    _LIBC.mallopt(_M_TRIM_THRESHOLD, _MIB)
    with ExitStack() as cleanup:
        folder = Path(cleanup.enter_context(tempfile.TemporaryDirectory()))
        subjects = prepare(folder, options.device, options.cases, options.threads, options.seed, cleanup)
        failures = soak(subjects, options)
        for failure in failures[:10]:
            print(f"FAILED: {failure}", flush=True)
        if any(isinstance(each, Runner) for each in threading.enumerate()):
            os._exit(1)  # closing a plan would wait for the thread that hung
    if failures:
        sys.exit(1)
    print("every result was right, and memory was flat")


if __name__ == "__main__":
    main()
