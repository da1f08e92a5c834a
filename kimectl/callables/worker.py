"""The process that holds one file of cases. The caller's own process never imports such a file."""

from __future__ import annotations

import gc
import resource
import sys
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING

from kimectl.base.errors import CheckError, InputError, needing_packages, suggest
from kimectl.base.processes import Worker, WorkerLost
from kimectl.base.sizes import format_dims
from kimectl.callables.declare import DEVICE, arguments_for
from kimectl.callables.loading import CaseFile, LoadedFile

if TYPE_CHECKING:
    from kimectl.bench.report import Environment
    from kimectl.bench.runner import BenchWorker
    from kimectl.callables.captured import CallUnderTest, Captured
    from kimectl.callables.operands import Expected
    from kimectl.measure.method import Ceilings

# A file may build an extension as it is imported.
LOADING_SECONDS = 900.0


@dataclass(frozen=True)
class SizedCase:
    """A declared case at one of its sizes."""

    name: str
    dims: Mapping[str, int]
    flops: int
    bytes: int | None
    timeout: float


@dataclass(frozen=True)
class Admitted:
    """A case that was found right."""

    case: SizedCase
    tested: CallUnderTest
    expected: Expected
    error: float
    bytes: int
    microseconds: float  # roughly


class CaseWorker:
    def __init__(self, file: CaseFile) -> None:
        self._file = file
        self._loaded: LoadedFile | None = None
        self._runner: BenchWorker | None = None
        self._admitted: Admitted | None = None
        self.turn: tuple[Captured, int] | None = None  # what the gate times, and how many times in a turn

    @property
    def loaded(self) -> LoadedFile:
        self._loaded = self._loaded or LoadedFile(self._file)
        return self._loaded

    @property
    def runner(self) -> BenchWorker:
        assert self._runner
        return self._runner

    @property
    def admitted(self) -> Admitted:
        assert self._admitted
        return self._admitted

    def sources(self) -> set[str]:
        return self.loaded.sources()

    def peak_bytes(self) -> tuple[int, int]:
        """The most that the process has held on the host, and through torch on its GPU."""
        import torch

        return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss << 10, torch.cuda.max_memory_reserved()

    def listing(self, sizes: Mapping[str, int]) -> list[SizedCase]:
        """`sizes` replace the declared ones of those names. It needs no GPU."""
        file, cases = self._file, self.loaded.cases()
        found = {}
        for case in (each for each in cases.values() if file.name in ("", each.name)):
            for declared in case.sizes:
                dims = {name: sizes.get(name, size) for name, size in declared.items()}
                with file.blaming(f"counting the work of {case.name} at {format_dims(dims)}", InputError):
                    arguments_for(case.inputs, f"the inputs of {case.name}", {**dims, DEVICE: ""})
                    sized = SizedCase(case.name, dims, *case.work(dims), case.timeout)
                found[case.name, frozenset(dims.items())] = sized
        return list(found.values())

    def names(self) -> list[str]:
        return list(self.loaded.cases())

    def check_arguments(self, name: str, offered: Sequence[str], role: str) -> None:
        """Whether a function of the file takes only these."""
        function = self.loaded.call(name).function
        with self._file.blaming(name, InputError):
            arguments_for(function, role, dict.fromkeys(offered))

    def start(self, device: str) -> None:
        """Does what is slow and no case's fault, and frees the last case."""
        self.loaded.cases()
        with needing_packages("a case in a Python file", "torch"):
            import torch

            from kimectl.bench.runner import BenchWorker
            from kimectl.callables.captured import use_stream

        self._runner = self._runner or BenchWorker(device)
        use_stream(self._runner.tools)
        self._admitted = self.turn = None
        gc.collect()
        torch.cuda.empty_cache()

    def rehearse(self, cases: Sequence[SizedCase], device: str, is_first: bool) -> bool:
        """Loads what verifying will need, which takes seconds. No call runs, so others may use the GPU."""
        self.start(device)
        from kimectl.callables.captured import start_libraries
        from kimectl.callables.operands import Expected, draw

        start_libraries(self.runner.tools, self._file)
        for case in cases:
            declared = self.loaded.cases()[case.name]
            Expected(self._file, declared, draw(self._file, declared, case.dims, device, 0), device)
        self.start(device)
        if not is_first:  # which looks through all objects for tensors that a call hides
            gc.freeze()  # or each collection would walk through all of torch
        return True

    def ceilings(self) -> Ceilings:
        return self.runner.ceilings()

    def environment(self) -> Environment:
        found = self.runner.environment()
        used = {name: sys.modules.get(name) for name in ("torch", "triton", "cutlass", "cupy")}
        versions = {
            name: str(each.__version__)
            for name, each in used.items()
            if each and hasattr(each, "__version__")
        }
        return replace(found, versions={**found.versions, **versions})

    def admit(self, case: SizedCase) -> str:
        """Verifies a case, and says what is wrong with it, if anything. Nothing is timed before that."""
        from kimectl.callables.captured import CallUnderTest, use_stream, wait
        from kimectl.callables.operands import Expected, draw

        file, declared, tools = self._file, self.loaded.cases()[case.name], self.runner.tools
        device = use_stream(tools)
        trial, values = (draw(file, declared, case.dims, device, seed) for seed in (1, 0))
        wait()
        expected = Expected(file, declared, values, device)
        tested = CallUnderTest(tools, file, declared.call, trial, values, expected.judge)
        verdict = tested.verify()
        if not verdict.fault:
            moved = tested.bytes if case.bytes is None else case.bytes
            self._admitted = Admitted(
                case, tested, expected, verdict.error, moved, tested.rough_microseconds()
            )
        elif verdict.strayed:  # it may have spoilt more than the guards show
            raise CheckError(verdict.fault)
        return verdict.fault


CaseProcess = Worker[CaseWorker]


def read_cases(
    process: CaseProcess, file: CaseFile, sizes: Mapping[str, int], may_lack: bool = False
) -> list[SizedCase]:
    try:
        cases = process.call(LOADING_SECONDS, CaseWorker.listing, sizes)
    except WorkerLost as error:
        raise InputError(f"{file.shown} could not be imported: {error}") from None
    if not (cases or may_lack):
        if names := process.call(LOADING_SECONDS, CaseWorker.names):
            raise InputError(f"{file.shown} has no case '{file.name}'{suggest(file.name, names)}")
        raise InputError(f"{file.shown} declares no case; decorate a function with @kimectl.case(...)")
    known = dict.fromkeys(name for case in cases for name in case.dims)
    if unknown := [name for name in sizes if name not in known]:
        raise InputError(f"{file.shown}: no case has the size '{unknown[0]}'{suggest(unknown[0], known)}")
    return cases


def admit(process: CaseProcess, case: SizedCase, device: str) -> str:
    """The case's fault, if it has one. After a crash or a hang, the next case gets a new process."""
    try:
        process.call(LOADING_SECONDS, CaseWorker.start, device)
        return process.call(case.timeout, CaseWorker.admit, case)
    except WorkerLost as error:
        advice = (
            "; if it is only slow to compile, raise its timeout=" if str(error).startswith("hung") else ""
        )
        return f"{error}{advice}"
