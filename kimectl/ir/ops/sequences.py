"""Ops across the rows of a sequence: attention, and the poolings of packed sequences.

Packed sequences lie end to end, and `ends[s]` is one past the last row of sequence s.
"""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from kimectl.base.dtypes import Array, DType
from kimectl.base.errors import InputError
from kimectl.base.faults import Fault
from kimectl.base.sizes import Shape, Size, combine, fixed, format_shape, product
from kimectl.ir.node import Node, Op, Standalone

LARGEST_HEAD = 256
# How many scores the reference holds at a time.
_BLOCK_SCORES = 1 << 22
_TYPICAL_LENGTH = 128


def spans(ends: Array, rows: int) -> list[slice]:
    """The rows of each sequence."""
    stops = ends.astype(np.int64).tolist()
    found = [slice(start, stop) for start, stop in zip((0, *stops), stops, strict=False)]
    for span in found:
        if not span.start <= span.stop <= rows:
            raise InputError(Fault.BAD_END.message(span.stop, rows))
    return found


def typical_sequences(tokens: Size, places: Size) -> Size:
    """How many of `ends`' places are taken to be filled, in samples and in counts of work."""
    return combine("min", places, combine("max", combine("//", tokens, _TYPICAL_LENGTH), 2))


def _check_ends(ends: Node) -> None:
    if len(ends.shape) != 1:
        raise InputError(
            f"ends must have one axis, with an entry for each sequence, but it is {ends.description}"
        )


@dataclass(frozen=True, eq=False, repr=False)
class Pooling(Op):
    """From [tokens, columns] to [sequences, columns]. An empty sequence gives zeros."""

    formula: Callable[[Array], Array] = np.asarray

    def shape(self, x: Node, ends: Node) -> Shape:
        _check_ends(ends)
        return (ends.shape[0], x.shape[1])

    def values(self, node: Node) -> tuple[Node, ...]:
        return node.args[:1]

    def reference(self, node: Node, *arguments: Array) -> Array:
        x, ends = arguments
        result = np.zeros((len(ends), x.shape[1]))
        for row, span in zip(result, spans(ends, len(x)), strict=True):
            if span.start < span.stop:
                row[:] = self.formula(x[span].astype(np.float64))
        return result


@dataclass(frozen=True)
class AttentionOptions:
    """A query at key position p sees the keys from p - left to p + right. None is no bound."""

    scale: float
    left: int | None = None
    right: int | None = None
    softcap: float | None = None
    extras: tuple[str, ...] = ()  # the arguments after q, k and v: of ends, key_ends, bias and mask

    def keys_seen(self, queries: Size, keys: Size) -> Size:
        """By an average query, in counts of work. A causal mask is taken to hide half of a square."""
        if self.right == 0:
            keys = combine("-", keys, combine("//", combine("min", queries, keys), 2))
        if self.left is not None and self.right is not None:
            keys = combine("min", keys, self.left + self.right + 1)
        return keys

    def hidden(self, queries: range, shift: int, keys: int) -> Array:
        """[queries, keys], where query 0 stands at key position `shift`."""
        distance = np.arange(keys) - (np.arange(queries.start, queries.stop)[:, None] + shift)
        low, high = -np.inf if self.left is None else -self.left, np.inf if self.right is None else self.right
        return np.asarray((distance < low) | (distance > high))


def attention_operands(node: Node) -> dict[str, Node]:
    """By name, also of an op on a cache."""
    extras = node.options.extras if node.options else ()
    return dict(zip((*node.op.operands, *extras), node.args, strict=True))


class _Attention(Standalone):
    def shape(self, given: dict[str, Node]) -> Shape:
        q, k, v, packed = given["q"], given["k"], given["v"], "ends" in given
        for name in "qkv":
            shape = given[name].shape
            if len(shape) != 4 - packed or not all(isinstance(extent, int) for extent in shape[-2:]):
                form = "[tokens, heads, size]" if packed else "[batch, length, heads, size]"
                advice = "; packed sequences need ends=" if len(shape) == 3 and not packed else ""
                raise InputError(
                    f"{name} must be {form}, with fixed heads and size, "
                    f"but it is {given[name].description}{advice}"
                )
        if k.shape != v.shape:
            raise InputError(f"k and v must have one shape, but they are {k.description} and {v.description}")
        if q.shape[-1] != k.shape[-1] or q.shape[:-3] != k.shape[:-3]:
            raise InputError(f"{q.description} and {k.description} differ in their batch or their head size")
        if fixed(q.shape[-2]) % fixed(k.shape[-2]):
            raise InputError(f"the {k.shape[-2]} heads of k and v must divide the {q.shape[-2]} of q")
        if fixed(q.shape[-1]) > LARGEST_HEAD:
            raise InputError(f"the head size {q.shape[-1]} is past the limit of {LARGEST_HEAD}")
        (_check_packed if packed else _check_dense)(given)
        return q.shape

    def values(self, node: Node) -> tuple[Node, ...]:
        return tuple(each for name, each in attention_operands(node).items() if not name.endswith("ends"))

    def flops(self, node: Node) -> Size:
        """Packed sequences are taken to be typical and equal."""
        given, options = attention_operands(node), node.options
        queries, keys = given["q"].shape[-3], given["k"].shape[-3]
        if ends := given.get("ends"):
            count = combine("max", typical_sequences(queries, ends.shape[0]), 1)
            queries, keys = (combine("cdiv", each, count) for each in (queries, keys))
        return product((4, *node.shape, options.keys_seen(queries, keys)))

    def reference(self, node: Node, *arguments: Array) -> Array:
        given = dict(zip(attention_operands(node), arguments, strict=True))
        q, k, v = arguments[:3]
        result = np.zeros(q.shape)
        if "ends" not in given:
            scores = (len(q), q.shape[2], q.shape[1], k.shape[1])
            bias, mask = (
                np.broadcast_to(given.get(name, each), scores) for name, each in (("bias", 0), ("mask", True))
            )
            for parts in zip(result, q, k, v, bias, mask, strict=True):
                attend(node, *parts)
            return result
        for rows, keys in zip(
            spans(given["ends"], len(q)), spans(given.get("key_ends", given["ends"]), len(k)), strict=True
        ):
            extents = _, queries, count = q.shape[1], len(q[rows]), len(k[keys])
            bias = np.zeros(())
            if "bias" in given:
                check_biased_length(max(queries, count), given["bias"].shape[-1])
                bias = given["bias"][:, :queries, :count]
            bias, mask = (np.broadcast_to(each, extents) for each in (bias, True))
            attend(node, result[rows], q[rows], k[keys], v[keys], bias, mask)
        return result


def check_biased_length(length: int, most: int) -> None:
    if length > most:
        raise InputError(Fault.SEQUENCE_TOO_LONG.message(length, most))


def _check_dense(given: dict[str, Node]) -> None:
    if "key_ends" in given:
        raise InputError("key_ends needs ends")
    (batch, queries, heads, _), keys = given["q"].shape, given["k"].shape[1]
    scores = (batch, heads, queries, keys)
    for name in ("bias", "mask"):
        shape = given[name].shape if name in given else ()
        if len(shape) > 4 or any(
            own not in (1, whole) for own, whole in zip(shape[::-1], scores[::-1], strict=False)
        ):
            advice = (
                "; for each sequence's keys, write mask[:, None, None, :]" if shape == (batch, keys) else ""
            )
            raise InputError(
                f"the {name} must broadcast to the scores, {format_shape(scores)}, but it is "
                f"{given[name].description}{advice}"
            )


def _check_packed(given: dict[str, Node]) -> None:
    q, k, ends = given["q"], given["k"], given["ends"]
    _check_ends(ends)
    if "mask" in given:
        raise InputError("packed sequences take no mask; leave the hidden tokens out")
    if "key_ends" not in given and q.shape[0] != k.shape[0]:
        raise InputError(
            f"{q.description} and {k.description} differ in their rows, so the keys need key_ends="
        )
    if given.get("key_ends", ends).shape != ends.shape:
        raise InputError(f"{ends.description} and {given['key_ends'].description} must have one shape")
    if bias := given.get("bias"):
        square = len(bias.shape) == 3 and bias.shape[1] == bias.shape[2] and isinstance(bias.shape[1], int)
        if not square or bias.shape[0] not in (1, q.shape[1]):
            raise InputError(
                f"the bias of packed sequences must be [{q.shape[1]} or 1, longest, longest], all fixed, "
                f"but it is {bias.description}"
            )


def attend(node: Node, result: Array, q: Array, k: Array, v: Array, bias: Array, mask: Array) -> None:
    """One sequence. `bias` and `mask` are [heads, queries, keys]."""
    options: AttentionOptions = node.options
    heads, queries, keys = mask.shape
    q, k, v = (each.astype(np.float64).swapaxes(0, 1).repeat(heads // each.shape[1], 0) for each in (q, k, v))
    step = max(1, _BLOCK_SCORES // max(1, heads * keys))
    for start in range(0, queries, step):
        rows = slice(start, start + step)
        scores = options.scale * (q[:, rows] @ k.swapaxes(1, 2))
        if options.softcap:
            scores = options.softcap * np.tanh(scores / options.softcap)
        seen = mask[:, rows] & ~options.hidden(range(queries)[rows], keys - queries, keys)
        scores = np.where(seen, _biased(scores, bias[:, rows].astype(np.float64), swallowing(node)), -np.inf)
        peak = scores.max(axis=-1, keepdims=True, initial=-np.inf)
        powers = np.exp(scores - np.where(peak == -np.inf, 0, peak))
        sums = powers.sum(axis=-1, keepdims=True)
        used = np.where(np.expand_dims(seen.any(axis=1), -1), v, 0)
        result[rows] = (powers @ used / np.where(sums == 0, 1, sums)).swapaxes(0, 1)


def swallowing(node: Node) -> float:
    """From this magnitude of a bias up, the references round its sum with a score to f32, as the kernels do.

    A bias such as -1e9 swallows the score there, which decides a row whose keys all have it.
    """
    return np.inf if node.args[0].dtype is DType.F64 else 2.0**15


def _biased(scores: Array, bias: Array, least: float) -> Array:
    total, is_large = scores + bias, np.abs(bias) >= least
    return np.where(is_large, total.astype(np.float32), total) if is_large.any() else total


ATTENTION = _Attention("attention", ("q", "k", "v"))
_PACKED = ("x", "ends")
POOL_SUM = Pooling("pool_sum", _PACKED, lambda x: x.sum(axis=0), internal=True, integral=True)
POOL_MEAN = Pooling("pool_mean", _PACKED, lambda x: x.mean(axis=0), internal=True)
POOL_MAX = Pooling("pool_max", _PACKED, lambda x: x.max(axis=0), internal=True, integral=True)
FIRST = Pooling("first", _PACKED, lambda x: x[0], integral=True)
LAST = Pooling("last", _PACKED, lambda x: x[-1], integral=True)
