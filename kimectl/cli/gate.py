"""`kimectl gate`: pass or fail a change."""

from __future__ import annotations

import sys
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from kimectl.base.errors import InputError
from kimectl.cli.arguments import NoLock
from kimectl.cli.console import print_table, warn
from kimectl.cli.kernel_options import Defines, Flags, Includes, Instances, Standard, kernel_options

if TYPE_CHECKING:
    from kimectl.gate.sides import Load
    from kimectl.gate.timed import StoppingRule
    from kimectl.gate.verdicts import Judgement


def command(
    base: Annotated[
        Path | None,
        typer.Argument(
            help="A plan, a spec, a kernel file, a folder of them, a model's folder, an ONNX file, "
            "a Python file of cases, "
            "or a bench report."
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
    triton: Annotated[
        bool, typer.Option("--triton", help="Calibrate on the bundled Triton kernels, in place of plans.")
    ] = False,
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
    from kimectl.gate.api import gate_paths, measuring, percent
    from kimectl.gate.judging import Request
    from kimectl.gate.sides import load_plan
    from kimectl.gate.timed import StoppingRule

    inputs = [path for path in (base, new, budgets, waivers) if path]
    check_reports([(json, GATE_JSON), (junit, GATE_JUNIT), (markdown, GATE_MARKDOWN)], inputs)
    rule = StoppingRule(percent("--max-slowdown", max_slowdown), max_processes)
    options = kernel_options(defines, include_dirs, instances, standard, flags)
    if locked and no_lock:
        raise InputError("--locked and --no-lock exclude each other")

    if triton and (base or not calibrate):
        raise InputError("--triton chooses the cases of --calibrate, in place of BASE")
    if calibrate:
        others = new, revision, static, budgets, waivers, locked, junit, markdown
        if any((*others, defines, include_dirs, instances, standard, flags)) or not rule.margin:
            raise InputError(
                "--calibrate takes only BASE or --triton, --arch, --no-lock, --max-processes, --json "
                "and a margin above 0%"
            )
        load = partial(load_plan, arch=arch, use_lock=not no_lock, warn=warn)
        judgement, status = _calibrate(base, triton, calibrate, rule, load)
    else:
        request = Request(
            rule=rule,
            measure=None if static else measuring(_measured),
            noise=percent("--noise", noise),
            budgets=budgets,
            waivers=waivers,
            arch=arch,
            use_lock=not no_lock,
            locked=locked,
            must_match=revision is None and not waivers,
            measured=_measured,
        )
        judgement = gate_paths([path for path in (base, new) if path], revision, request, options, warn)
        print_table(f"kimectl gate ({judgement.mode})", *outputs.table(judgement))
        print(*map(printable, judgement.notes), outputs.headline(judgement), sep="\n")
        status = judgement.verdict.exit_status

    for path, render in ((json, outputs.as_json), (junit, outputs.as_junit), (markdown, outputs.as_markdown)):
        if path:
            write_file(path, render(judgement))
    raise typer.Exit(status)


def _calibrate(
    base: Path | None, triton: bool, count: int, rule: StoppingRule, load: Load
) -> tuple[Judgement, int]:
    from kimectl.callables.loading import is_python, split_name
    from kimectl.gate import calibrate as calibration
    from kimectl.gate.api import measuring
    from kimectl.gate.sides import Kind, Side, kind_of, list_folder
    from kimectl.gate.verdicts import Verdict
    from kimectl.runtime.core.device import find_gpu

    source = base or (calibration.TRITON if triton else calibration.PRODUCTS)
    subject: calibration.Subject
    if is_python(source):
        find_gpu()  # before the slow imports
        path, name = split_name(source)
        subject = calibration.Cases(Side(path, warn, case=name))
    else:
        files = list_folder(source) if kind_of(source) is Kind.FOLDER else {source.stem: source}
        subject = calibration.Plans(
            {name: load(path) for name, path in files.items()}, measuring(lambda *_: None)
        )
    kinds = calibration.schedule(count, subject)
    judgement = calibration.calibrate(subject, kinds, rule, partial(print, file=sys.stderr))
    verdicts = Verdict.PASS, Verdict.UNDECIDED, Verdict.REGRESSION, Verdict.WRONG
    print_table(
        f"The gate's errors at a margin of {rule.margin * 100:g}%",
        ["run", "case", ">slowdown", *(f">{verdict}" for verdict in verdicts)],
        [
            [
                kind,
                case,
                "" if each.slowdown is None else f"{each.slowdown:+.1%}",
                *(each.verdicts[verdict] for verdict in verdicts),
            ]
            for (kind, case), each in calibration.tally(judgement).items()
        ],
    )
    missed = calibration.missed_targets(judgement)
    print(*judgement.notes, f"MISSED: {'; '.join(missed)}" if missed else "All targets met.", sep="\n")
    return judgement, 1 if missed else 0


def _measured(processes: int, cases: int) -> None:
    print(f"process {processes}: cases measured: {cases}", file=sys.stderr)
