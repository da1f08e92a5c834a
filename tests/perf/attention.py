"""Attention beside each of PyTorch's backends, back to back and apart. It needs a GPU.

python -m tests.perf.attention [CASES.csv] [--rows 1 2] [--candidates N] [--all-times]
"""

import argparse
import csv
import math
import statistics
import warnings
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import torch
from torch.nn.attention import SDPBackend, sdpa_kernel

from kimectl.base.errors import CheckError
from kimectl.base.files import PLANS
from kimectl.base.sizes import ceil_div, evaluate
from kimectl.families.table import Choice, ranked_choices
from kimectl.families.task import Task
from kimectl.measure.method import Method
from kimectl.measure.timing import Replay, Timer, graph_replay, rough_microseconds
from kimectl.planner.kernels import Built, build_all
from kimectl.spec.check import check_spec
from kimectl.verify.tools import DeviceTools

Tensors = Mapping[str, Any]

_BACKENDS = {
    "cudnn": SDPBackend.CUDNN_ATTENTION,
    "flash": SDPBackend.FLASH_ATTENTION,
    "efficient": SDPBackend.EFFICIENT_ATTENTION,
}
_METHOD = Method(sample_ms=4.0)
_MOST_COPIES, _LEADERS = 128, 2
_ERROR_RATIO = 1.25  # the most that our error may be, over that of the least exact backend


@dataclass(frozen=True)
class Case:
    batch: int
    queries: int
    keys: int
    heads: int
    kv_heads: int
    head_size: int
    causal: int

    def __str__(self) -> str:
        sizes = f"{self.batch}x{self.queries}x{self.keys} {self.heads}/{self.kv_heads}x{self.head_size}"
        return f"{sizes} causal" if self.causal else sizes

    @property
    def group(self) -> str:
        return (
            "decode"
            if self.queries == 1
            else "encoder"
            if self.head_size <= 64 and not self.causal
            else "prefill"
        )

    @property
    def shapes(self) -> dict[str, list[int]]:
        keys = [self.batch, self.keys, self.kv_heads, self.head_size]
        return {"q": [self.batch, self.queries, self.heads, self.head_size], "k": keys, "v": keys}

    @property
    def task(self) -> Task:
        line = f"attention(q, k, v, causal={bool(self.causal)})"
        spec = check_spec(
            {"dtype": "bf16", "inputs": self.shapes, "ops": {"y": line}, "outputs": ["y"]}, "case"
        )
        return Task.of(spec.lines[0], spec)


class Bench:
    """One case's tensors, with enough copies that no call finds its own in L2."""

    def __init__(self, tools: DeviceTools, case: Case) -> None:
        self._tools, self.case, self.task, self._timer = tools, case, case.task, Timer(tools)
        self.flops, moved = (evaluate(size, {}) for size in (self.task.flops, self.task.bytes))
        copies = min(ceil_div(_METHOD.apart_rotation_bytes, moved), _MOST_COPIES)
        shapes = case.shapes | {"y": case.shapes["q"]}
        pools = {
            name: torch.randn(copies, *shape, dtype=torch.bfloat16, device="cuda")
            for name, shape in shapes.items()
        }
        self._calls = [{name: pool[copy] for name, pool in pools.items()} for copy in range(copies)]
        self._milliseconds = max(1.0, rough_microseconds(self.flops, moved) / 100)
        self._wanted = self._reference(self._calls[0])
        self._built: dict[str, Built] = {}
        self.choices: dict[str, Choice] = {}
        self.times: dict[str, float] = {}  # apart, and rough
        self.errors = dict(self._peer_errors())

    def _reference(self, tensors: Tensors) -> Any:
        """In f32, a head at a time."""
        case, wanted = self.case, torch.empty_like(tensors["q"], dtype=torch.float32)
        hidden = torch.ones(case.queries, case.keys, dtype=torch.bool, device="cuda").triu(
            case.keys - case.queries + 1
        )
        for head in range(case.heads):
            k, v = (tensors[name][:, :, head * case.kv_heads // case.heads].float() for name in "kv")
            scores = tensors["q"][:, :, head].float() @ k.mT * case.head_size**-0.5
            wanted[:, :, head] = (scores.masked_fill_(hidden, -math.inf) if case.causal else scores).softmax(
                -1
            ) @ v
        return wanted

    def _error(self, result: Any) -> float:
        return float((result.float() - self._wanted).norm() / self._wanted.norm())

    def _peer(self, name: str, tensors: Tensors) -> Any:
        case = self.case
        with sdpa_kernel(_BACKENDS[name]):
            return torch.nn.functional.scaled_dot_product_attention(
                *(tensors[each].transpose(1, 2) for each in "qkv"),
                is_causal=bool(case.causal),
                enable_gqa=case.heads != case.kv_heads,
            ).transpose(1, 2)

    def _peer_errors(self) -> list[tuple[str, float]]:
        errors = []
        for name in _BACKENDS:
            try:
                with warnings.catch_warnings(action="ignore"):
                    errors.append((name, self._error(self._peer(name, self._calls[0]))))
            except RuntimeError:  # it has no kernel for this case
                continue
        return errors

    def _ours(self, built: Built) -> Callable[[Tensors], None]:
        launcher, stream = self._tools.code.launcher(built.launch, {}), self._tools.stream.handle
        # Like the peers, whose allocator gives them one block again and again, it keeps one output.
        output = self._calls[0]["y"]
        return lambda tensors: launcher(
            {name: each.data_ptr() for name, each in {**tensors, "y": output}.items()}, stream
        )

    def admit(self, name: str, built: Built) -> None:
        self._tools.code.add(built.kernel)
        self._calls[0]["y"].fill_(math.nan)
        self._ours(built)(self._calls[0])
        if not (error := self._error(self._calls[0]["y"])) <= _ERROR_RATIO * max(self.errors.values()):
            raise CheckError(f"{self.case}: {name} is off by {error:.2g}, and the peers by {self.errors}")
        self._built[name] = built

    def _replay(self, name: str, apart: bool) -> Replay:
        call = partial(self._peer, name) if name in _BACKENDS else self._ours(self._built[name])

        def enqueue() -> None:
            for tensors in self._calls:
                call(tensors)
                if apart:
                    self._tools.tick()

        if name not in _BACKENDS:
            return graph_replay(self._tools, enqueue, len(self._calls))
        graph = torch.cuda.CUDAGraph()
        graph.capture_begin(capture_error_mode="relaxed")
        enqueue()
        graph.capture_end()
        return Replay(graph.replay, len(self._calls))

    def race(self, names: Sequence[str], apart: bool, final: bool) -> dict[str, float]:
        replays = {name: self._replay(name, apart) for name in names}
        race = self._timer.race_apart if apart else self._timer.race
        samples = (
            race(replays, _METHOD.rounds, max(_METHOD.sample_ms, self._milliseconds))
            if final
            else race(replays, 2, 1.0)
        )
        return {name: statistics.median(times) for name, times in samples.items()}

    def best(self, count: int | None) -> list[str]:
        return sorted(self.times, key=self.times.__getitem__)[:count]

    def variants(self, leaders: int) -> list[Choice]:
        return [each for name in self.best(leaders) for each in self.choices[name].variants(self.task, {})]


def enter(tools: DeviceTools, wanted: Mapping[Bench, Sequence[Choice]]) -> None:
    """Compiles the new choices of all cases at once. Those that do not spill are verified and timed."""
    new = {
        (bench, str(each)): each
        for bench in wanted
        for each in wanted[bench]
        if str(each) not in bench.choices
    }
    builds = build_all(
        [(choice.kernel(bench.task, tools.gpu.target), {}) for (bench, _), choice in new.items()]
    )
    fields = {bench: bench.best(_LEADERS) for bench in wanted}
    for ((bench, name), choice), built in zip(new.items(), builds, strict=True):
        bench.choices[name] = choice
        if not built.spill_penalty:
            bench.admit(name, built)
            fields[bench].append(name)
    for bench, field in fields.items():
        bench.times |= bench.race(field, apart=True, final=False)


def report(bench: Bench, all_times: bool) -> float:
    """Prints the case's times, and returns its ratio apart."""
    untuned, (tuned,) = next(iter(bench.times)), bench.best(1)
    print(f"{bench.case}: {tuned}")
    for name in bench.best(None) if all_times else ():
        print(f"  {bench.times[name]:8.2f}  {' '.join(map(str, bench.choices[name].settings.values()))}")
    for apart in (False, True):
        times = bench.race(list(dict.fromkeys([tuned, untuned, *bench.errors])), apart, final=True)
        ratio = min(times[name] for name in bench.errors) / times[tuned]
        peers = ", ".join(f"{name} {times[name]:.2f}" for name in bench.errors)
        print(
            f"  {'apart' if apart else 'back to back':>12}: ratio {ratio:.2f}; {times[tuned]:.2f} us, "
            f"{bench.flops / times[tuned] / 1e6:.0f} TFLOP/s; untuned {times[untuned]:.2f}, {peers}",
            flush=True,
        )
    return ratio


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("cases", nargs="?", type=Path, default=PLANS / "attention.csv")
    parser.add_argument("--rows", type=int, nargs="+", help="only these cases, counted from 1")
    parser.add_argument("--candidates", type=int, default=8, help="how many of the cost model's best to time")
    parser.add_argument("--all-times", action="store_true", help="print each candidate's time")
    arguments = parser.parse_args()
    rows = csv.DictReader(arguments.cases.read_text().splitlines())
    cases = [Case(**{name: int(value) for name, value in row.items()}) for row in rows]
    tools = DeviceTools()
    ratios: dict[str, list[float]] = {}
    with torch.cuda.stream(torch.cuda.ExternalStream(int(tools.stream.handle))), torch.no_grad():
        benches = [Bench(tools, cases[row - 1]) for row in arguments.rows or range(1, len(cases) + 1)]
        enter(
            tools,
            {each: ranked_choices(each.task, {}, tools.gpu.target, arguments.candidates) for each in benches},
        )
        for leaders in (_LEADERS, 1):
            enter(tools, {each: each.variants(leaders) for each in benches})
        for bench in benches:
            ratios.setdefault(bench.case.group, []).append(report(bench, arguments.all_times))
    for group, found in ratios.items():
        print(
            f"{group}, apart: geometric mean {statistics.geometric_mean(found):.2f}, worst {min(found):.2f}"
        )


if __name__ == "__main__":
    main()
