import statistics

import numpy as np
import pytest

from kimectl.measure.timing import shuffled_rounds
from kimectl.tune.drift import steadied


def test_each_round_holds_each_entrant_once():
    order = shuffled_rounds([3, 5, 8, 9], 3)
    assert [sorted(order[start : start + 4]) for start in (0, 4, 8)] == [[3, 5, 8, 9]] * 3


@pytest.mark.parametrize("phase", range(6))
def test_a_swing_of_the_clock_does_not_hide_a_small_lead(phase):
    own = {entrant: 100 + 2 * (entrant * 7 % 24) for entrant in range(24)}
    order = shuffled_rounds(list(own), 4)
    swing = 1 + 0.1 * np.sin(phase + np.arange(len(order)) / 6)
    samples = steadied(order, [own[entrant] * factor for entrant, factor in zip(order, swing, strict=True)])
    ratios = [statistics.median(samples[entrant]) / own[entrant] for entrant in own]
    assert max(ratios) / min(ratios) < 1.015


@pytest.mark.parametrize("entrants", [[7], [7, 2]])
def test_steady_times_stay_as_they_are(entrants):
    order = shuffled_rounds(entrants, 3)
    samples = steadied(order, [10.0 * entrant for entrant in order])
    assert samples == {entrant: pytest.approx([10.0 * entrant] * 3) for entrant in entrants}
