"""A profile's tables, for the terminal and the page."""

from collections.abc import Iterator, Mapping, Sequence

from kimectl.base.text import Table, figure, format_bytes
from kimectl.plan.layers import group_label, group_rounds
from kimectl.profile.breakdown import CaseProfile, LaunchProfile, Profile, by_layers
from kimectl.profile.counters import METRICS
from kimectl.profile.timeline.model import LaunchTime, Timeline

_SOURCE_LETTERS = 72


def _table(rows: Sequence[Mapping[str, str]]) -> Table:
    return list(rows[0]), [list(row.values()) for row in rows]


def launch_tables(profile: Profile, case: CaseProfile) -> Iterator[tuple[str, Table]]:
    """With their titles."""
    launches, heading = by_layers(profile, case), f"{case.label}: {figure(case.microseconds)} µs a call"
    if rates := case.rates:
        heading += (
            f", {figure(rates.tflops)} TFLOP/s ({rates.compute_share:.0%}), "
            f"{rates.terabytes_per_second:.2f} TB/s ({rates.memory_share:.0%})"
        )
    tables = {heading: _speed, "resources": _resources}
    if any(launch.counters for launch in launches):
        tables["Nsight Compute"] = _counters
    for title, cells in tables.items():
        yield title, _table([{"line": launch.line, **cells(launch)} for launch in launches])
    if stalls := [row for launch in launches for row in _stalls(launch)]:
        yield "where warps stall most", _table(stalls)


def timeline_tables(timeline: Timeline) -> Iterator[tuple[str, Table]]:
    """Of its last call. The middle round of a repeated block stands for the others."""
    pairs = zip(timeline.launches, (None, *timeline.launches), strict=False)
    own = [pair for pair in pairs if pair[0].call == timeline.launches[-1].call]
    groups = group_rounds(own, lambda pair: pair[0].line, lambda pair: pair[0].kernel)
    shown = [(group_label(group[0][0].line, group), *group[len(group) // 2]) for group in groups]
    shown.sort(key=lambda each: each[1].end_us)
    if shown:
        yield (
            "timeline, in µs",
            _table([{"line": line, **_times(each, before)} for line, each, before in shown]),
        )
        yield "phases, in µs", _table([row for line, launch, _ in shown for row in _phases(line, launch)])


def _times(launch: LaunchTime, before: LaunchTime | None) -> dict[str, str]:
    return {
        ">start": f"{launch.start_us:.2f}",
        ">ready": "" if launch.ready_us is None else f"{launch.ready_us:.2f}",
        ">end": f"{launch.end_us:.2f}",
        ">gap": f"{launch.start_us - before.end_us:+.2f}" if before else "",
        ">adds": f"{launch.end_us - before.end_us:.2f}" if before else "",
    }


def _phases(line: str, launch: LaunchTime) -> Iterator[dict[str, str]]:
    others, last = "others" if any(phase.role for phase in launch.phases) else "all", None
    for phase in launch.phases:
        yield {
            "line": line if last is None else "",
            "role": "" if phase.role == last else phase.role or others,
            "phase": phase.phase,
            ">warps": str(phase.warps),
            ">begins": f"{phase.begins_us:.2f}",
            ">median": f"{phase.median_us:.2f}",
            ">longest": f"{phase.longest_us:.2f}",
            ">waiting": f"{phase.waiting_us:.2f}",
        }
        last = phase.role


def _stalls(launch: LaunchProfile) -> Iterator[dict[str, str]]:
    for rank, stall in enumerate(launch.stalls):
        reason, count = next(iter(stall.reasons.items()))
        is_long = len(stall.source) > _SOURCE_LETTERS
        yield {
            "line": "" if rank else launch.line,
            ">share": f"{stall.share:.0%}",
            "mostly": f"{reason} ({count / stall.samples:.0%})",
            "place": stall.place,
            "source": f"{stall.source[: _SOURCE_LETTERS - 1]}…" if is_long else stall.source,
        }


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
