"""A spec's products in cuBLASLt's terms, against NumPy's reading of those terms."""

import numpy as np
import pytest

from kimectl.base.dtypes import DType
from kimectl.base.files import PLANS
from kimectl.bench.peers.cublaslt_products import bare_products, spec_of, whole_call
from kimectl.ir.evaluation import run_graph
from kimectl.spec.check import check_spec
from kimectl.spec.load import load_spec
from kimectl.verify.samples import distributions, random_array


def read(matrix, batch, array):
    flat, size = array.ravel(), array.itemsize
    strides = (matrix.stride * size, matrix.pitch * size, size)
    assert (batch - 1) * matrix.stride + matrix.rows * matrix.pitch == flat.size
    view = np.lib.stride_tricks.as_strided(flat, (batch, matrix.rows, matrix.columns), strides)
    return view.swapaxes(1, 2) if matrix.transposed else view


@pytest.mark.parametrize(
    "line, a, b",
    [
        ("linear(a, b)", [3, 5], [4, 5]),
        ("linear(a, b)", [5], [4, 5]),
        ("linear(a, b.T)", [2, 3, 5], [5, 4]),
        ("matmul(a, b)", [3, 5], [5, 4]),
        ("matmul(a.T, b)", [2, 5, 3], [5, 4]),
        ("matmul(a, b.T)", [3, 5], [2, 4, 5]),
        ("matmul(a.T, b.T)", [6, 2, 5, 3], [6, 2, 4, 5]),
        ("matmul(a, b).T", [2, 3, 5], [2, 5, 4]),
    ],
)
def test_a_whole_call_is_the_spec(line, a, b):
    spec = check_spec({"dtype": "f64", "inputs": {"a": a, "b": b}, "ops": {"y": line}}, "test")
    arrays = {each.name: random_array(each, distributions(spec)[each.name], {}) for each in spec.inputs}
    call = whole_call(spec, {})
    product = call.product
    left, right = (
        read(product.a, product.batch, arrays[call.a]),
        read(product.b, product.batch, arrays[call.b]),
    )
    np.testing.assert_allclose(
        left @ right, read(product.y, product.batch, run_graph(spec.graph, arrays)["y"])
    )
    assert whole_call(spec_of(product), {}).product == product


def test_fp8_with_a_scale_a_row_and_a_column_is_one_call():
    call = whole_call(load_spec(PLANS / "fp8-linear.yaml"), {"tokens": 16})
    assert (call.scales, call.vectors, call.product.y.dtype) == (("x_scale", "w_scale"), True, DType.BF16)


@pytest.mark.parametrize(
    "name, expected",
    [
        ("llama3-8b-mlp", [(28672, DType.BF16), (4096, DType.BF16)]),
        ("f32-activations", [(11008, DType.F32)]),
        ("fp8-block-linear", [(6144, DType.BF16)]),
    ],
)
def test_a_spec_that_does_more_has_only_its_products_timed(name, expected):
    spec = load_spec(PLANS / f"{name}.yaml")
    products = bare_products(spec, {"tokens": 16})
    assert whole_call(spec, {"tokens": 16}) is None
    assert [(each.y.columns, each.y.dtype) for each in products] == expected
    assert [spec_of(each).outputs[0].shape for each in products] == [(16, n) for n, _ in expected]
