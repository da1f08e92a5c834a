"""The portable family against the NumPy reference. On Hopper it is compiled for sm_90, which lacks wgmma."""

import numpy as np
import pytest

import kimectl
from kimectl.planner.assemble import assemble_plan
from kimectl.verify.once import random_inputs, with_random_weights
from tests.gpu.checks import assert_right
from tests.portable_specs import CASES, FP8_CASES, GATED, linear, selected


@pytest.fixture
def arch(gpu):
    return gpu.target.name.removesuffix("a")


@pytest.mark.parametrize("case", CASES)
def test_each_form_is_right(gpu, arch, case):
    if case in FP8_CASES and not gpu.target.has_fp8:
        pytest.skip(f"{arch} lacks FP8")
    selection, site = selected(case, arch)
    selection.choose_by_model()
    largest = site.dims["m"]
    assert_right(
        assemble_plan(selection.spec, [selection], {}), *({"m": m} for m in (largest, largest // 3, 0))
    )


@pytest.mark.parametrize(("dtype", "error"), [("f32", 2e-6), ("f64", 1e-14)])
def test_wide_types_keep_their_precision(write_spec, dtype, error):
    """tf32 would be off by about 3e-4, which the usual tolerance nearly allows."""
    plan = with_random_weights(kimectl.compile(write_spec(**linear("linear(x, w)", dtype, 300, 264, 520))))
    inputs = random_inputs(plan, {"m": 300})
    with kimectl.load(plan) as loaded:
        got = loaded(inputs)
    wanted = kimectl.load(plan, "cpu")(inputs)
    assert np.linalg.norm(got - wanted) <= error * np.linalg.norm(wanted)


def test_a_row_has_the_same_bits_in_every_bucket(write_spec, arch):
    document = linear(GATED, "bf16", 0, 1024, 520) | {"dims": {"m": [8, 2048]}, "batch_invariant": True}
    plan = with_random_weights(kimectl.compile(write_spec(**document), arch=arch))
    inputs = random_inputs(plan, {"m": 2048})
    with kimectl.load(plan) as loaded:
        many, few = loaded(inputs), loaded({name: rows[:8] for name, rows in inputs.items()})
    assert few.any()
    assert few.tobytes() == many[:8].tobytes()
