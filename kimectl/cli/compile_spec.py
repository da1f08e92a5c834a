"""`kimectl compile` for a spec."""

from pathlib import Path

from kimectl import api
from kimectl.cli.console import format_bytes, warn
from kimectl.cli.plan_output import check_plan_output
from kimectl.cli.progress import progress_bars
from kimectl.plan.model import Plan
from kimectl.spec.load import parse_overrides


def _counted(count: int, noun: str) -> str:
    return f"{count} {noun}{'s' * (count != 1)}"


def _print_summary(plan: Plan, output: Path) -> None:
    print(f"wrote {output} ({format_bytes(output.stat().st_size)})")
    for program in plan.programs:
        tuned = any(step.tuned for bucket in program.buckets for step in bucket.steps)
        counts = f"{_counted(len(program.buckets), 'bucket')}, {_counted(len(program.kernels), 'kernel')}"
        print(f"  {program.arch}: {counts}, {'tuned' if tuned else 'not tuned'}")
    if plan.missing:
        print("  stripped: it holds no weights; add them with `kimectl refit`")
    elif plan.weights:
        print(f"  holds {_counted(len(plan.weights), 'weight')}")


def compile_spec(
    spec: Path,
    output: Path | None,
    architectures: list[str],
    *,
    weights: str | None,
    dims: list[str],
    tune: bool,
    lock: Path | None,
) -> None:
    output = output or Path(f"{spec.stem}.kime")
    check_plan_output(output, weights, [spec, *([lock] if lock else [])])
    with progress_bars() as progress:
        plan = api.compile(
            spec,
            weights=weights,
            arch=architectures or None,
            dims=parse_overrides(dims),
            tune=tune,
            lock=lock,
            progress=progress,
            warn=warn,
        )
    plan.save(output)
    _print_summary(plan, output)
