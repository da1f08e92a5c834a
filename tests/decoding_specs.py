"""Specs for the kernels of a decoder's step, and steps to run them on."""

import numpy as np

from kimectl.spec.load import spec_from_dict
from tests.documents import typed
from tests.state_cases import cached

NORM, LAYER_NORM = {"n": "rms_norm(x, g)"}, {"n": "layer_norm(x + 1, g, g)"}
# The lines, then the rows, K and N.
FEW_ROWS = {
    "residual": ({"y": "linear(x, w) + b + r"}, 1, 4096, 1048),
    "one ragged step": ({"y": "relu(linear(x, w))"}, 7, 40, 13),
    "long rows": ({"y": "linear(x, w)"}, 1, 9000, 72),
    "gated": (NORM | {"y": "silu(linear(n, w)) * linear(n, w2)"}, 1, 2048, 4000),
    "siblings": (
        NORM | {"y": "linear(n, w) + b", "z": "linear(n, w2) * r", "u": "linear(n, w3)"},
        4,
        576,
        904,
    ),
    "many tiles, in f32": (LAYER_NORM | {"y": "cast(linear(n, w), f32)"}, 8, 200, 30001),
    "rows of a weight": (NORM | {"y": "linear(n, w[8:]) * linear(n, w[:-8])"}, 3, 1096, 2000),
}


def few_rows(lines, rows, depth, width, dtype="bf16", **more):
    matrix = [width, depth]
    weights = {"w": matrix, "w2": matrix, "w3": [24, depth], "b": [width], "g": typed("f32", depth)}
    document = {
        "dtype": dtype,
        "dims": {"m": [rows]},
        "inputs": {"x": ["m", depth], "r": ["m", width]},
        "weights": weights,
        "ops": lines,
        "outputs": [name for name in lines if name != "n"],
        "device_sizes": True,
    }
    return spec_from_dict(document | more)


def streamed(quantize=None):
    """Three products of one row. The first holds all its weights at once, and the others stream theirs."""
    shapes = {"short": [1024, 2048], "gate": [12000, 2048], "up": [12000, 2048], "down": [2048, 12000]}
    form = {"quantize": quantize} if quantize else {}
    lines = {
        "s": "linear(x, short)",
        "t": "softmax(s)",
        "h": "silu(linear(rms_norm(x), gate)) * linear(rms_norm(x), up)",
        "y": "linear(h, down)",
    }
    weights = {name: {"shape": shape, **form} for name, shape in shapes.items()}
    return few_rows(lines, 1, 2048, 1, inputs={"x": ["m", 2048]}, weights=weights, outputs=["t", "y"])


PAGE, WIDTH, PAGES = 64, 24, 48
ROPE, NORMED = "rope({0}, places)", "rope(rms_norm({0}, {0}_gain), places, theta=1e6)"
# What is done to q and k, attention's options, the heads, their size and the dtype.
CACHED = {
    "llama": (ROPE, "causal=True", (8, 2), 64, "bf16"),
    "normed, in groups of 7": (NORMED, "causal=True", (7, 1), 128, "f16"),
    "capped window": (ROPE, "causal=True, window=100, softcap=5", (2, 1), 256, "bf16"),
    "partly turned": (
        "rope({0}, places, size=40, interleaved=True, scale=1.2)",
        "causal=True",
        (3, 3),
        96,
        "f16",
    ),
    "as they come": ("{0}", "causal=False", (24, 1), 32, "bf16"),
}


def cached_spec(treatment, options, heads, size, dtype, tokens=(40, 1536), page=PAGE, **more):
    document = cached(options, dtype, heads, size, page, WIDTH * PAGE // page, device_sizes=True, **more)
    document["dims"] = {"tokens": list(tokens), "sequences": [6], "pages": PAGES * PAGE // page}
    document["inputs"]["places"] = typed("i64", "tokens")
    document["weights"] = {f"{name}_gain": typed("f32", size) for name in "qk"}
    turned = ", ".join(map(treatment.format, "qk"))
    document["ops"]["a"] = document["ops"]["a"].replace("q, k", turned, 1)
    return spec_from_dict(document)


# Each sequence's new tokens in each step.
STEPS = [
    (0, 1300, 63, 0, 0),
    (1, 1, 1, 30, 0),
    (1, 1, 1, 1, 0),
    (3, 20, 0, 1, 16),
    (0, 1, 0, 0, 0),
    (70, 1, 130, 1, 1),
]


def steps(spec, seed=0):
    """The inputs of STEPS, after those of two steps that fill every page with NaN."""
    rng, shapes = np.random.default_rng(seed), {each.name: each.shape for each in spec.inputs}
    width, page = shapes["table"][1], spec.state[0].shape[2]

    def step(new, lengths, table, values):
        rows = {name: values((sum(new), *shapes[name][1:])).astype(spec.dtype.numpy) for name in "qkv"}
        places = np.concatenate(
            [np.arange(length - count, length) for count, length in zip(new, lengths, strict=True)]
        )
        paging = {"ends": np.cumsum(new), "lengths": lengths, "table": table}
        return rows | {"places": places} | {name: np.array(each, "i4") for name, each in paging.items()}

    whole = [width * page]
    found = [
        step(whole, whole, [np.arange(first, first + width)], lambda shape: np.full(shape, np.nan))
        for first in (0, width)
    ]
    free, table, lengths = rng.permutation(2 * width).tolist(), np.full((len(STEPS[0]), width), -1), 0
    for new in STEPS:
        lengths = lengths + np.array(new)
        for own, length in zip(table, lengths, strict=True):
            for index in range((own >= 0).sum(), -(-length // page)):
                own[index] = free.pop()
        found.append(step(new, lengths, table, lambda shape: rng.normal(size=shape)))
    return found[:2], found[2:]
