"""The steps of profile, bench and paired timing that need no GPU, on made-up numbers."""

import json
import pickle
from collections import Counter
from dataclasses import replace
from pathlib import Path
from random import Random

import pytest

from kimectl.base.dtypes import DType
from kimectl.base.errors import CheckError, MachineError
from kimectl.bench.cases import split_lines
from kimectl.bench.report import Environment
from kimectl.cli.tables import print_profile
from kimectl.gate.paired_timing import SLICES, block_order, laps
from kimectl.measure.method import Ceilings
from kimectl.measure.sensors import Conditions, worst_conditions
from kimectl.nvrtc.toolkit import find_program
from kimectl.plan.file import read_plan
from kimectl.plan.launch import Launch, LibraryCall, Matrix, Pointer, Product
from kimectl.plan.model import Bucket, Buffer, Fold, Step
from kimectl.profile.breakdown import (
    CaseProfile,
    Profile,
    Rates,
    apportion,
    bound_of,
    break_down,
    write_profile,
    write_trace,
)
from kimectl.profile.counters import METRICS, read_counters
from kimectl.verify.sanitizer import judge
from kimectl.verify.tooling import Watched, require_tool
from tests.host.sample_plans import sample_plan

CEILINGS = Ceilings(500.0, 2.0)


def step(line, *buffers, blocks=264, flops=0, moved=0):
    kernel = sample_plan().programs[0].kernels[0].name
    launch = Launch(kernel, (blocks, 1, 1), (128, 1, 1), tuple(map(Pointer, buffers)))
    return Step(line, "made up", False, flops, moved, launch)


def made_up_profile(name="made up"):
    program = sample_plan().programs[0]
    steps = (
        step("h", flops=12 * 10**9, moved=6 * 10**6),
        step("skipped", blocks=0),
        step("y", blocks=12, moved=10**6),
    )
    program = replace(
        program,
        kernels=(replace(program.kernels[0], registers=32, shared_bytes=100 << 10),),
        buckets=(replace(program.buckets[0], steps=steps),),
    )
    launches = break_down(program, {"tokens": 1}, [[40] * 6, [70] * 6, [80] * 6], 132, CEILINGS)
    cases = CaseProfile(name, {"tokens": 1}, 40.0, launches), CaseProfile(name, {}, failure="is wrong")
    return Profile(Environment("Synthetic GPU", "sm_90", 132, {}, "2026-01-01"), CEILINGS, cases)


def test_a_call_into_cublaslt_claims_no_resources():
    program, own = sample_plan().programs[0], step("y", blocks=1)
    square = Matrix(DType.BF16, 8, 8, 8)
    call = replace(own, launch=replace(own.launch, library=LibraryCall(Product(square, square, square), 0)))
    program = replace(program, buckets=(replace(program.buckets[0], steps=(call,)),))
    (launch,) = break_down(program, {"tokens": 1}, [[40] * 6, [70] * 6], 132, CEILINGS)
    assert (launch.blocks, launch.occupancy_limit, launch.bound) == (0, "library", "latency")


def test_a_launch_gets_its_time_rates_occupancy_and_bound():
    product, small = made_up_profile().cases[0].launches
    assert (product.microseconds, product.share, product.rates) == (30, 0.75, Rates(400, 0.2, 0.8, 0.1))
    assert (product.occupancy, product.occupancy_limit, product.waves) == (0.125, "shared memory", 1)
    assert (product.multiprocessors, product.bound) == (132, "compute")
    assert (small.line, small.microseconds, small.multiprocessors, small.bound) == ("y", 10, 12, "grid")


@pytest.mark.parametrize(
    "ends, times", [([0, 5, 4, 9], [5, 0, 4]), ([0, 10, 9], [9, 0]), ([0, -1, 3], [0, 3]), ([0, -1], [0])]
)
def test_times_add_up_and_are_never_negative_under_noise_and_drift(ends, times):
    prefixes = [[100 + drift + end for drift in range(6)] for end in ends]
    assert [time for time, _ in apportion(prefixes)] == times


@pytest.mark.parametrize(
    "microseconds, shares, bound",
    [
        (9, (0.1, 0.8), "memory"),
        (2, (0.1, 0.1), "launch"),
        (9, (0.1, 0.1), "latency"),
        (0, None, "unresolved"),
    ],
)
def test_bounds(microseconds, shares, bound):
    assert bound_of(microseconds, shares and Rates(1, 1, *shares), 1.0) == bound


def test_names_stay_text_in_the_table_json_and_trace(tmp_path, capsys):
    name = '[red]"a"\x1b[2J'
    profile = made_up_profile(name)
    print_profile(profile)
    shown = capsys.readouterr().out
    assert '[red]"a"\\x1b[2J tokens=1: 40.00 µs' in shown and "400.0 (80%)" in shown and "FAILED" in shown
    write_profile(profile, tmp_path / "p.json")
    assert json.loads((tmp_path / "p.json").read_text())["cases"][0]["plan"] == name
    write_trace(profile, tmp_path / "t.json")
    events = json.loads((tmp_path / "t.json").read_text())["traceEvents"]
    assert events[1]["args"]["name"] == f"{name} tokens=1"
    spans = [(event["ts"], event["dur"]) for event in events if event["ph"] == "X"]
    assert spans == [(0, 29.998), (30, 9.998)]


def test_a_line_is_given_all_that_it_needs_to_run_alone():
    steps = step("h", "x", "h.1"), step("h", "h.1", "w", "h"), step("y, z", "h.1", "h", "f", "y", "z")
    bucket = Bucket({}, steps, (Buffer("h.1", 0, 256, True), Buffer("h", 0, 512, False)), 512, 256)
    folds = [Fold(name, 0, 8, step("", source, name).launch) for name, source in (("f", "v"), ("other", "u"))]
    first, second = split_lines(bucket, ["h", "f", "y", "z"], folds, {})
    assert (first.steps, first.stored, first.prelude, first.tensors) == (
        steps[:2],
        ("h",),
        (),
        ("x", "w", "h"),
    )
    assert (second.stored, second.known, second.prelude) == (("y", "z"), {"h"}, steps[:1])
    assert (second.folds, second.scratch) == ((folds[0],), {"h.1": 256})
    assert set(second.tensors) == {"h", "y", "z", "x", "v"}


@pytest.mark.parametrize("calls, period", [(45, 43), (48, 43), (5, 3), (6, 3), (128, 128), (35, 6)])
def test_operands_return_only_after_half_a_rotation(calls, period):
    places = laps(calls, period)
    assert len(places) == calls and max(places) < period
    assert all(
        place not in (places * 2)[index + 1 : index + period // 2] for index, place in enumerate(places)
    )


def test_each_side_runs_each_slice_once_and_equally_early():
    orders = [block_order(["a", "b", "c"], Random(seed)) for seed in range(4)]
    assert len(set(map(tuple, orders))) == 4
    for order in orders:
        assert sorted(order) == sorted("abc" * SLICES)
        positions = Counter()
        for position, side in enumerate(order):
            positions[side] += position
        assert len(set(positions.values())) == 1


def test_conditions_keep_the_worst_and_admit_what_is_unknown():
    readings = [Conditions("g", 1980, 2619, (), 0), Conditions("g", 1400, None, ("temperature",), 2)]
    assert worst_conditions("g", readings) == Conditions("g", 1400, 2619, ("temperature",), 2)
    assert worst_conditions("g", []) == Conditions("g", None, None, (), None)


def test_a_stripped_plan_from_a_file_can_go_to_a_worker(tmp_path):
    sample_plan().save(tmp_path / "a.kime")
    plan = replace(read_plan(tmp_path / "a.kime"), values={})
    assert pickle.loads(pickle.dumps(plan)).key == plan.key


NCU_TABLE = """"ID","Kernel Name","Block Size","dram__bytes.sum","gpu__time_duration.sum"
"","","","byte","ns"
"0","f<1, 2>","(128, 1, 1)","n/a","12,480"
"1","g","(32, 1, 1)","0","1,234,567.5"
"""


def test_counters_are_read_by_launch():
    absent = dict.fromkeys(METRICS)
    assert read_counters(Watched("", "", True, None), NCU_TABLE, 2) == [
        absent | {"gpu__time_duration.sum": 12480},
        absent | {"gpu__time_duration.sum": 1234567.5, "dram__bytes.sum": 0},
    ]


@pytest.mark.parametrize(
    "log, launches, message",
    [
        ("==ERROR== ERR_NVGPUCTRPERM - no permission", 1, "NVreg_RestrictProfilingToAdminUsers=0"),
        ("==ERROR== the driver is too old", 1, "the driver is too old"),
        ("", 3, "3 launches"),
    ],
)
def test_missing_counters_are_the_machines_lack(log, launches, message):
    with pytest.raises(MachineError, match=message):
        read_counters(Watched(log, "", True, None), NCU_TABLE, launches)


def memcheck(*lines, finished=True, error=None):
    log = "".join(f"========= {line}\n" for line in ("COMPUTE-SANITIZER", *lines))
    judge(Watched(log, "", finished, error), Path("a.kime"))


def test_memcheck_tells_findings_from_its_own_troubles():
    memcheck("ERROR SUMMARY: 0 errors")
    with pytest.raises(CheckError, match=r"errors:\nInvalid __global__ write of size 4\n +at twice"):
        memcheck("Invalid __global__ write of size 4", "    at twice+0x70", "ERROR SUMMARY: 1 error")
    with pytest.raises(CheckError, match="a kernel faulted"):
        memcheck("ERROR SUMMARY: 0 errors", error=CheckError("a kernel faulted"))
    with pytest.raises(MachineError, match="Device not supported"):
        memcheck("Error: Device not supported.", "ERROR SUMMARY: 1 error")
    with pytest.raises(MachineError, match="could not check"):
        memcheck("ERROR SUMMARY: 0 errors", finished=False)


@pytest.mark.parametrize("tool", ["ncu", "compute-sanitizer"])
def test_a_missing_tool_names_its_installation(tool):
    if find_program(tool):
        pytest.skip(f"{tool} is installed")
    with pytest.raises(MachineError, match=f"{tool} is not installed; install it with: "):
        require_tool(tool)
