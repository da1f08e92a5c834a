"""Plans that hold no cubin for this GPU."""

import pytest

import kimectl
from kimectl.base.targets import TARGETS
from kimectl.runtime.core.device import program_for
from kimectl.spec.check import check_spec
from kimectl.verify.plan_under_test import PlanUnderTest
from kimectl.verify.reference import DeviceReference
from kimectl.verify.tools import DeviceTools
from tests.gpu.serving_plans import MIXED, assert_right, captured, compiled, inputs, on_gpu, poisoned, weights

SPEC = MIXED.replace("[8, 128, 2048]", "[128]")


@pytest.fixture
def older(gpu):
    """A plan whose only code that can run here is PTX."""
    if gpu.capability < (9, 0):
        pytest.skip("no architecture is older than this GPU's")
    plan = compiled(SPEC, "sm_80")
    assert all(kernel.cubin.endswith(b"\n\0") for kernel in program_for(plan, gpu).kernels)
    return plan


def test_ptx_serves_calls_graphs_refits_and_the_benchmark(older, tmp_path):
    with kimectl.load(older) as plan:
        plan.refit(weights(SPEC))
        given, out = on_gpu(inputs(SPEC, 70)), poisoned(SPEC, 70)
        for _ in range(3):
            assert_right(SPEC, plan(given, out=out), given)
        graph = captured(lambda: plan(given, out=out))
        plan.refit(on_gpu(weights(SPEC, 1)))
        graph.replay()
        assert_right(SPEC, out, given, weights(SPEC, 1))
        plan.save(tmp_path / "saved.kime")
    with kimectl.load(tmp_path / "saved.kime") as saved:
        assert saved.key == older.key
        assert_right(SPEC, saved(given), given, weights(SPEC, 1))
    reference = DeviceReference(DeviceTools(), check_spec(older.spec, older.name), {"tokens": 128})
    assert PlanUnderTest(older, reference, 0).verify().fault == ""


def test_run_checks_such_a_plan(older, tmp_path, cli):
    older.save(tmp_path / "older.kime")
    done = cli("run", "older.kime", "--check")
    assert done.returncode == 0, done.stdout + done.stderr


def test_code_for_a_newer_gpu_is_refused_with_both_names(gpu, write_spec):
    newer = [name for name, target in TARGETS.items() if target.capability > gpu.capability]
    if not newer:
        pytest.skip("no architecture is newer than this GPU's")
    plan = kimectl.compile(write_spec(inputs={"x": [4, 8]}, ops={"y": "x + 1"}), arch=newer[0])
    with pytest.raises(kimectl.MachineError, match=f"compiled for {newer[0]}, but the .* is {gpu.arch};"):
        kimectl.load(plan)
