"""Recognising activations, softmax and norms that a model spells out."""

from collections.abc import Callable, Mapping
from functools import partial

import numpy as np

from kimectl.base.dtypes import Array, DType
from kimectl.importers.traced import maths, views
from kimectl.importers.traced.dims import times
from kimectl.importers.traced.graph import Value
from kimectl.importers.traced.rewriting import axes_of, either_way, scaled, uncast
from kimectl.ir import ops

# For an op that a spelling may hold, the activations that it may be.
_ACTIVATIONS: Mapping[str, tuple[str, ...]] = {
    "erf": ("gelu",),
    "tanh": ("gelu_tanh", "mish"),
    "sigmoid": ("silu", "gelu_tanh"),
    "exp": ("silu", "sigmoid"),
    "clamp": ("hardswish",),
    "hardsigmoid": ("hardswish",),
}
# A step that jumps could do anything between two samples.
_CONTINUOUS = (
    *_ACTIVATIONS,
    *("add", "sub", "mul", "div", "neg", "pow", "log", "log1p", "softplus", "relu", "maximum", "minimum"),
)
_MOST_STEPS = 12
_SAMPLES = np.concatenate([np.linspace(-8, 8, 97), [-1e30, -300, -30, 30, 300, 6e4, 1e30]])


def recognise(value: Value) -> Value | None:
    if value.op not in ("mul", "div") or not value.dtype.is_float:
        return None
    found = _activation(value) or _softmax(value) or _norm(value)
    return found and maths.cast(found, value.dtype)


def _activation(value: Value) -> Value | None:
    """A few elementwise steps from one tensor are compared by their values, so any spelling will do."""
    steps, ends = list[Value](), {value}
    while ends and len(steps) < _MOST_STEPS:
        ends.remove(step := max(ends, key=lambda each: each.serial))
        if not isinstance(ops.OPS.get(step.op), ops.Elementwise) or (
            step.op not in _CONTINUOUS and uncast(step) is step
        ):
            return None
        steps.insert(0, step)
        ends.update(each for each in step.args if maths.number_of(each) is None)
        names = [name for each in steps for name in _ACTIVATIONS.get(each.op, ())]
        if len(ends) == 1 and names and (x := next(iter(ends))).dtype.is_float:
            # A 16-bit model's constants are rounded too.
            tolerance = (
                8 * min(max(each.dtype.roundoff for each in steps), 2**-10) if x.dtype.bytes < 8 else 0
            )
            found = _sampled(steps, x)
            for name in names:
                if np.allclose(
                    found, _formula(name)(_SAMPLES), rtol=tolerance + 1e-12, atol=tolerance + 1e-12
                ):
                    return maths.elementwise(name, x)
    return None


def _formula(name: str, **options: float) -> Callable[..., Array]:
    op = ops.OPS[name]
    assert isinstance(op, ops.Elementwise)

    @np.errstate(all="ignore")
    def apply(*operands: Array) -> Array:
        return op.formula(*operands, *(options.get(key, default) for key, default in op.options.items()))

    return apply


def _sampled(steps: list[Value], x: Value) -> Array:
    found = {x: _SAMPLES}
    for step in steps:
        operands = (found[each] if each in found else np.float64(maths.number_of(each)) for each in step.args)
        found[step] = _formula(step.op, **step.options)(*operands)
    return found[steps[-1]]


def _softmax(value: Value) -> Value | None:
    powers, total = map(uncast, value.args)
    if value.op != "div" or powers.op != "exp" or total.op != "sum" or uncast(total.args[0]) is not powers:
        return None
    x, (axis, *others) = uncast(powers.args[0]), axes_of(total)
    if x.op == "sub" and (most := uncast(x.args[1])).op == "amax" and axes_of(most) == [axis]:
        is_shift = most.rank == x.rank and x.args[0].shape == x.shape
        x = uncast(x.args[0]) if is_shift else x
    return None if others else maths.scan("softmax", x, axis, value.dtype)


def _averaged(value: Value) -> tuple[Value, list[int]] | None:
    """x and the axes, if it is a mean of x that keeps them."""
    value = uncast(value)
    if value.op == "mean":
        return uncast(value.args[0]), axes_of(value)
    total, factor = scaled(value) or (value, 0)
    if total.op != "sum":
        return None
    count = times(*(total.args[0].shape[axis] for axis in axes_of(total)))
    is_mean = isinstance(count, int) and abs(count * factor - 1) < 1e-6
    return (uncast(total.args[0]), axes_of(total)) if is_mean else None


def _squared(value: Value) -> Value | None:
    is_power = value.op == "pow" and maths.number_of(value.args[1]) == 2
    is_product = value.op == "mul" and uncast(value.args[0]) is uncast(value.args[1])
    return uncast(value.args[0]) if is_power or is_product else None


def _under_root(value: Value, power: float) -> Value | None:
    """x, if it is x to the power of a half or of minus a half."""
    if value.op == {0.5: "sqrt", -0.5: "rsqrt"}[power] or (
        value.op == "pow" and maths.number_of(value.args[1]) == power
    ):
        return uncast(value.args[0])
    if value.op == "div" and maths.number_of(value.args[0]) == 1:
        return _under_root(uncast(value.args[1]), -power)
    return None


def _norm(value: Value) -> Value | None:
    pairs = either_way(value, "mul") or [(uncast(value.args[0]), uncast(value.args[1]))]
    for x, root in pairs:
        if (shifted := _under_root(root, -0.5 if value.op == "mul" else 0.5)) is None:
            continue
        sums = [(square, maths.number_of(eps)) for square, eps in either_way(shifted, "add")]
        for square, eps in [*sums, (shifted, 0.0)]:
            mean = _averaged(square)
            if mean and eps is not None and eps >= 0 and _squared(mean[0]) is x:
                return _normed(x, mean[1], eps, value.dtype)
    return None


def _normed(x: Value, axes: list[int], eps: float, dtype: DType) -> Value:
    op = "rms_norm"
    if x.op == "sub" and _averaged(x.args[1]) == (uncast(x.args[0]), axes):
        op, x = "layer_norm", uncast(x.args[0])
    order = [*(axis for axis in range(x.rank) if axis not in axes), *axes]
    moved = views.permute(maths.cast(x, dtype), order)
    return views.permute(maths.norm(op, moved, len(axes), None, None, eps), views.inverse(order))


def absorb_vectors(value: Value) -> Value | None:
    """A gain and a shift join the norm before them, which a kernel then does with no epilogue."""
    for norm, vector in (*either_way(value, "mul"), *either_way(value, "add")):
        is_vector = vector.shape[-1:] == norm.shape[-1:] and set(vector.shape[:-1]) <= {1}
        if norm.op in ("rms_norm", "layer_norm") and is_vector and norm.shape == value.shape:
            again = partial(maths.call, norm.op, norm.args[0], dtype=value.dtype, **norm.options)
            if value.op == "mul" and not norm.keywords:
                return again(gamma=views.reshape(vector, [-1]))
            if value.op == "add" and norm.op == "layer_norm" and norm.keywords == ("gamma",):
                return again(gamma=norm.args[1], beta=views.reshape(vector, [-1]))
    return None
