"""Products, transposes and row ops: their values by independent formulas, and what is refused."""

import math

import numpy as np
import pytest

from kimectl import InputError
from kimectl.base.dtypes import DType
from kimectl.ir import ops
from kimectl.ir.evaluation import round_to, run_graph
from kimectl.passes.canonicalise import simplified
from kimectl.spec.check import check_spec

NAMES = {dtype.numpy: str(dtype) for dtype in DType}
RANDOM = np.random.default_rng(0)


def checked(line, dtype="f64", **shapes):
    """A shape that is a tuple starts with its dtype."""
    inputs = {
        name: {"dtype": shape[0], "shape": list(shape[1:])} if isinstance(shape, tuple) else shape
        for name, shape in shapes.items()
    }
    dims = {"m": [4]} if "'m'" in str(shapes.values()) else {}
    return check_spec({"dtype": dtype, "dims": dims, "inputs": inputs, "ops": {"y": line}}, "spec")


def compute(line, **tensors):
    arrays = {name: np.asarray(value) for name, value in tensors.items()}
    spec = checked(line, **{name: (NAMES[each.dtype], *each.shape) for name, each in arrays.items()})
    result = run_graph(spec.graph, arrays)["y"]
    assert result.shape == spec.outputs[0].shape
    return result


def normal(*shape):
    return RANDOM.normal(size=shape)


@pytest.mark.parametrize(
    "line",
    [
        "a @ b",
        "(a @ b).T",
        "b.T @ a.T",
        "(s * (a @ b) + s * c.T + v).T",
        "(exp(v) * (a @ b) - exp(r)).T.T.T",
        "((a @ b + v).T * 2 + c).T",
        "(a + 1).T.T @ abs(b.T).T",
        "(c @ a).T @ (v * b).T",
        "-c.T / (1 + abs(r))",
    ],
)
def test_transposes_mean_what_they_do_in_numpy(line):
    tensors = {"a": normal(2, 3, 4), "b": normal(4, 5), "c": normal(2, 5, 3)}
    tensors |= {"v": normal(5), "r": normal(3, 1), "s": normal(1)}
    expected = eval(line.replace(".T", ".mT"), {"exp": np.exp}, tensors)
    np.testing.assert_allclose(compute(line, **tensors), expected, rtol=1e-12)


def test_a_transposed_line_transposes_only_the_operands_of_its_matmul():
    spec = checked("cast(2 * matmul(a, b) + 3 * c.T, f16).T", "bf16", a=["m", 8], b=[8, 5], c=[5, "m"])
    assert (spec.outputs[0].shape, spec.outputs[0].dtype) == ((5, "m"), DType.F16)
    assert [
        node.args[0].name for node in simplified(spec.lines[0].value).walk() if node.op is ops.TRANSPOSE
    ] == ["b", "a"]


@pytest.mark.parametrize(
    ("line", "leaks"),
    [
        ("a @ a + 0 * c", False),
        ("2 * matmul(a, a) + zero * c", False),
        ("c * zero - a @ a", False),
        ("relu(a + -(zero * c.T) + a @ a).T", False),
        ("a @ a + 0 * wide", False),
        ("a @ a + (zero + 1) * c", True),
        ("a @ a + (a - a) * c", True),
        ("(a @ a) * (zero * c)", True),
        ("linear(a, a) + zero * c", True),
        ("a + 0 * c", True),
    ],
)
def test_beta_zero_hides_c_only_beside_a_matmul(line, leaks):
    nan = np.full((2, 2), math.nan)
    result = compute(line, a=normal(2, 2), c=nan, wide=np.stack([nan] * 3), zero=[0.0])
    assert (np.isnan(result) == leaks).all()


def test_block_scales_apply_to_their_own_blocks():
    x, w = round_to(normal(2, 3, 256), DType.E5M2), round_to(normal(130, 256), DType.E4M3)
    x_scale, w_scale = normal(2, 3, 2).astype(np.float32), normal(2, 2).astype(np.float32)
    blocks = x.astype(float).reshape(2, 3, 2, 128), w.astype(float).reshape(130, 2, 128)
    parts = np.einsum("bmjk,njk->bmnj", *blocks) * x_scale[:, :, None] * w_scale[np.arange(130) // 128]
    result = compute("scaled_linear(x, w, r, c)", x=x, w=w, r=x_scale, c=w_scale)
    np.testing.assert_allclose(result, parts.sum(-1), rtol=1e-10)


@pytest.mark.parametrize(
    ("ends", "factors"),
    [([1, 1, 4], [1, 3, 3, 3]), ([2, 1, 3], [1, 1, 3, 0]), ([-5, 99, 2], [2] * 4), ([0, 0, 0], [0] * 4)],
)
def test_groups_end_at_the_running_maximum(ends, factors):
    w = np.arange(1.0, 4).reshape(3, 1, 1)
    result = compute("grouped_linear(x, w, e)", x=np.ones((4, 1)), w=w, e=np.int32(ends))
    assert result.ravel().tolist() == factors


def test_a_group_of_a_list_reads_and_writes_only_its_own_columns():
    tensors = {"x": [[1, math.nan], [2, 3]], "u": [[4.0], [5.0]], "v": [[6.0, 7.0]], "e": np.int32([1, 2])}
    assert compute("grouped_linear(x, [u, v], e)", **tensors).tolist() == [[4, 5], [33, 0]]


def test_integer_products_are_exact_and_fp8_saturates():
    x, w = np.full((1, 999), 255, np.uint8), np.full((1, 999), -127, np.int8)
    assert compute("cast(x @ w.T + b, i32)", x=x, w=w, b=np.int32([2])).item() == 2 - 999 * 255 * 127
    assert compute("cast(linear(x, w), e4m3)", x=x, w=w).item() == -448


def test_row_ops():
    x = [[1, 3, -math.inf], [0, math.nan, 0], [-math.inf] * 3]
    low = 1 / (1 + math.e**2)
    np.testing.assert_allclose(compute("softmax(x)", x=x), [[low, 1 - low, 0], *[[math.nan] * 3] * 2])
    np.testing.assert_equal(compute("amax(x, axis=1)", x=x), [3, math.nan, -math.inf])
    assert compute("x - mean(x, keepdims=True) + sum(x)", x=[1.0, 5.0]).tolist() == [4, 8]
    assert compute("mean(x, [0, 1], keepdims=true)", x=np.ones((2, 3, 4))).shape == (1, 1, 4)
    assert checked("mean(x) + sum(softmax(x))", x=[3, "m"]).outputs[0].shape == (3,)


FP8 = {"x": ("e4m3", "m", 256), "w": ("e4m3", 130, 256), "r": ("f32", "m", 2), "c": ("f32", 2, 2)}
GROUPS = {"x": ["m", 8], "w": [3, 5, 8], "u": [5, 8], "e": ("i32", 3)}


@pytest.mark.parametrize(
    ("line", "shapes", "message"),
    [
        (
            "a @ b",
            {"a": [2, 3], "b": [4, 3]},
            r"a \[2, 3\] has 3 columns, but b \[4, 3\] has 4 rows; transpose",
        ),
        ("a @ b", {"a": [3], "b": [3, 3]}, r"a \[3\] must be \[..., M, K\]"),
        ("a @ b", {"a": [2, 3, 3], "b": ["m", 3, 3]}, "leading axes .* do not broadcast: 2 is not m"),
        ("a.T @ b", {"a": [3, 3], "b": ("f16", 3, 3)}, r"a.T \[3, 3\] is bf16 and b \[3, 3\] is f16"),
        ("a @ b", {"a": ("i8", 3, 3), "b": ("e4m3", 3, 3)}, "operands of one dtype"),
        ("a.T", {"a": [3]}, "last two axes"),
        ("matmul(a, a, precision=tf32)", {"a": [3, 3]}, "tf32 is for f32 operands"),
        ("linear(a, a, precision=fast)", {"a": [3, 3]}, "precision must be f32 or tf32"),
        ("scaled_linear(x, w, r, c)", FP8 | {"c": ("f32", 1, 2)}, r"scales of w .* must be \[2, 2\]"),
        ("scaled_linear(x, w, r, c)", FP8 | {"r": ["m", 2]}, "scales must be f32"),
        ("scaled_linear(x, w, r, c)", FP8 | {"x": ["m", 256], "w": [130, 256]}, "takes FP8"),
        ("scaled_linear(x, x, x, x)", {"x": ("e4m3", 2, 100)}, "multiple of 128"),
        ("grouped_linear(x, u, e)", GROUPS, r"w must be \[groups, N, K\]"),
        ("grouped_linear(x, w, e)", GROUPS | {"x": [2, "m", 8]}, r"x must be \[rows, 8\]"),
        ("grouped_linear(x, w, e)", GROUPS | {"e": [3]}, "ends must be i32"),
        ("grouped_linear(x, w, e)", GROUPS | {"w": [1025, 5, 8]}, "limit of 1024"),
        ("grouped_linear(x, [u, u], e)", GROUPS, r"ends must be \[2\]"),
        ("grouped_linear(x, [u, u, cast(u, f16)], e)", GROUPS, "grouped_linear needs operands of one dtype"),
        ("grouped_linear(x, [], e)", GROUPS, "must have 1 to 32"),
        (f"grouped_linear(x, [{'u, ' * 33}], e)", GROUPS, "must have 1 to 32"),
        ("sum(x, axis=9)", GROUPS, "has no axis 9"),
        ("sum(x, keepdims=2)", GROUPS, "keepdims must be false or true"),
        ("softmax(x, keepdims=True)", GROUPS, "no parameter 'keepdims'"),
        ("x + amax(3)", GROUPS, "has no axis"),
        ("transpose(x)", GROUPS, "unknown function"),
    ],
)
def test_refusals(line, shapes, message):
    with pytest.raises(InputError, match=rf"spec \(ops.y\): .*{message}"):
        checked(line, "bf16", **shapes)
