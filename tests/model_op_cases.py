"""The ops of imported models, as groups of lines. A group is one spec, with each line as an output.

Each line comes with the same in PyTorch, as Python over the group's tensors, `torch` and `F`.
"""

from dataclasses import dataclass, field

import numpy as np

from kimectl.spec.load import spec_from_dict
from kimectl.verify.samples import distributions, random_array
from tests.documents import typed


@dataclass(frozen=True)
class Group:
    inputs: dict
    lines: dict
    weights: dict = field(default_factory=dict)
    dims: dict = field(default_factory=dict)
    dtypes: tuple = ("f32",)  # in which the GPU runs it
    smaller: tuple = ()  # the sizes of calls other than the largest
    keys: dict = field(default_factory=dict)

    def document(self, dtype):
        ops = {f"y{index}": line for index, line in enumerate(self.lines)}
        head = {"dtype": dtype, "dims": self.dims, "inputs": self.inputs, "weights": self.weights}
        return head | {"ops": ops, "outputs": list(ops), **self.keys}

    def spec(self, dtype):
        return spec_from_dict(self.document(dtype))

    @property
    def sizes(self):
        return [{name: sizes[-1] for name, sizes in self.dims.items()}, *self.smaller]


def sample(spec, dims):
    spread = distributions(spec)
    return {each.name: random_array(each, spread[each.name], dims) for each in (*spec.inputs, *spec.weights)}


_TORCH = (
    *("rsqrt", "erf", "sin", "cos", "tan", "asin", "acos", "atan", "sinh", "cosh", "asinh", "acosh", "atanh"),
    *("log1p", "expm1", "floor", "ceil", "round", "trunc", "isnan", "isinf"),
)
# Of any x and y: `extremes` gives them each pair of awkward values.
FUNCTIONS = {
    **{f"{name}(x)": f"torch.{name}(x)" for name in _TORCH},
    **{f"{name}(x)": f"F.{name}(x)" for name in ("hardswish", "hardsigmoid", "softplus", "elu", "mish")},
    **{f"{name}(x, y)": f"torch.{name}(x, y)" for name in ("pow", "maximum", "minimum", "fmod")},
    **{f"x ** {power}": f"x ** {power}" for power in (0, 1, 2, 3, 7, -1, -2, 0.5, -0.5, 1.5, 11)},
    "2 ** x": "2 ** x",
    "sign(x)": "torch.where(x.isnan(), x, x.sign())",
    "x // y": "x // y",
    "x % y": "x % y",
    "trunc_divide(x, y)": "torch.div(x, y, rounding_mode='trunc')",
    "floor(x / y)": "(x / y).floor()",
    "hardsigmoid(x, 0.25, beta=0.375)": "(0.25 * x + 0.375).clamp(0, 1)",
    "softplus(x, -2, threshold=3)": "F.softplus(x, -2, 3)",
    "elu(x, alpha=0.5)": "F.elu(x, 0.5)",
    "(x > 0) ^ (y > 0)": "(x > 0) ^ (y > 0)",
}
EXTREMES = Group({"x": ["m"], "y": ["m"]}, FUNCTIONS, dims={"m": [4096]})


def extremes():
    """Both in f32. The first pairs are tame enough for every quotient to be exact."""
    tame = np.array([0, 0.5, 1, 1.5, 2, 2.5, 3, 7, 41, 82], np.float32)
    wild = np.array([1e-30, 1e-4, 0.999, 19, 21, 50, 100, 355, 65535, 65537, 1e9, 3e20, 3e38, np.inf, np.nan])
    tame, wild = np.concatenate([tame, -tame]), np.concatenate([wild, -wild]).astype(np.float32)
    x, y = (each.ravel() for each in np.meshgrid(tame, tame))
    beside = np.float32([2, -0.5, np.inf, np.nan])
    return {"x": np.concatenate([x, wild.repeat(4)]), "y": np.concatenate([y, np.tile(beside, len(wild))])}


GROUPS = {
    "integers": Group(
        {"i": typed("i32", "m", 19), "j": typed("i64", 19), "small": typed("i8", "m", 19)},
        {
            "(i * 1000003) // (2 * j + 1)": "(i * 1000003) // (2 * j + 1)",
            "(i * 1000003) % (2 * j + 1)": "(i * 1000003) % (2 * j + 1)",
            "trunc_divide(i, 3) + fmod(i, -5)": "torch.div(i, 3, rounding_mode='trunc') + torch.fmod(i, -5)",
            "maximum(i, j) * minimum(2, small) + sign(i)": "i.maximum(j) * small.clamp(max=2) + i.sign()",
            "i ** 5 + 3 ** minimum(abs(j), 30) % 7": "i ** 5 + 3 ** j.abs().clamp(max=30) % 7",
        },
        dims={"m": [9]},
        dtypes=("bf16",),
    ),
    "epilogues": Group(
        {"x": ["m", 64]},
        {
            "sin(linear(x, u) * 3) ** 2": "torch.sin(F.linear(x, u) * 3) ** 2",
            "hardswish(linear(tanh(x), u)) + erf(b)": "F.hardswish(F.linear(x.tanh(), u)) + b.erf()",
            "mish(linear(-x, u)) * softplus(b)": "F.mish(F.linear(-x, u)) * F.softplus(b)",
        },
        {"u": [136, 64], "b": [136]},
        {"m": [300]},
        ("f16",),
    ),
}
