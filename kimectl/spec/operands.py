"""The types of a product's operands, which a launch reads from memory."""

from dataclasses import replace

from kimectl.base.dtypes import DType
from kimectl.base.errors import InputError
from kimectl.ops.node import CHANNELS_LAST, KERNEL, NUMBER, TENSOR, TRANSPOSE, Node
from kimectl.ops.shapes import describe
from kimectl.spec.rewrites import transposed

_FP8 = {DType.E4M3, DType.E5M2}
# Tensor cores multiply either type of such a pair by the other.
_PAIRS = (_FP8, {DType.I8, DType.U8})


def is_stored(node: Node) -> bool:
    if node.op == TRANSPOSE:
        return is_stored(node.args[0])
    return node.op in (TENSOR, KERNEL, "cast", CHANNELS_LAST)


def store(node: Node, dtype: DType) -> Node:
    """`node` as something that a launch can read from memory."""
    if is_stored(node):
        return node
    if node.op == TRANSPOSE:
        return transposed(store(node.args[0], dtype))
    return Node("cast", (node,), node.shape, dtype)


def with_stored_operands(node: Node, default: DType) -> Node:
    """A product or convolution. A computed factor takes a stored one's type, or else `default`."""
    count = len(node.args) - 1 if node.op == "ragged_linear" else 2
    given, extras = node.args[:count], node.args[count:]
    dtype = next((factor.dtype for factor in given if is_stored(factor)), default)
    if (dtype.bytes == 1 or not dtype.is_float) and not all(map(is_stored, given)):
        raise InputError(
            f"a computed operand of this product would be rounded to {dtype}; if that is meant, write"
            f" cast(..., {dtype}) round it, and otherwise apply scales to the product's result"
        )
    x, w, *others = factors = [store(factor, dtype) for factor in given]
    if x.dtype is not w.dtype and (node.window or {x.dtype, w.dtype} not in _PAIRS):
        raise _mismatch(node, x, w)
    for other in others:
        if other.dtype is not w.dtype:
            raise _mismatch(node, other, w)
    if node.window and not dtype.is_float:
        raise InputError(f"{node.op} takes floats, but its operands are {dtype}; convert them with cast")
    if node.op == "scaled_linear" and dtype not in _FP8:
        raise InputError(f"scaled_linear takes FP8 x and w, but they are {dtype}")
    if node.tf32 and dtype is not DType.F32:
        raise InputError(f"precision=tf32 is for f32 operands, but those of this {node.op} are {dtype}")
    role, wanted = ("scales", DType.F32) if node.op == "scaled_linear" else ("ends", DType.I32)
    for extra in extras:
        if is_stored(extra) and extra.dtype is not wanted:
            raise InputError(f"{role} must be {wanted}, but {describe(extra)} is {extra.dtype}")
    if node.op == "matmul":
        factors = [_repeated(factor, node) for factor in factors]
    arguments = (*factors, *(store(extra, wanted) for extra in extras))
    return replace(node, args=arguments, dtype=node.dtype if dtype.is_float else DType.I32)


def _repeated(factor: Node, product: Node) -> Node:
    """Kernels read a matrix for each of the batch, or one for all. Any other broadcast is written out."""
    batch = product.shape[:-2]
    if factor.shape[:-2] in ((), batch):
        return factor
    if factor.op == TRANSPOSE:
        return transposed(_repeated(factor.args[0], product))
    one = Node(NUMBER, (), (), product.dtype, value=1.0)
    return store(Node("mul", (factor, one), (*batch, *factor.shape[-2:]), product.dtype), factor.dtype)


def _mismatch(node: Node, left: Node, right: Node) -> InputError:
    advice = f"convert one, as in cast({left.name or 'x'}, {right.dtype})"
    if right.dtype.bytes == 1 < left.dtype.bytes:
        scheme = "fp8" if right.dtype.is_float else "int8"
        advice = (
            f"scale the first and cast it to {right.dtype}, or make the second a 16-bit weight with"
            f" `quantize: {scheme}`"
        )
    return InputError(
        f"{node.op.replace('ragged', 'grouped')} needs operands of one dtype, but {describe(left)} is"
        f" {left.dtype} and {describe(right)} is {right.dtype}; {advice}"
    )
