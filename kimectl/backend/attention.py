"""Attention, traced as one op that is the same on every device.

Left alone, a trace pads the mask and the heads for one of PyTorch's kernels, or spells attention out. And for
inference, torch.nn's transformer layers become single ops that hide their products.
"""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import torch
from torch.nn import functional

from kimectl.backend.nodes import Node, dense_order, expression

_HEADS_INSIDE = (0, 2, 1, 3)
_LAYER_ARGUMENTS = 20
_PADDING = 1  # the `mask_type` of a mask of [batch, keys]


@contextmanager
def plain_attention(module: Any) -> Iterator[None]:
    """Around the tracing of one of Dynamo's graphs, which is as it was afterwards."""
    before = {node: (node.target, node.kwargs) for node in module.graph.nodes}
    for node in before:
        result = node.meta.get("example_value")
        if node.target is functional.scaled_dot_product_attention and (order := _result_order(node, result)):
            node.target, node.kwargs = _stand_in, {**node.kwargs, "dtype": result.dtype, "order": order}
        elif node.target is torch._transformer_encoder_layer_fwd and len(node.args) == _LAYER_ARGUMENTS:
            node.target = _encoder_layer
        elif node.target is torch._native_multi_head_attention and len(set(node.args[:3])) == 1:
            node.target = _self_attention
    module.recompile()
    try:
        yield
    finally:
        for node, (target, keywords) in before.items():
            node.target, node.kwargs = target, keywords
        module.recompile()


def restore_attention(node: Node) -> None:
    """Of a node of the traced graph. The stand-in becomes ATen's op."""
    if node.target is torch.ops.kimectl.attention.default:
        *operands, scale, enable_gqa, _ = node.args
        node.target = torch.ops.aten.scaled_dot_product_attention.default
        node.args, node.kwargs = tuple(operands), {"scale": scale, "enable_gqa": enable_gqa}


def _self_attention(
    query: Any,
    key: Any,
    value: Any,
    embed_dim: int,
    num_head: int,
    qkv_weight: Any,
    qkv_bias: Any,
    proj_weight: Any,
    proj_bias: Any,
    mask: Any = None,
    need_weights: bool = True,
    average_attn_weights: bool = True,
    mask_type: int | None = None,
) -> tuple[Any, Any]:
    """`query`, `key` and `value` are one tensor."""
    heads = functional.linear(query, qkv_weight, qkv_bias).unflatten(-1, (3, num_head, -1))
    q, k, v = (each.transpose(1, 2) for each in heads.unbind(2))
    allowed = weights = None
    if mask is not None:  # any value but 0 hides a key, even in a mask of floats
        allowed = (mask[:, None, None] if mask_type == _PADDING else mask) == 0
    if need_weights:
        scores = q @ k.transpose(2, 3) / int(q.shape[-1]) ** 0.5
        weights = (scores if allowed is None else scores.masked_fill(~allowed, -torch.inf)).softmax(-1)
        mixed, weights = weights @ v, weights.mean(1) if average_attn_weights else weights
    else:
        mixed = _stand_in(q, k, v, allowed, dtype=q.dtype, order=_HEADS_INSIDE)
    return functional.linear(mixed.transpose(1, 2).flatten(2), proj_weight, proj_bias), weights


def _encoder_layer(x: Any, width: int, heads: int, *others: Any) -> Any:
    """The arguments are those that `nn.TransformerEncoderLayer` passes, all by position."""
    projections, (use_gelu, norm_first, eps) = others[:4], others[4:7]
    norms, up, down, (mask, mask_type) = (
        (others[7:9], others[9:11]),
        others[11:13],
        others[13:15],
        others[15:],
    )

    def attend(x: Any) -> Any:
        return _self_attention(x, x, x, width, heads, *projections, mask, False, False, mask_type)[0]  # type: ignore[call-arg]

    def feed_forward(x: Any) -> Any:
        return functional.linear(
            (functional.gelu if use_gelu else functional.relu)(functional.linear(x, *up)), *down
        )

    for block, norm in zip((attend, feed_forward), norms, strict=True):
        if norm_first:
            x = x + block(functional.layer_norm(x, [width], *norm, eps))
        else:
            x = functional.layer_norm(x + block(x), [width], *norm, eps)
    return x.contiguous()


def _result_order(node: Any, result: Any) -> tuple[int, ...] | None:
    """None where the operands' batches are broadcast, which the stand-in does not do."""
    query = (node.args[0] if node.args else node.kwargs["query"]).meta["example_value"]
    rows = [list(map(expression, each.shape[:-1])) for each in (query, result)]
    return dense_order(result) if rows[0] == rows[1] else None


def _stand_in(
    query: Any,
    key: Any,
    value: Any,
    attn_mask: Any = None,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    *,
    scale: float | None = None,
    enable_gqa: bool = False,
    dtype: Any,
    order: Sequence[int],
) -> Any:
    """`dtype` and `order` are those of PyTorch's result. The operands' dtype differs only under autocast."""
    if (
        attn_mask is not None
        and attn_mask.is_floating_point()
        and torch.is_autocast_enabled(query.device.type)
    ):
        attn_mask = attn_mask.to(dtype)
    operands = query.to(dtype), key.to(dtype), value.to(dtype), attn_mask
    scale = None if scale is None else float(scale)
    return torch.ops.kimectl.attention.default(
        *operands, float(dropout_p), bool(is_causal), scale, bool(enable_gqa), list(order)
    )


def _attention_result(query: Any, key: Any, value: Any, *others: Any) -> Any:
    return torch.empty_permuted(
        (*query.shape[:-1], value.shape[-1]), others[-1], dtype=query.dtype, device=query.device
    )


# It exists only during a trace, so it needs no kernel.
torch.library.define(
    "kimectl::attention",
    "(Tensor query, Tensor key, Tensor value, Tensor? attn_mask, float dropout_p, bool is_causal, "
    "float? scale, bool enable_gqa, int[] order) -> Tensor",
)
torch.library.register_fake("kimectl::attention", _attention_result)
