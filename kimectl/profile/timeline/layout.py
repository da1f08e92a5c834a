"""Where a launch's records go. kernels/kimectl/timeline.cuh describes them."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

from kimectl.base.dtypes import Array
from kimectl.base.sizes import ceil_div
from kimectl.plan.launch import Integer, Launch

RECORD_BYTES, FIXED_ROWS = 16, 2
MOST_RECORDS = 1 << 23  # of a call
MOST_MARKS = 1022  # of a warp
_MOST_COLUMNS = 1 << 16


@dataclass(frozen=True)
class Layout:
    blocks: int
    warps: int  # of a block
    marks: int = 0  # that a warp has room for, beside its start and end
    shift: int = 0  # counting back from the last block, one in 2**shift is recorded

    @property
    def recorded_blocks(self) -> int:
        return ceil_div(self.blocks, 1 << self.shift)

    @property
    def columns(self) -> int:
        return 1 << max(self.recorded_blocks * self.warps - 1, 0).bit_length()

    @property
    def records(self) -> int:
        return self.columns * (FIXED_ROWS + self.marks)

    def within(self, records: int) -> "Layout":
        """With fewer blocks if need be, and only then with fewer marks."""
        layout = replace(self, marks=min(self.marks, MOST_MARKS), shift=0)
        while layout.recorded_blocks > 1 and (layout.records > records or layout.columns > _MOST_COLUMNS):
            layout = replace(layout, shift=layout.shift + 1)
        return replace(layout, marks=max(min(layout.marks, records // layout.columns - FIXED_ROWS), 0))

    def recording(self, launch: Launch, address: int) -> Launch:
        """With the arguments of TIMELINE_PARAMETER."""
        sizes = (Integer(each, "u32") for each in (self.columns, self.records, self.shift))
        return replace(launch, arguments=(*launch.arguments, Integer(address, "u64"), *sizes))

    def table(self, words: Array) -> Array:
        """The launch's memory by row, warp and word."""
        return words.reshape(-1, self.columns, 4)[:, : self.recorded_blocks * self.warps]

    def marks_made(self, table: Array) -> Array:
        """By each warp, whether or not there was room. It is negative for one that recorded no end."""
        made: Array = table[1, :, 0].astype(int) // self.columns - FIXED_ROWS
        return made


def fitted(layouts: Sequence[Layout], records: int = MOST_RECORDS) -> list[Layout]:
    """The largest give way until all fit."""
    each = records
    while True:
        found = [layout.within(each) for layout in layouts]
        if not each or sum(layout.records for layout in found) <= records:
            return found
        each //= 2
