"""A task as kernels/portable/gemm/gemm.cuh sees it, if that kernel can do it."""

import math
from dataclasses import dataclass

from kimectl.base.dtypes import DType
from kimectl.base.sizes import Size, ceil_div, evaluate, product
from kimectl.base.targets import Target
from kimectl.families.task import Dims, Task
from kimectl.families.window import geometry, groups_suit_products
from kimectl.ir import ops
from kimectl.ir.operand import ACCESS_BYTES, TILE_BYTES, Operand

_LEAST_ACCESS_BYTES = 4  # of an asynchronous copy
_PRODUCTS = (ops.LINEAR, ops.SCALED_LINEAR, ops.GROUPED_LINEAR, ops.MATMUL)
_MATRIX_LAYOUTS = ("dense", "padded", "tiled", "stacked", "filter")


@dataclass(frozen=True)
class Reading:
    """How the kernel copies an operand."""

    access: int  # the bytes of one copy
    transposed: bool  # K is its slow axis


@dataclass(frozen=True)
class PortableProblem:
    """What a task fixes in the kernel, at any size."""

    core: str  # the header that multiplies
    element_bytes: int
    products: int
    x: Reading
    w: Reading
    gathers: bool  # x's rows are a convolution's windows
    fp8: bool
    scaled: bool  # by blocks
    may_split: bool

    @property
    def sum_bytes(self) -> int:
        return max(4, self.element_bytes)


@dataclass(frozen=True)
class Extents:
    """A task's sizes at one bucket. Groups count as a batch of equal products."""

    batch: int
    m: int
    n: int
    steps: int
    bytes: int


def depth(task: Task) -> Size:
    """The K that the kernel walks."""
    if not isinstance(task.op, ops.Forward):
        return task.anchors[0].args[0].shape[-1]
    w = task.factors[1][0]
    return w.columns if w.is_packed else product(w.shape[1:])


def batch_and_rows(task: Task) -> tuple[Size, Size]:
    """How many products it has, and the rows of each. Rows in order that share a w are one product."""
    if task.op is ops.MATMUL and (task.transposed[0] or len(task.factors[1][0].shape) > 2):
        return product(task.output.shape[:-2]), task.output.shape[-2]
    return 1, task.output.rows


def filter_groups(task: Task) -> int:
    """The groups of a convolution, which lie side by side in the output."""
    return geometry(task.anchors[0]).window.groups if isinstance(task.op, ops.Forward) else 1


def line_length(task: Task, operand: Operand) -> Size:
    """The elements from one line of a matrix to the next. A dense filter's line is all of one output's."""
    if operand.is_packed:
        return operand.tile_columns
    return operand.pitch if task.op is ops.MATMUL or operand.layout in ("padded", "view") else depth(task)


def _access(task: Task, operand: Operand) -> int:
    if operand.layout == "view":
        return ACCESS_BYTES if operand.is_aligned else 0
    if operand.layout not in _MATRIX_LAYOUTS:
        return 0
    length = line_length(task, operand) if operand.layout == "dense" else ACCESS_BYTES
    return math.gcd(operand.dtype.bytes * (length if isinstance(length, int) else 1), ACCESS_BYTES)


def _window_access(task: Task) -> int:
    x, (w, *_) = task.factors
    image = geometry(task.anchors[0])
    if x.layout not in ("dense", "strips") or not groups_suit_products(task.anchors[0]):
        return 0
    if w.layout == "filter":
        return ACCESS_BYTES * (image.channels * x.dtype.bytes % ACCESS_BYTES == 0)
    return x.dtype.bytes * (w.layout == "dense" and w.shape[1] == image.channels)


def _core(task: Task, target: Target) -> str | None:
    dtype = task.factors[0].dtype
    if dtype is DType.F64:
        return "dmma" if target.has_f64_tensor_cores else "fma"
    if dtype is DType.F32 and not task.anchors[0].tf32:
        return "fma"
    lacking = dtype is DType.I32 or (dtype.is_fp8 and not target.has_fp8)
    return None if lacking else "mma"


def find_problem(task: Task, target: Target) -> PortableProblem | None:
    gathers = isinstance(task.op, ops.Forward)
    if task.exact or not (gathers or task.op in _PRODUCTS):
        return None
    x, ws = task.factors
    x_transposed, w_transposed = task.transposed
    first = Reading(_window_access(task) if gathers else _access(task, x), x_transposed)
    second = Reading(min(_access(task, w) for w in ws), task.op is ops.MATMUL and not w_transposed)
    core = _core(task, target)
    alike = len({(w.dtype, w.layout) for w in ws}) == 1 and ws[0].dtype.bytes == x.dtype.bytes
    if not core or not alike or min(first.access, second.access) < _LEAST_ACCESS_BYTES:
        return None
    if core == "mma" and x.dtype.bytes != 2 and (first.transposed or second.transposed):
        return None
    if len(task.outputs) > 1 and batch_and_rows(task)[0] != 1:
        return None
    products, scaled = len(ws) // len(task.outputs), task.op is ops.SCALED_LINEAR
    may_split = core == "mma" and not (scaled or task.invariant)  # it changes the order of a row's sum
    return PortableProblem(
        core, x.dtype.bytes, products, first, second, gathers, x.dtype.is_fp8, scaled, may_split
    )


def find_extents(task: Task, dims: Dims) -> Extents:
    x, ws = task.factors
    batch, rows = (max(1, evaluate(size, dims)) for size in batch_and_rows(task))
    if task.op is ops.GROUPED_LINEAR:
        batch = min(rows, evaluate(ws[0].shape[0], dims))
        rows = ceil_div(rows, batch)
    steps = ceil_div(evaluate(depth(task), dims) * x.dtype.bytes, TILE_BYTES)
    columns = sum(evaluate(output.columns, dims) for output in task.outputs)
    groups = filter_groups(task)
    return Extents(batch * groups, rows, columns // groups, steps, evaluate(task.bytes, dims))
