"""A timeline's two charts, in SVG's coordinates. They are drawn pixel by pixel, which bounds their size."""

import itertools
import math
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass

import numpy as np

from kimectl.base.dtypes import Array
from kimectl.bench.page import COLOURS, WIDTH
from kimectl.plan.layers import any_round
from kimectl.profile.timeline.model import LOST, PREVIOUS_LAUNCH, SET_UP, LaunchTime, Timeline, Tracks

LEFT, PIXELS = 190, WIDTH - 210
MOST_LAUNCHES, _MOST_WARPS = 16, 6
_PITCH, _ROW = 2, 15  # of a multiprocessor's row, and of a warp's
_EMPTY = -1
_PLAIN = {PREVIOUS_LAUNCH: "idle", SET_UP: "quiet", LOST: "behind"}


@dataclass(frozen=True)
class TimeAxis:
    start: float  # in nanoseconds
    end: float

    def at(self, nanoseconds: float) -> float:
        return round(LEFT + (nanoseconds - self.start) / max(self.end - self.start, 1) * PIXELS, 1)

    @property
    def ticks(self) -> list[int]:
        least = max((self.end - self.start) / 10, 1)
        power: int = 10 ** int(math.log10(least))
        step = next(step * power for step in (1, 2, 5, 10) if step * power >= least)
        return list(range(math.ceil(self.start / step) * step, int(self.end) + 1, step))

    def pixels(self, spans: Array) -> Iterator[slice]:
        """Those that each span covers, and at least one."""
        scale = PIXELS / max(self.end - self.start, 1)
        firsts, lasts = (np.rint((spans[edge] - self.start) * scale).astype(int) for edge in ("start", "end"))
        firsts = np.clip(firsts, 0, PIXELS - 1)
        return map(slice, firsts.tolist(), np.maximum(lasts, firsts + 1).tolist())


@dataclass(frozen=True)
class Chart:
    axis: TimeAxis
    height: int
    thickness: int
    paths: Mapping[str, str]  # by style
    legend: Mapping[str, str]  # each name's style
    labels: Sequence[tuple[int, str]]  # with their heights
    launches: Sequence[tuple[int, LaunchTime]] = ()


def _paths(rows: Mapping[int, Array], styles: Sequence[str]) -> dict[str, str]:
    """A stroke for each run of pixels that have one style."""
    strokes: dict[str, list[str]] = defaultdict(list)
    for y, row in rows.items():
        starts = np.flatnonzero(np.diff(row, prepend=_EMPTY - 1)).tolist()
        for start, end in zip(starts, [*starts[1:], PIXELS], strict=True):
            if row[start] != _EMPTY:
                strokes[styles[row[start]]].append(f"M{LEFT + start} {y}h{end - start}")
    return {style: "".join(parts) for style, parts in strokes.items()}


def _colours(names: Sequence[str]) -> dict[str, str]:
    shades = [f"colour-{colour}{shade}" for shade in ("", " dark") for colour in range(COLOURS)]
    return dict(zip(dict.fromkeys(names), itertools.cycle(shades)))


def multiprocessors(timeline: Timeline) -> Chart:
    """Each multiprocessor's blocks. Where several are there at once, one that works hides one that waits."""
    axis = TimeAxis(0, max(launch.end_us for launch in timeline.launches) * 1e3)
    legend = _colours([any_round(launch.line) for launch in timeline.launches])
    styles = list(dict.fromkeys(legend.values()))
    count = 1 + max(int(tracks.blocks["multiprocessor"].max()) for tracks in timeline.tracks)
    image = np.full((count, PIXELS), _EMPTY)
    for launch, tracks in zip(timeline.launches, timeline.tracks, strict=True):
        own = np.full_like(image, False, bool)
        for row, pixels in zip(
            tracks.blocks["multiprocessor"].tolist(), axis.pixels(tracks.blocks), strict=True
        ):
            own[row, pixels] = True
        style, waits = styles.index(legend[any_round(launch.line)]), np.zeros(PIXELS, bool)
        if launch.ready_us is not None:
            waits[: int(axis.at(launch.ready_us * 1e3)) - LEFT] = True
        image[own & waits & (image == _EMPTY)] = style + len(styles)
        image[own & ~waits] = style
    rows = {_PITCH * number + _PITCH // 2: row for number, row in enumerate(image)}
    paths = _paths(rows, [*styles, *(f"{style} early" for style in styles)])
    labels = [(_PITCH * number + 5, f"SM {number}") for number in range(0, count, 16)]
    return Chart(axis, max(_PITCH * count, _ROW), _PITCH, paths, legend, labels)


def last_blocks(timeline: Timeline) -> Chart:
    """Each launch, over the roles of its block that ends last. Of many, the last call's middle ones."""
    pairs = list(zip(timeline.launches, timeline.tracks, strict=True))
    last_call = [index for index, (launch, _) in enumerate(pairs) if launch.call == pairs[-1][0].call]
    first = min(last_call[len(last_call) // 2] - MOST_LAUNCHES // 2, len(pairs) - MOST_LAUNCHES)
    pairs = pairs[max(first, 0) :][:MOST_LAUNCHES]
    axis = TimeAxis(
        min(each.start_us for each, _ in pairs) * 1e3, max(each.end_us for each, _ in pairs) * 1e3
    )
    names: dict[str, int] = {}
    rows, labels, launches, y = {}, [], [], 0
    for launch, tracks in pairs:
        launches.append((y := y + _ROW, launch))
        for label, slices in _roles(tracks):
            rows[y := y + _ROW] = row = np.full(PIXELS, _EMPTY)
            labels.append((y, label))
            for name in slices["name"].tolist():
                names.setdefault(tracks.names[name], len(names))
            longest_last = slices[np.argsort(slices["end"] - slices["start"])]
            for name, pixels in zip(longest_last["name"].tolist(), axis.pixels(longest_last), strict=True):
                row[pixels] = names[tracks.names[name]]
        y += _ROW // 3
    colours = _colours([name for name in names if name not in _PLAIN]) | _PLAIN
    legend = {name: colours[name] for name in names}
    return Chart(axis, y + _ROW // 2, _ROW - 4, _paths(rows, list(legend.values())), legend, labels, launches)


def _roles(tracks: Tracks) -> Iterator[tuple[str, Array]]:
    slices = tracks.slices[tracks.slices["block"] == tracks.blocks["block"][tracks.blocks["end"].argmax()]]
    for warp in np.unique(slices["warp"])[:_MOST_WARPS].tolist():
        own = slices[slices["warp"] == warp]
        yield tracks.warp_label(warp, own["role"][0]), own
