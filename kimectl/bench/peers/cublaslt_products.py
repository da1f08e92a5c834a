"""A spec's products in cuBLASLt's terms. Nothing here needs a GPU."""

import math
from dataclasses import dataclass, replace

from kimectl.base.dtypes import DType
from kimectl.base.sizes import evaluate, fixed, resolve
from kimectl.bench.peers.patterns import match_scaled, nodes, peer_lines, stackable
from kimectl.families.task import Dims
from kimectl.ir import ops
from kimectl.ir.graph import Definition
from kimectl.ir.node import Node
from kimectl.plan.launch import Matrix, Product
from kimectl.spec.check import check_spec
from kimectl.spec.model import Spec


@dataclass(frozen=True)
class NamedProduct:
    """A product on the tensors of these names."""

    product: Product
    a: str = "a"
    b: str = "b"
    y: str = "y"
    scales: tuple[str, ...] = ()  # of a and of b, if any
    vectors: bool = False  # whether those have a value for each row and for each column


def whole_call(spec: Spec, dims: Dims) -> NamedProduct | None:
    """The one call that does all of the spec, if there is one."""
    line, *others = peer_lines(spec)
    value = line.value.args[0] if line.value.op is ops.CAST else line.value
    scaled = match_scaled(value)
    node = scaled.product if scaled else value
    if others or node.op not in (ops.LINEAR, ops.MATMUL):
        return None
    a, b = (ops.untransposed(argument) for argument in node.args)
    product = _product(node, line, dims)
    if a.op is not ops.TENSOR or b.op is not ops.TENSOR or product.y.dtype is not line.output.dtype:
        return None
    call = NamedProduct(product, a.name, b.name, line.name)
    if not scaled:
        return call
    return replace(call, scales=(scaled.x_scale.name, scaled.w_scale.name), vectors=not scaled.is_single)


def bare_products(spec: Spec, dims: Dims) -> list[Product]:
    """Each product with nothing around it. Those of one x count as one that is as wide as all."""
    lines = peer_lines(spec)
    stacks = {each: products for products in stackable(lines) for each in products}
    found = {}
    for line in lines:
        for node in nodes([line]):
            if node.op in (ops.LINEAR, ops.SCALED_LINEAR, ops.MATMUL):
                first, *others = stacks.get(node, (node,))
                x, w, *scales = first.args
                if others:
                    w = replace(
                        w, shape=(sum(fixed(each.shape[-1]) for each in (first, *others)), w.shape[1])
                    )
                found[first] = _product(first.with_args(x, w, *scales), line, dims)
    return list(found.values())


def spec_of(product: Product) -> Spec:
    """The spec that a `Call` of it with the default names does."""

    def declared(matrix: Matrix) -> dict[str, object]:
        shape = [*[product.batch] * bool(matrix.stride), matrix.rows, matrix.columns]
        return {"shape": shape, "dtype": str(matrix.dtype)}

    a, b, precision = product.a, product.b, ", precision=tf32" * product.tf32
    line = f"matmul(a{'.T' * a.transposed}, b{'.T' * b.transposed}{precision})"
    document = {
        "name": "product",
        "dtype": str(product.y.dtype),
        "inputs": {"a": declared(a), "b": declared(b)},
        "ops": {"y": line},
    }
    return check_spec(document, "cuBLASLt's product")


def _matrix(node: Node, dims: Dims, transposed: bool = False) -> tuple[Matrix, int]:
    """And how many of it there are."""
    *batch, rows, columns = resolve((1, 1, *ops.untransposed(node).shape), dims)
    stride = rows * columns * (math.prod(batch) > 1)
    return Matrix(
        node.dtype, rows, columns, columns, stride, transposed != (node.op is ops.TRANSPOSE)
    ), math.prod(batch)


def _product(node: Node, line: Definition, dims: Dims) -> Product:
    (a, a_count), (b, b_count) = (
        _matrix(node.args[0], dims),
        _matrix(node.args[1], dims, node.op is not ops.MATMUL),
    )
    if b_count == 1 and not a.transposed:  # then a's matrices are one tall one
        a, a_count = replace(a, rows=a_count * evaluate(a.rows, {}), stride=0), 1
    m, n = resolve((a.columns if a.transposed else a.rows, b.rows if b.transposed else b.columns), {})
    batch, wanted = max(a_count, b_count), line.output.dtype
    if not a.dtype.is_float:
        dtype = DType.I32
    elif a.dtype.is_fp8:
        dtype = wanted if wanted in (DType.F32, DType.F16) else DType.BF16
    else:
        dtype = wanted if wanted is DType.F32 and a.dtype.bytes == 2 else a.dtype
    return Product(a, b, Matrix(dtype, m, n, n, m * n * (batch > 1)), batch, node.tf32)
