"""A task as kernels/sm90/gemm.cuh sees it: a series of matrices, and the code that feeds them."""

from collections.abc import Callable
from dataclasses import dataclass

from kimectl.base.dtypes import DType
from kimectl.base.sizes import Size, combine
from kimectl.families.codegen.source import KernelSource
from kimectl.families.sm90.config import ROW_BYTES, Config
from kimectl.families.stored import ACCESS_BYTES, Stored
from kimectl.plan.launch import MapArgument


@dataclass(frozen=True)
class Wiring:
    """Instances of the kernel's parameters, as CUDA."""

    x: str
    w: str
    # A Grid's series, or the whole schedule of a grouped product.
    schedule: str
    multiply: str = ""  # where it is not the usual one for the operands' type


@dataclass(frozen=True)
class GemmMapping:
    rows: Size  # of one matrix of the series, or of all the groups together
    steps: Size  # of K; their mean, where the matrices differ
    wire: Callable[[KernelSource, Config], Wiring]
    count: Size = 1  # matrices
    groups: int = 0
    shares_w: bool = False  # all the matrices have one w
    scattered: bool = False  # their rows are not in the output's order
    may_idle: bool = False  # a block may find nothing to sum
    x_transposed: bool = False
    w_transposed: bool = False


def at_least_one(size: Size) -> Size:
    """A map needs extents and strides even over an empty tensor, which nothing then reads."""
    return combine("max", size, 1)


def tail_rows(rows: Size, config: Config) -> tuple[Size, Size]:
    """The boxes of a Tailed operand's two maps."""
    whole = config.tile_m // config.cluster_n
    return whole, at_least_one(combine("%", rows, whole))


def matrix_map(
    stored: Stored, box_rows: Size, box_columns: int = 0, rows: Size | None = None, depth: int = 1
) -> MapArgument:
    """Over planes of `rows` rows, or over a packed layout's blocks. By default a box is 128 bytes wide."""
    size, columns = stored.dtype.bytes, box_columns or stored.tile_columns
    extents: tuple[Size, ...]
    strides: tuple[Size, ...]
    if stored.is_packed:
        extents = (columns, stored.rows, combine("//", stored.pitch, columns))
        strides = (ROW_BYTES, combine("*", stored.rows, ROW_BYTES))
    else:
        rows, pitch = (
            at_least_one(rows or stored.rows),
            combine("max", combine("*", stored.pitch, size), ACCESS_BYTES),
        )
        extents = (at_least_one(stored.columns), rows, at_least_one(combine("//", stored.rows, rows)))
        strides = (pitch, combine("*", rows, pitch))
    swizzle = size * columns if size * columns > 16 else 0
    rounds = stored.dtype is DType.F32 and not box_columns
    return MapArgument(stored.name, size, extents, strides, (columns, box_rows, depth), swizzle, tf32=rounds)
