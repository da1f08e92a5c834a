"""Attention and rotary embeddings. Both are written out, and the passes join them again for the kernels."""

import math

from kimectl.base.dtypes import DType
from kimectl.base.sizes import Size
from kimectl.importers.onnx.call import Call, translates
from kimectl.importers.onnx.ops.shapes import offset_within
from kimectl.importers.traced import maths, views
from kimectl.importers.traced.dims import minus
from kimectl.importers.traced.graph import Operand, Traced, Unsupported, Value
from kimectl.importers.traced.known import fixed
from kimectl.importers.traced.maths import elementwise


def by_heads(x: Value, heads: int) -> Value:
    """[batch, length, heads * size] as [batch, heads, length, size]."""
    return views.transpose(views.reshape(x, [*x.shape[:2], heads, -1]), 1, 2)


def heads_joined(x: Value) -> Value:
    return views.flatten(views.transpose(x, 1, 2), 2)


def places(graph: Traced, count: Size) -> Value:
    return maths.arange(graph, 0, count, 1, DType.I32)


def _lengthened(mask: Value, keys: Size) -> Value:
    """Keys past the mask's end are hidden."""
    if mask.rank and mask.shape[-1] not in (1, keys):
        hidden = False if mask.dtype is DType.BOOL else -math.inf
        rest = mask.graph.full([*mask.shape[:-1], minus(keys, mask.shape[-1])], hidden, mask.dtype)
        return views.concat([mask, rest], -1)
    return mask


def _visible(call: Call, queries: Size, keys: Size, past: Size) -> Value | None:
    """By causality, the window and the lengths."""
    left, right = call.integer("left_window_size", -1), call.integer("right_window_size", -1)
    right = 0 if call.flag("is_causal") else right
    key, conditions = places(call.graph, keys), []
    offset: Operand = past
    if (lengths := call.optional(6)) is not None:
        lengths = views.reshape(lengths, [-1, 1, 1, 1])
        offset, conditions = lengths - queries, [elementwise("less", key, lengths)]
    query = views.unsqueeze(places(call.graph, queries), 1) + offset
    conditions += [elementwise("greater_equal", key, query - offset_within(left))] if left >= 0 else []
    conditions += [elementwise("less_equal", key, query + offset_within(right))] if right >= 0 else []
    while conditions[1:]:
        conditions.append(conditions.pop() & conditions.pop())
    return conditions[0] if conditions else None


@translates("Attention")
def _attention(call: Call) -> list[Value]:
    call.ignore("softmax_precision", "q_num_heads", "kv_num_heads")
    q, k, v = call[0], call[1], call[2]
    if is_flat := q.rank == 3:
        q = by_heads(q, call.integer("q_num_heads"))
        k, v = (by_heads(each, call.integer("kv_num_heads")) for each in (k, v))
    past: Size = 0
    if call.has(4):
        past, k, v = call[4].shape[2], views.concat([call[4], k], 2), views.concat([call[5], v], 2)
    mask = _lengthened(call[3], k.shape[2]) if call.has(3) else None
    if mask is not None and mask.dtype is not DType.BOOL:
        mask = maths.cast(mask, q.dtype)
    if (visible := _visible(call, q.shape[2], k.shape[2], past)) is not None:
        is_bias = mask is not None and mask.dtype is not DType.BOOL
        mask = (
            visible if mask is None else maths.where(visible, mask, -math.inf) if is_bias else mask & visible
        )
    scale = call.number("scale") if call.states("scale") else fixed(q.shape[-1:], "a head's size")[0] ** -0.5
    softcap, stage = max(call.number("softcap", 0.0), 0.0), call.integer("qk_matmul_output_mode", 0)
    y = maths.cast(maths.attention(q, k, v, mask, scale, softcap=softcap), q.dtype)
    results = [heads_joined(y) if is_flat else y, k, v]
    return [*results, _scores(q, k, mask, scale, softcap)[stage]] if call.wants(3) else results


def _scores(q: Value, k: Value, mask: Value | None, scale: float, softcap: float) -> list[Value]:
    """As they are after the product, the cap, the mask and the softmax."""
    heads, shared = fixed([q.shape[1], k.shape[1]], "the number of heads")
    plain = maths.matmul(q, views.transpose(views.repeat_each(k, 1, heads // shared))) * scale
    masked = capped = elementwise("tanh", plain / softcap) * softcap if softcap else plain
    if mask is not None:
        masked = maths.where(mask, capped, -math.inf) if mask.dtype is DType.BOOL else capped + mask
    return [plain, capped, masked, maths.safe_softmax(masked, -1)]


@translates("RotaryEmbedding")
def _rotary_embedding(call: Call) -> Value:
    call.ignore("num_heads")
    given, cos, sin = call[0], call[1], call[2]
    x = by_heads(given, call.integer("num_heads")) if given.rank == 3 else given
    (whole,) = fixed(x.shape[-1:], "a head's size")
    size = call.integer("rotary_embedding_dim", 0) or whole
    if size % 2 or not 0 < size <= whole:
        raise Unsupported(f"it cannot turn {size} of a head's {whole} columns")
    if call.has(3):
        cos, sin = (maths.take(each, call[3]) for each in (cos, sin))
    cos, sin = (views.unsqueeze(views.narrow(each, -1, 0, size // 2), 1) for each in (cos, sin))
    step = 2 if call.flag("interleaved") else 1
    first, second = (
        views.narrow(x, -1, start, size // 2, step) for start in (0, 1 if step == 2 else size // 2)
    )
    pair = [first * cos - second * sin, first * sin + second * cos]
    turned = views.flatten(views.stack(pair, -1), -2) if step == 2 else views.concat(pair, -1)
    y = views.concat([turned, views.narrow(x, -1, size, whole - size)], -1)
    return heads_joined(y) if given.rank == 3 else y
