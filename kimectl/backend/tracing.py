"""From Dynamo's graph to one of ATen ops that writes to no tensor.

AOTAutograd does that, and its wrapper then updates the inputs that the model overwrites, and rebuilds the
outputs that are views. Autocast has become plain casts by then.
"""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import cache, partial
from typing import Any

import torch
from torch._dynamo.backends.common import aot_autograd
from torch.nn.functional import scaled_dot_product_attention

from kimectl.backend.nodes import dense_order, expression, is_random
from kimectl.importers.exported.graphs import decompositions

aten = torch.ops.aten
# Their pieces would stay in PyTorch too, and be slower there than the op is.
_KEPT_WHOLE = ("aten::index_", "aten::col2im", "aten::max_unpool", "aten::isin", "aten::nll_loss")


def trace(module: Any, examples: Sequence[Any], rewrite: Callable[[Any], Any]) -> Any:
    """`rewrite` is given the module of ATen ops, and gives what is to run in its place.

    It is not called if PyTorch finds that the graph needs gradients.
    """

    def compiler(convert: Callable[[Any], Any], traced: Any, _: object) -> Any:
        _respell(traced)
        run = convert(traced).forward

        def boxed(arguments: list[Any]) -> Any:
            return run(*arguments)

        boxed._boxed_call = True  # type: ignore[attr-defined]
        return boxed

    backend = aot_autograd(
        fw_compiler=partial(compiler, lambda traced: traced),
        inference_compiler=partial(compiler, rewrite),
        decompositions=dict(_decompositions()),
    )
    with _attention_kept_whole(module):
        return backend(module, examples)


@cache
def _decompositions() -> dict[Any, Any]:
    """A random op's pieces would draw other numbers from the same seed."""
    table = decompositions().items()
    return {op: rule for op, rule in table if not is_random(op) and not op.name().startswith(_KEPT_WHOLE)}


def _respell(module: Any) -> None:
    for node in module.graph.nodes:
        if node.target is torch.ops.kimectl.attention.default:
            *operands, scale, enable_gqa, _ = node.args
            node.target = aten.scaled_dot_product_attention.default
            node.args, node.kwargs = tuple(operands), {"scale": scale, "enable_gqa": enable_gqa}
        elif node.target in (aten.view.default, aten._unsafe_view.default):
            # A kernel of PyTorch's may give other strides than its trace did, and then a view could fail.
            node.target = aten.reshape.default
    module.recompile()


@contextmanager
def _attention_kept_whole(module: Any) -> Iterator[None]:
    """Tracing would pad the mask and the heads for one of PyTorch's kernels, or spell attention out."""
    changed = {}
    for node in module.graph.nodes:
        result = node.meta.get("example_value")
        if node.target is scaled_dot_product_attention and (order := _result_order(node, result)):
            changed[node] = node.kwargs
            node.target, node.kwargs = _stand_in, {**node.kwargs, "dtype": result.dtype, "order": order}
    module.recompile()
    try:
        yield
    finally:
        for node, keywords in changed.items():
            node.target, node.kwargs = scaled_dot_product_attention, keywords
        module.recompile()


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
