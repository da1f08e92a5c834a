"""Decoding, tracing and drawing a timeline, from records that are written here as a GPU would write them."""

import itertools
import json
import re
from collections import defaultdict
from dataclasses import replace
from html import escape
from xml.etree import ElementTree

import numpy as np
import pytest

from kimectl.bench.report import Environment
from kimectl.cli.tables import print_profile
from kimectl.measure.method import Ceilings
from kimectl.profile.breakdown import CaseProfile, Profile, write_profile
from kimectl.profile.page import write_html
from kimectl.profile.timeline import picture
from kimectl.profile.timeline.layout import MOST_MARKS, Layout, fitted
from kimectl.profile.timeline.marking import Kind, Marker
from kimectl.profile.timeline.model import LOST, PREVIOUS_LAUNCH, Timeline
from kimectl.profile.timeline.recorder import losses
from kimectl.profile.timeline.records import Written, decode
from kimectl.profile.timeline.trace import write_timelines

ROLE, PHASE, SPAN, RESUME = Kind
HOSTILE = '</svg><script>"&\x1b[2J'
# Both clocks wrap round during the first launch.
NANOSECONDS, CYCLES = 2**32 - 2048, 2**32 - 3000


def written(layout, warp, call=1, line="y", tick=32, gigahertz=1.75):
    """`warp(block, number)` gives its start, its marks and its end, or None if it never ends.

    A mark is a kind, a name, a time and the waiting so far, and the end is the last two, all in nanoseconds.
    """
    words, numbers = np.zeros((layout.records, 4), np.int64), {}
    for block, number in itertools.product(range(layout.blocks), range(layout.warps)):
        later, multiprocessor = layout.blocks - 1 - block, block % 132
        if later % (1 << layout.shift):
            continue

        def clocks(time, skew=multiprocessor * 1000):
            return CYCLES + skew + round(time * gigahertz), NANOSECONDS + time // tick * tick

        column, (start, marks, end) = (later >> layout.shift) * layout.warps + number, warp(block, number)
        words[column], place = (1, *clocks(start), multiprocessor), 2 * layout.columns + column
        for kind, name, time, waited in marks:
            key = numbers.setdefault(Marker(kind, name), 2**31 - 1 - len(numbers))
            words[place : place + 1] = key, clocks(time)[0], 0, round(waited * gigahertz)
            place += layout.columns
        if end:
            words[layout.columns + column] = place, *clocks(end[0]), round(end[1] * gigahertz)
    markers = {key: marker for marker, key in numbers.items()}
    return Written(call, line, "kernel", layout, markers, words.astype(np.uint32).ravel())


def product(start, ready, role="consumer", phase="main loop"):
    """Eight consumers, a producer and an idle warp. It works for 5.5 µs once it is ready."""

    def warp(block, number):
        begin = start + block % 7 * 20
        wait = [(SPAN, PREVIOUS_LAUNCH, begin + 300, 50), (RESUME, PREVIOUS_LAUNCH, ready, 50)]
        if number == 9:
            return begin, [], (begin + 300, 50)
        if number == 8:
            marks = [(ROLE, "producer", begin + 290, 50), *wait, (PHASE, phase, ready, 50)]
            return begin, marks, (ready + 3500, 2050)
        marks = [(ROLE, role, begin + 290, 50), *wait, (PHASE, "first fill", ready + 10, 50)]
        marks += [(PHASE, phase, ready + 710, 740)]
        marks += [(SPAN, "epilogue", ready + 4710, 1740), (RESUME, "epilogue", ready + 5500, 1740)]
        return begin, marks, (ready + 5500, 1740)

    return warp


def chain(count=2, layout=Layout(132, 10, 8), line="layer.{}.y", **names):  # noqa: B008
    """Two calls, in which each launch starts 1.5 µs before the one ahead of it ends."""
    return [
        written(
            layout, product(6000 * at, 6000 * at + 2000, **names), 1 + at // count, line.format(at % count)
        )
        for at in range(2 * count)
    ]


def timeline_of(launches):
    resolution, found = decode(launches)
    times, tracks = zip(*found, strict=True)
    return Timeline(False, 10.0, 10.5, resolution, times, tuple(losses(times, len(launches))), tracks)


def profile_of(timeline):
    case = CaseProfile("made up", {"tokens": 1}, timeline=timeline)
    return Profile(Environment("Synthetic GPU", "sm_90", 132, {}, "2026-01-01"), Ceilings(500, 2), (case,))


def phases(launch):
    return {(each.role, each.phase): each for each in launch.phases}


def test_launches_keep_their_true_times_and_so_their_overlap():
    timeline = timeline_of(chain())
    assert timeline.resolution_ns == 32 and not timeline.notes
    for at, launch in enumerate(timeline.launches):
        times = launch.start_us, launch.ready_us, launch.end_us
        assert times == pytest.approx((6 * at, 6 * at + 2, 6 * at + 7.5), abs=0.04)
        assert (launch.call, launch.recorded_blocks, launch.dropped_records) == (1 + at // 2, 132, 0)


@pytest.mark.parametrize("tick, error", [(32, 0.005), (1024, 0.08)])
def test_phases_are_finer_than_the_shared_clock(tick, error):
    launches = [
        written(Layout(132, 10, 8), product(at, at + 2000), tick=tick) for at in range(0, 40000, 6100)
    ]
    found = phases(timeline_of(launches).launches[1])
    wanted = {
        ("", "set-up"): (132, 0.3, 0.05),
        ("consumer", "set-up"): (1056, 0.31, 0.05),
        ("consumer", PREVIOUS_LAUNCH): (1056, 1.64, 0),
        ("consumer", "first fill"): (1056, 0.7, 0.69),
        ("consumer", "main loop"): (1056, 4, 1),
        ("consumer", "epilogue"): (1056, 0.79, 0),
        ("producer", "set-up"): (132, 0.3, 0.05),
        ("producer", PREVIOUS_LAUNCH): (132, 1.64, 0),
        ("producer", "main loop"): (132, 3.5, 2),
    }
    assert found.keys() == wanted.keys()
    assert [phase for role, phase in found if role == "consumer"][2:] == [
        "first fill",
        "main loop",
        "epilogue",
    ]
    for key, each in found.items():
        assert (each.warps, each.median_us, each.waiting_us) == pytest.approx(
            wanted[key], rel=error, abs=0.005
        )


def test_a_long_block_follows_its_own_frequency():
    def steady(start):
        return lambda *_: (start, [(PHASE, "second half", start + 100_000, 0)], (start + 200_000, 0))

    launches = [written(Layout(3, 1, 1), steady(at), gigahertz=rate) for at, rate in ((0, 2), (200_032, 1.4))]
    for launch in timeline_of(launches).launches:
        assert phases(launch)["", "second half"].median_us == pytest.approx(100, abs=0.05)


def test_a_kernel_with_no_marks_has_its_blocks():
    (launch,) = timeline_of([written(Layout(5, 3), lambda _, warp: (0, [], (320 * warp + 320, 0)))]).launches
    assert (launch.ready_us, launch.end_us, [*phases(launch)]) == (
        None,
        pytest.approx(0.96),
        [("", "running")],
    )


def test_what_is_lost_is_said():
    short = written(Layout(300, 10, marks=4, shift=2), product(0, 2000))
    unended = written(Layout(2, 2), lambda block, _: (0, [], (64, 0) if block else None), line="z")
    silent = written(Layout(2, 2), lambda *_: (0, [], None), line="w")
    timeline = timeline_of([short, unended, silent])
    assert timeline.notes == (
        "line 'y' records 75 of its 300 blocks",
        f"line 'y' dropped {75 * 8 * 3} records in a launch",
        "line 'z' records 1 of its 2 blocks",
        "line 'z' dropped 2 records in a launch",
        "1 launches recorded no warp's start and end",
    )
    assert sorted(timeline.tracks[0].blocks["block"]) == list(range(3, 300, 4))
    found = phases(timeline.launches[0])
    assert found["consumer", LOST].median_us == pytest.approx(5.49, abs=0.04)
    assert ("producer", LOST) not in found and ("consumer", "first fill") not in found


@pytest.mark.parametrize("budget", [1 << 12, 1 << 18, 1 << 23])
def test_memory_is_bounded_and_the_largest_launches_give_way(budget):
    wanted = [Layout(4, 2, 3), Layout(2**31 - 1, 32, 2), Layout(132, 12, 10**6), Layout(10**5, 8, 40)]
    small, *large = found = fitted(wanted, budget)
    assert sum(each.records for each in found) <= budget and small == wanted[0]
    for each in large:
        assert 0 < each.recorded_blocks * each.warps <= each.columns and 0 < each.marks <= MOST_MARKS


def test_the_trace_shows_overlap_on_tracks_whose_slices_never_cross(tmp_path):
    write_timelines(profile_of(timeline_of(chain())), tmp_path / "t.json", pytest.fail)
    events = json.loads((tmp_path / "t.json").read_text())["traceEvents"]
    names = {(e["pid"], e.get("tid")): e["args"]["name"] for e in events if e["name"].endswith("_name")}
    tracks = defaultdict(list)
    for event in (each for each in events if each["ph"] == "X"):
        tracks[event["pid"], event["tid"]].append(event)
    for slices in tracks.values():
        assert all(a["ts"] + a["dur"] <= b["ts"] for a, b in itertools.pairwise(slices))
    first, second, *_ = (each for each in events if each.get("cat") == "launch")
    assert first["ts"] + first["dur"] - second["ts"] == pytest.approx(1.5, abs=0.07)
    own = [names[track] for track in tracks if names[track[0], None] == "made up tokens=1: SM 131"]
    assert sorted(own) == sorted(2 * ["block", "consumer, warp 0", "consumer, warp 4", "producer, warp 8"])


def test_a_large_trace_keeps_every_launch_and_fewer_multiprocessors(tmp_path):
    warnings = []
    write_timelines(profile_of(timeline_of(chain())), tmp_path / "t.json", warnings.append, most=1000)
    kinds = [each.get("cat") for each in json.loads((tmp_path / "t.json").read_text())["traceEvents"]]
    assert kinds.count("launch") == 4 and 900 < kinds.count("block") + kinds.count("phase") <= 1000
    assert re.search(r"has room for 1\d of the 132 multiprocessors of made up", *warnings)


def test_names_stay_text_everywhere(tmp_path, capsys):
    profile = profile_of(timeline_of(chain(1, line=HOSTILE, role=HOSTILE, phase=HOSTILE)))
    print_profile(profile)
    shown = capsys.readouterr().out
    assert "\x1b" not in shown and "10.50 µs with markers and 10.00 without (+5.0%), back to back" in shown
    write_profile(profile, tmp_path / "p.json")
    timeline = json.loads((tmp_path / "p.json").read_text())["cases"][0]["timeline"]
    assert "tracks" not in timeline and HOSTILE in {
        each["role"] for each in timeline["launches"][0]["phases"]
    }
    write_timelines(profile, tmp_path / "t.json", pytest.fail)
    assert HOSTILE in {each["name"] for each in json.loads((tmp_path / "t.json").read_text())["traceEvents"]}
    write_html(profile, tmp_path / "p.html")
    page = (tmp_path / "p.html").read_text()
    assert "<script" not in page and "\x1b" not in page and escape("</svg><script>") in page
    charts = re.findall(r'<svg class="chart.*?</svg>', page, re.DOTALL)
    assert [ElementTree.fromstring(chart).get("role") for chart in charts] == ["img", "img"]


def strokes(chart, style):
    return [tuple(map(int, each)) for each in re.findall(r"M(\d+) (\d+)h(\d+)", chart.paths[style])]


def test_the_picture_puts_each_phase_at_its_time():
    chart = picture.last_blocks(timeline_of(chain(1)))
    assert [label for _, label in chart.labels] == 2 * [
        "consumer, warp 0",
        "consumer, warp 4",
        "producer, warp 8",
    ]
    left, _, width = strokes(chart, chart.legend["epilogue"])[0]
    assert (left, left + width) == pytest.approx((chart.axis.at(6710), chart.axis.at(7500)), abs=3)


def test_the_picture_of_a_long_timeline_is_bounded():
    timeline = timeline_of(chain(2, Layout(132, 10, 8)))
    launches = [replace(each, call=1 + at // 300) for at, each in enumerate(timeline.launches * 150)]
    long = replace(timeline, launches=tuple(launches), tracks=timeline.tracks * 150)
    assert [each.call for _, each in picture.last_blocks(long).launches] == [2] * picture.MOST_LAUNCHES
    chart = picture.multiprocessors(long)
    drawn = [stroke for style in chart.paths for stroke in strokes(chart, style)]
    assert sum(width for *_, width in drawn) <= 132 * picture.PIXELS
    assert all(
        picture.LEFT <= left < left + width <= picture.LEFT + picture.PIXELS for left, _, width in drawn
    )
