"""Recognising attention: a product, work on its scores, a softmax and a second product."""

import math
from dataclasses import dataclass, replace

from kimectl.base.dtypes import DType
from kimectl.base.sizes import Shape, Size, quotient
from kimectl.importers.traced import maths, views
from kimectl.importers.traced.dims import times
from kimectl.importers.traced.graph import Reads, Value
from kimectl.importers.traced.masks import Step, is_hiding, masking, shows_through
from kimectl.importers.traced.rewriting import axes_of, either_way, remade, scaled, uncast


@dataclass(frozen=True)
class _Scores:
    q: Value  # [..., queries, size]
    k: Value  # [..., keys, size]
    shapes: tuple[Shape, ...]  # all that the scores have on their way, with the same last two axes
    scale: float = 1.0
    softcap: float | None = None
    steps: tuple[tuple[Step, Shape], ...] = ()  # each with the scores' shape at that time


def recognise(value: Value) -> Value | None:
    if not (factors := _factors(value)) or not value.dtype.is_float or value.dtype.is_fp8:
        return None
    (weights, v), shapes = factors, [(*value.shape[:-1], factors[0].shape[-1])]
    softmax = _softmax_behind(weights)
    if not softmax or times(*softmax.shape) != times(*shapes[0]) or not (scores := _scores(softmax.args[0])):
        return None
    (q, q_scale), (k, k_scale) = _unscaled(scores.q), _unscaled(scores.k)
    shapes += [*scores.shapes, softmax.shape]
    if q.op == "reshape" and q.args[0].shape[-2:] == q.shape[-2:]:
        shapes.append((*q.args[0].shape[:-1], shapes[0][-1]))
    finest = max((each for each in shapes if times(*each) == times(*shapes[0])), key=len)
    lead = (times(*finest[:-3]), finest[-3]) if len(finest) > 3 else _batch_and_heads(q, times(*finest[:-2]))

    def with_lead(x: Value, shape: Shape) -> Value:
        return views.reshape(
            views.expand(x, (*shape[:-2], 1, 1)), (*lead, *views.with_rank(x, max(x.rank, 2)).shape[-2:])
        )

    steps = [replace(step, term=with_lead(step.term, shape)) for step, shape in scores.steps]
    found = masking(steps, (*lead, *finest[-2:]))
    q, k, v = (
        views.transpose(maths.cast(with_lead(x, shape), value.dtype), 1, 2)
        for x, shape in ((q, scores.shapes[0]), (k, scores.shapes[0]), (v, value.shape))
    )
    every_v, fewer = v, (_fewer_heads(k, 2), _fewer_heads(v, 2))
    kept = [views.with_rank(views.unexpanded(step.term), 4) for step in steps if step.is_moderate]
    if fewer[0].shape == fewer[1].shape and all(each.shape[1] == 1 for each in kept):
        k, v = fewer
    for each in kept:
        k = maths.where(views.permute(each, [0, 3, 1, 2]), k, 0.0)
    if found.has_keys and found.shows_all:
        q = maths.where(found.has_keys, q, 0.0)
    scale, size = scores.scale * q_scale * k_scale, q.shape[-1]
    is_usual = isinstance(size, int) and math.isclose(scale, size**-0.5, rel_tol=1e-6)
    options = {"scale": None if is_usual else scale, "softcap": scores.softcap, **found.options}
    result = maths.call("attention", q, k, v, dtype=value.dtype, mask=found.mask, bias=found.bias, **options)
    if found.has_keys and not found.shows_all:
        averaged = _average(every_v, found.among)
        result = maths.where(views.transpose(found.has_keys, 1, 2), result, averaged)
    return views.reshape(views.transpose(result, 1, 2), value.shape)


def _average(v: Value, among: Value | None) -> Value:
    """Over all keys, or those of a mask of [batch, 1, 1, keys]."""
    if among is None:
        return maths.reduce("mean", v, [1], keepdims=True)
    chosen = views.transpose(among, 1, 3)
    shares = maths.scan("softmax", maths.where(chosen, 0.0, -math.inf, DType.F32), 1)
    return maths.reduce("sum", v * shares, [1], keepdims=True, dtype=v.dtype)


def _batch_and_heads(q: Value, matrices: Size) -> tuple[Size, Size]:
    """Where a model holds both as one axis, the split that lets the kernel read q where it was computed."""
    source = q
    while source.op in views.VIEWS:
        source = source.args[0]
    for batch in source.shape[:-1]:
        heads = quotient(matrices, batch)
        if isinstance(heads, int) and quotient(source.shape[-1], times(heads, q.shape[-1])):
            return batch, heads
    return matrices, 1


def _factors(value: Value) -> tuple[Value, Value] | None:
    """a and b, if it is `a @ b` of two activations."""
    if value.op not in ("matmul", "linear") or Reads.INPUTS not in value.args[1].reads:
        return None
    a, b = value.args
    return a, uncast(b) if value.op == "matmul" else views.transpose(uncast(b))


def _keeps_matrices(value: Value) -> bool:
    return value.op == "reshape" and value.rank > 1 and value.shape[-2:] == value.args[0].shape[-2:]


def _softmax_behind(weights: Value) -> Value | None:
    """It passes the guards that give an empty row zeros, since the kernel does that too."""
    weights = uncast(weights)
    if _keeps_matrices(weights):
        return _softmax_behind(weights.args[0])
    if weights.op == "where" and maths.number_of(weights.args[1]) == 0:
        condition, _, softmax = map(uncast, weights.args)
        if softmax.op == "softmax" and _tests_for_no_key(condition, softmax):
            return _softmax_behind(softmax)
    is_last = weights.op == "softmax" and weights.options["axis"] == weights.rank - 1 > 0
    return weights if is_last else None


def _tests_for_no_key(condition: Value, softmax: Value) -> bool:
    def is_scores(value: Value) -> bool:
        return uncast(value) is uncast(softmax.args[0])

    def is_along_keys(value: Value, op: str) -> bool:
        return value.op == op and axes_of(value) == [softmax.rank - 1]

    def lowest(value: Value) -> Value | None:
        is_test = value.op == "equal" and maths.number_of(value.args[1]) == -math.inf
        return uncast(value.args[0]) if is_test else None

    if condition.op == "isnan":
        return uncast(condition.args[0]) is softmax
    if most := lowest(condition):
        return is_along_keys(most, "amax") and is_scores(most.args[0])
    if condition.op == "invert" and is_along_keys(condition.args[0], "any"):
        tested = lowest(~condition.args[0].args[0])
    else:
        tested = lowest(condition.args[0]) if is_along_keys(condition, "all") else None
    return tested is not None and is_scores(tested)


def _scores(value: Value, depth: int = 0) -> _Scores | None:
    value = uncast(value)
    if factors := _factors(value):
        return _Scores(uncast(factors[0]), views.transpose(factors[1]), (value.shape,))
    if depth > 12:
        return None

    def behind(x: Value) -> _Scores | None:
        return _scores(x, depth + 1) if x.shape == value.shape else None

    def then(scores: _Scores, term: Value, fill: float | None = None) -> _Scores | None:
        if fill is None and shows_through([step for step, _ in scores.steps]):
            return None
        step = Step(views.with_rank(term, value.rank), value.dtype, fill)
        if fill is not None and not is_hiding(fill, value.dtype):
            step = replace(step, term=views.with_rank(views.unexpanded(term), value.rank), is_moderate=True)
            if step.term.shape[-2] != 1:
                return None  # a key can be zeroed only for all queries
        return replace(scores, steps=(*scores.steps, (step, value.shape)))

    if _keeps_matrices(value) and (scores := _scores(value.args[0], depth + 1)):
        return replace(scores, shapes=(*scores.shapes, value.shape))
    if (found := scaled(value)) and 0 < (factor := found[1]) < math.inf:
        inner = found[0]
        if inner.op == "tanh" and (scores := behind(inner.args[0])) and not (scores.steps or scores.softcap):
            return replace(scores, scale=scores.scale * factor, softcap=factor)
        scores = behind(inner)
        if (
            scores
            and not scores.softcap
            and all(s.is_moderate or (s.fill or -math.inf) * factor < -200 for s, _ in scores.steps)
        ):
            steps = tuple((_times(step, factor), shape) for step, shape in scores.steps)
            return replace(scores, scale=scores.scale * factor, steps=steps)
    for x, term in either_way(value, "add"):
        if scores := behind(x):
            return then(scores, term)
    if value.op == "sub" and (scores := behind(value.args[0])):
        term = uncast(value.args[1])
        is_shift = term.op == "amax" and axes_of(term) == [value.rank - 1]
        return scores if is_shift and not depth else then(scores, -term)
    if value.op == "where":
        condition, *sides = value.args
        for visible, x, other in (condition, *sides), (~condition, *sides[::-1]):
            if (fill := maths.number_of(other)) is not None and fill < math.inf and (scores := behind(x)):
                return then(scores, visible, fill)
    return None


def _times(step: Step, factor: float) -> Step:
    if step.fill is None:
        return replace(step, term=step.term * factor)
    if step.is_moderate:
        return replace(step, fill=step.fill * factor)
    return replace(step, fill=max(step.fill * factor, min(step.fill, -DType.F32.largest)))


def _unscaled(x: Value) -> tuple[Value, float]:
    """Without the positive numbers that multiply it, and their product."""
    x = uncast(x)
    if (found := scaled(x)) and 0 < found[1] < math.inf:
        inner, factor = _unscaled(found[0])
        return inner, factor * found[1]
    if x.op in ("reshape", "permute", "expand"):
        inner, factor = _unscaled(x.args[0])
        return remade(x, [inner]), factor
    return x, 1.0


def _fewer_heads(x: Value, axis: int) -> Value:
    """Without the repeats of each head, which lie along `axis`."""
    if x.op == "permute":
        return views.permute(_fewer_heads(x.args[0], x.options["axes"][axis]), x.options["axes"])
    if x.op == "expand" and x.args[0].rank and x.args[0].shape[axis] == 1:
        return views.narrow(x, axis, 0, 1)
    if x.op == "reshape" and (spread := x.args[0]).op == "expand" and spread.args[0].rank:
        for before, after in views.groups(spread.shape, x.shape):
            if after == [axis] and spread.args[0].shape[before[-1]] == 1:
                once = views.narrow(spread, before[-1], 0, 1)
                return views.reshape(once, [*x.shape[:axis], -1, *x.shape[axis + 1 :]])
    return x
