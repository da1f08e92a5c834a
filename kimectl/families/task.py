"""A task is the work of one launch; a family turns it into candidates, and a candidate into a recipe."""

from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass
from functools import partial, reduce

from kimectl.base.dtypes import DType
from kimectl.base.sizes import Size, combine, product
from kimectl.base.targets import Target
from kimectl.families.stored import Stored
from kimectl.families.window import WGRAD_PARTS
from kimectl.nvrtc.model import Job
from kimectl.ops.node import TRANSPOSE, Node
from kimectl.ops.table import is_integral
from kimectl.plan.launch import Launch
from kimectl.spec.model import UserKernel

Dims = Mapping[str, int]
Settings = Mapping[str, int]

PRODUCTS = ("linear", "scaled_linear", "grouped_linear", "ragged_linear", "matmul")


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
        counts = self.output.dtype in (DType.I32, DType.F64) and is_integral(self.value)
        wide = keeps_sums or counts or not types.isdisjoint((DType.F64, DType.I32))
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
        if self.op not in (*PRODUCTS, WGRAD_PARTS) and not self.op.startswith("conv"):
            return 0
        node = self.anchors[0]
        first, second = (argument.shape for argument in node.args[:2])
        if self.op == "ragged_linear":
            ws = self.factors[1]
            mean = combine("//", _total(product(w.shape) for w in ws), len(ws))
            return product((2, first[0], mean))
        if self.op == WGRAD_PARTS:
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
class KernelJob:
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
    recipe: Callable[[Task, Settings, Target], KernelJob]
    # Small changes that tuning tries on the best candidates.
    variants: Callable[[Task, Dims, Settings], list[Settings]] = _no_variants


def fixed_family(
    name: str, can_do: Callable[[Task], bool], recipe: Callable[[Task, Target], KernelJob]
) -> Family:
    """A family with no settings, and so with one candidate for each task that it can do."""
    return Family(
        name,
        lambda task, dims, target: [(0.0, {})] if can_do(task) else [],
        lambda task, settings, target: recipe(task, target),
    )
