"""Arithmetic on integers alone, which a spec's float dtype must not round.

The checker rounds a line to the spec's dtype unless the line names another. So an integer line gets its
`cast(..., i32)` here, in the text that a plan stores, and a stored spec always means what its plan does.
"""

import ast
from collections.abc import Collection, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from functools import cached_property

from kimectl.base.dtypes import DType
from kimectl.base.errors import InputError
from kimectl.ir import ops
from kimectl.spec.expression import named_type
from kimectl.spec.scope import Scope
from kimectl.spec.syntax import bind, parse_expression, quote

_FACTORS = ("x", "w", "a", "b", "dy", "input", "weight", "other")
_INTEGRAL = {"amin", *(name for name, op in ops.OPS.items() if op.integral)}
# Options that place values and are none themselves.
_PLACING = ("axis", "dim", "keepdims", "keepdim", "ends", "offs")


@dataclass
class IntegerLines:
    scope: Scope
    texts: Sequence[str]  # of all the lines
    outputs: Collection[str]
    found: set[str] = field(default_factory=set)

    def is_i32(self, name: str, tree: ast.expr, scope: Scope, may_be: bool) -> bool:
        """Whether this line, which has been checked, is one. Lines are asked about in their order."""
        self.scope = scope
        for node in ast.walk(tree):
            self._check_operands(node)
        if not may_be or named_type(tree, self.scope) or not self._is_integer(tree):
            return False
        if name in self.outputs or name in self._read_as_values:
            self.found.add(name)
        return name in self.found

    def _is_integer(self, tree: ast.expr) -> bool:
        if dtype := named_type(tree, self.scope):
            return not dtype.is_float
        match tree:
            case ast.Constant(value=value):
                return not isinstance(value, float)
            case ast.Name(id=name):
                return name not in self.scope.tensors or not self.scope.tensors[name].dtype.is_float
            case ast.UnaryOp(operand=inner) | ast.Attribute(value=inner):
                return self._is_integer(inner)
            case ast.List(elts=items) | ast.Tuple(elts=items):
                return all(map(self._is_integer, items))
            case ast.Call(func=ast.Name(id="where")):  # the checker has its rule
                return False
            case ast.Call(func=ast.Name(id="pow"), args=[_, ast.UnaryOp() | ast.BinOp()]):
                return False
            case ast.BinOp(op=ast.Div()) | ast.BinOp(op=ast.Pow(), right=ast.UnaryOp() | ast.BinOp()):
                return False
        # A product rounds a computed operand to a float.
        if (factors := _factors(tree)) and not all(map(self._is_stored, factors)):
            return False
        match tree:
            case ast.BinOp(left=left, right=right):
                return self._is_integer(left) and self._is_integer(right)
            case ast.Call(func=ast.Name(id=name)) if name in _INTEGRAL:
                named = [keyword.value for keyword in tree.keywords if keyword.arg not in _PLACING]
                return all(map(self._is_integer, [*tree.args, *named]))
        return False

    def _is_stored(self, tree: ast.expr) -> bool:
        return isinstance(tree, ast.Name | ast.Subscript) or bool(named_type(tree, self.scope))

    @cached_property
    def _read_as_values(self) -> set[str]:
        """All names but those that only feed products and kernels that need floats, as `pixels - 128` may."""
        names = set()
        for text in self.texts:
            with suppress(InputError):  # its own check will say
                nodes = list(ast.walk(parse_expression(text)))
                operands = {factor for node in nodes for factor in _factors(node)}
                for node in nodes:
                    operands |= {given for _, given, dtype in self._inputs(node) if dtype and dtype.is_float}
                names |= {node.id for node in nodes if isinstance(node, ast.Name) and node not in operands}
        return names

    def _inputs(self, tree: ast.AST) -> Iterator[tuple[str, ast.expr, DType | None]]:
        """What a call of a user's kernel gives for each input, and that input's declared dtype."""
        match tree:
            case ast.Call(func=ast.Name(id=name)) if name in self.scope.kernels:
                inputs = self.scope.kernels[name].inputs
                for key, given in bind(tree, name, list(inputs), ()).items():
                    declared = inputs[key]
                    yield key, _bare(given), declared.dtype if declared else None

    def _check_operands(self, tree: ast.AST) -> None:
        for key, given, declared in self._inputs(tree):
            computed = not self._is_stored(given) and self._is_integer(given)
            if not declared and (computed or (isinstance(given, ast.Name) and given.id in self.found)):
                raise InputError(
                    f"{quote(given)} is computed from integers, and the kernel's input '{key}' has no dtype;"
                    " declare one, or write cast(..., i32) or a cast to the float that the kernel takes"
                )
        factors = _factors(tree)
        computed = all(not self._is_stored(each) and self._is_integer(each) for each in factors)
        if computed and (factor := next(filter(self._reads_i32, factors), None)):
            raise InputError(
                f"{quote(factor)} is computed from i32 values, which this product would round to a float;"
                " cast both operands to the dtype that is meant"
            )

    def _reads_i32(self, tree: ast.expr) -> bool:
        names = (node.id for node in ast.walk(tree) if isinstance(node, ast.Name))
        return any(
            name in self.scope.tensors and self.scope.tensors[name].dtype is DType.I32 for name in names
        )


def _factors(tree: ast.AST) -> list[ast.expr]:
    """What `tree` multiplies, if it is a product or a convolution."""
    match tree:
        case ast.BinOp(op=ast.MatMult()):
            given = [tree.left, tree.right]
        case ast.Call(func=ast.Name(id=name)) if isinstance(ops.OPS.get(name), ops.Product):
            given = [*tree.args[:2], *(keyword.value for keyword in tree.keywords if keyword.arg in _FACTORS)]
        case _:
            return []
    return [_bare(item) for each in given for item in getattr(each, "elts", [each])]


def _bare(tree: ast.expr) -> ast.expr:
    return _bare(tree.value) if isinstance(tree, ast.Attribute) else tree
