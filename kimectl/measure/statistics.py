"""Statistics of plain numbers."""

import math
from collections.abc import Sequence

CONFIDENCE = 0.95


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
