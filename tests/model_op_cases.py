"""The ops of imported models, as groups of lines. A group is one spec, with each line as an output.

Each line comes with the same in PyTorch, as Python over the group's tensors, `torch` and `F`.
"""

import re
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


SPECIAL = Group(
    {"x": [8, 40], "t": [40, 8]},
    {
        **{
            f"{name}({operand}, {axis})": f"{operand}.{name}({axis})"
            for name in ("logsumexp", "log_softmax", "amin", "argmin", "prod")
            for operand, axis in (("x", 1), ("t", 0))
        },
        "softmax(t, 0)": "t.softmax(0)",
        "avg_pool1d(t[None], 3, 2, 1)": "F.avg_pool1d(t.T, 3, 2, 1).T[None]",
        "max_pool1d(t[None], 3, 1, 1, 2)": "F.max_pool1d(t.T, 3, 1, 1, 2).T[None]",
    },
)


def special_values():
    """Rows that are masked in part or whole, or hold an infinity, NaN or ties. t is their transpose."""
    x = np.random.default_rng(0).uniform(0.5, 1.5, (8, 40)).astype(np.float32)
    x[0], x[1, :33], x[2, 17], x[3, [9, 30]], x[4], x[5, 1:] = -np.inf, -np.inf, np.inf, np.nan, -1e30, 1
    return {"x": x, "t": x.T.copy()}


def on_images(lines):
    """PyTorch's side is written for an x whose channels are first."""
    return {
        line: f"(lambda x: {written})({re.search(r'[(](x[0-9]?)', line)[1]}.movedim(-1, 1)).movedim(1, -1)"
        for line, written in lines.items()
    }


IMAGES = {"x1": ["m", 23, 3], "x": ["m", 9, 11, 24], "x3": ["m", 5, 6, 7, 8]}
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
    "rows": Group(
        {"x": ["m", 5, "n"], "long": [3, 40001], "factors": ["m", 7, 24], "flags": typed("bool", "m", 3)},
        {
            "log_softmax(x * 8 + 1000) * 2": "(x * 8 + 1000).log_softmax(-1) * 2",
            "log_softmax(long)": "long.log_softmax(-1)",
            "logsumexp(long * 30)": "(long * 30).logsumexp(-1)",
            "x - logsumexp(x, keepdims=True)": "x - x.logsumexp(-1, True)",
            "prod(factors)": "factors.prod(-1)",
            "prod(factors, axis=[0, 1])": "factors.prod(0).prod(0)",
            "amin(x) + 1": "x.amin(-1) + 1",
            "argmin(x)": "x.argmin(-1)",
            "all(flags)": "flags.all(-1)",
            "sum(x, axis=[1, 2], keepdims=True)": "x.sum((1, 2), True)",
            "cumsum(flags) * flags + 1": "flags.cumsum(-1) * flags + 1",
            "cumsum(abs(long))": "long.abs().cumsum(-1)",
        },
        dims={"m": [6], "n": [77]},
        smaller=({"m": 1, "n": 16},),
    ),
    "axes": Group(
        {
            "x": ["m", "n", 3, 20],
            "tall": [3000, 16],
            "image": [2, 37, 41, 24],
            "mask": typed("bool", "m", "n"),
        },
        {
            "sum(x * mask[..., None, None], 1) / 4": "(x * mask[..., None, None]).sum(1) / 4",
            "mean(x, axis=[0, 1], keepdims=True)": "x.mean((0, 1), True)",
            "mean(x, axis=[0, 2])": "x.mean((0, 2))",
            "amax(tanh(x), axis=[-1, 1])": "x.tanh().amax((1, 3))",
            "amin(tall, 0)": "tall.amin(0)",
            "logsumexp(x * 30, axis=[1, 2, 3])": "(x * 30).logsumexp((1, 2, 3))",
            "logsumexp(tall, dim=0, keepdim=True)": "tall.logsumexp(0, True)",
            "argmax(x, 1)": "x.argmax(1)",
            "any(x > 2, axis=1)": "(x > 2).any(1)",
            "softmax(x * 4, axis=1) * x": "(x * 4).softmax(1) * x",
            "log_softmax(tall, axis=0)": "tall.log_softmax(0)",
            "cumsum(x, axis=1)": "x.cumsum(1)",
            "sum(silu(image), axis=[1, 2]) / 1517": "F.silu(image).mean((1, 2))",
            "adaptive_avg_pool2d(image, 1)": "image.mean((1, 2), True)",
        },
        dims={"m": [4], "n": [70]},
        dtypes=("bf16",),
        smaller=({"m": 3, "n": 1},),
    ),
    "moves": Group(
        {"x": ["m", 7, 24], "ids": typed("i64", 2, 3), "each": typed("i32", "m", 5, 11), "y": ["m", 7, 11]},
        {
            "index_select(x, ids, 1) + 1": "x[:, ids] + 1",
            "index_select(x, ids[0], axis=-1)": "x[..., ids[0]]",
            "index_select(table, ids)": "table[ids]",
            "gather(x, each, 1) * 2": "x.gather(1, each.long()) * 2",
            "softmax(gather(y, each, axis=2))": "y.gather(2, each.long()).softmax(-1)",
            "arange(3, 40, 5) * arange(m, 0, -1)[:, None]": (
                "torch.arange(3, 40, 5) * torch.arange(len(x), 0, -1)[:, None]"
            ),
            "expand(x[:, :1], [2, -1, 5, 24])": "x[:, :1].expand(2, -1, 5, 24)",
            "sum(expand(table[:, :1], [m, 9, 6]) + expand(0.5, [6]))": (
                "(table[:, :1].expand(len(x), 9, 6) + 0.5).sum(-1)"
            ),
            "linear(expand(table[0], [m, 24]), table)": "F.linear(table[0].expand(len(x), 24), table)",
            "flip(x, [0, 1]) - flip(x, -1)": "x.flip(0, 1) - x.flip(-1)",
            "pad(x, [[1, 0], [2, -3], [0, 0]], value=-1.5)": "F.pad(x, (0, 0, 2, -3, 1, 0), value=-1.5)",
            "pad(each, [[0, 0], [0, 1], [3, 2]], value=7)": "F.pad(each, (3, 2, 0, 1), value=7)",
            "pad(x, [[0, 0], [6, 2], [1, 3]], 'reflect')": "F.pad(x, (1, 3, 6, 2), 'reflect')",
            "pad(y, [[0, 0], [9, 2], [0, 0]], mode='edge')": "F.pad(y, (0, 0, 9, 2), 'replicate')",
            "pad(y, [[0, 0], [7, 2], [1, 4]], mode='wrap')": "F.pad(y, (1, 4, 7, 2), 'circular')",
        },
        {"table": [9, 24]},
        {"m": [5]},
        ("f16",),
        ({"m": 1},),
    ),
    "position bias": Group(
        {"scores": ["m", 4, 12, 12]},
        {
            "scores + permute(embedding(minimum(cast(floor(3 * log(abs(arange(12) - arange(12)[:, None])"
            " + 1.5)), i64), 5), table), [2, 0, 1])": (
                "scores + table[(3 * (abs(torch.arange(12) - torch.arange(12)[:, None]) + 1.5).log()).long()"
                ".clamp(max=5)].permute(2, 0, 1)"
            ),
        },
        {"table": [6, 4]},
        {"m": [3]},
    ),
    "pools": Group(
        IMAGES,
        on_images(
            {
                "max_pool1d(x1, 4, 3, 2, ceil_mode=True)": "F.max_pool1d(x, 4, 3, 2, ceil_mode=True)",
                "max_pool2d(x, 2, ceil_mode=True)": "F.max_pool2d(x, 2, ceil_mode=True)",
                "max_pool2d(x, 3, 2, 1, dilation=[2, 3])": "F.max_pool2d(x, 3, 2, 1, (2, 3))",
                "max_pool3d(x3, 3, 2, 1, 1, True)": "F.max_pool3d(x, 3, 2, 1, 1, True)",
                "avg_pool1d(x1, 20, 7, 3, True)": "F.avg_pool1d(x, 20, 7, 3, True)",
                "relu(avg_pool2d(x, 2))": "F.avg_pool2d(x, 2).relu()",
                "avg_pool2d(x, [4, 3], 3, 1, True, False)": "F.avg_pool2d(x, (4, 3), 3, 1, True, False)",
                "avg_pool3d(x3, 3, 2, 1, ceil_mode=True)": "F.avg_pool3d(x, 3, 2, 1, True)",
                "adaptive_avg_pool1d(x1, 30)": "F.adaptive_avg_pool1d(x, 30)",
                "adaptive_avg_pool2d(x, [4, 7])": "F.adaptive_avg_pool2d(x, (4, 7))",
                "adaptive_avg_pool2d(x, 1)": "F.adaptive_avg_pool2d(x, 1)",
                "adaptive_avg_pool3d(x3, 2)": "F.adaptive_avg_pool3d(x, 2)",
            }
        ),
        dims={"m": [3]},
        dtypes=("f16",),
        smaller=({"m": 1},),
        keys={"device_sizes": True},
    ),
    "resizing": Group(
        IMAGES,
        on_images(
            {
                "interpolate(x, [18, 22]) + 1": "F.interpolate(x, (18, 22)) + 1",
                "interpolate(x1, 9, 'nearest_exact')": "F.interpolate(x, 9, mode='nearest-exact')",
                "interpolate(x3, [8, 10, 11], scale=1.7)": "F.interpolate(x, scale_factor=1.7)",
                "interpolate(x1, 57, 'linear', scale=2.5)": "F.interpolate(x, None, 2.5, 'linear')",
                "tanh(interpolate(x, [20, 4], 'linear'))": (
                    "F.interpolate(x, (20, 4), mode='bilinear').tanh()"
                ),
                "interpolate(x3, [1, 9, 4], 'linear', True)": (
                    "F.interpolate(x, (1, 9, 4), None, 'trilinear', True)"
                ),
                "interpolate(x, [13, 30], 'cubic')": "F.interpolate(x, (13, 30), mode='bicubic')",
                "interpolate(x1, 40, 'cubic', True)": (
                    "F.interpolate(x[..., None], (40, 1), None, 'bicubic', True)[..., 0]"
                ),
            }
        ),
        dims={"m": [3]},
        smaller=({"m": 1},),
    ),
    "transposed": Group(
        IMAGES,
        on_images(
            {
                "conv_transpose2d(x, w, b, 2, 1, 1)": "F.conv_transpose2d(x, w, b, 2, 1, 1)",
                "conv_transpose1d(x1, u, None, 2, 0, 2, 3, 3)": (
                    "F.conv_transpose1d(x, u, None, 2, 0, 2, 3, 3)"
                ),
                "conv_transpose3d(x3, v, stride=2)": "F.conv_transpose3d(x, v, stride=2)",
            }
        ),
        {"w": [24, 16, 3, 3], "b": [16], "u": [3, 2, 4], "v": [8, 8, 2, 2, 2]},
        {"m": [3]},
        ("bf16",),
    ),
    "norms": Group(
        IMAGES | {"x4": ["m", 33, 20, 320], "x0": ["m", 24]},
        on_images(
            {
                "silu(group_norm(x4, 32, gain, gain))": "F.silu(F.group_norm(x, 32, gain, gain))",
                "group_norm(x4 + 100, 1)": "F.group_norm(x + 100, 1)",
                "group_norm(x0, 2, beta=g, eps=0.5)": "F.group_norm(x, 2, eps=0.5) + g",
                "instance_norm(x, g)": "F.instance_norm(x, weight=g)",
                "instance_norm(x1)": "F.instance_norm(x)",
            }
        )
        | {"layer_norm(x) + rms_norm(x, None)": "F.layer_norm(x, [24]) + F.rms_norm(x, [24], eps=1e-6)"},
        {"gain": [320], "g": [24]},
        {"m": [3]},
        ("f32", "f16"),
        ({"m": 2},),
        {"device_sizes": True},
    ),
}
