"""The gate's one step that needs a GPU."""

from collections.abc import Sequence

from kimectl.gate.duel import Conditions, Pair, PairSamples, duel
from kimectl.gate.sequential import Contest


def measure(contests: Sequence[Contest], seed: int) -> tuple[list[PairSamples], Conditions]:
    pairs = [
        Pair(
            each.base or each.new,
            each.new,
            each.dims,
            floors=each.floor is not None,
            extra_calls=each.extra_calls,
        )
        for each in contests
    ]
    return duel(pairs, seed)
