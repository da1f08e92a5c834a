"""A line's syntax tree, checked into Nodes."""

import ast
import math
from collections.abc import Mapping
from dataclasses import dataclass, replace

from kimectl.base.dtypes import DType
from kimectl.base.errors import InputError
from kimectl.base.sizes import format_shape
from kimectl.ir import ops
from kimectl.ir.evaluation import evaluate
from kimectl.ir.node import KernelCall, KernelResult, Node, Op, is_integral, number, tensor
from kimectl.ir.operand import Operand
from kimectl.ir.ops.python import PythonReference
from kimectl.spec import axes, calls, images, limits, views
from kimectl.spec.arithmetic import read_option
from kimectl.spec.operands import guard_terms, is_stored, is_whole, store, with_stored_operands
from kimectl.spec.scope import KernelDeclaration, Scope
from kimectl.spec.spellings import not_allowed, plain_form, read_dtype, unknown_function
from kimectl.spec.syntax import bind, blaming, choose, quote, too_deep

_OPERATORS: Mapping[type, ops.Function | ops.MatrixProduct] = {
    ast.Add: ops.ADD,
    ast.Sub: ops.SUB,
    ast.Mult: ops.MUL,
    ast.Div: ops.DIV,
    ast.FloorDiv: ops.FLOOR_DIVIDE,
    ast.Mod: ops.REMAINDER,
    ast.MatMult: ops.MATMUL,
}
_LOGIC: Mapping[type, ops.Truth] = {ast.BitAnd: ops.BOTH, ast.BitOr: ops.EITHER, ast.BitXor: ops.NOT_EQUAL}
_MOST_FACTORS = 8  # of a power that is multiplied out
# Each comparison's op, and whether that takes its sides the other way round.
_COMPARISONS: Mapping[type, tuple[ops.Truth, bool]] = {
    ast.Lt: (ops.LESS, False),
    ast.LtE: (ops.LESS_EQUAL, False),
    ast.Gt: (ops.LESS, True),
    ast.GtE: (ops.LESS_EQUAL, True),
    ast.Eq: (ops.EQUAL, False),
    ast.NotEq: (ops.NOT_EQUAL, False),
}
_FLAGS = ("ceil_mode", "count_include_pad")
_INDEX_TYPES = (DType.I64, DType.BOOL)
_FUNCTIONS = {name: op for name, op in ops.OPS.items() if not op.internal}
_LARGEST_F32 = DType.F32.largest


def check_line(
    tree: ast.expr, scope: Scope, default: DType, counting: bool = False, names: int = 1
) -> tuple[Node, DType]:
    """The line's value, and the type that it is rounded to. With several `names`, that of the first.

    With `counting`, any arithmetic on integers alone gives integers. Otherwise integers.py has that rule.
    """
    _check_results_named(tree, scope, names)
    named = named_type(tree, scope)
    wide = default is DType.F64 or any(_names_f64(node, scope) for node in ast.walk(tree))
    value = guard_terms(_Checker(scope, named or default, DType.F64 if wide else DType.F32).node(tree))
    dtype = named or _implied_type(tree, value, counting) or default
    for node in value.walk():
        if node.op is ops.NUMBER and not wide and _LARGEST_F32 < abs(node.value) < math.inf:
            raise InputError(f"{node.value:g} is too large for the line's arithmetic, which is f32")
    return value, dtype


def _check_results_named(tree: ast.expr, scope: Scope, names: int) -> None:
    """A kernel with several outputs is a line by itself, which has a name for each."""
    for node in ast.walk(tree):
        function = node.func.id if isinstance(node, ast.Call) and isinstance(node.func, ast.Name) else ""
        outputs = list(scope.kernels[function].outputs) if function in scope.kernels else [""]
        if len(outputs) == (names if node is tree else 1):
            continue
        if len(outputs) == 1:
            raise InputError(f"the line has {names} names, but {quote(tree)} gives one value")
        raise InputError(
            f"{function} has {len(outputs)} outputs, so it needs a line of its own with a name or _ for "
            f"each, as in `{', '.join(outputs)}: {function}(...)`"
        )


def _implied_type(tree: ast.expr, value: Node, counting: bool) -> DType | None:
    """A truth is bool, a view or a lookup has its source's type, and integers stay integers."""
    moves = isinstance(value.op, ops.FreeView | ops.Lookup) or isinstance(tree, ast.Subscript)
    inner = value
    while isinstance(inner.op, ops.View):
        inner = inner.args[0]
    if inner.call and isinstance(tree, ast.Call if value is inner else ast.Attribute):
        return inner.dtype
    if isinstance(inner.op, ops.Truth) or (is_stored(value) and (moves or value.dtype in _INDEX_TYPES)):
        return value.dtype
    nodes = list(value.walk())
    # Specs that could be written without these keep the types that they always had.
    indexes = any(
        node.dtype in _INDEX_TYPES or isinstance(node.op, ops.FreeView | ops.Lookup | ops.Pooling)
        for node in nodes
    )
    if not (counting or indexes) or not is_whole(value) or _writes_a_float(tree):
        return None
    return DType.I64 if any(node.dtype is DType.I64 for node in nodes) else DType.I32


def _writes_a_float(tree: ast.AST) -> bool:
    """Such as `1.0`, `inf` or `4 / 2`, where it can reach the result."""
    match tree:
        case ast.Constant(value=float()) | ast.Name(id="inf") | ast.BinOp(op=ast.Div()):
            return True
        case ast.Compare() | ast.Call(func=ast.Name(id="cast" | "argmin" | "any" | "all")):
            return False
        case ast.Call(func=ast.Name(id=name)) if name in _FUNCTIONS and not _FUNCTIONS[name].integral:
            return not _FUNCTIONS[name].counts
        case ast.Call(func=ast.Name(id="clamp")):  # whose open end may be written
            return any(isinstance(each, ast.Constant) and _writes_a_float(each) for each in ast.walk(tree))
    return any(map(_writes_a_float, ast.iter_child_nodes(tree)))


def count_terms(root: Node, terms: int = 0) -> int:
    """`terms` plus a tree's, held to the limits. References repeat arguments, so a tree outgrows its text."""
    pending = [(root, 1)]
    while pending:
        node, depth = pending.pop()
        terms += 1
        if terms > limits.EXPRESSION_TERMS:
            raise InputError(f"the line passes the limit of {limits.EXPRESSION_TERMS} terms; split it")
        if depth > limits.EXPRESSION_DEPTH:
            raise too_deep()
        pending += [(child, depth + 1) for child in (*node.args, node.reference) if child]
    return terms


def check_results(
    kernel: KernelDeclaration, arguments: tuple[Node, ...], outer: Scope
) -> tuple[KernelResult, ...]:
    """Their references are over tensors that are named as the inputs, and are like these arguments."""
    given = zip(kernel.inputs, arguments, strict=True)
    inputs = {name: tensor(Operand(name, each.shape, each.dtype)) for name, each in given}
    results: dict[str, KernelResult] = {}
    earlier: dict[Node, Node] = {}
    later = kernel.outputs if len(kernel.outputs) > 1 else ()
    for name in kernel.outputs if isinstance(kernel.reference, PythonReference) else kernel.reference:
        output = kernel.outputs[name]
        shape = inputs[output.like].shape if output.shape is None else output.shape
        dtype = output.dtype or inputs[output.like].dtype
        if isinstance(kernel.reference, PythonReference):
            function = replace(kernel.reference, output=len(results))
            reference = Node(ops.PYTHON, tuple(inputs.values()), shape, dtype, options=function)
        else:
            tensors = inputs | {each.name: each for each in earlier}
            scope = replace(outer, tensors=tensors, kernels={}, lines=later)
            reference = check_line(kernel.reference[name], scope, dtype)[0].substitute(earlier)
            count_terms(reference)
            earlier[tensor(Operand(name, shape, dtype))] = ops.cast(reference, dtype)
        if reference.shape != shape:
            which = f" '{name}'" if len(kernel.outputs) > 1 else ""
            raise InputError(
                f"the reference gives {format_shape(reference.shape)}, but the output{which} of {kernel.name}"
                f" is declared as {format_shape(shape)}"
            )
        overwrites = list(inputs).index(output.like) if output.in_place else None
        results[name] = KernelResult(name, shape, dtype, reference, overwrites)
    return tuple(results[name] for name in kernel.outputs)


def named_type(tree: ast.AST, scope: Scope) -> DType | None:
    """That of an outermost cast or kernel."""
    match tree:
        case ast.Call(func=ast.Name(id="cast")):
            return _cast_arguments(tree)[1]
        case ast.Call(func=ast.Name(id=name)) if name in scope.kernels:
            return scope.kernels[name].dtype
        case ast.Attribute(attr="T" | "mT"):
            return named_type(tree.value, scope)
        case ast.Subscript(value=inner) | ast.Call(func=ast.Name(id="reshape" | "permute"), args=[inner, *_]):
            return named_type(inner, scope)
    return None


def _names_f64(tree: ast.AST, scope: Scope) -> bool:
    match tree:
        case ast.Name(id=name) if name in scope.tensors:
            return scope.tensors[name].dtype is DType.F64
    return named_type(tree, scope) is DType.F64


def _cast_arguments(call: ast.Call) -> tuple[ast.expr, DType]:
    bound = bind(call, "cast", ("x", "dtype"), ())
    return bound["x"], read_dtype(ast.unparse(bound["dtype"]))


@dataclass
class _Checker:
    scope: Scope
    dtype: DType  # the line's
    arithmetic: DType
    reference_terms: int = 0

    def node(self, tree: ast.expr) -> Node:
        match tree:
            case ast.Constant(value=int(value) | float(value)) if not isinstance(value, bool):
                return self.number(float(value))
            case ast.Name(id=name):
                found = self.scope.look_up(name)
                return found if isinstance(found, Node) else self.number(found)
            case ast.UnaryOp(op=ast.UAdd()):
                return self.node(tree.operand)
            case ast.UnaryOp(op=ast.USub()):
                return self.apply(ops.NEG, (self.node(tree.operand),), tree)
            case ast.BinOp(op=operator) if type(operator) in _OPERATORS:
                operands = self.node(tree.left), self.node(tree.right)
                return self.apply(_OPERATORS[type(operator)], operands, tree)
            case ast.BinOp(op=ast.Pow()):
                return self.power(self.node(tree.left), self.node(tree.right), tree)
            case ast.Compare(ops=[relation], comparators=[other]) if type(relation) in _COMPARISONS:
                op, mirrored = _COMPARISONS[type(relation)]
                left, right = self.compared(self.node(tree.left), self.node(other))
                return self.apply(op, (right, left) if mirrored else (left, right), tree)
            case ast.BinOp(op=operator) if type(operator) in _LOGIC:
                truths = self.truth(tree.left), self.truth(tree.right)
                return self.apply(_LOGIC[type(operator)], truths, tree)
            case ast.UnaryOp(op=ast.Invert()):
                return self.apply(ops.EQUAL, (self.truth(tree.operand), self.number(0.0)), tree)
            case ast.Subscript():
                operand = self.node(tree.value)
                with blaming(tree):
                    return views.indexed(operand, tree.slice, self.scope)
            case ast.Call(func=ast.Name(id=name)):
                return self.call(name, tree)
            case ast.Attribute(attr="T" | "mT"):
                operand = self.node(tree.value)
                with blaming(tree):
                    return ops.TRANSPOSE.apply(operand)
        raise not_allowed(tree, self.scope.tensors)

    def compared(self, left: Node, right: Node) -> tuple[Node, Node]:
        """A number is rounded to the float type of the other side, so that `x == 0.1` can hold."""

        def beside(side: Node, other: Node) -> Node:
            if side.op is not ops.NUMBER or other.op is ops.NUMBER or is_integral(other):
                return side
            near = float(evaluate(ops.cast(side, other.dtype), {}))
            return self.number(near) if abs(side.value) <= other.dtype.largest else side

        return beside(left, right), beside(right, left)

    def truth(self, tree: ast.expr) -> Node:
        if (node := self.node(tree)).dtype is not DType.BOOL:
            raise InputError(f"{quote(tree)} must be bool; compare it, as in (x != 0), with the brackets")
        return node

    def power(self, base: Node, exponent: Node, tree: ast.expr) -> Node:
        if exponent.op is not ops.NUMBER:
            return self.apply(ops.POW, (base, exponent), tree)
        if base.op is not ops.NUMBER:
            if abs(exponent.value) == 0.5:
                return self.apply(ops.SQRT if exponent.value > 0 else ops.RSQRT, (base,), tree)
            is_small = exponent.value.is_integer() and abs(exponent.value) <= _MOST_FACTORS
            return self.apply(ops.WHOLE_POWER if is_small else ops.POW, (base, exponent), tree)
        try:
            return self.number(math.pow(base.value, exponent.value))
        except (ValueError, OverflowError):
            raise InputError(f"{quote(tree)} is not a finite number") from None

    def number(self, value: float) -> Node:
        return number(value, self.arithmetic)

    def call(self, name: str, tree: ast.Call) -> Node:
        if name == "cast":
            operand, target = _cast_arguments(tree)
            return ops.cast(self.node(operand), target)
        if name in self.scope.kernels:
            return self.kernel(self.scope.kernels[name], tree)
        if calls.is_handled(name, tree):
            bound = calls.Call.arguments(name, tree)
            with blaming(tree):
                return calls.Call(name, bound, self.node, self.scope, self.dtype, self.arithmetic).node()
        if name in images.PARAMETERS:
            bound = bind(tree, name, *images.PARAMETERS[name])
            with blaming(tree):
                return images.ImageCall(
                    name, bound, self.node, self.scope, self.dtype, self.arithmetic
                ).node()
        if name in axes.OPTIONS:
            return self.along_axes(name, tree)
        if name not in _FUNCTIONS:
            raise unknown_function(
                name, [*self.scope.kernels, *_FUNCTIONS, *axes.OPTIONS, *calls.NAMES, *images.PARAMETERS]
            )
        if (plain := plain_form(tree, name, self.scope.tensors)) is not tree:
            return self.node(plain)
        op = _FUNCTIONS[name]
        if isinstance(op, ops.MatrixProduct):
            return self.product(op, tree)
        if isinstance(op, ops.WindowOp):
            return self.window(op, tree)
        assert isinstance(op, ops.Function)
        required = op.operands[:1] if isinstance(op, ops.Norm) else op.operands
        bound = bind(tree, name, required, [*op.operands[len(required) :], *op.options])
        read, absent = {"condition": self.truth}, {"gamma": ops.NO_SCALE, "beta": ops.NO_SHIFT}
        arguments = [
            read.get(each, self.node)(bound[each]) if each in bound else absent[each] for each in op.operands
        ]
        for option, default in op.options.items():
            arguments.append(self.node(bound[option]) if option in bound else self.number(default))
            if arguments[-1].op is not ops.NUMBER:
                raise InputError(f"{name}: {option} must be a number, but it is {quote(bound[option])}")
        if op is ops.POW:
            return self.power(arguments[0], arguments[1], tree)
        return self.apply(op, tuple(arguments), tree)

    def apply(
        self,
        op: ops.Function | ops.MatrixProduct,
        arguments: tuple[Node, ...],
        tree: ast.expr,
        tf32: bool = False,
    ) -> Node:
        with blaming(tree):
            node = Node(op, arguments, op.shape(*arguments), self.result_type(op), tf32=tf32)
        if isinstance(op, ops.MatrixProduct):
            return with_stored_operands(node, self.dtype)
        if any(argument.op is not ops.NUMBER for argument in arguments):
            return node
        value = float(evaluate(node, {}))
        if math.isnan(value) or (math.isinf(value) and all(math.isfinite(each.value) for each in arguments)):
            raise InputError(f"{quote(tree)} is not a finite number")
        return self.number(value)

    def result_type(self, op: Op) -> DType:
        return DType.BOOL if isinstance(op, ops.Truth) else DType.I64 if op.counts else self.arithmetic

    def window(self, op: ops.WindowOp, tree: ast.Call) -> Node:
        bound = bind(tree, op.name, op.operands + op.options[: op.required], op.options[op.required :])
        operands = tuple(self.node(bound.pop(operand)) for operand in op.operands)
        word = ast.unparse(bound["padding"]) if "padding" in bound else ""
        if is_named := word in ("same", "valid") and word not in self.scope.numbers:
            del bound["padding"]
        with blaming(tree):
            options = {
                name: int(choose(bound, name, ("false", "true")) == "true")
                if name in _FLAGS
                else read_option(name, value, self.scope.numbers)
                for name, value in bound.items()
            }
            if is_named and word == "same":
                if not isinstance(op, ops.Forward):
                    raise InputError("padding=same is for forward convolutions; give the numbers")
                options["padding"] = op.same_padding(operands[-1], options)
            node = op.apply(operands, self.arithmetic, options)
        return with_stored_operands(node, self.dtype) if isinstance(op, ops.Convolution) else node

    def along_axes(self, name: str, tree: ast.Call) -> Node:
        bound = bind(tree, name, ("x",), axes.OPTIONS[name])
        x = self.node(bound["x"])
        with blaming(tree):
            keep = choose(bound, "keepdims", ("false", "true")) == "true"
            axis = read_option("axis", bound["axis"], self.scope.numbers) if "axis" in bound else -1
            return axes.along_axes(name, x, axis, keep, self.arithmetic)

    def product(self, op: ops.MatrixProduct, tree: ast.Call) -> Node:
        bound = bind(tree, op.name, op.operands, ("precision",) if op in (ops.LINEAR, ops.MATMUL) else ())
        operands = [bound[operand] for operand in op.operands]
        if op is ops.GROUPED_LINEAR and isinstance(operands[1], ast.List | ast.Tuple):
            op, operands[1:2] = ops.RAGGED_LINEAR, operands[1].elts
        with blaming(tree):
            tf32 = choose(bound, "precision", ("f32", "tf32")) == "tf32"
        return self.apply(op, tuple(map(self.node, operands)), tree, tf32)

    def kernel(self, kernel: KernelDeclaration, tree: ast.Call) -> Node:
        bound = bind(tree, kernel.name, list(kernel.inputs), ())
        arguments = []
        for name, declared in kernel.inputs.items():
            argument = store(guard_terms(self.node(bound[name])), declared.dtype if declared else self.dtype)
            if declared and (argument.shape, argument.dtype) != (declared.shape, declared.dtype):
                raise InputError(
                    f"{kernel.name} takes {name} as {declared.dtype} {format_shape(declared.shape)}, but"
                    f" {quote(bound[name])} is {argument.dtype} {format_shape(argument.shape)}"
                )
            arguments.append(argument)
        try:
            results = check_results(kernel, tuple(arguments), self.scope)
        except InputError as error:
            raise InputError(
                f"calling {kernel.name}, whose reference is at {kernel.place}: {error}"
            ) from None
        parameters = tuple(kernel.inputs)
        bounds = tuple((parameters.index(name), most) for name, most in kernel.bounds.items())
        call = KernelCall(kernel.name, parameters, results, bounds)
        node = Node(ops.KERNEL, tuple(arguments), results[0].shape, results[0].dtype, call=call)
        self.reference_terms = count_terms(node.reference or node, self.reference_terms)
        return node
