"""The entries of `kernels:`, and lines that call them."""

import json

import numpy as np
import pytest

from kimectl.base.dtypes import DType
from kimectl.base.errors import InputError
from kimectl.base.sizes import evaluate
from kimectl.ir import ops
from kimectl.ir.evaluation import run_graph
from kimectl.ir.node import KERNEL
from kimectl.spec.check import check_spec
from kimectl.spec.load import load_spec
from kimectl.spec.model import KernelArgument

TEXT = """\
dtype: bf16
dims: {tokens: [1, 16], hidden: 2048}
inputs: {a: [tokens, hidden]}
weights: {g: [hidden]}
kernels:
  my_norm:
    source: rms_norm.cu
    function: norm<8>
    inputs: [x, gamma]
    output: {shape: [tokens, hidden], dtype: bf16}
    arguments: [out, x, gamma, tokens, {u64: cdiv(hidden, 3)}, {f32: 1e-5}, {f64: 1 / hidden}, {f32: tokens}]
    defines: {HIDDEN: hidden, VECTORS: cdiv(HIDDEN, 8)}
    tune: {THREADS: [128, 256, 512]}
    constraints: [THREADS <= VECTORS and not tokens % 2]
    grid: [cdiv(tokens, 4), 2]
    block: THREADS
    shared: THREADS * 4
    reference: rms_norm(x, gamma, eps=1e-5)
ops:
  y: my_norm(a, g)
"""
SHAPED = "inputs: {x: {shape: [tokens, hidden], dtype: f32}, gamma: [hidden]}"


@pytest.fixture
def load(tmp_path):
    def load(*replacements):
        text = TEXT
        for old, new in replacements:
            assert old in text
            text = text.replace(old, new)
        (tmp_path / "k.yaml").write_text(text)
        return load_spec(tmp_path / "k.yaml")

    return load


def test_an_entry(load, tmp_path):
    kernel = load().kernels["my_norm"]
    assert (kernel.source, kernel.function) == (tmp_path / "rms_norm.cu", "norm<8>")
    assert (kernel.grid, kernel.block) == ((("cdiv", "tokens", 4), 2, 1), ("THREADS", 1, 1))
    assert (kernel.cluster, kernel.shared_bytes) == ((1, 1, 1), ("*", "THREADS", 4))
    assert (kernel.defines, kernel.tune) == ({"HIDDEN": 2048, "VECTORS": 256}, {"THREADS": (128, 256, 512)})
    scalars = ("i32", "tokens"), ("u64", 683), ("f32", 1e-5), ("f64", 1 / 2048), ("f32", "tokens")
    assert kernel.arguments == (
        *(KernelArgument(tensor=name) for name in ("out", "x", "gamma")),
        *(KernelArgument(ctype=ctype, value=value) for ctype, value in scalars),
    )
    cases = [{"THREADS": threads, "tokens": tokens} for threads, tokens in [(256, 16), (512, 16), (256, 1)]]
    assert [evaluate(kernel.constraints[0], case) for case in cases] == [1, 0, 0]


def test_computed_arguments_are_stored_first(load):
    call = ("my_norm(a, g)", "my_norm(a + 1, gamma=g)")
    for spec, dtype in (load(call), DType.BF16), (load(call, ("inputs: [x, gamma]", SHAPED)), DType.F32):
        node = spec.lines[0].value
        assert (node.op, node.name, node.args[0].op, node.args[0].dtype) == (
            KERNEL,
            "my_norm",
            ops.CAST,
            dtype,
        )
        assert node.reference.args[:2] == node.args


def test_a_kernels_output_is_rounded_to_its_dtype(load):
    reference = ("rms_norm(x, gamma, eps=1e-5)", "x + gamma")
    spec = load(reference, ("my_norm(a, g)", "cast(my_norm(a, g) + 0.5, f32)"))
    tensors = {"a": np.full((1, 2048), 256, DType.BF16.numpy), "g": np.ones(2048, DType.BF16.numpy)}
    assert set(run_graph(spec.graph, tensors)["y"].flat) == {256.5}


def test_a_line_that_is_one_call_has_the_kernels_dtype(load):
    assert load(("dtype: bf16}", "dtype: f32}")).outputs[0].dtype is DType.F32


def test_the_document_holds_no_absolute_path(load, tmp_path):
    spec = load(("rms_norm.cu", str(tmp_path / "cuda/k.cu")))
    assert str(tmp_path) not in json.dumps(spec.document)
    assert spec.kernels["my_norm"].source == tmp_path / "cuda/k.cu"
    assert check_spec(spec.document, "plan").kernels["my_norm"].source.parts == ("k.cu",)


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ("my_norm:", "linear:", ":6: 'linear' is a built-in"),
        ("    block: THREADS\n", "", ":6: my_norm needs `block:`"),
        ("rms_norm.cu", "norm.py", ":7: source: expected the path of a .cu or .ptx"),
        ("norm<8>", "norm<8>; int x", ":8: function: expected a C++ name"),
        ("[x, gamma]\n", "[x, out]\n", ":9: 'out' is already"),
        ("[out, x, gamma,", "[x, gamma,", ":11: the arguments must include `out`"),
        ("[out, x, gamma,", "[out, x, gama,", ":11: unknown argument 'gama'; did you mean 'gamma'?"),
        ("{f32: 1e-5}", "1e-5", ":11: give the argument `1e-5` its type"),
        ("{f32: 1e-5}", "{f32: 1e50}", ":11: f32: expected a number that fits f32"),
        ("{f32: 1e-5}", "{u32: -1}", ":11: u32: -1 is outside the range"),
        ("HIDDEN: hidden", "HIDDEN: tokens", ":12: HIDDEN: `tokens` must be fixed"),
        ("{THREADS: [", "{hidden: [", ":13: 'hidden' is already a dim"),
        ("{THREADS:", f"{{A: {list(range(99))}, B: {list(range(99))}, THREADS:", "past the limit of 4096"),
        (
            "THREADS <= VECTORS and not tokens % 2",
            "hidden % 3 == 0",
            ":14: the constraint `hidden % 3 == 0` is",
        ),
        ("cdiv(tokens, 4)", "tokens / 4", ":15: `tokens / 4` is not a size"),
        ("cdiv(tokens, 4)", "tokens // 0", ":15: a size divides by zero"),
        ("cdiv(tokens, 4)", "1, 1, 1", ":15: `grid` takes 1 to 3 sizes"),
        ("block: THREADS", "block: THREAD", ":16: unknown dim 'THREAD'; did you mean 'THREADS'?"),
        ("rms_norm(x, gamma, eps=1e-5)", "gamma", "k.yaml:18: the reference gives [2048], but"),
        ("rms_norm(x, gamma, eps=1e-5)", "my_norm(x, gamma)", "k.yaml:18: unknown function 'my_norm'"),
        ("inputs: [x, gamma]", SHAPED, ":20: my_norm takes x as f32 [tokens, 2048], but `a` is bf16"),
        ("my_norm(a, g)", "my_norm(a)", ":20: my_norm(x, gamma) is missing gamma"),
        ("my_norm(a, g)", "my_norm(" * 40 + "a" + ", g)" * 40, "limit of 1000 terms"),
    ],
    ids=lambda text: text[:24],
)
def test_mistakes(load, old, new, message):
    with pytest.raises(InputError) as raised:
        load((old, new))
    assert message in str(raised.value)
