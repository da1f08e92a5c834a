"""A checked spec. Fixed dims are already numbers here; only bucketed ones keep their names."""

import itertools
from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from kimectl.base.dtypes import DType
from kimectl.base.sizes import Condition, Size
from kimectl.base.tensors import Tensor, Weight
from kimectl.ir.graph import Definition, Graph


@dataclass(frozen=True)
class KernelArgument:
    """A pointer to one of the kernel's inputs or to `out`, or else a scalar of C type `ctype`."""

    tensor: str = ""
    ctype: str = ""  # i32, u32, i64, u64, f32 or f64
    value: Size | float = 0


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

    @property
    def buckets(self) -> list[dict[str, int]]:
        return [dict(zip(self.dims, sizes, strict=True)) for sizes in itertools.product(*self.dims.values())]

    @property
    def lines(self) -> tuple[Definition, ...]:
        """Those that an output or the state needs."""
        return self.graph.live().definitions
