"""The reference on the device against NumPy's, and faulty plans against both."""

from dataclasses import replace

import numpy as np
import pytest

from kimectl.base.sizes import resolve
from kimectl.ir.evaluation import run_definitions
from kimectl.passes import fold
from kimectl.plan.launch import Pointer
from kimectl.runtime.arrays import download, upload
from kimectl.spec.check import check_spec
from kimectl.verify.plan_under_test import PlanUnderTest
from kimectl.verify.reference import DeviceReference
from kimectl.verify.tolerance import compare_arrays, line_tolerance
from kimectl.verify.tools import DeviceTools
from tests.deep_specs import MUTATIONS, deep_document, mutated_plan
from tests.family_cases import cases
from tests.host.awkward_specs import AWKWARD, spec_of
from tests.random_specs import KINDS, random_spec


@pytest.fixture(scope="module")
def tools():
    return DeviceTools()


def values_of(reference):
    values = {}
    for name, stored in reference.tensors.items():
        values[name] = np.empty(resolve(stored.shape, reference.all_dims), stored.dtype.numpy)
        download(values[name], reference.address(name), reference.tools.stream.handle)
    return values


def disagreements(tools, spec, dims):
    """Both compute in f64, so only a rare tie can differ."""
    reference = DeviceReference(tools, spec, dims)
    values = values_of(reference)
    for name, line in reference.lines.items():
        ((_, wanted),) = run_definitions([line], values, dims)
        wanted = wanted.astype(np.float64)
        near = np.isclose(values[name].astype(np.float64), wanted, rtol=1e-6, atol=1e-9, equal_nan=True)
        if (~near).sum() > 0.01 * near.size or (
            not near.all() and compare_arrays(values[name], wanted, line_tolerance(line)).inner().fault
        ):
            yield f"'{name}' of {spec.document} at {dims}"


def test_the_reference_on_the_device_agrees_with_numpy(tools):
    specs = [spec for group in cases().values() for spec in group] + [
        spec_of(ops) for ops, _ in AWKWARD.values()
    ]
    calls = [(spec, spec.buckets[0]) for spec in specs]
    for document, sizes in map(random_spec, range(10 * len(KINDS))):
        calls += [(check_spec(document, "random"), dims) for dims in sizes if 0 not in dims.values()][:1]
    assert [each for spec, dims in calls for each in disagreements(tools, spec, dims)] == []


def subject_of(tools, plan, dims):
    return PlanUnderTest(
        plan, DeviceReference(tools, check_spec(plan.spec, plan.name), dims), rotation_bytes=0
    )


@pytest.mark.parametrize("mutation", MUTATIONS)
def test_one_wrong_line_of_a_deep_plan_is_named(tools, write_spec, cli, tmp_path, mutation):
    line, wrong = MUTATIONS[mutation]
    plan = mutated_plan(write_spec, line, wrong)
    assert subject_of(tools, plan, {"t": 16}).verify().fault.startswith(f"line '{line}' is wrong")
    plan.save(tmp_path / "wrong.kime")
    done = cli("run", "wrong.kime", "--check")
    assert done.returncode == 1 and f"line '{line}' is wrong" in done.stderr


@pytest.mark.parametrize("command", [("bench", "--against", "none"), ("gate", "wrong.kime"), ("profile",)])
def test_every_command_that_times_refuses_a_deep_plan_with_a_wrong_line(write_spec, cli, tmp_path, command):
    line, wrong = MUTATIONS["zeroed weight"]
    mutated_plan(write_spec, line, wrong).save(tmp_path / "wrong.kime")
    done = cli(*command, "wrong.kime")
    assert done.returncode == 1 and f"line '{line}' is wrong" in done.stdout + done.stderr


def test_a_launch_that_reads_another_layers_weight_is_named(tools, compile_spec):
    plan = compile_spec(**deep_document())
    (program,) = plan.programs

    def redirected(step):
        arguments = (Pointer("b8") if each == Pointer("b9") else each for each in step.launch.arguments)
        return replace(step, launch=replace(step.launch, arguments=tuple(arguments)))

    bucket = replace(program.buckets[0], steps=tuple(map(redirected, program.buckets[0].steps)))
    wrong = replace(plan, programs=(replace(program, buckets=(bucket,)),))
    assert subject_of(tools, wrong, {"t": 16}).verify().fault.startswith("line 'x10' is wrong")


def test_a_right_deep_plan_passes_and_its_output_is_held_to_the_measured_drift(
    tools, compile_spec, cli, tmp_path
):
    plan = compile_spec(**deep_document())
    tested = subject_of(tools, plan, {"t": 16})
    assert tested.verify().fault == ""
    output = values_of(tested.guarded.reference)["x32"]
    off = (output.astype(np.float32) * 1.12).astype(output.dtype)
    upload(tested.guarded.rotation[0]["x32"], off, tools.stream.handle)
    assert "'x32' is wrong" in tested.guarded.judge(tested.tolerances).fault
    plan.save(tmp_path / "right.kime")
    assert "the check passed" in cli("run", "right.kime", "--check").stdout


def test_a_wrong_fold_does_not_reach_the_reference(tools, compile_spec, monkeypatch):
    def without_the_mean(norm, right=fold._scale_and_shift):
        return right(norm.with_args(norm.args[0], norm.args[4], *norm.args[2:]))

    monkeypatch.setattr(fold, "_scale_and_shift", without_the_mean)
    weights = {name: [64] for name in ("mean", "var", "gamma", "beta")}
    plan = compile_spec(
        inputs={"x": [8, 64]}, weights=weights, ops={"y": "batch_norm(x, mean, var, gamma, beta)"}
    )
    assert subject_of(tools, plan, {}).verify().fault.startswith("'y' is wrong")


def test_masked_scores_and_rounded_codes_may_be_inner_lines(tools, compile_spec):
    ops = {
        "masked": "x - exp(clamp(x - 1, min=0) * 1e30)",
        "p": "softmax(masked)",
        "s": "cast(amax(p, keepdims=True) / 127, f32)",
        "q": "cast(p / s, i8)",
        "y": "q * s",
    }
    plan = compile_spec(inputs={"x": [2048, 256]}, ops=ops)
    tested = subject_of(tools, plan, {})
    assert np.isinf(values_of(tested.guarded.reference)["masked"].astype(np.float32)).any()
    assert tested.verify().fault == ""
