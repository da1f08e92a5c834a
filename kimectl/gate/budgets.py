"""The budgets file: a YAML list of limits, each for the cases that its `plan` and `dims` select."""

import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from fnmatch import fnmatchcase
from pathlib import Path

from kimectl.base.errors import InputError, suggest
from kimectl.base.files import read_file
from kimectl.bench.report import Case
from kimectl.gate.matching import Pairing
from kimectl.gate.verdicts import Check, Footprint
from kimectl.spec.document import parse_yaml
from kimectl.spec.entry import Entry, read_entries

MEASURES = (
    "launches",
    "registers",
    "spill_bytes",
    "stack_bytes",
    "shared_bytes",
    "arena_bytes",
    "scratch_bytes",
)
FLOOR = "min_cublaslt_ratio"
KEYS = ("plan", "dims", FLOOR, *(f"max_{measure}" for measure in MEASURES))
UNITS = {"": 1, "B": 1, "KiB": 1 << 10, "MiB": 1 << 20, "GiB": 1 << 30}
LARGEST_FILE = 256 << 10
NUMBER = r"[0-9]{1,15}(?:\.[0-9]{1,15})?"


@dataclass(frozen=True)
class Budget:
    place: str  # its file and line
    plan: str  # a name, or a pattern such as `llama*`
    dims: Mapping[str, int]
    limits: Mapping[str, int]  # by measure
    floor: float | None

    def covers(self, plan: str, dims: Mapping[str, int]) -> bool:
        return (plan == self.plan or fnmatchcase(plan, self.plan)) and self.dims.items() <= dims.items()


def floor_for(budgets: Sequence[Budget], plan: str, dims: Mapping[str, int]) -> float | None:
    return max((each.floor for each in budgets if each.floor and each.covers(plan, dims)), default=None)


def excesses(budgets: Sequence[Budget], plan: str, dims: Mapping[str, int], used: Footprint) -> list[str]:
    return [
        f"{measure} is {getattr(used, measure)}, over the budget of {limit} at {budget.place}"
        for budget in budgets
        if budget.covers(plan, dims)
        for measure, limit in budget.limits.items()
        if getattr(used, measure) > limit
    ]


def refuse_idle(budgets: Sequence[Budget], cases: Sequence[Pairing | Check | Case]) -> None:
    """A budget with a misspelt name would otherwise pass for ever."""
    for budget in budgets:
        if not any(budget.covers(case.plan, case.dims) for case in cases):
            names = dict.fromkeys(case.plan for case in cases)
            named = any(budget.covers(name, budget.dims) for name in names)
            cause = (
                "no bucket has its dims" if named else f"no plan has its name{suggest(budget.plan, names)}"
            )
            raise InputError(f"{budget.place}: this budget covers no case: {cause}")


def read_budgets(path: Path) -> tuple[Budget, ...]:
    content = read_file(path, LARGEST_FILE, "a budgets file")
    if not (document := parse_yaml(content, str(path))) or not isinstance(document, list | dict):
        raise InputError(f"{path}: expected a list of budgets, such as `- {{plan: mlp, max_launches: 2}}`")
    root = replace(read_entries(document, str(path)), key="budgets")
    entries = root.value if isinstance(root.value, list) else [root]
    return tuple(_budget(replace(entry, key="a budget")) for entry in entries)


def _budget(entry: Entry) -> Budget:
    entry.fields(KEYS, required=())
    given = entry.mapping()
    if given.keys() <= {"plan", "dims"}:
        raise entry.error("this budget sets no limit")
    plan = given["plan"].label("a plan's name") if "plan" in given else "*"
    dims = {name: _count(size) for name, size in given["dims"].named().items()} if "dims" in given else {}
    limits = {
        measure: (_bytes if measure.endswith("bytes") else _count)(given[f"max_{measure}"])
        for measure in MEASURES
        if f"max_{measure}" in given
    }
    return Budget(entry.place, plan, dims, limits, _ratio(given[FLOOR]) if FLOOR in given else None)


def _read(entry: Entry, pattern: str, kind: str) -> re.Match[str]:
    if found := re.fullmatch(pattern, entry.text(kind)):
        return found
    raise entry.expected(kind)


def _count(entry: Entry) -> int:
    return int(_read(entry, "[0-9]{1,15}", "a whole number")[0])


def _ratio(entry: Entry) -> float:
    return float(_read(entry, f"(?=.*[1-9]){NUMBER}", "a ratio above 0, such as 0.95")[0])


def _bytes(entry: Entry) -> int:
    found = _read(entry, f"({NUMBER}) *({'|'.join(UNITS)})", "bytes, such as 4096, 48 KiB or 1.5 GiB")
    return int(float(found[1]) * UNITS[found[2]])
