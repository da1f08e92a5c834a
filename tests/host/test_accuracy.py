import numpy as np
import pytest

from kimectl.ir.evaluation import run_graph
from kimectl.spec.check import check_spec
from kimectl.verify.samples import distributions, random_array
from kimectl.verify.tolerance import compare_arrays, line_tolerance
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


def test_a_lines_tolerance_counts_its_own_roundings_alone():
    spec = spec_of({"a": "x", "c": "cast(a, bf16) + 1", "y": "cast(x, f16)", "z": "c"})
    assert list(map(line_tolerance, spec.lines)) == pytest.approx(
        [BF16_STEP, BF16_STEP * 2**0.5, 2.0**-10, BF16_STEP]
    )


def test_a_few_codes_may_be_one_off_unless_the_line_is_exact():
    codes = np.rint(30 * REFERENCE).clip(-100, 100).astype(np.int8)
    few, many, far = codes.copy(), codes + 1, codes.copy()
    few[::100] += 1
    far[0] += 2
    assert compare_arrays(few, codes, 2e-4).fault == ""
    assert all(
        compare_arrays(*case).fault for case in ((few, codes, 0), (many, codes, 2e-4), (far, codes, 2e-4))
    )


def test_an_inner_line_may_hold_infinities_but_not_only_those():
    masked = changed(-np.inf)
    assert compare_arrays(masked, masked, BF16_STEP).inner().fault == ""
    assert "relative error" in compare_arrays(2 * masked, masked, BF16_STEP).inner().fault
    assert "cannot be checked" in compare_arrays(masked[:1], masked[:1], BF16_STEP).inner().fault


def test_drift_is_measured_only_as_far_as_needed_and_never_excuses_nan():
    seeds = []

    def disturbed(seed):
        seeds.append(seed)
        return compare_arrays(REFERENCE * 1.01, REFERENCE, BF16_STEP)

    def fault(result):
        seeds.clear()
        return compare_arrays(result, REFERENCE, BF16_STEP).allowing_drift(disturbed).fault

    assert (fault(REFERENCE), seeds) == ("", [])
    assert (fault(REFERENCE * 1.02), seeds) == ("", [0])
    assert fault(REFERENCE * 1.04).endswith("0.04, and 0.03 is allowed")
    assert "an element is off" in fault(changed(9)) and "NaN" in fault(changed(np.nan))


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
    assert 0.3 < np.sqrt(np.mean(run_graph(spec.graph, samples(spec))["y"].astype(float) ** 2)) < 3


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
    assert line_tolerance(spec.lines[0]) == pytest.approx(allowed, rel=0.02)
