"""Specs whose lines share launches, and random graphs of short lines."""

import random
from dataclasses import dataclass

from tests.documents import typed


@dataclass(frozen=True)
class Fused:
    document: dict
    launches: list  # the lines that each is for
    elsewhere: list | None = None  # off Hopper, where that differs

    def launches_on(self, arch):
        return self.launches if arch == "sm_90a" else self.elsewhere or self.launches


def case(ops, outputs, launches, weights, inputs=None, k=200, elsewhere=None, **keys):
    inputs = inputs or {"x": ["m", k]}
    document = {"dtype": "bf16", "dims": {"m": [150]}, "inputs": inputs, "weights": weights, "ops": ops}
    return Fused(document | {"outputs": outputs.split(), **keys}, launches, elsewhere)


def attention_inputs(lines, widths=(328, 72, 136), k=200, weight=None, more=None, **keys):
    """Q, K and V, each with a matrix `w` and a bias `b` of its own."""
    weights = {
        f"w{name}": (weight or (lambda *shape: list(shape)))(n, k)
        for name, n in zip("qkv", widths, strict=True)
    }
    weights |= {f"b{name}": [n] for name, n in zip("qkv", widths, strict=True)} | (more or {})
    lines = [lines] * 3 if isinstance(lines, str) else lines
    ops = {name: line.format(w=f"w{name}", b=f"b{name}") for name, line in zip("qkv", lines, strict=True)}
    return case(ops, "q k v", ["q, k, v"], weights, k=k, **keys)


_MLP = {"gate": [264, 200], "up": [264, 200]}
_RESIDUAL = {"x": ["m", 200], "r": ["m", 200]}
_BIASED = "linear(x, {w}) + {b}"

# Those of one launch, which the GPU tests run in every kind of configuration.
SIBLINGS = {
    "qkv": attention_inputs(_BIASED),
    "qkv in whole tiles": attention_inputs(_BIASED, (512, 256, 256), k=512),
    "qkv with an epilogue each": attention_inputs(
        ["(linear(x, {w}) + {b}) * s", "linear(x, {w})", "relu(linear(x, {w})) * {b} + r"],
        inputs={"x": ["m", 200], "s": ["m", 1], "r": ["m", 136]},
    ),
    "qkv of odd widths": attention_inputs(_BIASED, (67, 5, 131)),
    "qkv in f32": attention_inputs("cast(linear(x, {w}), f32)"),
    "qkv as [K, N]": attention_inputs("x @ {w} + {b}", weight=lambda n, k: [k, n]),
    "qkv in fp8": attention_inputs(
        "linear(x, {w}) * s + {b}",
        k=256,
        weight=lambda n, k: typed("fp8_e4m3", n, k),
        inputs={"x": typed("fp8_e4m3", "m", 256), "s": typed("f32", "m", 1)},
    ),
    "qkv in int4": attention_inputs(
        _BIASED,
        k=512,
        weight=lambda n, k: typed("bf16", n, k, quantize="int4"),
        elsewhere=["q", "k", "v", "q, k, v"],
    ),
}
FUSED = SIBLINGS | {
    "swiglu, one op a line": case(
        {"g": "linear(x, gate)", "s": "sigmoid(g)", "a": "g * s", "u": "linear(x, up)", "h": "a * u"},
        "h",
        ["h"],
        _MLP,
    ),
    "a layer, one op a line": case(
        {"p": "linear(x, gate)", "q": "p + b", "a": "gelu(q)", "d": "linear(a, down)", "y": "d + x"},
        "y",
        ["a", "y"],
        _MLP | {"b": [264], "down": [200, 264]},
    ),
    "a norm, one op a line": case(
        {"s": "x * x", "t": "mean(s, keepdims=True)", "r": "1 / sqrt(t + 1e-6)", "n": "x * r", "y": "n * g"},
        "y",
        ["y"],
        {"g": [200]},
    ),
    "add and norm": case({"s": "x + r", "n": "rms_norm(s, g)"}, "s n", ["s, n"], {"g": [200]}, _RESIDUAL),
    "add and a long norm": case(
        {"s": "cast(x + r, f32)", "n": "layer_norm(s, g, b) + s"},
        "s n",
        ["s, n"],
        {"g": [16411], "b": [16411]},
        {"x": ["m", 16411], "r": ["m", 16411]},
    ),
    "a decoder's block": case(
        {
            "s": "x + r",
            "n": "rms_norm(s, 1 + g)",
            "a": "linear(n, gate)",
            "b": "linear(n, up)",
            "h": "silu(a) * b",
            "d": "linear(h, down)",
            "y": "s + d",
        },
        "y",
        ["s, n", "h", "y"],
        _MLP | {"g": [200], "down": [200, 264]},
        _RESIDUAL,
    ),
    "attention": case(
        {
            "q": "linear(x, wq) / 8",
            "k": "linear(x, wk)",
            "kt": "k.T",
            "scores": "q @ kt",
            "p": "softmax(scores)",
            "v": "linear(x, wv)",
            "y": "p @ v",
        },
        "y",
        ["q, k, v", "scores", "p", "y"],
        {"wq": [64, 200], "wk": [64, 200], "wv": [72, 200]},
    ),
    "an adapter merged at load": case(
        {"delta": "b @ a", "merged": "w + 0.5 * delta", "y": "linear(x, merged)"},
        "y",
        ["y"],
        {"w": [136, 200], "a": [16, 200], "b": [136, 16]},
    ),
    "convolution, norm and relu": case(
        {"c": "conv2d(x, w, padding=1)", "n": "batch_norm(c, mean, var, gamma, beta)", "y": "relu(n)"},
        "y",
        ["y"],
        {"w": [24, 64, 3, 3], **{name: [24] for name in ("mean", "var", "gamma", "beta")}},
        {"x": ["m", 5, 4, 64]},
    ),
    "1x1 convolutions of one image": case(
        {"a": "relu(conv2d(x, u))", "b": "conv2d(x, v) * conv2d(x, w)", "c": "conv2d(x, w)"},
        "a b c",
        ["a, c", "b"],
        {"u": [24, 64, 1, 1], "v": [72, 64, 1, 1], "w": [72, 64, 1, 1]},
        {"x": ["m", 3, 2, 64]},
    ),
}


def random_graph(seed):
    """A dozen or so lines of one op each, on rows of 64. Any may be read twice, or be an output."""
    source = random.Random(seed)
    pick = source.choice
    rows, vectors, matrices, lines = ["x", "r"], ["g", "b"], ["u", "v", "w", "small"], {}

    def row():
        return pick(rows[-3:]) if source.random() < 0.8 else pick(rows)

    forms = (
        (rows, lambda: f"{pick(('relu', 'silu', 'tanh', 'sigmoid', '-'))}({row()})"),
        (rows, lambda: f"{row()} {pick('+-*')} {row()}"),
        (rows, lambda: f"{row()} + {row()}"),
        (rows, lambda: f"{row()} {pick('+*')} {pick([*vectors, 'scale', '0.5'])}"),
        (rows, lambda: f"linear({row()}, {pick(matrices)})"),
        (rows, lambda: f"linear({pick(rows[-2:])}, {pick(matrices)}) + {pick(vectors)}"),
        (rows, lambda: f"linear(tanh({row()}), {pick(matrices)})"),
        (rows, lambda: f"{row()} @ {pick(matrices)}"),
        (rows, lambda: f"linear({row()}, u) + linear({row()}, v)"),
        (rows, lambda: f"rms_norm({rows[-1]}, {pick(vectors)})"),
        (rows, lambda: f"layer_norm({rows[-1]}, g, {pick(vectors)})"),
        (rows, lambda: f"softmax({row()})"),
        (rows, lambda: f"{row()} - mean({row()}, keepdims=True)"),
        (rows, lambda: f"cast({row()}, {pick(('f16', 'f32'))}) * 1"),
        (rows, row),
        (vectors, lambda: f"1 + tanh({pick(vectors)})"),
        (matrices, lambda: f"{pick(matrices)}.T"),
        (matrices, lambda: f"u + 0.25 * linear(v, {pick(matrices)})"),
    )
    for index in range(source.randint(8, 16)):
        kind, write = pick(forms if index else forms[:2])
        lines[f"h{index}"] = write()
        kind.append(f"h{index}")
    weights = {name: [64, 64] for name in "uvw"} | {"g": [64], "b": [64]}
    return {
        "dtype": "bf16",
        "dims": {"m": [pick([7, 140])]},
        "inputs": {"x": ["m", 64], "r": ["m", 64], "scale": ["m", 1]},
        "weights": weights | {"small": typed("bf16", 64, 64, quantize="int8")},
        "ops": lines,
        "outputs": [name for name in lines if name == rows[-1] or source.random() < 0.2],
    }
