"""What `bench` or `profile` is asked to measure, and against whom."""

import csv
import importlib.util
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

from kimectl.bench.peers.cublaslt_api import find_library
from kimectl.bench.report import CUBLASLT, Method
from kimectl.bench.runner import COMPILED, EAGER, Order
from kimectl.building import Builder
from kimectl.cli.console import warn
from kimectl.cli.sizes import parse_product, parse_sizes
from kimectl.dtypes import parse_dtype
from kimectl.errors import InputError, MachineError, suggest
from kimectl.files import file_error
from kimectl.plan.file import read_plan
from kimectl.plan.model import Bucket, Plan
from kimectl.runtime.device import Gpu, find_gpu
from kimectl.runtime.gpu_plan import program_for
from kimectl.runtime.request import find_bucket
from kimectl.spec.load import load_spec
from kimectl.spec.model import Spec
from kimectl.spec.product import product_spec

_PEERS = {"cublaslt": CUBLASLT, "torch": EAGER, "torch.compile": COMPILED, "none": ""}
_MOST_PRODUCTS = 10_000


@dataclass(frozen=True)
class Workload:
    source: Plan | Spec
    path: Path | None
    sizes: Mapping[str, int]


def read_workloads(
    files: Sequence[Path], products: Sequence[str], dtype: str, dims: Sequence[str]
) -> list[Workload]:
    sizes, element = parse_sizes(dims), parse_dtype(dtype)
    if 0 in sizes.values():
        raise InputError("a size of 0 does nothing, so there is nothing to time")
    shapes, workloads = list(map(parse_product, products)), []
    for path in files:
        if path.suffix.lower() == ".csv":
            shapes += _read_products(path)
        else:
            source = load_spec(path) if path.suffix.lower() in (".yaml", ".yml") else read_plan(path)
            _check_sizes(source, sizes, path)
            workloads.append(Workload(source, path, sizes))
    if sizes and not workloads:
        raise InputError("--set sizes the buckets of a plan or spec, and none is given")
    workloads += [Workload(product_spec(*shape, element), None, {}) for shape in dict.fromkeys(shapes)]
    if not workloads:
        raise InputError("nothing to measure; give a plan, a spec or --gemm MxNxK")
    return workloads


def _check_sizes(source: Plan | Spec, sizes: Mapping[str, int], path: Path) -> None:
    """Before any compiling, which a spec's buckets do not need."""
    largest = source.programs[0].buckets[-1].dims if isinstance(source, Plan) else source.buckets[-1]
    try:
        find_bucket([Bucket(largest, (), (), 0, 0)], sizes)
    except InputError as error:
        raise InputError(f"{path}: {error}") from None


def _read_products(path: Path) -> list[tuple[int, int, int]]:
    shapes = []
    try:
        with path.open(encoding="utf-8-sig", newline="") as file:
            rows = csv.reader(file)
            header = [name.strip().lower() for name in next(rows, [])]
            if not {"m", "n", "k"} <= set(header):
                raise InputError("the first row must name the columns m, n and k, with commas between them")
            for row in filter(lambda cells: "".join(cells).strip(), rows):
                if "".join(row[len(header) :]).strip():  # such as 4,096
                    raise InputError(
                        f"line {rows.line_num}: there are {len(row)} cells under {len(header)} headings"
                    )
                cells = dict(zip(header, row, strict=False))
                sizes = [cells.get(name, "").strip() for name in "mnk"]
                if not all(size.isdecimal() and len(size) <= 10 for size in sizes):
                    raise InputError(f"line {rows.line_num}: m, n and k must be whole numbers, not {sizes}")
                shapes.append((int(sizes[0]), int(sizes[1]), int(sizes[2])))
                if 0 in shapes[-1]:
                    raise InputError(f"line {rows.line_num}: a size of 0 leaves nothing to time")
                if len(shapes) > _MOST_PRODUCTS:
                    raise InputError(f"it may list at most {_MOST_PRODUCTS:,} products")
    except OSError as error:
        raise file_error("read", path, error) from None
    except (InputError, UnicodeDecodeError, csv.Error) as error:
        raise InputError(f"{path}: {error}") from None
    if not shapes:
        raise InputError(f"{path} lists no products")
    return shapes


def choose_peers(words: Sequence[str], device: str) -> tuple[str, ...]:
    """cuBLASLt where it is installed, and the others that are named."""
    names = [name.strip().lower() for word in words for name in word.split(",")]
    if unknown := [name for name in names if name not in _PEERS]:
        raise InputError(f"unknown peer '{unknown[0]}'{suggest(unknown[0], _PEERS)}")
    find_gpu(device)
    peers = [_PEERS[name] for name in names if name != "none"]
    if {EAGER, COMPILED} & set(peers) and not importlib.util.find_spec("torch"):
        raise MachineError("PyTorch is not installed; run: pip install torch")
    if "none" not in names or CUBLASLT in peers:
        try:
            find_library()
            peers.insert(0, CUBLASLT)
        except MachineError as error:
            if CUBLASLT in peers:
                raise
            warn(str(error))
    return tuple(dict.fromkeys(peers))


def plan_of(workload: Workload, builder: Builder) -> Plan:
    """A spec is compiled with the lock file beside it, unless it is to be tuned."""
    if isinstance(workload.source, Plan):
        return workload.source
    lock = workload.path and workload.path.with_suffix(".lock")
    return builder.build(workload.source, lock=lock if lock and lock.exists() and not builder.tunes else None)


def orders_for(
    workloads: Sequence[Workload], builder: Builder, gpu: Gpu, peers: tuple[str, ...], method: Method
) -> list[Order]:
    """One for each bucket, but where `--set` gives a dim's size."""
    orders = []
    for workload in workloads:
        plan, path = plan_of(workload, builder), workload.path
        buckets = program_for(plan, gpu).buckets
        cases = {str(dims): dims for bucket in buckets for dims in [{**bucket.dims, **workload.sizes}]}
        orders += [
            Order(replace(plan, values={}), dims, path if plan.values else None, peers, method)
            for dims in cases.values()
        ]
    return orders
