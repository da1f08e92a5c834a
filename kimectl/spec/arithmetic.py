"""Integer arithmetic on dims, read into a `Size`."""

import ast
from collections.abc import Mapping
from functools import partial, reduce

from kimectl.base.errors import InputError, suggest
from kimectl.base.sizes import Size, combine, evaluate, resolve
from kimectl.spec.entry import Entry
from kimectl.spec.syntax import parse_expression, quote

# What each name stands for: a number, or itself where its value comes later.
Names = Mapping[str, int | str]

_SYMBOLS: Mapping[type, str] = {ast.Add: "+", ast.Sub: "-", ast.Mult: "*", ast.FloorDiv: "//", ast.Mod: "%"}
_COMPARISONS: Mapping[type, str] = {ast.Lt: "<", ast.LtE: "<=", ast.Eq: "==", ast.NotEq: "!="}
_MIRRORED: Mapping[type, str] = {ast.Gt: "<", ast.GtE: "<="}


def read_size(entry: Entry, names: Names) -> Size:
    text = entry.text("a whole number, or arithmetic on dims")
    # Looked up first, so that a dim may have a name that Python reserves, such as `in`.
    if text in names:
        return names[text]
    with entry.blamed():
        return size_of(parse_expression(text), names)


def read_integer(entry: Entry, names: Names, low: int, high: int) -> int:
    size = read_size(entry, names)
    if not isinstance(size, int):
        raise entry.error(f"{entry.key}: {quote(str(entry.value))} must be fixed, but it uses a bucketed dim")
    if not low <= size <= high:
        raise entry.error(f"{entry.key}: {size} is outside the range {low} to {high}")
    return size


def read_option(name: str, tree: ast.expr, fixed: Mapping[str, int]) -> int | tuple[int, ...]:
    """A function's option that is a whole number or a list of them."""
    try:
        if isinstance(tree, ast.List | ast.Tuple):
            return resolve((size_of(item, fixed) for item in tree.elts), {})
        return evaluate(size_of(tree, fixed), {})
    except InputError as error:
        raise InputError(f"{name} takes whole numbers and fixed dims: {error}") from None


def size_of(tree: ast.expr, names: Names) -> Size:
    match tree:
        case ast.Constant(value=int(value)) if not isinstance(value, bool):
            return _apply("+", value, 0)
        case ast.Name(id=name):
            if name not in names:
                raise InputError(f"unknown dim '{name}'{suggest(name, names)}")
            return names[name]
        case ast.UnaryOp(op=ast.UAdd()):
            return size_of(tree.operand, names)
        case ast.UnaryOp(op=ast.USub()):
            return _apply("-", 0, size_of(tree.operand, names))
        case ast.UnaryOp(op=ast.Not()):
            return _apply("==", size_of(tree.operand, names), 0)
        case ast.BinOp(op=operator) if type(operator) in _SYMBOLS:
            return _apply(_SYMBOLS[type(operator)], size_of(tree.left, names), size_of(tree.right, names))
        case ast.BoolOp(op=operator):
            truths = [_apply("!=", size_of(value, names), 0) for value in tree.values]
            return reduce(partial(_apply, "min" if isinstance(operator, ast.And) else "max"), truths)
        case ast.Compare() if all(type(operator) in {*_COMPARISONS, *_MIRRORED} for operator in tree.ops):
            return _comparison(tree, names)
        case ast.Call(func=ast.Name(id="cdiv"), args=[left, right], keywords=[]):
            return _apply("cdiv", size_of(left, names), size_of(right, names))
        case ast.Call(func=ast.Name(id="min" | "max" as name), args=[_, _, *_], keywords=[]):
            return reduce(partial(_apply, name), [size_of(argument, names) for argument in tree.args])
        case ast.IfExp():
            return size_of(chosen(tree, names), names)
        case ast.Tuple():
            raise InputError(f"{quote(tree)} is not a size: put a list in brackets, and no comma in a number")
    raise InputError(f"{quote(tree)} is not a size: use whole numbers, dims, + - * // %, cdiv, min and max")


def chosen(tree: ast.IfExp, names: Names) -> ast.expr:
    """The side of `a if condition else b` that holds. The other is not looked at."""
    try:
        return tree.body if evaluate(size_of(tree.test, names), {}) else tree.orelse
    except InputError as error:
        raise InputError(
            f"`if` takes a condition on fixed dims, and where(c, a, b) one on tensors: {error}"
        ) from None


def with_choices_made(tree: ast.expr, fixed: Mapping[str, int]) -> ast.expr:
    class Chooser(ast.NodeTransformer):
        def visit_IfExp(self, node: ast.IfExp) -> ast.AST:
            taken: ast.AST = self.visit(chosen(node, fixed))
            return taken

    result: ast.expr = Chooser().visit(tree)
    return result


def _comparison(tree: ast.Compare, names: Names) -> Size:
    # The middle of `a < b < c` is used twice, so nesting there would double the size at each level.
    if any(isinstance(node, ast.Compare) for middle in tree.comparators[:-1] for node in ast.walk(middle)):
        raise InputError(f"{quote(tree)} has a comparison in the middle of a chain; join them with `and`")
    sides = [size_of(side, names) for side in (tree.left, *tree.comparators)]
    truths = [
        _apply(_MIRRORED[kind], right, left) if kind in _MIRRORED else _apply(_COMPARISONS[kind], left, right)
        for kind, left, right in zip(map(type, tree.ops), sides, sides[1:], strict=False)
    ]
    return reduce(partial(_apply, "min"), truths)


def _apply(symbol: str, left: Size, right: Size) -> Size:
    if right == 0 and symbol in ("//", "%", "cdiv"):
        raise InputError("a size divides by zero")
    size = combine(symbol, left, right)
    if isinstance(size, int) and abs(size) >= 2**64:
        raise InputError("a size does not fit in 64 bits")
    return size
