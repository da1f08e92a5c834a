"""The waivers file: a YAML list of changes that were reviewed and accepted.

A waiver names one change by a hash of both its sides, so it cannot let a later one through.
"""

import hashlib
import json
import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

from kimectl.base.errors import InputError
from kimectl.base.files import read_file
from kimectl.gate.verdicts import Check, Judgement, Verdict
from kimectl.spec.document import parse_yaml
from kimectl.spec.entry import Entry, read_entries

KEYS = ("plan", "change", "reason")
_LARGEST_FILE = 256 << 10
_DIGITS = 12
_WAIVABLE = (Verdict.CHANGED, Verdict.REGRESSION, Verdict.VANISHED, Verdict.INCOMPARABLE, Verdict.UNDECIDED)
# Limits are raised in their own file.
_LIMITS = ("budget", "floor")


@dataclass(frozen=True)
class Waiver:
    place: str  # its file and line
    plan: str
    change: str
    reason: str


def read_waivers(path: Path) -> tuple[Waiver, ...]:
    """The file may be empty."""
    document = parse_yaml(read_file(path, _LARGEST_FILE, "a waivers file"), str(path))
    if not document:
        return ()
    if not isinstance(document, list | dict):
        raise InputError(f"{path}: expected a list of waivers, each with a plan, a change and a reason")
    root = read_entries(document, str(path))
    entries = root.value if isinstance(root.value, list) else [root]
    return tuple(_waiver(replace(entry, key="a waiver")) for entry in entries)


def _waiver(entry: Entry) -> Waiver:
    fields = entry.fields(KEYS, required=KEYS)
    kind = f"the {_DIGITS} hexadecimal digits that the gate printed"
    if not re.fullmatch(f"[0-9a-f]{{{_DIGITS}}}", change := fields["change"].text(kind).lower()):
        raise fields["change"].expected(kind)
    if not (reason := " ".join(fields["reason"].text("why the change is accepted").split())):
        raise fields["reason"].expected("why the change is accepted")
    return Waiver(entry.place, fields["plan"].label("a plan's name"), change, reason)


def apply_waivers(
    judgement: Judgement, waivers: Sequence[Waiver], sides_of: Callable[[str], object]
) -> Judgement:
    """`sides_of` gives, for a plan's name, plain data that tells both its versions from any others."""
    failing = dict.fromkeys(check.plan for check in judgement.checks if _is_waivable(check))
    changes = {
        plan: hashlib.sha256(json.dumps(sides_of(plan)).encode()).hexdigest()[:_DIGITS] for plan in failing
    }
    granted = {each.plan: each for each in waivers if changes.get(each.plan) == each.change}

    def judged(check: Check) -> Check:
        if not _is_waivable(check):
            return check
        check = replace(check, change=changes[check.plan])
        if not (waiver := granted.get(check.plan)):
            return check
        reason = f"{check.verdict}: {check.reason}; waived at {waiver.place}: {waiver.reason}"
        return replace(check, verdict=Verdict.WAIVED, reason=reason)

    notes = [
        f"The waiver at {each.place} accepts nothing in this run. Delete it once its change is merged."
        for each in waivers
        if changes.get(each.plan) != each.change
    ]
    if wanted := [plan for plan in failing if plan not in granted]:
        notes.append("To accept a change, put its line in the file of --waivers, and fill in the reason:")
        notes += [
            f'- {{plan: {json.dumps(plan, ensure_ascii=False)}, change: {changes[plan]}, reason: ""}}'
            for plan in wanted
        ]
    return replace(judgement, checks=tuple(map(judged, judgement.checks)), notes=(*judgement.notes, *notes))


def _is_waivable(check: Check) -> bool:
    return check.verdict in _WAIVABLE and not check.kind.startswith(_LIMITS)
