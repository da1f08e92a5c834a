"""The values of what depends on no input and no weight, so that shape arithmetic and masks can be folded."""

import math
from collections.abc import Callable, Mapping, Sequence
from functools import reduce
from typing import Any

import numpy as np

from kimectl.base.dtypes import Array, DType
from kimectl.base.errors import InputError
from kimectl.base.sizes import Size, canonical, combine, evaluate, names_in, resolve
from kimectl.importers.traced.checker import argument_name, checked_call
from kimectl.importers.traced.dims import Dims, minus, plus, times
from kimectl.importers.traced.graph import Reads, Unsupported, Value, in_order
from kimectl.ir import evaluation

_SMALL = 1 << 16
# These are exact in NumPy's own types, and need no copy in f64.
_EXACT: Mapping[str, Callable[..., Any]] = {
    "add": np.add,
    "sub": np.subtract,
    "mul": np.multiply,
    "neg": np.negative,
    "less": np.less,
    "less_equal": np.less_equal,
    "greater": np.greater,
    "greater_equal": np.greater_equal,
    "equal": np.equal,
    "not_equal": np.not_equal,
    "both": np.logical_and,
    "either": np.logical_or,
    "xor": np.logical_xor,
    "invert": np.logical_not,
    "where": np.where,
    "maximum": np.maximum,
    "minimum": np.minimum,
    "cast": np.asarray,
}


class _Unknown(Exception):
    pass


def known(value: Value, most: int = _SMALL) -> Array | None:
    """Its elements, if they follow from constants and sizes, and no step has more than `most`.

    Where some depend on a call's sizes, the array has the dtype object, and holds ints and `Size`s.
    """
    if not value.is_constant:
        return None
    memo = value.graph.memo.setdefault("known", {})
    try:
        for each in in_order([value], memo.__contains__):
            memo[each] = _computed(each, [memo[argument] for argument in each.args], None, most)
    except (_Unknown, InputError):
        return None
    found: Array = memo[value]
    return found


def known_sizes(value: Value, what: str) -> list[Size]:
    """The elements of a shape, of axes or of bounds. `what` names them, if they are refused."""
    if (found := known(value)) is None:
        raise Unsupported(f"{what} must follow from constants and shapes, but depends on a tensor's values")
    return [each if isinstance(each, str | tuple) else int(each) for each in found.flat]


def fixed(sizes: Sequence[Size], what: str) -> list[int]:
    if dims := sorted({name for size in sizes for name in names_in(size)}):
        raise Unsupported(f"{what} must be fixed; give {' and '.join(dims)} one size, with dims= or --set")
    return [size for size in sizes if isinstance(size, int)]


def at_sizes(
    value: Value, dims: Mapping[str, int], most: int, given: Mapping[Value, Array] | None = None
) -> Array | None:
    """As `known`, in a call with these sizes, in which some values are `given`."""
    found = dict(given or {})
    try:
        for each in in_order([value], found.__contains__):
            if each.op in ("input", "weight", "unknown"):
                return None
            found[each] = _computed(each, [found[argument] for argument in each.args], dims, most)
    except (_Unknown, InputError):
        return None
    return found[value]


def folded(value: Value) -> Value:
    """A number in place of work that gives one element, and a constant for arithmetic on a shape."""
    if not value.is_constant or not all(isinstance(size, int) and size <= 8 for size in value.shape):
        return value
    is_shape = value.rank == 1 and Reads.SIZES in value.reads
    if not (is_shape or set(value.shape) <= {1}) or (found := known(value)) is None:
        return value
    return value.graph.constant(found, value.dtype)


def _computed(value: Value, args: list[Array], dims: Mapping[str, int] | None, most: int) -> Array:
    shape = resolve(value.shape, dims or {})
    if math.prod(shape) > most and value.op not in ("constant", "expand", "reshape", "permute", "slice"):
        raise _Unknown
    if value.op in ("number", "constant"):
        return _leaf(value, dims)
    if value.op == "arange":
        return np.arange(shape[0], dtype=value.dtype.numpy)
    if (moved := _moved(value, args, shape, dims or {})) is not None:
        return _tidied(moved, value.dtype)
    if any(each.dtype == object for each in args):
        return _tidied(_symbolic(value, args), value.dtype)
    if value.op in _EXACT and not any(each.dtype.is_float for each in (value, *value.args)):
        return np.asarray(_EXACT[value.op](*(_counted(each, value) for each in args)), value.dtype.numpy)
    node = checked_call(value.op, value.args, value.dtype, value.options, value.keywords)
    given = {argument_name(index): each for index, each in enumerate(args)}
    result = np.broadcast_to(evaluation.evaluate(node, given, dims or {}), shape)
    if value.dtype in (DType.I32, DType.I64) and (np.abs(result) >= value.dtype.largest).any():
        raise _Unknown  # it may have saturated, where the source wraps round or is exact
    return evaluation.round_to(result, value.dtype)


def _counted(array: Array, result: Value) -> Array:
    is_sum = result.op in ("add", "sub", "mul", "neg")
    return array.astype(result.dtype.numpy, copy=False) if is_sum else array


def _leaf(value: Value, dims: Mapping[str, int] | None) -> Array:
    if value.op == "number":
        if not isinstance(number := value.options["value"], str | tuple):
            is_single = value.dtype.is_float and value.dtype is not DType.F64
            with np.errstate(over="ignore"):
                return np.asarray(number, np.float32 if is_single else value.dtype.numpy)
        array = np.empty((), object)
        array[()] = number
    else:
        leaf = value.graph.leaves[value]
        assert isinstance(leaf, np.ndarray)
        array = leaf
    if array.dtype == object and dims is not None:
        return _each(lambda size: evaluate(size, dims), array).astype(value.dtype.numpy)
    return array


def _moved(value: Value, args: list[Array], shape: tuple[int, ...], dims: Mapping[str, int]) -> Array | None:
    match value.op:
        case "reshape":
            return args[0].reshape(shape)
        case "permute":
            return args[0].transpose(value.options["axes"])
        case "expand":
            return np.broadcast_to(args[0], shape)
        case "flip":
            return np.flip(args[0], value.options["axis"])
        case "slice":
            parts = (resolve(part, dims) for part in value.options["parts"])
            cuts = (slice(a, a + n * step, step) for (a, step), n in zip(parts, shape, strict=True))
            if (cut := args[0][tuple(cuts)]).shape != shape:
                raise _Unknown
            return cut
        case "concat":
            axis = value.options["axis"]
            whole = (np.broadcast_to(a, (*shape[:axis], a.shape[axis], *shape[axis + 1 :])) for a in args)
            return np.concatenate(list(whole), axis)
        case "embedding" | "index_select":
            table, ids = args[::-1] if value.op == "embedding" else args
            axis = value.options.get("axis", 0)
            if ids.dtype == object or ((ids < 0) | (ids >= table.shape[axis])).any():
                raise _Unknown
            return np.take(table, ids.reshape(-1), axis).reshape(shape)
    return None


def _each(function: Callable[..., object], *arrays: Array) -> Array:
    spread = np.broadcast_arrays(*arrays)
    result = np.empty(spread[0].shape, object)
    for place in np.ndindex(result.shape):
        items = (each[place] for each in spread)
        result[place] = function(*(item.item() if isinstance(item, np.generic) else item for item in items))
    return result


def _tidied(array: Array, dtype: DType) -> Array:
    if array.dtype != object:
        return array
    array = _each(lambda item: item, array)
    return array if any(isinstance(each, str | tuple) for each in array.flat) else array.astype(dtype.numpy)


def _size(item: object) -> Size:
    if isinstance(item, float) and item.is_integer():
        return int(item)
    if not isinstance(item, int | str | tuple):
        raise _Unknown
    return int(item) if isinstance(item, int) else item


def _sure(answer: bool | None) -> bool:
    if answer is None:
        raise _Unknown
    return answer


def _symbolic(value: Value, args: list[Array]) -> Array:
    dims: Dims = value.graph.dims

    def equal(a: Size, b: Size) -> bool:
        is_apart = dims.at_most(a, b) is False or dims.at_most(b, a) is False
        return minus(a, b) == 0 or not _sure(is_apart or None)

    def divided(symbol: str, truncates: bool) -> Callable[[Size, Size], Size]:
        def divide(a: Size, b: Size) -> Size:
            if not dims.at_most(1, b) or (truncates and not dims.at_most(0, a)):
                raise _Unknown
            exact = canonical(combine("//", a, b))
            return exact if symbol == "//" else 0 if times(exact, b) == a else canonical(combine("%", a, b))

        return divide

    rules: dict[str, Callable[..., object]] = {
        "add": plus,
        "sub": minus,
        "mul": times,
        "neg": lambda a: minus(0, a),
        "abs": lambda a: a if _sure(dims.at_most(0, a)) else minus(0, a),
        "maximum": dims.larger,
        "minimum": dims.smaller,
        "floor_divide": divided("//", False),
        "trunc_divide": divided("//", True),
        "remainder": divided("%", False),
        "fmod": divided("%", True),
        "where": lambda condition, a, b: a if condition else b,
        "equal": equal,
        "not_equal": lambda a, b: not equal(a, b),
        "less": lambda a, b: not _sure(dims.at_most(b, a)),
        "less_equal": lambda a, b: _sure(dims.at_most(a, b)),
        "greater": lambda a, b: not _sure(dims.at_most(a, b)),
        "greater_equal": lambda a, b: _sure(dims.at_most(b, a)),
        **dict.fromkeys(("cast", "trunc", "floor", "ceil", "round"), lambda a: a),
    }
    if value.op in ("sum", "prod") and args[0].ndim == 1:
        result = np.empty(1, object)
        result[0] = reduce(
            lambda a, b: plus(a, b) if value.op == "sum" else times(a, b), map(_size, args[0].flat)
        )
        return result
    if value.op not in rules or (value.dtype.is_float and value.dtype.bytes < 4):
        raise _Unknown
    return _each(lambda *items: rules[value.op](*map(_size, items)), *args)
