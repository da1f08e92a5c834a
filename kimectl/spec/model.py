"""A checked spec. Fixed dims are already numbers here; only bucketed ones keep their names."""

import itertools
from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from kimectl.base.dtypes import DType
from kimectl.base.sizes import Condition, Shape, Size, combine
from kimectl.base.tensors import Tensor, Weight
from kimectl.ir.graph import Definition, Graph
from kimectl.ir.node import KernelResult, number
from kimectl.ir.ops.python import PythonCode, PythonReference, WithoutCode

# Plans hold scratch as rows of one vector, whatever a kernel keeps there.
SCRATCH_DTYPE, SCRATCH_COLUMNS = DType.F32, 8


@dataclass(frozen=True)
class KernelMap:
    """A tensor map, in the order of the tensor's axes. With `shape`, it sees the tensor reshaped."""

    box: Shape
    swizzle: Size
    shape: Shape | None
    place: str


@dataclass(frozen=True)
class KernelArgument:
    """A pointer to one of the kernel's tensors or a map over it, or else a scalar of C type `ctype`."""

    tensor: str = ""
    ctype: str = ""  # i32, u32, i64, u64, f32 or f64
    value: Size | float = 0
    map: KernelMap | None = None
    raw: bool = False  # the pointer may be of any type


NULL = KernelArgument(ctype="u64")


@dataclass(frozen=True)
class KernelScratch:
    name: str
    shape: Shape  # it may use tuned macros
    dtype: DType
    bytes: Size  # the most that any candidate needs
    zeroed: bool

    @property
    def result(self) -> KernelResult:
        shape = combine("cdiv", self.bytes, SCRATCH_COLUMNS * SCRATCH_DTYPE.bytes), SCRATCH_COLUMNS
        return KernelResult(self.name, shape, SCRATCH_DTYPE, number(0.0, SCRATCH_DTYPE), is_scratch=True)


@dataclass(frozen=True)
class KernelOptions:
    plain: Mapping[str, Any]  # those of the compiler's options that are single values, by name
    max_registers: Size | None  # it may use tuned macros
    defines: Mapping[str, str]
    include_dirs: tuple[Path, ...]
    flags: tuple[str, ...]
    place: str


@dataclass(frozen=True)
class UserKernel:
    """An entry of `kernels:`. Its sizes may use bucketed dims and the names in `defines` and `tune`."""

    name: str
    source: Path  # a .cu or .ptx file; it is not read until a plan is compiled
    function: str
    inputs: tuple[str, ...]
    arguments: tuple[KernelArgument, ...]
    grid: tuple[Size, Size, Size]
    block: tuple[Size, Size, Size]
    cluster: tuple[Size, Size, Size]
    shared_bytes: Size
    defines: Mapping[str, int]
    tune: Mapping[str, tuple[int, ...]]
    constraints: tuple[Size, ...]  # a candidate needs each to be non-zero at its bucket's sizes
    place: str
    scratch: tuple[KernelScratch, ...]
    types: Mapping[str, str | DType]  # each with a dtype, or with the tensor whose dtype it is
    options: KernelOptions


class Document(dict[str, Any]):
    """A spec's plain data, in the process that read it and in that one's workers.

    Beside the data, `code` has the Python references by their digests. No file and no copy as a dict has it.
    """

    def __init__(self, data: Mapping[str, Any], code: Mapping[str, PythonCode]) -> None:
        super().__init__(data)
        self.code = code


@dataclass(frozen=True)
class Spec:
    name: str
    dtype: DType
    dims: Mapping[str, tuple[int, ...]]  # the bucketed dims, each with its sizes in rising order
    inputs: tuple[Tensor, ...]
    weights: tuple[Weight, ...]
    graph: Graph  # a definition for each line, as it is written
    outputs: tuple[Tensor, ...]
    kernels: Mapping[str, UserKernel]
    batch_invariant: bool
    # The same spec as plain JSON data with overrides applied. A plan stores it; `check_spec` reads it.
    document: Mapping[str, Any]
    cublaslt: bool = False  # tuning may choose cuBLASLt for a product
    device_sizes: bool = False  # one graph serves all of a bucket's sizes, which kernels read on the device
    whole_model: bool = False  # it asked for `device_sizes`, which also opens the joins made for models
    conditions: tuple[Condition, ...] = ()  # on the sizes of a call
    state: tuple[Tensor, ...] = ()
    state_dims: Mapping[str, int] = field(default_factory=dict)  # sized at load, with their defaults
    widest_parts: bool = False  # weight gradients are cut as in the lock files of 0.1.0

    @property
    def buckets(self) -> list[dict[str, int]]:
        return [dict(zip(self.dims, sizes, strict=True)) for sizes in itertools.product(*self.dims.values())]

    @property
    def lines(self) -> tuple[Definition, ...]:
        """Those that an output or the state needs."""
        return self.graph.live().definitions

    def require_references(self) -> None:
        """Raises unless every line can be computed on the host."""
        for node in (node for line in self.lines for node in line.value.walk() if node.call):
            python = node.call and node.call.result.reference.options
            if isinstance(python, PythonReference) and not python.code:
                raise WithoutCode.of(node.name)
