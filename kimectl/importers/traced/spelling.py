"""How a line spells one op, given the texts of its arguments."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from kimectl.base.dtypes import DType
from kimectl.base.sizes import Shape, format_shape, format_size
from kimectl.importers.traced.dims import plus, times

# How tightly an expression binds, as in Python.
_COMPARISON, _OR, _XOR, _AND, _SUM, _PRODUCT, _SIGN, ATOM = range(8)
INFIX = {
    "less": ("<", _COMPARISON),
    "less_equal": ("<=", _COMPARISON),
    "greater": (">", _COMPARISON),
    "greater_equal": (">=", _COMPARISON),
    "equal": ("==", _COMPARISON),
    "not_equal": ("!=", _COMPARISON),
    "either": ("|", _OR),
    "xor": ("^", _XOR),
    "both": ("&", _AND),
    "add": ("+", _SUM),
    "sub": ("-", _SUM),
    "mul": ("*", _PRODUCT),
    "div": ("/", _PRODUCT),
}
PREFIX = {"neg": "-", "invert": "~"}


@dataclass(frozen=True)
class Text:
    text: str
    binding: int = ATOM

    def within(self, binding: int) -> str:
        return self.text if self.binding >= binding else f"({self.text})"


def number_text(value: float, is_wide: bool = False) -> Text:
    """A float has the fewest digits that give the same f32, or with `is_wide` the same f64."""
    if isinstance(value, float) and not is_wide and 1e-37 < abs(value) <= DType.F32.largest:
        short = float(str(np.float32(value)))
        value = short if abs(short) <= DType.F32.largest else value
    text = repr(int(value) if isinstance(value, bool) else value)
    return Text(text, _SIGN if math.copysign(1, value) < 0 else ATOM)


def _option(value: Any, is_wide: bool) -> str:
    if isinstance(value, list):
        return f"[{', '.join(_option(each, is_wide) for each in value)}]"
    return number_text(value, is_wide).text if isinstance(value, float) else format_size(value)


def _index(parts: Sequence[Sequence[Any]], whole: Shape, shape: Shape) -> str:
    items = []
    for (start, step), extent, count in zip(parts, whole, shape, strict=True):
        stop = plus(start, plus(times(plus(count, -1), step), 1))
        ends = ("" if start == 0 else format_size(start)), ("" if stop == extent else format_size(stop))
        items.append(":".join(ends) + (f":{step}" if step != 1 else ""))
    while len(items) > 1 and items[-1] == ":":
        items.pop()
    if len(items) == len(shape) > 2 and set(items[:-1]) == {":"}:
        items[:-1] = ["..."]
    return ", ".join(items)


def spell(
    op: str,
    args: Sequence[Text],
    shapes: Sequence[Shape],
    shape: Shape,
    dtype: DType,
    options: Mapping[str, Any],
    keywords: Sequence[str] = (),
) -> Text:
    """`shapes` are the arguments', and `shape` and `dtype` the result's."""
    texts = [each.text for each in args]
    if op in INFIX:
        symbol, binding = INFIX[op]
        left = args[0].within(binding + (binding == _COMPARISON))
        return Text(f"{left} {symbol} {args[1].within(binding + 1)}", binding)
    if op in PREFIX:
        return Text(PREFIX[op] + args[0].within(ATOM), _SIGN)
    if op == "slice":
        return Text(f"{args[0].within(ATOM)}[{_index(options['parts'], shapes[0], shape)}]")
    if op in ("reshape", "expand"):
        return Text(f"{op}({texts[0]}, {format_shape(shape)})")
    if op == "permute":
        if options["axes"] == [*range(len(shape) - 2), len(shape) - 1, len(shape) - 2]:
            return Text(f"{args[0].within(ATOM)}.T")
        return Text(f"permute({texts[0]}, {options['axes']})")
    if op == "cast":
        return Text(f"cast({texts[0]}, {dtype})")
    if op == "arange":
        return Text(f"arange({format_size(shape[0])})")
    if op == "concat":
        texts = [f"[{', '.join(texts)}]"]
    first = len(texts) - len(keywords)
    named = [f"{name}={text}" for name, text in zip(keywords, texts[first:], strict=True)]
    named += [f"{name}={_option(value, dtype is DType.F64)}" for name, value in options.items()]
    return Text(f"{op}({', '.join([*texts[:first], *named])})")
