"""Convolutions, their gradients and poolings, against the NumPy reference."""

import random

import numpy as np
import pytest

import kimectl
from kimectl.bench.accuracy import output_tolerance
from kimectl.bench.once import random_inputs, with_random_weights
from kimectl.bench.oracle import Oracle
from kimectl.bench.station import Station
from kimectl.bench.subject import Subject
from kimectl.plan.file import read_plan
from kimectl.plan.weights import whole
from kimectl.spec.check import check_spec
from tests.gpu.checks import assert_every_kind_is_right, assert_right, expected, faults

pytestmark = pytest.mark.filterwarnings("ignore:.*no tensor-core kernel")

NETWORK = {
    "dtype": "f16",
    "dims": {"n": [2, 5]},
    "inputs": {"x": {"shape": ["n", 3, 37, 30], "layout": "nchw"}},
    "weights": {"stem": [40, 3, 7, 7], "w": [40, 40, 3, 3], "v": [24, 40, 1, 1]}
    | {name: [40] for name in ("mu", "var", "gamma", "beta")},
    "ops": {
        "a": "relu(batch_norm(conv2d(x, stem, stride=2, padding=3), mu, var, gamma, beta))",
        "p": "max_pool2d(a, 3, stride=2, padding=1)",
        "b": "relu(conv2d(p, w, padding=1) + beta + p)",
        "c": "conv2d(b, v)",
        "y": "cast(mean(c, axis=[1, 2]), f32)",
    },
    "outputs": ["c", "y"],
}


def random_geometry(seed):
    """All three directions of one convolution, as a spec."""
    rng = random.Random(seed)
    axes, groups = 1 + seed % 3, 1
    channels, filters = (72, 24, 128, 20, 3, 1, 16)[seed % 7], rng.choice((5, 24, 136))
    if seed % 5 == 4:
        groups = rng.choice([each for each in (2, 4, channels) if channels % each == 0])
        filters = groups * rng.choice((1, 3))
    taps, stride, dilation = ([rng.randint(1, most) for _ in range(axes)] for most in (4, 3, 2))
    padding = [rng.randint(0, 2) for _ in range(axes)]
    reach = [(count - 1) * step + 1 for count, step in zip(taps, dilation, strict=True)]
    size = [side + rng.randint(0, (90, 14, 5)[axes - 1]) for side in reach]
    out = [(size[i] + 2 * padding[i] - reach[i]) // stride[i] + 1 for i in range(axes)]
    options = f"stride={stride}, padding={padding}, dilation={dilation}, groups={groups}"
    return {
        "dtype": rng.choice(("f16", "bf16")),
        "dims": {"n": [5]},
        "inputs": {"x": ["n", *size, channels], "dy": ["n", *out, filters]},
        "weights": {name: [filters, channels // groups, *taps] for name in ("w", "v")} | {"b": [filters]},
        "ops": {
            "y": f"relu(conv{axes}d(x, w, {options}) + b) + dy",
            "dx": f"conv{axes}d_dgrad(dy, v, {options}, size={size})",
            "dw": f"conv{axes}d_wgrad(x, dy, {options}, size={taps})",
        },
        "outputs": ["y", "dx", "dw"],
    }


@pytest.mark.parametrize("seed", range(21))
def test_random_geometries(compile_spec, seed):
    assert_right(compile_spec(**random_geometry(seed)), {"n": 5}, {"n": 1}, {"n": 0})


@pytest.mark.parametrize(("batch", "side"), [(3, 9), (24, 41)])
def test_every_kind_of_configuration_is_right(write_spec, gpu, batch, side):
    spec = write_spec(
        dims={"m": [batch]},
        inputs={"x": ["m", side, side + 2, 72]},
        weights={"w": [136, 72, 3, 2]},
        ops={"y": "conv2d(x, w, stride=[1, 2], padding=[1, 0])"},
    )
    assert_every_kind_is_right(spec, gpu, batch)


@pytest.mark.parametrize("options", ["stride=9", "dilation=[1, 300]", "padding=[130, 0], stride=8"])
def test_geometries_past_tma(compile_spec, options):
    plan = compile_spec(
        inputs={"x": [2, 11, 310, 16]}, weights={"w": [8, 16, 2, 2]}, ops={"y": f"conv2d(x, w, {options})"}
    )
    assert_right(plan)


def test_a_small_network(compile_spec):
    assert_right(compile_spec(**NETWORK), {"n": 1}, {"n": 2}, {"n": 5})


def test_filters_and_folded_batch_norms_follow_a_refit_and_are_saved(compile_spec, tmp_path):
    plan = with_random_weights(compile_spec(**NETWORK))
    values = {weight.name: whole(weight, plan.values[weight.name]) for weight in plan.weights}
    changed = {"var": values["var"] * 3, "w": values["w"][::-1].astype(np.float32)}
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


def test_the_benchmark_verifies_a_network(compile_spec):
    plan = compile_spec(**NETWORK)
    spec = check_spec(plan.spec, plan.name)
    verdict = Subject(plan, Oracle(Station(), spec, {"n": 5}), rotation_bytes=0).verify()
    assert verdict.fault == "" and verdict.error < output_tolerance(spec, "y")
