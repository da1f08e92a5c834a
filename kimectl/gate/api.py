"""`kimectl.run_gate`, and what the command `gate` shares with it."""

import os
import re
import warnings
from collections.abc import Callable, Sequence
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING

from kimectl.base.errors import InputError, MachineError
from kimectl.base.files import StrPath
from kimectl.base.parameters import FLAG, FUNCTION, PATH, TEXT, WHOLE, Kind, expect
from kimectl.callables.loading import split_name
from kimectl.gate.judging import Request, judge
from kimectl.gate.revisions import checked_out
from kimectl.gate.sides import Side, kind_of
from kimectl.gate.timed import Comparison, Measure, PairSamples, StoppingRule
from kimectl.gate.verdicts import Judgement
from kimectl.nvrtc.model import Options

if TYPE_CHECKING:
    from kimectl.measure.sensors import Conditions


def run_gate(
    *paths: StrPath,
    revision: str | None = None,
    max_slowdown: str = "3%",
    static: bool = False,
    budgets: StrPath | None = None,
    waivers: StrPath | None = None,
    arch: str | None = None,
    lock: bool = True,
    locked: bool = False,
    max_processes: int = 16,
    noise: str = "2.1%",
    warn: Callable[[str], None] = warnings.warn,
) -> Judgement:
    """Judges a change: give the paths BASE and NEW, or NEW and the git `revision` that holds BASE.

    The keywords are the options of `kimectl gate`. A change that fails raises nothing: the result's `verdict`
    is "pass" only if it passed.
    """
    expect(PATH.or_several(), paths=paths)
    expect(PATH.or_none(), budgets=budgets, waivers=waivers)
    expect(TEXT.or_none(), revision=revision, arch=arch)
    expect(Kind("a percentage as text, such as '3%'", TEXT.fits), max_slowdown=max_slowdown, noise=noise)
    expect(FLAG, static=static, lock=lock, locked=locked)
    expect(WHOLE, max_processes=max_processes)
    expect(FUNCTION, warn=warn)
    if locked and not lock:
        raise InputError("locked=True and lock=False exclude each other")
    request = Request(
        rule=StoppingRule(percent("max_slowdown", max_slowdown), max_processes),
        measure=None if static else measuring(lambda processes, cases: None),
        noise=percent("noise", noise),
        budgets=None if budgets is None else Path(budgets),
        waivers=None if waivers is None else Path(waivers),
        arch=arch,
        use_lock=lock,
        locked=locked,
        must_match=revision is None and not waivers,
    )
    return gate_paths(paths, revision, request, Options(), warn)


def percent(option: str, text: str) -> float:
    # A bare 0.5 could mean half a percent or a half.
    if not (found := re.fullmatch(r"\s*([0-9]{1,4}(\.[0-9]*)?|\.[0-9]+)\s*%\s*", text)):
        raise InputError(f"{option} is {text!r}; give a percentage with its sign, such as 3% or 0.5%")
    return float(found[1]) / 100


def measuring(measured: Callable[[int, int], None]) -> Measure:
    """Times plans on the GPU. `measured` is told the number of each process, and of its cases."""

    def measure(comparisons: Sequence[Comparison], seed: int) -> tuple[list[PairSamples], "Conditions"]:
        from kimectl.gate.paired_timing import time_pairs
        from kimectl.runtime.core.device import find_gpu

        try:
            find_gpu()
        except MachineError as error:
            raise MachineError(f"{error}; `kimectl gate BASE NEW --static` needs none") from None
        found = time_pairs(comparisons, seed)
        measured(seed + 1, len(comparisons))
        return found

    return measure


def gate_paths(
    paths: Sequence[StrPath],
    revision: str | None,
    request: Request,
    options: Options,
    warn: Callable[[str], None],
) -> Judgement:
    sides = [Side(path, warn, options, case=name) for path, name in map(split_name, paths)]
    if revision is None and len(sides) == 2:
        return judge(sides[0], sides[1], request)
    if revision is not None and len(sides) == 1:
        return _judge_since(revision, sides[0], request)
    if revision is not None:
        raise InputError(
            "--base takes BASE from git, so give one path, as in `kimectl gate plans --base main`"
        )
    raise InputError(
        "gate needs BASE and NEW, or NEW and --base REV: plans, specs, kernel files, "
        "folders of them, Python files of cases, or bench reports"
    )


def _judge_since(revision: str, new: Side, request: Request) -> Judgement:
    kind_of(new.path)  # a misspelt path is in no revision either
    with checked_out(revision, new.path) as checkout:
        path = checkout.counterpart(new.path)
        # A folder of headers that the revision lacks, such as a generated one, serves both sides.
        folders = (
            old if (old := checkout.counterpart(each)).is_dir() else each for each in new.options.include_dirs
        )
        base = Side(
            path,
            lambda message: new.warn(checkout.spell(message)),
            replace(new.options, include_dirs=tuple(folders)),
            checkout.spell,
            is_absent=not os.path.lexists(path),
            is_from_git=True,
            case=new.case,
            tree=checkout.folder,
        )
        try:
            return judge(base, replace(new, tree=checkout.repository), request)
        except InputError as error:
            raise type(error)(checkout.spell(str(error))) from None
