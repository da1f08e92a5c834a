"""Random data keeps every kind of product finite and near 1."""

import numpy as np
import pytest

from kimectl.ir.evaluation import run_graph
from kimectl.spec.check import check_spec
from kimectl.verify.samples import distributions, random_array
from tests.documents import typed

DIMS = {"m": 96, "k": 512}


def scaled(x, w):
    tensors = {"x": typed(x, "m", 512), "w": typed(w, 40, 512), "r": typed("f32", "m", 1), "c": [40]}
    return tensors, {"y": "linear(x, w) * r * c + 0.1"}


CASES = {
    "e4m3": scaled("e4m3", "e4m3"),
    "mixed fp8": scaled("e5m2", "e4m3"),
    "i8": scaled("i8", "i8"),
    "u8": scaled("u8", "u8"),
    "unscaled fp8": ({"x": typed("e4m3", "m", 512), "w": typed("e4m3", 40, 512)}, {"y": "linear(x, w)"}),
    "blocks": (
        {"x": typed("e4m3", "m", 512), "w": typed("e4m3", 200, 512)}
        | {"r": typed("f32", "m", 4), "c": typed("f32", 2, 4)},
        {"y": "scaled_linear(x, w, r, c)"},
    ),
    "quantised on the way in": (
        {"x": ["m", 512], "w": typed("e4m3", 40, 512), "c": typed("f32", 40)},
        {
            "s": "cast(amax(abs(x), keepdims=True) / 448, f32)",
            "q": "cast(x / s, e4m3)",
            "y": "linear(q, w) * s * c",
        },
    ),
    "matmul": (
        {"a": [3, "k", "m"], "b": [3, 40, "k"], "c": ["m", 40], "alpha": [], "beta": [1]},
        {"y": "alpha * matmul(a.T, b.T) + beta * c"},
    ),
    "grouped": (
        {"x": ["m", 512], "w": [8, 40, 512], "ends": typed("i32", 8)},
        {"y": "grouped_linear(x, w, ends)"},
    ),
    "list": (
        {"x": ["m", 512], "u": [40, 512], "v": [32, 256], "ends": typed("i32", 2)},
        {"y": "grouped_linear(x, [u, v], ends)"},
    ),
}


def sample(case, seed=0):
    inputs, lines = CASES[case]
    used = {name: [size] for name, size in DIMS.items() if f"'{name}'" in str(inputs)}
    spec = check_spec({"dtype": "f16", "dims": used, "inputs": inputs, "ops": lines}, case)
    spread = distributions(spec)
    return spec, {each.name: random_array(each, spread[each.name], DIMS, seed) for each in spec.inputs}


@pytest.mark.parametrize("case", CASES)
def test_results_are_near_one(case):
    spec, tensors = sample(case)
    result = run_graph(spec.graph, tensors)["y"].astype(np.float64)
    assert 0.4 < np.sqrt(np.mean(result**2)) < 2.5


@pytest.mark.parametrize("case", ["e4m3", "blocks", "i8"])
def test_bytes_fill_their_range_and_scales_are_positive(case):
    spec, tensors = sample(case)
    assert np.abs(tensors["w"].astype(np.float32)).max() > spec.inputs[1].dtype.largest / 2
    assert tensors["r"].min() > 0 < tensors["c"].min()


def test_every_row_is_routed():
    first, second = (sample("grouped", seed)[1]["ends"].tolist() for seed in (0, 1))
    assert first == sorted(first) != second
    assert first[-1] == second[-1] == DIMS["m"]
    assert np.diff([0, *first]).max() < DIMS["m"] / 3
