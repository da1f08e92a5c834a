"""FP8 products: both formats, every kind of scale, FP8 results, and the accuracy of long sums."""

import numpy as np
import pytest

from kimectl.base.dtypes import DType
from kimectl.ir.evaluation import round_to
from kimectl.verify.once import random_inputs
from kimectl.verify.tolerance import compare_arrays
from tests.documents import typed
from tests.gpu.checks import assert_every_kind_is_right, assert_right
from tests.gpu.product_checks import assert_plain_is_right, assert_refits, both
from tests.host.product_specs import E4M3, E5M2, FP8, SCALED, block_scaled, document, narrow


@pytest.mark.parametrize("name", FP8)
def test_a_product_is_right(compile_spec, name):
    assert_right(compile_spec(**FP8[name].document), *FP8[name].sizes)


@pytest.mark.parametrize(("m", "n", "k"), [(13, 328, 2192), (700, 1032, 400)])
def test_every_kind_of_configuration_is_right(write_spec, gpu, m, n, k):
    assert_every_kind_is_right(write_spec(**narrow(SCALED, E4M3, E4M3, m, n, k)), gpu, m)


@pytest.mark.parametrize(("m", "n", "k"), [(13, 328, 2176), (700, 1032, 384)])
def test_every_kind_of_configuration_is_right_with_block_scales(write_spec, gpu, m, n, k):
    assert_every_kind_is_right(write_spec(**block_scaled(E4M3, E4M3, m, n, k)), gpu, m)


@pytest.mark.parametrize("name", ["gated pair", "mixed block scales"])
def test_the_plain_family_is_right(gpu, name):
    assert_plain_is_right(FP8[name], gpu.target)


@pytest.mark.parametrize("name", ["e4m3 by e5m2", "mixed block scales", "weight as [K, N]"])
def test_a_refit_replaces_the_weights_and_their_scales(compile_spec, name):
    assert_refits(compile_spec(**FP8[name].document), FP8[name].sizes[0])


def test_a_long_sum_of_positive_terms_stays_accurate(compile_spec):
    """Left in the tensor cores' own sums, terms of this size would be lost almost whole."""
    k, random = 16384, np.random.default_rng(0)
    line, inputs = "cast(linear(x, w), f32)", {"x": typed(E4M3, "m", k)}
    plan = compile_spec(**document(line, inputs, {"w": typed(E4M3, 136, k)}, m=[8, 300]))
    x, w = (round_to(random.uniform(0.5, 2, (rows, k)), DType.E4M3) for rows in (300, 136))
    for result, reference in both(plan, {"w": w}, {"x": x}, {"x": x[:8]}):
        np.testing.assert_allclose(result, reference, rtol=3e-3)


@pytest.mark.parametrize(("dtype", "gain"), [(DType.E4M3, 16), (DType.E5M2, 2048)])
def test_an_fp8_result_saturates(compile_spec, dtype, gain):
    """Sums of small whole numbers are exact, so every bit of the result is known."""
    line, inputs = f"cast(linear(x, w) * {gain}, {dtype})", {"x": typed(E4M3, "m", 256)}
    plan = compile_spec(**document(line, inputs, {"w": typed(E4M3, 144, 256)}, m=[8, 300]))
    x, w = (round_to(np.random.default_rng(n).integers(-2, 3, (n, 256)), DType.E4M3) for n in (300, 144))
    for result, reference in both(plan, {"w": w}, {"x": x}, {"x": x[:8]}):
        assert 0.1 < np.mean(np.abs(reference.astype(float)) == dtype.largest) < 0.9
        np.testing.assert_array_equal(result.astype(float), reference.astype(float))


def test_a_plan_quantises_an_activation_by_row(compile_spec):
    ops = {
        "scale": "cast(amax(abs(x), keepdims=True) / 448, f32)",
        "q": f"cast(x / scale, {E4M3})",
        "y": "linear(q, w) * scale",
    }
    spec = document(ops, {"x": ["m", 400]}, {"w": typed(E4M3, 136, 400)}, m=70)
    plan = compile_spec(**spec, outputs=list(ops))
    x = random_inputs(plan, {})["x"]
    x = round_to(x.astype(float) * 2.0 ** np.arange(-35, 35)[:, None], DType.BF16)
    w = round_to(np.random.default_rng(0).standard_normal((136, 400)), DType.E4M3)
    ((result, reference),) = both(plan, {"w": w}, {"x": x})
    q = result["q"].astype(float)
    np.testing.assert_allclose(result["scale"], reference["scale"], rtol=1e-6)
    assert (np.abs(q).max(axis=1) == 448).all()
    assert np.mean(q != reference["q"].astype(float)) < 0.01  # a tie may fall the other way
    unscaled = result["y"].astype(float) / result["scale"]
    assert not compare_arrays(unscaled, q @ w.astype(float).T, DType.BF16.roundoff).fault


@pytest.mark.parametrize("line", ["matmul(a.T, b)", "matmul(a, b.T)"])
def test_an_infinity_survives_the_copy_of_an_operand(compile_spec, line):
    plan = compile_spec(**document(line, {name: typed(E5M2, 9, 9) for name in "ab"}))
    a, b = np.ones((2, 9, 9), DType.E5M2.numpy)
    a[4, 4] = np.inf
    ((result, reference),) = both(plan, {}, {"a": a, "b": b})
    np.testing.assert_array_equal(result.astype(float), reference.astype(float))
