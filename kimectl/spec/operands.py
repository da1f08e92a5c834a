"""What a product means beyond its formula: the types of its operands, and BLAS's rule for `beta * c`."""

from dataclasses import replace

from kimectl.base.dtypes import DType
from kimectl.base.errors import InputError
from kimectl.ir import ops
from kimectl.ir.node import Node, is_integral, number
from kimectl.ir.ops import transposed

_FP8 = {DType.E4M3, DType.E5M2}
# Tensor cores multiply either type of such a pair by the other.
_PAIRS = (_FP8, {DType.I8, DType.U8})


def is_stored(node: Node) -> bool:
    """Whether its dtype is one that holds it exactly, rather than that of its arithmetic."""
    if node.op is ops.TRANSPOSE or isinstance(node.op, ops.FreeView):
        return is_stored(node.args[0])
    moves = isinstance(node.op, ops.Lookup) and node.op is not ops.ROPE
    chooses = node.op is ops.SAMPLE or isinstance(node.op, ops.Sorting)
    return moves or chooses or node.op in (ops.TENSOR, ops.KERNEL, ops.CAST, ops.CHANNELS_LAST)


def is_whole(node: Node) -> bool:
    """Whether it is arithmetic on integers, among which are floats that have been cast to one."""

    def settled(each: Node) -> Node:
        is_integer = each.op in (ops.CAST, ops.KERNEL) and not each.dtype.is_float
        return number(1.0, each.dtype) if is_integer else each

    return is_integral(node.rewrite(settled))


def store(node: Node, dtype: DType) -> Node:
    """`node` as something that a launch can read from memory."""
    if is_stored(node):
        return node
    if node.op is ops.TRANSPOSE:
        return transposed(store(node.args[0], dtype))
    return ops.cast(node, dtype)


def with_stored_operands(node: Node, default: DType) -> Node:
    """A product or convolution. A computed factor takes a stored one's type, or else `default`."""
    given = ops.factors(node)
    extras = node.args[len(given) :]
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
    if dtype in (DType.I64, DType.BOOL):
        raise InputError(f"{node.op} cannot multiply {dtype} operands; convert them with cast")
    if node.window and not dtype.is_float:
        raise InputError(f"{node.op} takes floats, but its operands are {dtype}; convert them with cast")
    if node.op is ops.SCALED_LINEAR and dtype not in _FP8:
        raise InputError(f"scaled_linear takes FP8 x and w, but they are {dtype}")
    if node.tf32 and dtype is not DType.F32:
        raise InputError(f"precision=tf32 is for f32 operands, but those of this {node.op} are {dtype}")
    role, wanted = ("scales", DType.F32) if node.op is ops.SCALED_LINEAR else ("ends", DType.I32)
    for extra in extras:
        if is_stored(extra) and extra.dtype is not wanted:
            raise InputError(f"{role} must be {wanted}, but {extra.description} is {extra.dtype}")
    if node.op is ops.MATMUL:
        factors = [_repeated(factor, node) for factor in factors]
    arguments = (*factors, *(store(extra, wanted) for extra in extras))
    return replace(node, args=arguments, dtype=node.dtype if dtype.is_float else DType.I32)


def _repeated(factor: Node, product: Node) -> Node:
    """Kernels read a matrix for each of the batch, or one for all. Any other broadcast is written out."""
    batch = product.shape[:-2]
    if factor.shape[:-2] in ((), batch):
        return factor
    if factor.op is ops.TRANSPOSE:
        return transposed(_repeated(factor.args[0], product))
    one = number(1.0, product.dtype)
    return store(Node(ops.MUL, (factor, one), (*batch, *factor.shape[-2:]), product.dtype), factor.dtype)


def _mismatch(node: Node, left: Node, right: Node) -> InputError:
    advice = f"convert one, as in cast({left.name or 'x'}, {right.dtype})"
    if right.dtype.bytes == 1 < left.dtype.bytes:
        scheme = "fp8" if right.dtype.is_float else "int8"
        advice = (
            f"scale the first and cast it to {right.dtype}, or make the second a 16-bit weight with"
            f" `quantize: {scheme}`"
        )
    return InputError(
        f"{node.op.name.replace('ragged', 'grouped')} needs operands of one dtype, but {left.description} is"
        f" {left.dtype} and {right.description} is {right.dtype}; {advice}"
    )


def guard_terms(node: Node, in_sum: bool = False) -> Node:
    """As in BLAS, a term `beta * c` beside a matmul is zero when beta is, whatever c holds."""
    if node.op is ops.KERNEL:
        return node
    if node.op is ops.TRANSPOSE:
        return node.with_args(guard_terms(node.args[0], in_sum and ops.commutes_with_transpose(node.args[0])))
    summing = node.op in (ops.ADD, ops.SUB, ops.NEG) and (in_sum or _holds_matmul(node))
    node = node.with_args(*(guard_terms(argument, summing) for argument in node.args))
    if not in_sum or node.op is not ops.MUL or _holds_matmul(node):
        return node
    beta, c = sorted(node.args, key=lambda factor: (not factor.is_single, factor.op is not ops.NUMBER))
    if not beta.is_single or (beta.op is ops.NUMBER and beta.value):
        return node
    return replace(node, op=ops.MUL_NO_NAN, args=(beta, c))


def _holds_matmul(node: Node) -> bool:
    passes = isinstance(node.op, ops.Elementwise) or node.op is ops.TRANSPOSE
    return node.op is ops.MATMUL or (passes and any(map(_holds_matmul, node.args)))
