"""A judgement as a table, JSON, JUnit XML and Markdown."""

import json
import re
from dataclasses import asdict
from xml.etree import ElementTree

from kimectl.base.text import Table, figure, filled_columns, markdown_lines, printable
from kimectl.gate.verdicts import Check, Judgement, Verdict

FORMAT = 1
# Other signs than a sentence's, emphasis, a link or an emoji, and the start of a list or of indented code.
MARKUP = re.compile(r"[^\w =+%.,:;'()→-]|\b_|_\b|www\.|:\S|^[-+\d]+[.)]? |^ ", re.IGNORECASE)


def headline(judgement: Judgement) -> str:
    counts = ", ".join(f"{count} {verdict}" for verdict, count in judgement.counts.items())
    margin = "" if judgement.margin is None else f"; margin {judgement.margin * 100:g}%"
    return f"{judgement.verdict.upper()} ({counts}{margin})"


def table(judgement: Judgement) -> Table:
    """A row for each check, the worst first."""
    order = list(Verdict)
    rows = [_cells(check) for check in sorted(judgement.checks, key=lambda check: order.index(check.verdict))]
    return filled_columns(rows)


def _cells(check: Check) -> dict[str, str]:
    found = check.estimate
    return {
        "case": check.label,
        "check": check.kind,
        "verdict": check.verdict,
        ">against µs": figure(found.rival_us) if found else "",
        ">new µs": figure(found.new_us) if found else "",
        ">slowdown": f"{found.ratio - 1:+.1%}" if found else "",
        ">interval": f"{found.low - 1:+.1%} to {found.high - 1:+.1%}" if found else "",
        ">processes": str(found.processes) if found else "",
        "detail": check.reason,
    }


def as_json(judgement: Judgement) -> str:
    head = {"format": FORMAT, "verdict": judgement.verdict, "counts": judgement.counts}
    return json.dumps(head | asdict(judgement), indent=1) + "\n"


def as_junit(judgement: Judgement) -> str:
    """Undecided is an error and not a skip, which dashboards would show as green."""
    root = ElementTree.Element("testsuites")
    suite = ElementTree.SubElement(root, "testsuite", name="kimectl gate", tests=str(len(judgement.checks)))
    for check in judgement.checks:
        names = {"classname": printable(check.plan), "name": printable(f"{check.label}: {check.kind}")}
        test = ElementTree.SubElement(suite, "testcase", names)
        if check.verdict.exit_status:
            tag = "error" if check.verdict is Verdict.UNDECIDED else "failure"
            ElementTree.SubElement(test, tag, type=check.verdict.value, message=printable(check.reason))
        lines = [f"{column.lstrip('>')}: {printable(text)}" for column, text in _cells(check).items() if text]
        ElementTree.SubElement(test, "system-out").text = "\n".join(lines)
    for tag in ("failure", "error"):
        suite.set(f"{tag}s", str(len(suite.findall(f"testcase/{tag}"))))
    ElementTree.SubElement(suite, "system-out").text = "\n".join(map(printable, judgement.notes))
    ElementTree.indent(root)
    return f'<?xml version="1.0" encoding="utf-8"?>\n{ElementTree.tostring(root, encoding="unicode")}\n'


def as_markdown(judgement: Judgement) -> str:
    columns, rows = table(judgement)
    cells = [[_literal(text).replace("|", r"\|") for text in row] for row in rows]
    grid = "\n".join(markdown_lines(columns, cells))
    notes = [_literal(printable(note)) for note in judgement.notes]
    return "\n\n".join([f"### kimectl gate: {headline(judgement)}", grid, *notes]) + "\n"


def _literal(text: str) -> str:
    """`text`, in a code span unless it is plainly words: backslashes stop neither mentions nor autolinks."""
    if not MARKUP.search(text):
        return text
    fence = "`" * (1 + max(map(len, re.findall("`+", text)), default=0))
    return f"{fence} {text} {fence}"
