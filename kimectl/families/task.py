"""A task is the work of one launch; a family turns it into candidates, and a candidate into a kernel."""

from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Protocol

from kimectl.base.dtypes import DType
from kimectl.base.sizes import Size, combine, fixed, product, total
from kimectl.base.targets import Target
from kimectl.ir import ops
from kimectl.ir.graph import Definition
from kimectl.ir.node import Node, Op, is_integral
from kimectl.ir.operand import Operand
from kimectl.nvrtc.model import Job
from kimectl.nvrtc.pointers import Given
from kimectl.plan.launch import Launch
from kimectl.spec.model import Spec, UserKernel

Dims = Mapping[str, int]
Settings = Mapping[str, int]
_WIDE = (DType.F64, DType.I32, DType.I64)


def heavy_nodes(value: Node) -> list[Node]:
    """The ops that are not elementwise, and that only elementwise ones separate from `value`.

    A lookup is none, since a kernel reads it as it reads a tensor.
    """
    if isinstance(value.op, ops.Elementwise):
        return list(dict.fromkeys(node for argument in value.args for node in heavy_nodes(argument)))
    return [] if value.op in (ops.TENSOR, ops.NUMBER) or isinstance(value.op, ops.Lookup) else [value]


@dataclass(frozen=True)
class Task(Definition):
    """A definition that is all elementwise but for its anchors.

    With one output, the anchors are one op, two products of the same x, or none. With several, either each
    output has its own product of the same x, or the first is a norm and the second is what that normalises.
    The parts of one routing are several outputs too. A norm may have a product inside it, and a product or a
    cache's ops their operands: see passes/joins.py.
    """

    invariant: bool = False  # a row's bits must not depend on the bucket
    exact: bool = False  # compute in f64, as a reference
    kernel: UserKernel | None = None
    device_dims: tuple[str, ...] = ()  # whose true sizes its kernel may read on the device, in their order
    whole_model: bool = False  # as its spec says; only with `device_dims`

    @staticmethod
    def of(definition: Definition, spec: Spec) -> "Task":
        kernel = spec.kernels[definition.value.name] if definition.value.call else None
        head = definition.outputs, definition.values, definition.line, definition.place, definition.fused
        # A kernel of the user's is bound at its bucket's sizes, so all of its scratch must be zeroed.
        zeroes = definition.value.op is ops.NUMBER
        device_dims = tuple(spec.dims) if spec.device_sizes and not zeroes else ()
        whole_model = spec.whole_model and bool(device_dims)
        return Task(
            *head,
            invariant=spec.batch_invariant,
            kernel=kernel,
            device_dims=device_dims,
            whole_model=whole_model,
        )

    @property
    def definition(self) -> Definition:
        return Definition(self.outputs, self.values, self.line, self.place, self.fused)

    @property
    def overwrites(self) -> dict[str, str]:
        """Each buffer that a user's kernel writes in another's memory, with that one. State is left out."""
        pairs = zip(self.outputs, self.values, strict=True)
        return {
            new.buffer: old.buffer for new, value in pairs if (old := value.overwritten) and not new.updates
        }

    @property
    def scratch(self) -> tuple[str, ...]:
        """The buffers that a user's kernel writes only for its own use."""
        return tuple(
            part.name for part in self.parts if part.value.call and part.value.call.result.is_scratch
        )

    @cached_property
    def anchors(self) -> tuple[Node, ...]:
        return tuple(node for value in self.values for node in heavy_nodes(value))

    @property
    def op(self) -> Op | None:
        return self.anchors[0].op if self.anchors else None

    @cached_property
    def real(self) -> DType:
        """The type of its arithmetic. f64 holds every i32, which matters where integers are read or made."""
        if len(self.outputs) > 1:
            return max((part.real for part in self.parts), key=lambda dtype: dtype.bytes)
        nodes = list(_values(self.value))
        types = {node.dtype for node in nodes if node.dtype.is_float or not isinstance(node.op, ops.Product)}
        rounded = (self.output.dtype, *(node.dtype for node in nodes if node.op is ops.CAST))
        sums_integers = any(node.dtype is DType.I32 for node in self.anchors)
        keeps_sums = sums_integers and not all(dtype.is_float and dtype.bytes < 8 for dtype in rounded)
        counts = self.output.dtype in _WIDE and is_integral(self.value)
        wide = keeps_sums or counts or not types.isdisjoint(_WIDE)
        return DType.F64 if wide or self.exact else DType.F32

    @property
    def factors(self) -> tuple[Operand, tuple[Operand, ...]]:
        """The x of its products or its convolution, and each w, as they are stored."""
        seconds = (w for anchor in self.anchors for w in ops.factors(anchor)[1:])
        x, *ws = (node.operands[0] for node in (self.anchors[0].args[0], *seconds))
        return x, tuple(ws)

    @property
    def transposed(self) -> tuple[bool, bool]:
        """Whether each operand of its product is the transpose of what is stored."""
        first, second = self.anchors[0].args[:2]
        return first.op is ops.TRANSPOSE, second.op is ops.TRANSPOSE

    @property
    def flops(self) -> Size:
        normalised = heavy_nodes(self.anchors[0].args[0]) if isinstance(self.op, ops.Norm) else []
        return total(anchor.op.flops(anchor) for anchor in normalised or self.anchors)

    @property
    def bytes(self) -> Size:
        """The least that it moves. Of experts, it counts those that rows routed at random would read."""
        sizes = {(each.buffer, each.offset): each.least_bytes for each in (*self.outputs, *self.operands)}
        for name in self.scratch:  # which says nothing of how much is touched
            sizes[name, 0] = sizes[self.overwrites.get(name, name), 0] = 0
        for node in (node for value in self.values for node in value.walk() if node.op is ops.EMBEDDING):
            table = node.args[1].operand
            taken = product((table.dtype.bytes, *node.shape))
            sizes[table.buffer, table.offset] = combine("min", taken, table.least_bytes)
        if self.op is ops.DEQUANTIZE and self.anchors[0].args[1:]:
            table = self.anchors[0].args[0].operand
            sizes[table.buffer, 0] = combine(
                "*", self.output.rows, combine("//", table.least_bytes, table.rows)
            )
        on_caches = [
            node for value in self.values for node in value.walk() if isinstance(node.op, ops.CacheOp)
        ]
        if on_caches:  # they move only some of its tokens
            sizes |= {(each.buffer, 0): 0 for each in (*self.outputs, *self.operands) if each.role == "state"}
        for node in dict.fromkeys(on_caches):
            assert isinstance(node.op, ops.CacheOp)
            sizes[node.op.name, 0] = node.op.cache_bytes(node)
        if self.op is ops.GROUPED_LINEAR:
            x, ws = self.factors
            for w in ws:
                touched = _touched(fixed(w.shape[0]), x.rows)
                sizes[w.buffer, w.offset] = combine("*", touched, combine("//", w.least_bytes, w.shape[0]))
        return total(sizes.values())

    def with_operands(self, change: Callable[[Operand], Operand]) -> "Task":
        return replace(self, values=tuple(value.with_operands(change) for value in self.values))


def _touched(experts: int, rows: Size) -> Size:
    """About `experts * (1 - exp(-rows / experts))`, with four terms of the exponential's series."""
    series: Size = 1
    for coefficient in (3 * experts, 6 * experts**2, 6 * experts**3):
        series = combine("+", combine("*", series, rows), coefficient)
    return combine("-", experts, combine("//", 6 * experts**4, series))


def _values(node: Node) -> Iterator[Node]:
    """`node` and all below it, but for indices."""
    yield node
    for argument in node.op.values(node):
        yield from _values(argument)


@dataclass(frozen=True)
class KernelJob:
    """A kernel to compile, and how to launch it."""

    job: Job
    function: str
    launch: Launch
    given: tuple[Given | None, ...] = ()  # a user's arguments, to check against the kernel's symbol


def _no_variants(task: Task, dims: Dims, settings: Settings) -> list[Settings]:
    return []


class Search(Protocol):
    """Quick answers about one task's candidates, for a family that has too many to list each time."""

    def is_empty(self) -> bool: ...

    def best(self, count: int | None) -> list[tuple[float, Settings]]:
        """The fastest first, and equals in the family's own order."""

    def like(self, settings: Settings) -> list[Settings]:
        """Those of which `settings` may be a variant."""


@dataclass(frozen=True)
class Family:
    name: str
    # Settings with their predicted microseconds; none if the family cannot do the task on this target.
    candidates: Callable[[Task, Dims, Target], list[tuple[float, Settings]]]
    kernel: Callable[[Task, Settings, Target], KernelJob]
    # Small changes that tuning tries on the best candidates.
    variants: Callable[[Task, Dims, Settings], list[Settings]] = _no_variants
    search: Callable[[Task, Dims, Target], Search | None] = lambda task, dims, target: None
    # Settings that are sound at any value, so that a lock keeps its own when the defaults move.
    hints: tuple[str, ...] = ()


def fixed_family(
    name: str, can_do: Callable[[Task], bool], kernel: Callable[[Task, Target], KernelJob]
) -> Family:
    """A family with no settings, and so with one candidate for each task of one output that it can do."""
    return Family(
        name,
        lambda task, dims, target: [(0.0, {})] if len(task.outputs) == 1 and can_do(task) else [],
        lambda task, settings, target: kernel(task, target),
    )
