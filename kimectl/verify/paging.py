"""A sample step over a paged cache: its `ends`, its lengths and its page tables, which must agree."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Literal

import numpy as np

from kimectl.base.dtypes import Array
from kimectl.base.sizes import Size, combine, evaluate, fixed, resolve
from kimectl.ir import ops
from kimectl.ir.node import Node
from kimectl.ir.ops.caches import TYPICAL_PAST
from kimectl.spec.model import Spec

Part = Literal["ends", "lengths", "page_table"]
PARTS: tuple[Part, ...] = ("ends", "lengths", "page_table")

_SPREAD = 64  # of the tokens that sequences have already, so that they end in any slot of a page
_SPARE_PAGES = 2  # which a step must leave alone
MOST_STATE_BYTES = 5 << 30


@dataclass(frozen=True)
class Paging:
    """With no more tokens than sequences it is a decode step, and otherwise a prefill."""

    tokens: Size
    sequences: Size
    width: Size  # of the table
    pages: Size
    page_size: int

    @staticmethod
    def of(node: Node) -> "Paging":
        given = ops.attention_operands(node)
        pages, _, page_size, *_ = given["cache"].shape
        sequences, width = given["page_table"].shape
        return Paging(given["k"].shape[0], sequences, width, pages, fixed(page_size))

    def beside(self, other: "Paging") -> "Paging":
        """A step that suits both caches."""
        width, pages = combine("min", self.width, other.width), combine("min", self.pages, other.pages)
        return Paging(
            self.tokens,
            self.sequences,
            self.width if self.width == other.width else width,
            self.pages if self.pages == other.pages else pages,
            min(self.page_size, other.page_size),
        )

    def wanted(self, dims: Mapping[str, int]) -> tuple[Array, Array]:
        """Each sequence's new tokens and its earlier ones, where the cache has room."""
        tokens, sequences, width = resolve((self.tokens, self.sequences, self.width), dims)
        random, room = np.random.default_rng(0), width * self.page_size
        # A prefill's first prompt is new, and the others go on from a short one.
        past = random.integers(_SPREAD, size=sequences) * (np.arange(sequences) > 0)
        if tokens <= sequences:
            new, past = (np.arange(sequences) < tokens).astype(np.int64), TYPICAL_PAST - 1 - past
        else:
            shares = random.uniform(0.5, 1.5, sequences).cumsum()
            new = 1 + np.diff(np.rint((tokens - sequences) * shares / shares[-1:]), prepend=0).astype(
                np.int64
            )
        new = new.clip(max=room)
        while (long := new + past > room).any():
            past = np.where(long, past * 3 // 4, past)
        return new, past * (new > 0)

    def used_pages(self, new: Array, past: Array) -> Array:
        return np.asarray(-(-(new + past) // self.page_size))

    def array(self, part: Part, shape: tuple[int, ...], dims: Mapping[str, int], seed: int) -> Array:
        """The step is cut down to the cache. `seed` only shuffles the pages."""
        (new, past), pages = self.wanted(dims), evaluate(self.pages, dims)
        new[pages:] = past[pages:] = 0
        while (used := self.used_pages(new, past)).sum() > pages:
            new, past = (new, past * 3 // 4) if past.any() else (new - (new + 2) // 4, past)
        if part != "page_table":
            return np.asarray(new.cumsum() if part == "ends" else new + past)
        table = np.full(shape, -1)
        taken = np.arange(shape[1]) < used[:, None]
        table[taken] = np.random.default_rng(seed).choice(pages, used.sum(), replace=False)
        return table


def sample_state_dims(spec: Spec, dims: Mapping[str, int]) -> dict[str, int]:
    """Sizes at which the caches hold a sample step, but for a bound on their bytes."""
    wanted = dict.fromkeys(spec.state_dims, 1)
    for paging in {Paging.of(line.value) for line in spec.lines if line.value.op is ops.APPEND}:
        if isinstance(paging.pages, str):
            used = int(paging.used_pages(*paging.wanted(dims)).sum())
            wanted[paging.pages] = max(wanted[paging.pages], used + _SPARE_PAGES)
    excess = max(sum(tensor.bytes(wanted) for tensor in spec.state) / MOST_STATE_BYTES, 1)
    return {name: max(int(size / excess), 1) for name, size in wanted.items()}
