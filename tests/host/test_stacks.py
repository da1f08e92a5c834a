"""A weight whose experts are separate tensors loads as their stack does."""

from dataclasses import replace

import numpy as np
import pytest

from kimectl import InputError
from kimectl.base.dtypes import DType
from kimectl.base.tensors import Quantization, Weight
from kimectl.checkpoints.loading import load_values
from kimectl.spec.check import check_spec
from kimectl.tensorio.safetensors import write_tensors
from kimectl.tensorio.values import quantization_error, whole

WEIGHT = Weight("w", (12, 5, 64), DType.F16, "experts.*.weight")
STACK = (np.random.default_rng(0).normal(size=WEIGHT.shape).T * np.arange(1, 13)).T.astype(np.float32)


def apart(stack, suffix=""):
    return {f"experts.{index}.weight{suffix}": layer for index, layer in enumerate(stack)}


@pytest.fixture
def load(tmp_path):
    def load(weight, tensors):
        path = tmp_path / f"{len(tensors)}.safetensors"
        write_tensors(path, tensors)
        return load_values([weight], path)["w"]

    return load


@pytest.mark.parametrize("quantization", [None, Quantization("int4", 32)])
def test_any_rows_are_those_of_the_stack(load, quantization):
    weight = replace(WEIGHT, quantization=quantization)
    values, expected = load(weight, apart(STACK)), load(weight, {"w": STACK})
    for rows in (0, 60), (3, 4), (4, 16), (5, 10), (59, 60):
        np.testing.assert_array_equal(values.rows(*rows), expected.rows(*rows))
    assert quantization_error(values) == quantization_error(expected)


def test_each_expert_brings_its_own_scales(load):
    codes, scales = STACK.astype(np.int8), np.arange(1, 13, dtype=np.float32).reshape(12, 1)
    weight = replace(WEIGHT, quantization=Quantization("int8", 64))
    values = load(weight, apart(codes) | apart(scales, "_scale"))
    np.testing.assert_array_equal(whole(weight, values), codes * scales[..., None])
    assert quantization_error(values) is None
    declared = Weight("w", (12, 5), DType.F32, "experts.*.weight_scale")
    np.testing.assert_array_equal(
        whole(declared, load(declared, apart(scales, "_scale"))), scales.repeat(5, 1)
    )


def test_errors_name_the_expert(load):
    with pytest.raises(InputError, match=r"lacks 1 of 1 weights:\n.*'experts\.12\.weight'"):
        load(replace(WEIGHT, shape=(2**24, 5, 64)), apart(STACK))
    with pytest.raises(InputError, match=r"'experts\.7\.weight'\) needs shape \[5, 64\], not \[4, 64\]"):
        load(WEIGHT, apart(STACK) | {"experts.7.weight": STACK[7, :4]})


def test_a_partial_refit_takes_all_of_a_stack_or_none(tmp_path):
    weights, path = [WEIGHT, Weight("b", (5, 64), DType.F16, "b")], tmp_path / "some.safetensors"
    write_tensors(path, {"b": STACK[0]})
    assert list(load_values(weights, path, partial=True)) == ["b"]
    write_tensors(path, {"b": STACK[0]} | apart(STACK[:3]))
    with pytest.raises(InputError, match=r"'experts\.3\.weight'"):
        load_values(weights, path, partial=True)


@pytest.mark.parametrize("fields", [{"shape": [4]}, {"shape": [4, 4], "transpose": True}])
def test_what_cannot_be_a_stack_is_a_spec_error(fields):
    document = {"dtype": "f16", "inputs": {"x": [4]}, "ops": {"y": "x * w"}}
    with pytest.raises(InputError, match="stacks tensors along a first axis"):
        check_spec(document | {"weights": {"w": fields | {"from": "e.*"}}}, "spec")
