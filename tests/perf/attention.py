"""Attention beside each of PyTorch's backends, back to back and apart. It needs a GPU.

python -m tests.perf.attention [CASES.csv] [--rows 1 2] [--candidates N] [--all-times] [--warm] [--paged]

With --paged, our keys and values lie in a cache of shuffled pages, as a decoder's do. Neither side appends.
"""

import argparse
import contextlib
import csv
import math
import statistics
import warnings
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any

import torch
from torch.nn.attention import SDPBackend, sdpa_kernel

from kimectl.base.errors import CheckError
from kimectl.base.files import PLANS
from kimectl.base.sizes import ceil_div
from kimectl.base.targets import Target
from kimectl.families.table import Choice, ranked_choices
from kimectl.families.task import Task
from kimectl.measure.method import Method
from kimectl.measure.timing import Replay, Timer, graph_replay
from kimectl.plan import wire
from kimectl.planner.kernels import Built, build_all
from kimectl.runtime.core.launch import enqueue_call
from kimectl.spec.check import check_spec
from kimectl.verify.tools import DeviceTools

_BACKENDS = {
    "cudnn": SDPBackend.CUDNN_ATTENTION,
    "flash": SDPBackend.FLASH_ATTENTION,
    "efficient": SDPBackend.EFFICIENT_ATTENTION,
}
_METHOD = Method()
_MOST_COPIES, _WARM_CALLS, _LEADERS = 128, 32, 2
_BUCKET_SEQUENCES, _PAGE = 256, 64
_SMALL_DECODE = 4096  # keys in all
_TABLE_HEAD = """\
| case | µs apart | untuned | best peer | its backend | ratio, back to back | ratio, apart |
| --- | --- | --- | --- | --- | --- | --- |"""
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
    # If given, lengths run evenly from it to `queries`. Ours are packed, and the peers' are padded.
    shortest: int = 0
    window: int = 0
    paged: int = 0

    def __str__(self) -> str:
        sizes = f"{self.batch}x{self.queries}x{self.keys} {self.heads}/{self.kv_heads}x{self.head_size}"
        options = {name: getattr(self, name) for name in ("causal", "shortest", "window", "paged")}
        return " ".join([sizes, *(f"{name}={value}" for name, value in options.items() if value)])

    @property
    def group(self) -> str:
        if self.shortest:
            return "packed"
        if self.queries == 1:
            return "small decode" if self.batch * self.keys <= _SMALL_DECODE else "large decode"
        return "encoder" if self.head_size <= 64 and not self.causal else "prefill"


class Data:
    """A case's task, and its tensors for both sides, in as many copies as fill `rotation_bytes`."""

    def __init__(self, case: Case, rotation_bytes: int) -> None:
        self.case = case
        lengths = torch.linspace(case.shortest or case.queries, case.queries, case.batch).round().int()
        lengths = lengths[torch.randperm(case.batch)]
        self._real = torch.arange(case.queries) < lengths[:, None]
        self._seen = self._visible()
        self.dims = (
            {"b": max(case.batch, _BUCKET_SEQUENCES), "t": int(lengths.sum())} if case.shortest else {}
        )
        keys = (case.batch, case.keys, case.kv_heads, case.head_size)
        shapes = {"q": (case.batch, case.queries, case.heads, case.head_size), "k": keys, "v": keys}
        self._pages = torch.randperm(case.batch * ceil_div(case.keys, _PAGE)).view(case.batch, -1)
        if case.paged:
            self.dims = {"b": case.batch, "t": case.batch * case.queries, "pages": self._pages.numel()}
        self.task = self._paged_task() if case.paged else self._task(shapes)
        moved = 4 * (math.prod(shapes["q"]) + math.prod(keys)) * int(self._real.sum()) // self._real.numel()
        copies = max(1, min(ceil_div(rotation_bytes, moved), _MOST_COPIES))
        self.padded = [
            {name: torch.randn(shape, dtype=torch.bfloat16) for name, shape in shapes.items()}
            for _ in range(copies)
        ]
        # Like the peers, whose allocator gives them one block again and again, ours keeps one output.
        shared = {"y": torch.empty_like(self.rows(self.padded[0]["q"]))}
        if self.dims:
            sizes = torch.tensor([case.batch, self.dims["t"]]).int()
            shared |= {"ends": lengths.cumsum(0).int(), wire.SIZES: sizes}
        if case.paged:
            shared |= {"lengths": torch.full_like(shared["ends"], case.keys), "table": self._pages.int()}
        self.ours = [self._own(copy) | shared for copy in self.padded]
        self._wanted = self.rows(self._reference(self.padded[0]))

    def rows(self, padded: Any) -> Any:
        return padded[self._real] if self.dims else padded

    def _own(self, padded: Mapping[str, Any]) -> dict[str, Any]:
        if not self.case.paged:
            return {name: self.rows(each) for name, each in padded.items()}
        spare = (0, 0, 0, 0, 0, -self.case.keys % _PAGE)
        halves = [torch.nn.functional.pad(padded[name], spare, value=math.nan) for name in "kv"]
        pages = torch.stack([each.view(-1, _PAGE, *each.shape[2:]) for each in halves], 1)
        return {"q": self.rows(padded["q"]), "cache": pages[self._pages.flatten().argsort()]}

    def _visible(self) -> Any:
        """[batch or 1, queries or 1, keys]"""
        case = self.case
        distance = torch.arange(case.keys) - torch.arange(case.keys - case.queries, case.keys)[:, None]
        seen = self._real[:, None] if not self._real.all() else torch.ones(1, 1, case.keys, dtype=torch.bool)
        seen = seen & (distance <= 0) if case.causal else seen
        return seen & (distance.abs() <= case.window) if case.window else seen

    def _task(self, shapes: Mapping[str, tuple[int, ...]]) -> Task:
        case = self.case
        inputs: dict[str, Any] = {name: list(shape) for name, shape in shapes.items()}
        arguments = [
            "q, k, v",
            f"causal={bool(case.causal)}",
            *([f"window={case.window}"] if case.window else []),
        ]
        document: dict[str, Any] = {"dtype": "bf16", "outputs": ["y"]}
        if case.shortest:
            inputs = {name: ["t", *shape[2:]] for name, shape in shapes.items()}
            inputs["ends"] = {"shape": ["b"], "dtype": "i32"}
            arguments.append("ends=ends")
            document |= {"dims": {name: [size] for name, size in self.dims.items()}, "device_sizes": True}
        spec = check_spec(
            document | {"inputs": inputs, "ops": {"y": f"attention({', '.join(arguments)})"}}, "case"
        )
        return Task.of(spec.lines[0], spec)

    def _paged_task(self) -> Task:
        """The attention that follows the append."""
        case, dims = self.case, self.dims
        keys = [case.kv_heads, case.head_size]
        inputs: dict[str, Any] = {
            "q": ["t", case.heads, case.head_size],
            "k": ["t", *keys],
            "v": ["t", *keys],
        }
        shapes = {"ends": ["b"], "lengths": ["b"], "table": ["b", self._pages.shape[1]]}
        inputs |= {name: {"shape": shape, "dtype": "i32"} for name, shape in shapes.items()}
        options = f"causal=True, window={case.window or None}, ends=ends, lengths=lengths, page_table=table"
        document = {
            "dtype": "bf16",
            "device_sizes": True,
            "dims": {"b": [dims["b"]], "t": [dims["t"]], "pages": dims["pages"]},
            "inputs": inputs,
            "state": {"cache": ["pages", 2, _PAGE, *keys]},
            "ops": {"y": f"attention(q, k, v, cache=cache, {options})"},
        }
        spec = check_spec(document, "case")
        return Task.of(spec.lines[-1], spec)

    def _reference(self, tensors: Mapping[str, Any]) -> Any:
        """In f32, a head at a time."""
        case, wanted = self.case, torch.empty_like(tensors["q"], dtype=torch.float32)
        for head in range(case.heads):
            k, v = (tensors[name][:, :, head * case.kv_heads // case.heads].float() for name in "kv")
            scores = tensors["q"][:, :, head].float() @ k.mT * case.head_size**-0.5
            wanted[:, :, head] = scores.masked_fill_(~self._seen, -math.inf).softmax(-1) @ v
        return wanted

    def candidates(self, target: Target, count: int) -> list[Choice]:
        """The cost models' best of each family."""
        ranked = ranked_choices(self.task, self.dims, target)
        families = dict.fromkeys(each.family for each in ranked)
        return [
            each for name in families for each in [each for each in ranked if each.family == name][:count]
        ]

    def error(self, rows: Any) -> float:
        return float((rows.float() - self._wanted).norm() / self._wanted.norm())

    def peer(self, name: str, copy: int) -> Any:
        case = self.case
        masked = case.window or 0 < case.shortest < case.queries
        with sdpa_kernel(_BACKENDS[name]):
            return torch.nn.functional.scaled_dot_product_attention(
                *(self.padded[copy][each].transpose(1, 2) for each in "qkv"),
                attn_mask=self._seen[:, None] if masked else None,
                is_causal=bool(case.causal and not masked),
                enable_gqa=case.heads != case.kv_heads,
            ).transpose(1, 2)


class Bench:
    """One case's verified sides: PyTorch's backends that have a kernel for it, and our candidates."""

    def __init__(self, tools: DeviceTools, data: Data) -> None:
        self._tools, self.data, self._timer = tools, data, Timer(tools)
        self._sides: dict[str, Callable[[int], object]] = {}
        self.errors: dict[str, float] = {}  # of the backends
        self.choices: dict[str, Choice] = {}
        self.times: dict[str, float] = {}  # rough ones, of the choices
        for name in _BACKENDS:
            with contextlib.suppress(RuntimeError), warnings.catch_warnings(action="ignore"):
                self.errors[name] = data.error(data.rows(data.peer(name, 0)))
                self._sides[name] = partial(data.peer, name)

    def admit(self, name: str, built: Built) -> None:
        data, tools = self.data, self._tools
        tools.code.add(built.kernel)
        launcher = tools.code.launcher(built.launch, data.dims)
        addresses = [{name: each.data_ptr() for name, each in copy.items()} for copy in data.ours]
        versions = [each.buffer for each in data.task.operands if each.role == "state"]
        for version in versions:
            addresses = [copy | {version: copy["cache"]} for copy in addresses]
        self._sides[name] = lambda copy: enqueue_call([launcher], addresses[copy], tools.stream.handle)
        output = data.ours[0]["y"].fill_(math.nan)
        self._sides[name](0)
        if not (error := data.error(output)) <= _ERROR_RATIO * max(self.errors.values()):
            raise CheckError(f"{data.case}: {name} is off by {error:.2g}, and the peers by {self.errors}")

    def _replay(self, name: str, apart: bool) -> Replay:
        copies = len(self.data.ours)
        calls = copies if copies > 1 else _WARM_CALLS

        def enqueue() -> None:
            for call in range(calls):
                self._sides[name](call % copies)
                if apart:
                    self._tools.tick()

        if name not in _BACKENDS:
            return graph_replay(self._tools, enqueue, calls)
        graph = torch.cuda.CUDAGraph()
        graph.capture_begin(capture_error_mode="relaxed")
        enqueue()
        graph.capture_end()
        return Replay(graph.replay, calls)

    def race(self, names: Sequence[str], apart: bool, rounds: int, milliseconds: float) -> dict[str, float]:
        replays = {name: self._replay(name, apart) for name in names}
        samples = (self._timer.race_apart if apart else self._timer.race)(replays, rounds, milliseconds)
        return {name: statistics.median(times) for name, times in samples.items()}

    def best(self, count: int | None) -> list[str]:
        return sorted(self.times, key=self.times.__getitem__)[:count]

    def variants(self, leaders: int) -> list[Choice]:
        data = self.data
        return [
            each for name in self.best(leaders) for each in self.choices[name].variants(data.task, data.dims)
        ]


def enter(tools: DeviceTools, wanted: Mapping[Bench, Sequence[Choice]], apart: bool) -> None:
    """Compiles the new choices of all cases at once. Those that do not spill are verified and timed."""
    offered = {(bench, str(each)): each for bench in wanted for each in wanted[bench]}
    new = [(bench, choice) for (bench, name), choice in offered.items() if name not in bench.choices]
    builds = build_all(
        [(choice.kernel(bench.data.task, tools.gpu.target), bench.data.dims) for bench, choice in new]
    )
    fields = {bench: bench.best(_LEADERS) for bench in wanted}
    for (bench, choice), built in zip(new, builds, strict=True):
        bench.choices[str(choice)] = choice
        if not built.spill_penalty:
            bench.admit(str(choice), built)
            fields[bench].append(str(choice))
    for bench, field in fields.items():
        bench.times |= bench.race(field, apart, rounds=2, milliseconds=1)


def report(bench: Bench, all_times: bool) -> tuple[str, float]:
    """Prints the case's times, and returns its row of the table and its ratio apart."""
    untuned, (tuned,) = next(iter(bench.times)), bench.best(1)
    print(f"{bench.data.case}: {tuned}")
    for name in bench.best(None) if all_times else ():
        print(f"  {bench.times[name]:8.2f}  {name}")
    names, ratios = list(dict.fromkeys([tuned, untuned, *bench.errors])), []
    for apart in (False, True):
        times = bench.race(names, apart, _METHOD.rounds, _METHOD.sample_ms / 2)
        peer = min(bench.errors, key=times.__getitem__)
        ratios.append(times[peer] / times[tuned])
        peers = ", ".join(f"{name} {times[name]:.2f}" for name in bench.errors)
        label = "apart" if apart else "back to back"
        print(f"  {label}: {times[tuned]:.2f} us, untuned {times[untuned]:.2f}, {peers}", flush=True)
    cells = [f"{times[tuned]:.1f}", f"{times[untuned]:.1f}", f"{times[peer]:.1f}", peer]
    return f"| {' | '.join([str(bench.data.case), *cells, *(f'{each:.2f}' for each in ratios)])} |", ratios[
        -1
    ]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("cases", nargs="?", type=Path, default=PLANS / "attention.csv")
    parser.add_argument("--rows", type=int, nargs="+", help="only these cases, counted from 1")
    parser.add_argument("--candidates", type=int, default=6, help="how many of each family's best to time")
    parser.add_argument("--all-times", action="store_true", help="print each candidate's time")
    parser.add_argument(
        "--warm", action="store_true", help="keep one set of tensors, and choose back to back"
    )
    parser.add_argument("--paged", action="store_true", help="keep the decoders' keys in a cache")
    arguments = parser.parse_args()
    rows = csv.DictReader(arguments.cases.read_text().splitlines())
    cases = [Case(**{name: int(value) for name, value in row.items()}) for row in rows]
    cases = [cases[row - 1] for row in arguments.rows] if arguments.rows else cases
    cases = [
        replace(case, paged=1) if arguments.paged and (case.queries == 1 or case.causal) else case
        for case in cases
    ]
    tools, apart, count = DeviceTools(), not arguments.warm, arguments.candidates
    torch.manual_seed(0)
    ratios: dict[str, list[float]] = {}
    with torch.cuda.stream(torch.cuda.ExternalStream(int(tools.stream.handle))), torch.no_grad():
        with torch.device("cuda"):
            benches = [
                Bench(tools, Data(case, _METHOD.apart_rotation_bytes if apart else 0)) for case in cases
            ]
        target = tools.gpu.target
        enter(
            tools,
            {each: each.data.candidates(target, count) for each in benches},
            apart,
        )
        enter(tools, {each: each.variants(_LEADERS) for each in benches}, apart)
        reports = [report(bench, arguments.all_times) for bench in benches]
    print(f"\n{_TABLE_HEAD}", *(row for row, _ in reports), "", sep="\n")
    for case, (_, ratio) in zip(cases, reports, strict=True):
        ratios.setdefault(case.group, []).append(ratio)
    for group, found in ratios.items():
        print(
            f"{group}, apart: geometric mean {statistics.geometric_mean(found):.2f}, worst {min(found):.2f}"
        )


if __name__ == "__main__":
    main()
