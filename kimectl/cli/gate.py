"""`kimectl gate`: pass or fail a change."""

from __future__ import annotations

import re
import sys
from collections.abc import Sequence
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from kimectl.base.errors import InputError, MachineError
from kimectl.cli.arguments import NoLock
from kimectl.cli.console import print_table, warn

if TYPE_CHECKING:
    from kimectl.gate.sides import Load
    from kimectl.gate.timed import Comparison, PairSamples, StoppingRule
    from kimectl.gate.verdicts import Judgement
    from kimectl.measure.sensors import Conditions


def command(
    base: Annotated[
        Path | None,
        typer.Argument(help="A plan, a spec, a folder of them, a model's folder, or a bench report."),
    ] = None,
    new: Annotated[Path | None, typer.Argument(help="The same after the change.")] = None,
    max_slowdown: Annotated[
        str, typer.Option(metavar="PERCENT", help="The slowdown that still passes.")
    ] = "3%",
    static: Annotated[
        bool, typer.Option("--static", help="Compare code and resources; needs no GPU.")
    ] = False,
    budgets: Annotated[Path | None, typer.Option(help="A YAML file of limits and floors.")] = None,
    arch: Annotated[str | None, typer.Option(help="The architectures to compile specs for.")] = None,
    no_lock: NoLock = False,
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
) -> None:
    """Pass or fail a change: verify NEW, and time it against BASE.

    Exits with 0 on a pass, 1 on a regression, a wrong result or a vanished case, 2 on bad input or no
    matching case, 3 when undecided, and 4 with no GPU.
    """
    from kimectl.base.files import write_file
    from kimectl.base.text import printable
    from kimectl.cli.outputs import GATE_JSON, GATE_JUNIT, GATE_MARKDOWN, check_reports
    from kimectl.gate import outputs
    from kimectl.gate.sides import load_plan
    from kimectl.gate.timed import StoppingRule

    inputs = [path for path in (base, new, budgets) if path]
    check_reports([(json, GATE_JSON), (junit, GATE_JUNIT), (markdown, GATE_MARKDOWN)], inputs)
    rule = StoppingRule(_percent("--max-slowdown", max_slowdown), max_processes)
    load = partial(load_plan, arch=arch, use_lock=not no_lock, warn=warn)

    if calibrate:
        if new or static or budgets or junit or markdown or not rule.margin:
            raise InputError(
                "--calibrate takes only BASE, --arch, --no-lock, --max-processes, --json "
                "and a margin above 0%"
            )
        judgement, status = _calibrate(base, calibrate, rule, load)
    elif base and new:
        judgement = _judge(base, new, rule, static, budgets, load, _percent("--noise", noise))
        print_table(f"kimectl gate ({judgement.mode})", *outputs.table(judgement))
        print(*map(printable, judgement.notes), outputs.headline(judgement), sep="\n")
        status = judgement.verdict.exit_status
    else:
        raise InputError("gate needs BASE and NEW: two plans, specs, folders of them, or bench reports")

    for path, render in ((json, outputs.as_json), (junit, outputs.as_junit), (markdown, outputs.as_markdown)):
        if path:
            write_file(path, render(judgement))
    raise typer.Exit(status)


def _percent(option: str, text: str) -> float:
    # A bare 0.5 could mean half a percent or a half.
    if not (found := re.fullmatch(r"\s*([0-9]{1,4}(\.[0-9]*)?|\.[0-9]+)\s*%\s*", text)):
        raise InputError(f"{option} is {text!r}; give a percentage with its sign, such as 3% or 0.5%")
    return float(found[1]) / 100


def _judge(
    base: Path,
    new: Path,
    rule: StoppingRule,
    static: bool,
    budgets_path: Path | None,
    load: Load,
    noise: float,
) -> Judgement:
    from kimectl.bench.report import read_report
    from kimectl.gate.budgets import read_budgets
    from kimectl.gate.saved import judge_reports
    from kimectl.gate.sides import kind_of, load_sides
    from kimectl.gate.static import judge_static
    from kimectl.gate.timed import judge_timed

    if (kind := kind_of(base)) != kind_of(new):
        raise InputError(f"{base} is a {kind} and {new} is a {kind_of(new)}; give two of a kind")
    budgets = read_budgets(budgets_path) if budgets_path else ()
    if kind == "bench report":
        if static:
            raise InputError("--static compares plans or specs; a bench report holds no code")
        return judge_reports(read_report(base), read_report(new), budgets, rule.margin, noise)
    before, after = load_sides(base, new, budgets_path, load)
    return (
        judge_static(before, after, budgets)
        if static
        else judge_timed(before, after, budgets, rule, _measure)
    )


def _calibrate(base: Path | None, count: int, rule: StoppingRule, load: Load) -> tuple[Judgement, int]:
    from kimectl.gate.calibrate import PRODUCTS, calibrate, missed_targets, tally
    from kimectl.gate.sides import kind_of, list_folder
    from kimectl.gate.verdicts import Verdict

    source = base or PRODUCTS
    files = list_folder(source) if kind_of(source) == "folder" else {source.stem: source}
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
