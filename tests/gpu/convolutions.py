"""Specs of convolutions, for the tests that run them."""

import random

NETWORK = {
    "dtype": "f16",
    "dims": {"n": [2, 5]},
    "inputs": {"x": {"shape": ["n", 3, 37, 30], "layout": "nchw"}},
    "weights": {"stem": [40, 3, 7, 7], "w": [40, 40, 3, 3], "v": [24, 40, 1, 1]}
    | {name: [40] for name in ("mu", "var", "gamma", "beta")},
    "ops": {
        "a": "relu(batch_norm(conv2d(x, stem, stride=2, padding=3), mu, var, gamma, beta))",
        "p": "max_pool2d(a, 3, stride=2, padding=1)",
        "b": "relu(conv2d(p, w, padding=1) + beta + p)",
        "c": "conv2d(b, v)",
        "y": "cast(mean(c, axis=[1, 2]), f32)",
    },
    "outputs": ["c", "y"],
}


def convolution(
    size, channels, filters, taps, stride=1, padding=0, dilation=1, groups=1, *,
    dtype="f16", batch=5, held="weights", planar=False, outputs=("y", "dx", "dw"),
):  # fmt: skip
    """All three directions of one convolution, each with an epilogue. `held` says where the filter is."""
    axes = len(size)
    taps, stride, padding, dilation = (
        [each] * axes if isinstance(each, int) else list(each) for each in (taps, stride, padding, dilation)
    )
    out = [(size[i] + 2 * padding[i] - (taps[i] - 1) * dilation[i] - 1) // stride[i] + 1 for i in range(axes)]
    options = f"stride={stride}, padding={padding}, dilation={dilation}, groups={groups}"
    image = {"shape": ["n", channels, *size], "layout": "nchw"} if planar else ["n", *size, channels]
    ops = {
        "y": f"relu(conv{axes}d(x, w, {options}) + b) + dy",
        "dx": f"conv{axes}d_dgrad(dy, w, {options}, size={list(size)}) + x / 8",
        "dw": f"conv{axes}d_wgrad(x, dy, {options}, size={taps}) - old",
    }
    shape = [filters, channels // groups, *taps]
    document = {
        "dtype": dtype,
        "dims": {"n": [batch]},
        "inputs": {"x": image, "dy": ["n", *out, filters], "old": shape},
        "weights": {"b": [filters]},
        "ops": {name: ops[name] for name in outputs},
        "outputs": list(outputs),
    }
    document[held]["w"] = shape
    return document


def random_convolution(seed):
    rng = random.Random(seed)
    axes, groups = 1 + seed % 3, 1
    channels, filters = (72, 24, 128, 20, 3, 1, 16)[seed % 7], rng.choice((5, 24, 136))
    if seed % 5 == 4:
        groups = rng.choice([each for each in (2, 4, channels) if channels % each == 0])
        filters = groups * rng.choice((1, 3))
    taps, stride, dilation = ([rng.randint(1, most) for _ in range(axes)] for most in (4, 3, 2))
    padding = [rng.randint(0, 2) for _ in range(axes)]
    spare = (90, 14, 5)[axes - 1]
    size = [
        (count - 1) * step + 1 + rng.randint(0, spare) for count, step in zip(taps, dilation, strict=True)
    ]
    return convolution(
        *(size, channels, filters, taps, stride, padding, dilation, groups),
        dtype=rng.choice(("f16", "bf16")),
        held=rng.choice(("weights", "weights", "inputs")),
        planar=rng.random() < 0.25,
    )


GEOMETRIES = {
    "3x3": convolution((14, 14), 64, 128, 3, padding=1),
    "1x1": convolution((9, 11), 136, 72, 1),
    "1x1 at stride 2": convolution((14, 13), 64, 72, 1, stride=2),
    "3x3 at stride 2": convolution((16, 15), 72, 64, 3, stride=2, padding=1, held="inputs"),
    "stride past the taps": convolution((17, 22), 64, 24, (2, 3), stride=(3, 5), padding=(0, 1)),
    "strided and dilated": convolution((19, 21), 64, 40, 3, stride=(2, 3), padding=(2, 1), dilation=(2, 2)),
    "padding past the taps": convolution((5, 6), 40, 16, 2, stride=(1, 2), padding=(4, 3)),
    "odd channels": convolution((9, 8), 70, 21, 3, padding=1, dtype="bf16"),
    "130 parts": convolution((48, 47), 64, 64, 1, batch=16, outputs=["dw"]),
    "long filter": convolution((300,), 8, 8, 150, stride=2, dtype="bf16"),
    "f32": convolution((9, 8), 20, 24, (3, 2), stride=(2, 1), padding=1, dtype="f32"),
    "f64": convolution((9, 8), 6, 70, 2, groups=2, dtype="f64"),
    "stem": convolution((45, 38), 3, 64, 7, stride=2, padding=3, planar=True),
    "stem of patches": convolution((32, 48), 3, 72, 16, stride=16, planar=True, outputs=["y", "dw"]),
    "stem at stride 1": convolution((13, 17), 3, 16, 3, padding=1, held="inputs"),
    "stem in 1d": convolution((401,), 1, 32, 10, stride=5, dtype="bf16"),
    "stem in 3d": convolution((5, 18, 17), 3, 24, (3, 7, 7), (1, 2, 2), (1, 3, 3), planar=True),
    "dilated stem": convolution((17, 19), 4, 16, 3, stride=(1, 2), padding=2, dilation=(2, 1)),
    "stride past TMA": convolution((11, 40), 48, 8, 2, stride=9),
    "dilation past TMA": convolution((4, 310), 16, 8, 2, dilation=(1, 300)),
    "padding past TMA": convolution((11, 20), 16, 8, 2, stride=8, padding=(130, 0)),
    "taps past TMA": convolution((20, 3, 4), 8, 8, (19, 1, 2)),
    "depthwise": convolution((13, 14), 144, 144, 3, padding=1, groups=144),
    "depthwise at stride 2": convolution((15, 18), 40, 40, 5, 2, 2, groups=40, held="inputs", dtype="bf16"),
    "depthwise 7x7": convolution((15, 16), 96, 96, 7, padding=3, groups=96, outputs=["y"]),
    "depthwise and odd": convolution((9, 17), 67, 67, (2, 3), (3, 1), (0, 4), (1, 2), 67, outputs=["y"]),
    "depthwise alone in f32": convolution((9, 8), 6, 6, 3, 2, 1, groups=6, dtype="f32", outputs=["y"]),
    "depthwise in 1d": convolution((70,), 20, 20, 31, padding=15, groups=20),
    "depthwise in f32": convolution((11, 17), 12, 24, 3, (1, 3), (2, 4), 2, groups=12, dtype="f32"),
    "groups of 4": convolution((9, 10), 128, 128, 3, padding=1, groups=32),
    "groups of 16 to 6": convolution((9, 10), 48, 18, 3, stride=2, groups=3),
    "groups of 40": convolution((9, 10), 80, 144, 3, stride=2, groups=2),
}


def in_groups(size, groups, channels, filters, taps, *options, **keys):
    """With so many channels and filters in each group. By default it has the two directions that read w."""
    keys = {"outputs": ("y", "dx")} | keys
    return convolution(size, groups * channels, groups * filters, taps, *options, groups=groups, **keys)


WIDE_GROUPS = {
    "pairs of 32": in_groups((9, 10), 6, 32, 32, 3, 1, 1),
    "one pair of 32 to 24": in_groups((9, 10), 2, 32, 24, 3, 2, 1, dtype="bf16"),
    "three of 32": in_groups((9, 10), 3, 32, 32, 3, 1, 2, 2),
    "24 to 40": in_groups((13, 11), 5, 24, 40, (3, 2), (2, 3), (1, 0), held="inputs"),
    "56, planar": in_groups((7, 9), 3, 56, 56, 3, 1, 1, planar=True, dtype="bf16"),
    "64 to 128": in_groups((7, 9), 3, 64, 128, 3, 2, 1),
    "168 to 120, 1x1": in_groups((7, 9), 3, 168, 120, 1),
    "48 in 1d, 128 taps": in_groups((70,), 3, 48, 48, 128, 1, 64, batch=2),
    "48 to 64 in 3d": in_groups((3, 5, 4), 2, 48, 64, 2, 1, (1, 0, 1)),
    "48, dilated past one more axis": in_groups((5, 45), 2, 48, 48, 2, 1, (0, 17), (1, 33)),
    "24 in 3d": in_groups((3, 5, 4), 3, 24, 24, 2, outputs=["y"]),
    "40 to 8": in_groups((7, 9), 3, 40, 8, 3),
}


def line(expression, dtype="f16", **inputs):
    return {"dtype": dtype, "dims": {"n": [5]}, "inputs": inputs, "ops": {"y": expression}}


def _planar(*shape, dtype="f16"):
    return {"shape": ["n", *shape], "layout": "nchw", "dtype": dtype}


SIDE_LINES = {
    "pool": line("max_pool2d(x, 3, stride=2, padding=1)", x=["n", 23, 18, 64]),
    "pool of odd channels": line("max_pool2d(x, [2, 5], padding=[1, 2]) * 2", "bf16", x=["n", 9, 14, 21]),
    "wide pool in f32": line("max_pool2d(x, 7, stride=3, padding=3)", "f32", x=["n", 9, 14, 8]),
    "global mean": line("mean(x, axis=[1, 2]) + b", x=["n", 7, 7, 2048], b=[2048]),
    "long mean": line("mean(x, axis=[1, 2])", "bf16", x=["n", 57, 41, 20]),
    "mean of many pixels": line("mean(x, axis=[1, 2], keepdims=True) + b", x=["n", 71, 67, 24], b=[24]),
    "mean of many pixels in f32": line("mean(x, axis=[1, 2])", "f32", x=["n", 27, 23, 12]),
    "mean across rows": line("mean(x, axis=1) * r", "f32", x=["n", 9, 4, 3], r=["n", 4, 3]),
    "mean of last axes": line("mean(x, axis=[1, 2])", x=["n", 33, 31]),
    "mean into a product": line("linear(mean(x, axis=1), w)", x=["n", 9, 20], w=[8, 20]),
    "nchw": line("x + r", x=_planar(136, 12, 10), r=["n", 12, 10, 136]),
    "nchw of odd sizes": line("relu(x)", x=_planar(21, 7, 7)),
    "nchw of few channels": line("x * 2", x=_planar(3, 30, 34, dtype="f32")),
    "cast stem": line("conv2d(cast(x, f16), w, stride=2)", x=_planar(3, 21, 20, dtype="f32"), w=[8, 3, 3, 3]),
}
