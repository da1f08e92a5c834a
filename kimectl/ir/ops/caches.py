"""Attention over a paged cache, which is [pages, 2, page size, kv heads, head size]: keys, then values.

Token t of sequence s lies at `cache[page_table[s, t // page_size], :, t % page_size]`. `lengths` counts each
sequence's tokens, of which the last are the packed ones that `ends` gives it. One with none is left alone.
"""

from collections.abc import Iterator

import numpy as np

from kimectl.base.dtypes import Array
from kimectl.base.errors import InputError
from kimectl.base.faults import Fault
from kimectl.base.sizes import Size, combine, format_shape, product
from kimectl.ir.node import Node, Standalone
from kimectl.ir.ops.sequences import ATTENTION, attend, spans

# In counts of work, the tokens already cached for each sequence of a decode step. Prompts have none.
TYPICAL_PAST = 1024


def check_cache(cache: Node, k: Node, ends: Node, lengths: Node, table: Node) -> None:
    if len(cache.shape) != 5 or (cache.shape[1], *cache.shape[3:]) != (2, *k.shape[1:]):
        wanted = format_shape(("pages", 2, "page size", *k.shape[1:]))
        raise InputError(f"the cache must be {wanted} to hold {k.description}, but it is {cache.description}")
    if cache.dtype is not k.dtype:
        raise InputError(f"{cache.description} is {cache.dtype}, but q, k and v are {k.dtype}")
    if lengths.shape != ends.shape:
        raise InputError(f"{ends.description} and {lengths.description} must have one shape")
    if table.shape[:-1] != ends.shape:
        wanted = format_shape((*ends.shape, "pages of a sequence"))
        raise InputError(f"the page table must be {wanted}, but it is {table.description}")


def token_places(
    cache: Array, rows: int, ends: Array, lengths: Array, table: Array, earlier: int | None
) -> Iterator[tuple[slice, Array, Array]]:
    """Each sequence's rows, and the pages and slots of those tokens and of at most `earlier` before them."""
    pages, _, page_size = cache.shape[:3]
    for span, length, own in zip(spans(ends, rows), lengths.tolist(), table, strict=True):
        if not (new := span.stop - span.start):
            continue
        if length < new:
            raise InputError(Fault.LENGTH_TOO_SHORT.message(length, new))
        if length > len(own) * page_size:
            raise InputError(Fault.LENGTH_PAST_TABLE.message(length, len(own) * page_size))
        tokens = np.arange(0 if earlier is None else max(0, length - new - earlier), length)
        found = own[tokens // page_size]
        if (outside := found[(found < 0) | (found >= pages)]).size:
            raise InputError(Fault.PAGE_OUTSIDE.message(int(outside[0]), pages))
        yield span, found, tokens % page_size


class CacheOp(Standalone):
    """Its last three arguments are `ends`, `lengths` and the page table."""

    def values(self, node: Node) -> tuple[Node, ...]:
        return node.args[:-3]

    def cache(self, node: Node) -> Node:
        return node.args[self.operands.index("cache")]

    def cache_bytes(self, node: Node) -> Size:
        """How much of the cache it is taken to move."""
        cache = self.cache(node)
        return product((self._tokens(node), 2, *cache.shape[3:], cache.dtype.bytes))

    def _tokens(self, node: Node) -> Size:
        raise NotImplementedError


class _Append(CacheOp):
    """It gives the cache's next version. Its reference writes into the cache that it is given, or raises."""

    def _tokens(self, node: Node) -> Size:
        return node.args[1].shape[0]

    def reference(self, node: Node, *arguments: Array) -> Array:
        cache, k, v, ends, lengths, table = arguments
        for rows, pages, slots in list(token_places(cache, len(k), ends, lengths, table, earlier=0)):
            cache[pages, 0, slots], cache[pages, 1, slots] = k[rows], v[rows]
        return cache


class _CachedAttention(CacheOp):
    """Its options are AttentionOptions. In counts of work, as many sequences as can be share the queries."""

    def _typical(self, node: Node) -> tuple[Size, Size, Size]:
        """The sequences, and the queries and keys of each."""
        q, cache, ends, _, table = node.args
        count = combine("min", q.shape[0], ends.shape[0])
        queries = combine("cdiv", q.shape[0], combine("max", count, 1))
        past = TYPICAL_PAST if node.options.left is None else min(TYPICAL_PAST, node.options.left)
        before = combine("*", past, combine("<=", q.shape[0], ends.shape[0]))
        room = combine("*", table.shape[1], cache.shape[2])
        return count, queries, combine("min", combine("+", queries, before), room)

    def _tokens(self, node: Node) -> Size:
        count, _, keys = self._typical(node)
        return combine("*", count, keys)

    def flops(self, node: Node) -> Size:
        return product((4, *node.shape, node.options.keys_seen(*self._typical(node)[1:])))

    def reference(self, node: Node, *arguments: Array) -> Array:
        q, cache, ends, lengths, table = arguments
        result = np.zeros(q.shape)
        for rows, pages, slots in token_places(cache, len(q), ends, lengths, table, node.options.left):
            extents = q.shape[1], len(q[rows]), len(pages)
            bias, mask = (np.broadcast_to(each, extents) for each in (0, True))
            k, v = cache[pages, 0, slots], cache[pages, 1, slots]
            attend(node, result[rows], q[rows], k, v, bias, mask)
        return result


_PAGING = ("ends", "lengths", "page_table")
APPEND = _Append("append", ("cache", "k", "v", *_PAGING), internal=True)
CACHED_ATTENTION = _CachedAttention("cached_attention", ("q", "cache", *_PAGING), internal=True)
ATTENTIONS = (ATTENTION, CACHED_ATTENTION)
