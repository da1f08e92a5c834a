"""The ops that compute: elementwise work, reductions, norms, products, lookups and attention.

Each has NumPy's or PyTorch's meaning, and raises `Unsupported` for what a spec cannot do.
"""

import math
from collections.abc import Sequence
from typing import Any

from kimectl.base.dtypes import DType
from kimectl.base.sizes import Size, canonical, combine, quotient
from kimectl.importers.traced import views
from kimectl.importers.traced.checker import checked_call
from kimectl.importers.traced.dims import minus, times
from kimectl.importers.traced.graph import Operand, Reads, Traced, Unsupported, Value
from kimectl.importers.traced.known import folded, known
from kimectl.importers.traced.spelling import INFIX, PREFIX
from kimectl.ir import ops

COMPARISONS = ("less", "less_equal", "greater", "greater_equal", "equal", "not_equal")
REDUCTIONS = ("sum", "mean", "amax", "amin", "prod", "any", "all", "logsumexp", "argmax", "argmin")
SCANS = ("softmax", "log_softmax", "cumsum")
_LOGIC = ("both", "either", "xor", "invert")
_TRUTHS = (*COMPARISONS, *_LOGIC, "isnan", "isinf")
_ROUNDINGS = ("floor", "ceil", "round", "trunc")
_WRAPPING = ("add", "sub", "mul", "neg", "abs", "pow")
_WHOLE = (
    *_WRAPPING,
    *_ROUNDINGS,
    *("where", "clamp", "relu", "sign", "maximum", "minimum"),
    *("floor_divide", "trunc_divide", "remainder", "fmod"),
)
_ON_BOOLS = {"add": "either", "maximum": "either", "mul": "both", "minimum": "both"}


def is_elementwise(value: Value) -> bool:
    """Whether its arguments only broadcast. A batch norm's lie along one axis."""
    op = value.op
    return (
        op in INFIX or op in PREFIX or (isinstance(ops.OPS.get(op), ops.Elementwise) and op != "batch_norm")
    )


def promoted(*operands: Operand) -> DType:
    """PyTorch's rule, by which a Python number can only turn bools into integers, or those into floats."""
    types = {each.dtype for each in operands if isinstance(each, Value)}
    if floats := {each for each in types if each.is_float}:
        widest = {each for each in floats if each.bytes == max(other.bytes for other in floats)}
        return widest.pop() if len(widest) == 1 else DType.F32
    if any(isinstance(each, float) for each in operands):
        return DType.F32
    if integers := types - {DType.BOOL}:
        return DType.I32 if integers == {DType.I8, DType.U8} else max(integers, key=lambda each: each.bytes)
    return DType.BOOL if all(isinstance(each, Value | bool) for each in operands) else DType.I64


def elementwise(op: str, *operands: Operand, dtype: DType | None = None, **options: float) -> Value:
    """Any elementwise function of a spec, or an operator by its name in `spelling`.

    The operands broadcast, and at least one is a Value. `dtype` is the result's, where `promoted` would give
    another. `div` is true division, and the logical operators take any nonzero value as true.
    """
    graph = next(each.graph for each in operands if isinstance(each, Value))
    if op not in INFIX and op not in PREFIX and op not in ops.OPS:
        raise Unsupported(f"a spec has no function {op}")
    conditions = len(operands) if op in _LOGIC else 1 if op == "where" else 0
    common = promoted(*operands[conditions:]) if op in _TRUTHS or not dtype else dtype
    if not common.is_float and op not in _WHOLE and op not in _TRUTHS:
        common = DType.F32
    if common is DType.BOOL and op in _ON_BOOLS:
        return elementwise(_ON_BOOLS[op], *operands)
    args = [
        _as_operand(graph, each, DType.BOOL if index < conditions else common)
        for index, each in enumerate(operands)
    ]
    if op in _ROUNDINGS and not common.is_float:
        return args[0]
    shape = views.broadcast(*(each.shape for each in args))
    args = [views.unexpanded(each) for each in args]
    result = _plainer(op, args, common) or folded(
        graph.make(
            op,
            args,
            views.broadcast(*(each.shape for each in args)),
            DType.BOOL if op in _TRUTHS else common,
            {name: float(value) for name, value in options.items()},
        )
    )
    if op in _WRAPPING and common in (DType.U8, DType.I8):
        wide = graph.make(op, args, result.shape, DType.I32)
        result = _wrapped(wide, common)
    return views.expand(result, shape)


def _as_operand(graph: Traced, operand: Operand, dtype: DType) -> Value:
    if not isinstance(operand, Value):
        is_byte = dtype in (DType.U8, DType.I8)  # beside which a number may be larger
        return graph.number(operand, DType.I32 if is_byte else dtype)
    is_other_kind = operand.dtype.is_float != dtype.is_float or dtype is DType.BOOL
    return cast(operand, dtype) if is_other_kind else operand


def number_of(value: Value) -> float | None:
    """The number that every element is, if that is plain to see."""
    source = views.unexpanded(value)
    if source.op == "number" and isinstance(found := source.options["value"], int | float):
        return found
    return None


def _plainer(op: str, args: list[Value], dtype: DType) -> Value | None:
    """Work that changes nothing, or whose result needs no work."""
    numbers = [number_of(each) for each in args]
    if op == "where":
        if numbers[0] is not None:
            return cast(args[1] if numbers[0] else args[2], dtype)
        if dtype is DType.BOOL:
            return (args[0] & args[1]) | (~args[0] & args[2])
    if op == "invert" and args[0].op == "invert":
        return args[0].args[0]
    neutral = {"add": 0, "sub": 0, "mul": 1, "div": 1, "pow": 1, "both": True, "either": False}
    for side in (1,) if op in ("sub", "div", "pow") else (1, 0) if op in neutral else ():
        if numbers[side] == neutral[op]:
            return cast(args[1 - side], dtype if op not in _LOGIC else DType.BOOL)
        if op in _LOGIC and numbers[side] is not None:
            return args[side]
    return None


def _wrapped(x: Value, dtype: DType) -> Value:
    """Bytes wrap round in the source, and saturate in a spec."""
    low = -128 if dtype is DType.I8 else 0
    inside = elementwise("remainder", x - low, 256) + low
    return folded(x.graph.make("cast", (inside,), x.shape, dtype))


def cast(x: Value, dtype: DType) -> Value:
    """As in C: a float is truncated on its way to an integer, bytes wrap round, and nonzero is true."""
    if x.dtype is dtype:
        return x
    if x.op == "expand":
        return views.expand(cast(x.args[0], dtype), x.shape)
    if dtype is DType.BOOL:
        return elementwise("not_equal", x, 0)
    if x.op == "cast" and holds(x.dtype, x.args[0].dtype):
        return cast(x.args[0], dtype)
    if x.dtype.is_float and not dtype.is_float:
        x = elementwise("trunc", x)
    if dtype in (DType.U8, DType.I8) and x.dtype is not DType.BOOL:
        return _wrapped(x if x.dtype.bytes > 1 else cast(x, DType.I32), dtype)
    return folded(x.graph.make("cast", (x,), x.shape, dtype))


def holds(wide: DType, narrow: DType) -> bool:
    """Whether every value of `narrow` is one of `wide`."""
    if wide is narrow or narrow is DType.BOOL:
        return True
    return wide.bytes > narrow.bytes and wide.is_float >= narrow.is_float


def where(condition: Value, a: Operand, b: Operand, dtype: DType | None = None) -> Value:
    return elementwise("where", condition, a, b, dtype=dtype)


def clamp(x: Value, low: Operand | None = None, high: Operand | None = None) -> Value:
    """The bounds may be tensors. Where they cross, `high` wins."""
    given = [-math.inf if low is None else low, math.inf if high is None else high]
    numbers = [number_of(each) if isinstance(each, Value) and not each.rank else each for each in given]
    least, most = numbers
    if isinstance(least, int | float) and isinstance(most, int | float) and least <= most:
        dtype = promoted(x, *(each for each in (low, high) if each is not None))
        if (least, most) == (0, math.inf):
            return elementwise("relu", x, dtype=dtype)
        bounds = {name: each for name, each in (("min", least), ("max", most)) if math.isfinite(each)}
        if least < math.inf and most > -math.inf:
            return elementwise("clamp", x, dtype=dtype, **bounds) if bounds else x
    x = x if low is None else elementwise("maximum", x, low)
    return x if high is None else elementwise("minimum", x, high)


def call(op: str, *args: Value, dtype: DType | None = None, **named: Any) -> Value:
    """Any function of a spec that is no view and not elementwise. The spec's checker gives its shape.

    Of `named`, Values are further operands, None is left out, and the rest are options. Give several numbers
    as a list, since a tuple is a `Size`. The result has the first operand's dtype, unless `dtype` is given.
    """
    tensors = {name: each for name, each in named.items() if isinstance(each, Value)}
    options = {name: each for name, each in named.items() if each is not None and name not in tensors}
    operands, dtype = (*args, *tensors.values()), dtype or args[0].dtype
    if any(0 in each.shape for each in operands):
        raise Unsupported("a spec has no empty tensors")
    shape = checked_call(op, operands, dtype, options, list(tensors)).shape
    return folded(args[0].graph.make(op, operands, shape, dtype, options, list(tensors)))


def reduce(
    op: str, x: Value, axes: Sequence[int] | None = None, keepdims: bool = False, dtype: DType | None = None
) -> Value:
    """One of REDUCTIONS, over `axes` or else over all. An empty list reduces nothing."""
    chosen = sorted({views.axis_of(axis, x.rank) for axis in (range(x.rank) if axes is None else axes)})
    kept = [1 if axis in chosen else size for axis, size in enumerate(x.shape)]
    shape = kept if keepdims else [size for axis, size in enumerate(x.shape) if axis not in chosen]
    if op in ("any", "all"):
        x, dtype = cast(x, DType.BOOL), DType.BOOL
    is_place = op in ("argmax", "argmin")
    dtype = DType.I64 if is_place else dtype or x.dtype
    if dtype.is_float and not x.dtype.is_float:
        x = cast(x, dtype)
    if op in ("sum", "prod") and dtype in (DType.U8, DType.I8):
        return cast(reduce(op, cast(x, DType.I32), axes, keepdims), dtype)
    if not (chosen := [axis for axis in chosen if x.rank and x.shape[axis] != 1]):
        return x.graph.full(shape, 0, dtype) if is_place else views.reshape(cast(x, dtype), shape)
    if is_place and len(chosen) > 1:
        others = [axis for axis in range(x.rank) if axis not in chosen]
        x, chosen = views.flatten(views.permute(x, [*others, *chosen]), len(others)), [len(others)]
    axis = chosen[0] if len(chosen) == 1 else chosen
    return views.reshape(call(op, x, dtype=dtype, axis=axis, keepdims=True), shape)


def scan(op: str, x: Value, axis: int = -1, dtype: DType | None = None) -> Value:
    """One of SCANS."""
    if op == "cumsum" and (byte := dtype or x.dtype) in (DType.U8, DType.I8):
        return cast(scan(op, cast(x, DType.I32), axis), byte)
    row = x if x.rank else views.unsqueeze(x, 0)
    row = cast(row, dtype) if dtype and dtype.is_float != x.dtype.is_float else row
    return views.reshape(call(op, row, dtype=dtype, axis=views.axis_of(axis, row.rank)), x.shape)


def norm(op: str, x: Value, axes: int, gamma: Value | None, beta: Value | None, eps: float) -> Value:
    """`layer_norm` or `rms_norm` over the last `axes` axes. gamma and beta broadcast to x."""
    tail = x.shape[x.rank - axes :]

    def vector(given: Value | None) -> Value | None:
        fits = given is not None and views.with_rank(given, x.rank).shape == (1,) * (x.rank - axes) + tail
        return views.reshape(given, [-1]) if given is not None and fits else None

    scale = vector(gamma)
    shift = vector(beta) if op == "layer_norm" and scale is not None else None
    rows = views.reshape(x, [*x.shape[: x.rank - axes], times(*tail)])
    result = views.reshape(call(op, rows, gamma=scale, beta=shift, eps=float(eps)), x.shape)
    if gamma is not None and scale is None:
        result = elementwise("mul", result, gamma, dtype=x.dtype)
    return elementwise("add", result, beta, dtype=x.dtype) if beta is not None and shift is None else result


def _factors(a: Value, b: Value) -> tuple[Value, Value]:
    dtype = promoted(a, b)
    return cast(a, dtype), cast(b, dtype)


def linear(x: Value, w: Value, bias: Value | None = None) -> Value:
    """x is [..., K] and w is [N, K]."""
    product = matmul(x, views.transpose(w)) if w.rank > 1 else matmul(x, w)
    return product if bias is None else elementwise("add", product, bias, dtype=product.dtype)


def matmul(a: Value, b: Value) -> Value:
    """As `numpy.matmul`, vectors included."""
    a, b = _factors(a, b)
    if not a.dtype.is_float:
        wide = matmul(cast(a, DType.F64), cast(b, DType.F64))
        if a.dtype.bytes == 1 or all(map(_is_from_bytes, (a, b))):
            return cast(wide, a.dtype)
        # Products may cancel after they have been rounded. Such a sum is made too large to pass as exact.
        most = matmul(*(elementwise("abs", cast(each, DType.F64)) for each in (a, b)))
        wide = where(elementwise("less", most, DType.I64.largest), wide, math.inf)
        return cast(cast(wide, DType.I64), a.dtype)
    if b.rank == 1:
        return views.squeeze(matmul(a, views.unsqueeze(b, 1)), [-1])
    if a.rank == 1:
        return views.squeeze(matmul(views.unsqueeze(a, 0), b), [-2])
    shape = (*views.broadcast(a.shape[:-2], b.shape[:-2]), a.shape[-2], b.shape[-1])
    if a.shape[-1] == b.shape[-2] == 1:  # an outer product
        return a * b
    source = views.unexpanded(b)
    if source.shape[-2:] == b.shape[-2:] and set(source.shape[:-2]) <= {1}:
        matrix = views.reshape(source, b.shape[-2:])
        is_rows = matrix.op == "permute" or Reads.INPUTS not in matrix.reads or 1 in matrix.shape
        if is_rows and all(isinstance(size, int) for size in matrix.shape):
            return views.expand(call("linear", a, views.transpose(matrix)), shape)
        return views.expand(call("matmul", a, matrix), shape)
    return call("matmul", a, b)


def _is_from_bytes(x: Value) -> bool:
    """As the factors of a quantised product are, with their zero points."""
    is_passed_on = x.op in (*views.VIEWS, "cast", "sub") and all(map(_is_from_bytes, x.args))
    return x.dtype.bytes == 1 or is_passed_on


def arange(graph: Traced, start: float | Size, stop: float | Size, step: float, dtype: DType) -> Value:
    count: Size
    if not step:
        raise Unsupported("a range's step is 0")
    if isinstance(start, int | float) and isinstance(stop, int | float):
        count = max(0, math.ceil((stop - start) / step))
    elif all(not isinstance(each, float) or each.is_integer() for each in (start, stop, step)):
        first, last = (int(each) if isinstance(each, float) else each for each in (start, stop))
        length = minus(last, first) if step > 0 else minus(first, last)
        count = quotient(length, abs(int(step))) or canonical(combine("cdiv", length, abs(int(step))))
    else:
        raise Unsupported("a range of fractions needs fixed ends")
    places = graph.make("arange", (), [count], DType.I32 if dtype is DType.I32 else DType.I64)
    if dtype.is_float or any(isinstance(each, float) for each in (start, step)):
        places = cast(places, DType.F64 if dtype is DType.F64 or not dtype.is_float else DType.F32)
    return cast(folded(places) * step + start, dtype)


def wrap_ids(ids: Value, extent: Size) -> Value:
    """Negative ids count from the end."""
    if _never_negative(ids):
        return ids
    return where(elementwise("less", ids, 0), ids + extent, ids)


def _never_negative(ids: Value) -> bool:
    if ids.reads is Reads.NOTHING and (values := known(ids, 1 << 22)) is not None:
        return bool((values >= 0).all())
    if ids.op == "number":
        return bool(ids.graph.dims.at_most(0, ids.options["value"]))
    if ids.op in (*views.VIEWS, "cast", "add", "mul", "concat", "sum", "cumsum"):
        return all(not each.dtype.is_float and _never_negative(each) for each in ids.args)
    return ids.op in ("arange", "argmax", "argmin") or ids.dtype in (DType.BOOL, DType.U8)


def take(x: Value, ids: Value, axis: int = 0, wrap: bool = False) -> Value:
    """As `numpy.take`. With `wrap`, negative ids count from the end; without it, they are a fault."""
    axis = views.axis_of(axis, x.rank)
    before, after = x.shape[:axis], x.shape[axis + 1 :]
    shape, ids = (*before, *ids.shape, *after), views.unexpanded(ids)
    if views.unexpanded(x).op == "number":
        return views.expand(views.unexpanded(x), shape)
    if ids.op == "number":
        part = views.select(x, axis, ids.options["value"])
        return views.expand(views.reshape(part, [*before, *[1] * (len(shape) - part.rank), *after]), shape)
    small = (*before, *ids.shape, *after)
    if (run := _run_of(ids, x.shape[axis])) is not None:
        return views.expand(views.reshape(views.narrow(x, axis, *run), small), shape)
    ids = wrap_ids(ids, x.shape[axis]) if wrap else ids
    if axis == 0 and all(isinstance(size, int) for size in after):
        return views.expand(call("embedding", ids, x, dtype=x.dtype), shape)
    return views.expand(call("index_select", x, ids, axis=axis), shape)


def _run_of(ids: Value, extent: Size) -> tuple[Size, Size, int] | None:
    """The start, count and step of ids that only take a slice."""
    flat, dims = ids.args[0] if ids.op == "reshape" else ids, ids.graph.dims
    if flat.op == "arange":
        if isinstance(extent, int):
            dims.limit(flat.shape[0], extent)
        return (0, flat.shape[0], 1) if dims.at_most(flat.shape[0], extent) else None
    if ids.reads is not Reads.NOTHING or (values := known(ids)) is None or not values.size:
        return None
    places = [int(each) for each in values.flat]
    step = places[1] - places[0] if len(places) > 1 else 1
    is_run = step > 0 and places[0] >= 0 and places == list(range(places[0], places[-1] + 1, step))
    return (places[0], len(places), step) if is_run and dims.at_most(places[-1] + 1, extent) else None


def gather(x: Value, ids: Value, axis: int, wrap: bool = False) -> Value:
    """As `torch.gather`."""
    if not x.rank or not ids.rank:
        return views.reshape(gather(views.with_rank(x, 1), views.with_rank(ids, 1), 0, wrap), ids.shape)
    axis = views.axis_of(axis, x.rank)
    for other in range(x.rank):
        x = x if other == axis else views.narrow(x, other, 0, ids.shape[other])
    small = views.with_rank(views.unexpanded(ids), ids.rank)
    if all(size == 1 for other, size in enumerate(small.shape) if other != axis):
        return views.expand(take(x, views.reshape(small, [-1]), axis, wrap), ids.shape)
    return call("gather", x, wrap_ids(ids, x.shape[axis]) if wrap else ids, axis=axis)


def index(x: Value, ids: Sequence[Value], wrap: bool = True) -> Value:
    """`x[ids[0], ids[1], ...]`, where the ids broadcast with each other."""
    shape = views.broadcast(*(each.shape for each in ids))
    whole = (*shape, *x.shape[len(ids) :])
    small = [views.with_rank(views.unexpanded(each), len(shape)) for each in ids]
    varying = [[axis for axis, size in enumerate(each.shape) if size != 1] for each in small]
    if (axes := [axis for each in varying for axis in each]) == sorted(set(axes)):
        for axis, each in reversed(list(enumerate(small))):  # each picks along axes of its own
            x = take(x, views.reshape(each, [-1]), axis, wrap)
        taken = views.broadcast(*(each.shape for each in small))
        return views.expand(views.reshape(x, [*taken, *whole[len(shape) :]]), whole)
    flat: Operand = 0
    for each, extent in zip(small, x.shape, strict=False):
        # An id outside its own axis must not land in another row.
        each = wrap_ids(each, extent) if wrap else each
        is_inside = elementwise("greater_equal", each, 0) & elementwise("less", each, extent)
        flat = where(is_inside, each + (flat * extent if isinstance(flat, Value) else 0), -1)
    assert isinstance(flat, Value)
    return views.expand(take(views.flatten(x, 0, len(ids) - 1), flat), whole)


def triangle(x: Value, diagonal: Size, upper: bool) -> Value:
    """As `numpy.triu` or `numpy.tril`."""
    rows, columns = (arange(x.graph, 0, size, 1, DType.I32) for size in x.shape[-2:])
    kept = elementwise(
        "greater_equal" if upper else "less_equal", columns, views.unsqueeze(rows, 1) + diagonal
    )
    return where(kept, x, False if x.dtype is DType.BOOL else 0)


def attention(
    q: Value,
    k: Value,
    v: Value,
    mask: Value | None = None,
    scale: float | None = None,
    causal: bool = False,
    softcap: float | None = None,
) -> Value:
    """As PyTorch's `scaled_dot_product_attention`, so the operands are [..., heads, length, size].

    `mask` is a bool that is true where a query attends, or floats to add. `causal` is aligned to the first
    key. k and v may have fewer heads than q. A query that sees no key gives zeros.

    It is written out here, and the pass that recognises attention joins it again wherever a kernel can do it.
    """
    if q.rank > 2:
        k, v = (_with_heads(each, q.shape[-3]) for each in (k, v))
    if scale is None and not isinstance(q.shape[-1], int):
        raise Unsupported("the size of a head must be fixed")
    scores = matmul(q, views.transpose(k))
    scores = cast(scores, promoted(scores, q.graph.number(0, DType.F32)))
    scores *= float(q.shape[-1]) ** -0.5 if scale is None else float(scale)  # type: ignore[arg-type]
    if softcap:
        scores = elementwise("tanh", scores / float(softcap)) * float(softcap)
    if mask is not None:
        scores = where(mask, scores, -math.inf) if mask.dtype is DType.BOOL else scores + mask
    if causal:
        scores = where(
            triangle(q.graph.full(scores.shape[-2:], True, DType.BOOL), 0, False), scores, -math.inf
        )
    weights = safe_softmax(scores, -1) if mask is not None else scan("softmax", scores)
    return matmul(cast(weights, v.dtype), v)


def safe_softmax(x: Value, axis: int) -> Value:
    """A row that is all -inf gives zeros."""
    is_empty = elementwise("equal", reduce("amax", x, [axis], keepdims=True), -math.inf)
    return where(is_empty, 0.0, scan("softmax", x, axis))


def _with_heads(x: Value, heads: Size) -> Value:
    if x.rank < 3 or x.shape[-3] in (1, heads) or heads == 1:
        return x
    if (group := quotient(heads, x.shape[-3])) is None:
        raise Unsupported("the heads of k and v do not divide those of q")
    return views.repeat_each(x, -3, group)
