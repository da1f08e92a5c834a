"""`kimectl gate`: pass or fail a change."""

from __future__ import annotations

import os
import re
import sys
from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from kimectl.base.errors import InputError, MachineError
from kimectl.cli.arguments import NoLock
from kimectl.cli.console import print_table, warn
from kimectl.cli.kernel_options import Defines, Flags, Includes, Instances, Standard, kernel_options

if TYPE_CHECKING:
    from kimectl.gate.judging import Request
    from kimectl.gate.sides import Load, Side
    from kimectl.gate.timed import Comparison, PairSamples, StoppingRule
    from kimectl.gate.verdicts import Judgement
    from kimectl.measure.sensors import Conditions


def command(
    base: Annotated[
        Path | None,
        typer.Argument(
            help="A plan, a spec, a kernel file, a folder of them, a model's folder, or a bench report."
        ),
    ] = None,
    new: Annotated[Path | None, typer.Argument(help="The same after the change.")] = None,
    revision: Annotated[
        str | None,
        typer.Option("--base", metavar="REV", help="Give only NEW, and take BASE from this git revision."),
    ] = None,
    max_slowdown: Annotated[
        str, typer.Option(metavar="PERCENT", help="The slowdown that still passes.")
    ] = "3%",
    static: Annotated[
        bool, typer.Option("--static", help="Compare code and resources; needs no GPU.")
    ] = False,
    budgets: Annotated[Path | None, typer.Option(help="A YAML file of limits and floors.")] = None,
    waivers: Annotated[Path | None, typer.Option(help="A YAML file of changes that are accepted.")] = None,
    arch: Annotated[str | None, typer.Option(help="The architectures to compile for.")] = None,
    no_lock: NoLock = False,
    locked: Annotated[
        bool, typer.Option("--locked", help="Fail unless NEW is tuned throughout, and its locks are current.")
    ] = False,
    max_processes: Annotated[int, typer.Option(help="Give up after 6, 10, 16, 24, 40 or 64 processes.")] = 16,
    noise: Annotated[
        str, typer.Option(metavar="PERCENT", help="Noise assumed between saved reports.")
    ] = "2.1%",
    calibrate: Annotated[
        int | None,
        typer.Option(
            min=1, max=1000, metavar="N", help="Count the gate's errors in N self-comparisons of BASE."
        ),
    ] = None,
    json: Annotated[
        Path | None, typer.Option(dir_okay=False, help="Write the verdicts and raw samples here.")
    ] = None,
    junit: Annotated[Path | None, typer.Option(dir_okay=False, help="Write JUnit XML here.")] = None,
    markdown: Annotated[
        Path | None, typer.Option(dir_okay=False, help="Write a summary for a pull request here.")
    ] = None,
    defines: Defines = None,
    include_dirs: Includes = None,
    instances: Instances = None,
    standard: Standard = None,
    flags: Flags = None,
) -> None:
    """Pass or fail a change: verify NEW, and time it against BASE.

    Exits with 0 on a pass, 1 on a failure such as a regression or other outputs, 2 on bad input, a file
    that does not compile or no matching case, 3 when undecided, and 4 with no GPU.
    """
    from kimectl.base.files import write_file
    from kimectl.base.text import printable
    from kimectl.cli.outputs import GATE_JSON, GATE_JUNIT, GATE_MARKDOWN, check_reports
    from kimectl.gate import outputs
    from kimectl.gate.judging import Request, judge
    from kimectl.gate.sides import Side, load_plan
    from kimectl.gate.timed import StoppingRule

    inputs = [path for path in (base, new, budgets, waivers) if path]
    check_reports([(json, GATE_JSON), (junit, GATE_JUNIT), (markdown, GATE_MARKDOWN)], inputs)
    rule = StoppingRule(_percent("--max-slowdown", max_slowdown), max_processes)
    options = kernel_options(defines, include_dirs, instances, standard, flags)
    if locked and no_lock:
        raise InputError("--locked and --no-lock exclude each other")

    if calibrate:
        others = new, revision, static, budgets, waivers, locked, junit, markdown
        if any((*others, defines, include_dirs, instances, standard, flags)) or not rule.margin:
            raise InputError(
                "--calibrate takes only BASE, --arch, --no-lock, --max-processes, --json "
                "and a margin above 0%"
            )
        load = partial(load_plan, arch=arch, use_lock=not no_lock, warn=warn)
        judgement, status = _calibrate(base, calibrate, rule, load)
    else:
        request = Request(
            rule=rule,
            measure=None if static else _measure,
            noise=_percent("--noise", noise),
            budgets=budgets,
            waivers=waivers,
            arch=arch,
            use_lock=not no_lock,
            locked=locked,
            must_match=revision is None and not waivers,
        )
        if revision is None and base and new:
            judgement = judge(Side(base, warn, options), Side(new, warn, options), request)
        elif revision is not None and base and not new:
            judgement = _judge_since(revision, Side(base, warn, options), request)
        elif revision is not None:
            raise InputError(
                "--base takes BASE from git, so give one path, as in `kimectl gate plans --base main`"
            )
        else:
            raise InputError(
                "gate needs BASE and NEW, or NEW and --base REV: plans, specs, kernel files, "
                "folders of them, or bench reports"
            )
        print_table(f"kimectl gate ({judgement.mode})", *outputs.table(judgement))
        print(*map(printable, judgement.notes), outputs.headline(judgement), sep="\n")
        status = judgement.verdict.exit_status

    for path, render in ((json, outputs.as_json), (junit, outputs.as_junit), (markdown, outputs.as_markdown)):
        if path:
            write_file(path, render(judgement))
    raise typer.Exit(status)


def _percent(option: str, text: str) -> float:
    # A bare 0.5 could mean half a percent or a half.
    if not (found := re.fullmatch(r"\s*([0-9]{1,4}(\.[0-9]*)?|\.[0-9]+)\s*%\s*", text)):
        raise InputError(f"{option} is {text!r}; give a percentage with its sign, such as 3% or 0.5%")
    return float(found[1]) / 100


def _judge_since(revision: str, new: Side, request: Request) -> Judgement:
    from kimectl.gate.judging import judge
    from kimectl.gate.revisions import checked_out
    from kimectl.gate.sides import Side, kind_of

    kind_of(new.path)  # a misspelt path is in no revision either
    with checked_out(revision, new.path) as checkout:
        path = checkout.counterpart(new.path)
        # A folder of headers that the revision lacks, such as a generated one, serves both sides.
        folders = (
            old if (old := checkout.counterpart(each)).is_dir() else each for each in new.options.include_dirs
        )
        base = Side(
            path,
            lambda message: warn(checkout.spell(message)),
            replace(new.options, include_dirs=tuple(folders)),
            checkout.spell,
            is_absent=not os.path.lexists(path),
            is_from_git=True,
        )
        try:
            return judge(base, new, request)
        except InputError as error:
            raise type(error)(checkout.spell(str(error))) from None


def _calibrate(base: Path | None, count: int, rule: StoppingRule, load: Load) -> tuple[Judgement, int]:
    from kimectl.gate.calibrate import PRODUCTS, calibrate, missed_targets, tally
    from kimectl.gate.sides import Kind, kind_of, list_folder
    from kimectl.gate.verdicts import Verdict

    source = base or PRODUCTS
    files = list_folder(source) if kind_of(source) is Kind.FOLDER else {source.stem: source}
    judgement = calibrate({name: load(path) for name, path in files.items()}, count, rule, _measure)
    verdicts = Verdict.PASS, Verdict.UNDECIDED, Verdict.REGRESSION, Verdict.WRONG
    print_table(
        f"Margin {rule.margin * 100:g}%; slowed sides do {rule.margin * 200:g}% more work",
        ["comparison", "case", *(f">{verdict}" for verdict in verdicts)],
        [
            [kind, case, *(counts[verdict] for verdict in verdicts)]
            for (kind, case), counts in tally(judgement).items()
        ],
    )
    missed = missed_targets(judgement)
    print(*judgement.notes, f"MISSED: {'; '.join(missed)}" if missed else "All targets met.", sep="\n")
    return judgement, 1 if missed else 0


def _measure(comparisons: Sequence[Comparison], seed: int) -> tuple[list[PairSamples], Conditions]:
    from kimectl.gate.paired_timing import time_pairs
    from kimectl.runtime.core.device import find_gpu

    try:
        find_gpu()
    except MachineError as error:
        raise MachineError(f"{error}; `kimectl gate BASE NEW --static` needs none") from None
    measured = time_pairs(comparisons, seed)
    print(f"process {seed + 1}: cases measured: {len(comparisons)}", file=sys.stderr)
    return measured
