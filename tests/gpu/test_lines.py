"""Elementwise functions, norms and whole specs, against the NumPy reference."""

import numpy as np
import pytest

import kimectl
from kimectl.base.files import PLANS
from kimectl.ir.node import OPS
from kimectl.ir.ops import Elementwise
from tests.gpu.checks import assert_right

UNARY = [
    name
    for name, op in OPS.items()
    if isinstance(op, Elementwise) and op.operands == ("x",) and name not in ("cast", "neg", "whole_power")
]


@pytest.mark.parametrize("dtype", ["f32", "f64"])
def test_each_function_is_accurate_over_its_range_and_passes_nan(compile_spec, dtype):
    lines = {f"y_{name}": f"{name}(x)" for name in UNARY} | {
        "y_clamp": "clamp(x, -1, 2.5)",
        "y_cube": "x ** 3",
        "y": "-x / 3 - 1",
    }
    x = np.concatenate([np.linspace(-30, 30, 4001), [np.nan, 1e-20, -1e4]]).astype(f"float{dtype[1:]}")
    plan = compile_spec(dtype=dtype, inputs={"x": [len(x)]}, ops=lines, outputs=list(lines))
    results, references = kimectl.load(plan)(x=x), kimectl.load(plan, "cpu")(x=x)
    allowed = 2e-6 if dtype == "f32" else 1e-12
    for name, reference in references.items():
        np.testing.assert_allclose(results[name], reference, rtol=allowed, atol=allowed, err_msg=name)


def test_broadcasting_and_casts(compile_spec):
    plan = compile_spec(
        dims={"batch": [3], "time": [5, 40]},
        inputs={
            "x": ["batch", "time", 36],
            "a": ["batch", 1, 36],
            "b": ["time", 1],
            "s": {"shape": [], "dtype": "f32"},
        },
        weights={name: [36] for name in ("mean", "var", "gamma", "beta")} | {"w": [20, 36], "v": [20, 36]},
        ops={
            "p": "batch_norm(x * a + b, mean, var, gamma, beta) * s",
            "q": "cast(cast(x, fp8_e4m3) + cast(a * 9, i8), f16)",
            "r": "linear(p, w) * b + linear(a, v)",
            "t": "linear(relu(linear(x, w) + linear(a, w)), cast(linear(w, v), bf16))",
        },
        outputs=["p", "q", "r", "t"],
    )
    assert_right(plan, {"batch": 3, "time": 40}, {"batch": 2, "time": 7}, {"batch": 1, "time": 1})


def test_a_bucketed_last_axis(compile_spec):
    plan = compile_spec(dims={"n": [1000]}, inputs={"x": [3, "n"], "b": ["n"]}, ops={"y": "tanh(x) + b"})
    assert_right(plan, {"n": 1000}, {"n": 37}, {"n": 1}, {"n": 0})


@pytest.mark.parametrize("columns", [1, 77, 768, 4096, 20004])
def test_norms(compile_spec, columns):
    plan = compile_spec(
        dims={"m": [3, 600]},
        inputs={"x": ["m", columns], "r": ["m", columns]},
        weights={"gamma": [columns], "beta": [columns]},
        ops={
            "a": "rms_norm(x + r, 1 + gamma, eps=1e-5) * r",
            "b": "cast(layer_norm(x + 50, gamma, beta), f32)",
        },
        outputs=["a", "b"],
    )
    assert_right(plan, {"m": 3}, {"m": 61})


@pytest.mark.parametrize(
    ("name", "dims", "sizes"),
    [
        ("bert-ffn", {}, [1, 32, 33, 128, 300, 512, 1500]),
        ("llama3-8b-mlp", {"hidden": 1024, "inner": 3584}, [1, 7, 16, 100, 128, 700, 1024, 1100]),
        ("f32-activations", {}, [3, 70]),
    ],
)
def test_bundled_specs_at_and_between_their_buckets(name, dims, sizes):
    assert_right(kimectl.compile(PLANS / f"{name}.yaml", dims=dims), *({"tokens": size} for size in sizes))
