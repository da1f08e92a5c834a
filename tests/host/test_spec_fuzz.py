"""Seeded properties: whatever the text, only KimeError escapes, and what is accepted means what it says."""

import json
import random
import re

import numpy as np
import pytest

from kimectl.base.errors import KimeError
from kimectl.base.sizes import ceil_div, evaluate
from kimectl.ir.evaluation import run_graph
from kimectl.spec.arithmetic import read_size
from kimectl.spec.check import check_spec
from kimectl.spec.entry import Entry
from kimectl.spec.load import load_spec

pytestmark = pytest.mark.filterwarnings("error")

ROUNDS = 1500
SPEC = """\
name: fuzz
dtype: bf16
dims: {m: [1, 4], k: 8}
inputs:
  x: &shape [m, k]
weights:
  w: &w {shape: [k, k], from: "h.{k}", transpose: true}
  v: {<<: *w, dtype: f16}
kernels:
  twice:
    source: a.cu
    function: twice
    inputs: {a: *shape}
    output: *shape
    arguments: [out, a, m, {f32: 2.0}]
    defines: {K: min(k, 4)}
    tune: {T: [32, 64]}
    constraints: [T > K]
    grid: [cdiv(m, 4)]
    block: T
    reference: a * 2
ops:
  y: twice(linear(x, w))
outputs: [y]
"""
SCRAPS = [
    *"[]{}(),:-*&!|>?#%@'\"\t\n\0 é",
    "",
    "~",
    "[]",
    "{}",
    "<<",
    "*w",
    "---",
    ": ",
    "0",
    "-1",
    "1e999",
    "k",
    "m",
    "x",
]
ATOMS = ["x", "w", "g", "x", "w", "g", "k", "2", "0", "-1.5", "inf"]
ODD_ATOMS = ["1e999", "1j", "None", "f16", "'a'", "...", "1if", "*x", "9" * 99, "()", "eps=1", "**x"]
FORMS = [
    *("({} + {})", "{} * {}", "{} / {}", "-{}", "gelu({})", "sqrt({})", "cast({}, i8)", "cast({}, e4m3)"),
    *("linear({}, w)", "linear({}, {})", "rms_norm({}, g)", "layer_norm({}, {}, g, {})", "clamp({}, max={})"),
    *(
        "({}).T",
        "({} @ {})",
        "matmul({}, ({}).T)",
        "softmax({})",
        "sum({})",
        "amax({}, keepdims=True)",
        "mean({})",
    ),
]
ODD_FORMS = [
    "cast({}, {})",
    "{}[{}]",
    "{}.t",
    "grouped_linear({}, [{}], {})",
    "scaled_linear({}, w, {}, {})",
    "matmul(x, {}, precision={})",
    "sum({}, {}, {})",
    "{}({})",
    "(lambda: {})",
    "{} if {} else {}",
    "{} {}",
    "{}, {}",
]


def grow(generator, atoms, forms, depth):
    if depth == 0 or generator.random() < 0.2:
        return generator.choice(atoms)
    return generator.choice(forms).format(*(grow(generator, atoms, forms, depth - 1) for _ in range(3)))


def test_lines():
    generator, accepted = random.Random(0), 0
    base = {"dtype": "f16", "dims": {"m": [4], "k": 3}, "inputs": {"x": ["m", 3], "w": [3, 3], "g": [3]}}
    tensors = {"x": np.ones((2, 3), "f2"), "w": np.ones((3, 3), "f2"), "g": np.ones(3, "f2")}
    for odd in [0, 1] * (ROUNDS // 2):
        text = grow(generator, ATOMS + odd * ODD_ATOMS, FORMS + odd * ODD_FORMS, 3)
        try:
            spec = check_spec({**base, "ops": {"y": text}}, "fuzz")
        except KimeError:
            continue
        accepted += 1
        y, declared = run_graph(spec.graph, tensors)["y"], spec.outputs[0]
        assert y.shape == tuple(evaluate(extent, {"m": 2}) for extent in declared.shape), text
        assert y.dtype == declared.dtype.numpy, text
    assert accepted > ROUNDS // 10


def test_sizes_agree_with_python():
    generator, values = random.Random(0), {"a": 7, "b": 12}
    forms = [
        f"({{}} {symbol} {{}})" for symbol in ("+", "-", "*", "//", "%", "<", "<=", ">", ">=", "==", "!=")
    ]
    forms += ["-{}", "(not {})", "cdiv({}, {})", "min({}, {}, {})", "max({}, {})"]
    forms += ["({} < b >= {})", "({} > 1 and {} < 9)", "({} > 1 or {} < 0)"]
    for _ in range(ROUNDS):
        text = grow(generator, ["a", "b", "1", "2", "5"], forms, 3)
        try:
            actual = evaluate(read_size(Entry(text, "size", "fuzz"), {"a": "a", "b": 12}), values)
        except KimeError as error:
            assert "divides by zero" in str(error), text
        else:
            assert actual == eval(text, {"cdiv": ceil_div, **values}), text


def test_damaged_files(tmp_path):
    generator, path, accepted = random.Random(0), tmp_path / "fuzz.yaml", 0
    words = re.findall(r"\[.*?\]|\w+|\s+|.", SPEC)
    for _ in range(ROUNDS):
        damaged = list(words)
        for _ in range(generator.randint(1, 2)):
            damaged[generator.randrange(len(words))] = generator.choice(generator.choice([SCRAPS, words]))
        path.write_bytes("".join(damaged).encode())
        try:
            spec = load_spec(path)
        except KimeError as error:
            assert re.match(rf"{re.escape(str(path))}:\d+: ", str(error))
        else:
            accepted += 1
            assert check_spec(json.loads(json.dumps(spec.document)), "plan").outputs == spec.outputs
    assert accepted > 0
