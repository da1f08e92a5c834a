"""Convolutions, their gradients and poolings, against the NumPy reference."""

import numpy as np
import pytest

import kimectl
from kimectl.plan.file import read_plan
from kimectl.spec.check import check_spec
from kimectl.tensorio.values import whole
from kimectl.verify.once import random_inputs, with_random_weights
from kimectl.verify.plan_under_test import PlanUnderTest
from kimectl.verify.reference import DeviceReference
from kimectl.verify.tools import DeviceTools
from tests.gpu.checks import assert_right, expected, faults
from tests.gpu.convolution_checks import assert_configurations_are_right, assert_right_at_every_batch
from tests.gpu.convolutions import GEOMETRIES, NETWORK, SIDE_LINES, convolution, random_convolution
from tests.tolerances import output_tolerance

pytestmark = pytest.mark.filterwarnings("ignore:.*no tensor-core kernel")

# One direction each. Few pixels make the candidates split their sums, and many make them persistent.
CONFIGURED = {
    "forward, few": convolution((9, 11), 72, 136, (3, 2), (1, 2), (1, 0), batch=3, outputs=["y"]),
    "forward, many": convolution((41, 43), 72, 136, (3, 2), (1, 2), (1, 0), batch=24, outputs=["y"]),
    "channelwise": convolution((17, 30), 88, 88, (3, 5), (1, 2), (1, 2), groups=88, batch=3, outputs=["y"]),
    "dgrad, few": convolution((9, 11), 136, 200, (3, 2), padding=(1, 0), batch=3, outputs=["dx"]),
    "dgrad, many": convolution((31, 33), 136, 72, (2, 1), padding=(1, 0), batch=18, outputs=["dx"]),
    "dgrad, strided": convolution((21, 23), 136, 72, (3, 2), (2, 3), (1, 0), batch=12, outputs=["dx"]),
    "wgrad": convolution((21, 23), 72, 136, (3, 2), (1, 2), (1, 0), batch=9, outputs=["dw"]),
    "wgrad, few filters": convolution((21, 23), 200, 40, (1, 2), batch=9, outputs=["dw"]),
}


@pytest.mark.parametrize("seed", range(15))
def test_random_geometries(compile_spec, seed):
    assert_right_at_every_batch(compile_spec, random_convolution(seed))


@pytest.mark.parametrize("name", GEOMETRIES)
def test_chosen_geometries(compile_spec, name):
    assert_right_at_every_batch(compile_spec, GEOMETRIES[name])


@pytest.mark.parametrize("name", SIDE_LINES)
def test_poolings_means_and_copies(compile_spec, name):
    assert_right_at_every_batch(compile_spec, SIDE_LINES[name])


@pytest.mark.parametrize("name", ["3x3", "stem", "depthwise", "f32"])
def test_an_empty_batch_has_a_weight_gradient_of_zero(compile_spec, name):
    assert_right(compile_spec(**GEOMETRIES[name]), {"n": 5}, {"n": 0})


@pytest.mark.parametrize("name", CONFIGURED)
def test_every_kind_of_configuration_is_right(write_spec, gpu, name):
    assert_configurations_are_right(write_spec(**CONFIGURED[name]), gpu.target)


@pytest.mark.parametrize("dtype", ["f16", "bf16", "f32"])
def test_a_pooling_passes_nan_and_never_sees_its_padding(compile_spec, dtype):
    plan = compile_spec(dtype=dtype, inputs={"x": [1, 6, 6, 8]}, ops={"y": "max_pool2d(x, 3, 2, 1)"})
    x = random_inputs(plan, {})["x"]
    x[:] = -abs(x) - 1
    x[0, 1, 4, 3], x[0, :2, :2, 0] = np.nan, -np.inf
    got, wanted = (kimectl.load(plan, *device)(x=x).astype(np.float32) for device in ((), ("cpu",)))
    assert np.isnan(wanted).sum() == 2 and np.array_equal(got, wanted, equal_nan=True)


def test_a_small_network(compile_spec):
    assert_right(compile_spec(**NETWORK), {"n": 1}, {"n": 2}, {"n": 5})


def test_filters_and_folded_batch_norms_follow_a_refit_and_are_saved(compile_spec, tmp_path):
    plan = with_random_weights(compile_spec(**NETWORK))
    values = {weight.name: whole(weight, plan.values[weight.name]) for weight in plan.weights}
    changed = {"var": values["var"] * 3, "w": values["w"][::-1].astype(np.float32), "stem": -values["stem"]}
    inputs = random_inputs(plan, {"n": 2})
    with kimectl.load(plan) as loaded:
        before = loaded(inputs)["c"]
        loaded.refit(changed, partial=True)
        after = loaded(inputs)["c"]
        loaded.save(tmp_path / "refitted.kime")
    saved = read_plan(tmp_path / "refitted.kime")
    for weight in saved.weights:
        assert np.array_equal(whole(weight, saved.values[weight.name]), (values | changed)[weight.name])
    assert faults(saved, [expected(saved, {"n": 2})]) == []
    assert np.array_equal(after, kimectl.load(saved)(inputs)["c"]) and not np.array_equal(after, before)


@pytest.mark.parametrize("name", ["network", "3x3 at stride 2", "odd channels", "stem", "depthwise"])
def test_the_benchmark_verifies_it(compile_spec, name):
    plan = compile_spec(**GEOMETRIES.get(name, NETWORK))
    spec = check_spec(plan.spec, plan.name)
    verdict = PlanUnderTest(plan, DeviceReference(DeviceTools(), spec, {"n": 5}), rotation_bytes=0).verify()
    assert verdict.fault == ""
    assert verdict.error < max(output_tolerance(spec, output.name) for output in spec.outputs)
