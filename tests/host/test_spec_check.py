"""Declarations and lines."""

import json
import math
import subprocess
import sys
from pathlib import Path

import pytest

from kimectl.base.dtypes import DType
from kimectl.base.errors import InputError
from kimectl.base.files import PLANS
from kimectl.base.tensors import Weight
from kimectl.ir import ops
from kimectl.spec import blocks, check, declarations, kernels, limits, ranges
from kimectl.spec.check import check_spec
from kimectl.spec.load import load_spec

BASE = {
    "dtype": "bf16",
    "dims": {"m": [16, 1], "s": [2, 4], "k": 8, "layer": 0},
    "inputs": {
        "x": ["m", "k"],
        "z": ["s", 1, "k"],
        "wide": {"shape": ["m", "k"], "dtype": "f32"},
        "q": {"shape": [3, "k"], "dtype": "i8"},
    },
    "weights": {"w": ["4 * k", "k"], "gamma": ["k"], "scale": []},
    "ops": {"y": "x"},
}


def spec_with(**sections):
    return check_spec({**BASE, **sections}, "test")


def line(expression):
    return spec_with(ops={"y": expression}).lines[0]


def show(node):
    if node.op in (ops.TENSOR, ops.NUMBER):
        return node.name or f"{node.value:g}"
    return f"{node.dtype if node.op is ops.CAST else node.op}({', '.join(map(show, node.args))})"


@pytest.mark.parametrize(
    ("expression", "tree", "shape", "dtype"),
    [
        ("wide", "wide", ("m", 8), "bf16"),
        ("cast(x, torch.float32)", "f32(x)", ("m", 8), "f32"),
        ("cast(x, dtype='FP16') * scale", "mul(f16(x), scale)", ("m", 8), "bf16"),
        ("-x * -1 + 1 / 8", "add(mul(neg(x), -1), 0.125)", ("m", 8), "bf16"),
        ("x / sqrt(2 * k)", "div(x, 4)", ("m", 8), "bf16"),
        ("x + z", "add(x, z)", ("s", "m", 8), "bf16"),
        ("clamp(x, max=6)", "clamp(x, -inf, 6)", ("m", 8), "bf16"),
        (
            "layer_norm(beta=gamma, x=x, gamma=1 + gamma)",
            "layer_norm(x, add(1, gamma), gamma, 1e-05)",
            ("m", 8),
            "bf16",
        ),
        ("linear(gamma, w)", "linear(gamma, w)", (32,), "bf16"),
        ("cast(linear(silu(wide), w), f32)", "f32(linear(bf16(silu(wide)), w))", ("m", 32), "f32"),
        ("linear(wide, w * 2)", "linear(wide, f32(mul(w, 2)))", ("m", 32), "bf16"),
        ("cast(linear(-x, -w), f16)", "f16(linear(f16(neg(x)), f16(neg(w))))", ("m", 32), "f16"),
    ],
)
def test_lines(expression, tree, shape, dtype):
    checked = line(expression)
    assert (show(checked.value), checked.output.shape, str(checked.output.dtype)) == (tree, shape, dtype)


def test_the_type_of_a_lines_arithmetic():
    assert line("x + 1").value.dtype is DType.F32
    assert line("relu(x) + cast(x, f64)").value.args[0].dtype is DType.F64
    assert line("linear(q, q)").value.dtype is DType.I32
    assert line("clamp(x, -inf, 0)").value.args[1].value == -math.inf


@pytest.mark.parametrize(
    ("expression", "message"),
    [
        ("gama", "unknown tensor 'gama'; did you mean 'gamma'?"),
        ("SiLU(x)", "unknown function 'SiLU'; did you mean 'silu'?"),
        ("y + x", "'y' is not computed yet"),
        ("x + w", "x [m, 8] and w [32, 8] do not broadcast: m is not 32"),
        ("linear(x, x)", "fixed N and K, but it is x [m, 8]"),
        ("linear(linear(x, w), w)", "the last axes of [m, 32] and w [32, 8] differ; declare it as [N, K]"),
        ("linear(wide, w)", "as in cast(wide, bf16)"),
        ("linear(scale, w)", "must be [..., K]"),
        ("rms_norm(x, w)", "w [32, 8] must be [8]"),
        ("rms_norm(eps=1)", "rms_norm(x, gamma=, eps=) is missing x"),
        ("rms_norm(x, gamma, esp=1)", "did you mean 'eps'?"),
        ("rms_norm(x, gamma, 1, eps=1)", "'eps' twice"),
        ("rms_norm(x, gamma, eps=scale)", "eps must be a number"),
        ("rms_norm(x, gamma, eps=-1)", "cannot be negative"),
        ("relu(x, 1)", "is given 2 arguments"),
        ("clamp(x, 2, 1)", "min 2 is above max 1"),
        ("cast(x, bf17)", "did you mean 'bf16'?"),
        ("x * (1 / 0)", "`1 / 0` is not a finite number"),
        ("x * 1e39", "too large"),
        ("x << 2", "`x << 2` is not allowed"),
        ("x.sum()", "is not allowed"),
        ("relu(x", "never closed"),
        ("ｘ", "cannot hold"),
        ("1 + 1", "uses no tensor"),
    ],
)
def test_bad_lines(expression, message):
    with pytest.raises(InputError, match=r"^test \(ops\.y\): ") as raised:
        line(expression)
    assert message in str(raised.value)


def test_declarations():
    spec = spec_with(
        dims={**BASE["dims"], "in": "cdiv(k, 3)"},
        weights={"w": {"shape": ["in", "k"], "dtype": "HALF", "from": "h.{layer}.w", "transpose": True}},
        batch_invariant=True,
    )
    assert spec.weights == (Weight("w", (3, 8), DType.F16, "h.0.w", transpose=True),)
    assert spec.dims == {"m": (1, 16), "s": (2, 4)}
    assert (spec.name, spec.batch_invariant) == ("test", True)


@pytest.mark.parametrize(
    ("sections", "message"),
    [
        ({"wieghts": {}}, "did you mean 'weights'?"),
        ({"dtype": None}, "needs `dtype:`"),
        ({"name": "a\nb"}, "no control characters"),
        ({"dims": {**BASE["dims"], "unused": [1]}}, "'unused' is in no input's shape"),
        ({"dims": {**BASE["dims"], "m": [0, 1]}}, "0 is outside the range 1 to"),
        ({"dims": {**BASE["dims"], "k": "4,000"}}, "no comma in a number"),
        ({"dims": {**BASE["dims"], "k": 2.5}}, "is not a size"),
        ({"dims": {**BASE["dims"], "m": [2**20], "s": [2**11]}, "ops": {"y": "x + z"}}, "2147483648 rows"),
        ({"inputs": {"x": ["2 * m"]}}, "must stand alone"),
        ({"weights": {"w": ["m"]}}, "'m' is bucketed"),
        ({"weights": {"w": ["layer"]}}, "has size 0"),
        ({"weights": {"w": [2**31]}}, "sizes are 1 to 2147483647"),
        ({"weights": {"w": "k"}}, "expected a shape"),
        ({"weights": {"w": {"shape": [1], "transpose": True}}}, "needs two axes"),
        ({"weights": {"w": {"shape": [1], "from": "{layr}"}}}, "did you mean 'layer'?"),
        ({"weights": {"x": [1]}}, "already used under `inputs`"),
        ({"weights": {"w; }": [1]}}, "is not a name"),
        ({"weights": {"lambda": [1]}}, "reserved word"),
        ({"ops": {}}, "`ops` is empty"),
        ({"outputs": ["x"]}, "'x' is not a line"),
        ({"outputs": ["y", "y"]}, "twice"),
        ({"batch_invariant": "maybe"}, "expected true or false"),
    ],
)
def test_bad_declarations(sections, message):
    with pytest.raises(InputError) as raised:
        spec_with(**sections)
    assert message in str(raised.value)


@pytest.mark.parametrize("path", sorted(PLANS.glob("*.yaml")), ids=lambda path: path.stem)
def test_the_document_gives_the_same_spec(path):
    spec = load_spec(path)
    again = check_spec(json.loads(json.dumps(spec.document)), "plan.kime", path.parent)
    for field in "name", "dtype", "dims", "inputs", "weights", "outputs", "batch_invariant", "document":
        assert getattr(again, field) == getattr(spec, field)
    assert [each.value for each in again.lines] == [each.value for each in spec.lines]


def test_checking_imports_neither_yaml_nor_scipy():
    code = "import sys, kimectl.spec.check, kimectl.ir.evaluation; print({'yaml', 'scipy'} & {*sys.modules})"
    assert subprocess.check_output([sys.executable, "-c", code], text=True).strip() == "set()"


def test_the_schema_agrees_with_the_checker():
    schema = json.loads(Path(check.__file__).with_name("schema.json").read_text())
    parts = schema["$defs"]
    for part, keys, required in [
        (schema, check.SPEC_KEYS, check.REQUIRED_KEYS),
        (schema["properties"]["ranges"]["additionalProperties"], ranges.RANGE_KEYS, []),
        (parts["tensor_fields"], declarations.TENSOR_KEYS, ["shape"]),
        (parts["input_fields"], declarations.INPUT_KEYS, ["shape"]),
        (parts["weight_fields"], [*declarations.WEIGHT_KEYS, "if"], ["shape"]),
        (parts["constant_fields"], declarations.CONSTANT_KEYS, ["values"]),
        (parts["block"], blocks.BLOCK_KEYS, ["repeat", "ops"]),
        (parts["kernel"], kernels.KERNEL_KEYS, kernels.REQUIRED_KEYS),
        (parts["scalar"], kernels.SCALAR_TYPES, []),
    ]:
        assert (set(part["properties"]), set(part.get("required", []))) == (set(keys), set(required))
    assert parts["dtype"]["examples"] == [str(dtype) for dtype in DType]
    assert (parts["shape"]["maxItems"], parts["name"]["maxLength"]) == (limits.AXES, limits.NAME_CHARACTERS)
