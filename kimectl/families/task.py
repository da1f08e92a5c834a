"""A task is the work of one launch; a family turns it into candidates, and a candidate into a recipe."""

import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass

from kimectl.compiler.model import Job
from kimectl.dtypes import DType
from kimectl.ops.node import TENSOR, Node
from kimectl.plan.recipes import Launch
from kimectl.sizes import Shape, Size, combine, product, round_up
from kimectl.spec.model import UserKernel
from kimectl.targets import Target

Dims = Mapping[str, int]
Settings = Mapping[str, int]

# TMA and vector accesses need rows that start on multiples of this many 16-bit elements.
ALIGNMENT = 8
# Tiled weights keep this many columns together: one 128-byte row of a stage.
TILE_COLUMNS = 64


@dataclass(frozen=True)
class Stored:
    """A tensor as it lies in device memory, seen as a matrix. Its layout is one of:

    dense   rows are all its axes but the last
    padded  the same, with room after each row
    tiled   a product's w, whose rows are its first axis, as kernels/portable/pack.cuh lays it out
    filter  the same, with its taps ahead of its channels
    """

    name: str
    shape: Shape
    dtype: DType
    role: str  # input, weight, line, scratch for a value inside a line, or fold for one made of weights alone
    layout: str = "dense"

    @property
    def is_packed(self) -> bool:
        return self.layout in ("tiled", "filter")

    @property
    def rows(self) -> Size:
        return self.shape[0] if self.is_packed else product(self.shape[:-1])

    @property
    def columns(self) -> Size:
        if self.layout == "filter":
            return product((round_up(int(self.shape[1]), TILE_COLUMNS), *self.shape[2:]))
        return product(self.shape[1:] if self.is_packed else self.shape[-1:])

    @property
    def pitch(self) -> Size:
        """The elements that a row takes."""
        columns = self.columns
        return (
            round_up(columns, TILE_COLUMNS)
            if self.layout != "dense" and isinstance(columns, int)
            else columns
        )

    @property
    def alignment(self) -> int:
        """A number of elements that divides every row's start and length."""
        return math.gcd(self.columns, ALIGNMENT) if isinstance(self.columns, int) else 1

    @property
    def bytes(self) -> Size:
        return product((self.rows, self.pitch, self.dtype.bytes))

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
        """The type of its arithmetic. f64 holds every i32 exactly."""
        wide = any(node.dtype in (DType.F64, DType.I32) for node in self.value.walk())
        return DType.F64 if wide or self.exact else DType.F32

    @property
    def factors(self) -> tuple[Stored, tuple[Stored, ...]]:
        """The first operand of its products or its convolution, and each one's second."""
        x = self.operands[self.anchors[0].args[0].name]
        return x, tuple(self.operands[anchor.args[1].name] for anchor in self.anchors)

    @property
    def flops(self) -> Size:
        """Of products and convolutions alone, as is the custom."""
        if self.op != "linear" and not self.op.startswith("conv"):
            return 0
        node = self.anchors[0]
        first, second = (argument.shape for argument in node.args)
        forms = {"dgrad": (first, second), "wgrad": (second, node.shape)}
        y, w = forms.get(self.op.partition("_")[2], (node.shape, second))
        return product((2 * len(self.anchors), *y, *w[1:]))

    @property
    def bytes(self) -> Size:
        total: Size = 0
        for stored in (self.output, *self.operands.values()):
            total = combine("+", total, product((stored.dtype.bytes, *stored.shape)))
        return total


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
