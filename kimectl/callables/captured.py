"""A function in CUDA graphs, which is how it is both verified and timed.

What is verified is a replay, on other values than the function saw while it was captured. So work that a
graph does not hold, and that its time would leave out, shows as a wrong result: a launch in another stream,
a remembered result, or arithmetic on the host.
"""

import sys
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch

from kimectl.base.errors import CheckError, MachineError
from kimectl.base.sizes import ceil_div
from kimectl.callables.declare import Call, arguments_for
from kimectl.callables.loading import CaseFile
from kimectl.callables.operands import (
    Operands,
    Tensors,
    form,
    judge,
    negate,
    other_floats,
    overwrite,
    poison,
    refuse_held_tensors,
    results_of,
    tensors_in,
)
from kimectl.measure.extras import LATENCY_CALLS, launch_latencies
from kimectl.measure.timing import Replay, Timer, rotations_for
from kimectl.runtime.core.driver import check, cuda
from kimectl.verify.buffers import MOST_COPIES, CheckResult
from kimectl.verify.tools import DeviceTools

# Triton and torch.compile compile and tune in the first call, and some libraries in the second.
_WARMING_CALLS = 3
# Where a rotation would last longer, a call is too long for its few megabytes in L2 to matter.
_LONGEST_ROTATION_MICROSECONDS = 50_000
_MEMORY_SHARE = 8


@dataclass(frozen=True)
class Captured:
    graph: Any
    calls: int
    results: Tensors  # of its last call


def use_stream(tools: DeviceTools) -> str:
    """Makes the tools' stream torch's current one, and gives torch's name of the GPU."""
    if not torch.cuda.is_available():
        raise MachineError(f"this PyTorch ({torch.__version__}) cannot use the GPU; install a CUDA 13 build")
    torch.cuda.set_device(tools.gpu.ordinal)
    wait()
    torch.cuda.set_stream(torch.cuda.ExternalStream(int(tools.stream.handle)))
    return f"cuda:{tools.gpu.ordinal}"


def wait() -> None:
    """For every stream. Unlike torch's wait, it reports a kernel's fault as one."""
    check(cuda.cuCtxSynchronize())


class CallUnderTest:
    """`values` are the inputs that `judge` knows the results of, and `trial` those to warm up on.

    It raises CheckError where the function raises or cannot be captured. Neither torch nor CUDA can be
    trusted after that.
    """

    def __init__(
        self,
        tools: DeviceTools,
        file: CaseFile,
        call: Call,
        trial: Tensors,
        values: Tensors,
        judge: Callable[[Tensors], CheckResult],
    ) -> None:
        self._tools, self._file, self.call, self._judge = tools, file, call, judge
        self._device = use_stream(tools)
        self._stream = torch.cuda.current_stream()
        refuse_held_tensors(call)
        with file.blaming("copying its inputs", CheckError):
            self._given = arguments_for(call.function, "the call", values)
            if idle := [name for name in call.changes if name not in self._given]:
                raise CheckError(f"the call does not take '{idle[0]}', so it cannot change it")
            self._source = Operands(self._given, self._device)
            self.first = Operands({name: trial.get(name) for name in self._given}, self._device)
        if unlike := [name for name, each in self._source.layout.items() if self.first.layout[name] != each]:
            raise CheckError(
                f"the size or value of the input '{unlike[0]}' depends on the seed; only a tensor's elements "
                "may, so draw the rest from a generator with a seed of its own"
            )
        self.first.differ_from(self._source, self.inputs)  # `inputs` may set a seed of its own
        # What is only written is the same memory in each call, as a plan's outputs are.
        names = tensors_in(self._given).keys()
        self._rotating = self.first.sharing(names - {*call.writes, *call.scratch})
        self._copies: list[Operands] = []
        # Dropping one graph can free the workspace of torch's cuBLAS, which the others use too.
        self._graphs: list[Any] = []
        for _ in range(_WARMING_CALLS):
            self.run()
        self.single = self.capture([self.first.values])

    def run(self) -> Tensors:
        """One plain call."""
        wait()
        with self._file.blaming("the call", CheckError):
            returned = self.call.function(**self.first.values)
            wait()
            results = results_of(self.call, returned, self.first.values)
        if strays := [name for name, each in results.items() if not each.is_cuda]:
            raise CheckError(f"'{strays[0]}' is not on the GPU")
        return results

    def capture(self, calls: Sequence[Tensors], apart: bool = False, editable: bool = False) -> Captured:
        graph = torch.cuda.CUDAGraph(keep_graph=True) if editable else torch.cuda.CUDAGraph()
        self._graphs.append(graph)
        wait()
        with torch.cuda.stream(self._stream):
            graph.capture_begin(capture_error_mode="relaxed")
            try:
                for values in calls:
                    returned = None  # so that the next call's results take the same memory
                    returned = self.call.function(**values)
                    if apart:
                        self._tools.tick()
                graph.capture_end()
            except Exception as error:
                with suppress(Exception):
                    graph.capture_end()
                raise CheckError(
                    f"{self._file.explain('capturing the call', error)}. A call is timed in a CUDA graph, so "
                    "it may not wait for the GPU, read a tensor's values, or leave work in another stream"
                ) from None
        wait()
        with self._file.blaming("the call", CheckError):
            return Captured(graph, len(calls), results_of(self.call, returned, calls[-1]))

    def replay(self, captured: Captured) -> Replay:
        def launch() -> None:
            try:
                with torch.cuda.stream(self._stream):
                    captured.graph.replay()
            except RuntimeError:
                wait()  # an earlier replay may have faulted
                raise

        return Replay(launch, captured.calls, keep=self)

    def rewind(self) -> None:
        for each in (self.first, *self._copies):
            each.load(self._source)

    def spoil(self, captured: Captured) -> None:
        """Makes the inputs fresh, and the results NaN. A result may be a view of an input."""
        for result in captured.results.values():
            poison(result)
        self.rewind()
        for name in self.call.writes:
            poison(self.first.values[name])

    def _attempt(self, captured: Captured) -> CheckResult:
        self.spoil(captured)
        self.replay(captured).launch()
        wait()
        return self.first.damage(self._source, self.call.changes) or self._judge(captured.results)

    def verify(self) -> CheckResult:
        verdict = self._attempt(self.single)
        if not verdict.fault:
            return self._hidden_input() or verdict
        if self.first.damage(self._source, self.call.changes):
            return verdict
        self.spoil(self.single)
        if self._judge(self.run()).fault:
            return verdict
        return CheckResult(
            verdict.error,
            f"{verdict.fault}; a plain call looked right, so some of its work may be outside torch's current "
            "stream, or be left from an earlier call",
        )

    def _hidden_input(self) -> CheckResult | None:
        """A tensor that a helper or a dict keeps shows when its values change, and the results with them."""

        def matter(tensors: Sequence[Any]) -> bool:
            self.spoil(self.single)
            for each in tensors:
                negate(each)
            self.replay(self.single).launch()
            for each in tensors:
                negate(each)
            wait()
            return bool(self._judge(self.single.results).fault)

        own = (self.first.values, self._source.values, self.single.results)
        others = other_floats(each for part in own for each in tensors_in(part).values())
        if not (others and matter(others)):
            return None
        read = next((form(each) for each in others if matter([each])), "floats")
        advice = "which is not among its inputs and would stay in L2; take it as an argument"
        return CheckResult(0.0, f"it reads a tensor of {read}, {advice}")

    def judge_again(self, captured: Captured) -> str:
        """The last of successive calls, where they do not move their tensors on, and else a single call."""
        return self._attempt(self.single if self.call.updates else captured).fault

    @property
    def inputs(self) -> dict[str, Any]:
        """The tensors that it reads, as it was verified on them."""
        unread = self.call.writes + self.call.scratch
        return {name: each for name, each in tensors_in(self._source.values).items() if name not in unread}

    def results_on(self, inputs: Tensors) -> Tensors:
        """With these values in its inputs. The results last until the next replay."""
        self.spoil(self.single)
        for name, values in inputs.items():
            overwrite(self.first.values[name], values)
        self.replay(self.single).launch()
        wait()
        return self.single.results

    @property
    def has_overflowed(self) -> bool:
        """Whether repeated updates have left values that are not finite."""
        wait()
        return not all(self.first.values[name].double().isfinite().all() for name in self.call.updates)

    @property
    def bytes(self) -> int:
        """Of each tensor that it reads, and each result."""
        return sum(each.nbytes for each in (*self.inputs.values(), *self.single.results.values()))

    def rough_microseconds(self) -> float:
        return Timer(self._tools).sample(self.replay(self.single), 1)

    def touched_bytes(self, moved: int) -> int:
        """Of one copy of the inputs. A call may read only a few rows of a table."""
        total: int = sum(self._given[name].nbytes for name in self._rotating)
        return min(total, moved) if moved else total

    def copies_for(self, rotation_bytes: int, moved: int, microseconds: float) -> int:
        if not rotation_bytes or not self._rotating:
            return 1
        most = (
            MOST_COPIES,
            ceil_div(rotation_bytes, max(self.touched_bytes(moved), 1)),
            int(_LONGEST_ROTATION_MICROSECONDS / max(microseconds, 1)),
            self._tools.gpu.memory_bytes // _MEMORY_SHARE // self.first.bytes,
        )
        return max(min(most), 2)

    def rotation(self, copies: int) -> list[dict[str, Any]]:
        """The arguments of successive calls."""
        rotating = {name: each for name, each in self._given.items() if name in self._rotating}
        self._copies += [Operands(rotating, self._device) for _ in range(len(self._copies) + 1, copies)]
        return [self.first.values | each.values for each in (self.first, *self._copies)][:copies]

    def successive(self, copies: int, microseconds: float, apart: bool = False) -> Captured:
        """A graph of whole rotations."""
        return self.capture(self.rotation(copies) * rotations_for(copies, microseconds), apart)

    def latencies(self, copies: int, replay: Replay) -> tuple[float, ...]:
        graphs = [self.capture([values]).graph for values in self.rotation(copies)[:LATENCY_CALLS]]
        handles = [cuda.CUgraphExec(graph.raw_cuda_graph_exec()) for graph in graphs]
        return launch_latencies(self._tools.stream, [partial(_launch, each) for each in handles], replay)


def start_libraries(tools: DeviceTools, file: CaseFile) -> None:
    """Verifies a call that does next to nothing, and launches such a kernel if the file uses Triton."""
    values = {"x": torch.randn(1024, device=use_stream(tools)).bfloat16()}
    right = {"result": values["x"].double().neg()}
    check_result = partial(judge, expected=right, tolerances={"result": 0.01})
    CallUnderTest(tools, file, Call(lambda x: x.neg()), values, values, check_result).verify()
    if triton := sys.modules.get("triton"):
        triton.jit(_nothing)[(1,)]()
    wait()


def _nothing() -> None:
    pass


def _launch(graph: Any, stream: Any) -> None:
    check(cuda.cuGraphLaunch(graph, stream))
