"""`kimectl.run_bench`, which the command `bench` prints."""

import importlib.util
import warnings
from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from contextlib import ExitStack
from dataclasses import replace
from pathlib import Path

from kimectl.base.errors import InputError, MachineError
from kimectl.base.files import StrPath
from kimectl.base.parameters import BY_NAME, FLAG, FUNCTION, PATH, TEXT, WHOLE, Kind, expect
from kimectl.base.processes import Worker, WorkerLost
from kimectl.base.targets import parse_target
from kimectl.bench.callables import bench_file
from kimectl.bench.report import Report
from kimectl.bench.runner import run_jobs
from kimectl.bench.workloads import Workload, choose_peers, jobs_for, read_workloads
from kimectl.build.builder import Builder
from kimectl.callables.loading import CaseFile, is_python, split_name
from kimectl.callables.worker import LOADING_SECONDS, CaseWorker, read_cases
from kimectl.measure.method import Method
from kimectl.plan.model import Plan
from kimectl.planner.kernels import Progress
from kimectl.runtime.core.device import find_gpu

_SIZES = Kind(
    "a dict of sizes by name",
    lambda value: BY_NAME.fits(value) and all(WHOLE.fits(each) and each >= 0 for each in value.values()),
)
_PRODUCTS = Kind(
    "a list of (M, N, K)",
    lambda value: (
        isinstance(value, list | tuple)
        and all(isinstance(each, list | tuple) and list(map(type, each)) == [int] * 3 for each in value)
    ),
)


def run_bench(
    *files: StrPath,
    gemm: Sequence[tuple[int, int, int]] = (),
    dtype: str | None = None,
    direction: str | Sequence[str] = (),
    arch: str | None = None,
    against: str | Sequence[str] = (),
    tune: bool = False,
    lock: bool = True,
    dims: Mapping[str, int] | None = None,
    cache: str = "cold",
    lines: bool = False,
    energy: bool = False,
    device: str = "cuda",
    progress: Progress | None = None,
    warn: Callable[[str], None] = warnings.warn,
) -> Report:
    """Verifies and times plans, specs, models' folders, lists of shapes, and Python files of cases.

    The keywords are the options of `kimectl bench`, with `dims` for `--set`. A case that is wrong raises
    nothing: it has a `failure` and no timings. All work on the GPU is done in other processes.
    """
    expect(PATH.or_several(), files=files)
    expect(_PRODUCTS, gemm=gemm)
    expect(TEXT.or_none(), dtype=dtype, arch=arch)
    expect(TEXT.or_several(), direction=direction, against=against)
    expect(FLAG, tune=tune, lock=lock, lines=lines, energy=energy)
    expect(_SIZES.or_none(), dims=dims)
    expect(FUNCTION.or_none(), progress=progress)
    expect(FUNCTION, warn=warn)
    if cache not in ("cold", "warm"):
        raise InputError(f"--cache is cold or warm, not '{cache}'")
    sizes, method, words = dims or {}, Method(cache), _listed(against)
    scripts = [CaseFile.at(*split_name(each)) for each in dict.fromkeys(files) if is_python(each)]
    others, workloads = [Path(each) for each in files if not is_python(each)], []
    if others or gemm or not scripts:
        workloads = read_workloads(others, gemm, dtype, sizes, _listed(direction), not lock, warn)
    elif any((dtype, direction, arch, tune, lines, set(words) - {"none"})):
        raise InputError(
            "--against, --arch, --direction, --dtype, --lines and --tune are for plans, specs and shapes, "
            "and none is given; to compare two functions, declare both as cases"
        )
    target = parse_target(arch) if arch else None
    if target and any(isinstance(workload.source, Plan) for workload in workloads):
        raise InputError("--arch is for specs and shapes; a plan is already compiled")
    functions = tuple(dict.fromkeys(filter(is_python, words)))
    peer_file, reports = _peer_file(functions, workloads), list[tuple[str, Report]]()
    with ExitStack() as stack:
        processes = [stack.enter_context(Worker(CaseWorker, file)) for file in scripts]
        listed = [read_cases(*each, sizes) for each in zip(processes, scripts, strict=True)]
        libraries = [word for word in words if word not in functions]
        peers = choose_peers(libraries, device, workloads, warn) + functions if workloads else ()
        gpu = find_gpu(device)
        if target and not target.runs_on(gpu.capability):
            raise MachineError(f"{target.name} code does not run on the {gpu.name}, which is {gpu.arch}")
        if workloads:
            with Builder(warn, progress, (target or gpu.target).name, tune, device) as builder:
                jobs = jobs_for(workloads, builder, gpu, peers, method)
            jobs = [replace(job, lines=lines, energy=energy, peer_file=peer_file) for job in jobs]
            reports.append(("", run_jobs(jobs, f"cuda:{gpu.ordinal}", progress)))
        for file, process, cases in zip(scripts, processes, listed, strict=True):
            with process:
                reports.append(
                    (file.shown, bench_file(process, cases, f"cuda:{gpu.ordinal}", method, energy, progress))
                )
    report = joined(reports)
    if energy and any(timing.joules is None for case in report.cases for timing in case.timings):
        warn(f"NVML gave no energy readings for the {gpu.name}")
    return report


def _listed(words: str | Sequence[str]) -> list[str]:
    return [words] if isinstance(words, str) else list(words)


def joined(reports: Sequence[tuple[str, Report]]) -> Report:
    """Each comes with its Python file, which goes before the name of a case that another has too."""
    uses = Counter(name for _, report in reports for name in {case.plan for case in report.cases})
    cases = [
        replace(case, plan=f"{file}:{case.plan}") if file and uses[case.plan] > 1 else case
        for file, report in reports
        for case in report.cases
    ]
    versions = {name: each for _, report in reports for name, each in report.environment.versions.items()}
    first = reports[0][1]
    return replace(first, environment=replace(first.environment, versions=versions), cases=tuple(cases))


def _peer_file(functions: Sequence[str], workloads: Sequence[Workload]) -> CaseFile | None:
    """The file of the peers that are functions, once it is known that each can take every plan's tensors."""
    if not functions:
        return None
    paths, names = zip(*map(split_name, functions), strict=True)
    if not all(names):
        raise InputError(f"--against {paths[names.index('')]} names no function; write FILE.py:NAME")
    files = [CaseFile.at(path) for path in paths]
    if len({file.path for file in files}) > 1:
        raise InputError(
            "--against takes functions of one file, since they share an interpreter; import them into one, "
            "or compare two versions with `kimectl gate`"
        )
    with Worker(CaseWorker, files[0]) as process:
        for spec in (workload.spec for workload in workloads):
            if spec.state:
                raise InputError(f"{spec.name} has state, so a function cannot be its peer")
            offered = [each.name for tensors in (spec.inputs, spec.weights, spec.outputs) for each in tensors]
            offered += [name for name in spec.buckets[-1] if name not in spec.state_dims]
            for name in names:
                try:
                    process.call(
                        LOADING_SECONDS,
                        CaseWorker.check_arguments,
                        name,
                        offered,
                        f"{name}, as a peer of {spec.name},",
                    )
                except WorkerLost as error:
                    raise InputError(f"{files[0].shown} could not be imported: {error}") from None
    if not importlib.util.find_spec("torch"):
        raise MachineError("PyTorch is not installed; run: pip install torch")
    return files[0]
