"""Integers that grow. The source wraps them round, and a line computes in f64 and saturates.

An i32 that may overflow is wrapped as the source wraps it. An i64 is exact only up to 2^53. One that passes
that with the usual ids, as a hash does, is refused. Any other that may pass it is checked in each call,
before the first op whose result its rounding could change.
"""

import math
from collections.abc import Sequence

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
_WRAPS, _ENDLESS = 2.0**63, 2.0**64
TOO_LARGE = "its integers may pass 2^53, beyond which a spec rounds them"
_SUMS, _PRODUCTS = ("add", "sub", "sum", "cumsum"), ("mul", "pow", "prod")
_DIVISIONS = ("floor_divide", "trunc_divide", "remainder", "fmod")
_WRAPPING = (*_SUMS, *_PRODUCTS, "neg", "abs", "cast")
_CHOICES = ("concat", "where", "maximum", "minimum", "amax", "amin", "neg", "abs", "relu", "cast")
_SHIFTS = ("add", "sub")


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
                    most = np.abs(np.nan_to_num(floats.astype(np.float64))).max(initial=0)
                    return min(float(most), 2 * _EXACT)
                return _USUAL if value.is_constant and self._given < _EXACT else 2 * self._given
            case "add" | "sub":
                total = args[0] + args[1]
                return total if total < _EXACT else math.nextafter(total, math.inf)  # 2^53 + 1 rounds down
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
    values, usual, checks = in_order(outputs), _Bounds(_USUAL), _Checks()
    looked_up, new = _looked_up(values, checks.bounds), dict[Value, Value]()
    for old in values:
        with old.graph.at(old.origin.op, old.origin.place, old.origin.name):
            args = [new[each] for each in old.args]
            new[old] = value = remade(old, args)
            if _is_hashing(old, usual):
                usual.found[old] = _USUAL  # so that only the first of a chain is listed
                raise Unsupported(TOO_LARGE)
            new[old] = value = remade(old, checks.arguments(old, args))
            if old.dtype is DType.I32:
                new[old] = _wrapped(value, checks)
            elif old in looked_up and old.op != "sum":
                checks.bounds.found[value] = min(checks.bounds.of(value), _EXACT)
            elif old.dtype is DType.I64:
                new[old] = checks.result(value)
    results = [new[each] for each in outputs]
    for index, value in enumerate(results):
        with value.graph.at(value.origin.op, value.origin.place, value.origin.name):
            results[index] = checks.exact(value)
    return results


def _looked_up(values: Sequence[Value], bounds: _Bounds) -> set[Value]:
    """The i64 that need no check, since any element that is too large becomes an id outside its table."""
    found = set[Value]()
    for value in reversed(values):
        if value.op in ("embedding", "index_select", "gather"):
            found.add(value.args[value.op != "embedding"])
        if value not in found:
            continue
        if value.op in ("reshape", "permute", "expand"):
            found.add(value.args[0])
        elif value.op in _SHIFTS and min(map(bounds.of, value.args)) <= _WORD:
            found.add(max(value.args, key=bounds.of))
        elif value.op == "mul":
            # As in `mask.cumsum(1) * mask`: where the sum first grows too large, its term is not 0.
            found.update(each for each in value.args if each.op == "cumsum" and each.args[0] in value.args)
    return {each for each in found if each.dtype is DType.I64}


class _Checks:
    """An i64 that may have been rounded has a floor: it is exact wherever its magnitude is below that."""

    def __init__(self) -> None:
        self.bounds = _Bounds(_EXACT)
        self._floors: dict[Value, float] = {}

    def arguments(self, reader: Value, args: Sequence[Value]) -> list[Value]:
        return [
            self.exact(each) if each in self._floors and not self._bears(reader, args, index) else each
            for index, each in enumerate(args)
        ]

    def _bears(self, reader: Value, args: Sequence[Value], index: int) -> bool:
        """Whether its result is right with this argument rounded, or is then too large to pass as exact."""
        value, floor = args[index], self._floors[args[index]]
        if reader.op == "cast":
            error = self.bounds.of(value) - floor
            return reader.dtype.is_float and error <= _EXACT * reader.dtype.roundoff / 4
        if reader.op in maths.COMPARISONS:
            if (number := maths.number_of(value)) is not None:
                return float(abs(number)) > _EXACT
            return self.bounds.of(args[1 - index]) < floor
        if reader.op in _SHIFTS:
            return floor - self.bounds.of(args[1 - index]) >= _EXACT - _WORD
        return reader.op in (*_CHOICES, "clamp") or moved(reader) is not None

    def result(self, value: Value) -> Value:
        """Notes an i64's floor. It is checked at once if its sign or its magnitude may be wrong too."""
        bound = self.bounds.of(value)
        sources = [source] if (source := moved(value)) is not None else value.args
        floors = [self._floors[each] for each in sources if each in self._floors]
        floor = min(floors, default=_EXACT)
        if bound <= _EXACT and not (floors and bound >= floor):
            return value
        if value.op in ("sum", "cumsum"):  # whose terms may cancel after they have been rounded
            terms = maths.elementwise("abs", maths.cast(value.args[0], DType.F64))
            return self._checked(value, maths.reduce("sum", terms, axes_of(value), keepdims=True), _EXACT)
        if floors and value.op in _SHIFTS:
            floor -= min(map(self.bounds.of, value.args))
        self._floors[value] = floor
        may_wrap = value.op in (*_SHIFTS, *_PRODUCTS, "neg", "abs") and bound >= _WRAPS
        return self.exact(value) if may_wrap else value

    def exact(self, value: Value) -> Value:
        if value not in self._floors:
            return value
        return self._checked(value, maths.elementwise("abs", value), self._floors[value])

    def _checked(self, value: Value, magnitude: Value, floor: float) -> Value:
        """Only a lookup can report a value. The id 2^53 has a message of its own; see `base/faults.py`."""
        graph = value.graph
        with graph.at(graph.origin.op, graph.origin.place, "i64_past_2_to_the_53"):
            is_exact = maths.elementwise("less", magnitude, int(floor))
            ids = maths.where(is_exact, 0, maths.elementwise("maximum", value, int(_EXACT)))
            zero = maths.call("embedding", ids, graph.constant([0, -1], DType.I64), dtype=DType.I64)
            value += zero
        self.bounds.found[value] = _EXACT
        return value


def _wrapped(value: Value, checks: _Checks) -> Value:
    """Of an i32."""
    if value.op not in _WRAPPING or value.args[0].dtype.is_float:
        return value
    if (bound := checks.bounds.unwrapped(value)) <= DType.I32.largest + (value.op == "cast"):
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
        wide = checks.exact(checks.result(_in_i64(value, args)))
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
