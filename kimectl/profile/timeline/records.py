"""From the records that warps wrote to slices of time. Nothing here needs a GPU.

The multiprocessors share a clock of nanoseconds, but it ticks coarsely. So it only places each block, and the
times within a block come from its multiprocessor's count of cycles. Both counters have 32 bits, and wrap.
"""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass

import numpy as np

from kimectl.base.dtypes import Array
from kimectl.profile.timeline.layout import FIXED_ROWS, Layout
from kimectl.profile.timeline.marking import Kind, Marker
from kimectl.profile.timeline.model import (
    BLOCK,
    LOST,
    PREVIOUS_LAUNCH,
    RUNNING,
    SET_UP,
    SLICE,
    LaunchTime,
    PhaseTime,
    Tracks,
)

_NUMBER, _CYCLES, _NANOSECONDS, _LAST = range(4)  # a record's words
_COARSEST_TICK = 1024
_USUAL_CYCLE = 0.6  # in nanoseconds, for a timeline that is shorter than a tick
_WARPGROUP = 4


@dataclass(frozen=True)
class Written:
    """A launch, and its memory after it ran."""

    call: int
    line: str
    kernel: str
    layout: Layout
    markers: Mapping[int, Marker]
    words: Array


def _since(counts: Array, origin: Array) -> Array:
    difference: Array = (counts - origin).astype(np.int32).astype(np.int64)
    return difference


class _Warps:
    """Those of a launch that recorded both their start and their end, in the order of their blocks."""

    def __init__(self, written: Written) -> None:
        layout, table = written.layout, written.layout.table(written.words)
        made = layout.marks_made(table)
        started, ended = table[0, :, _NUMBER] != 0, made >= 0
        columns = np.flatnonzero(started & ended)
        self.written, self.unended = written, int((started & ~ended).sum())
        self.table, self.made, self.numbers = table[:, columns], made[columns], columns % layout.warps
        later, self.firsts, self.owners = np.unique(
            columns // layout.warps, return_index=True, return_inverse=True
        )
        self.blocks = layout.blocks - 1 - (later << layout.shift)
        self.cycles = _since(self.table[..., _CYCLES], self.table[0, self.firsts, _CYCLES][self.owners])

    def extents(self, counts: Array) -> tuple[Array, Array]:
        """Each block's first start and last end."""
        return np.minimum.reduceat(counts[0], self.firsts), np.maximum.reduceat(counts[1], self.firsts)


def decode(launches: Sequence[Written]) -> tuple[int, list[tuple[LaunchTime, Tracks]]]:
    """The shared clock's resolution in nanoseconds, and each launch that recorded anything."""
    found = [warps for warps in map(_Warps, launches) if len(warps.blocks)]
    if not found:
        return _COARSEST_TICK, []
    origin = found[0].table[0, :1, _NANOSECONDS]
    readings = [_since(warps.table[:FIXED_ROWS, :, _NANOSECONDS], origin) for warps in found]
    tick = int(np.diff(np.unique(np.concatenate(readings, axis=1))).min(initial=_COARSEST_TICK))
    times = [warps.extents(each) for warps, each in zip(found, readings, strict=True)]
    cycles = [warps.extents(warps.cycles) for warps in found]
    nanoseconds, counted = (sum((end - start).sum() for start, end in each) for each in (times, cycles))
    usual = nanoseconds / counted if nanoseconds and counted else _USUAL_CYCLE

    scales = []
    for (start, end), (first, last) in zip(times, cycles, strict=True):
        # The frequency varies, so a block departs from the usual one as far as its own readings demand.
        length = np.maximum(last - first, 1)
        cycle = np.clip(usual, (end - start - tick) / length, (end - start + tick) / length)
        scales.append(((start + end - cycle * (first + last)) / 2, cycle))
    zero = min(
        (offset + cycle * first).min() for (offset, cycle), (first, _) in zip(scales, cycles, strict=True)
    )
    return tick, [
        _launch(warps, offset - zero, cycle) for warps, (offset, cycle) in zip(found, scales, strict=True)
    ]


def _launch(warps: _Warps, offsets: Array, cycle: Array) -> tuple[LaunchTime, Tracks]:
    """A block's time is its offset, plus its cycles at `cycle` nanoseconds each."""
    written = warps.written
    blocks = np.empty(len(warps.blocks), BLOCK)
    blocks["block"], blocks["multiprocessor"] = warps.blocks, warps.table[0, warps.firsts, _LAST]
    blocks["start"], blocks["end"] = (np.rint(offsets + cycle * each) for each in warps.extents(warps.cycles))
    names, owners, slices = _slices(warps)
    block = warps.owners[owners]
    for edge in ("start", "end"):
        slices[edge] = np.rint(offsets[block] + cycle[block] * slices[edge])
    slices["waiting"] = np.clip(np.rint(cycle[block] * slices["waiting"]), 0, slices["end"] - slices["start"])
    slices["block"], slices["multiprocessor"] = warps.blocks[block], blocks["multiprocessor"][block]
    start, waits = int(blocks["start"].min()), slices["end"][slices["name"] == names.index(PREVIOUS_LAUNCH)]
    launch = LaunchTime(
        call=written.call,
        line=written.line,
        kernel=written.kernel,
        start_us=start / 1e3,
        ready_us=int(waits.min()) / 1e3 if len(waits) else None,
        end_us=int(blocks["end"].max()) / 1e3,
        blocks=written.layout.blocks,
        recorded_blocks=len(blocks),
        dropped_records=int(np.maximum(warps.made - written.layout.marks, 0).sum()) + warps.unended,
        phases=tuple(_phases(names, owners, slices, start)),
    )
    return launch, Tracks(names, blocks, slices[_is_shown(block, slices)])


def _slices(warps: _Warps) -> tuple[tuple[str, ...], Array, Array]:
    """The names, and each slice's warp, and the slices of one warp after another, in cycles."""
    markers, room = warps.written.markers, warps.written.layout.marks
    own = (marker.name for marker in markers.values())
    names = tuple(dict.fromkeys(("", SET_UP, RUNNING, PREVIOUS_LAUNCH, LOST, *own)))
    marks, rows = warps.table[FIXED_ROWS:], np.arange(room + 1)[:, None]
    kinds, named = np.full((2, room, len(warps.made)), -1)
    for number, marker in markers.items():
        found = (marks[..., _NUMBER] == number) & (rows[:-1] < warps.made)
        kinds[found], named[found] = marker.kind, names.index(marker.name)
    roles = _latest(named, kinds == Kind.ROLE, 0)[-1]

    # What is no edge between slices moves to the warp's end.
    is_edge, (start, end), total = kinds > Kind.ROLE, warps.cycles[:FIXED_ROWS], warps.table[1, :, _LAST]
    order = np.argsort(np.where(is_edge, warps.cycles[FIXED_ROWS:], end + 1), axis=0, kind="stable")
    cycles, waited = (
        np.where(is_edge, warps.cycles[FIXED_ROWS:], end),
        np.where(is_edge, marks[..., _LAST], total),
    )
    kinds, named, cycles, waited = (
        np.take_along_axis(each, order, 0) for each in (kinds, named, cycles, waited)
    )
    has_phases = any(marker.kind == Kind.PHASE for marker in markers.values())
    phases = _latest(named, kinds == Kind.PHASE, names.index(SET_UP if has_phases else RUNNING))
    phases[1:] = np.where(kinds == Kind.SPAN, named, phases[1:])
    edges = is_edge.sum(axis=0)
    phases[(rows == edges) & (warps.made > room)] = names.index(LOST)

    cycles, waited = np.vstack([start, cycles, end]), np.vstack([np.zeros_like(total), waited, total])
    owners, places = np.nonzero((rows <= edges).T)
    slices = np.empty(len(owners), SLICE)
    slices["warp"], slices["role"], slices["name"] = (
        warps.numbers[owners],
        roles[owners],
        phases[places, owners],
    )
    slices["start"], slices["end"] = cycles[places, owners], cycles[places + 1, owners]
    slices["waiting"] = _since(waited[places + 1, owners], waited[places, owners])
    return names, owners, slices


def _latest(values: Array, counts: Array, first: int) -> Array:
    """Down each column, before its first row and after each, the latest of the values that count."""
    values = np.vstack([np.full(values.shape[1], first), values])
    rows = np.vstack([np.zeros_like(values[0]), np.where(counts, np.arange(1, len(values))[:, None], 0)])
    return np.take_along_axis(values, np.maximum.accumulate(rows), 0)


def _is_shown(blocks: Array, slices: Array) -> Array:
    """A role is shown by its first warp in each warpgroup, and a block with no roles by its first warp."""
    has_role = slices["role"] > 0
    groups = (slices["role"] * (blocks.max() + 1) + blocks) * 8 + np.where(
        has_role, slices["warp"] // _WARPGROUP, 0
    )
    _, firsts, owners = np.unique(groups, return_index=True, return_inverse=True)
    shown: Array = (slices["warp"] == slices["warp"][firsts][owners]) & (
        has_role | ~np.isin(blocks, blocks[has_role])
    )
    return shown


def _phases(names: Sequence[str], owners: Array, slices: Array, start: int) -> Iterator[PhaseTime]:
    """Role by role, in the order in which they begin."""
    for role in np.unique(slices["role"]):
        in_role, phases = slices["role"] == role, []
        for name in np.unique(slices["name"][in_role]):
            chosen = in_role & (slices["name"] == name)
            own, firsts = slices[chosen], np.unique(owners[chosen], return_index=True)[1]
            lasts, waits = (
                np.add.reduceat(each, firsts) for each in (own["end"] - own["start"], own["waiting"])
            )
            figures = np.median(own["start"][firsts]) - start, np.median(lasts), lasts.max(), np.median(waits)
            phases.append(
                PhaseTime(names[role], names[name], len(firsts), *(float(each) / 1e3 for each in figures))
            )
        yield from sorted(phases, key=lambda phase: phase.begins_us)
