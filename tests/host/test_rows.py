"""Several sequences in one call run as one only where their rows are independent."""

import numpy as np
import pytest

import kimectl
from kimectl.verify.once import random_inputs
from tests.documents import typed
from tests.host.test_host_check import codeless

OTHERS = {"k": ["s", 8], "ends": typed("i32", 2)}
WEIGHTS = {"w": [8, 8], "g": [8], "experts": [2, 8, 8]}


def plan_of(line):
    document = {"dtype": "f32", "dims": {"t": [16], "s": [6]}, "inputs": {"x": ["t", 8], **OTHERS}}
    plan = codeless(document | {"weights": WEIGHTS, "ops": {"unused": "x.T @ x", "y": line}})
    return kimectl.load(plan, "cpu"), random_inputs(plan, {"t": 10})


@pytest.mark.parametrize(
    "line",
    [
        "linear(rms_norm(x, g), w) + x",
        "softmax(x @ k.T) @ k",
        "sum(x * x)",
        "(w @ x.T).T",
        "x - amax(x, keepdims=True)",
    ],
)
def test_independent_rows_give_each_sequence_its_own_result(line):
    plan, given = plan_of(line)
    x = given["x"].reshape(2, 5, 8)
    together = plan(given, x=x)
    for index in range(2):
        np.testing.assert_allclose(together[index], plan(given, x=x[index]), rtol=1e-6)


@pytest.mark.parametrize(
    "line",
    [
        "softmax(x @ x.T) @ x",
        "x @ (x.T @ x)",
        "softmax(x.T).T",
        "x - mean(x.T)",
        "grouped_linear(x, experts, ends)",
        "k @ x.T",
    ],
)
def test_rows_that_interact_are_refused_unless_they_are_one_sequence(line):
    plan, given = plan_of(line)
    for shape in ((2, 5, 8), (10, 1, 8)):
        with pytest.raises(kimectl.InputError, match=r"several axes cannot stand for 't', since the \w+ 'y'"):
            plan(given, x=given["x"].reshape(shape))
    assert plan(given, x=given["x"][None]).tobytes() == plan(given).tobytes()


def test_each_dim_is_judged_by_itself():
    plan, given = plan_of("softmax(x @ k.T) @ k")
    with pytest.raises(kimectl.InputError, match="cannot stand for 's'"):
        plan(given, k=given["k"].reshape(2, 3, 8))


class Copying:
    def __init__(self, array):
        self._array = array

    def __array__(self, dtype=None, copy=None):
        return self._array.copy()


class Sharing(Copying):
    def __array__(self, dtype=None, copy=None):
        return self._array


def test_an_output_that_gives_only_copies_of_itself_is_refused():
    plan, given = plan_of("2 * x")
    y = np.zeros_like(given["x"])
    with pytest.raises(kimectl.InputError, match="'y' cannot be written"):
        plan(given, out=Copying(y))
    plan(given, x=Copying(given["x"]), out=Sharing(y))
    assert (y == 2 * given["x"]).all()
