"""A config's RoPE, as the frequencies that transformers computes from it."""

import math
from collections.abc import Callable
from dataclasses import dataclass, replace

import numpy as np

from kimectl.base.dtypes import Array
from kimectl.importers.fields import Fields, is_positive


@dataclass(frozen=True)
class Rotary:
    theta: float
    size: int  # the columns of a head that turn
    longest: int  # the most tokens for which this is right
    trained: int  # the context before it was stretched
    slowing: Array | None = None  # divides each pair's frequency
    scale: float = 1.0  # multiplies cos and sin

    @property
    def frequencies(self) -> Array:
        plain = self.theta ** (-np.arange(0, self.size, 2) / self.size)
        return np.asarray(plain if self.slowing is None else plain / self.slowing)


def read_rotary(config: Fields, head_size: int, longest: int, is_phi: bool) -> Rotary:
    """It is recorded in one spelling, so that a refit compares transformers 4's with 5's."""
    top = config.unrecorded()
    rope = top.part("rope_scaling" if top.get("rope_scaling") else "rope_parameters")
    rope.refuse(full_attention=None, sliding_attention=None)
    # Phi-3's first configs have two other names for LongRoPE.
    known = dict.fromkeys(("longrope", "su", "yarn"), _SCALINGS["longrope"]) if is_phi else _SCALINGS
    known = {"default": _SCALINGS["default"]} | known
    scaling = known[rope.choice("rope_type" if rope.get("rope_type") else "type", "default", known)]
    theta = rope.positive("rope_theta", top.positive("rope_theta", 10000))
    if theta <= 1:
        raise (rope if rope.get("rope_theta") else top).error("rope_theta", "but must be above 1")

    key = "partial_rotary_factor"
    stating = rope if rope.get(key) is not None else top
    if not is_phi:
        stating.refuse(partial_rotary_factor=1)
    size = int(head_size * stating.positive(key, 1))
    if size % 2 or not 0 < size <= head_size:
        raise stating.error(key, f"which turns {size} of a head's {head_size} columns; they go in pairs")

    key = "original_max_position_embeddings"
    trained = top.size(key, 4096 if is_phi else rope.size(key, longest), least=2)
    rotary = scaling(rope, Rotary(theta, size, longest, trained))
    config.taken |= {"rope_theta": theta, "partial_rotary_factor": size / head_size}
    if rotary.slowing is not None:
        config.taken["rope_scaling"] = [float(np.float32(each)) for each in (rotary.scale, *rotary.slowing)]
    return rotary


def _linear(rope: Fields, plain: Rotary) -> Rotary:
    factor = rope.positive("factor")
    return replace(plain, slowing=np.full(plain.size // 2, factor))


def _blend(factor: float, kept: Array) -> Array:
    """What slows pairs that keep these shares of their frequencies, while the rest is divided by `factor`."""
    share = np.clip(kept, 0, 1)
    return np.asarray(1 / (share + (1 - share) / factor))


def _llama3(rope: Fields, plain: Rotary) -> Rotary:
    low, high = rope.positive("low_freq_factor"), rope.positive("high_freq_factor")
    if high < low:
        raise rope.error("high_freq_factor", f"which is below the `low_freq_factor` of {low:g}")
    turns = plain.trained * plain.frequencies / math.tau
    kept = (turns - low) / (high - low) if high > low else turns > low
    return replace(plain, slowing=_blend(rope.positive("factor"), kept))


def _yarn(rope: Fields, plain: Rotary) -> Rotary:
    factor = rope.positive("factor", plain.longest / plain.trained)

    def pair_that_turns(key: str, default: float) -> float:
        turns = rope.number(key, default) or default
        return plain.size / 2 * math.log(plain.trained / (turns * math.tau), plain.theta)

    def gain(weight: float) -> float:
        return 1 + 0.1 * weight * math.log(max(factor, 1))

    first, last = pair_that_turns("beta_fast", 32), pair_that_turns("beta_slow", 1)
    if rope.flag("truncate", True):
        first, last = math.floor(first), math.ceil(last)
    first, last = max(first, 0), min(last, plain.size - 1)
    kept = 1 - (np.arange(plain.size // 2) - first) / (last - first or 0.001)
    above, below = rope.number("mscale", 0), rope.number("mscale_all_dim", 0)
    scale = rope.positive("attention_factor", gain(above) / gain(below) if above and below else gain(1))
    # Qwen's instructions add YaRN to a config, and leave its `max_position_embeddings` as it was.
    longest = max(plain.longest, int(min(factor * plain.trained, 2**31 - 1)))
    return replace(plain, longest=longest, slowing=_blend(factor, kept), scale=scale)


def _longrope(rope: Fields, plain: Rotary) -> Rotary:
    """Past the trained length, every position turns by other frequencies, even those in the cache."""
    short, pairs = rope.get("short_factor"), plain.size // 2
    if not isinstance(short, list) or len(short) != pairs or not all(map(is_positive, short)):
        raise rope.error("short_factor", f"but must be a list of {pairs} numbers above 0")
    factor = rope.positive("factor", plain.longest / plain.trained)
    scale = rope.positive("attention_factor", math.sqrt(1 + math.log(max(factor, 1), plain.trained)))
    return replace(
        plain, longest=min(plain.longest, plain.trained), slowing=np.array(short, float), scale=scale
    )


_SCALINGS: dict[str, Callable[[Fields, Rotary], Rotary]] = {
    "default": lambda rope, plain: plain,
    "linear": _linear,
    "dynamic": lambda rope, plain: plain,  # it starts to act past `max_position_embeddings`
    "llama3": _llama3,
    "yarn": _yarn,
    "longrope": _longrope,
}
