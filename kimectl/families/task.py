"""A task is the work of one launch; a family turns it into candidates, and a candidate into a recipe."""

import math
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass
from functools import partial, reduce

from kimectl.compiler.model import Job
from kimectl.dtypes import DType
from kimectl.families.blocks import Blocks
from kimectl.ops.node import TENSOR, TRANSPOSE, Node
from kimectl.plan.recipes import Launch
from kimectl.sizes import Shape, Size, combine, product, round_up
from kimectl.spec.model import UserKernel
from kimectl.targets import Target
from kimectl.tensors import Quantization

Dims = Mapping[str, int]
Settings = Mapping[str, int]

# TMA needs rows that start on multiples of this many bytes, and no access is wider.
ACCESS_BYTES = 16
# Packed layouts keep this many bytes of a row together: one row of a stage.
TILE_BYTES = 128
# The same two in 16-bit elements.
ALIGNMENT, TILE_COLUMNS = ACCESS_BYTES // 2, TILE_BYTES // 2

PRODUCTS = ("linear", "scaled_linear", "grouped_linear", "ragged_linear", "matmul")


@dataclass(frozen=True)
class Stored:
    """A tensor as it lies in device memory, seen as a matrix. Its layout is one of:

    dense    rows are all its axes but the last
    padded   the same, with room after each row
    strips   the same, with rows that overlap: `strides` has each outer axis's, in elements
    tiled    a product's w, whose rows are its first axis, as kernels/portable/pack.cuh lays it out
    stacked  the same, with rows that are all its axes but the last
    filter   tiled, with its taps ahead of its channels
    blocks   a quantised weight, as kernels/common/blocks.cuh lays it out
    """

    name: str
    shape: Shape
    dtype: DType
    role: str  # input, weight, line, scratch for a value inside a line, or fold for one made of weights alone
    layout: str = "dense"
    strides: tuple[Size, ...] = ()
    quantization: Quantization | None = None

    @property
    def is_packed(self) -> bool:
        return self.layout in ("tiled", "stacked", "filter")

    @property
    def tile_columns(self) -> int:
        return TILE_BYTES // self.dtype.bytes

    @property
    def rows(self) -> Size:
        return self.shape[0] if self.layout in ("tiled", "filter") else product(self.shape[:-1])

    @property
    def columns(self) -> Size:
        if self.layout == "filter":
            return product((round_up(int(self.shape[1]), self.tile_columns), *self.shape[2:]))
        return product(self.shape[1:] if self.layout == "tiled" else self.shape[-1:])

    @property
    def pitch(self) -> Size:
        """The elements that a row takes."""
        if self.layout == "dense":
            return self.columns
        if self.layout == "strips":
            return self.strides[-1]
        return combine("*", combine("cdiv", self.columns, self.tile_columns), self.tile_columns)

    @property
    def alignment(self) -> int:
        """A number of elements that divides every row's start and length: at most 8, or 16 of one byte."""
        most = max(ALIGNMENT, ACCESS_BYTES // self.dtype.bytes)
        return math.gcd(self.columns, most) if isinstance(self.columns, int) else 1

    @property
    def is_aligned(self) -> bool:
        """Whether every row starts where TMA can read, at any size."""
        return self.layout != "dense" or self.alignment * self.dtype.bytes % ACCESS_BYTES == 0

    @property
    def bytes(self) -> Size:
        if self.quantization:
            return Blocks(self.quantization, self.dtype).bytes(self.rows, self.columns)
        if self.layout == "strips":
            return product((self.shape[0], self.strides[0], self.dtype.bytes))
        return product((self.rows, self.pitch, self.dtype.bytes))

    @property
    def least_bytes(self) -> Size:
        """Without padding."""
        if small := self.quantization:
            columns, scale = int(self.shape[-1]), small.scale_dtype(self.dtype)
            return combine("*", self.rows, columns * small.bits // 8 + columns // small.group * scale.bytes)
        return self.bytes if self.layout == "strips" else product((self.dtype.bytes, *self.shape))

    @property
    def node(self) -> Node:
        return Node(TENSOR, (), self.shape, self.dtype, name=self.name)


@dataclass(frozen=True)
class Task:
    """`output = value`, where all of `value` is elementwise but for its anchors.

    The anchors are one product or two of the same x, or one other op, or none.
    """

    line: str
    place: str
    value: Node
    anchors: tuple[Node, ...]
    output: Stored
    operands: Mapping[str, Stored]
    invariant: bool = False  # a row's bits must not depend on the bucket
    exact: bool = False  # compute in f64, as a reference
    kernel: UserKernel | None = None

    @property
    def op(self) -> str:
        return self.anchors[0].op if self.anchors else ""

    @property
    def real(self) -> DType:
        """The type of its arithmetic. f64 holds every i32, which matters where integers are read or made."""
        nodes = list(_values(self.value))
        types = {node.dtype for node in nodes if node.op not in PRODUCTS or node.dtype.is_float}
        rounded = (self.output.dtype, *(node.dtype for node in nodes if node.op == "cast"))
        sums_integers = any(node.dtype is DType.I32 for node in self.anchors)
        keeps_sums = sums_integers and not all(dtype.is_float and dtype.bytes < 8 for dtype in rounded)
        wide = keeps_sums or not types.isdisjoint((DType.F64, DType.I32))
        return DType.F64 if wide or self.exact else DType.F32

    @property
    def factors(self) -> tuple[Stored, tuple[Stored, ...]]:
        """The first operand of its products or its convolution, and each one's second, as they are stored.

        A ragged product has a second operand for each group.
        """
        first, *rest = self.anchors[0].args
        seconds = rest[:-1] if self.op == "ragged_linear" else [anchor.args[1] for anchor in self.anchors]
        x, *ws = (
            self.operands[(node.args[0] if node.op == TRANSPOSE else node).name] for node in (first, *seconds)
        )
        return x, tuple(ws)

    @property
    def transposed(self) -> tuple[bool, bool]:
        """Whether each operand of its product is the transpose of what is stored."""
        first, second = self.anchors[0].args[:2]
        return first.op == TRANSPOSE, second.op == TRANSPOSE

    @property
    def flops(self) -> Size:
        """Of products and convolutions alone, as is the custom. Groups are taken to be of equal size."""
        if self.op not in (*PRODUCTS, "wgrad_parts") and not self.op.startswith("conv"):
            return 0
        node = self.anchors[0]
        first, second = (argument.shape for argument in node.args[:2])
        if self.op == "ragged_linear":
            ws = self.factors[1]
            mean = combine("//", _total(product(w.shape) for w in ws), len(ws))
            return product((2, first[0], mean))
        if self.op == "wgrad_parts":
            assert node.window
            return product((2, *second, *node.window.taps, int(first[-1]) // node.window.groups))
        if self.op in ("matmul", "grouped_linear"):
            return product((2 * len(self.anchors), *node.shape, first[-1]))
        forms = {"dgrad": (first, second), "wgrad": (second, node.shape)}
        y, w = forms.get(self.op.partition("_")[2], (node.shape, second))
        return product((2 * len(self.anchors), *y, *w[1:]))

    @property
    def bytes(self) -> Size:
        """The least that it moves. Of experts, it counts those that rows routed at random would read."""
        sizes = {stored.name: stored.least_bytes for stored in (self.output, *self.operands.values())}
        if self.op == "grouped_linear":
            x, ws = self.factors
            for w in ws:
                touched = _touched(int(w.shape[0]), x.rows)
                sizes[w.name] = combine("*", touched, combine("//", w.least_bytes, w.shape[0]))
        return _total(sizes.values())


def _touched(experts: int, rows: Size) -> Size:
    """About `experts * (1 - exp(-rows / experts))`, with four terms of the exponential's series."""
    series: Size = 1
    for coefficient in (3 * experts, 6 * experts**2, 6 * experts**3):
        series = combine("+", combine("*", series, rows), coefficient)
    return combine("-", experts, combine("//", 6 * experts**4, series))


def _values(node: Node) -> Iterator[Node]:
    """`node` and all below it, but for the ends of groups, which are indices."""
    yield node
    for argument in node.args[:-1] if node.op in ("grouped_linear", "ragged_linear") else node.args:
        yield from _values(argument)


def _total(sizes: Iterable[Size]) -> Size:
    zero: Size = 0
    return reduce(partial(combine, "+"), sizes, zero)


@dataclass(frozen=True)
class Recipe:
    """A kernel to compile, and how to launch it."""

    job: Job
    function: str
    launch: Launch


def _no_variants(task: Task, dims: Dims, settings: Settings) -> list[Settings]:
    return []


@dataclass(frozen=True)
class Family:
    name: str
    # Settings with their predicted microseconds; none if the family cannot do the task on this target.
    candidates: Callable[[Task, Dims, Target], list[tuple[float, Settings]]]
    recipe: Callable[[Task, Settings, Target], Recipe]
    # Small changes that tuning tries on the best candidates.
    variants: Callable[[Task, Dims, Settings], list[Settings]] = _no_variants
