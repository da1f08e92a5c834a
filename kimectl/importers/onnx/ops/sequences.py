"""ONNX's sequences of tensors, which exporters use for `split`, `unbind` and `stack`."""

from kimectl.base.dtypes import DType
from kimectl.base.sizes import Size
from kimectl.importers.onnx.call import MOST_LISTED, Call, Tensors, translates
from kimectl.importers.onnx.ops.shapes import split_whole
from kimectl.importers.traced import views
from kimectl.importers.traced.graph import Unsupported, Value
from kimectl.importers.traced.known import fixed


def _place(call: Call, index: int) -> int:
    (place,) = fixed(call.sizes(index, "its position"), "its position")
    return place


@translates("SequenceConstruct", "SequenceEmpty")
def _construct(call: Call) -> Tensors:
    call.ignore("dtype")
    return Tensors(tuple(call.operands()))


@translates("SequenceInsert")
def _insert(call: Call) -> Tensors:
    items = list(call.sequence(0))
    if len(items) >= MOST_LISTED:
        raise Unsupported(f"a sequence passes the limit of {MOST_LISTED:,} tensors")
    items.insert(_place(call, 2) if call.has(2) else len(items), call[1])
    return Tensors(tuple(items))


@translates("SequenceAt")
def _at(call: Call) -> Value:
    return call.sequence(0)[_place(call, 1)]


@translates("SequenceLength")
def _length(call: Call) -> Value:
    return call.graph.number(len(call.sequence(0)), DType.I64)


@translates("ConcatFromSequence")
def _concat(call: Call) -> Value:
    return (views.stack if call.flag("new_axis") else views.concat)(call.sequence(0), call.integer("axis"))


@translates("SplitToSequence")
def _split(call: Call) -> Tensors:
    x, axis, keeps = call[0], call.integer("axis", 0), call.flag("keepdims", True)
    if call.has(1) and call[1].rank:
        return Tensors(tuple(split_whole(x, axis, call.sizes(1, "its sizes"))))
    given = call.sizes(1, "its size") if call.has(1) else [1]
    extent, step = fixed([x.shape[views.axis_of(axis, x.rank)], *given], "the axis that it splits")
    if not 0 < extent <= step * MOST_LISTED:
        raise Unsupported(f"a sequence passes the limit of {MOST_LISTED:,} tensors")
    sizes: list[Size] = [min(step, extent - start) for start in range(0, extent, step)]
    parts = views.split(x, axis, sizes)
    return Tensors(tuple(parts if keeps or call.has(1) else (views.squeeze(each, [axis]) for each in parts)))
