"""Integers that grow. The source wraps them round, and a line computes in f64 and saturates.

An i32 that may overflow is wrapped as the source wraps it. An i64 is exact only up to 2^53, so one that may
pass that is checked in each call, and one that passes it with the usual ids, as a hash does, is refused.
"""

import math
from collections.abc import Callable, Sequence

import numpy as np

from kimectl.base.dtypes import DType
from kimectl.base.sizes import Size, evaluate, names_in
from kimectl.importers.traced import maths, views
from kimectl.importers.traced.dims import times
from kimectl.importers.traced.graph import Unsupported, Value, in_order
from kimectl.importers.traced.known import known
from kimectl.importers.traced.precision import moved
from kimectl.importers.traced.rewriting import axes_of, remade

_USUAL = 2.0**22  # the size that ids, positions and counts are taken to stay below
_EXACT, _WORD, _HALF_WORD = 2.0**53, 2**32, 2**16
_ROOM = 1.5 * _EXACT  # a position that is added to an id needs no check
_ENDLESS = 2.0**64
TOO_LARGE = "its integers may pass 2^53, beyond which a spec rounds them"
_SUMS, _PRODUCTS = ("add", "sub", "sum", "cumsum"), ("mul", "pow", "prod")
_DIVISIONS = ("floor_divide", "trunc_divide", "remainder", "fmod")
_WRAPPING = (*_SUMS, *_PRODUCTS, "neg", "abs", "cast")
_CHOICES = ("concat", "where", "maximum", "minimum", "amax", "amin", "neg", "abs", "relu", "cast")


class _Bounds:
    """The most that each integer's magnitude can be, if none that is given passes `given`.

    Below 2^53 that is a guess at the usual case, in which counts and the like do not pass `given` either.
    """

    def __init__(self, given: float) -> None:
        self._given = given
        self.found: dict[Value, float] = {}

    def of(self, value: Value) -> float:
        for each in in_order([value], self.found.__contains__):
            bound = 0.0 if each.dtype.is_float else self.unwrapped(each)
            self.found[each] = min(bound, _ENDLESS if each.dtype is DType.I64 else each.dtype.largest + 1)
        return self.found[value]

    def unwrapped(self, value: Value) -> float:
        """Before it is made to fit its dtype."""
        if (number := maths.number_of(value)) is not None:
            return abs(number)
        if value.dtype is DType.BOOL or value.op == "sign":
            return 1
        if isinstance(leaf := value.graph.leaves.get(value), np.ndarray):
            ends = (
                leaf.ravel() if leaf.dtype == object else [int(leaf.min(initial=0)), int(leaf.max(initial=0))]
            )
            return max(_most(value, each) for each in ends)
        if (source := moved(value)) is not None:
            return self.of(source)
        args = [self.of(each) for each in value.args]
        if self._given < _EXACT and (
            value.op in ("number", "sum", "cumsum", "prod") or _is_power_of_tensor(value)
        ):
            return _USUAL if value.op == "number" else max(self._given, args[0])
        match value.op:
            case "number":
                return _most(value, value.options["value"])
            case "arange":
                return _most(value, value.shape[0])
            case "argmax" | "argmin":
                return _count(value)
            case "cast" if value.args[0].dtype.is_float:
                if (floats := known(value.args[0])) is not None and floats.dtype != object:
                    return float(np.abs(np.nan_to_num(floats.astype(np.float64))).max(initial=0))
                return _USUAL if value.is_constant else 2 * self._given
            case "add" | "sub":
                return args[0] + args[1]
            case "sum" | "cumsum":
                return args[0] * _count(value)
            case "mul":
                return args[0] * args[1]
            case "pow" | "prod":
                power = args[1] if value.op == "pow" else _count(value)
                return float(2.0 ** min(math.log2(max(args[0], 1)) * power, 64))
            case "remainder" | "fmod":
                return args[1]
            case "floor_divide" | "trunc_divide":
                return args[0] / max(abs(maths.number_of(value.args[1]) or 1), 1) + 1
            case "clamp":
                ends = [abs(each) for each in value.options.values()]
                return max(ends if len(ends) == 2 else [*args, *ends])
        return max(args) if value.op in _CHOICES else self._given


def _is_power_of_tensor(value: Value) -> bool:
    return value.op == "pow" and maths.number_of(value.args[1]) is None


def _most(value: Value, size: Size) -> float:
    """A dim is taken to be large, since a spec may be given other buckets."""
    largest = value.graph.dims.largest
    return float(abs(evaluate(size, {name: max(largest[name], int(_USUAL)) for name in names_in(size)})))


def _count(value: Value) -> float:
    """How many elements go into each one of a reduction."""
    return _most(value, times(*(value.args[0].shape[axis] for axis in axes_of(value))))


def huge_values(values: Sequence[Value], usual: float) -> set[Value]:
    """Those that give or read an i64 that may pass 2^53 when none that is given passes `usual`."""
    bounds = _Bounds(usual)
    return {x for x in in_order(values) if any(bounds.of(each) >= _EXACT for each in (x, *x.args))}


def _is_hashing(value: Value, bounds: _Bounds) -> bool:
    """Whether it is a product that passes 2^53, or any arithmetic with such a number."""
    if value.dtype is not DType.I64 or value.op not in (*_SUMS, *_PRODUCTS, *_DIVISIONS):
        return False
    has_huge_number = any(abs(maths.number_of(each) or 0) > _EXACT for each in value.args)
    return has_huge_number or (value.op in _PRODUCTS and bounds.of(value) >= _EXACT)


def with_exact_integers(outputs: Sequence[Value]) -> list[Value]:
    values, usual, bounds = in_order(outputs), _Bounds(_USUAL), _Bounds(_EXACT)
    # An id that is too large is outside its table, and is reported there.
    used = _reaching(outputs, values, lambda reader: True)
    counted = _reaching(outputs, values, _reads_low_bits)
    returned, new = set(outputs), dict[Value, Value]()
    for old in values:
        with old.graph.at(old.origin.op, old.origin.place, old.origin.name):
            new[old] = value = remade(old, [new[each] for each in old.args])
            if _is_hashing(old, usual):
                usual.found[old] = _USUAL  # so that only the first of a chain is listed
                raise Unsupported(TOO_LARGE)
            if old.dtype is DType.I32:
                new[old] = _wrapped(value, bounds)
            elif old.dtype is DType.I64 and bounds.of(value) > _ROOM:
                is_product = value.op in (*_PRODUCTS, "cast") and old in used
                if is_product or old in returned or (value.op in _SUMS and old in counted):
                    new[old] = _checked(value, bounds)
    return [new[each] for each in outputs]


def _reads_low_bits(reader: Value) -> bool:
    return reader.op in ("remainder", "fmod", "cast") and not reader.dtype.is_float


def _reaching(outputs: Sequence[Value], values: Sequence[Value], ends: Callable[[Value], bool]) -> set[Value]:
    """The outputs, and what reaches one or a reader that `ends` through nothing but other work on i64."""
    found = set(outputs)
    for reader in reversed(values):
        for each in reader.args:
            if moved(reader) not in (None, each):
                continue
            is_passed_on = reader.dtype is DType.I64 and reader.op not in ("remainder", "fmod")
            if reader in found if is_passed_on else ends(reader):
                found.add(each)
    return found


def _checked(value: Value, bounds: _Bounds) -> Value:
    """A lookup is the one op that can report a value, so one that is too large is made to miss a table."""
    graph = value.graph
    is_exact = maths.elementwise("less", maths.elementwise("abs", value), int(_EXACT))
    with graph.at(graph.origin.op, graph.origin.place, "i64_past_2_to_the_53"):
        table = graph.constant([0, -1], DType.I64)
        zero = maths.call("embedding", maths.where(is_exact, 0, value), table, dtype=DType.I64)
    bounds.found[result := value + zero] = _EXACT
    return result


def _wrapped(value: Value, bounds: _Bounds) -> Value:
    """Of an i32."""
    if value.op not in _WRAPPING or value.args[0].dtype.is_float:
        return value
    if (bound := bounds.unwrapped(value)) <= DType.I32.largest + (value.op == "cast"):
        return value
    args = [maths.cast(each, DType.I64) for each in value.args]
    power = maths.number_of(args[1]) if value.op == "pow" else None
    if bound < _EXACT or value.op == "cast":
        wide = args[0] if value.op == "cast" else _in_i64(value, args)
    elif value.op == "mul":
        wide = _low_product(*args)
    elif power is not None and power > 0:
        wide = args[0]
        for bit in f"{int(power):b}"[1:]:
            wide = _low_product(wide, wide)
            wide = _low_product(wide, args[0]) if bit == "1" else wide
    else:
        wide = _checked(_in_i64(value, args), bounds)
    low = _modulo(_modulo(wide, _WORD) + _WORD // 2, _WORD) - _WORD // 2
    return views.expand(value.graph.make("cast", (low,), low.shape, DType.I32), value.shape)


def _in_i64(value: Value, args: Sequence[Value]) -> Value:
    return value.graph.make(value.op, args, value.shape, DType.I64, value.options)


def _modulo(x: Value, divisor: int) -> Value:
    return maths.elementwise("remainder", x, divisor)


def _low_product(a: Value, b: Value) -> Value:
    """The low 32 bits of `a * b`, by halves of b, so that no step passes 2^53."""
    high = _modulo(a * maths.elementwise("floor_divide", b, _HALF_WORD), _HALF_WORD)
    return _modulo(a * _modulo(b, _HALF_WORD) + high * _HALF_WORD, _WORD)
