"""Matrix products."""

from kimectl.importers.onnx.call import Call, translates
from kimectl.importers.traced import maths, views
from kimectl.importers.traced.einsum import einsum
from kimectl.importers.traced.graph import Value


@translates("MatMul")
def _matmul(call: Call) -> Value:
    return maths.matmul(call[0], call[1])


def transposed_if(x: Value, condition: bool) -> Value:
    return views.transpose(x) if condition and x.rank > 1 else x


@translates("Gemm")
def _gemm(call: Call) -> Value:
    a, b = transposed_if(call[0], call.flag("transA")), transposed_if(call[1], call.flag("transB"))
    alpha, beta, c = call.number("alpha", 1.0), call.number("beta", 1.0), call.optional(2)
    y = maths.matmul(a, b)
    y = y if alpha == 1 else y * alpha
    if c is not None and beta:
        y += c if beta == 1 else c * beta
    return maths.cast(y, a.dtype)


@translates("Einsum")
def _einsum(call: Call) -> Value:
    return einsum(call.text("equation"), call.operands())
