"""The fused ops that ONNX Runtime's optimisers write."""

from kimectl.base.dtypes import DType
from kimectl.importers.onnx.call import MICROSOFT, Call, translates
from kimectl.importers.onnx.ops.attention import by_heads, heads_joined, places
from kimectl.importers.onnx.ops.elementwise import swish
from kimectl.importers.onnx.ops.products import transposed_if
from kimectl.importers.traced import maths, views
from kimectl.importers.traced.graph import Unsupported, Value
from kimectl.importers.traced.known import fixed
from kimectl.importers.traced.maths import elementwise


def _plus(x: Value, other: Value | None) -> Value:
    return x if other is None else x + other


@translates("Gelu", "BiasGelu", "FastGelu", domain=MICROSOFT)
def _gelu(call: Call) -> Value:
    return elementwise("gelu_tanh" if call.op == "FastGelu" else "gelu", _plus(call[0], call.optional(1)))


@translates("QuickGelu", domain=MICROSOFT)
def _quick_gelu(call: Call) -> Value:
    return swish(call[0], call.number("alpha", 1.702))


@translates("FusedMatMul", domain=MICROSOFT)
def _fused_matmul(call: Call) -> Value:
    if call.flag("transBatchA") or call.flag("transBatchB"):
        raise Unsupported("transBatchA and transBatchB are not supported")
    a, b = transposed_if(call[0], call.flag("transA")), transposed_if(call[1], call.flag("transB"))
    return maths.matmul(a, b) * call.number("alpha", 1.0)


@translates("SkipLayerNormalization", "SkipSimplifiedLayerNormalization", domain=MICROSOFT)
def _skip_norm(call: Call) -> list[Value | None]:
    is_centred = call.op == "SkipLayerNormalization"
    beta, bias = (call.optional(3), call.optional(4)) if is_centred else (None, call.optional(3))
    total, eps = _plus(call[0], bias) + call[1], call.number("epsilon", 1e-12)
    return [
        maths.norm("layer_norm" if is_centred else "rms_norm", total, 1, call[2], beta, eps),
        None,
        None,
        total,
    ]


@translates("EmbedLayerNormalization", domain=MICROSOFT)
def _embed_norm(call: Call) -> list[Value]:
    call.ignore("mask_index_type")
    ids = call[0]
    total = maths.take(call[2], ids)
    total += maths.take(call[3], call[8] if call.has(8) else places(call.graph, ids.shape[1]))
    total = total + maths.take(call[4], call[1]) if call.has(1) else total
    lengths = call.graph.full(ids.shape[:1], 0, DType.I32)
    if call.has(7):
        lengths = maths.reduce("sum", maths.cast(elementwise("equal", call[7], 1), DType.I32), [1])
    return [
        maths.norm("layer_norm", total, 1, call[5], call[6], call.number("epsilon", 1e-12)),
        lengths,
        total,
    ]


def _attended(call: Call, parts: list[Value], mask: Value | None, bias: Value | None) -> Value:
    """`parts` are q, k and v, each [batch, length, heads * size]. A hidden key gets a finite penalty."""
    q, k, v = (by_heads(each, call.integer("num_heads")) for each in parts)
    penalty, is_causal = call.number("mask_filter_value", -10000.0), call.flag("unidirectional")
    if is_causal and q.shape[2] != k.shape[2]:
        raise Unsupported("unidirectional needs as many queries as keys")
    if mask is not None:
        if mask.shape == q.shape[:1]:
            mask = elementwise("less", places(call.graph, k.shape[2]), views.unsqueeze(mask, 1))
        if mask.rank not in (2, 3):
            raise Unsupported("its mask must be lengths, [batch, keys] or [batch, queries, keys]")
        seen = views.unsqueeze(elementwise("greater", mask, 0), *((1, 2) if mask.rank == 2 else (1,)))
        bias = _plus(maths.where(seen, 0.0, penalty, q.dtype), bias)
    return heads_joined(maths.attention(q, k, v, bias, call.number("scale", 0.0) or None, is_causal))


@translates("Attention", domain=MICROSOFT)
def _attention(call: Call) -> Value:
    if call.flag("do_rotary") or call.flag("past_present_share_buffer"):
        raise Unsupported("do_rotary and past_present_share_buffer are not supported")
    qkv = _plus(maths.matmul(call[0], call[1]), call.optional(2))
    (width,) = fixed(qkv.shape[-1:], "its width")
    parts = views.split(qkv, -1, call.integers("qkv_hidden_sizes", [width // 3] * 3))
    return _attended(call, parts, call.optional(3), call.optional(5))


@translates("MultiHeadAttention", domain=MICROSOFT)
def _multi_head_attention(call: Call) -> Value:
    parts = [call[0], call[1], call[2]]
    if any(each.rank != 3 for each in parts):
        raise Unsupported("q, k and v must each be [batch, length, width]")
    if call.has(3):
        biases = views.split(call[3], 0, [each.shape[-1] for each in parts])
        parts = [each + bias for each, bias in zip(parts, biases, strict=True)]
    return _attended(call, parts, call.optional(4), call.optional(5))
