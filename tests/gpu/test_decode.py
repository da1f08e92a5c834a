"""Products of quantised weights: decoded in registers on Hopper, and expanded for every other reader."""

import numpy as np
import pytest

import kimectl
from kimectl.bench.once import with_random_weights
from kimectl.plan.weights import whole
from tests.gpu.checks import assert_every_kind_is_right, assert_right
from tests.gpu.test_products import GATED, PLAIN, RESIDUAL, product

KINDS = [
    ("int4", "bf16", 128, 384),
    ("int4", "f16", 96, 288),
    ("fp4", "bf16", 32, 160),
    ("fp4", "f16", 64, 192),
    ("int8", "bf16", 416, 416),
    ("int8", "f16", 64, 320),
    ("fp8", "bf16", 256, 512),
    ("fp8", "f16", 32, 32),
]


def quantized(line, buckets, n, k, scheme, group, **more):
    spec = product(line, buckets, n, k, **more)
    spec["weights"] |= {name: {"shape": [n, k], "quantize": scheme, "group": group} for name in "wv"}
    return spec


@pytest.mark.parametrize(("scheme", "dtype", "group", "k"), KINDS)
def test_decoded_and_expanded_values_are_exactly_the_hosts(compile_spec, scheme, dtype, group, k):
    plan = with_random_weights(
        compile_spec(
            dtype=dtype,
            inputs={"x": [k, k], "r": [203, k]},
            weights={"w": {"shape": [203, k], "quantize": scheme, "group": group}},
            ops={"decoded": "linear(x, w)", "expanded": "w + r"},
            outputs=["decoded", "expanded"],
        )
    )
    assert any(step.choice.startswith("decode") for step in plan.programs[0].buckets[0].steps)
    values = whole(plan.weights[0], plan.values["w"])
    with kimectl.load(plan) as loaded:
        outputs = loaded(x=np.eye(k).astype(values.dtype), r=np.zeros_like(values))
    for name, found in (("expanded", outputs["expanded"]), ("decoded", outputs["decoded"].T)):
        np.testing.assert_array_equal(found.astype(np.float32), values.astype(np.float32), name)


@pytest.mark.parametrize(
    ("line", "scheme", "dtype", "group", "m", "n", "k"),
    [
        (RESIDUAL, "int4", "bf16", 128, 13, 328, 4096),
        (GATED, "fp4", "f16", 32, 60, 203, 2208),
        (RESIDUAL, "int8", "f16", 1344, 250, 520, 1344),
        (GATED, "fp8", "bf16", 64, 700, 712, 320),
        (PLAIN, "int4", "bf16", 128, 2100, 4104, 512),
    ],
)
def test_every_kind_of_configuration_is_right(write_spec, gpu, line, scheme, dtype, group, m, n, k):
    assert_every_kind_is_right(write_spec(**quantized(line, [m], n, k, scheme, group, dtype=dtype)), gpu, m)


@pytest.mark.parametrize(("n", "k"), [(1, 32), (127, 96), (50257, 128), (64, 14336)])
def test_any_size_is_right(compile_spec, n, k):
    plan = compile_spec(**quantized(RESIDUAL, [1, 16, 300], n, k, "int4", 32))
    assert_right(plan, *({"m": m} for m in (0, 1, 9, 16, 17, 300)))


def test_a_pair_of_different_kinds_is_right(compile_spec):
    spec = quantized(GATED, [20], 72, 256, "int4", 128)
    spec["weights"]["v"]["quantize"] = "int8"
    assert_right(compile_spec(**spec), {"m": 20})
