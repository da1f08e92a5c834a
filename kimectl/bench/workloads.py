"""What `bench` or `profile` is asked to measure, and against whom."""

import importlib.util
import os
import warnings
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

from kimectl.base.dtypes import parse_dtype
from kimectl.base.errors import InputError, MachineError, suggest
from kimectl.bench.peers.patterns import needs_torch
from kimectl.bench.report import CUBLASLT
from kimectl.bench.runner import COMPILED, EAGER, BenchJob
from kimectl.bench.shapes import SHAPE_SUFFIXES, read_shapes
from kimectl.build.builder import Builder, LockFile
from kimectl.build.sources import read_source
from kimectl.gate.sides import SPECS
from kimectl.ir.ops.python import WithoutCode
from kimectl.measure.method import Method
from kimectl.plan.file import read_plan
from kimectl.plan.model import Bucket, Plan
from kimectl.runtime.call import find_bucket
from kimectl.runtime.core import cublaslt
from kimectl.runtime.core.device import Gpu, find_gpu, program_for
from kimectl.spec.check import check_spec
from kimectl.spec.model import Spec
from kimectl.spec.product import DIRECTIONS, product_spec
from kimectl.tensorio.formats import is_onnx

_PEERS = {"cublaslt": CUBLASLT, "torch": EAGER, "torch.compile": COMPILED, "none": ""}


@dataclass(frozen=True)
class Workload:
    source: Plan | Spec
    path: Path | None
    sizes: Mapping[str, int]
    lock: LockFile | None = None

    @property
    def spec(self) -> Spec:
        return (
            check_spec(self.source.spec, self.source.name) if isinstance(self.source, Plan) else self.source
        )


def read_workloads(
    files: Sequence[Path],
    products: Sequence[tuple[int, int, int]],
    dtype: str | None,
    sizes: Mapping[str, int],
    directions: Sequence[str] = (),
    no_lock: bool = False,
    warn: Callable[[str], None] = warnings.warn,
) -> list[Workload]:
    element = parse_dtype(dtype or "bf16")
    if 0 in sizes.values():
        raise InputError("a size of 0 does nothing, so there is nothing to time")
    ways = [way.strip().lower() for word in directions for way in word.split(",")]
    if unknown := [way for way in ways if way not in DIRECTIONS]:
        raise InputError(f"unknown direction '{unknown[0]}'{suggest(unknown[0], DIRECTIONS)}")
    shapes, workloads = [product_spec(*product, element) for product in products], []
    for path in files:
        if path.suffix.lower() in SHAPE_SUFFIXES:
            shapes += read_shapes(path, element, ways or DIRECTIONS[:1])
            continue
        if is_onnx(path):  # it is built for the sizes that are asked for, of which it may need some fixed
            spec = read_source(path, warn, sizes, dtype=dtype).spec
            dims = spec.buckets[-1]
            workloads.append(Workload(spec, path, {name: sizes[name] for name in sizes if name in dims}))
        elif path.suffix.lower() in SPECS or os.path.isdir(path):
            stated = dtype if os.path.isdir(path) else None
            source = read_source(path, warn, lock=False if no_lock else None, dtype=stated)
            workloads.append(Workload(source.spec, path, sizes, source.lock))
        else:
            workloads.append(Workload(_verifiable_plan(path), path, sizes))
        _check_sizes(workloads[-1].source, workloads[-1].sizes, path)
    if sizes and not workloads:
        raise InputError("--set sizes the buckets of a plan or spec, and none is given")
    if ways and not any(map(needs_torch, shapes)):
        raise InputError("--direction is for a CSV file of convolutions, and none is given")
    workloads += [Workload(spec, None, {}) for spec in {spec.name: spec for spec in shapes}.values()]
    if not workloads:
        raise InputError("nothing to measure; give a plan, a spec, a Python file of cases or --gemm MxNxK")
    return workloads


def _verifiable_plan(path: Path) -> Plan:
    plan = read_plan(path)
    try:
        if plan.spec.get("kernels"):
            check_spec(plan.spec, plan.name).require_references()
    except WithoutCode as error:
        raise InputError(f"{path}: {error}") from None
    return plan


def _check_sizes(source: Plan | Spec, sizes: Mapping[str, int], path: Path) -> None:
    """Before any compiling, which a spec's buckets do not need."""
    largest = source.programs[0].buckets[-1].dims if isinstance(source, Plan) else source.buckets[-1]
    try:
        find_bucket([Bucket(largest, (), (), 0, 0)], sizes)
    except InputError as error:
        raise InputError(f"{path}: {error}") from None


def choose_peers(
    words: Sequence[str], device: str, workloads: Sequence[Workload], warn: Callable[[str], None]
) -> tuple[str, ...]:
    """Those that are named, cuBLASLt where it is installed, and PyTorch for work that cuBLASLt lacks."""
    names = [name.strip().lower() for word in words for name in word.split(",")]
    if unknown := [name for name in names if name not in _PEERS]:
        raise InputError(f"unknown peer '{unknown[0]}'{suggest(unknown[0], _PEERS)}")
    find_gpu(device)
    peers = [_PEERS[name] for name in names if name != "none"]
    has_torch, advice = importlib.util.find_spec("torch"), "PyTorch is not installed; run: pip install torch"
    if {EAGER, COMPILED} & set(peers) and not has_torch:
        raise MachineError(advice)
    if "none" not in names and any(needs_torch(workload.spec) for workload in workloads):
        if has_torch:
            peers.append(EAGER)
        else:
            warn(f"convolutions and grouped products have no peer: {advice}")
    if "none" not in names or CUBLASLT in peers:
        try:
            cublaslt.version()
            peers.insert(0, CUBLASLT)
        except MachineError as error:
            if CUBLASLT in peers:
                raise
            warn(str(error))
    return tuple(dict.fromkeys(peers))


def plan_of(workload: Workload, builder: Builder) -> Plan:
    if isinstance(workload.source, Plan):
        return workload.source
    return builder.build(workload.source, lock=workload.lock)


def jobs_for(
    workloads: Sequence[Workload], builder: Builder, gpu: Gpu, peers: tuple[str, ...], method: Method
) -> list[BenchJob]:
    """One for each bucket, but where `--set` gives a dim's size."""
    orders = []
    for workload in workloads:
        plan, path = plan_of(workload, builder), workload.path
        buckets = program_for(plan, gpu).buckets
        cases = {str(dims): dims for bucket in buckets for dims in [{**bucket.dims, **workload.sizes}]}
        orders += [
            BenchJob(replace(plan, values={}), dims, path if plan.values else None, peers, method)
            for dims in cases.values()
        ]
    return orders
