"""What people write out of PyTorch's habit: the forms that are taken, and advice on those that are not."""

import ast
from collections.abc import Container, Iterable

from kimectl.base.dtypes import DType, parse_dtype
from kimectl.base.errors import InputError, suggest
from kimectl.spec.syntax import bind, choose, is_none, quote

_TAKE_A_BIAS = ("linear", "conv1d", "conv2d", "conv3d")
_FUNCTIONS = {
    "addmm": "write alpha * matmul(a, b) + beta * c",
    "transpose": "write x.T",
    "upsample": "write interpolate(x, size, mode=)",
    "scaled_dot_product_attention": "write attention(q, k, v), with [batch, length, heads, size] operands",
    **dict.fromkeys(("cat", "stack"), "write concat([a, b], axis=)"),
    **dict.fromkeys(("mm", "bmm"), "write matmul(a, b)"),
    "square": "write x ** 2",
    "reciprocal": "write 1 / x",
    **{
        name: f"write {name}imum(a, b) for two tensors, or a{name}(x, axis=) for one"
        for name in ("max", "min")
    },
}
_METHODS = {
    **dict.fromkeys(("t", "transpose", "permute"), "write x.T, or permute(x, [0, 2, 1])"),
    **dict.fromkeys(("to", "astype", "float", "half", "bfloat16", "double"), "write cast(x, dtype)"),
    **dict.fromkeys(
        ("view", "reshape", "flatten", "squeeze", "unsqueeze"), "write reshape(x, [...]), or index with None"
    ),
}
_DTYPES = {
    "tf32": "declare f32, and give the product precision=tf32",
    **dict.fromkeys(("fp8", "f8", "float8"), "choose fp8_e4m3 or fp8_e5m2"),
    **dict.fromkeys(("int4", "i4", "fp4"), "a 16-bit weight takes `quantize: int4` or `quantize: fp4`"),
}


def plain_form(call: ast.Call, name: str, tensors: Container[str]) -> ast.expr:
    """`linear(x, w, b)` as `linear(x, w) + b`, and the like. Any other call is returned itself."""
    if name == "gelu" and call.keywords:
        bound = bind(call, name, ("x",), ("approximate",))
        is_tanh = choose(bound, "approximate", ("none", "tanh")) == "tanh"
        return ast.Call(ast.Name("gelu_tanh" if is_tanh else "gelu"), [bound["x"]], [])
    if name not in _TAKE_A_BIAS:
        return call
    arguments, keywords = call.args, [keyword for keyword in call.keywords if keyword.arg != "bias"]
    biases = [keyword.value for keyword in call.keywords if keyword.arg == "bias"]
    if len(arguments) > 2 and (is_none(arguments[2]) or _uses(arguments[2], tensors)):
        arguments, biases = [*arguments[:2], *arguments[3:]], [arguments[2], *biases]
    if len(biases) > 1:
        raise InputError(f"{quote(call)} is given 'bias' twice")
    if not biases:
        return call
    bare = ast.Call(call.func, arguments, keywords)
    return bare if is_none(biases[0]) else ast.BinOp(bare, ast.Add(), biases[0])


def _uses(tree: ast.expr, tensors: Container[str]) -> bool:
    return any(isinstance(node, ast.Name) and node.id in tensors for node in ast.walk(tree))


def unknown_function(name: str, known: Iterable[str]) -> InputError:
    advice = f"; {_FUNCTIONS[name]}" if name in _FUNCTIONS else suggest(name.lower(), known)
    return InputError(f"unknown function '{name}'{advice}")


def not_allowed(tree: ast.expr, tensors: Container[str]) -> InputError:
    match tree:
        case ast.Call(func=ast.Attribute(value=owner, attr=name)) if not _uses(owner, tensors):
            advice = f"call {name}(...) with no prefix"
        case ast.Call(func=ast.Attribute(attr=name)):
            advice = _METHODS.get(name, f"tensors have no methods; write {name}(x, ...)")
        case ast.BoolOp() | ast.UnaryOp(op=ast.Not()):
            advice = "join tensors' conditions with & | ~, each in brackets"
        case ast.Compare():
            advice = "compare two values at a time with < <= > >= == !=, as in (a < b) & (b < c)"
        case _:
            advice = "a line has names, numbers, + - * / // % ** @, comparisons, indices, .T and functions"
    return InputError(f"{quote(tree)} is not allowed: {advice}")


def read_dtype(name: str) -> DType:
    if advice := _DTYPES.get(name.lower().rpartition(".")[2]):
        raise InputError(f"unknown dtype '{name}'; {advice}")
    return parse_dtype(name)
