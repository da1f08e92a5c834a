"""ONNX's quantisation, as the arithmetic that defines it."""

from kimectl.base.dtypes import DType
from kimectl.importers.onnx.call import Call, element_type, translates
from kimectl.importers.traced import maths, views
from kimectl.importers.traced.graph import Operand, Unsupported, Value
from kimectl.importers.traced.maths import elementwise

_RANGES = {DType.U8: (0.0, 255.0), DType.I8: (-128.0, 127.0)}


def _spread(call: Call, index: int) -> Value:
    """A scale or a zero point, as it broadcasts over the tensor."""
    x, given, axis, block = call[0], call[index], call.integer("axis", 1), call.integer("block_size", 0)
    if set(given.shape) <= {1}:
        return views.reshape(given, [])
    axis = views.axis_of(axis, x.rank)
    if block:
        return views.narrow(views.repeat_each(given, axis, block), axis, 0, x.shape[axis])
    return views.reshape(given, [-1, *[1] * (x.rank - axis - 1)])


def _codes(ratios: Value, zero: Operand, dtype: DType) -> Value:
    # Being read twice, the quotient gets a line, so that the reference too rounds it before it decides a tie.
    rounded = maths.where(elementwise("isnan", ratios), 0.0, elementwise("round", ratios))
    return maths.cast(maths.clamp(maths.cast(rounded, DType.F32) + zero, *_RANGES[dtype]), dtype)


@translates("QuantizeLinear")
def _quantize(call: Call) -> Value:
    x, scale, stated = call[0], _spread(call, 1), call.integer("output_dtype", 0)
    dtype = call[2].dtype if call.has(2) else element_type(stated) if stated else DType.U8
    precision = element_type(code) if (code := call.integer("precision", 0)) else scale.dtype
    ratios = maths.cast(x, precision) / maths.cast(scale, precision)
    zero = maths.cast(_spread(call, 2), DType.F32) if call.has(2) else 0.0
    if not call.flag("saturate", True) and dtype.is_fp8:
        raise Unsupported("a cast to FP8 always saturates")
    return maths.cast(ratios + zero, dtype) if dtype.is_fp8 else _codes(ratios, zero, dtype)


@translates("DequantizeLinear")
def _dequantize(call: Call) -> Value:
    x, scale, stated = maths.cast(call[0], DType.F32), _spread(call, 1), call.integer("output_dtype", 0)
    x = x - maths.cast(_spread(call, 2), DType.F32) if call.has(2) else x
    return maths.cast(x * scale, element_type(stated) if stated else scale.dtype)


@translates("DynamicQuantizeLinear")
def _quantize_dynamically(call: Call) -> list[Value]:
    x = call[0]
    low, high = maths.clamp(maths.reduce("amin", x), high=0.0), maths.clamp(maths.reduce("amax", x), 0.0)
    scale = maths.where(elementwise("equal", low, high), 1.0, (high - low) / 255.0)
    zero = _codes(-low / scale, 0.0, DType.U8)
    return [_codes(x / scale, maths.cast(zero, DType.F32), DType.U8), scale, zero]


@translates("MatMulInteger")
def _matmul_integer(call: Call) -> Value:
    a, b = maths.cast(call[0], DType.I32), maths.cast(call[1], DType.I32)
    if (zero := call.optional(2)) is not None:
        a -= maths.cast(views.unsqueeze(zero, 1) if zero.rank == 1 < a.rank else zero, DType.I32)
    if (zero := call.optional(3)) is not None:
        b -= maths.cast(zero, DType.I32)
    return maths.matmul(a, b)
