"""Two weights with one source are stored once."""

import numpy as np
import pytest

import kimectl
from kimectl.plan.file import read_plan
from kimectl.spec.check import check_spec
from kimectl.spec.load import load_spec
from kimectl.tensorio.safetensors import write_tensors

SOURCE = "layers.{layer}.weight"
LINES = {"y": "linear(relu(linear(x, encode)), decode)"}


def matrix(seed):
    return np.random.default_rng(seed).standard_normal((32, 64), np.float32)


def wanted(x, w):
    return np.maximum(x @ w.T, 0) @ w


@pytest.fixture
def spec(write_spec):
    def spec(**decode):
        weights = {
            "encode": {"shape": [32, 64], "from": SOURCE},
            "decode": {"shape": [64, 32], "from": SOURCE, "transpose": True} | decode,
        }
        dims = {"layer": 0, "other": 0}
        return write_spec(dtype="f32", dims=dims, inputs={"x": [4, 64]}, weights=weights, ops=LINES)

    return spec


def test_the_file_and_the_device_hold_one_copy(spec, tmp_path):
    write_tensors(tmp_path / "w.safetensors", {"layers.0.weight": matrix(0)})
    kimectl.compile(spec(), weights=tmp_path / "w.safetensors", arch="sm_90a").save(tmp_path / "p.kime")
    plan, x = read_plan(tmp_path / "p.kime"), matrix(1)[:4]
    assert list(plan.values) == ["encode"] and plan.programs[0].weight_bytes == matrix(0).nbytes
    np.testing.assert_allclose(kimectl.load(plan, "cpu")(x), wanted(x, matrix(0)), rtol=1e-4, atol=1e-4)


@pytest.mark.parametrize("keys", [["encode"], ["decode"], ["encode", "decode"], ["layers.0.weight"]])
def test_either_name_refits_it(spec, keys):
    plan, x = kimectl.load(kimectl.compile(spec(), arch="sm_90a"), "cpu"), matrix(1)[:4]
    plan.refit({key: matrix(2) for key in keys})
    np.testing.assert_allclose(plan(x), wanted(x, matrix(2)), rtol=1e-4, atol=1e-4)


def test_different_values_for_the_two_names_are_refused(spec):
    plan = kimectl.load(kimectl.compile(spec(), arch="sm_90a"), "cpu")
    with pytest.raises(kimectl.InputError, match="'encode' and 'decode' differ"):
        plan.refit({"encode": matrix(2), "decode": matrix(3)})


def test_names_that_a_refit_could_part_stay_two_weights(spec):
    assert len(load_spec(spec(**{"from": "layers.{other}.weight"})).weights) == 2


def test_a_stored_spec_that_does_not_say_so_keeps_both(spec):
    document = load_spec(spec()).document
    assert len(check_spec(document, "new").weights) == 1
    del document["weights"]["decode"]["same_as"]
    assert len(check_spec(document, "older").weights) == 2


@pytest.mark.parametrize(
    ("keys", "message"),
    [
        ({"same_as": "encod"}, "did you mean 'encode'"),
        ({"same_as": "encode", "dtype": "f16"}, "differ in their"),
    ],
)
def test_same_as_must_name_a_like_weight(spec, keys, message):
    with pytest.raises(kimectl.InputError, match=message):
        load_spec(spec(**keys))
