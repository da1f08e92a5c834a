"""`matmul` in every transposition and batch, tf32, and transposes on their own."""

import numpy as np
import pytest

from kimectl.verify.once import random_inputs
from tests.gpu.checks import assert_every_kind_is_right, assert_right
from tests.gpu.product_checks import assert_plain_is_right, assert_refits, both, fault
from tests.host.product_specs import MATMULS, document, matmul


@pytest.mark.parametrize("name", MATMULS)
def test_a_product_is_right(compile_spec, name):
    assert_right(compile_spec(**MATMULS[name].document), *MATMULS[name].sizes)


@pytest.mark.parametrize(
    ("form", "rows", "n", "k"), [("tn", 328, 520, 200), ("nn", 24, 328, 1096), ("tt", 72, 200, 584)]
)
def test_every_kind_of_configuration_is_right(write_spec, gpu, form, rows, n, k):
    spec = matmul(form, rows, n, k, line="{} + c", batches=(("m",), ("m",)), m=6)
    assert_every_kind_is_right(write_spec(**spec), gpu, 6)


def test_every_kind_of_configuration_is_right_in_tf32(write_spec, gpu):
    spec = document("linear(x, w, precision=tf32)", {"x": ["m", 676]}, {"w": [520, 676]}, "f32", m=120)
    assert_every_kind_is_right(write_spec(**spec), gpu, 120)


@pytest.mark.parametrize(("form", "rows", "n", "k"), [("nn", 72, 328, 292), ("tt", 328, 72, 292)])
def test_every_kind_of_configuration_reads_tf32_across_k(write_spec, gpu, form, rows, n, k):
    spec = matmul(form, rows, n, k, "f32", "{} + c", (("m",), ("m",)), ", precision=tf32", m=6)
    assert_every_kind_is_right(write_spec(**spec), gpu, 6)


@pytest.mark.parametrize("name", ["batched nn", "odd tt", "shared a", "weight as [K, N]", "tf32 linear"])
def test_the_plain_family_is_right(gpu, name):
    assert_plain_is_right(MATMULS[name], gpu.target)


@pytest.mark.parametrize("name", ["weight as [K, N]", "tf32 linear"])
def test_a_refit_replaces_the_weights(compile_spec, name):
    assert_refits(compile_spec(**MATMULS[name].document), MATMULS[name].sizes[0])


def test_with_beta_zero_nan_in_c_does_not_leak(compile_spec):
    plan = compile_spec(**MATMULS["nn"].document)
    inputs = random_inputs(plan, {})
    inputs["c"][::2] = np.nan
    inputs["c"][1::2] = np.inf
    without, with_c = both(plan, {}, inputs | {"beta": np.zeros((), np.float32)}, inputs)
    assert not fault(plan, *without)
    assert not np.isfinite(with_c[0]).any()


def test_a_sum_of_no_terms_is_zero(compile_spec):
    plan = compile_spec(**matmul("nn", 72, 64, "k", line="{} + bias", k=200))
    assert_right(plan, {"k": 200}, {"k": 0})


def test_only_tf32_rounds_f32_operands(compile_spec):
    errors = []
    for option in ("", ", precision=tf32"):
        plan = compile_spec(**matmul("nt", 200, 136, 256, "f32", option=option))
        ((result, reference),) = both(plan, {}, random_inputs(plan, {}))
        errors.append(np.linalg.norm(result - reference) / np.linalg.norm(reference))
    assert errors[0] < 1e-6 and 1e-5 < errors[1] < 1e-3, errors
