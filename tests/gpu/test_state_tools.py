"""Verifying, tuning and timing plans with state."""

import json
from dataclasses import replace

import pytest

import kimectl
from kimectl.bench.report import read_report
from kimectl.plan.launch import Pointer
from kimectl.spec.check import check_spec
from kimectl.verify.once import with_random_weights
from kimectl.verify.tools import DeviceTools
from tests.gpu.checks import assert_right, choice_faults, state_fault, verified_faults
from tests.gpu.test_verification import disagreements
from tests.paged_specs import DECODER, RUNNING, document
from tests.state_cases import cached, mixture, paged_call, sampler

STEPS = {"tokens": 4, "sequences": 4}, {"tokens": 77, "sequences": 3}, {"tokens": 2, "sequences": 3}


def compiled(spec):
    return kimectl.compile(spec, warn=lambda message: None)


def with_steps(plan, change):
    (program,) = plan.programs
    buckets = tuple(replace(each, steps=tuple(change(each.steps))) for each in program.buckets)
    return replace(plan, programs=(replace(program, buckets=buckets),))


def test_the_reference_on_the_device_agrees_with_numpy():
    tools, small = DeviceTools(), {"tokens": 9, "sequences": 3}
    calls = [
        (cached(each), dims)
        for each in ("causal=True", "causal=True, window=5, softcap=2")
        for dims in (small, STEPS[2])
    ]
    calls += [
        (document(DECODER, layers=1), STEPS[0]),
        (document(RUNNING), {"rows": 3}),
        (sampler(300), {"rows": 9}),
    ]
    calls += [(mixture(each), {"tokens": 9}) for each in ("top_k=2", "top_k=3, normalize=True")]
    assert [each for spec, dims in calls for each in disagreements(tools, check_spec(spec, ""), dims)] == []


def test_right_plans_are_verified():
    assert verified_faults(compiled(document(DECODER)), *STEPS) == {}
    assert verified_faults(compiled(document(RUNNING)), {"rows": 3}) == {}
    assert verified_faults(compiled(mixture()), {"tokens": 9}) == {}
    assert verified_faults(compiled(sampler(300)), {"rows": 9}) == {}


def test_state_that_is_updated_twice_is_found_though_the_outputs_are_right():
    late = document(RUNNING) | {
        "ops": {"y": "x + gain * total", "total": "0.5 * total + step"},
        "outputs": ["y"],
    }
    twice = with_steps(compiled(late), lambda steps: (*steps, steps[-1]))
    assert "'total@1' is wrong" in verified_faults(twice, {"rows": 3})["{'rows': 3}"]


def test_a_cache_that_is_given_other_values_is_found(gpu):
    def swapped(steps):
        for step in steps:
            arguments = (Pointer("k") if each == Pointer("v") else each for each in step.launch.arguments)
            yield replace(step, launch=replace(step.launch, arguments=tuple(arguments)))

    plan = with_random_weights(compiled(cached()))
    tensors = paged_call(check_spec(plan.spec, ""), [3, 0, 1], [7, 0, 9])
    assert state_fault(plan, gpu, tensors) == ""
    assert "'cache@1' is wrong" in state_fault(with_steps(plan, swapped), gpu, tensors)
    assert "'cache@1' is wrong" in str(verified_faults(with_steps(plan, swapped), STEPS[0]))


def test_the_tuner_accepts_each_launch_that_touches_state(gpu):
    for spec in document(DECODER, layers=2, sequences=[4]), document(RUNNING):
        touches = lambda site: any(each.role == "state" for each in site.task.operands)  # noqa: E731
        assert choice_faults(check_spec(spec, ""), gpu, touches) == {}


def test_a_tuned_decoder_is_right(monkeypatch):
    for name, value in {"_CANDIDATES": 2, "_MINOR_CANDIDATES": 1, "_SIBLINGS": 0, "_LEADERS": 1}.items():
        monkeypatch.setattr(f"kimectl.tune.tuner.{name}", value)
    warnings = []
    plan = kimectl.compile(document(DECODER, tokens=[4], layers=4), tune=True, warn=warnings.append)
    assert not [each for each in warnings if "rejected" in each]
    assert all(step.tuned for bucket in plan.programs[0].buckets for step in bucket.steps)
    assert_right(plan, STEPS[0], {"tokens": 3, "sequences": 1})


@pytest.mark.parametrize(
    "spec",
    [document(DECODER, tokens=[4], sequences=[4], layers=1), document(RUNNING, rows=[4])],
    ids=["decoder", "running"],
)
def test_bench_takes_state(spec, cli, write_spec, tmp_path):
    done = cli("bench", write_spec(**spec), "--lines", "--against", "none", "--json", "r.json")
    assert done.returncode == 0, done.stdout + done.stderr
    whole, *lines = read_report(tmp_path / "r.json").cases
    assert "pages" not in whole.dims and len(lines) > 1 and all(case.timings for case in (whole, *lines))


def test_profile_takes_a_decoder(cli, write_spec, tmp_path):
    spec = write_spec(**document(DECODER, tokens=[4], sequences=[4], layers=1))
    done = cli("profile", spec, "--json", "p.json")
    assert done.returncode == 0, done.stdout + done.stderr
    assert json.loads((tmp_path / "p.json").read_text())["cases"][0]["launches"]


def test_the_gate_and_the_costs_of_serving_take_a_decoder(cli, write_spec, tmp_path):
    spec = write_spec(**document(DECODER, tokens=[4], sequences=[4], layers=1))
    done = cli("gate", spec, spec, "--max-slowdown", "50%", "--max-processes", 6)
    assert done.returncode == 0 and "cases measured" in done.stderr, done.stdout + done.stderr
    done = cli("bench", spec, "--serving", "--json", "serving.json")
    assert done.returncode == 0, done.stdout + done.stderr
    costs = json.loads((tmp_path / "serving.json").read_text())["costs"]
    assert costs and all(each["us"] > 0 for each in costs)


def test_a_torch_module_keeps_state_on_the_gpu():
    import torch

    from kimectl.torch import PlanModule

    module = PlanModule(compiled(document(RUNNING)))
    step, x = torch.ones(256, device="cuda"), torch.zeros(1, 256, device="cuda")
    module.refit({"gain": step})
    run = torch.compile(lambda: (module(step, x), module(4 * step, x)), backend="aot_eager", fullgraph=True)
    with torch.inference_mode():
        assert [each[0, 0].item() for _ in range(2) for each in run()] == [1, 4.5, 3.25, 5.625]
