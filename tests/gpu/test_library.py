"""Plans that call cuBLASLt."""

import numpy as np
import pytest

import kimectl
from kimectl.measure.timing import plan_replay
from kimectl.plan.launch import WORKSPACE_BYTES
from kimectl.spec.check import check_spec
from kimectl.tensorio.values import whole
from kimectl.verify.once import random_inputs
from kimectl.verify.plan_under_test import PlanUnderTest
from kimectl.verify.reference import DeviceReference
from kimectl.verify.tools import DeviceTools
from tests.gpu.checks import assert_right
from tests.gpu.serving_plans import captured, on_gpu, on_host
from tests.library_plans import PRODUCTS, library_plan

# The library's calls come after, before and between our kernels. With this K it may split the sum.
CHAIN = {
    "dtype": "f16",
    "dims": {"m": [4, 70]},
    "inputs": {"x": ["m", 128]},
    "weights": {"gamma": [128], "up": [4096, 128], "b": [4096], "down": [128, 4096]},
    "ops": {
        "n": "rms_norm(x, gamma)",
        "h": "relu(linear(n, up) + b)",
        "d": "linear(h, down)",
        "y": "rms_norm(d + x, gamma)",
    },
}


@pytest.mark.parametrize("name", PRODUCTS)
def test_a_product_is_right_at_any_size(gpu, name):
    assert_right(library_plan(PRODUCTS[name], gpu.target), {"m": 70}, {"m": 1}, {"m": 33})


@pytest.mark.parametrize("rank", [0, 5])
def test_a_chain_is_right_in_each_bucket_and_when_it_is_replayed(gpu, rank):
    assert_right(library_plan(CHAIN, gpu.target, rank), {"m": 70}, {"m": 3}, {"m": 3}, {"m": 3}, {"m": 0})


def test_a_capture_needs_no_warm_up_and_follows_a_refit(gpu):
    import torch

    plan = library_plan(CHAIN, gpu.target)
    host = random_inputs(plan, {"m": 9})
    down = -whole(plan.weights[-1], plan.values["down"])
    with kimectl.load(plan) as loaded, kimectl.load(plan, "cpu") as reference:
        given = on_gpu(host)
        out = {"y": torch.empty_like(given["x"])}
        graph = captured(lambda: loaded(given, out=out))
        assert loaded.memory.scratch == WORKSPACE_BYTES
        for _ in range(2):
            graph.replay()
            np.testing.assert_allclose(on_host(out["y"]), reference(host), rtol=0.02, atol=0.02)
            assert all(torch.equal(loaded(given), out["y"]) for _ in range(3))
            for each in (loaded, reference):
                each.refit({"down": down}, partial=True)


def test_it_takes_tensors_that_are_aligned_to_only_16_bytes(gpu):
    import torch

    with kimectl.load(library_plan(PRODUCTS["bias"], gpu.target)) as loaded:
        x = torch.randn(8 + 70 * 136, dtype=torch.float16, device="cuda")[8:].view(70, 136)
        y = x.new_empty(8 + 70 * 72)[8:].view(70, 72)
        torch.testing.assert_close(loaded(x, out=y), loaded(x.clone()), rtol=0.002, atol=0.002)


def test_the_benchmark_verifies_and_replays_it_inside_its_guard_bands(gpu):
    plan = library_plan(CHAIN, gpu.target)
    tested = PlanUnderTest(
        plan, DeviceReference(DeviceTools(), check_spec(plan.spec, plan.name), {"m": 70}), 0
    )
    assert tested.verify().fault == ""
    replay = plan_replay(tested)
    replay.launch()
    assert tested.guarded.judge(tested.tolerances).fault == ""


def test_it_competes_in_tuning(write_spec):
    spec, warnings = write_spec(**PRODUCTS["bias"], dims={"m": [9]}, cublaslt=True), []
    tuned = kimectl.compile(spec, tune=True, warn=warnings.append)
    assert warnings == []
    assert_right(tuned, {"m": 9}, {"m": 2})
