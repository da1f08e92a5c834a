"""The ATen ops that compute: elementwise work, reductions, norms, products and attention."""

import math
from functools import partial

from kimectl.base.dtypes import DType
from kimectl.importers.exported.table import Call, Result, define, handles
from kimectl.importers.traced import maths, views
from kimectl.importers.traced.dims import times
from kimectl.importers.traced.einsum import einsum
from kimectl.importers.traced.graph import Operand, Unsupported, Value
from kimectl.importers.traced.maths import elementwise, where

_UNARY = (
    "abs neg relu silu sigmoid tanh exp log sqrt rsqrt erf sin cos tan asin acos atan sinh cosh asinh acosh "
    "atanh log1p expm1 floor ceil trunc sign hardswish mish isnan isinf"
)
_ALIASES = {"absolute": "abs", "negative": "neg", "fix": "trunc", "sgn": "sign", "special_expit": "sigmoid"}
_BINARY = {
    "mul multiply": "mul",
    "true_divide": "div",
    "floor_divide": "floor_divide",
    "remainder": "remainder",
    "fmod": "fmod",
    "maximum": "maximum",
    "minimum": "minimum",
    "lt less": "less",
    "le less_equal": "less_equal",
    "gt greater": "greater",
    "ge greater_equal": "greater_equal",
    "eq": "equal",
    "ne not_equal": "not_equal",
    "logical_and": "both",
    "logical_or": "either",
    "logical_xor": "xor",
}
_SELU = 1.6732632423543772, 1.0507009873554805


def _unary(op: str, c: Call) -> Value:
    return elementwise(op, c.x, dtype=c.dtype)


def _binary(op: str, c: Call, other: Operand | None = None) -> Value:
    """An in-place op computes in the wider type too, and only then rounds."""
    operands = c[0], c[1] if other is None else other
    if not any(isinstance(each, Value) for each in operands):
        operands = c.filled((), operands[0]), operands[1]
    return elementwise(op, *operands, dtype=c.dtype if c.dtype.is_float else None)


for _name, _op in ({name: name for name in _UNARY.split()} | _ALIASES).items():
    define(_name, partial(_unary, _op))
for _name, _op in _BINARY.items():
    define(_name, partial(_binary, _op))


def _real(c: Call, key: int | str = 0) -> Value:
    """An operand in the result's type, which may be a float where it is not."""
    return c.filled(c[key].shape if isinstance(c[key], Value) else (), c[key])


def _times(c: Call, x: Operand) -> Operand:
    """`alpha * x`"""
    return x if c["alpha"] == 1 else (x if isinstance(x, Value) else c.filled((), x)) * c["alpha"]


define("add", lambda c: _binary("add", c, _times(c, c[1])))
define("sub subtract", lambda c: _binary("sub", c, _times(c, c[1])))
define("rsub", lambda c: elementwise("sub", c[1], _times(c, c.x), dtype=c.dtype))
define("addcmul", lambda c: c.x + c["tensor1"] * c["tensor2"] * c["value"])
define("addcdiv", lambda c: c.x + c["tensor1"] / c["tensor2"] * c["value"])
define("lerp", lambda c: c.x + (c["end"] - c.x) * c["weight"])
define("square", lambda c: _real(c) * _real(c))
define("reciprocal", lambda c: 1.0 / _real(c))
define("exp2", lambda c: elementwise("pow", 2.0, _real(c)))
define("log2", lambda c: elementwise("log", _real(c)) / math.log(2))
define("log10", lambda c: elementwise("log", _real(c)) / math.log(10))
define("frac", lambda c: c.x - elementwise("trunc", c.x))
define("logical_not", lambda c: ~c.x)
define("isfinite", lambda c: elementwise("less", elementwise("abs", c.x), math.inf))
define("isposinf", lambda c: elementwise("equal", c.x, math.inf))
define("isneginf", lambda c: elementwise("equal", c.x, -math.inf))
define("masked_fill", lambda c: where(c["mask"], c["value"], c.x, c.dtype))
define("clamp clip", lambda c: maths.clamp(c.x, c["min"], c["max"]))
define("clamp_min", lambda c: maths.clamp(c.x, c["min"]))
define("clamp_max", lambda c: maths.clamp(c.x, None, c["max"]))
define("hardtanh", lambda c: maths.clamp(c.x, c["min_val"], c["max_val"]))
define("relu6", lambda c: maths.clamp(c.x, 0, 6))
define("gelu", lambda c: elementwise("gelu_tanh" if c["approximate"] == "tanh" else "gelu", c.x))
define("leaky_relu", lambda c: elementwise("leaky_relu", c.x, negative_slope=c.number("negative_slope")))
define("hardsigmoid", lambda c: elementwise("hardsigmoid", c.x, alpha=1 / 6, beta=0.5))
define("softplus", lambda c: elementwise("softplus", c.x, beta=c.number("beta"), threshold=c.number(2)))
define("log_sigmoid log_sigmoid_forward", lambda c: -elementwise("softplus", -c.x))
define("selu", lambda c: elementwise("elu", c.x, alpha=_SELU[0]) * _SELU[1])
define("celu", lambda c: _elu(c.x, c.number("alpha"), 1 / c.number("alpha")))
define("elu", lambda c: _elu(c.x, c.number("alpha"), c.number("input_scale")) * c.number("scale"))
define("threshold", lambda c: where(elementwise("less_equal", c.x, c["threshold"]), c["value"], c.x, c.dtype))
define("_prelu_kernel", lambda c: where(elementwise("greater", c.x, 0), c.x, c.x * c["weight"]))


def _elu(x: Value, alpha: float, input_scale: float) -> Value:
    if input_scale == 1:
        return elementwise("elu", x, alpha=alpha)
    return where(elementwise("greater", x, 0), x, elementwise("expm1", x * input_scale) * alpha)


@handles("prelu")
def _prelu(c: Call) -> Value:
    slope = views.reshape(c["weight"], [-1, *[1] * (c.x.rank - 2)] if c.x.rank > 1 else [])
    return where(elementwise("greater", c.x, 0), c.x, c.x * slope)


@handles("glu")
def _glu(c: Call) -> Value:
    value, gate = views.split(c.x, c["dim"], [c.shape[c["dim"]]] * 2)
    return value * elementwise("sigmoid", gate)


@handles("div divide")
def _divide(c: Call) -> Value:
    return _binary({None: "div", "floor": "floor_divide", "trunc": "trunc_divide"}[c["rounding_mode"]], c)


@handles("pow")
def _power(c: Call) -> Value:
    if isinstance(c[0], Value) and c[1] in (0.5, -0.5):
        return elementwise("sqrt" if c[1] > 0 else "rsqrt", c.x, dtype=c.dtype)
    if not c.dtype.is_float and not (isinstance(c[1], int) and c[1] >= 0):  # a fraction becomes 0
        return maths.cast(elementwise("pow", *(_real(c, i) for i in (0, 1)), dtype=DType.F64), DType.I64)
    return _binary("pow", c)


@handles("round")
def _round(c: Call) -> Value:
    if c["decimals"]:
        raise Unsupported("a spec rounds only to whole numbers")
    return elementwise("round", c.x)


@handles("where")
def _where(c: Call) -> Value:
    if len(c.arguments) == 1:
        raise Unsupported("the size of its result depends on a tensor's values")
    return where(c[0], c[1], c[2], c.dtype)


@handles("nan_to_num")
def _without_nan(c: Call) -> Value:
    x, most = c.x, c.dtype.largest
    if not x.dtype.is_float:
        return x
    for end, name in (math.inf, "posinf"), (-math.inf, "neginf"):
        x = where(elementwise("equal", c.x, end), c.number(name, math.copysign(most, end)), x)
    return where(elementwise("isnan", c.x), c.number("nan"), x)


def _bitwise(op: str, c: Call) -> Value:
    if c.dtype is not DType.BOOL:
        raise Unsupported("a spec has it for bools only")
    return ~c.x if op == "invert" else _binary(op, c)


define("bitwise_and __and__ __iand__", partial(_bitwise, "both"))
define("bitwise_or __or__ __ior__", partial(_bitwise, "either"))
define("bitwise_xor __xor__ __ixor__", partial(_bitwise, "xor"))
define("bitwise_not", partial(_bitwise, "invert"))


def _axes(c: Call) -> list[int]:
    """No axes mean all."""
    return c.integers("dim") or list(range(c.x.rank))


def _given_as(c: Call) -> Value:
    """`dtype=` converts the operand first."""
    return c.x if c["dtype"] is None else maths.cast(c.x, c.dtype)


def _reduce(op: str, c: Call) -> Value:
    axes = [] if op in ("any", "all") and c["dim"] == [] else _axes(c)
    if op == "sum" and c.dtype is DType.BOOL:
        op = "any"
    return maths.reduce(op, _given_as(c), axes, bool(c["keepdim"]), c.dtype)


for _op in maths.REDUCTIONS:
    define(_op, partial(_reduce, _op))


def _extreme(word: str, c: Call) -> Value | list[Value]:
    if c["other"] is not None:
        return _binary(f"{word}imum", c)
    found = [maths.reduce(op + word, c.x, _axes(c), bool(c["keepdim"])) for op in ("a", "arg")]
    return found[0] if c["dim"] is None else found


define("max", partial(_extreme, "max"))
define("min", partial(_extreme, "min"))


def _moments(c: Call, root: bool, with_mean: bool) -> Value | list[Value]:
    x, axes = c.x, _axes(c)
    correction = int(c["unbiased"]) if "unbiased" in c.arguments else c.number("correction", 1)
    mean = maths.reduce("mean", x, axes, keepdims=True)
    spread = maths.reduce("mean", (x - mean) * (x - mean), axes, bool(c["keepdim"]))
    if correction:
        count = c.graph.number(times(*(x.shape[axis] for axis in axes)), DType.F32)
        spread = elementwise("mul", spread, count / maths.clamp(count - correction, 0), dtype=x.dtype)
    spread = elementwise("sqrt", spread) if root else spread
    return [spread, views.reshape(mean, spread.shape)] if with_mean else spread


define("var", lambda c: _moments(c, root=False, with_mean=False))
define("std", lambda c: _moments(c, root=True, with_mean=False))
define("var_mean", lambda c: _moments(c, root=False, with_mean=True))
define("std_mean", lambda c: _moments(c, root=True, with_mean=True))


@handles("linalg_vector_norm norm")
def _length(c: Call) -> Value:
    x, order = _given_as(c), c.number("ord" if "ord" in c.arguments else "p", 2)
    total = partial(maths.reduce, axes=_axes(c), keepdims=bool(c["keepdim"]), dtype=c.dtype)
    if order == 2:
        return elementwise("sqrt", total("sum", x * x))
    if order == 0:
        return total("sum", elementwise("not_equal", x, 0))
    if math.isinf(order):
        return total("amax" if order > 0 else "amin", elementwise("abs", x))
    return elementwise("pow", total("sum", elementwise("pow", elementwise("abs", x), order)), 1 / order)


@handles("_weight_norm")
def _weight_norm(c: Call) -> Value:
    v: Value = c["v"]
    kept = None if c["dim"] == -1 else views.axis_of(c["dim"], v.rank)  # -1 stands for none
    axes = [axis for axis in range(v.rank) if axis != kept]
    return v * elementwise("mul", elementwise("rsqrt", maths.reduce("sum", v * v, axes, True)), c["g"])


define("softmax _softmax special_softmax", lambda c: maths.scan("softmax", _given_as(c), c["dim"], c.dtype))
define("log_softmax _log_softmax", lambda c: maths.scan("log_softmax", _given_as(c), c["dim"], c.dtype))
define("_safe_softmax", lambda c: maths.safe_softmax(_given_as(c), c["dim"]))
define("cumsum", lambda c: maths.scan("cumsum", _given_as(c), c["dim"], c.dtype))


@handles("layer_norm native_layer_norm")
def _layer_norm(c: Call) -> Value:
    return maths.norm("layer_norm", c.x, len(c["normalized_shape"]), c["weight"], c["bias"], c.number("eps"))


@handles("rms_norm _fused_rms_norm")
def _rms_norm(c: Call) -> Value:
    eps = c.number("eps", 2 * min(c.x.dtype.roundoff, DType.F32.roundoff))
    return maths.norm("rms_norm", c.x, len(c["normalized_shape"]), c["weight"], None, eps)


def _factor(c: Call, key: int | str) -> Value:
    """Under autocast, a product's operands have another type than its result."""
    return maths.cast(c[key], c.dtype) if c.dtype.is_float and c["out_dtype"] is None else c[key]


define("matmul mm bmm mv dot", lambda c: maths.matmul(_factor(c, 0), _factor(c, 1)))
define("linear", lambda c: maths.linear(_factor(c, 0), _factor(c, 1), c["bias"]))
define("outer ger", lambda c: views.unsqueeze(c.x, 1) * c[1])


@handles("addmm addmv baddbmm")
def _product_and_term(c: Call) -> Value:
    alpha, beta = (c.number(name) if c.dtype.is_float else int(c.number(name)) for name in ("alpha", "beta"))
    product = maths.matmul(_factor(c, 1), _factor(c, 2)) * alpha
    return elementwise("add", product, c.x * beta, dtype=c.dtype) if beta else product


@handles("scaled_dot_product_attention")
def _attention(c: Call) -> Value:
    if c["dropout_p"]:
        raise Unsupported("it is random in training; call the module's eval() before exporting it")
    mask = c["attn_mask"] if c["attn_bias"] is None else c["attn_bias"]
    scale = None if c["scale"] is None else c.number("scale")
    return maths.attention(c[0], c[1], c[2], mask, scale, bool(c["is_causal"]))


@handles(
    "_scaled_dot_product_flash_attention _scaled_dot_product_flash_attention_for_cpu "
    "_scaled_dot_product_efficient_attention _scaled_dot_product_cudnn_attention"
)
def _fused_attention(c: Call) -> Result:
    if c["is_causal"] and c[0].shape[-2] != c[1].shape[-2]:
        raise Unsupported("its causal mask differs between devices where queries and keys differ in number")
    return _attention(c)


@handles("einsum")
def _einsum(c: Call) -> Value:
    return einsum(c["equation"], [maths.cast(each, c.dtype) for each in c["tensors"]])
