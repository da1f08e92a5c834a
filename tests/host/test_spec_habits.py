"""Lines written out of PyTorch's habit give PyTorch's values, or an error that says what to write."""

import re

import numpy as np
import pytest

from kimectl import InputError
from kimectl.base.targets import TARGETS
from kimectl.families.table import ranked_choices
from kimectl.ir.evaluation import run_graph
from kimectl.passes.pipeline import lower
from kimectl.spec.check import check_spec

SHAPES = {
    "x": [3, 8],
    "w": [5, 8],
    "b": [5],
    "g": [8],
    "q": [2, 4, 3, 8],
    "shared": [2, 1, 6, 8],
    "heads": [4, 8, 6],
    "one": [1, 8, 5],
    "image": [2, 7, 9, 4],
    "f": [5, 4, 3, 5],
    "even": [5, 4, 2, 2],
    "rows": ["m", 8],
    "w8": {"shape": [5, 8], "dtype": "e4m3"},
    "wi": {"shape": [5, 8], "dtype": "i8"},
}


def spec_of(line, dtype="f64"):
    inputs = {name: SHAPES[name] for name in re.findall(r"\w+", line) if name in SHAPES}
    dims = {"hidden": 8} | ({"m": [4]} if "rows" in inputs else {})
    return check_spec({"dtype": dtype, "dims": dims, "inputs": inputs, "ops": {"y": line}}, "spec")


BROADCASTS = ["q @ shared.mT", "q @ heads", "q @ one", "shared @ heads", "(relu(shared) @ (2 * heads)).mT"]


@pytest.mark.parametrize(
    "line",
    [
        *BROADCASTS,
        "linear(x, w, b)",
        "2 * linear(input=x, weight=w, bias=b * 2)",
        "linear(x, w, None)",
        "softmax(x * hidden ** -0.5, dim=-1)",
        "x / amax(abs(x), dim=-1, keepdim=True)",
        "mean(image, dim=(1, 2))",
        'gelu(x, approximate="tanh") - gelu(x, approximate="none")',
        "clamp(x, None, 0.5)",
        "conv2d(image, f, b, 2, 1)",
        "conv2d(image, f, None, (2, 1), (0, 2))",
        'conv2d(image, f, bias=b, padding="same", dilation=(2, 1))',
        'conv2d(image, even, padding="valid")',
        "max_pool2d(image, kernel_size=3, stride=None)",
    ],
)
def test_the_value_is_pytorchs(line):
    torch = pytest.importorskip("torch")

    def channels_last(function):
        return lambda x, *rest, **options: function(x.movedim(-1, 1), *rest, **options).movedim(1, -1)

    functional = torch.nn.functional
    names = vars(torch) | vars(functional) | {"hidden": 8}
    names |= {name: channels_last(names[name]) for name in ("conv2d", "max_pool2d")}
    spec, random = spec_of(line), np.random.default_rng(0)
    arrays = {each.name: random.normal(size=each.shape) for each in spec.inputs}
    expected = eval(line, names, {name: torch.from_numpy(array) for name, array in arrays.items()})
    assert spec.outputs[0].shape == expected.shape
    np.testing.assert_allclose(run_graph(spec.graph, arrays)["y"], expected, atol=1e-6)


@pytest.mark.parametrize("arch", ["sm_90a", "sm_80"])
@pytest.mark.parametrize("line", BROADCASTS)
def test_kernels_get_a_matrix_for_each_of_a_broadcast_batch(line, arch):
    *copies, product = lower(spec_of(line, "bf16"), TARGETS[arch]).tasks
    a, (b,) = product.factors
    assert a.shape[:-2] == b.shape[:-2] == product.output.shape[:-2] == (2, 4)
    assert {ranked_choices(task, {}, TARGETS[arch])[0].family for task in copies} == {"pointwise"}


@pytest.mark.parametrize(
    ("line", "advice"),
    [
        ("F.relu(x)", "call relu(...) with no prefix"),
        ("x.abs().amax(-1)", "write amax(x, ...)"),
        ("x.to(f16)", "write cast(x, dtype)"),
        ("q.transpose(-1, -2)", "write x.T, or permute"),
        ("x.view(-1)", "write reshape"),
        ("x * (-8) ** 0.5", "is not a finite number"),
        ("x * 9 ** 9 ** 9", "is not a finite number"),
        ("square(x)", "write x ** 2"),
        ("upsample(image, 2)", "write interpolate"),
        ("cast(x, tf32)", "precision=tf32"),
        ("cast(x, FP8)", "choose fp8_e4m3 or fp8_e5m2"),
        ("rows / m", "the dim 'm' is bucketed"),
        ("x / amax(x)", "keepdims=True"),
        ("linear(x, rows)", "matmul(x, w.T)"),
        ("linear(x, w, b, bias=b)", "'bias' twice"),
        ("mean(x, dim=0, axis=0)", "'axis' twice"),
        ("conv2d(image, even, padding=same)", "the window spans [2, 2]"),
        ("conv2d(image, f, stride=2, padding=same)", "needs stride 1"),
        ("max_pool2d(image, 3, padding=same)", "for forward convolutions"),
        ("linear(x, w8)", "`quantize: fp8`"),
        ("linear(rms_norm(x, g), wi)", "would be rounded to i8"),
        ("linear(2 * x, w8)", "would be rounded to fp8_e4m3"),
        ("cast(linear(2 * x, 2 * w), i32)", "would be rounded to i32"),
    ],
)
def test_a_refusal_says_what_to_write(line, advice):
    with pytest.raises(InputError, match=rf"^spec \(ops.y\): .*{re.escape(advice)}"):
        spec_of(line, "bf16")
