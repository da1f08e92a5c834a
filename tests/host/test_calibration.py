"""Calibration's runs, delays and counts, on synthetic samples."""

from dataclasses import dataclass, field

import numpy as np
import pytest

from kimectl.gate.calibrate import SELF, SLOWED, calibrate, missed_targets, schedule, tally
from kimectl.gate.delays import fit_delays
from kimectl.gate.timed import Comparison, StoppingRule, race
from kimectl.gate.verdicts import Verdict
from tests.host.synthetic_pairs import measuring, plan, steady

RULE = StoppingRule(0.02)


@dataclass
class Made:
    """A case takes 100 µs, and `new(cycles)` with a delay."""

    new: object
    cases: int = 5
    can_be_slowed: bool = True
    gated: list = field(default_factory=list)

    def gate(self, delays, rule):
        self.gated.append(list(delays))
        delays = delays or [0] * self.cases
        comparisons = [Comparison("p", {"case": index}, plan(), plan()) for index in range(self.cases)]
        measure = measuring(lambda comparison, _: steady(new=self.new(delays[comparison.dims["case"]])))
        found, conditions = race(comparisons, rule, measure)
        return [check for (check,) in found], conditions

    def samples(self, delays):
        return [[steady(new=self.new(cycles)) for cycles in delays]] * 2


def test_two_hundred_comparisons_are_forty_runs_and_some_are_busy():
    kinds = schedule(200, Made(None))
    assert [kinds.count(kind) for kind in ("self", "busy", "slowed")] == [35, 5, 12]
    assert schedule(6, Made(None, can_be_slowed=False)) == ["self", "self"]


def test_each_run_has_processes_of_its_own_and_only_the_slowed_have_delays():
    subject, said = Made(lambda cycles: 100 + cycles / 500), []
    judgement = calibrate(subject, [SELF, SELF, SLOWED], RULE, said.append)
    assert subject.gated == [[], [], [2000] * 5] and len(judgement.conditions) == 18
    counts = tally(judgement)
    assert counts["self", "all"].verdicts == {Verdict.PASS: 10}
    assert counts["slowed", "p case=3"].verdicts == {Verdict.REGRESSION: 1}
    assert counts["slowed", "all"].slowdown == pytest.approx(0.04)
    assert missed_targets(judgement) == [] and said[-1].startswith("run 3 of 3, slowed, 6 processes")


@pytest.mark.parametrize(
    ("new", "missed"),
    [
        (lambda cycles: 110.0, "no false regression"),
        (lambda cycles: 100.0, "at least 95% of slowdowns caught"),
        (lambda cycles: 104.0 if cycles else 102.0, "at most 10% undecided on a quiet GPU"),
    ],
)
def test_it_names_the_target_that_it_misses(new, missed):
    assert missed_targets(calibrate(Made(new), [SELF, SLOWED], RULE, print)) == [missed]


@pytest.mark.parametrize(("hidden", "waves"), [(0, 1), (0, 60), (20_000, 1), (3000, 4)])
def test_a_delay_is_fitted_though_some_of_it_hides_or_repeats(hidden, waves):
    random = np.random.default_rng(0)

    def slowed(cycles):
        return 100 + max(cycles - hidden, 0) * waves / 1700

    (cycles,) = fit_delays(lambda tried: [(100, slowed(tried[0]) + random.normal(0, 0.1))], 1, 0.04)
    assert slowed(cycles) == pytest.approx(104, abs=0.4)
