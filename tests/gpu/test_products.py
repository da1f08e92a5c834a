"""The Hopper product kernels: every feature of the configuration space, on awkward sizes."""

import numpy as np
import pytest

import kimectl
from kimectl.verify.once import random_inputs, with_random_weights
from tests.gpu.checks import assert_every_kind_is_right, assert_right

PLAIN = "linear(x, w)"
RESIDUAL = "gelu(linear(x, w) + bias) * scale + r"
GATED = "silu(linear(x, w)) * linear(x, v) + bias"


def product(line, buckets, n, k, **more):
    return {
        "dims": {"m": buckets},
        "inputs": {"x": ["m", k], "r": ["m", n], "scale": {"shape": ["m", 1], "dtype": "f32"}},
        "weights": {"w": [n, k], "v": [n, k], "bias": [n]},
        "ops": {"y": line},
        **more,
    }


@pytest.mark.parametrize(
    ("line", "dtype", "m", "n", "k"),
    [
        (RESIDUAL, "bf16", 13, 328, 1480),
        (GATED, "f16", 60, 203, 1096),
        (RESIDUAL, "f16", 250, 520, 1352),
        (GATED, "bf16", 1700, 2696, 328),
        (RESIDUAL, "bf16", 2100, 4104, 200),
        (f"cast({PLAIN} + bias, f32)", "bf16", 7, 50257, 136),
    ],
)
def test_every_kind_of_configuration_is_right(write_spec, gpu, line, dtype, m, n, k):
    assert_every_kind_is_right(write_spec(**product(line, [m], n, k, dtype=dtype)), gpu, m)


@pytest.mark.parametrize(
    ("m", "n", "k"), [(1, 1, 1), (3, 127, 129), (300, 50257, 72), (129, 8, 4099), (70, 6, 8)]
)
@pytest.mark.parametrize("line", [PLAIN, RESIDUAL])
def test_any_size_is_right(compile_spec, line, m, n, k):
    assert_right(compile_spec(**product(line, [m], n, k)), {"m": m}, {"m": 1}, {"m": 0})


def test_w_may_be_an_input_or_a_line(compile_spec):
    plan = compile_spec(
        dims={"m": [5, 200]},
        inputs={"x": ["m", 100], "w": [72, 100], "v": [40, 72]},
        ops={"h": "linear(x, w)", "u": "v * 0.125", "y": "linear(h, u)"},
    )
    assert_right(plan, {"m": 5}, {"m": 177})


@pytest.mark.parametrize("dtype", ["f32", "f64"])
def test_wide_types_are_right(compile_spec, dtype):
    assert_right(compile_spec(**product(GATED, [70], 67, 45, dtype=dtype)), {"m": 70})


def test_batch_invariance_gives_a_row_the_same_bits_at_every_size(compile_spec):
    plan = with_random_weights(
        compile_spec(
            batch_invariant=True,
            dims={"m": [4, 48, 256, 2048]},
            inputs={"x": ["m", 1024]},
            weights={"gamma": [1024], "gate": [1536, 1024], "up": [1536, 1024], "down": [1024, 1536]},
            ops={
                "n": "rms_norm(x, gamma)",
                "h": "silu(linear(n, gate)) * linear(n, up)",
                "y": "cast(linear(h, down) * 0.3 + x, f32)",
            },
        )
    )
    x = random_inputs(plan, {"m": 2048})["x"]
    with kimectl.load(plan) as loaded:
        whole = loaded(x=x)
        assert np.isfinite(whole).all() and whole.any()
        for start, count in [(0, 1), (77, 4), (1000, 33), (5, 256), (300, 1111)]:
            for _ in range(3):  # launched plainly, then captured, then replayed
                assert np.array_equal(loaded(x=x[start : start + count]), whole[start : start + count])


def test_a_split_product_gives_the_same_bits_every_time(compile_spec):
    plan = with_random_weights(compile_spec(**product(f"cast({PLAIN}, f32)", [16], 512, 8192)))
    assert plan.programs[0].buckets[0].steps[0].launch.cluster[0] > 1
    inputs = random_inputs(plan, {"m": 16})
    with kimectl.load(plan) as loaded:
        assert len({loaded(inputs).tobytes() for _ in range(50)}) == 1
