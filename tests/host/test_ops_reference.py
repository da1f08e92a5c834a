"""The NumPy references, against values derived by hand and against PyTorch."""

import math
import tracemalloc

import numpy as np
import pytest

from kimectl.base.dtypes import DType
from kimectl.ir import ops
from kimectl.ir.evaluation import evaluate, round_to, run_graph
from kimectl.ir.node import OPS
from kimectl.spec.check import check_spec

pytestmark = pytest.mark.filterwarnings("error")


def compute(expression, **tensors):
    tensors = {name: np.asarray(value, np.float64) for name, value in tensors.items()}
    inputs = {name: list(value.shape) for name, value in tensors.items()}
    spec = check_spec({"dtype": "f64", "inputs": inputs, "ops": {"y": expression}}, "test")
    result = evaluate(spec.lines[0].value, tensors)
    assert (result.shape, result.dtype) == (spec.outputs[0].shape, np.float64)
    return result


@pytest.mark.parametrize(
    ("expression", "x", "expected"),
    [
        ("-x / 4 + 2 * x - 1", [4, 0], [6, -1]),
        ("relu(x)", [-2, 3, math.nan], [0, 3, math.nan]),
        ("leaky_relu(x)", [-2, 3], [-0.02, 3]),
        ("leaky_relu(x, 1 / 8)", [-2, 3], [-0.25, 3]),
        ("gelu(x)", [1, -10], [0.8413447460685429, -7.619853024160527e-23]),
        ("sigmoid(x)", [math.log(3), -1000, 1000], [0.75, 0, 1]),
        ("silu(x)", [math.log(3), -1000], [0.75 * math.log(3), 0]),
        ("tanh(x)", [math.log(2)], [0.6]),
        ("exp(x)", [math.log(5), 1000], [5, math.inf]),
        ("sqrt(x)", [9, -1], [3, math.nan]),
        ("1 / abs(x)", [-4, 0], [0.25, math.inf]),
        ("clamp(x, max=6)", [-9, 9], [-9, 6]),
        ("clamp(x, -1, 1)", [-9, 0.5, 9], [-1, 0.5, 1]),
        ("cast(x, bf16) - x", [257], [-1]),
        ("x * 2", 3, 6),
    ],
)
def test_elementwise(expression, x, expected):
    np.testing.assert_allclose(compute(expression, x=x), expected, rtol=1e-12)


def test_norms_and_products():
    assert compute("rms_norm(x, g, eps=0)", x=[[1, 7]], g=[5, 10]).tolist() == [[1, 14]]
    assert compute("layer_norm(x, g, b, eps=16)", x=[[1, 7]], g=[5, 10], b=[1, 2]).tolist() == [[-2, 8]]
    assert compute("batch_norm(x, m, v, g, b, 1)", x=[[7]], m=[1], v=[3], g=[5], b=[2]).tolist() == [[17]]
    assert compute("linear(x, w)", x=[1, 2], w=[[3, 4], [5, 6], [7, 8]]).tolist() == [11, 17, 23]


def test_every_op_agrees_with_torch():
    torch = pytest.importorskip("torch")
    functional = torch.nn.functional
    peers = {
        **{name: getattr(torch, name, None) for name in OPS},
        **{name: getattr(functional, name) for name in ("leaky_relu", "gelu", "silu", "linear")},
        **{name: getattr(functional, name) for name in ("hardswish", "softplus", "elu", "mish")},
        "hardsigmoid": lambda x: functional.relu6(x + 3) / 6,
        "trunc_divide": lambda a, b: torch.div(a, b, rounding_mode="trunc"),
        "gelu_tanh": lambda x: functional.gelu(x, approximate="tanh"),
        "batch_norm": functional.batch_norm,
        "mul_no_nan": torch.mul,
        "softmax": lambda x: x.softmax(-1),
        "log_softmax": lambda x: x.log_softmax(-1),
        "logsumexp": lambda x: x.logsumexp(-1),
        "cumsum": lambda x: x.cumsum(-1),
        "prod": lambda x: x.prod(-1),
        "argmax": lambda x: x.argmax(-1),
        "sum": lambda x: x.sum(-1),
        "amax": lambda x: x.amax(-1),
        "clamp": lambda x: torch.clamp(x, -math.inf, math.inf),
        "rms_norm": lambda x, gamma: functional.rms_norm(x, [7], gamma, eps=1e-6),
        "layer_norm": lambda x, gamma, beta: functional.layer_norm(x, [7], gamma, beta),
    }
    random = np.random.default_rng(0)
    for name in {name for name, op in OPS.items() if isinstance(op, ops.Function) and not op.internal} - {
        "cast",
        "where",
    } | {"linear"}:
        first, *rest = OPS[name].operands
        tensors = {first: 3 * random.normal(size=(5, 7))}
        tensors |= {operand: random.uniform(0.5, 2, (4, 7) if operand == "w" else 7) for operand in rest}
        expected = peers[name](*map(torch.from_numpy, tensors.values())).numpy()
        actual = compute(f"{name}({', '.join(tensors)})", **tensors)
        np.testing.assert_allclose(actual, expected, rtol=1e-10, atol=1e-14, err_msg=name)


@pytest.mark.parametrize("dtype", [DType.F16, DType.BF16, DType.E4M3, DType.E5M2])
def test_rounding_is_single_around_every_tie(dtype):
    codes = np.arange(1 << (8 * dtype.bytes - 1), dtype=f"u{dtype.bytes}")
    with np.errstate(invalid="ignore"):
        values = codes.view(dtype.numpy).astype(np.float64)
    values = values[np.isfinite(values)]
    below, above = values[:-1], values[1:]
    ties = (below + above) / 2
    even = np.where(np.arange(len(ties)) % 2, above, below)
    for given, expected in (np.nextafter(ties, 0), below), (ties, even), (np.nextafter(ties, np.inf), above):
        for sign in 1, -1:
            assert np.array_equal(round_to(sign * given, dtype).astype(np.float64), sign * expected)


@pytest.mark.parametrize(
    ("dtype", "expected"),
    [
        (DType.BF16, [math.inf, -math.inf, math.nan, 2.5]),
        (DType.F16, [math.inf, -math.inf, math.nan, 2.5]),
        (DType.E4M3, [448, -448, math.nan, 2.5]),
        (DType.E5M2, [57344, -57344, math.nan, 2.5]),
        (DType.I8, [127, -128, 0, 2]),
        (DType.U8, [255, 0, 0, 2]),
        (DType.I32, [2**31 - 1, -(2**31), 0, 2]),
    ],
)
def test_values_out_of_range(dtype, expected):
    rounded = round_to(np.array([1e300, -math.inf, math.nan, 2.5]), dtype)
    np.testing.assert_array_equal(rounded.astype(np.float64), expected)


def test_each_line_is_rounded_once():
    lines = {"a": "x + 1", "stepwise": "a + 1", "whole": "x + 1 + 1"}
    spec = check_spec({"dtype": "bf16", "inputs": {"x": [1]}, "ops": lines, "outputs": list(lines)}, "test")
    outputs = run_graph(spec.graph, {"x": np.array([256], DType.BF16.numpy)})
    assert {name: float(value[0]) for name, value in outputs.items()} == {
        "a": 256,
        "stepwise": 256,
        "whole": 258,
    }
    assert outputs["whole"].dtype == DType.BF16.numpy


def layer(columns, depth, expression):
    tensors = {"inputs": {"x": ["m", depth]}, "weights": {"w": [columns, depth], "g": [depth]}}
    return check_spec({"dtype": "f16", "dims": {"m": [4]}, **tensors, "ops": {"y": expression}}, "test")


def test_no_rows():
    tensors = {"x": np.ones((0, 3), "f2"), "w": np.ones((5, 3), "f2"), "g": np.ones(3, "f2")}
    assert run_graph(layer(5, 3, "gelu(linear(layer_norm(x, g, g), w))").graph, tensors)["y"].shape == (0, 5)


def test_a_large_weight_is_never_whole_in_float64():
    w = np.zeros((4099, 4096), "f2")
    w[:, 0] = np.arange(4099) % 1000
    spec = layer(*w.shape, "linear(x, w)")
    tracemalloc.start()
    y = run_graph(spec.graph, {"x": np.ones((1, 4096), "f2"), "w": w})["y"]
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert np.array_equal(y[0], w[:, 0])
    assert peak < 2 * w.nbytes
