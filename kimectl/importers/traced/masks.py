"""What a model does to attention's scores, as the `causal`, `window`, `mask` and `bias` of a spec.

A score of -inf hides its key for good. The lowest number of the scores' type does so only while its query
sees some other key: a query that sees none attends to all keys alike. Any other fill hides nothing, since the
other scores may be lower still, so it stays in a bias.

A mask of numbers that multiplies the fill, as in `(1 - m) * fill`, may hold more than 0 and 1. Each query
then attends to the keys that are lowered least.
"""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace
from functools import reduce

import numpy as np

from kimectl.base.dtypes import DType
from kimectl.base.sizes import Shape, evaluate
from kimectl.importers.traced import maths, views
from kimectl.importers.traced.constants import samples
from kimectl.importers.traced.dims import times
from kimectl.importers.traced.graph import Reads, Value, in_order
from kimectl.importers.traced.rewriting import either_way, remade, uncast

_LOWEST_SHARE = 0.99  # of a type's range; bf16's lowest number is this near f32's
_ABSORBING = -1e30  # any score that is added to this is lost in its rounding
_LARGEST_BIAS = 1 << 30  # bytes; past this, two more launches for each attention are the smaller cost
_DEEPEST = 4  # sums within sums
_LOST_SCORES = 16  # a sum that rounds by so much has lost the usual scores


@dataclass(frozen=True)
class Step:
    """Adds `term` to the scores. With `fill`, it is a bool, and they become `fill` where it is false."""

    term: Value
    dtype: DType  # of the scores
    fill: float | None = None
    is_moderate: bool = False  # the fill hides nothing; its keys must be zeroed, for a bias to give it


@dataclass(frozen=True)
class Masking:
    mask: Value | None = None
    bias: Value | None = None
    options: dict[str, object] = field(default_factory=dict)
    # A query for which this is false attends to all keys alike. If the mask shows it all, a zero q does that.
    has_keys: Value | None = None
    shows_all: bool = True
    among: Value | None = None  # those keys, where they may not be all


@dataclass(frozen=True)
class _Hiding:
    visible: Value  # a bool, or else each key's level
    fill: float
    # For levels: the reduction that finds the one that is lowered least, and the level that adds nothing.
    grading: tuple[str, int] | None = None


def is_hiding(fill: float, scores: DType) -> bool:
    return fill <= -_LOWEST_SHARE * scores.largest


def masking(steps: Sequence[Step], scores: Shape) -> Masking:
    """The terms have the rank of `scores`, which is [batch, heads, queries, keys]."""
    if not steps:
        return Masking()
    memo = steps[0].term.graph.memo
    if (key := ("masking", tuple(steps), scores)) not in memo:
        memo[key] = _masking(steps, scores)
    found: Masking = memo[key]
    return found


def _masking(steps: Sequence[Step], scores: Shape) -> Masking:
    if any(step.is_moderate for step in steps):
        return Masking(bias=_as_one_bias(steps))
    biases, hidings = list[Value](), list[_Hiding]()
    for step in steps:
        if step.fill is not None:
            hidings.append(_Hiding(step.term, step.fill))
            continue
        for part in _parts(step.term, step.dtype):
            if isinstance(part, Value):
                biases.append(_small(part))
            else:
                hidings.append(part)
    if any(each.fill > -math.inf for each in hidings) and any(map(_may_hold_fills, biases)):
        return Masking(bias=_as_one_bias(steps))
    if graded := next((each for each in hidings if each.grading), None):
        return _by_levels(graded, biases, steps) if len(hidings) == 1 else Masking(bias=_as_one_bias(steps))
    options, rest = dict[str, object](), list[_Hiding]()
    left = right = math.inf
    for hiding in hidings:
        for truth in _conjuncts(hiding.visible):
            if band := _band(truth, scores):
                left, right = min(left, band[0]), min(right, band[1])
            else:
                rest.append(replace(hiding, visible=truth))
    if right == 0:
        options["causal"] = True
    if left < math.inf or 0 < right < math.inf:
        options["window"] = [int(min(side, 2**30 - 1)) for side in (left, right)]
    mask = reduce(Value.__and__, (each.visible for each in rest)) if rest else None
    bias = reduce(Value.__add__, biases) if biases else None
    if mask is None or all(each.fill == -math.inf for each in hidings):
        return Masking(mask, bias, options)
    is_padding = mask.shape[1:3] == (1, 1) and len({replace(each, visible=mask) for each in rest}) == 1
    # Added masks lower a key twice if both hide it, which a query that sees no key notices.
    are_added = any(step.fill is None for step in steps)
    is_twice = are_added and sum(any(_conjuncts(each.visible)) for each in hidings) > 1
    if not is_padding or options or bias or is_twice:
        if _is_small(whole := _as_one_bias(steps)) or len(hidings) > 1:
            return Masking(bias=whole)
        visible = hidings[0].visible
        return Masking(mask, bias, options, maths.reduce("any", _small(visible), [-1], keepdims=True), False)
    keys = views.flatten(mask, 1)
    has_keys = maths.reduce("any", keys, [1], keepdims=True)
    mask = views.reshape(keys | ~has_keys, mask.shape)
    return Masking(mask, has_keys=views.reshape(has_keys, [-1, 1, 1, 1]))


def _may_hold_fills(bias: Value) -> bool:
    """Whether it may lower the visible keys as far as the hidden ones, as a mask that the caller made can."""
    leaves = (maths.number_of(each) or bias.graph.leaves.get(each) for each in in_order([bias]))
    numbers = (np.asarray(each) for each in leaves if isinstance(each, float | np.ndarray))
    return Reads.INPUTS in bias.reads or any(
        each.dtype != object and (np.abs(each.astype(np.float64)) >= DType.F16.largest / 2).any()
        for each in numbers
    )


def _by_levels(hiding: _Hiding, biases: Sequence[Value], steps: Sequence[Step]) -> Masking:
    assert hiding.grading
    (reduction, neutral), levels, whole = hiding.grading, _small(hiding.visible), _as_one_bias(steps)
    if levels.shape[1:3] != (1, 1) or (biases and _is_small(whole)):
        return Masking(bias=whole)
    keys = views.flatten(levels, 1)
    best = maths.reduce(reduction, keys, [1], keepdims=True)
    mask = views.reshape(maths.elementwise("equal", keys, best), levels.shape)
    has_keys = views.reshape(maths.elementwise("equal", best, neutral), [-1, 1, 1, 1])
    if biases:
        return Masking(mask, reduce(Value.__add__, biases), has_keys=has_keys, shows_all=False, among=mask)
    return Masking(mask, has_keys=has_keys)


def _is_small(bias: Value) -> bool:
    return evaluate(times(*bias.shape, bias.dtype.bytes), bias.graph.dims.largest) <= _LARGEST_BIAS


def _small(value: Value) -> Value:
    return views.with_rank(views.unexpanded(value), value.rank)


def _as_one_bias(steps: Sequence[Step]) -> Value:
    if len(steps) == 1 and steps[0].fill is None:
        return _small(uncast(steps[0].term))
    total = steps[0].term.graph.number(0.0, DType.F64 if steps[0].dtype is DType.F64 else DType.F32)
    for step in steps:
        if step.fill is not None:
            fill = step.fill if step.is_moderate else _absorbing(step.fill)
            total = maths.where(step.term, total, fill, maths.promoted(total))
        else:
            total = total + maths.cast(step.term, maths.promoted(total, step.term))
    return _small(total)


def _absorbing(fill: float) -> float:
    """What a bias needs in its place to lose the scores as it does. Fills keep their order."""
    return fill if fill <= _ABSORBING else _ABSORBING * math.log(-fill, -_ABSORBING)


def shows_through(steps: Sequence[Step]) -> bool:
    """Whether a term that is added after these would decide a row that one has filled, as no bias can say."""
    return any(
        step.fill is not None
        and not step.is_moderate
        and -step.fill * step.dtype.roundoff < _LOST_SCORES
        and not (step.term.is_constant and step.term.rank > 1 and _band(step.term, step.term.shape))
        for step in steps
    )


def _parts(term: Value, dtype: DType, depth: int = 0) -> list[Value | _Hiding]:
    """A sum of biases, and of masks that add 0 to the scores that they keep."""
    term = uncast(term)
    if maths.number_of(term) == 0:
        return []
    if found := _two_sided(term, dtype):
        hiding, kept = found
        rest = _parts(views.with_rank(kept, term.rank), dtype, depth + 1) if kept else []
        return [replace(hiding, visible=views.with_rank(hiding.visible, term.rank)), *rest]
    parts: list[Value | _Hiding] = []
    if term.op == "add" and depth < _DEEPEST:
        terms = (views.with_rank(each, term.rank) for each in term.args)
        parts = [part for each in terms for part in _parts(each, dtype, depth + 1)]
    if term.op in views.VIEWS:
        for part in _parts(term.args[0], dtype, depth):
            inner = views.expand(part if isinstance(part, Value) else part.visible, term.args[0].shape)
            seen = remade(term, [inner])
            parts.append(seen if isinstance(part, Value) else replace(part, visible=seen))
    return parts if any(isinstance(each, _Hiding) for each in parts) else [term]


def _two_sided(term: Value, dtype: DType) -> tuple[_Hiding, Value | None] | None:
    """What it hides, and what it adds to the other scores."""
    if term.op == "where":
        condition, *sides = term.args
        for visible, kept, other in (condition, *sides), (~condition, *sides[::-1]):
            if (fill := maths.number_of(other)) is not None and is_hiding(fill, dtype):
                # As in `x.masked_fill(x.bool(), -3.4e38)`.
                is_zero = kept is sides[1] and condition is maths.cast(kept, DType.BOOL)
                return _Hiding(visible, fill), None if is_zero else kept
    for hidden, factor in either_way(term, "mul"):
        if (fill := maths.number_of(factor)) is not None and is_hiding(fill, dtype) and math.isfinite(fill):
            found = _multiplied(hidden, fill)
            if found and not (found.grading and term.is_constant):
                return found, None
    if term.is_constant and term.op not in ("number", *views.VIEWS):
        fills = set[float]()
        for sample in samples(term, offsets=True):
            if sample is None:
                return None
            fills.update(np.unique(sample[sample != 0]).astype(np.float64).tolist())
            if len(fills) > 1 or not all(is_hiding(each, dtype) for each in fills):
                return None
        if fills:
            return _Hiding(maths.elementwise("equal", term, 0.0), fills.pop()), None
    return None


def _multiplied(hidden: Value, fill: float) -> _Hiding | None:
    """Of `hidden * fill`, from the integers behind it where it has them. None if its levels may be close."""

    def source(value: Value) -> Value:
        value = uncast(value)
        if value.op in views.VIEWS:
            return remade(value, [source(value.args[0])])
        return value.args[0] if value.op == "cast" else value

    if hidden.op == "sub" and maths.number_of(hidden.args[0]) == 1:
        if not (kept := source(hidden.args[1])).dtype.is_float:
            return _Hiding(kept, fill, grading=None if kept.dtype is DType.BOOL else ("amax", 1))
        return _Hiding(hidden, fill, grading=("amin", 0)) if fill <= _ABSORBING else None
    if (lost := source(hidden)).dtype.is_float:
        return None
    return _Hiding(~lost, fill) if lost.dtype is DType.BOOL else _Hiding(lost, fill, grading=("amin", 0))


def _conjuncts(truth: Value) -> Iterator[Value]:
    """Truths of its rank, each as small as it can be, that must all hold."""
    if truth.op == "both":
        for each in truth.args:
            yield from _conjuncts(views.with_rank(each, truth.rank))
    elif truth.op == "invert" and truth.args[0].op == "either":
        for each in truth.args[0].args:
            yield from _conjuncts(views.with_rank(~each, truth.rank))
    elif truth.op in views.VIEWS and len(inner := list(_conjuncts(truth.args[0]))) != 1:
        yield from (_small(remade(truth, [views.expand(each, truth.args[0].shape)])) for each in inner)
    elif not maths.number_of(truth):
        yield _small(truth)


def _band(truth: Value, scores: Shape) -> tuple[float, float] | None:
    """How far back and ahead of its own place each query sees, if a constant mask says only that."""
    if not truth.is_constant:
        return None
    whole = views.expand(truth, scores[-2:])
    found = []
    for sample in samples(whole, offsets=True):
        if sample is None or sample.shape[-2] > sample.shape[-1]:  # then some queries would have no place
            return None
        found.append(sample)
    queries, keys = found[-1].shape[-2:]
    last = found[-1][(0,) * (whole.rank - 2)]
    left, right = float(last[-1].sum() - 1), float(last[0, keys - queries :].sum() - 1)
    if min(left, right) < 0:
        return None
    left, right = math.inf if left == keys - 1 else left, math.inf if right == queries - 1 else right
    for sample in found:
        queries, keys = sample.shape[-2:]
        places, own = np.arange(keys), np.arange(keys - queries, keys)[:, None]
        if not (sample == ((places >= own - left) & (places <= own + right))).all():
            return None
    return left, right
