"""Arithmetic, logic, activations and casts."""

import math
from functools import partial, reduce

from kimectl.base.dtypes import DType
from kimectl.importers.onnx.call import Call, element_type, translates
from kimectl.importers.traced import maths
from kimectl.importers.traced.graph import Unsupported, Value
from kimectl.importers.traced.maths import elementwise, where

_SAME_NAMES = (
    *("Abs", "Neg", "Sign", "Floor", "Ceil", "Round", "Sqrt", "Exp", "Expm1", "Log", "Log1p", "Erf", "IsNaN"),
    *("Sin", "Cos", "Tan", "Asin", "Acos", "Atan", "Sinh", "Cosh", "Tanh", "Asinh", "Acosh", "Atanh"),
    *("Relu", "Sigmoid", "Softplus", "HardSwish", "Mish"),
)
_UNARY = {op: op.lower() for op in _SAME_NAMES} | {"Not": "invert"}
_BINARY = {
    "Add": "add",
    "Sub": "sub",
    "Mul": "mul",
    "And": "both",
    "Or": "either",
    "Xor": "xor",
    "Equal": "equal",
    "Less": "less",
    "LessOrEqual": "less_equal",
    "Greater": "greater",
    "GreaterOrEqual": "greater_equal",
}
_VARIADIC = {"Sum": "add", "Mean": "add", "Max": "maximum", "Min": "minimum"}


@translates(*_UNARY)
def _unary(call: Call) -> Value:
    return maths.cast(
        y := elementwise(_UNARY[call.op], call[0]), y.dtype if call.op == "IsNaN" else call[0].dtype
    )


@translates(*_BINARY)
def _binary(call: Call) -> Value:
    return elementwise(_BINARY[call.op], call[0], call[1])


@translates(*_VARIADIC)
def _variadic(call: Call) -> Value:
    first, *others = call.operands()
    result = reduce(partial(elementwise, _VARIADIC[call.op]), others, first)
    return result / float(1 + len(others)) if call.op == "Mean" else result


@translates("Div")
def _div(call: Call) -> Value:
    return elementwise("div" if call[0].dtype.is_float else "trunc_divide", call[0], call[1])


@translates("Mod")
def _mod(call: Call) -> Value:
    return elementwise("fmod" if call.flag("fmod") else "remainder", call[0], call[1])


@translates("Reciprocal")
def _reciprocal(call: Call) -> Value:
    return 1.0 / call[0]


@translates("Pow")
def _pow(call: Call) -> Value:
    base, power = call[0], call[1]
    if base.dtype.is_float or not power.dtype.is_float:
        return elementwise("pow", base, power, dtype=base.dtype)
    return maths.cast(elementwise("pow", maths.cast(base, DType.F64), power), base.dtype)


@translates("Where")
def _where(call: Call) -> Value:
    return where(call[0], call[1], call[2])


@translates("IsInf")
def _is_inf(call: Call) -> Value:
    x, positive, negative = call[0], call.flag("detect_positive", True), call.flag("detect_negative", True)
    if positive != negative:
        return elementwise("equal", x, math.inf if positive else -math.inf)
    return elementwise("isinf", x) if positive else call.graph.full(x.shape, False, DType.BOOL)


@translates("Clip")
def _clip(call: Call) -> Value:
    if call.opset < 11:
        return maths.clamp(call[0], call.number("min", -math.inf), call.number("max", math.inf))
    return maths.clamp(call[0], call.optional(1), call.optional(2))


@translates("Cast", "CastLike")
def _cast(call: Call) -> Value:
    dtype = element_type(call.integer("to")) if call.op == "Cast" else call[1].dtype
    if not call.flag("saturate", True) and dtype.is_fp8:
        raise Unsupported("a cast to FP8 always saturates")
    call.ignore("round_mode")  # it is for a type that kimectl lacks
    return maths.cast(call[0], dtype)


@translates("Dropout")
def _dropout(call: Call) -> list[Value]:
    call.ignore("ratio", "seed", 1)
    is_training = call.has(2) and any(call.numbers(2, "training_mode"))
    is_training = is_training or (call.opset < 7 and not call.flag("is_test"))
    if is_training and (not call.has(1) or any(call.numbers(1, "its ratio"))):
        raise Unsupported("it is in training mode; export the model after eval()")
    x = call[0]
    return [x, call.graph.full(x.shape, True, DType.BOOL if call.opset >= 10 else x.dtype)]


@translates("LeakyRelu")
def _leaky_relu(call: Call) -> Value:
    return elementwise("leaky_relu", call[0], negative_slope=call.number("alpha", 0.01))


@translates("PRelu")
def _prelu(call: Call) -> Value:
    if call.opset < 7:
        raise Unsupported("before opset 7, how its slope broadcasts is not defined")
    return where(elementwise("less", call[0], 0), call[0] * call[1], call[0])


@translates("ThresholdedRelu")
def _thresholded_relu(call: Call) -> Value:
    return where(elementwise("greater", call[0], call.number("alpha", 1.0)), call[0], 0.0)


@translates("Elu")
def _elu(call: Call) -> Value:
    return elementwise("elu", call[0], alpha=call.number("alpha", 1.0))


@translates("Selu")
def _selu(call: Call) -> Value:
    alpha, gamma = call.number("alpha", 1.6732631921768188), call.number("gamma", 1.0507010221481323)
    return elementwise("elu", call[0], alpha=alpha) * gamma


@translates("Celu")
def _celu(call: Call) -> Value:
    alpha = call.number("alpha", 1.0)
    return where(elementwise("greater", call[0], 0), call[0], elementwise("expm1", call[0] / alpha) * alpha)


@translates("HardSigmoid")
def _hard_sigmoid(call: Call) -> Value:
    return elementwise("hardsigmoid", call[0], alpha=call.number("alpha", 0.2), beta=call.number("beta", 0.5))


@translates("Softsign")
def _softsign(call: Call) -> Value:
    return call[0] / (elementwise("abs", call[0]) + 1.0)


@translates("Shrink")
def _shrink(call: Call) -> Value:
    x, bias, bound = call[0], call.number("bias", 0.0), call.number("lambd", 0.5)
    upper = where(elementwise("greater", x, bound), x - bias, 0.0)
    return maths.cast(where(elementwise("less", x, -bound), x + bias, upper), x.dtype)


def swish(x: Value, alpha: float) -> Value:
    return elementwise("silu", x) if alpha == 1 else x * elementwise("sigmoid", x * alpha)


@translates("Swish", "SwiGLU")
def _swish(call: Call) -> Value:
    gate = swish(call[0], call.number("alpha", 1.0))
    return gate * call[1] if call.op == "SwiGLU" else gate


@translates("Gelu", "GeGLU")
def _gelu(call: Call) -> Value:
    gate = elementwise(
        "gelu" if call.choice("approximate", "none", "tanh") == "none" else "gelu_tanh", call[0]
    )
    return gate * call[1] if call.op == "GeGLU" else gate
