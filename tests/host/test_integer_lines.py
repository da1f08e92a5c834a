"""Lines of integers alone are i32, whatever the spec's float dtype."""

import json

import numpy as np
import pytest

from kimectl.base.errors import InputError
from kimectl.ir.evaluation import run_graph
from kimectl.passes.pipeline import lower
from kimectl.spec.check import check_spec
from kimectl.spec.load import load_spec
from tests.documents import typed

INPUTS = {
    "ids": typed("i32", 4, 16),
    "q": typed("i8", 4, 16),
    "pixels": typed("u8", 4, 16),
    "x": [4, 16],
    "ends": typed("i32", 2),
}
WEIGHTS = {"w": [4, 16], "codes": typed("i8", 4, 16), "experts": typed("i8", 2, 4, 16)}


def kernel(declared):
    entry = {
        "source": "k.cu",
        "function": "k",
        "output": [4, 16],
        "arguments": ["out", "a"],
        "reference": "a",
    }
    return {"k": entry | {"inputs": declared, "grid": [1], "block": [64]}}


@pytest.fixture
def load(tmp_path):
    def load(ops, dtype="bf16", **sections):
        document = {"dtype": dtype, "dims": {"n": 16}, "inputs": INPUTS, "weights": WEIGHTS, "ops": ops}
        (path := tmp_path / "spec.yaml").write_text(json.dumps(document | sections, indent=1))
        return load_spec(path)

    return load


def dtypes(spec):
    return [str(line.output.dtype) for line in spec.lines]


def dtype_in_a_block(load, line):
    return str(load({"once": {"repeat": 1, "ops": {"z": line}}, "y": "x"}).graph.definitions[0].output.dtype)


@pytest.mark.parametrize("dtype", ["bf16", "f16", "f32"])
def test_ids_are_exact_through_several_lines(load, dtype):
    ids = np.full((4, 16), 30521, np.int32)
    spec = load({"next": "ids + 1", "y": "next * 1001 - n"}, dtype)
    result = run_graph(spec.graph, {"ids": ids})["y"]
    assert result.dtype == np.int32
    assert (result == 30_552_506).all()


@pytest.mark.parametrize(
    "line",
    [
        "-ids",
        "(ids * q).T",
        "ids * 2 ** 3",
        "sum(pixels, axis=-1, keepdims=True)",
        "clamp(abs(ids), min=0, max=inf)",
        "amax(relu(q))",
        "linear(q, codes)",
        "linear(q, codes, sum(ids))",
        "q @ codes.T + 1",
        "grouped_linear(q, experts, ends)",
        "cast(x, i32) + 1",
    ],
)
def test_a_line_of_integers_is_i32(load, line):
    assert dtypes(load({"y": line})) == ["i32"] == [dtype_in_a_block(load, line)]


@pytest.mark.parametrize(
    "line",
    [
        "ids * 1.0",
        "ids / 1",
        "ids * (4 / 2)",
        "ids * sqrt(n)",
        "ids * 2 ** -1",
        "ids + x",
        "mean(ids)",
        "clamp(ids, max=2.5)",
        "linear(pixels - 128, w)",
        "linear(pixels - 128, codes - 1)",
        "cast(ids + 1, bf16)",
    ],
)
def test_a_float_anywhere_makes_it_the_specs_dtype(load, line):
    assert dtypes(load({"y": line})) == ["bf16"] == [dtype_in_a_block(load, line)]


def test_a_spec_whose_dtype_holds_integers_keeps_it(load):
    assert [*dtypes(load({"y": "q + 1"}, "f64")), *dtypes(load({"y": "q + 1"}, "i8"))] == ["f64", "i8"]


def test_a_line_that_only_feeds_floats_stays_a_float(load):
    assert dtypes(load({"h": "pixels - 128", "y": "linear(h, w) + h @ w.T"})) == ["bf16", "bf16"]
    assert dtypes(load({"h": "ids + 1", "y": "k(h)"}, kernels=kernel({"a": [4, 16]}))) == ["bf16", "bf16"]
    with pytest.raises(InputError, match=r"cast\(h, bf16\)"):
        load({"h": "ids + 1", "y": "linear(h, w)"}, outputs=["h", "y"])


def test_a_kernel_that_declares_i32_takes_such_a_line(load):
    spec = load({"h": "ids + 1", "y": "k(h)"}, kernels=kernel({"a": typed("i32", 4, 16)}))
    assert dtypes(spec) == ["i32", "bf16"]


@pytest.mark.parametrize("ops", [{"y": "k(ids + 1)"}, {"h": "ids + 1", "y": "k(h)"}])
def test_a_kernel_that_declares_no_dtype_is_not_given_a_guess(load, ops):
    with pytest.raises(InputError, match=r"spec.yaml:\d+: .* input 'a' has no dtype"):
        load(ops, kernels=kernel(["a"]))


def test_a_product_does_not_round_i32_values_unasked(load):
    with pytest.raises(InputError, match=r"`ids \+ 1` is computed from i32 values"):
        load({"y": "(ids + 1) @ (ids - 1).T"})


def test_a_stored_spec_means_what_its_plan_computes(load):
    spec = load({"y": "ids + 1"})
    assert dtypes(check_spec(spec.document, "new")) == ["i32"]
    assert dtypes(check_spec(spec.document | {"ops": {"y": "ids + 1"}}, "older")) == ["bf16"]


@pytest.mark.parametrize(
    "line", ["q * q * q * pixels + 1", "sum(q * pixels * 999) + amax(q)", "sum(ids) + sum(q)"]
)
def test_no_launch_or_scratch_value_is_f32(load, line):
    tasks = lower(load({"y": line})).tasks
    assert {str(task.real) for task in tasks} == {"f64"}
    assert {str(task.output.dtype) for task in tasks} <= {"f64", "i32"}
