"""How a duel's calls are cut into slices and put in order. Nothing here needs a GPU.

A block, which gives one sample of a side, is `SLICES` graphs with the other sides' graphs between them.
Under a power limit the clocks drift by more in a block than the gate's margin, and slices share that drift.
"""

import math
from collections.abc import Sequence
from fractions import Fraction
from random import Random

from kimectl.base.sizes import ceil_div, round_up

SLICES = 10


def slice_calls(least: int, extra_calls: float) -> tuple[int, list[int]]:
    """The calls that each slice counts, and those that each runs, which in a block are `extra_calls` more."""
    share = Fraction(extra_calls).limit_denominator(10_000)
    counted = round_up(least, share.denominator // math.gcd(share.denominator, SLICES))
    return counted, _even_parts(int(SLICES * counted * (1 + share)), SLICES)


def laps(calls: int, period: int) -> list[int]:
    """Each call's place in a rotation. The laps are of one length, since a short one would be found in L2."""
    return [place for length in _even_parts(calls, ceil_div(calls, period)) for place in range(length)]


def block_order(sides: Sequence[str], random: Random) -> list[tuple[str, int]]:
    """One block of each side, as (side, slice): in random order and back, which cancels a steady drift."""
    order = []
    for index in range(0, SLICES, 2):
        turn = random.sample(sides, len(sides))
        order += [(side, index) for side in turn] + [(side, index + 1) for side in reversed(turn)]
    return order


def _even_parts(total: int, parts: int) -> list[int]:
    return [total * (index + 1) // parts - total * index // parts for index in range(parts)]
