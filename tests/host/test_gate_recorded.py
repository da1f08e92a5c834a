"""The gate's verdicts on samples that an H100 gave: 100 self-comparisons, and 20 with NEW 6% slower."""

import json
from collections import Counter
from pathlib import Path
from statistics import geometric_mean, median

import numpy as np
import pytest

from kimectl.gate.timed import Comparison, StoppingRule, race
from kimectl.gate.verdicts import Verdict
from tests.host.synthetic_pairs import Samples, measuring, plan

CHECKS = json.loads((Path(__file__).parents[1] / "golden/h100-calibration.json").read_text())["checks"]
CASES = sorted({check["case"] for check in CHECKS})
PLAN = plan()


def recorded(slowed, case=None):
    """Each comparison's processes."""
    return [
        [
            Samples(*(tuple(check["us"] * (1 + offset / 1e4) for offset in side) for side in sides))
            for sides in zip(check["base"], check["new"], strict=True)
        ]
        for check in CHECKS
        if check["slowed"] == slowed and case in (None, check["case"])
    ]


def swapped(samples):
    return Samples(samples.new, samples.base)


def judge(count, draw, margin=0.03):
    """`draw(comparison, process)` gives the samples. Each gate has as many cases as were recorded."""
    comparisons = [Comparison("p", {"index": index}, PLAN, PLAN) for index in range(count)]
    measure = measuring(lambda comparison, process: draw(comparison.dims["index"], process))
    gates = (comparisons[first : first + len(CASES)] for first in range(0, count, len(CASES)))
    return [check for gate in gates for (check,) in race(gate, StoppingRule(margin), measure)[0]]


def verdicts(checks):
    return Counter(check.verdict for check in checks)


@pytest.mark.parametrize(
    ("slowed", "swap", "expected", "ratio"),
    [
        (False, False, {Verdict.PASS: 100}, 1),
        (False, True, {Verdict.PASS: 100}, 1),
        (True, False, {Verdict.REGRESSION: 20}, 1.06),
        (True, True, {Verdict.PASS: 20}, 1 / 1.06),
    ],
)
def test_the_first_look_decides_and_its_interval_holds_the_truth(slowed, swap, expected, ratio):
    runs = [[*map(swapped, run)] if swap else run for run in recorded(slowed)]
    checks = judge(len(runs), lambda index, process: runs[index][process])
    assert verdicts(checks) == expected
    for check in checks:
        assert check.estimate.processes == 6
        assert check.estimate.low < ratio < check.estimate.high


@pytest.mark.parametrize("case", CASES)
def test_resampled_processes_give_no_false_regression_and_miss_no_slowdown(case):
    random = np.random.default_rng(1)
    same, slowed = ([samples for run in recorded(kind, case) for samples in run] for kind in (False, True))
    same += [*map(swapped, same)]
    for pool, verdict in ((same, Verdict.PASS), (slowed, Verdict.REGRESSION)):
        checks = judge(200, lambda *_, pool=pool: pool[random.integers(len(pool))])
        assert verdicts(checks) == {verdict: 200}


@pytest.mark.parametrize("case", CASES)
def test_a_slowdown_that_is_on_the_margin_is_left_undecided(case):
    random = np.random.default_rng(2)
    pool = [samples for run in recorded(True, case) for samples in run]
    ratio = geometric_mean(median(samples.new) / median(samples.base) for samples in pool)
    checks = judge(100, lambda *_: pool[random.integers(len(pool))], margin=ratio - 1)
    assert verdicts(checks)[Verdict.UNDECIDED] >= 95
