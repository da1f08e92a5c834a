"""Launches that several lines share."""

import json

import numpy as np
import pytest

import kimectl
from kimectl.verify.host_check import HostCheck
from kimectl.verify.once import random_inputs, with_random_weights
from tests.fused_specs import FUSED, SIBLINGS, random_graph
from tests.gpu.checks import assert_every_kind_is_right


def outputs_of(plan, inputs):
    with kimectl.load(plan) as loaded:
        result = loaded(inputs)
    return result if isinstance(result, dict) else {plan.outputs[0].name: result}


def assert_verified(plan, gpu, *sizes):
    for size in sizes:
        inputs = random_inputs(plan, {"m": size})
        assert HostCheck(plan, inputs).verify(outputs_of(plan, inputs), gpu).fault == ""


@pytest.mark.parametrize("name", FUSED)
@pytest.mark.parametrize("portable", [False, True])
def test_a_fused_plan_is_right(write_spec, gpu, name, portable):
    arch = gpu.target.name.removesuffix("a") if portable else gpu.target.name
    assert_verified(
        with_random_weights(kimectl.compile(write_spec(**FUSED[name].document), arch=arch)), gpu, 150, 3
    )


@pytest.mark.parametrize("seed", range(24))
def test_a_random_graph_is_right(compile_spec, gpu, seed):
    assert_verified(with_random_weights(compile_spec(**random_graph(seed))), gpu, 7)


@pytest.mark.parametrize(
    ("name", "m"),
    [("qkv with an epilogue each", 120), ("qkv in whole tiles", 4500), ("qkv in int4", 40)],
)
def test_every_kind_of_configuration_is_right_for_siblings(write_spec, gpu, name, m):
    assert_every_kind_is_right(write_spec(**SIBLINGS[name].document | {"dims": {"m": [m]}}), gpu, m)


@pytest.mark.parametrize("name", ["swiglu, one op a line", "a layer, one op a line", "a decoder's block"])
def test_fusing_changes_no_bit(compile_spec, name):
    document = FUSED[name].document | {"batch_invariant": True}
    fused = with_random_weights(compile_spec(**document))
    apart = with_random_weights(compile_spec(**document | {"outputs": list(document["ops"])}))
    assert len(apart.programs[0].buckets[0].steps) > len(fused.programs[0].buckets[0].steps)
    inputs = random_inputs(fused, {"m": 77})
    wanted = outputs_of(apart, inputs)
    for output, array in outputs_of(fused, inputs).items():
        np.testing.assert_array_equal(array, wanted[output])


def test_a_refit_computes_the_folds_again(compile_spec):
    plan = with_random_weights(compile_spec(**FUSED["an adapter merged at load"].document))
    inputs, new = random_inputs(plan, {"m": 9}), {"b": np.zeros((136, 16), np.float32)}
    results = []
    for device in ("cuda", "cpu"):
        with kimectl.load(plan, device) as loaded:
            loaded.refit(new, partial=True)
            results.append(loaded(inputs).astype(np.float32))
    np.testing.assert_allclose(*results, rtol=0.02, atol=0.02)


def test_tuning_and_timing_by_lines_take_fused_launches(write_spec, cli, tmp_path):
    document = FUSED["a decoder's block"].document
    ops = document["ops"] | {"q": "linear(y, gate) * 2", "k": "exp(linear(y, up))", "z": "softmax(q * k)"}
    path = write_spec(**document | {"ops": ops, "outputs": ["z", "q", "k"], "dims": {"m": [16]}})
    done = cli("bench", path, "--tune", "--lines", "--against", "torch", "--json", "report.json")
    assert done.returncode == 0 and "rejected" not in done.stderr, done.stdout + done.stderr
    whole, *lines = json.loads((tmp_path / "report.json").read_text())["cases"]
    assert [case["line"] for case in lines] == ["s, n", "h", "y", "q, k", "z"]
    assert whole["ratio"] and not whole["notes"]
