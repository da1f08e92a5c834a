"""PyTorch's dtypes, tensors and symbolic sizes, as ours."""

import re
from collections.abc import Callable
from functools import reduce
from typing import Any

import torch

from kimectl.base.dtypes import Array, DType, find_dtype
from kimectl.base.errors import InputError
from kimectl.base.sizes import Size, canonical, combine
from kimectl.importers.traced.dims import minus, plus, times
from kimectl.importers.traced.graph import Traced, Unsupported

_DIVISIONS = {"FloorDiv": "//", "CleanDiv": "//", "CeilDiv": "cdiv"}


def dtype_of(dtype: Any) -> DType:
    if (found := find_dtype(str(dtype))) is None:
        raise Unsupported(f"kimectl has no {dtype}")
    return found


def host_array(tensor: Any, name: str) -> Array:
    """It shares the memory of a tensor on the CPU."""
    if tensor.is_meta or tensor.layout != torch.strided or type(tensor.data) is not torch.Tensor:
        raise InputError(f"the model's tensor '{name}' holds no plain values; export it with real weights")
    dtype, tensor = dtype_of(tensor.dtype), tensor.detach().cpu()
    if dtype.is_float and dtype.bytes < 4:  # torch cannot hand bf16 or FP8 to NumPy, but can hand their bits
        tensor = tensor.view(getattr(torch, f"int{8 * dtype.bytes}"))
    array: Array = tensor.numpy().view(dtype.numpy)
    return array


class Symbols:
    """The symbols in a graph's shapes, each with its dim."""

    def __init__(self, traced: Traced) -> None:
        self._traced = traced
        self._sizes: dict[Any, Size] = {}
        self._examples: dict[str, int | None] = {}  # for each name that is taken

    def declare(self, size: Any, owner: str, axis: int, ranges: Any = None) -> None:
        """Of an axis of the input `owner`. `ranges` has the symbols' ranges, where the graph states them."""
        if not isinstance(size, torch.SymInt):
            return
        shapes = size.node.shape_env
        for symbol in sorted(size.node.expr.free_symbols - self._sizes.keys(), key=str):
            span = (ranges or {}).get(symbol) or shapes.var_to_range.get(symbol)
            low, high = (_finite(span.lower), _finite(span.upper)) if span else (None, None)
            example = size.node.hint if size.node.expr is symbol else None
            usual = ("batch", "length")[axis] if axis < 2 else ""
            # With Dim.AUTO, nothing may tie a mask's batch to that of its ids but the example's sizes.
            is_free = usual not in self._examples or (axis == 0 and self._examples[usual] == example)
            name = (stated := _stated_name(shapes, symbol)) or (
                usual if usual and is_free else f"{owner}_{axis}"
            )
            self._examples.setdefault(name, None if stated else example)
            # PyTorch traces as if no size were 0 or 1, and then lets such calls through.
            least = low if low and low > 2 else 1
            self._sizes[symbol] = self._traced.dims.declare(name, axis, least, high, int(example or 1))

    def size(self, size: Any) -> Size:
        return self._size(size.node.expr) if isinstance(size, torch.SymInt) else int(size)

    def shape(self, tensor: Any) -> tuple[Size, ...]:
        return tuple(map(self.size, tensor.shape))

    def _size(self, expression: Any) -> Size:
        if expression.is_Integer:
            return int(expression)
        if expression.is_Symbol:
            if expression not in self._sizes:
                raise Unsupported("a size depends on a tensor's values")
            return self._sizes[expression]
        kind, dims = type(expression).__name__, self._traced.dims
        joins: dict[str, Callable[[Size, Size], Size]] = {
            "Add": plus,
            "Mul": times,
            "Min": dims.smaller,
            "Max": dims.larger,
            "Mod": _remainder,
            "PythonMod": _remainder,
        }
        if kind in _DIVISIONS:
            return canonical(combine(_DIVISIONS[kind], *map(self._size, expression.args)))
        if kind in joins:
            return reduce(joins[kind], map(self._size, expression.args))
        if kind in ("Pow", "PowByNatural") and expression.args[1].is_Integer and expression.args[1] > 0:
            return times(*[self._size(expression.args[0])] * int(expression.args[1]))
        values = {symbol: self._size(symbol) for symbol in expression.free_symbols}
        if values and all(isinstance(each, int) for each in values.values()):
            return int(expression.subs(values))
        named = " and ".join(str(each) for each in values.values() if not isinstance(each, int))
        raise Unsupported(f"a size is a {kind} of a dim; give {named} one size, with dims= or --set")


def _remainder(a: Size, b: Size) -> Size:
    return 0 if minus(a, times(b, canonical(combine("//", a, b)))) == 0 else canonical(combine("%", a, b))


def _finite(bound: Any) -> int | None:
    return int(bound) if bound.is_Integer else None


def _stated_name(shapes: Any, symbol: Any) -> str:
    """That of its `torch.export.Dim`. Only the tracer's records have it, and a loaded program has none."""
    names = getattr(shapes, "source_name_to_debug_name", {})
    for source in getattr(shapes, "var_to_sources", {}).get(symbol, ()):
        key = source.name() if callable(source.name) else source.name
        if name := key if type(source).__name__ == "ConstantSource" else names.get(key):
            return str(next(iter(re.findall(r"[^\W\d]\w*", name)), ""))  # of `2*half + 1`
    return ""
