"""State on the CPU, and what a refit does to it."""

from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

import numpy as np
import pytest

import kimectl
from kimectl import InputError
from kimectl.spec.check import check_spec
from tests.host.codeless_plans import codeless

SUMS = {
    "dtype": "f32",
    "inputs": {"x": [4]},
    "weights": {"w": [4]},
    "state": {"total": [4]},
    "ops": {"total": "total + x * w", "y": "total + 0"},
}
ONES = np.ones(4, np.float32)


@pytest.fixture
def plan():
    loaded = kimectl.load(replace(codeless(SUMS), state=check_spec(SUMS, "sums").state), "cpu")
    loaded.refit({"w": ONES})
    return loaded


def test_calls_take_turns_and_a_reset_starts_again(plan):
    with ThreadPoolExecutor(4) as pool:
        assert sorted(pool.map(lambda _: plan(ONES)[0], range(200))) == list(range(1, 201))
    plan.reset()
    assert (plan(ONES)[0], plan.resets) == (1, 1)


def test_no_call_runs_on_state_that_other_weights_computed(plan):
    plan(ONES)
    plan.refit({"w": 3 * ONES})
    plan.refit({"w": 2 * ONES}, keep_state=True)
    for _ in range(2):
        with pytest.raises(InputError, match=r"was refitted.*reset\(\)"):
            plan(ONES)
    plan.reset()
    plan.refit({"w": 5 * ONES})
    assert plan(ONES)[0] == 5


def test_state_is_kept_when_asked_and_when_a_refit_fails(plan):
    plan(ONES)
    with pytest.raises(InputError, match="NaN"):
        plan.refit({"w": ONES * np.nan})
    assert plan(ONES)[0] == 2
    plan.refit({"w": 10 * ONES}, keep_state=True)
    assert (plan(ONES)[0], plan.refits) == (12, 2)
