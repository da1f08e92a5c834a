"""`profile FILE.py`. A function cannot stop after k launches, so the prefixes are cut from its graph."""

import re
from collections.abc import Mapping, Sequence
from contextlib import chdir
from dataclasses import dataclass, replace
from graphlib import TopologicalSorter
from pathlib import Path
from typing import Any

from kimectl.base.errors import CheckError
from kimectl.base.processes import Worker, WorkerLost
from kimectl.callables.loading import CaseFile, split_name
from kimectl.callables.worker import LOADING_SECONDS, CaseWorker, admit, read_cases
from kimectl.measure.method import Ceilings, Method
from kimectl.measure.timing import Replay, rotations_for
from kimectl.nvrtc.limits import Occupancy, occupancy
from kimectl.nvrtc.resources import demangled
from kimectl.planner.kernels import Progress
from kimectl.profile.breakdown import (
    NO_KERNEL,
    CaseProfile,
    LaunchProfile,
    Profile,
    apportion,
    bound_of,
    rates_of,
)
from kimectl.profile.counters import with_counters
from kimectl.profile.profiler import CASE_SECONDS, GRAPH_LAUNCHES, MOST_LAUNCHES, race_prefixes
from kimectl.runtime.core.device import Gpu, find_gpu
from kimectl.runtime.core.driver import check, cuda
from kimectl.runtime.core.resources import CudaGraph, Resource, Stream

# For each node of a graph, those that it waits for.
Waits = Mapping[int, Sequence[int]]


@dataclass(frozen=True)
class Launched:
    """A node of a call's graph. One that copies or sets memory has no threads."""

    name: str
    blocks: int = 0
    threads: int = 0
    registers: int = 0
    shared_bytes: int = 0


def profile_file(path: Path, sizes: Mapping[str, int], device: str, progress: Progress | None) -> Profile:
    file, profiles = CaseFile.at(*split_name(path)), []
    with Worker(CaseWorker, file) as process:
        cases = read_cases(process, file, sizes)
        device = f"cuda:{find_gpu(device).ordinal}"
        process.call(LOADING_SECONDS, CaseWorker.start, device)
        ceilings = process.call(CASE_SECONDS, CaseWorker.ceilings)
        environment = process.call(CASE_SECONDS, CaseWorker.environment)
        for done, case in enumerate(cases):
            if progress:
                progress("profiling", done, len(cases))
            try:
                fault = admit(process, case, device)
                found = None if fault else process.call(CASE_SECONDS, _profile, ceilings)
            except WorkerLost as error:
                found, fault = None, str(error)
            profiles.append(found or CaseProfile(case.name, case.dims, failure=fault))
    return Profile(environment, ceilings, tuple(profiles))


def _profile(worker: CaseWorker, ceilings: Ceilings) -> CaseProfile:
    found, tools = worker.admitted, worker.runner.tools
    tested, case = found.tested, found.case
    one = tested.capture([tested.first.values], editable=True)
    count = len(_waits(cuda.CUgraph(one.graph.raw_cuda_graph())))
    if not 0 < count <= MOST_LAUNCHES:
        raise CheckError(f"it has {count} launches a call, and profile takes 1 to {MOST_LAUNCHES}")
    # Whole calls get every second set of operands, and those alone must outgrow L2.
    copies = tested.copies_for(
        2 * Method().rotation_for(case.flops, found.bytes), found.bytes, found.microseconds
    )
    calls = tested.rotation(copies) * rotations_for(copies, found.microseconds)
    turns = min(len(calls) // 2, GRAPH_LAUNCHES // (2 * count))
    graph = cuda.CUgraph(tested.capture(calls[: 2 * turns], editable=True).graph.raw_cuda_graph())
    waits = _waits(graph)
    if len(waits) != 2 * turns * count:
        raise CheckError("its calls differ in their launches, so their time cannot be divided among those")
    order = list(TopologicalSorter(waits).static_order())
    replays = [
        _replay(graph, *cut(order, waits, count, length), tools.stream, turns) for length in range(count + 1)
    ]
    tested.rewind()
    samples = race_prefixes(worker.runner.timer, replays)
    launched = [_describe(cuda.CUgraphNode(node)) for node in order[count : 2 * count]]
    profile = divide(launched, samples, case.flops, found.bytes, tools.gpu, ceilings)
    return replace(profile, plan=case.name, dims=case.dims)


def _waits(graph: Any) -> dict[int, list[int]]:
    count = check(cuda.cuGraphGetNodes(graph))[-1]
    waits: dict[int, list[int]] = {int(node): [] for node in check(cuda.cuGraphGetNodes(graph, count))[0]}
    if count := check(cuda.cuGraphGetEdges(graph))[-1]:
        before, after = check(cuda.cuGraphGetEdges(graph, count))[:2]
        for first, second in zip(before, after, strict=True):
            waits[int(second)].append(int(first))
    return waits


def cut(
    order: Sequence[int], waits: Waits, count: int, length: int
) -> tuple[list[int], list[tuple[int, int]]]:
    """What leaves every second call of `count` nodes with its first `length`: nodes to drop, edges to add."""
    dropped: list[int] = []
    edges: list[tuple[int, int]] = []
    for start in range(0, len(order), 2 * count):
        end = start + 2 * count
        kept, gone = order[start : start + count + length], set(order[start + count + length : end])
        tails = set(kept).difference(*(waits[node] for node in kept))
        heads = [node for node in order[end : end + count] if gone.intersection(waits[node])]
        edges += [(tail, head) for head in heads for tail in sorted(tails) if tail not in waits[head]]
        dropped += sorted(gone)
    return dropped, edges


def _replay(
    graph: Any, dropped: Sequence[int], edges: Sequence[tuple[int, int]], stream: Stream, turns: int
) -> Replay:
    with Resource(check(cuda.cuGraphClone(graph)), cuda.cuGraphDestroy) as clone:

        def twin(node: int) -> Any:
            return check(cuda.cuGraphNodeFindInClone(cuda.CUgraphNode(node), clone.handle))

        links, doomed = [(twin(first), twin(second)) for first, second in edges], list(map(twin, dropped))
        for node in doomed:
            check(cuda.cuGraphDestroyNode(node))
        for first, second in links:
            check(cuda.cuGraphAddDependencies(clone.handle, [first], [second], [cuda.CUgraphEdgeData()], 1))
        ready = CudaGraph(clone)
    return Replay(lambda: ready.launch(stream.handle), turns)


def _describe(node: Any) -> Launched:
    kind = check(cuda.cuGraphNodeGetType(node))
    if kind != cuda.CUgraphNodeType.CU_GRAPH_NODE_TYPE_KERNEL:
        return Launched(kind.name.removeprefix("CU_GRAPH_NODE_TYPE_").lower())
    launch = check(cuda.cuGraphKernelNodeGetParams(node))
    function = launch.func if int(launch.func) else check(cuda.cuKernelGetFunction(launch.kern))
    registers, static_bytes = (
        check(
            cuda.cuFuncGetAttribute(getattr(cuda.CUfunction_attribute, f"CU_FUNC_ATTRIBUTE_{name}"), function)
        )
        for name in ("NUM_REGS", "SHARED_SIZE_BYTES")
    )
    return Launched(
        short_name(check(cuda.cuFuncGetName(function)).decode()),
        launch.gridDimX * launch.gridDimY * launch.gridDimZ,
        launch.blockDimX * launch.blockDimY * launch.blockDimZ,
        registers,
        static_bytes + launch.sharedMemBytes,
    )


def short_name(symbol: str) -> str:
    """Without its namespaces, template arguments and parameters, which can run to pages."""
    name, found = demangled(symbol), 1
    while found:
        name, found = re.subn(r"<[^<>]*>", "", name)
    return re.split(r"::| ", name.partition("(")[0].strip())[-1] or symbol


def divide(
    launched: Sequence[Launched],
    prefixes: Sequence[Sequence[float]],
    flops: int,
    moved: int,
    gpu: Gpu,
    ceilings: Ceilings,
) -> CaseProfile:
    """The work is known only for the whole call, so a launch has rates only if it is alone."""
    times, launches = apportion(prefixes), list[LaunchProfile]()
    total, alone = sum(time for time, _ in times), len(launched) == 1
    whole = rates_of(flops, moved, total, ceilings) if total > 0 else None
    for number, (each, (time, interval)) in enumerate(zip(launched, times, strict=True), 1):
        resident = Occupancy(0, 0, 0, NO_KERNEL)
        if each.threads:
            resident = occupancy(gpu.target, each.registers, each.threads, each.shared_bytes)
        filled, resolved = min(each.blocks, gpu.multiprocessors), time > 0 and interval[0] > 0
        rates = whole if alone and resolved else None
        spread = filled / gpu.multiprocessors if each.threads else 1
        launches.append(
            LaunchProfile(
                line=f"{number} {each.name}",
                kernel=each.name,
                choice="",
                flops=flops if alone else 0,
                bytes=moved if alone else 0,
                microseconds=time,
                interval_us=interval,
                share=time / total if total else 0.0,
                rates=rates,
                blocks=each.blocks,
                threads=each.threads,
                registers=each.registers,
                shared_bytes=each.shared_bytes,
                occupancy=resident.fraction,
                occupancy_limit=resident.limit,
                multiprocessors=filled,
                waves=each.blocks / (gpu.multiprocessors * max(resident.blocks, 1)),
                bound="unknown" if resolved and not alone else bound_of(time, rates, spread),
            )
        )
    return CaseProfile("", {}, total, tuple(launches), rates=whole)


def add_case_counters(profile: Profile, path: Path, device: str) -> Profile:
    right = [(case.plan, case.dims) for case in profile.cases if case.launches]
    file = CaseFile.at(*split_name(path))
    return with_counters(profile, lambda _: None, _launch_each, file, right, device, Path.cwd())


def _launch_each(
    file: CaseFile, cases: Sequence[tuple[str, Mapping[str, int]]], device: str, folder: Path
) -> None:
    with chdir(folder):
        worker = CaseWorker(file)
        for name, dims in cases:
            worker.start(device)
            case = next(each for each in worker.listing(dims) if (each.name, each.dims) == (name, dims))
            if fault := worker.admit(case):
                raise CheckError(f"{name}: {fault}")
            check(cuda.cuProfilerStart())
            worker.admitted.tested.run()
            check(cuda.cuProfilerStop())
