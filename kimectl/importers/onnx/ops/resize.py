"""Resize. PyTorch's forms are the spec's `interpolate`; any other is a weighted sum of gathers."""

import math
from dataclasses import dataclass, replace
from functools import reduce

import numpy as np

from kimectl.base.dtypes import Array, DType
from kimectl.importers.onnx.call import Call, translates
from kimectl.importers.traced import images, maths, views
from kimectl.importers.traced.graph import Unsupported, Value
from kimectl.importers.traced.known import fixed

_MOST_LENGTH, _MOST_TAPS = 1 << 16, 64
_TRANSFORMS = (
    *("half_pixel", "half_pixel_symmetric", "pytorch_half_pixel", "align_corners", "asymmetric"),
    *("tf_half_pixel_for_nn", "tf_crop_and_resize"),
)


@dataclass(frozen=True)
class _Method:
    mode: str
    transform: str = "asymmetric"
    rounding: str = "floor"
    cubic: float = -0.75
    antialias: bool = False
    excludes_outside: bool = False
    outside: float = 0.0


@dataclass(frozen=True)
class _Axis:
    old: int
    new: int
    scale: float
    start: float = 0.0  # of the region, as fractions of the axis
    end: float = 1.0

    def sources(self, transform: str) -> Array:
        """Where each new element lies among the old."""
        places, last = np.arange(self.new, dtype=np.float64), self.old - 1
        centred = (places + 0.5) / self.scale - 0.5
        if transform == "tf_crop_and_resize":
            shares = places / (self.new - 1) if self.new > 1 else places + 0.5
            return np.asarray(self.start * last + shares * (self.end - self.start) * last)
        by_transform = {
            "half_pixel": centred,
            "half_pixel_symmetric": centred + (self.old - self.new / self.scale) / 2,
            "pytorch_half_pixel": centred if self.new > 1 else places,
            "align_corners": places * last / max(self.new - 1, 1),
            "asymmetric": places / self.scale,
            "tf_half_pixel_for_nn": centred + 0.5,
        }
        return np.asarray(by_transform[transform])


def _nearest(axis: _Axis, method: _Method) -> Array:
    # Runtimes work in f32, in which 11 / 1.1 is 10.
    sources = axis.sources(method.transform).astype(np.float32)
    by_rounding = {
        "floor": np.floor(sources),
        "ceil": np.ceil(sources),
        "round_prefer_floor": np.ceil(sources - 0.5),
        "round_prefer_ceil": np.floor(sources + 0.5),
    }
    return np.asarray(by_rounding[method.rounding].clip(0, axis.old - 1), np.int32)


def _taps(axis: _Axis, method: _Method) -> tuple[Array, Array]:
    """The old elements that make each new one, and their weights, both as [taps, new]."""
    narrowing = min(axis.scale, 1.0) if method.antialias else 1.0
    reach = math.ceil((1 if method.mode == "linear" else 2) / narrowing)
    if 2 * reach > _MOST_TAPS:
        raise Unsupported(f"its antialiasing passes the limit of {_MOST_TAPS} taps")
    sources = axis.sources(method.transform)
    ids = np.floor(sources) + np.arange(1 - reach, reach + 1)[:, None]
    far, a = np.abs(ids - sources) * narrowing, method.cubic
    if method.mode == "linear":
        weights = np.maximum(1 - far, 0)
    else:
        inner, outer = ((a + 2) * far - a - 3) * far**2 + 1, a * (far - 1) * (far - 2) ** 2
        weights = np.where(far <= 1, inner, np.where(far < 2, outer, 0))
    if method.excludes_outside:
        weights = np.where((ids >= 0) & (ids < axis.old), weights, 0)
    totals = weights.sum(0)
    return ids.clip(0, axis.old - 1).astype(np.int32), weights / np.where(totals == 0, 1, totals)


def _along(x: Value, index: int, axis: _Axis, method: _Method) -> Value:
    graph, shape = x.graph, [-1, *[1] * (x.rank - index - 1)]
    if method.mode == "nearest":
        return maths.take(x, graph.constant(_nearest(axis, method)), index)
    terms = [
        maths.take(x, graph.constant(ids), index) * views.reshape(graph.constant(weights, x.dtype), shape)
        for ids, weights in zip(*_taps(axis, method), strict=True)
        if weights.any()
    ]
    return reduce(Value.__add__, terms, graph.number(0, x.dtype))


def _as_interpolate(x: Value, axes: dict[int, _Axis], method: _Method) -> Value | None:
    is_image = 3 <= x.rank <= 5 and min(axes) > 1 and all(isinstance(size, int) for size in x.shape[1:])
    if not (is_image and x.dtype.is_float) or method.transform == "tf_crop_and_resize":
        return None
    sizes = fixed([axes[at].new if at in axes else x.shape[at] for at in range(2, x.rank)], "an image's size")
    if method.mode == "nearest":
        repeats = (np.repeat(np.arange(each.old), each.new // each.old) for each in axes.values())
        is_same = all(
            np.array_equal(_nearest(a, method), b) for a, b in zip(axes.values(), repeats, strict=True)
        )
        return images.interpolate(x, sizes, "nearest") if is_same else None
    is_aligned = method.transform == "align_corners"
    if (
        method.antialias
        or method.excludes_outside
        or (method.mode == "cubic" and (x.rank, method.cubic) != (4, -0.75))
    ):
        return None
    for each in axes.values():
        usual = replace(each, scale=each.new / each.old).sources(
            "align_corners" if is_aligned else "half_pixel"
        )
        if not np.allclose(each.sources(method.transform), usual, rtol=1e-7, atol=1e-7):
            return None
    return images.interpolate(x, sizes, method.mode, is_aligned)


def _resized(x: Value, axes: dict[int, _Axis], method: _Method) -> Value:
    if any(not 0 < each.new <= _MOST_LENGTH or each.old > _MOST_LENGTH for each in axes.values()):
        raise Unsupported(f"an axis that it changes must have from 1 to {_MOST_LENGTH:,} elements")
    if not axes:
        return x
    if (plain := _as_interpolate(x, axes, method)) is not None:
        return plain
    if method.mode != "nearest" and not x.dtype.is_float:
        raise Unsupported("only floats can be interpolated")
    y = x if method.mode == "nearest" else maths.cast(x, maths.promoted(x, x.graph.number(0, DType.F32)))
    for index, axis in axes.items():
        y = _along(y, index, axis, method)
    for index, axis in axes.items() if method.transform == "tf_crop_and_resize" else ():
        sources = axis.sources(method.transform).astype(np.float32)
        is_inside = x.graph.constant((sources >= 0) & (sources <= axis.old - 1))
        y = maths.where(views.reshape(is_inside, [-1, *[1] * (x.rank - index - 1)]), y, method.outside)
    return maths.cast(y, x.dtype)


def _scaled(x: Value, scales: dict[int, float], regions: dict[int, tuple[float, float]]) -> dict[int, _Axis]:
    axes = {}
    for index, scale in scales.items():
        if scale != 1 or index in regions:
            (old,) = fixed([x.shape[index]], "an axis that it changes")
            new = math.floor(np.float32(old) * np.float32(scale))
            axes[index] = _Axis(old, new, scale, *regions.get(index, (0, 1)))
    return axes


def _sized(call: Call, chosen: list[int], regions: dict[int, tuple[float, float]]) -> dict[int, _Axis]:
    shape, policy = (
        call[0].shape,
        call.choice("keep_aspect_ratio_policy", "stretch", "not_larger", "not_smaller"),
    )
    pairs = {
        index: fixed([shape[index], size], "an axis that it changes")
        for index, size in zip(chosen, call.sizes(3, "its sizes"), strict=True)
        if size != shape[index] or index in regions or policy != "stretch"
    }
    scales = {index: new / old for index, (old, new) in pairs.items()}
    if policy != "stretch":
        scales = dict.fromkeys(scales, (min if policy == "not_larger" else max)(scales.values()))
    return {
        index: _Axis(old, int(old * scales[index] + 0.5), scales[index], *regions.get(index, (0, 1)))
        for index, (old, _) in pairs.items()
    }


@translates("Resize", "Upsample")
def _resize(call: Call) -> Value:
    x = call[0]
    if call.op == "Upsample" or call.opset < 11:
        scales = call.numbers(1, "its scales") if call.has(1) else call.fractions("scales")
        axes = _scaled(x, dict(zip(range(x.rank), scales, strict=True)), {})
        if min(scales) < 1:
            raise Unsupported("before opset 11, how to shrink an axis is not defined")
        return _resized(x, axes, _Method(call.choice("mode", "nearest", "linear")))
    method = _Method(
        mode=call.choice("mode", "nearest", "linear", "cubic"),
        transform=call.choice("coordinate_transformation_mode", *_TRANSFORMS),
        rounding=call.choice("nearest_mode", "round_prefer_floor", "round_prefer_ceil", "floor", "ceil"),
        cubic=call.number("cubic_coeff_a", -0.75),
        antialias=call.flag("antialias"),
        excludes_outside=call.flag("exclude_outside"),
        outside=call.number("extrapolation_value", 0.0),
    )
    chosen = [views.axis_of(axis, x.rank) for axis in call.integers("axes", range(x.rank))]
    call.ignore(1, 2, 3, "keep_aspect_ratio_policy")
    regions = {}
    if method.transform == "tf_crop_and_resize":
        bounds = call.numbers(1, "its region")
        rows = zip(chosen, bounds[: len(chosen)], bounds[len(chosen) :], strict=True)
        regions = {index: (start, end) for index, start, end in rows if (start, end) != (0, 1)}
    if call.has(3) and 0 not in call[3].shape:
        return _resized(x, _sized(call, chosen, regions), method)
    axes = _scaled(x, dict(zip(chosen, call.numbers(2, "its scales"), strict=True)), regions)
    is_whole = all(math.isclose(each.old * each.scale, each.new, rel_tol=1e-6) for each in axes.values())
    if method.transform in ("align_corners", "tf_crop_and_resize") and not is_whole:
        raise Unsupported(
            "ONNX's releases disagree on aligned corners with a fractional size; give its sizes"
        )
    return _resized(x, axes, method)
