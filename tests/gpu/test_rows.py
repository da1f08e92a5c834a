"""Softmax and the reductions along the last axis, and `beta * c` where beta is zero."""

import numpy as np
import pytest

import kimectl
from kimectl.base.dtypes import DType
from tests.gpu.checks import assert_right


@pytest.mark.parametrize(
    ("columns", "dtype"),
    [(1, "f32"), (6, "f16"), (77, "f64"), (4096, "bf16"), (50257, "f32"), (1 << 17, "bf16")],
)
def test_rows_of_any_length(compile_spec, columns, dtype):
    plan = compile_spec(
        dtype=dtype,
        dims={"m": [600]},
        inputs={"x": ["m", 3, columns], "b": [columns], "r": ["m", 1]},
        ops={"p": "softmax(x * 2 + b) * b", "s": "sum(x * x) + r", "q": "x / amax(abs(x), keepdims=True)"},
        outputs=["p", "s", "q"],
    )
    assert_right(plan, {"m": 2 if columns > 4096 else 45})


@pytest.mark.parametrize("largest", [200, 40_000])
def test_a_bucketed_last_axis_with_masks_and_nan(compile_spec, largest):
    lines = {"p": "softmax(x)", "a": "amax(x)", "s": "mean(x)"}
    plan = compile_spec(
        dtype="f32", dims={"n": [largest]}, inputs={"x": [6, "n"]}, ops=lines, outputs=list(lines)
    )
    with kimectl.load(plan) as loaded:
        for columns in (largest, largest - 3, 8, 1, 0):
            x = np.random.default_rng(columns).normal(size=(6, columns)).astype(np.float32)
            x[0] -= 1000
            x[1, : columns - 1] = x[2, 1:] = x[3] = -np.inf
            x[4, columns // 2 :][:1] = np.nan
            results = loaded(x=x)
            for name, reference in kimectl.load(plan, "cpu")(x=x).items():
                floor = 1e-6 if name == "s" else 0
                np.testing.assert_allclose(
                    results[name], reference, 1e-5, floor, err_msg=f"{name} at {columns}"
                )


def test_a_row_has_the_same_bits_in_every_bucket(compile_spec):
    dims, inputs = {"m": [2, 600], "n": [100, 9000]}, {"x": ["m", "n"]}
    plan = compile_spec(dtype="f32", dims=dims, inputs=inputs, ops={"y": "softmax(x)"}, batch_invariant=True)
    x = np.random.default_rng(0).normal(size=(600, 96)).astype(np.float32)
    with kimectl.load(plan) as loaded:
        assert np.array_equal(loaded(x=x)[:2], loaded(x=x[:2]))


def test_quantising_by_row_fills_the_range_and_keeps_a_row_of_zeros(compile_spec):
    lines = {
        "s": "cast(clamp(amax(abs(x), keepdims=True), min=1e-12) / 448, f32)",
        "q": "cast(x / s, e4m3)",
        "saturated": "cast(x / s * 1000, e5m2)",
    }
    plan = compile_spec(dtype="f16", inputs={"x": [3, 256]}, ops=lines, outputs=list(lines))
    x = (np.random.default_rng(0).normal(size=(3, 256)) * [[1e-3], [0], [900]]).astype(np.float16)
    results = {name: each.astype(np.float32) for name, each in kimectl.load(plan)(x=x).items()}
    assert np.abs(results["q"]).max(-1).tolist() == [448, 0, 448]
    assert np.abs(results["saturated"]).max(-1).tolist() == [DType.E5M2.largest, 0, DType.E5M2.largest]
    np.testing.assert_allclose(results["q"], x / results["s"], rtol=2**-4, atol=2**-9)


def test_beta_zero_hides_what_c_holds(compile_spec):
    square = [72, 72]
    plan = compile_spec(
        dtype="f16", inputs={"a": square, "c": square, "beta": [1]}, ops={"y": "2 * matmul(a, a) + beta * c"}
    )
    a, c = np.eye(72, dtype=np.float16), np.full(square, np.nan, np.float16)
    with kimectl.load(plan) as loaded:
        assert np.array_equal(loaded(a=a, c=c, beta=np.float16([0])), 2 * a)
        assert np.isnan(loaded(a=a, c=c, beta=np.float16([1]))).all()
