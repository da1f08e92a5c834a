"""Confidence intervals for a ratio of times, and the verdicts that follow from them."""

import math
from collections.abc import Sequence
from statistics import geometric_mean, median, stdev

from scipy.special import stdtrit

from kimectl.gate.verdicts import Estimate, Verdict

# The chance of a false regression in a whole run, and likewise of a false pass: 95% confidence.
RISK = 0.025
# Processes that agree more closely than this show the timer's steps or luck, and not precision.
LEAST_SPREAD = 0.002
# The standard error of a median over that of a mean, for normal samples.
MEDIAN_ERROR = math.sqrt(math.pi / 2)

Blocks = Sequence[float]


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
    return -float(stdtrit(freedom, RISK / intervals))


def _estimate(new_us: float, rival_us: float, reach: float, limit: float, processes: int) -> Estimate:
    # Two or three wild samples can reach past what a float holds, and a millionfold says as much.
    ratio, factor = new_us / rival_us, math.exp(min(reach, math.log(1e6)))
    return Estimate(new_us, rival_us, ratio, ratio / factor, ratio * factor, limit, limit * factor, processes)


def decide(estimate: Estimate) -> Verdict:
    if estimate.high < estimate.limit:
        return Verdict.PASS
    return Verdict.REGRESSION if estimate.low > estimate.limit else Verdict.UNDECIDED


def explain(estimate: Estimate, kind: str) -> str:
    """The reason for `decide`'s verdict on a check of time or of a floor."""
    verdict = decide(estimate)
    if kind == "floor":
        return (
            f"{1 / estimate.ratio:.3f} times cuBLASLt's speed ({1 / estimate.high:.3f} to "
            f"{1 / estimate.low:.3f}); the floor is {1 / estimate.limit:.3g}"
        )
    if verdict is Verdict.PASS:
        return ""
    if verdict is Verdict.REGRESSION:
        return f"at least {estimate.low - 1:.1%} slower"
    # With an interval this wide, two equal sides would not have passed either.
    noisy = estimate.high / estimate.ratio >= estimate.limit
    cause = "the noise is larger than the margin" if noisy else "the change is too near the margin"
    return f"{cause}; the smallest slowdown that this run could have seen is {estimate.detectable - 1:.1%}"
