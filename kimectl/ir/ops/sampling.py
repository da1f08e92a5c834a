"""Drawing an id from each row of logits.

The id is that of the largest `logit + temperature * noise` among those that top-k and top-p keep. The noise
is Gumbel's, from a hash of the row's seed and the id. That draws from the softmax of the kept logits, and an
error in one logit changes the draw only where two ids all but tie.
"""

import numpy as np

from kimectl.base.dtypes import Array
from kimectl.base.errors import InputError
from kimectl.base.faults import Fault
from kimectl.base.sizes import Shape, format_shape
from kimectl.ir.node import Node, Standalone

LARGEST_VOCABULARY = 2**21 - 1  # the kernel keeps three counts in 64 bits
_TEMPERATURES = 1e-30, 1e30  # between which f32 neither overflows nor loses a difference
# How far a kernel's arithmetic may move a share of the probability, or a score as a part of its terms' size.
_SHARE_ERROR, _SCORE_ERROR = 1e-5, 1e-6


def _mixed(words: Array) -> Array:
    """The output function of SplitMix64."""
    words = (words ^ words >> np.uint64(30)) * np.uint64(0xBF58476D1CE4E5B9)
    words = (words ^ words >> np.uint64(27)) * np.uint64(0x94D049BB133111EB)
    return np.asarray(words ^ words >> np.uint64(31))


def _noise(seed: int, count: int) -> Array:
    steps = np.arange(1, count + 1, dtype=np.uint64) * np.uint64(0x9E3779B97F4A7C15)
    words = _mixed(_mixed(np.array([seed % 2**64], np.uint64)) + steps)
    return np.asarray(-np.log(-np.log1p(-(words >> np.uint64(32) | np.uint64(1)).astype(np.float64) / 2**32)))


def kept_ids(logits: Array, temperature: float, top_k: int, top_p: float) -> Array:
    """Those with fewer than top_k above them, and of these those with less than top_p of the mass above."""
    kept = logits > -np.inf
    if 0 < top_k < len(logits):
        kept &= logits >= np.partition(logits, -top_k)[-top_k]
    if top_p < 1:
        falling = np.sort(logits[kept])[::-1]
        masses = np.exp((falling - falling[0]) / temperature)
        count = np.searchsorted(np.cumsum(masses) - masses, top_p * masses.sum())
        kept &= logits >= falling[max(count, 1) - 1]
    return np.asarray(kept)


def _is_greedy(row: int, logits: Array, temperature: float, top_k: int, top_p: float) -> bool:
    if not logits.max() > -np.inf:
        raise InputError(Fault.BAD_LOGITS.message(row, 0))
    if not (temperature >= 0 and top_k >= 0 and 0 <= top_p <= 1):
        raise InputError(Fault.BAD_SAMPLING.message(row, 0))
    return bool(temperature == 0 or logits.max() == np.inf)


def _draws(row: int, *given: Array, errors: tuple[float, float] = (0, 0)) -> Array:
    """The ids that this row may give, where shares and scores are in doubt by `errors`."""
    logits = given[0].astype(np.float64)
    temperature, top_k, top_p, seed = (each.item() for each in given[1:])
    if _is_greedy(row, logits, temperature, top_k, top_p):
        return np.array([logits.argmax()])
    temperature, doubt = np.clip(temperature, *_TEMPERATURES), errors[0] if top_p < 1 else 0
    scores = logits + temperature * _noise(seed, len(logits))
    surely = kept_ids(logits, temperature, top_k, top_p - doubt)
    perhaps = kept_ids(logits, temperature, top_k, top_p + doubt) if doubt else surely
    best = scores[surely].max()
    return np.flatnonzero(perhaps & (scores >= best - errors[1] * (abs(best) + 32 * temperature)))


class _Sample(Standalone):
    def shape(self, logits: Node, *settings: Node) -> Shape:
        if len(logits.shape) != 2 or not isinstance(logits.shape[1], int):
            raise InputError(
                f"the logits must be [rows, vocabulary], with a fixed vocabulary, "
                f"but they are {logits.description}"
            )
        if not 0 < logits.shape[1] <= LARGEST_VOCABULARY:
            raise InputError(f"the vocabulary is {logits.shape[1]}, but it must be 1 to {LARGEST_VOCABULARY}")
        for name, each in zip(self.operands[1:], settings, strict=True):
            if each.shape != logits.shape[:1]:
                raise InputError(
                    f"{name} must be {format_shape(logits.shape[:1])}, an entry for each row, "
                    f"but it is {each.description}"
                )
        return logits.shape[:1]

    def values(self, node: Node) -> tuple[Node, ...]:
        return node.args[:1]

    def reference(self, node: Node, *arguments: Array) -> Array:
        rows = enumerate(zip(*arguments, strict=True))
        return np.array([_draws(row, *given)[0] for row, given in rows], np.int64)

    def allows(self, ids: Array, *arguments: Array) -> Array:
        """For each row, whether its id is the reference's, or so near a tie that f32 could choose it."""
        rows = enumerate(zip(ids, *arguments, strict=True))
        errors = _SHARE_ERROR, _SCORE_ERROR
        return np.array([own in _draws(row, *given, errors=errors) for row, (own, *given) in rows], bool)


SAMPLE = _Sample("sample", ("logits", "temperature", "top_k", "top_p", "seeds"), counts=True)
