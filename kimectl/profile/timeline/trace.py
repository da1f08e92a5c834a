"""Timelines as a trace for Perfetto: a process for each case's launches, and one for each multiprocessor."""

import itertools
from collections.abc import Callable, Iterator, Mapping

import numpy as np

from kimectl.base.files import StrPath
from kimectl.profile.breakdown import Profile, write_events
from kimectl.profile.timeline.model import Timeline

MOST_SLICES = 300_000  # of a file, which then has some 40 MB

Event = dict[str, object]


class _Process:
    """Slices on one track may not overlap, so blocks that run at the same time take lanes of their own."""

    def __init__(self, name: str, numbers: Iterator[int], events: list[Event]) -> None:
        self._id, self._numbers, self._events = next(numbers), numbers, events
        self._tracks: dict[tuple[int, int, str], int] = {}
        self._ends: list[int] = []
        self._describe("process", {}, name, self._id)

    def lane(self, start: int, end: int) -> int:
        """Ask in the order of the starts."""
        lane = next((lane for lane, last in enumerate(self._ends) if last <= start), len(self._ends))
        self._ends[lane : lane + 1] = [end]
        return lane

    def add(
        self, track: tuple[int, int, str], kind: str, name: str, start: int, end: int, **args: object
    ) -> None:
        """`track` is a lane, a place within it, and a name."""
        if track not in self._tracks:
            self._tracks[track] = next(self._numbers)
            self._describe("thread", {"tid": self._tracks[track]}, track[2], 64 * track[0] + track[1])
        # Perfetto drops a slice that starts before its neighbour's end, once both are rounded to ns.
        span = {"ts": start / 1e3, "dur": max(end - start - 1, 0) / 1e3}
        place = {"pid": self._id, "tid": self._tracks[track]}
        self._events.append({"ph": "X", **place, **span, "cat": kind, "name": name, "args": args})

    def _describe(self, what: str, thread: Mapping[str, int], name: str, rank: int) -> None:
        for key, value in (("name", name), ("sort_index", rank)):
            self._events.append(
                {"ph": "M", "pid": self._id, **thread, "name": f"{what}_{key}", "args": {key: value}}
            )


def write_timelines(
    profile: Profile, path: StrPath, warn: Callable[[str], None], most: int = MOST_SLICES
) -> None:
    timelines = [(case.label, case.timeline) for case in profile.cases if case.timeline]
    numbers, events = itertools.count(1), list[Event]()
    for label, timeline in timelines:
        process = _Process(f"{label}: launches", numbers, events)
        for launch in sorted(timeline.launches, key=lambda launch: launch.start_us):
            start, end = round(launch.start_us * 1e3), round(launch.end_us * 1e3)
            lane = process.lane(start, end)
            args = {"call": launch.call, "kernel": launch.kernel, "blocks": launch.blocks}
            process.add((lane, 0, "launches"), "launch", launch.line, start, end, **args)
        places = (part["multiprocessor"] for each in timeline.tracks for part in (each.blocks, each.slices))
        used, counts = np.unique(np.concatenate([np.empty(0, int), *places]), return_counts=True)
        shown = used[np.cumsum(counts) <= most // len(timelines)].tolist()
        if len(shown) < len(used):
            warn(f"{path} has room for {len(shown)} of the {len(used)} multiprocessors of {label}")
        for number in shown:
            _add_blocks(_Process(f"{label}: SM {number}", numbers, events), timeline, number)
    write_events(events, path)


def _add_blocks(process: _Process, timeline: Timeline, multiprocessor: int) -> None:
    blocks = sorted(
        (start, end, index, block)
        for index, tracks in enumerate(timeline.tracks)
        for block, _, start, end in tracks.blocks[tracks.blocks["multiprocessor"] == multiprocessor].tolist()
    )
    lanes = {}
    for start, end, index, block in blocks:
        lane = lanes[index, block] = process.lane(start, end)
        launch = timeline.launches[index]
        process.add((lane, 0, "block"), "block", launch.line, start, end, call=launch.call, block=block)
    for index, tracks in enumerate(timeline.tracks):
        own = tracks.slices[tracks.slices["multiprocessor"] == multiprocessor]
        for block, _, start, end, warp, role, name, waiting in own.tolist():
            track = lanes[index, block], 1 + warp, tracks.warp_label(warp, role)
            process.add(track, "phase", tracks.names[name], start, end, waiting_ns=waiting)
