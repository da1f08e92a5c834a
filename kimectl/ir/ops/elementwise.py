"""Ops on each element alone. Any kernel can do them on its way, by kernels/common/math.cuh."""

import math
from collections.abc import Callable, Mapping
from dataclasses import KW_ONLY, dataclass, field
from functools import cache
from itertools import zip_longest

import numpy as np

from kimectl.base.dtypes import Array, DType
from kimectl.base.errors import InputError
from kimectl.base.sizes import Shape, Size, format_shape, format_size
from kimectl.ir.node import NUMBER, Node, Op, number

# The gamma and the beta of a norm that has none.
NO_SCALE, NO_SHIFT = number(1.0, DType.F32), number(0.0, DType.F32)


def broadcast(left: Node, right: Node) -> Shape:
    advice = ""
    if left.shape == right.shape[:-1] or right.shape == left.shape[:-1]:
        advice = "; a value for each row needs a last axis of 1, in its shape or by keepdims=True"
    return broadcast_shapes(left.shape, right.shape, f"{left.description} and {right.description}", advice)


def broadcast_shapes(left: Shape, right: Shape, subject: str, advice: str = "") -> Shape:
    """NumPy's rule. A bucketed dim takes any size at run time, so it matches only itself or 1."""
    extents: list[Size] = []
    for one, other in zip_longest(reversed(left), reversed(right), fillvalue=1):
        if one != other and 1 not in (one, other):
            raise InputError(
                f"{subject} do not broadcast: {format_size(one)} is not {format_size(other)}{advice}"
            )
        extents.append(other if one == 1 else one)
    return tuple(reversed(extents))


def normalized(x: Node, *rest: Node) -> Shape:
    """The rule of the norms, whose other arguments are vectors along the last axis and then `eps`."""
    *vectors, eps = rest
    if not x.shape or not isinstance(x.shape[-1], int):
        raise InputError(f"{x.description} needs a last axis of fixed size")
    for vector in vectors:
        if vector.shape != x.shape[-1:] and vector is not NO_SCALE and vector is not NO_SHIFT:
            raise InputError(
                f"{vector.description} must be [{x.shape[-1]}], the last axis of {x.description}"
            )
    if not 0 <= eps.value < math.inf:
        raise InputError(f"eps is {eps.value:g}, but it cannot be negative or infinite")
    return x.shape


def _same(x: Node, *_options: Node) -> Shape:
    return x.shape


def _clamped(x: Node, low: Node, high: Node) -> Shape:
    if low.value > high.value:
        raise InputError(f"min {low.value:g} is above max {high.value:g}")
    return x.shape


@dataclass(frozen=True, eq=False, repr=False)
class Function(Op):
    """`shape` takes a node's arguments and `formula` their values in float64: operands, then options."""

    formula: Callable[..., Array] = np.asarray
    shape: Callable[..., Shape] = _same
    _: KW_ONLY
    options: Mapping[str, float] = field(default_factory=dict)  # numbers, with their defaults

    def reference(self, node: Node, *arguments: Array) -> Array:
        return np.asarray(self.formula(*(np.asarray(each, np.float64) for each in arguments)))


@dataclass(frozen=True, eq=False, repr=False, kw_only=True)
class Elementwise(Function):
    cheap: bool = False  # one or two instructions
    steps: bool = False  # it jumps at round values, so the least error before it may show
    # For sample inputs: the operand that must be positive, and others' usual mean and deviation.
    positive: int | None = None
    usual: Mapping[int, tuple[float, float]] = field(default_factory=dict)


@dataclass(frozen=True, eq=False, repr=False)
class _Cast(Elementwise):
    """Its target is its node's dtype, and the evaluator does the rounding."""

    def keeps_integers(self, node: Node) -> bool:
        return not node.dtype.is_float


@dataclass(frozen=True, eq=False, repr=False, kw_only=True)
class Truth(Elementwise):
    """It gives a bool."""

    cheap: bool = True
    counts: bool = True


@dataclass(frozen=True, eq=False, repr=False)
class _Power(Elementwise):
    def keeps_integers(self, node: Node) -> bool:
        return node.args[1].op is not NUMBER or node.args[1].value >= 0


def _softened(x: Node, beta: Node, _threshold: Node) -> Shape:
    if not beta.value or math.isinf(beta.value):
        raise InputError(f"beta is {beta.value:g}, but it cannot be 0 or infinite")
    return x.shape


def _chosen(condition: Node, a: Node, b: Node) -> Shape:
    subject = f"{condition.description} and the values to choose from, {format_shape(broadcast(a, b))},"
    return broadcast_shapes(condition.shape, broadcast(a, b), subject)


def _sigmoid(x: Array) -> Array:
    return np.asarray(1 / (1 + np.exp(-x)))


@cache
def _special(name: str) -> Callable[[Array], Array]:
    # SciPy takes longer to import than a cached compile takes to run, and a small install lacks it.
    try:
        from scipy import special
    except ModuleNotFoundError:
        return np.vectorize(getattr(math, name), otypes=[np.float64])
    quick: Callable[[Array], Array] = getattr(special, name)
    return quick


def _gelu(x: Array) -> Array:
    # erfc(-z) is 1 + erf(z) without the cancellation in the negative tail.
    return np.asarray(0.5 * x * _special("erfc")(-x / math.sqrt(2)))


def _gelu_tanh(x: Array) -> Array:
    # sigmoid(2z) is (1 + tanh(z)) / 2, likewise.
    return np.asarray(x * _sigmoid(2 * math.sqrt(2 / math.pi) * (x + 0.044715 * x * x * x)))


def _softplus(x: Array, beta: Array, threshold: Array) -> Array:
    return np.where(x * beta > threshold, x, np.logaddexp(x * beta, 0) / beta)


_X, _AB = ("x",), ("a", "b")
ADD = Elementwise("add", _AB, np.add, broadcast, cheap=True, integral=True)
SUB = Elementwise("sub", _AB, np.subtract, broadcast, cheap=True, integral=True)
MUL = Elementwise("mul", _AB, np.multiply, broadcast, cheap=True, integral=True)
DIV = Elementwise("div", _AB, np.divide, broadcast, positive=1)
MUL_NO_NAN = Elementwise(
    "mul_no_nan", _AB, lambda a, b: np.where(a == 0, 0.0, a * b), broadcast, cheap=True, integral=True
)
NEG = Elementwise("neg", _X, np.negative, cheap=True, integral=True)
ABS = Elementwise("abs", _X, np.abs, cheap=True, integral=True, never_negative=True)
RELU = Elementwise("relu", _X, lambda x: np.maximum(x, 0.0), cheap=True, integral=True)
LEAKY_RELU = Elementwise(
    "leaky_relu", _X, lambda x, slope: np.where(x > 0, x, x * slope), options={"negative_slope": 0.01}
)
GELU = Elementwise("gelu", _X, _gelu)
GELU_TANH = Elementwise("gelu_tanh", _X, _gelu_tanh)
SILU = Elementwise("silu", _X, lambda x: x * _sigmoid(x))
SIGMOID = Elementwise("sigmoid", _X, _sigmoid, never_negative=True)
TANH = Elementwise("tanh", _X, np.tanh)
EXP = Elementwise("exp", _X, np.exp, never_negative=True)
SQRT = Elementwise("sqrt", _X, np.sqrt, positive=0)
LOG = Elementwise("log", _X, np.log, positive=0)
RSQRT = Elementwise("rsqrt", _X, lambda x: 1 / np.sqrt(x), positive=0)
POW = _Power("pow", _AB, np.power, broadcast, integral=True, positive=0)
WHOLE_POWER = _Power("whole_power", _X, np.power, options={"exponent": 2.0}, internal=True)
MAXIMUM = Elementwise("maximum", _AB, np.maximum, broadcast, cheap=True, integral=True)
MINIMUM = Elementwise("minimum", _AB, np.minimum, broadcast, cheap=True, integral=True)
FLOOR_DIVIDE, REMAINDER, TRUNC_DIVIDE, FMOD = (
    Elementwise(name, _AB, formula, broadcast, integral=True, steps=True, positive=1)
    for name, formula in (
        ("floor_divide", np.floor_divide),
        ("remainder", np.remainder),
        ("trunc_divide", lambda a, b: np.trunc(a / b)),
        ("fmod", np.fmod),
    )
)
for _name in ("floor", "ceil", "round", "trunc"):
    Elementwise(_name, _X, getattr(np, _name), cheap=True, integral=True, steps=True)
for _name in ("sin", "cos", "tan", "sinh", "cosh", "expm1"):
    Elementwise(_name, _X, getattr(np, _name))
for _name in ("asin", "acos", "atanh"):
    Elementwise(_name, _X, getattr(np, f"arc{_name[1:]}"), usual={0: (0, 0.125)})
Elementwise("atan", _X, np.arctan)
Elementwise("asinh", _X, np.arcsinh)
Elementwise("acosh", _X, np.arccosh, usual={0: (5, 0.5)})
Elementwise("log1p", _X, np.log1p, positive=0)
Elementwise("erf", _X, lambda x: _special("erf")(x))
Elementwise("sign", _X, np.sign, cheap=True, integral=True)
Elementwise("hardswish", _X, lambda x: x * np.clip(x + 3, 0, 6) / 6)
Elementwise(
    "hardsigmoid",
    _X,
    lambda x, alpha, beta: np.clip(alpha * x + beta, 0, 1),
    options={"alpha": 1 / 6, "beta": 0.5},
    cheap=True,
    never_negative=True,
)
Elementwise("softplus", _X, _softplus, _softened, options={"beta": 1.0, "threshold": 20.0})
Elementwise("elu", _X, lambda x, alpha: np.where(x > 0, x, alpha * np.expm1(x)), options={"alpha": 1.0})
Elementwise("mish", _X, lambda x: x * np.tanh(np.logaddexp(x, 0)))
Truth("isnan", _X, np.isnan)
Truth("isinf", _X, np.isinf)
LESS = Truth("less", _AB, np.less, broadcast, internal=True)
LESS_EQUAL = Truth("less_equal", _AB, np.less_equal, broadcast, internal=True)
EQUAL = Truth("equal", _AB, np.equal, broadcast, internal=True)
NOT_EQUAL = Truth("not_equal", _AB, np.not_equal, broadcast, internal=True)
BOTH = Truth("both", _AB, np.logical_and, broadcast, internal=True)
EITHER = Truth("either", _AB, np.logical_or, broadcast, internal=True)
WHERE = Elementwise("where", ("condition", *_AB), np.where, _chosen, cheap=True, integral=True)
CAST = _Cast("cast", _X, cheap=True)
CLAMP = Elementwise(
    "clamp", _X, np.clip, _clamped, options={"min": -math.inf, "max": math.inf}, integral=True
)
BATCH_NORM = Elementwise(
    "batch_norm",
    ("x", "mean", "var", "gamma", "beta"),
    lambda x, mean, var, gamma, beta, eps: (x - mean) / np.sqrt(var + eps) * gamma + beta,
    normalized,
    options={"eps": 1e-5},
    positive=2,
    usual={1: (0, 0.25), 3: (0.8, 0.1), 4: (0, 0.25)},  # with gamma below 1, residual blocks stay level
)


def cast(node: Node, dtype: DType) -> Node:
    return Node(CAST, (node,), node.shape, dtype)


def commutes_with_transpose(node: Node) -> bool:
    """Whether transposing its arguments transposes it. A batch norm's vectors lie along one axis."""
    return isinstance(node.op, Elementwise) and node.op is not BATCH_NORM and len(node.shape) > 1


def is_cheap(node: Node) -> bool:
    return not isinstance(node.op, Elementwise) or node.op.cheap


def multiplicands(node: Node) -> list[Node]:
    """What a chain of multiplications multiplies, or else this node alone."""
    return [each for side in node.args for each in multiplicands(side)] if node.op is MUL else [node]
