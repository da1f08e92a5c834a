"""The calls of lookups, packed poolings and attention, whose operands are not all numbers to compute with."""

import ast
import math
from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass

from kimectl.base.dtypes import DType
from kimectl.base.errors import InputError
from kimectl.base.sizes import canonical, fixed, format_shape, product
from kimectl.ir import ops
from kimectl.ir.evaluation import evaluate
from kimectl.ir.geometry import Option
from kimectl.ir.node import Node
from kimectl.spec import moves, views
from kimectl.spec.arithmetic import read_option, size_of
from kimectl.spec.experts import mixture
from kimectl.spec.operands import is_stored, is_whole, store
from kimectl.spec.scope import Scope
from kimectl.spec.syntax import bind, choose, quote

_FLOATS = (DType.F16, DType.BF16, DType.F32, DType.F64)
_POOLINGS = {
    "sum": ops.POOL_SUM,
    "mean": ops.POOL_MEAN,
    "amax": ops.POOL_MAX,
    "first": ops.FIRST,
    "last": ops.LAST,
}
_CACHED = ("cache", "lengths", "page_table")
# Each function's required parameters, and its optional ones.
_PARAMETERS = {
    "reshape": (("x", "shape"), ()),
    "permute": (("x", "axes"), ()),
    "concat": (("tensors",), ("axis",)),
    "embedding": (("ids", "table"), ()),
    "expand": (("x", "shape"), ()),
    "flip": (("x", "axis"), ()),
    "pad": (("x", "widths"), ("mode", "value")),
    "index_select": (("x", "ids"), ("axis",)),
    "gather": (("x", "ids", "axis"), ()),
    "arange": ((), ("start", "stop", "step", "size")),
    "rope": (("x", "positions"), ("theta", "interleaved", "size", "frequencies", "scale")),
    "sample": (ops.SAMPLE.operands, ()),
    "experts": (("x", "scores", "gate", "up", "down", "top_k"), ("normalize",)),
    "attention": (
        ("q", "k", "v"),
        ("causal", "scale", "ends", "key_ends", "window", "bias", "mask", "softcap", *_CACHED),
    ),
    **dict.fromkeys(_POOLINGS, (("x", "ends"), ())),
}


NAMES = tuple(_PARAMETERS)


def is_handled(name: str, tree: ast.Call) -> bool:
    """`sum`, `mean` and `amax` are poolings only when they are given `ends`."""
    if name in ("sum", "mean", "amax"):
        return any(keyword.arg == "ends" for keyword in tree.keywords)
    return name in _PARAMETERS


@dataclass
class Call:
    name: str
    bound: Mapping[str, ast.expr]
    check: Callable[[ast.expr], Node]
    scope: Scope
    dtype: DType  # to which a computed operand is rounded
    arithmetic: DType

    @staticmethod
    def arguments(name: str, tree: ast.Call) -> dict[str, ast.expr]:
        return bind(tree, name, *_PARAMETERS[name])

    def node(self) -> Node:
        match self.name:
            case "reshape":
                return views.reshape(self._tensor("x"), self.bound["shape"], self.scope)
            case "permute":
                return views.permute(self._tensor("x"), self.bound["axes"], self.scope)
            case "expand":
                return views.expand(self._repeatable(), self.bound["shape"], self.scope)
            case "flip":
                return moves.flip(self._held(self._tensor("x")), self._option("axis", 0))
        special = {
            "arange": self._arange,
            "pad": self._pad,
            "index_select": self._gather,
            "gather": self._gather,
            "concat": self._concat,
            "embedding": self._embedding,
            "rope": self._rope,
            "attention": self._attention,
            "sample": self._sample,
            "experts": self._experts,
        }
        return special.get(self.name, self._pooling)()

    def _tensor(self, name: str, tree: ast.expr | None = None) -> Node:
        if (node := self.check(tree or self.bound[name])).op is ops.NUMBER:
            raise InputError(f"{name} must be a tensor, but it is {quote(tree or self.bound[name])}")
        return node

    def _held(self, node: Node, like: DType | None = None) -> Node:
        """Integers stay integers."""
        return store(node, like or (DType.I64 if is_whole(node) else self.dtype))

    def _indices(self, name: str, dtype: DType | None = None) -> Node:
        node = self._tensor(name)
        if not is_whole(node) or node.dtype is DType.BOOL:
            raise InputError(f"{name} must be integers, but {quote(self.bound[name])} is not; cast it to i32")
        node = self._held(node, dtype)
        return ops.cast(node, dtype) if dtype and node.dtype is not dtype else node

    def _number(self, name: str) -> float | None:
        if name not in self.bound:
            return None
        node = self.check(self.bound[name])
        if node.op is not ops.NUMBER or not math.isfinite(node.value) or node.value <= 0:
            raise InputError(f"{name} must be a positive number, but it is {quote(self.bound[name])}")
        return node.value

    def _option(self, name: str, default: Option) -> Option:
        return read_option(name, self.bound[name], self.scope.numbers) if name in self.bound else default

    def _flag(self, name: str) -> bool:
        return choose(self.bound, name, ("false", "true")) == "true"

    def _alike(self, nodes: list[Node]) -> list[Node]:
        """As for a product's operands, one that is computed takes the type of one that is stored."""
        dtype = next((node.dtype for node in nodes if is_stored(node)), None)
        if dtype and dtype.bytes == 1 and not all(map(is_stored, nodes)):
            raise InputError(f"a computed operand would be rounded to {dtype}; cast it to what is meant")
        if not all(map(is_whole, nodes)) and not (dtype and dtype.is_float):
            dtype = self.dtype
        held = [self._held(node, dtype) for node in nodes]
        for other in held:
            if other.dtype is not held[0].dtype:
                raise InputError(
                    f"{held[0].description} is {held[0].dtype} and {other.description} is {other.dtype}; "
                    "cast one"
                )
        return held

    def _repeatable(self) -> Node:
        """A number becomes a constant, which is i32 if it is written as a whole number."""
        if (x := self.check(tree := self.bound["x"])).op is not ops.NUMBER:
            return x
        is_count = ast.unparse(tree).lstrip("-").isdecimal() and abs(x.value) <= DType.I32.largest
        dtype = DType.I32 if is_count else self.dtype
        return Node(ops.CONSTANT, (), (), dtype, options=(float(evaluate(ops.cast(x, dtype), {})),))

    def _arange(self) -> Node:
        ends = [
            size_of(self.bound[name], self.scope.sizes)
            for name in ("start", "stop", "size")
            if name in self.bound
        ]
        if not 1 <= len(ends) <= 2 - ("size" in self.bound):
            raise InputError("write arange(size), or arange(start, stop, step=1)")
        return moves.arange(ends[0] if ends[1:] else 0, ends[-1], self._option("step", 1), self.scope)

    def _pad(self) -> Node:
        x, given = self._held(self._tensor("x")), self.bound.get("value", ast.Constant(0))
        value = self.check(
            ast.Constant(+given.value)
            if isinstance(given, ast.Constant) and isinstance(given.value, bool)
            else given
        )
        if value.op is not ops.NUMBER:
            raise InputError(f"value must be a number, but it is {quote(given)}")
        widths = moves.read_widths(self.bound["widths"], x, self.scope)
        return moves.pad(x, widths, choose(self.bound, "mode", ops.PADDING_MODES), value.value, self.scope)

    def _gather(self) -> Node:
        x, ids = self._held(self._tensor("x")), self._indices("ids")
        axis = views.axis_of(self._option("axis", 0), x)
        if self.name == "gather":
            return moves.gather(x, ids, axis, self.scope)
        is_table = axis == 0 and all(isinstance(extent, int) for extent in x.shape[1:])
        return self._rows_of(ids, x) if is_table else moves.index_select(x, ids, axis)

    def _concat(self) -> Node:
        if not isinstance(listed := self.bound["tensors"], ast.List | ast.Tuple) or not listed.elts:
            raise InputError(f"concat takes a list such as [a, b], but it is given {quote(listed)}")
        parts = tuple(self._alike([self._tensor("each part", each) for each in listed.elts]))
        if other := next((part for part in parts if len(part.shape) != len(parts[0].shape)), None):
            raise InputError(f"{parts[0].description} and {other.description} differ in their number of axes")
        axis = views.axis_of(self._option("axis", 0), parts[0])
        shape = tuple(map(views.extent_of, ops.CONCAT.shape(parts, axis)))
        return Node(ops.CONCAT, parts, shape, parts[0].dtype, axes=(axis,))

    def _as_matrix(self, name: str, x: Node) -> Node:
        """With all axes but the first as one."""
        if not x.shape or not isinstance(columns := canonical(product(x.shape[1:])), int):
            raise InputError(f"{name} needs a first axis, and fixed ones after it, but it is {x.description}")
        return views.reshaped(self._held(x), (x.shape[0], columns))

    def _embedding(self) -> Node:
        return self._rows_of(self._indices("ids"), self._tensor("table"))

    def _rows_of(self, ids: Node, table: Node) -> Node:
        rows = self._as_matrix("the table", table)
        found = Node(ops.EMBEDDING, (ids, rows), (*ids.shape, rows.shape[1]), rows.dtype)
        return views.reshaped(found, (*ids.shape, *table.shape[1:]))

    def _pooling(self) -> Node:
        op, x, ends = _POOLINGS[self.name], self._tensor("x"), self._indices("ends", DType.I32)
        rows = self._as_matrix("x", x)
        pooled = Node(op, (rows, ends), op.shape(rows, ends), self.arithmetic)
        return views.reshaped(pooled, (ends.shape[0], *x.shape[1:]))

    def _rope(self) -> Node:
        x, positions = store(self._tensor("x"), self.dtype), self._indices("positions")
        if len(x.shape) < 2 or not isinstance(x.shape[-1], int):
            raise InputError(f"x must be [..., heads, size] with a fixed size, but it is {x.description}")
        pairs = zip(positions.shape[::-1], x.shape[-3::-1], strict=False)
        if len(positions.shape) > len(x.shape) - 2 or any(own not in (1, whole) for own, whole in pairs):
            raise InputError(
                f"the positions must broadcast to {format_shape(x.shape[:-2])}, the axes of {x.description} "
                f"before its heads, but they are {positions.description}"
            )
        rotation = ops.Rotation(
            self._frequencies(x.shape[-1]), self._flag("interleaved"), self._number("scale") or 1.0
        )
        return Node(ops.ROPE, (x, positions), x.shape, self.arithmetic, options=rotation)

    def _frequencies(self, head: int) -> tuple[float, ...]:
        if "frequencies" in self.bound:
            given = self._tensor("frequencies")
            if {"theta", "size"} & self.bound.keys():
                raise InputError("frequencies takes the place of theta and size")
            if given.op is not ops.CONSTANT or len(given.shape) != 1 or 2 * len(given.options) > head:
                raise InputError(f"frequencies must name a constant with 1 to {head // 2} values")
            if not all(map(math.isfinite, given.options)):
                raise InputError("frequencies must be finite")
            return tuple(given.options)
        size = self._option("size", head)
        if not isinstance(size, int) or size % 2 or not 0 < size <= head:
            raise InputError(
                f"the size to rotate must be even, and at most the head's {head}, but it is {size}"
            )
        theta = self._number("theta") or 10000.0
        return tuple(theta ** (-pair / size) for pair in range(0, size, 2))

    def _attention(self) -> Node:
        given = dict(zip("qkv", self._alike([self._tensor(name) for name in "qkv"]), strict=True))
        if given["q"].dtype not in _FLOATS:
            raise InputError(f"q, k and v must be f16, bf16, f32 or f64, but they are {given['q'].dtype}")
        given |= {name: self._indices(name, DType.I32) for name in ("ends", "key_ends") if name in self.bound}
        if "bias" in self.bound:
            if self._tensor("bias").dtype is DType.BOOL:
                raise InputError("a bias is added to the scores, but this one is bool; give it as mask=")
            given["bias"] = self._floats("bias", _FLOATS, self.arithmetic)
        if "mask" in self.bound:
            if (mask := self._tensor("mask")).dtype is not DType.BOOL:
                raise InputError(
                    "the mask must be bool, and true where a key is seen; write mask != 0, "
                    "or give what is to be added as bias="
                )
            given["mask"] = store(mask, DType.BOOL)
        if is_cached := not self.bound.keys().isdisjoint(_CACHED):
            if missing := [name for name in ("ends", *_CACHED) if name not in self.bound]:
                raise InputError(f"attention over a cache also needs {'= and '.join(missing)}=")
            if extra := next((name for name in ("key_ends", "bias", "mask") if name in given), None):
                raise InputError(f"attention over a cache takes no {extra}")
        shape, (left, right) = ops.ATTENTION.shape(given), self._window()
        options = ops.AttentionOptions(
            self._number("scale") or fixed(shape[-1]) ** -0.5,
            left,
            0 if self._flag("causal") else right,
            self._number("softcap"),
            () if is_cached else tuple(given)[3:],
        )
        if is_cached:
            return self._cached(*given.values(), options=options)
        return Node(ops.ATTENTION, tuple(given.values()), shape, self.arithmetic, options=options)

    def _cached(self, *given: Node, options: ops.AttentionOptions) -> Node:
        """With its append inside it, which then becomes a definition of its own."""
        (q, k, v, ends), cache = given, self._tensor("cache")
        if not cache.source or cache.source.role != "state":
            raise InputError(
                f"the cache must be a tensor under `state`, but {quote(self.bound['cache'])} is not"
            )
        paging = ends, self._indices("lengths", DType.I32), self._indices("page_table", DType.I32)
        ops.check_cache(cache, k, *paging)
        appended = Node(ops.APPEND, (cache, k, v, *paging), cache.shape, cache.dtype)
        return Node(ops.CACHED_ATTENTION, (q, appended, *paging), q.shape, self.arithmetic, options=options)

    def _floats(self, name: str, dtypes: Collection[DType], default: DType) -> Node:
        node = self._tensor(name)
        return node if is_stored(node) and node.dtype in dtypes else ops.cast(node, default)

    def _sample(self) -> Node:
        given = (
            self._floats("logits", (DType.F16, DType.BF16, DType.F32), DType.F32),
            self._floats("temperature", (DType.F32,), DType.F32),
            self._indices("top_k", DType.I32),
            self._floats("top_p", (DType.F32,), DType.F32),
            self._indices("seeds", DType.I64),
        )
        return Node(ops.SAMPLE, given, ops.SAMPLE.shape(*given), DType.I64)

    def _experts(self) -> Node:
        x, *matrices = self._alike([self._tensor(name) for name in ("x", "gate", "up", "down")])
        if x.dtype not in _FLOATS:
            raise InputError(f"x and the experts must be f16, bf16, f32 or f64, but they are {x.dtype}")
        scores = self._floats("scores", _FLOATS, self.arithmetic)
        top_k = read_option("top_k", self.bound["top_k"], self.scope.numbers)
        return mixture(x, scores, matrices, top_k, self._flag("normalize"), self.arithmetic)

    def _window(self) -> tuple[int | None, int | None]:
        if "window" not in self.bound:
            return None, None
        given = read_option("window", self.bound["window"], self.scope.numbers)
        sides = (given, given) if isinstance(given, int) else given
        if len(sides) != 2 or not all(0 <= side < 2**30 for side in sides):
            raise InputError(
                f"window is how far a query sees, or [left, right], from 0 to 2^30; it is {given}"
            )
        return sides[0], sides[1]
