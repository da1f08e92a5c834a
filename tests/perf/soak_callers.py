"""What the soak's threads do, and the judge of their results."""

import math
import random
import threading
import time
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import torch
from cuda.bindings import driver as cuda
from safetensors.numpy import load_file

import kimectl
from tests.perf.soak_models import (
    HIDDEN,
    MOST_SEQUENCES,
    MOST_TOKENS,
    Subjects,
    as_bytes,
    encode,
    first_logits,
)

_MOST_CALLS = 4  # in a stream before its results are read
_OFFSETS, _ALIGNMENT = 4096, 8  # an output starts at one of so many multiples of this many f16
_MOST_DELAY = 20_000_000  # clock cycles: about 10 ms
_MOST_PAUSE, _LONGEST_LULL = 0.2, 10  # seconds between refits
_ROUNDS_A_LULL = 5  # odd, so that lulls have both sets of weights

Round = Callable[[], None]


@dataclass
class Judge:
    """A model's phase rises as a refit starts and as it ends. If even, it has the set `phase // 2 % 2`."""

    plant: str | None = None
    phases: Counter[str] = field(default_factory=Counter)
    counts: Counter[tuple[str, str]] = field(default_factory=Counter)  # by kind of thread and outcome
    failures: list[str] = field(default_factory=list)
    stop: threading.Event = field(default_factory=threading.Event)
    _lock: threading.Lock = field(default_factory=threading.Lock)

    def count(self, kind: str, outcome: str) -> None:
        with self._lock:
            self.counts[kind, outcome] += 1

    def await_right_results(self, seconds: float) -> None:
        """Until each kind of caller has had one more that met no refit."""
        before, end = self.counts.copy(), time.monotonic() + seconds
        wanted = {(kind, "right") for kind, _ in before if kind != "refit"}
        while time.monotonic() < end and any(self.counts[each] == before[each] for each in wanted):
            if self.stop.wait(0.02):
                return

    def known_set(self, model: str, phase: int) -> int | None:
        """The weights of a call that began in `phase` and has just returned, unless it met a refit."""
        return phase // 2 % 2 if phase == self.phases[model] and phase % 2 == 0 else None

    def judge(self, kind: str, case: str, found: Any, wanted: Sequence[Any], known: int | None) -> None:
        if self.plant == "bit" and isinstance(found, bytes):
            found, self.plant = bytes([found[0] ^ 1]) + found[1:], None
        if found not in wanted:
            self.failures.append(f"{kind}: the result for {case} is that of neither set of weights")
        elif known is not None and found != wanted[known]:
            self.failures.append(f"{kind}: the result for {case} is that of the wrong set of weights")
        else:
            self.count(kind, "right, beside a refit" if known is None else "right")


def _checked(result: tuple[Any, ...]) -> Any:
    status, *values = result
    if status != cuda.CUresult.CUDA_SUCCESS:
        raise RuntimeError(f"the driver gave {status!r}")
    return values[0] if values else None


class Callers:
    """Each of `kinds` is called with its own name in a new thread, and gives the round that it repeats.

    A round allocates nothing through torch, whose allocator keeps blocks for each stream that it has seen.
    """

    def __init__(self, subjects: Subjects, judge: Judge, seed: int) -> None:
        self._subjects, self._judge, self._random = subjects, judge, random.Random(seed)
        self._device = torch.device(subjects.encoder.device)
        self._on_gpu = self._device.type == "cuda"
        self._inputs = [self._uploaded(batch.inputs) for batch in subjects.batches]
        self._weights: dict[str, list[tuple[Any, Any, Any]]] = {
            model: [(path, arrays := load_file(path), self._uploaded(arrays)) for path in paths]
            for model, paths in subjects.checkpoints.items()
        }
        if self._on_gpu:
            torch.cuda.synchronize(self._device)
            self._context = _checked(cuda.cuCtxGetCurrent())
        self.kinds: dict[str, Callable[[str], Round]] = {
            "short stream": partial(self._tensors, short=True),
            "generate": lambda kind: partial(self._generate, kind),
            "short stream=": partial(self._tensors, short=True, named=True),
            "long stream": self._tensors,
            "default stream": partial(self._tensors, default=True),
            "numpy": lambda kind: partial(self._numpy, kind),
            "step": lambda kind: partial(self._step, kind),
        }

    def refit(self) -> None:
        """The decoder resets its own state afterwards, and ends the sequences that were running."""
        plans = {"encoder": self._subjects.encoder, "decoder": self._subjects.decoder.plan}
        phases = self._judge.phases
        if phases["decoder"] // 2 % _ROUNDS_A_LULL == 1:  # or else refits could end every long sequence
            self._judge.await_right_results(_LONGEST_LULL)
        for model, plan in plans.items():
            time.sleep(self._random.uniform(0, _MOST_PAUSE))
            path, arrays, tensors = self._weights[model][(phases[model] // 2 + 1) % 2]
            weights, check = self._random.choice(
                [(path, True), (arrays, True), (tensors, True), (tensors, False)]
            )
            phases[model] += 1
            if self._judge.plant != "stale":
                plan.refit(weights, check=check)
            phases[model] += 1
            self._judge.count("refit", "done")

    def _uploaded(self, arrays: dict[str, Any]) -> dict[str, Any]:
        return {name: torch.tensor(array, device=self._device) for name, array in arrays.items()}

    def _numpy(self, kind: str) -> None:
        index = self._random.randrange(len(self._inputs))
        batch, phase = self._subjects.batches[index], self._judge.phases["encoder"]
        outputs = encode(self._subjects.encoder, batch.inputs)
        known = self._judge.known_set("encoder", phase)
        self._judge.judge(kind, f"batch {index}", as_bytes(outputs), batch.outputs, known)

    def _tensors(self, kind: str, short: bool = False, named: bool = False, default: bool = False) -> Round:
        room = (MOST_TOKENS + MOST_SEQUENCES) * HIDDEN + _OFFSETS * _ALIGNMENT
        buffers = torch.empty((_MOST_CALLS, room), dtype=torch.float16, device=self._device)
        if not self._on_gpu:
            return partial(self._burst, kind, buffers, nullcontext, named=False)
        _checked(cuda.cuCtxSetCurrent(self._context))
        if short:
            return partial(self._burst, kind, buffers, partial(self._short_stream, kind), named)
        stream = (torch.cuda.default_stream if default else torch.cuda.Stream)(self._device)
        return partial(self._burst, kind, buffers, partial(_awaited, stream), named)

    def _burst(self, kind: str, buffers: Any, open_stream: Callable[[], Any], named: bool) -> None:
        """A few calls in one stream, which is torch's current one unless it is `named` in each call."""
        plan, calls = self._subjects.encoder, []
        with open_stream() as stream:
            count = self._random.randint(1, _MOST_CALLS)
            for number in range(count):
                index = self._random.randrange(len(self._inputs))
                inputs, buffer = self._inputs[index], buffers[number]
                rows = [len(inputs["input_ids"]), len(inputs["ends"])]
                start = self._random.randrange(_OFFSETS) * _ALIGNMENT
                written = buffer[start : start + sum(rows) * HIDDEN].view(-1, HIDDEN)
                out = dict(zip((each.name for each in plan.outputs), written.split(rows), strict=True))
                if stream is not None and stream.cuda_stream and number == count - 1:
                    # These models are quicker than the host, so their work would never be left queued.
                    with torch.cuda.stream(stream):
                        torch.cuda._sleep(self._random.randrange(_MOST_DELAY))
                with nullcontext() if stream is None or named else torch.cuda.stream(stream):
                    written.fill_(math.nan)
                    phase = self._judge.phases["encoder"]
                    plan(inputs, out=out, stream=stream.cuda_stream if named else None)
                    calls.append((index, written, self._judge.known_set("encoder", phase)))
        for index, written, known in calls:
            found, wanted = written.cpu().numpy().tobytes(), self._subjects.batches[index].outputs
            self._judge.judge(kind, f"batch {index}", found, wanted, known)

    @contextmanager
    def _short_stream(self, kind: str) -> Iterator[Any]:
        """It is destroyed first, and its work is waited for afterwards."""
        handle = _checked(cuda.cuStreamCreate(int(cuda.CUstream_flags.CU_STREAM_NON_BLOCKING)))
        stream, ended = torch.cuda.ExternalStream(int(handle), self._device), torch.cuda.Event()
        yield stream
        ended.record(stream)
        _checked(cuda.cuStreamDestroy(handle))
        self._judge.count(kind, "destroyed idle" if ended.query() else "destroyed busy")
        ended.synchronize()

    def _generate(self, kind: str) -> None:
        prompts = self._subjects.prompts
        indices = self._random.choices(range(len(prompts)), k=self._random.randint(1, 3))
        given, counts = (
            [prompts[each].ids for each in indices],
            [len(prompts[each].new[0]) for each in indices],
        )
        with self._decoding(kind) as phase:
            results = self._subjects.decoder.generate(given, counts, stop=[])
            known = self._judge.known_set("decoder", phase)
            for index, found in zip(indices, results, strict=True):
                self._judge.judge(kind, f"prompt {index}", found, prompts[index].new, known)

    def _step(self, kind: str) -> None:
        index = self._random.randrange(len(self._subjects.prompts))
        prompt = self._subjects.prompts[index]
        with self._decoding(kind) as phase:
            found = as_bytes(first_logits(self._subjects.decoder, prompt.ids, len(prompt.new[0])))
            known = self._judge.known_set("decoder", phase)
            self._judge.judge(kind, f"prompt {index}", found, prompt.logits, known)

    @contextmanager
    def _decoding(self, kind: str) -> Iterator[int]:
        """Gives the phase. A sequence may be ended by a refit that it met, and by nothing else."""
        phase = self._judge.phases["decoder"]
        try:
            yield phase
        except kimectl.InputError as error:
            if "refit" not in str(error) or self._judge.known_set("decoder", phase) is not None:
                raise
            self._judge.count(kind, "ended by a refit")


@contextmanager
def _awaited(stream: Any) -> Iterator[Any]:
    yield stream
    stream.synchronize()
