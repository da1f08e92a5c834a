"""Specs that are hard to lower, chosen and random."""

import random

from kimectl.spec.check import check_spec

INPUTS = {
    "x": ["t", 64],
    "r": ["t", 64],
    "cube": ["b", "t", 64],
    "across": ["b", 1, 64],
    "row": [64],
    "column": ["t", 1],
    "ragged": ["b", "t"],
    "scalar": [],
    "given": [64, 64],
    "odd": ["t", 13],
    "given_odd": [64, 13],
    "single": {"shape": ["t", 64], "dtype": "f32"},
    "whole": {"shape": ["t", 64], "dtype": "i8"},
}
WEIGHTS = {
    "u": [64, 64],
    "v": [64, 64],
    "w": [64, 64],
    "g": [64],
    "one": [1, 64],
    "narrow": [13, 64],
    "wide": [64, 13],
    "half": {"shape": [64, 64], "dtype": "f16"},
    "steps": {"shape": [64, 64], "dtype": "i8"},
}

# Each has its lines, of which those named y or z are outputs, and the launches that it should take.
AWKWARD = {
    "whole epilogue": ({"y": "gelu(linear(x, u) * 0.5 + g) * column + r"}, 1),
    "gated pair": ({"y": "silu(linear(x, u)) * linear(x, v)"}, 1),
    "one product used twice": ({"y": "linear(x, u) * sigmoid(linear(x, u))"}, 1),
    "products of two inputs": ({"y": "linear(x, u) + linear(r, v)"}, 2),
    "three products": ({"y": "linear(x, u) * linear(x, v) + linear(x, w)"}, 2),
    "a pair after a lone product": ({"y": "linear(r, w) + linear(x, u) * linear(x, v)"}, 2),
    "nested products": ({"y": "linear(relu(linear(linear(x, u), v)), w)"}, 3),
    "pair of a computed input": ({"y": "linear(x + r, u) * linear(x + r, v)"}, 2),
    "product broadcast up": ({"y": "linear(x, u) + cube"}, 2),
    "product broadcast along": ({"y": "linear(x, u) * linear(x, one)"}, 2),
    "product of a vector": ({"y": "linear(row, u)"}, 1),
    "norm with work around it": ({"y": "silu(layer_norm(x + r, g * 2, row)) + x"}, 1),
    "norm of a product": ({"y": "rms_norm(linear(x, u) + r, g)"}, 2),
    "product of a norm": ({"y": "linear(rms_norm(x, g), u)"}, 2),
    "product beside its norm": ({"y": "linear(x, u) + rms_norm(linear(x, u), g)"}, 3),
    "two norms": ({"y": "rms_norm(x, g) * layer_norm(r, g, row)"}, 2),
    "norm scaled by a product": ({"y": "rms_norm(x, linear(row, u))"}, 2),
    "cast operand": ({"y": "cast(linear(cast(single, f16), half), f32)"}, 2),
    "idle cast": ({"y": "linear(cast(x, bf16), u)"}, 1),
    "cast inside": ({"y": "cast(linear(x, u), fp8_e4m3) * cast(cast(r, f16), i8)"}, 1),
    "cast weight": ({"y": "linear(x, cast(half, bf16))"}, 1),
    "f64 arithmetic": ({"y": "cast(linear(x, u) + single, f64)"}, 1),
    "integer product": ({"y": "cast(linear(whole, steps), i32)"}, 1),
    "weight used both ways": ({"h": "linear(u, v) + u", "y": "linear(x, u) * linear(x, h)"}, 1),
    "weight times itself": ({"y": "linear(u, u)"}, 1),
    "input as w": ({"y": "linear(x, given)"}, 1),
    "input and weight as w": ({"y": "linear(x, given) * linear(x, u)"}, 2),
    "odd K": ({"y": "linear(odd, wide)"}, 2),
    "odd K of inputs": ({"y": "linear(odd, given_odd)"}, 3),
    "odd N into odd K": ({"y": "linear(linear(x, narrow) + odd, wide)"}, 2),
    "scalars": ({"y": "scalar * 2", "z": "linear(x, u) * y"}, 2),
    "a copy": ({"y": "x"}, 1),
    "several bucketed dims": ({"y": "linear(cube, u) + across * x + column"}, 1),
    "bucketed last axis": ({"y": "exp(ragged) * scalar"}, 1),
    "a row's own maximum": ({"y": "x / amax(abs(x), keepdims=True)"}, 1),
    "softmax of a product": ({"y": "softmax(linear(x, u) * 0.5)"}, 2),
    "products of a transposed weight": ({"y": "linear(x, u.T) + x @ v.T"}, 2),
    "a weight and its transpose": ({"y": "(x @ u) * (x @ u.T)", "z": "u.T + u"}, 3),
    "a vector and its transpose": ({"y": "(given @ u + one).T * one"}, 1),
    "a transpose beside a product": ({"y": "linear(given, u) + given.T"}, 2),
    "a transpose of a transposed product": ({"y": "(r.T @ x).T @ given_odd"}, 3),
    "dead lines": ({"dead": "linear(x, v)", "unread": "dead + 1", "y": "relu(x)"}, 1),
    "output read later": ({"y": "linear(x, u)", "h": "linear(y, v)", "z": "h + y"}, 2),
    "work shared by lines": ({"y": "linear(relu(x), u)", "z": "linear(relu(x), v)"}, 2),
}


def document(ops):
    return {
        "dtype": "bf16",
        "dims": {"b": [3], "t": [40]},
        "inputs": INPUTS,
        "weights": WEIGHTS,
        "ops": ops,
        "outputs": [name for name in ops if name in ("y", "z")],
    }


def spec_of(ops):
    return check_spec(document(ops), "awkward")


def random_lines(seed):
    """Lines whose every value ends in an axis of 64, so that any two broadcast."""
    pick, names = random.Random(seed).choice, ["x", "r", "cube", "across", "row"]

    def operand(depth):
        return f"cast({value(depth)}, bf16)"

    def value(depth):
        below, w = depth - 1, pick(("u", "v", "w", "given"))
        forms = (
            lambda: pick(names),
            lambda: f"{pick(('relu', 'silu', 'tanh', '-'))}({value(below)})",
            lambda: f"({value(below)} {pick('+-*')} {value(below)})",
            lambda: f"({value(below)} * {pick(('column', 'scalar', 'g', '0.5', 'linear(x, one)'))})",
            lambda: f"linear({operand(below)}, {w})",
            lambda: "(linear({0}, {1}) * linear({0}, v))".format(operand(below), w),
            lambda: f"linear(linear({operand(below)}, narrow), wide)",
            lambda: f"rms_norm({value(below)}, g)",
            lambda: f"layer_norm({value(below)}, g, row)",
            lambda: f"cast({value(below)}, {pick(('f16', 'f32'))})",
        )
        return pick(forms if depth else forms[:1])()

    ops = {}
    for name in ("a", "y", "c", "z"):
        ops[name] = operand(3)
        names += [name, name]
    return ops
