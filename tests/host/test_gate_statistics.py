"""The stopping rule's error rates, on seeded synthetic samples."""

from collections import Counter

import numpy as np
import pytest
from scipy import stats

from kimectl.gate.timed import Comparison, StoppingRule, race
from kimectl.gate.verdicts import Verdict
from kimectl.measure.statistics import over_processes
from tests.host.synthetic_pairs import Samples, measuring, noisy, plan, steady

PLAN = plan()
RULE = StoppingRule(0.03)


def comparisons(count, **fields):
    return [Comparison("p", {"tokens": index}, PLAN, PLAN, **fields) for index in range(count)]


def verdicts(measure):
    """Of 400 cases, in gates of five."""
    return Counter(check.verdict for _ in range(80) for (check,) in race(comparisons(5), RULE, measure)[0])


def together(random):
    return (random.integers(2),) * 2


def independently(random):
    return random.integers(2, size=2)


@pytest.mark.parametrize("spread", [0.004, 0.012, 0.021])
def test_equal_sides_never_regress_and_are_seldom_undecided(spread):
    found = verdicts(noisy(1, spread))
    assert found[Verdict.REGRESSION] == 0
    assert found[Verdict.UNDECIDED] <= 40


@pytest.mark.parametrize("spread", [0.004, 0.012, 0.018])
def test_a_slowdown_of_six_percent_is_caught(spread):
    found = verdicts(noisy(2, spread, slowdown=0.06))
    assert found[Verdict.PASS] == 0
    assert found[Verdict.REGRESSION] >= 380


def test_a_change_on_the_margin_is_misjudged_no_more_than_the_risk_allows():
    found = verdicts(noisy(3, 0.012, slowdown=0.03))
    assert found[Verdict.UNDECIDED] >= 392


def test_modes_that_move_both_sides_cancel():
    assert verdicts(noisy(4, 0.004, modes=together)) == {Verdict.PASS: 400}
    assert verdicts(noisy(5, 0.004, 0.06, together)) == {Verdict.REGRESSION: 400}


def test_modes_that_move_each_side_alone_seldom_give_a_false_verdict():
    """The risk allows 2 in 400."""
    assert verdicts(noisy(6, 0.004, modes=independently))[Verdict.REGRESSION] <= 2
    assert verdicts(noisy(7, 0.004, 0.06, independently))[Verdict.PASS] <= 2


@pytest.mark.parametrize(
    ("first", "later", "verdict"), [(113.0, 100.0, Verdict.REGRESSION), (100.0, 113.0, Verdict.PASS)]
)
def test_four_processes_that_agree_by_chance_do_not_decide(first, later, verdict):
    ((check,),), _ = race(
        comparisons(1), RULE, measuring(lambda _, seed: steady(new=first if seed < 4 else later))
    )
    assert check.verdict is not verdict


def test_the_interval_is_students_with_the_risk_shared():
    logs = np.random.default_rng(8).normal(0.01, 0.02, 10)
    found = over_processes([(50 * np.exp(log),) for log in logs], [(50.0,)] * 10, 1.03, intervals=15)
    expected = stats.ttest_1samp(logs, 0).confidence_interval(1 - 0.05 / 15)
    assert np.log([found.low, found.high]) == pytest.approx(expected)


def test_more_cases_and_more_looks_widen_the_interval():
    def high(count, rule):
        return race(comparisons(count), rule, measuring(lambda *_: steady()))[0][0][0].estimate.high

    assert 1 < high(1, StoppingRule(0.03, 6)) < high(1, RULE) < high(20, RULE)


def test_only_open_cases_are_measured_again_and_the_rule_ends():
    asked = []

    def draw(comparison, seed):
        asked.append((comparison.dims["tokens"], seed))
        return steady(new=[50.0, 103.0, 100 + 20 * (-1) ** seed][comparison.dims["tokens"]])

    ((fast,), (near,), (loud,)), conditions = race(comparisons(3), RULE, measuring(draw))
    assert [[seed for case, seed in asked if case == index] for index in (0, 1)] == [
        [*range(6)],
        [*range(16)],
    ]
    assert len(conditions) == len(near.samples["new"]) == 16
    assert fast.verdict is Verdict.PASS
    assert (
        near.reason
        == "the change is too near the margin; the smallest slowdown that this run could have seen is 3.2%"
    )
    assert loud.reason.startswith("the noise is larger than the margin")


def test_a_wrong_result_in_any_process_ends_the_case():
    measure = measuring(lambda _, seed: Samples(failure="y is wrong") if seed == 5 else steady(new=50.0))
    ((check,),), conditions = race(comparisons(1), RULE, measure)
    assert (check.verdict, check.reason, len(conditions)) == (Verdict.WRONG, "y is wrong", 6)


@pytest.mark.parametrize("blocks", [(), (0.0,), (float("nan"),), (float("inf"),)])
def test_unusable_samples_never_pass(blocks):
    for samples in (Samples(blocks, (1.0,)), Samples((1.0,), blocks)):
        assert (
            race(comparisons(1), RULE, measuring(lambda *_, s=samples: s))[0][0][0].verdict
            is Verdict.UNDECIDED
        )


@pytest.mark.parametrize(
    ("floor", "verdict"), [(1.0, Verdict.PASS), (1.1, Verdict.UNDECIDED), (1.2, Verdict.REGRESSION)]
)
def test_a_floor_is_judged_beside_the_time(floor, verdict):
    ((time, held),), _ = race(comparisons(1, floor=floor), RULE, measuring(lambda *_: steady(cublaslt=110.0)))
    assert (time.verdict, time.estimate.processes, held.verdict) == (Verdict.PASS, 6, verdict)
    assert held.reason.startswith("1.100 times cuBLASLt")
