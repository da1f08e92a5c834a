"""A task as kernels/sm90/gemm.cuh sees it: a series of matrices, and the code that feeds them."""

from collections.abc import Callable
from dataclasses import dataclass

from kimectl.base.dtypes import DType
from kimectl.base.sizes import Size, combine
from kimectl.families.codegen.source import KernelSource, pointer
from kimectl.families.sm90.config import ROW_BYTES, Config
from kimectl.families.sm90.sections import UNGROUPED, Sections
from kimectl.families.task import Task
from kimectl.ir.operand import ACCESS_BYTES, Operand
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
    sections: Sections = UNGROUPED


def each_w(task: Task, operand: Callable[[tuple[Operand, ...]], str]) -> str:
    """The kernel's w, given how to make it for one output's products."""
    own = [operand(part.factors[1]) for part in task.parts]
    return own[0] if len(own) == 1 else f"sibling_weights({', '.join(own)})"


def at_least_one(size: Size) -> Size:
    """A map needs extents and strides even over an empty tensor, which nothing then reads."""
    return combine("max", size, 1)


def tail_rows(rows: Size, config: Config) -> tuple[Size, Size]:
    """The boxes of a Tailed operand's two maps."""
    whole = config.tile_m // config.cluster_n
    return whole, at_least_one(combine("%", rows, whole))


def matrix_map(
    operand: Operand, box_rows: Size, box_columns: int = 0, rows: Size | None = None, depth: int = 1
) -> MapArgument:
    """Over planes of `rows` rows, or over a packed layout's blocks. By default a box is 128 bytes wide."""
    size, columns = operand.dtype.bytes, box_columns or operand.tile_columns
    extents: tuple[Size, ...]
    strides: tuple[Size, ...]
    if operand.is_packed:
        extents = (columns, operand.rows, combine("//", operand.pitch, columns))
        strides = (ROW_BYTES, combine("*", operand.rows, ROW_BYTES))
    else:
        rows, pitch = (
            at_least_one(rows or operand.rows),
            combine("max", combine("*", operand.pitch, size), ACCESS_BYTES),
        )
        extents = (at_least_one(operand.columns), rows, at_least_one(combine("//", operand.rows, rows)))
        strides = (pitch, combine("*", rows, pitch))
    swizzle = size * columns if size * columns > 16 else 0
    rounds = operand.dtype is DType.F32 and not box_columns
    box, offset = (columns, box_rows, depth), pointer(operand).offset
    return MapArgument(operand.buffer, size, extents, strides, box, swizzle, tf32=rounds, offset=offset)
