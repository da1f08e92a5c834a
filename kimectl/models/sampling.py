"""How a sequence's next ids are drawn."""

import hashlib
import math
import secrets
from numbers import Integral, Real
from typing import Any, NamedTuple

from kimectl.base.parameters import Kind, expect

_SEEDS = (1 << 53) - 1  # a line holds these exactly
_STRIDE = 0x13C6EF372FE94F  # odd, and the golden ratio's share of them
# Beyond these, dividing the logits in f32 could overflow, and the draws no longer change.
_COLDEST, _HOTTEST = 1e-20, 1e20


def _is(kind: type, value: Any) -> bool:
    return type(value) is int or (isinstance(value, kind) and not isinstance(value, bool))


COUNT = Kind("a whole number, 0 or more", lambda value: _is(Integral, value) and value >= 0)
_TEMPERATURE = Kind("a number, 0 or more", lambda value: _is(Real, value) and 0 <= value < math.inf)
_SHARE = Kind("a number above 0 and at most 1", lambda value: _is(Real, value) and 0 < value <= 1)


class Sampling(NamedTuple):
    temperature: float = 0.0
    top_k: int = 0
    top_p: float = 1.0
    key: int = 0

    def seed_at(self, position: int) -> int:
        """Of the draw of the token at that position, which so depends on no other sequence."""
        return (self.key + position * _STRIDE) & _SEEDS


GREEDY = Sampling()


def checked_sampling(temperature: Any, top_k: Any, top_p: Any, seed: Any) -> Sampling:
    """Any of them may be None."""
    if temperature is top_k is top_p is seed is None:
        return GREEDY
    expect(_TEMPERATURE.or_none(), temperature=temperature)
    expect(COUNT.or_none(), top_k=top_k, seed=seed)
    expect(_SHARE.or_none(), top_p=top_p)
    if temperature is None or temperature < _COLDEST:
        return GREEDY
    if seed is None:
        key = secrets.randbits(53)
    else:
        key = int.from_bytes(hashlib.blake2b(hex(seed).encode(), digest_size=8).digest())
    return Sampling(
        float(min(temperature, _HOTTEST)), min(int(top_k or 0), 2**31 - 1), float(top_p or 1), key
    )
