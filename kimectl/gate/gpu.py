"""The gate's one step that needs a GPU."""

from collections.abc import Sequence

from kimectl.bench.duel import Conditions, Pair, PairSamples, duel
from kimectl.gate.sequential import Contest


def measure(contests: Sequence[Contest], seed: int) -> tuple[list[PairSamples], Conditions]:
    pairs = [
        Pair(
            each.base or each.new, each.new, each.dims, floors=each.floor is not None, handicap=each.handicap
        )
        for each in contests
    ]
    return duel(pairs, seed)
