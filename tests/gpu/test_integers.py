"""Arithmetic on integers, and products of 8-bit ones, which are exact."""

import numpy as np
import pytest

import kimectl
from kimectl.verify.once import random_inputs
from tests.documents import typed
from tests.gpu.checks import assert_every_kind_is_right, assert_right
from tests.gpu.product_checks import assert_plain_is_right, assert_refits, both
from tests.host.product_specs import INTEGERS, SCALED, document, narrow

GROWING_NODES = {
    "sum": ("b = Add(a, a)", lambda a: a + a),
    "product": ("b = Mul(a, a)", lambda a: a * a),
    "terms that cancel": ("b = ReduceSum(a)", lambda a: a.sum(keepdims=True)),
}


@pytest.mark.parametrize("name", INTEGERS)
def test_a_product_is_exact(compile_spec, name):
    plan = compile_spec(**INTEGERS[name].document)
    for result, reference in both(plan, {}, *(random_inputs(plan, each) for each in INTEGERS[name].sizes)):
        np.testing.assert_array_equal(result, reference)


@pytest.mark.parametrize(("dtype", "low", "high"), [("i8", -128, -90), ("u8", 200, 256)])
def test_sums_past_the_precision_of_f32_are_exact(compile_spec, dtype, low, high):
    k, random = 8208, np.random.default_rng(0)
    line, inputs = "cast(linear(x, w) + bias, i32)", {"x": typed(dtype, "m", k)}
    weights = {"w": typed(dtype, 136, k), "bias": typed("i32", 136)}
    plan = compile_spec(**document(line, inputs, weights, m=[8, 300]))
    x, w = (random.integers(low, high, (rows, k)).astype(plan.inputs[0].dtype.numpy) for rows in (300, 136))
    bias = random.integers(-(2**30), 2**30, 136, np.int32)
    sums = x.astype(float) @ w.astype(float).T
    assert sums.min() > 2**26
    for result, _ in both(plan, {"w": w, "bias": bias}, {"x": x}, {"x": x[:8]}):
        np.testing.assert_array_equal(result, sums[: len(result)] + bias)


def test_every_kind_of_configuration_is_right(write_spec, gpu):
    spec = narrow("cast(linear(x, w), i32)", "i8", "i8", 120, 520, 1424)
    assert_every_kind_is_right(write_spec(**spec), gpu, 120)


def test_scales_turn_the_sums_into_floats(compile_spec):
    plan = compile_spec(**narrow(f"{SCALED} + bias", "i8", "i8", [9, 2100], 1032, 400))
    assert_right(plan, {"m": 9}, {"m": 2100})


@pytest.mark.parametrize("name", ["u8 by i8", "batched tn"])
def test_the_plain_family_is_right(gpu, name):
    assert_plain_is_right(INTEGERS[name], gpu.target)


@pytest.mark.parametrize("name", ["odd sizes", "experts"])
def test_a_refit_replaces_the_weights(compile_spec, name):
    assert_refits(compile_spec(**INTEGERS[name].document), INTEGERS[name].sizes[0])


def test_lines_of_integers_alone_are_exact(compile_spec):
    inputs = {"ids": typed("i32", "m", 72), "q": typed("i8", "m", 72), "p": typed("u8", "m", 72)}
    lines = {
        "next": "ids + 1",
        "cubed": "q * q * q * p + 1",
        "sums": "sum(q * p * 999) + amax(next)",
        "turned": "(next - amax(p * p * 401, keepdims=True)).T",
    }
    plan = compile_spec(dtype="bf16", dims={"m": [40]}, inputs=inputs, ops=lines, outputs=list(lines))
    random = np.random.default_rng(0)
    ids, q, p = (random.integers(*ends, (33, 72)) for ends in ((0, 2**30), (-128, 128), (0, 256)))
    with kimectl.load(plan) as loaded:
        got = loaded(ids=ids.astype(np.int32), q=q.astype(np.int8), p=p.astype(np.uint8))
    np.testing.assert_array_equal(got["next"], ids + 1)
    np.testing.assert_array_equal(got["cubed"], q * q * q * p + 1)
    np.testing.assert_array_equal(got["sums"], (q * p * 999).sum(-1) + (ids + 1).max(-1))
    np.testing.assert_array_equal(got["turned"], (ids + 1 - (p * p * 401).max(-1, keepdims=True)).T)


@pytest.mark.parametrize("name", GROWING_NODES)
def test_an_imported_i64_that_passes_2_to_the_53_is_reported(name, tmp_path):
    pytest.importorskip("onnx")
    from tests.onnx_models import onnx_model

    nodes, wanted = GROWING_NODES[name]
    graph = f"(int64[3] a) => (float[] y) {{ {nodes}  y = Cast<to = 1>(b) }}"
    small = np.array([3, -5, 2**20])
    with kimectl.load(kimectl.compile(onnx_model(graph, path=tmp_path / "model.onnx"))) as plan:
        with pytest.raises(kimectl.InputError, match=r"an i64 result has reached 2\^53"):
            plan(a=np.array([2**53 - 1, 2, 1 - 2**53]))
        np.testing.assert_array_equal(plan(a=small), wanted(small))
