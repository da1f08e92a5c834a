"""Expressions, from which both the CUDA code and the references are made."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping
from dataclasses import KW_ONLY, dataclass, fields, replace
from functools import cached_property
from typing import Any, ClassVar

from kimectl.base.dtypes import Array, DType
from kimectl.base.sizes import Shape, Size, format_shape
from kimectl.ir.operand import Operand

# Every op, by name. Making one enters it.
OPS: dict[str, Op] = {}


@dataclass(frozen=True, eq=False, repr=False)
class Op:
    """What a node does. Each class of op has a module in `ops/`, with its rules and its instances.

    There is one object for each op, so they are compared with `is`. Lock files hash their names.
    """

    name: str
    operands: tuple[str, ...] = ()  # the names of its tensor parameters
    _: KW_ONLY
    internal: bool = False  # a spec cannot call it by name
    integral: bool = False  # it gives integers when it is given integers
    counts: bool = False  # it gives integers or truths, whatever it is given
    never_negative: bool = False
    # Of the ops in one expression that need a kernel of their own, the lowest gets the elementwise work.
    precedence: ClassVar[int] = 1

    def __post_init__(self) -> None:
        assert self.name not in OPS
        OPS[self.name] = self

    def __repr__(self) -> str:
        return self.name

    def __reduce__(self) -> tuple[Any, ...]:
        return _op_named, (self.name,)

    def reference(self, node: Node, *arguments: Array) -> Array:
        """The value in float64, from arguments in their stored types."""
        raise NotImplementedError

    def flops(self, node: Node) -> Size:
        """Only products count, as is the custom."""
        return 0

    def keeps_integers(self, node: Node) -> bool:
        return self.integral

    def gives_integers(self, node: Node) -> bool:
        return self.counts

    def values(self, node: Node) -> tuple[Node, ...]:
        """Its arguments, but for those that only say where values are, as ids and `ends` do."""
        return node.args

    def describe(self, node: Node) -> str:
        """An operand as messages show it, such as `x [tokens, 4096]`."""
        return f"{node.name} {format_shape(node.shape)}".lstrip()


class Standalone(Op):
    """Its launch reads its arguments from memory, and does no elementwise work."""


def _op_named(name: str) -> Op:
    from kimectl.ir import ops

    return ops.OPS[name]


TENSOR = Op("tensor", internal=True)
NUMBER = Op("number", internal=True)
KERNEL = Op("kernel", internal=True)  # one of the user's


@dataclass(frozen=True)
class Window:
    """The geometry of a convolution or a pooling, an entry for each spatial axis, outermost first.

    A gradient has the window of its forward convolution.
    """

    taps: tuple[int, ...]
    stride: tuple[int, ...]
    padding: tuple[int, ...]  # on each side
    dilation: tuple[int, ...]
    groups: int = 1


@dataclass(frozen=True)
class KernelResult:
    """A buffer that a user's kernel writes: an output or, in a lowered graph, its scratch."""

    name: str
    shape: Shape
    dtype: DType
    reference: Node  # over tensors that are named as the parameters are
    overwrites: int | None = None  # the argument whose memory it takes
    is_scratch: bool = False


@dataclass(frozen=True)
class KernelCall:
    """A call has a node for each result. In a lowered graph, zeroed scratch follows its arguments."""

    name: str
    parameters: tuple[str, ...]
    results: tuple[KernelResult, ...]
    bounds: tuple[tuple[int, Size], ...] = ()  # the arguments that are indices, each with its bound
    output: int = 0  # the result that this node is
    line: str = ""  # with several outputs, the line of the spec, which tells one call from another

    @property
    def result(self) -> KernelResult:
        return self.results[self.output]


@dataclass(frozen=True)
class Node:
    """An op and its arguments. Equal expressions are equal nodes.

    `dtype` is the stored type of a tensor and of what only moves its elements, the target of a `cast`, the
    declared output type of a user's kernel, bool or an integer for a comparison or an index, and otherwise
    the type of the arithmetic. Options that are numbers, such as `eps`, are NUMBER
    arguments in the order of the op's signature, with defaults filled in.
    """

    op: Op
    args: tuple[Node, ...]
    shape: Shape
    dtype: DType
    _: KW_ONLY
    source: Operand | None = None  # of a TENSOR
    value: float = 0.0  # of a NUMBER
    call: KernelCall | None = None  # of a KERNEL
    window: Window | None = None
    axes: tuple[int, ...] = ()  # that it works along, in rising order, counted from 0; or a permutation
    tf32: bool = False  # a product may round its f32 operands to tf32
    options: Any = None  # what else its op needs, as a frozen value whose `repr` lock files hash

    def __hash__(self) -> int:
        return self._hash

    @cached_property
    def _hash(self) -> int:
        return hash((self.op, self.args, self.name, self.value))

    def __getstate__(self) -> dict[str, Any]:
        """Without the hash, which holds in one process only."""
        return {each.name: getattr(self, each.name) for each in fields(self)}

    @property
    def operand(self) -> Operand:
        assert self.source
        return self.source

    @property
    def name(self) -> str:
        """Of a TENSOR's buffer or of a KERNEL."""
        return self.source.buffer if self.source else self.call.name if self.call else ""

    @property
    def description(self) -> str:
        return self.op.describe(self)

    @property
    def is_single(self) -> bool:
        return all(extent == 1 for extent in self.shape)

    @cached_property
    def terms(self) -> int:
        return 1 + sum(argument.terms for argument in self.args)

    @cached_property
    def depth(self) -> int:
        return 1 + max((argument.depth for argument in self.args), default=0)

    @cached_property
    def operands(self) -> tuple[Operand, ...]:
        """All that it reads, in the order of their first use."""
        own = (self.source,) if self.source else ()
        return tuple(dict.fromkeys((*own, *(each for argument in self.args for each in argument.operands))))

    @cached_property
    def reference(self) -> Node | None:
        """What a KERNEL is declared to compute from its arguments."""
        if not self.call:
            return None
        given = dict(zip(self.call.parameters, self.args, strict=False))
        return self.call.result.reference.rewrite(lambda node: given[node.name] if node.source else node)

    def result(self, index: int) -> Node:
        """Another result of the same KERNEL."""
        assert self.call
        result = self.call.results[index]
        return replace(self, shape=result.shape, dtype=result.dtype, call=replace(self.call, output=index))

    @property
    def overwritten(self) -> Operand | None:
        """The stored argument in whose memory a KERNEL leaves this result."""
        place = self.call.result.overwrites if self.call else None
        return None if place is None else self.args[place].source

    def walk(self) -> Iterator[Node]:
        """This node and all below it, parents first."""
        yield self
        for argument in self.args:
            yield from argument.walk()

    def with_args(self, *args: Node) -> Node:
        same = len(args) == len(self.args) and all(
            new is old for new, old in zip(args, self.args, strict=True)
        )
        return self if same else replace(self, args=args)

    def rewrite(self, rule: Callable[[Node], Node]) -> Node:
        """Applies `rule` to every node, after its arguments."""
        return rule(self.with_args(*(argument.rewrite(rule) for argument in self.args)))

    def with_operands(self, change: Callable[[Operand], Operand]) -> Node:
        return self.rewrite(lambda node: tensor(change(node.source)) if node.source else node)

    def substitute(self, replacements: Mapping[Node, Node]) -> Node:
        if self in replacements:
            return replacements[self]
        return self.with_args(*(argument.substitute(replacements) for argument in self.args))


def tensor(operand: Operand) -> Node:
    return Node(TENSOR, (), operand.shape, operand.dtype, source=operand)


def number(value: float, dtype: DType) -> Node:
    return Node(NUMBER, (), (), dtype, value=value)


def is_integral(node: Node) -> bool:
    """Whether no step on the way to its value has a fraction to round."""
    if node.op is NUMBER:
        return node.value.is_integer() or abs(node.value) == float("inf")  # as clamp's open end is
    if reference := node.reference:
        return not node.dtype.is_float and is_integral(reference)
    if node.op is TENSOR:
        return not node.dtype.is_float
    if node.op.gives_integers(node):
        return True
    return node.op.keeps_integers(node) and all(map(is_integral, node.op.values(node)))
