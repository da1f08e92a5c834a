import numpy as np
import pytest

from kimectl.bench.accuracy import compare_arrays, output_tolerance
from kimectl.bench.samples import distributions, random_array
from kimectl.spec.check import check_spec
from kimectl.spec.reference import run_reference
from tests.host.awkward_specs import spec_of

REFERENCE = np.random.default_rng(0).standard_normal(1 << 18)
BF16_STEP = 2.0**-7


def changed(value):
    return np.concatenate([[value], REFERENCE[1:]])


def samples(spec, seed=0):
    spread, given = distributions(spec), (*spec.inputs, *spec.weights)
    return {each.name: random_array(each, spread[each.name], {"b": 3, "t": 40}, seed) for each in given}


@pytest.mark.parametrize(
    ("result", "reference", "fault"),
    [
        (REFERENCE * 1.02, REFERENCE, "relative error is 0.02"),
        (REFERENCE * 0, REFERENCE, "relative error is 1"),
        (REFERENCE, REFERENCE * 0, "relative error is inf"),
        (changed(REFERENCE[0] + 0.5), REFERENCE, "an element is off"),
        (changed(np.nan), REFERENCE, "has 1 of 262144 elements that are NaN"),
        (changed(np.inf), REFERENCE, "NaN or infinite"),
        (changed(np.nan), changed(np.nan), "cannot be checked"),
    ],
)
def test_a_wrong_result_is_caught(result, reference, fault):
    assert fault in compare_arrays(result, reference, BF16_STEP).fault


@pytest.mark.parametrize("reference", [REFERENCE, REFERENCE * 0, REFERENCE[:0], changed(1e4)])
def test_a_result_within_a_rounding_passes(reference):
    assert compare_arrays(reference * (1 + BF16_STEP / 2), reference, BF16_STEP).fault == ""


def test_the_tolerance_counts_the_roundings_that_lead_to_an_output():
    spec = spec_of({"a": "x", "c": "cast(a, bf16) + 1", "y": "cast(x, f16)", "z": "c"})
    assert output_tolerance(spec, "y") == pytest.approx(2.0**-10)
    assert output_tolerance(spec, "z") == pytest.approx(BF16_STEP * 4**0.5)


def test_samples_depend_on_the_seed_and_the_name_alone():
    spec = spec_of({"y": "x + r"})
    first = samples(spec)
    assert first["x"].tobytes() == samples(spec)["x"].tobytes()
    assert len({each.tobytes() for each in (first["x"], first["r"], samples(spec, seed=1)["x"])}) == 3


@pytest.mark.parametrize(
    "line",
    [
        "linear(linear(linear(x, u), v), given)",
        "linear(x, cast(half, bf16))",
        "x / r",
        "sqrt(x * r)",
        "batch_norm(x, row, g, row, row)",
    ],
)
def test_samples_keep_a_line_near_1(line):
    spec = spec_of({"y": line})
    assert 0.3 < np.sqrt(np.mean(run_reference(spec, samples(spec))["y"].astype(float) ** 2)) < 3


@pytest.mark.parametrize(
    "operands, output, line, allowed",
    [
        ("i8", "i32", "linear(x, w)", 0),
        ("f32", "f32", "linear(x, w)", 2e-4),
        ("f32", "f32", "linear(x, w, precision=tf32)", 2e-3),
        ("fp8_e4m3", "f32", "linear(x, w)", 5.3e-4),
    ],
)
def test_a_products_tolerance_follows_its_arithmetic(operands, output, line, allowed):
    inputs = {name: {"shape": [16, 32], "dtype": operands} for name in "xw"}
    spec = check_spec({"dtype": output, "inputs": inputs, "ops": {"y": line}}, "test")
    assert output_tolerance(spec, "y") == pytest.approx(allowed, rel=0.02)
