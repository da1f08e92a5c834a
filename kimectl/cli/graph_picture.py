"""A graph as an SVG picture.

Launches stand in one column in the order that they run, so a deep model grows only in height. A value that
passes a launch by takes a lane on the left, and a fold stands on the right of the first launch that needs it.
"""

import itertools
import textwrap
from collections import defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

from kimectl.bench.page import render
from kimectl.cli.graph_text import Row, headline, launch_rows, remarks
from kimectl.passes.explain import ExplainedLaunch, Explanation

_TEMPLATE = Path(__file__).with_name("templates") / "graph.svg.jinja"
# In pixels, for a monospace font of 12.
_LETTER, _ROW, _PADDING, _GAP, _FOLD_GAP, _LANE, _MARGIN = 7.3, 16, 10, 32, 6, 14, 20
_LAUNCH_LETTERS, _FOLD_LETTERS = 84, 76


@dataclass(frozen=True)
class Box:
    kind: str
    rows: Sequence[Row]
    width: int
    x: int = 0
    y: int = 0

    @property
    def height(self) -> int:
        return len(self.rows) * _ROW + _PADDING

    @property
    def bottom(self) -> int:
        return self.y + self.height


@dataclass(frozen=True)
class Arrow:
    path: str
    value: str
    style: str
    label_at: tuple[int, int] | None = None


def _box(kind: str, rows: Iterable[Row], letters: int) -> Box:
    wrapped = [
        (style, piece)
        for style, text in rows
        for piece in textwrap.wrap(text, letters, subsequent_indent="    ", break_on_hyphens=False)
    ]
    return Box(kind, wrapped, round(letters * _LETTER) + 2 * _PADDING)


def _writes(launch: ExplainedLaunch) -> list[str]:
    return [value.name for value in launch.stores]


def _folds_by_launch(graph: Explanation) -> dict[int, list[Box]]:
    """Each beside the first launch that reads it, or that reads a fold made from it."""
    first: dict[str, int] = {}
    for index, launch in enumerate(graph.launches):
        for name in launch.reads:
            first.setdefault(name, index)
    boxes: defaultdict[int, list[Box]] = defaultdict(list)
    for number, fold in reversed(list(enumerate(graph.folds, 1))):
        index = min(first.get(name, 0) for name in _writes(fold) or [""])
        first |= {name: min(index, first.get(name, index)) for name in fold.reads}
        rows = (row for row in launch_rows(fold) if row[0] != "reason")  # the heading gives it
        boxes[index].insert(
            0, _box("fold", [("heading", f"fold {number}, at load and refit"), *rows], _FOLD_LETTERS)
        )
    return boxes


def _lanes(spans: Sequence[tuple[int, int]]) -> list[int]:
    """A lane for each span of boxes, the shortest nearest, so that few arrows cross."""
    taken: defaultdict[int, set[int]] = defaultdict(set)
    lanes = [0] * len(spans)
    for index in sorted(range(len(spans)), key=lambda index: spans[index][1] - spans[index][0]):
        gaps = range(*spans[index])
        lanes[index] = next(lane for lane in itertools.count() if taken[lane].isdisjoint(gaps))
        taken[lanes[index]].update(gaps)
    return lanes


def draw(name: str, graph: Explanation) -> str:
    column = [
        _box("input", [("heading", f"input {key}: {kind}")], _LAUNCH_LETTERS)
        for key, kind in graph.inputs.items()
    ]
    writer = {key: index for index, key in enumerate(graph.inputs)}
    # By the box that they come from: what the next box reads, and what each later one does.
    near: defaultdict[int, list[str]] = defaultdict(list)
    far: defaultdict[int, dict[int, list[str]]] = defaultdict(dict)
    for number, launch in enumerate(graph.launches, 1):
        here = len(column)
        for read in (each for each in launch.reads if each in writer):
            source = writer[read]
            (near[source] if source + 1 == here else far[source].setdefault(here, [])).append(read)
        writer |= dict.fromkeys(_writes(launch), here)
        kind = "launch" if set(graph.outputs).isdisjoint(_writes(launch)) else "output"
        column.append(
            _box(
                kind, [("heading", f"launch {number}: {launch.line}"), *launch_rows(launch)], _LAUNCH_LETTERS
            )
        )
    lanes = _lanes([(source, max(readers)) for source, readers in far.items()])
    left = _MARGIN + _LANE * (max(lanes, default=-2) + 2)

    title = [("title", headline(name, graph)), *(("reason", text) for text in remarks(graph))]
    boxes, arrows = [replace(_box("caption", title, _LAUNCH_LETTERS), x=left, y=_MARGIN)], []
    folds, y = _folds_by_launch(graph), boxes[0].bottom + _PADDING
    for index, box in enumerate(column):
        column[index] = box = replace(box, x=left, y=y)
        edge = left + box.width
        for fold in folds.get(index - len(graph.inputs), ()):
            boxes.append(replace(fold, x=edge + _GAP, y=y))
            arrows.append(
                Arrow(f"M{edge + _GAP} {y + _ROW}H{edge + _GAP - 8}V{box.y + _ROW}H{edge}", "", "folded")
            )
            y = boxes[-1].bottom + _FOLD_GAP
        y = max(y, box.bottom + (_FOLD_GAP if index + 1 < len(graph.inputs) else _GAP))

    for source, names in near.items():
        x, end = left + 3 * _PADDING, column[source + 1].y
        label = textwrap.shorten(", ".join(names), _LAUNCH_LETTERS - 6, placeholder=" ...")
        arrows.append(Arrow(f"M{x} {column[source].bottom}V{end}", label, "near", (x + _PADDING, end - 12)))
    for (source, readers), lane in zip(far.items(), lanes, strict=True):
        x, start = left - _LANE * (lane + 2) + 4, column[source].bottom - _PADDING
        for reader, names in readers.items():
            end = column[reader].y + _PADDING + 6 * (lane % 3)
            arrows.append(Arrow(f"M{left} {start}H{x}V{end}H{left}", ", ".join(names), f"lane{lane % 4}"))
    boxes += column
    return render(
        _TEMPLATE,
        title=headline(name, graph),
        boxes=boxes,
        arrows=arrows,
        width=max(box.x + box.width for box in boxes) + _MARGIN,
        height=max(box.bottom for box in boxes) + _MARGIN,
        padding=_PADDING,
        row=_ROW,
    )
