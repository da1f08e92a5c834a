"""Taking the drift of the GPU's clock out of a race.

Under a power limit the clock swings by 10% within tens of milliseconds, which is more than good candidates
differ by. If they run in a new order in each round, the swing and their own speeds can be fitted together.
"""

from collections.abc import Sequence

import numpy as np

_SAMPLES_A_KNOT = 5
_STIFFNESS = 0.3  # against bends in the drift, which keeps the fit determined


def steadied(order: Sequence[int], times: Sequence[float]) -> dict[int, list[float]]:
    """Each entrant's times, as they would have been at the race's mean clock."""
    entrants, logs = list(dict.fromkeys(order)), np.log(times)
    knots = max(2, len(order) // _SAMPLES_A_KNOT + 1)
    places = np.linspace(0, knots - 1, len(order))
    drift = np.maximum(0, 1 - np.abs(places[:, None] - np.arange(knots)))
    own = np.equal.outer(order, entrants)
    bends = _STIFFNESS * np.diff(np.eye(knots), 2, axis=0)
    system = np.block([[drift, own], [bends, np.zeros((len(bends), len(entrants)))]])
    swing = drift @ np.linalg.lstsq(system, np.pad(logs, (0, len(bends))), rcond=None)[0][:knots]
    steady = np.exp(logs - swing + swing.mean())
    return {entrant: steady[own[:, index]].tolist() for index, entrant in enumerate(entrants)}
