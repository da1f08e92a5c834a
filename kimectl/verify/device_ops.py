"""A line's value on the device, in f64, one op at a time and as it is written.

Nothing here comes from the planner or the families, so a fault of theirs cannot also be the reference's.
"""

import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace

import numpy as np

from kimectl.base.dtypes import Array, DType
from kimectl.base.sizes import resolve
from kimectl.ir import ops
from kimectl.ir.geometry import taps
from kimectl.ir.node import Node, Op
from kimectl.ir.ops.caches import token_places
from kimectl.ir.ops.sequences import check_biased_length, spans, swallowing
from kimectl.verify.device_arrays import DeviceArray, DeviceMath

_ALL = slice(None)
# Which of the forward convolution's tensors are an op's two operands and its result.
_ROLES: Mapping[type, str] = {ops.Forward: "xwy", ops.DataGradient: "ywx", ops.WeightGradient: "xyw"}
_LEADING = "ABCDEFGH"  # subscripts for axes that an op only carries along


@dataclass(frozen=True)
class DeviceEvaluator:
    math: DeviceMath
    tensors: Mapping[str, DeviceArray]
    dims: Mapping[str, int]

    def evaluate(self, node: Node) -> DeviceArray:
        """Only casts and the outputs of users' kernels are rounded."""
        if node.op is ops.TENSOR:
            return self.tensors[node.name]
        if node.op is ops.NUMBER:
            return DeviceArray.constant(node.value)
        shape = resolve(node.shape, self.dims)
        if node.call or node.op is ops.CAST:
            value = self.evaluate(node.reference or node.args[0])
            return self.math.map("copy", value, out=self.math.empty(shape, node.dtype))
        arguments = [self.evaluate(argument) for argument in node.args]
        if node.op is ops.PYTHON:
            return on_host(self.math, ops.at_sizes(node, self.dims), arguments)
        if isinstance(node.op, ops.Elementwise):
            return self.math.map(node.op.name, *arguments, out=self.math.empty(shape))
        if node.op is ops.TRANSPOSE:
            (x,) = arguments
            return x.broadcast((*shape[:-2], shape[-1], shape[-2])).moved(-1, -2)
        if node.op is ops.CHANNELS_LAST:
            return arguments[0].moved(1, -1)
        if isinstance(node.op, ops.FreeView) or node.op is ops.ARANGE:
            node = ops.at_sizes(node, self.dims)
        if isinstance(node.op, ops.Across):
            return self.math.reshaped(_across(self.math, node, *arguments), shape)
        if node.op in _MOVES:
            return _MOVES[node.op](self.math, node, *arguments)
        if node.op in _ALONG_AXES:
            result = _ALONG_AXES[node.op](self.math, node, *arguments)
            return DeviceArray.dense(result.address, result.dtype, shape, result)
        y = self.math.zeros(shape)
        (_convolution if isinstance(node.op, ops.Convolution) else _INTO_ZEROS[node.op])(
            self.math, node, y, *arguments
        )
        return y


def on_host(on: DeviceMath, node: Node, arguments: Sequence[DeviceArray]) -> DeviceArray:
    return on.sent(node.op.reference(node, *map(on.fetched, arguments)))


def _mean(on: DeviceMath, node: Node, x: DeviceArray) -> DeviceArray:
    axes = node.axes or (-1,)
    return on.map("div", on.reduce(x, axes), math.prod(x.shape[axis] for axis in axes))


def _softmax(on: DeviceMath, node: Node, x: DeviceArray) -> DeviceArray:
    powers = on.map("exp", on.map("sub", x, on.reduce(x, (-1,), maximum=True)))
    return on.map("div", powers, on.reduce(powers, (-1,)))


def _log_softmax(on: DeviceMath, node: Node, x: DeviceArray) -> DeviceArray:
    shifted = on.map("sub", x, on.reduce(x, (-1,), maximum=True))
    return on.map("sub", shifted, on.map("log", on.reduce(on.map("exp", shifted), (-1,))))


def _logsumexp(on: DeviceMath, node: Node, x: DeviceArray) -> DeviceArray:
    peak = on.reduce(x, (-1,), maximum=True)
    rest = on.map("log", on.reduce(on.map("exp", on.map("sub", x, peak)), (-1,)))
    return on.map("where", on.map("isinf", peak), peak, on.map("add", peak, rest))


def _across(on: DeviceMath, node: Node, x: DeviceArray) -> DeviceArray:
    """As the op along rows, on x with its axes joined and moved to the end."""
    if node.op is ops.CUMSUM:
        return _on_host(on, node, x)
    first, stop = node.axes[0], node.axes[-1] + 1
    rows = on.reshaped(x, (*x.shape[:first], math.prod(x.shape[first:stop]), *x.shape[stop:])).moved(
        first, -1
    )
    op = next(op for op, across in ops.ACROSS.items() if across is node.op)
    result = _ALONG_AXES[op](on, replace(node, op=op, axes=()), rows)
    return result if isinstance(op, ops.Reduction) else result.moved(-1, first)


def _taken(on: DeviceMath, x: DeviceArray, axis: int, places: Array) -> DeviceArray:
    """`x.take(places, axis)`, with NaN for -1."""
    first = x.moved(axis, 0)
    rows = on.gather(on.sent(places), on.reshaped(first, (first.shape[0], math.prod(first.shape[1:]))))
    return on.reshaped(rows, (len(places), *first.shape[1:])).moved(0, axis)


def _along(on: DeviceMath, values: Array, x: DeviceArray, axis: int) -> DeviceArray:
    """A vector that broadcasts along this axis of x."""
    return on.sent(values.reshape(len(values), *[1] * (len(x.shape) - 1 - axis)))


def _remap(on: DeviceMath, node: Node, x: DeviceArray) -> DeviceArray:
    assert isinstance(node.op, ops.Remap)
    for axis in node.axes:
        places = node.op.places(node, axis, x.shape[axis])
        x = on.map(
            "where", _along(on, places >= 0, x, axis), _taken(on, x, axis, places), node.op.filler(node)
        )
    return x


def _rms_norm(
    on: DeviceMath, node: Node, x: DeviceArray, gamma: DeviceArray, eps: DeviceArray
) -> DeviceArray:
    root = on.map("sqrt", on.map("add", _mean(on, node, on.map("mul", x, x)), eps))
    return on.map("mul", on.map("div", x, root), gamma)


def _layer_norm(
    on: DeviceMath, node: Node, x: DeviceArray, gamma: DeviceArray, beta: DeviceArray, eps: DeviceArray
) -> DeviceArray:
    return on.map("add", _rms_norm(on, node, on.map("sub", x, _mean(on, node, x)), gamma, eps), beta)


def _group_norm(
    on: DeviceMath, node: Node, x: DeviceArray, gamma: DeviceArray, beta: DeviceArray, eps: DeviceArray
) -> DeviceArray:
    groups = on.reshaped(x, (x.shape[0], node.options.pixels, x.shape[-1])).split(-1, node.options.count)
    within = replace(node, axes=(1, 3))
    centred = on.map("sub", groups, _mean(on, within, groups))
    normalised = on.reshaped(_rms_norm(on, within, centred, DeviceArray.constant(1), eps), x.shape)
    return on.map("add", on.map("mul", normalised, gamma), beta)


def _resample(on: DeviceMath, node: Node, x: DeviceArray) -> DeviceArray:
    assert isinstance(node.op, ops.Resampling)
    for axis in range(1, len(x.shape) - 1):
        (places, weights), total = node.op.taps(node, axis), DeviceArray.constant(0)
        for at, weight in zip(places.T, weights.T, strict=True):
            term = on.map("mul", _taken(on, x, axis, at), _along(on, weight, x, axis))
            total = on.map("add", total, on.map("where", _along(on, at >= 0, x, axis), term, 0))
        x = total
    return x


def _linear(on: DeviceMath, node: Node, y: DeviceArray, x: DeviceArray, w: DeviceArray) -> None:
    rows = _LEADING[: len(x.shape) - 1]
    on.add_product(f"{rows}k,nk->{rows}n", x, w, y)


def _matmul(on: DeviceMath, node: Node, y: DeviceArray, a: DeviceArray, b: DeviceArray) -> None:
    a, b = (each.broadcast((*y.shape[:-2], *each.shape[-2:])) for each in (a, b))
    batch = _LEADING[: len(y.shape) - 2]
    on.add_product(f"{batch}mk,{batch}kn->{batch}mn", a, b, y)


def _scaled_linear(
    on: DeviceMath,
    node: Node,
    y: DeviceArray,
    x: DeviceArray,
    w: DeviceArray,
    x_scale: DeviceArray,
    w_scale: DeviceArray,
) -> None:
    def scaled(codes: DeviceArray, scales: DeviceArray) -> DeviceArray:
        blocks = scales.shape[-1]
        values = on.map("mul", codes.split(-1, blocks), scales.split(-1, blocks))
        return DeviceArray.dense(values.address, DType.F64, codes.shape, values)

    rows = scaled(x, x_scale)
    for block in range(w_scale.shape[0]):
        part = slice(block * ops.SCALE_BLOCK, (block + 1) * ops.SCALE_BLOCK)
        _linear(on, node, y[(*[_ALL] * (len(y.shape) - 1), part)], rows, scaled(w[part,], w_scale[block,]))


def _grouped_linear(
    on: DeviceMath, node: Node, y: DeviceArray, x: DeviceArray, w: DeviceArray, ends: DeviceArray
) -> None:
    _ragged_linear(on, node, y, x, *(w[group,] for group in range(w.shape[0])), ends)


def _ragged_linear(on: DeviceMath, node: Node, y: DeviceArray, x: DeviceArray, *rest: DeviceArray) -> None:
    *matrices, ends = rest
    stops = np.maximum.accumulate(on.fetched(ends)).clip(0, x.shape[0]).astype(int).tolist()
    for w, start, stop in zip(matrices, (0, *stops), stops, strict=False):
        _linear(on, node, y[start:stop, : w.shape[0]], x[start:stop, : w.shape[1]], w)


def _convolution(on: DeviceMath, node: Node, out: DeviceArray, a: DeviceArray, b: DeviceArray) -> None:
    """The forward op and its gradients are one product for each tap, solved for another of its tensors."""
    assert node.window
    pixels, groups = _LEADING[: len(node.window.taps) + 1], node.window.groups
    subscripts = {"x": f"{pixels}gc", "w": "gkc", "y": f"{pixels}gk"}
    roles = _ROLES[type(node.op)]
    whole = dict(zip(roles, (a, b, out), strict=True))
    for tap, read, written in taps(node.window, whole["x"].shape, whole["y"].shape):
        parts = {
            "x": whole["x"][read].split(-1, groups),
            "w": whole["w"][(_ALL, _ALL, *tap)].split(0, groups),
            "y": whole["y"][written].split(-1, groups),
        }
        on.add_product("{},{}->{}".format(*map(subscripts.get, roles)), *(parts[role] for role in roles))


def _max_pool(on: DeviceMath, node: Node, y: DeviceArray, x: DeviceArray) -> None:
    assert node.window
    on.map("copy", -math.inf, out=y)
    for _, read, written in taps(node.window, x.shape, y.shape):
        on.map("maximum", y[written], x[read], out=y[written])


def _argmax(on: DeviceMath, node: Node, x: DeviceArray) -> DeviceArray:
    if not (columns := x.shape[-1]):
        return on.zeros(x.shape[:-1])
    highest = on.map(
        "either", on.map("equal", x, on.reduce(x, (-1,), maximum=True)), on.map("not_equal", x, x)
    )
    earliness = on.map("mul", highest, on.sent(np.arange(columns, 0, -1)))
    return on.map("sub", columns, on.reduce(earliness, (-1,), maximum=True))


def _slice(on: DeviceMath, node: Node, x: DeviceArray) -> DeviceArray:
    started = x[tuple(slice(start, None, step) for start, step in node.options)]
    return started[tuple(map(slice, resolve(node.shape, {})))]


def _concat(on: DeviceMath, node: Node, y: DeviceArray, *parts: DeviceArray) -> None:
    (axis,), start = node.axes, 0
    for part in parts:
        on.map("copy", part, out=y[(*[_ALL] * axis, slice(start, start + part.shape[axis]))])
        start += part.shape[axis]


def _rope(on: DeviceMath, node: Node, y: DeviceArray, x: DeviceArray, positions: DeviceArray) -> None:
    angles = node.options.angles(on.fetched(positions))
    cos, sin = (on.sent(node.options.scale * each) for each in (np.cos(angles), np.sin(angles)))
    first, second = ((*[_ALL] * (len(y.shape) - 1), columns) for columns in node.options.pairs)
    on.map("copy", x, out=y)
    on.map("sub", on.map("mul", x[first], cos), on.map("mul", x[second], sin), out=y[first])
    on.map("add", on.map("mul", x[second], cos), on.map("mul", x[first], sin), out=y[second])


def _pool(on: DeviceMath, node: Node, y: DeviceArray, x: DeviceArray, ends: DeviceArray) -> None:
    for sequence, span in enumerate(spans(on.fetched(ends), x.shape[0])):
        if count := span.stop - span.start:
            rows = x[span,][
                slice(1) if node.op is ops.FIRST else slice(-1, None) if node.op is ops.LAST else _ALL,
            ]
            pooled = on.reduce(rows, (0,), maximum=node.op is ops.POOL_MAX)
            on.map("div", pooled, count if node.op is ops.POOL_MEAN else 1, out=y[sequence : sequence + 1,])


def _attention(on: DeviceMath, node: Node, *arguments: DeviceArray) -> DeviceArray:
    given, options = dict(zip(ops.attention_operands(node), arguments, strict=True)), node.options
    q, k = arguments[:2]
    bias, mask = given.get("bias", DeviceArray.constant(0)), given.get("mask", DeviceArray.constant(1))
    if packed := "ends" in given:
        rows = spans(on.fetched(given["ends"]), q.shape[0])
        keys = spans(on.fetched(given.get("key_ends", given["ends"])), k.shape[0])
        scores = (1, q.shape[1], *(bias.shape[1:] or (1, 1)))
        if "bias" in given:
            check_biased_length(max((span.stop - span.start for span in rows + keys), default=0), scores[-1])
    else:
        rows, keys = (
            [slice(at * each.shape[1], (at + 1) * each.shape[1]) for at in range(q.shape[0])]
            for each in (q, k)
        )
        scores = (q.shape[0], q.shape[2], q.shape[1], k.shape[1])
    sights = _sights(options, math.prod(q.shape[:-2]), rows, keys, packed)
    bias, mask = bias.broadcast(scores), mask.broadcast(scores)
    return on.attend(arguments[:3], options, sights, bias, mask, swallowing(node))


def _sights(
    options: ops.AttentionOptions, total: int, rows: Sequence[slice], keys: Sequence[slice], packed: bool
) -> Array:
    sights = np.zeros((total, 5), np.int64)
    for batch, (own, seen) in enumerate(zip(rows, keys, strict=True)):
        queries, count = np.arange(own.stop - own.start), seen.stop - seen.start
        places = queries + count - len(queries)
        first = np.clip(0 * places if options.left is None else places - options.left, 0, count)
        stop = np.clip(0 * places + count if options.right is None else places + options.right + 1, 0, count)
        columns = (
            seen.start + first,
            seen.start + stop,
            0 * places + (0 if packed else batch),
            queries,
            first,
        )
        sights[own] = np.stack(columns, axis=1)
    return sights


def _cache_rows(
    on: DeviceMath, cache: DeviceArray, tokens: int, paging: Sequence[DeviceArray], earlier: int | None
) -> Iterator[tuple[slice, Array]]:
    """Each sequence's new tokens, and the cache's rows of their keys and of `earlier` ones."""
    ends, lengths, table = (on.fetched(each).astype(np.int64) for each in paging)
    shaped = np.broadcast_to(0, cache.shape)
    for span, pages, slots in token_places(shaped, tokens, ends, lengths, table, earlier):
        yield span, 2 * cache.shape[2] * pages + slots


def _as_rows(on: DeviceMath, x: DeviceArray) -> DeviceArray:
    """With a row for each token's heads."""
    return on.reshaped(x, (math.prod(x.shape[:-2]), math.prod(x.shape[-2:])))


def _append(
    on: DeviceMath, node: Node, cache: DeviceArray, k: DeviceArray, v: DeviceArray, *paging: DeviceArray
) -> DeviceArray:
    result, rows = on.map("copy", cache, out=on.empty(cache.shape, cache.dtype)), np.full(k.shape[0], -1)
    for span, own in _cache_rows(on, cache, len(rows), paging, earlier=0):
        rows[span] = own
    for x, offset in (k, 0), (v, cache.shape[2]):
        on.scatter(on.sent(np.where(rows < 0, -1, rows + offset)), _as_rows(on, x), _as_rows(on, result))
    return result


def _cached_attention(
    on: DeviceMath, node: Node, q: DeviceArray, cache: DeviceArray, *paging: DeviceArray
) -> DeviceArray:
    found = list(_cache_rows(on, cache, q.shape[0], paging, node.options.left))
    rows = np.concatenate([np.zeros(0), *(own for _, own in found)])
    keys = spans(np.cumsum([len(own) for _, own in found]), len(rows))
    k, v = (
        on.reshaped(on.gather(on.sent(rows + offset), _as_rows(on, cache)), (len(rows), *cache.shape[3:]))
        for offset in (0, cache.shape[2])
    )
    sights = _sights(node.options, q.shape[0], [span for span, _ in found], keys, packed=True)
    bias, mask = (DeviceArray.constant(each).broadcast((1, q.shape[1], 1, 1)) for each in (0, 1))
    return on.attend((q, k, v), node.options, sights, bias, mask)


def fetched_arguments(on: DeviceMath, node: Node, arguments: Sequence[DeviceArray]) -> list[Array]:
    """In f64, but for those that are integers."""
    return [
        on.fetched(array).astype(np.float64 if each.dtype.is_float else np.int64, copy=False)
        for each, array in zip(node.args, arguments, strict=False)
    ]


def _on_host(on: DeviceMath, node: Node, *arguments: DeviceArray) -> DeviceArray:
    return on.sent(node.op.reference(node, *fetched_arguments(on, node, arguments)))


def _sorted_rows(on: DeviceMath, node: Node, chosen: DeviceArray, x: DeviceArray) -> DeviceArray:
    tokens = node.op.reference(node, *fetched_arguments(on, node, [chosen]), np.arange(x.shape[0]))
    return on.gather(on.sent(tokens), x)


def _combine(
    on: DeviceMath, node: Node, rows: DeviceArray, weights: DeviceArray, at: DeviceArray
) -> DeviceArray:
    return on.reduce(on.map("mul", on.gather(at, rows), on.reshaped(weights, (*weights.shape, 1))), (1,))


# These give their result as it is.
_MOVES: Mapping[Op, Callable[..., DeviceArray]] = {
    ops.RESHAPE: lambda on, node, x: on.reshaped(x, node.shape),
    ops.PERMUTE: lambda on, node, x: x.permuted(node.axes),
    ops.SLICE: _slice,
    ops.EXPAND: lambda on, node, x: x.broadcast(node.shape),
    **dict.fromkeys((ops.PAD, ops.FLIP, ops.NEAREST), _remap),
    ops.EMBEDDING: lambda on, node, ids, table: on.gather(ids, table),
    **{op: _resample for op in ops.OPS.values() if isinstance(op, ops.Resampling)},
    ops.GROUP_NORM: _group_norm,
    ops.ATTENTION: _attention,
    ops.APPEND: _append,
    ops.CACHED_ATTENTION: _cached_attention,
    ops.SORTED_ROWS: _sorted_rows,
    **dict.fromkeys((ops.ARANGE, ops.CONSTANT, ops.GATHER, ops.SAMPLE), _on_host),
    **dict.fromkeys((ops.TOP_EXPERTS, ops.TOP_WEIGHTS, ops.EXPERT_ENDS, ops.SORTED_PLACES), _on_host),
}
# These give a dense result, in which reduced axes remain.
_ALONG_AXES: Mapping[Op, Callable[..., DeviceArray]] = {
    ops.SUM: lambda on, node, x: on.reduce(x, (-1,)),
    ops.AMAX: lambda on, node, x: on.reduce(x, (-1,), maximum=True),
    ops.ARGMAX: _argmax,
    ops.COMBINE: _combine,
    ops.MEAN: _mean,
    ops.ROW_MEAN: _mean,
    ops.SOFTMAX: _softmax,
    ops.LOG_SOFTMAX: _log_softmax,
    ops.LOGSUMEXP: _logsumexp,
    ops.PROD: lambda on, node, x: on.sent(on.fetched(x).prod(axis=-1, keepdims=True)),
    ops.RMS_NORM: _rms_norm,
    ops.LAYER_NORM: _layer_norm,
}
# These fill a result that starts as zeros, as convolutions do.
_INTO_ZEROS: Mapping[Op, Callable[..., None]] = {
    ops.LINEAR: _linear,
    ops.MATMUL: _matmul,
    ops.SCALED_LINEAR: _scaled_linear,
    ops.GROUPED_LINEAR: _grouped_linear,
    ops.RAGGED_LINEAR: _ragged_linear,
    **{op: _max_pool for op in ops.OPS.values() if isinstance(op, ops.MaxPool)},
    ops.CONCAT: _concat,
    ops.ROPE: _rope,
    **dict.fromkeys((ops.POOL_SUM, ops.POOL_MEAN, ops.POOL_MAX, ops.FIRST, ops.LAST), _pool),
}
