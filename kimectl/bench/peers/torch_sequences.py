"""Views, lookups, packed poolings and attention in PyTorch. None waits for the device."""

from collections.abc import Callable, Mapping
from functools import partial
from typing import Any

import torch
from torch.nn import functional

from kimectl.base.dtypes import DType
from kimectl.base.sizes import Size, evaluate, resolve
from kimectl.bench.peers.torch_products import torch_dtype
from kimectl.ir import ops
from kimectl.ir.node import Node
from kimectl.spec.model import Spec

# The name under which a call's `Known` is prepared.
KNOWN = "$known"


class Known:
    """What a user has on the host before a call: its sizes, its longest sequence and the constants."""

    def __init__(self, spec: Spec, nodes: list[Node], tensors: Mapping[str, Any]) -> None:
        axes = (zip(each.shape, tensors[each.name].shape, strict=True) for each in spec.inputs)
        self.dims = {axis: extent for pairs in axes for axis, extent in pairs if isinstance(axis, str)}
        self.device = tensors[spec.inputs[0].name].device
        self.tables, self.longest = dict[int, Any](), dict[str, int]()
        for node in nodes:
            if node.op is ops.CONSTANT:
                values = torch.tensor(node.options, dtype=torch.float64, device=self.device)
                self.tables[hash(node.options)] = values.to(torch_dtype(node.dtype))
            elif node.op is ops.ROPE:
                self.tables[hash(node.options)] = torch.tensor(node.options.frequencies, device=self.device)
            elif node.op is ops.ATTENTION:
                for name, each in ops.attention_operands(node).items():
                    if name.endswith("ends") and each.name in tensors:
                        lengths = torch.diff(functional.pad(tensors[each.name], (1, 0)))
                        self.longest[each.name] = max(1, *lengths.tolist())


def sequence_function(node: Node, flash: bool = False) -> Callable[..., Any] | None:
    """It takes a `Known`, and then the node's arguments."""
    shape, axes, options = node.shape, node.axes, node.options
    key = hash(options)
    if node.op is ops.RESHAPE:
        return lambda known, x: x.reshape(resolve(shape, known.dims))
    if node.op is ops.PERMUTE:
        return lambda known, x: x.permute(axes)
    if node.op is ops.SLICE:
        return lambda known, x: x[
            tuple(slice(evaluate(start, known.dims), None, step) for start, step in options)
        ][tuple(slice(extent) for extent in resolve(shape, known.dims))]
    if node.op is ops.CONCAT:
        return partial(_concat, axes[0], shape)
    if node.op is ops.EMBEDDING:
        return lambda known, ids, table: functional.embedding(
            ids if ids.element_size() > 1 else ids.int(), table
        )
    if node.op is ops.EXPAND:
        return lambda known, x: x.expand(resolve(shape, known.dims))
    if node.op is ops.GATHER:
        return lambda known, x, ids: x.gather(axes[0], ids.long().expand(resolve(shape, known.dims)))
    if node.op is ops.FLIP:
        return lambda known, x: x.flip(axes)
    if node.op is ops.PAD:
        return partial(_pad, options)
    if node.op is ops.ARANGE:
        return partial(_arange, shape[0], *(options[0] if options else (0, 1)))
    if node.op is ops.CONSTANT:
        return lambda known: known.tables[key].view(shape)
    if node.op is ops.ROPE:
        return partial(_rope, key, options.pairs, options.scale)
    if isinstance(node.op, ops.Pooling):
        return partial(_pool, node.op.name)
    if node.op is ops.ATTENTION:
        given = ops.attention_operands(node)
        ends = (
            tuple(given.get(name, given["ends"]).name for name in ("ends", "key_ends"))
            if "ends" in given
            else ()
        )
        return partial(_attention, options, ends, flash)
    return None


def has_flash_call(node: Node) -> bool:
    """FlashAttention takes packed sequences as they are."""
    if node.op is not ops.ATTENTION or node.args[0].dtype not in (DType.F16, DType.BF16):
        return False
    return "ends" in node.options.extras and "bias" not in node.options.extras and not node.options.softcap


def _arange(count: Size, start: Size, step: int, known: Known) -> Any:
    first, length = resolve((start, count), known.dims)
    return torch.arange(first, first + length * step, step, dtype=torch.int32, device=known.device)


def _pad(padding: ops.Padding, known: Known, x: Any) -> Any:
    """PyTorch's other modes take only the last axes, and widths up to their sizes."""
    if padding.mode == "constant":
        return functional.pad(
            x, [side for pair in padding.widths[::-1] for side in pair], value=padding.value
        )
    for axis, (before, after) in enumerate(padding.widths):
        if before or after:
            extent = x.shape[axis]
            places = torch.arange(-before, extent + after, device=x.device)
            if padding.mode == "reflect":
                places = extent - 1 - (places % max(2 * extent - 2, 1) - extent + 1).abs()
            x = x.index_select(
                axis, places.clamp(0, extent - 1) if padding.mode == "edge" else places % extent
            )
    return x


def _concat(axis: int, shape: tuple[Any, ...], known: Known, *parts: Any) -> Any:
    whole = resolve(shape, known.dims)
    return torch.cat([part.expand(*whole[:axis], -1, *whole[axis + 1 :]) for part in parts], axis)


def _rope(key: int, pairs: tuple[slice, slice], scale: float, known: Known, x: Any, positions: Any) -> Any:
    angles, (first, second) = positions[..., None, None] * known.tables[key], pairs
    cos, sin = ((each if scale == 1 else each * scale).to(x.dtype) for each in (angles.cos(), angles.sin()))
    a, b = x[..., first], x[..., second]
    turned = (a * cos - b * sin, b * cos + a * sin)
    joined = torch.stack(turned, -1).flatten(-2) if first.step else torch.cat(turned, -1)
    return joined if second.stop == x.shape[-1] else torch.cat([joined, x[..., second.stop :]], -1)


def _pool(name: str, known: Known, x: Any, ends: Any) -> Any:
    bounds = functional.pad(ends.long(), (1, 0))
    if name in ("first", "last"):
        pooled = x[(bounds[:-1] if name == "first" else bounds[1:] - 1).clamp(0, len(x) - 1)]
    else:
        values = x if x.dtype is torch.float64 else x.float()
        pooled = torch.segment_reduce(values, name.removeprefix("pool_"), offsets=bounds, unsafe=True).to(
            x.dtype
        )
    return torch.where(bounds.diff()[:, None] > 0, pooled, 0)


def _attention(
    options: ops.AttentionOptions,
    ends: tuple[str, ...],
    flash: bool,
    known: Known,
    q: Any,
    k: Any,
    v: Any,
    *rest: Any,
) -> Any:
    given = dict(zip(options.extras, rest, strict=True))
    if not ends:
        return _dense_attention(
            options, q, k, v, given.get("bias"), given.get("mask"), k.shape[1] - q.shape[1]
        )
    own, seen = (
        functional.pad(each, (1, 0)) for each in (given["ends"], given.get("key_ends", given["ends"]))
    )
    queries, keys = (known.longest.get(name, len(each)) for name, each in zip(ends, (q, k), strict=True))
    if flash:
        sides = {"window_size_left": options.left, "window_size_right": options.right}
        return torch.ops.aten._flash_attention_forward(
            q, k, v, own, seen, queries, keys, 0.0, False, False, scale=options.scale, **sides
        )[0]

    def padded(x: Any, bounds: Any, length: int) -> Any:
        return x[(bounds[:-1, None] + torch.arange(length, device=x.device)).clamp(max=len(x) - 1)]

    mask = (torch.arange(keys, device=q.device) < seen.diff()[:, None])[:, None, None]
    bias = given["bias"][:, :queries, :keys] if "bias" in given else None
    operands = padded(q, own, queries), padded(k, seen, keys), padded(v, seen, keys)
    result = _dense_attention(options, *operands, bias, mask, (seen.diff() - own.diff())[:, None, None, None])
    rows = torch.arange(len(q), device=q.device)
    sequence = torch.searchsorted(own[1:], rows, right=True).clamp(max=len(result) - 1)
    packed = result[sequence, (rows - own[sequence]).clamp(max=queries - 1)]
    return torch.where((rows < own[-1])[:, None, None], packed, 0)


def _dense_attention(
    options: ops.AttentionOptions, q: Any, k: Any, v: Any, bias: Any, mask: Any, shift: Any
) -> Any:
    q, k, v = (each.transpose(1, 2) for each in (q, k, v))
    is_plain = bias is None and mask is None and not options.softcap and options.left is None
    causal = is_plain and options.right == 0 and shift == 0
    if not causal and options.right is not None:
        distance = (
            torch.arange(k.shape[2], device=q.device)
            - torch.arange(q.shape[2], device=q.device)[:, None]
            - shift
        )
        near = (distance <= options.right) & (
            distance >= (-(2**31) if options.left is None else -options.left)
        )
        mask = near if mask is None else near & mask
    if options.softcap:
        k, v = (each.repeat_interleave(q.shape[1] // k.shape[1], 1) for each in (k, v))
        scores = options.softcap * torch.tanh(q @ k.mT * (options.scale / options.softcap)) + (
            0 if bias is None else bias
        )
        shares = (scores if mask is None else scores.masked_fill(~mask, -torch.inf)).softmax(-1).nan_to_num()
        return (shares.to(v.dtype) @ v).transpose(1, 2)
    if bias is not None:
        mask = (bias if mask is None else torch.where(mask, bias, -torch.inf)).to(q.dtype)
    if mask is not None:
        mask = mask.expand(*q.shape[:3], k.shape[2])
    grouped = q.shape[1] != k.shape[1]
    result = functional.scaled_dot_product_attention(
        q, k, v, mask, is_causal=causal, scale=options.scale, enable_gqa=grouped
    )
    return result.transpose(1, 2)
