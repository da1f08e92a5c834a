"""The figures' plans, built by a pool of processes."""

from contextlib import ExitStack
from dataclasses import replace

import pytest

import kimectl
from kimectl.base.processes import Worker
from kimectl.bench.report import CUBLASLT, OURS
from kimectl.bench.runner import COMPILED
from kimectl.families.sm90.cost import H100
from kimectl.runtime.core.device import Gpu
from kimectl.spec.load import load_spec
from kimectl.spec.product import product_spec
from kimectl.tune.turns import GpuLock
from kimectl.tune.worker import TuningWorker
from tests.host.synthetic_reports import case, report, timing
from tests.perf.building import SuiteBuilder
from tests.perf.cost_model import merge_races, regrets
from tests.perf.groups import GROUPS, Group
from tests.perf.measuring import measure_groups
from tests.perf.races import RACES, read_races
from tests.perf.worker import UNTUNED, FiguresWorker

GPU = Gpu(0, "a Hopper GPU", (9, 0), 132, 80 << 30, "")


def make(group, spec, folder, tune):
    warnings = []
    with ExitStack() as cleanup:
        made = SuiteBuilder(GPU, GpuLock(), folder, tune, warnings.append, cleanup).make(
            group, spec, GPU.target
        )
    assert not warnings
    return made


def test_a_pooled_plan_is_the_ordinary_one(write_spec, tmp_path):
    path = write_spec(inputs={"x": [16, 256]}, weights={"w": [512, 256]}, ops={"y": "linear(x, w)"})
    made = make(GROUPS["random"], load_spec(path), tmp_path, tune=False)
    (ordinary,) = kimectl.compile(path, arch="sm_90a").programs
    for (program,) in (made.plan.programs, made.untuned.programs):
        assert program.buckets == ordinary.buckets
        assert [each.sha256 for each in program.kernels] == [each.sha256 for each in ordinary.kernels]
    assert made.notes == ("not tuned",)


@pytest.fixture
def raced(monkeypatch):
    """Answers the tuner with a script, in which entrant n takes 10 + n microseconds. It lists the races."""
    call, fields = Worker.call, []

    def scripted(worker, seconds, method, *arguments):
        if method == TuningWorker.race:
            fields.append(arguments[0])
            return {number: [10.0 + number] * 4 for number in arguments[0]}
        if method in (TuningWorker.open, TuningWorker.admit):
            return ""
        return call(worker, seconds, method, *arguments)

    monkeypatch.setattr(Worker, "call", scripted)
    return fields


def test_tuning_leaves_its_lock_and_races_for_a_later_run(raced, tmp_path):
    spec = product_spec(16, 256, 512)
    assert make(GROUPS["gemm-small"], spec, tmp_path, tune=True).notes == ()
    (site,) = read_races(tmp_path / RACES)
    assert (site.problem.m, site.problem.n, site.alone) == (16, 256, True)
    assert list(site.races[0].values()) == [10.0 + number for number in raced[0]]
    # The first entrant is the model's own choice, so each time went to the right configuration.
    assert regrets([merge_races(site)], H100) == [1]

    raced.clear()
    assert make(GROUPS["gemm-small"], spec, tmp_path, tune=True).notes == ()
    assert not raced and read_races(tmp_path / RACES) == [site]

    assert make(GROUPS["random"], spec, tmp_path / "held-out", tune=True).notes == ()
    assert raced and not (tmp_path / "held-out" / RACES).exists()


def test_groups_with_torch_compile_come_last_and_untuned_plans_race_beside_their_own(monkeypatch, tmp_path):
    call, made_up, calls, jobs = Worker.call, report(), [], {}

    def scripted(worker, seconds, method, *arguments):
        if getattr(FiguresWorker, method.__name__, None) is not method:
            return call(worker, seconds, method, *arguments)
        calls.append(method.__name__)
        if method == FiguresWorker.admit:
            (jobs[worker],) = arguments
            return case()
        if method == FiguresWorker.race:
            return [
                replace(case(), timings=tuple(timing(side, 10.0) for side in (OURS, *jobs[worker].peers)))
            ]
        return getattr(made_up, method.__name__, None)

    monkeypatch.setattr(Worker, "call", scripted)
    late = Group("late", "", lambda: [product_spec(16, 256, 256)], (CUBLASLT, COMPILED))
    early = Group("early", "", lambda: [product_spec(16, 256, 512)], (CUBLASLT,), held_out=True)
    (first, held_out), (last, compiled) = measure_groups([late, early], GPU, tmp_path, False, pytest.fail)
    assert (first, last) == (early, late)
    assert (
        " ".join(calls) == "load ceilings set_untuned admit race environment rehearse admit race environment"
    )
    assert [each.side for each in held_out.cases[0].timings] == [OURS, CUBLASLT]
    assert held_out.cases[0].untuned.side == UNTUNED
    assert [each.side for each in compiled.cases[0].timings] == [OURS, CUBLASLT, COMPILED]
