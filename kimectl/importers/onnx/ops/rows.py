"""Reductions, softmax and norms."""

from collections.abc import Sequence
from functools import reduce

from kimectl.base.dtypes import DType
from kimectl.importers.onnx.call import Call, element_type, translates
from kimectl.importers.traced import images, maths, views
from kimectl.importers.traced.dims import minus
from kimectl.importers.traced.graph import Unsupported, Value
from kimectl.importers.traced.known import fixed
from kimectl.importers.traced.maths import elementwise

# The work on each element, the reduction, and the work on its result.
_REDUCTIONS = {
    "ReduceSum": ("", "sum", ""),
    "ReduceMean": ("", "mean", ""),
    "ReduceMax": ("", "amax", ""),
    "ReduceMin": ("", "amin", ""),
    "ReduceProd": ("", "prod", ""),
    "ReduceL1": ("abs", "sum", ""),
    "ReduceL2": ("square", "sum", "sqrt"),
    "ReduceSumSquare": ("square", "sum", ""),
    "ReduceLogSum": ("", "sum", "log"),
    "ReduceLogSumExp": ("", "logsumexp", ""),
}
_MOST_NEIGHBOURS = 64


def _reduced(op: str, x: Value, axes: Sequence[int] | None, keepdims: bool = True) -> Value:
    before, reduction, after = _REDUCTIONS[op]
    dtype = x.dtype
    saturates = dtype is DType.I32 and reduction in ("sum", "prod")  # as in ONNX Runtime
    if dtype is DType.BOOL:
        reduction = {"amax": "any", "amin": "all"}[reduction]
    elif not dtype.is_float and (after or saturates or reduction in ("mean", "logsumexp")):
        x = maths.cast(x, DType.F64)
    x = x * x if before == "square" else elementwise(before, x) if before else x
    result = maths.reduce(reduction, x, axes, keepdims)
    return maths.cast(elementwise(after, result) if after else result, dtype)


@translates(*_REDUCTIONS)
def _reduce(call: Call) -> Value:
    axes, keeps_all = call.listed(1, "axes"), call.flag("noop_with_empty_axes")
    return _reduced(call.op, call[0], axes or ([] if keeps_all else None), call.flag("keepdims", True))


@translates("ArgMax", "ArgMin")
def _arg(call: Call) -> Value:
    x, axis, keepdims = call[0], call.integer("axis", 0), call.flag("keepdims", True)
    if not call.flag("select_last_index"):
        return maths.reduce(call.op.lower(), x, [axis], keepdims)
    last = minus(x.shape[views.axis_of(axis, x.rank)], 1)
    return elementwise("sub", last, maths.reduce(call.op.lower(), views.flip(x, [axis]), [axis], keepdims))


@translates("Softmax", "LogSoftmax", "Hardmax")
def _softmax(call: Call) -> Value:
    x = call[0]
    rows, axis = x, views.axis_of(call.integer("axis", -1 if call.opset >= 13 else 1), x.rank)
    if call.opset < 13:
        rows = views.flatten(x, axis)
    if call.op != "Hardmax":
        return views.reshape(
            maths.scan("softmax" if call.op == "Softmax" else "log_softmax", rows, axis), x.shape
        )
    places = maths.arange(call.graph, 0, rows.shape[axis], 1, DType.I64)
    places = views.reshape(places, [-1, *[1] * (rows.rank - axis - 1)])
    is_first = elementwise("equal", places, maths.reduce("argmax", rows, [axis], keepdims=True))
    return views.reshape(maths.cast(is_first, x.dtype), x.shape)


@translates("CumSum")
def _cumsum(call: Call) -> Value:
    (axis,) = fixed(call.sizes(1, "its axis"), "its axis")
    flipped = [axis] if call.flag("reverse") else []
    x = views.flip(call[0], flipped)
    if call.flag("exclusive"):
        axis = views.axis_of(axis, x.rank)
        padded = images.pad(x, [(int(each == axis), 0) for each in range(x.rank)])
        x = views.narrow(padded, axis, 0, x.shape[axis])
    return views.flip(maths.scan("cumsum", x, axis), flipped)


def row_statistics(x: Value, axes: Sequence[int], eps: float, is_centred: bool) -> tuple[Value, Value]:
    """The mean and the inverse of the deviation, which a norm may give besides its result."""
    mean = maths.reduce("mean", x, axes, keepdims=True)
    rest = x - mean if is_centred else x
    return mean, elementwise("rsqrt", maths.reduce("mean", rest * rest, axes, keepdims=True) + eps)


@translates("LayerNormalization", "RMSNormalization", "SimplifiedLayerNormalization")
def _layer_norm(call: Call) -> list[Value]:
    x, gamma, eps = call[0], call[1], call.number("epsilon", 1e-5)
    first, stash = (
        views.axis_of(call.integer("axis", -1), x.rank),
        element_type(call.integer("stash_type", 1)),
    )
    is_centred = call.op == "LayerNormalization"
    beta = call.optional(2) if is_centred else None
    y = maths.norm("layer_norm" if is_centred else "rms_norm", x, x.rank - first, gamma, beta, eps)
    if not (call.wants(1) or call.wants(2)):
        return [maths.cast(y, gamma.dtype)]
    mean, inverse = row_statistics(maths.cast(x, stash), range(first, x.rank), eps, is_centred)
    return [y, mean, inverse] if is_centred else [maths.cast(y, gamma.dtype), inverse]


@translates("BatchNormalization")
def _batch_norm(call: Call) -> Value:
    call.ignore("momentum")
    is_training = call.flag("training_mode") if call.opset >= 7 else not call.flag("is_test")
    if is_training or (call.opset < 14 and any(map(call.wants, range(1, 5)))):
        raise Unsupported("it is in training mode; export the model after eval()")
    if not call.flag("spatial", True):
        raise Unsupported("spatial=0 is not supported")
    x = call[0] if call[0].rank > 1 else views.unsqueeze(call[0], 1)
    y = images.batch_norm(x, call[3], call[4], call[1], call[2], call.number("epsilon", 1e-5))
    return views.reshape(y, call[0].shape)


@translates("InstanceNormalization")
def _instance_norm(call: Call) -> Value:
    x, gamma, beta, eps = call[0], call[1], call[2], call.number("epsilon", 1e-5)
    (channels,) = fixed([x.shape[1]], "its channels")
    if (maths.number_of(gamma), maths.number_of(beta)) != (1, 0):
        return images.group_norm(x, channels, gamma, beta, eps)
    # PyTorch exports a group norm as this, on a reshape that makes each group one channel.
    image = x.args[0] if x.op == "reshape" and x.args[0].rank > 2 else x
    is_grouped = (
        image.shape[0] == x.shape[0] and isinstance(whole := image.shape[1], int) and not whole % channels
    )
    return views.reshape(images.group_norm(image if is_grouped else x, channels, None, None, eps), x.shape)


@translates("GroupNormalization")
def _group_norm(call: Call) -> Value:
    call.ignore("stash_type")
    x, gamma, beta, groups = call[0], call[1], call[2], call.integer("num_groups")
    if call.opset < 21 and gamma.shape == (groups,):
        (channels,) = fixed([x.shape[1]], "its channels")
        gamma, beta = (views.repeat_each(each, 0, channels // groups) for each in (gamma, beta))
    return images.group_norm(x, groups, gamma, beta, call.number("epsilon", 1e-5))


@translates("MeanVarianceNormalization")
def _mean_variance_norm(call: Call) -> Value:
    x, axes = call[0], call.integers("axes", [0, 2, 3]) or None
    wide = maths.cast(x, maths.promoted(x, call.graph.number(0, DType.F32)))
    rest = wide - maths.reduce("mean", wide, axes, keepdims=True)
    deviation = elementwise("sqrt", maths.reduce("mean", rest * rest, axes, keepdims=True))
    return maths.cast(rest / (deviation + call.number("epsilon", 1e-9)), x.dtype)


@translates("LpNormalization")
def _lp_norm(call: Call) -> Value:
    if (power := call.integer("p", 2)) not in (1, 2):
        raise Unsupported(f"p={power} is not supported")
    length = _reduced(f"ReduceL{power}", call[0], [call.integer("axis", -1)])
    return maths.where(elementwise("equal", length, 0), 0.0, call[0] / length)


@translates("LRN")
def _local_response_norm(call: Call) -> Value:
    x, size = call[0], call.integer("size")
    if not 0 < size <= _MOST_NEIGHBOURS:
        raise Unsupported(f"its size must be from 1 to {_MOST_NEIGHBOURS}")
    padded = images.pad(x, [((size - 1) // 2, size // 2) if axis == 1 else (0, 0) for axis in range(x.rank)])
    neighbours = (views.narrow(padded, 1, start, x.shape[1]) for start in range(size))
    total = reduce(Value.__add__, (each * each for each in neighbours))
    base = total * (call.number("alpha", 1e-4) / size) + call.number("bias", 1.0)
    return x / elementwise("pow", base, call.number("beta", 0.75))
