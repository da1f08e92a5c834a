"""A profile on the terminal, in tables narrow enough that no number folds."""

from kimectl.base.text import figure, printable
from kimectl.cli.console import format_bytes, print_table
from kimectl.profile.breakdown import CaseProfile, LaunchProfile, Profile
from kimectl.profile.counters import METRICS


def print_profile(profile: Profile) -> None:
    environment, ceilings = profile.environment, profile.ceilings
    print(
        f"{environment.gpu}, {environment.multiprocessors} multiprocessors, cold cache; "
        f"ceilings {figure(ceilings.tflops)} TFLOP/s and {ceilings.terabytes_per_second:.2f} TB/s\n"
    )
    for case in profile.cases:
        if case.failure:
            print(printable(f"FAILED {case.label}: {case.failure}"))
        else:
            _print_case(case)


def _print_case(case: CaseProfile) -> None:
    tables = {f"{case.label}: {figure(case.microseconds)} µs a call": _speed, "resources": _resources}
    if any(launch.counters for launch in case.launches):
        tables["Nsight Compute"] = _counters
    for title, cells in tables.items():
        rows = [{"line": launch.line, **cells(launch)} for launch in case.launches]
        print_table(title, list(rows[0]), [list(row.values()) for row in rows])


def _speed(launch: LaunchProfile) -> dict[str, str]:
    rates, (low, high) = launch.rates, launch.interval_us
    return {
        ">µs": f"{launch.microseconds:.2f}",
        ">±": f"{(high - low) / 2:.2f}",
        ">share": f"{launch.share:.0%}",
        ">TFLOP/s": f"{figure(rates.tflops)} ({rates.compute_share:.0%})" if rates and launch.flops else "",
        ">TB/s": f"{rates.terabytes_per_second:.2f} ({rates.memory_share:.0%})" if rates else "",
        "bound": launch.bound,
    }


def _resources(launch: LaunchProfile) -> dict[str, str]:
    return {
        "kernel": launch.kernel,
        ">blocks": f"{launch.blocks}×{launch.threads}",
        ">SMs": str(launch.multiprocessors),
        ">waves": f"{launch.waves:.2f}",
        ">regs": str(launch.registers),
        ">shared": format_bytes(launch.shared_bytes),
        "occupancy": f"{launch.occupancy:.0%} ({launch.occupancy_limit})",
    }


def _counters(launch: LaunchProfile) -> dict[str, str]:
    return {
        f">{heading}": "" if (value := launch.counters.get(metric)) is None else f"{value * factor:.1f}"
        for metric, (heading, factor) in METRICS.items()
    }
