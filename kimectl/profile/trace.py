"""A profile as files: JSON, and a trace in the Trace Event format that Perfetto opens."""

import json

from kimectl.base.files import StrPath, write_file
from kimectl.base.records import to_data
from kimectl.profile.breakdown import Profile

FORMAT = 1


def write_profile(profile: Profile, path: StrPath) -> None:
    write_file(path, json.dumps({"format": FORMAT, **to_data(profile)}, indent=1) + "\n")


def write_trace(profile: Profile, path: StrPath) -> None:
    """A track for each case, with its launches end to end."""
    events: list[dict[str, object]] = [
        {"ph": "M", "pid": 1, "name": "process_name", "args": {"name": profile.environment.gpu}}
    ]
    # Perfetto takes a thread that has its process's number for the main one.
    for track, case in enumerate(profile.cases, 2):
        place, start = {"pid": 1, "tid": track}, 0.0
        events.append({"ph": "M", **place, "name": "thread_name", "args": {"name": case.label}})
        for launch in case.launches:
            # Perfetto drops a slice that starts before its neighbour's end, once both are rounded to ns.
            span = {"ts": round(start, 3), "dur": max(0.0, round(launch.microseconds - 0.002, 3))}
            name = f"{launch.line}: {launch.kernel}"
            events.append(
                {"ph": "X", **place, **span, "cat": "launch", "name": name, "args": to_data(launch)}
            )
            start += launch.microseconds
    write_file(path, json.dumps({"displayTimeUnit": "ns", "traceEvents": events}) + "\n")
