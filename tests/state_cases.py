"""Specs with state, and calls of them."""

import numpy as np

from kimectl.base.sizes import resolve


def cached(options="causal=True", dtype="bf16", heads=(4, 2), size=16, page_size=4, width=5, **changes):
    """The document of one attention over a cache."""
    rows = {name: ["tokens", count, size] for name, count in zip("qkv", (*heads, heads[1]), strict=True)}
    shapes = {"ends": ["sequences"], "lengths": ["sequences"], "table": ["sequences", width]}
    paging = "ends=ends, cache=cache, lengths=lengths, page_table=table"
    return {
        "dtype": dtype,
        "dims": {"tokens": [256], "sequences": [64], "pages": 12},
        "inputs": rows | {name: {"shape": shape, "dtype": "i32"} for name, shape in shapes.items()},
        "state": {"cache": ["pages", 2, page_size, heads[1], size]},
        "ops": {"a": f"attention(q, k, v, {options}, {paging})"},
    } | changes


def zeros(spec):
    return {
        each.name: np.zeros(resolve(each.shape, spec.state_dims), each.dtype.numpy) for each in spec.state
    }


def paged_call(spec, new, lengths, pages=None, seed=0):
    """The inputs and the cache for a step of `cached`. All that the step may not read is NaN or -1."""
    rng, dims = np.random.default_rng(seed), {"tokens": sum(new), "sequences": len(new)}
    shapes = {each.name: resolve(each.shape, dims) for each in spec.inputs}
    shape = resolve(spec.state[0].shape, {"pages": pages or spec.state_dims["pages"]})
    cache, table = np.full(shape, np.nan, spec.dtype.numpy), np.full(shapes["table"], -1, "i4")
    free = rng.permutation(shape[0]).tolist()
    for own, count, length in zip(table, new, lengths, strict=True):
        used = -(-length // shape[2]) if count else 0
        own[:used], free = free[:used], free[used:]
        past = np.arange(length - count if count else 0)
        cache[own[past // shape[2]], :, past % shape[2]] = rng.normal(size=(len(past), 2, *shape[3:]))
    rows = {name: rng.normal(size=shapes[name]).astype(spec.dtype.numpy) for name in "qkv"}
    paging = {"ends": np.cumsum(new, dtype="i4"), "lengths": np.array(lengths, "i4"), "table": table}
    return rows | paging | {"cache": cache}


def sampler(vocabulary, dtype="f32", rows=(64,), **changes):
    settings = {"temperature": "f32", "top_k": "i32", "top_p": "f32", "seeds": "i64"}
    inputs = {name: {"shape": ["rows"], "dtype": each} for name, each in settings.items()}
    return {
        "dtype": dtype,
        "dims": {"rows": list(rows)},
        "inputs": {"logits": ["rows", vocabulary]} | inputs,
        "ops": {"ids": "sample(logits, temperature, top_k, top_p, seeds)"},
    } | changes


def mixture(options="top_k=2", experts=5, hidden=64, inner=32, tokens=(64,), weight=None, **changes):
    shapes = {"gate": [inner, hidden], "up": [inner, hidden], "down": [hidden, inner]}
    return {
        "dtype": "bf16",
        "dims": {"tokens": list(tokens)},
        "inputs": {"x": ["tokens", hidden], "scores": ["tokens", experts]},
        "weights": {name: {"shape": [experts, *shape]} | (weight or {}) for name, shape in shapes.items()},
        "ops": {"y": f"x + experts(x, scores, gate, up, down, {options})"},
    } | changes


def settings(rows, temperature=1.0, top_k=0, top_p=1.0):
    """For `sampler`, with a seed for each row. Each setting is a number, or a list that is repeated."""
    given = {"temperature": (temperature, "f4"), "top_k": (top_k, "i4"), "top_p": (top_p, "f4")}
    arrays = {name: np.resize(np.array(*each), rows) for name, each in given.items()}
    return arrays | {"seeds": np.arange(rows) + (-(2**63) + 5)}


def updating(lines, **changes):
    """A spec with two square state tensors, whose last line is its output."""
    tensors = {"inputs": {"x": [16, 16]}, "weights": {"w": [16, 16]}, "state": {"s": [16, 16], "t": [16, 16]}}
    return {"dtype": "f32", **tensors, "ops": lines} | changes


# Lines for `updating`, with the launches that they take.
UPDATES = {
    "in place": ({"s": "s * 0.5 + x", "y": "s + 1"}, 2),
    "fused into the update": ({"h": "tanh(x)", "s": "s + h", "y": "x + 1"}, 2),
    "an input": ({"y": "s + x", "s": "x", "z": "y * s"}, 3),
    "of weights alone": ({"s": "w * 2", "y": "s + x"}, 2),
    "old value renamed": ({"old": "s", "s": "s + x", "y": "s - old * 2"}, 3),
    "old value viewed": ({"old": "s[3]", "s": "s + x", "y": "s * old"}, 3),
    "swap": ({"old": "s", "s": "t + x", "t": "old", "y": "s - t"}, 4),
    "transposed": ({"s": "s.T + x", "y": "s"}, 3),
    "own row": ({"s": "s + s[0] + x", "y": "s"}, 3),
    "shifted": ({"s": "concat([s[1:], x[:1]])", "y": "s"}, 3),
    "product": ({"s": "tanh(linear(s, w) + x)", "y": "linear(s, w)"}, 3),
    "siblings": ({"s": "linear(x, w)", "t": "linear(x, w) * 2", "y": "linear(x, w) + s + t"}, 3),
    "rounds": ({"round": {"repeat": 3, "ops": {"s": "softmax(s + x)"}}, "y": "s"}, 7),
}
