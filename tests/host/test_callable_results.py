"""How a function's tensors are copied and its results judged. This is the same on the CPU as on a GPU."""

from pathlib import Path

import numpy as np
import pytest

import kimectl
from kimectl import CheckError
from kimectl.callables.loading import CaseFile
from kimectl.gate.case_steps import against_base
from kimectl.verify.tolerance import compare_arrays

torch = pytest.importorskip("torch")
operands = pytest.importorskip("kimectl.callables.operands")

FILE = CaseFile.at(Path(__file__))
HELD = torch.ones(1 << 16)


def inputs(device):
    return {"x": torch.randn(64, 32, device=device), "y": torch.empty(64, 32, device=device), "factor": 2}


def fault(function, **options):
    """Of one plain call."""
    options = {"inputs": inputs, "expect": lambda x, factor: x.double() * factor} | options
    case = kimectl.case(name="case", **options)(function)
    try:
        values = operands.draw(FILE, case, {}, "cpu", 0)
        expected = operands.Expected(FILE, case, values, "cpu")
        operands.refuse_held_tensors(case.call)
        source, own = (operands.Operands(values, "cpu") for _ in range(2))
        for name in case.call.writes:
            operands.poison(own.values[name])
        results = operands.results_of(case.call, function(own.values["x"], own.values.get("y")), own.values)
        return (own.damage(source, case.call.changes) or expected.judge(results)).fault
    except kimectl.KimeError as error:
        return str(error)


def off_by_one_element(x, y):
    y = 2 * x
    y[3, 3] += 0.01
    return y


@pytest.mark.parametrize(
    "function, options, message",
    [
        (lambda x, y: x + x, {}, ""),
        (lambda x, y: (x + x).bfloat16(), {}, ""),
        (lambda x, y: torch.add(x, x, out=y), {"writes": "y"}, ""),
        (lambda x, y: x.mul_(2), {"updates": "x"}, ""),
        (lambda x, y: y.copy_(x) * 2, {"scratch": "y"}, ""),
        (lambda x, y: x * 2.002, {"tolerance": 0.01}, ""),
        (lambda x, y: x * 2.002, {}, "relative error is 0.001"),
        (off_by_one_element, {}, "an element is off"),
        (lambda x, y: x * float("nan"), {"tolerance": 0.9}, "NaN or infinite"),
        (lambda x, y: 2 * x, {"expect": lambda x: x / 0}, "cannot be checked"),
        (
            lambda x, y: y[1:].copy_(2 * x[1:]) is None or None,
            {"writes": "y"},
            "32 of 2048 elements left unwritten",
        ),
        (lambda x, y: y.add_(2 * x), {"writes": "y"}, "'y' has 2048 of 2048"),
        (lambda x, y: x.mul_(2), {}, "writes to its input 'x'"),
        (lambda x, y: y.as_strided([2049], [1]).zero_(), {"writes": "y"}, "out of bounds of 'y'"),
        (lambda x, y: 2 * x[:1], {}, "is float32[1, 32], where float64[64, 32] is expected"),
        (lambda x, y: (2 * x, x), {}, "its results are result 0, result 1, but expect has result"),
        (lambda x, y: None, {}, "returns no tensor"),
        (lambda x, y: 2.0, {}, "gave float as its result"),
        (lambda x, y: x.mul_(2), {"updates": "x", "expect": lambda x: x}, "is wrong"),
        (lambda x, y: y.zero_(), {"writes": "y", "expect": lambda y: y}, "expect takes 'y', which it is not"),
        (lambda x, y: 2 * x, {"writes": "z"}, "inputs gives no tensor 'z'"),
        (lambda x, y: 2 * x, {"tolerance": {"reslut": 0.1}}, "did you mean 'result'"),
        (lambda x, y: 2 * x, {"inputs": lambda: {"x": torch.zeros(4)}}, "all zeros"),
        (lambda x, y: 2 * x, {"inputs": lambda: [1]}, "must return a dict"),
        (lambda x, y: 2 * x, {"inputs": lambda: {"x": torch.nn.ReLU()}}, "the input 'x' is ReLU"),
        (lambda x, y: 2 * x, {"expect": lambda x: x @ x}, "expect raised RuntimeError"),
        (lambda x, y: 2 * x * HELD[0], {}, "uses 'HELD', which is not among its inputs"),
    ],
)
def test_a_call_is_right_or_its_fault_is_named(function, options, message):
    found = fault(function, **options)
    assert message in found and bool(found) == bool(message), found


def test_an_expected_result_may_not_come_from_the_call():
    shared = torch.ones(64, 32)
    assert "the very memory" in fault(lambda x, y: shared.fill_(1), expect=lambda: shared)
    case = kimectl.case(inputs=inputs, expect=lambda x: case(x.double()), name="case")(lambda x: 2 * x)
    with pytest.raises(CheckError, match="expect calls the case itself"):
        operands.Expected(FILE, case, inputs("cpu"), "cpu")


def test_a_copy_keeps_strides_and_shared_memory_but_is_its_own():
    whole = torch.randn(6, 8)
    values = {"q": whole[:, :4], "k": whole[:, 4:].T, "wide": torch.arange(3).expand(2, 3), "n": 5}
    copy = operands.Operands(values, "cpu")
    for name in ("q", "k", "wide"):
        assert torch.equal(copy.values[name], values[name])
        assert copy.values[name].stride() == values[name].stride()
        assert copy.values[name].data_ptr() != values[name].data_ptr()
    assert copy.values["k"].data_ptr() - copy.values["q"].data_ptr() == 16
    assert copy.sharing(["q"]) == {"q", "k"} and copy.values["n"] == 5
    operands.overwrite(copy.values["wide"], torch.full((2, 3), 7))
    assert (copy.values["wide"] == 7).all()


def test_a_call_is_captured_on_other_floats_though_its_inputs_set_their_own_seed():
    values = {"x": torch.randn(4, 4).bfloat16(), "scale": torch.tensor(2.0), "ends": torch.arange(4)}
    trial, source = (operands.Operands(values, "cpu") for _ in range(2))
    trial.differ_from(source, values)
    assert [torch.equal(trial.values[name], values[name]) for name in values] == [False, True, True]


def test_tensors_are_compared_as_arrays_are_and_integers_exactly():
    right = torch.randn(1000, dtype=torch.float64)
    near = (right + 0.01 * torch.randn(1000)).float()
    ours, theirs = operands.compare(near, right, 0.004), compare_arrays(near.numpy(), right.numpy(), 0.004)
    assert np.allclose([ours.error, ours.excess, ours.peak], [theirs.error, theirs.excess, theirs.peak])
    large = torch.tensor([2**60, -1])
    assert not operands.compare(large, large, 0).fault
    assert operands.compare(large + torch.tensor([1, 0]), large, 0).fault
    assert operands.tolerance_for(0.1, "ids", large) == 0
    for dtype in (torch.bool, torch.int32, torch.float8_e4m3fn, torch.bfloat16):
        with torch.inference_mode():
            result = torch.ones(3).to(dtype)
        operands.poison(result)
        assert "3 of 3 elements left unwritten" in operands.compare(result, torch.ones(3), 0).fault


def test_new_is_run_on_bases_inputs_and_held_to_bases_tolerance():
    x = torch.randn(256)
    base = {"x": x}, {"y": torch.nn.functional.gelu(x)}, {"y": 1e-3}

    def verdict(function, given=x):
        found = against_base(*base, {"renamed": given + 1}, lambda values: {"z": function(values["renamed"])})
        return found and found[0]

    assert verdict(lambda x: torch.nn.functional.gelu(x, approximate="tanh")) is None
    assert verdict(torch.relu) == "changed"
    assert verdict(torch.sum) == verdict(torch.relu, x.half()) == "incomparable"
