"""A report as one HTML page that needs no script and no other file. Its charts are in SVG's coordinates."""

import math
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import asdict, dataclass, replace
from pathlib import Path

import jinja2

from kimectl.base.files import StrPath, write_file
from kimectl.base.text import figure, printable
from kimectl.bench.export import peer_names, ratios, table, timed_cases
from kimectl.bench.report import Case, Report
from kimectl.measure.method import Ceilings

TEMPLATES = Path(__file__).parent / "templates"
WIDTH = 960
ROW_HEIGHT = 22
COLOURS = 8  # as many as the style sheet has


@dataclass(frozen=True)
class Axis:
    """A logarithmic scale that puts `low` at `start` and `high` at `end`."""

    low: float
    high: float
    start: float
    end: float
    ticks: Sequence[float]

    def at(self, value: float) -> float:
        share = math.log(value / self.low) / math.log(self.high / self.low)
        return round(self.start + share * (self.end - self.start), 1)


@dataclass(frozen=True)
class Point:
    number: int  # of its row in the table
    case: Case
    x: float
    y: float
    label: tuple[float, float] | None  # none where it is too crowded


@dataclass(frozen=True)
class Roofline:
    x: Axis  # FLOPs a byte
    y: Axis  # TFLOP/s
    ridge: float
    points: Sequence[Point]


@dataclass(frozen=True)
class Ratios:
    x: Axis
    rows: Sequence[tuple[int, Case, Mapping[str, float]]]  # each peer's time over ours


def roofline(cases: Mapping[int, Case], ceilings: Ceilings) -> Roofline | None:
    shown = {number: case for number, case in cases.items() if case.flops and case.bytes}
    if not shown:
        return None
    ridge = ceilings.tflops / ceilings.terabytes_per_second
    x = _decades(
        [ridge / 4, ridge * 2, *(case.flops / case.bytes for case in shown.values())], 64, WIDTH - 24
    )
    rates = [
        x.low * ceilings.terabytes_per_second,
        ceilings.tflops,
        *(case.tflops for case in shown.values()),
    ]
    y = _decades(rates, 420, 12)
    places = {number: (x.at(case.flops / case.bytes), y.at(case.tflops)) for number, case in shown.items()}
    taken = list(places.values())
    points = []
    for number, place in places.items():
        if label := _free_spot(place, taken):
            taken.append(label)
        points.append(Point(number, shown[number], *place, label))
    return Roofline(x, y, ridge, points)


def _decades(values: Sequence[float], start: float, end: float) -> Axis:
    low, high = min(values) / 1.5, max(values) * 1.5
    powers = range(math.ceil(math.log10(low)), math.floor(math.log10(high)) + 1)
    ticks = [step * 10.0**power for power in range(powers.start - 1, powers.stop) for step in (1, 2, 5)]
    ticks = ticks if len(powers) < 4 else ticks[::3]
    return Axis(low, high, start, end, [tick for tick in ticks if low <= tick <= high])


def _free_spot(
    point: tuple[float, float], taken: Iterable[tuple[float, float]]
) -> tuple[float, float] | None:
    """A place for a number under `point`, away from the roof, that covers no point and no other number."""
    others = [other for other in taken if other is not point]
    for right, down in ((0, 14), (15, 6), (-15, 12)):
        x, y = point[0] + right, point[1] + down
        if all(abs(x - other[0]) > 14 or abs(y - other[1]) > 11 for other in others):
            return round(x, 1), round(y, 1)
    return None


def ratios_by_size(cases: Mapping[int, Case]) -> Ratios | None:
    rows = [
        (number, case, {peer.side: peer.median / case.timings[0].median for peer in case.timings[1:]})
        for number, case in sorted(cases.items(), key=lambda entry: entry[1].flops)
        if case.ratio and not case.line
    ]
    if not rows:
        return None
    values = [ratio for _, _, peers in rows for ratio in peers.values()]
    low, high = min(0.9, *values) / 1.06, max(1.1, *values) * 1.06
    axis, ticks = Axis(low, high, 400, WIDTH - 60, ()), [1.0]
    for tick in (*(2.0**power for power in range(-20, 21)), 1.5, 3, 0.75, 1.25, 0.9, 1.1, 1.75, 0.6, 0.8):
        if low <= tick <= high and all(abs(axis.at(tick) - axis.at(other)) > 48 for other in ticks):
            ticks.append(tick)
    return Ratios(replace(axis, ticks=ticks), rows)


def render(template: Path, **values: object) -> str:
    environment = jinja2.Environment(
        loader=jinja2.FileSystemLoader(template.parent),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        finalize=lambda value: printable(value) if type(value) is str else value,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    environment.filters["figure"] = figure
    return environment.get_template(template.name).render(**values)


def write_html(report: Report, path: StrPath) -> None:
    cases = dict(enumerate(timed_cases(report), 1))
    plans = list(dict.fromkeys(case.plan for case in cases.values()))
    columns, rows = table(report)
    page = render(
        TEMPLATES / "report.html",
        report=report,
        method=asdict(report.method),
        cases=cases,
        columns=columns,
        rows=rows,
        failures=[case for case in report.cases if case.failure],
        summary=ratios(report.cases),
        summary_apart=ratios(report.cases, apart=True),
        peers=peer_names(report),
        notes=dict.fromkeys(
            (peer.side, peer.note) for case in cases.values() for peer in case.timings if peer.note
        ),
        colours={plan: index for index, plan in enumerate(plans)} if len(plans) <= COLOURS else {},
        roofline=roofline(cases, report.ceilings),
        by_size=ratios_by_size(cases),
        width=WIDTH,
        row_height=ROW_HEIGHT,
    )
    write_file(path, page)
