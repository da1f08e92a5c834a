"""Confidence intervals for a median, and for a ratio of times. They take plain numbers."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from statistics import geometric_mean, median, stdev

CONFIDENCE = 0.95
# The chance of a false regression in a whole run, and likewise of a false pass: 95% confidence.
RISK = 0.025
# Processes that agree more closely than this show the timer's steps or luck, and not precision.
LEAST_SPREAD = 0.002
# The standard error of a median over that of a mean, for normal samples.
MEDIAN_ERROR = math.sqrt(math.pi / 2)

Blocks = Sequence[float]


@dataclass(frozen=True)
class Estimate:
    """NEW's time over its rival's, with a confidence interval."""

    new_us: float
    rival_us: float
    ratio: float
    low: float
    high: float
    limit: float  # the largest ratio that is acceptable
    detectable: float  # the smallest ratio that an interval this wide would have called a regression
    processes: int


def median_interval(samples: Sequence[float]) -> tuple[float, float]:
    """The two order statistics that hold the true median with `CONFIDENCE`, whatever the distribution.

    Fewer than six samples cannot reach that confidence, and give their whole range.
    """
    ordered, count = sorted(samples), len(samples)
    # The number of samples below the true median is binomial. Drop from each end while its tail allows.
    dropped, tail, allowed = 0, 1 / 2**count, (1 - CONFIDENCE) / 2
    while dropped < count // 2 and (tail := tail + math.comb(count, dropped + 1) / 2**count) <= allowed:
        dropped += 1
    return ordered[dropped], ordered[-1 - dropped]


def over_processes(new: Sequence[Blocks], rival: Sequence[Blocks], limit: float, intervals: int) -> Estimate:
    """Student's interval over one log ratio a process, with `RISK` shared among a run's `intervals`.

    Blocks of one process share its placement and its clocks, so only processes count as independent.
    """
    new_us, rival_us = list(map(median, new)), list(map(median, rival))
    logs = [math.log(ours / theirs) for ours, theirs in zip(new_us, rival_us, strict=True)]
    error = max(stdev(logs), LEAST_SPREAD) / math.sqrt(len(logs))
    reach = _quantile(len(logs) - 1, intervals) * error
    return _estimate(geometric_mean(new_us), geometric_mean(rival_us), reach, limit, len(logs))


def over_rounds(new: Blocks, rival: Blocks, limit: float, intervals: int, noise: float) -> Estimate:
    """An interval from one process a side. `noise` stands in for the spread that one process cannot show."""
    errors = [MEDIAN_ERROR * stdev(map(math.log, side)) / math.sqrt(len(side)) for side in (new, rival)]
    within = _quantile(min(len(new), len(rival)) - 1, intervals) * math.hypot(*errors)
    return _estimate(median(new), median(rival), math.hypot(within, math.log1p(noise)), limit, 1)


def _quantile(freedom: int, intervals: int) -> float:
    from scipy.special import stdtrit  # slow to import, and only the gate needs it

    return -float(stdtrit(freedom, RISK / intervals))


def _estimate(new_us: float, rival_us: float, reach: float, limit: float, processes: int) -> Estimate:
    # Two or three wild samples can reach past what a float holds, and a millionfold says as much.
    ratio, factor = new_us / rival_us, math.exp(min(reach, math.log(1e6)))
    return Estimate(new_us, rival_us, ratio, ratio / factor, ratio * factor, limit, limit * factor, processes)
